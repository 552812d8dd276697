"""Placing buffers in one block of memory (an arena).

Input: the size and the live range of each buffer.
Output: an offset for each buffer, and the size of the arena.
Invariant: two buffers that are live at the same time do not overlap, and every offset is aligned.
Method: "greedy by size" offset calculation (Pisarchyk and Lee, 2020), with first fit.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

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
    # An unrolled loop has thousands of buffers, each of which is compared with all before it, so those are arrays.
    starts, ends, births, deaths = np.empty((4, len(lives)), np.int64)
    for count, (key, (size, first, last)) in enumerate(sorted(lives.items(), key=lambda item: -item[1].size)):
        size = round_up(size, alignment)
        (live,) = ((births[:count] <= last) & (deaths[:count] >= first)).nonzero()
        # With starts and ends sorted apart, a gap lies between each end and the next start, if that is higher.
        gap_starts = np.concatenate([[0], np.sort(ends[live])])
        (fitting,) = (np.sort(starts[live]) - gap_starts[:-1] >= size).nonzero()
        offset = offsets[key] = int(gap_starts[fitting[0] if len(fitting) else -1])
        starts[count], ends[count], births[count], deaths[count] = offset, offset + size, first, last
    return offsets, int(ends.max(initial=0))
