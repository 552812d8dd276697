"""Losses and metrics as weighted means, and their accumulation over many steps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tinynet import ops
from tinynet.ir.tensor import Array, Tensor
from tinynet.training.distributed import ProcessGroup

if TYPE_CHECKING:
    from tinynet.training.tallies import Tally, TracedScore

_MAX_PYTHON_SUM = 64  # Up to this many values, a Python loop is quicker than calling NumPy.


class Metric(NamedTuple):
    """A reported value, loss or metric: the mean of `terms`, weighted by `weights`.

    A step outputs sums rather than means, so that the mean over any number of steps of any sizes is exact.
    """

    name: str
    terms: Tensor
    weights: Tensor | None = None
    loss_weight: float | None = None  # Its output's factor in the total loss, or None if it is only reported.
    part: int = 0  # A sum of losses is several metrics of one name. This is a position among them,
    factor: float = 1.0  # and this is that part's factor.

    def total(self, *, batch: bool = True) -> Tensor:
        """Return the weighted sum of the terms, over the batch or for each sample."""
        if not self.terms.batched:  # The learning rate.
            return self.terms * ops.batch_size()
        return ops.sum(self.terms if self.weights is None else self.terms * self.weights, batch=batch)

    def weight(self, *, batch: bool = True) -> Tensor:
        """Return the sum of the terms' weights, over the batch or for each sample."""
        if self.weights is None:
            return (ops.batch_size() if batch else ops.constant(1.0)) * self.terms.size
        return ops.sum(self.weights, batch=batch) * (self.terms.size / self.weights.size)


def metric_tensors(metrics: Sequence[Metric]) -> list[Tensor]:
    """Return each metric's terms, followed by its weights if it has any."""
    return [tensor for metric in metrics for tensor in (metric.terms, metric.weights) if tensor is not None]


def step_sums(metrics: Sequence[Metric]) -> list[Tensor]:
    """Return what a step outputs for `MetricAccumulator.add`: all totals, then the weights of the weighted metrics."""
    totals = [metric.total() for metric in metrics]
    return totals + [metric.weight() for metric in metrics if metric.weights is not None]


def score_tensors(scores: Sequence[TracedScore]) -> list[Tensor]:
    """Return what a step outputs for `MetricAccumulator.add` after its `step_sums`."""
    return [tensor for score in scores for tensor in score.tensors]


def losses_among(metrics: Sequence[Metric]) -> list[Metric]:
    """Return the parts of the total loss, which come before all other metrics."""
    return [metric for metric in metrics if metric.loss_weight is not None]


def combined_loss(losses: Sequence[Metric], divisors: Iterable[Tensor], *, batch: bool = True) -> Tensor:
    """Return the sum over the outputs of loss weight × total / divisor."""
    combined = ops.constant(0.0)
    for loss, divisor in zip(losses, divisors, strict=True):
        nonzero = divisor if loss.weights is None else ops.where(divisor, divisor, 1.0)
        combined += loss.total(batch=batch) * ((loss.loss_weight or 0.0) * loss.factor) / nonzero
    return combined


def step_loss(losses: Sequence[Metric], samples: Tensor, mean_weights: Tensor) -> Tensor:
    """Return the loss that a step on `samples` samples minimises.

    It divides by the data set's mean weights, so its expected gradient is the same at every batch size.
    """
    divisors = [samples * loss.terms.size * mean_weights[position] for position, loss in enumerate(losses)]
    return combined_loss(losses, divisors)


def _add_in_order(total: float, values: Array, divisor: int) -> float:
    """Add each value over `divisor` to `total`, in float64 and strictly from first to last."""
    if len(values) > _MAX_PYTHON_SUM:
        terms = np.concatenate([[total], values.astype(np.float64) / divisor])
        with np.errstate(invalid="ignore"):  # A metric may be infinite, with either sign.
            return float(terms.cumsum()[-1])  # Unlike `sum`, `cumsum` does not reorder the additions.
    for value in values.tolist():
        total += value / divisor
    return total


class MetricAccumulator:
    """Means over many steps. The steps are added in order, so a mean does not depend on how the run was sliced."""

    def __init__(self) -> None:
        self._metrics: Sequence[Metric] = ()  # Every step of a run has the same ones, in the same order.
        self._totals: list[float] = []
        self._weights: list[float] = []
        self._tallies: dict[str, Tally] = {}

    def add(
        self, metrics: Sequence[Metric], samples: int, results: Sequence[Array], scores: Sequence[TracedScore] = ()
    ) -> None:
        """Add some steps on `samples` samples in all. `results` holds their `step_sums` and `score_tensors`."""
        next_result = len(metrics)
        if not self._metrics:
            self._metrics, self._totals, self._weights = metrics, [0.0] * next_result, [0.0] * next_result
        totals, weights = self._totals, self._weights
        for position, metric in enumerate(metrics):
            # Dividing by the number of terms makes samples of different sizes count alike.
            divisor = metric.terms.size
            if metric.weights is None:
                weights[position] += samples
            else:
                if metric.loss_weight is None:
                    divisor = 1  # A weighted metric such as accuracy counts pixels, as the confusion matrix does.
                weights[position] = _add_in_order(weights[position], results[next_result], divisor)
                next_result += 1
            totals[position] = _add_in_order(totals[position], results[position], divisor)
        for name, tensors, new_tally in scores:
            arrays = results[next_result : next_result + len(tensors)]
            next_result += len(tensors)
            if len(arrays[0]):  # An MPI rank may have had no samples.
                self._tallies.setdefault(name, new_tally()).add(arrays)

    def sum_over_ranks(self, group: ProcessGroup) -> None:
        """Include the other ranks' sums."""
        if group.size > 1:
            sums = group.all_sum({"totals": np.array(self._totals), "weights": np.array(self._weights)})
            self._totals, self._weights = sums["totals"].tolist(), sums["weights"].tolist()

    def means(self) -> dict[str, float]:
        """Return each mean, which is NaN if nothing counted towards it, and the total loss under "loss"."""
        means, total_loss = {"loss": 0.0}, 0.0
        for position, (name, _, _, loss_weight, part, factor) in enumerate(self._metrics):
            weight = self._weights[position]
            mean = factor * self._totals[position] / weight if weight else math.nan
            means[name] = means[name] + mean if part else mean
            if loss_weight:
                total_loss += loss_weight * mean
        means["loss"] = total_loss
        return means

    def scores(self, group: ProcessGroup) -> dict[str, float]:
        """Return the value of each score, over the samples of all ranks. Call it once, at the end."""
        merged, *others = group.all_gather(self._tallies)
        for tallies in others:
            for name, tally in tallies.items():
                merged[name].merge(tally)  # Rank 0 has samples whenever another has.
        return {name: tally.value() for name, tally in merged.items()}

    def check_counted(self, where: str) -> None:
        """Refuse data in which nothing counted towards a metric, or towards a loss whose weight is not zero."""
        if all(self._weights):
            return
        for metric, weight in zip(self._metrics, self._weights, strict=True):
            if not weight and metric.loss_weight != 0:
                raise nothing_counts_error(metric.name, where)


def nothing_counts_error(name: str, where: str) -> ValueError:
    """Return the error for data in which every term of the metric `name` has a weight of zero."""
    return ValueError(
        f"nothing in {where} counts towards {name}: every target is ignored, unlabelled or has a weight of 0; "
        "check ignore_label, class_weight and sample_weight"
    )
