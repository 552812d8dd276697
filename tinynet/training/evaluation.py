"""Measuring a model on examples, in memory that does not grow with their number."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tinynet import ops
from tinynet._util.cache import PlanCache
from tinynet.backends.base import DEFAULT_BATCH
from tinynet.ir.tensor import Array, Tensor
from tinynet.layers.tracing import strip_layer_marks
from tinynet.passes.fold_batch_norm import fold_batch_norms
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import resolve_modes
from tinynet.training.data import Examples, Source
from tinynet.training.distributed import ProcessGroup
from tinynet.training.interrupts import Paced
from tinynet.training.metrics import MetricAccumulator, combined, sums
from tinynet.training.objective import Objective, OutputSpec
from tinynet.training.probabilities import check_softmaxes
from tinynet.training.tiled_evaluation import by_rows

MAX_CLASSES = 4096  # in a confusion matrix: float32 numbers its cells exactly
_VALUES = 2**22  # in the largest tensor of a batch, and in the results of a slice


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` found. With several outputs, `outputs` has an evaluation of each."""

    loss: float
    metrics: dict[str, float]
    outputs: tuple["Evaluation", ...] = ()
    _confusion: Array | None = field(default=None, repr=False)
    _losses: Array | None = field(default=None, repr=False)

    def _missing(self, what: str) -> AttributeError:
        advice = "see .outputs" if self.outputs else 'it needs a cross-entropy loss or metrics=["accuracy"]'
        return AttributeError(f"this evaluation has no {what}; {advice}")

    @property
    def accuracy(self) -> float:
        """The share of the counted samples or pixels whose class is right."""
        if "accuracy" not in self.metrics:
            raise self._missing("accuracy")
        return self.metrics["accuracy"]

    @property
    def confusion(self) -> Array:
        """Counts, with a row for each true class and a column for each predicted one."""
        if self._confusion is None:
            raise self._missing(f"confusion matrix (which holds up to {MAX_CLASSES} classes)")
        return self._confusion

    @property
    def iou(self) -> Array:
        """Each class's intersection over union; NaN for one that is neither present nor predicted."""
        return _iou(self.confusion)

    @property
    def losses(self) -> Array:
        """Each sample's own loss."""
        if self._losses is None:
            raise AttributeError("this evaluation has no losses of single samples; pass per_sample=True")
        return self._losses

    def plot(self, labels: Sequence[str] | None = None) -> Any:
        """The confusion matrix as a matplotlib figure."""
        from tinynet.pictures.plots import confusion_matrix

        return confusion_matrix(self.confusion, labels)

    def __repr__(self) -> str:
        return f"Evaluation({', '.join(f'{k}={v:.6g}' for k, v in ({'loss': self.loss} | self.metrics).items())})"


def _iou(confusion: Array) -> Array:
    both = confusion.diagonal()
    either = confusion.sum(0) + confusion.sum(1) - both
    return np.divide(both, either, np.full(len(both), np.nan), where=either > 0)  # type: ignore[no-any-return]


def with_classes(goal: OutputSpec) -> OutputSpec:
    """A classifier's goal, or one with a metric that counts classes, with all such metrics."""
    if goal.loss.classifies or None in goal.metrics.values():
        return dataclasses.replace(goal, metrics=goal.metrics | {"accuracy": None, "iou": None})
    return goal


def _results(
    objective: Objective, outputs: Sequence[Tensor], targets: Sequence[Tensor], weights: Tensor | None
) -> tuple[list[Tensor], dict[str, tuple[int, int]]]:
    """The sums of the measures and then confusion cells; and, by suffix, the place of those cells and the classes."""
    roots, cells = sums(objective.measures(outputs, targets, weights)), {}
    for goal, output, target in zip(objective, outputs, targets, strict=True):
        if "iou" in goal.metrics:
            predicted, labels, classes = goal.classes(output, target, weights)
            if classes <= MAX_CLASSES:
                cells[goal.suffix] = len(roots), classes
                roots.append(labels * classes + ops.minimum(predicted, classes - 1.0))
    return roots, cells


