"""Giving buffers their addresses.

Input: the buffers of a plan, each with the stages and barrier intervals that use it.
Output: an address for each, and the size of the workspace, which is the one allocation that a run borrows.
Invariant: two buffers share memory only if a barrier separates every use of one from every use of the other.
Method: static memory planning by live ranges (`passes.memory_plan`).

The workspace begins with a shared region, for whatever an unbatched stage uses. A batched buffer there holds all the
blocks of the batch in a row. A region for each thread group follows. There, a buffer that only one stage uses exists
once and stays in cache from block to block, and any other exists once for each of the group's blocks. The thread
groups of a remainder have further regions of that kind.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import CACHE_LINE_WORDS, SETUP_STAGE, Buffer, Stage, Use
from tinynet.backends.cpu.machine import WORD_BYTES, Machine, Partition, Target
from tinynet.passes.memory_plan import LiveRange, assign_offsets

# Indices in a run's table of base addresses. The caller's input arrays and then its output arrays come last.
ABSOLUTE_BASE, WORKSPACE_BASE, FIRST_ARRAY_BASE = 0, 1, 2

# Hardware prefetchers follow strides far past a buffer's end, and would steal the lines that another thread is writing.
_MAX_BUFFER_GAP_WORDS = 2**13
_MAX_REGION_GAP_WORDS = 2**20
_LAST_INTERVAL = 10**7  # beyond the barrier intervals of any stage


class Address(NamedTuple):
    """Where a buffer lies, in bytes, as in a Ref of plan.h."""

    base: int
    offset: int
    per_thread_group: int = 0
    per_slot: int = 0


class WorkspaceLayout(NamedTuple):
    """The addresses of a plan's buffers, and the size of the workspace and of its regions in words."""

    addresses: dict[Buffer, Address]
    words: int
    shared_words: int
    words_per_thread_group: int


class _Allocation(NamedTuple):
    """What a buffer needs, in words."""

    in_group_region: bool
    words: int  # in the shared region, or in the region of each thread group
    per_thread_group: int  # if it is in the shared region
    per_slot: int
    first: Use
    last: Use


def _allocation(buffer: Buffer, partition: Partition, blocks: int, last_stage: Stage) -> _Allocation:
    first, last = min(buffer.uses), max(buffer.uses)
    outlives_block = not buffer.batched or first.stage != last.stage
    if outlives_block:
        # A batched stage repeats its calls for each block, so the buffer is live throughout such a stage.
        if first.stage.batched:
            first = Use(first.stage, 0)
        if last.stage.batched:
            last = Use(last.stage, _LAST_INTERVAL)
        if first.stage == SETUP_STAGE < last.stage:  # the results of setup serve every later step
            last = Use(last_stage.next(), last.barrier_interval)
    if not buffer.batched:
        return _Allocation(False, buffer.size, 0, 0, first, last)
    if not all(use.stage.batched for use in buffer.uses):
        return _Allocation(False, buffer.size * blocks, buffer.size, buffer.size * partition.thread_groups, first, last)
    block_words = buffer.size * (partition.group_size if buffer.private else 1)
    if not outlives_block:
        return _Allocation(True, block_words, 0, 0, first, last)
    return _Allocation(True, block_words * ceil_div(blocks, partition.thread_groups), 0, block_words, first, last)


def _region_offsets(needs: dict[Buffer, _Allocation], threads: int, machine: Machine) -> tuple[dict[Buffer, int], int]:
    """The offsets of the buffers in one region, and its size.

    Writing memory that another core wrote last is slow, so with several threads nothing is reused while all of it fits
    their caches.
    """
    sizes = [need.words for need in needs.values()]
    if threads > 1 and sum(sizes) * WORD_BYTES <= machine.unshared_bytes_per_thread * threads:
        offsets = [0, *itertools.accumulate(size + min(size, _MAX_BUFFER_GAP_WORDS) for size in sizes)]
        return dict(zip(needs, offsets, strict=False)), offsets[-1]
    moments = sorted({use for need in needs.values() for use in (need.first, need.last)})
    time = {use: position for position, use in enumerate(moments)}
    ranges = {buffer: LiveRange(need.words, time[need.first], time[need.last]) for buffer, need in needs.items()}
    return assign_offsets(ranges, CACHE_LINE_WORDS)


def _isolated_address(buffer: Buffer, need: _Allocation, partition: Partition) -> Address:
    """Give a buffer an allocation of its own, for `PlanOptions.isolate_buffers`."""
    copies, per_thread_group = (
        (partition.thread_groups, need.words) if need.in_group_region else (1, need.per_thread_group)
    )
    buffer.array = np.full(need.words * copies, np.nan, np.float32)
    return Address(ABSOLUTE_BASE, buffer.array.ctypes.data, per_thread_group * WORD_BYTES, need.per_slot * WORD_BYTES)


def assign_addresses(
    buffers: Iterable[Buffer], target: Target, parts: Sequence[tuple[Partition, int]], last_stage: Stage
) -> WorkspaceLayout:
    """Lay out distinct `buffers`. `parts` has the plan's partition and its most blocks, and then any remainder's."""
    addresses: dict[Buffer, Address] = {}
    shared: dict[Buffer, _Allocation] = {}
    per_group: list[dict[Buffer, _Allocation]] = [{} for _ in parts]
    for buffer in buffers:
        if buffer.array is not None:
            addresses[buffer] = Address(ABSOLUTE_BASE, buffer.array.__array_interface__["data"][0])
            continue
        partition, blocks = parts[buffer.in_remainder]
        need = _allocation(buffer, partition, blocks, last_stage)
        if target.options.isolate_buffers:
            addresses[buffer] = _isolated_address(buffer, need, partition)
        else:
            (per_group[buffer.in_remainder] if need.in_group_region else shared)[buffer] = need

    threads = parts[0][0].threads
    offsets, words = _region_offsets(shared, threads, target.machine)
    for buffer, need in shared.items():
        addresses[buffer] = _in_workspace(offsets[buffer], need.per_thread_group, need.per_slot)
    shared_words = last_region = words
    # A remainder's regions come first, because they are small, and so need only a small gap after them.
    for (partition, blocks), needs in reversed(list(zip(parts, per_group, strict=True))):
        first_group = words + (_gap_after(last_region) if threads > 1 else 0)
        offsets, last_region = _region_offsets(needs, partition.group_size, target.machine)
        group_stride = last_region + _gap_after(last_region)
        for buffer, need in needs.items():
            addresses[buffer] = _in_workspace(first_group + offsets[buffer], group_stride, need.per_slot)
        busy_groups = min(partition.thread_groups, blocks or partition.thread_groups)
        words = first_group + group_stride * (busy_groups - 1) + last_region
    return WorkspaceLayout(addresses, words, shared_words, last_region)


def _gap_after(region_words: int) -> int:
    return min(2 * region_words, _MAX_REGION_GAP_WORDS)


def _in_workspace(offset: int, per_thread_group: int, per_slot: int) -> Address:
    return Address(WORKSPACE_BASE, offset * WORD_BYTES, per_thread_group * WORD_BYTES, per_slot * WORD_BYTES)
