"""Evaluating a model on a data source, in memory that does not grow with the number of samples."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinynet import ops
from tinynet._util.cache import PlanCache
from tinynet.backends.base import DEFAULT_BATCH
from tinynet.inference.tiled_inference import largest_sample
from tinynet.ir.tensor import Array, Tensor
from tinynet.layers.tracing import strip_layer_marks
from tinynet.passes.fold_batch_norm import fold_batch_norms
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import resolve_modes
from tinynet.training.data import DataSource
from tinynet.training.distributed import ProcessGroup
from tinynet.training.examples import Examples
from tinynet.training.interrupts import SlicedExecutable
from tinynet.training.metrics import MetricAccumulator, combined_loss, losses_among, score_tensors, step_sums
from tinynet.training.objective import Objective, OutputSpec, Weights, reduces_over_batch
from tinynet.training.probabilities import check_softmaxes
from tinynet.training.tiled_evaluation import compile_by_rows

MAX_CLASSES = 4096  # Of a confusion matrix. Its cells are numbered in float32, which is exact up to 4096².
_MAX_ELEMENTS = 2**22  # In the largest tensor of a batch, and in the results of a slice.
_MAX_WHOLE_BATCH_ELEMENTS = 2**28  # In the largest tensor, when all samples have to be one batch.
_LOSS_SALT = 2**20  # Gives a loss that draws random numbers other ones than the model's.


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        loss: The mean loss over all samples. With several outputs, it is the weighted sum of their losses.
        metrics: Each metric's value, by name.
        outputs: With several outputs, an evaluation of each.
    """

    loss: float
    metrics: dict[str, float]
    outputs: tuple["Evaluation", ...] = ()
    _confusion: Array | None = field(default=None, repr=False)
    _losses: Array | None = field(default=None, repr=False)
    _classes: Sequence[str] | None = field(default=None, repr=False)

    def _missing(self, what: str) -> AttributeError:
        advice = "see .outputs" if self.outputs else 'it needs a cross-entropy loss or metrics=["accuracy"]'
        return AttributeError(f"this evaluation has no {what}; {advice}")

    @property
    def accuracy(self) -> float:
        """The fraction of the labelled samples or pixels whose predicted class is right."""
        if "accuracy" not in self.metrics:
            raise self._missing("accuracy")
        return self.metrics["accuracy"]

    @property
    def confusion(self) -> Array:
        """Counts of shape (classes, classes), with a row for each true class and a column for each predicted one."""
        if self._confusion is None:
            raise self._missing(f"confusion matrix (which holds up to {MAX_CLASSES} classes)")
        return self._confusion

    @property
    def iou(self) -> Array:
        """For each class, TP / (TP + FP + FN). It is NaN for a class that is neither present nor predicted."""
        return _iou(self.confusion)

    @property
    def losses(self) -> Array:
        """Each sample's loss without its sample weight, of shape (N,). It needs `per_sample=True`."""
        if self._losses is None:
            raise AttributeError("this evaluation has no losses of single samples; pass per_sample=True")
        return self._losses

    def plot(self, labels: Sequence[str] | None = None) -> Any:
        """Return the confusion matrix as a matplotlib figure. `labels` replaces the model's `classes`."""
        from tinynet.pictures.plots import confusion_matrix

        return confusion_matrix(self.confusion, self._classes if labels is None else labels)

    def __repr__(self) -> str:
        return f"Evaluation({', '.join(f'{k}={v:.6g}' for k, v in ({'loss': self.loss} | self.metrics).items())})"


def _iou(confusion: Array) -> Array:
    intersection = confusion.diagonal()
    union = confusion.sum(0) + confusion.sum(1) - intersection
    iou: Array = np.divide(intersection, union, np.full(len(union), np.nan), where=union > 0)
    return iou


