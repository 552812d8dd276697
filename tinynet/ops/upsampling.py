"""Ops that enlarge the spatial axes. The linear ones are deconvolutions with constant weights."""

import functools
import math

import numpy as np

from tinynet._util.checks import check_int_tuple
from tinynet.ir.geometry import Axis, Geometry, Padding, Sizes, ceil_mode_padding, resolve_conv_axes
from tinynet.ir.tensor import Tensor, composite
from tinynet.ops.convolution import scatter, spatial_rank
from tinynet.ops.pointwise import broadcast_like, maximum
from tinynet.ops.pooling import constant_weights, depthwise_geometry, divide_separably, pool_geometry, window_place


def _unpool_axes(x: Tensor, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> tuple[Axis, ...]:
    size = check_int_tuple(size, spatial_rank(x), "size")
    return resolve_conv_axes(x.shape[1:], size, size if stride is None else stride, padding, 1, transposed=True)


@composite
def avg_unpool(x: Tensor, *, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid") -> Tensor:
    """Each value copied to every cell of its window; where windows overlap, the copies add up."""
    geometry = depthwise_geometry(x, _unpool_axes(x, size, stride, padding))
    return scatter(x, constant_weights(geometry, 1.0), geometry=geometry)


def unpool_geometry(x: Tensor, *like: Tensor, size: Sizes, stride: Sizes | None, padding: Padding) -> Geometry:
    """The geometry of unpooling `x`: to the size of the one tensor in `like` or, without it, of a deconvolution."""
    if not like:
        return depthwise_geometry(x, _unpool_axes(x, size, stride, padding))
    geometry = pool_geometry(like[0], size, stride, padding)
    if geometry.narrow_shape[1:] != x.shape[1:]:  # it may have been pooled with `ceil_mode`
        geometry = pool_geometry(like[0], size, stride, ceil_mode_padding(len(geometry.axes), size, stride, padding))
    if len(like) > 1 or geometry.narrow_shape[1:] != x.shape[1:]:
        raise ValueError(f"`like` must be one tensor that pools to the size of {x.shape}, not {like}")
    return depthwise_geometry(x, geometry.axes)


@composite
def max_unpool(
    x: Tensor, positions: Tensor, *like: Tensor, size: Sizes, stride: Sizes | None = None, padding: Padding = "valid"
) -> Tensor:
    """Put each value at the position that `max_pool_positions` gave, among zeros. Values that collide are averaged.

    The spatial size is that of `like`, which is usually what was pooled, or else that of a deconvolution.
    """
    if positions.spec != x.spec:
        raise ValueError(f"max unpooling needs a position for each value of {x.shape}, but got {positions.shape}")
    geometry = unpool_geometry(x, *like, size=size, stride=stride, padding=padding)
    y = window_place(x, positions, geometry=geometry)
    if all(axis.stride >= axis.kernel for axis in geometry.axes):
        return y
    counts = window_place(broadcast_like(1.0, x), positions, geometry=geometry)
    return y / maximum(counts, 1.0)


@composite
def upsample(x: Tensor, *, scale: Sizes) -> Tensor:
    """Each cell repeated `scale` times along each spatial axis."""
    return avg_unpool(x, size=check_int_tuple(scale, spatial_rank(x), "scale"))


@composite
def upsample_linear(x: Tensor, *, scale: Sizes) -> Tensor:
    """Linear or bilinear interpolation between cell centres, holding the edge values (no `align_corners`)."""
    scale = check_int_tuple(scale, spatial_rank(x), "scale")
    # A deconvolution by a triangle (tent) filter that falls to zero at the centres of the neighbouring cells.
    tent_sizes = [2 * factor - factor % 2 for factor in scale]
    geometry = depthwise_geometry(x, _unpool_axes(x, tent_sizes, scale, "same"))
    tents = [1 - abs(np.arange(a.kernel) - (a.kernel - 1) / 2) / a.stride for a in geometry.axes]
    y = scatter(x, constant_weights(geometry, functools.reduce(np.multiply.outer, tents)), geometry=geometry)
    # Beyond the outermost centres only one tent contributes. Dividing by the sum of weights holds the edge value there.
    weight_sums = []
    for axis in geometry.axes:
        centres = (np.arange(axis.wide) + 0.5) / axis.stride - 0.5
        weight_sums.append(1 - abs(centres - centres.clip(0, axis.narrow - 1)))
    return divide_separably(y, weight_sums)


@composite
def pixel_shuffle(x: Tensor, *, scale: Sizes) -> Tensor:
    """Depth to space: (C·scale², H, W) to (C, H·scale, W·scale). Consecutive channels fill one block of cells."""
    scale = check_int_tuple(scale, spatial_rank(x), "scale")
    block = math.prod(scale)
    if x.shape[0] % block:
        raise ValueError(f"pixel shuffle by {scale} needs a multiple of {block} channels, not {x.shape[0]}")
    channels = x.shape[0] // block
    geometry = depthwise_geometry(x, _unpool_axes(x, scale), channels)
    one_hot = np.tile(np.eye(block), (channels, 1)).reshape(geometry.weight_shape)
    return scatter(x, constant_weights(geometry, one_hot), geometry=geometry)
