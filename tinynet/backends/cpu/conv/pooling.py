"""Max pooling, its argmax and their gradients, on the indirection tables of a depthwise convolution."""

import math
from collections.abc import Mapping

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.conv import column_pairs, sliding_window
from tinynet.backends.cpu.conv.igemm import GemmCall, best_tile
from tinynet.backends.cpu.conv.indirection import IndirectionBlock
from tinynet.backends.cpu.conv.polyphase import PolyphasePlan
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import PlanBuilder
from tinynet.ir.tensor import Tensor
from tinynet.ops.pooling import window_argmax, window_max, window_pick, window_place

POOLING_UKERNELS = {
    window_max: lib.UKERNEL_POOL_MAX,
    window_argmax: lib.UKERNEL_POOL_ARGMAX,
    window_pick: lib.UKERNEL_POOL_PICK,
    window_place: lib.UKERNEL_POOL_PLACE,
}


def pixel_pooling_cycles(target: Target, node: Tensor, conv: ConvProblem) -> float:
    """The estimated time of `emit_pooling` on a block of one sample."""
    if node.op is window_max and column_pairs.applies(conv):
        return column_pairs.estimate(target, conv)
    polyphase, taps = PolyphasePlan(conv, target.simd_width), ceil_div(conv.taps, conv.phases)
    windows = best_tile(target, conv.phases, polyphase.vectors, taps, POOLING_UKERNELS[node.op])
    return conv.groups * windows.cycles + polyphase.copy_cycles(target)


def emit_pooling(layout: Layout, node: Tensor, conv: ConvProblem) -> None:
    """Compute a window op. `window_pick` and `window_place` have a second input, which names a tap of each window."""
    builder, ukernel = layout.builder, POOLING_UKERNELS[node.op]
    x, y = layout.view(node.inputs[0]), layout.view(node)
    taps = layout.view(node.inputs[1]) if len(node.inputs) > 1 else None
    if builder.lanes > 1:
        _emit_call(builder, conv, ukernel, conv.sample_blocks(builder.lanes, builder.simd_width), x, taps, y)
        return
    if node.op is window_max and column_pairs.applies(conv):
        column_pairs.emit_column_pairs(builder, conv, x, y, {"pools": True})
        return
    polyphase = PolyphasePlan(conv, builder.simd_width)
    x = polyphase.input.split(builder, x, fill=-math.inf if taps is None else 0.0)  # padding never wins a maximum
    if taps is not None:
        taps = (polyphase.output if node.op is window_pick else polyphase.input).split(builder, taps)
    result = polyphase.output.allocate(builder, y)
    _emit_call(builder, conv, ukernel, polyphase.blocks(), x, taps, result)
    polyphase.output.merge(builder, result, y)


def _slides(node: Tensor, conv: ConvProblem) -> bool:
    return node.op is window_max and sliding_window.has_kernel(conv, pooling=True)


def nchwc_pooling_cycles(target: Target, node: Tensor, conv: ConvProblem) -> float:
    """The estimated time of `emit_nchwc_pooling`."""
    if _slides(node, conv):
        return sliding_window.estimate(target, conv, lib.UKERNEL_POOL_MAX)
    vectors, taps = ceil_div(conv.groups, target.simd_width) * conv.output_cells, ceil_div(conv.taps, conv.phases)
    return best_tile(target, 1, vectors, taps, POOLING_UKERNELS[node.op]).cycles + conv.direct_penalty_cycles


def emit_nchwc_pooling(
    builder: PlanBuilder, node: Tensor, conv: ConvProblem, views: Mapping[Tensor, TensorView]
) -> None:
    """Compute a window op in NCHWc layout. The GEMM's tables treat a channel block as they would a block of samples."""
    (x, *taps), y = (views[operand] for operand in node.inputs), views[node]
    if _slides(node, conv):
        sliding_window.emit_sliding_window(builder, conv, lib.UKERNEL_POOL_MAX, x, y, {})
    else:
        blocks = conv.sample_blocks(x.lanes, builder.simd_width)
        _emit_call(builder, conv, POOLING_UKERNELS[node.op], blocks, x, taps[0] if taps else None, y)


def _emit_call(
    builder: PlanBuilder,
    conv: ConvProblem,
    ukernel: int,
    blocks: list[IndirectionBlock],
    x: TensorView,
    taps: TensorView | None,
    y: TensorView,
) -> None:
    """Pool `x` into `y` with the GEMM kernel. Each channel is a group, and `taps` is the op's second input."""
    chains = builder.splits_channels(conv.groups, conv.sample_words * builder.lanes)
    split = lib.SPLIT_N if builder.splits_rows(conv.output_cells * x.lanes) and not chains else lib.SPLIT_GROUPS
    call = GemmCall(
        builder, ukernel, split, "samples" if builder.lanes > 1 else "channels" if x.lanes > 1 else "pixels"
    )
    for block in blocks:
        call.add(block.phase_table(), block.position_table(), block.taps, lib.INIT_ZERO, interval=block.interval)
    fields = {"b": builder.read(x.start), "b_group": x.stride, "c": builder.write(y.start), "c_group": y.stride}
    if taps is not None:
        fields |= {"a": builder.read(taps.start), "a_group": taps.stride}
    call.emit(fields, x.channels)
