"""Losses and metrics as weighted means, and their totals over many steps."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tinynet import ops
from tinynet.ir.tensor import Array, Tensor


class Metric(NamedTuple):
    """A mean of `terms`. A step gives only sums, so that the mean over any number of steps is exact."""

    name: str
    terms: Tensor
    weights: Tensor | None = None
    share: float | None = None  # its factor in the loss; None for a metric

    def total(self, *, batch: bool = True) -> Tensor:
        return ops.sum(self.terms if self.weights is None else self.terms * self.weights, batch=batch)

    def weight(self, *, batch: bool = True) -> Tensor:
        if self.weights is None:
            return (ops.batch_size() if batch else ops.constant(1.0)) * self.terms.size
        return ops.sum(self.weights, batch=batch) * (self.terms.size / self.weights.size)


def sums(measures: Sequence[Metric]) -> list[Tensor]:
    """A step's input to a `MetricAccumulator`: totals, losses first, then the weights that are not plain counts."""
    return [m.total() for m in measures] + [m.weight() for m in measures if m.weights is not None]


def combined(losses: Sequence[Metric], divisors: Iterable[Tensor], *, batch: bool = True) -> Tensor:
    """The loss: each measure's total over its divisor, times its share."""
    total = ops.constant(0.0)
    for measure, divisor in zip(losses, divisors, strict=True):
        safe = divisor if measure.weights is None else ops.where(divisor, divisor, 1.0)
        total += measure.total(batch=batch) * (measure.share or 0.0) / safe
    return total


def step_loss(losses: Sequence[Metric], samples: Tensor, mean_weights: Tensor) -> Tensor:
    """What a step on that many samples lowers. Its expected gradient is the same at every batch size."""
    return combined(losses, [samples * m.terms.size * mean_weights[place] for place, m in enumerate(losses)])


class MetricAccumulator:
    """Means over steps. Sums are taken one step after another, so they do not depend on how a run was sliced."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {}
        self.weights: dict[str, float] = {}
        self.shares: dict[str, float | None] = {}

    def add(self, measures: Sequence[Metric], samples: int, results: Sequence[Array]) -> None:
        next_weights = len(measures)
        for place, (name, terms, weights, share) in enumerate(measures):
            total, weight = self.totals.get(name, 0.0), self.weights.get(name, 0.0)
            size = terms.size  # samples of any size count alike
            if weights is None:
                weight += samples
            else:
                size = 1 if share is None else size  # accuracy counts pixels, as the confusion matrix does
                for value in results[next_weights].tolist():
                    weight += value / size
                next_weights += 1
            for value in results[place].tolist():
                total += value / size
            self.totals[name], self.weights[name], self.shares[name] = total, weight, share

    def means(self) -> dict[str, float]:
        """NaN for a measure with nothing to count."""
        means, loss = {"loss": 0.0}, 0.0
        for name, share in self.shares.items():
            weight = self.weights[name]
            means[name] = self.totals[name] / weight if weight else math.nan
            if share:
                loss += share * means[name]
        means["loss"] = loss
        return means

    def check_counted(self, where: str) -> None:
        for name, share in self.shares.items():
            if not self.weights[name] and share != 0:
                raise nothing_counts(name, where)


def nothing_counts(name: str, where: str) -> ValueError:
    return ValueError(
        f"nothing in {where} counts towards {name}: every target is ignored, unlabelled or has a weight of 0; "
        "check ignore_label, class_weight and sample_weight"
    )
