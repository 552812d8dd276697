"""The weight gradient as an indirect GEMM, whose K runs over samples and cells.

Input: a `weight_gradient` node, whose operands are the wide and the narrow side, and its `ConvProblem`.
Output: GEMM calls that add each block to partial sums, and calls in the next stage that add those and unpack them.
Invariant: each weight of a partial sum has one writer at a time, and the partial sums are added in a fixed order.
Method: split-K, with a partial sum for each thread group, or for each thread if the threads divide the image.

There are two vectorizations. With *dot products*, both sides are vectors of samples or pixels, whose lanes are summed
at the end. With *outer products*, one side is packed with its channels across the lanes, which costs a transposition
but loads far less. A dense layer with more weights than the batch has values needs no partial sums: all threads share
one GEMM over all blocks, in the next stage. Where Winograd's algorithm is faster, winograd.py adds the blocks instead.
In mixed precision, outer products may take pairs of samples (bfloat16.py). Large dense layers go to packed_gemm.py.
"""

import copy
import functools
from collections.abc import Sequence
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import BufferRef
from tinynet.backends.cpu.conv import bfloat16, gemv, packed_gemm
from tinynet.backends.cpu.conv.gradient_choice import choose_vectorization, goes_by_tap, nchwc_gradient_cycles
from tinynet.backends.cpu.conv.igemm import GemmCall, channels_per_pass, operand_fields
from tinynet.backends.cpu.conv.indirection import WHOLE, IndirectionBlock, Interval, direct_blocks, outer_sum, strided
from tinynet.backends.cpu.conv.neighbours import NO_NEIGHBOURS, Activation, Neighbours
from tinynet.backends.cpu.conv.partial_sums import PartialSums
from tinynet.backends.cpu.conv.polyphase import PolyphasePlan
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.winograd import emit_winograd_gradient
from tinynet.backends.cpu.conv.winograd_plan import WinogradPlan
from tinynet.backends.cpu.kernels.elementwise import emit_reduce_partials
from tinynet.backends.cpu.kernels.packing import Packing
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.plan_builder import PlanBuilder
from tinynet.ir.tensor import Array, Tensor

_WHOLE_BATCH_K_PER_PASS = 128  # samples, in a GEMM over all blocks
_UNREUSED_K_PER_TASK = 512  # when there is a single M tile, so that no panel of B is read twice
_MIN_VECTORS_PER_PIECE = 64  # of one channel; a tile's sums are loaded and stored for each piece
_FEW_CHANNEL_BLOCKS = 4  # too few for the threads to divide


class _Task(NamedTuple):
    """The M and K tables of one GEMM of outer products. All the GEMMs of a call share the N table."""

    m_table: Array
    k_table: Array
    interval: Interval = WHOLE


class _Gradient(NamedTuple):
    """Where the GEMMs leave a gradient."""

    start: BufferRef
    words: int
    partials_per_group: int  # 0 if it is already complete
    packing: Packing | None  # if it is not laid out like the weights

    @classmethod
    def of(cls, sums: PartialSums, packing: Packing | None) -> "_Gradient":
        return cls(sums.start, sums.words, sums.per_group, packing)


def _largest_first(blocks: list[IndirectionBlock]) -> list[IndirectionBlock]:
    """The blocks with the most taps first, so that the first task is the likeliest to write every weight."""
    return sorted(blocks, key=lambda block: (-len(block.taps), -len(block.positions)))


def _first_covers_all_weights(conv: ConvProblem, blocks: list[IndirectionBlock]) -> bool:
    return conv.connections is None and len(blocks[0].taps) == conv.taps


def _image_pieces(builder: PlanBuilder, conv: ConvProblem) -> float:
    """Into how many pieces a direct GEMM's K may be cut. Convolution groups need no partial sums, so they go first."""
    if conv.groups > 1 and builder.group_size == 1:
        return 1
    return conv.output_cells * builder.lanes / builder.simd_width / _MIN_VECTORS_PER_PIECE


