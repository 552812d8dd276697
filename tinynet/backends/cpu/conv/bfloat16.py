"""Mixed precision: the operands of a GEMM as words of two bfloat16.

Input: the float operands of a linear op or a weight gradient, in blocks of several samples.
Output: rounded copies, in which two consecutive entries of K share a word, so that K is half as long.
Invariant: sums, biases and results stay float32, and so do all tensors of the program.
Method: the VNNI layout, as for int8. A linear op pairs its input channels, and a weight gradient its samples.

bfloat16 has the range of float32, so gradients need no loss scale.
"""

import copy

from tinynet.backends.cpu.buffers import BufferRef, Stage, conflict_free_stride
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.kernels.copy import CopyLoop, copy_cycles, emit_copy
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import PlanBuilder


def has_paired_inputs(conv: ConvProblem) -> bool:
    """Whether each output channel reads whole pairs of input channels."""
    return conv.connections is None and conv.inputs % 2 == 0


def paired(conv: ConvProblem) -> ConvProblem:
    """The op on pairs of input channels. Its weights keep the order of their axes, with the rows padded apart."""
    pairs = copy.copy(conv)
    pairs.inputs = conv.inputs // 2
    if conv.weight_in_stride <= conv.weight_out_stride:
        pairs.weight_in_stride, pairs.weight_out_stride = conv.taps, conflict_free_stride(pairs.inputs * conv.taps)
        pairs.weights_per_group = conv.outputs * pairs.weight_out_stride
    else:
        pairs.weight_in_stride = conflict_free_stride(conv.weight_in_stride)
        pairs.weights_per_group = pairs.inputs * pairs.weight_in_stride
    return pairs


def rounding_cycles(target: Target, floats: int) -> float:
    """The estimated time to round so many floats into pairs."""
    return copy_cycles(target.machine, floats // 2, target.simd_width) * target.machine.bfloat16_copy_slowdown


def pairing_cycles(target: Target, conv: ConvProblem, lanes: int, static_weights: bool) -> float:
    """The estimated time of `pair_operands`. Static weights are rounded in the setup stage, which counts as free."""
    activations = conv.inputs * conv.y.in_size * conv.x.in_size * lanes
    return rounding_cycles(target, conv.groups * (activations + (0 if static_weights else conv.weights_per_group)))


def _pair_weights(
    builder: PlanBuilder, conv: ConvProblem, pairs: ConvProblem, weight: BufferRef, stage: Stage
) -> BufferRef:
    words = builder.allocate(conv.groups * pairs.weights_per_group, batched=False)
    loops = [
        CopyLoop(conv.groups, conv.weights_per_group, pairs.weights_per_group),
        CopyLoop(conv.outputs, conv.weight_out_stride, pairs.weight_out_stride),
        CopyLoop(pairs.inputs, 2 * conv.weight_in_stride, pairs.weight_in_stride),
        CopyLoop(conv.taps),
    ]
    emit_copy(builder, weight, words, loops, stage, pair_distance=conv.weight_in_stride)
    return words


def pair_operands(
    builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, weight_stage: Stage
) -> tuple[ConvProblem, LinearOperands]:
    """Round the input of a linear op and, in `weight_stage`, its weights. Returns the op on those copies."""
    x, pairs = operands.x, paired(conv)
    words = x._replace(start=builder.allocate(x.words // 2, batched=True), channels=x.channels // 2)
    loops = [CopyLoop(words.channels, 2 * x.stride, words.stride), CopyLoop(x.cells * x.lanes)]
    emit_copy(builder, x.start, words.start, loops, pair_distance=x.stride)
    weight = _pair_weights(builder, conv, pairs, operands.weight, weight_stage)
    return pairs, operands._replace(x=words, weight=weight, ukernel=builder.target.bfloat16_ukernel)


def pair_samples(builder: PlanBuilder, x: TensorView) -> TensorView:
    """A rounded copy of `x`, in which each lane holds two consecutive samples."""
    lanes = x.lanes // 2
    stride = conflict_free_stride(x.cells * lanes)
    words = TensorView(builder.allocate(x.channels * stride, batched=True), x.channels, x.cells, lanes, stride)
    loops = [CopyLoop(x.channels, x.stride, stride), CopyLoop(x.cells * lanes, 2)]
    emit_copy(builder, x.start, words.start, loops, pair_distance=1)
    return words
