"""The definition of every primitive op, in NumPy.

Each value has a leading batch axis, of size 1 if the tensor is not batched.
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
from tinynet.ops import convolution, integer, modes, movement, pooling, reductions
from tinynet.ops.pointwise import POINTWISE


def _slices(ranges: Sequence[range]) -> tuple[Any, ...]:
    return (..., *(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in ranges))


def _taps(geometry: Geometry) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """For each tap, the narrow cells that it links and the wide cells that it links them to."""
    for reaches in itertools.product(*([a.reach(tap) for tap in range(a.kernel)] for a in geometry.axes)):
        yield _slices([narrow for narrow, _ in reaches]), _slices([wide for _, wide in reaches])


def _unfold(wide: Array, geometry: Geometry, fill: float = 0) -> Array:
    """Every window's cells: (samples, wide channels, taps, *narrow sizes)."""
    taps = list(_taps(geometry))
    windows = np.full((*wide.shape[:2], len(taps), *geometry.narrow_shape[1:]), fill, wide.dtype)
    for tap, (narrow_cells, wide_cells) in enumerate(taps):
        windows[:, :, tap][narrow_cells] = wide[wide_cells]
    return windows


def _fold(windows: Array, geometry: Geometry) -> Array:
    """The adjoint of `_unfold`."""
    wide = np.zeros((len(windows), *geometry.wide_shape), windows.dtype)
    for tap, (narrow_cells, wide_cells) in enumerate(_taps(geometry)):
        wide[wide_cells] += windows[:, :, tap][narrow_cells]
    return wide


