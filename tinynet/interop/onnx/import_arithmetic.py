"""Import rules for ONNX's elementwise operators, reductions and random sampling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet.interop.common import emulated_math
from tinynet.interop.onnx.node_reader import RULES, KnownArray, NodeReader, Value, make_constant, rule
from tinynet.interop.onnx.operators import BINARY, COMPARISONS, UNARY
from tinynet.ir.tensor import Array, Tensor, as_tensor, scalar
from tinynet.ops import activations as act
from tinynet.ops import pointwise as pw
from tinynet.ops.integer import round_to_even
from tinynet.ops.modes import normal, uniform
from tinynet.ops.movement import reshape
from tinynet.ops.reductions import logsumexp, max_, mean, min_, sum_


def _divide(a: Array, b: Array) -> Any:
    """Divide as ONNX does, which truncates integer quotients towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# These fold constants in their own type, which keeps integers exact. Other operators are folded in float32.
_NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Neg": np.negative, "Abs": np.abs},
    **{"Max": np.maximum, "Min": np.minimum, "Floor": np.floor, "Ceil": np.ceil, "Where": np.where},
    **{"Equal": np.equal, "Greater": np.greater, "Less": np.less, "Not": np.logical_not, "Mod": np.mod},
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
}
_TENSOR_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **BINARY,
    **COMPARISONS,
    "Ceil": emulated_math.ceil,
    "Erf": emulated_math.erf,
    "Erfc": lambda x: 1 - emulated_math.erf(x),  # not in the standard, but Keras writes it for GELU
    "Less": lambda a, b: a < b,
    "Mod": emulated_math.python_mod,
    "Neg": lambda x: -x,
    "Not": lambda x: 1 - x,
    "Pow": pw.tensor_power,
    "Reciprocal": lambda x: 1 / x,
    "Round": round_to_even,
    "Sum": pw.add,
    "Where": pw.where,
}
_VARIADIC = ("Max", "Min", "Sum")
BOOLEAN_OPERATORS = {"Equal", "Greater", "Less", "Not"}


def _fold_constants(node: NodeReader) -> KnownArray:
    parts = [node.constant_input(position) for position in range(len(node.inputs))]
    node.graph.charge(len(parts) * math.prod(np.broadcast_shapes(*(part.value.shape for part in parts))))
    function = np.fmod if node.kind == "Mod" and node.attribute("fmod", 0) else _NUMPY_FUNCTIONS[node.kind]
    arrays = [part.value for part in parts]
    if node.kind not in _VARIADIC and len(arrays) != getattr(function, "nin", len(arrays)):
        raise ValueError(f"it cannot take {len(arrays)} inputs")
    value = functools.reduce(function, arrays) if node.kind in _VARIADIC else function(*arrays)
    return make_constant(value, functools.reduce(np.bitwise_or, (part.origins for part in parts)))


@rule(*UNARY, *_TENSOR_FUNCTIONS)
def _pointwise(node: NodeReader) -> Value:
    if node.all_constant and node.kind in _NUMPY_FUNCTIONS:
        return _fold_constants(node)
    inputs = node.operands()
    if node.kind == "Mod" and node.attribute("fmod", 0):
        return emulated_math.c_fmod(*inputs)
    if node.kind == "Gelu" and node.attribute("approximate", "none") == "tanh":
        return emulated_math.tanh_gelu(*inputs)
    if node.kind == "Selu" and node.attributes:
        return act.elu(inputs[0], alpha=node.attribute("alpha", 1.6732632)) * float(node.attribute("gamma", 1.050701))
    if node.kind in UNARY:
        op, settings = UNARY[node.kind]
        return op(*inputs, **{ours: node.attribute(*theirs) for ours, theirs in settings.items()})
    return (
        functools.reduce(_TENSOR_FUNCTIONS[node.kind], inputs)
        if node.kind in _VARIADIC
        else _TENSOR_FUNCTIONS[node.kind](*inputs)
    )


RULES["HardSigmoid"] = lambda node: emulated_math.hard_sigmoid(
    node.tensor(), node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
)


@rule("Clip")
def _clip(node: NodeReader) -> Value:
    low, high = np.ravel(node.numbers(1, "min", -np.inf)), np.ravel(node.numbers(2, "max", np.inf))
    return emulated_math.clamp(node.tensor(), float(low.item()), float(high.item()))


@rule("PRelu")
def _prelu(node: NodeReader) -> Value:
    x, slope = node.operands()
    if x.shape and (shared := scalar(slope)) is not None:
        return act.prelu(x, as_tensor([shared]))
    return pw.where(x, x, x * slope)  # `canonicalize` makes this a prelu once the channels come first.


@rule("Softmax", "LogSoftmax")
def _softmax(node: NodeReader) -> Value:
    """Before opset 13, softmax works on all the axes from `axis` on, flattened into one."""
    x, op = node.tensor(), act.softmax if node.kind == "Softmax" else act.log_softmax
    axis = node.sample_axis(node.attribute("axis", -1 if node.opset >= 13 else 1))
    if node.opset >= 13 or axis == len(x.shape) - 1:
        return op(x, axis=axis)
    return reshape(op(reshape(x, shape=(*x.shape[:axis], -1)), axis=axis), shape=x.shape)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": sum_,
    "ReduceMean": mean,
    "ReduceMax": max_,
    "ReduceMin": min_,
    "ReduceLogSumExp": logsumexp,
    "ReduceSumSquare": lambda x, **reduction: sum_(x * x, **reduction),
    "ReduceL2": lambda x, **reduction: pw.sqrt(sum_(x * x, **reduction)),
}


@rule(*_REDUCTIONS)
def _reduce(node: NodeReader) -> Value:
    keepdims, noop_if_empty = bool(node.attribute("keepdims", 1)), node.attribute("noop_with_empty_axes", 0)
    axes = sorted(map(node.onnx_axis, node.numbers(1, "axes") or range(0 if noop_if_empty else len(node.shape()))))
    reduction: dict[str, Any] = {"keepdims": keepdims}
    if node.batch_axes and axes[:1] == [0] and keepdims and node.kind in ("ReduceSum", "ReduceMean"):
        reduction["batch"], axes = node.tensor().batched, axes[1:]
    return _REDUCTIONS[node.kind](node.tensor(), axis=tuple(map(node.sample_axis, axes)), **reduction)


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: NodeReader) -> Value:
    x = node.channels_first()
    return (max_ if node.kind == "GlobalMaxPool" else mean)(x, axis=tuple(range(1, len(x.shape))), keepdims=True)


@rule("RandomUniformLike", "RandomNormalLike")
def _random(node: NodeReader) -> Value:
    node.ignore("seed", "dtype")
    node.batch_axes, node.all_constant = node.context.batch_axes, False
    if node.kind == "RandomNormalLike":
        return normal(node.tensor()) * float(node.attribute("scale", 1.0)) + float(node.attribute("mean", 0.0))
    low = float(node.attribute("low", 0.0))
    return uniform(node.tensor()) * (float(node.attribute("high", 1.0)) - low) + low
