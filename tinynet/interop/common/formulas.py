"""What files hold and tinynet has no single op for."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tinynet.interop.common.equivalents import margin_after
from tinynet.interop.common.reading import Draft
from tinynet.ir.geometry import Axis
from tinynet.ir.tensor import Array, Shape, Tensor, constant, scalar
from tinynet.ops.activations import clip, normal_density_and_tail, relu
from tinynet.ops.convolution import conv, dense
from tinynet.ops.movement import concat, pad, reshape, transpose
from tinynet.ops.pointwise import (
    add,
    broadcast_like,
    equal,
    exp,
    floor,
    log,
    maximum,
    minimum,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from tinynet.ops.pooling import avg_pool, max_pool

Margins = Sequence[tuple[int, int]]
_LARGEST = 3.4e38  # files write float32's largest value for "no bound"
_SMALLEST = float(np.finfo(np.float32).smallest_normal)
_QUOTIENT_BITS = 128  # a finite float32 is below 2 to this power


def cut(x: Tensor, axis: int, part: slice | int) -> Tensor:
    return x[*[slice(None)] * axis, part]


def limited(x: Tensor, low: float, high: float) -> Tensor:
    if -_LARGEST < low <= high < _LARGEST:
        return clip(x, low=low, high=high)
    x = x if low <= -_LARGEST else maximum(x, low) if low else relu(x)
    return x if high >= _LARGEST else minimum(x, high)


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return clip(x * alpha + beta, low=0.0, high=1.0)


def erf(x: Tensor) -> Tensor:
    magnitude = 1 - 2 * normal_density_and_tail(x * math.sqrt(2))[1]
    return where(x, magnitude, -magnitude)


def tanh_gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1 + tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)))


def round_to_even(x: Tensor) -> Tensor:
    below = floor(x)
    return below + (x - below > 0.5) + equal(x - below, 0.5) * (below - 2 * floor(below * 0.5))


def above_zero(eps: float) -> float:
    """A norm's eps as the layers take it. In place of 0 comes a number too small to change a float32 variance."""
    return eps or _SMALLEST


def _nan_where(condition: Tensor) -> Tensor:
    """NaN where a comparison holds, and 0 elsewhere. A model can hold no NaN as a constant."""
    return stop_gradient(sqrt(-condition))


def raised(base: Tensor, exponent: Tensor) -> Tensor:
    """C's pow: a negative base needs a whole exponent and otherwise gives NaN, and 0 ** 0 is 1."""
    if (fixed := scalar(exponent)) is not None:
        return broadcast_like(base**fixed, base * exponent)
    zero, negative = equal(base, 0.0), base < 0
    magnitude = exp(log(abs(base) + zero) * exponent)  # with 1 in place of a base of 0, which keeps gradients finite
    odd = exponent - 2 * floor(exponent * 0.5)
    y = magnitude * (1 - 2 * negative * odd) * (1 - zero * (exponent > 0)) / (1 - zero * (exponent < 0))
    slope_at_zero = base * zero * equal(exponent, 1.0)
    return y + slope_at_zero + _nan_where(negative * (exponent > floor(exponent)))


def _long_division(a: Tensor, b: Tensor) -> Tensor:
    """What is left of a ≥ 0 after taking out b ≥ 0 as often as it fits, found bit by bit."""
    rest, divisor = stop_gradient(a), stop_gradient(b)
    for bit in reversed(range(_QUOTIENT_BITS)):
        multiple = minimum(divisor * 2.0**bit, float(np.finfo(np.float32).max))
        rest -= multiple * (rest >= multiple)  # exact, as the rest is below twice the multiple
    # The two differences are zero, and carry the gradients.
    rest += a - stop_gradient(a) - floor(a / b) * (b - divisor)
    return rest + _nan_where(rest >= b)


def remainder(a: Tensor, b: Tensor) -> Tensor:
    """C's fmod, which has the sign of `a` and is exact.

    a − floor(a / b)·b is exact only if b is a power of two. Otherwise it can be off by all of b, as for 1 and 0.1.
    """
    size, divisor = abs(a), abs(b)
    if b.op is constant and (abs(np.frexp(b.attrs["value"])[0]) == 0.5).all():
        rest = size - floor(size / divisor) * divisor
    else:
        rest = _long_division(size, divisor)
    return rest * (1 - 2 * (a < 0))


def modulo(a: Tensor, b: Tensor) -> Tensor:
    """Python's a % b, which has the sign of `b`."""
    rest = remainder(a, b)
    return rest + b * ((rest < 0) * (b > 0) + (rest > 0) * (b < 0))


def padded(draft: Draft, x: Tensor, widths: Margins, mode: str, fill: float) -> Tensor:
    """Negative widths crop."""
    if any(min(pair) < 0 for pair in widths):
        kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)
        added = [(max(before, 0), max(after, 0)) for before, after in widths]
        return (
            padded(draft, x, added, mode, fill)[kept] if mode == "constant" else padded(draft, x[kept], added, mode, 0)
        )
    widths = tuple(widths)
    if not any(map(any, widths)):
        return x
    if mode == "constant":
        return where(pad(equal(x, x), widths=widths), pad(x, widths=widths), fill) if fill else pad(x, widths=widths)
    for axis, (before, after) in enumerate(widths):
        if mode == "edge":
            draft.charge(0, before + after)
            starts, ends = [slice(1)] * before, [slice(-1, None)] * after
        elif mode not in ("reflect", "wrap") or max(before, after) > x.shape[axis] - (mode == "reflect"):
            raise ValueError(f"padding of {widths} in mode {mode!r} on {x.shape} is not supported")
        else:
            starts = [slice(before, 0, -1) if mode == "reflect" else slice(-before, None)][:before]
            ends = [slice(-2, -2 - after, -1) if mode == "reflect" else slice(after)][:after]
        if starts or ends:
            x = concat(*(cut(x, axis, s) for s in starts), x, *(cut(x, axis, s) for s in ends), axis=axis)
    return x


