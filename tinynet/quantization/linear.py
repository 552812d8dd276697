"""One linear op in int8. Scales are symmetric: real = q·scale, with q in ±127."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tinynet.graph.convolution import conv, deconv, dense, per_channel
from tinynet.graph.folding import by_output
from tinynet.graph.integer import LIMIT, quantize
from tinynet.graph.tensor import Array, Tensor
from tinynet.graph.variable import Variable

LINEAR = (dense, conv, deconv)


def stored(name: str, value: Array, **options: Any) -> Variable:
    """A variable with a value and no initialiser."""
    variable = Variable(name, value.shape, **options)
    variable.value = value
    return variable


def round_weights(linear: Tensor, weight: Array, *, per_channel: bool) -> tuple[Array, Array]:
    """int8 weights for a linear node, and their scale: one for each output channel, or one for all."""
    split = weight.astype(np.float64).reshape(by_output(linear))
    scale = np.abs(split).max((1, 3) if per_channel else None, keepdims=True) / LIMIT
    steps = split / np.where(scale, scale, 1)
    return np.trunc(steps + np.copysign(0.5, steps)).astype(np.int8).reshape(weight.shape), scale.ravel()


def int8_linear(
    linear: Tensor, weight: Variable, weight_scale: ArrayLike, input_scale: float, bias: ArrayLike = 0.0
) -> Tensor:
    """What a dense, conv or deconv node does to its input, but with int8 `weight` and a float32 `bias`.

    Back ends know this very chain of ops, and fuse it with an activation and the next `quantize`.
    """
    channels, scales = linear.shape[:1], np.ravel(weight_scale)
    if scales.shape not in ((1,), channels):
        raise ValueError(f"weights take one scale, or one for each of {channels[0]} outputs, not {len(scales)}")
    sums = linear.op(quantize(linear.inputs[0], scale=input_scale), weight, **linear.attrs)
    multiplier = stored("multiplier", np.broadcast_to(scales * input_scale, channels))
    offset = stored("bias", np.broadcast_to(bias, channels), learned=True)
    return sums * per_channel(multiplier, sums) + per_channel(offset, sums)
