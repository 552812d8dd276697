"""Import rules for ncnn's elementwise layers, activations and reductions."""

import functools
import itertools
import math
from collections.abc import Callable

from tinynet.interop.common import emulated_math
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.ir.tensor import Op, Tensor, as_tensor
from tinynet.ops import activations as act
from tinynet.ops import pointwise as pw
from tinynet.ops.movement import axis_index, reshape
from tinynet.ops.reductions import max_, mean, sum_

_SELU_ALPHA, _SELU_LAMBDA = 1.67326324, 1.050700987


def _hard_swish(x: Tensor, alpha: float, beta: float) -> Tensor:
    standard = math.isclose(alpha, ncnn.HARD_SWISH_ALPHA, rel_tol=1e-5) and beta == ncnn.HARD_SWISH_BETA
    return act.hard_swish(x) if standard else x * emulated_math.hard_sigmoid(x, alpha, beta)


def _relu(x: Tensor, slope: float = 0.0) -> Tensor:
    return act.leaky_relu(x, slope=slope) if slope else act.relu(x)


def _swapped(op: Op[...]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: op(b, a)


_FUSED_ACTIVATIONS: dict[int, Callable[..., Tensor]] = {
    ids.ActivationType.NONE: lambda x: x,
    ids.ActivationType.RELU: _relu,
    ids.ActivationType.LEAKY_RELU: _relu,
    ids.ActivationType.CLIP: emulated_math.clamp,
    ids.ActivationType.SIGMOID: pw.sigmoid,
    ids.ActivationType.MISH: act.mish,
    ids.ActivationType.HARD_SWISH: _hard_swish,
}
_BINARY_FUNCTIONS: dict[int, Callable[..., Tensor]] = {
    **{code: _swapped(op) for op, code in ncnn.SWAPPED_BINARY_CODES.items()},
    **{code: op for op, code in ncnn.BINARY_CODES.items()},
    ids.BinaryType.POW: pw.tensor_power,
}
_UNARY_FUNCTIONS: dict[int, Callable[[Tensor], Tensor]] = {
    **{code: op for op, code in ncnn.UNARY_CODES.items()},
    ids.UnaryType.NEG: lambda x: -x,
    ids.UnaryType.CEIL: emulated_math.ceil,
    ids.UnaryType.SQUARE: lambda x: x * x,
    ids.UnaryType.RSQRT: lambda x: x**-0.5,
    ids.UnaryType.RECIPROCAL: lambda x: 1 / x,
    ids.UnaryType.TANH: pw.tanh,
}
_ELTWISE_OPS: dict[int, Op[...]] = {
    ids.EltwiseType.PROD: pw.multiply,
    ids.EltwiseType.SUM: pw.add,
    ids.EltwiseType.MAX: pw.maximum,
}
_PARAMETERLESS = {kind: op for op, kind in ncnn.PARAMETERLESS_LAYERS.items()} | {
    "AbsVal": pw.abs_,
    "Softplus": act.softplus,
}


def apply_fused_activation(layer: LayerReader, y: Tensor) -> Tensor:
    """Apply the activation that a linear layer names in its parameters."""
    activation = layer.read_choice(ids.LinearParam.ACTIVATION_TYPE, _FUSED_ACTIVATIONS, "activation")
    return activation(y, *map(float, layer.read_list(ids.LinearParam.ACTIVATION_PARAMS)))


def _binary(layer: LayerReader) -> Tensor:
    function = layer.read_choice(ids.BinaryOpParam.OP_TYPE, _BINARY_FUNCTIONS, "operation")
    number = layer.read_float(ids.BinaryOpParam.SCALAR)
    if layer.read_int(ids.BinaryOpParam.WITH_SCALAR):
        return function(layer.x, as_tensor(number))
    if len(layer.inputs) != 2:
        raise ValueError(f"it takes two inputs, not {len(layer.inputs)}")
    full_shape = max((x.shape for x in layer.inputs), key=len)
    operands = []
    for x in layer.inputs:
        # ncnn broadcasts by aligning the first axes. Only a vector that does not fit there aligns with the last.
        aligns_first = len(x.shape) > 1 or x.shape[0] == full_shape[0]
        shape = x.shape + (1,) * (len(full_shape) - len(x.shape))
        operands.append(layer.reshape(x, shape) if aligns_first and shape != x.shape else x)
    return function(*operands)


def _eltwise(layer: LayerReader) -> Tensor:
    op, operands = layer.read_choice(ids.EltwiseParam.OP_TYPE, _ELTWISE_OPS, "operation"), layer.inputs
    coefficients = layer.read_list(ids.EltwiseParam.COEFFICIENTS)
    if coefficients and op is pw.add:
        operands = [x * float(coefficient) for x, coefficient in zip(operands, coefficients, strict=True)]
    return functools.reduce(op, operands)


def _reduction(layer: LayerReader) -> Tensor:
    x, axes = layer.x, layer.read_list(ids.ReductionParam.AXES)
    if not layer.read_int(ids.ReductionParam.FIXED_AXES) and axes:
        raise ValueError("its axes are in an old form, which ncnn itself refuses")
    if layer.read_int(ids.ReductionParam.REDUCE_ALL, 1):
        axes = list(range(len(x.shape)))
    operations: dict[int, tuple[Op[...], Tensor]] = {
        ids.ReductionType.SUM: (sum_, x),
        ids.ReductionType.ABS_SUM: (sum_, abs(x)),
        ids.ReductionType.SQUARE_SUM: (sum_, x * x),
        ids.ReductionType.MEAN: (mean, x),
        ids.ReductionType.MAX: (max_, x),
    }
    op, operand = layer.read_choice(ids.ReductionParam.OPERATION, operations, "operation")
    keepdims = bool(layer.read_int(ids.ReductionParam.KEEPDIMS))
    y = op(operand, axis=tuple(sorted(axis_index(axis, x) for axis in axes)), keepdims=keepdims)
    if not y.shape:  # ncnn has no scalar blobs.
        y = reshape(y, shape=(1,))
    coefficient = layer.read_float(ids.ReductionParam.COEFFICIENT, 1)
    return y if coefficient == 1 else y * coefficient


def _softmax(layer: LayerReader) -> Tensor:
    axis = layer.read_int(ids.SoftmaxParam.AXIS)
    if not layer.read_int(ids.SoftmaxParam.FIXED_AXIS) and axis:
        raise ValueError("its axis is in an old form, which ncnn itself refuses")
    return act.softmax(layer.x, axis=axis)


def _selu(layer: LayerReader) -> Tensor:
    if not layer.line.params:
        return act.selu(layer.x)
    y = act.elu(layer.x, alpha=layer.read_float(ids.SELUParam.ALPHA, _SELU_ALPHA))
    return y * layer.read_float(ids.SELUParam.LAMBDA, _SELU_LAMBDA)


def _with_floats(function: Callable[..., Tensor], defaults: dict[int, float]) -> LayerRule:
    """Make the rule that calls `function` on the input and on the float parameters whose ids `defaults` lists."""
    return lambda layer: function(layer.x, *itertools.starmap(layer.read_float, defaults.items()))


# The layer types that keep the shape of their input.
ELEMENTWISE_RULES: dict[str, LayerRule] = {
    **{kind: _with_floats(op, {}) for kind, op in _PARAMETERLESS.items()},
    "BinaryOp": _binary,
    "Clip": _with_floats(emulated_math.clamp, {ids.ClipParam.MIN: -math.inf, ids.ClipParam.MAX: math.inf}),
    "Dropout": lambda layer: layer.x * layer.read_float(ids.DropoutParam.SCALE, 1),
    "ELU": lambda layer: act.elu(layer.x, alpha=layer.read_float(ids.ELUParam.ALPHA, 0.1)),
    "Eltwise": _eltwise,
    "GELU": lambda layer: emulated_math.tanh_gelu(layer.x) if layer.read_int(ids.GELUParam.FAST) else act.gelu(layer.x),
    "HardSigmoid": _with_floats(
        emulated_math.hard_sigmoid, {ids.HardSigmoidParam.ALPHA: 0.2, ids.HardSigmoidParam.BETA: 0.5}
    ),
    "HardSwish": _with_floats(_hard_swish, {ids.HardSwishParam.ALPHA: 0.2, ids.HardSwishParam.BETA: 0.5}),
    "Noop": lambda layer: layer.inputs,
    "PReLU": lambda layer: act.prelu(layer.x, layer.read_vector(layer.read_int(ids.PReLUParam.NUM_SLOPE))),
    "ReLU": _with_floats(_relu, {ids.ReLUParam.SLOPE: 0.0}),
    "SELU": _selu,
    "Softmax": _softmax,
    "Split": lambda layer: [layer.x] * len(layer.line.outputs),
    "Threshold": lambda layer: layer.x > layer.read_float(ids.ThresholdParam.THRESHOLD),
    "UnaryOp": lambda layer: layer.read_choice(ids.UnaryOpParam.OP_TYPE, _UNARY_FUNCTIONS, "operation")(layer.x),
}
RULES: dict[str, LayerRule] = ELEMENTWISE_RULES | {"Reduction": _reduction}
