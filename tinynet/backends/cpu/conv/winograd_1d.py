"""Winograd's algorithm along the rows alone, for blocks of several samples.

Input: a gather or a scatter on floats, with one group and no dilation.
Output: a plan with its estimated cycles, and the calls of the kernels in native/cpu/kernels/winograd_1d.h.
Invariant: the transformed filters, and the transformed inputs of one strip of tiles, fit a part of L2.
Method: one-dimensional minimal filtering F(m, r), in a form and a blocking that an exhaustive search finds.

It saves fewer multiplications than the two-dimensional forms. But a filter's rows and a convolution's stride phases are
summed before the transform back, so it also pays on a few channels, on strided layers and on 1-D signals.
"""

import copy
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import Stage
from tinynet.backends.cpu.conv.indirection import AxisPlan, AxisRegion, TapShifts, valid_positions
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.isa import Tile
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder

# The outputs and the taps of each form that the kernel has, and the MR of its register tiles.
_FORMS = (4, 2), (5, 2), (7, 2), (4, 3), (6, 3), (3, 4), (5, 4), (2, 5), (4, 5), (3, 6), (2, 7)
_PANEL_HEIGHTS = 4, 6, 8
_STRIPS = 1, 2, 3, 4, 6, lib.WINOGRAD_1D_MAX_STRIP
_MAX_DEPTHS = {5: 1024, 6: 1024, 8: 256}  # by the points: rounding errors grow with them, and with a sum's length
_MIN_GAIN = 1.02  # over an earlier candidate, which has fewer points or a narrower strip, and so needs less memory
_CACHED_PLANS = 256


class Winograd1dCall(NamedTuple):
    """The plan of one call."""

    cycles: float  # for one block
    conv: ConvProblem  # with only the column phases that this call computes
    m: int
    r: int
    tile: Tile
    strip: int  # the tile vectors of a row that are transformed together

    @property
    def points(self) -> int:
        return self.m + self.r - 1

    @property
    def filter_words(self) -> int:
        """The size of the transformed filters."""
        depth = len(self.conv.y.unbounded[0].taps) * _row_depth(self.conv, self.r)
        return self.points * round_up(_m_count(self.conv), self.tile.mr) * depth

    def point_words(self, simd_width: int) -> int:
        """The size of a strip's transformed inputs at one point: an odd number of vectors, for the cache's sake."""
        return (self.strip * (self.conv.y.in_size * _row_depth(self.conv, self.r) + 1) | 1) * simd_width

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
    return ceil_div(len(conv.x.unbounded[0].taps), conv.x.in_step)


def _row_depth(conv: ConvProblem, r: int) -> int:
    taps, stride = len(conv.x.unbounded[0].taps), conv.x.in_step
    return conv.inputs * sum(ceil_div(len(range(phase, taps, stride)), r) for phase in range(min(stride, taps)))


def _m_count(conv: ConvProblem) -> int:
    return conv.outputs * len(conv.y.unbounded[0].phases) * len(conv.x.unbounded[0].phases)


def _window(axis: AxisPlan) -> tuple[int, int, int, int, int]:
    """The WindowAxis of plan.h, with positions counted from the first."""
    offset = -(axis.positions.start * axis.in_step + _taps(axis)[0][1])
    return axis.in_size, len(axis.positions), len(_taps(axis)), axis.in_step, offset


def _tile_vectors(conv: ConvProblem, m: int, lanes: int, simd_width: int) -> int:
    return ceil_div(len(conv.x.positions), m) * lanes // simd_width


def _product_cycles(target: Target, tile: Tile, n: int, k: int) -> float:
    """The time for one panel of filters at one point, whose `n` tile vectors go into nearly equal register tiles."""
    machine, mr, tiles = target.machine, tile.mr, ceil_div(n, tile.nr)
    nr = n / tiles
    bound = max(mr * nr / machine.fmas_per_cycle, machine.fma_latency_cycles, (mr + nr) / machine.loads_per_cycle)
    per_k_step = bound + machine.winograd_cycles_per_loaded_vector * nr
    return tiles * (k * per_k_step + machine.winograd_1d_cycles_per_product)


def _filter_cycles(target: Target, filters: int, r: int) -> float:
    return filters * r * target.machine.winograd_1d_cycles_per_weight


