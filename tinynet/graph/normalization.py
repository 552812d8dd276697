"""Batch normalisation."""

import math

from tinynet import checks
from tinynet.graph.convolution import per_channel
from tinynet.graph.modes import by_mode, track
from tinynet.graph.movement import reshape
from tinynet.graph.pointwise import maximum, sqrt, where
from tinynet.graph.reductions import batch_size, sum_
from tinynet.graph.tensor import Tensor, composite


def channel_count(x: Tensor) -> Tensor:
    """How many values each channel has in the batch."""
    return batch_size() * float(math.prod(x.shape[1:]))


def channel_sum(x: Tensor) -> Tensor:
    """Over the batch and all cells; the result broadcasts against `x`."""
    return sum_(x, axis=tuple(range(1, len(x.shape))), keepdims=True, batch=True)


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # The second pass also corrects the first one's rounding, so a large mean costs no accuracy.
    count = channel_count(x)
    rough = channel_sum(x) / count
    rest = x - rough
    correction = channel_sum(rest) / count
    return rough + correction, maximum(channel_sum(rest * rest) / count - correction * correction, 0.0)


@composite
def channel_mean(x: Tensor) -> Tensor:
    """Each channel's mean over the batch and all cells; the result broadcasts against `x`."""
    return _moments(x)[0]


@composite
def channel_variance(x: Tensor) -> Tensor:
    """Each channel's biased variance over the batch and all cells; the result broadcasts against `x`."""
    return _moments(x)[1]


def _check(x: Tensor, vectors: tuple[Tensor, ...], eps: float) -> None:
    checks.positive(eps, "eps")
    if not x.shape or any(v.batched or v.shape != x.shape[:1] for v in vectors):
        raise ValueError(f"batch norm has values for {vectors[0].shape} channels, but got samples of {x.shape}")


@composite
def batch_norm_training(x: Tensor, scale: Tensor, shift: Tensor, *, eps: float) -> Tensor:
    """Batch norm with the batch's own statistics."""
    _check(x, (scale, shift), eps)
    return (x - channel_mean(x)) * (per_channel(scale, x) / sqrt(channel_variance(x) + eps)) + per_channel(shift, x)


@batch_norm_training.differentiate
def _(y: Tensor, dy: Tensor) -> list[Tensor]:
    x, scale, _ = y.inputs
    centred, spread = x - channel_mean(x), sqrt(channel_variance(x) + y.attrs["eps"])
    d_shift, d_scale = channel_sum(dy), channel_sum(dy * centred) / spread
    gain, count = per_channel(scale, x) / spread, channel_count(x)
    dx = dy * gain + (centred * (gain * d_scale / (spread * -count)) + gain * d_shift / -count)
    return [dx, reshape(d_scale, shape=scale.shape), reshape(d_shift, shape=scale.shape)]


@composite
def batch_norm_inference(
    x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *, eps: float
) -> Tensor:
    """Batch norm with stored statistics."""
    _check(x, (scale, shift, mean, variance), eps)
    return (x - per_channel(mean, x)) * per_channel(scale / sqrt(variance + eps), x) + per_channel(shift, x)


@composite
def unbiased_variance(x: Tensor, otherwise: Tensor) -> Tensor:
    """Each channel's unbiased variance in the batch, as a vector; `otherwise` if a channel has just one value."""
    count = channel_count(x)
    biased = reshape(channel_variance(x), shape=(-1,))
    return where(count - 1, biased * (count / maximum(count - 1, 1.0)), otherwise)


def batch_norm(
    x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *, eps: float, momentum: float
) -> Tensor:
    """Batch norm that uses the batch's statistics and tracks them while training, and the tracked ones at inference."""
    y = batch_norm_training(x, scale, shift, eps=eps)
    y = track(y, mean, reshape(channel_mean(x), shape=(-1,)), momentum=momentum)
    y = track(y, variance, unbiased_variance(x, variance), momentum=momentum)
    return by_mode(y, batch_norm_inference(x, scale, shift, mean, variance, eps=eps))
