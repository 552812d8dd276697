"""Initializers, which draw the initial values of parameters.

An initializer is any callable `(rng, shape, fans)` that returns values which broadcast to `shape`.
"""

from __future__ import annotations  # naming np.random would import it, which is slow

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tinynet._util.checks import check_bool, check_choice, check_float, check_positive
from tinynet.ir.tensor import Shape

__all__ = ["Constant", "Default", "Fans", "He", "LeCun", "Normal", "Xavier"]

_UNIT_BOUND = math.sqrt(3)  # a uniform distribution within this bound has variance 1


class Fans(NamedTuple):
    """The fan-in and fan-out of a layer. With a connection table, each is the mean over the channels.

    Args:
        inputs: The fan-in: connected input channels × kernel taps, for one output channel.
        outputs: The fan-out: connected output channels × kernel taps, for one input channel.
        stored: The fan-in as PyTorch reads it from the stored weight's second axis. It equals `inputs`, except in a
            deconvolution, where it equals `outputs`.
    """

    inputs: float
    outputs: float
    stored: float


Initializer: TypeAlias = Callable[["np.random.Generator", Shape, Fans], ArrayLike]


@dataclass(frozen=True)
class Default:
    """Uniform in ±1/sqrt(fan_in), which is PyTorch's default for weights and biases. Its name is "default".

    fan_in is `Fans.stored`: the connected input channels × kernel taps or, for a deconvolution, the connected output
    channels × kernel taps.
    """

    def __call__(self, rng: np.random.Generator, shape: Shape, fans: Fans) -> ArrayLike:
        return rng.uniform(-1, 1, shape) / math.sqrt(fans.stored)


@dataclass(frozen=True)
class _Scaled:
    """Values of mean 0 whose variance is gain² times a function of the fans."""

    gain: float = 1.0
    normal: bool = False

    def __post_init__(self) -> None:
        check_positive(self.gain, "gain")
        check_bool(self.normal, "normal")

    def __call__(self, rng: np.random.Generator, shape: Shape, fans: Fans) -> ArrayLike:
        unit = rng.standard_normal(shape) if self.normal else rng.uniform(-_UNIT_BOUND, _UNIT_BOUND, shape)
        return unit * self.gain * math.sqrt(self.variance(fans))

    def variance(self, fans: Fans) -> float:
        """The variance for a gain of 1."""
        raise NotImplementedError


class Xavier(_Scaled):
    """Mean 0 and variance gain²·2/(fan_in + fan_out) (Glorot and Bengio, 2010). Its name is "xavier".

    The fans are the connected channels × kernel taps on each side of the layer.

    Args:
        gain: The factor on the standard deviation.
        normal: Whether to draw from a normal distribution. Otherwise the values are uniform in ±sqrt(3·variance).
    """

    def variance(self, fans: Fans) -> float:
        return 2 / (fans.inputs + fans.outputs)


class He(_Scaled):
    """Mean 0 and variance gain²·2/fan_in, which suits ReLU (He et al., 2015). Its name is "he".

    fan_in is `Fans.stored`: the connected input channels × kernel taps or, for a deconvolution, the connected output
    channels × kernel taps.

    Args:
        gain: The factor on the standard deviation.
        normal: Whether to draw from a normal distribution. Otherwise the values are uniform in ±sqrt(3·variance).
    """

    def variance(self, fans: Fans) -> float:
        return 2 / fans.stored


class LeCun(_Scaled):
    """Mean 0 and variance gain²/fan_in, which suits SELU (LeCun et al., 1998). Its name is "lecun".

    fan_in is `Fans.stored`: the connected input channels × kernel taps or, for a deconvolution, the connected output
    channels × kernel taps.

    Args:
        gain: The factor on the standard deviation.
        normal: Whether to draw from a normal distribution. Otherwise the values are uniform in ±sqrt(3·variance).
    """

    def variance(self, fans: Fans) -> float:
        return 1 / fans.stored


@dataclass(frozen=True)
class Normal:
    """Normally distributed values, whatever the fans. The name "normal" is the standard normal distribution.

    Args:
        std: The standard deviation.
        mean: The mean.
    """

    std: float = 1.0
    mean: float = 0.0

    def __post_init__(self) -> None:
        check_float(self.std, "std", 0)
        check_float(self.mean, "mean")

    def __call__(self, rng: np.random.Generator, shape: Shape, fans: Fans) -> ArrayLike:
        return rng.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class Constant:
    """The same value everywhere. The names "zeros" and "ones" are `Constant(0)` and `Constant(1)`.

    Args:
        value: The value.
    """

    value: float = 0.0

    def __post_init__(self) -> None:
        check_float(self.value, "value")

    def __call__(self, rng: np.random.Generator, shape: Shape, fans: Fans) -> ArrayLike:
        return self.value


_NAMED: dict[str, Initializer] = {
    "default": Default(),
    "xavier": Xavier(),
    "he": He(),
    "lecun": LeCun(),
    "normal": Normal(),
    "zeros": Constant(0.0),
    "ones": Constant(1.0),
}


def get_initializer(init: str | Initializer) -> Initializer:
    """The initializer that a name stands for, or the given callable itself."""
    if isinstance(init, type):
        raise TypeError(f"give an initializer, not its class: {init.__name__}()")
    return init if callable(init) else check_choice(init, _NAMED, "initializer")