class EvaluationPlan(Paced):
    """Its results are the sums of the measures, the confusion cells of some outputs, and perhaps samples' losses."""

    def __init__(self, source: Source, examples: Examples, per_sample: bool) -> None:
        net, objective = source.net, source.objective
        inference = net.inference(examples.layout.inputs)
        outputs = fold_batch_norms(inference.outputs, inference.folded())
        inputs, targets, weights = examples.layout.tensors(inference.inputs)
        self.measures = objective.measures(outputs, targets, weights)
        check_softmaxes([*outputs, *(measure.terms for measure in self.measures)])
        roots, self.cells = _results(objective, outputs, targets, weights)
        if per_sample:
            losses = objective.measures(outputs, targets, None)[: len(objective)]
            roots.append(combined(losses, [m.weight(batch=False) for m in losses], batch=False))
        roots, updates = resolve_modes(strip_layer_marks(roots), net.inference_random_state, training=False, salt=2**20)
        program = Program(inputs, tuple(roots), (), inference.updates | updates)
        rows = None if per_sample else by_rows(net, objective, examples.layout, lambda *t: _results(objective, *t)[0])
        super().__init__(rows or net.backend.compile(program))
        largest = max(node.size for node in program.nodes if node.batched)
        self.batch_size = min(DEFAULT_BATCH, 2 ** (_VALUES // largest // 2).bit_length())
        self.values = sum(y.size for y in roots if y.batched) or 1


class Evaluator:
    """Evaluates a source, as often as asked."""

    def __init__(
        self, source: Source, plans: PlanCache[EvaluationPlan], team: ProcessGroup, per_sample: bool = False
    ) -> None:
        self.source, self.plans, self.team, self.per_sample = source, plans, team, per_sample

    def plan(self, examples: Examples) -> EvaluationPlan:
        folded = self.source.net.inference(examples.layout.inputs).folded()
        counted = tuple(["iou" in goal.metrics for goal in self.source.objective])
        key = self.source.key(examples), folded, counted, self.per_sample
        return self.plans.get(
            key, lambda: EvaluationPlan(self.source, examples, self.per_sample), examples.layout.inputs
        )

    def __call__(self, batch_size: int | None = None) -> Evaluation:
        tally, losses = MetricAccumulator(), []
        confusions: dict[str, Array] = {}
        for examples in self.source:
            plan = self.plan(examples)
            tally.add(plan.measures, 0, [np.empty(0)] * 2 * len(plan.measures))  # a rank may get no samples
            for suffix, (_, classes) in plan.cells.items():
                if suffix not in confusions:
                    confusions[suffix] = np.zeros((classes, classes), np.int64)
            batch = min(batch_size or plan.batch_size, examples.count)
            most = max(1, _VALUES // (batch * plan.values))
            rows = self.team.share(np.arange(examples.count))
            for samples, results in plan.slices(self.source.data(examples), batch, rows, most):
                tally.add(plan.measures, samples, results)
                for suffix, (place, _) in plan.cells.items():
                    cells = results[place]
                    np.add.at(confusions[suffix].reshape(-1), cells[cells >= 0].astype(np.intp), 1)
                if self.per_sample:
                    losses.append(results[-1])
        tally.totals, tally.weights = self.team.added(tally.totals), self.team.added(tally.weights)
        tally.check_counted(self.source.name or "the data")
        return self._result(tally.means(), self.team.added(confusions), np.concatenate(losses) if losses else None)

    def _result(self, means: dict[str, float], confusions: dict[str, Array], losses: Array | None) -> Evaluation:
        for suffix, confusion in confusions.items():
            means["iou" + suffix] = float(np.nanmean(_iou(confusion))) if confusion.any() else np.nan
        parts = []
        for goal in self.source.objective:
            metrics = {name: means[name + goal.suffix] for name in goal.metrics if name + goal.suffix in means}
            parts.append(Evaluation(means["loss" + goal.suffix], metrics, (), confusions.get(goal.suffix)))
        if len(parts) == 1:
            return dataclasses.replace(parts[0], _losses=losses)
        return Evaluation(means.pop("loss"), means, tuple(parts), None, losses)
