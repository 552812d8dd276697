"""Pooling. The linear kind is a depthwise convolution with fixed weights."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike

from tinynet._util.checks import check_bool, check_int_tuple
from tinynet.ir.geometry import Axis, Geometry, Padding, Sizes, resolve_conv_axes
from tinynet.ir.tensor import Array, Spec, Tensor, as_tensor, composite, primitive
from tinynet.ops.convolution import gather, spatial_rank

MAX_WINDOW = 2**24  # cells in one window of every channel together

# Told how many constants an op is about to work out, so that the reader of an untrusted file can refuse.
on_constant_allocation: ContextVar[Callable[[int], None]] = ContextVar("meter", default=lambda count: None)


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


def channelwise(x: Tensor, axes: tuple[Axis, ...], channels: int | None = None) -> Geometry:
    """Windows that keep to one of `channels` on the wide side; by default, there are as many as `x` has."""
    if not x.batched:
        raise ValueError("pooling and upsampling need a tensor that has a value for each sample")
    kernel = tuple(axis.kernel for axis in axes)
    if x.shape[0] * math.prod(kernel) > MAX_WINDOW:
        raise ValueError(f"windows of {kernel} on {x.shape[0]} channels are over the limit of {MAX_WINDOW:,} cells")
    return Geometry(axes, channels or x.shape[0], x.shape[0], channels or x.shape[0])


def pool_geometry(x: Tensor, size: Sizes, stride: Sizes | None, padding: Padding) -> Geometry:
    size = check_int_tuple(size, spatial_rank(x), "size")
    axes = resolve_conv_axes(x.shape[1:], size, size if stride is None else stride, padding, 1)
    if any(a.offset >= a.kernel or (a.narrow - 1) * a.stride - a.offset >= a.wide for a in axes):
        raise ValueError(f"padding {padding} leaves windows of size {size} with no input in them; pad less")
    return channelwise(x, axes)


def fixed_weights(geometry: Geometry, window: ArrayLike) -> Tensor:
    on_constant_allocation.get()(
        math.prod(geometry.weight_shape) + sum(max(axis.wide, axis.narrow) for axis in geometry.axes)
    )
    return as_tensor(np.broadcast_to(window, geometry.weight_shape))


def divided_along(y: Tensor, divisors: Sequence[Array]) -> Tensor:
    """`y` divided by a vector along each spatial axis, so that no constant is as large as an image."""
    for trailing, divisor in enumerate(reversed(divisors)):
        if np.any(divisor != 1):
            y = y * (1 / divisor).reshape(-1, *[1] * trailing)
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
    y = gather(x, fixed_weights(geometry, 1 / math.prod(geometry.weight_shape[2:])), geometry=geometry)
    if check_bool(count_padding, "count_padding"):
        return y
    shares = []
    for axis in geometry.axes:
        starts = np.arange(axis.narrow) * axis.stride - axis.offset
        shares.append((np.minimum(starts + axis.kernel, axis.wide) - np.maximum(starts, 0)) / axis.kernel)
    return divided_along(y, shares)
