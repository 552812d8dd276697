"""Import rules for ONNX's elementwise operators, casts and random sampling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet.interop.common import emulated_math as emulated
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.operators import BINARY, COMPARISONS, UNARY
from tinynet.interop.onnx.parser import STRING, dtype_of
from tinynet.interop.onnx.symbolic import apply, value_of
from tinynet.interop.onnx.values import Computed, KnownArray, make_constant, make_symbolic
from tinynet.ir.tensor import Array, Tensor, as_tensor, constant, scalar
from tinynet.ops import activations as act
from tinynet.ops import pointwise as pw
from tinynet.ops.indexing import MAX_FLOAT_ROWS
from tinynet.ops.integer import round_to_even
from tinynet.ops.modes import normal, uniform

_BOOL = np.dtype(bool)
_MAX_SYMBOLS = 64  # in the result of arithmetic; a larger array holds no shapes or pads, and is left to the model


def _divide(a: Array, b: Array) -> Any:
    """Divide as ONNX does, which truncates integer quotients towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_sizes(a: Any, b: Any) -> Any:
    is_natural = value_of(a) >= 0 and value_of(b) > 0  # as sizes are, whose quotients then cancel
    return apply("floor_divide", a, b) if is_natural else apply("truncate", apply("divide", a, b))


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    fixed = scalar(exponent) if len(exponent.shape) <= len(base.shape) else None
    return pw.tensor_power(base, exponent) if fixed is None else pw.power(base, exponent=fixed)


def _on_sizes(name: str) -> Callable[..., Any]:
    return functools.partial(apply, name)


# For constants: a function that keeps integers exact and, for the arithmetic of shapes, one on symbolic sizes.
# Other operators are folded by way of their ops.
_CONSTANT_FUNCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any] | None]] = {
    "Abs": (np.abs, lambda a: apply("maximum", a, a * -1)),
    "Add": (np.add, _on_sizes("add")),
    "And": (np.logical_and, _on_sizes("minimum")),
    "Ceil": (np.ceil, _on_sizes("ceil")),
    "Div": (_divide, _on_sizes("divide")),
    "Equal": (np.equal, _on_sizes("equal")),
    "Floor": (np.floor, _on_sizes("floor")),
    "Greater": (np.greater, _on_sizes("greater")),
    "GreaterOrEqual": (np.greater_equal, lambda a, b: 1 - apply("greater", b, a)),
    "Less": (np.less, lambda a, b: apply("greater", b, a)),
    "LessOrEqual": (np.less_equal, lambda a, b: 1 - apply("greater", a, b)),
    "Max": (np.maximum, _on_sizes("maximum")),
    "Min": (np.minimum, _on_sizes("minimum")),
    "Mod": (np.mod, _on_sizes("remainder")),
    "Mul": (np.multiply, _on_sizes("multiply")),
    "Neg": (np.negative, lambda a: a * -1),
    "Not": (np.logical_not, lambda a: 1 - a),
    "Or": (np.logical_or, _on_sizes("maximum")),
    "Pow": (lambda a, b: np.power(a, b).astype(a.dtype), None),
    "Reciprocal": (np.reciprocal, lambda a: apply("divide", 1.0, a)),
    "Sqrt": (np.sqrt, _on_sizes("sqrt")),
    "Sub": (np.subtract, lambda a, b: a - b),
    "Where": (np.where, lambda condition, a, b: apply("choose", condition, b, a)),
}
_BOOLEAN_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **COMPARISONS,
    "And": pw.multiply,
    "GreaterOrEqual": lambda a, b: (a > b) + pw.equal(a, b),
    "IsNaN": lambda x: 1 - pw.equal(x, x),
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: (a < b) + pw.equal(a, b),
    "Not": lambda x: 1 - x,
    "Or": pw.maximum,
    "Xor": lambda a, b: 1 - pw.equal(a, b),
}
_TENSOR_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **BINARY,
    **_BOOLEAN_FUNCTIONS,
    "Acos": emulated.acos,
    "Acosh": emulated.acosh,
    "Asin": emulated.asin,
    "Atan": emulated.atan,
    "Atanh": lambda x: (pw.log1p(x) - pw.log1p(-x)) * 0.5,
    "Ceil": emulated.ceil,
    "Cosh": lambda x: (pw.exp(x) + pw.exp(-x)) * 0.5,
    "Erf": emulated.erf,
    "Erfc": lambda x: 1 - emulated.erf(x),  # not in the standard, but Keras writes it for GELU
    "Expm1": emulated.expm1,
    "Log1p": pw.log1p,
    "Mean": pw.add,
    "Mod": emulated.python_mod,
    "Neg": lambda x: -x,
    "Pow": _power,
    "Reciprocal": lambda x: 1 / x,
    "Round": round_to_even,
    "Sign": emulated.sign,
    "Sinh": lambda x: (emulated.expm1(x) - emulated.expm1(-x)) * 0.5,
    "Sum": pw.add,
    "Tan": lambda x: pw.sin(x) / pw.cos(x),
    "Where": pw.where,
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Div": lambda a, b: emulated.floor_divide(abs(a), abs(b)) * emulated.sign(a * b),
    "Mod": lambda a, b: a - emulated.floor_divide(a, b) * b,
    "Pow": lambda a, b: round_to_even(pw.tensor_power(a, b)) * (1 - (b < 0) * (abs(a) > 1)),
}
_VARIADIC = ("Max", "Min", "Sum", "Mean")
_OVERFLOWING = ("Add", "Sub", "Mul", "Neg", "Sum")


