"""Collecting kernel calls into a plan: stages, barriers and memory. native/cpu/plan.h defines the structures."""

import itertools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinynet._cpu import ffi
from tinynet._util.checks import MAX_ELEMENTS
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.isa import Isa
from tinynet.ir.tensor import Array
from tinynet.passes.memory_plan import LiveRange, assign_offsets

WORD = 4
LINE = 16  # words in a cache line
SETUP = -2  # stages are numbered: even ones are unbatched, odd ones batched
WORKSPACE, FIRST_ARRAY = 1, 2  # in a run's table of base addresses

_CYCLES_A_PART = 1500  # less work than this is not worth another thread's cache misses
_VECTORS_A_STRIPE = 6
_UNSHARED_WORDS = 2**20
_MOST_PRIVATE_COPIES = 4
# Prefetchers follow strides far past a buffer's end, and would take the lines that another thread is writing.
_SMALL_GAP, _LARGEST_GAP = 2**13, 2**20  # after a buffer, and after the common memory or a team's
_EPOCHS = 10**7  # more than any stage has


class Partition(NamedTuple):
    """How a plan divides a batch."""

    lanes: int  # samples in a block
    teams: int
    members: int  # of each team


@dataclass(eq=False)
class Buffer:
    size: int  # in words; for one block, if batched
    batched: bool = False
    array: Array | None = None  # memory of its own, rather than the workspace's
    private: bool = False  # each member of a team writes and reads a whole copy of its own
    uses: list[tuple[int, int]] = field(default_factory=list)  # (stage, epoch)
    copies: dict[Hashable, Any] = field(default_factory=dict)  # made of it since it was last written


class BufferRef(NamedTuple):
    buffer: Buffer
    offset: int = 0

    def shifted(self, words: int) -> "BufferRef":
        return BufferRef(self.buffer, self.offset + words)


class DeferredArray(NamedTuple):
    """A C array to make once addresses are known."""

    ctype: str
    items: list[Any]


@dataclass
class _Stage:
    """Calls between two barriers form an epoch."""

    calls: list[tuple[int, str, dict[str, Any], int, int, bool]] = field(default_factory=list)
    epoch: int = 0
    accesses: defaultdict[Buffer, set[tuple[bool, bool]]] = field(default_factory=lambda: defaultdict(set))


class Plan(NamedTuple):
    handle: Any
    workspace_words: int
    owned: list[object]  # whatever the handle points into


def padded(words: int) -> int:
    """Round up to whole cache lines."""
    return round_up(words, LINE)


def spread(words: int) -> int:
    """A stride near `words` whose multiples do not crowd into a few sets of the cache."""
    if words < 256 or words % 128:
        return words
    return words + (LINE if words < 1024 else 5 * LINE)


def in_stripes(plane_words: int, vector: int, members: int) -> bool:
    return members > 1 and plane_words >= _VECTORS_A_STRIPE * vector * members


def _place(lives: dict[Buffer, LiveRange], threads: int) -> tuple[dict[Buffer, int], int]:
    """Memory that another core wrote last is slow to write, so threads reuse none while all of it fits their caches."""
    if threads > 1 and sum(life.size for life in lives.values()) <= _UNSHARED_WORDS * threads:
        offsets = [0, *itertools.accumulate(life.size + min(life.size, _SMALL_GAP) for life in lives.values())]
        return dict(zip(lives, offsets, strict=False)), offsets[-1]
    return assign_offsets(lives, LINE)


