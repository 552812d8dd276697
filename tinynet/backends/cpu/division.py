"""Choosing how to divide a batch among lanes, blocks and threads, from shapes and cores alone.

The model is rough, in cycles of one core. It only has to rank a few dozen candidates.
"""

import functools
import math
from typing import NamedTuple

from tinynet.backends.cpu.builder import Shape
from tinynet.backends.cpu.planner import Planner, is_batched
from tinynet.graph.fusion import reads, writes

_L2_WORDS = 2**17  # a modest second-level cache
_L3_WORDS = 2**21  # and one core's share of the third
_MOST_VECTORS = 8  # in a cell of a block
_LARGEST_BLOCK = 2**25  # words in one tensor of a block of several samples


class Division(NamedTuple):
    cycles: float  # for the whole batch
    shape: Shape


def _barrier(threads: int) -> float:
    return 0 if threads == 1 else 700 + 100 * threads


def _cycles_a_word(words: int) -> float:
    """To bring a value near the core, among so many that are in use."""
    return 0.03 if words <= _L2_WORDS else 0.2 if words <= _L3_WORDS else 0.4


class Divider:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        kernels = [*planner.schedule.compute, *planner.schedule.commit]
        self.kernels = [k for k in kernels if is_batched(k)]
        self.unbatched = sum(planner.cycles(k, 1) for k in kernels if not is_batched(k))
        touched = [[*reads(k), *writes(k)] for k in self.kernels]
        self.sample_words = [sum(x.size for x in tensors if x.batched) for tensors in touched]
        self.common_words = sum(x.size for tensors in touched for x in tensors if not x.batched)
        sums = [[y.size for y in writes(k) if not y.batched] for k in self.kernels]
        self.sum_words = sum(map(sum, sums))
        self.meetings = 4 + len(self.kernels) // 8 if self.sum_words else 1
        self.largest = max((x.size for x in planner.program.nodes if x.batched), default=1)
        self.block_cycles = functools.cache(self._block_cycles)

    def _block_cycles(self, lanes: int) -> float:
        computing = 100 + sum(self.planner.cycles(kernel, lanes) + 100 for kernel in self.kernels)
        moving = sum(words * lanes * _cycles_a_word(2 * words * lanes) for words in self.sample_words)
        return computing + moving + (self.common_words + 3 * self.sum_words) * _cycles_a_word(self.common_words) / 2

    def _cycles(self, samples: int, shape: Shape) -> float:
        lanes, teams, members = shape
        threads = teams * members
        block = self.block_cycles(lanes)
        if members > 1:  # uneven shares, barriers, and values that cross between cores
            crossing = 0.25 * sum(self.sample_words) * lanes / members
            block = block * 1.05 / members**0.95 + crossing + len(self.kernels) * _barrier(members) * (1 + (lanes == 1))
        combining = 0.8 * self.sum_words * (teams - 1) / threads + 0.3 * self.sum_words * (teams > 1)
        rest = self.unbatched / threads + combining + self.meetings * _barrier(threads) + 8000 * (threads > 1)
        return math.ceil(math.ceil(samples / lanes) / teams) * block + rest

    def divide(self, samples: int, threads: int) -> Division:
        vector = self.planner.isa.lanes
        counts = sorted({threads, *(n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128) if n < threads)})
        candidates = set()
        for teams in counts:
            # Whole rounds of blocks, one for each team: few and wide, or more and narrow enough to stay in cache.
            each = math.ceil(samples / teams / vector)
            widths = {math.ceil(each / math.ceil(each / most)) for most in (1, 2, 3, 4, 6, _MOST_VECTORS)}
            for lanes in {1, *(n * vector for n in widths if n * vector * self.largest <= _LARGEST_BLOCK)}:
                if (teams - 1) * lanes < samples:
                    candidates |= {Shape(lanes, teams, members) for members in counts if teams * members <= threads}
        return min(Division(self._cycles(samples, shape), shape) for shape in candidates)
