"""Import rules for quantized ONNX models.

QuantizeLinear and DequantizeLinear become ops, and `expand_quantized` spells all other quantized operators out in
terms of those two and a float operator (the QDQ form). `common/int8_recovery.py` then finds the int8 layers.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tinynet.interop.common.imported_graph import fingerprint
from tinynet.interop.common.untrusted import errors_located
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.parser import OnnxFile, dtype_of
from tinynet.interop.onnx.values import Computed, make_constant
from tinynet.ir.tensor import Array
from tinynet.ops.integer import SCALE_RANGE, dequantize_linear, quantize_linear, to_integers

_ONNX_UINT8 = 2  # the type of a zero point that is left out
_ORT_DOMAIN = "com.microsoft"


def _scale_and_zero_point(node: NodeReader) -> tuple[Array, Array]:
    """Return the scale and the zero point, shaped to broadcast against the input."""
    node.ignore("saturate")
    scale, axis = node.array(1), node.attribute("axis", 1)
    if node.attribute("block_size", 0) or scale.ndim > 1:
        raise ValueError("quantization in blocks is not supported")
    zero_point = node.array(2, np.zeros((), dtype_of(node.attribute("output_dtype", 0) or _ONNX_UINT8)))
    scale, zero_point = np.broadcast_arrays(scale, zero_point)
    if scale.size == 1:
        return scale.reshape(()), zero_point.reshape(())
    if scale.size != node.shape()[node.axis(axis)]:
        raise ValueError(f"it has {scale.size} scales for axis {axis} of a value of {node.shape()}")
    later_axes = len(node.shape()) - 1 - node.axis(axis)
    if not node.all_constant:
        x, (own_axis,) = node.along(axis)
        later_axes = len(x.shape) - 1 - own_axis
    shape = (-1, *[1] * later_axes)
    return scale.reshape(shape), zero_point.reshape(shape)


def _byte_grid(scale: Array, zero_point: Array) -> dict[str, Any] | None:
    """The attributes of `quantize_linear` and `dequantize_linear`, if there is one scale for a tensor of bytes."""
    if scale.ndim or zero_point.itemsize > 1 or not SCALE_RANGE[0] <= scale < SCALE_RANGE[1]:
        return None
    return {"scale": float(scale), "zero_point": int(zero_point), "unsigned": zero_point.dtype == np.uint8}


def _computed_grid(node: NodeReader) -> list[Computed]:
    """The scale and the zero point if the model computes them, as in dynamic quantization, and otherwise nothing."""
    if all(node.is_known(position) for position in (1, 2) if node.has(position)):
        return []
    node.ignore("saturate", "axis")
    grid = [node.computed(1), node.as_computed(node.value(2) if node.has(2) else make_constant(np.uint8(0)))]
    if any(math.prod(node.layouts.shape(x)) > 1 for x in grid):
        raise ValueError("a scale or a zero point that depends on the model's inputs must be one number")
    return grid


@rule("QuantizeLinear")
def _quantize(node: NodeReader) -> Result:
    if computed := _computed_grid(node):
        limits = np.iinfo(dtype := computed[1].dtype)
        rounded = functools.partial(to_integers, low=limits.min, high=limits.max)
        return node.layouts.pointwise(rounded, node.computed(), *computed)._replace(dtype=dtype)
    scale, zero_point = _scale_and_zero_point(node)
    bounds = np.iinfo(zero_point.dtype)
    if node.all_constant:
        steps = np.rint(node.array(0) / scale) + zero_point
        return make_constant(steps.clip(bounds.min, bounds.max).astype(zero_point.dtype))
    x, grid = node.tensor(), _byte_grid(scale, zero_point)
    node.dtype = zero_point.dtype
    return quantize_linear(x, **grid) if grid else to_integers(x, scale, zero_point, bounds.min, bounds.max)


@rule("DequantizeLinear")
def _dequantize(node: NodeReader) -> Result:
    if computed := _computed_grid(node):
        return node.layouts.pointwise(lambda scale, zero_point, x: (x - zero_point) * scale, *computed, node.computed())
    scale, zero_point = _scale_and_zero_point(node)
    if not node.all_constant:
        x, grid = node.tensor(), _byte_grid(scale, zero_point.astype(node.dtype))
        node.dtype = scale.dtype
        return dequantize_linear(x, **grid) if grid else (x - zero_point) * scale
    stored = node.array(0)
    values = (stored.astype(np.float32) - zero_point.astype(np.float32)) * scale
    if stored.itemsize == 1 and stored.size:
        node.graph.weight_scales.setdefault(fingerprint(values), []).append(scale.ravel())
    return make_constant(values)


class _Expansion:
    """The standard nodes that stand for one quantized node."""

    def __init__(self, file: OnnxFile, proto: Any) -> None:
        self._helper, self._proto = file.onnx.helper, proto
        self.attributes = {a.name: self._helper.get_attribute_value(a) for a in proto.attribute}
        self.count = len(proto.input)
        self.nodes: list[Any] = []

    def input(self, position: int) -> str:
        """The name of an input, which is empty if it is absent."""
        return self._proto.input[position] if position < self.count else ""

    def emit(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Append a node, which has the quantized node's name, and return the name of its output."""
        output = f"{self._proto.output[0]}/{kind}/{len(self.nodes)}"
        self.nodes.append(self._helper.make_node(kind, inputs, [output], self._proto.name, **attributes))
        return output

    def operand(self, position: int, axis: int = 1) -> str:
        """Dequantize an input, whose scale and zero point are the next two."""
        return self.emit("DequantizeLinear", *map(self.input, range(position, position + 3)), axis=axis)

    def bias(self, position: int, *scales: int) -> list[str]:
        """Dequantize an optional bias, whose scale is the product of two inputs."""
        if not self.input(position):
            return []
        return [
            self.emit("DequantizeLinear", self.input(position), self.emit("Mul", *map(self.input, scales)), axis=-1)
        ]

    def apply(self, kind: str, operands: Iterable[str], scale: int) -> None:
        """Apply a float operator, and quantize its result by the scale at a position, if there is one."""
        y = self.emit(kind, *operands, **self.attributes)
        if self.input(scale):
            self.emit("QuantizeLinear", y, self.input(scale), self.input(scale + 1))


