"""Collecting kernel calls into a plan.

Input: calls in program order, each with its stage, its number of shards and the buffers that it reads and writes.
Output: a `Plan`, which holds the C structures of native/cpu/plan.h.
Invariant: two calls in one barrier interval never have a data hazard between different threads.
Method: bulk-synchronous execution, with a barrier inserted greedily before the first call that has a hazard.
"""

import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinynet._cpu import ffi, lib
from tinynet._util.checks import MAX_ELEMENTS
from tinynet.backends.cpu.buffers import SETUP_STAGE, Buffer, BufferRef, Stage, Use, whole_cache_lines
from tinynet.backends.cpu.chains import Chain, can_divide
from tinynet.backends.cpu.machine import WORD_BYTES, Machine, Partition, Remainder, Target
from tinynet.backends.cpu.workspace import WorkspaceLayout, assign_addresses
from tinynet.passes.fusion import Kernel

Fields: TypeAlias = dict[str, Any]  # the initializer of a C struct

# The struct that each C kernel takes.
_ARGUMENT_TYPES = {
    lib.KERNEL_IGEMM: "IgemmArgs *",
    lib.KERNEL_PACK_PANELS: "PackPanelsArgs *",
    lib.KERNEL_PACKED_GEMM: "PackedGemmArgs *",
    lib.KERNEL_CHECK_PACKED_GEMM: "PackedGemmArgs *",
    lib.KERNEL_WINOGRAD_FILTERS: "WinogradArgs *",
    lib.KERNEL_WINOGRAD: "WinogradArgs *",
    lib.KERNEL_WINOGRAD_GRADIENT: "WinogradArgs *",
    lib.KERNEL_WINOGRAD_NCHWC_FILTERS: "WinogradArgs *",
    lib.KERNEL_WINOGRAD_NCHWC: "WinogradArgs *",
    lib.KERNEL_WINOGRAD_1D_FILTERS: "Winograd1dArgs *",
    lib.KERNEL_WINOGRAD_1D: "Winograd1dArgs *",
    lib.KERNEL_SLIDING_WINDOW: "SlidingWindowArgs *",
    lib.KERNEL_WINDOW_FILTERS: "WindowFiltersArgs *",
    lib.KERNEL_COLUMN_PAIRS: "ColumnPairsArgs *",
    lib.KERNEL_ELEMENTWISE: "ElementwiseArgs *",
    lib.KERNEL_COPY: "CopyArgs *",
    lib.KERNEL_CLEAR: "ClearArgs *",
    lib.KERNEL_POLYPHASE: "PolyphaseArgs *",
    lib.KERNEL_PACK_INPUT: "TransferArgs *",
    lib.KERNEL_QUANTIZE_INPUT: "QuantizeInputArgs *",
    lib.KERNEL_UNPACK_OUTPUT: "TransferArgs *",
    lib.KERNEL_REDUCE_PARTIALS: "ReducePartialsArgs *",
    lib.KERNEL_TAKE_ROWS: "RowsArgs *",
    lib.KERNEL_ADD_ROWS: "RowsArgs *",
    lib.KERNEL_WARP: "WarpArgs *",
    lib.KERNEL_ROLL_LANES: "RollArgs *",
    lib.KERNEL_ROLL_EDGE: "RollArgs *",
    lib.KERNEL_STEP_ROWS: "StepRowsArgs *",
    lib.KERNEL_RECURRENCE: "RecurrenceArgs *",
    lib.KERNEL_RECURRENCE_GRADIENT: "RecurrenceArgs *",
    lib.KERNEL_ATTENTION: "AttentionArgs *",
    lib.KERNEL_ATTENTION_GRADIENT: "AttentionArgs *",
    lib.KERNEL_LAYER_NORM: "LayerNormArgs *",
    lib.KERNEL_LAYER_NORM_GRADIENT: "LayerNormArgs *",
    lib.KERNEL_RANDOM: "RandomArgs *",
    lib.KERNEL_QUANTIZE: "QuantizeArgs *",
    lib.KERNEL_MOMENTS: "MomentsArgs *",
    lib.KERNEL_MERGE_MOMENTS: "MomentsArgs *",
    lib.KERNEL_DEPTHWISE: "SeparableArgs *",
    lib.KERNEL_POINTWISE: "SeparableArgs *",
    lib.KERNEL_BATCH_SIZE: "Ref *",
}

