"""Export rules for elementwise ops, activations and reductions."""

import math

import numpy as np

from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.file_format import Params
from tinynet.interop.ncnn.writer import NcnnWriter
from tinynet.ir.tensor import Op, Tensor, scalar, topological
from tinynet.ops import activations as act
from tinynet.ops import pointwise as pw
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.integer import quantize
from tinynet.ops.movement import axis_index
from tinynet.ops.reductions import max_, mean, resolve_axes, sum_

_UNBOUNDED_OPS = (pw.divide, pw.sqrt, pw.exp, pw.log, pw.log1p, pw.power)  # can give infinity or NaN from finite input
_TINY_BASE = 1e-37  # replaces a base that is not positive, so that its logarithm is finite
_ASINH_CAP = 1e9  # Beyond this, x / (sqrt(x² + 1) + 1) is 1 in float32, and x² could overflow.
_REDUCTION_CODES = {sum_: ids.ReductionType.SUM, mean: ids.ReductionType.MEAN, max_: ids.ReductionType.MAX}


def _binary(writer: NcnnWriter, node: Tensor) -> str | Tensor:
    a, b = node.inputs
    if node.op is pw.divide and b not in writer.runtime_values and np.isinf(writer.constant_of(b)).any():
        return a * (1 / b)  # ncnn refines an estimate of the reciprocal, which gives NaN for infinity.
    for x, other, codes in ((a, b, ncnn.BINARY_CODES), (b, a, ncnn.SWAPPED_BINARY_CODES)):
        if other not in writer.runtime_values and other.size == 1 and x.shape == node.shape:
            number = writer.constant_of(other).item()
            if math.isfinite(number):  # Only the .bin file can hold infinity or NaN.
                params = {
                    ids.BinaryOpParam.OP_TYPE: codes[node.op],
                    ids.BinaryOpParam.WITH_SCALAR: 1,
                    ids.BinaryOpParam.SCALAR: number,
                }
                return writer.emit("BinaryOp", [writer.name_of(x)], params)
    operands = [_operand_with_rank(writer, x, len(node.shape)) for x in node.inputs]
    return writer.emit("BinaryOp", operands, {ids.BinaryOpParam.OP_TYPE: ncnn.BINARY_CODES[node.op]})


def _operand_with_rank(writer: NcnnWriter, x: Tensor, rank: int) -> str:
    """Prepend axes of size 1, since ncnn does not broadcast unequal ranks as NumPy does."""
    if x not in writer.runtime_values:
        return writer.emit_constant(writer.constant_of(x).reshape((1,) * (rank - len(x.shape)) + x.shape))
    missing = list(range(rank - (len(x.shape) or 1)))
    name = writer.name_of(x)
    return writer.emit("ExpandDims", [name], {ids.ExpandDimsParam.AXES: missing}) if missing else name


def _greater(writer: NcnnWriter, node: Tensor) -> str | Tensor:
    a, b = node.inputs
    threshold = scalar(b) if a.shape == node.shape else None
    if threshold is None:
        return a - b > 0
    return writer.emit_unary(node, "Threshold", {ids.ThresholdParam.THRESHOLD: threshold})


def _where(writer: NcnnWriter, node: Tensor) -> Tensor:
    """ncnn has no select, so blend both branches. That is right only if the unused branch is finite."""
    condition, a, b = node.inputs
    for x in topological([a, b], (), lambda x: () if x.op in (dense, conv, deconv) else x.inputs):
        finite = x.op not in _UNBOUNDED_OPS if x in writer.runtime_values else np.isfinite(writer.constant_of(x)).all()
        if not finite:
            raise writer.unsupported("a `where` whose unused choice may be infinite or NaN")
    mask = condition > 0
    return mask * a + (1 - mask) * b


