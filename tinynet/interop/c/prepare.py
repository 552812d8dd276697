"""Rewriting a lowered program so that it needs little memory.

Input: a program for inference, lowered except for `BYTE_OPS`.
Output: the same program, in which int8 values are stored as bytes wherever they can be, and each output is a `result`.
Invariant: each output keeps its value, up to the order of the terms of a sum.
Method: rewrite rules.
"""

import numpy as np

from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Spec, Tensor, constant, private_op
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.integer import dequantize_linear, quantize, quantize_linear, round_to_even, signed_zero_point
from tinynet.ops.movement import concat, reshape, transpose
from tinynet.ops.pooling import window_max
from tinynet.ops.reductions import reduce_sum
from tinynet.passes.program import Program


@private_op
def to_byte(x: Tensor) -> Spec:
    """Whole numbers from −128 to 127, as int8."""
    return Spec(x.shape, x.batched, "int8")


@private_op
def dequantize(x: Tensor, *, scale: float, zero: float = 0.0) -> Spec:
    """(x − zero)·scale for an int8 `x`. It is never stored: its consumers compute it as they load the bytes."""
    return Spec(x.shape, x.batched)


@private_op
def result(x: Tensor, *, position: int) -> Spec:
    """`x`, in the caller's array for the output at `position`."""
    return x.spec


@private_op
def with_zero_point(x: Tensor, *, zero: int) -> Spec:
    """The int8 input of a linear op, whose bytes are its steps plus `zero`. In C, that is what `quantize` stores."""
    return x.spec


BYTE_OPS = quantize_linear, dequantize_linear  # the composites that this pass wants to see whole


@rule(quantize_linear)
def store_bytes(match: Match) -> Tensor:
    """The whole numbers that an imported model holds as float32 are stored as int8."""
    node = match.node
    steps = round_to_even(node.inputs[0] / node.attrs["scale"]) + signed_zero_point(node)
    return dequantize(to_byte(steps), scale=1.0, zero=signed_zero_point(node) - node.attrs["zero_point"])


@rule(dequantize_linear, when=lambda match: match.node.inputs[0].op is dequantize)
def load_bytes(match: Match) -> Tensor | None:
    """Stored bytes are dequantized as they are loaded."""
    (x,), attrs = match.node.inputs, match.node.attrs
    if x.attrs["scale"] != 1:
        return None
    return dequantize(x.inputs[0], scale=attrs["scale"], zero=x.attrs["zero"] + attrs["zero_point"])


@rule((gather, scatter), when=lambda match: bool(match.node.inputs[0].attrs.get("zero_point")))
def mark_zero_point(match: Match) -> Tensor:
    """A linear op must still know its input's zero point when `quantize_early` has moved the `quantize` away."""
    x, *weights = match.node.inputs
    return match.node.with_inputs([with_zero_point(x, zero=x.attrs["zero_point"]), *weights])


@rule(quantize)
def quantize_early(match: Match) -> Tensor | None:
    """Quantize before ops that only move or select values, so that what those read is bytes too."""
    (x,), attrs = match.node.inputs, match.node.attrs
    if x.op in (reshape, transpose, concat):
        return x.with_inputs([quantize(part, **attrs) for part in x.inputs])
    if x.op is window_max:
        return to_byte(window_max(dequantize(quantize(x.inputs[0], **attrs), scale=1.0), **x.attrs))
    if x.op is dequantize and x.attrs == {"scale": attrs["scale"], "zero": attrs["zero_point"] or 0}:
        # The two ops cancel, unless the bytes can hold −128, which a symmetric `quantize` raises to −127. Bytes that
        # the model computes can; those that the caller passes are taken to be in range.
        may_be_too_low = attrs["zero_point"] is None and x.inputs[0].inputs
        return None if may_be_too_low else x.inputs[0]
    return None


@rule(gather)
def global_pool_as_sum(match: Match) -> Tensor | None:
    """Average pooling of a whole image is a sum. That joins the loop before it, and so the image is never stored."""
    (x, weight, *bias), geometry = match.node.inputs, match.node.attrs["geometry"]
    if bias or weight.op is not constant or np.ptp(weight.attrs["value"]) or geometry.table or not geometry.axes:
        return None
    if not geometry.groups == geometry.wide_channels == geometry.narrow_channels:
        return None
    if any((axis.narrow, axis.kernel, axis.dilation, axis.offset) != (1, axis.wide, 1, 0) for axis in geometry.axes):
        return None
    return reduce_sum(x, axes=tuple(range(1, len(x.shape))), batch=False) * float(weight.attrs["value"].flat[0])


def prepare(program: Program) -> Program:
    """Apply the rules above, and mark the outputs."""
    program = program.lower(rules=[store_bytes, load_bytes]).apply_rules("mark_zero_points", [mark_zero_point])
    program = program.apply_rules("prepare_for_c", [quantize_early, global_pool_as_sum], fixpoint=True)
    return Program(program.inputs, tuple(result(y, position=n) for n, y in enumerate(program.outputs)))
