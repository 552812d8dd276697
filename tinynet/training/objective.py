"""What a run lowers and reports: a loss and metrics for each output, as ops, and their totals over many steps."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tinynet import ops
from tinynet._util.arrays import real_array
from tinynet._util.checks import check_choice, check_float
from tinynet.inference.input_checks import as_tuple
from tinynet.ir.rewrite import fingerprint
from tinynet.ir.tensor import Array, Shape, Spec, Tensor
from tinynet.layers.tracing import Input, strip_layer_marks, trace
from tinynet.ops.pointwise import broadcast_like
from tinynet.training.classes import Classes, Reading
from tinynet.training.expectations import TracedTerms
from tinynet.training.losses import MAE, MSE, FunctionLoss, Loss, get_loss
from tinynet.training.metrics import Metric

_METRICS: dict[str, Loss | None] = {"accuracy": None, "iou": None, "mse": MSE(), "mae": MAE()}


def _terms(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    terms = trace(loss.terms, (output, target))
    if not isinstance(terms, Tensor):
        raise TypeError(f"{loss!r} must return a tensor made with tn.ops from its arguments, not {terms!r}")
    return terms


def _checked_terms(loss: Loss, output: Tensor, target: Tensor, *, own_targets: bool) -> Tensor:
    """With `own_targets`, a subclass has chosen the targets' shape, so it is not second-guessed."""
    terms = _terms(loss, output, target)
    if loss.classifies or (own_targets and target.shape != output.shape):
        return terms
    formula = TracedTerms(terms, output, target)
    if target.shape != output.shape and formula.broadcasts_target():
        raise ValueError(
            f"{loss!r} needs targets in the output's shape, {output.shape}, not labels or other targets of "
            f"{target.shape}, which it would broadcast; make one-hot targets with tn.ops.equal(target, classes), "
            "or repeat the targets if that is meant"
        )
    if formula.squashes_probabilities():
        raise ValueError(f"{loss!r} takes the output for logits, but the network ends in sigmoid; leave one out")
    return terms


def each_sample(terms: Tensor) -> Tensor:
    return broadcast_like(terms, Spec(terms.shape, True))


def _metrics(given: Any) -> dict[str, Loss | None]:
    found: dict[str, Loss | None] = {}
    for metric in given if isinstance(given, list | tuple) else [given]:
        function = check_choice(metric, _METRICS, "metric") if isinstance(metric, str) else get_loss(metric)
        name = metric if isinstance(metric, str) else repr(function)
        name = type(metric).__name__.lower() if isinstance(metric, Loss) else name
        if name in found or name == "loss" or name.startswith("val_"):
            raise ValueError(f"the name {name!r} is taken; give each metric function a name of its own")
        found[name] = function
    return found


