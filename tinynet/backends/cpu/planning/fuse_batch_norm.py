"""Recognizing batch norm in a lowered program, and computing the gradient of a ReLU after it from its input.

Input: a lowered `where(relu(batch_norm(x)), dy, 0)`, or the same for a ReLU with an upper bound, such as ReLU6.
Output: a pointwise op of this back end's own, on `x`.
Invariant: it normalizes with the same rounding as the forward pass, so the same elements pass.
Method: rematerialization. Batch norm's own gradient reads `x` in the same kernel, so this saves reading a tensor.
"""

import math

import numpy as np

from tinynet.backends.cpu.fused_ops import Normalization
from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Array, Op, Spec, Tensor, as_tensor, private_op, scalar
from tinynet.ops.normalization import channel_mean
from tinynet.ops.pointwise import POINTWISE, add, maximum, minimum, multiply, subtract, where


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


def as_normalization(result: Tensor) -> Normalization | None:
    """The parts of a tensor that is (x − channel_mean(x))·scale + shift, perhaps with constant bounds."""
    node, high = _without_bound(result, minimum, math.inf)
    node, low = _without_bound(node, maximum, -math.inf)
    operands = []
    for op in (add, multiply, subtract):
        if node.op is not op:
            return None
        node, operand = node.inputs
        operands.append(operand)
    shift, scale, mean = operands
    is_batch_norm = mean.op is channel_mean and mean.inputs[0] is node and mean.spec == scale.spec == shift.spec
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
