"""Placing buffers in one block of memory, so that those whose lives do not overlap share it."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from tinynet._util.intmath import round_up

K = TypeVar("K", bound=Hashable)


class LiveRange(NamedTuple):
    size: int
    first: int  # the times of the first and the last use
    last: int


def assign_offsets(lives: Mapping[K, LiveRange], alignment: int) -> tuple[dict[K, int], int]:
    """An offset for each buffer, and the size of the whole. The largest go first, each into the lowest gap."""
    offsets: dict[K, int] = {}
    taken: list[tuple[int, int, int, int]] = []
    total = 0
    for key, (size, first, last) in sorted(lives.items(), key=lambda item: -item[1].size):
        size = round_up(size, alignment)
        offset = 0
        for start, end, _, _ in sorted([t for t in taken if t[2] <= last and first <= t[3]]):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[key] = offset
        taken.append((offset, offset + size, first, last))
        total = max(total, offset + size)
    return offsets, total
