"""Moving, merging and slicing the axes of ONNX's values, while tracking which axis holds the batch.

A tensor describes one sample, so it holds what the file computes for a batch of 1. That equals the file's result for
any batch as long as no node mixes samples, and the `Layout` of each value shows where one would. Axes and sizes here
are ONNX's, which include the batch. A file whose batch is fixed at 1 has no axis that `has_batch`, so nothing
is refused.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tinynet.interop.common.untrusted import SamplesMixed
from tinynet.interop.onnx.shape_inference import broadcast_sizes
from tinynet.interop.onnx.size_tracker import FREE_BATCH, SizeTracker, follows_batch
from tinynet.interop.onnx.symbolic import Dim, Dims, leaves_of, substitute, unknown_leaves, value_of
from tinynet.interop.onnx.values import Computed, KnownArray, Layout
from tinynet.ir.tensor import Shape, Tensor, as_tensor, constant
from tinynet.ops.indexing import take
from tinynet.ops.movement import concat
from tinynet.ops.pointwise import where

_EDGES_PER_ROW = 8  # charged before `map_rows` unrolls anything


class Layouts:
    """The operations on `Computed` values that must know about the batch axis."""

    def __init__(self, sizes: SizeTracker, batch_size: Dim) -> None:
        self.sizes, self.batch_size = sizes, batch_size

    # Shapes

    def _with_batch(self, layout: Layout, sample: Sequence[Any], batch_size: Dim) -> tuple[Any, ...]:
        sizes = list(sample)
        if layout.omitted is not None:
            sizes.insert(layout.omitted, 1)
        if layout.axis is not None and layout.has_batch:
            sizes[layout.axis] *= batch_size
        return tuple(sizes)

    def shape(self, x: Computed) -> Shape:
        """A value's shape at the sizes that the model is loaded for."""
        return self._with_batch(x.layout, x.tensor.shape, value_of(self.batch_size))

    def dims(self, x: Computed) -> Dims:
        """A value's shape as symbolic sizes."""
        return self._with_batch(x.layout, self.sizes.of(x.tensor), self.batch_size)

    def _per_sample(self, size: Dim) -> Dim:
        """One sample's share of a size or a position along the batch axis."""
        share = substitute(size, {FREE_BATCH: 1}) if FREE_BATCH in leaves_of([size]) else size // self.batch_size
        if value_of(share) * value_of(self.batch_size) != value_of(size) or FREE_BATCH in unknown_leaves(size):
            raise SamplesMixed
        return share

    # Changes of layout, which keep the value

    def from_known(self, x: KnownArray) -> Computed:
        if x.symbols is not None:
            return Computed(self.sizes.numbers(x.symbols.ravel().tolist(), x.value.shape), Layout(), x.dtype)
        if not x.value.size:
            raise ValueError("it computes with an empty tensor, which only Concat can take")
        return Computed(self.sizes.graph.constant(x.value), Layout(), x.dtype)

    def whole(self, x: Computed) -> Tensor:
        """One sample with all the axes of the value."""
        return x.tensor if x.layout.omitted is None else self.sizes.insert_axes(x.tensor, [x.layout.omitted])

    def from_whole(self, tensor: Tensor, layout: Layout, dtype: np.dtype[Any]) -> Computed:
        """The inverse of `whole`. A merged batch axis that has one cell for each sample is omitted too."""
        if layout.axis is None or (layout.outer is not None and tensor.shape[layout.axis] != 1):
            return Computed(tensor, layout, dtype)
        return Computed(self.sizes.drop_axes(tensor, [layout.axis]), layout._replace(outer=None), dtype)

    def freeing(self, x: Computed, axes: Iterable[int]) -> Computed:
        """`x` in a layout whose tensor has these axes, so that an op may work along them. None may be the batch."""
        if x.layout.axis not in set(axes):
            return x
        if x.layout.has_batch:
            raise SamplesMixed
        return Computed(self.whole(x), Layout(), x.dtype)

    def _one_sample_of(self, x: Computed, axis: int, outer: int) -> Tensor:
        """The part for one sample of a constant that a file with a fixed batch size has repeated for all."""
        tensor, batch = self.whole(x), value_of(self.batch_size)
        before, size, after = tensor.shape[:axis], tensor.shape[axis], tensor.shape[axis + 1 :]
        if size % (outer * batch):
            raise ValueError(f"a value of {tensor.shape} does not fit the batch along axis {axis}")
        if tensor.op is not constant:
            raise SamplesMixed
        samples = np.moveaxis(tensor.attrs["value"].reshape(*before, outer, batch, -1), -2, 0)
        if not np.array_equal(samples, np.broadcast_to(samples[0], samples.shape), equal_nan=True):
            raise SamplesMixed
        return as_tensor(samples[0].reshape(*before, -1, *after))

    def fit(self, x: Computed, layout: Layout, rank: int | None = None) -> Tensor:
        """The tensor with which `x` broadcasts against values of a layout, which have `rank` axes."""
        own = layout.shifted(x.rank - (rank or x.rank))
        if x.layout == own:
            return x.tensor
        if x.layout.has_batch:
            raise SamplesMixed
        if own.axis is None or own.axis < 0:
            return self.whole(x)
        if own.omitted is not None and own.omitted == x.layout.axis:
            return x.tensor
        repeats = own.has_batch and self.shape(x)[own.axis] != 1
        tensor = self._one_sample_of(x, own.axis, own.outer or 1) if repeats else self.whole(x)
        return tensor if own.omitted is None else self.sizes.drop_axes(tensor, [own.axis])

    def common_layout(self, values: Sequence[Computed]) -> Layout:
        """A layout that all values can `fit`, when they are aligned at their last axes."""
        rank = max(x.rank for x in values)
        layouts = [x.layout.shifted(rank - x.rank) for x in sorted(values, key=lambda x: -x.rank)]
        if batched := {layout for layout in layouts if layout.has_batch}:
            if len(batched) > 1:
                raise SamplesMixed
            return batched.pop()
        shapes = [(1,) * (rank - x.rank) + self.shape(x) for x in values]
        units = (layout for layout in layouts if layout.axis is not None and {s[layout.axis] for s in shapes} == {1})
        return next(units, Layout())

    def pointwise(self, function: Callable[..., Tensor], *values: Computed) -> Computed:
        """Apply a function of tensors to values that broadcast together. The result has the type of the first."""
        layout, rank = self.common_layout(values), max(x.rank for x in values)
        np.broadcast_shapes(*map(self.shape, values))
        return Computed(function(*(self.fit(x, layout, rank) for x in values)), layout, values[0].dtype)

    def map_rows(self, function: Callable[..., Sequence[Tensor]], *values: Computed) -> list[Computed]:
        """Apply a function of tensors to each item along the first axis of some values, and stack its results.

        If that axis is the batch, this is one call. Otherwise the function is traced again for each item of a sample.
        """
        layouts = {x.layout for x in values if x.layout.has_batch}
        if len(layouts) > 1 or any(layout.axis for layout in layouts):
            raise SamplesMixed
        is_single = not layouts and (values[0].layout.axis == 0 or self.sizes.is_one(self.dims(values[0])[0]))
        layout = next(iter(layouts), Layout(0 if is_single else None))
        tensors = [self.fit(x, layout) for x in values]
        if layout.omitted is not None:
            return [Computed(y, layout, values[0].dtype) for y in function(*tensors)]
        count = self.sizes.concrete(self.sizes.of(tensors[0])[0])
        self.sizes.graph.charge(edges=_EDGES_PER_ROW * count)
        rows = [function(*(x[row] for x in tensors)) for row in range(count)]
        stacked = (concat(*(self.sizes.insert_axes(y, [0]) for y in column)) for column in zip(*rows, strict=True))
        return [Computed(y, layout, values[0].dtype) for y in stacked]

    # Data movement

    def transpose(self, x: Computed, order: Sequence[int]) -> Computed:
        if sorted(order) != list(range(x.rank)):
            raise ValueError(f"{list(order)} is no order of the axes of {self.shape(x)}")
        axes = tuple(x.layout.sample_axis(axis) for axis in order if axis != x.layout.omitted)
        layout = x.layout if x.layout.axis is None else x.layout.at(list(order).index(x.layout.axis))
        return Computed(self.sizes.transpose(x.tensor, axes), layout, x.dtype)

    def move_axis(self, x: Computed, source: int, target: int) -> Computed:
        order = list(range(x.rank))
        order.insert(target % x.rank, order.pop(source))
        return self.transpose(x, order)

    def _layout_after_reshape(self, x: Computed, dims: Sequence[Dim]) -> Layout:
        """Follow the batch, or a unit axis, by the number of cells that come before it in row-major order."""
        target = list(map(value_of, dims))
        starts = [math.prod(target[:axis]) for axis in range(len(target))]
        outer = math.prod(self.shape(x)[: x.layout.axis or 0]) * (x.layout.outer or 1)
        if not x.layout.has_batch:
            candidates = [axis for axis, start in enumerate(starts) if start == outer] + [0] * bool(dims)
            return Layout(next((axis for axis in candidates if self.sizes.is_one(dims[axis])), None))
        for axis, (start, size) in enumerate(zip(starts, target, strict=True)):
            if not outer % start and not start * size % (outer * value_of(self.batch_size)):
                return Layout(axis, True, None if size == value_of(self.batch_size) else outer // start)
        if self.batch_size is FREE_BATCH:
            raise SamplesMixed
        raise SamplesMixed(f"it spreads the samples of {self.shape(x)} over several axes")

    def reshape(self, x: Computed, dims: Sequence[Dim]) -> Computed:
        if math.prod(map(value_of, dims)) != math.prod(self.shape(x)):
            raise ValueError(f"cannot reshape {self.shape(x)} to {tuple(map(value_of, dims))}")
        layout, sample = self._layout_after_reshape(x, dims), list(dims)
        if layout.axis is not None and layout.has_batch:
            sample[layout.axis] = self._per_sample(dims[layout.axis])
        if layout.omitted is not None and self.sizes.any_free([share := sample.pop(layout.omitted)]):
            self.sizes.concrete(share)
        return Computed(self.sizes.reshape(x.tensor, sample), layout, x.dtype)

    def unsqueeze(self, x: Computed, axes: Sequence[int]) -> Computed:
        """Add axes of size 1 at these positions of the result."""
        layout = x.layout
        for axis in sorted(axes):
            layout = layout.shifted(1, axis)
        return Computed(self.sizes.insert_axes(x.tensor, sorted(map(layout.sample_axis, axes))), layout, x.dtype)

    def _without_axes(self, layout: Layout, axes: Sequence[int]) -> Layout:
        if layout.axis is None or layout.axis in axes:
            return Layout()
        return layout.at(layout.axis - sum(axis < layout.axis for axis in axes))

    def squeeze(self, x: Computed, axes: Sequence[int]) -> Computed:
        if any(self.shape(x)[axis] != 1 for axis in axes):
            raise ValueError(f"the axes {list(axes)} of {self.shape(x)} are not all of size 1")
        dropped = sorted(x.layout.sample_axis(axis) for axis in axes if axis != x.layout.omitted)
        return Computed(self.sizes.drop_axes(x.tensor, dropped), self._without_axes(x.layout, axes), x.dtype)

    def reduce(self, function: Callable[..., Tensor], x: Computed, axes: Sequence[int], keepdims: bool) -> Computed:
        """Apply a reduction such as `ops.sum` within each sample."""
        x = self.freeing(x, axes)
        y = function(x.tensor, axis=tuple(map(x.layout.sample_axis, axes)), keepdims=keepdims)
        return Computed(y, x.layout if keepdims else self._without_axes(x.layout, axes), x.dtype)

    def expand(self, x: Computed, dims: Sequence[Dim]) -> Computed:
        """Broadcast a value against a shape, which may give it a batch axis."""
        np.broadcast_shapes(self.shape(x), tuple(map(value_of, dims)))
        sizes = list(broadcast_sizes(self.dims(x), dims))
        layout = x.layout.shifted(len(sizes) - x.rank)
        if not layout.has_batch:
            if axes := [axis for axis, size in enumerate(sizes) if follows_batch(size)]:
                layout = Layout(axes[0], True, None if value_of(sizes[axes[0]]) == FREE_BATCH.value else 1)
            elif layout.axis is not None and not self.sizes.is_one(sizes[layout.axis]):
                layout = Layout()
        tensor = self.fit(x, layout, len(sizes))
        if layout.omitted is not None:
            del sizes[layout.omitted]
        elif layout.axis is not None:
            sizes[layout.axis] = self._per_sample(sizes[layout.axis])
        return Computed(self.sizes.broadcast(tensor, sizes, layout.has_batch), layout, x.dtype)

    def concat(self, parts: Sequence[Computed], axis: int) -> Computed:
        if len(parts) == 1:
            return parts[0]
        if any(x.layout.has_batch and x.layout.axis == axis for x in parts):
            return self._concat_batches(parts, axis)
        parts = [self.freeing(x, [axis]) for x in parts]
        layout = self.common_layout(parts)
        if len({(*shape[:axis], *shape[axis + 1 :]) for shape in map(self.shape, parts)}) > 1:
            raise ValueError(f"cannot join {', '.join(str(self.shape(x)) for x in parts)} along axis {axis}")
        tensors = [self.fit(x, layout) for x in parts]
        tensors = list(map(self.sizes.batched, tensors)) if any(x.batched for x in tensors) else tensors
        return Computed(concat(*tensors, axis=layout.sample_axis(axis)), layout, parts[0].dtype)

    def _concat_batches(self, parts: Sequence[Computed], axis: int) -> Computed:
        """Whole batches that are joined, as for a siamese network, make the outer part of a merged axis."""
        if not all(x.layout.has_batch and x.layout.axis == axis for x in parts):
            raise SamplesMixed
        outers = [x.layout.outer or 1 for x in parts]
        if len({self.shape(x)[axis] // outer for x, outer in zip(parts, outers, strict=True)}) > 1:
            raise SamplesMixed
        return Computed(concat(*map(self.whole, parts), axis=axis), Layout(axis, True, sum(outers)), parts[0].dtype)

    def slice(self, x: Computed, parts: dict[int, tuple[Any, Any, int]]) -> Computed:
        """Slice some axes, each by Python's (start, stop, step). The result must not be empty."""
        parts = {axis: part for axis, part in parts.items() if part != (None, None, 1)}
        if x.layout.axis is not None and x.layout.axis in parts:
            x = self._slice_batch(x, x.layout.axis, *parts.pop(x.layout.axis))
        items = {x.layout.sample_axis(axis): part for axis, part in parts.items()}
        return x.holding(self.sizes.index(x.tensor, items)) if items else x

    def _slice_batch(self, x: Computed, axis: int, start: Any, stop: Any, step: int) -> Computed:
        """A slice of the layout's own axis must keep whole batches."""
        size = self.shape(x)[axis]
        cells, run = range(size)[value_of(start) : value_of(stop) : step], size // (x.layout.outer or 1)
        if not x.layout.has_batch:
            self.sizes.concrete(start)
            self.sizes.concrete(stop)
            return x
        literal_bound = self.batch_size is FREE_BATCH and any(type(bound) is int for bound in (start or None, stop))
        if step != 1 or literal_bound or cells.start % run or cells.stop % run:
            raise SamplesMixed
        if len(cells) == size:
            return x
        first, last = (None if bound is None else self._per_sample(bound) for bound in (start, stop))
        part = self.sizes.index(x.tensor, {axis: (first, last, 1)})
        return self.from_whole(part, Layout(axis, True, len(cells) // run), x.dtype)

    def select(self, x: Computed, axis: int, position: Dim) -> Computed:
        """One cell of an axis, which is removed."""
        if axis == x.layout.axis and not x.layout.has_batch and self.sizes.concrete(position) in (0, -1):
            return self.squeeze(x, [axis])
        x = self.freeing(x, [axis])
        y = self.sizes.index(x.tensor, {x.layout.sample_axis(axis): position})
        return Computed(y, self._without_axes(x.layout, [axis]), x.dtype)

    def from_start(self, indices: Tensor, size: Dim) -> Tensor:
        """Turn the indices that count from the end of an axis into ones that count from its start."""
        if indices.op is constant and indices.attrs["value"].min() >= 0:
            return indices
        return where(indices < 0, indices + self.sizes.numbers([size]), indices)

    def gather(self, x: Computed, indices: Computed, axis: int) -> Computed:
        """NumPy's `take`. At most one of the operands may have the batch axis."""
        x = self.freeing(x, range(x.rank) if indices.layout.has_batch else [axis])
        if x.layout.axis is None:
            cells, layout = indices.tensor, indices.layout.shifted(axis)
        else:
            cells, layout = self.whole(indices), x.layout.shifted(indices.rank - 1, axis)
        own_axis = x.layout.sample_axis(axis)
        cells = self.from_start(cells, self.sizes.of(x.tensor)[own_axis])
        return Computed(take(x.tensor, cells, axis=own_axis), layout, x.dtype)

    def check_product(self, a: Computed, b: Computed) -> None:
        if not (a.rank and b.rank) or self.shape(a)[-1] != self.shape(b)[-2:][0]:
            raise ValueError(f"it cannot multiply {self.shape(a)} by {self.shape(b)}")

    def matmul(self, a: Computed, b: Computed) -> Computed:
        """NumPy's `a @ b`. The batch may lie along the stacks of matrices, or along the rows or columns of one."""
        if a.layout.has_batch and b.layout.has_batch and b.layout.axis in (b.rank - 2, b.rank - 1):
            raise SamplesMixed
        self.check_product(a, b)
        if a.rank == 1:
            y = self.matmul(self.unsqueeze(a, [0]), b)
            return self.squeeze(y, [y.rank - 1 - (b.rank > 1)])
        if b.rank == 1:
            y = self.matmul(a, self.unsqueeze(b, [1]))
            return self.squeeze(y, [y.rank - 1])
        a = self.freeing(a, [a.rank - 1] if a.layout.has_batch else [a.rank - 2, a.rank - 1])
        b = self.freeing(b, [b.rank - 2] if b.layout.has_batch else [b.rank - 2, b.rank - 1])
        layout, rank = self.common_layout([a, b]), max(a.rank, b.rank)
        np.broadcast_shapes(self.shape(a)[:-2], self.shape(b)[:-2])
        if layout.axis is not None and layout.axis >= rank - 2:
            return self.from_whole(self.whole(a) @ self.whole(b), layout, a.dtype)
        return Computed(self.fit(a, layout, rank) @ self.fit(b, layout, rank), layout, a.dtype)
