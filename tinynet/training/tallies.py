"""Accumulating, on the host and in float64, the metrics that are not means over batches.

A tally is given a slice of steps at a time. Where slices end depends on timing, so no tally's result depends on that.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from tinynet.ir.tensor import Array, Tensor


class Tally(ABC):
    """What one process has seen of one metric."""

    @abstractmethod
    def add(self, arrays: Sequence[Array]) -> None:
        """Count some samples, given the values of the `TracedScore.tensors` for them."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Count the samples of another rank's tally too."""

    @abstractmethod
    def value(self) -> float:
        """Return the metric, or NaN if it is undefined on the samples seen."""


class TracedScore(NamedTuple):
    """The batched tensors that a step outputs for a metric, and how to start a tally of them."""

    name: str
    tensors: Sequence[Tensor]
    new_tally: Callable[[], Tally]


def _by_channel(array: Array) -> Array:
    """Return samples of (N, C, *spatial) as (N·pixels, C)."""
    return np.moveaxis(array, 1, -1).reshape(-1, array.shape[1]) if array.ndim > 1 else array[:, None]


def _sum_in_order(total: Array, rows: Array) -> Array:
    """Add each row to `total`, from first to last. Unlike `sum`, `cumsum` does not reorder the additions."""
    return np.array(np.concatenate([total[None], rows]).cumsum(0)[-1])


class MeanTally(Tally):
    """The mean of a value of each sample. It takes the values, and whether each counts."""

    def __init__(self) -> None:
        self.sums = np.zeros(2)  # Of the values that count, and of 1 for each.

    def add(self, arrays: Sequence[Array]) -> None:
        values, counted = arrays
        kept = values[counted > 0]
        self.sums = _sum_in_order(self.sums, np.stack([kept, np.ones_like(kept)], axis=1))

    def merge(self, other: Self) -> None:
        self.sums += other.sums

    def value(self) -> float:
        return float(self.sums[0] / self.sums[1]) if self.sums[1] else math.nan


class ClassTally(Tally):
    """An F-score, of which precision and recall are the extremes. It takes predicted and true classes.

    `recall_share` is β² / (1 + β²). With `multi_label`, each of the `classes` has a channel of zeros and ones.
    """

    def __init__(self, classes: int, multi_label: bool, recall_share: float, average: str) -> None:
        self.multi_label, self.recall_share, self.average = multi_label, recall_share, average
        self.counts = np.zeros((3, classes), np.int64)  # For each class: right, predicted and actual.

    def add(self, arrays: Sequence[Array]) -> None:
        predicted, labels = map(_by_channel, arrays)
        if self.multi_label:
            predicted, actual = (predicted > 0) & (labels >= 0), labels > 0
            self.counts += [(predicted & actual).sum(0), predicted.sum(0), actual.sum(0)]
            return
        classes, labelled = self.counts.shape[1], labels >= 0
        # An output of NaN has no largest channel, and decodes to a class beyond the last.
        predicted, actual = np.fmin(predicted[labelled], classes - 1).astype(np.intp), labels[labelled].astype(np.intp)
        self.counts += [np.bincount(x, minlength=classes) for x in (actual[predicted == actual], predicted, actual)]

    def merge(self, other: Self) -> None:
        self.counts += other.counts

    def value(self) -> float:
        counts = self.counts
        if self.average == "binary":
            counts = counts[:, 1:]
        elif self.average == "micro":
            counts = counts.sum(1, keepdims=True)
        elif not self.multi_label:
            counts = counts[:, counts.any(0)]  # A class that is neither present nor predicted has no score.
        right, predicted, actual = counts
        total = self.recall_share * actual + (1 - self.recall_share) * predicted
        scores = np.divide(right, total, np.zeros(len(total)), where=total > 0)
        weights = actual if self.average == "weighted" else np.ones(len(scores))
        return float(scores @ weights / max(weights.sum(), 1))


def _area_under_roc(positives: Array, negatives: Array) -> float:
    """Return the chance that a positive outranks a negative, with ties as one half (the Mann–Whitney statistic)."""
    negatives = np.sort(negatives)
    outranked = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(outranked.sum() / (2 * len(positives) * len(negatives)))


class RankTally(Tally):
    """The mean area under the ROC curves of the classes. It takes outputs and true classes, and keeps them all.

    With `binary`, each channel has labels of its own. With `logits`, the classes are ranked by their softmax.
    """

    def __init__(self, binary: bool, logits: bool) -> None:
        self.binary, self.logits = binary, logits
        self.parts: list[list[Array]] = []

    def add(self, arrays: Sequence[Array]) -> None:
        self.parts.append([np.array(_by_channel(array)) for array in arrays])

    def merge(self, other: Self) -> None:
        self.parts += other.parts

    def value(self) -> float:
        scores, labels = (np.concatenate(arrays) for arrays in zip(*self.parts, strict=True))
        if np.isnan(scores).any():
            return math.nan
        if self.logits:
            scores = np.exp(scores.astype(np.float64) - scores.max(1, keepdims=True))
            scores /= scores.sum(1, keepdims=True)
        areas = []
        for channel in range(scores.shape[1]) if self.binary or scores.shape[1] > 2 else [1]:
            truth, wanted = (labels[:, channel], 1) if self.binary else (labels[:, 0], channel)
            positives, negatives = scores[truth == wanted, channel], scores[(truth != wanted) & (truth >= 0), channel]
            if len(positives) and len(negatives):
                areas.append(_area_under_roc(positives, negatives))
        return float(np.mean(areas)) if areas else math.nan


class ResidualTally(Tally):
    """The mean R² of the channels. It takes outputs, targets, and whether each counts."""

    def __init__(self, channels: int) -> None:
        # Targets are summed as distances from a channel's first, so that a large mean costs their variance no digits.
        self.origin = np.full(channels, np.nan)
        self.sums = np.zeros((4, channels))  # Of 1, the distance, its square, and the squared error.

    def add(self, arrays: Sequence[Array]) -> None:
        outputs, targets, counted = (_by_channel(array).astype(np.float64) for array in arrays)
        first_counted = targets[counted.argmax(0), np.arange(targets.shape[1])]
        self.origin = np.where(self.sums[0] > 0, self.origin, first_counted)
        distances = targets - self.origin
        rows = np.stack([counted, distances, distances**2, (outputs - targets) ** 2], axis=1)
        self.sums = _sum_in_order(self.sums, np.where(counted[:, None] > 0, rows, 0))

    def merge(self, other: Self) -> None:
        self.origin = np.where(self.sums[0] > 0, self.origin, other.origin)
        count, total, squares, errors = other.sums
        shift = other.origin - self.origin
        self.sums += [count, total + count * shift, squares + shift * (2 * total + count * shift), errors]

    def value(self) -> float:
        count, total, squares, errors = self.sums[:, self.sums[0] > 0]
        variation = squares - total**2 / count
        # As in scikit-learn, a constant target scores 1 if it is met exactly, and otherwise 0.
        unexplained = np.divide(errors, variation, np.sign(errors), where=variation > 0)
        return float(1 - unexplained.mean()) if len(count) else math.nan
