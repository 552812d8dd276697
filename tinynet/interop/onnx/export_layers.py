"""Export rules for dense layers, convolutions, pooling and normalization."""

from typing import Any

import numpy as np

from tinynet.interop.common.decompositions import broadcast_input_over_batch, deconv_then_pad
from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.common.windows import conv_geometry
from tinynet.interop.onnx.export_int8 import emit_bias, emit_folded_weights, emit_integer_linear
from tinynet.interop.onnx.opsets import SINCE
from tinynet.interop.onnx.writer import OnnxWriter
from tinynet.ir.tensor import Op, Tensor
from tinynet.ops import normalization as norm
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.pooling import avg_pool, max_pool, pool_geometry
from tinynet.ops.reductions import resolve_axes
from tinynet.passes.fold_batch_norm import folds_accurately

_LINEAR_OPERATORS: dict[Op[...], str] = {dense: "Gemm", conv: "Conv", deconv: "ConvTranspose"}


def _linear(writer: OnnxWriter, node: Tensor) -> str | Tensor:
    """Write a dense, conv or deconv op."""
    if not node.inputs[0].batched:
        return broadcast_input_over_batch(node)
    geometry, transposed = conv_geometry(node), node.op is deconv
    window = None if node.op is dense else writer.window_of(node, geometry, transposed=transposed)
    if window and any(extra >= stride for extra, stride in zip(window.output_padding, window.stride, strict=True)):
        return deconv_then_pad(node)  # ONNX Runtime refuses so much output padding.
    weights = writer.linear_weights(node, geometry, absorb_scales=True)
    is_int8 = weights.weight.dtype == np.int8
    if is_int8 and (name := emit_integer_linear(writer, node, weights, window)):
        return writer.name_fused(node, weights.last, name)
    x, attributes = writer.name_of(node.inputs[0]), dict[str, Any](transB=1)
    if window:
        x, attributes = writer.emit_padded(node.inputs[0], window)
        attributes |= {"dilations": window.dilation, "group": geometry.groups}
        if transposed:
            attributes["output_padding"] = window.output_padding
    weight = emit_folded_weights(writer, node, weights) if is_int8 else writer.emit_weights(weights.weight)
    name = writer.emit(_LINEAR_OPERATORS[node.op], x, weight, *emit_bias(writer, weights), **attributes)
    return writer.name_fused(node, weights.last, name)


def _pool(writer: OnnxWriter, node: Tensor) -> str:
    attributes = dict(node.attrs)
    count_padding = attributes.pop("count_padding", None)
    window = writer.window_of(node, pool_geometry(node.inputs[0], **attributes))
    if window.same_mode and count_padding is False:
        writer.require_fixed_size(node)
    x, attributes = writer.emit_padded(node.inputs[0], window, 0 if count_padding else -np.inf)
    if node.op is max_pool:
        return writer.emit("MaxPool", x, **attributes)
    return writer.emit("AveragePool", x, **attributes, count_include_pad=int(count_padding))


def _batch_norm(writer: OnnxWriter, node: Tensor) -> str | None:
    if not folds_accurately(node):  # Runtimes compute x·a + b, which would lose precision by cancellation.
        return None
    return writer.emit_unary(node, "BatchNormalization", *writer.weights_of(node), epsilon=float(node.attrs["eps"]))


def _standardize(writer: OnnxWriter, node: Tensor) -> str | None:
    """Write the core of group norm as PyTorch does: an instance norm between two reshapes."""
    groups, x = node.attrs["groups"], writer.name_of(node.inputs[0])
    if groups is None:
        return None
    y = writer.emit("Reshape", x, [0, groups, -1])
    ones = np.ones(groups, np.float32)
    y = writer.emit("InstanceNormalization", y, ones, ones * 0, epsilon=float(node.attrs["eps"]))
    return writer.emit("Reshape", y, writer.emit("Shape", x))


def _layer_norm(writer: OnnxWriter, node: Tensor) -> str | None:
    """LayerNormalization works on the last axes, so other axes are transposed there and back."""
    axes = resolve_axes(node, node.attrs["axis"])
    order = [0, *(axis + 1 for axis in range(len(node.shape)) if axis not in axes), *(axis + 1 for axis in axes)]
    moved = order != sorted(order)
    if axes != (0,) and not writer.states_sizes:
        writer.require_fixed_size(node)
    if SINCE["LayerNormalization"] > writer.newest_opset:
        return None
    y = writer.emit_unary(node, "Transpose", perm=order) if moved else writer.name_of(node.inputs[0])
    weights = writer.weights_of(node)
    y = writer.emit("LayerNormalization", y, *weights, axis=-len(axes), epsilon=float(node.attrs["eps"]))
    return writer.emit("Transpose", y, perm=np.argsort(order).tolist()) if moved else y


def _local_response_norm(writer: OnnxWriter, node: Tensor) -> str | None:
    size, alpha, beta, k = (node.attrs[key] for key in ("size", "alpha", "beta", "k"))
    if len(node.shape) != 3 or not size % 2 or min(alpha, beta) <= 0:  # ONNX Runtime refuses these.
        return None
    return writer.emit_unary(node, "LRN", size=size, alpha=float(alpha), beta=float(beta), bias=float(k))


RULES: dict[Op[...], ExportRule] = {
    **dict.fromkeys(_LINEAR_OPERATORS, _linear),
    **dict.fromkeys((max_pool, avg_pool), _pool),
    norm.batch_norm_inference: _batch_norm,
    norm.standardize: _standardize,
    norm.layer_norm: _layer_norm,
    norm.local_response_norm: _local_response_norm,
}
