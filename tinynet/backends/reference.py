"""The definition of every primitive op, in NumPy.

Every other back end is tested against these. Each value has a leading batch axis, of size 1 if its tensor is not
batched. The linear ops use im2col: they unfold the windows of the wide side and multiply matrices.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinynet.ir.geometry import Geometry, table_array
from tinynet.ir.tensor import Array, Op, Tensor, constant, topological
from tinynet.ir.variable import Variable
from tinynet.ops import convolution, indexing, integer, modes, movement, pooling, reductions
from tinynet.ops.augmentation import roll_batch
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.products import matrix_product
from tinynet.passes.loops import Body, loop, loop_result
from tinynet.passes.lower import lower

_RANDOM_BITS = 23  # of a hash, so that the centre of each of their intervals is exact in float32


def _as_slice(indices: range) -> slice:
    if not indices:
        return slice(0)
    # A descending range may stop below 0, which a slice would count from the end.
    return slice(indices.start, indices.stop if indices.stop >= 0 else None, indices.step)


def _as_index(ranges: Sequence[range]) -> tuple[Any, ...]:
    """The NumPy index that takes `ranges` from the last axes of an array."""
    return (..., *map(_as_slice, ranges))


def _taps(geometry: Geometry) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap, the index of the narrow cells that use it, and that of the wide cells where it lands."""
    for cells in itertools.product(*([a.cells_of_tap(tap) for tap in range(a.kernel)] for a in geometry.axes)):
        yield _as_index([narrow for narrow, _ in cells]), _as_index([wide for _, wide in cells])


def _unfold(wide: Array, geometry: Geometry, fill: float = 0) -> Array:
    """im2col, with `fill` for padding: (samples, wide channels, taps, *narrow sizes)."""
    taps = list(_taps(geometry))
    windows = np.full((*wide.shape[:2], len(taps), *geometry.narrow_shape[1:]), fill, wide.dtype)
    for tap, (narrow_cells, wide_cells) in enumerate(taps):
        windows[:, :, tap][narrow_cells] = wide[wide_cells]
    return windows


def _fold(windows: Array, geometry: Geometry) -> Array:
    """col2im, the adjoint of `_unfold`: add each window's values to the wide cells that it covers."""
    wide = np.zeros((len(windows), *geometry.wide_shape), windows.dtype)
    for tap, (narrow_cells, wide_cells) in enumerate(_taps(geometry)):
        wide[wide_cells] += windows[:, :, tap][narrow_cells]
    return wide


