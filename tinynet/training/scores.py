"""`tn.metrics`: the metrics for which higher is better. Their definitions are scikit-learn's and scikit-image's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import ClassVar, NamedTuple, TypeAlias

from tinynet import ops
from tinynet._util.checks import check_choice
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.pointwise import broadcast_like
from tinynet.training.classes import ClassLabels
from tinynet.training.losses import structural
from tinynet.training.losses.base import safe_ratio
from tinynet.training.probabilities import output_semantics
from tinynet.training.tallies import ClassTally, MeanTally, RankTally, ResidualTally, Tally, TracedScore

__all__ = ["AUC", "F1", "PSNR", "R2", "SSIM", "Precision", "Recall"]

_AVERAGES = dict.fromkeys(["binary", "macro", "micro", "weighted"])
_DECIBELS = 10 / math.log(10)

Traced: TypeAlias = tuple[Sequence[Tensor], Callable[[], Tally]]  # The tensors that a step outputs, and their tally.


class Scored(NamedTuple):
    """One output of a model with its target, as a metric sees them."""

    output: Tensor
    target: Tensor
    counted: Tensor | None  # 1 for each sample, pixel or value that counts, or None if all do.
    classes: ClassLabels | None  # Given if the metric `reads_classes`.


class Score(ABC):
    """A metric of a whole data set, for which higher is better."""

    reads_classes: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """Its key in the history."""
        return type(self).__name__.lower()

    def check_targets(self, targets: Array, what: str) -> None:  # noqa: B027  # Most metrics take any targets.
        """Refuse targets for which the result would mislead. `what` names them."""

    @abstractmethod
    def trace(self, scored: Scored) -> Traced:
        """Return what a step must output for this metric, and how to tally that."""

    def traced(
        self, name: str, output: Tensor, target: Tensor, counted: Tensor | None, classes: ClassLabels | None
    ) -> TracedScore:
        """Return the result of `trace`, under a name of the history."""
        return TracedScore(name, *self.trace(Scored(output, target, counted, classes)))

    def _counted_values(self, scored: Scored) -> Tensor:
        """Return 1 for each output value that counts, having checked that each has a target."""
        output, target = scored.output, scored.target
        if target.shape != output.shape:
            raise ValueError(f"{self.name} needs targets in the output's shape, {output.shape}, not {target.shape}")
        return broadcast_like(1.0 if scored.counted is None else scored.counted, output)


@dataclass(frozen=True)
class _FScore(Score):
    """What precision, recall and F1 share."""

    average: str | None = None

    reads_classes = True
    _recall_share: ClassVar[float]

    def __post_init__(self) -> None:
        if self.average is not None:
            check_choice(self.average, _AVERAGES, "average")

    @property
    def name(self) -> str:
        return super().name if self.average is None else f"{super().name}_{self.average}"

    def trace(self, scored: Scored) -> Traced:
        assert scored.classes
        predicted, labels, classes = scored.classes
        multi_label = predicted.shape[:1] > (1,)
        is_binary = classes == 2 and not multi_label
        if self.average == "binary" and not is_binary:
            raise ValueError('average="binary" needs two classes; choose "macro", "micro" or "weighted"')
        average = self.average or ("binary" if is_binary else "macro")
        classes = predicted.shape[0] if multi_label else classes
        return [predicted, labels], partial(ClassTally, classes, multi_label, self._recall_share, average)


@dataclass(frozen=True)
class Precision(_FScore):
    """The share of a class's predictions that are right, TP / (TP + FP). It is also named "precision".

    Args:
        average: "binary" scores class 1 alone, "macro" is the mean over the classes, "weighted" weights that by their
            frequencies, and "micro" pools their counts. By default it is "binary" for two classes, else "macro".
    """

    _recall_share = 0.0


@dataclass(frozen=True)
class Recall(_FScore):
    """The share of a class's members that are found, TP / (TP + FN). It is also named "recall".

    Args:
        average: As for `Precision`.
    """

    _recall_share = 1.0


@dataclass(frozen=True)
class F1(_FScore):
    """The harmonic mean of precision and recall, 2·TP / (2·TP + FP + FN). It is also named "f1".

    Args:
        average: As for `Precision`.
    """

    _recall_share = 0.5


@dataclass(frozen=True)
class AUC(Score):
    """The exact area under the ROC curve, also named "auc". It keeps every output of an epoch in memory.

    With more than two classes, or several labels, it is the mean of each one's area against the rest. Those that are
    always or never present are left out.
    """

    reads_classes = True

    def trace(self, scored: Scored) -> Traced:
        assert scored.classes
        output, labels = scored.output, scored.classes.labels
        binary = labels.shape == output.shape
        return [output, labels], partial(RankTally, binary, not (binary or output_semantics(output).activations))


@dataclass(frozen=True)
class R2(Score):
    """The coefficient of determination, also named "r2".

    It is the mean over the channels of 1 − Σ (target − output)² / Σ (target − mean(target))².
    """

    def trace(self, scored: Scored) -> Traced:
        channels = math.prod(scored.output.shape[:1])
        return [scored.output, scored.target, self._counted_values(scored)], partial(ResidualTally, channels)


def _sample_means(values: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's mean of the values that count, and their number."""
    count = ops.sum(counted)
    return safe_ratio(ops.sum(values * counted), count), count


@dataclass(frozen=True)
class PSNR(Score):
    """The peak signal-to-noise ratio in decibels, also named "psnr": the mean over the samples of

        10 · log10(data_range² / mean((output − target)²)).

    Args:
        data_range: The distance from the least possible value to the greatest. By default it is 1, and targets that
            span far more are refused.
    """

    data_range: float | None = None

    def __post_init__(self) -> None:
        structural.data_range_or_default(self.data_range)

    def check_targets(self, targets: Array, what: str) -> None:
        structural.check_default_range(self.data_range, targets, what, "tn.metrics.PSNR")

    def trace(self, scored: Scored) -> Traced:
        counted = self._counted_values(scored)
        error, count = _sample_means((scored.output - scored.target) ** 2, counted)
        peak = structural.data_range_or_default(self.data_range)
        return [_DECIBELS * (2 * math.log(peak) - ops.log(error)), count], MeanTally


@dataclass(frozen=True)
class SSIM(Score):
    """The mean structural similarity of the samples, also named "ssim". The loss `tn.SSIM` is one minus this.

    Args:
        data_range: The distance from the least possible value to the greatest. By default it is 1, and targets that
            span far more are refused.
        window: The odd side of a window. By default it is 7, or 11 with `gaussian`.
        gaussian: Weight each window by a Gaussian, as `tn.SSIM` describes.
    """

    data_range: float | None = None
    _: KW_ONLY
    window: int | None = None
    gaussian: bool = False

    def __post_init__(self) -> None:
        self._loss()

    def check_targets(self, targets: Array, what: str) -> None:
        structural.check_default_range(self.data_range, targets, what, "tn.metrics.SSIM")

    def _loss(self) -> structural.SSIM:
        return structural.SSIM(self.data_range, window=self.window, gaussian=self.gaussian)

    def trace(self, scored: Scored) -> Traced:
        self._counted_values(scored)
        loss, (output, target, counted, _) = self._loss(), scored
        terms, weights = loss.terms(output, target), loss._term_weights(target, output.shape, counted)
        return _sample_means(1 - terms, broadcast_like(1.0 if weights is None else weights, terms)), MeanTally


NAMED_SCORES = {score.name: score for score in (AUC(), F1(), Precision(), Recall(), R2(), PSNR(), SSIM())}
