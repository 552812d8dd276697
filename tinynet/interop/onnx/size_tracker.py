"""Keeping a file's free sizes free: the symbolic sizes of tensors, and ops whose settings are computed from them.

Where a rule needs a plain number, it takes the size's present value, and the model gets a guard that refuses inputs for
which that value would differ. A size that the file fixes is always treated so.
"""

from collections.abc import Sequence
from typing import Any

from tinynet.interop.common.imported_graph import ImportedGraph
from tinynet.interop.common.untrusted import SamplesMixed
from tinynet.interop.onnx.shape_inference import Settings, infer_sizes
from tinynet.interop.onnx.symbolic import (
    BATCH_SIZE,
    Dim,
    Dims,
    Size,
    formula_of,
    leaves_of,
    map_nested,
    substitute,
    unknown_leaves,
    value_of,
)
from tinynet.ir.tensor import Tensor, as_tensor, constant, topological
from tinynet.ops.movement import expand_dims, index, reshape, transpose
from tinynet.ops.sizes import INPUT_SIZE, SIZED_OPS, expect_shape, with_sizes

# The value of a free batch size. It is a prime that no file has as a size, so that every reshape shows where it goes.
FREE_BATCH = Size(BATCH_SIZE, (), 1009)
_PROBED_BATCH_SIZES = 1, 2, 3, 2**20  # A formula that has one value at all of these counts as independent of the batch.
_WHOLE_AXIS = None, None, None


def follows_batch(size: Any) -> bool:
    """Whether a size is a multiple of a free batch size."""
    return FREE_BATCH in leaves_of([size]) and size.value > 0 and not size.value % FREE_BATCH.value


