"""Building calls of the indirect GEMM kernel, and choosing their register tiles.

Input: for each task, the indirection tables of M, N and K. GemmTask in native/cpu/plan.h defines their meaning.
Output: one call, whose tasks each have a register tile of MR × NR.
Invariant: the M and N tables are padded to whole tiles by repeating their last entries.
Method: register blocking and K blocking as in GotoBLAS and BLIS, with the tile chosen by an analytical model of the
micro-kernel's throughput.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import BufferRef
from tinynet.backends.cpu.conv.indirection import WHOLE, Interval
from tinynet.backends.cpu.isa import Tile
from tinynet.backends.cpu.machine import Machine, Target
from tinynet.backends.cpu.plan_builder import DeferredArray, Fields, PlanBuilder
from tinynet.ir.tensor import Array

MIN_ITEMS_PER_SHARD = 4  # with fewer tiles, channels or groups for each thread, rounding would leave some idle
MIN_TILES_FOR_PASSES = 2  # K blocking pays only if more M tiles than this reuse a panel of B
_MIN_ROWS_PER_PIECE = 24  # of M, since each piece reads all of B again
_K_ENTRY_INTS = 2  # the size of KOffsets in plan.h

_INTEGER_UKERNELS = (lib.UKERNEL_INT16X2, lib.UKERNEL_INT8X4, lib.UKERNEL_INT8X4_SWAPPED)
_POOLING_UKERNELS = (lib.UKERNEL_POOL_MAX, lib.UKERNEL_POOL_ARGMAX, lib.UKERNEL_POOL_PICK, lib.UKERNEL_POOL_PLACE)


class TileCost(NamedTuple):
    """The estimated cycles of one invocation of a micro-kernel."""

    per_k_step: float
    fixed: float


class TileChoice(NamedTuple):
    cycles: float  # for the whole GEMM on one thread
    tile: Tile


def tile_cost(machine: Machine, ukernel: int, tile: Tile) -> TileCost:
    """The model of the GEMM micro-kernels."""
    mr, nr = tile
    fmas, loads = mr * nr, mr + nr
    sets_of_sums = 2 * lib.MAX_SPLIT_TILE // max(fmas, 2) if fmas <= lib.MAX_SPLIT_TILE else 1  # as in igemm.h
    bound = max(
        fmas / machine.fmas_per_cycle * (machine.bfloat16_slowdown if ukernel == lib.UKERNEL_BFLOAT16X2 else 1),
        machine.fma_latency_cycles / sets_of_sums,
        (loads + 1) / machine.loads_per_cycle,  # one more load fetches the K entry
        (fmas + loads + machine.k_loop_instructions) / machine.instructions_per_cycle,
        machine.dot_load_cycles * loads if ukernel == lib.UKERNEL_DOT else 0,
    )
    per_k_step = bound + machine.k_step_cycles_per_n * nr + machine.k_step_cycles_per_m * mr + machine.k_step_cycles
    reduces = ukernel == lib.UKERNEL_DOT or ukernel in _INTEGER_UKERNELS
    per_accumulator = machine.reduced_accumulator_cycles if reduces else machine.accumulator_cycles
    return TileCost(per_k_step, machine.tile_cycles + fmas * per_accumulator)


@functools.lru_cache(256)
def _candidates(target: Target, ukernel: int, m_multiple: int) -> list[tuple[Tile, TileCost]]:
    """The register tiles that a micro-kernel may use, each with its cost."""
    tiles = target.isa.integer_tiles if ukernel in _INTEGER_UKERNELS else target.isa.float_tiles
    max_mr, max_nr = target.options.max_tile or (lib.MAX_TILE, lib.MAX_TILE)
    if ukernel == lib.UKERNEL_BFLOAT16X2_EMULATED:
        max_mr, max_nr = min(max_mr, lib.MAX_EMULATED_TILE), min(max_nr, lib.MAX_EMULATED_TILE)
    return [
        (tile, tile_cost(target.machine, ukernel, tile))
        for tile in tiles
        if tile.mr % m_multiple == 0 and tile.mr <= max(max_mr, m_multiple) and tile.nr <= max_nr
    ]


@functools.lru_cache(4096)
def best_tile(target: Target, m: int, n: int, k: int, ukernel: int, m_multiple: int = 1) -> TileChoice:
    """The fastest tile for a GEMM with so many entries in its tables. MR is a multiple of `m_multiple`."""
    if ukernel in _POOLING_UKERNELS:
        machine = target.machine
        return TileChoice(m * n * (machine.pooling_cycles_per_vector + machine.pooling_cycles_per_tap * k), Tile(1, 1))
    estimates = [
        (ceil_div(m, tile[0]) * ceil_div(n, tile[1]) * (k * per_k_step + fixed), tile)
        for tile, (per_k_step, fixed) in _candidates(target, ukernel, m_multiple)
    ]
    return TileChoice(*min(estimates))


def channels_per_pass(panel_words: int, channels: int, words_per_channel: int) -> int:
    """The input channels in each of the fewest equal passes over K in which a panel of B has at most `panel_words`."""
    passes = ceil_div(channels * max(1, words_per_channel), panel_words)
    return ceil_div(channels, passes)


def split_groups_or(builder: PlanBuilder, groups: int, otherwise: int) -> int:
    """SPLIT_GROUPS if the convolution groups divide evenly enough among the threads, or else `otherwise`."""
    even = groups % builder.group_size == 0 or groups >= MIN_ITEMS_PER_SHARD * builder.group_size
    return int(lib.SPLIT_GROUPS) if even and groups > 1 else otherwise


def operand_fields(builder: PlanBuilder, a: BufferRef, b: BufferRef, c: BufferRef) -> Fields:
    """The fields for a GEMM's three matrices."""
    return {"a": builder.read(a), "b": builder.read(b), "c": builder.write(c)}