def _with_dot_products(
    builder: PlanBuilder, conv: ConvProblem, wide: TensorView, narrow: TensorView, start: BufferRef, cycles: float
) -> _Gradient:
    """M is the narrow channels, N the wide channels times the taps, and K the vectors of samples or pixels."""
    words = conv.groups * conv.weights_per_group
    sums = PartialSums(builder, conv, start, words, cycles, image_pieces=_image_pieces(builder, conv))
    if builder.lanes > 1:
        blocks, across_lanes = conv.sample_blocks(builder.lanes, builder.simd_width), "samples"
    else:
        polyphase = PolyphasePlan(conv, builder.simd_width, disjoint=True)
        wide, narrow = polyphase.input.split(builder, wide), polyphase.output.split(builder, narrow)
        blocks, across_lanes = polyphase.blocks(), "pixels"
    blocks, channel_sets = _largest_first(blocks), conv.channel_sets()
    # The N table differs from block to block, so threads may divide it only if there is one block.
    split_n = len(blocks) == 1 and conv.inputs * conv.taps > conv.outputs
    call = sums.new_call(lib.UKERNEL_DOT, lib.SPLIT_N if split_n else lib.SPLIT_M, across_lanes)
    init = sums.initialize(_first_covers_all_weights(conv, blocks))
    for number, (outputs, inputs) in enumerate(channel_sets):
        m_table = strided(outputs, narrow.stride, conv.weight_out_stride, 0)
        input_channels = strided(inputs, wide.stride, conv.weight_in_stride, 0)
        tile = call.choose_tile(len(outputs), max(1, len(inputs) * len(blocks[0].taps)), len(blocks[0].positions)).tile
        fitting_l1 = builder.machine.l1_panel_words // (tile.nr * builder.simd_width)
        max_k = fitting_l1 if len(outputs) > tile.mr else _UNREUSED_K_PER_TASK
        set_interval = number / len(channel_sets), (number + 1) / len(channel_sets)
        # Each N tile reads a task's whole panel of A, so M is cut into parts whose panels fit the L2 cache.
        panel_words = len(outputs) * min(max_k, len(blocks[0].positions)) * builder.simd_width
        parts = ceil_div(panel_words, builder.machine.l2_panel_words * builder.group_size)
        rows = round_up(ceil_div(len(outputs), parts), tile.mr)
        for block in blocks:
            n_table, k_table = outer_sum(input_channels, block.tap_table()), block.positions[:, ::-1]
            interval = block.interval if sums.split_k else set_interval
            for first in range(0, len(outputs), rows):
                m_part = m_table[first : first + rows]
                call.add(m_part, n_table, k_table, init, max_k=max_k, tile=tile, interval=interval)
            init = lib.INIT_RESULT
    sums.emit(call, narrow.start, conv.outputs * narrow.stride, wide.start, conv.inputs * wide.stride)
    return _Gradient.of(sums, None)


def _outer_product_ukernel(builder: PlanBuilder, a: TensorView) -> int:
    """The scalars are pairs of bfloat16 if a cell has fewer words than the block has samples."""
    return builder.target.bfloat16_ukernel if a.lanes < builder.lanes else int(lib.UKERNEL_BROADCAST)


def _panel_words(sums: PartialSums) -> int:
    """The words of B in one pass over K.

    Each pass reads and writes all the sums. If they do not stay in L2, that costs more than reading B from there.
    """
    machine = sums.builder.machine
    return machine.l1_panel_words if sums.words <= machine.l2_words else machine.l2_panel_words


