"""Pointwise (elementwise) ops. Shapes broadcast as in NumPy, and an unbatched tensor broadcasts over the batch."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import Parameter, Signature

import numpy as np

from tinynet._util.checks import check_bool, check_float, check_shape
from tinynet.ir.tensor import Array, Op, Operand, Shape, Spec, Tensor, as_tensor, composite, primitive, scalar

# The pointwise primitives, each with its definition in NumPy.
POINTWISE: dict[Op[...], Callable[..., Array]] = {}

_OPERAND_NAMES = {1: ["x"], 2: ["a", "b"], 3: ["condition", "a", "b"]}  # by arity, for help()
_LARGEST_MULTIPLIED_POWER = 4  # higher powers go through exp and log
_SINE_TERMS = 6  # of the Taylor series, which is then within 6e-8 up to π/2

_broadcast_shapes = lru_cache(256)(np.broadcast_shapes)  # NumPy's takes microseconds, and tracing calls it often


def _broadcast_type(*tensors: Tensor | Spec) -> Spec:
    """The type to which all operands broadcast."""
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
    name: str,
    arity: int,
    doc: str,
    definition: Callable[..., Array],
    gradient: Callable[..., Sequence[Tensor | None]] | None,
) -> Op[...]:
    """Declare a pointwise primitive.

    `gradient(dy, y, *inputs)` gives the gradient of each input. It is None for an op that is piecewise constant.
    """

    def rule(*inputs: Tensor) -> Spec:
        if len(inputs) != arity:
            raise TypeError(f"{name} takes {arity} tensors, not {len(inputs)}")
        return _broadcast_type(*inputs)

    rule.__name__, rule.__doc__ = name, doc
    parameters = [Parameter(operand, Parameter.POSITIONAL_OR_KEYWORD) for operand in _OPERAND_NAMES[arity]]
    vars(rule)["__signature__"] = Signature(parameters)
    op = primitive(rule)
    op.differentiate(lambda y, dy: gradient(dy, y, *y.inputs) if gradient else [None] * arity)
    POINTWISE[op] = definition
    return op


def _where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition > 0, a, b)


def _split_gradient(dy: Tensor, first_wins: Tensor, tie: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of a maximum or minimum: the winning operand takes `dy`, and in a tie each takes half."""
    first = dy * (first_wins + 0.5 * tie)
    return first, dy - first


add = _pointwise("add", 2, "a + b.", np.add, lambda dy, y, a, b: (dy, dy))
subtract = _pointwise("subtract", 2, "a − b.", np.subtract, lambda dy, y, a, b: (dy, -dy))
multiply = _pointwise("multiply", 2, "a·b.", np.multiply, lambda dy, y, a, b: (dy * b, dy * a))
divide = _pointwise("divide", 2, "a / b.", np.divide, lambda dy, y, a, b: (dy / b, -dy * y / b))
maximum = _pointwise(
    "maximum", 2, "The larger of a and b.", np.maximum, lambda dy, y, a, b: _split_gradient(dy, a > b, equal(a, b))
)
minimum = _pointwise(
    "minimum", 2, "The smaller of a and b.", np.minimum, lambda dy, y, a, b: _split_gradient(dy, a < b, equal(a, b))
)
greater = _pointwise("greater", 2, "1 where a > b, else 0.", np.greater, None)
equal: Op[...] = _pointwise("equal", 2, "1 where a equals b, else 0.", np.equal, None)
where: Op[...] = _pointwise(
    "where",
    3,
    "a where the condition is above zero, else b.",
    _where,
    lambda dy, y, c, a, b: (None, where(c, dy, 0), where(c, 0, dy)),
)
abs_ = _pointwise("abs", 1, "|x|.", np.abs, lambda dy, y, x: [dy * ((x > 0) - (x < 0))])
floor = _pointwise("floor", 1, "The largest whole number that is at most x.", np.floor, None)
sqrt = _pointwise("sqrt", 1, "The square root.", np.sqrt, lambda dy, y, x: [dy * 0.5 / y])
exp = _pointwise("exp", 1, "e to the power x.", np.exp, lambda dy, y, x: [dy * y])
log = _pointwise("log", 1, "The natural logarithm.", np.log, lambda dy, y, x: [dy / x])
log1p = _pointwise("log1p", 1, "log(1 + x), accurate for small x.", np.log1p, lambda dy, y, x: [dy / (x + 1)])
sin: Op[...] = _pointwise("sin", 1, "The sine of an angle in radians.", np.sin, lambda dy, y, x: [dy * cos(x)])
cos: Op[...] = _pointwise("cos", 1, "The cosine of an angle in radians.", np.cos, lambda dy, y, x: [-dy * sin(x)])
tanh = _pointwise("tanh", 1, "The hyperbolic tangent.", np.tanh, lambda dy, y, x: [dy * (1 - y * y)])
sigmoid = _pointwise(
    "sigmoid", 1, "1 / (1 + exp(−x)).", lambda x: 1 / (1 + np.exp(-x)), lambda dy, y, x: [dy * (y - y * y)]
)


