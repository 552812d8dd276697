"""Placing buffers in one block of memory (an arena).

Input: the size and the live range of each buffer.
Output: an offset for each buffer, and the size of the arena.
Invariant: two buffers that are live at the same time do not overlap, and every offset is aligned.
Method: "greedy by size" offset calculation (Pisarchyk and Lee, 2020), with first fit.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from tinynet._util.intmath import round_up

K = TypeVar("K", bound=Hashable)


class LiveRange(NamedTuple):
    """A buffer's size, and the times of its first and its last use, both inclusive. The caller chooses the units."""

    size: int
    first: int
    last: int


def assign_offsets(lives: Mapping[K, LiveRange], alignment: int) -> tuple[dict[K, int], int]:
    """An offset for each buffer, and the arena's size. The largest go first, each into the lowest gap that fits."""
    offsets: dict[K, int] = {}
    placed: list[tuple[int, int, int, int]] = []  # start, end, first use and last use
    arena_size = 0
    for key, (size, first, last) in sorted(lives.items(), key=lambda item: -item[1].size):
        size = round_up(size, alignment)
        occupied = [(start, end) for start, end, born, dies in placed if born <= last and first <= dies]
        offset = 0
        for start, end in sorted(occupied):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[key] = offset
        placed.append((offset, offset + size, first, last))
        arena_size = max(arena_size, offset + size)
    return offsets, arena_size
