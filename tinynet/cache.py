"""A small cache for plans."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Cache(Generic[V]):
    """Keeps the most recently used values. Threads may share it; at worst, two of them make the same value."""

    def __init__(self, capacity: int = 8) -> None:
        self.capacity = capacity
        self._values: dict[Hashable, V] = {}

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        value = self._values.pop(key, None)
        self._values[key] = value = make() if value is None else value
        if len(self._values) > self.capacity:
            for oldest in list(self._values)[: -self.capacity]:
                self._values.pop(oldest, None)
        return value

    def drop(self, key: Hashable) -> None:
        self._values.pop(key, None)

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Cache, (self.capacity,)  # plans belong to one process, so a copy starts empty
