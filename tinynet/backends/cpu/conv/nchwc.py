"""Output channels across the lanes, for blocks of one sample.

Input: a linear op whose input is plain or already in NCHWc layout.
Output: copies that pack its weights, one GEMM, and a copy that unpacks its result unless the consumer reads it packed.
Invariant: lanes past the last channel hold arbitrary values, which never reach a result that is kept.
Method: convolution on the channel-blocked layout NCHWc, [channel block][cell][lane], as in oneDNN.

M is the output pixels, N the channel blocks (times the phases), and K the input channels times the taps. A depthwise op
instead multiplies its packed input by its weights lane by lane, with each channel block as a group of the call.
"""

from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import BufferRef, Stage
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
from tinynet.backends.cpu.conv.indirection import WHOLE, direct_blocks, largest_block, outer_sum, strided
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.packing import Packing
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import PlanBuilder

_MAX_WEIGHTS_PER_INPUT = 4  # beyond this ratio, threads divide the weights instead of the pixels


class NchwcCycles(NamedTuple):
    """Estimated times. If a tensor stays packed, its producer's `unpack` and its consumer's `pack` fall away."""

    pack: float
    gemm: float
    unpack: float


def _is_depthwise(conv: ConvProblem, ukernel: int) -> bool:
    return ukernel == lib.UKERNEL_BROADCAST and conv.groups > 1 and conv.inputs == conv.outputs == 1


def can_stay_packed(conv: ConvProblem, ukernel: int) -> bool:
    """Whether an op can read and write plain NCHWc, in which channel blocks ignore groups and int8 words."""
    plain = ukernel == lib.UKERNEL_BROADCAST and conv.connections is None and conv.output_cells > 1
    return plain and (conv.groups == 1 or _is_depthwise(conv, ukernel))


def estimate(target: Target, conv: ConvProblem, ukernel: int, static_weights: bool) -> NchwcCycles:
    """The times for one sample. Static weights are packed in the setup stage, which counts as free."""
    width = target.simd_width

    def copying(words: int) -> float:
        return copy_cycles(target.machine, words, width)

    m, k = ceil_div(conv.output_cells, conv.phases), ceil_div(conv.inputs * conv.taps, conv.phases)
    overhead = conv.direct_penalty_cycles + (0 if static_weights else copying(conv.groups * conv.weights_per_group))
    if _is_depthwise(conv, ukernel):
        channels, input_cells = round_up(conv.groups, width), conv.y.in_size * conv.x.in_size
        gemm = channels // width * conv.phases * best_tile(target, m, 1, k, lib.UKERNEL_LANEWISE).cycles
        return NchwcCycles(copying(channels * input_cells), gemm + overhead, copying(channels * conv.output_cells))
    n = ceil_div(conv.outputs, width) * conv.phases
    gemm = conv.groups * best_tile(target, m, n, k, lib.UKERNEL_BROADCAST).cycles
    # The input's values are broadcast one by one, so it needs no packing.
    return NchwcCycles(0, gemm + overhead, copying(conv.groups * conv.output_cells * (conv.outputs + width)))


def _packed_view(packing: Packing, start: BufferRef, cells: int) -> TensorView:
    """A view in which a channel block counts as a channel, and its channels as lanes."""
    return TensorView(start, packing.channel_blocks, cells, packing.simd_width, packing.channel_block_words)


