"""Ops in terms of others that file formats have, where their own definitions would not serve."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.rewrite import expand
from tinynet.ir.tensor import Op, Spec, Tensor, as_tensor
from tinynet.ops import activations as act
from tinynet.ops import normalization as norm
from tinynet.ops.convolution import conv, deconv, dense, gather, per_channel, scatter
from tinynet.ops.movement import pad, reshape
from tinynet.ops.pointwise import broadcast, broadcast_like, equal, log, log1p, power, sqrt, stop_gradient
from tinynet.ops.pooling import max_pool, window_argmax, window_pick, window_place
from tinynet.ops.reductions import batch_size, max_, mean, reduce_max, reduce_sum, sum_
from tinynet.ops.upsampling import avg_unpool, pixel_shuffle, upsample


def margin_after(axis: Axis) -> int:
    """How far the last window reaches beyond the wide side; negative if it stops short."""
    return (axis.narrow - 1) * axis.stride + axis.dilation * (axis.kernel - 1) + 1 - axis.offset - axis.wide


def same_margins(kernel: int, stride: int, dilation: int, mode: str) -> list[tuple[int, int]]:
    """The padding of a "same" mode, for each remainder of the size divided by the stride."""
    cuts = [max(dilation * (kernel - 1) + 1 - (rest or stride), 0) for rest in range(stride)]
    return [((cut + (mode == "same_lower")) // 2, (cut + (mode == "same")) // 2) for cut in cuts]


def enlargement(node: Tensor) -> list[int]:
    return [new // old for new, old in zip(node.shape[1:], node.inputs[0].shape[1:], strict=True)]


def linear_geometry(node: Tensor) -> Geometry:
    geometry: Geometry = expand(node).attrs["geometry"]
    return geometry


def with_batch(node: Tensor) -> Tensor:
    """A linear op on what is the same for every sample, with that repeated first."""
    x, *weights = node.inputs
    return node.op(broadcast_like(x, Spec(x.shape, True)), *weights, **node.attrs)


def _settings(geometry: Geometry) -> dict[str, Any]:
    _, _, _, stride, dilation, _ = zip(*geometry.axes, strict=True)
    padding = tuple((axis.offset, max(margin_after(axis), 0)) for axis in geometry.axes)
    return {"stride": stride, "dilation": dilation, "padding": padding, "groups": geometry.groups}


def _linear(node: Tensor) -> Tensor:
    geometry = node.attrs["geometry"]
    x, weight, *bias = node.inputs
    if geometry.table:
        raise ValueError("cannot export a table that is not part of a conv or deconv op")
    if not geometry.axes:
        return dense(x, weight, *bias)
    if node.op is gather:
        return conv(x, weight, *bias, **_settings(geometry))
    extra = tuple(max(-margin_after(axis), 0) for axis in geometry.axes)
    return deconv(x, weight, *bias, output_padding=extra, **_settings(geometry))


def deconv_then_pad(node: Tensor) -> Tensor:
    """A deconvolution whose extra cells, cropping and bias are steps of their own."""
    x, weight, *bias = node.inputs
    axes = linear_geometry(node).axes
    y = deconv(x, weight, **{key: node.attrs[key] for key in ("stride", "dilation", "groups", "table")})
    y = pad(y, widths=((0, 0), *((0, max(-margin_after(axis), 0)) for axis in axes)))
    y = y[:, *(slice(axis.offset, -max(margin_after(axis), 0) or None) for axis in axes)]
    return y + per_channel(bias[0], y) if bias else y


def _spread(node: Tensor) -> Tensor:
    """`avg_unpool` and `pixel_shuffle` are deconvolutions with fixed weights."""
    return _linear(expand(node))


def _tap_weights(geometry: Geometry) -> tuple[Tensor, Tensor]:
    """Weights that give each tap a channel of its own, and the taps' numbers along such an axis."""
    kernel = geometry.weight_shape[2:]
    taps = math.prod(kernel)
    picks = np.tile(np.eye(taps), (geometry.wide_channels, 1)).reshape(-1, 1, *kernel)
    return as_tensor(picks), as_tensor(np.arange(taps).reshape(-1, *[1] * len(kernel)))


