"""Pooling and upsampling. Linear ones are depthwise convolutions with fixed weights."""

import math

import numpy as np

from tinynet import checks
from tinynet.graph.convolution import gather, scatter, spatial_rank
from tinynet.graph.geometry import Geometry, Padding, Sizes, resolve
from tinynet.graph.pointwise import broadcast_like
from tinynet.graph.tensor import Spec, Tensor, as_tensor, composite, primitive


@primitive
def window_max(wide: Tensor, *, geometry: Geometry) -> Spec:
    """The largest value in each window; cells outside the input take no part."""
    return Spec(geometry.narrow_shape, True)


@primitive
def window_argmax(wide: Tensor, *, geometry: Geometry) -> Spec:
    """The tap, counted row by row, of the first largest value in each window."""
    return Spec(geometry.narrow_shape, True)


@primitive
def window_pick(wide: Tensor, taps: Tensor, *, geometry: Geometry) -> Spec:
    """From each window, the value at the tap that `taps` names; zero if that is no cell of the input."""
    return Spec(geometry.narrow_shape, True)


@primitive
def window_place(narrow: Tensor, taps: Tensor, *, geometry: Geometry) -> Spec:
    """The adjoint of `window_pick`: each value is added at its tap, and other cells are zero."""
    return Spec(geometry.wide_shape, True)


window_max.differentiate(lambda y, dy: [window_place(dy, window_argmax(*y.inputs, **y.attrs), **y.attrs)])
window_argmax.differentiate(lambda y, dy: [None])
window_pick.differentiate(lambda y, dy: [window_place(dy, y.inputs[1], **y.attrs), None])
window_place.differentiate(lambda y, dy: [window_pick(dy, y.inputs[1], **y.attrs), None])


def pool_geometry(x: Tensor, size: Sizes, stride: Sizes | None, padding: Padding) -> Geometry:
    spatial_rank(x)
    if not x.batched:
        raise ValueError("pooling needs a tensor that has a value for each sample")
    axes = resolve(x.shape[1:], size, size if stride is None else stride, padding, 1)
    if any(a.offset >= a.kernel or (a.narrow - 1) * a.stride - a.offset >= a.wide for a in axes):
        raise ValueError(f"padding {padding} leaves windows of size {size} with no input in them; pad less")
    return Geometry(axes, x.shape[0], x.shape[0], x.shape[0])


def _filled(geometry: Geometry, value: float) -> Tensor:
    return as_tensor(np.full(geometry.weight_shape, value))


@composite
def max_pool(x: Tensor, *, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> Tensor:
    """The maximum of each window. The stride defaults to the size."""
    return window_max(x, geometry=pool_geometry(x, size, stride, padding))


@composite
def avg_pool(
    x: Tensor, *, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid", count_padding: bool = True
) -> Tensor:
    """The mean of each window. Padding counts as zeros or, without `count_padding`, not at all."""
    geometry = pool_geometry(x, size, stride, padding)
    if checks.flag(count_padding, "count_padding"):
        return gather(x, _filled(geometry, 1 / math.prod(geometry.weight_shape[2:])), geometry=geometry)
    counts = np.ones(())
    for axis in geometry.axes:
        starts = np.arange(axis.narrow) * axis.stride - axis.offset
        counts = np.multiply.outer(counts, np.minimum(starts + axis.kernel, axis.wide) - np.maximum(starts, 0))
    return gather(x, _filled(geometry, 1), geometry=geometry) * (1 / counts)


@composite
def upsample(x: Tensor, *, scale: Sizes) -> Tensor:
    """Each cell repeated `scale` times along each spatial axis."""
    scale = checks.per_axis(scale, spatial_rank(x), "scale")
    axes = resolve(x.shape[1:], scale, scale, "valid", 1, transposed=True)
    geometry = Geometry(axes, x.shape[0], x.shape[0], x.shape[0])
    return scatter(broadcast_like(x, Spec(x.shape, True)), _filled(geometry, 1), geometry=geometry)
