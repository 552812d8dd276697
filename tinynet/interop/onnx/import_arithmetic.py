"""Reading the ONNX operators that work value by value, or reduce."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet.interop.common import formulas
from tinynet.interop.onnx.names import BINARY, COMPARISONS, PLAIN
from tinynet.interop.onnx.node import RULES, Known, Node, Value, known, rule
from tinynet.interop.onnx.parser import dtype_of
from tinynet.ir.tensor import Array, Tensor, as_tensor, scalar
from tinynet.ops import activations as act
from tinynet.ops import pointwise as pw
from tinynet.ops.integer import INT8_MAX
from tinynet.ops.modes import normal, uniform
from tinynet.ops.movement import reshape
from tinynet.ops.reductions import max_, mean, sum_


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# On constants these keep integers exact; other operators are worked out through their tensors' rules.
ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative, "Abs": np.abs},
    **{"Max": np.maximum, "Min": np.minimum, "Floor": np.floor, "Ceil": np.ceil, "Where": np.where},
    **{"Equal": np.equal, "Greater": np.greater, "Less": np.less, "Not": np.logical_not, "Mod": np.mod},
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
}
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    **BINARY,
    **COMPARISONS,
    "Ceil": lambda x: -pw.floor(-x),
    "Erf": formulas.erf,
    "Erfc": lambda x: 1 - formulas.erf(x),  # not in the standard, but Keras writes it for GELU
    "Less": lambda a, b: a < b,
    "Mod": formulas.modulo,
    "Neg": lambda x: -x,
    "Not": lambda x: 1 - x,
    "Pow": formulas.raised,
    "Reciprocal": lambda x: 1 / x,
    "Round": formulas.round_to_even,
    "Sum": pw.add,
    "Where": pw.where,
}
_ANY_COUNT = ("Max", "Min", "Sum")
GIVE_BOOLEANS = {"Equal", "Greater", "Less", "Not"}


def _on_constants(n: Node) -> Known:
    parts = [n.known(position) for position in range(len(n.inputs))]
    n.draft.charge(len(parts) * math.prod(np.broadcast_shapes(*(part.value.shape for part in parts))))
    function = np.fmod if n.kind == "Mod" and n.setting("fmod", 0) else ON_CONSTANTS[n.kind]
    arrays = [part.value for part in parts]
    if n.kind not in _ANY_COUNT and len(arrays) != getattr(function, "nin", len(arrays)):
        raise ValueError(f"it cannot take {len(arrays)} inputs")
    value = functools.reduce(function, arrays) if n.kind in _ANY_COUNT else function(*arrays)
    return known(value, functools.reduce(np.bitwise_or, (part.marks for part in parts)))


@rule(*PLAIN, *_FORMULAS)
def _pointwise(n: Node) -> Value:
    if n.constant and n.kind in ON_CONSTANTS:
        return _on_constants(n)
    inputs = n.operands()
    if n.kind == "Mod" and n.setting("fmod", 0):
        return formulas.remainder(*inputs)
    if n.kind == "Gelu" and n.setting("approximate", "none") == "tanh":
        return formulas.tanh_gelu(*inputs)
    if n.kind == "Selu" and n.attributes:
        return act.elu(inputs[0], alpha=n.setting("alpha", 1.6732632)) * float(n.setting("gamma", 1.050701))
    if n.kind in PLAIN:
        op, settings = PLAIN[n.kind]
        return op(*inputs, **{ours: n.setting(*theirs) for ours, theirs in settings.items()})
    return functools.reduce(_FORMULAS[n.kind], inputs) if n.kind in _ANY_COUNT else _FORMULAS[n.kind](*inputs)


RULES["HardSigmoid"] = lambda n: formulas.hard_sigmoid(n.tensor(), n.setting("alpha", 0.2), n.setting("beta", 0.5))


@rule("Clip")
def _clip(n: Node) -> Value:
    low, high = np.ravel(n.numbers(1, "min", -np.inf)), np.ravel(n.numbers(2, "max", np.inf))
    return formulas.limited(n.tensor(), float(low.item()), float(high.item()))


@rule("PRelu")
def _prelu(n: Node) -> Value:
    x, slope = n.operands()
    if x.shape and (shared := scalar(slope)) is not None:
        return act.prelu(x, as_tensor([shared]))
    return pw.where(x, x, x * slope)  # which becomes prelu once the channels come first


@rule("Softmax", "LogSoftmax")
def _softmax(n: Node) -> Value:
    x, op = n.tensor(), act.softmax if n.kind == "Softmax" else act.log_softmax
    axis = n.axis(n.setting("axis", -1 if n.opset >= 13 else 1))
    if n.opset >= 13 or axis == len(x.shape) - 1:
        return op(x, axis=axis)
    return reshape(op(reshape(x, shape=(*x.shape[:axis], -1)), axis=axis), shape=x.shape)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": sum_,
    "ReduceMean": mean,
    "ReduceMax": max_,
    "ReduceMin": lambda x, **over: -max_(-x, **over),
    "ReduceSumSquare": lambda x, **over: sum_(x * x, **over),
    "ReduceL2": lambda x, **over: pw.sqrt(sum_(x * x, **over)),
}


@rule(*_REDUCTIONS)
def _reduce(n: Node) -> Value:
    keep, idle = bool(n.setting("keepdims", 1)), n.setting("noop_with_empty_axes", 0)
    axes = sorted(map(n.whole_axis, n.numbers(1, "axes") or range(0 if idle else len(n.shape()))))
    over: dict[str, Any] = {"keepdims": keep}
    if n.lead and axes[:1] == [0] and keep and n.kind in ("ReduceSum", "ReduceMean"):
        over["batch"], axes = n.tensor().batched, axes[1:]
    return _REDUCTIONS[n.kind](n.tensor(), axis=tuple(map(n.axis, axes)), **over)


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(n: Node) -> Value:
    x = n.channels_first()
    return (max_ if n.kind == "GlobalMaxPool" else mean)(x, axis=tuple(range(1, len(x.shape))), keepdims=True)


@rule("RandomUniformLike", "RandomNormalLike")
def _random(n: Node) -> Value:
    n.ignore("seed", "dtype")
    n.lead, n.constant = n.context.lead, False
    if n.kind == "RandomNormalLike":
        return normal(n.tensor()) * float(n.setting("scale", 1.0)) + float(n.setting("mean", 0.0))
    low = float(n.setting("low", 0.0))
    return uniform(n.tensor()) * (float(n.setting("high", 1.0)) - low) + low


def _scale_and_zero(n: Node) -> tuple[Array, Array]:
    """Both shaped to broadcast against the input."""
    n.ignore("saturate")
    scale, axis = n.array(1), n.setting("axis", 1)
    if n.setting("block_size", 0) or scale.ndim > 1:
        raise ValueError("quantization in blocks is not supported")
    shape = () if scale.size == 1 else (-1, *[1] * (len(n.shape()) - 1 - n.lead - n.axis(axis)))
    zero = n.array(2, np.zeros(scale.shape, dtype_of(n.setting("output_dtype", 0) or 2)))
    if scale.size not in (1, n.shape()[axis] if shape else 1):
        raise ValueError(f"it has {scale.size} scales for a value of {n.shape()}")
    return scale.reshape(shape), zero.reshape(shape)


@rule("QuantizeLinear")
def _quantize(n: Node) -> Value:
    scale, zero = _scale_and_zero(n)
    bounds = np.iinfo(zero.dtype)
    if n.constant:
        return known((np.rint(n.array(0) / scale) + zero).clip(bounds.min, bounds.max).astype(zero.dtype))
    x = n.tensor()
    steps = x / scale
    rounded = pw.stop_gradient(formulas.round_to_even(steps)) + (steps - pw.stop_gradient(steps))  # so that it trains
    y = act.clip(rounded + zero, low=float(bounds.min), high=float(bounds.max))
    n.context.whole.add(y)
    if zero.dtype == np.int8 and not zero.ndim and not zero:
        n.context.rounded[y] = x, float(scale)
    return y


@rule("DequantizeLinear")
def _dequantize(n: Node) -> Value:
    scale, zero = _scale_and_zero(n)
    if n.constant:
        stored = n.array(0)
        steps = stored.astype(np.float32) - zero.astype(np.float32)
        symmetric = stored.itemsize == 1 and np.abs(steps).max() <= INT8_MAX
        return known(steps * scale)._replace(steps=(steps.astype(np.int8), scale) if symmetric else None)
    x = n.tensor()
    y = (x - zero) * scale
    if x in n.context.rounded and not zero.any() and np.array_equal(scale, n.context.rounded[x][1]):
        n.context.restored[y] = n.context.rounded[x]
    return y
