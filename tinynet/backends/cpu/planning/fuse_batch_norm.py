"""The gradient of a ReLU after batch norm, from batch norm's input.

Input: a lowered `where(relu(batch_norm(x)), dy, 0)`.
Output: a pointwise op of this back end's own, on `x`.
Invariant: it normalizes with the same rounding as the forward pass, so the same elements pass.
Method: rematerialization. Batch norm's own gradient reads `x` in the same kernel, so this saves reading a tensor.
"""

import numpy as np

from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Spec, Tensor, private_op, scalar
from tinynet.ops.normalization import channel_mean
from tinynet.ops.pointwise import POINTWISE, add, maximum, multiply, subtract, where


@private_op
def batch_norm_relu_backward(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, dy: Tensor) -> Spec:
    """`dy` where (x − mean)·scale + shift is positive, and otherwise 0."""
    return x.spec


POINTWISE[batch_norm_relu_backward] = lambda x, mean, scale, shift, dy: np.where((x - mean) * scale + shift > 0, dy, 0)


@rule(where)
def mask_by_batch_norm_input(match: Match) -> Tensor | None:
    """Let the ReLU's gradient normalize again, instead of reading the ReLU's result."""
    activation, dy, otherwise = match.node.inputs
    operands, node = [], activation
    for op in (maximum, add, multiply, subtract):
        if node.op is not op:
            return None
        node, operand = node.inputs
        operands.append(operand)
    x, (bound, shift, scale, mean) = node, operands
    is_relu = scalar(bound) == 0 and scalar(otherwise) == 0 and x.spec == match.node.spec
    is_batch_norm = mean.op is channel_mean and mean.spec == scale.spec == shift.spec
    return batch_norm_relu_backward(x, mean, scale, shift, dy) if is_relu and is_batch_norm else None
