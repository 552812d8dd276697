"""Turning linear ops into `fused_linear` ops, which absorb the elementwise ops after them.

Input: a lowered program.
Output: the same program with no `gather`, `scatter` or batched int8 tensor left.
Invariant: an op is absorbed only if nothing else reads the linear op's result.
Method: epilogue fusion by term rewriting. A clamp is absorbed by any linear op, and a leaky ReLU by a convolution on
floats. A scale, a bias and the quantization for the next layer are absorbed by an integer op.
"""

import numpy as np

from tinynet.backends.cpu.fused_ops import NO_EPILOGUE, epilogue_of, fused_linear, is_integer_linear, with_epilogue
from tinynet.backends.cpu.planning.int8_packing import Int8Packer
from tinynet.ir.rewrite import Match, OpsWhere, Rule, rule
from tinynet.ir.tensor import Spec, Tensor, as_tensor, is_filled, scalar
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.integer import quantize
from tinynet.ops.movement import reshape
from tinynet.ops.pointwise import add, broadcast_like, maximum, minimum, multiply, where
from tinynet.passes.program import Program

_LINEAR = (gather, scatter)


@rule(OpsWhere(lambda _: True), when=lambda match: match.node.dtype == "int8" and match.node.batched)
def check_int8_use(match: Match) -> Tensor | None:
    """Activations exist as int8 only in packed words, which only linear ops can read."""
    node, uses = match.original, match.uses
    if node.op is not quantize or uses.is_output(node) or any(user.op not in _LINEAR for user in uses.consumers(node)):
        raise ValueError("an int8 tensor must go from quantize straight into dense, conv or deconv")
    return None


@rule(_LINEAR)
def float_linear(match: Match) -> Tensor:
    """A gather or scatter starts with an empty epilogue."""
    node = match.node
    return fused_linear(*node.inputs, geometry=node.attrs["geometry"], transposed=node.op is scatter)


def _follows_linear(match: Match) -> bool:
    first = match.node.inputs[0]
    return first.op is fused_linear and first.spec == match.node.spec and match.is_only_consumer(0)


@rule((maximum, minimum), when=_follows_linear)
def absorb_clamp(match: Match) -> Tensor | None:
    """A maximum or minimum with a scalar constant, such as ReLU, moves both bounds of the epilogue."""
    linear, operand = match.node.inputs
    if (bound := scalar(operand)) is None:
        return None
    epilogue, limit = epilogue_of(linear), max if match.node.op is maximum else min
    return with_epilogue(linear, low=limit(epilogue.low, bound), high=limit(epilogue.high, bound))


def _channel_values(operand: Tensor, result: Tensor) -> Tensor | None:
    """An operand as a vector with a value for each channel of `result`, or None if it varies in any other way."""
    per_channel_shape = (result.shape[0], *[1] * (len(result.shape) - 1))
    if operand.batched or (operand.size > 1 and operand.shape != per_channel_shape):
        return None
    return reshape(broadcast_like(operand, Spec(per_channel_shape, False)), shape=(-1,))


@rule((add, multiply), when=_follows_linear)
def absorb_scale_or_bias(match: Match) -> Tensor | None:
    """An integer op computes sum · scale + bias before its clamp, so it takes those only in that order."""
    node = match.node
    linear, operand = node.inputs
    if not is_integer_linear(linear) or epilogue_of(linear) != NO_EPILOGUE:
        return None
    words, weight, bias, scale, *initial_sums = linear.inputs
    if not is_filled(bias, 0) or (values := _channel_values(operand, node)) is None:
        return None
    if node.op is add:
        return linear.with_inputs([words, weight, values, scale, *initial_sums])
    return linear.with_inputs([words, weight, bias, values, *initial_sums]) if is_filled(scale, 1) else None


def _is_leaky_relu_of_linear(match: Match) -> bool:
    """Whether a node is where(y, y, y · slope), for a linear op y that nothing else reads."""
    condition, y, product = match.node.inputs
    if y.op is not fused_linear or condition is not y or product.op is not multiply or product.inputs[0] is not y:
        return False
    uses_in_pattern = 3
    return match.uses.count(match.original.inputs[0]) == uses_in_pattern and match.is_only_consumer(2)


@rule(where, when=_is_leaky_relu_of_linear)
def absorb_leaky_relu(match: Match) -> Tensor | None:
    """A leaky ReLU or a PReLU becomes the slopes of a convolution. Dense and depthwise kernels take none."""
    linear, slope = match.node.inputs[2].inputs
    x, weight, *vectors = linear.inputs
    is_convolution = linear.attrs["geometry"].groups == 1 and linear.size > linear.shape[0]
    if not is_convolution or len(vectors) > 1 or epilogue_of(linear) != NO_EPILOGUE:
        return None
    if linear.spec != match.node.spec or (slopes := _channel_values(slope, linear)) is None:
        return None
    bias = vectors[0] if vectors else as_tensor(np.zeros(linear.shape[0]))
    return fused_linear(x, weight, bias, slopes, **linear.attrs)


def fuse_epilogues(program: Program, packer: Int8Packer) -> Program:
    """Run the pass. `packer` rewrites the integer ops, and keeps what it needs to pack their weights."""
    integer_linear = Rule("integer_linear", _LINEAR, packer.rewrite, lambda match: match.node.inputs[0].op is quantize)
    rules = [check_int8_use, integer_linear, float_linear, absorb_clamp, absorb_scale_or_bias, absorb_leaky_relu]
    return program.apply_rules("fuse_epilogues", rules)
