"""The compiled step of `fit`, for one layout of examples."""

from tinynet import ops
from tinynet.backends.base import Executable
from tinynet.backends.non_finite import DiagnosingExecutable
from tinynet.inference.interface import Model, as_layer
from tinynet.layers.tracing import in_mode
from tinynet.passes.program import Program
from tinynet.training.augmented_targets import LossArguments
from tinynet.training.distributed import ProcessGroup
from tinynet.training.examples import ExampleLayout
from tinynet.training.formula import ConstantBinding, Formula
from tinynet.training.metrics import Metric, losses_among, metric_tensors, score_tensors, step_loss, step_sums
from tinynet.training.objective import Objective
from tinynet.training.optimizers import Optimizer
from tinynet.training.train_step import HostSetting, TrainStepBuilder, TrainStepPlan


class FitGraph:
    """A model in training mode with its losses and metrics, traced but not yet differentiated.

    `earlier` is the binding of a plan that this one replaces because a number in the user's formulas has changed.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        layout: ExampleLayout,
        optimizer: Optimizer,
        earlier: ConstantBinding | None = None,
    ) -> None:
        with in_mode(training=True):
            model_inputs, traced = model.trace(layout.inputs)
        self.builder = TrainStepBuilder(traced, [as_layer(model)], optimizer)
        self.inputs, targets, weights = layout.tensors(model_inputs)
        arguments = self.loss_arguments = LossArguments(objective, model_inputs, self.builder.outputs, targets, weights)
        metrics = arguments.traced_metrics(objective)
        self.binding = ConstantBinding(_formula(arguments, metrics), earlier)
        bound = iter(self.binding.applied(metric_tensors(metrics)))
        self.metrics = [
            metric._replace(terms=next(bound), weights=None if metric.weights is None else next(bound))
            for metric in metrics
        ]
        if optimizer.schedule is not None:
            self.metrics.append(Metric("lr", optimizer._scheduled({})))
        self.scores = objective.traced_scores(arguments.outputs, arguments.targets, arguments.weights)
        self.mean_weights = HostSetting("mean_weights", (len(losses_among(metrics)),))
        self._random_state = model.training_random_state

    def program(self) -> Program:
        """Return the step for a single process. Its outputs are the `step_sums` and the `score_tensors`."""
        losses = losses_among(self.metrics)
        loss = step_loss(losses, ops.batch_size(), self.mean_weights.variable)
        results = [*step_sums(self.metrics), *score_tensors(self.scores)]
        return self.builder.program(self.inputs, loss, results, len(losses), self._random_state)


def _formula(arguments: LossArguments, metrics: list[Metric]) -> Formula:
    return Formula(arguments.tensors(), metric_tensors(metrics))


class FitPlan(TrainStepPlan):
    """A `FitGraph` compiled for the model's back end. Its results are the `step_sums` and the `score_tensors`."""

    def __init__(self, model: Model, graph: FitGraph, group: ProcessGroup) -> None:
        executable: Executable
        if group.size > 1:
            from tinynet.training.data_parallel import DataParallelStep

            mean_weights, unsummed = graph.mean_weights.variable, score_tensors(graph.scores)
            executable = DataParallelStep(
                model, graph.builder, graph.inputs, graph.metrics, unsummed, mean_weights, group
            )
        else:
            executable = DiagnosingExecutable(model.backend, graph.program())
        super().__init__(executable, graph.builder)
        self.metrics, self.binding, self.mean_weights = graph.metrics, graph.binding, graph.mean_weights
        self.scores = graph.scores
        self.code_version: object = None  # The version of the user's formulas whose constants the plan now has.
        self._loss_arguments = graph.loss_arguments

    def update_constants(self, objective: Objective) -> bool:
        """Load the numbers that the user's losses and metrics read now. Return False if that needs another plan."""
        metrics = self._loss_arguments.traced_metrics(objective)
        return self.binding.update(_formula(self._loss_arguments, metrics))