def _matrices(weight: Array, geometry: Geometry) -> Array:
    """(groups, narrow channels of a group, its wide channels · taps), with unconnected pairs at zero."""
    weight = weight.reshape(*geometry.weight_shape[:2], -1)
    if geometry.table:
        weight = np.where(table_array(geometry.table)[:, :, None], weight, 0)
    return weight.reshape(geometry.groups, geometry.narrow_channels // geometry.groups, -1)


def _by_group(x: Array, geometry: Geometry) -> Array:
    """(groups, rows of a group, samples · narrow cells)."""
    cells = int(np.prod(geometry.narrow_shape[1:]))
    x = x.reshape(len(x), geometry.groups, -1, cells).transpose(1, 2, 0, 3)
    return x.reshape(*x.shape[:2], -1)


def _by_sample(x: Array, samples: int) -> Array:
    return x.reshape(*x.shape[:2], samples, -1).transpose(2, 0, 1, 3)


def _biased(y: Array, bias: Sequence[Array]) -> Array:
    return y + bias[0].reshape(-1, *[1] * (y.ndim - 2)) if bias else y


def _gather(wide: Array, weight: Array, *bias: Array, geometry: Geometry) -> Array:
    products = _matrices(weight, geometry) @ _by_group(_unfold(wide, geometry), geometry)
    return _biased(_by_sample(products, len(wide)).reshape(-1, *geometry.narrow_shape), bias)


def _scatter(narrow: Array, weight: Array, *bias: Array, geometry: Geometry) -> Array:
    products = _by_sample(_matrices(weight, geometry).mT @ _by_group(narrow, geometry), len(narrow))
    windows = products.reshape(len(narrow), geometry.wide_channels, -1, *geometry.narrow_shape[1:])
    return _biased(_fold(windows, geometry), bias)


def _weight_gradient(wide: Array, narrow: Array, *, geometry: Geometry) -> Array:
    products = _by_group(narrow, geometry) @ _by_group(_unfold(wide, geometry), geometry).mT
    return _matrices(products, geometry).reshape(1, *geometry.weight_shape)


def _chosen(taps: Array, geometry: Geometry) -> Array:
    numbers = np.arange(np.prod(geometry.weight_shape[2:])).reshape(-1, *[1] * len(geometry.axes))
    return np.equal(taps[:, :, None], numbers)


def _embed(x: Array, *, ranges: Sequence[range], shape: Sequence[int]) -> Array:
    y = np.zeros((len(x), *shape), x.dtype)
    y[_slices(ranges)] = x
    return y


def _quantize(x: Array, *, scale: float) -> Array:
    steps = np.clip(x.astype(np.float32) * np.float32(1 / scale), -integer.INT8_MAX, integer.INT8_MAX)
    return np.trunc(steps + np.copysign(0.5, steps, dtype=np.float64))  # type: ignore[no-any-return]


def _mix(bits: Array) -> Array:
    """A 32-bit integer hash (the constants are Chris Wellons's lowbias32)."""
    bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
    bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
    return bits ^ bits >> 16  # type: ignore[no-any-return]


def _hashed(stream: Array, step: Array, salt: int, count: int) -> Array:
    key = _mix(_mix(_mix(stream.astype(np.uint32)) + step.astype(np.uint32)) + np.uint32(salt))
    bits = _mix(_mix(np.arange(count, dtype=np.uint32)) ^ key)
    return ((bits >> 9) + 0.5) * 2.0**-23


DEFINITIONS: dict[Op[...], Callable[..., Array]] = {
    reductions.reduce_sum: lambda x, axes, batch: x.sum(
        (0,) * batch + tuple(a + 1 for a in axes), np.float64, None, True
    ),
    reductions.reduce_max: lambda x, axes: x.max(tuple(a + 1 for a in axes), keepdims=True),
    movement.reshape: lambda x, shape: x.reshape(len(x), *np.atleast_1d(shape).astype(int)),
    movement.transpose: lambda x, axes: x.transpose(0, *(a + 1 for a in axes)),
    movement.concat: lambda *parts, axis: np.concatenate(parts, axis + (axis >= 0)),
    movement.extract: lambda x, ranges: x[_slices(ranges)],
    movement.embed: _embed,
    convolution.gather: _gather,
    convolution.scatter: _scatter,
    convolution.weight_gradient: _weight_gradient,
    integer.quantize: _quantize,
    integer.int8_to_float: lambda weight: weight.astype(np.float32),
    pooling.window_max: lambda x, geometry: _unfold(x, geometry, -np.inf).max(2),
    pooling.window_argmax: lambda x, geometry: _unfold(x, geometry, -np.inf).argmax(2),
    pooling.window_pick: lambda x, taps, geometry: np.where(_chosen(taps, geometry), _unfold(x, geometry), 0).sum(2),
    pooling.window_place: lambda y, taps, geometry: _fold(
        np.where(_chosen(taps, geometry), y[:, :, None], 0), geometry
    ),
}


def _compute(node: Tensor, inputs: list[Array], samples: int) -> Array:
    rows = samples if node.batched else 1
    if isinstance(node, Variable):
        return node.host()[None].copy()
    if node.op is constant:
        return np.asarray(node.attrs["value"])[None]
    if node.op is reductions.batch_size:
        return np.array([samples])
    if node.op is modes.hashed:
        return _hashed(inputs[0], inputs[1], node.attrs["salt"], rows * node.size).reshape(rows, *node.shape)
    if node.op in POINTWISE:
        aligned = [x.reshape(len(x), *[1] * (len(node.shape) + 1 - x.ndim), *x.shape[1:]) for x in inputs]
        return np.broadcast_to(POINTWISE[node.op](*aligned), (rows, *node.shape))
    if node.op in (convolution.gather, convolution.scatter) and node.inputs[0].dtype == "int8":
        inputs = [x.astype(np.float64) for x in inputs]  # holds any int32 sum exactly
    return DEFINITIONS[node.op](*inputs, **node.attrs)


def evaluate(
    outputs: Sequence[Tensor],
    given: Mapping[Tensor, Array] | None = None,
    samples: int = 1,
    dtype: DTypeLike = np.float32,
) -> list[Array]:
    """Compute lowered tensors from the `given` values of inputs, and of any other tensors.

    Here, values of unbatched tensors have no batch axis.
    """

    def typed(node: Tensor, value: Array) -> Array:
        return np.asarray(value, dtype if node.dtype == "float32" else node.dtype)

    values = {node: typed(node, value if node.batched else value[None]) for node, value in (given or {}).items()}
    nodes = topological(outputs, values)
    uses = Counter([*outputs, *(x for node in nodes for x in node.inputs)])
    with np.errstate(all="ignore"):
        for node in nodes:
            values[node] = typed(node, _compute(node, [values[x] for x in node.inputs], samples))
            for x in node.inputs:
                uses[x] -= 1
                if not uses[x]:
                    del values[x]
    return [values[y] if y.batched else values[y][0, ...] for y in outputs]