def _power(writer: NcnnWriter, node: Tensor) -> Tensor:
    """Avoid ncnn's own power, which is NaN for bases that are not positive."""
    (x,), exponent = node.inputs, float(node.attrs["exponent"])
    if exponent <= 0:
        return 1 / x**-exponent if exponent else x * 0 + 1
    if exponent in (0.5, 1):
        return x if exponent == 1 else pw.sqrt(x)
    if not exponent.is_integer():
        return pw.exp(pw.log(pw.maximum(x, _TINY_BASE)) * exponent) * (x > 0)
    root = x ** (exponent // 2)  # exponentiation by squaring
    return root * root * x if exponent % 2 else root * root


def _asinh(writer: NcnnWriter, node: Tensor) -> Tensor:
    """Use asinh |x| = log1p(|x| + x² / (sqrt(x² + 1) + 1)), which does not cancel near zero."""
    (x,) = node.inputs
    capped = pw.minimum(abs(x), _ASINH_CAP)
    magnitude = pw.log1p(abs(x) * (capped / (pw.sqrt(capped * capped + 1) + 1) + 1))
    return magnitude * ((x > 0) * 2 - 1)


def _broadcast(writer: NcnnWriter, node: Tensor) -> Tensor:
    writer.require_fixed_size(node)
    (x,) = node.inputs
    ones = np.ones(node.shape)
    if x in writer.runtime_values:
        return x * ones
    # Adding a zero that depends on the input keeps the result from being folded into a constant.
    return sum_(writer.inputs[0] > 0) * 0 + x * ones


def _reduce(writer: NcnnWriter, node: Tensor) -> str | Tensor:
    (x,), keepdims = node.inputs, node.attrs["keepdims"]
    axes = list(resolve_axes(x, node.attrs["axis"]))
    if node.attrs.get("batch"):
        raise writer.unsupported("what depends on the batch")
    if node.op is not sum_ and not keepdims and axes in ([1], [1, 2]) and len(node.shape) == 1:
        pooling_type = ids.PoolingType.AVERAGE if node.op is mean else ids.PoolingType.MAX
        kind = "Pooling1D" if axes == [1] else "Pooling"
        return writer.emit_unary(node, kind, {ids.PoolingParam.TYPE: pooling_type, ids.PoolingParam.GLOBAL: 1})
    params = {
        ids.ReductionParam.OPERATION: _REDUCTION_CODES[node.op],
        ids.ReductionParam.REDUCE_ALL: 0,
        ids.ReductionParam.AXES: axes,
        ids.ReductionParam.KEEPDIMS: int(keepdims),
        ids.ReductionParam.FIXED_AXES: 1,
    }
    return writer.emit_unary(node, "Reduction", params) if axes else x


def _prelu(writer: NcnnWriter, node: Tensor) -> str:
    slopes = node.inputs[1]
    return writer.emit_unary(node, "PReLU", {ids.PReLUParam.NUM_SLOPE: slopes.size}, writer.constant_of(slopes))


def _softmax(writer: NcnnWriter, node: Tensor) -> str:
    params = {ids.SoftmaxParam.AXIS: axis_index(node.attrs["axis"], node), ids.SoftmaxParam.FIXED_AXIS: 1}
    return writer.emit_unary(node, "Softmax", params)


def _as_layer(kind: str, fixed: Params | None = None, **attribute_ids: int) -> ExportRule:
    """Make the rule for an op that is one layer. `attribute_ids` gives the parameter id of each of its attributes."""

    def export(writer: NcnnWriter, node: Tensor) -> str:
        params = {param_id: float(node.attrs[name]) for name, param_id in attribute_ids.items()}
        return writer.emit_unary(node, kind, (fixed or {}) | params)

    return export


RULES: dict[Op[...], ExportRule] = {
    **dict.fromkeys(ncnn.BINARY_CODES, _binary),
    **{op: _as_layer("UnaryOp", {ids.UnaryOpParam.OP_TYPE: code}) for op, code in ncnn.UNARY_CODES.items()},
    **{op: _as_layer(kind) for op, kind in ncnn.PARAMETERLESS_LAYERS.items()},
    **dict.fromkeys((sum_, mean, max_), _reduce),
    act.relu: _as_layer("ReLU"),
    act.leaky_relu: _as_layer("ReLU", slope=ids.ReLUParam.SLOPE),
    act.clip: _as_layer("Clip", low=ids.ClipParam.MIN, high=ids.ClipParam.MAX),
    act.hard_swish: _as_layer(
        "HardSwish", {ids.HardSwishParam.ALPHA: ncnn.HARD_SWISH_ALPHA, ids.HardSwishParam.BETA: ncnn.HARD_SWISH_BETA}
    ),
    act.elu: _as_layer("ELU", alpha=ids.ELUParam.ALPHA),
    act.selu: _as_layer("SELU"),
    act.gelu: _as_layer("GELU"),
    act.prelu: _prelu,
    act.softmax: _softmax,
    act.asinh: _asinh,
    pw.greater: _greater,
    pw.equal: lambda writer, node: 1 - (abs(node.inputs[0] - node.inputs[1]) > 0),
    pw.where: _where,
    pw.power: _power,
    pw.broadcast: _broadcast,
    quantize: lambda writer, node: node.inputs[0],  # An int8 layer quantizes its own input.
}
