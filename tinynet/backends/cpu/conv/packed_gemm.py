"""Training large dense layers with a packed GEMM.

Input: the operands of a dense layer, its input gradient or its weight gradient, in blocks of several samples.
Output: calls that pack both operands into balanced panels (arithmetic.py), and one that multiplies them.
Invariant: a gradient that is fused with its update is proved finite in a stage before the commit stage.
Method: GotoBLAS. Weights are packed once a step. If they outnumber the batch's values, their gradient is one GEMM over
all blocks, and if only the optimizer reads it, that GEMM moves to the commit stage. Each strip is then used while it is
in L1, and the optimizer's state is prefetched during the multiplications. The gradient is never stored, so the check
for NaN looks at the scales of its operands, which bound it.
"""

from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import BufferRef, Stage
from tinynet.backends.cpu.conv.arithmetic import Arithmetic, balanced_arithmetic, balancing_cycles, product_cycles
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.partial_sums import PartialSums
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.kernels.bytecode import Bytecode
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.kernels.elementwise import strip_call
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder
from tinynet.ir.tensor import Tensor
from tinynet.passes.fusion import FusedKernel

_MIN_TILES_PER_BLOCK = 2  # of B in L2, or else each panel of A is read from beyond it too often
_PACKING_ACCESSES = 2  # times that packing moves each weight beyond L2, more than an unpacked GEMM does


class PackedChoice(NamedTuple):
    cycles: float  # for one block
    arithmetic: Arithmetic


class _Lines(NamedTuple):
    """The rows of A or the columns of B, before they are packed."""

    start: BufferRef
    number: int
    depth: int
    line_stride: int
    depth_stride: int


class _Panels(NamedTuple):
    """A packed matrix."""

    start: BufferRef
    lines: int
    layout: Fields  # a PanelLayout of plan.h

    def of_all_blocks(self) -> "_Panels":
        """As an unbatched stage sees it, with a segment for each block."""
        return self._replace(layout=self.layout | {"segment_stride": self.start.buffer.size})


class PackedProduct(NamedTuple):
    """A product whose operands have been packed."""

    a: _Panels
    b: _Panels
    depth: int
    segment_depth: int
    arithmetic: Arithmetic
    over_blocks: bool = False  # whether the segments are the blocks of the step, of which the last may be missing


def _segment_depth(depth: int, simd_width: int) -> int:
    """The depth of the fewest equal segments. All but the last are whole vectors of words, also in int16."""
    segments = ceil_div(depth, lib.MAX_PANEL_DEPTH)
    return min(depth, round_up(ceil_div(depth, segments), 2 * simd_width))


def _gemm_cycles(target: Target, arithmetic: Arithmetic, m: int, n: int, k: int) -> float:
    """The time to balance both operands and multiply them."""
    depth, vectors = _segment_depth(k, target.simd_width), ceil_div(n, target.simd_width)
    cycles = product_cycles(target, arithmetic, m, vectors, depth)
    return k / depth * (cycles + balancing_cycles(target, arithmetic, depth, rows=m, vectors=vectors))


def _arithmetic(target: Target, conv: ConvProblem, lanes: int, trained: bool) -> Arithmetic | None:
    is_dense = conv.is_matrix and conv.groups == 1 and conv.connections is None
    return balanced_arithmetic(target, trained) if is_dense and lanes % target.simd_width == 0 else None


def _if_faster(target: Target, choice: PackedChoice, other_cycles: float) -> PackedChoice | None:
    is_faster = choice.cycles * target.machine.min_packed_speedup < other_cycles
    return choice if is_faster or target.options.balanced_panels else None


def plan_linear(target: Target, conv: ConvProblem, lanes: int, trained: bool, to_beat: float) -> PackedChoice | None:
    """The choice for a gather or a scatter, if it applies and takes fewer cycles than `to_beat`."""
    if not (arithmetic := _arithmetic(target, conv, lanes, trained)):
        return None
    machine, weights = target.machine, conv.weights_per_group
    cycles = _gemm_cycles(target, arithmetic, conv.outputs, lanes, conv.inputs)
    if weights > machine.l2_words:
        cycles += _PACKING_ACCESSES * arithmetic.words(weights) * machine.far_cycles_per_word
    return _if_faster(target, PackedChoice(cycles, arithmetic), to_beat)


def plan_weight_gradient(target: Target, conv: ConvProblem, lanes: int, to_beat: float) -> PackedChoice | None:
    """The same for a weight gradient."""
    if lanes > lib.MAX_PANEL_DEPTH or not (arithmetic := _arithmetic(target, conv, lanes, trained=True)):
        return None
    cycles = _gemm_cycles(target, arithmetic, conv.outputs, conv.inputs, lanes)
    cycles += copy_cycles(target.machine, conv.inputs * lanes, target.simd_width)  # the transposition
    return _if_faster(target, PackedChoice(cycles, arithmetic), to_beat)


def _pack(builder: PlanBuilder, lines: _Lines, arithmetic: Arithmetic, stage: Stage, *, is_a: bool) -> _Panels:
    target, width = builder.target, builder.simd_width
    depth, lines_per_panel = _segment_depth(lines.depth, width), target.isa.panel_tile.mr if is_a else width
    panel_words = arithmetic.header_vectors * width + lines_per_panel * round_up(arithmetic.words(depth), width)
    panel_stride = ceil_div(lines.depth, depth) * panel_words
    layout = {"panel_words": panel_words, "panel_stride": panel_stride, "segment_stride": panel_words}
    packed = builder.allocate(ceil_div(lines.number, lines_per_panel) * panel_stride, batched=stage.batched)
    fields = {
        "from": builder.read(lines.start),
        "to": builder.write(packed),
        "layout": layout,
        "lines": lines.number,
        "depth": lines.depth,
        "segment_depth": depth,
        "line_stride": lines.line_stride,
        "depth_stride": lines.depth_stride,
        "arithmetic": arithmetic,
        "is_a": is_a,
    }
    cycles = lines.number * lines.depth / width * builder.machine.balancing_cycles_per_vector
    shards = builder.shards(cycles, stage, pieces=lines.number / width)
    builder.call(lib.KERNEL_PACK_PANELS, fields, shards, stage, remark="rows" if is_a else "columns")
    return _Panels(packed, lines.number, layout)


