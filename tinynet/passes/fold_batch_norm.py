"""Folding batch norm into the linear op before it, for inference.

Input: an inference graph that is not yet lowered and has no layer marks, and the batch norms to fold.
Output: the graph with each of those norms and its dense, conv or deconv op replaced by one such op.
Invariant: the new weights are ops on the old variables, not copies of their values, so they follow every change of
them. A back end computes them again only after such a change.
Method: batch norm folding. With gain = scale / sqrt(variance + eps), the weights become weight·gain, and the bias
becomes (bias − mean)·gain + shift.
"""

from collections.abc import Container, Sequence

import numpy as np

from tinynet.ir.rewrite import Match, Rule, Uses, apply_rules
from tinynet.ir.tensor import Shape, Tensor, as_tensor, topological
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.movement import reshape
from tinynet.ops.normalization import batch_norm_inference
from tinynet.ops.pointwise import sqrt

# The largest |mean·gain| that is folded. The folded sums hold an offset of that size, which the bias then cancels, so
# an output of size 1 is off by about that many rounding errors.
_LARGEST_OFFSET = 64.0


def foldable_batch_norms(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The batch norms that are the only consumer of a linear op."""
    nodes = topological(outputs)
    uses = Uses(outputs, nodes)
    return [
        node
        for node in nodes
        if node.op is batch_norm_inference
        and node.inputs[0].op in (dense, conv, deconv)
        and uses.only_consumer(node.inputs[0]) is node
    ]


def folds_accurately(norm: Tensor) -> bool:
    """Whether folding a batch norm keeps its accuracy, with the values that its variables have now."""
    values = [x.host().astype(np.float64) for x in norm.inputs[1:] if isinstance(x, Variable)]
    if len(values) < len(norm.inputs[1:]):  # a computed operand has no value to judge yet
        return False
    scale, _, mean, variance = values
    return bool(np.all(np.square(mean * scale) <= _LARGEST_OFFSET**2 * (variance + norm.attrs["eps"])))


def output_channel_shape(linear: Tensor) -> Shape:
    """A shape for a linear op's weights in which axes 0 and 2 together count its output channels."""
    weight = linear.inputs[1]
    if linear.op is not deconv:
        return 1, 1, weight.shape[0], -1
    groups = linear.attrs["groups"]  # the weights are (groups · inputs of a group, outputs of a group, *kernel)
    return groups, weight.shape[0] // groups, weight.shape[1], -1


def _fold_into_linear(match: Match) -> Tensor:
    linear, scale, shift, mean, variance = match.node.inputs
    x, weight, *optional_bias = linear.inputs
    bias = optional_bias[0] if optional_bias else as_tensor(0.0)
    gain = scale / sqrt(variance + match.node.attrs["eps"])
    by_channel = output_channel_shape(linear)
    scaled = reshape(weight, shape=by_channel) * reshape(gain, shape=(by_channel[0], 1, -1, 1))
    return linear.op(x, reshape(scaled, shape=weight.shape), (bias - mean) * gain + shift, **linear.attrs)


def fold_batch_norms(outputs: Sequence[Tensor], norms: Container[Tensor]) -> list[Tensor]:
    """Fold `norms`, which are some or all of the graph's `foldable_batch_norms`."""
    fold = Rule("fold_into_linear", [batch_norm_inference], _fold_into_linear, lambda match: match.original in norms)
    return apply_rules("fold_batch_norm", outputs, [fold])