def _rounded_to(dtype: np.dtype[Any], number: Any) -> Any:
    """A symbolic size as a number of this type."""
    if dtype.kind == "b":
        return 1 - apply("equal", number, 0)
    return apply("float32" if dtype.kind == "f" else "truncate", number)


def _fold_constants(node: NodeReader) -> KnownArray | None:
    """Apply an operator to known arrays, unless it has no form for the symbolic sizes among them."""
    function, on_sizes = _CONSTANT_FUNCTIONS[node.kind]
    parts = [node.known(position) for position in range(len(node.inputs))]
    count = math.prod(np.broadcast_shapes(*(part.value.shape for part in parts)))
    is_symbolic = any(part.symbols is not None for part in parts)
    if node.kind == "Mod" and node.attributes.get("fmod"):
        function, on_sizes = np.fmod, None
    elif node.kind == "Div" and node.dtype.kind != "f":
        on_sizes = _divide_sizes
    if is_symbolic and (on_sizes is None or count > _MAX_SYMBOLS or not all(np.isfinite(p.value).all() for p in parts)):
        return None
    node.ignore("fmod")
    node.graph.charge(len(parts) * count, edges=len(parts) * count * is_symbolic // 8)
    if node.kind not in _VARIADIC and len(parts) != getattr(function, "nin", len(parts)):
        raise ValueError(f"it cannot take {len(parts)} inputs")

    def applied(function: Any, arrays: list[Array]) -> Any:
        return functools.reduce(function, arrays) if node.kind in _VARIADIC else function(*arrays)

    result = make_constant(applied(function, [part.value for part in parts]))
    if not is_symbolic:
        return result
    rows = np.broadcast(*(part.objects for part in parts))
    numbers = [applied(on_sizes, list(row)) for row in rows]
    numbers = [_rounded_to(result.dtype, n) for n in numbers] if result.dtype.kind == "f" else numbers
    return make_symbolic(np.array(numbers, object).reshape(result.value.shape), result.dtype)


def _wrapped(x: Tensor, dtype: np.dtype[Any]) -> Tensor:
    """Whole numbers as a type of 8 or 16 bits holds them, which wraps around. Wider types lose precision first."""
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        return x
    count = 2.0 ** (8 * dtype.itemsize)
    return x - pw.floor((x - float(np.iinfo(dtype).min)) * (1 / count)) * count


def _tensor_function(node: NodeReader) -> Callable[..., Tensor]:
    """The ops of an elementwise operator, with its attributes."""
    kind, is_integer = node.kind, node.dtype.kind in "iu"
    if kind == "Mod" and node.attribute("fmod", 0):
        return (lambda a, b: a - _INTEGER_FUNCTIONS["Div"](a, b) * b) if is_integer else emulated.c_fmod
    if kind == "Log1p" and node.dtype == np.float64:
        raise ValueError("it would lose the precision that it is for, since its input is rounded to float32")
    if kind == "Gelu" and node.attribute("approximate", "none") == "tanh":
        return emulated.tanh_gelu
    if kind == "Selu" and node.attributes:
        alpha, gamma = node.attribute("alpha", 1.6732632), float(node.attribute("gamma", 1.050701))
        return lambda x: act.elu(x, alpha=alpha) * gamma
    if kind in UNARY:
        op, settings = UNARY[kind]
        return functools.partial(op, **{ours: node.attribute(*theirs) for ours, theirs in settings.items()})
    function = _INTEGER_FUNCTIONS[kind] if is_integer and kind in _INTEGER_FUNCTIONS else _TENSOR_FUNCTIONS[kind]
    return (lambda *xs: functools.reduce(function, xs)) if kind in _VARIADIC else function


@rule(*UNARY, *_TENSOR_FUNCTIONS)
def _pointwise(node: NodeReader) -> Result:
    if node.all_constant and node.kind in _CONSTANT_FUNCTIONS and (folded := _fold_constants(node)) is not None:
        return folded
    operands = [node.computed(position) for position in range(len(node.inputs))]
    if node.dtype.kind in "iu" and node.kind in (*_OVERFLOWING, "Div", "Mod"):
        constants = [x.tensor.attrs["value"] for x in operands if x.tensor.op is constant]
        if any(abs(value).max() > MAX_FLOAT_ROWS for value in constants):
            raise ValueError(f"it computes with whole numbers above {MAX_FLOAT_ROWS:,}, which float32 would round")
    y = node.layouts.pointwise(_tensor_function(node), *operands)
    if node.kind == "Mean":
        return y.holding(y.tensor / len(operands))
    if node.kind in _OVERFLOWING:
        return y.holding(_wrapped(y.tensor, y.dtype))
    typed_like = operands[1] if node.kind == "Where" else operands[0]  # Where's first input is its condition.
    return y._replace(dtype=_BOOL if node.kind in _BOOLEAN_FUNCTIONS else typed_like.dtype)


@rule("IsInf")
def _is_infinite(node: NodeReader) -> Result:
    x, node.dtype = node.tensor(), _BOOL
    positive, negative = (float(bool(node.attribute(f"detect_{sign}", 1))) for sign in ("positive", "negative"))
    return pw.equal(x, math.inf) * positive + pw.equal(x, -math.inf) * negative


@rule("HardSigmoid")
def _hard_sigmoid(node: NodeReader) -> Result:
    return emulated.hard_sigmoid(node.tensor(), node.attribute("alpha", 0.2), node.attribute("beta", 0.5))


@rule("Clip")
def _clip(node: NodeReader) -> Result:
    bounds = {position: node.value(position) for position in (1, 2) if node.has(position)}
    if isinstance(x := node.value(), Computed) and all(
        isinstance(bound, KnownArray) and bound.symbols is None for bound in bounds.values()
    ):
        low, high = np.ravel(node.numbers(1, "min", -np.inf)), np.ravel(node.numbers(2, "max", np.inf))
        return emulated.clamp(x.tensor, float(low.item()), float(high.item()))
    for position, name, kind in ((1, "min", "Max"), (2, "max", "Min")):
        if position in bounds or name in node.attributes:
            bound = bounds[position] if position in bounds else make_constant(node.dtype.type(node.attribute(name)))
            x = node.call(kind, x, bound)
    return x


@rule("PRelu")
def _prelu(node: NodeReader) -> Result:
    def prelu(x: Tensor, slope: Tensor) -> Tensor:
        if x.shape and (shared := scalar(slope)) is not None:
            return act.prelu(x, as_tensor([shared]))
        return pw.where(x, x, x * slope)  # `canonicalize` makes this a prelu once the channels come first.

    return node.layouts.pointwise(prelu, node.computed(0), node.computed(1))


@rule("Cast", "CastLike")
def _cast(node: NodeReader) -> Result:
    node.ignore("saturate", "round_mode")
    x, code = node.value(), node.attribute("to")
    if code == STRING and node.context.file.classes is not None:  # A label stays the number of its class.
        return x
    node.dtype = dtype = dtype_of(code) if node.kind == "Cast" else node.value(1).dtype
    if isinstance(x, KnownArray):
        node.graph.charge(x.value.size)
        if x.symbols is None or dtype == x.dtype:
            return x._replace(value=x.value.astype(dtype))
        return make_symbolic(np.frompyfunc(functools.partial(_rounded_to, dtype), 1, 1)(x.symbols), dtype)
    if dtype.kind == "f" or np.can_cast(x.dtype, dtype):  # Everything is computed in float32.
        return x.tensor
    if dtype.kind == "b":
        return 1 - pw.equal(x.tensor, 0.0)
    return emulated.truncate(x.tensor) if x.dtype.kind == "f" else _wrapped(x.tensor, dtype)


@rule("RandomUniformLike", "RandomNormalLike", "RandomUniform", "RandomNormal")
def _random(node: NodeReader) -> Result:
    node.ignore("seed", "dtype")
    if not node.kind.endswith("Like"):
        zero = node.as_computed(make_constant(np.float32(0)))
        node.inputs = [node.layouts.expand(zero, node.attribute("shape"))]
    x, node.dtype = node.tensor(), np.dtype(np.float32)
    if node.layouts.batch_size == 1:  # Each sample is a run of its own, and so has its own numbers.
        x = node.sizes.batched(x)
    if node.kind.startswith("RandomNormal"):
        return normal(x) * float(node.attribute("scale", 1.0)) + float(node.attribute("mean", 0.0))
    low = float(node.attribute("low", 0.0))
    return uniform(x) * (float(node.attribute("high", 1.0)) - low) + low