_SEVERAL_THREADS = -1
_SHARING = {None: lib.SHARING_IF_FASTER, True: lib.SHARING_ALWAYS, False: lib.SHARING_NEVER}


class DeferredArray(NamedTuple):
    """A C array or struct that is made only once the addresses in its items are known."""

    ctype: str
    items: list[Any] | Fields


class KernelCall(NamedTuple):
    """One call of a C kernel. `origin` and `remark` serve only to explain the plan."""

    kernel: int
    fields: Fields
    threads: int
    shards: int
    barrier: bool  # whether the threads wait for each other first
    origin: Kernel | None  # the part of the program that it helps to compute
    remark: str
    for_remainder: bool
    first_thread: int
    loop: tuple[int, int] = (0, 0)  # if it begins a loop, the number of its calls and of its iterations
    chained: int = 0  # if it begins a chain, the number of further calls


class _Access(NamedTuple):
    writes: bool
    thread: int  # that runs the call, or _SEVERAL_THREADS


@dataclass
class _StageCalls:
    """The calls of a stage so far, and how those since its last barrier touch each buffer."""

    calls: list[KernelCall] = field(default_factory=list)
    barrier_interval: int = 0
    chain: Chain | None = None  # that the next call may continue
    words_by_thread: Counter[int] = field(default_factory=Counter)  # that calls of a single thread touch
    accesses: defaultdict[Buffer, set[_Access]] = field(default_factory=lambda: defaultdict(set))


class Plan(NamedTuple):
    """A finished plan. It never changes, so threads may share it if each brings a workspace."""

    handle: Any  # the C struct
    workspace_words: int
    owned: list[object]  # everything that the struct points into, kept alive here


def fills_row_ranges(machine: Machine, image_words: int, simd_width: int, threads: int) -> bool:
    """Whether one channel of an image is large enough to give each of several threads a range of its rows."""
    return threads > 1 and image_words >= machine.min_vectors_per_row_range * simd_width * threads


