"""The int8 form of one linear op. real = q·scale, with q in ±127 unless the input has a zero point."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tinynet.ir.tensor import Array, Tensor, input_, topological
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import conv, deconv, dense, per_channel
from tinynet.ops.integer import INT8_MAX, note_result_grid, quantize
from tinynet.ops.modes import random
from tinynet.ops.pointwise import multiply
from tinynet.ops.reductions import batch_size
from tinynet.passes.fold_batch_norm import output_channel_shape

LINEAR = (dense, conv, deconv)
# The zero point for inputs that are never negative, which then have 254 steps. It is not -128, as ncnn lacks that.
ONE_SIDED = -INT8_MAX


class Grid(NamedTuple):
    """The values (q − zero_point)·scale, for a uint8 q."""

    scale: float
    zero_point: int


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
    """Return int8 weights, with ties rounded away from zero, and a scale for each output channel or one for all.

    The largest weight becomes ±127. The scale is then refitted by least squares, since rounding changes the gain of a
    channel with few weights, and after a ReLU that becomes an offset which bias correction does not see.
    """
    split, axes = weight.astype(np.float64).reshape(output_channel_shape(linear)), (1, 3) if per_channel else None
    step = np.abs(split).max(axes, keepdims=True) / INT8_MAX
    steps = split / np.where(step, step, 1)
    steps = np.trunc(steps + np.copysign(0.5, steps))
    scale = (split * steps).sum(axes) / np.maximum((steps * steps).sum(axes), 1)
    return steps.astype(np.int8).reshape(weight.shape), np.ravel(scale)


def int8_linear(
    linear: Tensor,
    weight: Variable,
    weight_scale: ArrayLike,
    input_scale: float,
    bias: ArrayLike = 0.0,
    output_gain: Array | None = None,
    zero_point: int | None = None,
    result_grid: Grid | None = None,
) -> Tensor:
    """Build a dense, conv or deconv node anew with an int8 `weight`: quantize, sum in integers, rescale, add `bias`.

    Back ends match exactly this chain of ops, and fuse it with an activation and the next `quantize`.
    `output_gain` is the factor by which equalization has multiplied each channel's weights. The bias is
    multiplied by it in the graph, so that the report can find the gain and divide it out.
    `zero_point` is that of the input. `result_grid` is noted for the ONNX export, and changes no value.
    """
    channels, scales = linear.shape[:1], np.ravel(weight_scale)
    if scales.shape not in ((1,), channels):
        raise ValueError(f"weights take one scale, or one for each of {channels[0]} outputs, not {len(scales)}")
    sums = linear.op(quantize(linear.inputs[0], scale=input_scale, zero_point=zero_point), weight, **linear.attrs)
    multiplier: Tensor = variable_with_value("multiplier", np.broadcast_to(scales * input_scale, channels))
    if result_grid is not None:
        multiplier = note_result_grid(multiplier, **result_grid._asdict())
    offset: Tensor = variable_with_value("bias", np.broadcast_to(bias, channels), learned=True)
    if output_gain is not None:
        offset = offset * variable_with_value("output_gain", output_gain)
    return sums * per_channel(multiplier, sums) + per_channel(offset, sums)


def without_output_gain(y: Tensor) -> Tensor:
    """Convert a result of `int8_linear` to the units of the float32 model."""
    offset = y.inputs[1].inputs[0]
    return y / per_channel(offset.inputs[1], y) if offset.op is multiply else y