def with_class_metrics(spec: OutputSpec) -> OutputSpec:
    """Add accuracy, IoU and the confusion matrix to an output whose loss or metrics read classes.

    A user's metric function that is itself called `accuracy` or `iou` keeps that name.
    """
    if not (spec.loss.classifies or spec.counts_classes):
        return spec
    added = {name: None for name in ("accuracy", "iou") if name not in spec.metrics}
    return dataclasses.replace(spec, metrics=spec.metrics | added, wants_confusion=True)


class _ConfusionOutput(NamedTuple):
    """A program output with each sample's or pixel's flat index in a confusion matrix, negative if unlabelled."""

    position: int
    class_count: int


def _program_outputs(
    objective: Objective, outputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Weights
) -> tuple[list[Tensor], dict[str, _ConfusionOutput]]:
    """Return the metrics' sums, the scores' tensors and confusion indices, and by suffix where those indices are."""
    tensors = step_sums(objective.traced_metrics(outputs, targets, weights))
    tensors += score_tensors(objective.traced_scores(outputs, targets, weights))
    confusions = {}
    for spec, output, target, sample_weights in zip(objective, outputs, targets, weights, strict=True):
        if spec.needs_confusion:
            predicted, labels, class_count = spec.classes(output, target, sample_weights)
            if class_count <= MAX_CLASSES:
                confusions[spec.suffix] = _ConfusionOutput(len(tensors), class_count)
                tensors.append(labels * class_count + ops.minimum(predicted, class_count - 1.0))
    return tensors, confusions