def bias_fields(builder: PlanBuilder, vectors: list[BufferRef], group_stride: int) -> Fields:
    """The fields for `vectors`, which are those of `fused_linear`."""
    refs = dict(zip(("bias", "scale", "initial_sums"), map(builder.read, vectors), strict=False))
    return refs | {"bias_group": group_stride}


class GemmCall:
    """The tasks of one call. M and N tables have rows of (operand, result, bias) offsets, and K tables of (a, b)."""

    def __init__(self, builder: PlanBuilder, ukernel: int, split: int, across_lanes: str, m_multiple: int = 1) -> None:
        """No tile separates a run of `m_multiple` M entries. `across_lanes` only serves to explain the plan."""
        self.builder, self.ukernel, self.split = builder, ukernel, split
        self._across_lanes, self._m_multiple = across_lanes, m_multiple
        self._cycles = 0.0
        self._tasks: list[tuple[Any, ...]] = []
        self._tables: list[Array] = []
        self._table_ints = 0
        self._largest = (-1.0, 0, 0, 0, Tile(1, 1))  # the cycles, M, N, K and tile of the largest GEMM

    def choose_tile(self, m: int, n: int, k: int, *, divided: bool = True) -> TileChoice:
        """A GEMM's cycles and its tile. If shards will divide it, the tile is small enough to leave some for each."""
        target = self.builder.target
        cycles, tile = best_tile(target, m, n, k, self.ukernel, self._m_multiple)
        shards = self.builder.shards(cycles) if divided else 1
        if self.split == lib.SPLIT_M and m < MIN_ITEMS_PER_SHARD * shards * tile.mr:
            m = ceil_div(m, shards)
        elif self.split == lib.SPLIT_N and n < MIN_ITEMS_PER_SHARD * shards * tile.nr:
            n = ceil_div(n, shards)
        return TileChoice(cycles, best_tile(target, m, n, k, self.ukernel, self._m_multiple).tile)

    def _store(self, table: Array, multiple: int = 1, repeated: int = 1) -> int:
        """Append a table, padded to a `multiple` of entries by repeating its last few, and return where it starts."""
        start = self._table_ints
        padding = [table[-repeated:]] * (-len(table) % multiple // repeated)
        for part in (table, *padding):
            self._tables.append(part.ravel())
            self._table_ints += part.size
        return start

    def add(
        self,
        m_table: Array,
        n_table: Array,
        k_table: Array,
        init: int,
        *,
        depth: int = 1,
        max_k: int = 0,
        tile: Tile | None = None,
        interval: Interval = WHOLE,
    ) -> None:
        """Add a GEMM whose K table covers `depth` channels.

        With `max_k`, K is cut into equal tasks of at most so many entries, each of which continues from the last.
        """
        m, n, k = len(m_table), len(n_table), len(k_table)
        cycles, chosen = self.choose_tile(m, n, k, divided=interval == WHOLE)
        mr, nr = tile = tile or chosen
        self._cycles += cycles
        self._largest = max(self._largest, (cycles, m, n, k, tile))
        m_start, n_start = self._store(m_table, mr, self._m_multiple), self._store(n_table, nr)
        k_start, k_count = self._store(k_table), k // depth
        tiling = ceil_div(m, mr), ceil_div(n, nr), mr, nr
        k_per_task = ceil_div(k_count, ceil_div(k_count, max_k)) if max_k and k_count else max(k_count, 1)
        for done in range(0, max(k_count, 1), k_per_task):  # an empty K still writes the initial value
            count = min(k_per_task, k_count - done)
            low, high = interval
            if self.split == lib.SPLIT_K:
                low, high = (low + (high - low) * edge / k_count for edge in (done, done + count))
            task_init = lib.INIT_RESULT if done else init
            self._tasks.append(
                (m_start, n_start, k_start + _K_ENTRY_INTS * done, *tiling, count, (low, high), task_init)
            )

    def emit(
        self, fields: Fields, groups: int = 1, passes: float = 1, shards: int | None = None, min_shards: int = 1
    ) -> None:
        """Add the call to the plan. `fields` holds the operands, and any other fields of IgemmArgs.

        SPLIT_K needs `shards`, because each has a partial sum.
        """
        common = {
            "indirection": np.concatenate(self._tables, dtype=np.int32),
            "tasks": DeferredArray("GemmTask[]", self._tasks),
            "task_count": len(self._tasks),
            "groups": groups,
            "depth": 1,
            "pass_depth": 1,
            "ukernel": self.ukernel,
            "split": self.split,
        }
        _, m, n, k, tile = self._largest
        remark = f"{self._across_lanes} across lanes, M={m} N={n} K={k}, tile {tile.mr}x{tile.nr}"
        pieces = {lib.SPLIT_GROUPS: groups, lib.SPLIT_M: m / _MIN_ROWS_PER_PIECE, lib.SPLIT_N: n / tile.nr}
        shards = shards or max(
            min_shards, self.builder.shards(self._cycles * groups * passes, pieces=pieces[self.split])
        )
        channels = groups if self.split == lib.SPLIT_GROUPS else 0
        self.builder.call(lib.KERNEL_IGEMM, common | fields, shards, remark=remark, channels=channels)
