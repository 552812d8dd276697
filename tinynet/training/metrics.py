"""Losses and metrics as weighted means, and their accumulation over many steps."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tinynet import ops
from tinynet.ir.tensor import Array, Tensor

_MAX_PYTHON_SUM = 64  # Up to this many values, a Python loop is quicker than calling NumPy.


class Metric(NamedTuple):
    """A reported value, loss or metric: the mean of `terms`, weighted by `weights`.

    A step outputs sums rather than means, so that the mean over any number of steps of any sizes is exact.
    """

    name: str
    terms: Tensor
    weights: Tensor | None = None
    loss_weight: float | None = None  # Its factor in the total loss, or None if it is only reported.

    def total(self, *, batch: bool = True) -> Tensor:
        """Return the weighted sum of the terms, over the batch or for each sample."""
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


def combined_loss(losses: Sequence[Metric], divisors: Iterable[Tensor], *, batch: bool = True) -> Tensor:
    """Return the sum over the outputs of loss weight × total / divisor."""
    combined = ops.constant(0.0)
    for loss, divisor in zip(losses, divisors, strict=True):
        nonzero = divisor if loss.weights is None else ops.where(divisor, divisor, 1.0)
        combined += loss.total(batch=batch) * (loss.loss_weight or 0.0) / nonzero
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
        self.totals: dict[str, float] = {}
        self.weights: dict[str, float] = {}
        self.loss_weights: dict[str, float | None] = {}

    def add(self, metrics: Sequence[Metric], samples: int, results: Sequence[Array]) -> None:
        """Add some steps on `samples` samples in all. `results` holds their `step_sums`, with a row for each step."""
        next_weights = len(metrics)
        for position, (name, terms, weights, loss_weight) in enumerate(metrics):
            # Dividing by the number of terms makes samples of different sizes count alike.
            divisor = terms.size
            if weights is None:
                self.weights[name] = self.weights.get(name, 0.0) + samples
            else:
                if loss_weight is None:
                    divisor = 1  # A weighted metric such as accuracy counts pixels, as the confusion matrix does.
                self.weights[name] = _add_in_order(self.weights.get(name, 0.0), results[next_weights], divisor)
                next_weights += 1
            self.totals[name] = _add_in_order(self.totals.get(name, 0.0), results[position], divisor)
            self.loss_weights[name] = loss_weight

    def means(self) -> dict[str, float]:
        """Return each mean, which is NaN if nothing counted towards it, and the total loss under "loss"."""
        means, total_loss = {"loss": 0.0}, 0.0
        for name, loss_weight in self.loss_weights.items():
            weight = self.weights[name]
            means[name] = self.totals[name] / weight if weight else math.nan
            if loss_weight:
                total_loss += loss_weight * means[name]
        means["loss"] = total_loss
        return means

    def check_counted(self, where: str) -> None:
        """Refuse data in which nothing counted towards a metric, or towards a loss whose weight is not zero."""
        for name, loss_weight in self.loss_weights.items():
            if not self.weights[name] and loss_weight != 0:
                raise nothing_counts_error(name, where)


def nothing_counts_error(name: str, where: str) -> ValueError:
    """Return the error for data in which every term of the metric `name` has a weight of zero."""
    return ValueError(
        f"nothing in {where} counts towards {name}: every target is ignored, unlabelled or has a weight of 0; "
        "check ignore_label, class_weight and sample_weight"
    )
