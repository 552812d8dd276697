"""Output channels across the lanes, for blocks of one sample.

Input: a linear op whose input is plain or in NCHWc layout (nchwc_views.py). That of a depthwise op must be the latter.
Output: copies that pack its weights, and one call that writes the result in NCHWc layout.
Invariant: lanes past the last channel hold arbitrary values, which never reach a result that is kept.
Method: convolution on the channel-blocked layout NCHWc, [channel block][cell][lane], as in oneDNN.

M is the output pixels, N the channel blocks (times the phases), and K the input channels times the taps. A depthwise op
that sliding_window.py cannot take multiplies its input by its weights lane by lane, with each channel block as a group.
"""

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import SETUP_STAGE, Stage
from tinynet.backends.cpu.conv import sliding_window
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
from tinynet.backends.cpu.conv.indirection import (
    WHOLE,
    IndirectionBlock,
    direct_blocks,
    largest_block,
    outer_sum,
    strided,
)
from tinynet.backends.cpu.conv.nchwc_views import allocate_nchwc, from_nchwc, splits_pixels, to_nchwc
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.kernels.packing import Packing
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import PlanBuilder

# For the micro-kernel of an op's type: the channels in a word, and the micro-kernels of its GEMM and of a depthwise op.
_WORD_CHANNELS = {lib.UKERNEL_BROADCAST: 1, lib.UKERNEL_INT16X2: 2, lib.UKERNEL_INT8X4: 4}
_GEMM_UKERNELS = {lib.UKERNEL_INT8X4: lib.UKERNEL_INT8X4_SWAPPED}  # the activations are A here
_DEPTHWISE_UKERNELS = _GEMM_UKERNELS | {lib.UKERNEL_BROADCAST: lib.UKERNEL_LANEWISE}

_TIE_BREAK = 1e-5  # a fraction of an image's height, by which a task's interval is shifted
_MIN_PIXELS_PER_THREAD = 12  # fewer would not fill the tiles of each thread's row range
_MAX_K_FOR_ADJACENT_CELLS = 32  # longer sums gain more from a free choice of tile than from storing whole vectors


def _is_depthwise(conv: ConvProblem, ukernel: int) -> bool:
    """Whether each lane needs only the input's word at its own position, and there is a kernel for that."""
    lanewise = conv.groups > 1 and conv.inputs == 1 and conv.outputs == _WORD_CHANNELS[ukernel]
    return lanewise and conv.y.in_size * conv.x.in_size > 1 and (conv.outputs == 1 or sliding_window.has_kernel(conv))


def keeps_layout(conv: ConvProblem, ukernel: int) -> bool:
    """Whether an op can read and write the NCHWc layout of other kernels, in which channel blocks ignore groups."""
    return conv.connections is None and conv.output_cells > 1 and (conv.groups == 1 or _is_depthwise(conv, ukernel))


def _copy_cycles(target: Target, words: int) -> float:
    return copy_cycles(target.machine, words, target.simd_width)


def _streaming_cycles(target: Target, conv: ConvProblem) -> float:
    """The time to read the weights once, if they do not stay in L1."""
    machine, words = target.machine, conv.groups * conv.weights_per_group
    return machine.streamed_weight_cycles * words / target.simd_width if words > machine.l1_panel_words else 0


def _gemm_cycles(target: Target, conv: ConvProblem, ukernel: int) -> float:
    m, k = ceil_div(conv.output_cells, conv.phases), ceil_div(conv.inputs * conv.taps, conv.phases)
    if _is_depthwise(conv, ukernel):
        groups, n, ukernel = ceil_div(conv.groups, target.simd_width) * conv.phases, 1, lib.UKERNEL_LANEWISE
    else:
        groups, n = conv.groups, ceil_div(conv.outputs, target.simd_width) * conv.phases
    cycles = max(groups * best_tile(target, m, n, k, ukernel).cycles, _streaming_cycles(target, conv))
    return cycles + conv.direct_penalty_cycles


