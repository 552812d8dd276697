"""Export rules for elementwise ops, activations, reductions and random sampling."""

import math

from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.onnx.operators import BINARY, COMPARISONS, UNARY
from tinynet.interop.onnx.opsets import SINCE
from tinynet.interop.onnx.writer import OnnxWriter, float_scalar
from tinynet.ir.tensor import Op, Tensor
from tinynet.ops import activations as act
from tinynet.ops.convolution import per_channel
from tinynet.ops.modes import random
from tinynet.ops.movement import axis_index
from tinynet.ops.pointwise import broadcast, power, tanh, tensor_power, where
from tinynet.ops.products import matmul, matrix_product
from tinynet.ops.reductions import max_, mean, resolve_axes, sum_

_ELEMENTWISE: dict[Op[...], str] = {op: kind for kind, op in (BINARY | COMPARISONS).items()}
_ELEMENTWISE |= {op: kind for kind, (op, _) in UNARY.items()}
_OPERATORS = _ELEMENTWISE | {
    sum_: "ReduceSum",
    mean: "ReduceMean",
    max_: "ReduceMax",
    act.softmax: "Softmax",
    act.log_softmax: "LogSoftmax",
}
_UNIFORM_MARGIN = 2.0**-24  # keeps uniform samples away from 0 and 1, as tinynet's own are


def _spelled_out(writer: OnnxWriter, node: Tensor) -> str | Tensor:
    """An activation for an opset that lacks its operator, in the form that runtimes recognize."""
    (x,), name = node.inputs, writer.name_of(node.inputs[0])
    if node.op is act.mish:
        return x * tanh(act.softplus(x))
    if node.op is act.hard_swish:
        return writer.emit("Mul", name, writer.emit("HardSigmoid", name, alpha=1 / 6, beta=0.5))
    erf = writer.emit("Erf", writer.emit("Div", name, float_scalar(math.sqrt(2))))
    return writer.emit("Mul", writer.emit("Mul", name, writer.emit("Add", erf, float_scalar(1))), float_scalar(0.5))


def _pointwise(writer: OnnxWriter, node: Tensor) -> str | Tensor:
    kind = _OPERATORS[node.op]
    if SINCE.get(kind, 0) > writer.newest_opset:
        return _spelled_out(writer, node)
    attributes = UNARY[kind][1] if kind in UNARY else {}
    y = writer.emit(
        kind, *writer.operands(node), **{key: float(node.attrs[ours]) for ours, (key, _) in attributes.items()}
    )
    return writer.from_type(node, y, "bool") if kind in COMPARISONS else y


def _where(writer: OnnxWriter, node: Tensor) -> str:
    condition, *choices = writer.operands(node)
    return writer.emit("Where", writer.emit("Greater", condition, float_scalar(0)), *choices)


def _prelu(writer: OnnxWriter, node: Tensor) -> str:
    return writer.emit_unary(node, "PRelu", writer.constant_of(per_channel(node.inputs[1], node)))


def _softmax(writer: OnnxWriter, node: Tensor) -> str:
    axis = axis_index(node.attrs["axis"], node) + 1
    return writer.emit_unary(node, _OPERATORS[node.op], axis=-1 if axis == len(node.shape) else axis)


def _random(writer: OnnxWriter, node: Tensor) -> str:
    like = (
        writer.name_of(node.inputs[0])
        if node.inputs
        else writer.emit_expand(writer.emit_initializer(float_scalar(0)), node)
    )
    return writer.emit("RandomUniformLike", like, low=_UNIFORM_MARGIN, high=1 - _UNIFORM_MARGIN)


def _reduce(writer: OnnxWriter, node: Tensor) -> str | Tensor:
    (x,), keepdims, batch = node.inputs, node.attrs["keepdims"], node.attrs.get("batch", False)
    axes = [axis + 1 for axis in resolve_axes(x, node.attrs["axis"])]
    if batch:
        y = writer.emit_unary(node, _OPERATORS[node.op], [0, *axes])
        return y if keepdims or not axes else writer.emit("Squeeze", y, axes)
    if node.op is not sum_ and axes and axes == list(range(2, len(x.shape) + 1)) and (keepdims or len(node.shape) == 1):
        y = writer.emit_unary(node, "GlobalMaxPool" if node.op is max_ else "GlobalAveragePool")
        return y if keepdims else writer.emit("Flatten", y)
    return writer.emit_unary(node, _OPERATORS[node.op], axes, keepdims=int(keepdims)) if axes else x


def _matrix_product(writer: OnnxWriter, node: Tensor) -> str:
    flags = node.attrs["transpose_a"], node.attrs["transpose_b"]
    pairs = zip(map(writer.name_of, node.inputs), flags, strict=True)
    return writer.emit("MatMul", *(writer.emit("Transpose", x, perm=[0, 1, 3, 2]) if flag else x for x, flag in pairs))


def _matmul(writer: OnnxWriter, node: Tensor) -> str | None:
    """Stacks of matrices that both depend on the inputs need none of the reshapes of the op's definition."""
    if not all(x.batched and len(x.shape) > 1 for x in node.inputs):
        return None
    if not writer.states_sizes:
        writer.require_fixed_size(node)
    return writer.emit("MatMul", *writer.operands(node))


RULES: dict[Op[...], ExportRule] = {
    **dict.fromkeys(_ELEMENTWISE, _pointwise),
    **dict.fromkeys((sum_, mean, max_), _reduce),
    **dict.fromkeys((act.softmax, act.log_softmax), _softmax),
    act.clip: lambda writer, node: writer.emit_unary(
        node, "Clip", float_scalar(node.attrs["low"]), float_scalar(node.attrs["high"])
    ),
    act.prelu: _prelu,
    power: lambda writer, node: writer.emit_unary(node, "Pow", float_scalar(node.attrs["exponent"])),
    tensor_power: lambda writer, node: writer.emit("Pow", *writer.operands(node)),
    matrix_product: _matrix_product,
    matmul: _matmul,
    where: _where,
    broadcast: lambda writer, node: writer.emit_expand(writer.operands(node)[0], node),
    random: _random,
}
