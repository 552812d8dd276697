"""The int8 form of one linear op. Quantization is symmetric: real = q·scale, with q in ±127."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tinynet.ir.tensor import Array, Tensor, input_, topological
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import conv, deconv, dense, per_channel
from tinynet.ops.integer import INT8_MAX, quantize
from tinynet.ops.modes import random
from tinynet.ops.pointwise import multiply
from tinynet.ops.reductions import batch_size
from tinynet.passes.fold_batch_norm import output_channel_shape

LINEAR = (dense, conv, deconv)


def variable_with_value(name: str, value: Array, **options: Any) -> Variable:
    """Make a variable that holds `value` and has no initializer."""
    variable = Variable(name, value.shape, **options)
    variable.value = value
    return variable


def has_weights(linear: Tensor) -> bool:
    """Tell whether a linear op applies stored weights to samples, rather than a fixed filter or weights that vary."""
    x, weight, *bias = linear.inputs
    varies = any(node.op in (input_, random, batch_size) for node in topological([weight, *bias]))
    return x.batched and not varies and any(isinstance(node, Variable) for node in topological([weight]))


def round_weights(linear: Tensor, weight: Array, *, per_channel: bool) -> tuple[Array, Array]:
    """Return int8 weights, with ties rounded away from zero, and a scale for each output channel or one for all."""
    split = weight.astype(np.float64).reshape(output_channel_shape(linear))
    scale = np.abs(split).max((1, 3) if per_channel else None, keepdims=True) / INT8_MAX
    quantized = split / np.where(scale, scale, 1)
    return np.trunc(quantized + np.copysign(0.5, quantized)).astype(np.int8).reshape(weight.shape), scale.ravel()


def int8_linear(
    linear: Tensor,
    weight: Variable,
    weight_scale: ArrayLike,
    input_scale: float,
    bias: ArrayLike = 0.0,
    output_gain: Array | None = None,
    zero_point: int | None = None,
) -> Tensor:
    """Build a dense, conv or deconv node anew with an int8 `weight`: quantize, sum in integers, rescale, add `bias`.

    Back ends match exactly this chain of ops, and fuse it with an activation and the next `quantize`.
    `output_gain` is the factor by which equalization has multiplied each channel's weights. The bias is
    multiplied by it in the graph, so that the report can find the gain and divide it out.
    `zero_point` is that of the input, which only an imported model has.
    """
    channels, scales = linear.shape[:1], np.ravel(weight_scale)
    if scales.shape not in ((1,), channels):
        raise ValueError(f"weights take one scale, or one for each of {channels[0]} outputs, not {len(scales)}")
    sums = linear.op(quantize(linear.inputs[0], scale=input_scale, zero_point=zero_point), weight, **linear.attrs)
    multiplier = variable_with_value("multiplier", np.broadcast_to(scales * input_scale, channels))
    offset: Tensor = variable_with_value("bias", np.broadcast_to(bias, channels), learned=True)
    if output_gain is not None:
        offset = offset * variable_with_value("output_gain", output_gain)
    return sums * per_channel(multiplier, sums) + per_channel(offset, sums)


def without_output_gain(y: Tensor) -> Tensor:
    """Convert a result of `int8_linear` to the units of the float32 model."""
    offset = y.inputs[1].inputs[0]
    return y / per_channel(offset.inputs[1], y) if offset.op is multiply else y
