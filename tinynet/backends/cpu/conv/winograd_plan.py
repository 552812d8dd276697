"""Choosing the form and the blocking of a Winograd convolution or weight gradient.

Input: a `ConvProblem` on floats, the lanes of a block, and the estimated cycles of the direct kernel.
Output: a `WinogradPlan` with its estimated cycles, or None if the algorithm does not apply or is slower.
Invariant: what one call keeps transformed, apart from the filters, fits a part of L2.
Method: exhaustive search over forms and register tiles, with an analytical model of the kernels in
native/cpu/kernels/winograd.h. Channels are cut into slices, each of which is a call of its own.
"""

import enum
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.conv.arithmetic import (
    PLAIN,
    Arithmetic,
    balanced_arithmetic,
    balanced_product_cycles,
    balancing_cycles,
)
from tinynet.backends.cpu.conv.polyphase import PolyphaseBuffer
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.winograd_phases import AxisPhase, axis_phases, phase_buffer
from tinynet.backends.cpu.isa import Tile
from tinynet.backends.cpu.machine import WORD_BYTES, Machine, Target

_CACHED_PLANS = 256
_TAPS_PER_TRANSPOSITION = 16  # of the filters, for which `winograd_filter_cycles` is charged once
_MAX_TAPS = 256  # larger filters would need too many phases
_MAX_PHASES = 64  # each is a call, and a dilation of d has d² of them
_MIN_PRODUCTS_PER_TRANSFORM = 5  # narrower layers gain little on one thread, and lose where threads share them
# The values of K, in tiles, that are tried for a group of a weight gradient. More would cost more cache than they save.
_GRADIENT_DEPTHS, _FLAT_GRADIENT_DEPTHS = (32, 48, 64), (64, 128)
_MAX_SUMMED_CHANNELS = 256  # rounding errors grow with the length of a sum of transformed values


class Form(NamedTuple):
    """The WinogradForm of plan.h: a tile of m × m outputs from filters of r × r taps or, if flat, one row of each."""

    m: int
    r: int
    flat: bool = False

    def height(self, width: int) -> int:
        """The rows of a tile or a filter of that width."""
        return 1 if self.flat else width

    @property
    def points(self) -> int:
        """The multiplications for one tile and one pair of channels."""
        width = self.m + self.r - 1
        return self.height(width) * width

    def __str__(self) -> str:
        return f"F({self.height(self.m)}x{self.m}, {self.height(self.r)}x{self.r})"


_SQUARE_FORMS = Form(4, 3), Form(2, 3), Form(4, 2), Form(2, 5)
_FLAT_FORMS = Form(4, 3, flat=True), Form(4, 2, flat=True), Form(4, 5, flat=True)


class Phase(NamedTuple):
    """One convolution of stride 1, and how tile vectors cover its output. See WinogradArgs in plan.h."""

    y: AxisPhase
    x: AxisPhase
    taps: range  # the part of a filter in which its taps lie
    tile_vectors: int  # in a block
    per_row: int  # the tiles in a row of tiles or, in blocks of one sample, the strips of one vector of columns


class FilterTransform(enum.Enum):
    """When a convolution's filters are transformed. They grow up to fourfold, so a plan cannot keep them all."""

    AHEAD = enum.auto()  # only after the weights change: in the setup stage or, in training, once a step
    PER_BLOCK = enum.auto()  # into a buffer that the next call can reuse
    FUSED = enum.auto()  # for each group of tiles, a few at a time, so that they stay in L2


class WinogradPlan(NamedTuple):
    """The calls for one op: one for each phase, each slice of its input channels and each slice of its outputs."""

    cycles: float  # for one block
    form: Form
    phases: list[Phase]
    tile: Tile
    group: int  # the tile vectors that are transformed together
    inputs: int  # channels in a slice
    outputs: int
    filters: FilterTransform = FilterTransform.FUSED
    arithmetic: Arithmetic = PLAIN

    def filter_words(self, conv: ConvProblem) -> int:
        """The size of all the transformed filters, apart from padding."""
        distinct = {(phase.y.taps, phase.x.taps) for phase in self.phases}
        return len(distinct) * self.form.points * conv.inputs * conv.outputs

    def panel_words(self, vectors: int, simd_width: int) -> int:
        """The size of a panel of so many vectors at all points, with the kernels' padding."""
        return self.form.points * (vectors + 1) * simd_width

    def a_words(self, depth: int, simd_width: int) -> int:
        """The size of a panel of A whose rows have so many words."""
        return self.panel_words(ceil_div(depth, simd_width) * self.tile.mr + self.arithmetic.header_vectors, simd_width)

    def b_words(self, depth: int, simd_width: int) -> int:
        """The size of a panel of B whose columns have so many words."""
        return self.panel_words((depth + self.arithmetic.header_vectors) * self.tile.nr, simd_width)

    def __str__(self) -> str:
        arithmetic = f", {self.arithmetic}" if self.arithmetic.is_balanced else ""
        return f"{self.form}, tile {self.tile.mr}x{self.tile.nr}, groups of {self.group}{arithmetic}"


