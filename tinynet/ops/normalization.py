"""Normalisation: over the batch, or within each sample."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tinynet._util.checks import check_float, check_int, check_positive
from tinynet.ir.tensor import Tensor, composite, remembers_types
from tinynet.ops.convolution import check_per_channel, per_channel
from tinynet.ops.modes import by_mode, track
from tinynet.ops.movement import reshape
from tinynet.ops.pointwise import broadcast, maximum, sqrt, where
from tinynet.ops.pooling import avg_pool
from tinynet.ops.reductions import Axes, batch_size, resolve_axes, sum_


class Moments(NamedTuple):
    """The parts of a mean and a biased variance. The mean is `estimate + correction`."""

    estimate: Tensor  # the first pass's mean
    residual: Tensor  # x − estimate
    correction: Tensor  # the mean of the residual, which is the first pass's rounding error
    variance: Tensor

    @property
    def mean(self) -> Tensor:
        """The corrected mean."""
        return self.estimate + self.correction

    @property
    def centred(self) -> Tensor:
        """x − mean, without the rounding of a large mean."""
        return self.residual - self.correction


def two_pass_moments(x: Tensor, average: Callable[[Tensor], Tensor]) -> Moments:
    """The corrected two-pass algorithm (Chan, Golub and LeVeque), which stays accurate when the mean is large.

    `average` takes the mean over the wanted elements, in a shape that broadcasts against `x`.
    """
    estimate = average(x)
    residual = x - estimate
    correction = average(residual)
    variance = maximum(average(residual * residual) - correction * correction, 0.0)
    return Moments(estimate, residual, correction, variance)


def channel_count(x: Tensor) -> Tensor:
    """How many values each channel has in the batch."""
    return batch_size() * float(math.prod(x.shape[1:]))


def channel_sum(x: Tensor) -> Tensor:
    """Each channel's sum over the batch and all cells; the result broadcasts against `x`."""
    return sum_(x, axis=tuple(range(1, len(x.shape))), keepdims=True, batch=True)


def _channel_moments(x: Tensor) -> Moments:
    count = channel_count(x)
    return two_pass_moments(x, lambda values: channel_sum(values) / count)


@composite
def channel_mean(x: Tensor) -> Tensor:
    """Each channel's mean over the batch and all cells; the result broadcasts against `x`."""
    return _channel_moments(x).mean


@composite
def channel_variance(x: Tensor) -> Tensor:
    """Each channel's biased variance over the batch and all cells; the result broadcasts against `x`."""
    return _channel_moments(x).variance


# Each batch norm makes these nodes a dozen times. A sum has the same type as they have, and is much quicker to build.
channel_mean.infer_type = channel_variance.infer_type = channel_sum


def _check_batch_norm(x: Tensor, vectors: tuple[Tensor, ...], eps: float) -> None:
    check_positive(eps, "eps")
    check_per_channel(x, *vectors)


@remembers_types
@composite
def batch_norm_training(x: Tensor, scale: Tensor, shift: Tensor, *, eps: float) -> Tensor:
    """Batch norm with the batch's own statistics."""
    _check_batch_norm(x, (scale, shift), eps)
    return (x - channel_mean(x)) * (per_channel(scale, x) / sqrt(channel_variance(x) + eps)) + per_channel(shift, x)


@batch_norm_training.differentiate
def _batch_norm_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    x, scale, _ = y.inputs
    centred, std = x - channel_mean(x), sqrt(channel_variance(x) + y.attrs["eps"])
    d_shift, d_scale = channel_sum(dy), channel_sum(dy * centred) / std
    gain, count = per_channel(scale, x) / std, channel_count(x)
    # dx = gain·(dy − mean(dy) − x̂·mean(dy·x̂)), arranged so that all factors but `dy` and `centred` are per channel.
    dx = dy * gain + (centred * (gain * d_scale / (std * -count)) + gain * d_shift / -count)
    return [dx, reshape(d_scale, shape=scale.shape), reshape(d_shift, shape=scale.shape)]


@remembers_types
@composite
def batch_norm_inference(
    x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor, variance: Tensor, *, eps: float
) -> Tensor:
    """Batch norm with stored statistics."""
    _check_batch_norm(x, (scale, shift, mean, variance), eps)
    return (x - per_channel(mean, x)) * per_channel(scale / sqrt(variance + eps), x) + per_channel(shift, x)


@remembers_types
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


