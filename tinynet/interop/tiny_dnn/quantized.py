"""tiny-dnn's quantized layers, which save float weights and round everything anew at each call.

Each sample is rounded to 256 levels between its least and its greatest value, and so are the weights and the result.
This follows tiny-dnn's arithmetic with its slips, since a network was trained with them: a convolution takes its ranges
from only some of the values, and the bias is added in the units of the sums.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet.ir.tensor import Shape, Tensor, as_tensor
from tinynet.layers.base import Layer
from tinynet.ops.convolution import deconv, dense, per_channel
from tinynet.ops.indexing import take
from tinynet.ops.movement import reshape, transpose
from tinynet.ops.pointwise import equal, floor, maximum, minimum, stop_gradient
from tinynet.ops.reductions import max_, min_

_TOP = 255.0  # the highest level
_FIXED_ONE = 2.0**16  # 1 in the fixed-point numbers with which the sums are scaled
_SUM_LEVELS = 2.0**32
_WIDENING = 1e-3  # added to both ends of a range of weights that are all equal


def _round(x: Tensor) -> Tensor:
    """C's round, in which ties go away from zero."""
    return floor(abs(x) + 0.5) * (1 - 2 * (x < 0))


def _not_zero(divisor: Tensor) -> Tensor:
    return divisor + equal(divisor, 0.0)


def _widened(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    margin = equal(low, high) * _WIDENING
    return low - margin, high + margin


def _steps(x: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """`x` rounded to whole steps from 0 and limited to a range, and the lowest step. An empty range gives zeros."""
    per_unit = _TOP / _not_zero(high - low) * (high > low)
    lowest = _round(low * per_unit)
    return minimum(maximum(_round(x * per_unit), lowest), lowest + _TOP * (per_unit > 0)), lowest


def _requantized(sums: Tensor, low: Tensor, span: Tensor) -> Tensor:
    """Round the int32 `sums`, whose range stands for `span` from `low` on, to 256 levels between their extremes."""
    centre, unit = low + span * 0.5, span * (1 / _SUM_LEVELS)
    least, greatest = minimum(centre + unit * (min_(sums) + 0.5), 0.0), centre + unit * (max_(sums) + 0.5)
    width = greatest - least
    divisor = _not_zero(width)
    gain = floor(span * (_TOP * _FIXED_ONE) / divisor)
    # These two nearly cancel, and what their rounding to float32 leaves shifts all results by up to a few levels.
    offset = floor(low * floor(_TOP / divisor * _FIXED_ONE)) + floor(gain * 0.5)
    scaled = (floor(sums * (gain * (1 / _SUM_LEVELS))) + offset) * (1 / _FIXED_ONE)
    levels = floor(scaled + 0.5) - (scaled < 0) - _round(least * _TOP / divisor)
    return least + minimum(maximum(levels, 0.0), _TOP) * (width / _TOP)


class QuantizedLayer(Layer):
    """A dense layer, convolution or deconvolution as tiny-dnn quantizes it. Gradients are those of the float32 op.

    Args:
        op: `dense`, `conv` or `deconv`.
        weight_shape: As that op takes it.
        has_bias: Whether it has a bias.
        options: The op's keyword arguments. Any padding is applied outside.
    """

    def __init__(self, op: Callable[..., Tensor], weight_shape: Shape, *, has_bias: bool, **options: Any) -> None:
        super().__init__()
        self.op, self.weight_shape, self.has_bias, self.options = op, weight_shape, has_bias, options

    def build(self, shape: Shape) -> None:
        self.add_parameter("weight", self.weight_shape)
        if self.has_bias:
            self.add_parameter("bias", self.weight_shape[self.op is deconv], "zeros")

    def _measured(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs and the weights from which the ranges are taken.

        A convolution takes height² values of each channel, and finds a channel's weights by the size of the image.
        Where that is beyond the last weight, tiny-dnn reads unrelated memory, which is left out here.
        """
        if self.op is dense:
            return x, weight
        channels, height, width = x.shape
        stored = transpose(weight, axes=(1, 0, 2, 3)) if self.op is deconv else weight
        positions = np.arange(weight.size)
        starts = np.minimum(positions // (height * width), channels - 1) * (height * width)
        read = as_tensor(positions[positions - starts < weight.shape[2] ** 2])
        return reshape(x, shape=(channels, -1))[:, : height**2], take(reshape(stored, shape=(-1,)), read)

    def forward(self, x: Tensor) -> Tensor:
        weight, *bias = self.variables.values()
        inputs, weights = self._measured(x, weight)
        input_range, weight_range = (min_(inputs), max_(inputs)), _widened(min_(weights), max_(weights))
        sums = self.op(_steps(x, *input_range)[0], _steps(weight, *weight_range)[0], **self.options)
        input_step, weight_step = ((top - bottom) / _TOP for bottom, top in (input_range, weight_range))
        high = input_step * weight_step * (_SUM_LEVELS / 2)
        low = -high
        if bias:
            least, greatest = _widened(minimum(min_(bias[0]), 0.0), maximum(max_(bias[0]), 0.0))
            steps, lowest = _steps(bias[0], least, greatest)
            sums += per_channel(steps - lowest, sums)
            if self.op is dense:  # It also widens the range of the sums, and then takes off the sum that stands for 0.
                low, high = low + least, high + greatest
                sums -= floor(-(low + (high - low) * 0.5) * _SUM_LEVELS / (high - low))
        exact = self.op(x, weight, *bias, **self.options)
        return stop_gradient(_requantized(sums, low, high - low)) + (exact - stop_gradient(exact))