def emit_nchwc(
    builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, weight_stage: Stage, stays_packed: bool = False
) -> TensorView:
    """Compute a linear op, packing its weights in `weight_stage`, and return where the result is.

    That is `operands.y`, or with `stays_packed` a view in NCHWc layout that takes its place.
    """
    x, y, width = operands.x, operands.y, builder.simd_width
    depthwise = _is_depthwise(conv, operands.ukernel)
    groups, outputs = (1, conv.groups) if depthwise else (conv.groups, conv.outputs)
    filter_axes = [(conv.inputs, conv.weight_in_stride), (conv.taps, 1)]
    weight_packing = Packing(groups, conv.weights_per_group, outputs, conv.weight_out_stride, filter_axes, width)
    bias_packing = Packing(groups, outputs, outputs, 1, [], width)
    result_packing = Packing(groups, outputs * y.stride, outputs, y.stride, [(conv.output_cells, 1)], width)

    weight = weight_packing.pack(builder, operands.weight, weight_stage)
    vectors = [bias_packing.pack(builder, vector, weight_stage) for vector in operands.vectors]
    # With one cell in each channel the two layouts coincide, and a buffer always has room for a whole last vector.
    in_place = y.stride == 1 and (groups == 1 or outputs % width == 0)
    result = y.start if in_place else builder.allocate(result_packing.words, batched=True)
    if depthwise and x.lanes == 1:
        input_packing = Packing(1, 0, x.channels, x.stride, [(x.cells, 1)], width)
        x = _packed_view(input_packing, input_packing.pack(builder, x.start, builder.stage), x.cells)
    packed_result = _packed_view(result_packing, result, conv.output_cells)

    packed = operands._replace(x=x, y=packed_result, weight=weight, vectors=vectors)
    _emit_gemm(builder, conv, packed, weight_packing)
    if stays_packed:
        return packed_result
    if not in_place:
        result_packing.unpack(builder, result, y.start, builder.stage)
    return y


def _emit_gemm(builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, weight_packing: Packing) -> None:
    """The GEMM itself, on packed weights and into a packed result."""
    x, y, weight, vectors, ukernel, epilogue = operands
    width, weight_block_words = builder.simd_width, weight_packing.channel_block_words
    depthwise = _is_depthwise(conv, ukernel)
    groups, channel_blocks = conv.groups, weight_packing.channel_blocks
    if depthwise:
        ukernel, groups, channel_blocks = lib.UKERNEL_LANEWISE, channel_blocks, 1
    elif ukernel == lib.UKERNEL_INT8X4:
        ukernel = lib.UKERNEL_INT8X4_SWAPPED  # the activations are A here
    blocks = direct_blocks(conv.y, conv.x, x.lanes, width, np.zeros((1, 2), np.int64))
    main = largest_block(blocks)
    m, n = len(main.positions), channel_blocks * len(main.phases)

    # Threads divide the pixels into row ranges, unless each would then read more in weights than it saves on inputs.
    few_weights = conv.weights_per_group < _MAX_WEIGHTS_PER_INPUT * conv.inputs * x.cells
    by_pixels = m >= MIN_ITEMS_PER_SHARD * builder.group_size and (few_weights or n < builder.group_size)
    split = lib.SPLIT_M if by_pixels else lib.SPLIT_N
    if not (depthwise and by_pixels):
        split = split_groups_or(builder, groups, split)
    call = GemmCall(builder, ukernel, split, "channels")
    tile = call.choose_tile(m, n, conv.inputs * len(main.taps)).tile
    depth = conv.inputs
    if m > MIN_TILES_FOR_PASSES * tile.mr and ukernel == lib.UKERNEL_BROADCAST:
        fitting = channels_per_pass(builder.machine.l1_panel_words, conv.inputs, len(main.taps) * tile.nr * width)
        depth = min(conv.inputs, round_up(fitting, x.lanes))  # a pass takes whole channel blocks of a packed input

    filter_words = conv.taps * width  # of one input channel, in one channel block of the weights
    output_blocks = strided(channel_blocks, weight_block_words, y.stride, width)
    input_blocks = strided(ceil_div(depth, x.lanes), x.stride, x.lanes * filter_words)
    input_channels = outer_sum(input_blocks, strided(x.lanes, 1, filter_words))[:depth]
    for block in blocks:
        call.add(
            block.position_table(),
            outer_sum(output_blocks, block.phase_table(width)),
            outer_sum(input_channels, block.tap_table(width)[:, :2]),
            lib.INIT_N_BIAS if vectors else lib.INIT_ZERO,
            depth=depth,
            interval=block.interval if by_pixels else WHOLE,
        )
    fields = operand_fields(builder, x.start, weight, y.start) | {
        "a_group": conv.inputs * x.stride,
        "b_group": channel_blocks * weight_block_words,
        "c_group": channel_blocks * y.stride,
        "depth": conv.inputs,
        "pass_depth": depth,
        "a_pass": depth // x.lanes * x.stride,
        "b_pass": depth * filter_words,
    }
    fields |= bias_fields(builder, vectors, channel_blocks * width) | epilogue.igemm_fields()
    call.emit(fields, groups, passes=conv.inputs / depth)
