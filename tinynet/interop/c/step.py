"""`Step`, through which a kernel reads its operands and stores its results, and `Storage`, which the steps share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tinynet.backends.reference import evaluate
from tinynet.interop.c.function import Function
from tinynet.interop.c.grouping import Group
from tinynet.interop.c.memory import Buffer, Constants, Operand, channels_last
from tinynet.interop.c.prepare import result
from tinynet.interop.c.scalar_math import EXPRESSIONS
from tinynet.interop.c.syntax import C_TYPES, Index
from tinynet.ir.printing import format_geometry
from tinynet.ir.tensor import Array, Shape, Tensor, topological
from tinynet.ops.reductions import REDUCTIONS, reduce_max

_LONGEST_PLAIN_SUM = 4096  # Longer sums are compensated, since the rounding error of a plain one grows with its length.
_VECTOR_LANES = 16
_FEWEST_CHANNELS_TO_REORDER = 8  # With fewer, loops over the channels gain too little from being contiguous.


class Repetition(NamedTuple):
    """The positions of the calls that form a loop's body, and how that runs."""

    calls: range
    steps: int
    reverse: bool


class Storage:
    """Where each tensor is, and the functions that have been written so far, in the order of their calls."""

    def __init__(self, outputs: Sequence[Buffer], layer_names: Mapping[Tensor, str]) -> None:
        self.outputs = outputs
        self.operands: dict[Tensor, Operand] = {}  # of the tensors that are computed at run time
        self.constants = Constants()
        self.functions: list[Function] = []
        self.repetitions: list[Repetition] = []
        self._layer_names = layer_names
        self._constant_operands: dict[Tensor, Operand] = {}

    def value(self, x: Tensor) -> Array:
        """Compute a tensor that depends on no input."""
        return evaluate([x])[0].reshape(x.shape)

    def origin(self, x: Tensor) -> str:
        """The names of the layers whose variables a constant comes from."""
        return ", ".join(dict.fromkeys(self._layer_names[v] for v in topological([x]) if v in self._layer_names))

    def operand(self, x: Tensor) -> Operand:
        """Where a tensor is. One that has not been written is a constant, and is stored now."""
        if x in self.operands:
            return self.operands[x]
        if x not in self._constant_operands:
            description = f"{self.origin(x)} {x.shape}".strip()
            self._constant_operands[x] = self.constants.operand(self.value(x), channels_last(len(x.shape)), description)
        return self._constant_operands[x]

    def copy(self, source: Operand, target: Operand, description: str) -> None:
        """Add a function that copies the values of one operand to another."""
        function = Function("copy", f"{description}: {source.shape}")
        function.writes(target.buffer, "y")
        with function.elements(target.shape, target.order, [source, target]) as index:
            function.add(f"{function.element(target, index)} = {function.load(source, index)};")
        self.functions.append(function)

    def reordered(self, source: Operand, order: Sequence[int]) -> Operand:
        """A copy of an operand with its axes in `order`. Bytes stay bytes."""
        copy = Operand.packed(Buffer(source.buffer.dtype, math.prod(source.shape)), source.shape, order)
        self.copy(replace(source, scale=None, zero=0), copy, "The same values with the axes in another order")
        return replace(copy, scale=source.scale, zero=source.zero)


