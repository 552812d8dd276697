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

_MAX_OPTIMIZERS = 8


def _settings_key(optimizer: Optimizer) -> Hashable:
    """Return a key that is equal for optimizers that compile to the same program, or None for a user's subclass."""
    if type(optimizer).__module__ != Optimizer.__module__:
        return None
    settings = [getattr(optimizer, f.name) for f in fields(optimizer) if f.name not in ("lr", "schedule")]
    return type(optimizer), schedule_key(optimizer.schedule), *settings


@dataclass(eq=False)
class _OptimizerPlans(Generic[P]):
    """The plans compiled for one `OptimizerState`, and the optimizer that has that state now."""

    state: OptimizerState
    settings_key: Hashable
    owner: "weakref.ref[Optimizer]"
    plans: PlanCache[P] = field(default_factory=PlanCache)


class PlanStore(Generic[P]):
    """A model's training plans, by optimizer, without keeping any optimizer alive.

    A new optimizer inherits the plans of an earlier one with the same settings, so `fit(optimizer=tn.Adam())` in a loop
    compiles once. The plans of an optimizer that has been freed, and that none inherits, are dropped.
    """

    def __init__(self) -> None:
        self._entries: list[_OptimizerPlans[P]] = []

    def plans_for(self, optimizer: Optimizer) -> PlanCache[P]:
        """Return the cache of this optimizer's plans."""
        entries = self._entries
        if entries and entries[-1].state is optimizer.storage and entries[-1].owner() is optimizer:
            return entries[-1].plans
        entry = next((entry for entry in entries if entry.state is optimizer.storage), None)
        entry = entry or self._inherited(optimizer)
        entry = entry or _OptimizerPlans(optimizer.storage, _settings_key(optimizer), weakref.ref(optimizer))
        entry.owner = weakref.ref(optimizer)
        others = [other for other in entries if other is not entry and other.owner()]
        self._entries = [*others, entry][-_MAX_OPTIMIZERS:]
        return entry.plans

    def _inherited(self, optimizer: Optimizer) -> _OptimizerPlans[P] | None:
        """Give an unused optimizer the plans and the zeroed variables of an earlier one with the same settings."""
        if not optimizer.storage.unused or (settings_key := _settings_key(optimizer)) is None:
            return None
        candidates = [entry for entry in self._entries if entry.settings_key == settings_key and not entry.state.unused]
        if not candidates:
            return None
        entry = min(candidates, key=lambda entry: entry.owner() is not None)  # A freed optimizer's needs no copy.
        if earlier := entry.owner():  # It is alive and may be used again, so it keeps a copy of its state.
            earlier.storage = entry.state.copy()
        entry.state.reset()
        entry.state.rate.value = optimizer.lr
        optimizer.storage = entry.state
        return entry

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PlanStore, ()  # Plans belong to one process, so a copy starts empty.