def pooled(x: Tensor, size: Shape, stride: Shape, padding: str | Margins, counted: bool | None) -> Tensor:
    """The maximum if `counted` is None; else the mean, with or without the padding."""
    margins = padding if isinstance(padding, str) else tuple(padding)
    if counted is None:
        return max_pool(x, size=size, stride=stride, padding=margins)
    return avg_pool(x, size=size, stride=stride, padding=margins, count_padding=counted)


def pooled_sparsely(draft: Draft, x: Tensor, axes: Sequence[Axis], counted: bool | None) -> Tensor:
    """Pooling with dilation, from a slice for each tap."""
    draft.one_size = True
    draft.charge(0, 4 * math.prod(axis.kernel for axis in axes))
    widths = [(0, 0), *((axis.offset, max(margin_after(axis), 0)) for axis in axes)]

    def taps(y: Tensor, fill: float = 0) -> list[Tensor]:
        y = padded(draft, y, widths, "constant", fill)
        starts = [range(0, a.kernel * a.dilation, a.dilation) for a in axes]
        cuts = [
            [slice(n, n + (a.narrow - 1) * a.stride + 1, a.stride) for n in r]
            for r, a in zip(starts, axes, strict=True)
        ]
        return [y[:, *parts] for parts in itertools.product(*cuts)]

    if counted is None:
        return functools.reduce(maximum, taps(x, -math.inf))
    parts = taps(x)
    return functools.reduce(add, parts) / (len(parts) if counted else functools.reduce(add, taps(equal(x, x))))


def rounding_up(draft: Draft, x: Tensor, size: Shape, stride: Shape, margins: Margins) -> Margins:
    """Margins that also hold a last, partial window, unless that would have no input in it."""
    draft.one_size = True
    found = []
    for n, k, s, (before, after) in zip(x.shape[1:], size, stride, margins, strict=True):
        more = (k - n - before - after) % s
        found.append((before, after + more if after + more < k else after))
    return found


def mixed(x: Tensor, weight: Tensor, *bias: Tensor, axis: int) -> Tensor:
    """A dense layer along one axis, as a convolution with one tap. `weight` is (outputs, inputs, 1 for other axes)."""
    if len(x.shape) == 1:
        return dense(x, weight, *bias)
    order = (axis, *(a for a in range(len(x.shape)) if a != axis))
    x = transpose(x, axes=order)
    y = conv(x if len(x.shape) <= 3 else reshape(x, shape=(*x.shape[:2], -1)), weight, *bias)
    y = y if len(x.shape) <= 3 else reshape(y, shape=(-1, *x.shape[1:]))
    return transpose(y, axes=tuple(map(order.index, range(len(order)))))


def mixing_weights(draft: Draft, matrix: Array, x: Tensor) -> Tensor:
    return draft.constant(matrix.reshape(matrix.shape + (1,) * min(len(x.shape) - 1, 2)))


def interpolated(
    draft: Draft,
    x: Tensor,
    axis: int,
    centres: Array,
    *,
    cubic: float | None = None,
    stretch: float = 1.0,
    inside: bool = False,
) -> Tensor:
    """The values at fractional cells along an axis: linear, or cubic with that coefficient.

    `stretch` widens the filter. Cells beyond the ends repeat the edge or, with `inside`, take no part.
    """
    size, reach = x.shape[axis], math.ceil((1 if cubic is None else 2) * stretch)
    draft.charge(len(centres) * (size + 16 * reach))
    centres = centres.astype(np.float64)
    cells = np.floor(centres)[:, None].astype(np.int64) + np.arange(1 - reach, reach + 1)
    gap = abs(cells - centres[:, None]) / stretch
    if cubic is None:
        shares = np.maximum(1 - gap, 0)
    else:
        near, far = ((cubic + 2) * gap - (cubic + 3)) * gap**2 + 1, cubic * (((gap - 5) * gap + 8) * gap - 4)
        shares = np.where(gap <= 1, near, far * (gap < 2))
    shares *= (cells >= 0) & (cells < size) if inside else 1
    matrix = np.zeros((len(centres), size))
    np.add.at(matrix, (np.arange(len(centres))[:, None], cells.clip(0, size - 1)), shares / shares.sum(1)[:, None])
    weight = mixing_weights(draft, matrix, x)
    draft.filters.add(weight)
    draft.one_size = True
    return mixed(x, weight, axis=axis)


def coordinates(draft: Draft, count: int) -> Array:
    if count < 1:
        raise ValueError("it resizes an axis to nothing")
    draft.charge(4 * count)
    return np.arange(count, dtype=np.float64)
