"""Sums, maxima and running sums over the axes of a sample, and over the batch."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tinynet._util.checks import check_bool
from tinynet.ir.tensor import Shape, Spec, Tensor, composite, primitive
from tinynet.ops.movement import axis_index, pad, reshape
from tinynet.ops.pointwise import equal, exp, log, maximum, minimum, stop_gradient

Axes: TypeAlias = int | Sequence[int] | None

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _reduced_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


@primitive
def reduce_sum(x: Tensor, *, axes: Shape, batch: bool) -> Spec:
    """Sum over `axes`, which keep size 1, and with `batch` over the samples too."""
    return Spec(_reduced_shape(x.shape, axes), x.batched and not batch)


@primitive
def reduce_max(x: Tensor, *, axes: Shape) -> Spec:
    """Maximum over `axes`, which keep size 1."""
    return Spec(_reduced_shape(x.shape, axes), x.batched)


REDUCTIONS = (reduce_sum, reduce_max)


@primitive
def batch_size() -> Spec:
    """The number of samples in this step."""
    return Spec((), False)


reduce_sum.differentiate(lambda y, dy: [dy])


@reduce_max.differentiate
def _reduce_max_gradient(y: Tensor, dy: Tensor) -> list[Tensor]:
    """The elements that equal the maximum share its gradient equally."""
    winners = equal(y.inputs[0], y)
    return [winners * (dy / reduce_sum(winners, axes=y.attrs["axes"], batch=False))]


def resolve_axes(x: Tensor, axis: Axes) -> Shape:
    """A user's axis, axes or None (for all) as sorted indices from 0."""
    if axis is None:
        return tuple(range(len(x.shape)))
    return tuple(sorted({axis_index(a, x) for a in (axis if isinstance(axis, Sequence) else [axis])}))


def _apply_keepdims(y: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    if check_bool(keepdims, "keepdims"):
        return y
    return reshape(y, shape=tuple(size for axis, size in enumerate(y.shape) if axis not in axes))


@composite
def sum_(x: Tensor, *, axis: Axes = None, keepdims: bool = False, batch: bool = False) -> Tensor:
    """Sum over axes of each sample (all of them by default); with `batch`, over the samples too."""
    if check_bool(batch, "batch") and not x.batched:
        raise ValueError("batch=True needs a tensor that has a value for each sample")
    axes = resolve_axes(x, axis)
    return _apply_keepdims(reduce_sum(x, axes=axes, batch=batch), axes, keepdims)


@composite
def mean(x: Tensor, *, axis: Axes = None, keepdims: bool = False, batch: bool = False) -> Tensor:
    """Mean over axes of each sample (all of them by default); with `batch`, over the samples too."""
    count = float(math.prod(x.shape[a] for a in resolve_axes(x, axis)))
    return sum_(x, axis=axis, keepdims=keepdims, batch=batch) / (batch_size() * count if batch else count)


@composite
def max_(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Maximum over axes of each sample (all of them by default). Ties share the gradient."""
    axes = resolve_axes(x, axis)
    return _apply_keepdims(reduce_max(x, axes=axes), axes, keepdims)


@composite
def min_(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Minimum over axes of each sample (all of them by default). Ties share the gradient."""
    return -max_(-x, axis=axis, keepdims=keepdims)


@composite
def logsumexp(x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over axes of each sample (all of them by default), without overflow."""
    axes = resolve_axes(x, axis)
    # Any shift gives the same result. A finite one keeps an infinite maximum from giving ∞ − ∞.
    shift = stop_gradient(minimum(maximum(max_(x, axis=axes, keepdims=True), -_FLOAT32_MAX), _FLOAT32_MAX))
    return _apply_keepdims(log(sum_(exp(x - shift), axis=axes, keepdims=True)) + shift, axes, keepdims)


@composite
def cumsum(x: Tensor, *, axis: int = 0) -> Tensor:
    """Running sums along an axis of the sample; by default, the channels."""
    axis = axis_index(axis, x)
    # The parallel scan of Hillis and Steele: after the round with a distance d, each cell holds the sum of 2d cells.
    for distance in (2**level for level in range((x.shape[axis] - 1).bit_length())):
        widths = tuple((distance if other == axis else 0, 0) for other in range(len(x.shape)))
        x += pad(x[*[slice(None)] * axis, :-distance], widths=widths)
    return x
