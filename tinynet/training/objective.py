"""What a run minimises and reports: a loss and some metrics for each output of the model."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tinynet import ops
from tinynet._util.arrays import real_array
from tinynet._util.checks import check_choice, check_float
from tinynet.inference.input_checks import as_tuple
from tinynet.ir.rewrite import fingerprint
from tinynet.ir.tensor import Array, Shape, Tensor, topological
from tinynet.layers.tracing import Input, strip_layer_marks, trace
from tinynet.passes.program import mixes_samples
from tinynet.training.classes import ClassDecoder, ClassLabels
from tinynet.training.expectations import LossGraph
from tinynet.training.losses import get_loss
from tinynet.training.losses.base import (
    FunctionLoss,
    Loss,
    LossCall,
    LossSum,
    as_batched,
    collected_loss_calls,
    is_users,
)
from tinynet.training.losses.regression import MAE, MSE
from tinynet.training.metrics import Metric, metric_tensors

if TYPE_CHECKING:  # These are imported when a run needs them, to keep `import tinynet` quick.
    from tinynet.training.scores import Score
    from tinynet.training.tallies import TracedScore

_METRICS: dict[str, Loss | None] = {"accuracy": None, "iou": None, "mse": MSE(), "mae": MAE()}

Weights: TypeAlias = Sequence[Tensor | None]  # The sample weights of each output.


def _traced_terms(loss: Loss, output: Tensor, target: Tensor, sample_weights: Tensor | None = None) -> Tensor:
    """Trace a single loss. A final mean over the batch is left out."""
    terms = trace(partial(loss._weighted_terms, sample_weights=sample_weights), (output, target))
    if not isinstance(terms, Tensor):
        raise TypeError(f"{loss!r} must return a tensor made with tn.ops from its arguments, not {terms!r}")
    if terms.op is ops.mean and terms.attrs.get("batch") and terms.inputs[0].batched:
        # All terms are averaged over the samples anyway, and a term for each sample can be weighted or left out.
        return ops.mean(terms.inputs[0], **terms.attrs | {"batch": False})
    return terms


def _checked_terms(
    loss: Loss, output: Tensor, target: Tensor, sample_weights: Tensor | None, *, custom_targets: bool
) -> Tensor:
    """Trace a loss, and refuse a formula that would broadcast the target or apply a second sigmoid.

    With `custom_targets`, a subclass of `Loss` has chosen the targets' shape itself, so that shape is trusted.
    """
    terms = _traced_terms(loss, output, target, sample_weights)
    if loss.classifies or (custom_targets and target.shape != output.shape):
        return terms
    formula = LossGraph(terms, output, target)
    if target.shape != output.shape and formula.broadcasts_target():
        raise ValueError(
            f"{loss!r} needs targets in the output's shape, {output.shape}, not labels or other targets of "
            f"{target.shape}, which it would broadcast; make one-hot targets with tn.ops.equal(target, classes), "
            "or repeat the targets if that is meant"
        )
    if formula.squashes_probabilities():
        raise ValueError(f"{loss!r} takes the output for logits, but the network ends in sigmoid; leave one out")
    return terms


def _named_metric(given: Any) -> tuple[str, Loss | Score | None]:
    """Return one item of `metrics=` with its name in the history."""
    if isinstance(given, str) and given in _METRICS:  # The common ones need no import of the scores.
        return given, _METRICS[given]
    from tinynet.training.scores import NAMED_SCORES, Score

    if isinstance(given, str):
        return given, check_choice(given, {**_METRICS, **NAMED_SCORES}, "metric")
    if isinstance(given, Score):
        return given.name, given
    metric = get_loss(given)
    is_function = isinstance(metric, FunctionLoss)
    return repr(metric) if is_function else type(metric).__name__.lower() + metric._name_suffix, metric


def _named_metrics(requested: Any) -> tuple[dict[str, Loss | None], dict[str, Score]]:
    """Return the user's metrics, with None for accuracy and IoU, and scores, by their names in the history."""
    metrics: dict[str, Loss | None] = {}
    scores: dict[str, Score] = {}
    for given in requested if isinstance(requested, list | tuple) else [requested]:
        name, metric = _named_metric(given)
        if name in metrics or name in scores or name in ("loss", "lr") or name.startswith("val_"):
            raise ValueError(f"the name {name!r} is taken; give each metric function a name of its own")
        if metric is None or isinstance(metric, Loss):
            metrics[name] = metric
        else:
            scores[name] = metric
    return metrics, scores


def _settings_key(loss: Loss | None) -> Hashable:
    """Return the class and the settings of a built-in loss, which determine its formula."""
    if loss is None:
        return None
    if type(loss) is LossSum:
        return tuple((factor, _settings_key(part)) for factor, part in loss.addends)
    return type(loss), *[tuple(value.items()) if isinstance(value, dict) else value for value in vars(loss).values()]