def _pack_both(builder: PlanBuilder, a: _Lines, b: _Lines, arithmetic: Arithmetic, a_stage: Stage) -> PackedProduct:
    rows, columns = (
        _pack(builder, a, arithmetic, a_stage, is_a=True),
        _pack(builder, b, arithmetic, builder.stage, is_a=False),
    )
    return PackedProduct(rows, columns, a.depth, _segment_depth(a.depth, builder.simd_width), arithmetic)


def _cached_tiles(builder: PlanBuilder, arithmetic: Arithmetic, depth: int) -> int:
    """How many register tiles wide a block of B may be."""
    machine, tile_columns = builder.machine, builder.target.isa.panel_tile.nr * builder.simd_width
    return int(machine.l2_words * machine.packed_l2_fraction) // (arithmetic.words(depth) * tile_columns)


def _block_columns(builder: PlanBuilder, product: PackedProduct) -> int:
    """The columns in each of the fewest equal blocks of B that stay in L2."""
    tile_columns = builder.target.isa.panel_tile.nr * builder.simd_width
    tiles = ceil_div(product.b.lines, tile_columns)
    blocks = ceil_div(tiles, max(1, _cached_tiles(builder, product.arithmetic, product.depth)))
    return ceil_div(tiles, blocks) * tile_columns


def _operand_fields(builder: PlanBuilder, product: PackedProduct) -> Fields:
    return {
        "a": builder.read(product.a.start),
        "b": builder.read(product.b.start),
        "a_layout": product.a.layout,
        "b_layout": product.b.layout,
        "m": product.a.lines,
        "n": product.b.lines,
        "depth": lib.DEPTH_OF_STEP if product.over_blocks else product.depth,
        "segment_depth": product.segment_depth,
        "arithmetic": product.arithmetic,
    }


def _emit_product(builder: PlanBuilder, product: PackedProduct, fields: Fields, stage: Stage) -> None:
    """`fields` say where the result goes."""
    m, n, k, n_block = product.a.lines, product.b.lines, product.depth, _block_columns(builder, product)
    words = m * n + (m + n) * product.arithmetic.words(k)
    fields |= _operand_fields(builder, product) | {"n_block": n_block, "prefetches": words > builder.machine.l2_words}
    cycles = product_cycles(builder.target, product.arithmetic, m, ceil_div(n, builder.simd_width), k)
    strips = ceil_div(m, builder.target.isa.panel_tile.mr) * ceil_div(n, n_block)
    remark = f"{product.arithmetic}, M={m} N={n} K={k}" + ", with its update" * ("update" in fields)
    builder.call(lib.KERNEL_PACKED_GEMM, fields, builder.shards(cycles, stage, pieces=strips), stage, remark)


def emit_packed_linear(
    builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, arithmetic: Arithmetic, weight_stage: Stage
) -> None:
    """Compute a gather or a scatter. A is the weights, and B the input."""
    weights = _Lines(operands.weight, conv.outputs, conv.inputs, conv.weight_out_stride, conv.weight_in_stride)
    samples = _Lines(operands.x.start, builder.lanes, conv.inputs, 1, operands.x.stride)
    product = _pack_both(builder, weights, samples, arithmetic, weight_stage)
    fields = {"c": builder.write(operands.y.start), **operands.epilogue.igemm_fields()}
    if operands.vectors:
        fields |= {"bias": builder.read(operands.vectors[0]), "init": lib.INIT_M_BIAS}
    _emit_product(builder, product, fields, builder.stage)


def pack_gradient(builder: PlanBuilder, wide: TensorView, narrow: TensorView, arithmetic: Arithmetic) -> PackedProduct:
    """Pack the operands of a weight gradient, whose K is the samples.

    It becomes a product over all blocks if those take less memory than the partial sums would.
    """
    rows, columns = (_Lines(x.start, x.channels, x.lanes, x.stride, 1) for x in (narrow, wide))
    product, samples = _pack_both(builder, rows, columns, arithmetic, builder.stage), builder.lanes * builder.blocks
    packed_words = (wide.channels + narrow.channels) * arithmetic.words(samples)
    saves_memory = packed_words < wide.channels * narrow.channels * builder.thread_groups
    if not saves_memory or _cached_tiles(builder, arithmetic, samples) < _MIN_TILES_PER_BLOCK:
        return product
    return product._replace(a=product.a.of_all_blocks(), b=product.b.of_all_blocks(), depth=samples, over_blocks=True)


def emit_gradient(builder: PlanBuilder, conv: ConvProblem, product: PackedProduct, start: BufferRef) -> int:
    """Compute a weight gradient at `start`. Returns its partial sums in each thread group, or 0 if it is complete."""
    if product.over_blocks:
        _emit_product(builder, product, {"c": builder.write(start)}, builder.stage.next())
        return 0
    sums = PartialSums(builder, conv, start, conv.weights_per_group, cycles=0)  # shards divide the weights
    _emit_product(builder, product, {"c": sums.write(), "init": sums.initialize(True)}, builder.stage)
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
    update = strip_call(layout, kernel, code, gradient, (rows, columns), product.b.lines)
    _emit_product(builder, product, {"c": builder.scratch(rows * columns), "update": update}, builder.stage)
