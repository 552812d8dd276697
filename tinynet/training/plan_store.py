"""The training plans that a model keeps between fits, grouped by the optimizer state that they were compiled for."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from typing import Generic, TypeVar

from tinynet._util.cache import PlanCache, Releasable
from tinynet.training.optimizer_state import OptimizerState
from tinynet.training.optimizers import Optimizer
from tinynet.training.schedules import schedule_key

P = TypeVar("P", bound=Releasable)

_MOST_OPTIMIZERS = 8


def _kind(optimizer: Optimizer) -> Hashable:
    """Equal for optimizers that compile to the same program. A user's subclass may read anything, so it has none."""
    if type(optimizer).__module__ != Optimizer.__module__:
        return None
    settings = [getattr(optimizer, f.name) for f in fields(optimizer) if f.name not in ("lr", "schedule")]
    return type(optimizer), schedule_key(optimizer.schedule), *settings


@dataclass(eq=False)
class _Group(Generic[P]):
    state: OptimizerState
    kind: Hashable
    owner: "weakref.ref[Optimizer]"
    plans: PlanCache[P] = field(default_factory=PlanCache)


class PlanStore(Generic[P]):
    """It keeps no optimizer alive. Plans of one that is gone pass to the next of its kind, or else are freed."""

    def __init__(self) -> None:
        self._groups: list[_Group[P]] = []

    def plans_for(self, optimizer: Optimizer) -> PlanCache[P]:
        groups = self._groups
        if groups and groups[-1].state is optimizer.storage and groups[-1].owner() is optimizer:
            return groups[-1].plans
        group = next((group for group in groups if group.state is optimizer.storage), None)
        group = group or self._inherited(optimizer)
        group = group or _Group(optimizer.storage, _kind(optimizer), weakref.ref(optimizer))
        group.owner = weakref.ref(optimizer)
        others = [other for other in groups if other is not group and other.owner()]
        self._groups = [*others, group][-_MOST_OPTIMIZERS:]
        return group.plans

    def _inherited(self, optimizer: Optimizer) -> _Group[P] | None:
        """Hand a new optimizer the variables, set to zero, of an earlier one of its kind."""
        if not optimizer.storage.unused or (kind := _kind(optimizer)) is None:
            return None
        alike = [group for group in self._groups if group.kind == kind and not group.state.unused]
        if not alike:
            return None
        group = min(alike, key=lambda group: group.owner() is not None)
        if earlier := group.owner():  # it may be used again, so it keeps its values
            earlier.storage = group.state.copy()
        group.state.reset()
        group.state.rate.value = optimizer.lr
        optimizer.storage = group.state
        return group

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PlanStore, ()  # plans belong to one process, so a copy starts empty
