"""Pooling. Max pooling has primitives of its own, and average pooling is a depthwise convolution by a constant."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tinynet._util.checks import check_bool, check_int_tuple
from tinynet.ir.geometry import Axis, Geometry, Padding, Sizes, resolve_conv_axes
from tinynet.ir.tensor import Array, Spec, Tensor, as_tensor, composite, primitive
from tinynet.ops.allocation import on_constant_allocation
from tinynet.ops.convolution import check_operand, gather, spatial_rank

MAX_WINDOW = 2**24  # the most taps in a window, times the channels


@primitive
def window_max(wide: Tensor, *, geometry: Geometry) -> Spec:
    """The largest value in each window; cells outside the input take no part."""
    check_operand(wide, geometry.wide_shape, "wide")
    return Spec(geometry.narrow_shape, True)


@primitive
def window_argmax(wide: Tensor, *, geometry: Geometry) -> Spec:
    """The tap, counted row by row, of the first largest value in each window."""
    check_operand(wide, geometry.wide_shape, "wide")
    return Spec(geometry.narrow_shape, True)


@primitive
def window_pick(wide: Tensor, taps: Tensor, *, geometry: Geometry) -> Spec:
    """From each window, the value at the tap that `taps` names; zero if that is no cell of the input."""
    check_operand(wide, geometry.wide_shape, "wide")
    return Spec(geometry.narrow_shape, True)


@primitive
def window_place(narrow: Tensor, taps: Tensor, *, geometry: Geometry) -> Spec:
    """The adjoint of `window_pick`: each value is added at its tap, and other cells are zero."""
    check_operand(narrow, geometry.narrow_shape, "narrow")
    return Spec(geometry.wide_shape, True)


window_max.differentiate(lambda y, dy: [window_place(dy, window_argmax(*y.inputs, **y.attrs), **y.attrs)])
window_argmax.differentiate(lambda y, dy: [None])
window_pick.differentiate(lambda y, dy: [window_place(dy, y.inputs[1], **y.attrs), None])
window_place.differentiate(lambda y, dy: [window_pick(dy, y.inputs[1], **y.attrs), None])


def depthwise_geometry(x: Tensor, axes: tuple[Axis, ...], channels: int | None = None) -> Geometry:
    """A geometry with one group for each of the wide side's `channels`. By default, it has as many as `x`."""
    if not x.batched:
        raise ValueError("pooling and upsampling need a tensor that has a value for each sample")
    kernel = tuple(axis.kernel for axis in axes)
    if x.shape[0] * math.prod(kernel) > MAX_WINDOW:
        raise ValueError(f"windows of {kernel} on {x.shape[0]} channels are over the limit of {MAX_WINDOW:,} cells")
    return Geometry(axes, channels or x.shape[0], x.shape[0], channels or x.shape[0])


def pool_geometry(x: Tensor, size: Sizes, stride: Sizes | None, padding: Padding) -> Geometry:
    """The geometry of pooling `x`, in which every window must hold at least one input cell."""
    size = check_int_tuple(size, spatial_rank(x), "size")
    axes = resolve_conv_axes(x.shape[1:], size, size if stride is None else stride, padding, 1)
    if any(a.offset >= a.kernel or (a.narrow - 1) * a.stride - a.offset >= a.wide for a in axes):
        raise ValueError(f"padding {padding} leaves windows of size {size} with no input in them; pad less")
    return depthwise_geometry(x, axes)


def constant_weights(geometry: Geometry, window: ArrayLike) -> Tensor:
    """`window`, broadcast to the weights of `geometry`."""
    divisor_values = sum(max(axis.wide, axis.narrow) for axis in geometry.axes)  # for a later `divide_separably`
    on_constant_allocation.get()(math.prod(geometry.weight_shape) + divisor_values)
    return as_tensor(np.broadcast_to(window, geometry.weight_shape))


def divide_separably(y: Tensor, divisors: Sequence[Array]) -> Tensor:
    """`y` divided by a vector along each spatial axis, so that no constant is as large as an image."""
    for trailing_axes, divisor in enumerate(reversed(divisors)):
        if np.any(divisor != 1):
            y = y * (1 / divisor).reshape(-1, *[1] * trailing_axes)
    return y


@composite
def max_pool(x: Tensor, *, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> Tensor:
    """The maximum of each window. The stride defaults to the size."""
    return window_max(x, geometry=pool_geometry(x, size, stride, padding))


@composite
def max_pool_positions(x: Tensor, *, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> Tensor:
    """Where in each window `max_pool` finds its first maximum: the window's cells count from 0, row by row."""
    return window_argmax(x, geometry=pool_geometry(x, size, stride, padding))


@composite
def avg_pool(
    x: Tensor, *, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid", count_padding: bool = True
) -> Tensor:
    """The mean of each window. Padding counts as zeros or, without `count_padding`, not at all."""
    geometry = pool_geometry(x, size, stride, padding)
    y = gather(x, constant_weights(geometry, 1 / math.prod(geometry.weight_shape[2:])), geometry=geometry)
    if check_bool(count_padding, "count_padding"):
        return y
    inside_fractions = []  # of each window, along each axis
    for axis in geometry.axes:
        starts = np.arange(axis.narrow) * axis.stride - axis.offset
        inside = np.minimum(starts + axis.kernel, axis.wide) - np.maximum(starts, 0)
        inside_fractions.append(inside / axis.kernel)
    return divide_separably(y, inside_fractions)
