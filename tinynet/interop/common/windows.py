"""The geometry of convolution and pooling windows, in the terms that file formats use."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tinynet.ir.geometry import Axis, Geometry, same_padding, window_extent
from tinynet.ir.rewrite import expand
from tinynet.ir.tensor import Shape, Tensor

Pads: TypeAlias = Sequence[tuple[int, int]]  # a (begin, end) pair for each axis


class WindowSpec(NamedTuple):
    """A window as files state it, with a value for each spatial axis. A deconvolution's pads crop its output."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    pad_begin: Shape
    pad_end: Shape
    output_padding: Shape  # the cells that a deconvolution adds at the end
    same_mode: str | None  # "same" or "same_lower", if no fixed pads are right at every input size


def end_padding(axis: Axis) -> int:
    """Return how far the last window reaches beyond the end of a convolution's input; negative if it stops short."""
    return (axis.narrow - 1) * axis.stride + window_extent(axis.kernel, axis.dilation) - axis.offset - axis.wide


def same_padding_by_remainder(kernel: int, stride: int, dilation: int, mode: str) -> list[tuple[int, int]]:
    """Tabulate the padding of a "same" mode, which depends on the input size only through size % stride."""
    return [same_padding(stride + remainder, kernel, stride, dilation, mode) for remainder in range(stride)]


def upsampling_factors(node: Tensor) -> list[int]:
    """Return the ratio of output size to input size for each spatial axis."""
    return [new // old for new, old in zip(node.shape[1:], node.inputs[0].shape[1:], strict=True)]


def square_factor(node: Tensor) -> int | None:
    """Return the factor of a 2-D upsampling if both axes have the same one, which the formats' pixel shuffles need."""
    first, *others = upsampling_factors(node)
    return first if others == [first] else None


def conv_geometry(node: Tensor) -> Geometry:
    """Return the geometry of a dense, conv or deconv node."""
    geometry: Geometry = expand(node).attrs["geometry"]
    return geometry
