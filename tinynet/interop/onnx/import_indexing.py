"""Import rules for the ONNX operators that select or replace values by indices."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tinynet._util.checks import check_choice
from tinynet.interop.common.imported_graph import call_layer
from tinynet.interop.common.untrusted import SamplesMixed
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.symbolic import Dim, apply, leaves_of
from tinynet.interop.onnx.values import MAX_LIST, Computed, KnownArray, Layout, make_constant, make_symbolic
from tinynet.ir.tensor import Array, Tensor, input_
from tinynet.layers.embedding import Embedding
from tinynet.ops import pointwise as pw
from tinynet.ops.indexing import MAX_FLOAT_ROWS, take

_SHORT_VECTORS = {(size,) for size in range(1, 33)}  # Such constant indices become slices, which every format has.
_SCATTER_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda old, new: new,
    "add": pw.add,
    "mul": pw.multiply,
    "max": pw.maximum,
    "min": pw.minimum,
}


def _gather_known(node: NodeReader, table: KnownArray, cells: KnownArray, axis: int) -> KnownArray | None:
    """Gather while loading. A symbolic index gives a formula that chooses a cell; None if those would be too many."""
    node.graph.charge(cells.value.size * table.value.size // max(table.value.shape[axis], 1))
    if cells.symbols is None:
        return node.rearrange(lambda x: np.take(x, cells.value, axis))
    if table.value.size * cells.value.size > MAX_LIST:
        return None
    options = np.moveaxis(table.objects, axis, 0).reshape(table.value.shape[axis], -1).T
    chosen = np.array([[apply("choose", cell, *row) for cell in cells.symbols.flat] for row in options], object)
    shape = np.take(table.value, cells.value, axis).shape
    by_cell = chosen.reshape(math.prod(shape[:axis]), -1, cells.value.size).swapaxes(1, 2)
    return make_symbolic(by_cell.reshape(shape), table.dtype)


def _embedding(node: NodeReader, table: Array, ids: Computed) -> Computed:
    """Look ids up by a layer, which trains. Those that come straight from an input must not count from the end."""
    layer = node.context.embeddings.get(id(table), (table, None))[1]
    if layer is None:
        node.graph.charge(table.size)
        layer = Embedding(*table.shape)
        layer.build_for((ids.tensor.shape,))
        layer.weight = table
        node.context.embeddings[id(table)] = table, layer
    cells = ids.tensor if ids.tensor.op is input_ else node.layouts.from_start(ids.tensor, len(table))
    features_first = Computed(call_layer(cells, layer=layer, position=None), ids.layout.shifted(1), table.dtype)
    return node.layouts.move_axis(features_first, 0, -1)


@rule("Gather")
def _gather(node: NodeReader) -> Result:
    axis, table, cells, layouts = node.axis(node.attribute("axis", 0)), node.value(0), node.value(1), node.layouts
    if isinstance(table, KnownArray):
        if isinstance(cells, KnownArray):
            if (found := _gather_known(node, table, cells, axis)) is not None:
                return found
        elif table.value.ndim == 2 and not axis and table.dtype.kind == "f" and np.isfinite(table.value).all():
            return _embedding(node, node.array(0), cells)
    x = node.computed()
    if isinstance(cells, KnownArray) and not cells.value.ndim:
        return layouts.select(x, axis, cells.objects.item())
    if isinstance(cells, KnownArray) and cells.symbols is None and node.shape(1) in _SHORT_VECTORS:
        if not -node.shape()[axis] <= cells.value.min() <= cells.value.max() < node.shape()[axis]:
            raise ValueError(f"its indices {cells.value.tolist()} lie outside axis {axis} of {node.shape()}")
        x = layouts.freeing(x, [axis])
        return layouts.concat([layouts.slice(x, {axis: (n, n + 1 or None, 1)}) for n in cells.value.tolist()], axis)
    return layouts.gather(x, node.computed(1), axis)


def _take_by_coordinates(node: NodeReader, x: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """x[coordinates], as in NumPy: there is an index tensor for each of the first axes, and they broadcast together."""
    sizes, count = node.sizes.of(x), len(coordinates)
    if math.prod(x.shape[:count]) > MAX_FLOAT_ROWS:
        raise ValueError(f"it indexes more than {MAX_FLOAT_ROWS:,} cells of a sample, which float32 cannot count")
    strides = [node.sizes.numbers([math.prod(sizes[axis + 1 : count])]) for axis in range(count)]
    rows = node.sizes.reshape(x, (math.prod(sizes[:count]), *sizes[count:]))
    return take(rows, functools.reduce(pw.add, map(pw.multiply, coordinates, strides)))


@rule("GatherElements")
def _gather_elements(node: NodeReader) -> Result:
    axis, layouts = node.axis(node.attribute("axis", 0)), node.layouts
    x, indices = layouts.freeing(node.computed(0), [axis]), node.computed(1)
    if x.rank != indices.rank:
        raise ValueError(f"its indices of {node.shape(1)} do not fit a value of {node.shape(0)}")
    layout = next((value.layout for value in (x, indices) if value.layout.has_batch), Layout())
    if layout.axis == axis:  # Each sample has its own indices into a table that all share.
        table, cells = layouts.whole(x), layouts.whole(indices)
    else:
        if layout.axis is not None and node.shape(0)[layout.axis] != node.shape(1)[layout.axis]:
            raise SamplesMixed
        table, cells = (layouts.whole(Computed(layouts.fit(value, layout), layout, x.dtype)) for value in (x, indices))
    coordinates = [node.sizes.positions_along(cells, other) for other in range(x.rank)]
    coordinates[axis] = layouts.from_start(cells, node.sizes.of(table)[axis])
    return layouts.from_whole(_take_by_coordinates(node, table, coordinates), layout, x.dtype)


@rule("GatherND")
def _gather_nd(node: NodeReader) -> Result:
    shared, layouts = node.attribute("batch_dims", 0), node.layouts
    depth = node.sizes.concrete(node.dims(1)[-1])
    x, indices = layouts.freeing(node.computed(0), range(shared, shared + depth)), node.computed(1)
    indices = layouts.freeing(indices, [indices.rank - 1])
    if node.shape(0)[:shared] != node.shape(1)[:shared] or not 0 <= shared <= x.rank - depth:
        raise ValueError(f"its indices of {node.shape(1)} do not fit a value of {node.shape(0)}")
    moved = x.layout.shifted(indices.rank - 1 - shared - depth, shared)
    batch_layouts = {layout for layout in (moved, indices.layout) if layout.has_batch}
    in_shared_axes = [value.layout.has_batch and (value.layout.axis or 0) < shared for value in (x, indices)]
    if len(batch_layouts) > 1 or in_shared_axes[0] != in_shared_axes[1]:
        raise SamplesMixed
    table, tuples = layouts.whole(x), layouts.whole(indices)
    columns = [node.sizes.index(tuples, {indices.rank - 1: column}) for column in range(depth)]
    coordinates = [node.sizes.positions_along(columns[0], axis) for axis in range(shared)]
    coordinates += map(layouts.from_start, columns, node.sizes.of(table)[shared:])
    y = _take_by_coordinates(node, table, coordinates)
    return layouts.from_whole(y, next(iter(batch_layouts), Layout()), x.dtype)


def _scatter_rows(node: NodeReader, coordinates: Sequence[Array], tail: Sequence[Dim]) -> Computed:
    """Put the rows of the updates at known coordinates on the first axes of the data. `tail` is the shape of a row.

    Each round gathers one update for every row that still has any.
    """
    combine = check_choice(node.attribute("reduction", "none"), _SCATTER_REDUCTIONS, "reduction")
    layouts, dims = node.layouts, node.dims()
    grid = tuple(map(node.sizes.concrete, dims[: len(coordinates)]))
    cells = [np.where(cells < 0, cells + size, cells) for cells, size in zip(coordinates, grid, strict=True)]
    targets = np.ravel_multi_index(cells, grid).ravel()
    y = layouts.reshape(node.computed(0), (math.prod(grid), *tail))
    updates, pending = layouts.reshape(node.computed(2), (len(targets), *tail)), np.arange(len(targets))
    if y.layout.has_batch and y.layout.axis:  # Constant updates may be repeated for a fixed batch.
        updates = y.holding(layouts.fit(updates, y.layout))
    while len(pending):
        node.graph.charge(math.prod(grid) + len(pending), edges=8)
        rows, first = np.unique(targets[pending], return_index=True)
        sources = np.full(math.prod(grid), -1)
        sources[rows], pending = pending[first], np.delete(pending, first)
        new = layouts.gather(updates, node.as_computed(make_constant(sources.clip(0))), 0)
        is_updated = node.as_computed(make_constant((sources >= 0).reshape(-1, *[1] * len(tail))))
        y = layouts.pointwise(lambda old, new, mask: pw.where(mask, combine(old, new), old), y, new, is_updated)
    return layouts.reshape(y, dims)


@rule("ScatterND")
def _scatter_nd(node: NodeReader) -> Result:
    coordinates = list(np.moveaxis(node.array(1), -1, 0))
    return _scatter_rows(node, coordinates, node.dims()[len(coordinates) :])


@rule("ScatterElements", "Scatter")
def _scatter_elements(node: NodeReader) -> Result:
    indices = node.array(1)
    node.graph.charge(indices.ndim * indices.size)
    coordinates: list[Array] = list(np.indices(indices.shape))
    coordinates[node.axis(node.attribute("axis", 0))] = indices
    return _scatter_rows(node, coordinates, ())


@rule("OneHot")
def _one_hot(node: NodeReader) -> Result:
    (depth,), (off, on), layouts = node.symbols(1), node.numbers(2), node.layouts
    depth = depth if leaves_of([depth]) else int(depth)
    ids = layouts.unsqueeze(node.computed(), [len(node.shape())])
    is_hot = pw.equal(layouts.from_start(pw.floor(ids.tensor), depth), node.sizes.positions(depth))
    y = Computed(pw.where(is_hot, float(on), float(off)), ids.layout, node.value(2).dtype)
    return layouts.move_axis(y, -1, node.axis(node.attribute("axis", -1), y.rank))
