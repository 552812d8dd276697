"""Choosing the compiled step for the next batches of a run.

Callbacks and streams run the user's code between steps. That code may move the model to another back end, freeze a
layer, or change a Python value that a loss or schedule reads, and the very next step must reflect it.
"""

from collections.abc import Hashable

from tinynet.training.data import DataSource
from tinynet.training.distributed import ProcessGroup
from tinynet.training.examples import Examples
from tinynet.training.fit_plan import FitGraph, FitPlan
from tinynet.training.formula import ConstantBinding, user_code
from tinynet.training.optimizers import Optimizer
from tinynet.training.reachable_state import ReachableState
from tinynet.training.schedules import is_user_defined, schedule_key
from tinynet.training.state import TrainingState


def _user_formulas(source: DataSource, optimizer: Optimizer) -> list[object]:
    """Return the losses, metrics and schedule that are not built in."""
    formulas = [code for loss in source.objective.functions() for code in user_code(loss)]
    return [*formulas, optimizer.schedule] if is_user_defined(optimizer.schedule) else formulas


class FitPlanner:
    """Finds the plans of one run in the model's cache, and compiles those that are missing or stale."""

    def __init__(self, source: DataSource, state: TrainingState, optimizer: Optimizer, group: ProcessGroup) -> None:
        self._source, self._state, self._optimizer, self._group = source, state, optimizer, group
        self._schedule_key = schedule_key(optimizer.schedule)
        self._user_formulas = _user_formulas(source, optimizer)
        self._reachable: ReachableState | None = None  # What those formulas read, once other user code has run.
        self._code_version = object()  # Replaced whenever that changes.
        self._latest: FitPlan | None = None
        self._latest_conditions: object = None

    def notice_changes(self) -> bool:
        """Call this after any code of the user's has run. Return whether a user's formula may have changed."""
        self._state.drop_stale_plans(self._source.model)
        if not self._user_formulas or (self._reachable and not self._reachable.changed()):
            return False
        self._reachable, self._code_version = ReachableState(*self._user_formulas), object()
        self._schedule_key = schedule_key(self._optimizer.schedule)
        return True

    def plan(self, examples: Examples) -> FitPlan:
        """Return the plan for these examples, given the model, optimizer and formulas as they are now."""
        source, plan = self._source, self._latest
        model = source.model
        # These compare by identity, which is several times quicker than hashing the cache key at every step.
        conditions = (
            examples.layout,
            source.dataset,
            model.backend,
            model.trainable,
            self._optimizer.storage,
            self._state.fit_plans,
        )
        if plan and conditions == self._latest_conditions and self._is_current(plan):
            return plan
        self._latest = plan = self._look_up(examples)
        self._latest_conditions = conditions
        return plan

    def _is_current(self, plan: FitPlan) -> bool:
        return plan.is_valid() and (not self._user_formulas or plan.code_version is self._code_version)

    def _look_up(self, examples: Examples) -> FitPlan:
        source, group, model = self._source, self._group, self._source.model
        plans = self._state.fit_plans.plans_for(self._optimizer)
        communicator = id(group.comm) if group.size > 1 else None
        key: Hashable = (
            source.key(examples),
            bool(self._user_formulas),
            self._schedule_key,
            model.trainable,
            communicator,
        )

        def cached_or_new(earlier: ConstantBinding | None = None) -> FitPlan:
            def compile_plan() -> FitPlan:
                graph = FitGraph(model, source.objective, examples.layout, self._optimizer, earlier)
                return FitPlan(model, graph, group)

            return plans.get(key, compile_plan, examples.layout.inputs)

        plan = cached_or_new()
        if not plan.is_valid():
            plans.drop(key)
            plan = cached_or_new()
        if self._user_formulas and plan.code_version is not self._code_version:
            if not plan.update_constants(source.objective):
                plans.drop(key)
                plan = cached_or_new(plan.binding)
            plan.code_version = self._code_version
        return plan
