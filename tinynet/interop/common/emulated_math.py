"""Elementwise functions that files may hold and tinynet has no single op for, built from its ops."""

import math
from functools import partial

import numpy as np

from tinynet.ir.tensor import Op, Tensor, constant
from tinynet.ops.activations import clip, normal_density_and_tail, relu
from tinynet.ops.pointwise import (
    equal,
    exp,
    floor,
    log1p,
    maximum,
    minimum,
    nan_where,
    polynomial,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from tinynet.ops.reductions import max_, sum_

_NO_BOUND = 3.4e38  # files write float32's largest value for "no bound"
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)
_QUOTIENT_BITS = 128  # a finite float32 is below 2 to this power
_ATAN_TERMS = 9  # of the Taylor series, which is then within 1e-8 up to tan(π/8)
_SEARCH_PARTS, _SEARCH_ROUNDS = 256, 5  # which narrow an interval by 2⁴⁰, far beyond float32's precision
_SEARCH_BOUND = 1e30  # so that a sum over the batch stays finite


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Clip `x` to bounds of which either may be absent. If they are crossed, the upper one wins."""
    if -_NO_BOUND < low <= high < _NO_BOUND:
        return clip(x, low=low, high=high)
    if not low <= -_NO_BOUND:
        x = relu(x) if low == 0 else maximum(x, low)
    return x if high >= _NO_BOUND else minimum(x, high)


def ceil(x: Tensor) -> Tensor:
    return -floor(-x)


def truncate(x: Tensor) -> Tensor:
    return where(x, floor(x), ceil(x))


def sign(x: Tensor) -> Tensor:
    return (x > 0) - (x < 0)


def floor_divide(a: Tensor, b: Tensor) -> Tensor:
    """a // b for whole numbers. The remainder corrects a quotient that was rounded across a whole number."""
    quotient = floor(a / b)
    remainder = (a - quotient * b) * sign(b)
    return quotient + (remainder >= abs(b)) - (remainder < 0)


def divide_unless_zero(x: Tensor, divisor: Tensor) -> Tensor:
    return x / (divisor + equal(divisor, 0.0))


def expm1(x: Tensor) -> Tensor:
    """exp(x) − 1. Near zero it is 2t / (1 − t) with t = tanh(x / 2), which does not cancel."""
    t = tanh(clip(x) * 0.5)
    return where(abs(x) < 1, 2 * t / (1 - t), exp(x) - 1)


def _small_atan(t: Tensor) -> Tensor:
    """The arctangent within ±1: twice the Taylor series at the tangent of half the angle."""
    half = t / (1 + sqrt(1 + t * t))
    return 2 * half * polynomial(half * half, [(-1) ** k / (2 * k + 1) for k in reversed(range(_ATAN_TERMS))])


def atan(x: Tensor) -> Tensor:
    is_large = abs(x) > 1
    angle = _small_atan(where(is_large, sign(x) / maximum(abs(x), 1.0), x))
    return where(is_large, sign(x) * (math.pi / 2) - angle, angle)


def asin(x: Tensor) -> Tensor:
    return 2 * _small_atan(x / (1 + sqrt((1 - x) * (1 + x))))


def acos(x: Tensor) -> Tensor:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


def acosh(x: Tensor) -> Tensor:
    return log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1))


def batch_max(x: Tensor) -> Tensor:
    """The largest of one number for each sample, from sums over the batch, which are the only ops that mix samples.

    Each round divides the interval that holds the maximum, and keeps the last part that any sample reaches.
    """
    bounded = stop_gradient(clip(x, low=-_SEARCH_BOUND, high=_SEARCH_BOUND))
    reach = sum_(abs(bounded), batch=True)
    low, fractions = -reach, np.arange(_SEARCH_PARTS) / _SEARCH_PARTS
    for level in range(_SEARCH_ROUNDS):
        thresholds = low + reach * (2 * fractions / _SEARCH_PARTS**level)
        low = max_(where(sum_(bounded >= thresholds, axis=(), batch=True), thresholds, low))
    is_largest = bounded >= low
    return sum_(where(is_largest, x, 0.0), batch=True) / sum_(is_largest, batch=True)


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return clip(x * alpha + beta, low=0.0, high=1.0)


@partial(Op, composite=True, registered=False)
def erf(x: Tensor) -> Tensor:
    """The error function, from the tail of the normal distribution. It is one node until GELU has been looked for."""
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
