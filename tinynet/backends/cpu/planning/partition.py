"""Choosing how to divide a batch among lanes, blocks and threads.

Input: a `ProgramAnalysis` with its `Machine`, a batch size and a thread count.
Output: a `Partition` and perhaps a `Remainder`, with its estimated cycles.
Invariant: the choice depends on those alone, never on timings, so a run repeats bit for bit.
Method: exhaustive search over a few dozen candidates, with an analytical cost model of computation, memory traffic and
synchronization. The model is rough, because it only has to rank them.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.conv import gemv
from tinynet.backends.cpu.conv.igemm import best_tile
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS
from tinynet.backends.cpu.machine import Machine, Partition, Remainder
from tinynet.backends.cpu.plan_builder import fills_row_ranges
from tinynet.backends.cpu.planning.analysis import ProgramAnalysis, is_batched
from tinynet.ir.tensor import Tensor
from tinynet.ops.augmentation import roll_batch
from tinynet.ops.convolution import weight_gradient
from tinynet.passes.fusion import FusedKernel, Kernel, reads, writes
from tinynet.passes.loops import loop

_THREAD_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)  # tried for groups and their size, with the full count
_MAX_VECTORS_PER_CELL = (1, 2, 3, 4, 6, 8)  # the limits on a block's width that are tried
_STREAMING_VECTORS_PER_CELL = 16  # a further limit, if each block reads the weights from beyond L2
_MAX_TENSOR_TO_WEIGHTS = 0.25  # for such a block, so that the memory grows little
_MAX_BLOCK_WORDS = 2**25  # in one tensor of a block of several samples
_PASSES_OVER_NORMALIZED = 8  # of a training step, over the input of a batch norm and over its gradient

# A remainder has its own packed weights and gradients, besides a partial sum for each of its threads. All those may
# take a share of what a step holds anyway, or else a fixed number of words.
_REMAINDER_COPIES_OF_WEIGHTS = 3
_MAX_REMAINDER_MEMORY_SHARE = 0.2
_FREE_REMAINDER_WORDS = 2**21
_ACCESSES_PER_TENSOR = 8  # the words that all kernels touch, for each that is held at the peak


class PartitionChoice(NamedTuple):
    cycles: float  # for the whole batch
    partition: Partition
    remainder: Remainder | None = None

    def blocks(self, batch: int) -> int:
        """The blocks of a batch, without those of its remainder."""
        return ceil_div(batch - (self.remainder.samples if self.remainder else 0), self.partition.lanes)


def transfer_cycles(machine: Machine, words: float, working_set_words: float) -> float:
    """The time to bring `words` into L1, given the size of the working set that they belong to."""
    doublings_past_half_l2 = max(0.0, math.log2(max(working_set_words, 1) / machine.l2_words) + 1)
    factor = machine.dram_cost_factor if working_set_words > machine.l3_words else machine.l3_cost_factor
    far_cycles = machine.far_cycles_per_word * math.sqrt(doublings_past_half_l2) * factor
    return words * (machine.near_cycles_per_word + far_cycles)


def barrier_cycles(machine: Machine, threads: int) -> float:
    """The time for a barrier of so many threads."""
    return 0 if threads == 1 else machine.barrier_cycles + machine.barrier_cycles_per_thread * threads


def _sum_words(kernels: Iterable[Kernel]) -> int:
    """The words of the sums over the batch that batched kernels write."""
    return sum(y.size for kernel in kernels for y in writes(kernel) if not y.batched)


def _unbatched_words(kernels: Sequence[Kernel]) -> int:
    """Those, and the words of the weights that the kernels read."""
    return _sum_words(kernels) + sum(x.size for kernel in kernels for x in reads(kernel) if not x.batched)


class PartitionSearch:
    """The cost model of one program."""

    def __init__(self, analysis: ProgramAnalysis) -> None:
        machine = analysis.target.machine
        self._analysis, self._machine, self._simd_width = analysis, machine, analysis.target.simd_width
        kernels, schedule = analysis.batched_kernels, analysis.schedule
        unbatched = [kernel for kernel in (*schedule.compute, *schedule.commit) if not is_batched(kernel)]
        self._unbatched_cycles = sum(analysis.cycles(kernel, 1) for kernel in unbatched)
        self._words_per_sample = {k: sum(x.size for x in (*reads(k), *writes(k)) if x.batched) for k in kernels}
        self._unbatched_words, self._sum_words = _unbatched_words(kernels), _sum_words(kernels)
        self._global_barriers = 1
        if self._sum_words:
            self._global_barriers = machine.barriers_per_training_step + len(kernels) // machine.kernels_per_barrier
        self._largest_sample = max((x.size for x in analysis.program.nodes if x.batched), default=1)
        self._known_block_cycles: dict[tuple[int, int, int], float] = {}
        # Only training repeats a batch often enough to repay a second set of calls. Mixup's roll reaches from block to
        # block, and the unbatched results of a loop need not be sums.
        ops = {node.op for node in analysis.program.nodes}
        self._may_have_remainder = weight_gradient in ops and ops.isdisjoint((roll_batch, loop))

    def with_machine(self, machine: Machine) -> "PartitionSearch":
        """The same model with other costs of memory and threads, for calibration. The kernels' costs stay."""
        other = copy.copy(self)
        other._machine, other._known_block_cycles = machine, {}
        return other

    def _absorbed(self, lanes: int) -> set[Kernel]:
        """The kernels that fused passes do on the way, which neither move a tensor nor wait at a barrier."""
        analysis = self._analysis
        passes = analysis.separable_passes(lanes)
        normalizations = {analysis.rematerialized[fused.x] for fused in passes.values() if fused.norm}
        return {kernel for kernel in passes if kernel not in analysis.problems} | normalizations

    def _block_cycles(self, lanes: int, group_size: int, elsewhere: Sequence[Tensor] = ()) -> float:
        """The time for one thread group to process one block, without the ops that run `elsewhere`."""
        machine = self._machine
        cycles = self._analysis.block_cycles(lanes) - sum(self._analysis.cycles(node, lanes) for node in elsewhere)
        cycles -= self._analysis.packing_cycles(lanes)
        absorbed = self._absorbed(lanes)
        cycles -= (1 - machine.absorbed_cycles_fraction) * math.fsum(self._analysis.cycles(k, lanes) for k in absorbed)
        if lanes == 1 and not self._analysis.has_aligned_rows:  # vectors of pixels straddle cache lines
            cycles *= 1 + self._simd_width / machine.unaligned_load_width
        if not self._sum_words:  # wide cells crowd into few sets of L1; in training, fewer blocks make up for that
            cycles *= 1 + lanes / self._simd_width / machine.set_conflict_vectors
        cycles /= math.pow(group_size, machine.scaling_exponent)

        absorbed.update(elsewhere)
        kernels = [kernel for kernel in self._analysis.batched_kernels if kernel not in absorbed]
        words_per_thread = [self._words_per_sample[kernel] * lanes / group_size for kernel in kernels]
        cycles += sum(transfer_cycles(machine, words, machine.working_set_factor * words) for words in words_per_thread)
        unbatched_words = self._unbatched_words - _unbatched_words(elsewhere)
        weight_words = unbatched_words + machine.partial_sum_accesses * (self._sum_words - _sum_words(elsewhere))
        weight_cycles = transfer_cycles(machine, weight_words, unbatched_words / group_size)
        cycles += weight_cycles * machine.weight_traffic_fraction / math.sqrt(group_size)
        if group_size > 1:
            cycles += sum(self._communication_cycles(k, lanes, group_size) for k in kernels)
        return cycles

    def _communication_cycles(self, kernel: Kernel, lanes: int, group_size: int) -> float:
        """The time for the threads of a group to synchronize before a kernel, and to fetch each other's results.

        With row ranges, only the halo and what the prefetchers reach move between cores. Without, nearly all does.
        An elementwise kernel or a batch norm's statistics read just what the same thread wrote, so nothing moves.
        """
        machine, width = self._machine, self._simd_width
        if isinstance(kernel, FusedKernel) or kernel.op in MOMENTS:
            return barrier_cycles(machine, group_size)
        if body := self._analysis.bodies.get(kernel):
            search, steps = PartitionSearch(body).with_machine(machine), int(kernel.attrs["body"].steps)
            return steps * sum(search._communication_cycles(k, lanes, group_size) for k in body.batched_kernels)
        nchwc = lanes == 1 and self._analysis.has_channels_across_lanes(kernel)
        calls = 2 if lanes == 1 and not nchwc else 1  # pixels across the lanes need a polyphase copy too
        cycles = barrier_cycles(machine, group_size) * calls
        for x in reads(kernel):
            if not x.batched:
                continue
            cells = math.prod(x.shape[1:])
            image_words = cells * (width if nchwc else lanes)
            if fills_row_ranges(machine, image_words, width, group_size):
                halo = machine.halo_rows / math.sqrt(cells) + machine.prefetch_words / image_words
                cycles_per_word = machine.halo_cycles_per_word * min(1 / group_size, halo) * calls
            else:
                cycles_per_word = machine.all_to_all_cycles_per_word
            cycles += x.size * lanes * cycles_per_word
        return cycles

    def _whole_batch_cycles(self, node: Tensor, samples: int, threads: int) -> float:
        """The time of a dense op that spans all blocks of one sample. Each thread reads every sample's operands."""
        machine, target, conv = self._machine, self._analysis.target, self._analysis.problems[node]
        if node.op is weight_gradient:
            vectors = ceil_div(conv.inputs, self._simd_width)
            cycles, passes = best_tile(target, conv.outputs, vectors, samples, lib.UKERNEL_BROADCAST).cycles, 1
        else:
            cycles, passes = gemv.whole_batch_cycles(target, conv, samples), ceil_div(samples, lib.MAX_TILE)
        weight_cycles = transfer_cycles(machine, passes * conv.weights_per_group, conv.weights_per_group / threads)
        cycles = (cycles + weight_cycles * machine.weight_traffic_fraction) / math.pow(
            threads, machine.scaling_exponent
        )
        exchange = samples * self._words_per_sample[node] * machine.all_to_all_cycles_per_word * (1 - 1 / threads)
        return machine.whole_batch_slowdown * cycles + exchange + 2 * barrier_cycles(machine, threads)

    def _step_overhead_cycles(self, partition: Partition, partial_sum_words: int) -> float:
        """The time that a step takes outside its blocks."""
        machine, threads, groups = self._machine, partition.threads, partition.thread_groups
        # All threads add the groups' partial sums, and then every group reads all the new weights.
        reduction = machine.partial_reduction_cycles_per_word / threads
        broadcast = machine.weight_broadcast_cycles_per_word / groups / math.sqrt(partition.group_size)
        all_reduce = (1 + machine.far_cycles_per_word) * partial_sum_words * (groups - 1) * (reduction + broadcast)
        barriers = self._global_barriers * barrier_cycles(machine, threads)
        unbatched = self._unbatched_cycles + self._analysis.packing_cycles(partition.lanes)
        return unbatched / threads + all_reduce + barriers + (machine.wake_cycles if threads > 1 else 0)

    def _group_cycles(self, samples: int, lanes: int, group_size: int, elsewhere: Sequence[Tensor] = ()) -> float:
        """The time for one thread group to process so many samples, in blocks of which only the last is partial."""
        key = lanes, group_size, len(elsewhere)
        if key not in self._known_block_cycles:
            self._known_block_cycles[key] = self._block_cycles(lanes, group_size, elsewhere)
        full_blocks, rest = divmod(samples, lanes)
        samplewise = full_blocks * self._analysis.samplewise_cycles(lanes, group_size)
        samplewise += self._analysis.samplewise_cycles(rest, group_size) if rest else 0
        return ceil_div(samples, lanes) * self._known_block_cycles[key] + samplewise

    def estimate(self, samples: int, partition: Partition, remainder: Remainder | None = None) -> float:
        """The cycles for one step on a batch of `samples`, of which the last may be a `remainder`."""
        machine, (lanes, groups, group_size) = self._machine, partition
        rounds, rest = divmod(samples - (remainder.samples if remainder else 0), lanes * groups)
        shares = [rounds * lanes + min(lanes, max(0, rest - group * lanes)) for group in range(groups)]
        whole_batch = self._analysis.whole_batch_ops(partition, samples)
        by_share = {share: self._group_cycles(share, lanes, group_size, whole_batch) for share in set(shares)}
        busy = [by_share[share] for share in shares for _ in range(group_size)]  # for each thread
        overhead = self._step_overhead_cycles(partition, self._sum_words - _sum_words(whole_batch))
        overhead += sum(self._whole_batch_cycles(node, samples, partition.threads) for node in whole_batch)
        if lanes == 1:  # a sample stays in cache within a stage, but what it keeps for later stages may not
            kept = samples * sum(x.size for x in self._analysis.moments) / partition.threads
            overhead += transfer_cycles(machine, _PASSES_OVER_NORMALIZED * kept, kept)
        if remainder:
            for thread in range(remainder.threads):
                busy[-1 - thread] += self._group_cycles(len(range(thread, remainder.samples, remainder.threads)), 1, 1)
            overhead += self._analysis.packing_cycles(1) / partition.threads
            added_words = self._sum_words * remainder.threads / partition.threads
            overhead += (1 + machine.far_cycles_per_word) * machine.partial_reduction_cycles_per_word * added_words
        imbalance = max(busy) - sum(busy) / len(busy)
        return max(busy) - (machine.stealing_efficiency * imbalance if self._sum_words else 0) + overhead

    def _block_widths(self, samples: int, thread_groups: int) -> set[int]:
        """Lane counts that make whole rounds: a few wide blocks, or more that are narrow enough to stay in cache."""
        vectors_per_group = ceil_div(samples, thread_groups * self._simd_width)
        widest_tensor = _STREAMING_VECTORS_PER_CELL * self._simd_width * self._largest_sample
        streams = self._unbatched_words > max(self._machine.l2_words, widest_tensor / _MAX_TENSOR_TO_WEIGHTS)
        limits = (*_MAX_VECTORS_PER_CELL, _STREAMING_VECTORS_PER_CELL) if streams else _MAX_VECTORS_PER_CELL
        round_counts = {ceil_div(vectors_per_group, limit) for limit in limits}
        widths = {ceil_div(vectors_per_group, rounds) * self._simd_width for rounds in round_counts}
        return {1, *(lanes for lanes in widths if lanes * self._largest_sample <= _MAX_BLOCK_WORDS)}

    def candidates(self, samples: int, threads: int) -> list[Partition]:
        """The partitions worth considering: they use at most `threads` threads, and give every group a block."""
        counts = [*(count for count in _THREAD_COUNTS if count < threads), threads]
        return [
            Partition(lanes, groups, group_size)
            for groups in counts
            for lanes in sorted(self._block_widths(samples, groups))
            if (groups - 1) * lanes < samples
            for group_size in counts
            if groups * group_size <= threads
        ]

    def _with_remainders(self, samples: int, threads: int) -> list[tuple[Partition, Remainder]]:
        """The candidates whose blocks are all full, and leave less than a vector of samples over.

        A thread group may have no block at all, and then starts on the remainder at once.
        """
        rest = samples % self._simd_width
        if not self._may_have_remainder or rest in (0, samples):
            return []
        held_words = samples * sum(self._words_per_sample.values()) / _ACCESSES_PER_TENSOR + self._unbatched_words
        spare_copies = max(_FREE_REMAINDER_WORDS, _MAX_REMAINDER_MEMORY_SHARE * held_words) / self._sum_words
        return [
            (partition, Remainder(rest, count))
            for partition in sorted({*self.candidates(samples - rest, threads), *self.candidates(samples, threads)})
            if partition.lanes > 1 and (samples - rest) % partition.lanes == 0
            for count in sorted({1, ceil_div(partition.threads, 2), min(rest, partition.threads)})
            if count <= min(rest, spare_copies - _REMAINDER_COPIES_OF_WEIGHTS)
        ]

    def _forced(self, samples: int, partition: Partition) -> PartitionChoice:
        rest = samples % partition.lanes if samples > partition.lanes and self._may_have_remainder else 0
        threads = min(self._analysis.target.options.remainder_threads, partition.threads, rest)
        remainder = Remainder(rest, threads) if threads else None
        return PartitionChoice(self.estimate(samples, partition, remainder), partition, remainder)

    def _handicap(self, samples: int, choice: PartitionChoice) -> float:
        """How many times as fast as the plain choices this one must be."""
        machine, (_, partition, remainder) = self._machine, choice
        if samples == 1:
            return machine.min_speedup_on_one_sample if partition.threads > 1 else 1
        shares_blocks = partition.group_size > 1 and self._sum_words
        return (machine.min_remainder_speedup if remainder else 1) * (
            machine.min_shared_block_speedup if shares_blocks else 1
        )

    def choose_partition(self, samples: int, threads: int) -> PartitionChoice:
        """The cheapest candidate, or the partition that the options force."""
        if forced := self._analysis.target.options.partition:
            return self._forced(samples, forced)
        plain = [(partition, None) for partition in self.candidates(samples, threads)]
        candidates = [*sorted(plain), *self._with_remainders(samples, threads)]
        choices = [PartitionChoice(self.estimate(samples, *candidate), *candidate) for candidate in candidates]
        return min(choices, key=lambda choice: choice.cycles * self._handicap(samples, choice))
