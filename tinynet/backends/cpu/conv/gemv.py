"""Dense layers on blocks of one sample, with unpacked weights.

Input: a dense op on floats, with one group and no connection table.
Output: one GEMM call in which M or N is 1 or, if it spans the batch, the number of samples.
Invariant: no load reaches past the end of a row of weights. The last vector overlaps the one before it instead.
Method: GEMV, as dot products if the weights are contiguous along the inputs, and otherwise as scaled vector additions.

Each weight is used once, so packing weights that change in every step would cost more than the product. Static weights
are better packed (nchwc.py), unless the outputs are too few to keep the multipliers busy.
In training, a large layer waits for all blocks instead, and the threads divide its weights, so that each is loaded once
for several samples. Its time then goes by the number of samples, whatever that is.
"""

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import BufferRef
from tinynet.backends.cpu.conv.igemm import GemmCall, best_tile, bias_fields, operand_fields
from tinynet.backends.cpu.conv.indirection import covering_vectors, strided
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.kernels.copy import CopyLoop, emit_clear, emit_copy
from tinynet.backends.cpu.machine import WORD_BYTES, Machine, Target
from tinynet.backends.cpu.plan_builder import PlanBuilder

# Static weights stay unpacked in a layer with so few outputs and so many inputs, counted in vectors.
_MAX_OUTPUT_VECTORS = 2
_MIN_INPUT_VECTORS = 16


def _uses_dot_products(conv: ConvProblem) -> bool:
    """Whether the weights are contiguous along the inputs."""
    return conv.weight_in_stride == 1


def applies(conv: ConvProblem, ukernel: int, simd_width: int, static_weights: bool) -> bool:
    """Whether an op should be a GEMV. The axis along which its weights are contiguous must fill a vector."""
    if not conv.is_matrix or conv.groups > 1 or conv.connections is not None or ukernel != lib.UKERNEL_BROADCAST:
        return False
    if not _uses_dot_products(conv):
        return conv.outputs >= simd_width and not static_weights
    if static_weights:
        return conv.outputs <= _MAX_OUTPUT_VECTORS * simd_width and conv.inputs >= _MIN_INPUT_VECTORS * simd_width
    return conv.inputs >= simd_width


def estimate(target: Target, conv: ConvProblem) -> float:
    """The cycles for one sample."""
    width = target.simd_width
    if _uses_dot_products(conv):
        dots = best_tile(target, conv.outputs, 1, ceil_div(conv.inputs, width), lib.UKERNEL_DOT)
        return dots.cycles / target.machine.gemv_speedup
    return best_tile(target, 1, ceil_div(conv.outputs, width), conv.inputs, lib.UKERNEL_BROADCAST).cycles


def spans_batch(machine: Machine, conv: ConvProblem, kept_words: int) -> bool:
    """Whether a dense layer takes all blocks in one GEMM, for which a step must keep so many words of activations.

    It needs enough weights to repay the barriers around it, and the activations must add little to the memory.
    """
    weights = conv.weights_per_group
    is_large = conv.is_matrix and conv.groups == 1 and weights >= machine.min_whole_batch_weights
    return is_large and kept_words <= max(weights, machine.whole_batch_bytes // WORD_BYTES)


def whole_batch_cycles(target: Target, conv: ConvProblem, samples: int) -> float:
    """The cycles for one thread to compute all `samples` in one GEMM."""
    width = target.simd_width
    if _uses_dot_products(conv):
        return best_tile(target, conv.outputs, samples, ceil_div(conv.inputs, width), lib.UKERNEL_DOT).cycles
    return best_tile(target, samples, ceil_div(conv.outputs, width), conv.inputs, lib.UKERNEL_BROADCAST).cycles


def _with_shifted_tail(builder: PlanBuilder, x: BufferRef, count: int) -> BufferRef:
    """A copy of `x` whose last partial vector has zeros in front, to match the overlapping last load of weights."""
    width = builder.simd_width
    tail = count % width
    head = count - tail
    scratch = builder.allocate(head + width, batched=True)
    emit_copy(builder, x, scratch, [CopyLoop(head)])
    emit_clear(builder, scratch.shifted(head), width - tail)
    emit_copy(builder, x.shifted(head), scratch.shifted(head + width - tail), [CopyLoop(tail)])
    return scratch


def emit_gemv(builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, whole_batch: bool = False) -> None:
    """Compute a dense op for which `applies` holds.

    With `whole_batch`, that happens in the next stage, and the builder moves on to the batched stage after it.
    """
    width, x = builder.simd_width, operands.x.start
    if _uses_dot_products(conv) and conv.inputs % width:
        x = _with_shifted_tail(builder, x, conv.inputs)
    # Each sample is a block of its own, so its input and its output lie one buffer's size after the previous one's.
    samples = strided(builder.blocks if whole_batch else 1, x.buffer.size, operands.y.start.buffer.size, 0)
    if whole_batch:
        builder.stage = builder.stage.next()
    if _uses_dot_products(conv):
        a, b = operands.weight, x
        starts = covering_vectors(conv.inputs, width)
        m_table, n_table = strided(conv.outputs, conv.weight_out_stride, 1, 1), samples
        k_table = strided(starts, 1, 0) + strided(len(starts), 0, width)
        call, bias_init = GemmCall(builder, lib.UKERNEL_DOT, lib.SPLIT_M, "GEMV inputs"), lib.INIT_M_BIAS
    else:
        a, b = x, operands.weight
        m_table, n_table = samples, strided(covering_vectors(conv.outputs, width), 1, 1, 1)
        k_table = strided(conv.inputs, 1, conv.weight_in_stride)
        call, bias_init = GemmCall(builder, lib.UKERNEL_BROADCAST, lib.SPLIT_N, "GEMV outputs"), lib.INIT_N_BIAS
    call.add(m_table, n_table, k_table, bias_init if operands.vectors else lib.INIT_ZERO)
    fields = operand_fields(builder, a, b, operands.y.start) | bias_fields(builder, operands.vectors, 0)
    call.emit(fields | operands.epilogue.igemm_fields())
    builder.stage = builder.stage.this_or_next(batched=True)
