"""Ops that work value by value. Shapes broadcast as in NumPy, and an unbatched tensor is the same for every sample."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import Parameter, Signature

import numpy as np

from tinynet._util.checks import check_bool, check_float, check_shape
from tinynet.ir.tensor import Array, Op, Operand, Shape, Spec, Tensor, as_tensor, composite, primitive

# The pointwise primitives, each with its definition.
POINTWISE: dict[Op[...], Callable[..., Array]] = {}

_broadcast_shapes = lru_cache(256)(np.broadcast_shapes)


def _common(*tensors: Tensor | Spec) -> Spec:
    shape: Shape = ()
    batched = False
    for tensor in tensors:
        if tensor.dtype != "float32":
            raise ValueError(f"arithmetic needs float32 tensors, not {tensor.dtype}")
        batched = batched or tensor.batched
        if tensor.shape and tensor.shape != shape:
            try:
                shape = _broadcast_shapes(shape, tensor.shape) if shape else tensor.shape
            except ValueError:
                raise ValueError(f"shapes {shape} and {tensor.shape} do not broadcast together") from None
    return Spec(shape, batched)


def _pointwise(
    name: str, arity: int, definition: Callable[..., Array], gradient: Callable[..., Sequence[Tensor | None]] | None
) -> Op[...]:
    """`gradient(dy, y, *inputs)`; None for an op that is flat almost everywhere."""

    def rule(*inputs: Tensor) -> Spec:
        if len(inputs) != arity:
            raise TypeError(f"{name} takes {arity} tensors, not {len(inputs)}")
        return _common(*inputs)

    rule.__name__ = name
    arguments = (["x"], ["a", "b"], ["condition", "a", "b"])[arity - 1]
    vars(rule)["__signature__"] = Signature([Parameter(a, Parameter.POSITIONAL_OR_KEYWORD) for a in arguments])
    op = primitive(rule)
    op.differentiate(lambda y, dy: gradient(dy, y, *y.inputs) if gradient else [None] * arity)
    POINTWISE[op] = definition
    return op


def _where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition > 0, a, b)


def _share(dy: Tensor, first_wins: Tensor, tie: Tensor) -> tuple[Tensor, Tensor]:
    first = dy * (first_wins + 0.5 * tie)
    return first, dy - first


add = _pointwise("add", 2, np.add, lambda dy, y, a, b: (dy, dy))
subtract = _pointwise("subtract", 2, np.subtract, lambda dy, y, a, b: (dy, -dy))
multiply = _pointwise("multiply", 2, np.multiply, lambda dy, y, a, b: (dy * b, dy * a))
divide = _pointwise("divide", 2, np.divide, lambda dy, y, a, b: (dy / b, -dy * y / b))
maximum = _pointwise("maximum", 2, np.maximum, lambda dy, y, a, b: _share(dy, a > b, equal(a, b)))
minimum = _pointwise("minimum", 2, np.minimum, lambda dy, y, a, b: _share(dy, a < b, equal(a, b)))
greater = _pointwise("greater", 2, np.greater, None)  # 1 or 0
equal: Op[...] = _pointwise("equal", 2, np.equal, None)
where: Op[...] = _pointwise(  # a where the condition is above zero, else b
    "where", 3, _where, lambda dy, y, c, a, b: (None, where(c, dy, 0), where(c, 0, dy))
)
abs_ = _pointwise("abs", 1, np.abs, lambda dy, y, x: [dy * ((x > 0) - (x < 0))])
floor = _pointwise("floor", 1, np.floor, None)
sqrt = _pointwise("sqrt", 1, np.sqrt, lambda dy, y, x: [dy * 0.5 / y])
exp = _pointwise("exp", 1, np.exp, lambda dy, y, x: [dy * y])
log = _pointwise("log", 1, np.log, lambda dy, y, x: [dy / x])
log1p = _pointwise("log1p", 1, np.log1p, lambda dy, y, x: [dy / (x + 1)])
tanh = _pointwise("tanh", 1, np.tanh, lambda dy, y, x: [dy * (1 - y * y)])
sigmoid = _pointwise("sigmoid", 1, lambda x: 1 / (1 + np.exp(-x)), lambda dy, y, x: [dy * (y - y * y)])


@primitive
def broadcast(x: Tensor, *, shape: Shape, batched: bool) -> Spec:
    """`x` repeated to fill a larger shape, or the batch; with its own shape, a plain copy."""
    return _common(x, Spec(check_shape(shape, "shape"), check_bool(batched, "batched")))


broadcast.differentiate(lambda y, dy: [dy])
POINTWISE[broadcast] = lambda x: x


def broadcast_like(x: Operand, like: Tensor | Spec) -> Tensor:
    x = as_tensor(x)
    if x.shape == like.shape and x.batched >= like.batched:
        return x
    return broadcast(x, shape=like.shape, batched=like.batched)


@composite
def stop_gradient(x: Tensor) -> Tensor:
    """`x`, treated as a constant by gradients."""
    return x


stop_gradient.differentiate(lambda y, dy: [None])


@composite
def power(x: Tensor, *, exponent: float) -> Tensor:
    """x ** exponent, for a fixed exponent."""
    exponent = check_float(exponent, "the exponent")
    if exponent < 0:
        return 1 / x**-exponent
    if exponent == 0:
        return broadcast_like(1.0, x)
    if exponent == 0.5:
        return sqrt(x)
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if not exponent.is_integer():
        return exp(log(x) * exponent)
    magnitude = exp(log(abs(x)) * exponent)
    return where(x, magnitude, -magnitude) if exponent % 2 else magnitude


@power.differentiate
def _(y: Tensor, dy: Tensor) -> list[Tensor | None]:
    exponent = y.attrs["exponent"]
    return [dy * (exponent * y.inputs[0] ** (exponent - 1)) if exponent else None]


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Horner's rule, highest power first."""
    total = as_tensor(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def small_sine(angle: Tensor) -> Tensor:
    """The sine of an angle within ±π/2, by its Taylor series."""
    return angle * polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5, -1, -1)])
