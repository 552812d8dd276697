"""Gather and scatter (convolution, deconvolution, dense layers and their input gradients) as indirect GEMMs.

Input: a `fused_linear` node, its `ConvProblem` and its `Vectorization`.
Output: a GEMM call, with any copies that its layouts need.
Invariant: every output word is written, and the epilogue is applied only to complete sums.
Method: indirect convolution, in which one micro-kernel serves every layout and only its tables differ.

This module handles samples or pixels across the lanes. There, A is the weights, which stay unpacked, and B the input.
M is the output channels (times the phases), N the vectors of samples or pixels, and K the input channels times the
taps. `emit_linear` hands every other `Strategy` to the module that vectorization.py names for it.
"""

import math

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import CACHE_LINE_WORDS, SETUP_STAGE, Stage
from tinynet.backends.cpu.conv import bfloat16, column_pairs, nchwc
from tinynet.backends.cpu.conv.gemv import emit_gemv
from tinynet.backends.cpu.conv.igemm import (
    MIN_ITEMS_PER_SHARD,
    MIN_TILES_FOR_PASSES,
    GemmCall,
    best_tile,
    bias_fields,
    channels_per_pass,
    operand_fields,
    split_groups_or,
)
from tinynet.backends.cpu.conv.indirection import WHOLE, IndirectionBlock, largest_block, outer_sum, strided
from tinynet.backends.cpu.conv.neighbours import NO_NEIGHBOURS, ClampSums, Neighbours
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.packed_gemm import emit_packed_linear
from tinynet.backends.cpu.conv.polyphase import PolyphasePlan
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.vectorization import Strategy, Vectorization
from tinynet.backends.cpu.conv.winograd import emit_winograd
from tinynet.backends.cpu.conv.winograd_1d import emit_winograd_1d
from tinynet.backends.cpu.fused_ops import epilogue_of, ukernel_of
from tinynet.backends.cpu.isa import Tile
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.machine import Machine, Target
from tinynet.backends.cpu.plan_builder import PlanBuilder
from tinynet.ir.tensor import Tensor

_LARGE_K = 512  # from here on, K is likely to be taken in passes
_PREFETCHED_TILES = 2  # how far ahead of the present tile weights are prefetched
_MAX_DISJOINT_OVERHEAD = 1.05  # so many times the vectors may be spent to cover the output without overlaps


def _polyphase_plan(conv: ConvProblem, simd_width: int) -> PolyphasePlan:
    """Passes over K add to the result, which overlapping vectors would do twice. So a large K avoids overlaps."""
    usual = PolyphasePlan(conv, simd_width, overreads=True)
    if not usual.overlaps or conv.inputs * conv.taps < _LARGE_K:
        return usual
    disjoint = PolyphasePlan(conv, simd_width, disjoint=True, overreads=True)
    return disjoint if disjoint.vectors <= _MAX_DISJOINT_OVERHEAD * usual.vectors else usual


def estimate(target: Target, conv: ConvProblem, lanes: int, ukernel: int = lib.UKERNEL_BROADCAST) -> float:
    """The cycles for one block, with samples across the lanes or, if `lanes` is 1, pixels."""
    sets, outputs, inputs = conv.typical_channel_set()
    if lanes > 1:
        n = ceil_div(conv.output_cells, conv.phases) * lanes // target.simd_width
        overhead = conv.direct_penalty_cycles
    else:
        polyphase = _polyphase_plan(conv, target.simd_width)
        n, overhead = polyphase.vectors, polyphase.copy_cycles(target)
    m, k = outputs * conv.phases, ceil_div(inputs * conv.taps, conv.phases)
    return sets * best_tile(target, m, n, k, ukernel).cycles + overhead


def _choose_split(builder: PlanBuilder, conv: ConvProblem, x: TensorView, m: int, n: int) -> int:
    """Threads keep to row ranges of the image if it is large enough, and larger than the weights."""
    if builder.splits_channels(conv.groups, conv.sample_words * x.lanes):
        return int(lib.SPLIT_GROUPS)
    by_rows = builder.splits_rows(conv.output_cells * x.lanes) or (builder.group_size == 1 and conv.groups == 1)
    if by_rows and conv.weights_per_group <= conv.inputs * x.stride:
        return int(lib.SPLIT_N)
    many_channels = conv.connections is None and m >= min(MIN_ITEMS_PER_SHARD * builder.group_size, n)
    return split_groups_or(builder, conv.groups, lib.SPLIT_M if many_channels else lib.SPLIT_N)


