"""The compiled step of `fit`, for one layout of examples."""

from collections.abc import Sequence

from tinynet import ops
from tinynet.backends.base import Executable
from tinynet.backends.non_finite import DiagnosingExecutable
from tinynet.ir.tensor import Tensor
from tinynet.training.data import Examples, Source
from tinynet.training.data_parallel import DataParallelStep
from tinynet.training.distributed import ProcessGroup
from tinynet.training.formula import Binding, Formula
from tinynet.training.metrics import Metric, step_loss, sums
from tinynet.training.objective import Objective
from tinynet.training.optimizers import Optimizer
from tinynet.training.train_step import Plan, Setting, TrainStepBuilder


def _tensors(measures: Sequence[Metric]) -> list[Tensor]:
    return [y for m in measures for y in (m.terms, m.weights) if y is not None]


class FitPlan(Plan):
    """Its results are the sums of `measures`."""

    def __init__(
        self,
        source: Source,
        examples: Examples,
        optimizer: Optimizer,
        team: ProcessGroup,
        earlier: Binding | None = None,
    ) -> None:
        net = source.net
        given, traced = net.trace(examples.layout.inputs)
        descent = TrainStepBuilder(traced, [net], optimizer)
        inputs, targets, weights = examples.layout.tensors(given)
        self._arguments = descent.outputs, targets, weights
        measures, formula = self._traced(source.objective)
        self.binding = Binding(formula, earlier)
        bound = iter(self.binding.applied(_tensors(measures)))
        self.measures = [
            m._replace(terms=next(bound), weights=None if m.weights is None else next(bound)) for m in measures
        ]
        self.followed: object = None  # the state of the user's code with which it was last compared
        self.mean_weights = Setting("mean_weights", (len(targets),))
        executable: Executable
        if team.size > 1:
            executable = DataParallelStep(net, descent, inputs, self.measures, self.mean_weights.variable, team)
        else:
            losses = self.measures[: len(targets)]
            loss = step_loss(losses, ops.batch_size(), self.mean_weights.variable)
            program = descent.program(inputs, loss, sums(self.measures), len(losses), net.training_random_state)
            executable = DiagnosingExecutable(net.backend, program)
        super().__init__(executable, descent)

    def _traced(self, objective: Objective) -> tuple[list[Metric], Formula]:
        outputs, targets, weights = self._arguments
        measures = objective.measures(outputs, targets, weights)
        return measures, Formula([*outputs, *targets, *([] if weights is None else [weights])], _tensors(measures))

    def follow(self, objective: Objective) -> bool:
        """Take up the numbers that the user's losses and metrics have now. False if that needs another plan."""
        return self.binding.follow(self._traced(objective)[1])