def _emit_dense_outer_products(
    sums: PartialSums, a: TensorView, b: BufferRef, b_packing: Packing, n_table: Array, task: _Task
) -> None:
    """The outer products of a dense layer. On floats, K ends at the last sample, so empty lanes cost nothing."""
    builder, width = sums.builder, sums.builder.simd_width
    call = sums.new_call(_outer_product_ukernel(builder, a), lib.SPLIT_M, "channels")
    tile = call.choose_tile(len(task.m_table), len(n_table), a.lanes).tile
    depth = channels_per_pass(_panel_words(sums), a.lanes, tile.nr * width)
    call.add(
        task.m_table, n_table, task.k_table[:depth], sums.initialize(first_task_covers=True), depth=depth, tile=tile
    )
    total_depth = lib.DEPTH_OF_BLOCK if a.lanes == builder.lanes else a.lanes
    passes = {"depth": total_depth, "pass_depth": depth, "a_pass": depth, "b_pass": depth * width}
    sums.emit(call, a.start, a.words // b_packing.groups, b, b_packing.group_words, ceil_div(a.lanes, depth), **passes)


def _emit_outer_products(
    sums: PartialSums,
    a: TensorView,
    b: BufferRef,
    b_packing: Packing,
    n_table: Array,
    tasks: list[_Task],
    first_tasks: int,
) -> None:
    """Multiply the scalars of `a` by the packed vectors of `b`. The first `first_tasks` write every weight once."""
    # The M table differs from task to task, so threads may divide it only if there is one task.
    call = sums.new_call(
        _outer_product_ukernel(sums.builder, a), lib.SPLIT_M if len(tasks) == 1 else lib.SPLIT_N, "channels"
    )
    init = sums.initialize(first_tasks > 0)
    tile = call.choose_tile(max(1, len(tasks[0].m_table)), len(n_table), len(tasks[0].k_table)).tile
    max_k = _panel_words(sums) // (tile.nr * sums.builder.simd_width)
    for number, (m_table, k_table, interval) in enumerate(tasks):
        init = init if number < first_tasks else lib.INIT_RESULT
        call.add(m_table, n_table, k_table, init, max_k=max_k, tile=tile, interval=interval if sums.split_k else WHOLE)
    sums.emit(call, a.start, a.words // b_packing.groups, b, b_packing.group_words)


def _emit_whole_batch_gemm(
    builder: PlanBuilder, a: TensorView, b: BufferRef, c: BufferRef, task: _Task, n_table: Array
) -> None:
    """One GEMM in the next stage, whose passes over K take the blocks of the batch."""
    batched_stage, builder.stage = builder.stage, builder.stage.next()
    a_block_words, b_block_words = a.start.buffer.size, b.buffer.size
    depth = max(1, min(builder.blocks, _WHOLE_BATCH_K_PER_PASS // a.lanes))
    call = GemmCall(builder, _outer_product_ukernel(builder, a), lib.SPLIT_M, "channels")
    k_table = outer_sum(strided(depth, a_block_words, b_block_words), task.k_table)
    call.add(task.m_table, n_table, k_table, lib.INIT_ZERO, depth=depth)
    passes = {
        "depth": lib.DEPTH_OF_STEP,
        "pass_depth": depth,
        "a_pass": depth * a_block_words,
        "b_pass": depth * b_block_words,
    }
    call.emit(operand_fields(builder, a.start, b, c) | passes, passes=builder.blocks / depth)
    builder.stage = batched_stage


def _image_packing(builder: PlanBuilder, groups: int, x: TensorView, words_per_cell: int) -> Packing:
    """`x` with its channels across the lanes. A cell with fewer words than lanes holds pairs of bfloat16."""
    channels, per_word = x.channels // groups, x.lanes // words_per_cell
    image = [(x.cells * words_per_cell, per_word)]
    return Packing(groups, channels * x.stride, channels, x.stride, image, builder.simd_width, int(per_word > 1))


def _dense_with_outer_products(
    builder: PlanBuilder, conv: ConvProblem, wide: TensorView, narrow: TensorView, start: BufferRef, cycles: float
) -> _Gradient:
    """M is the outputs, N the blocks of inputs, and K the samples. The weights already have that layout."""
    width, lanes = builder.simd_width, builder.lanes
    wide_packing = _image_packing(builder, conv.groups, wide, narrow.lanes)
    if conv.inputs % width == 0:
        packing, words = None, conv.groups * conv.weights_per_group
        m_stride, n_stride = conv.inputs, width
    else:  # a row's last vector would run into the next row, so the sum goes to a padded buffer
        packing = Packing(conv.groups, conv.weights_per_group, conv.inputs, 1, [(conv.outputs, conv.inputs)], width)
        words, m_stride, n_stride = packing.words, width, packing.channel_block_words
        start = builder.allocate(words, batched=False)
    task = _Task(strided(conv.outputs, narrow.stride, m_stride, 0), strided(narrow.lanes, 1, width))
    n_table = strided(wide_packing.channel_blocks, wide_packing.channel_block_words, n_stride, 0)

    kept_words = (conv.inputs + conv.outputs) * lanes * builder.blocks
    weights_dominate = conv.weights_per_group > kept_words
    weights_dominate |= lanes == 1 and gemv.spans_batch(builder.machine, conv, kept_words)
    if weights_dominate and builder.blocks > 1 and conv.groups == 1 and not narrow.start.buffer.private:
        is_packed = lanes == 1 and not wide.start.buffer.private  # one sample has its inputs side by side already
        packed = wide.start if is_packed else wide_packing.pack(builder, wide.start, builder.stage)
        _emit_whole_batch_gemm(builder, narrow, packed, start, task, n_table)
        return _Gradient(start, words, 0, packing)
    sums = PartialSums(builder, conv, start, words, cycles)
    packed = wide_packing.pack(builder, wide.start, builder.stage, private=conv.groups == 1)
    _emit_dense_outer_products(sums, narrow, packed, wide_packing, n_table, task)
    return _Gradient.of(sums, packing)


def _filter_packing(conv: ConvProblem, simd_width: int) -> Packing:
    """The weights with the narrow channels across the lanes."""
    filters = [(conv.inputs * conv.taps, 1)]
    return Packing(conv.groups, conv.weights_per_group, conv.outputs, conv.weight_out_stride, filters, simd_width)


def _with_winograd(
    builder: PlanBuilder,
    conv: ConvProblem,
    wide: TensorView,
    narrow: TensorView,
    plan: WinogradPlan,
    activations: Sequence[Activation | None],
) -> _Gradient:
    """The gradient by Winograd's algorithm, whose sums have the narrow channels across the lanes."""
    packing = _filter_packing(conv, builder.simd_width)
    start, tile_groups = builder.allocate(packing.words, batched=False), plan.phases[0].tile_vectors / plan.group
    sums = PartialSums(builder, conv, start, packing.words, plan.cycles, image_pieces=tile_groups)
    emit_winograd_gradient(conv, wide, narrow, plan, sums, packing, activations)
    return _Gradient.of(sums, packing)


def _conv_with_outer_products(
    builder: PlanBuilder, conv: ConvProblem, wide: TensorView, narrow: TensorView, cycles: float, nchwc: bool = False
) -> _Gradient:
    """M is the wide channels times the taps, N the blocks of narrow channels, and K the cells times the samples.

    With `nchwc`, the narrow side is packed already, and the lanes of the wide side hold channels, if it has several.
    """
    width = builder.simd_width
    k_per_cell, channels_per_cell = (1, wide.lanes) if nchwc else (wide.lanes, 1)  # the words in a cell of `wide`
    packing = _filter_packing(conv, width)
    plain_narrow = narrow._replace(channels=conv.outputs, lanes=1) if nchwc else narrow
    narrow_packing = _image_packing(builder, conv.groups, plain_narrow, k_per_cell)
    within_cell = strided(k_per_cell, 1, width)
    list_blocks = functools.partial(direct_blocks, conv.y, conv.x, wide.lanes, k_per_cell * width, within_cell)
    blocks = list_blocks(by_tap=True) if goes_by_tap(builder.target, conv, k_per_cell) else []
    first_tasks = len(blocks)
    if sum(len(block.taps) for block in blocks) < conv.taps:  # not by tap, or some tap meets only padding
        blocks = _largest_first(list_blocks())
        first_tasks = int(_first_covers_all_weights(conv, blocks))

    def m_table(block: IndirectionBlock) -> Array:
        """Channels that share a cache line are neighbours, so that a tile reads few lines."""
        filter_words, count = conv.taps * width, ceil_div(conv.inputs, channels_per_cell)
        channel_blocks = strided(count, wide.stride, channels_per_cell * filter_words, 0)
        table = outer_sum(channel_blocks, block.tap_table(width), strided(channels_per_cell, 1, filter_words, 0))
        return table[table[:, 1] < conv.inputs * filter_words]  # without the lanes past the last channel

    tasks = [_Task(m_table(block), block.positions, block.interval) for block in blocks]
    n_table = strided(narrow_packing.channel_blocks, narrow_packing.channel_block_words, packing.channel_block_words, 0)

    start = builder.allocate(packing.words, batched=False)
    divisible = len(tasks) == 1 or conv.groups > 1 or narrow_packing.channel_blocks > _FEW_CHANNEL_BLOCKS
    pieces = _image_pieces(builder, conv)
    sums = PartialSums(builder, conv, start, packing.words, cycles, divisible=divisible, image_pieces=pieces)
    packed = narrow.start if nchwc else narrow_packing.pack(builder, narrow.start, builder.stage)
    _emit_outer_products(sums, wide, packed, narrow_packing, n_table, tasks, first_tasks)
    return _Gradient.of(sums, packing)


def emit_weight_gradient(
    layout: Layout,
    node: Tensor,
    conv: ConvProblem,
    unchecked: set[Tensor],
    may_defer: bool = False,
    neighbours: Neighbours = NO_NEIGHBOURS,
) -> packed_gemm.PackedProduct | None:
    """Compute a weight gradient, which is ready in the next stage.

    If it is in `unchecked` and needs no unpacking, it is checked while its partial sums are added, and leaves that set.
    With `may_defer`, a packed GEMM over all blocks is not computed here. Its packed operands are checked and returned,
    and the caller must fuse their product with the weights' update.
    """
    builder, start = layout.builder, layout.start(node)
    wide, narrow = (layout.view(neighbours.source(x)) for x in node.inputs)
    cycles, outer_products, winograd, in_bfloat16, packed = choose_vectorization(builder.target, conv, builder.lanes)
    if packed:
        product = packed_gemm.pack_gradient(builder, wide, narrow, packed)
        if may_defer and product.summed_blocks:
            if node in unchecked:
                packed_gemm.emit_bound_check(builder, product)
                unchecked.remove(node)
            return product
        gradient = _Gradient(start, node.size, packed_gemm.emit_gradient(builder, conv, product, start), None)
    elif winograd:
        activations = [neighbours.activation(layout, x) for x in node.inputs]
        gradient = _with_winograd(builder, conv, wide, narrow, winograd, activations)
    elif not outer_products:
        gradient = _with_dot_products(builder, conv, wide, narrow, start, cycles)
    elif conv.is_matrix:
        narrow = bfloat16.pair_samples(builder, narrow) if in_bfloat16 else narrow
        gradient = _dense_with_outer_products(builder, conv, wide, narrow, start, cycles)
    else:
        wide = bfloat16.pair_samples(builder, wide) if in_bfloat16 else wide
        gradient = _conv_with_outer_products(builder, conv, wide, narrow, cycles)
    _finish(layout, node, gradient, unchecked)
    return None


def _finish(layout: Layout, node: Tensor, gradient: _Gradient, unchecked: set[Tensor]) -> None:
    """Add a gradient's partial sums, and unpack or check it, in the next stage."""
    total, words, partials_per_group, packing = gradient
    builder, start, next_stage = layout.builder, layout.start(node), layout.builder.stage.next()
    check = node in unchecked and packing is None  # the padding lanes of a packed sum may hold anything
    emit_reduce_partials(builder, total, words, partials_per_group, check_finite=check, stage=next_stage)
    if packing is None:
        unchecked.discard(node)
    else:
        packing.unpack(builder, total, start, next_stage)


def _depthwise_in_nchwc(
    builder: PlanBuilder, conv: ConvProblem, wide: TensorView, narrow: TensorView, cycles: float
) -> _Gradient:
    """Each channel block is a group, whose lanes multiply separately. N is the taps, and K the cells."""
    width = builder.simd_width
    packing = Packing(1, 0, conv.groups, conv.taps, [(conv.taps, 1)], width)
    by_blocks = copy.copy(conv)
    by_blocks.groups, by_blocks.inputs, by_blocks.outputs = packing.channel_blocks, width, width
    sums = PartialSums(builder, by_blocks, builder.allocate(packing.words, batched=False), packing.words, cycles)
    call = sums.new_call(lib.UKERNEL_LANEWISE, lib.SPLIT_GROUPS, "channels")
    blocks = _largest_first(conv.sample_blocks(width, width))
    init = sums.initialize(_first_covers_all_weights(conv, blocks))
    for block in blocks:
        call.add(strided(1, 0, 0, 0), block.tap_table(width), block.positions[:, ::-1], init, interval=block.interval)
        init = lib.INIT_RESULT
    sums.emit(call, narrow.start, narrow.stride, wide.start, wide.stride)
    return _Gradient.of(sums, packing)


def emit_nchwc_gradient(
    layout: Layout, node: Tensor, conv: ConvProblem, wide: TensorView, narrow: TensorView, unchecked: set[Tensor]
) -> None:
    """As `emit_weight_gradient`, on one sample in NCHWc layout. Without groups, the wide side may also be plain."""
    cycles = nchwc_gradient_cycles(layout.builder.target, conv)
    assert cycles is not None
    emit = _depthwise_in_nchwc if conv.groups > 1 else functools.partial(_conv_with_outer_products, nchwc=True)
    _finish(layout, node, emit(layout.builder, conv, wide, narrow, cycles), unchecked)
