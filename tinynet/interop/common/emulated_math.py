"""Elementwise functions that files may hold and tinynet has no single op for, built from its ops."""

import math

import numpy as np

from tinynet.ir.tensor import Tensor, constant
from tinynet.ops.activations import clip, normal_density_and_tail, relu
from tinynet.ops.pointwise import (
    floor,
    maximum,
    minimum,
    nan_where,
    stop_gradient,
    tanh,
    where,
)

_NO_BOUND = 3.4e38  # files write float32's largest value for "no bound"
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
_QUOTIENT_BITS = 128  # a finite float32 is below 2 to this power


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Clip `x` to bounds of which either may be absent. If they are crossed, the upper one wins."""
    if -_NO_BOUND < low <= high < _NO_BOUND:
        return clip(x, low=low, high=high)
    if not low <= -_NO_BOUND:
        x = relu(x) if low == 0 else maximum(x, low)
    return x if high >= _NO_BOUND else minimum(x, high)


def ceil(x: Tensor) -> Tensor:
    return -floor(-x)


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return clip(x * alpha + beta, low=0.0, high=1.0)


def erf(x: Tensor) -> Tensor:
    """Compute the error function from the tail of the normal distribution."""
    magnitude = 1 - 2 * normal_density_and_tail(x * math.sqrt(2))[1]
    return where(x, magnitude, -magnitude)


def tanh_gelu(x: Tensor) -> Tensor:
    """Compute the tanh approximation of GELU (Hendrycks and Gimpel, 2016)."""
    return x * 0.5 * (1 + tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)))


def positive_eps(eps: float) -> float:
    """Replace an eps of 0, which the norm layers refuse, by a number too small to change a float32 variance."""
    return eps or _SMALLEST_NORMAL


def _long_division(a: Tensor, b: Tensor) -> Tensor:
    """Compute a mod b exactly for a, b ≥ 0, by binary long division."""
    remainder, divisor = stop_gradient(a), stop_gradient(b)
    for bit in reversed(range(_QUOTIENT_BITS)):
        multiple = minimum(divisor * 2.0**bit, float(np.finfo(np.float32).max))
        remainder -= multiple * (remainder >= multiple)  # This is exact (Sterbenz's lemma).
    # Both differences are zero. They only carry the gradients, as in a straight-through estimator.
    remainder += a - stop_gradient(a) - floor(a / b) * (b - divisor)
    return remainder + nan_where(remainder >= b)


def c_fmod(a: Tensor, b: Tensor) -> Tensor:
    """C's fmod, which has the sign of `a` and is exact.

    a − floor(a / b)·b is exact only if b is a power of two. Otherwise it can be off by all of b, as for 1 and 0.1.
    """
    size, divisor = abs(a), abs(b)
    if b.op is constant and (abs(np.frexp(b.attrs["value"])[0]) == 0.5).all():
        remainder = size - floor(size / divisor) * divisor
    else:
        remainder = _long_division(size, divisor)
    return remainder * (1 - 2 * (a < 0))


def python_mod(a: Tensor, b: Tensor) -> Tensor:
    """Python's a % b, which has the sign of `b`."""
    remainder = c_fmod(a, b)
    return remainder + b * ((remainder < 0) * (b > 0) + (remainder > 0) * (b < 0))
