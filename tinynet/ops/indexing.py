"""Ops that select by index, or that give indices.

Indices are traced as float32 like any other tensor. `passes.index_inputs` makes int32 inputs of those that
float32 cannot hold, and `backends.indexed` checks their range before a program runs. Kernels round an index to the
nearest row and clamp it, so that no value makes them leave the table.
"""

import numpy as np

from tinynet._util.checks import check_choice, check_int_tuple
from tinynet.ir.geometry import Sizes
from tinynet.ir.tensor import Array, Spec, Tensor, as_tensor, composite, constant, primitive
from tinynet.ops.allocation import on_constant_allocation
from tinynet.ops.convolution import spatial_rank
from tinynet.ops.movement import axis_index, reshape, transpose
from tinynet.ops.pointwise import stop_gradient
from tinynet.ops.reductions import max_

MAX_FLOAT_ROWS = 2**24  # float32 holds every whole number up to here


@primitive
def take_rows(table: Tensor, indices: Tensor) -> Spec:
    """y[t] = table[indices[t]], for a table of (rows, columns) and a vector of float32 or int32 indices."""
    if len(table.shape) != 2 or len(indices.shape) != 1 or table.dtype != "float32":
        raise ValueError(f"take_rows needs a float32 matrix and a vector of indices, not {table!r} and {indices!r}")
    return Spec((indices.size, table.shape[1]), table.batched or indices.batched)


@primitive
def add_rows(values: Tensor, indices: Tensor, *, rows: int, batched: bool) -> Spec:
    """The adjoint of `take_rows`: row r is the sum of each values[t] for which indices[t] is r.

    Unless the result is `batched`, the sum also runs over the samples. Its order is fixed, so runs repeat bit for bit.
    """
    if len(values.shape) != 2 or indices.shape != values.shape[:1] or values.batched != (batched or indices.batched):
        raise ValueError(f"add_rows needs a row of values for each index, not {values!r} and {indices!r}")
    return Spec((rows, values.shape[1]), batched)


@take_rows.differentiate
def _take_rows_gradient(y: Tensor, dy: Tensor) -> list[Tensor | None]:
    table, indices = y.inputs
    return [add_rows(dy, indices, rows=table.shape[0], batched=table.batched), None]


add_rows.differentiate(lambda y, dy: [take_rows(dy, y.inputs[1]), None])


def valid_indices(values: Array, count: int) -> Array:
    """A mask of the values that are whole numbers from 0 to `count` − 1."""
    in_range: Array = (values >= 0) & (values < np.float64(count))
    return in_range & (values == np.floor(values)) if values.dtype.kind == "f" else in_range


def _move_axes(x: Tensor, first: int, count: int) -> Tensor:
    """Exchange the `count` axes from `first` on with all the axes before them."""
    axes = (*range(first, first + count), *range(first), *range(first + count, len(x.shape)))
    return transpose(x, axes=axes) if first and count else x


@composite
def take(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    """The slices of `x` along `axis` that `indices` name, as in NumPy. The shape of `indices` replaces that axis.

    Indices are whole numbers from 0 to the size of the axis − 1. Either operand may be the same for all samples.
    """
    axis = axis_index(axis, x)
    before, count, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if indices.op is constant and not valid_indices(indices.attrs["value"], count).all():
        raise ValueError(f"the indices into axis {axis} of {x.shape} must be whole numbers from 0 to {count - 1}")
    rows = take_rows(reshape(_move_axes(x, axis, 1), shape=(count, -1)), reshape(indices, shape=(-1,)))
    return _move_axes(reshape(rows, shape=indices.shape + before + after), len(indices.shape), axis)


def row_count(node: Tensor) -> int:
    """How many rows the indices of a `take`, `take_rows` or `add_rows` node choose from."""
    return (node if node.op is add_rows else node.inputs[0]).shape[int(node.attrs.get("axis", 0))]


def positions(count: int, trailing_axes: int = 0) -> Array:
    """0 to `count` − 1, as a constant's values, with so many axes of size 1 after them."""
    if count > MAX_FLOAT_ROWS:
        raise ValueError(
            f"positions are float32, so an axis may have at most {MAX_FLOAT_ROWS:,} of them, not {count:,}"
        )
    on_constant_allocation.get()(count)
    return np.arange(count, dtype=np.float64).reshape(-1, *[1] * trailing_axes)


@composite
def argmax(x: Tensor, *, axis: int = 0, keepdims: bool = False) -> Tensor:
    """The position of the first maximum along an axis of the sample; by default, the channels. It has no gradient."""
    axis = axis_index(axis, x)
    x, count = stop_gradient(x), x.shape[axis]
    is_maximum = x >= max_(x, axis=axis, keepdims=True)
    cells_to_end = count - positions(count, len(x.shape) - axis - 1)  # largest for the first of equal maxima
    return count - max_(is_maximum * cells_to_end, axis=axis, keepdims=keepdims)


def _resize_nearest(x: Tensor, axis: int, size: int) -> Tensor:
    # The product is rounded to float32, as PyTorch's is, so that both pick the same cells at fractional scales.
    sources = np.floor(positions(size).astype(np.float32) * (np.float32(x.shape[axis]) / np.float32(size)))
    return take(x, as_tensor(np.minimum(sources, x.shape[axis] - 1)), axis=axis)


def _resize_linear(x: Tensor, axis: int, size: int) -> Tensor:
    sources = ((positions(size) + 0.5) * (x.shape[axis] / size) - 0.5).clip(0, x.shape[axis] - 1)
    below, above = (take(x, as_tensor(cells), axis=axis) for cells in (np.floor(sources), np.ceil(sources)))
    share = as_tensor((sources % 1).reshape(-1, *[1] * (len(x.shape) - axis - 1)))
    return below * (1 - share) + above * share


@composite
def resize(x: Tensor, *, size: Sizes, mode: str = "nearest") -> Tensor:
    """`x` with other spatial sizes, like PyTorch's `interpolate` without `align_corners` or antialiasing.

    `mode` is "nearest" or "linear", which is bilinear for images.
    """
    resize_axis = check_choice(mode, {"nearest": _resize_nearest, "linear": _resize_linear}, "mode")
    for axis, cells in enumerate(check_int_tuple(size, spatial_rank(x), "size"), 1):
        if cells != x.shape[axis]:
            x = resize_axis(x, axis, cells)
    return x