class SizeTracker:
    """The symbolic sizes of one import."""

    def __init__(self, graph: ImportedGraph) -> None:
        self.graph = graph
        self._sizes: dict[Tensor, Dims] = {}
        self._settings: dict[Tensor, Settings] = {}  # the symbolic settings of each `with_sizes` node
        self._free: set[Size] = set()  # the input sizes that the file leaves open
        self._pinned: set[Size] = set()  # the input sizes that must stay as they are
        self._guards: dict[Size, None] = {}  # an ordered set of the formulas whose values must stay as they are

    def add_input(self, x: Tensor, is_free: Sequence[bool]) -> None:
        """Add the model's next input. Fixed spatial sizes are symbolic too, as a model need not depend on them."""
        number = len(self.graph.inputs)
        self.graph.inputs.append(x)
        leaves = [Size(INPUT_SIZE, (number, axis), size) for axis, size in enumerate(x.shape)]
        self._sizes[x] = tuple(leaf if axis or is_free[axis] else leaf.value for axis, leaf in enumerate(leaves))
        self._free.update(leaf for leaf, free in zip(leaves, is_free, strict=True) if free)

    def of(self, x: Tensor) -> Dims:
        """The sizes of one sample of a tensor."""
        for node in topological([x], self._sizes):
            if node.op is with_sizes:
                op, settings, inputs = node.attrs["op"], self._settings[node], node.inputs[:1]
            else:
                op, settings, inputs = node.op.name, node.attrs, node.inputs
            self._sizes[node] = infer_sizes(node, op, settings, [self._sizes[source] for source in inputs])
        return self._sizes[x]

    def sources(self, x: Tensor) -> list[Tensor]:
        """`x` and the tensors that it is computed from, without those of which only the sizes are read."""
        return topological([x], inputs_of=lambda node: node.inputs[: 1 if node.op is with_sizes else None])

    def any_free(self, sizes: Sequence[Any]) -> bool:
        """Whether one of these numbers depends on a size that the file leaves open."""
        return not self._free.isdisjoint(leaves_of(sizes))

    def is_free(self, x: Tensor) -> bool:
        return bool(self._free) and self.any_free(self.of(x))

    def is_one(self, size: Dim) -> bool:
        """Whether a size is 1 for every input that the file allows."""
        return value_of(size) == 1 and not self.any_free([size]) and self.concrete(size) == 1

    def settled(self, number: Any) -> Any:
        """A number as it can enter the model: it depends only on free sizes, and by a formula."""
        if not isinstance(number, Size):
            return number
        if FREE_BATCH in number.leaves:
            probes = [substitute(number, {FREE_BATCH: size}) for size in _PROBED_BATCH_SIZES]
            if FREE_BATCH in unknown_leaves(number) or any(value_of(probe) != number.value for probe in probes):
                raise SamplesMixed("it computes with the batch size")
            return self.settled(probes[0])
        fixed = (number.leaves - self._free) | unknown_leaves(number)
        self._pinned |= fixed
        return substitute(number, {leaf: leaf.value for leaf in fixed})

    def concrete(self, number: Any) -> Any:
        """The present value of a number. The model will refuse sizes at which it has another."""
        if isinstance(number := self.settled(number), Size):
            if number.function == INPUT_SIZE:
                self._pinned.add(number)
            else:
                self.graph.charge(edges=1)
                self._guards[number] = None
        return value_of(number)

    def apply(self, op: str, x: Tensor, **settings: Any) -> Tensor:
        """Apply one of `SIZED_OPS` with settings that may hold symbolic sizes."""
        settings = {name: map_nested(self.settled, value) for name, value in settings.items()}
        formulas = {name: map_nested(formula_of, value) for name, value in settings.items()}
        if formulas == settings:
            return SIZED_OPS[op](x, **settings)
        y = with_sizes(x, *self.graph.inputs, op=op, settings=tuple(formulas.items()))
        self._settings[y] = settings
        return y

    def numbers(self, numbers: Sequence[Any], shape: Sequence[int] = ()) -> Tensor:
        """Numbers that may be symbolic, as an unbatched tensor."""
        settled = [self.settled(number) for number in numbers]
        if leaves_of(settled):
            return self.apply("add_numbers", as_tensor(0.0), numbers=settled, shape=shape)
        return self.reshape(as_tensor(settled), shape)

    def positions(self, count: Dim) -> Tensor:
        """0 to `count` − 1, as an unbatched tensor."""
        self.graph.charge(value_of(count))
        return self.apply("add_positions", as_tensor(0.0), count=count)

    def positions_along(self, x: Tensor, axis: int) -> Tensor:
        """The positions on an axis of `x`, shaped to broadcast against it."""
        return self.insert_axes(self.positions(self.of(x)[axis]), range(1, len(x.shape) - axis))

    def reshape_source(self, x: Tensor) -> Tensor:
        """The tensor that `x` is a reshape of, or else `x`."""
        while x.op in (reshape, expand_dims) or (x.op is with_sizes and x.attrs["op"] == reshape.name):
            x = x.inputs[0]
        return x

    def reshape(self, x: Tensor, sizes: Sequence[Dim]) -> Tensor:
        x, shape = self.reshape_source(x), tuple(map(value_of, sizes))
        if x.op is constant and not self.any_free(sizes):
            return self.graph.constant(x.attrs["value"].reshape(tuple(map(self.settled, sizes))))
        if x.shape == shape and tuple(sizes) == self.of(x):
            return x
        if self.any_free(sizes) or (x.shape == shape and not self.is_free(x)):
            return self.apply("reshape", x, shape=sizes)
        y = reshape(x, shape=shape)  # It refuses another number of values, so the sizes need no guard yet.
        self._sizes[y] = tuple(sizes)
        return y

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        if list(axes) == sorted(axes):
            return x
        is_constant = x.op is constant  # and so still recognized as weights afterwards
        return self.graph.constant(x.attrs["value"].transpose(axes)) if is_constant else transpose(x, axes=tuple(axes))

    def insert_axes(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Add axes of size 1, at these rising positions of the result."""
        if not axes:
            return x
        y = expand_dims(x, axes=tuple(axes))
        return y if self.is_free(x) else self.reshape(x, self.of(y))

    def drop_axes(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Remove axes of size 1."""
        if any(x.shape[axis] != 1 for axis in axes):
            raise ValueError(f"it removes the axes {list(axes)} of a sample of {x.shape}, which are not of size 1")
        if not axes:
            return x
        for axis in axes:
            self.concrete(self.of(x)[axis])
        if self.reshape_source(x) is not x or not self.is_free(x):
            return self.reshape(x, [size for axis, size in enumerate(self.of(x)) if axis not in axes])
        return index(x, items=tuple(0 if axis in axes else _WHOLE_AXIS for axis in range(max(axes) + 1)))

    def broadcast(self, x: Tensor, sizes: Sequence[Dim], batched: bool) -> Tensor:
        if (x.batched or not batched) and x.shape == tuple(map(value_of, sizes)) and self.of(x) == tuple(sizes):
            return x
        return self.apply("broadcast", x, shape=sizes, batched=batched or x.batched)

    def batched(self, x: Tensor) -> Tensor:
        """`x`, repeated for each sample if it is the same for all."""
        return x if x.batched else self.broadcast(x, self.of(x), batched=True)

    def index(self, x: Tensor, items: dict[int, Any]) -> Tensor:
        """Index some axes, each by a position or by a (start, stop, step)."""
        return self.apply("index", x, items=[items.get(axis, _WHOLE_AXIS) for axis in range(len(x.shape))])

    def check_inputs(self) -> None:
        """Have the model refuse the sizes at which it would differ from the file, and take all that the file does."""
        graph = self.graph
        if graph.fixed_size:
            self._pinned |= self._free
        if not self._free:
            graph.fixed_size |= bool(self._pinned)
            return
        guards = list(self._guards)
        for x in graph.inputs:
            sizes, checked = self._sizes[x], x
            if not self.any_free(sizes):  # A state, say. Declaring its shape lets an export leave the others open.
                self._pinned |= leaves_of(sizes)
            shape = tuple(None if isinstance(n, Size) and n not in self._pinned else value_of(n) for n in sizes)
            if self.any_free(sizes[:1]) or not self._pinned.isdisjoint(sizes):
                checked = expect_shape(x, shape=shape)
            if own := [guard for guard in guards if not guard.leaves.isdisjoint(sizes)]:
                checked = self.apply("require", checked, actual=own, expected=[guard.value for guard in own])
            graph.checked_inputs[x] = checked