def _fastest_call(target: Target, conv: ConvProblem, lanes: int, to_beat: float, static: bool) -> Winograd1dCall | None:
    machine, width, options = target.machine, target.simd_width, target.options
    m_count, row_taps, row_phases = _m_count(conv), len(conv.y.unbounded[0].taps), len(conv.y.unbounded[0].phases)
    # Each run of rows that use the same taps: its rows, its taps and its M indices.
    runs = [(len(rows), len(taps), m_count * len(phases) // row_phases) for rows, phases, taps in conv.y.regions()]
    transformed_outputs = sum(rows * count for rows, _, count in runs)
    products = sum(map(math.prod, runs))
    max_nr = min(lib.WINOGRAD_1D_MAX_NR, options.max_tile.nr if options.max_tile else lib.WINOGRAD_1D_MAX_NR)
    tiles = [Tile(mr, min(max_nr, (target.isa.registers - 1) // (mr + 1))) for mr in _PANEL_HEIGHTS]
    best = None
    for m, r in _FORMS:
        if r > _taps_per_phase(conv) or options.winograd_1d_outputs not in (None, m):
            continue
        points, depth, vectors = m + r - 1, _row_depth(conv, r), _tile_vectors(conv, m, lanes, width)
        transformed = vectors * points * (conv.y.in_size * depth + transformed_outputs)
        fixed = machine.call_cycles + transformed * machine.winograd_1d_cycles_per_point
        fixed += 0 if static else _filter_cycles(target, m_count * depth * row_taps, r)
        least = fixed + vectors * points * depth * products / machine.fmas_per_cycle  # spares most of the search
        if least >= to_beat or depth * row_taps > _MAX_DEPTHS[points]:
            continue
        for tile, strip in itertools.product(tiles, sorted({min(strip, vectors) for strip in _STRIPS})):
            call = Winograd1dCall(0, conv, m, r, tile, strip)
            if call.filter_words + points * call.point_words(width) > machine.l2_words * machine.winograd_l2_fraction:
                continue
            cycles = fixed + points * sum(
                strips * ceil_div(count, tile.mr) * _product_cycles(target, tile, rows * size, taps * depth)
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
    """The fastest plan, if it is forced or beats the `rival` cycles. `static` weights are transformed only once."""
    forced = target.options.winograd_1d_outputs
    if lanes == 1 or conv.groups > 1 or conv.connections is not None or _taps_per_phase(conv) < 2:
        return None
    if not (forced or target.options.winograd_tile is None) or not all(map(_reads_adjacent_cells, (conv.y, conv.x))):
        return None
    best, to_beat = None, math.inf if forced else rival / target.machine.min_winograd_speedup
    for parts in [[conv], _column_phases(conv)] if conv.x.out_step > 1 else [[conv]]:
        calls = [call for part in parts if (call := _fastest_call(target, part, lanes, to_beat / len(parts), static))]
        if len(calls) == len(parts):
            best = Winograd1dPlan(calls)
            to_beat = best.cycles
    return best


def _shape_fields(conv: ConvProblem, plan: Winograd1dCall) -> Fields:
    """The fields of Winograd1dArgs that both kernels use."""
    y, x, terms = conv.y, conv.x, _terms(conv.x, plan.r)
    first_row, first_column = y.positions.start * y.out_step, x.positions.start * x.out_step
    channels = [
        (channel, first_row + row, first_column + column, channel * conv.weight_out_stride + y_tap * x.kernel + x_tap)
        for y_tap, row in y.unbounded[0].phases
        for channel in range(conv.outputs)
        for x_tap, column in x.unbounded[0].phases
    ]
    x_taps = np.array([[tap for tap, _ in term] + [-1] * (plan.r - len(term)) for term in terms])
    rows = np.add.outer([tap * x.kernel for tap, _ in _taps(y)], np.arange(conv.inputs) * conv.weight_in_stride)
    return {
        "channels": np.array(channels, np.int32),
        "term_starts": np.array([x.positions.start * x.in_step + term[0][1] for term in terms], np.int32),
        "taps": np.where(x_taps < 0, -1, np.add.outer(rows, x_taps)).astype(np.int32),
        "rows": _window(y),
        "columns": _window(x),
        "input_channels": conv.inputs,
        "terms": len(terms),
        "m_count": len(channels),
        "m": plan.m,
        "r": plan.r,
        **plan.tile._asdict(),
    }


def emit_winograd_1d(builder: PlanBuilder, operands: LinearOperands, plan: Winograd1dCall, weight_stage: Stage) -> None:
    """Compute one call of a plan. Its filters are transformed in `weight_stage`."""
    conv, width, words = plan.conv, builder.simd_width, plan.filter_words
    shape = _shape_fields(conv, plan)
    filters = builder.allocate(words, batched=False)
    fields = {"weights": builder.read(operands.weight), "transformed": builder.write(filters)}
    shards = builder.shards(_filter_cycles(builder.target, words // plan.points, plan.r), weight_stage)
    builder.call(lib.KERNEL_WINOGRAD_1D_FILTERS, shape | fields, shards, weight_stage)

    point_words, vectors = plan.point_words(width), _tile_vectors(conv, plan.m, builder.lanes, width)
    fields = {
        "input": builder.read(operands.x.start),
        "output": builder.write(operands.y.start),
        "transformed": builder.read(filters),
        "scratch": builder.scratch(plan.points * point_words),
        **dict(zip(("bias", "slopes"), map(builder.read, operands.vectors), strict=False)),
    }
    sizes = {
        "input_stride": operands.x.stride,
        "output_stride": operands.y.stride,
        "output_rows": conv.y.out_size,
        "output_columns": conv.x.out_size,
        "row_step": conv.y.out_step,
        "column_step": conv.x.out_step,
        "strip": plan.strip,
        "point_stride": point_words,
        "low": operands.epilogue.low,
        "high": operands.epilogue.high,
    }
    shards = min(vectors, builder.shards(plan.cycles, pieces=vectors / plan.strip))
    builder.call(lib.KERNEL_WINOGRAD_1D, shape | fields | sizes, shards, remark=f"{plan}, samples across lanes")
