"""Winograd's algorithm along the rows alone, for blocks of several samples or for one in NCHWc layout.

Input: a gather or a scatter on floats, with one group and no dilation.
Output: a plan with its estimated cycles, and the calls of the kernels in native/cpu/kernels/winograd_1d.h.
Invariant: the transformed filters, and the transformed inputs of one strip of tiles, fit a part of L2.
Method: one-dimensional minimal filtering F(m, r), in a form and a blocking that an exhaustive search finds.

It saves fewer multiplications than the two-dimensional forms. But a filter's rows and a convolution's stride phases are
summed before the transform back, so it also pays on a few channels, on strided layers and on 1-D signals.

A row of a filter is cut into *terms*: runs of up to r taps that read one stride phase of the input. At each point, the
GEMM's M is the output channels times a scatter's phases, N the tile vectors, and K the filter's rows times the input
channels times the terms.
"""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import BufferRef, Stage
from tinynet.backends.cpu.conv.igemm import MIN_ITEMS_PER_SHARD
from tinynet.backends.cpu.conv.indirection import AxisPlan, AxisRegion, TapShifts, valid_positions
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.sliding_window import WindowAxis
from tinynet.backends.cpu.isa import Tile
from tinynet.backends.cpu.kernels.packing import pack_channel_vectors
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder
from tinynet.ir.tensor import Array

# The outputs and the taps of each form that the kernel has, and the MR of its register tiles.
_FORMS = (4, 2), (5, 2), (7, 2), (4, 3), (6, 3), (3, 4), (5, 4), (2, 5), (4, 5), (3, 6), (2, 7)
_PANEL_HEIGHTS, _NCHWC_PANEL_HEIGHTS = (4, 6, 8), (1, 2, 4)
_STRIPS = 1, 2, 3, 4, 6, 8, lib.WINOGRAD_1D_MAX_STRIP  # the widths that are tried, in tile vectors
_MAX_DEPTHS = {5: 1024, 6: 1024, 8: 256}  # the largest K for each number of points; rounding errors grow with both
_MIN_GAIN = 1.02  # over an earlier candidate, which has fewer points or a narrower strip, and so needs less memory
_CACHED_PLANS = 256
_NO_TAP = -1  # stands for a weight of zero, in a term with fewer than r taps


class Winograd1dCall(NamedTuple):
    """The plan of one call."""

    cycles: float  # for one block
    conv: ConvProblem  # with only the column phases that this call computes
    block: int  # the channels in a vector: the SIMD width in NCHWc layout, and otherwise 1
    m: int  # the outputs of a tile
    r: int  # the taps of a term
    tile: Tile
    strip: int  # the tile vectors of a row that are transformed together

    @property
    def points(self) -> int:
        return self.m + self.r - 1

    @property
    def filter_words(self) -> int:
        """The size of the transformed filters."""
        depth = len(self.conv.y.unbounded[0].taps) * _row_depth(self.conv, self.r)
        return self.points * round_up(_m_count(self.conv, self.block), self.tile.mr) * self.block * depth

    def point_words(self, simd_width: int) -> int:
        """The size of a strip's transformed inputs at one point: an odd number of vectors, for the cache's sake."""
        padded_column = _column_vectors(self.conv, self.r, self.block) + 1  # as in winograd_1d_kernel
        return ((self.strip * padded_column) | 1) * simd_width

    def __str__(self) -> str:
        return f"F({self.m}, {self.r}), tile {self.tile.mr}x{self.tile.nr}, strips of {self.strip}"