class PlanBuilder:
    """A plan under construction.

    To add a call, get a Ref for each of its operands from `read` or `write`, and then pass them to `call`. The builder
    takes those to be everything that the call touches, and places barriers and memory accordingly.
    """

    def __init__(self, target: Target, partition: Partition, blocks: int) -> None:
        """The plan serves batches of up to `blocks` blocks or, if that is 0, any number of independent blocks."""
        self.target, self.machine, self.simd_width = target, target.machine, target.simd_width
        self.partition, self.blocks = partition, blocks
        self.lanes, self.thread_groups, self.group_size = partition
        self.stage = SETUP_STAGE  # where calls go unless they name a stage
        self.origin: Kernel | None = None  # what the next calls compute
        self.is_remainder = False
        self._plan_threads = partition.threads
        self.parts = [(partition, blocks)]  # and those of the remainder
        # The remainder's calls of a batched stage form a list of their own, under the key (stage, True).
        self._stages: defaultdict[tuple[Stage, bool], _StageCalls] = defaultdict(_StageCalls)
        self._operands: list[tuple[Buffer, bool]] = []  # of the next call, and whether it writes them
        self._refs: list[tuple[Fields, Buffer]] = []  # to be completed with addresses
        self._scratch = Buffer(0)
        self._chains: list[Chain] = []
        self._in_loop = False

    def for_remainder(self, remainder: Remainder) -> "PlanBuilder":
        """A builder that adds the calls for the samples after this one's blocks to the same plan."""
        other = copy.copy(self)
        other.is_remainder, other.partition, other.blocks = True, remainder.partition, remainder.samples
        other.lanes, other.thread_groups, other.group_size = other.partition
        self.parts.append((other.partition, other.blocks))
        return other

    def _calls_of(self, stage: Stage) -> _StageCalls:
        return self._stages[stage, self.is_remainder and stage.batched]

    def allocate(self, words: int, *, batched: bool) -> BufferRef:
        """A new buffer in the workspace. If it is batched, `words` is the size of one block."""
        if words > MAX_ELEMENTS:
            raise ValueError(f"a buffer of {words:,} values is over the limit of {MAX_ELEMENTS:,}")
        return BufferRef(Buffer(whole_cache_lines(words), batched, self.is_remainder))

    def make_private(self, where: BufferRef) -> None:
        """Give each thread of a small group its own copy of a buffer that all of them read whole.

        Each thread then repeats the calls that write it, which is quicker than fetching parts of it from other cores.
        """
        where.buffer.private = 1 < self.group_size <= self.machine.max_private_copies

    def read(self, where: BufferRef) -> Fields:
        """The Ref of an operand that the next call reads."""
        return self._ref(where, False, 0, 0)

    def write(self, where: BufferRef, *, per_thread_group: int = 0, per_shard: int = 0) -> Fields:
        """The Ref of an operand that the next call writes. The strides, in words, separate partial results."""
        where.buffer.derived.clear()
        return self._ref(where, True, per_thread_group, per_shard)

    def write_partials(self, total: BufferRef, words: int, per_group: int) -> Fields:
        """The Ref of a sum over the batch, whose buffer grows to hold `per_group` partial sums for each thread group.

        If that is above 1, each shard of the next call has its own.
        """
        stride = whole_cache_lines(words)
        total.buffer.size = stride * per_group * self.thread_groups
        return self.write(total, per_thread_group=stride * per_group, per_shard=stride if per_group > 1 else 0)

    def scratch(self, words: int, offset: int = 0) -> Fields:
        """The Ref of memory that the next call uses only within a shard, at `offset` in its thread's scratch space.

        All calls share that space, so it stays in cache.
        """
        self._scratch.divide_among_threads(offset + words, self._plan_threads)
        return self._ref(BufferRef(self._scratch, offset), False, 0, 0)

    def _ref(self, where: BufferRef, writes: bool, per_thread_group: int, per_shard: int) -> Fields:
        buffer = where.buffer
        ref = {
            "offset": where.offset * WORD_BYTES,
            "per_thread_group": per_thread_group * WORD_BYTES,
            "per_iteration": where.per_iteration * WORD_BYTES,
            "per_shard": per_shard * WORD_BYTES,
            "per_owner": buffer.size * WORD_BYTES if buffer.private else 0,
        }
        self._operands.append((buffer, writes))
        self._refs.append((ref, buffer))
        return ref

    def threads(self, stage: Stage) -> int:
        """How many threads can share a call in `stage`."""
        return self.group_size if stage.batched else self._plan_threads

    def shards(self, cycles: float, stage: Stage | None = None, pieces: float = 1) -> int:
        """The shards of a call that would take one thread `cycles`. Up to the number of threads, each has its own.

        If the call can be cut into so many `pieces` at little cost, each thread may get several shards, which waiting
        threads steal. The plan fixes the shards, so no result depends on which thread runs them.
        """
        machine, threads = self.machine, self.threads(stage or self.stage)
        stealable = int(min(pieces, cycles / machine.min_cycles_per_stolen_shard)) // threads
        if stealable > 1 and self._plan_threads > 1 and (self.blocks or self.group_size > 1):
            return threads * min(stealable, machine.max_shards_per_thread)
        return max(1, min(threads, int(cycles / machine.min_cycles_per_shard)))

    def splits_rows(self, image_words: int) -> bool:
        """Whether shards divide the rows of an image with so many words in a channel, instead of the channels.

        Successive calls that agree on this leave each thread the same row range, so only the halo moves between cores.
        """
        return self.stage.batched and fills_row_ranges(self.machine, image_words, self.simd_width, self.group_size)

    def splits_channels(self, channels: int, words: int) -> bool:
        """Whether a call that treats channels separately, and touches so many words, divides them to join a chain.

        Blocks of one sample have none, because their vectors may run on into the next channel.
        """
        cached_words = self.machine.l2_words * self.machine.chained_l2_fraction * self.group_size
        return self.stage.batched and self.lanes > 1 and words > cached_words and can_divide(channels, self.partition)

    def call(
        self, kernel: int, fields: Fields, shards: int, stage: Stage | None = None, remark: str = "", channels: int = 0
    ) -> None:
        """Append a call of a C kernel to a stage, after a barrier if it needs one.

        `fields` initializes the kernel's argument struct. Its Refs are those made since the previous call.
        `channels` says that any number of shards may divide so many channels, of all its batched operands and results.
        """
        stage = stage or self.stage
        threads = min(shards, self.threads(stage))
        if self._in_loop or any(buffer.private for buffer, _ in self._operands):
            channels = 0
        if any(buffer.private and writes for buffer, writes in self._operands):
            threads, shards = self.group_size, 1
        calls = self._calls_of(stage)
        continues = bool(
            channels and calls.chain and can_divide(math.gcd(channels, calls.chain.channels), self.partition)
        )
        words = sum(buffer.size for buffer, _ in self._operands if buffer.batched)
        begins = not continues and self.splits_channels(channels, words)
        conflicts = self._conflicts(calls)
        thread = _SEVERAL_THREADS if threads > 1 or continues or begins else self._thread_for(stage, conflicts)
        has_hazard = _SEVERAL_THREADS in conflicts or bool(conflicts - {thread})
        # With one thread a barrier costs nothing, and lets buffers reuse memory from call to call.
        barrier = not continues and (begins or self.threads(stage) == 1 or has_hazard)
        if barrier:
            calls.barrier_interval += 1
            calls.accesses.clear()
            calls.words_by_thread.clear()
        use = Use(stage, calls.barrier_interval)
        if not continues:
            calls.chain = Chain(use, len(calls.calls)) if begins else None
            self._chains += [calls.chain] if calls.chain else []
        if calls.chain:
            calls.chain.append(channels, self._refs[-len(self._operands) :])
        for buffer, writes in self._operands:
            calls.accesses[buffer].add(_Access(writes, thread))
            calls.words_by_thread[thread] += buffer.size
            buffer.uses.append(use)
        self._operands.clear()
        for_remainder = self.is_remainder and stage != SETUP_STAGE  # setup also serves the steps after this one
        call = KernelCall(kernel, fields, threads, shards, barrier, self.origin, remark, for_remainder, max(thread, 0))
        calls.calls.append(call)

    @contextmanager
    def loop(self, iterations: int) -> Iterator[None]:
        """Repeat the calls that the block adds to the current stage."""
        stage, calls = self.stage, self._calls_of(self.stage)
        first_call, first_ref, start = len(calls.calls), len(self._refs), Use(stage, calls.barrier_interval)
        calls.chain, self._in_loop = None, True  # a loop's tensors are parts of buffers, which chains cannot divide
        yield
        self._in_loop = False
        for _, buffer in self._refs[first_ref:]:
            if buffer.uses[-1].stage == stage:  # the next iteration needs it again, so it is live throughout
                buffer.uses += [start, Use(stage, calls.barrier_interval)]
        if repeated := calls.calls[first_call:]:
            barrier = repeated[0].barrier or any(call.threads > 1 for call in repeated)
            calls.calls[first_call] = repeated[0]._replace(barrier=barrier, loop=(len(repeated), iterations))

    def _conflicts(self, calls: _StageCalls) -> set[int]:
        """The threads of the calls since the last barrier with which the next call has a data hazard."""
        return {
            earlier.thread
            for buffer, writes in self._operands
            if not buffer.private
            for earlier in calls.accesses.get(buffer, ())
            if writes or earlier.writes
        }

    def _thread_for(self, stage: Stage, conflicts: set[int]) -> int:
        """The thread for a call that is too short to divide.

        Between batched stages there are many such calls, one for each small tensor. They follow the call that
        they depend on, which spares a barrier. Otherwise the larger ones go to the thread that has least to do.
        """
        if stage.batched or self._in_loop:
            return 0
        if len(conflicts) == 1 and _SEVERAL_THREADS not in conflicts:
            return min(conflicts)
        if conflicts or sum(buffer.size for buffer, _ in self._operands) < self.machine.min_words_per_moved_call:
            return 0
        return min(range(self.threads(stage)), key=self._calls_of(stage).words_by_thread.__getitem__)

    def fuse_chains(self) -> None:
        """Settle the shards of the chains, once all calls have been added."""
        for chain in self._chains:
            if chain.calls > 1:
                calls, shards = self._calls_of(chain.use.stage).calls, chain.fuse(self.machine, self.partition)
                for position in range(chain.first, chain.first + chain.calls):
                    calls[position] = calls[position]._replace(threads=self.group_size, shards=shards)
                calls[chain.first] = calls[chain.first]._replace(chained=chain.calls - 1)

    def calls_by_stage(self) -> dict[Stage, list[KernelCall]]:
        """The calls so far, in the order in which they run."""
        calls: dict[Stage, list[KernelCall]] = {}
        for key in sorted(self._stages):
            calls.setdefault(key[0], []).extend(self._stages[key].calls)
        return calls

    @property
    def work_stealing(self) -> bool:
        """Whether each thread takes the next free block. No result may then depend on which thread gets which."""
        return not self.blocks and self.group_size == 1 and sum(stage.batched for stage, _ in self._stages) == 1

    def lay_out_workspace(self) -> WorkspaceLayout:
        """Choose the addresses of all buffers. No call may be added afterwards."""
        buffers = dict.fromkeys(buffer for _, buffer in self._refs)
        last_stage = max((stage for stage, _ in self._stages), default=SETUP_STAGE)
        return assign_addresses(buffers, self.target, self.parts, last_stage)

    def finish(self, commit_stage: Stage) -> Plan:
        """Make the C structures. If a check fails, a step stops before `commit_stage`."""
        workspace = self.lay_out_workspace()
        for ref, buffer in self._refs:
            address = workspace.addresses[buffer]
            ref["base"], ref["per_slot"] = address.base, address.per_slot
            ref["offset"] += address.offset
            ref["per_thread_group"] += address.per_thread_group
            ref["per_thread"] = buffer.per_thread * WORD_BYTES

        memory = _CMemory([buffer.array for buffer in workspace.addresses])
        last_before_commit = max((stage for stage, _ in self._stages if stage < commit_stage), default=None)
        stages = []
        for stage, calls in self.calls_by_stage().items():
            structs = [memory.new_call(call) for call in calls]
            # Successive stages go through the blocks in opposite directions, so each starts on those still in cache.
            reverses = bool(self.blocks) and stage.number % 2 == 1
            spare = any(call.shards > call.threads for call in calls)
            counts = len(calls), stage.batched, sum(call.for_remainder for call in calls)
            stages.append((memory.new("Call[]", structs), *counts, reverses, spare, stage == last_before_commit))
        plan = {
            "stages": memory.new("Stage[]", stages),
            "stage_count": len(stages),
            "setup_count": int((SETUP_STAGE, False) in self._stages),
            "isa": self.target.isa.index,
            **self.partition._asdict(),
            "work_stealing": self.work_stealing,
            "remainder_thread_groups": sum(partition.thread_groups for partition, _ in self.parts[1:]),
            "remainder_start": self.blocks * self.lanes,
            "sharing": _SHARING[self.target.options.shares_steps],
        }
        return Plan(memory.new("Plan *", plan), workspace.words, memory.owned)


@dataclass
class _CMemory:
    """Makes C objects and keeps them alive, because cffi frees one as soon as only C pointers refer to it."""

    owned: list[object]

    def new(self, ctype: str, value: Any) -> Any:
        if isinstance(value, dict):
            value = {name: self._field(item) for name, item in value.items()}
        self.owned.append(ffi.new(ctype, value))
        return self.owned[-1]

    def new_call(self, call: KernelCall) -> tuple[Any, ...]:
        """The initializer of a Call."""
        arguments = self.new(_ARGUMENT_TYPES[call.kernel], call.fields)
        shards = call.first_thread, call.threads, call.shards
        return arguments, call.kernel, *shards, call.chained, call.barrier, *call.loop, call.for_remainder

    def _field(self, item: Any) -> Any:
        if isinstance(item, np.ndarray):
            self.owned.append(ffi.from_buffer("int32_t[]", item))
            return self.owned[-1]
        return self.new(*item) if isinstance(item, DeferredArray) else item