@primitive
def broadcast(x: Tensor, *, shape: Shape, batched: bool) -> Spec:
    """`x` repeated to fill a larger shape, or the batch; with its own shape, a plain copy."""
    return _broadcast_type(x, Spec(check_shape(shape, "shape"), check_bool(batched, "batched")))


broadcast.differentiate(lambda y, dy: [dy])
POINTWISE[broadcast] = lambda x: x


def broadcast_like(x: Operand, like: Tensor | Spec) -> Tensor:
    """`x` broadcast to the type of `like`, with no new node if it has that type already."""
    x = as_tensor(x)
    if x.shape == like.shape and (x.batched or not like.batched):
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
    if not exponent.is_integer():
        return exp(log(x) * exponent)
    if exponent <= _LARGEST_MULTIPLIED_POWER:
        return math.prod([x] * (int(exponent) - 1), start=x)
    magnitude = exp(log(abs(x)) * exponent)
    return where(x, magnitude, -magnitude) if exponent % 2 else magnitude


@power.differentiate
def _power_gradient(y: Tensor, dy: Tensor) -> list[Tensor | None]:
    exponent = y.attrs["exponent"]
    return [dy * (exponent * y.inputs[0] ** (exponent - 1)) if exponent else None]


def nan_where(condition: Tensor) -> Tensor:
    """NaN where a comparison holds, and 0 elsewhere. It is computed because a model file cannot store NaN."""
    return stop_gradient(sqrt(-condition))


@composite
def tensor_power(base: Tensor, exponent: Tensor) -> Tensor:
    """base ** exponent, as C's pow: a negative base needs a whole exponent and else gives NaN, and 0 ** 0 is 1."""
    if (fixed := scalar(exponent)) is not None:
        return broadcast_like(base**fixed, base * exponent)
    zero, negative = equal(base, 0.0), base < 0
    magnitude = exp(log(abs(base) + zero) * exponent)  # with 1 in place of a base of 0, which keeps gradients finite
    odd = exponent - 2 * floor(exponent * 0.5)
    sign = 1 - 2 * negative * odd
    # A base of 0 gives 0 for a positive exponent, and infinity for a negative one.
    y = magnitude * sign * (1 - zero * (exponent > 0)) / (1 - zero * (exponent < 0))
    slope_at_zero = base * zero * equal(exponent, 1.0)  # always 0, but it gives x ** 1 its gradient of 1 at x = 0
    return y + slope_at_zero + nan_where(negative * (exponent > floor(exponent)))


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """A polynomial in `x` by Horner's rule. The coefficient of the highest power comes first."""
    total = as_tensor(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def small_sine(angle: Tensor) -> Tensor:
    """The sine of an angle within ±π/2, by its Taylor series."""
    coefficients = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(_SINE_TERMS))]
    return angle * polynomial(angle * angle, coefficients)
