"""What a run minimises and reports: a loss and some metrics for each output of the model."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tinynet import ops
from tinynet._util.arrays import real_array
from tinynet._util.checks import check_choice, check_float
from tinynet.inference.input_checks import as_tuple
from tinynet.ir.rewrite import fingerprint
from tinynet.ir.tensor import Array, Shape, Spec, Tensor, topological
from tinynet.layers.tracing import Input, strip_layer_marks, trace
from tinynet.ops.pointwise import broadcast_like
from tinynet.passes.program import mixes_samples
from tinynet.training.classes import ClassDecoder, ClassLabels
from tinynet.training.expectations import LossGraph
from tinynet.training.losses import BUILT_IN_LOSSES, MAE, MSE, FunctionLoss, Loss, get_loss
from tinynet.training.metrics import Metric, metric_tensors

_METRICS: dict[str, Loss | None] = {"accuracy": None, "iou": None, "mse": MSE(), "mae": MAE()}


def _traced_terms(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    terms = trace(loss.terms, (output, target))
    if not isinstance(terms, Tensor):
        raise TypeError(f"{loss!r} must return a tensor made with tn.ops from its arguments, not {terms!r}")
    if terms.op is ops.mean and terms.attrs.get("batch") and terms.inputs[0].batched:
        # All terms are averaged over the samples anyway, and a term for each sample can be weighted or left out.
        return ops.mean(terms.inputs[0], **terms.attrs | {"batch": False})
    return terms


def _checked_terms(loss: Loss, output: Tensor, target: Tensor, *, custom_targets: bool) -> Tensor:
    """Trace a loss, and refuse a formula that would broadcast the target or apply a second sigmoid.

    With `custom_targets`, a subclass of `Loss` has chosen the targets' shape itself, so that shape is trusted.
    """
    terms = _traced_terms(loss, output, target)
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


def as_batched(terms: Tensor) -> Tensor:
    """Return the terms with a value for each sample, repeating them if they were reduced over the batch."""
    return broadcast_like(terms, Spec(terms.shape, True))


def _named_metrics(requested: Any) -> dict[str, Loss | None]:
    """Return the user's metrics by their names in the history, with None for accuracy and IoU."""
    metrics: dict[str, Loss | None] = {}
    for metric in requested if isinstance(requested, list | tuple) else [requested]:
        if isinstance(metric, str):
            name, function = metric, check_choice(metric, _METRICS, "metric")
        else:
            function = get_loss(metric)
            name = type(metric).__name__.lower() if isinstance(metric, Loss) else repr(function)
        if name in metrics or name == "loss" or name.startswith("val_"):
            raise ValueError(f"the name {name!r} is taken; give each metric function a name of its own")
        metrics[name] = function
    return metrics


def _settings_key(loss: Loss | None) -> Hashable:
    """Return the class and the settings of a built-in loss, which determine its formula."""
    if loss is None:
        return None
    return type(loss), *[tuple(value.items()) if isinstance(value, dict) else value for value in vars(loss).values()]


