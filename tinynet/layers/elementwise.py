"""Layers that work value by value."""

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
    """activation(the sum of its inputs), which all have one shape."""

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
    """While training, a share `rate` of the values become zero and the rest grow by 1/(1 − rate)."""

    rate: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.forward(any_sample())

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, rate=self.rate)


@built_in
class Power(Layer):
    """scale·x^exponent. A negative x needs a whole exponent."""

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
    """weight·x + bias, both learned for each channel and starting at `scale` and `shift`."""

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
    """(x − mean) / std with fixed values, one or one for each channel, so that input scaling goes with the model."""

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
        trailing = (1,) * (len(x.shape) - 1)
        mean, gain = (v.reshape(-1, *trailing) if v.ndim else v for v in (mean, 1 / std))
        return (x - mean) * gain