class PlanBuilder:
    """`ref` notes what the next call touches, and `call` adds it to `stage`."""

    def __init__(self, isa: Isa, shape: Partition, blocks: int) -> None:
        """For batches of up to `blocks` blocks; with 0, for any number of independent ones."""
        self.isa, self.blocks = isa, blocks
        self.lanes, self.teams, self.members = self.shape = shape
        self.stage = SETUP
        self._stages: defaultdict[int, _Stage] = defaultdict(_Stage)
        self._touched: list[tuple[Buffer, bool]] = []
        self._refs: list[tuple[dict[str, int], Buffer]] = []

    def allocate(self, words: int, *, batched: bool) -> BufferRef:
        if words > MAX_ELEMENTS:
            raise ValueError(f"a buffer of {words:,} values is over the limit of {MAX_ELEMENTS:,}")
        return BufferRef(Buffer(padded(words), batched))

    def make_private(self, where: BufferRef) -> None:
        """For a copy that every member reads whole: making it all is quicker than fetching parts from other cores."""
        where.buffer.private = 1 < self.members <= _MOST_PRIVATE_COPIES

    def ref(self, where: BufferRef, *, writes: bool = False, team: int = 0, part: int = 0) -> dict[str, int]:
        part = where.buffer.size if where.buffer.private else part
        ref = {"offset": where.offset * WORD, "team": team * WORD, "part": part * WORD}
        if writes:
            where.buffer.copies.clear()
        self._touched.append((where.buffer, writes))
        self._refs.append((ref, where.buffer))
        return ref

    def threads(self, stage: int) -> int:
        return self.members if stage % 2 else self.teams * self.members

    def parts(self, cycles: float, stage: int | None = None) -> int:
        """How many threads should share a call that would take one of them so long."""
        return max(1, min(self.threads(self.stage if stage is None else stage), int(cycles / _CYCLES_A_PART)))

    def by_region(self, words: int) -> bool:
        """Whether a team shares out each plane of so many words, rather than the channels.

        Calls that agree on this leave each member its own stripe of the image, so that only edges cross between cores.
        """
        return self.stage % 2 == 1 and in_stripes(words, self.isa.lanes, self.members)

    def call(self, kernel: int, ctype: str, fields: dict[str, Any], parts: int, stage: int | None = None) -> None:
        number = self.stage if stage is None else stage
        repeated = any(buffer.private and writes for buffer, writes in self._touched)
        threads, parts = (self.members, 1) if repeated else (parts, parts)
        target, shared = self._stages[number], threads > 1
        # Calls of one part all run on the first thread, in order, so they need no barrier between them.
        barrier = self.threads(number) == 1 or any(
            (writes or wrote) and (shared or was_shared) and not buffer.private
            for buffer, writes in self._touched
            for wrote, was_shared in target.accesses.get(buffer, ())
        )
        if barrier:
            target.epoch += 1
            target.accesses.clear()
        for buffer, writes in self._touched:
            target.accesses[buffer].add((writes, shared))
            buffer.uses.append((number, target.epoch))
        self._touched.clear()
        target.calls.append((kernel, ctype, fields, threads, parts, barrier))

    def _assign_addresses(self) -> int:
        """What unbatched stages use comes first, with any blocks in a row, and then each team's own memory.

        There, a buffer that one stage uses exists once; others, once for each of the team's blocks.
        """
        rounds = ceil_div(self.blocks, self.teams)
        common: dict[Buffer, LiveRange] = {}
        own: dict[Buffer, LiveRange] = {}
        kept = set()
        for buffer in dict.fromkeys(buffer for _, buffer in self._refs if buffer.array is None):
            (first_stage, first), (last_stage, last) = min(buffer.uses), max(buffer.uses)
            if not buffer.batched or first_stage != last_stage:  # a batched stage goes through its epochs many times
                first, last = 0 if first_stage % 2 else first, _EPOCHS - 1 if last_stage % 2 else last
                last_stage = max(self._stages) + 1 if first_stage == SETUP < last_stage else last_stage
                kept.add(buffer)
            span = first_stage * _EPOCHS + first, last_stage * _EPOCHS + last
            if buffer.batched and all(stage % 2 for stage, _ in buffer.uses):
                own[buffer] = LiveRange(self._block_words(buffer) * (rounds if buffer in kept else 1), *span)
            else:
                common[buffer] = LiveRange(buffer.size * (self.blocks if buffer.batched else 1), *span)
        common_offsets, common_size = _place(common, self.teams * self.members)
        own_offsets, own_size = _place(own, self.members)
        gap = min(2 * own_size, _LARGEST_GAP)
        common_size += min(2 * common_size, _LARGEST_GAP) * (self.teams * self.members > 1)
        for ref, buffer in self._refs:
            if buffer.array is not None:
                ref["offset"] += buffer.array.__array_interface__["data"][0]
            elif buffer in own:
                ref["offset"] += (common_size + own_offsets[buffer]) * WORD
                ref |= {
                    "base": WORKSPACE,
                    "team": (own_size + gap) * WORD,
                    "round": self._block_words(buffer) * WORD * (buffer in kept),
                }
            else:
                ref |= {"base": WORKSPACE, "offset": ref["offset"] + common_offsets[buffer] * WORD}
                if buffer.batched:
                    ref |= {"team": buffer.size * WORD, "round": buffer.size * WORD * self.teams}
        return common_size + own_size * self.teams + gap * (self.teams - 1)

    def _block_words(self, buffer: Buffer) -> int:
        return buffer.size * (self.members if buffer.private else 1)

    def finish(self, commit_stage: int) -> Plan:
        """A failed check stops a step before `commit_stage`."""
        words = self._assign_addresses()
        owned: list[object] = [buffer.array for _, buffer in self._refs]

        def new(ctype: str, value: Any) -> Any:
            if isinstance(value, dict):
                value = {key: pointer(item) for key, item in value.items()}
            owned.append(ffi.new(ctype, value))
            return owned[-1]

        def pointer(item: Any) -> Any:
            if isinstance(item, np.ndarray):
                owned.append(ffi.from_buffer("int32_t[]", item))
                return owned[-1]
            return new(*item) if isinstance(item, DeferredArray) else item

        gate = max((number for number in self._stages if number < commit_stage), default=None)
        races = not self.blocks and self.members == 1 and sum(number % 2 for number in self._stages) == 1
        stages = []
        for number, stage in sorted(self._stages.items()):
            calls = [(new(f"{ctype} *", fields), kernel, *rest) for kernel, ctype, fields, *rest in stage.calls]
            stages.append((new("Call[]", calls), len(calls), number % 2, number == gate))
        plan = (new("Stage[]", stages), len(stages), int(SETUP in self._stages), self.isa.index, *self.shape, races)
        return Plan(new("Plan *", plan), words, owned)
