"""Large dense layers and their gradients, as a packed GEMM.

Input: the operands of a dense layer, its input gradient or its weight gradient, in blocks of several samples.
Output: calls that pack both operands into balanced panels (arithmetic.py), and one that multiplies them.
Invariant: a gradient that is fused with its update is proved finite in a stage before the commit stage.
Method: the blocking of GotoBLAS. One panel of A times one block of B gives a *strip* of the result.

Weights are packed once a step. If they are large and few blocks use them, the GEMM instead packs them *in passing*, a
few rows at a time, so that no packed copy goes through memory.

If the weights outnumber the batch's values, their gradient is one GEMM over all blocks. If only the optimizer reads
it, the GEMM moves to the commit stage, and each strip goes through the update while it is in L1. The gradient is
then never stored, so the check for NaN looks at the scales of its operands, which bound it.
"""

import math
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import BufferRef, Stage
from tinynet.backends.cpu.conv.arithmetic import (
    Arithmetic,
    balanced_arithmetic,
    balanced_product_cycles,
    balancing_cycles,
)
from tinynet.backends.cpu.conv.neighbours import ClampSums
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.partial_sums import PartialSums
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.kernels.bytecode import Bytecode
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.kernels.elementwise import strip_call
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import DeferredArray, Fields, PlanBuilder
from tinynet.ir.tensor import Tensor
from tinynet.passes.fusion import FusedKernel

_MIN_TILES_PER_BLOCK = 2  # of B in L2, or else each panel of A is read from beyond it too often
_MAX_ROUNDS_PACKING_IN_PASSING = 2  # more blocks for each thread repay a packed copy of the weights beyond L2


class PackedChoice(NamedTuple):
    """How the packed GEMM would compute an op."""

    cycles: float  # for one block
    arithmetic: Arithmetic


class _Lines(NamedTuple):
    """The rows of A or the columns of B, before they are packed."""

    start: BufferRef
    number: int
    depth: int
    line_stride: int
    depth_stride: int
    is_a: bool

    def part(self, first: int, depth: int) -> "_Lines":
        """Up to `depth` entries of each, from `first` on."""
        return self._replace(start=self.start.shifted(first * self.depth_stride), depth=min(depth, self.depth - first))


class _Panels(NamedTuple):
    """A matrix and its packed copy, which is None if the product packs it in passing."""

    lines: _Lines
    start: BufferRef | None
    panel_words: int


class PackedProduct(NamedTuple):
    """A product whose operands have been packed."""

    a: _Panels
    b: _Panels
    arithmetic: Arithmetic
    summed_blocks: int = 0  # if it is summed over the blocks of a step, their largest number

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.a.lines.number, self.b.lines.number, self.a.lines.depth * max(1, self.summed_blocks)


def _pass_depth(depth: int, simd_width: int) -> int:
    """The depth of the fewest equal passes over K. All but the last are whole vectors of words, also in int16."""
    passes = ceil_div(depth, lib.MAX_PANEL_DEPTH)
    return min(depth, round_up(ceil_div(depth, passes), 2 * simd_width))


def _gemm_cycles(target: Target, arithmetic: Arithmetic, m: int, n: int, k: int) -> float:
    """The time to balance both operands and multiply them."""
    depth, vectors = _pass_depth(k, target.simd_width), ceil_div(n, target.simd_width)
    cycles = balanced_product_cycles(target, arithmetic, m, vectors, depth)
    return k / depth * (cycles + balancing_cycles(target, arithmetic, depth, rows=m, vectors=vectors))


def _arithmetic(target: Target, conv: ConvProblem, lanes: int, may_round: bool) -> Arithmetic | None:
    """How the packed GEMM would multiply, or None if it does not suit the op."""
    is_dense = conv.is_matrix and conv.groups == 1 and conv.connections is None
    # In float32, a few vectors of samples save less than it costs to pack weights that could simply stay in L2.
    machine = target.machine
    is_small = lanes < machine.min_packed_vectors * target.simd_width and conv.weights_per_group <= machine.l2_words
    if is_small and not target.mixed and not target.options.balanced_panels:
        return None
    return balanced_arithmetic(target, may_round) if is_dense and lanes % target.simd_width == 0 else None


def _if_faster(target: Target, choice: PackedChoice, other_cycles: float) -> PackedChoice | None:
    """`choice`, if it is clearly faster or the options force balanced panels."""
    is_faster = choice.cycles * target.machine.min_packed_speedup < other_cycles
    return choice if is_faster or target.options.balanced_panels else None


def plan_linear(
    target: Target, conv: ConvProblem, lanes: int, static: bool, may_round: bool, to_beat: float
) -> PackedChoice | None:
    """The choice for a gather or a scatter, if it applies and takes fewer cycles than `to_beat`.

    Weights that are `static` and stay in L2 are best used as they are.
    """
    if static and conv.weights_per_group <= target.machine.l2_words and not target.options.balanced_panels:
        return None
    if not (arithmetic := _arithmetic(target, conv, lanes, may_round)):
        return None
    cycles = _gemm_cycles(target, arithmetic, conv.outputs, lanes, conv.inputs)
    if conv.weight_in_stride > conv.weight_out_stride:  # the transposition
        cycles += copy_cycles(target.machine, conv.weights_per_group, target.simd_width)
    return _if_faster(target, PackedChoice(cycles, arithmetic), to_beat)