def _streams_weights(machine: Machine, conv: ConvProblem) -> bool:
    """Whether the weights are a plain matrix that is too large to stay in L2."""
    return conv.taps == 1 and conv.weights_per_group > machine.l2_words


def _weight_prefetch(conv: ConvProblem, tile: Tile) -> tuple[int, int, int]:
    """The PrefetchPattern that requests each cache line of a matrix of weights a few tiles ahead."""
    distance = _PREFETCHED_TILES * max(tile.mr * conv.weight_out_stride, CACHE_LINE_WORDS)
    return (
        distance,
        ceil_div(CACHE_LINE_WORDS, conv.weight_out_stride),
        ceil_div(CACHE_LINE_WORDS, conv.weight_in_stride),
    )


def _pass_depth(builder: PlanBuilder, conv: ConvProblem, x: TensorView, m: int, tile: Tile, taps: int) -> int:
    """The input channels that one pass over K takes."""
    machine = builder.machine
    if m > MIN_TILES_FOR_PASSES * tile.mr:
        # Weights that stream from beyond L2 are better read in long runs, even if B then has to come from L2.
        panel_words = machine.l2_panel_words if _streams_weights(machine, conv) else machine.l1_panel_words
        return channels_per_pass(panel_words, conv.inputs, taps * max(tile.nr * builder.simd_width, x.lanes))
    if taps > 1 and conv.inputs * x.stride > machine.l2_words * builder.group_size:
        # Little work hides the reading of a large image, of which each channel is a stream for the prefetchers.
        return channels_per_pass(machine.prefetched_streams, conv.inputs, 1)
    return conv.inputs


