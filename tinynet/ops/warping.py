"""Resampling each sample through an affine map of its own."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tinynet._util.checks import check_bool, check_float, check_int_tuple
from tinynet.ir.tensor import Shape, Spec, Tensor, as_tensor, composite
from tinynet.ops.activations import clip
from tinynet.ops.convolution import spatial_rank
from tinynet.ops.indexing import MAX_FLOAT_ROWS, add_rows, positions, take_rows
from tinynet.ops.movement import concat, reshape, transpose
from tinynet.ops.pointwise import broadcast_like, equal, floor, where


def centre(cells: int) -> float:
    """The position of the middle of an axis, whose cells lie at 0, 1, 2 and so on."""
    return (cells - 1) / 2


def source_offsets(transform: Tensor, size: Shape) -> list[Tensor]:
    """For each axis, how far from the input's centre each cell of an output of `size` reads."""
    rank = len(size)
    cells = [positions(count, rank - axis - 1) - centre(count) for axis, count in enumerate(size)]
    return [sum((transform[i, j] * cells[j] for j in range(rank)), transform[i, rank]) for i in range(rank)]


class _Tap(NamedTuple):
    """One of the input cells that each output cell blends. Every field has a value for each output cell."""

    cell: Tensor  # its row-major number, clamped to the input
    inside: Tensor
    weight: Tensor


def _taps(extent: Shape, transform: Tensor, size: Shape, nearest: bool) -> Iterator[_Tap]:
    if math.prod(extent) > MAX_FLOAT_ROWS:
        raise ValueError(f"a sample that is warped may have at most {MAX_FLOAT_ROWS:,} cells, not {extent}")
    by_axis: list[list[tuple[Tensor, Tensor | float]]] = []
    for offset, count in zip(source_offsets(transform, size), extent, strict=True):
        position = clip(offset + centre(count), low=-1, high=count)
        below = floor(position + 0.5 if nearest else position)
        fraction = position - below
        by_axis.append([(below, 1.0)] if nearest else [(below, 1 - fraction), (below + 1, fraction)])
    for corner in itertools.product(*by_axis):
        cell, inside, weight = as_tensor(0.0), as_tensor(1.0), as_tensor(1.0)
        for (position, share), count in zip(corner, extent, strict=True):
            clamped = clip(position, low=0, high=count - 1)
            cell, inside, weight = cell * count + clamped, inside * equal(clamped, position), weight * share
        yield _Tap(*(reshape(broadcast_like(x, Spec(size, True)), shape=(-1, 1)) for x in (cell, inside, weight)))


def _as_table(x: Tensor) -> Tensor:
    """A row for each cell, and a column for each channel."""
    return transpose(reshape(x, shape=(x.shape[0], -1)), axes=(1, 0))


def _from_table(table: Tensor, shape: Shape) -> Tensor:
    return reshape(transpose(table, axes=(1, 0)), shape=shape)


def _warp_type(x: Tensor, transform: Tensor, *, size: Shape, fill: float, nearest: bool) -> Spec:
    rank = spatial_rank(x)
    if transform.spec != Spec((rank, rank + 1), True) or not x.batched or x.dtype != "float32":
        raise ValueError(f"warp needs samples and a matrix of {(rank, rank + 1)} for each, not {x!r} and {transform!r}")
    check_float(fill, "fill")
    check_bool(nearest, "nearest")
    return Spec((x.shape[0], *check_int_tuple(size, rank, "size")), True)


@composite
def warp(x: Tensor, transform: Tensor, *, size: Shape, fill: float, nearest: bool) -> Tensor:
    """y[c, p] = x[c, A·p + t] for the `transform` [A t], with positions in cells from the centres of `x` and y.

    y has the spatial sizes `size`. Between its cells `x` is interpolated linearly, or has the `nearest` value, and all
    cells beyond it hold `fill`. No gradient flows to the transform. The native back ends have kernels for this op.
    """
    shape = _warp_type(x, transform, size=size, fill=fill, nearest=nearest).shape
    table = _as_table(x)
    terms = [
        where(tap.inside, take_rows(table, reshape(tap.cell, shape=(-1,))), fill) * tap.weight
        for tap in _taps(x.shape[1:], transform, shape[1:], nearest)
    ]
    return _from_table(sum(terms[1:], terms[0]), shape)


warp.infer_type = _warp_type


@warp.differentiate
def _warp_gradient(y: Tensor, dy: Tensor) -> list[Tensor | None]:
    x, transform = y.inputs
    taps = list(_taps(x.shape[1:], transform, y.shape[1:], y.attrs["nearest"]))
    values = concat(*(_as_table(dy) * (tap.inside * tap.weight) for tap in taps))
    cells = reshape(concat(*(tap.cell for tap in taps)), shape=(-1,))
    return [_from_table(add_rows(values, cells, rows=x.size // x.shape[0], batched=True), x.shape), None]


def rescaled(transform: Tensor, extent: Shape, new_extent: Shape) -> Tensor:
    """The transform that moves a picture of `new_extent` cells as `transform` moves the same one at `extent`."""
    if extent == new_extent:
        return transform
    factors = np.divide(new_extent, extent)
    return transform * as_tensor(factors[:, None] / [*factors, 1])
