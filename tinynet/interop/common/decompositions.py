"""Decompositions for export: ops rewritten in terms of others that file formats have.

An op that has no export rule is normally replaced by its own definition. These are for the primitives, which have
none, and for ops whose definition would tie the file to one input size.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet.interop.common.windows import conv_geometry, end_padding
from tinynet.ir.geometry import SAME, Geometry
from tinynet.ir.rewrite import expand
from tinynet.ir.tensor import Op, Spec, Tensor, as_tensor
from tinynet.ops import activations as act
from tinynet.ops import normalization as norm
from tinynet.ops.convolution import conv, deconv, dense, gather, per_channel, scatter
from tinynet.ops.integer import dequantize_linear, quantize_linear
from tinynet.ops.movement import pad, reshape
from tinynet.ops.padding import pad_for_conv, pad_with_copies
from tinynet.ops.pointwise import broadcast, broadcast_like, equal, floor, log, log1p, power, sqrt, stop_gradient
from tinynet.ops.pooling import max_pool, window_argmax, window_pick, window_place
from tinynet.ops.reductions import batch_size, logsumexp, max_, mean, min_, reduce_max, reduce_sum, sum_
from tinynet.ops.upsampling import avg_unpool, pixel_shuffle, upsample


def broadcast_input_over_batch(node: Tensor) -> Tensor:
    """Repeat a linear op's unbatched input for each sample, as the formats expect a batch."""
    x, *weights = node.inputs
    return node.op(broadcast_like(x, Spec(x.shape, True)), *weights, **node.attrs)


def _conv_attrs(geometry: Geometry) -> dict[str, Any]:
    """Return the attributes of the conv or deconv op that has this geometry."""
    _, _, _, stride, dilation, _ = zip(*geometry.axes, strict=True)
    padding = tuple((axis.offset, max(end_padding(axis), 0)) for axis in geometry.axes)
    return {"stride": stride, "dilation": dilation, "padding": padding, "groups": geometry.groups}


def _as_linear_op(node: Tensor) -> Tensor:
    """Turn a gather or scatter primitive back into a dense, conv or deconv op."""
    geometry = node.attrs["geometry"]
    x, weight, *bias = node.inputs
    if geometry.table:
        raise ValueError("cannot export a table that is not part of a conv or deconv op")
    if not geometry.axes:
        return dense(x, weight, *bias)
    if node.op is gather:
        return conv(x, weight, *bias, **_conv_attrs(geometry))
    output_padding = tuple(max(-end_padding(axis), 0) for axis in geometry.axes)
    return deconv(x, weight, *bias, output_padding=output_padding, **_conv_attrs(geometry))


def deconv_then_pad(node: Tensor) -> Tensor:
    """Split a deconvolution into one without padding, then its output padding, its cropping and its bias."""
    x, weight, *bias = node.inputs
    axes = conv_geometry(node).axes
    y = deconv(x, weight, **{key: node.attrs[key] for key in ("stride", "dilation", "groups", "table")})
    y = pad(y, widths=((0, 0), *((0, max(-end_padding(axis), 0)) for axis in axes)))
    y = y[:, *(slice(axis.offset, -max(end_padding(axis), 0) or None) for axis in axes)]
    return y + per_channel(bias[0], y) if bias else y


def _as_deconv(node: Tensor) -> Tensor:
    """`avg_unpool` and `pixel_shuffle` are deconvolutions with fixed weights."""
    return _as_linear_op(expand(node))


