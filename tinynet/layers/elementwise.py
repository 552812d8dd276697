"""Elementwise layers."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

from tinynet._util.arrays import real_array
from tinynet._util.checks import check_bool, check_float, check_positive
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate, check_activation
from tinynet.layers.base import Layer
from tinynet.layers.builtin import built_in
from tinynet.layers.normalization import Affine
from tinynet.layers.tracing import any_sample
from tinynet.ops.modes import dropout
from tinynet.ops.normalization import scale_shift

_CHUNK_ELEMENTS = 2**18  # Converted to float64 at a time, so that memory does not grow with the data.


@built_in
class Add(Layer):
    """The sum of two or more inputs: y = activation(x1 + x2 + ...).

    The inputs and the output all have one shape. To broadcast, use the + operator.

    Args:
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    _: KW_ONLY
    activation: ActivationLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.activation = check_activation(self.activation)

    def forward(self, *inputs: Tensor) -> Tensor:
        if len(inputs) < 2 or len({x.shape for x in inputs}) > 1:
            raise ValueError("it needs two or more inputs of one shape; the + operator also broadcasts")
        return activate(sum(inputs[1:], inputs[0]), self.activation)


@built_in
class Dropout(Layer):
    """Inverted dropout: in training, y = 0 with probability `rate`, else x / (1 − rate). At inference, y = x.

    The output has the shape of the input. The mask is new for each step and sample, and follows from the model's seed.

    Args:
        rate: The probability that a value becomes zero: at least 0 and below 1.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.forward(any_sample())

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, rate=self.rate)


@built_in
class Power(Layer):
    """A fixed power: y = scale·x^exponent.

    The output has the shape of the input.

    Args:
        exponent: The exponent. It must be an integer if x can be negative.
        scale: The factor on the result.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    exponent: float
    _: KW_ONLY
    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.forward(any_sample())

    def forward(self, x: Tensor) -> Tensor:
        return x**self.exponent * check_float(self.scale, "scale")


@built_in
class ScaleShift(Affine):
    """A learned affine map for each channel: y[c] = weight[c]·x[c] + bias[c].

    The output has the shape of the input. `weight` and `bias` have shape (channels,).

    Args:
        scale: The initial value of `weight`.
        shift: The initial value of `bias`.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    scale: float = 1.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.scale, "scale")
        check_float(self.shift, "shift")

    def build(self, shape: Shape) -> None:
        self._add_affine(shape[:1], self.scale, self.shift)

    def forward(self, x: Tensor) -> Tensor:
        return scale_shift(x, *self._weight_and_bias())


@built_in
class Normalize(Layer):
    """Fixed standardisation: y = (x − mean) / std.

    The output has the shape of the input. Nothing is learned. As a first layer, it makes the scaling of the input part
    of the model, so that it is saved and exported too. `Normalize.from_data(x)` measures the mean and std.

    Args:
        mean: What is subtracted: one number, or one for each channel.
        std: The positive divisor: one number, or one for each channel.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        for what, check in (("mean", check_float), ("std", check_positive)):
            setting = getattr(self, what)
            for value in setting if isinstance(setting, tuple) else (setting,):
                check(value, what)

    @classmethod
    def from_data(cls, x: Any, *, per_channel: bool = True, name: str | None = None) -> Self:
        """Return the layer that gives these samples a mean of 0 and a std of 1. What is constant gets a std of 1.

        Args:
            x: The training inputs, (N, channels, *spatial). The columns of a table are its channels.
            per_channel: Measure each channel on its own. Set it to False for grey images without a channel axis.
            name: The layer's name.
        """
        array = real_array(x, "x")
        if not array.ndim or not array.size:
            raise ValueError(f"x must hold some samples, but has shape {array.shape}")
        by_channel = check_bool(per_channel, "per_channel") and array.ndim > 1
        axes = tuple(axis for axis in range(array.ndim) if axis != 1 or not by_channel)
        chunks = np.array_split(array, min(len(array), array.size // _CHUNK_ELEMENTS + 1))
        count = math.prod(array.shape[axis] for axis in axes)
        with np.errstate(invalid="ignore", over="ignore"):
            mean = sum(chunk.sum(axes, np.float64, keepdims=True) for chunk in chunks) / count
            std = np.sqrt(sum(((chunk - mean) ** 2).sum(axes) for chunk in chunks) / count)
        if not np.isfinite(std).all():
            raise ValueError("x holds NaN or infinity, so it has no mean; remove or replace such samples")
        mean = np.reshape(mean, std.shape)
        is_constant = std <= np.finfo(np.float32).eps * np.abs(mean)  # As far as the model's float32 can tell.
        return cls(mean.tolist(), np.where(is_constant, 1.0, std).tolist(), name=name)

    def forward(self, x: Tensor) -> Tensor:
        mean, std = np.asarray(self.mean), np.asarray(self.std)
        for what, values in (("mean", mean), ("std", std)):
            if values.ndim and values.shape != x.shape[:1]:
                raise ValueError(f"{what} has {values.size} values, but needs one number, or one for each channel")
        per_channel = (-1,) + (1,) * (len(x.shape) - 1)
        mean, inverse_std = (values.reshape(per_channel) if values.ndim else values for values in (mean, 1 / std))
        return (x - mean) * inverse_std
