"""Elementwise layers."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

import numpy as np

from tinynet._util.checks import check_float, check_positive
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate, check_activation
from tinynet.layers.base import Layer
from tinynet.layers.builtin import built_in
from tinynet.layers.normalization import Affine
from tinynet.layers.tracing import any_sample
from tinynet.ops.modes import dropout
from tinynet.ops.normalization import scale_shift


@built_in
class Add(Layer):
    """The sum of two or more inputs: y = activation(x1 + x2 + ...).

    The inputs and the output all have one shape. To broadcast, use the + operator.

    Args:
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, or None for none.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    _: KW_ONLY
    activation: ActivationLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)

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
        return scale_shift(x, *self.variables.values())


@built_in
class Normalize(Layer):
    """Fixed standardisation: y = (x − mean) / std.

    The output has the shape of the input. Nothing is learned. As a first layer, it makes the scaling of the input part
    of the model, so that it is saved and exported too.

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

    def forward(self, x: Tensor) -> Tensor:
        mean, std = np.asarray(self.mean), np.asarray(self.std)
        for what, values in (("mean", mean), ("std", std)):
            if values.ndim and values.shape != x.shape[:1]:
                raise ValueError(f"{what} has {values.size} values, but needs one number, or one for each channel")
        per_channel = (-1,) + (1,) * (len(x.shape) - 1)
        mean, inverse_std = (values.reshape(per_channel) if values.ndim else values for values in (mean, 1 / std))
        return (x - mean) * inverse_std
