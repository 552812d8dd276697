"""Rules that replace a linear op by a form that the CPU kernels compute faster.

Input: a gather, a scatter or a weight gradient, during lowering.
Output: an equivalent graph, which is lowered in turn.
Invariant: the result is the same up to the order of summation, and exactly the same for integers.
Method: algebraic simplification by term rewriting.
"""

import math

from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Spec, Tensor
from tinynet.ops.convolution import gather, per_channel, scatter, weight_gradient
from tinynet.ops.movement import reshape
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.reductions import sum_
from tinynet.passes.fold_upsample import UPSAMPLING_RULES, fold_upsampled_int8_input, pooling_weight


def _is_global_float_op(match: Match) -> bool:
    """Whether an op on floats has one window, which is the whole image."""
    axes = match.node.attrs["geometry"].axes
    whole = all(axis._replace(stride=1) == Axis(axis.wide, 1, axis.wide) for axis in axes)
    return bool(axes) and whole and match.node.inputs[0].dtype != "int8"


@rule((gather, scatter), when=_is_global_float_op)
def global_pooling_as_sum(match: Match) -> Tensor | None:
    """Average pooling over the whole image is a scaled sum, and its adjoint is a broadcast."""
    node, weight = match.node, pooling_weight(match.node)
    if weight is None:
        return None
    x = node.inputs[0]
    if node.op is gather:
        return sum_(x, axis=range(1, len(x.shape)), keepdims=True) * weight
    return broadcast_like(x * weight, node)


@rule((gather, scatter, weight_gradient), when=_is_global_float_op)
def global_conv_as_dense(match: Match) -> Tensor | None:
    """A convolution whose window is the whole image is a dense layer on the flattened image."""
    node, old = match.node, match.node.attrs["geometry"]
    if old.groups > 1 or old.table:
        return None
    new = Geometry((), math.prod(old.wide_shape), old.narrow_channels)
    x, other, *bias = node.inputs  # `other` is the weight, or the narrow side of a weight gradient
    if node.op is scatter:
        bias = [broadcast_like(per_channel(b, node), Spec(node.shape, False)) for b in bias]
    other = reshape(other, shape=(-1,) if node.op is weight_gradient else new.weight_shape)
    flat = node.op(reshape(x, shape=(-1,)), other, *(reshape(b, shape=(-1,)) for b in bias), geometry=new)
    return reshape(flat, shape=node.shape)


CONV_RULES = (*UPSAMPLING_RULES, fold_upsampled_int8_input, global_pooling_as_sum, global_conv_as_dense)
