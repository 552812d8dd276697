"""Caches for plans."""

import random
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, Protocol, TypeVar

PARKED_PLAN_BYTES = 2**27  # hundreds of sizes of a small model
PARKED_WORKING_BYTES = 2**24  # spares the smallest plans an allocation that would take as long as their run
_LEAST_BYTES = 2**14  # for a key and bookkeeping, so that the count of plans is bounded too


class Footprint(NamedTuple):
    """Estimated bytes: of a plan, which is slow to make, and of its working memory, which is quick to get again."""

    plan: int
    working: int = 0


def total(footprints: list[Footprint]) -> Footprint:
    return Footprint(sum(each.plan for each in footprints), sum(each.working for each in footprints))


class Releasable(Protocol):
    def footprint(self) -> Footprint: ...

    def release(self) -> None:
        """Free the working memory. The next run allocates it again."""


V = TypeVar("V")
R = TypeVar("R", bound=Releasable)


class Cache(Generic[V]):
    """Keeps the most recently used values. Threads may share it; at worst, two of them make the same value."""

    def __init__(self, capacity: int = 8) -> None:
        self.capacity = capacity
        self._values: dict[Hashable, V] = {}

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        value = self._values.pop(key, None)
        self._values[key] = value = make() if value is None else value
        if len(self._values) > self.capacity:
            self._make_room()
        return value

    def _make_room(self) -> None:
        for oldest in list(self._values)[: -self.capacity]:
            self._values.pop(oldest, None)

    def values(self) -> list[V]:
        return list(self._values.values())

    def drop(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.capacity,)  # plans belong to one process, so a copy starts empty


class PlanCache(Cache[R]):
    """Plans for data that comes in any number of sizes, in bounded memory.

    Up to `capacity` plans are active. Others are parked: they give up their working memory, and stay while they fit a
    budget. Which plan is parked or dropped is left to chance, because streams cycle through their sizes: the least
    recently used plan is the next one needed, so one size too many would make every lookup miss.
    """

    def __init__(self, capacity: int = 8) -> None:
        super().__init__(capacity)
        self._parked: dict[Hashable, R] = {}
        self._plan_bytes: dict[Hashable, int] = {}  # of each parked plan
        self._working_bytes: dict[Hashable, int] = {}  # of those that were allowed to keep their working memory
        self._sizes: dict[Hashable, Hashable] = {}  # of each active plan
        self._random = random.Random(0)

    def get(self, key: Hashable, make: Callable[[], R], size: Hashable = None) -> R:
        """`size` is the part of the key that describes the data, if there is more to the key than that."""
        plan = self._values.pop(key, None)
        if plan is None:
            plan = self._unpark(key) or make()
            self._sizes[key] = key if size is None else size
        self._values[key] = plan
        if len(self._values) > self.capacity:
            self._make_room()
        return plan

    def _make_room(self) -> None:
        older = list(self._values)[:-1]
        while len(older) >= self.capacity:
            if len(set(self._sizes.values())) == 1:  # settings keep changing, and old ones seldom come back
                self.drop(older.pop(0))
            else:
                self._park(older.pop(self._random.randrange(len(older))))
        while sum(self._plan_bytes.values()) > PARKED_PLAN_BYTES and (parked := list(self._plan_bytes)):
            self._unpark(self._random.choice(parked))

    def _park(self, key: Hashable) -> None:
        self._sizes.pop(key, None)
        if plan := self._values.pop(key, None):
            footprint = plan.footprint()
            self._parked[key], self._plan_bytes[key] = plan, max(footprint.plan, _LEAST_BYTES)
            if footprint.working + sum(self._working_bytes.values()) <= PARKED_WORKING_BYTES:
                self._working_bytes[key] = footprint.working
            else:
                plan.release()

    def _unpark(self, key: Hashable) -> R | None:
        self._plan_bytes.pop(key, None)
        self._working_bytes.pop(key, None)
        return self._parked.pop(key, None)

    def values(self) -> list[R]:
        return [*super().values(), *list(self._parked.values())]

    def drop(self, key: Hashable) -> None:
        super().drop(key)
        self._sizes.pop(key, None)
        self._unpark(key)

    def footprint(self) -> Footprint:
        return total([plan.footprint() for plan in self.values()])

    def release(self) -> None:
        for plan in self.values():
            plan.release()
        self._working_bytes.clear()
