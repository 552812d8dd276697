"""Recognizing batch norm in a lowered program, and computing the gradient of a ReLU after it from its input.

Input: a lowered `where(relu(batch_norm(x)), dy, 0)`, or the same for a ReLU with an upper bound, such as ReLU6.
Output: a pointwise op of this back end's own, on `x`.
Invariant: it normalizes with the same rounding as the forward pass, so the same elements pass.
Method: rematerialization. Batch norm's own gradient reads `x` in the same kernel, so this saves reading a tensor.
"""

import math
from collections.abc import Mapping

import numpy as np

from tinynet.backends.cpu.fused_ops import ClampGradient, Normalization
from tinynet.ir.rewrite import Match, Uses, rule
from tinynet.ir.tensor import Array, Op, Spec, Tensor, as_tensor, private_op, scalar
from tinynet.ops.normalization import channel_mean
from tinynet.ops.pointwise import POINTWISE, add, maximum, minimum, multiply, subtract, where
from tinynet.ops.pooling import window_pick
from tinynet.ops.reductions import reduce_sum
from tinynet.passes.fusion import FusedKernel, Kernel, reads


@private_op
def batch_norm_relu_backward(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, dy: Tensor, high: Tensor) -> Spec:
    """`dy` where (x − mean)·scale + shift is above 0 and below `high`, and otherwise 0."""
    return x.spec


def _masked(x: Array, mean: Array, scale: Array, shift: Array, dy: Array, high: Array) -> Array:
    normalized = (x - mean) * scale + shift
    return np.where((normalized > 0) & (normalized < high), dy, 0)


POINTWISE[batch_norm_relu_backward] = _masked


def _without_bound(node: Tensor, op: Op[...], otherwise: float) -> tuple[Tensor, float]:
    """The operand and the constant of a `maximum` or `minimum`, or else the node itself and `otherwise`."""
    bound = scalar(node.inputs[1]) if node.op is op else None
    return (node, otherwise) if bound is None else (node.inputs[0], bound)


def unpooled(x: Tensor) -> Tensor:
    """The tensor from which `x` picks the winners of pooling, or else `x` itself."""
    return x.inputs[0] if x.op is window_pick else x


def as_normalization(result: Tensor) -> Normalization | None:
    """The parts of a tensor that is (x − channel_mean(x))·scale + shift, perhaps with constant bounds.

    The mean may also be that of the tensor which x is pooled from.
    """
    node, high = _without_bound(result, minimum, math.inf)
    node, low = _without_bound(node, maximum, -math.inf)
    operands = []
    for op in (add, multiply, subtract):
        if node.op is not op:
            return None
        node, operand = node.inputs
        operands.append(operand)
    shift, scale, mean = operands
    is_batch_norm = (
        mean.op is channel_mean and mean.inputs[0] is unpooled(node) and mean.spec == scale.spec == shift.spec
    )
    return Normalization(node, mean, scale, shift, low, high) if is_batch_norm and low <= high else None


def _clamp_in(condition: Tensor) -> Normalization | None:
    """The batch norm whose ReLU a gradient's `condition` tests: y for a plain one, or else min(y, high − y)."""
    if condition.op is minimum and condition.inputs[1].op is subtract:
        y, distance = condition.inputs
        found = as_normalization(y)
        return found if found and distance.inputs[1] is y and scalar(distance.inputs[0]) == found.high else None
    found = as_normalization(condition)
    return found if found and found.high == math.inf else None


@rule(where)
def mask_by_batch_norm_input(match: Match) -> Tensor | None:
    """Let the ReLU's gradient normalize again, instead of reading the ReLU's result."""
    condition, dy, otherwise = match.node.inputs
    found = _clamp_in(condition)
    if not found or found.low != 0 or scalar(otherwise) != 0 or found.x.spec != match.node.spec:
        return None
    return batch_norm_relu_backward(found.x, found.mean, found.scale, found.shift, dy, as_tensor(found.high))


def recomputed_norm(x: Tensor, rematerialized: Mapping[Tensor, Kernel]) -> Normalization | None:
    """The batch norm that makes `x`, if that need not be kept. Its operands are in memory, since it loads them."""
    found, kernel = as_normalization(x), rematerialized.get(x)
    return found if found and kernel is not None and set(found.tensors) == set(reads(kernel)) else None


def is_channel_sum(y: Tensor) -> bool:
    """Whether `y` sums each channel over the batch."""
    return y.op is reduce_sum and not y.batched and y.size == y.inputs[0].shape[0] == y.shape[0]


def clamp_gradient_after(dx: Tensor, uses: Uses, writers: Mapping[Tensor, FusedKernel]) -> ClampGradient | None:
    """The kernel that takes `dx` through the gradient of a ReLU, if nothing else reads `dx` and it does no more."""
    passed = uses.only_consumer(dx)
    if passed is None or passed not in writers or passed.op not in (where, batch_norm_relu_backward):
        return None
    kernel, (x, *vectors, gradient, constant) = writers[passed], passed.inputs
    bound = scalar(constant)
    if gradient is not dx or bound is None or (passed.op is where and bound != 0) or x.spec != dx.spec:
        return None
    norm = Normalization(x, vectors[0], vectors[1], vectors[2], 0, bound) if vectors else None

    def is_centred_product(term: Tensor) -> bool:
        if not norm or term.op is not multiply or term.inputs[0] is not passed or term.inputs[1].op is not subtract:
            return False
        return term.inputs[1].inputs[0] is x and term.inputs[1].inputs[1] is norm.mean

    sums = list(filter(is_channel_sum, kernel.outputs))
    plain = next((y for y in sums if y.inputs[0] is passed), None)
    centred = next((y for y in sums if is_centred_product(y.inputs[0])), None)
    found = ClampGradient(kernel, passed, x, norm, plain, centred)
    is_all = set(kernel.outputs) == {passed, *found.sums} and set(kernel.loads) == {x, dx, *vectors}
    return found if is_all else None