def _one_hot_kernels(geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Return depthwise kernels that copy each tap to a channel of its own, and the taps' indices."""
    kernel = geometry.weight_shape[2:]
    taps = math.prod(kernel)
    one_hot = np.tile(np.eye(taps), (geometry.wide_channels, 1)).reshape(-1, 1, *kernel)
    return as_tensor(one_hot), as_tensor(np.arange(taps).reshape(-1, *[1] * len(kernel)))


def _split_tap_axis(y: Tensor, geometry: Geometry) -> Tensor:
    """Reshape to (channels, taps, *spatial)."""
    return reshape(y, shape=(geometry.narrow_channels, -1, *geometry.narrow_shape[1:]))


def _unfold(x: Tensor, geometry: Geometry) -> Tensor:
    """Return the values in each window as (channels, taps, *spatial), which is also known as im2col."""
    return _split_tap_axis(conv(x, _one_hot_kernels(geometry)[0], **_conv_attrs(geometry)), geometry)


def _tap_mask(taps: Tensor, geometry: Geometry) -> Tensor:
    """Turn an index for each window into a one-hot mask along the tap axis."""
    return equal(_split_tap_axis(taps, geometry), _one_hot_kernels(geometry)[1])


def _window_argmax(node: Tensor) -> Tensor:
    """Find the first tap that holds the maximum. Unfolding ones masks out the taps that lie in the padding."""
    (x,), geometry = node.inputs, node.attrs["geometry"]
    attrs, tap_indices = _conv_attrs(geometry), _one_hot_kernels(geometry)[1]
    maxima = max_pool(x, size=geometry.weight_shape[2:], stride=attrs["stride"], padding=attrs["padding"])
    is_maximum = equal(_unfold(x, geometry), _split_tap_axis(maxima, geometry)) * _unfold(equal(x, x), geometry)
    return tap_indices.size - max_(is_maximum * (tap_indices.size - tap_indices), axis=1)


def _window_pick(node: Tensor) -> Tensor:
    (x, taps), geometry = node.inputs, node.attrs["geometry"]
    return sum_(_unfold(x, geometry) * _tap_mask(taps, geometry), axis=1)


def _window_place(node: Tensor) -> Tensor:
    (y, taps), geometry = node.inputs, node.attrs["geometry"]
    masked = reshape(_split_tap_axis(y, geometry) * _tap_mask(taps, geometry), shape=(-1, *y.shape[1:]))
    per_tap = geometry._replace(narrow_channels=masked.shape[0])
    return _as_linear_op(scatter(masked, _one_hot_kernels(geometry)[0], geometry=per_tap))


def _standardize(node: Tensor) -> Tensor:
    """Use means, as the sums and counts of the op's definition depend on the input size."""
    (x,), groups = node.inputs, node.attrs["groups"]

    def average(y: Tensor) -> Tensor:
        means = mean(y, axis=node.attrs["axis"], keepdims=True)
        if groups is None or groups == y.shape[0]:
            return means
        split = reshape(means, shape=(groups, -1))
        return reshape(mean(split, axis=1, keepdims=True) * np.ones(split.shape), shape=means.shape)

    nearly_centred = x - average(x)
    centred = nearly_centred - average(nearly_centred)  # The second pass removes the rounding error of the first mean.
    return centred / sqrt(average(centred * centred) + node.attrs["eps"])


def _local_response_norm(node: Tensor) -> Tensor:
    (x,), size = node.inputs, node.attrs["size"]
    squares = pad(x * x, widths=((size // 2, (size - 1) // 2), *[(0, 0)] * (len(x.shape) - 1)))
    first, *rest = (squares[start : start + x.shape[0]] for start in range(size))
    base = sum(rest, first) * (node.attrs["alpha"] / size) + node.attrs["k"]
    return x * power(base, exponent=-node.attrs["beta"])


def take_as_product(node: Tensor) -> Tensor:
    """`take_rows` as the product of one-hot rows with the table."""
    table, indices = node.inputs
    nearest = floor(act.clip(indices, low=0.0, high=table.shape[0] - 1.0) + 0.5)
    return equal(nearest[:, None], np.arange(table.shape[0])) @ table


def _log1p(node: Tensor) -> Tensor:
    """Compute log(1 + x), with a first-order correction for what rounding 1 + x lost."""
    (x,) = node.inputs
    rounded_sum = x + 1
    return log(rounded_sum) + (x - (rounded_sum - 1)) / rounded_sum


DECOMPOSITIONS: dict[Op[...], Callable[[Tensor], Tensor]] = {
    gather: _as_linear_op,
    scatter: _as_linear_op,
    avg_unpool: _as_deconv,
    pixel_shuffle: _as_deconv,
    window_argmax: _window_argmax,
    window_pick: _window_pick,
    window_place: _window_place,
    norm.standardize: _standardize,
    norm.local_response_norm: _local_response_norm,
    log1p: _log1p,
    reduce_sum: lambda y: sum_(*y.inputs, axis=y.attrs["axes"], keepdims=True, batch=y.attrs["batch"]),
    reduce_max: lambda y: max_(*y.inputs, axis=y.attrs["axes"], keepdims=True),
    batch_size: lambda y: sum_(broadcast(as_tensor(1.0), shape=(), batched=True), batch=True),
}

# The ops whose decomposition or definition is the same at every spatial size.
SIZE_INDEPENDENT: set[Op[...]] = {
    *(op for op in vars(act).values() if isinstance(op, Op) and op.rule.__module__ == act.__name__),
    *(norm.batch_norm_inference, norm.scale_shift, norm.group_norm, norm.layer_norm, norm.l2_norm),
    *(norm.standardize, norm.local_response_norm, avg_unpool, pixel_shuffle, upsample, log1p, stop_gradient),
    *(min_, logsumexp, quantize_linear, dequantize_linear),
}


def is_size_independent(node: Tensor) -> bool:
    """Tell whether a node's decomposition or definition is the same at every spatial size."""
    if node.op is pad_for_conv:
        return node.attrs["padding"] not in SAME or bool(np.max(node.attrs["stride"]) == 1)
    if node.op is pad_with_copies:  # An edge is broadcast to the whole size of the other axes.
        return bool(node.attrs["mode"] != "edge")
    return node.op in SIZE_INDEPENDENT