@dataclass(frozen=True)
class OutputSpec:
    """What is asked of one output."""

    loss: Loss
    share: float
    metrics: dict[str, Loss | None]  # None for those that count classes
    suffix: str  # tells the outputs apart in names
    # Settled by the first targets, so that training, validation and every batch of a stream are scored alike.
    # The key says whether the targets have the output's shape.
    readings: dict[bool, Reading] = field(default_factory=dict)

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """The user's targets, checked for the loss and for each metric."""
        targets = self.loss.targets(y, output, what)
        for metric in self.metrics.values():
            if metric is not None and metric.classifies:
                metric.targets(targets, output, f"{what} (for the metric {type(metric).__name__})")
        if None in self.metrics.values() and len(targets):
            shape = targets.shape[1:]
            full = shape == output.shape
            if full not in self.readings:
                given = Input(output.shape), Input(shape)
                expects = TracedTerms(_terms(self.loss.adapted(targets, output.shape), *given), *given).expects()
                self.readings[full] = Reading.of(expects, output, targets)
            if not self.loss.classifies:
                self.readings[full].check(targets, output, what)
        return targets

    def adapted(self, targets: Array, shape: Shape) -> Self:
        metrics = {name: metric and metric.adapted(targets, shape) for name, metric in self.metrics.items()}
        return dataclasses.replace(self, loss=self.loss.adapted(targets, shape), metrics=metrics)

    def weights(self, target: Tensor, shape: Shape, given: Tensor | None) -> Tensor | None:
        """The loss's own weights times the `given` sample weights. `shape` is the output's."""
        own = self.loss.weights(target, shape)
        return own if given is None else given if own is None else own * given

    def classes(self, output: Tensor, target: Tensor, given: Tensor | None) -> Classes:
        found = self.readings[target.shape == output.shape].classes(self.loss, output, target)
        return found if given is None else found._replace(labels=ops.where(given, found.labels, -1.0))

    def loss_measure(self, output: Tensor, target: Tensor, given: Tensor | None) -> Metric:
        terms = _checked_terms(self.loss, output, target, own_targets=not isinstance(self.loss, FunctionLoss))
        if given is not None and not _fits(given, terms):
            raise ValueError(f"sample_weight of {given.shape[1:]} a sample does not fit a loss that is {terms!r}")
        return Metric("loss" + self.suffix, each_sample(terms), self.weights(target, output.shape, given), self.share)

    def metric_measures(self, output: Tensor, target: Tensor, given: Tensor | None) -> Iterable[Metric]:
        """Sample weights do not weigh metrics, but whatever has a weight of 0 is left out of them."""
        for name, metric in self.metrics.items():
            if metric is not None:
                terms = _checked_terms(metric, output, target, own_targets=False)
                weights = metric.weights(target, output.shape)
                if given is not None and terms.batched:
                    counted = (given if _fits(given, terms) else ops.max(given)) > 0
                    weights = counted if weights is None else weights * counted
                yield Metric(name + self.suffix, each_sample(terms), weights)
            elif name == "accuracy":
                predicted, labels, _ = self.classes(output, target, given)
                yield Metric(name + self.suffix, ops.equal(predicted, labels), labels > -1)


def _fits(weights: Tensor, terms: Tensor) -> bool:
    return terms.batched and (not weights.shape or terms.shape[1:] == weights.shape[1:])


class Objective(tuple[OutputSpec, ...]):
    """A goal for each output of a model."""

    @classmethod
    def of(cls, outputs: int, loss: Any, loss_weights: Any, metrics: Any) -> Self:
        losses = loss if isinstance(loss, list | tuple) else [loss] * outputs
        shares = [1.0] * outputs if loss_weights is None else loss_weights
        if hasattr(shares, "__array__"):
            shares = real_array(shares, "loss_weights").tolist()
        for what, items in (("loss", losses), ("loss_weights", shares)):
            if not isinstance(items, list | tuple) or len(items) != outputs:
                raise ValueError(f"{what} must list one item for each of the model's {outputs} outputs, not {items!r}")
        lists = as_tuple(metrics, outputs, "metrics") if metrics else [()] * outputs
        if outputs > 1 and not all(isinstance(item, list | tuple) for item in lists):
            raise ValueError('with several outputs, metrics is a list for each, such as [["accuracy"], []]')
        return cls(
            OutputSpec(
                get_loss(one), check_float(share, "a loss weight", 0), _metrics(asked), f"_{place}" * (outputs > 1)
            )
            for place, (one, share, asked) in enumerate(zip(losses, shares, lists, strict=True))
        )

    @property
    def classifies(self) -> bool:
        """Whether any loss or metric needs to tell probabilities from logits."""
        return any(loss is None or loss.classifies for goal in self for loss in (goal.loss, *goal.metrics.values()))

    def adapted(self, targets: Sequence[Array], outputs: Sequence[Tensor]) -> Self:
        return type(self)(goal.adapted(y, out.shape) for goal, y, out in zip(self, targets, outputs, strict=True))

    def measures(self, outputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Tensor | None) -> list[Metric]:
        """A loss for each output, and then the metrics."""
        rows = list(zip(self, outputs, targets, strict=True))
        losses = [goal.loss_measure(output, target, weights) for goal, output, target in rows]
        return losses + [m for goal, output, target in rows for m in goal.metric_measures(output, target, weights)]

    def key(self, outputs: Sequence[Tensor], targets: Sequence[Shape]) -> Hashable:
        """Equal for objectives with the same formulas now, whatever Python values a user's function may read."""
        given = [Input(y.shape) for y in outputs], [Input(shape) for shape in targets]
        measures = self.measures(*given, None)
        roots = [*given[0], *given[1], *(y for m in measures for y in (m.terms, m.weights) if y is not None)]
        return fingerprint(strip_layer_marks(roots)), tuple((m.name, m.share) for m in measures)
