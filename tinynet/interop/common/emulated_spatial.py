"""Padding, pooling and dense layers in the forms that files allow, built from tinynet's ops."""

import functools
import itertools
import math
from collections.abc import Sequence

from tinynet.interop.common.imported_graph import ImportedGraph
from tinynet.interop.common.windows import Pads, end_padding
from tinynet.ir.geometry import Axis
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.ops.convolution import conv, dense
from tinynet.ops.movement import pad, reshape, transpose
from tinynet.ops.padding import avg_pool, max_pool, pad_with_copies
from tinynet.ops.pointwise import add, equal, maximum, where


def slice_axis(x: Tensor, axis: int, part: slice | int) -> Tensor:
    """Index `x` along one axis."""
    return x[*[slice(None)] * axis, part]


def pad_with_mode(x: Tensor, widths: Pads, mode: str, fill: float) -> Tensor:
    """Pad in the mode "constant", "edge", "reflect" or "wrap". Negative widths crop."""
    if any(min(pair) < 0 for pair in widths):
        kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)
        added = [(max(before, 0), max(after, 0)) for before, after in widths]
        if mode == "constant":
            return pad_with_mode(x, added, mode, fill)[kept]
        return pad_with_mode(x[kept], added, mode, 0)
    widths = tuple(widths)
    if not any(map(any, widths)):
        return x
    if mode == "constant":  # equal(x, x) gives ones of x's shape at any size, and so marks the cells that are kept.
        return where(pad(equal(x, x), widths=widths), pad(x, widths=widths), fill) if fill else pad(x, widths=widths)
    return pad_with_copies(x, widths=widths, mode=mode)


def pool(
    x: Tensor, size: Shape, stride: Shape, padding: str | Pads, count_padding: bool | None, ceil_mode: bool = False
) -> Tensor:
    """Apply max pooling if `count_padding` is None, and else average pooling with or without the padding."""
    pads = padding if isinstance(padding, str) else tuple(padding)
    if count_padding is None:
        return max_pool(x, size=size, stride=stride, padding=pads, ceil_mode=ceil_mode)
    return avg_pool(x, size=size, stride=stride, padding=pads, count_padding=count_padding, ceil_mode=ceil_mode)


def dilated_pool(graph: ImportedGraph, x: Tensor, axes: Sequence[Axis], count_padding: bool | None) -> Tensor:
    """Do as `pool` with dilated windows, by combining one strided slice of the input for each tap."""
    graph.fixed_size = True
    graph.charge(edges=4 * math.prod(axis.kernel for axis in axes))
    widths = [(0, 0), *((axis.offset, max(end_padding(axis), 0)) for axis in axes)]

    def taps(y: Tensor, fill: float = 0) -> list[Tensor]:
        y = pad_with_mode(y, widths, "constant", fill)
        starts = [range(0, axis.kernel * axis.dilation, axis.dilation) for axis in axes]
        slices = [
            [slice(start, start + (axis.narrow - 1) * axis.stride + 1, axis.stride) for start in axis_starts]
            for axis_starts, axis in zip(starts, axes, strict=True)
        ]
        return [y[:, *parts] for parts in itertools.product(*slices)]

    if count_padding is None:
        return functools.reduce(maximum, taps(x, -math.inf))
    parts = taps(x)
    return functools.reduce(add, parts) / (len(parts) if count_padding else functools.reduce(add, taps(equal(x, x))))


def dense_along_axis(x: Tensor, weight: Tensor, *bias: Tensor, axis: int) -> Tensor:
    """Apply a dense layer along one axis, as a 1×1 convolution. `weight` comes from `dense_axis_weights`."""
    if len(x.shape) == 1:
        return dense(x, weight, *bias)
    order = (axis, *(other for other in range(len(x.shape)) if other != axis))
    x = transpose(x, axes=order)
    y = conv(x if len(x.shape) <= 3 else reshape(x, shape=(*x.shape[:2], -1)), weight, *bias)
    y = y if len(x.shape) <= 3 else reshape(y, shape=(-1, *x.shape[1:]))
    return transpose(y, axes=tuple(map(order.index, range(len(order)))))


def dense_axis_weights(graph: ImportedGraph, matrix: Array, x: Tensor) -> Tensor:
    """Shape an (outputs, inputs) matrix as the weight that `dense_along_axis` needs for `x`."""
    return graph.constant(matrix.reshape(matrix.shape + (1,) * min(len(x.shape) - 1, 2)))
