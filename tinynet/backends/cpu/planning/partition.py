"""Choosing how to divide a batch among lanes, blocks and threads, from shapes and cores alone.

The model is rough, in cycles of one core. It only has to rank a few dozen candidates.
"""

import math
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.plan_builder import Partition, in_stripes
from tinynet.backends.cpu.planning.analysis import Planner, is_batched
from tinynet.passes.fusion import Kernel, reads, writes

_MOST_VECTORS = 8  # in a cell of a block
_LARGEST_BLOCK = 2**25  # words in one tensor of a block of several samples

# By the floats in a vector: the words in the second-level cache of such cores, the cycles a word from beyond it, and
# those of a barrier with the misses after it. Intel's widest are mostly server cores, whose third level is slow.
_CORES = {
    4: (2**16, 0.3, 2200),
    8: (2**17, 0.2, 2200),
    16: (2**18, 0.25, 300) if lib.tn_is_amd() else (2**18, 0.7, 2200),
}
_THIRD_LEVEL = 6  # doublings of half the second level that a core's share of the third holds


class PartitionChoice(NamedTuple):
    cycles: float  # for the whole batch
    shape: Partition


class PartitionSearch:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        kernels = [*planner.schedule.compute, *planner.schedule.commit]
        self.kernels = [k for k in kernels if is_batched(k)]
        self.unbatched = sum(planner.cycles(k, 1) for k in kernels if not is_batched(k))
        touched = [[*reads(k), *writes(k)] for k in self.kernels]
        self.sample_words = [sum(x.size for x in tensors if x.batched) for tensors in touched]
        self.common_words = sum(x.size for tensors in touched for x in tensors if not x.batched)
        self.sum_words = sum(y.size for k in self.kernels for y in writes(k) if not y.batched)
        self.meetings = 4 + len(self.kernels) // 8 if self.sum_words else 1
        self.largest = max((x.size for x in planner.program.nodes if x.batched), default=1)
        self.cache_words, self.far, self.barrier = _CORES[planner.isa.lanes]
        self._computing: dict[int, float] = {}
        self._blocks: dict[tuple[int, int], float] = {}

    def _barrier(self, threads: int) -> float:
        return 0 if threads == 1 else self.barrier + 150 * threads

    def _moving(self, words: float, in_use: float) -> float:
        """To bring values near the core, among so many that are in use."""
        overflow = max(0.0, math.log2(max(in_use, 1) / self.cache_words) + 1)
        return words * (0.03 + self.far * math.sqrt(overflow) * (1.5 if overflow > _THIRD_LEVEL else 0.5))

    def _block(self, lanes: int, members: int) -> float:
        if lanes not in self._computing:
            self._computing[lanes] = 100 + sum(self.planner.cycles(kernel, lanes) + 100 for kernel in self.kernels)
        unaligned = 1 + (lanes == 1) * self.planner.isa.lanes / 36  # loads of pixels straddle cache lines
        wide = 1 + (not self.sum_words) * lanes / self.planner.isa.lanes / 64  # wide cells crowd into few sets of L1
        cycles = self._computing[lanes] * unaligned * wide / math.pow(members, 0.93)
        cycles += sum(self._moving(words * lanes / members, 2 * words * lanes / members) for words in self.sample_words)
        cycles += (
            self._moving(self.common_words + 3 * self.sum_words, self.common_words / members) / 2 / math.sqrt(members)
        )
        return cycles + sum(self._sharing(kernel, lanes, members) for kernel in self.kernels if members > 1)

    def _sharing(self, kernel: Kernel, lanes: int, members: int) -> float:
        """Between stripes cross their edge rows and what prefetchers reach; without stripes, nearly everything."""
        vector = self.planner.isa.lanes
        packed = lanes == 1 and self.planner.packs_channels(kernel)
        steps = 2 if lanes == 1 and not packed else 1  # pixels are staged as well
        cycles = self._barrier(members) * steps
        for x in (x for x in reads(kernel) if x.batched):
            cells = math.prod(x.shape[1:])
            plane = cells * (vector if packed else lanes)
            edges = min(1 / members, 1.5 / math.sqrt(cells) + 512 / plane)
            cycles += x.size * lanes * (2 * edges * steps if in_stripes(plane, vector, members) else 0.55)
        return cycles

    def _cycles(self, samples: int, shape: Partition) -> float:
        lanes, teams, members = shape
        threads = teams * members
        # Teams' sums are read by others, and then every team reads all the new weights.
        combining = (1 + self.far) * self.sum_words * (teams - 1) * (0.7 / threads + 0.5 / teams / math.sqrt(members))
        rest = self.unbatched / threads + combining + self.meetings * self._barrier(threads) + 16000 * (threads > 1)
        if (lanes, members) not in self._blocks:
            self._blocks[lanes, members] = self._block(lanes, members)
        return ceil_div(ceil_div(samples, lanes), teams) * self._blocks[lanes, members] + rest

    def divide(self, samples: int, threads: int) -> PartitionChoice:
        vector = self.planner.isa.lanes
        counts = sorted({threads, *(n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128) if n < threads)})
        candidates = set()
        for teams in counts:
            # Whole rounds of blocks, one for each team: few and wide, or more and narrow enough to stay in cache.
            each = ceil_div(samples, teams * vector)
            widths = {ceil_div(each, ceil_div(each, most)) for most in (1, 2, 3, 4, 6, _MOST_VECTORS)}
            for lanes in {1, *(n * vector for n in widths if n * vector * self.largest <= _LARGEST_BLOCK)}:
                if (teams - 1) * lanes < samples:
                    candidates |= {Partition(lanes, teams, members) for members in counts if teams * members <= threads}
        return min(PartitionChoice(self._cycles(samples, shape), shape) for shape in candidates)