def _weight_matrices(weight: Array, geometry: Geometry) -> Array:
    """A matrix for each group, (groups, narrow channels, wide channels · taps), with unconnected pairs at zero."""
    weight = weight.reshape(*geometry.weight_shape[:2], -1)
    if geometry.table:
        weight = np.where(table_array(geometry.table)[:, :, None], weight, 0)
    return weight.reshape(geometry.groups, geometry.narrow_channels // geometry.groups, -1)


def _by_group(x: Array, geometry: Geometry) -> Array:
    """A narrow or unfolded tensor as a matrix for each group: (groups, rows, samples · narrow cells)."""
    cells = int(np.prod(geometry.narrow_shape[1:]))
    x = x.reshape(len(x), geometry.groups, -1, cells).transpose(1, 2, 0, 3)
    return x.reshape(*x.shape[:2], -1)


def _by_sample(x: Array, samples: int) -> Array:
    """The inverse of `_by_group`: (samples, groups, rows, narrow cells)."""
    return x.reshape(*x.shape[:2], samples, -1).transpose(2, 0, 1, 3)


def _add_bias(y: Array, bias: Sequence[Array]) -> Array:
    return y + bias[0].reshape(-1, *[1] * (y.ndim - 2)) if bias else y


def _gather(wide: Array, weight: Array, *bias: Array, geometry: Geometry) -> Array:
    products = _weight_matrices(weight, geometry) @ _by_group(_unfold(wide, geometry), geometry)
    return _add_bias(_by_sample(products, len(wide)).reshape(-1, *geometry.narrow_shape), bias)


def _scatter(narrow: Array, weight: Array, *bias: Array, geometry: Geometry) -> Array:
    products = _by_sample(_weight_matrices(weight, geometry).mT @ _by_group(narrow, geometry), len(narrow))
    windows = products.reshape(len(narrow), geometry.wide_channels, -1, *geometry.narrow_shape[1:])
    return _add_bias(_fold(windows, geometry), bias)


def _weight_gradient(wide: Array, narrow: Array, *, geometry: Geometry) -> Array:
    products = _by_group(narrow, geometry) @ _by_group(_unfold(wide, geometry), geometry).mT
    return _weight_matrices(products, geometry).reshape(1, *geometry.weight_shape)


def _one_hot_taps(taps: Array, geometry: Geometry) -> Array:
    """A mask, in the layout of `_unfold`, that is True at the tap which `taps` names in each window."""
    numbers = np.arange(np.prod(geometry.weight_shape[2:])).reshape(-1, *[1] * len(geometry.axes))
    return np.equal(taps[:, :, None], numbers)


def _window_pick(wide: Array, taps: Array, *, geometry: Geometry) -> Array:
    picked: Array = np.where(_one_hot_taps(taps, geometry), _unfold(wide, geometry), 0).sum(2)
    return picked


def _window_place(narrow: Array, taps: Array, *, geometry: Geometry) -> Array:
    return _fold(np.where(_one_hot_taps(taps, geometry), narrow[:, :, None], 0), geometry)


def _reduce_sum(x: Array, *, axes: Sequence[int], batch: bool) -> Array:
    summed_axes = ([0] if batch else []) + [axis + 1 for axis in axes]
    total: Array = x.sum(tuple(summed_axes), dtype=np.float64, keepdims=True)
    return total


def _embed(x: Array, *, ranges: Sequence[range], shape: Sequence[int]) -> Array:
    y = np.zeros((len(x), *shape), x.dtype)
    y[_as_index(ranges)] = x
    return y


def _nearest_rows(indices: Array, rows: int) -> Array:
    """The row that each index names, rounded and clamped to the table. NaN names row 0."""
    return np.floor(np.nan_to_num(indices.astype(np.float64)).clip(0, rows - 1) + 0.5).astype(np.intp)  # type: ignore[no-any-return]


def _take_rows(table: Array, indices: Array) -> Array:
    return table[np.arange(len(table))[:, None], _nearest_rows(indices, table.shape[1])]


def _add_rows(values: Array, indices: Array, *, rows: int, batched: bool) -> Array:
    table = np.zeros((len(values) if batched else 1, rows, values.shape[2]), values.dtype)
    np.add.at(table, (np.arange(len(table))[:, None], _nearest_rows(indices, rows)), values)
    return table


def _matrix_product(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _quantize(x: Array, *, scale: float, zero_point: int | None) -> Array:
    steps = np.clip(x.astype(np.float32) * np.float32(1 / scale), *integer.step_range(zero_point))
    # Ties round away from zero. The sum is in float64, where a value just below a half cannot round up.
    return np.trunc(steps + np.copysign(0.5, steps, dtype=np.float64))  # type: ignore[no-any-return]


def _hash32(bits: Array) -> Array:
    """A 32-bit integer hash (the constants are Chris Wellons's lowbias32)."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)  # type: ignore[no-any-return]


def _hashed(stream: Array, step: Array, salt: int, count: int) -> Array:
    """`count` uniform numbers in (0, 1). Every back end gives exactly these."""
    key = _hash32(_hash32(_hash32(stream.astype(np.uint32)) + step.astype(np.uint32)) + np.uint32(salt))
    bits = _hash32(_hash32(np.arange(count, dtype=np.uint32)) ^ key)
    return ((bits >> (32 - _RANDOM_BITS)) + 0.5) * 2.0**-_RANDOM_BITS


# The primitives that depend only on their inputs and attributes. `POINTWISE` and `_compute` have the others.
DEFINITIONS: dict[Op[...], Callable[..., Array]] = {
    reductions.reduce_sum: _reduce_sum,
    reductions.reduce_max: lambda x, axes: x.max(tuple(a + 1 for a in axes), keepdims=True),
    movement.reshape: lambda x, shape: x.reshape(len(x), *np.atleast_1d(shape).astype(int)),
    movement.transpose: lambda x, axes: x.transpose(0, *(a + 1 for a in axes)),
    movement.concat: lambda *parts, axis: np.concatenate(parts, axis + 1 if axis >= 0 else axis),
    movement.extract: lambda x, ranges: x[_as_index(ranges)],
    movement.embed: _embed,
    convolution.gather: _gather,
    convolution.scatter: _scatter,
    convolution.weight_gradient: _weight_gradient,
    matrix_product: _matrix_product,
    indexing.take_rows: _take_rows,
    indexing.add_rows: _add_rows,
    roll_batch: lambda x, step: np.roll(x, -step, 0),
    integer.quantize: _quantize,
    integer.int8_to_float: lambda weight: weight.astype(np.float32),
    pooling.window_max: lambda x, geometry: _unfold(x, geometry, -np.inf).max(2),
    pooling.window_argmax: lambda x, geometry: _unfold(x, geometry, -np.inf).argmax(2),
    pooling.window_pick: _window_pick,
    pooling.window_place: _window_place,
}


def _compute(node: Tensor, inputs: list[Array], samples: int) -> Array:
    """The value of one primitive node, from the values of its inputs."""
    rows = samples if node.batched else 1
    if isinstance(node, Variable):
        return node.host()[None].copy()
    if node.op is constant:
        return np.asarray(node.attrs["value"])[None]
    if node.op is reductions.batch_size:
        return np.array([samples])
    if node.op is loop_result:
        result: Array = inputs[0][node.attrs["index"]]
        return result
    if node.op is modes.hashed:
        return _hashed(inputs[0], inputs[1], node.attrs["salt"], rows * node.size).reshape(rows, *node.shape)
    if node.op in POINTWISE:
        # Insert axes after the batch axis, so that the samples' shapes broadcast from their ends.
        aligned = [x.reshape(len(x), *[1] * (len(node.shape) + 1 - x.ndim), *x.shape[1:]) for x in inputs]
        return np.broadcast_to(POINTWISE[node.op](*aligned), (rows, *node.shape))
    if node.op in (convolution.gather, convolution.scatter) and node.inputs[0].dtype == "int8":
        inputs = [x.astype(np.float64) for x in inputs]  # holds any int32 sum exactly
    return DEFINITIONS[node.op](*inputs, **node.attrs)


def _run_loop(body: Body, operands: Sequence[Array], samples: int, dtype: DTypeLike) -> list[Array]:
    """The results of a loop: its final states, and then its sequences."""
    inputs, outputs = body.graph
    lowered = lower(outputs)
    values = [array if x.batched else array[0] for x, array in zip(inputs, operands, strict=True)]
    steps = []
    for time in range(body.steps)[:: -1 if body.reverse else 1]:
        given = {
            x: array if axis is None else array[(slice(None),) * (axis + 1) + (time,)]
            for (x, axis), array in zip(body.inputs, values, strict=True)
        }
        steps.append(evaluate(lowered, given, samples, dtype))
        values[: body.states] = steps[-1][: body.states]
    in_order = steps[::-1] if body.reverse else steps
    return [
        values[index] if axis is None else np.stack([step[index] for step in in_order], axis + 1)
        for index, (_, axis) in enumerate(body.outputs)
    ]


def evaluate(
    outputs: Sequence[Tensor],
    given: Mapping[Tensor, Array] | None = None,
    samples: int = 1,
    dtype: DTypeLike = np.float32,
) -> list[Array]:
    """Compute lowered tensors for a batch of `samples`, from the `given` values of the inputs or of any other tensors.

    In `given` and in the result, the values of unbatched tensors have no batch axis.
    """

    def typed(node: Tensor, value: Array) -> Array:
        if node.op is integer.quantize:  # With a zero point, its steps go beyond int8.
            return np.asarray(value, np.int16)
        return np.asarray(value, dtype if node.dtype == "float32" else node.dtype)

    values: dict[Tensor, Any] = {x: typed(x, value if x.batched else value[None]) for x, value in (given or {}).items()}
    nodes = topological(outputs, values)
    remaining_uses = Counter([*outputs, *(x for node in nodes for x in node.inputs)])
    with np.errstate(all="ignore"):
        for node in nodes:
            inputs = [values[x] for x in node.inputs]
            if node.op is loop:  # its value is the list of its results, which is not an array
                values[node] = _run_loop(node.attrs["body"], inputs, samples, dtype)
            else:
                values[node] = typed(node, _compute(node, inputs, samples))
            for x in node.inputs:
                remaining_uses[x] -= 1
                if not remaining_uses[x]:
                    del values[x]
    return [values[y] if y.batched else values[y][0, ...] for y in outputs]
