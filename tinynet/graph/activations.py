"""Activation functions. Gradients use the output where they can, so that the input need not be kept."""

from tinynet import checks
from tinynet.graph.pointwise import exp, log, log1p, maximum, minimum, sigmoid, where
from tinynet.graph.reductions import max_, sum_
from tinynet.graph.tensor import Tensor, composite


@composite
def relu(x: Tensor) -> Tensor:
    """max(x, 0)."""
    return maximum(x, 0.0)


relu.differentiate(lambda y, dy: [where(y, dy, 0.0)])


@composite
def leaky_relu(x: Tensor, *, slope: float = 0.01) -> Tensor:
    """x above zero, else slope·x."""
    return where(x, x, x * checks.real(slope, "slope"))


@leaky_relu.differentiate
def _(y: Tensor, dy: Tensor) -> list[Tensor]:
    slope = y.attrs["slope"]
    return [where(y if slope >= 0 else y.inputs[0], dy, dy * slope)]


@composite
def clip(x: Tensor, *, low: float = -1.0, high: float = 1.0) -> Tensor:
    """x limited to low..high."""
    return minimum(maximum(x, checks.real(low, "low")), checks.real(high, "high", low))


clip.differentiate(lambda y, dy: [where(minimum(y - y.attrs["low"], y.attrs["high"] - y), dy, 0.0)])


@composite
def hard_swish(x: Tensor) -> Tensor:
    """x·clip(x/6 + 1/2, 0, 1)."""
    return x * clip(x * (1 / 6) + 0.5, low=0.0, high=1.0)


@composite
def mish(x: Tensor) -> Tensor:
    """x·tanh(log(1 + exp(x)))."""
    e = exp(minimum(x, 20.0))  # the factor is 1 from there on, and e·e stays finite
    n = e * (e + 2)
    return x * (n / (n + 2))


@composite
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return maximum(x, 0.0) + log1p(exp(-abs(x)))


softplus.differentiate(lambda y, dy: [dy * sigmoid(y.inputs[0])])


def _centred(x: Tensor, axis: int) -> Tensor:
    return x - max_(x, axis=axis, keepdims=True)


@composite
def softmax(x: Tensor, *, axis: int = 0) -> Tensor:
    """exp(x), scaled to sum to one over an axis of the sample; by default, the channels."""
    e = exp(_centred(x, axis))
    return e / sum_(e, axis=axis, keepdims=True)


softmax.differentiate(lambda y, dy: [y * (dy - sum_(y * dy, axis=y.attrs["axis"], keepdims=True))])


@composite
def log_softmax(x: Tensor, *, axis: int = 0) -> Tensor:
    """log(softmax(x)), finite for any finite x."""
    x = _centred(x, axis)
    return x - log(sum_(exp(x), axis=axis, keepdims=True))


log_softmax.differentiate(lambda y, dy: [dy - exp(y) * sum_(dy, axis=y.attrs["axis"], keepdims=True)])
