"""Activations that the elementwise interpreter computes in one instruction.

Input: a GELU, its derivative, or the rounding of an imported int8 model, during lowering.
Output: a pointwise op of this back end's own.
Invariant: the result follows the same formula, up to rounding.
Method: instruction selection before macro expansion. Expanded, the first two would share a dozen ops, and so store
tensors that are quicker to compute again.
"""

import numpy as np

from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Spec, Tensor, as_tensor, private_op
from tinynet.ops.activations import gelu, gelu_slope
from tinynet.ops.integer import byte_range, quantize_linear
from tinynet.ops.pointwise import POINTWISE, maximum, minimum
from tinynet.passes.lower import lower


@private_op
def fused_gelu(x: Tensor) -> Spec:
    """`gelu`."""
    return x.spec


@private_op
def fused_gelu_slope(x: Tensor) -> Spec:
    """`gelu_slope`."""
    return x.spec


@private_op
def fused_round(x: Tensor) -> Spec:
    """The nearest whole number, with ties going to the even one."""
    return x.spec


POINTWISE[fused_round] = np.rint
# These NumPy definitions, which fold constants, are those of the composites.
POINTWISE[fused_gelu] = lambda x: lower([gelu(as_tensor(x))])[0].attrs["value"]
POINTWISE[fused_gelu_slope] = lambda x: lower([gelu_slope(as_tensor(x))])[0].attrs["value"]


@rule((gelu, gelu_slope))
def fuse_gelu(match: Match) -> Tensor:
    """Keep a GELU or its derivative whole."""
    return (fused_gelu if match.node.op is gelu else fused_gelu_slope)(*match.node.inputs)


@rule(quantize_linear)
def fuse_rounding(match: Match) -> Tensor:
    """Round with one instruction, where the portable form takes thirteen."""
    attrs = match.node.attrs
    low, high = byte_range(unsigned=attrs["unsigned"])
    return minimum(maximum(fused_round(match.node.inputs[0] / attrs["scale"]) + attrs["zero_point"], low), high)
