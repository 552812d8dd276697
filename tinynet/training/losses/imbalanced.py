"""Losses for classes of very different frequencies. Each reads its targets as one of the cross-entropies does."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from tinynet import ops
from tinynet._util.checks import check_bool, check_float, check_positive
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.training.losses.base import Loss, as_batched, channel_sum
from tinynet.training.losses.classification import BinaryCrossEntropy, ClassLoss, CrossEntropy

_MIN_MISS = 1e-12  # The gradient of a power below 1 is infinite at zero.


@dataclass(frozen=True, kw_only=True)
class _BinaryOrCategorical(ClassLoss):
    """A loss that is binary for one channel or with `multi_label`, and otherwise has a class in each channel."""

    multi_label: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool(self.multi_label, "multi_label")

    def _cross_entropy(self, shape: Shape) -> BinaryCrossEntropy | CrossEntropy:
        kind = BinaryCrossEntropy if self.multi_label or shape[:1] in ((), (1,)) else CrossEntropy
        return kind(class_weight=self.class_weight, ignore_label=self.ignore_label)

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        return self._cross_entropy(output.shape).targets(y, output, what)

    def _counts(self, targets: Array, shape: Shape) -> Array:
        return self._cross_entropy(shape)._counts(targets, shape)

    def _target_shape(self, shape: Shape) -> Shape:
        return self._cross_entropy(shape)._target_shape(shape)

    def _target_shapes(self, shape: Shape) -> Sequence[Shape]:
        return self._cross_entropy(shape)._target_shapes(shape)

    def _beside(self, others: Sequence[Loss], shape: Shape) -> Self:
        """Also be multi-label if another part is."""
        binary = any(isinstance(loss, BinaryCrossEntropy) or getattr(loss, "multi_label", False) for loss in others)
        return dataclasses.replace(super()._beside(others, shape), multi_label=binary)


@dataclass(frozen=True)
class Focal(_BinaryOrCategorical):
    """The focal loss (Lin et al., 2017): a cross-entropy in which examples that are already right count less.

        loss = mean(−Σ_c t[c] · (1 − p[c])^gamma · log p[c])

    Outputs and targets are those of `CrossEntropy` or, for one channel, of `BinaryCrossEntropy`.

    Args:
        gamma: How much less the easy examples count. With 0 the loss is the cross-entropy.
        class_weight: As for the cross-entropies. The paper's α is `class_weight=[1 − α, α]`.
        ignore_label: A label whose samples or pixels are left out.
        multi_label: Take each channel for a binary decision of its own.
    """

    gamma: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.gamma, "gamma", 0)

    def _focus(self, miss: Tensor) -> Tensor:
        return ops.maximum(miss, _MIN_MISS) ** self.gamma

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        base = self._cross_entropy(output.shape)
        predicted = base._probabilities(output)
        if isinstance(base, CrossEntropy):
            return -channel_sum(self._focus(1 - predicted) * base._terms_by_class(output, target))
        share = base._shares(target, output.shape)
        return self._focus(share * (1 - predicted) + (1 - share) * predicted) * base.terms(output, target)

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        return self._cross_entropy(shape).weights(target, shape)


@dataclass(frozen=True)
class Dice(_BinaryOrCategorical):
    """The soft Dice loss for segmentation (Milletari et al., 2016): one minus the overlap of prediction and mask.

        loss = mean(1 − (2 · Σ p·t + smooth) / (Σ p + Σ t + smooth))

    The sums are over the pixels of one channel of one sample, and the mean is over channels and samples, so the loss
    does not depend on the batch size. Outputs and targets are those of `CrossEntropy` or, for one channel, of
    `BinaryCrossEntropy`. Weights for each pixel multiply the pixels in all three sums.

    Args:
        class_weight: Each class's weight in the mean, in any form that `CrossEntropy` takes. `{0: 0}` leaves out the
            score of the background. It needs a channel for each class.
        ignore_label: A label whose pixels are left out.
        multi_label: Take each channel for a binary mask of its own.
        smooth: The number of pixels added to both sides of the ratio, so that an empty mask can be matched.
    """

    _: KW_ONLY
    smooth: float = 1.0

    _per_pixel = False
    _name_suffix = "_loss"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.smooth, "smooth")

    def _pixel_weights(self, target: Tensor, shape: Shape, sample_weights: Tensor | None) -> Tensor | None:
        if len(shape) < 2:
            raise ValueError(f"Dice compares masks, so it needs outputs of (classes, *pixels), not {shape}")
        unweighted = dataclasses.replace(self._cross_entropy(shape), class_weight=None)
        for_pixels = sample_weights is not None and bool(sample_weights.shape)
        return unweighted._term_weights(target, shape, sample_weights if for_pixels else None)

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return self._weighted_terms(output, target, None)

    def _weighted_terms(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> Tensor:
        base, weights = self._cross_entropy(output.shape), self._pixel_weights(target, output.shape, sample_weights)
        predicted, mask = base._probabilities(output), base._shares(target, output.shape)

        def total(x: Tensor) -> Tensor:
            return ops.sum(x if weights is None else x * weights, axis=tuple(range(1, len(x.shape))))

        return 1 - (2 * total(predicted * mask) + self.smooth) / (total(predicted + mask) + self.smooth)

    def _aligned(self, sample_weights: Tensor, shape: Shape) -> Tensor:
        """Leave out only the masks in which no pixel counts."""
        return ops.max(sample_weights, axis=tuple(range(1, len(shape)))) > 0

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        pixels = self._pixel_weights(target, shape, None)
        labelled = None if pixels is None else self._aligned(pixels, shape)
        if self.class_weight is None:
            return labelled
        if isinstance(self._cross_entropy(shape), BinaryCrossEntropy):
            raise ValueError("Dice scores only the foreground of a binary mask, so it takes no class_weight there")
        by_class = as_batched(ops.constant(np.array(self._class_weights(shape[0]))))
        return by_class if labelled is None else by_class * labelled
