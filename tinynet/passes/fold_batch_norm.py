"""Folding batch norm into the linear op before it, for inference."""

from collections.abc import Container, Sequence

import numpy as np

from tinynet.ir.rewrite import consumers
from tinynet.ir.tensor import Shape, Tensor, as_tensor, topological
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.movement import reshape
from tinynet.ops.normalization import batch_norm_inference
from tinynet.ops.pointwise import sqrt

# Folding adds mean·gain to sums that it then cancels from, which costs that many roundings of a unit output.
_LARGEST_OFFSET = 64.0


def foldable_batch_norms(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The batch norms that directly follow a linear op that nothing else reads. Layer marks must be gone."""
    nodes = topological(outputs)
    users = consumers(nodes)
    return [
        node
        for node in nodes
        if node.op is batch_norm_inference
        and node.inputs[0].op in (dense, conv, deconv)
        and len(users[node.inputs[0]]) == 1
        and node.inputs[0] not in outputs
    ]


def folds_accurately(norm: Tensor) -> bool:
    """Whether folding keeps accuracy with the values that the statistics have now."""
    values = [v.host().astype(np.float64) for v in norm.inputs[1:] if isinstance(v, Variable)]
    if len(values) != 4:
        return False
    scale, _, mean, variance = values
    return bool(np.all(np.square(mean * scale) <= _LARGEST_OFFSET**2 * (variance + norm.attrs["eps"])))


def output_channel_shape(linear: Tensor) -> Shape:
    """A shape for a linear op's weights in which axes 0 and 2 together count its output channels."""
    weight = linear.inputs[1]
    if linear.op is not deconv:
        return 1, 1, weight.shape[0], -1
    groups = linear.attrs["groups"]  # weights are (groups · inputs, outputs of the group, ...)
    return groups, weight.shape[0] // groups, weight.shape[1], -1


def _folded(norm: Tensor) -> Tensor:
    linear, scale, shift, mean, variance = norm.inputs
    x, weight, *bias = linear.inputs
    gain = scale / sqrt(variance + norm.attrs["eps"])
    split = output_channel_shape(linear)
    gains = reshape(gain, shape=(split[0], 1, -1, 1))
    weight = reshape(reshape(weight, shape=split) * gains, shape=weight.shape)
    return linear.op(x, weight, ((bias[0] if bias else as_tensor(0.0)) - mean) * gain + shift, **linear.attrs)


def fold_batch_norms(outputs: Sequence[Tensor], norms: Container[Tensor]) -> list[Tensor]:
    """Fold `norms`. The new weights are ops on the old ones, which a back end computes again only when those change."""
    done: dict[Tensor, Tensor] = {}
    for node in topological(outputs):
        rebuilt = node.with_inputs([done[x] for x in node.inputs])
        done[node] = _folded(rebuilt) if node in norms else rebuilt
    return [done[output] for output in outputs]