class Winograd1dPlan(NamedTuple):
    """The calls for one op."""

    calls: list[Winograd1dCall]

    @property
    def cycles(self) -> float:
        return sum(call.cycles for call in self.calls)

    @property
    def filter_words(self) -> int:
        return sum(call.filter_words for call in self.calls)

    def filter_cycles(self, target: Target) -> float:
        """The part of `cycles` that transforms the filters, if they are not static."""
        return sum(_filter_cycles(target, call.filter_words // call.points, call.r) for call in self.calls)


def _taps(axis: AxisPlan) -> TapShifts:
    """An axis's taps in the order of the cells that they read."""
    return sorted(axis.unbounded[0].taps, key=lambda pair: pair[1])


def _reads_adjacent_cells(axis: AxisPlan) -> bool:
    """Whether all output phases read the same run of cells."""
    shifts = [shift for _, shift in _taps(axis)]
    return len(axis.unbounded) == 1 and bool(shifts) and shifts[-1] - shifts[0] == len(shifts) - 1


def _terms(axis: AxisPlan, r: int) -> list[TapShifts]:
    """The taps in runs of up to `r`, each of which reads one stride phase of the input."""
    phases = [_taps(axis)[phase :: axis.in_step] for phase in range(min(axis.in_step, axis.kernel))]
    return [phase[start : start + r] for phase in phases for start in range(0, len(phase), r)]


def _taps_per_phase(conv: ConvProblem) -> int:
    """The most taps of a filter's row that read one stride phase of the input."""
    return ceil_div(len(conv.x.unbounded[0].taps), conv.x.in_step)


def _row_depth(conv: ConvProblem, r: int) -> int:
    """The K entries for one row of a filter: the input channels times the number of `_terms`."""
    taps, stride = len(conv.x.unbounded[0].taps), conv.x.in_step
    return conv.inputs * sum(ceil_div(len(range(phase, taps, stride)), r) for phase in range(min(stride, taps)))


def _column_vectors(conv: ConvProblem, r: int, block: int) -> int:
    """The transformed inputs of one tile vector in all rows, at one point."""
    return conv.y.in_size * _row_depth(conv, r) // conv.inputs * ceil_div(conv.inputs, block)


def _m_count(conv: ConvProblem, block: int) -> int:
    """The M indices: the output channels or channel blocks, times the stride phases of a scatter."""
    return ceil_div(conv.outputs, block) * len(conv.y.unbounded[0].phases) * len(conv.x.unbounded[0].phases)


def _window(axis: AxisPlan) -> WindowAxis:
    """An axis as a window whose outputs are its positions, counted from the first."""
    offset = -(axis.positions.start * axis.in_step + _taps(axis)[0][1])
    return WindowAxis(axis.in_size, len(axis.positions), len(_taps(axis)), axis.in_step, offset)


def _tile_vectors(conv: ConvProblem, m: int, lanes: int, simd_width: int) -> int:
    """The tile vectors in one row of a block."""
    return ceil_div(len(conv.x.positions), m) * ceil_div(lanes, simd_width)


def _product_cycles(target: Target, tile: Tile, n: int, k: int, block: int) -> float:
    """The time for one panel of filters at one point, whose `n` tile vectors go into nearly equal register tiles."""
    machine, mr, tiles = target.machine, tile.mr, ceil_div(n, tile.nr)
    nr = n / tiles
    bound = max(mr * nr / machine.fmas_per_cycle, machine.fma_latency_cycles, (mr + nr) / machine.loads_per_cycle)
    per_k_step = bound + machine.winograd_cycles_per_loaded_vector * (nr if block == 1 else mr)
    return tiles * (k * per_k_step + machine.winograd_1d_cycles_per_product)


def _filter_cycles(target: Target, filters: int, r: int) -> float:
    return filters * r * target.machine.winograd_1d_cycles_per_weight


def _register_tiles(target: Target, block: int) -> list[Tile]:
    """Besides its sums, a tile holds its vectors of inputs or of weights in registers, and one broadcast value."""
    spare = target.isa.registers - 1
    limit = target.options.max_tile.nr if target.options.max_tile else lib.WINOGRAD_1D_MAX_NR
    if block == 1:
        return [Tile(mr, min(limit, spare // (mr + 1))) for mr in _PANEL_HEIGHTS]
    return [Tile(mr, min(limit, spare // mr - 1)) for mr in _NCHWC_PANEL_HEIGHTS]


def _fastest_call(target: Target, conv: ConvProblem, lanes: int, to_beat: float, static: bool) -> Winograd1dCall | None:
    """The fastest form, register tile and strip width for one call, if it takes fewer cycles than `to_beat`."""
    machine, width, options = target.machine, target.simd_width, target.options
    block = width if lanes == 1 else 1
    m_count = _m_count(conv, block)
    row_taps, row_phases = len(conv.y.unbounded[0].taps), len(conv.y.unbounded[0].phases)
    # Each run of rows that use the same taps: its rows, its taps and its M indices.
    runs = [(len(rows), len(taps), m_count * len(phases) // row_phases) for rows, phases, taps in conv.y.regions()]
    transformed_outputs = sum(rows * count for rows, _, count in runs)
    products = sum(map(math.prod, runs))
    tiles = _register_tiles(target, block)
    best = None
    for m, r in _FORMS:
        if r > _taps_per_phase(conv) or options.winograd_1d_outputs not in (None, m):
            continue
        points, depth, vectors = m + r - 1, _row_depth(conv, r), _tile_vectors(conv, m, lanes, width)
        transformed = vectors * points * (_column_vectors(conv, r, block) + transformed_outputs)
        fixed = machine.call_cycles + transformed * machine.winograd_1d_cycles_per_point
        fixed += 0 if static else _filter_cycles(target, m_count * depth * row_taps, r)
        # This lower bound on the time spares most of the search.
        least = fixed + vectors * points * depth * products / machine.fmas_per_cycle
        if least >= to_beat or depth * row_taps > _MAX_DEPTHS[points]:
            continue
        for tile, strip in itertools.product(tiles, sorted({min(strip, vectors) for strip in _STRIPS})):
            call = Winograd1dCall(0, conv, block, m, r, tile, strip)
            if call.filter_words + points * call.point_words(width) > machine.l2_words * machine.winograd_l2_fraction:
                continue
            cycles = fixed + points * sum(
                strips * ceil_div(count, tile.mr) * _product_cycles(target, tile, rows * size, taps * depth, block)
                for size, strips in ((strip, vectors // strip), (vectors % strip, 1))
                for rows, taps, count in runs
                if size
            )
            if cycles < to_beat:
                best, to_beat = call._replace(cycles=cycles), cycles / _MIN_GAIN
    return best


def _column_phases(conv: ConvProblem) -> list[ConvProblem]:
    """A scatter as one problem for each stride phase of its columns. Apart, they cover fewer positions."""
    x, parts = conv.x, []
    for tap, shift in x.unbounded[0].phases:
        positions = valid_positions(shift, x.out_step, x.out_size)
        parts.append(copy.copy(conv))
        parts[-1].x = x._replace(unbounded=[AxisRegion(positions, [(tap, shift)], x.unbounded[0].taps)])
    return [part for part in parts if part.x.positions]


@functools.lru_cache(_CACHED_PLANS)
def plan_winograd_1d(
    target: Target, conv: ConvProblem, lanes: int, rival: float, static: bool
) -> Winograd1dPlan | None:
    """The fastest plan, if it is forced or beats the `rival` cycles. `static` weights are transformed only once.

    Blocks of one sample are in NCHWc layout.
    """
    forced = target.options.winograd_1d_outputs
    if conv.groups > 1 or conv.connections is not None or _taps_per_phase(conv) < 2:
        return None
    if not (forced or target.options.winograd_tile is None) or not all(map(_reads_adjacent_cells, (conv.y, conv.x))):
        return None
    best, to_beat = None, math.inf if forced else rival / target.machine.min_winograd_speedup
    divisions = [[conv], _column_phases(conv)] if conv.x.out_step > 1 else [[conv]]  # into calls
    for parts in divisions:
        calls = [call for part in parts if (call := _fastest_call(target, part, lanes, to_beat / len(parts), static))]
        if len(calls) == len(parts):
            best = Winograd1dPlan(calls)
            to_beat = best.cycles
    return best


def _phase_channels(conv: ConvProblem, channels: Sequence[Sequence[int]]) -> Array:
    """The PhaseChannels of plan.h, for each phase of each run of `channels`."""
    y, x = conv.y, conv.x
    first_row, first_column = y.positions.start * y.out_step, x.positions.start * x.out_step
    entries = [
        (channel, first_row + row, first_column + column, channel * conv.weight_out_stride + y_tap * x.kernel + x_tap)
        for y_tap, row in y.unbounded[0].phases
        for run in channels
        for x_tap, column in x.unbounded[0].phases
        for channel in run
    ]
    return np.array(entries, np.int32)


def _shape_fields(call: Winograd1dCall) -> Fields:
    """The fields of Winograd1dArgs that both kernels share."""
    conv = call.conv
    sizes = {"input_channels": conv.inputs, "terms": len(_terms(conv.x, call.r)), "m": call.m, "r": call.r}
    return sizes | {"rows": _window(conv.y), "columns": _window(conv.x)}


def _tap_offsets(call: Winograd1dCall) -> Array:
    """The `taps` of Winograd1dArgs: for each K entry, where its r weights lie among those of an M index."""
    conv, terms = call.conv, _terms(call.conv.x, call.r)
    term_taps = np.array([[tap for tap, _ in term] + [_NO_TAP] * (call.r - len(term)) for term in terms])
    k_terms, k_inputs = np.indices((len(terms), conv.inputs)).reshape(2, -1)
    order = np.lexsort((k_inputs, k_terms, k_inputs // call.block))  # by channel block, then by term, then by lane
    taps, inputs = term_taps[k_terms[order]], k_inputs[order, None] * conv.weight_in_stride
    offsets = np.add.outer([tap * conv.x.kernel for tap, _ in _taps(conv.y)], inputs + taps)
    return np.where(taps == _NO_TAP, _NO_TAP, offsets).astype(np.int32)


def _emit_filters(builder: PlanBuilder, call: Winograd1dCall, weight: BufferRef, stage: Stage) -> BufferRef:
    """Transform the filters of a call, in `stage`."""
    conv, block = call.conv, call.block
    # The lanes past the last output channel repeat it.
    outputs = np.arange(round_up(conv.outputs, block)).clip(max=conv.outputs - 1).reshape(-1, block)
    channels = _phase_channels(conv, outputs.tolist())
    filters = builder.allocate(call.filter_words, batched=False)
    fields = {
        "weights": builder.read(weight),
        "transformed": builder.write(filters),
        "channels": channels,
        "m_count": len(channels),
        "mr": call.tile.mr * block,
        "taps": _tap_offsets(call),
    }
    shards = builder.shards(_filter_cycles(builder.target, call.filter_words // call.points, call.r), stage)
    builder.call(lib.KERNEL_WINOGRAD_1D_FILTERS, _shape_fields(call) | fields, shards, stage)
    return filters


def _emit_call(builder: PlanBuilder, call: Winograd1dCall, operands: LinearOperands, filters: BufferRef) -> None:
    """Add the call that computes the outputs from the transformed `filters`."""
    conv, width = call.conv, builder.simd_width
    x, y, _, vectors, _, epilogue = operands
    channels = _phase_channels(conv, [[channel] for channel in range(y.channels)])
    starts = [conv.x.positions.start * conv.x.in_step + term[0][1] for term in _terms(conv.x, call.r)]
    rows, tile_vectors = len(conv.y.positions), _tile_vectors(conv, call.m, builder.lanes, width)
    # Shards that divide the rows each transform the rows between them, so they are never many.
    split_rows = builder.splits_rows(conv.output_cells * y.lanes) and rows >= MIN_ITEMS_PER_SHARD * builder.group_size
    shards = builder.group_size if split_rows else builder.shards(call.cycles, pieces=tile_vectors / call.strip)
    fields = {
        "input": builder.read(x.start),
        "output": builder.write(y.start),
        "transformed": builder.read(filters),
        "scratch": builder.scratch(call.points * call.point_words(width)),
        **dict(zip(("bias", "slopes"), map(builder.read, vectors), strict=False)),
        "channels": channels,
        "m_count": len(channels),
        "term_starts": np.array(starts, np.int32),
        "input_stride": x.stride,
        "output_stride": y.stride,
        "output_rows": conv.y.out_size,
        "output_columns": conv.x.out_size,
        "row_step": conv.y.out_step,
        "column_step": conv.x.out_step,
        "strip": call.strip,
        "point_stride": call.point_words(width),
        **call.tile._asdict(),
        "split_rows": split_rows,
        "nchwc": call.block > 1,
        "low": epilogue.low,
        "high": epilogue.high,
    }
    remark = f"{call}, {'channels' if call.block > 1 else 'samples'} across lanes"
    builder.call(lib.KERNEL_WINOGRAD_1D, _shape_fields(call) | fields, shards, remark=remark)


def emit_winograd_1d(builder: PlanBuilder, operands: LinearOperands, plan: Winograd1dPlan, weight_stage: Stage) -> None:
    """Compute a gather or a scatter. Its filters are transformed in `weight_stage`."""
    if builder.lanes == 1:
        vectors = pack_channel_vectors(builder, operands.vectors, plan.calls[0].conv.outputs, weight_stage)
        operands = operands._replace(vectors=vectors)
    for call in plan.calls:
        _emit_call(builder, call, operands, _emit_filters(builder, call, operands.weight, weight_stage))