def _emit_gemm(
    builder: PlanBuilder,
    conv: ConvProblem,
    operands: LinearOperands,
    blocks: list[IndirectionBlock],
    overlaps: bool = False,
) -> None:
    """The GEMM for samples or pixels. `overlaps` says that two vectors may cover the same output cell."""
    x, y, weight, vectors, ukernel, epilogue = operands
    machine, per_word = builder.machine, epilogue.channels_per_word or 1
    fully_connected = conv.connections is None
    main = largest_block(blocks)
    m, n = conv.outputs * len(main.phases), len(main.positions)
    split = _choose_split(builder, conv, x, m, n)
    call = GemmCall(builder, ukernel, split, "samples" if builder.lanes > 1 else "pixels", per_word)
    tile = call.choose_tile(m, n, conv.inputs * len(main.taps)).tile

    # A later pass over K continues from the sums in C, which the integer micro-kernels cannot do.
    can_resume = fully_connected and ukernel < lib.UKERNEL_INT16X2 and not overlaps
    depth = _pass_depth(builder, conv, x, m, tile, len(main.taps)) if can_resume else conv.inputs

    # The channels of one output word are consecutive in M, so that one tile holds them all.
    within_word = strided(per_word, conv.weight_out_stride, 0, 1)
    for outputs, inputs in conv.paired_channel_sets():
        output_words = strided(outputs[::per_word] // per_word, per_word * conv.weight_out_stride, y.stride, per_word)
        input_channels = strided(inputs[:depth], conv.weight_in_stride, x.stride)
        for block in blocks:
            call.add(
                outer_sum(output_words, block.phase_table(), within_word),
                block.position_table(),
                outer_sum(input_channels, block.taps),
                lib.INIT_M_BIAS if vectors else lib.INIT_ZERO,
                depth=depth if fully_connected else 1,
                interval=block.interval if split == lib.SPLIT_N else WHOLE,
            )
    fields = operand_fields(builder, weight, x.start, y.start) | {
        "a_group": conv.weights_per_group,
        "b_group": conv.inputs * x.stride,
        "c_group": conv.outputs // per_word * y.stride,
    }
    if fully_connected:
        fields |= {
            "depth": conv.inputs,
            "pass_depth": depth,
            "a_pass": depth * conv.weight_in_stride,
            "b_pass": depth * x.stride,
        }
    if _streams_weights(machine, conv) and depth * n * builder.simd_width <= machine.l2_words:
        fields["prefetch"] = _weight_prefetch(conv, tile)
    if depth < conv.inputs:  # each block of N reads all the weights again, so it is never smaller than they are
        block_words = max(machine.l2_panel_words, conv.weights_per_group)
        fields["n_block"] = ceil_div(block_words, (m + depth) * builder.simd_width)
    fields |= bias_fields(builder, vectors, conv.outputs) | epilogue.igemm_fields()
    call.emit(fields, conv.groups, passes=conv.inputs / depth)


def _emit_across_pixels(builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands) -> None:
    polyphase = _polyphase_plan(conv, builder.simd_width)
    x = polyphase.input.split(builder, operands.x)
    result = polyphase.output.allocate(builder, operands.y)
    _emit_gemm(builder, conv, operands._replace(x=x, y=result), polyphase.blocks(), polyphase.overlaps)
    polyphase.output.merge(builder, result, operands.y)


def linear_operands(layout: Layout, node: Tensor, neighbours: Neighbours = NO_NEIGHBOURS) -> LinearOperands:
    """The operands of a `fused_linear` node, in the plain layout."""
    x, weight, *vectors = node.inputs
    return LinearOperands(
        x=layout.view(neighbours.source(x)),
        y=layout.view(neighbours.clamp.result if neighbours.clamp else node),
        weight=layout.start(weight),
        vectors=[layout.start(vector) for vector in vectors],
        ukernel=ukernel_of(node),
        epilogue=epilogue_of(node),
    )


def weight_stage(builder: PlanBuilder, static_weights: bool) -> Stage:
    """Where the weights of the next call are packed. `static_weights` says that the program does not change them."""
    return SETUP_STAGE if static_weights else builder.stage.previous()


def emit_linear(
    layout: Layout,
    node: Tensor,
    conv: ConvProblem,
    vectorization: Vectorization,
    static_weights: bool,
    neighbours: Neighbours = NO_NEIGHBOURS,
    unchecked: set[Tensor] | None = None,
) -> None:
    """Compute a `fused_linear` node. The sums of its `neighbours` that are in `unchecked` are checked, and leave it."""
    builder, operands = layout.builder, linear_operands(layout, node, neighbours)
    shards = builder.shards(vectorization.cycles, pieces=math.inf)
    clamp = ClampSums(layout, neighbours.clamp, shards) if neighbours.clamp else None
    stage = weight_stage(builder, static_weights)
    match vectorization.strategy:
        case Strategy.WINOGRAD:
            assert vectorization.winograd
            activation = neighbours.activation(layout, node.inputs[0])
            emit_winograd(builder, conv, operands, vectorization.winograd, stage, activation, clamp)
        case Strategy.WINOGRAD_1D:
            assert vectorization.winograd_1d
            emit_winograd_1d(builder, operands, vectorization.winograd_1d, stage)
        case Strategy.SAMPLES:
            _emit_gemm(builder, conv, operands, conv.sample_blocks(builder.lanes, builder.simd_width))
        case Strategy.BFLOAT16:
            conv, operands = bfloat16.pair_operands(builder, conv, operands, stage)
            _emit_gemm(builder, conv, operands, conv.sample_blocks(builder.lanes, builder.simd_width))
        case Strategy.PACKED:
            emit_packed_linear(builder, conv, operands, vectorization.arithmetic, stage, clamp)
        case Strategy.PIXELS:
            _emit_across_pixels(builder, conv, operands)
        case Strategy.COLUMN_PAIRS:
            refs = dict(zip(("weights", "bias"), map(builder.read, [operands.weight, *operands.vectors]), strict=False))
            column_pairs.emit_column_pairs(builder, conv, operands.x, operands.y, refs, operands.epilogue)
        case Strategy.GEMV:
            emit_gemv(builder, conv, operands)
        case Strategy.CHANNELS:
            nchwc.emit_plain(builder, conv, operands, stage)
    if clamp:
        clamp.finish(unchecked or set())