def _elementwise(kind: str, operands: int) -> Callable[[_Expansion], None]:
    return lambda node: node.apply(kind, [node.operand(3 * n) for n in range(operands)], 3 * operands)


def _pool(kind: str) -> Callable[[_Expansion], None]:
    def expand(node: _Expansion) -> None:
        if node.attributes.pop("channels_last", 0):
            raise ValueError("channels_last is not supported; load the file from before ONNX Runtime optimized it")
        node.apply(kind, [node.operand(0)], 3)

    return expand


def _softmax(node: _Expansion) -> None:
    node.attributes.pop("opset", None)  # It repeats the file's opset, which the rule for Softmax goes by.
    node.apply("Softmax", [node.operand(0)], 3)


def _gemm(node: _Expansion) -> None:
    """The inputs are A and B, each followed by its scale and zero point, then the bias and the result's grid."""
    weights = node.operand(3, axis=0 if node.attributes.get("transB") else 1)
    node.attributes["beta"] = node.attributes.get("alpha", 1.0)  # The bias is added before alpha multiplies.
    node.apply("Gemm", [node.operand(0), weights, *node.bias(6, 1, 4)], 7)


def _integer_product(kind: str, weight_axis: int) -> Callable[[_Expansion], None]:
    """ConvInteger and MatMulInteger have zero points but no scales, and give int32."""

    def expand(node: _Expansion) -> None:
        one = node.emit("Constant", value_float=1.0)
        x = node.emit("DequantizeLinear", node.input(0), one, node.input(2), axis=-2)
        weights = node.emit("DequantizeLinear", node.input(1), one, node.input(3), axis=weight_axis)
        node.emit(kind, x, weights, **node.attributes)

    return expand


_STANDARD: dict[str, Callable[[_Expansion], None]] = {
    "QLinearConv": lambda node: node.apply("Conv", [node.operand(0), node.operand(3, 0), *node.bias(8, 1, 4)], 6),
    "QLinearMatMul": lambda node: node.apply("MatMul", [node.operand(0), node.operand(3, -1)], 6),
    "ConvInteger": _integer_product("Conv", 0),
    "MatMulInteger": _integer_product("MatMul", -1),
}
# ONNX Runtime's own operators, which its quantization tool writes.
_ORT: dict[str, Callable[[_Expansion], None]] = {
    "QGemm": _gemm,
    "QLinearAdd": _elementwise("Add", 2),
    "QLinearAveragePool": _pool("AveragePool"),
    "QLinearConcat": lambda node: node.apply("Concat", map(node.operand, range(2, node.count, 3)), 0),
    "QLinearGlobalAveragePool": _pool("GlobalAveragePool"),
    "QLinearLeakyRelu": _elementwise("LeakyRelu", 1),
    "QLinearMul": _elementwise("Mul", 2),
    "QLinearSigmoid": _elementwise("Sigmoid", 1),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": lambda node: node.apply("Where", [node.input(0), node.operand(1), node.operand(4)], 7),
}
EXPANSIONS = {"": _STANDARD, "ai.onnx": _STANDARD, _ORT_DOMAIN: _ORT}  # by domain, and then by operator


def expand_quantized(file: OnnxFile, protos: Iterable[Any]) -> list[Any]:
    """Return the nodes of a graph with each quantized operator replaced by its QDQ form."""
    expanded = []
    for proto in protos:
        if (expand := EXPANSIONS.get(proto.domain, {}).get(proto.op_type)) is None:
            expanded.append(proto)
            continue
        with errors_located(f"{proto.op_type} node {proto.name!r}"):
            file.graph.charge(edges=len(proto.input) + 1)
            expand(node := _Expansion(file, proto))
            node.nodes[-1].output[0] = proto.output[0]
        expanded += node.nodes
    return expanded
