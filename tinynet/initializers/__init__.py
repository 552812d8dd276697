"""Initial values for parameters."""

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


class Fans(NamedTuple):
    """Connected channels × taps on each side of a layer; with a table, the mean over its channels."""

    inputs: float
    outputs: float
    stored: float  # on the side that the weight's second axis counts: inputs, but outputs for a deconvolution


# `initializer(rng, shape, fans)` gives the values.
Initializer: TypeAlias = Callable[["np.random.Generator", Shape, Fans], ArrayLike]


@dataclass(frozen=True)
class Default:
    """Uniform in ±1/sqrt(fan_in), as in PyTorch; a deconvolution's fan_in is its connected outputs × taps."""

    def __call__(self, rng: np.random.Generator, shape: Shape, fans: Fans) -> ArrayLike:
        return rng.uniform(-1, 1, shape) / math.sqrt(fans.stored)


@dataclass(frozen=True)
class _Scaled:
    """Values with a variance that follows from the fans."""

    gain: float = 1.0
    normal: bool = False

    def __post_init__(self) -> None:
        check_positive(self.gain, "gain")
        check_bool(self.normal, "normal")

    def __call__(self, rng: np.random.Generator, shape: Shape, fans: Fans) -> ArrayLike:
        unit = rng.standard_normal(shape) if self.normal else rng.uniform(-math.sqrt(3), math.sqrt(3), shape)
        return unit * self.gain * math.sqrt(self.variance(fans))

    def variance(self, fans: Fans) -> float:
        raise NotImplementedError


class Xavier(_Scaled):
    """Variance gain²·2/(fan_in + fan_out); uniform, or with `normal=True` normal."""

    def variance(self, fans: Fans) -> float:
        return 2 / (fans.inputs + fans.outputs)


class He(_Scaled):
    """Variance gain²·2/fan_in; uniform, or with `normal=True` normal."""

    def variance(self, fans: Fans) -> float:
        return 2 / fans.stored


class LeCun(_Scaled):
    """Variance gain²/fan_in; uniform, or with `normal=True` normal."""

    def variance(self, fans: Fans) -> float:
        return 1 / fans.stored


@dataclass(frozen=True)
class Normal:
    """Normally distributed values."""

    std: float = 1.0
    mean: float = 0.0

    def __post_init__(self) -> None:
        check_float(self.std, "std", 0)
        check_float(self.mean, "mean")

    def __call__(self, rng: np.random.Generator, shape: Shape, fans: Fans) -> ArrayLike:
        return rng.normal(self.mean, self.std, shape)


@dataclass(frozen=True)
class Constant:
    """One value everywhere."""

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
    if isinstance(init, type):
        raise TypeError(f"give an initialiser, not its class: {init.__name__}()")
    return init if callable(init) else check_choice(init, _NAMED, "initialiser")
