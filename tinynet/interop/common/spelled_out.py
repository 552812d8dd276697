"""Recognizing the ops that a file spells out in arithmetic, as older opsets and some converters must.

Input: an imported graph, before any transposes have moved.
Output: the same graph with `layer_norm`, `gelu` and `hard_swish` in place of their formulas, and with `erf` expanded.
Invariant: each value stays the same up to rounding.
Method: pattern matching, in which products are compared whatever the order of their factors.
"""

import math
from collections.abc import Sequence

from tinynet.interop.common.emulated_math import erf
from tinynet.ir.rewrite import Match, Rule, apply_rules, expand, rule
from tinynet.ir.tensor import Array, Op, Tensor, as_tensor, constant, scalar
from tinynet.ops.activations import clip, gelu, hard_swish
from tinynet.ops.normalization import layer_norm, standardize
from tinynet.ops.pointwise import add, divide, multiply, power, sqrt, subtract
from tinynet.ops.reductions import mean

_PRODUCT_DEPTH = 2  # enough for a number and two tensors
_TOLERANCE = 1e-6  # of the numbers in a formula, which files round to float32


def _number(x: Tensor) -> float | None:
    """The value of a constant that cannot change the shape of what it is combined with."""
    return scalar(x) if len(x.shape) <= 1 else None


def _factors(x: Tensor, depth: int = _PRODUCT_DEPTH) -> tuple[float, list[Tensor]]:
    """`x` as a number times some tensors."""
    if (number := _number(x)) is not None:
        return number, []
    if depth and x.op is multiply:
        (first, left), (second, right) = (_factors(operand, depth - 1) for operand in x.inputs)
        return first * second, left + right
    if depth and x.op is divide and (divisor := _number(x.inputs[1])):
        number, tensors = _factors(x.inputs[0], depth - 1)
        return number / divisor, tensors
    return 1.0, [x]


def _offset(x: Tensor) -> tuple[Tensor, float]:
    """`x` as a tensor plus a number."""
    for tensor, other in (x.inputs, x.inputs[::-1]) if x.op is add else ():
        if (number := _number(other)) is not None:
            return tensor, number
    return x, 0.0


def _are_close(actual: Sequence[float], expected: Sequence[float]) -> bool:
    return all(math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in zip(actual, expected, strict=True))


def _multiple_of(y: Tensor, x: Tensor) -> float:
    """The number by which `y` is a multiple of `x`, or NaN."""
    if y is x:
        return 1.0
    number, tensors = _factors(y, 1)
    return number if tensors == [x] else math.nan


def _gated_activation(x: Tensor, gate: Tensor, scale: float) -> Op[...] | None:
    """The activation that scale·x·gate is: x·(1 + erf(x/√2))/2, or x·clip(x/6 + 1/2, 0, 1) in any scaling."""
    inner, shift = _offset(gate)
    if inner.op is erf:
        return gelu if _are_close((scale, shift, _multiple_of(inner.inputs[0], x)), (0.5, 1, 0.5**0.5)) else None
    if gate.op is clip and gate.attrs["low"] == 0:
        (inner, shift), high = _offset(gate.inputs[0]), gate.attrs["high"]
        numbers = scale * high, 2 * shift, 6 * _multiple_of(inner, x)
        return hard_swish if _are_close(numbers, (1, high, high)) else None
    return None


@rule((multiply, divide))
def recognize_gated_activation(match: Match) -> Tensor | None:
    scale, tensors = _factors(match.node)
    for x, gate in (tensors, tensors[::-1]) if len(tensors) == 2 else ():
        if x.shape == match.node.shape and (op := _gated_activation(x, gate, scale)) is not None:
            return op(x)
    return None


def _is_square(y: Tensor, x: Tensor) -> bool:
    return set(y.inputs) == {x} and (y.op is multiply or (y.op is power and y.attrs["exponent"] == 2))


@rule(divide, when=lambda match: match.node.inputs[0].op is subtract and match.node.inputs[1].op is sqrt)
def recognize_standardization(match: Match) -> Tensor | None:
    """(x − mean(x)) / sqrt(mean((x − mean(x))²) + eps)."""
    centred, deviation = match.node.inputs
    (x, average), (variance, eps) = centred.inputs, _offset(deviation.inputs[0])
    if average.op is not mean or average.inputs != (x,) or variance.op is not mean or variance.attrs != average.attrs:
        return None
    within_sample = average.attrs["keepdims"] and not average.attrs["batch"]
    if eps <= 0 or not within_sample or not _is_square(variance.inputs[0], centred):
        return None
    return standardize(x, axis=average.attrs["axis"], groups=None, eps=eps)


def _along_axes(other: Tensor, x: Tensor) -> Array | None:
    """The values of a constant that has one for each cell of the axes that `x` was standardized over."""
    axes = x.attrs["axis"]
    wanted = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    fits = other.op is constant and other.shape and (1,) * (len(x.shape) - len(other.shape)) + other.shape == wanted
    return other.attrs["value"].reshape([x.shape[axis] for axis in axes]) if fits else None


@rule(add)
def recognize_layer_norm(match: Match) -> Tensor | None:
    """A standardization, times a scale, plus a shift."""
    for product, offset in (match.node.inputs, match.node.inputs[::-1]):
        for x, factor in (product.inputs, product.inputs[::-1]) if product.op is multiply else ():
            if x.op is standardize and x.attrs["groups"] is None and x.size > 1:
                scale, shift = _along_axes(factor, x), _along_axes(offset, x)
                if scale is not None and shift is not None and scale.size > 1:
                    vectors = as_tensor(scale), as_tensor(shift)
                    return layer_norm(x.inputs[0], *vectors, axis=x.attrs["axis"], eps=x.attrs["eps"])
    return None


def recognize_spelled_out(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Run the pass, and return what becomes of each tensor."""
    rules = [recognize_gated_activation, recognize_standardization, recognize_layer_norm]
    recognized = apply_rules("recognize_spelled_out", tensors, rules)
    return apply_rules("expand_erf", recognized, [Rule("expand_erf", [erf], lambda match: expand(match.node))])