def _by_tap(y: Tensor, geometry: Geometry) -> Tensor:
    return reshape(y, shape=(geometry.narrow_channels, -1, *geometry.narrow_shape[1:]))


def _windows(x: Tensor, geometry: Geometry) -> Tensor:
    return _by_tap(conv(x, _tap_weights(geometry)[0], **_settings(geometry)), geometry)


def _chosen(taps: Tensor, geometry: Geometry) -> Tensor:
    return equal(_by_tap(taps, geometry), _tap_weights(geometry)[1])


def _window_argmax(node: Tensor) -> Tensor:
    (x,), geometry = node.inputs, node.attrs["geometry"]
    settings, numbers = _settings(geometry), _tap_weights(geometry)[1]
    best = max_pool(x, size=geometry.weight_shape[2:], stride=settings["stride"], padding=settings["padding"])
    winners = equal(_windows(x, geometry), _by_tap(best, geometry)) * _windows(equal(x, x), geometry)
    return numbers.size - max_(winners * (numbers.size - numbers), axis=1)


def _window_pick(node: Tensor) -> Tensor:
    (x, taps), geometry = node.inputs, node.attrs["geometry"]
    return sum_(_windows(x, geometry) * _chosen(taps, geometry), axis=1)


def _window_place(node: Tensor) -> Tensor:
    (y, taps), geometry = node.inputs, node.attrs["geometry"]
    parts = reshape(_by_tap(y, geometry) * _chosen(taps, geometry), shape=(-1, *y.shape[1:]))
    spread = geometry._replace(narrow_channels=parts.shape[0])
    return _linear(scatter(parts, _tap_weights(geometry)[0], geometry=spread))


def _standardize(node: Tensor) -> Tensor:
    """With means, where the definition has sums and counts, which depend on the size."""
    (x,), groups = node.inputs, node.attrs["groups"]

    def average(y: Tensor) -> Tensor:
        means = mean(y, axis=node.attrs["axis"], keepdims=True)
        if groups is None or groups == y.shape[0]:
            return means
        split = reshape(means, shape=(groups, -1))
        return reshape(mean(split, axis=1, keepdims=True) * np.ones(split.shape), shape=means.shape)

    rough = x - average(x)
    centred = rough - average(rough)
    return centred / sqrt(average(centred * centred) + node.attrs["eps"])


def _local_response_norm(node: Tensor) -> Tensor:
    (x,), size = node.inputs, node.attrs["size"]
    squares = pad(x * x, widths=((size // 2, (size - 1) // 2), *[(0, 0)] * (len(x.shape) - 1)))
    first, *rest = (squares[start : start + x.shape[0]] for start in range(size))
    base = sum(rest, first) * (node.attrs["alpha"] / size) + node.attrs["k"]
    return x * power(base, exponent=-node.attrs["beta"])


def _log1p(node: Tensor) -> Tensor:
    """The second term gives back what rounding 1 + x lost."""
    (x,) = node.inputs
    whole = x + 1
    return log(whole) + (x - (whole - 1)) / whole


EQUIVALENTS: dict[Op[...], Callable[[Tensor], Tensor]] = {
    gather: _linear,
    scatter: _linear,
    avg_unpool: _spread,
    pixel_shuffle: _spread,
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

# The ops whose equivalents, or else definitions, are the same at every spatial size.
SIZE_FREE: set[Op[...]] = {
    *(op for op in vars(act).values() if isinstance(op, Op) and op.rule.__module__ == act.__name__),
    *(norm.batch_norm_inference, norm.scale_shift, norm.group_norm, norm.layer_norm, norm.l2_norm),
    *(norm.standardize, norm.local_response_norm, avg_unpool, pixel_shuffle, upsample, log1p, stop_gradient),
}