def _slides(target: Target, conv: ConvProblem, ukernel: int) -> bool:
    """Whether a sliding window beats the GEMM on an input of a few channels, if that is plain as it usually is."""
    few_floats = ukernel == lib.UKERNEL_BROADCAST and conv.groups == 1 and conv.inputs < target.simd_width
    if not few_floats or not sliding_window.has_kernel(conv):
        return False
    return sliding_window.estimate(target, conv, ukernel) < _gemm_cycles(target, conv, ukernel)


def estimate(target: Target, conv: ConvProblem, ukernel: int, static_weights: bool) -> float:
    """The cycles of `emit_nchwc`. Static weights are packed in the setup stage, which counts as free."""
    packing = 0 if static_weights else _copy_cycles(target, conv.groups * conv.weights_per_group)
    if _is_depthwise(conv, ukernel) and sliding_window.has_kernel(conv):
        return packing + sliding_window.estimate(target, conv, _DEPTHWISE_UKERNELS.get(ukernel, ukernel))
    if _slides(target, conv, ukernel):
        return packing + sliding_window.estimate(target, conv, ukernel)
    return packing + _gemm_cycles(target, conv, ukernel)


def estimate_plain(target: Target, conv: ConvProblem, ukernel: int, static_weights: bool) -> float:
    """The cycles of `emit_plain`."""
    unpacking = _copy_cycles(target, conv.groups * conv.output_cells * (conv.outputs + target.simd_width))
    return estimate(target, conv, ukernel, static_weights) + unpacking