class EvaluationPlan(SlicedExecutable):
    """A compiled evaluation step. It returns `_program_outputs` and then, with `per_sample`, each sample's loss."""

    def __init__(self, source: DataSource, examples: Examples, per_sample: bool) -> None:
        model, objective = source.model, source.objective
        inference = model.inference(examples.layout.inputs)
        outputs = fold_batch_norms(inference.outputs, inference.folded())
        inputs, targets, weights = examples.layout.tensors(inference.inputs)
        self.metrics = objective.traced_metrics(outputs, targets, weights)
        self.scores = objective.traced_scores(outputs, targets, weights)
        # The losses and metrics whose value depends on which samples share a batch.
        self.pooled_names = [metric.name for metric in self.metrics if reduces_over_batch(metric.terms, outputs)]
        check_softmaxes([*outputs, *(metric.terms for metric in self.metrics)])
        results, self.confusions = _program_outputs(objective, outputs, targets, weights)
        if per_sample:
            # Weights of single values still apply, since they may mask targets that are missing.
            masks = [None if x is None or x.shape[:1] <= (1,) else x > 0 for x in weights]
            losses = losses_among(objective.traced_metrics(outputs, targets, masks))
            if any(loss.name in self.pooled_names for loss in losses):
                raise ValueError("the loss reduces over the batch, so a sample has no loss of its own; drop per_sample")
            results.append(combined_loss(losses, [loss.weight(batch=False) for loss in losses], batch=False))
        results, updates = resolve_modes(
            strip_layer_marks(results), model.inference_random_state, training=False, salt=_LOSS_SALT
        )
        program = Program(inputs, tuple(results), (), inference.updates | updates)

        def build_results(outputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Weights) -> list[Tensor]:
            return _program_outputs(objective, outputs, targets, weights)[0]

        rowwise = None if per_sample else compile_by_rows(model, objective, examples.layout, build_results)
        super().__init__(rowwise or model.backend.compile(program))
        largest = largest_sample(program)
        power_of_two_that_fits = 2 ** (_MAX_ELEMENTS // largest // 2).bit_length()
        self.batch_size = min(DEFAULT_BATCH, power_of_two_that_fits)
        self.max_whole_batch = max(1, _MAX_WHOLE_BATCH_ELEMENTS // largest)
        self.results_per_sample = sum(y.size for y in results if y.batched) or 1

    def default_batch_size(self, count: int) -> int:
        """Return a batch size for `count` samples that has no effect on the result."""
        if not self.pooled_names:
            return self.batch_size
        if count > self.max_whole_batch:
            raise ValueError(
                f"{self.pooled_names[0]} reduces over the batch, so its value for the data needs all {count:,} samples "
                f"in one batch, but this model's limit is {self.max_whole_batch:,}; pass batch_size for the mean over "
                "batches of that size, or use a function that gives a value for each sample"
            )
        return count


class Evaluator:
    """Evaluates the model on a data source each time it is called. With MPI, the ranks share the samples."""

    def __init__(
        self, source: DataSource, plans: PlanCache[EvaluationPlan], group: ProcessGroup, per_sample: bool = False
    ) -> None:
        self.source, self.plans, self.group, self.per_sample = source, plans, group, per_sample

    def plan(self, examples: Examples) -> EvaluationPlan:
        """Return the cached plan for these examples."""
        folded = self.source.model.inference(examples.layout.inputs).folded()
        confusions = tuple([spec.needs_confusion for spec in self.source.objective])
        key = self.source.key(examples), folded, confusions, self.per_sample
        return self.plans.get(
            key, lambda: EvaluationPlan(self.source, examples, self.per_sample), examples.layout.inputs
        )

    def __call__(self, batch_size: int | None = None, training_batch_size: int | None = None) -> Evaluation:
        """Return the losses and metrics over all of the source. By default the plan chooses the batch size.

        Validation passes `training_batch_size`, so that a function that reduces over the batch gives a value that can
        be compared with the training value.
        """
        accumulator, losses = MetricAccumulator(), []
        matrices: dict[str, Array] = {}
        for examples in self.source:
            plan = self.plan(examples)
            # Enter every name now, since this rank may get no samples but must still take part in the sums.
            no_steps = [np.empty(0)] * (2 * len(plan.metrics))  # Each metric has a total, and perhaps a weight.
            accumulator.add(plan.metrics, 0, no_steps)
            for suffix, (_, class_count) in plan.confusions.items():
                if suffix not in matrices:
                    matrices[suffix] = np.zeros((class_count, class_count), np.int64)
            requested = batch_size or (training_batch_size if plan.pooled_names else None)
            batch = min(requested or plan.default_batch_size(examples.count), examples.count)
            max_steps = max(1, _MAX_ELEMENTS // (batch * plan.results_per_sample))
            rows = self.group.shard(np.arange(examples.count))
            for samples, results in plan.slices(self.source.data(examples), batch, rows, max_steps):
                accumulator.add(plan.metrics, samples, results, plan.scores)
                for suffix, (position, _) in plan.confusions.items():
                    indices = results[position]
                    np.add.at(matrices[suffix].reshape(-1), indices[indices >= 0].astype(np.intp), 1)
                if self.per_sample:
                    losses.append(results[-1])
        accumulator.sum_over_ranks(self.group)
        accumulator.check_counted(self.source.name or "the data")
        sample_losses = np.concatenate(losses) if losses else None
        values = accumulator.means() | accumulator.scores(self.group)
        return self._result(values, self.group.all_sum(matrices), sample_losses)

    def _result(self, means: dict[str, float], confusions: dict[str, Array], losses: Array | None) -> Evaluation:
        parts = []
        for spec in self.source.objective:
            confusion = confusions.get(spec.suffix)
            if spec.measures_iou and confusion is not None:
                means["iou" + spec.suffix] = float(np.nanmean(_iou(confusion))) if confusion.any() else np.nan
            names = [name for name in (*spec.metrics, *spec.scores) if name + spec.suffix in means]
            metrics = {name: means[name + spec.suffix] for name in names}
            parts.append(Evaluation(means["loss" + spec.suffix], metrics, (), confusion))
        if len(parts) == 1:
            return dataclasses.replace(parts[0], _losses=losses, _classes=self.source.labels.names)
        return Evaluation(means.pop("loss"), means, tuple(parts), None, losses)