_T = TypeVar("_T")
_Planner: TypeAlias = Callable[[Target, ConvProblem, int, Form, list[Phase], Tile, Arithmetic, _T], WinogradPlan]


def _forms(target: Target, conv: ConvProblem, lanes: int) -> Iterator[tuple[Form, list[Phase]]]:
    """The forms that can compute an op, each with its phases."""
    if conv.groups > 1 or conv.connections is not None or conv.taps > _MAX_TAPS:
        return
    products_per_transform = conv.inputs * conv.outputs / (conv.inputs + conv.outputs)
    if products_per_transform < _MIN_PRODUCTS_PER_TRANSFORM and target.options.winograd_tile is None:
        return
    for form in _FLAT_FORMS if conv.y.kernel == 1 else _SQUARE_FORMS:
        along_y, along_x = axis_phases(conv.y, form.height(form.r)), axis_phases(conv.x, form.r)
        if target.options.winograd_tile in (None, form.m) and 0 < len(along_y) * len(along_x) <= _MAX_PHASES:
            phases = [_tiled(conv, y, x, form, lanes, target.simd_width) for y in along_y for x in along_x]
            if max(len(phase.taps) for phase in phases) <= lib.WINOGRAD_MAX_FILTER_TAPS:
                yield form, phases


def _tiled(conv: ConvProblem, y: AxisPhase, x: AxisPhase, form: Form, lanes: int, simd_width: int) -> Phase:
    """The phase that two axes make, with its count of tile vectors. On one sample, m strips make a tile vector."""
    per_row = ceil_div(len(x.outputs), form.m if lanes > 1 else simd_width)
    count = ceil_div(len(y.outputs), form.height(form.m)) * per_row
    taps = range(min(y.taps) * conv.x.kernel + min(x.taps), max(y.taps) * conv.x.kernel + max(x.taps) + 1)
    return Phase(y, x, taps, count * lanes // simd_width if lanes > 1 else ceil_div(count, form.m), per_row)


def image_buffers(conv: ConvProblem, phase: Phase, lanes: int) -> tuple[PolyphaseBuffer, PolyphaseBuffer]:
    """The layouts of the input and the output. Only tiles of one sample need the cells of a phase to be adjacent."""
    input_steps = (phase.y.input_step, phase.x.input_step) if lanes == 1 else (1, 1)
    output_steps = (phase.y.outputs.step, phase.x.outputs.step) if lanes == 1 else (1, 1)
    return (
        phase_buffer(conv.y.in_size, conv.x.in_size, *input_steps),
        phase_buffer(conv.y.out_size, conv.x.out_size, *output_steps),
    )


def _register_tiles(target: Target) -> list[Tile]:
    """The tiles that leave a register for each vector of B and one for A, and use at least half of the registers."""
    registers = target.isa.registers
    tiles = itertools.product(range(2, lib.WINOGRAD_MAX_MR + 1, 2), range(1, lib.WINOGRAD_MAX_NR + 1))
    fitting = [Tile(mr, nr) for mr, nr in tiles if (mr + 1) * nr < registers]
    if limit := target.options.max_tile:
        return [max(tile for tile in fitting if tile.mr <= max(2, limit.mr) and tile.nr <= limit.nr)]
    return [tile for tile in fitting if 2 * tile.mr * tile.nr >= registers or tile.mr == lib.WINOGRAD_MAX_MR]


def _arithmetic(target: Target, may_round: bool) -> Arithmetic:
    """Balanced panels if they hold int16 or are forced, and otherwise plain floats.

    Winograd's sums are too short for the fast inner product on floats to repay the balancing, and it loses on a core
    that another thread shares.
    """
    balanced = balanced_arithmetic(target, may_round)
    return balanced if balanced and (balanced.panels == lib.PANELS_INT16 or target.options.balanced_panels) else PLAIN


def _micro_kernels(target: Target, arithmetic: Arithmetic) -> list[tuple[Tile, Arithmetic]]:
    """The tiles that are tried, each with its arithmetic. With balanced panels, NR may span several register tiles."""
    plain, (mr, nr) = [(tile, PLAIN) for tile in _register_tiles(target)], target.isa.panel_tile
    if not arithmetic.is_balanced:
        return plain
    balanced = [(Tile(mr, vectors), arithmetic) for vectors in range(nr, lib.WINOGRAD_MAX_NR + 1, nr)]
    return balanced if target.options.balanced_panels else plain + balanced


def _pieces(count: int, size: int) -> list[tuple[int, int]]:
    """`count` items cut into pieces of `size`, as pairs of a size and the number of pieces that have it."""
    return [(piece, times) for piece, times in ((size, count // size), (count % size, 1)) if piece and times]


@functools.lru_cache(4096)
def _gemm_cycles(target: Target, tile: Tile, m: int, n: int, k: int, arithmetic: Arithmetic = PLAIN) -> float:
    """The time for one point's GEMM, whose operands come from L2."""
    if arithmetic.is_balanced:
        return balanced_product_cycles(target, arithmetic, m, n, k)
    machine, cycles = target.machine, 0.0
    for (rows, row_tiles), (nr, column_tiles) in itertools.product(_pieces(m, tile.mr), _pieces(n, tile.nr)):
        mr = round_up(rows, 2)
        bound = max(mr * nr / machine.fmas_per_cycle, machine.fma_latency_cycles, (mr + nr) / machine.loads_per_cycle)
        per_k_step = bound + machine.winograd_cycles_per_loaded_vector * (nr + mr / target.simd_width)
        fixed = machine.tile_cycles + mr * nr * machine.accumulator_cycles
        cycles += row_tiles * column_tiles * (k * per_k_step + fixed)
    return cycles


def _data_transform_cycles(machine: Machine, form: Form, lanes: int) -> float:
    """The time to transform one channel of a tile vector, in either direction."""
    return form.points * (machine.winograd_cycles_per_point if lanes > 1 else machine.winograd_strip_cycles_per_point)


def _equal_slices(channels: int, limit: float, multiple: int) -> int:
    """The size of the fewest equal slices of at most `limit` channels.

    All slices but the last are a multiple of `multiple`, even if that exceeds the limit.
    """
    slices = ceil_div(channels, max(multiple, int(limit) // multiple * multiple))
    return min(channels, round_up(ceil_div(channels, slices), multiple))


def _filter_cycles(
    machine: Machine, taps: int, form: Form, filters: FilterTransform, groups: int, balancing: float, far_share: float
) -> float:
    """The time to transform one vector of filters and bring it to so many `groups` of tiles.

    `balancing` is the extra cycles at each point with balanced panels. `far_share` is the words that go to and come
    from beyond L2, relative to the vector in floats: 0 if the filters stay in L2, and a half in int16.
    """
    transposition = ceil_div(taps, _TAPS_PER_TRANSPOSITION) * machine.winograd_filter_cycles
    transform = transposition + form.points * (machine.winograd_filter_cycles_per_point + balancing)
    if filters is FilterTransform.FUSED:
        return groups * transform
    reading = far_share * groups * form.points * machine.winograd_far_read_cycles
    writing = far_share * form.points * machine.winograd_far_write_cycles
    return reading if filters is FilterTransform.AHEAD else transform + writing + reading


def _convolution_plan(
    target: Target,
    conv: ConvProblem,
    lanes: int,
    form: Form,
    phases: list[Phase],
    tile: Tile,
    arithmetic: Arithmetic,
    filters: FilterTransform,
) -> WinogradPlan:
    """The plan for a gather or a scatter, in the given form and register tile.

    Input channels are sliced so that their transformed tiles fit L2, and outputs to bound the filters' memory.
    """
    machine, width, points = target.machine, target.simd_width, form.points
    l2_words = machine.l2_words * machine.winograd_l2_fraction
    fused_words = tile.mr if filters is FilterTransform.FUSED else 0
    fitting = l2_words / (points * (tile.nr * width + fused_words))
    inputs, outputs = _equal_slices(conv.inputs, min(fitting, _MAX_SUMMED_CHANNELS), width), conv.outputs
    if filters is FilterTransform.PER_BLOCK:
        outputs = _equal_slices(outputs, machine.winograd_filter_bytes / WORD_BYTES / (points * inputs), tile.mr)
    input_slices, output_slices = ceil_div(conv.inputs, inputs), ceil_div(conv.outputs, outputs)

    transformed_channels = conv.inputs * output_slices + conv.outputs * input_slices
    filter_vectors, depth = conv.outputs * ceil_div(conv.inputs, width), conv.inputs // input_slices
    far_share = 0 if points * arithmetic.words(inputs) * outputs <= l2_words else arithmetic.words(inputs) / inputs
    filter_balancing = input_slices * balancing_cycles(target, arithmetic, depth, rows=conv.outputs) / filter_vectors
    cycles = 0.0
    for count, times in Counter(phase.tile_vectors for phase in phases).items():
        gemms = points * input_slices * _gemm_cycles(target, tile, conv.outputs, count, depth, arithmetic)
        gemms += points * input_slices * output_slices * balancing_cycles(target, arithmetic, depth, vectors=count)
        transforms = count * transformed_channels * _data_transform_cycles(machine, form, lanes)
        groups = ceil_div(count, tile.nr)
        transforms += filter_vectors * _filter_cycles(
            machine, len(phases[0].taps), form, filters, groups, filter_balancing, far_share
        )
        calls = input_slices * output_slices * (machine.call_cycles + count * machine.winograd_cycles_per_tile)
        cycles += times * (gemms + transforms + calls)
    return WinogradPlan(cycles, form, phases, tile, tile.nr, inputs, outputs, filters, arithmetic)


def _gradient_plan(
    target: Target,
    conv: ConvProblem,
    lanes: int,
    form: Form,
    phases: list[Phase],
    tile: Tile,
    arithmetic: Arithmetic,
    group: int,
) -> WinogradPlan:
    """The plan for a weight gradient, in the given form, register tile and size of a group.

    Output channels are sliced so that their transformed tiles fit L2. Each slice transforms the inputs again.
    """
    machine, width, points = target.machine, target.simd_width, form.points
    fitting = machine.l2_words * machine.winograd_l2_fraction / (points * group * width)
    if arithmetic.is_balanced:  # one vector of channels is staged in floats
        fitting = (fitting - width) * width / arithmetic.words(width)
    outputs = _equal_slices(conv.outputs, fitting, tile.nr * width)
    slices, vectors = ceil_div(conv.outputs, outputs), ceil_div(conv.outputs, width)
    transformed_channels = conv.inputs * slices + vectors * width * machine.winograd_transposition_slowdown
    per_tile = transformed_channels * _data_transform_cycles(machine, form, lanes)
    per_tile += slices * machine.winograd_cycles_per_tile
    if outputs > fitting:  # even the narrowest slice overflows L2
        per_tile += points * vectors * width * machine.winograd_far_write_cycles
    per_group = points * conv.inputs * vectors * machine.winograd_filter_cycles_per_point
    cycles = len(phases) * slices * machine.call_cycles
    for count, times in Counter(phase.tile_vectors for phase in phases).items():
        for size, groups in _pieces(count, group):
            gemms = points * _gemm_cycles(target, tile, conv.inputs, vectors, size * width, arithmetic)
            gemms += points * balancing_cycles(
                target, arithmetic, size * width, rows=conv.inputs * slices, vectors=vectors
            )
            cycles += times * groups * (gemms + per_group + size * per_tile)
    return WinogradPlan(cycles, form, phases, tile, group, conv.inputs, outputs, arithmetic=arithmetic)


def _nchwc_plan(target: Target, conv: ConvProblem, form: Form, phases: list[Phase], tile: Tile) -> WinogradPlan:
    """The plan for NCHWc layout. It has no slices, and each group of MR tiles reads all the transformed filters."""
    machine, width = target.machine, target.simd_width
    input_blocks, output_blocks = ceil_div(conv.inputs, width), ceil_div(conv.outputs, width)
    tile = Tile(min(tile.mr, round_up(phases[0].tile_vectors, 2)), min(tile.nr, output_blocks))
    filter_vectors = form.points * conv.inputs * output_blocks
    fits_l2 = len(phases) * filter_vectors * width <= machine.l2_words * machine.winograd_l2_fraction
    per_tile = (input_blocks + output_blocks) * _data_transform_cycles(machine, form, width)
    per_tile += machine.winograd_nchwc_cycles_per_tile
    cycles = len(phases) * machine.call_cycles
    for count, times in Counter(phase.tile_vectors for phase in phases).items():
        gemms = form.points * _gemm_cycles(target, tile, count, output_blocks, conv.inputs)
        reading = 0 if fits_l2 else ceil_div(count, tile.mr) * filter_vectors * machine.winograd_nchwc_far_read_cycles
        cycles += times * (gemms + reading + count * per_tile)
    return WinogradPlan(cycles, form, phases, tile, tile.mr, conv.inputs, conv.outputs, FilterTransform.AHEAD)


def _to_beat(target: Target, conv: ConvProblem, direct_cycles: float) -> float:
    """The time below which a plan is chosen. Direct kernels skip taps in the padding, which their estimates count."""
    if target.options.winograd_tile is not None:
        return math.inf
    return direct_cycles * conv.y.inside_fraction() * conv.x.inside_fraction() / target.machine.min_winograd_speedup


def _fastest(
    target: Target,
    conv: ConvProblem,
    lanes: int,
    direct_cycles: float,
    may_round: bool,
    plan: _Planner[_T],
    variants: Sequence[_T],
) -> WinogradPlan | None:
    """The fastest plan of any form, register tile and variant, if it is forced or beats the direct kernel."""
    forms, machine = list(_forms(target, conv, lanes)), target.machine
    best, best_cycles = None, _to_beat(target, conv, direct_cycles) if forms else 0
    arithmetic = _arithmetic(target, may_round)
    for form, phases in forms:
        products = form.points * conv.inputs * conv.outputs / machine.fmas_per_cycle / arithmetic.speedup(target)
        transforms = (conv.inputs + conv.outputs) * _data_transform_cycles(machine, form, lanes)
        if sum(phase.tile_vectors for phase in phases) * (products + transforms) >= best_cycles:
            continue  # this lower bound spares most of the search
        x, y = image_buffers(conv, phases[0], lanes)
        copies = conv.inputs * x.channel_cycles(target) + conv.outputs * y.channel_cycles(target)
        for micro_kernel, variant in itertools.product(_micro_kernels(target, arithmetic), variants):
            candidate = plan(target, conv, lanes, form, phases, *micro_kernel, variant)
            if (cycles := candidate.cycles + copies) < best_cycles:
                best, best_cycles = candidate._replace(cycles=cycles), cycles
    return best


@functools.lru_cache(_CACHED_PLANS)
def plan_convolution(
    target: Target,
    conv: ConvProblem,
    lanes: int,
    direct_cycles: float,
    may_keep_filters: bool,
    may_round: bool = False,
) -> WinogradPlan | None:
    """The plan for a gather or a scatter. `may_keep_filters` allows their transform in the setup stage.

    `may_round` allows panels of int16 (arithmetic.py).
    """
    stored = FilterTransform.AHEAD if may_keep_filters else FilterTransform.PER_BLOCK
    return _fastest(target, conv, lanes, direct_cycles, may_round, _convolution_plan, (stored, FilterTransform.FUSED))


@functools.lru_cache(_CACHED_PLANS)
def plan_nchwc_convolution(target: Target, conv: ConvProblem, direct_cycles: float) -> WinogradPlan | None:
    """The plan for a gather or a scatter of one sample in NCHWc layout, whose filters the setup stage transforms."""
    forms = _forms(target, conv, target.simd_width) if conv.inputs <= _MAX_SUMMED_CHANNELS else ()
    plans = [_nchwc_plan(target, conv, *form, tile) for form in forms for tile in _register_tiles(target)]
    best = min(plans, key=lambda plan: plan.cycles, default=None)
    return best if best and best.cycles < _to_beat(target, conv, direct_cycles) else None


@functools.lru_cache(_CACHED_PLANS)
def plan_gradient(target: Target, conv: ConvProblem, lanes: int, direct_cycles: float) -> WinogradPlan | None:
    """The plan for a weight gradient."""
    depths = _FLAT_GRADIENT_DEPTHS if conv.y.kernel == 1 else _GRADIENT_DEPTHS
    groups = [min(depth // target.simd_width, lib.WINOGRAD_MAX_GROUP) for depth in depths]
    return _fastest(target, conv, lanes, direct_cycles, may_round=True, plan=_gradient_plan, variants=groups)