@composite
def scale_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x·scale + shift, with vectors that have a value for each channel."""
    check_per_channel(x, scale, shift)
    return x * per_channel(scale, x) + per_channel(shift, x)


def _group_mean(x: Tensor, axis: Axes, groups: int | None) -> Tensor:
    """The mean over `axis` and, with `groups`, each group of channels. Only the small result is ever reshaped."""
    sums = sum_(x, axis=axis, keepdims=True)
    if groups is None or groups == sums.size:
        return sums * (sums.size / x.size)
    split = reshape(sums, shape=(groups, -1))
    means = sum_(split, axis=1, keepdims=True) * (groups / x.size)
    return reshape(broadcast(means, shape=split.shape, batched=x.batched), shape=sums.shape)


def _centred_and_inverse_std(x: Tensor, *, axis: Axes, groups: int | None, eps: float) -> tuple[Tensor, Tensor]:
    moments = two_pass_moments(x, lambda values: _group_mean(values, axis, groups))
    return moments.centred, 1 / sqrt(moments.variance + check_positive(eps, "eps"))


@composite
def standardize(x: Tensor, *, axis: Axes, groups: int | None, eps: float) -> Tensor:
    """Mean 0 and variance 1 over `axis`. With `groups`, the statistics also span each group of channels."""
    if groups is not None and (not x.shape or x.shape[0] % check_int(groups, "groups")):
        raise ValueError(f"{groups} groups do not divide the channels of {x.shape}")
    centred, inverse_std = _centred_and_inverse_std(x, axis=axis, groups=groups, eps=eps)
    return centred * inverse_std


@standardize.differentiate
def _standardize_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    axis, groups = y.attrs["axis"], y.attrs["groups"]
    _, inverse_std = _centred_and_inverse_std(*y.inputs, **y.attrs)
    return [(dy - _group_mean(dy, axis, groups) - y * _group_mean(dy * y, axis, groups)) * inverse_std]


@remembers_types
@composite
def group_norm(x: Tensor, scale: Tensor, shift: Tensor, *, groups: int, eps: float = 1e-5) -> Tensor:
    """Mean 0 and variance 1 in each group of channels of a sample, then a scale and shift for each channel."""
    y = standardize(x, axis=tuple(range(1, len(x.shape))), groups=check_int(groups, "groups"), eps=eps)
    return scale_shift(y, scale, shift)


@remembers_types
@composite
def layer_norm(x: Tensor, scale: Tensor, shift: Tensor, *, axis: Axes = 0, eps: float = 1e-5) -> Tensor:
    """Mean 0 and variance 1 over `axis` (None for all), then a scale and shift that have the sizes of those axes."""
    axes = resolve_axes(x, axis)
    sizes = tuple(x.shape[a] for a in axes)
    if scale.shape != sizes or shift.shape != sizes:
        raise ValueError(f"layer norm over axes {axes} of {x.shape} needs weights of {sizes}, not {scale.shape}")
    shape = tuple(size if a in axes else 1 for a, size in enumerate(x.shape))
    return standardize(x, axis=axes, groups=None, eps=eps) * reshape(scale, shape=shape) + reshape(shift, shape=shape)


def _clamped_length(x: Tensor, axis: Axes, eps: float) -> Tensor:
    return maximum(sqrt(sum_(x * x, axis=axis, keepdims=True)), check_positive(eps, "eps"))


@composite
def l2_norm(x: Tensor, *, axis: Axes = 0, eps: float = 1e-12) -> Tensor:
    """x / max(its Euclidean length over `axis`, eps)."""
    return x * (1 / _clamped_length(x, axis, eps))


@l2_norm.differentiate
def _l2_norm_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    length = _clamped_length(y.inputs[0], **y.attrs)
    # The part of dy along y has no effect, except where the length is clamped and so constant.
    projection = where(length - y.attrs["eps"], sum_(dy * y, axis=y.attrs["axis"], keepdims=True), 0.0)
    return [(dy - y * projection) * (1 / length)]


@composite
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """x / (k + alpha·the mean of x² over `size` neighbouring channels)^beta; an even window reaches further back."""
    if not x.shape:
        raise ValueError("local response norm needs samples with a channel axis")
    margins = check_int(size, "size") // 2, (size - 1) // 2
    squares = reshape(x * x, shape=(1, x.shape[0], -1))  # one image whose rows are the channels
    means = reshape(avg_pool(squares, size=(size, 1), stride=1, padding=(margins, 0)), shape=x.shape)
    return x * (means * check_float(alpha, "alpha", 0) + check_positive(k, "k")) ** -check_float(beta, "beta")