def plan_weight_gradient(target: Target, conv: ConvProblem, lanes: int, to_beat: float) -> PackedChoice | None:
    """The choice for a weight gradient, if it applies and takes fewer cycles than `to_beat`."""
    if lanes > lib.MAX_PANEL_DEPTH or not (arithmetic := _arithmetic(target, conv, lanes, may_round=True)):
        return None
    cycles = _gemm_cycles(target, arithmetic, conv.outputs, conv.inputs, lanes)
    cycles += copy_cycles(target.machine, conv.inputs * lanes, target.simd_width)  # the transposition
    return _if_faster(target, PackedChoice(cycles, arithmetic), to_beat)


def _lines_per_panel(builder: PlanBuilder, lines: _Lines) -> int:
    return builder.target.isa.panel_tile.mr if lines.is_a else builder.simd_width


def _unpacked(builder: PlanBuilder, lines: _Lines, arithmetic: Arithmetic) -> _Panels:
    """The panels of a matrix that has no packed copy yet."""
    width = builder.simd_width
    line_words = round_up(arithmetic.words(lines.depth), width)
    return _Panels(lines, None, arithmetic.header_vectors * width + _lines_per_panel(builder, lines) * line_words)


def _packing_fields(builder: PlanBuilder, panels: _Panels, arithmetic: Arithmetic) -> Fields:
    """The PackPanelsArgs of the next call, apart from their target."""
    start, number, depth, line_stride, depth_stride, is_a = panels.lines
    sizes = {"lines": number, "depth": depth, "line_stride": line_stride, "depth_stride": depth_stride}
    return sizes | {
        "from": builder.read(start),
        "panel_words": panels.panel_words,
        "arithmetic": arithmetic,
        "is_a": is_a,
    }


def _pack(builder: PlanBuilder, lines: _Lines, arithmetic: Arithmetic, stage: Stage) -> _Panels:
    """Pack a matrix into balanced panels, in `stage`."""
    panels, vectors = _unpacked(builder, lines, arithmetic), lines.number / builder.simd_width
    words = ceil_div(lines.number, _lines_per_panel(builder, lines)) * panels.panel_words
    packed = builder.allocate(words, batched=stage.batched)
    fields = _packing_fields(builder, panels, arithmetic) | {"to": builder.write(packed)}
    shards = builder.shards(vectors * lines.depth * builder.machine.balancing_cycles_per_vector, stage, pieces=vectors)
    builder.call(lib.KERNEL_PACK_PANELS, fields, shards, stage, remark="rows" if lines.is_a else "columns")
    return panels._replace(start=packed)


def _cached_tiles(builder: PlanBuilder, arithmetic: Arithmetic, depth: int) -> int:
    """How many register tiles wide a block of B may be."""
    machine, tile_columns = builder.machine, builder.target.isa.panel_tile.nr * builder.simd_width
    return int(machine.l2_words * machine.packed_l2_fraction) // (arithmetic.words(depth) * tile_columns)


def _block_columns(builder: PlanBuilder, product: PackedProduct) -> int:
    """The columns in each of the fewest equal blocks of B that stay in L2."""
    tile_columns = builder.target.isa.panel_tile.nr * builder.simd_width
    _, n, k = product.sizes
    tiles = ceil_div(n, tile_columns)
    blocks = ceil_div(tiles, max(1, _cached_tiles(builder, product.arithmetic, k)))
    return ceil_div(tiles, blocks) * tile_columns


def _operand_fields(builder: PlanBuilder, product: PackedProduct) -> Fields:
    """The fields of PackedGemmArgs that describe A and B, for the next call."""
    (m, n, _), arithmetic = product.sizes, product.arithmetic
    fields = {
        "m": m,
        "n": n,
        "depth": product.a.lines.depth,
        "over_blocks": product.summed_blocks > 0,
        "arithmetic": arithmetic,
    }
    for name, panels in ("a", product.a), ("b", product.b):
        if panels.start:
            fields[name] = builder.read(panels.start), panels.panel_words, panels.start.buffer.size
        else:
            count = lib.ROWS_PACKED_IN_PASSING // _lines_per_panel(builder, panels.lines)
            fields[name] = builder.scratch(count * panels.panel_words), panels.panel_words
            fields["unpacked_a"] = DeferredArray("PackPanelsArgs *", _packing_fields(builder, panels, arithmetic))
    return fields