def emit_plain(builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, weight_stage: Stage) -> None:
    """Compute an op for which `keeps_layout` does not hold, from and to the plain layout."""
    y, lanes = operands.y, builder.simd_width // (operands.epilogue.channels_per_word or 1)
    groups, x = conv.groups, operands.x
    if _is_depthwise(conv, operands.ukernel):
        groups, x = 1, to_nchwc(builder, x, builder.simd_width // conv.outputs)
    # With one cell in each channel the two layouts coincide, and a buffer always has room for a whole last vector.
    in_place = y.stride == 1 and (groups == 1 or y.channels // groups % lanes == 0)
    result = allocate_nchwc(builder, y, lanes, groups)
    emit_nchwc(
        builder, conv, operands._replace(x=x, y=result._replace(start=y.start) if in_place else result), weight_stage
    )
    if not in_place:
        from_nchwc(builder, result, y, groups)


def emit_nchwc(builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, weight_stage: Stage) -> None:
    """Compute a linear op into `operands.y`, which has NCHWc layout. Its weights are packed in `weight_stage`."""
    width, is_depthwise = builder.simd_width, _is_depthwise(conv, operands.ukernel)
    groups, outputs = (1, conv.groups * conv.outputs) if is_depthwise else (conv.groups, conv.outputs)
    filter_axes = [(conv.inputs, conv.weight_in_stride), (conv.taps, 1)]
    weight_packing = Packing(groups, conv.weights_per_group, outputs, conv.weight_out_stride, filter_axes, width)
    bias_packing = Packing(groups, outputs, outputs, 1, [], width)
    packed = operands._replace(
        weight=weight_packing.pack(builder, operands.weight, weight_stage),
        vectors=[bias_packing.pack(builder, vector, weight_stage) for vector in operands.vectors],
        ukernel=(_DEPTHWISE_UKERNELS if is_depthwise else _GEMM_UKERNELS).get(operands.ukernel, operands.ukernel),
    )
    if is_depthwise:
        slides = sliding_window.has_kernel(conv)
    else:
        has_slopes = len(operands.vectors) > 1  # of a leaky ReLU, which the sliding window lacks
        slides = operands.x.lanes == 1 and not has_slopes and _slides(builder.target, conv, operands.ukernel)
    if slides:
        sliding_window.emit_filter_windows(builder, conv, packed, weight_packing, weight_stage)
    else:
        _emit_gemm(builder, conv, packed, weight_packing, static_weights=weight_stage == SETUP_STAGE)


def _has_adjacent_cells(block: IndirectionBlock, run: int, cell_words: int) -> bool:
    """Whether a block's outputs come in runs of so many adjacent cells."""
    cells = block.positions[:, 1]
    return not len(cells) % run and bool((np.diff(cells.reshape(-1, run)) == cell_words).all())


def _emit_gemm(
    builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, weight_packing: Packing, static_weights: bool
) -> None:
    """The GEMM itself, on packed weights and into a packed result."""
    x, y, weight, vectors, ukernel, epilogue = operands
    width, weight_block_words = builder.simd_width, weight_packing.channel_block_words
    groups, channel_blocks, weights_per_input = conv.groups, weight_packing.channel_blocks, conv.outputs * conv.taps
    if ukernel == lib.UKERNEL_LANEWISE:
        groups, channel_blocks, weights_per_input = channel_blocks, 1, conv.groups
    blocks = direct_blocks(conv.y, conv.x, x.lanes, y.lanes, np.zeros((1, 2), np.int64))
    main = largest_block(blocks)
    m, n, k = len(main.positions), channel_blocks * len(main.phases), conv.inputs * len(main.taps)

    # The threads divide the pixels if they keep to row ranges, or if there are too few channel blocks to go round.
    is_small = conv.groups * conv.weights_per_group <= builder.machine.l2_words * builder.machine.resident_l2_fraction
    resident = static_weights and is_small and m >= _MIN_PIXELS_PER_THREAD * builder.group_size
    by_rows = splits_pixels(builder, weights_per_input, x.cells, resident) and m >= builder.group_size
    by_pixels = by_rows or (n * groups < builder.group_size and m >= MIN_ITEMS_PER_SHARD * builder.group_size)
    split = lib.SPLIT_M if by_pixels else split_groups_or(builder, groups, lib.SPLIT_N)
    # So many cells of a quantized result fill a vector. If they are adjacent and in one tile, they take one store.
    run = epilogue.channels_per_word
    is_short = run > 0 and k <= _MAX_K_FOR_ADJACENT_CELLS
    adjacent = is_short and all(_has_adjacent_cells(block, run, y.lanes) for block in blocks)
    # Each shard of a dense layer must keep enough vectors of outputs to fill a tile.
    streaming_shards = min(builder.shards(_streaming_cycles(builder.target, conv)), ceil_div(n, lib.MAX_TILE))
    min_shards = builder.group_size if by_rows else streaming_shards
    call = GemmCall(builder, ukernel, split, "channels", run if adjacent else 1)
    tile = call.choose_tile(m, n, k).tile
    depth = conv.inputs
    if m > MIN_TILES_FOR_PASSES * tile.mr and ukernel == lib.UKERNEL_BROADCAST:
        fitting = channels_per_pass(builder.machine.l1_panel_words, conv.inputs, len(main.taps) * tile.nr * width)
        depth = min(conv.inputs, round_up(fitting, x.lanes))  # a pass takes whole channel blocks of a packed input

    filter_words = conv.taps * width  # of one input channel, in one channel block of the weights
    output_blocks = strided(channel_blocks, weight_block_words, y.stride, width)
    input_blocks = strided(ceil_div(depth, x.lanes), x.stride, x.lanes * filter_words)
    input_channels = outer_sum(input_blocks, strided(x.lanes, 1, filter_words))[:depth]
    for number, block in enumerate(blocks):
        # A tile on the boundary between two row ranges goes to each side in turn, which evens out small images.
        top, bottom = block.interval
        nudge = _TIE_BREAK * (-1) ** number if len(blocks) > 1 else 0
        call.add(
            block.position_table(),
            outer_sum(output_blocks, block.phase_table(width)),
            outer_sum(input_channels, block.tap_table(width)[:, :2]),
            lib.INIT_N_BIAS if vectors else lib.INIT_ZERO,
            depth=depth,
            interval=(top + nudge, bottom + nudge) if by_pixels else WHOLE,
        )
    fields = operand_fields(builder, x.start, weight, y.start) | {
        "a_group": conv.inputs * x.stride,
        "b_group": channel_blocks * weight_block_words,
        "c_group": channel_blocks * y.stride,
        "depth": conv.inputs,
        "pass_depth": depth,
        "a_pass": depth // x.lanes * x.stride,
        "b_pass": depth * filter_words,
        "adjacent_cells": adjacent,
    }
    fields |= bias_fields(builder, vectors, channel_blocks * width) | epilogue.igemm_fields()
    call.emit(fields, groups, passes=conv.inputs / depth, min_shards=min_shards)
