"""Activation functions. Gradient rules use the output where they can, so that the input need not stay in memory."""

import math

from tinynet._util.checks import check_float
from tinynet.ir.tensor import Tensor, composite, remembers_types
from tinynet.ops.convolution import per_channel
from tinynet.ops.pointwise import exp, log, log1p, maximum, minimum, polynomial, sigmoid, sqrt, tanh, where
from tinynet.ops.reductions import max_, sum_

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# The normal distribution's upper tail within 7.5e-8: Abramowitz and Stegun, formula 26.2.17.
_TAIL_RATE = 0.2316419
_TAIL_COEFFICIENTS = (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530, 0.0)
# Beyond these inputs a factor of the formula is 1 in float32. Clamping there keeps the squares in it finite.
_MISH_SATURATION = 20.0
_ASINH_SATURATION = 1e9


@remembers_types
@composite
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return maximum(x, 0.0)


relu.differentiate(lambda y, dy: [where(y, dy, 0.0)])


@composite
def leaky_relu(x: Tensor, *, slope: float = 0.01) -> Tensor:
    """x above zero, else slope·x."""
    return where(x, x, x * check_float(slope, "slope"))


@leaky_relu.differentiate
def _leaky_relu_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    slope = y.attrs["slope"]
    sign_source = y if slope >= 0 else y.inputs[0]  # a negative slope makes every output positive
    return [where(sign_source, dy, dy * slope)]


@composite
def clip(x: Tensor, *, low: float = -1.0, high: float = 1.0) -> Tensor:
    """x limited to low..high."""
    return minimum(maximum(x, check_float(low, "low")), check_float(high, "high", low))


@clip.differentiate
def _clip_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    distance_to_bound = minimum(y - y.attrs["low"], y.attrs["high"] - y)
    return [where(distance_to_bound, dy, 0.0)]


@composite
def hard_swish(x: Tensor) -> Tensor:
    """x·clip(x/6 + 1/2, 0, 1)."""
    return x * clip(x * (1 / 6) + 0.5, low=0.0, high=1.0)


@composite
def mish(x: Tensor) -> Tensor:
    """x·tanh(log(1 + exp(x)))."""
    e = exp(minimum(x, _MISH_SATURATION))
    n = e * (e + 2)  # tanh(log(1 + e)) is n / (n + 2)
    return x * (n / (n + 2))


@composite
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


softplus.differentiate(lambda y, dy: [dy * sigmoid(y.inputs[0])])


@composite
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """x above zero, else slope·x, where `slope` is a vector of one value, or of one for each channel."""
    if not x.shape or slope.shape not in ((1,), x.shape[:1]):
        raise ValueError(f"prelu needs one slope, or one for each channel of {x.shape}, not {slope.shape}")
    return where(x, x, x * per_channel(slope, x))


@composite
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """x above zero, else alpha·(exp(x) − 1)."""
    t = tanh(minimum(x, 0.0) * 0.5)  # exp(x) − 1 is 2t/(1 − t), which does not cancel near zero
    return where(x, x, t * (2 * check_float(alpha, "alpha", 0)) / (1 - t))


elu.differentiate(lambda y, dy: [where(y, dy, dy * (y + y.attrs["alpha"]))])


@composite
def selu(x: Tensor) -> Tensor:
    """1.0507·elu(x, alpha=1.6733), which keeps a mean of 0 and a variance of 1."""
    return elu(x, alpha=_SELU_ALPHA) * _SELU_SCALE


selu.differentiate(lambda y, dy: [dy * where(y, _SELU_SCALE, y + _SELU_ALPHA * _SELU_SCALE)])


def normal_density_and_tail(x: Tensor) -> tuple[Tensor, Tensor]:
    """The standard normal density at x, and the probability of a value above |x|."""
    density = exp(x * x * -0.5 - math.log(2 * math.pi) / 2)
    return density, density * polynomial(1 / (abs(x) * _TAIL_RATE + 1), _TAIL_COEFFICIENTS)


@remembers_types
@composite
def gelu(x: Tensor) -> Tensor:
    """x·Φ(x), with Φ the normal distribution function itself, not its tanh approximation."""
    _, tail = normal_density_and_tail(x)
    return maximum(x, 0.0) - abs(x) * tail


@composite
def normal_cdf(x: Tensor) -> Tensor:
    """Φ(x). Its own gradient rule keeps the higher derivatives of `gelu` exact, also at 0."""
    _, tail = normal_density_and_tail(x)
    return where(x, 1 - tail, tail)


normal_cdf.differentiate(lambda y, dy: [dy * normal_density_and_tail(y.inputs[0])[0]])


@composite
def gelu_slope(x: Tensor) -> Tensor:
    """The derivative of `gelu`. It is an op of its own so that a back end can compute it in one instruction."""
    density, _ = normal_density_and_tail(x)
    return normal_cdf(x) + x * density


gelu.differentiate(lambda y, dy: [dy * gelu_slope(*y.inputs)])


@composite
def silu(x: Tensor) -> Tensor:
    """x·sigmoid(x)."""
    return x * sigmoid(x)


@composite
def softsign(x: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    return x / (abs(x) + 1)


softsign.differentiate(lambda y, dy: [dy / (abs(y.inputs[0]) + 1) ** 2])


@composite
def asinh(x: Tensor) -> Tensor:
    """The inverse of the hyperbolic sine."""
    # log(|x| + sqrt(x² + 1)), rearranged for log1p so that it does not cancel near zero.
    capped = minimum(abs(x), _ASINH_SATURATION)
    magnitude = log1p(abs(x) * (capped / (sqrt(capped * capped + 1) + 1) + 1))
    return where(x, magnitude, -magnitude)


asinh.differentiate(lambda y, dy: [dy / sqrt(y.inputs[0] ** 2 + 1)])


def _minus_max(x: Tensor, axis: int) -> Tensor:
    """Shift `x` to a maximum of 0, which leaves its softmax unchanged and keeps `exp` from overflowing."""
    return x - max_(x, axis=axis, keepdims=True)


@remembers_types
@composite
def softmax(x: Tensor, *, axis: int = 0) -> Tensor:
    """exp(x), scaled to sum to one over an axis of the sample; by default, the channels."""
    e = exp(_minus_max(x, axis))
    return e / sum_(e, axis=axis, keepdims=True)


softmax.differentiate(lambda y, dy: [y * (dy - sum_(y * dy, axis=y.attrs["axis"], keepdims=True))])


@composite
def log_softmax(x: Tensor, *, axis: int = 0) -> Tensor:
    """log(softmax(x)), finite for any finite x."""
    x = _minus_max(x, axis)
    return x - log(sum_(exp(x), axis=axis, keepdims=True))


log_softmax.differentiate(lambda y, dy: [dy - exp(y) * sum_(dy, axis=y.attrs["axis"], keepdims=True)])


@composite
def huber(x: Tensor, *, delta: float) -> Tensor:
    """x²/2 up to |x| = delta, and its tangent beyond."""
    slope = clip(x, low=-delta, high=delta)
    return slope * (x - 0.5 * slope)


huber.differentiate(lambda y, dy: [dy * clip(y.inputs[0], low=-y.attrs["delta"], high=y.attrs["delta"])])