def _is_built_in(loss: Loss | None) -> bool:
    return loss is None or not loss._users_parts()


def _all_channels_count(sample_weights: Tensor) -> Tensor:
    """Return 1 for each sample or pixel at which no channel has a weight of 0."""
    return ops.max(-sample_weights, axis=0, keepdims=True) < 0  # The least weight is above 0.


@dataclass(eq=False, repr=False)
class OutputSpec:
    """The loss, its weight and the metrics of one output."""

    loss: Loss
    loss_weight: float
    metrics: dict[str, Loss | None]  # None stands for accuracy or IoU, which count classes.
    scores: dict[str, Score]
    suffix: str  # Appended to names in the history, such as "_1". It is empty if there is only one output.
    # The first targets choose a decoder, so that training, validation and every batch of a stream are scored alike.
    # The key is whether the targets have the output's shape, as opposed to being labels.
    decoders: dict[bool, ClassDecoder] = field(default_factory=dict)
    # The losses that the user's functions were seen to call on targets of each shape. They check such targets too.
    called_losses: dict[Shape, list[LossCall]] = field(default_factory=dict)
    wants_confusion: bool = False  # Set by `evaluate`, which gives a classifier's confusion matrix unasked.

    @property
    def measures_iou(self) -> bool:
        """Whether the built-in IoU is among the metrics. A user's function may have the same name."""
        return "iou" in self.metrics and self.metrics["iou"] is None

    @property
    def needs_confusion(self) -> bool:
        """Whether an evaluation must count the confusion matrix."""
        return self.wants_confusion or self.measures_iou

    @property
    def counts_classes(self) -> bool:
        """Whether a metric or the confusion matrix reads outputs and targets as classes."""
        if self.wants_confusion or None in self.metrics.values():
            return True
        return bool(self.scores) and any(score.reads_classes for score in self.scores.values())

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Return the user's targets, checked for the loss and for each metric."""
        targets = self.loss.targets(y, output, what)
        if self.called_losses:
            self.check_for_called_losses(targets, what)
        for metric in self.metrics.values():
            if metric is not None and (metric.classifies or metric._checks_as_metric):
                metric.targets(targets, output, f"{what} (for the metric {type(metric).__name__})")
        for score in self.scores.values():
            score.check_targets(targets, what)
        if self.counts_classes and len(targets):
            decoder = self._decoder(targets, output)
            if not self.loss.classifies:
                decoder.check(targets, output, what)
        return targets

    def check_for_called_losses(self, targets: Array, what: str) -> None:
        """Refuse targets that do not suit a loss that a user's function calls on them."""
        for loss, output, _ in self.called_losses.get(targets.shape[1:], ()):
            loss.targets(targets, output, what)

    def check_weights(self, weights: Array, output: Tensor, targets: Array) -> None:
        """Refuse sample weights of 0 beside a metric that would count those samples all the same."""
        for name, metric in self.metrics.items():
            if metric is None or _is_built_in(metric) or weights.all():
                continue
            if reduces_over_batch(_traced_terms(metric, output, Input(targets.shape[1:])), [output]):
                raise ValueError(
                    f"the metric {name} reduces over the batch, so it cannot leave out what has a weight of 0; "
                    "remove those samples, or use a function that gives a value for each sample"
                )

    def _decoder(self, targets: Array, output: Tensor) -> ClassDecoder:
        """Return the decoder for such targets. Of a sum of losses, a part for classes decides, or else the first."""
        has_output_shape = targets.shape[1:] == output.shape
        if has_output_shape not in self.decoders:
            arguments = Input(output.shape), Input(targets.shape[1:])
            parts = [part for _, part in self.loss.adapted(targets, output.shape)._parts(output.shape)]
            terms = _traced_terms(max(parts, key=lambda part: part.classifies), *arguments)
            kind = LossGraph(terms, *arguments).output_kind()
            self.decoders[has_output_shape] = ClassDecoder.of(kind, output, targets)
        return self.decoders[has_output_shape]

    def number_classes(self, class_names: Callable[[], Sequence[str] | None]) -> None:
        """Put numbers in place of the names of classes in the settings of the loss and the metrics."""
        self.loss = self.loss._numbered(class_names)
        self.metrics = {name: metric and metric._numbered(class_names) for name, metric in self.metrics.items()}

    def adapted(self, targets: Array, shape: Shape) -> Self:
        """Return this spec with the settings that follow from the targets. `shape` is the output's."""
        metrics = {name: metric and metric.adapted(targets, shape) for name, metric in self.metrics.items()}
        loss = self.loss.adapted(targets, shape)
        if loss is self.loss and all(map(operator.is_, metrics.values(), self.metrics.values())):
            return self
        return dataclasses.replace(self, loss=loss, metrics=metrics)

    def weights(self, target: Tensor, shape: Shape, sample_weights: Tensor | None) -> list[Tensor | None]:
        """Return the weights of the terms of each part of the loss. `shape` is the output's."""
        return [part._term_weights(target, shape, sample_weights) for _, part in self.loss._parts(shape)]

    def classes(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> ClassLabels:
        """Return the predicted and true classes. Whatever has a sample weight of 0 counts as unlabelled."""
        classes = self.decoders[target.shape == output.shape].classes(self.loss, output, target)
        if sample_weights is None:
            return classes
        if sample_weights.size > classes.labels.size:
            sample_weights = _all_channels_count(sample_weights)
        return classes._replace(labels=ops.where(sample_weights, classes.labels, -1.0))

    def traced_losses(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> Iterable[Metric]:
        """Yield each part of the loss as ops."""
        for position, (factor, part) in enumerate(self.loss._parts(output.shape)):
            custom_targets = not isinstance(part, FunctionLoss)
            terms = _checked_terms(part, output, target, sample_weights, custom_targets=custom_targets)
            part._check_weights(sample_weights, terms, output.shape)
            weights = part._term_weights(target, output.shape, sample_weights)
            yield Metric("loss" + self.suffix, as_batched(terms), weights, self.loss_weight, position, factor)

    def traced_metrics(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> Iterable[Metric]:
        """Yield the metrics as ops. Sample weights do not weight them, but whatever has a weight of 0 is left out."""
        counted = None if sample_weights is None else sample_weights > 0
        for name, metric in self.metrics.items():
            if metric is not None:
                for position, (factor, part) in enumerate(metric._parts(output.shape)):
                    terms, weights = _metric_terms(part, output, target, counted)
                    yield Metric(name + self.suffix, terms, weights, None, position, factor)
            elif name == "accuracy":
                predicted, labels, _ = self.classes(output, target, sample_weights)
                yield Metric(name + self.suffix, ops.equal(predicted, labels), labels > -1)

    def traced_scores(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> Iterable[TracedScore]:
        """Yield the scores as ops. They too leave out whatever has a weight of 0."""
        for name, score in self.scores.items():
            counted = None if sample_weights is None else sample_weights > 0
            classes = self.classes(output, target, sample_weights) if score.reads_classes else None
            yield score.traced(name + self.suffix, output, target, counted, classes)


def reduces_over_batch(terms: Tensor, outputs: Sequence[Tensor]) -> bool:
    """Return whether a sample's terms depend on the rest of its batch, as a pooled RMSE or Dice score does."""
    return any(map(mixes_samples, topological([terms], set(outputs))))


def _metric_terms(metric: Loss, output: Tensor, target: Tensor, counted: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Return the terms and weights of a single loss that serves as a metric."""
    terms = _checked_terms(metric, output, target, counted, custom_targets=False)
    if counted is not None and not metric._takes_weights(counted, terms, output.shape):
        # A term that spans channels must have no missing target among them. One that spans pixels needs only one.
        if counted.shape[:1] > (1,):
            counted = _all_channels_count(counted)
        if not metric._takes_weights(counted, terms, output.shape):
            counted = ops.max(counted) if terms.batched else None
    return as_batched(terms), metric._term_weights(target, output.shape, counted)


class Objective(tuple[OutputSpec, ...]):
    """An `OutputSpec` for each output of a model."""

    @classmethod
    def of(cls, outputs: int, loss: Any, loss_weights: Any, metrics: Any) -> Self:
        """Check the arguments of `fit` or `evaluate` for a model with this number of outputs."""
        losses = loss if isinstance(loss, list | tuple) else [loss] * outputs
        weights = [1.0] * outputs if loss_weights is None else loss_weights
        if hasattr(weights, "__array__"):
            weights = real_array(weights, "loss_weights").tolist()
        for what, items in (("loss", losses), ("loss_weights", weights)):
            if not isinstance(items, list | tuple) or len(items) != outputs:
                raise ValueError(f"{what} must list one item for each of the model's {outputs} outputs, not {items!r}")
        if type(metrics) is list and len(metrics) == outputs == 1 and isinstance(metrics[0], list | tuple):
            (metrics,) = metrics
        metric_lists = as_tuple(metrics, outputs, "metrics") if metrics else [()] * outputs
        if outputs > 1 and not all(isinstance(item, list | tuple) for item in metric_lists):
            raise ValueError('with several outputs, metrics is a list for each, such as [["accuracy"], []]')
        return cls(
            OutputSpec(
                get_loss(losses[position]),
                check_float(weights[position], "a loss weight", 0),
                *_named_metrics(metric_lists[position]),
                suffix=f"_{position}" if outputs > 1 else "",
            )
            for position in range(outputs)
        )

    def functions(self) -> list[Loss | None]:
        """Return each output's loss followed by its metrics, with None for accuracy and IoU."""
        return [function for spec in self for function in (spec.loss, *spec.metrics.values())]

    def history_names(self, *, validated: bool) -> list[str]:
        """Return the keys of a run's history. IoU is not a mean over batches, so only validation measures it."""
        names, iou_names = ["loss"], []
        for spec in self:
            own = ("loss", *spec.metrics, *spec.scores) if spec.suffix else (*spec.metrics, *spec.scores)
            names += [name + spec.suffix for name in own]
            iou_names += ["iou" + spec.suffix] if spec.measures_iou else []
        if validated:
            return [name for name in names if name not in iou_names] + [f"val_{name}" for name in names]
        if iou_names:
            raise ValueError('the metric "iou" is measured on validation data alone; pass validation=')
        return names

    def higher_is_better(self) -> dict[str, bool]:
        """Return the direction of each loss and built-in metric, by its name in the history without "val_"."""
        directions = {"loss": False}
        for spec in self:
            known = {name: metric is None for name, metric in spec.metrics.items() if _is_built_in(metric)}
            for name, direction in ({"loss": False} | known | dict.fromkeys(spec.scores, True)).items():
                directions[name + spec.suffix] = direction
        return directions

    def spec_of_each_part(self) -> list[OutputSpec]:
        """Return the output that each part of the total loss belongs to."""
        return [spec for spec in self for _ in spec.loss._addends()]

    @property
    def has_scores(self) -> bool:
        """Whether any metric is tallied on the host."""
        return any(spec.scores for spec in self)

    @property
    def is_per_pixel(self) -> bool:
        """Whether every loss and metric scores each pixel on its own. A user's may compare rows, or count them."""
        parts = [part for function in self.functions() if function for _, part in function._addends()]
        return not self.has_scores and all(part._per_pixel and not is_users(part) for part in parts)

    @property
    def classifies(self) -> bool:
        """Whether any loss or metric needs to tell probabilities from logits."""
        by_function = any(function is None or function.classifies for function in self.functions())
        return by_function or any(spec.wants_confusion for spec in self)

    def adapted(self, targets: Sequence[Array], outputs: Sequence[Tensor]) -> Self:
        """Return a copy with the settings that follow from the whole set of targets, such as balanced class weights."""
        return type(self)(spec.adapted(y, out.shape) for spec, y, out in zip(self, targets, outputs, strict=True))

    def traced_metrics(self, outputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Weights) -> list[Metric]:
        """Return the parts of each output's loss as ops, followed by all the metrics."""
        per_output = list(zip(self, zip(outputs, targets, weights, strict=True), strict=True))
        losses = [loss for spec, arguments in per_output for loss in spec.traced_losses(*arguments)]
        return losses + [metric for spec, arguments in per_output for metric in spec.traced_metrics(*arguments)]

    def traced_scores(
        self, outputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Weights
    ) -> list[TracedScore]:
        """Return all the scores as ops."""
        per_output = zip(self, zip(outputs, targets, weights, strict=True), strict=True)
        return [score for spec, arguments in per_output for score in spec.traced_scores(*arguments)]

    def key(self, outputs: Sequence[Tensor], targets: Sequence[Shape]) -> Hashable:
        """Return a key that is equal for objectives that compute the same formulas now.

        Built-in losses are identified by their settings. A user's may read any Python value, so it has to be traced.
        """
        functions = self.functions()
        per_output = tuple(
            [
                (spec.loss_weight, *spec.metrics, *spec.scores.values(), spec.decoders.get(shape == output.shape))
                for spec, output, shape in zip(self, outputs, targets, strict=True)
            ]
        )
        if all(map(_is_built_in, functions)):
            return tuple(map(_settings_key, functions)), per_output
        output_inputs, target_inputs = [Input(y.shape) for y in outputs], [Input(shape) for shape in targets]
        with collected_loss_calls() as calls:
            metrics = self.traced_metrics(output_inputs, target_inputs, [None] * len(self))
        for spec, target in zip(self, target_inputs, strict=True):
            spec.called_losses[target.shape] = [call for call in calls if call.target is target]
        graph = strip_layer_marks([*output_inputs, *target_inputs, *metric_tensors(metrics)])
        return fingerprint(graph), tuple((metric.name, metric.factor) for metric in metrics), per_output