def _emit_product(
    builder: PlanBuilder, product: PackedProduct, fields: Fields, stage: Stage, max_shards: float = math.inf
) -> None:
    """Add the call that multiplies packed operands. `fields` say where the result goes."""
    (m, n, k), n_block = product.sizes, _block_columns(builder, product)
    words = m * n + (m + n) * product.arithmetic.words(k)
    prefetches = words > builder.machine.l2_words or not product.a.start
    fields |= _operand_fields(builder, product) | {"n_block": n_block, "prefetches": prefetches}
    cycles = balanced_product_cycles(builder.target, product.arithmetic, m, ceil_div(n, builder.simd_width), k)
    strips = ceil_div(m, builder.target.isa.panel_tile.mr) * ceil_div(n, n_block)
    remark = f"{product.arithmetic}, M={m} N={n} K={k}"
    remark += "" if product.a.start else ", packs its rows"
    remark += ", with its update" if "update" in fields else ""
    shards = int(min(max_shards, builder.shards(cycles, stage, pieces=strips)))
    builder.call(lib.KERNEL_PACKED_GEMM, fields, shards, stage, remark)


def emit_packed_linear(
    builder: PlanBuilder,
    conv: ConvProblem,
    operands: LinearOperands,
    arithmetic: Arithmetic,
    weight_stage: Stage,
    clamp: ClampSums | None,
) -> None:
    """Compute a gather or a scatter, with a call for each pass over K. A is the weights, and B the input."""
    weight_strides = conv.weight_out_stride, conv.weight_in_stride
    weights = _Lines(operands.weight, conv.outputs, conv.inputs, *weight_strides, is_a=True)
    samples = _Lines(operands.x.start, builder.lanes, conv.inputs, 1, operands.x.stride, is_a=False)
    is_reused = builder.blocks > _MAX_ROUNDS_PACKING_IN_PASSING * builder.thread_groups
    in_passing = conv.weights_per_group > builder.machine.l2_panel_words and not is_reused
    depth = _pass_depth(conv.inputs, builder.simd_width)
    for first in range(0, conv.inputs, depth):
        rows, columns = weights.part(first, depth), samples.part(first, depth)
        a = _unpacked(builder, rows, arithmetic) if in_passing else _pack(builder, rows, arithmetic, weight_stage)
        product = PackedProduct(a, _pack(builder, columns, arithmetic, builder.stage), arithmetic)
        fields: Fields = {"c": builder.write(operands.y.start), "init": lib.INIT_RESULT if first else lib.INIT_ZERO}
        fields["has_weights"] = True
        if operands.vectors and not first:
            fields |= {"bias": builder.read(operands.vectors[0]), "init": lib.INIT_M_BIAS}
        if first + depth >= conv.inputs:
            fields |= operands.epilogue.igemm_fields() | ({"clamp": clamp.fields()} if clamp else {})
        _emit_product(builder, product, fields, builder.stage, clamp.shards if clamp else math.inf)


def pack_gradient(builder: PlanBuilder, wide: TensorView, narrow: TensorView, arithmetic: Arithmetic) -> PackedProduct:
    """Pack the operands of a weight gradient, whose K is the samples.

    It becomes a product over all blocks if those take less memory than the partial sums would.
    """

    def pack(x: TensorView, is_a: bool) -> _Panels:
        return _pack(builder, _Lines(x.start, x.channels, x.lanes, x.stride, 1, is_a), arithmetic, builder.stage)

    rows, columns = pack(narrow, is_a=True), pack(wide, is_a=False)
    samples = builder.lanes * builder.blocks
    packed_words = (wide.channels + narrow.channels) * arithmetic.words(samples)
    saves_memory = packed_words < wide.channels * narrow.channels * builder.thread_groups
    over_blocks = saves_memory and _cached_tiles(builder, arithmetic, samples) >= _MIN_TILES_PER_BLOCK
    return PackedProduct(rows, columns, arithmetic, builder.blocks if over_blocks else 0)


def emit_gradient(builder: PlanBuilder, conv: ConvProblem, product: PackedProduct, start: BufferRef) -> int:
    """Compute a weight gradient at `start`. Returns its partial sums in each thread group, or 0 if it is complete."""
    if product.summed_blocks:
        _emit_product(builder, product, {"c": builder.write(start)}, builder.stage.next())
        return 0
    sums = PartialSums(builder, conv, start, conv.weights_per_group, cycles=0)  # shards divide the weights
    _emit_product(builder, product, {"c": sums.write(), "init": sums.initialize(first_task_covers=True)}, builder.stage)
    return sums.per_group


def emit_bound_check(builder: PlanBuilder, product: PackedProduct) -> None:
    """Fail the step, in the next stage, unless a product over all blocks is sure to be finite."""
    fields = _operand_fields(builder, product)
    builder.call(lib.KERNEL_CHECK_PACKED_GEMM, fields, 1, builder.stage.next(), remark="checks for NaN")


def emit_fused_update(
    layout: Layout, kernel: FusedKernel, code: Bytecode, gradient: Tensor, product: PackedProduct
) -> None:
    """Compute a gradient and the only kernel that reads it, a strip at a time."""
    builder = layout.builder
    rows, columns = builder.target.isa.panel_tile.mr, _block_columns(builder, product)
    update = strip_call(layout, kernel, code, gradient, (rows, columns), product.b.lines.number)
    _emit_product(builder, product, {"c": builder.scratch(rows * columns), "update": update}, builder.stage)