@dataclass(frozen=True)
class OutputSpec:
    """The loss, its weight and the metrics of one output."""

    loss: Loss
    loss_weight: float
    metrics: dict[str, Loss | None]  # None stands for accuracy or IoU, which count classes.
    suffix: str  # Appended to names in the history, such as "_1". It is empty if there is only one output.
    # The first targets choose a decoder, so that training, validation and every batch of a stream are scored alike.
    # The key is whether the targets have the output's shape, as opposed to being labels.
    decoders: dict[bool, ClassDecoder] = field(default_factory=dict)

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Return the user's targets, checked for the loss and for each metric."""
        targets = self.loss.targets(y, output, what)
        for metric in self.metrics.values():
            if metric is not None and metric.classifies:
                metric.targets(targets, output, f"{what} (for the metric {type(metric).__name__})")
        if None in self.metrics.values() and len(targets):
            decoder = self._decoder(targets, output)
            if not self.loss.classifies:
                decoder.check(targets, output, what)
        return targets

    def _decoder(self, targets: Array, output: Tensor) -> ClassDecoder:
        has_output_shape = targets.shape[1:] == output.shape
        if has_output_shape not in self.decoders:
            arguments = Input(output.shape), Input(targets.shape[1:])
            terms = _traced_terms(self.loss.adapted(targets, output.shape), *arguments)
            kind = LossGraph(terms, *arguments).output_kind()
            self.decoders[has_output_shape] = ClassDecoder.of(kind, output, targets)
        return self.decoders[has_output_shape]

    def adapted(self, targets: Array, shape: Shape) -> Self:
        """Return a copy with the settings that follow from the targets. `shape` is the output's."""
        metrics = {name: metric and metric.adapted(targets, shape) for name, metric in self.metrics.items()}
        return dataclasses.replace(self, loss=self.loss.adapted(targets, shape), metrics=metrics)

    def weights(self, target: Tensor, shape: Shape, sample_weights: Tensor | None) -> Tensor | None:
        """Return the loss's own weights times the sample weights, or None without either. `shape` is the output's."""
        own = self.loss.weights(target, shape)
        if own is None or sample_weights is None:
            return sample_weights if own is None else own
        return own * sample_weights

    def classes(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> ClassLabels:
        """Return the predicted and true classes. Whatever has a sample weight of 0 counts as unlabelled."""
        classes = self.decoders[target.shape == output.shape].classes(self.loss, output, target)
        if sample_weights is None:
            return classes
        return classes._replace(labels=ops.where(sample_weights, classes.labels, -1.0))

    def traced_loss(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> Metric:
        """Return the loss as ops."""
        terms = _checked_terms(self.loss, output, target, custom_targets=not isinstance(self.loss, FunctionLoss))
        if sample_weights is not None and not _weights_fit(sample_weights, terms):
            shape = sample_weights.shape[1:]
            raise ValueError(f"sample_weight of {shape} a sample does not fit a loss that is {terms!r}")
        weights = self.weights(target, output.shape, sample_weights)
        return Metric("loss" + self.suffix, as_batched(terms), weights, self.loss_weight)

    def traced_metrics(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> Iterable[Metric]:
        """Yield the metrics as ops. Sample weights do not weight them, but whatever has a weight of 0 is left out."""
        for name, metric in self.metrics.items():
            if metric is not None:
                terms = _checked_terms(metric, output, target, custom_targets=False)
                weights = metric.weights(target, output.shape)
                if sample_weights is not None and terms.batched:
                    counted = (sample_weights if _weights_fit(sample_weights, terms) else ops.max(sample_weights)) > 0
                    weights = counted if weights is None else weights * counted
                yield Metric(name + self.suffix, as_batched(terms), weights)
            elif name == "accuracy":
                predicted, labels, _ = self.classes(output, target, sample_weights)
                yield Metric(name + self.suffix, ops.equal(predicted, labels), labels > -1)


def reduces_over_batch(terms: Tensor, outputs: Sequence[Tensor]) -> bool:
    """Return whether a sample's terms depend on the rest of its batch, as a pooled RMSE or Dice score does."""
    return any(map(mixes_samples, topological([terms], set(outputs))))


def _weights_fit(weights: Tensor, terms: Tensor) -> bool:
    return terms.batched and (not weights.shape or terms.shape[1:] == weights.shape[1:])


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
        metric_lists = as_tuple(metrics, outputs, "metrics") if metrics else [()] * outputs
        if outputs > 1 and not all(isinstance(item, list | tuple) for item in metric_lists):
            raise ValueError('with several outputs, metrics is a list for each, such as [["accuracy"], []]')
        return cls(
            OutputSpec(
                loss=get_loss(losses[position]),
                loss_weight=check_float(weights[position], "a loss weight", 0),
                metrics=_named_metrics(metric_lists[position]),
                suffix=f"_{position}" if outputs > 1 else "",
            )
            for position in range(outputs)
        )

    def functions(self) -> list[Loss | None]:
        """Return each output's loss followed by its metrics, with None for accuracy and IoU."""
        return [function for spec in self for function in (spec.loss, *spec.metrics.values())]

    def check_weights(self, weights: Array, outputs: Sequence[Tensor], targets: Sequence[Array]) -> None:
        """Refuse sample weights of 0 beside a metric that would count those samples all the same."""
        for spec, output, target in zip(self, outputs, targets, strict=True):
            for name, metric in spec.metrics.items():
                if metric is None or type(metric) in BUILT_IN_LOSSES or weights.all():
                    continue
                if reduces_over_batch(_traced_terms(metric, output, Input(target.shape[1:])), outputs):
                    raise ValueError(
                        f"the metric {name} reduces over the batch, so it cannot leave out what has a weight of 0; "
                        "remove those samples, or use a function that gives a value for each sample"
                    )

    def history_names(self, *, validated: bool) -> list[str]:
        """Return the keys of a run's history. IoU is not a mean over batches, so only validation measures it."""
        per_output = [name + spec.suffix for spec in self for name in ("loss", *spec.metrics)]
        names = list(dict.fromkeys(["loss", *per_output]))
        iou_names = ["iou" + spec.suffix for spec in self if "iou" in spec.metrics]
        if iou_names and not validated:
            raise ValueError('the metric "iou" is measured on validation data alone; pass validation=')
        return [name for name in names if name not in iou_names] + [f"val_{name}" for name in names if validated]

    @property
    def classifies(self) -> bool:
        """Whether any loss or metric needs to tell probabilities from logits."""
        return any(function is None or function.classifies for function in self.functions())

    def adapted(self, targets: Sequence[Array], outputs: Sequence[Tensor]) -> Self:
        """Return a copy with the settings that follow from the whole set of targets, such as balanced class weights."""
        return type(self)(spec.adapted(y, out.shape) for spec, y, out in zip(self, targets, outputs, strict=True))

    def traced_metrics(
        self, outputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Tensor | None
    ) -> list[Metric]:
        """Return each output's loss as ops, followed by all the metrics."""
        per_output = list(zip(self, outputs, targets, strict=True))
        traced = [spec.traced_loss(output, target, weights) for spec, output, target in per_output]
        for spec, output, target in per_output:
            traced += spec.traced_metrics(output, target, weights)
        return traced

    def key(self, outputs: Sequence[Tensor], targets: Sequence[Shape]) -> Hashable:
        """Return a key that is equal for objectives that compute the same formulas now.

        Built-in losses are identified by their settings. A user's may read any Python value, so it has to be traced.
        """
        functions = self.functions()
        if all(function is None or type(function) in BUILT_IN_LOSSES for function in functions):
            per_output = [
                (spec.loss_weight, tuple(spec.metrics), spec.decoders.get(shape == output.shape))
                for spec, output, shape in zip(self, outputs, targets, strict=True)
            ]
            return tuple(map(_settings_key, functions)), tuple(per_output)
        output_inputs, target_inputs = [Input(y.shape) for y in outputs], [Input(shape) for shape in targets]
        metrics = self.traced_metrics(output_inputs, target_inputs, None)
        graph = strip_layer_marks([*output_inputs, *target_inputs, *metric_tensors(metrics)])
        return fingerprint(graph), tuple((metric.name, metric.loss_weight) for metric in metrics)
