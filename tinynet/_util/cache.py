"""Bounded caches: `Cache` for small values, and `PlanCache` for compiled plans that hold memory."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar

if TYPE_CHECKING:
    from random import Random

PARKED_PLAN_BYTES = 2**27  # the budget for parked plans, enough for hundreds of sizes of a small model
# The working memory that parked plans may keep. For a tiny plan, allocating it again takes as long as a run.
PARKED_WORKING_BYTES = 2**24
_MIN_PLAN_BYTES = 2**14  # the least that a plan counts for, which covers its key and bounds the number of plans


class Footprint(NamedTuple):
    """Estimated bytes: of a plan, which is slow to make, and of its working memory, which is quick to get again."""

    plan: int
    working: int = 0


def total(footprints: list[Footprint]) -> Footprint:
    """The sum of several footprints."""
    return Footprint(sum(each.plan for each in footprints), sum(each.working for each in footprints))


class Releasable(Protocol):
    """A plan that a `PlanCache` can hold."""

    def footprint(self) -> Footprint:
        """The memory that it holds now."""

    def release(self) -> None:
        """Free the working memory. The next run allocates it again."""


V = TypeVar("V")
R = TypeVar("R", bound=Releasable)


class Cache(Generic[V]):
    """A least-recently-used cache. Threads may share it without a lock; at worst, two of them make the same value."""

    def __init__(self, capacity: int = 8) -> None:
        self.capacity = capacity
        self._values: dict[Hashable, V] = {}  # the most recently used comes last

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        """The value for `key`, which `make()` gives if there is none."""
        value = self._values.pop(key, None)
        self._values[key] = value = make() if value is None else value
        if len(self._values) > self.capacity:
            self._evict()
        return value

    def _evict(self) -> None:
        for oldest in list(self._values)[: -self.capacity]:
            self._values.pop(oldest, None)

    def values(self) -> list[V]:
        """Every value in the cache."""
        return list(self._values.values())

    def drop(self, key: Hashable) -> None:
        """Forget `key`, if it is there."""
        self._values.pop(key, None)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return type(self), (self.capacity,)  # plans belong to one process, so a copy starts empty


class PlanCache(Cache[R]):
    """Plans for data that comes in any number of sizes, in bounded memory.

    Up to `capacity` plans are active. Others are parked: they give up their working memory, and stay while they fit a
    budget. Eviction is by random replacement, because streams cycle through their sizes. There the least recently used
    plan is the next one needed, so with LRU one size too many would make every lookup miss.
    """

    def __init__(self, capacity: int = 8) -> None:
        super().__init__(capacity)
        self._parked: dict[Hashable, R] = {}
        self._plan_bytes: dict[Hashable, int] = {}  # of each parked plan
        self._working_bytes: dict[Hashable, int] = {}  # of each parked plan that kept its working memory
        self._sizes: dict[Hashable, Hashable] = {}  # the data size that each active plan is for

    @cached_property
    def _random(self) -> "Random":
        from random import Random  # Few programs evict a plan, and the import would slow `import tinynet`.

        return Random(0)

    def get(self, key: Hashable, make: Callable[[], R], size: Hashable = None) -> R:
        """The plan for `key`. If the key also holds settings, `size` is the part of it that describes the data."""
        plan = self._values.pop(key, None)
        if plan is None:
            plan = self._unpark(key) or make()
            self._sizes[key] = key if size is None else size
        self._values[key] = plan
        if len(self._values) > self.capacity:
            self._evict()
        return plan

    def _evict(self) -> None:
        """Park or drop active plans down to the capacity, but never the newest. Then drop parked ones over budget."""
        older = list(self._values)[:-1]
        while len(older) >= self.capacity:
            # Plans that are all for one size differ in their settings, and old settings seldom come back.
            if len(set(self._sizes.values())) == 1:
                self.drop(older.pop(0))
            else:
                self._park(older.pop(self._random.randrange(len(older))))
        while sum(self._plan_bytes.values()) > PARKED_PLAN_BYTES and (parked := list(self._plan_bytes)):
            self._unpark(self._random.choice(parked))

    def _park(self, key: Hashable) -> None:
        self._sizes.pop(key, None)
        if plan := self._values.pop(key, None):
            footprint = plan.footprint()
            self._parked[key], self._plan_bytes[key] = plan, max(footprint.plan, _MIN_PLAN_BYTES)
            if footprint.working + sum(self._working_bytes.values()) <= PARKED_WORKING_BYTES:
                self._working_bytes[key] = footprint.working
            else:
                plan.release()

    def _unpark(self, key: Hashable) -> R | None:
        """Remove a plan from the parked ones and return it, or None if it is not parked."""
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
        """The memory of all plans, active and parked."""
        return total([plan.footprint() for plan in self.values()])

    def release(self) -> None:
        """Free the working memory of all plans."""
        for plan in self.values():
            plan.release()
        self._working_bytes.clear()
