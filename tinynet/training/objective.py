"""What a run lowers and reports: a loss and metrics for each output, as ops, and their totals over many steps."""

import dataclasses
import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tinynet import checks, ops
from tinynet.graph.pointwise import broadcast_like
from tinynet.graph.rewrite import fingerprint
from tinynet.graph.tensor import Array, Shape, Spec, Tensor
from tinynet.layers.base import Input, trace, unmarked
from tinynet.samples import several
from tinynet.training.losses import MAE, MSE, Loss, get_loss

_METRICS: dict[str, Loss | None] = {"accuracy": None, "iou": None, "mse": MSE(), "mae": MAE()}


class Measure(NamedTuple):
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


def sums(measures: Sequence[Measure]) -> list[Tensor]:
    """What a step gives to a `Tally`: the totals, losses first, and then the weights that are not plain counts."""
    return [m.total() for m in measures] + [m.weight() for m in measures if m.weights is not None]


def combined(losses: Sequence[Measure], weights: Iterable[Tensor], *, batch: bool = True) -> Tensor:
    """The loss: each measure's total over its weight, times its share."""
    total = ops.constant(0.0)
    for measure, weight in zip(losses, weights, strict=True):
        divisor = weight if measure.weights is None else ops.where(weight, weight, 1.0)
        total += measure.total(batch=batch) * (measure.share or 0.0) / divisor
    return total


class Tally:
    """Means over steps. Sums are taken one step after another, so they do not depend on how a run was sliced."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {}
        self.weights: dict[str, float] = {}
        self.shares: dict[str, float | None] = {}

    def add(self, measures: Sequence[Measure], samples: int, results: Sequence[Array]) -> None:
        next_weights = len(measures)
        for place, (name, terms, weights, share) in enumerate(measures):
            total, weight = self.totals.get(name, 0.0), self.weights.get(name, 0.0)
            if weights is None:  # samples of any size count alike
                size, weight = terms.size, weight + samples
            else:
                size, weight = 1, functools.reduce(operator.add, results[next_weights].tolist(), weight)
                next_weights += 1
            for value in results[place].tolist():
                total += value / size
            self.totals[name], self.weights[name], self.shares[name] = total, weight, share

    def means(self) -> dict[str, float]:
        """With nothing to count, a loss is zero and a metric is NaN."""
        means, loss = {"loss": 0.0}, 0.0
        for name, share in self.shares.items():
            weight = self.weights[name]
            means[name] = self.totals[name] / weight if weight else math.nan if share is None else 0.0
            if share:
                loss += share * means[name]
        means["loss"] = loss
        return means


def _terms(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    terms = trace(loss.terms, (output, target))
    if not isinstance(terms, Tensor):
        raise TypeError(f"{loss!r} must return a tensor made with tn.ops from its arguments, not {terms!r}")
    return terms


def _each_sample(terms: Tensor) -> Tensor:
    return broadcast_like(terms, Spec(terms.shape, True))


def _metrics(given: Any) -> dict[str, Loss | None]:
    found: dict[str, Loss | None] = {}
    for metric in given if isinstance(given, list | tuple) else [given]:
        function = checks.choice(metric, _METRICS, "metric") if isinstance(metric, str) else get_loss(metric)
        name = metric if isinstance(metric, str) else repr(function)
        name = type(metric).__name__.lower() if isinstance(metric, Loss) else name
        if name in found or name == "loss" or name.startswith("val_"):
            raise ValueError(f"the name {name!r} is taken; give each metric function a name of its own")
        found[name] = function
    return found


@dataclass(frozen=True)
class Goal:
    """What is asked of one output."""

    loss: Loss
    share: float
    metrics: dict[str, Loss | None]  # None for those that count classes
    suffix: str  # tells the outputs apart in names

    def loss_measure(self, output: Tensor, target: Tensor, given: Tensor | None) -> Measure:
        terms, weights = _terms(self.loss, output, target), self.loss.weights(target, output.shape)
        if given is not None:
            if not terms.batched or (given.shape and terms.shape[1:] != given.shape[1:]):
                raise ValueError(f"sample_weight of {given.shape[1:]} a sample does not fit a loss that is {terms!r}")
            weights = given if weights is None else weights * given
        return Measure("loss" + self.suffix, _each_sample(terms), weights, self.share)

    def metric_measures(self, output: Tensor, target: Tensor) -> Iterable[Measure]:
        for name, metric in self.metrics.items():
            if metric is not None:
                if isinstance(metric, MSE | MAE) and target.shape != output.shape:
                    raise ValueError(f"the metric {name} needs targets in the output's shape, not labels")
                terms = _each_sample(_terms(metric, output, target))
                yield Measure(name + self.suffix, terms, metric.weights(target, output.shape))
            elif name == "accuracy":
                predicted, labels, _ = self.loss.classes(output, target)
                yield Measure(name + self.suffix, ops.equal(predicted, labels), labels > -1)


class Objective(tuple[Goal, ...]):
    """A goal for each output of a model."""

    @classmethod
    def of(cls, outputs: int, loss: Any, loss_weights: Any, metrics: Any) -> Self:
        losses = loss if isinstance(loss, list | tuple) else [loss] * outputs
        shares = [1.0] * outputs if loss_weights is None else loss_weights
        for what, items in (("loss", losses), ("loss_weights", shares)):
            if not isinstance(items, list | tuple) or len(items) != outputs:
                raise ValueError(f"{what} must list one item for each of the model's {outputs} outputs, not {items!r}")
        lists = several(metrics, outputs, "metrics") if metrics else [()] * outputs
        if outputs > 1 and not all(isinstance(item, list | tuple) for item in lists):
            raise ValueError('with several outputs, metrics is a list for each, such as [["accuracy"], []]')
        return cls(
            Goal(get_loss(one), checks.real(share, "a loss weight", 0), _metrics(asked), f"_{place}" * (outputs > 1))
            for place, (one, share, asked) in enumerate(zip(losses, shares, lists, strict=True))
        )

    def adapted(self, targets: Sequence[Array], outputs: Sequence[Tensor]) -> Self:
        return type(self)(
            dataclasses.replace(goal, loss=goal.loss.adapted(y, output.shape))
            for goal, y, output in zip(self, targets, outputs, strict=True)
        )

    def measures(self, outputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Tensor | None) -> list[Measure]:
        """A loss for each output, and then the metrics."""
        rows = list(zip(self, outputs, targets, strict=True))
        losses = [goal.loss_measure(output, target, weights) for goal, output, target in rows]
        return losses + [m for goal, output, target in rows for m in goal.metric_measures(output, target)]

    def key(self, outputs: Sequence[Tensor], targets: Sequence[Shape]) -> Hashable:
        """Equal for objectives with the same formulas now, whatever Python values a user's function may read."""
        given = [Input(y.shape) for y in outputs], [Input(shape) for shape in targets]
        measures = self.measures(*given, None)
        roots = [*given[0], *given[1], *(y for m in measures for y in (m.terms, m.weights) if y is not None)]
        return fingerprint(unmarked(roots)), tuple((m.name, m.share) for m in measures)