class Step(Function):
    """The function of one group. A kernel loops over its node's result, and calls `store` once for each element."""

    def __init__(self, storage: Storage, group: Group) -> None:
        self.storage, self.group = storage, group
        members = set(group.nodes)
        self._epilogue_inputs = list(dict.fromkeys(x for n in group.epilogue for x in n.inputs if x not in members))
        first = group.nodes[0]
        super().__init__(first.op.name, self._describe())
        # The order of the result's axes in memory. It follows the operands, unless a kernel sets it before it stores.
        rank = len(group.shape)
        alike = [storage.operands[x] for n in group.nodes for x in n.inputs if x in storage.operands]
        largest = max((x for x in alike if len(x.shape) == rank), key=lambda x: math.prod(x.shape), default=None)
        self.order: Shape = largest.order if largest else tuple(range(rank))
        if group.root.op in REDUCTIONS:
            self._start_reduction()

    def _describe(self) -> str:
        first = self.group.nodes[0]
        geometry = first.attrs.get("geometry")
        text = format_geometry(geometry).strip("{}") if geometry else str(self.group.shape)
        has_weights = geometry and len(first.inputs) > 1 and self.is_constant(first.inputs[1])
        layer = self.storage.origin(first.inputs[1]) if has_weights else ""
        ops = ", ".join(dict.fromkeys(node.op.name for node in self.group.nodes if node.op is not result))
        return ": ".join(filter(None, [layer, text, ops]))

    def is_constant(self, x: Tensor) -> bool:
        """Whether an input of the group is known now."""
        return x not in self.storage.operands

    def operand(self, x: Tensor) -> Operand:
        """Where an input of the group is."""
        return self.storage.operand(x)

    def image(self, x: Tensor) -> Operand:
        """The input of a window op, with its channels adjacent if that pays. The result's will be adjacent too."""
        self.order = channels_last(len(self.group.shape))
        operand = self.operand(x)
        if operand.view.strides[0] != 1 and x.shape[0] >= _FEWEST_CHANNELS_TO_REORDER and not self.is_constant(x):
            operand = self.storage.operands[x] = self.storage.reordered(operand, channels_last(len(x.shape)))
        return operand

    def scratch(self, name: str, dtype: str, size: int) -> str:
        """Reserve workspace for as long as this function runs."""
        return self.writes(Buffer(dtype, size), name)

    def lookup(self, values: Sequence[int], position: str, description: str) -> str:
        """The expression for `values[position]`."""
        if len(set(values)) == 1:
            return str(values[0])
        return f"{self.name_of(self.storage.constants.add(np.array(values, np.int32), description))}[{position}]"

    @cached_property
    def _target_buffer(self) -> Buffer:
        root = self.group.root
        buffer = self.storage.outputs[root.attrs["position"]] if root.op is result else Buffer(root.dtype, root.size)
        self.writes(buffer, "y")
        return buffer

    @cached_property
    def target(self) -> Operand:
        """Where the group's result goes."""
        root = self.group.root
        return Operand.packed(self._target_buffer, root.shape, None if root.op is result else self.order)

    def store(self, index: Index, value: str) -> None:
        """Apply the epilogue to the producer's `value` at `index`, and write the result."""
        if self._is_deferred:
            self.add(f"{self.element(self.target, index)} = {value};")
        else:
            self._apply_epilogue(index, value)

    def complete(self) -> None:
        """Apply the epilogue in loops of its own, unless a kernel's loops have applied it."""
        if self.group.producer is None or self._is_deferred:
            operands = [*map(self.operand, self._epilogue_inputs), self.target]
            with self.elements(self.group.shape, self.order, operands) as index:
                self._apply_epilogue(index, self.element(self.target, index))

    @cached_property
    def _is_deferred(self) -> bool:
        """Whether the epilogue is a second pass over the result, because a loop over few channels wastes lanes."""
        group, root = self.group, self.group.root
        if group.producer is None or "geometry" not in group.producer.attrs or group.shape[0] >= _VECTOR_LANES:
            return False
        has_work = any(node.op is not result for node in group.epilogue)
        return has_work and root.dtype == "float32" and root.op not in REDUCTIONS

    def _apply_epilogue(self, index: Index, value: str) -> None:
        group = self.group
        names = {x: self.load(self.operand(x), index) for x in self._epilogue_inputs}
        for number, node in enumerate(group.nodes):
            if node.op in REDUCTIONS:
                self._reduce(index, names[node.inputs[0]])
                return
            if node is not group.producer:
                value = EXPRESSIONS[node.op](*(names[x] for x in node.inputs), **node.attrs)
            if node is not group.root:
                names[node] = self.let(C_TYPES[node.dtype], f"v{number}", value)
        self.add(f"{self.element(self.target, index)} = {value};")

    @property
    def _is_compensated(self) -> bool:
        root = self.group.root
        return root.op is not reduce_max and root.inputs[0].size > _LONGEST_PLAIN_SUM * root.size

    def _start_reduction(self) -> None:
        root = self.group.root
        with self.loop("n", root.size) as n:
            self.add(f"{self.name_of(self._target_buffer)}[{n}] = {'-INFINITY' if root.op is reduce_max else '0.0f'};")
            if self._is_compensated:
                self.add(f"{self.scratch('errors', 'float32', root.size)}[{n}] = 0.0f;")

    def _reduce(self, index: Index, value: str) -> None:
        total = self.element(self.target, index)
        if self.group.root.op is reduce_max:
            self.add(f"{total} = $max({total}, {value});")
        elif self._is_compensated:  # Kahan's summation
            error = f"errors[{self.target.position(index)}]"
            term = self.let("float", "term", f"{value} - {error}")
            new_total = self.let("float", "total", f"{total} + {term}")
            self.add(f"{error} = ({new_total} - {total}) - {term};", f"{total} = {new_total};")
        else:
            self.add(f"{total} += {value};")
