"""Augmentation that changes values: brightness, contrast, noise, erasing and mixup."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY

from tinynet import ops
from tinynet._util.checks import check_float, check_positive
from tinynet.ir.tensor import Tensor
from tinynet.layers.base import Layer
from tinynet.layers.builtin import built_in, layer_fields
from tinynet.ops.augmentation import followed_by_targets, larger_beta, mix
from tinynet.ops.convolution import spatial_rank
from tinynet.ops.indexing import positions


def check_fraction(value: object, what: str) -> float:
    """A number from 0 to 1."""
    number = check_float(value, what, 0)
    if number > 1:
        raise ValueError(f"{what} must be from 0 to 1, not {value}")
    return number


def check_interval(value: object, what: str) -> tuple[float, float]:
    """A pair of numbers in ascending order."""
    if not isinstance(value, Sequence) or len(value) != 2:
        raise TypeError(f"{what} must be a pair (low, high), not {value!r}")
    low = check_float(value[0], f"the low end of {what}")
    return low, check_float(value[1], f"the high end of {what}", low)


def between(low: float, high: float) -> Tensor:
    """One uniform number for each sample."""
    return ops.uniform(()) * (high - low) + low if low != high else ops.constant(low)


class Augmentation(Layer):
    """A layer that changes samples at random while training. Its draws follow from the model's seed."""


@layer_fields
class _ValueChange(Augmentation):
    """An augmentation whose results may be clipped to the range of the data."""

    _: KW_ONLY
    clip: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clip is not None:
            check_interval(self.clip, "clip")

    def _changed(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        y = self._changed(x)
        return ops.by_mode(y if self.clip is None else ops.clip(y, low=self.clip[0], high=self.clip[1]), x)


@layer_fields
class _RandomFactor(_ValueChange):
    """An augmentation that draws one factor within `amount` of 1 for each sample."""

    amount: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(self.amount, "amount")

    def _factor(self) -> Tensor:
        return between(1 - self.amount, 1 + self.amount)


@built_in
class RandomBrightness(_RandomFactor):
    """In training, y = f·x, with one factor f for each sample. At inference, y = x.

    Args:
        amount: From 0 to 1. f is uniform from 1 − amount to 1 + amount.
        clip: (low, high), to limit the changed values to the range of the data.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    def _changed(self, x: Tensor) -> Tensor:
        return x * self._factor()


@built_in
class RandomContrast(_RandomFactor):
    """In training, y = m + f·(x − m), with each sample's mean m and one factor f for it. At inference, y = x.

    Args:
        amount: From 0 to 1. f is uniform from 1 − amount to 1 + amount.
        clip: (low, high), to limit the changed values to the range of the data.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    def _changed(self, x: Tensor) -> Tensor:
        factor = self._factor()
        return x * factor + ops.mean(x) * (1 - factor)


@built_in
class GaussianNoise(_ValueChange):
    """In training, y = x + std·n, with a standard normal n for each value. At inference, y = x.

    Args:
        std: The standard deviation of the noise.
        clip: (low, high), to limit the noisy values to the range of the data.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    std: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.std, "std", 0)

    def _changed(self, x: Tensor) -> Tensor:
        return x + ops.normal(x) * self.std


@built_in
class RandomErasing(Augmentation):
    """In training, a random box of a sample is set to `fill` in all channels (Zhong et al., 2017). At inference, y = x.

    The input is (channels, *spatial), and so is the output. The box lies within the sample; a side that would be too
    long for that is shortened.

    Args:
        probability: The share of the samples that lose a box.
        area: The box's share of the sample is uniform between these two.
        ratio: The box's height over its width, each as a share of the sample's, is log-uniform between these two.
        fill: The value inside the box.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    probability: float = 0.5
    _: KW_ONLY
    area: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    fill: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(self.probability, "probability")
        check_positive(check_interval(self.area, "area")[0], "area")
        check_fraction(self.area[1], "area")
        check_positive(check_interval(self.ratio, "ratio")[0], "ratio")
        check_float(self.fill, "fill")

    def forward(self, x: Tensor) -> Tensor:
        rank = spatial_rank(x)
        # Each side of the box is a share of its axis. Their product is the area, and the ratio stretches the last two.
        log_side = ops.log(between(*self.area)) / rank
        stretch = between(*map(math.log, self.ratio)) / 2
        log_sides = [log_side] if rank == 1 else [*[log_side] * (rank - 2), log_side + stretch, log_side - stretch]
        erased = ops.uniform(()) < self.probability
        for axis, (cells, log_share) in enumerate(zip(x.shape[1:], log_sides, strict=True)):
            side = ops.minimum(ops.floor(ops.exp(log_share) * cells + 0.5), cells)
            start = ops.floor(ops.uniform(()) * (cells + 1 - side))
            from_middle = positions(cells, rank - axis - 1) - (start + (side - 1) / 2)
            erased = erased * (abs(from_middle) < side / 2)
        return ops.by_mode(ops.where(erased, self.fill, x), x)


@built_in
class Mixup(Augmentation):
    """In training, y = λ·x + (1 − λ)·x′, where x′ is the batch's next sample (Zhang et al., 2018). At inference, y = x.

    Each sample has its own λ, which is at least one half. `fit` mixes the targets alike. Called on several tensors, the
    layer mixes them all alike and returns a tuple.

    Args:
        alpha: λ is the larger of b and 1 − b, with b drawn from Beta(alpha, alpha). A larger alpha mixes more.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    alpha: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.alpha, "alpha")

    def forward(self, x: Tensor, *others: Tensor) -> Tensor | tuple[Tensor, ...]:
        share = larger_beta(self.alpha)
        mixed = [mix(each, share) for each in (x, *others)]
        marked = [followed_by_targets(y, mixed[0], fill=None, nearest=None) for y in mixed]
        results = tuple(map(ops.by_mode, marked, (x, *others)))
        return results if others else results[0]
