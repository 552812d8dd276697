"""Rewriting a lowered program so that it needs little memory.

Input: a lowered program for inference.
Output: the same program, in which int8 values are stored as bytes wherever they can be, and each output is a `result`.
Invariant: each output keeps its value, up to the order of the terms of a sum.
Method: rewrite rules, and an analysis of which float32 tensors hold only whole numbers.
"""

from collections.abc import Sequence

import numpy as np

from tinynet.ir.rewrite import Match, Rule, rule
from tinynet.ir.tensor import Spec, Tensor, constant, private_op, scalar
from tinynet.ops.convolution import gather
from tinynet.ops.integer import quantize
from tinynet.ops.movement import concat, reshape, transpose
from tinynet.ops.pointwise import add, equal, floor, greater, maximum, minimum, multiply, subtract
from tinynet.ops.pooling import window_max
from tinynet.ops.reductions import reduce_sum
from tinynet.passes.program import Program

_BYTE_MIN, _BYTE_MAX = -128, 127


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


def whole_valued(nodes: Sequence[Tensor]) -> set[Tensor]:
    """Those of `nodes`, which are in topological order, whose finite values are certainly whole numbers."""
    whole: set[Tensor] = set()
    for node in nodes:
        if node.op is constant:
            is_whole = bool(np.all(node.attrs["value"] == np.floor(node.attrs["value"])))
        elif node.op in (add, subtract, multiply, maximum, minimum, reshape, transpose):
            is_whole = whole.issuperset(node.inputs) or (node.op is subtract and node.inputs[0] is node.inputs[1])
        else:
            is_whole = node.op in (floor, greater, equal)
        if is_whole:
            whole.add(node)
    return whole


def byte_shift(x: Tensor) -> int | None:
    """If `x` is clipped to the range of int8 or of uint8, what to subtract to bring it into that of int8."""
    if x.op is not minimum or x.inputs[0].op is not maximum:
        return None
    low, high = scalar(x.inputs[0].inputs[1]), scalar(x.inputs[1])
    if low is None or high is None:
        return None
    return next((shift for shift in (0, -_BYTE_MIN) if _BYTE_MIN <= low - shift <= high - shift <= _BYTE_MAX), None)


def _store_simulated_int8(program: Program) -> Program:
    """An imported model may simulate 8-bit tensors in float32, as (clip(round(x)) − zero)·scale. Store the bytes."""
    whole = whole_valued(program.nodes)

    def operands(product: Tensor) -> tuple[Tensor, float | None, float | None]:
        x, zero = product.inputs[0], 0.0
        if x.op is subtract:
            return x.inputs[0], scalar(x.inputs[1]), scalar(product.inputs[1])
        return x, zero, scalar(product.inputs[1])

    def store_bytes(match: Match) -> Tensor | None:
        steps, zero, scale = operands(match.node)
        shift = byte_shift(steps)
        if zero is None or scale is None or shift is None or steps.shape != match.node.shape:
            return None
        if operands(match.original)[0] not in whole:
            return None
        return dequantize(to_byte(steps - shift if shift else steps), scale=scale, zero=zero - shift)

    return program.apply_rules("store_simulated_int8", [Rule("store_bytes", [multiply], store_bytes)])


@rule(quantize)
def quantize_early(match: Match) -> Tensor | None:
    """Quantize before ops that only move or select values, so that what those read is bytes too."""
    (x,), attrs = match.node.inputs, match.node.attrs
    if x.op in (reshape, transpose, concat):
        return x.with_inputs([quantize(part, **attrs) for part in x.inputs])
    if x.op is window_max:
        return to_byte(window_max(dequantize(quantize(x.inputs[0], **attrs), scale=1.0), **x.attrs))
    if x.op is dequantize and x.attrs == attrs | {"zero": 0} and not x.inputs[0].inputs:  # an int8 input
        return x.inputs[0]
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
    program = _store_simulated_int8(program)
    program = program.apply_rules("prepare_for_c", [quantize_early, global_pool_as_sum], fixpoint=True)
    return Program(program.inputs, tuple(result(y, position=n) for n, y in enumerate(program.outputs)))
