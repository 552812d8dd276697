"""The formulas of a dense cell: a loop's body that has only dense layers and formulas, as every built-in cell has.

Each vector of such a body is a whole number of gates of `width` units, and each slice takes whole gates. So apart from
the dense layers, no unit needs another, and one thread can evaluate all the gates of one unit of one sample.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from tinynet.backends.vulkan.kernels.expressions import Evaluator
from tinynet.backends.vulkan.kernels.functions import FUNCTIONS
from tinynet.backends.vulkan.kernels.loop_body import LoopRun, at_step
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.indices import ZERO, Coordinates, Index, within
from tinynet.backends.vulkan.spirv.values import Value
from tinynet.ir.tensor import Tensor, scalar, topological
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.movement import concat, embed, extract, reshape
from tinynet.passes.loops import Body

_MAX_GATES = 8

Elements: TypeAlias = dict[tuple[Tensor, Coordinates], Value]  # one thread's, of some tensors
PartialSums: TypeAlias = Callable[[Coordinates], list[Value]]  # of a dense layer's output, without the bias


def is_dense_layer(node: Tensor, body: Body) -> bool:
    """Whether it is a dense layer, or its transpose, whose weights are the same for all samples and steps."""
    if node.op not in (gather, scatter):
        return False
    geometry, constants = node.attrs["geometry"], [x for x, axis in body.inputs if axis is None and not x.batched]
    plain = not geometry.axes and geometry.groups == 1 and geometry.table is None
    return plain and set(constants).issuperset(node.inputs[1:])


def gate_width(body: Body) -> int | None:
    """The most units of which every vector and every slice of the body is a multiple; None if it is no dense cell."""
    edges = []  # the sizes of vectors and the bounds of slices
    for node in topological([*body.graph[0][: body.states], *body.graph[1]]):
        if not node.inputs:
            if node.batched and len(node.shape) > 1:
                return None
            edges += [node.size] * (node.size > 1 and len(node.shape) == 1)
        elif len(node.shape) > 1 or node.dtype != "float32":
            return None
        elif node.op is concat or is_dense_layer(node, body):
            edges += [node.size, *(x.size for x in node.inputs if x.batched or node.op is concat)]
        elif node.op in (extract, embed) and all(cells.step == 1 for cells in node.attrs["ranges"]):
            edges += [node.size, *(edge for cells in node.attrs["ranges"] for edge in (cells.start, len(cells)))]
        elif node.op in FUNCTIONS or node.op is reshape:
            edges += [node.size] * (node.size > 1)
        else:
            return None
    width = math.gcd(*edges) or 1
    return width if max(edges, default=1) <= _MAX_GATES * width else None


def dense_depths(body: Body) -> dict[Tensor, int]:
    """For each tensor, the number of dense layers that it waits for, one after the other."""
    depths: dict[Tensor, int] = {}
    for node in topological(body.graph[1]):
        depths[node] = max(map(depths.__getitem__, node.inputs), default=0) + is_dense_layer(node, body)
    return depths


def _tree_sum(terms: Sequence[Value]) -> Value:
    half = len(terms) // 2
    return _tree_sum(terms[:half]) + _tree_sum(terms[half:]) if half else terms[0]


class _UnitEvaluator(Evaluator):
    """Evaluates formulas that end at the `leaves`."""

    def __init__(self, access: TensorAccess, leaves: Mapping[Tensor, Callable[[Coordinates], Value]]) -> None:
        super().__init__(access, (), {})
        self._leaves = leaves

    def value(self, node: Tensor, at: Coordinates) -> Value:
        return self._leaves[node](at) if node in self._leaves else super().value(node, at)


class Unit:
    """One thread's unit of one sample. `turn` counts the steps of the `run`."""

    def __init__(self, body: Body, width: int, outer: TensorAccess, run: LoopRun, sample: Index, unit: Index) -> None:
        self.body, self.width, self.outer, self.run, self.sample, self.unit = body, width, outer, run, sample, unit
        self.operands = dict(zip(body.graph[0], (*run.initial, *run.operands[body.states :]), strict=True))
        self.states, self.depths = body.graph[0][: body.states], dense_depths(body)
        self.vectors = [x for x in body.graph[0] if len(x.shape) < 2]  # the inputs that formulas can read
        self.time_axes = dict(body.inputs)

    def points(self, x: Tensor) -> list[Coordinates]:
        """The elements of a tensor that this thread evaluates. Every thread evaluates a tensor of one value."""
        sample = self.sample if x.batched else ZERO
        if x.size == 1:
            return [(sample, *[ZERO] * len(x.shape))]
        return [(sample, self.unit + first) for first in range(0, x.size, self.width)]

    def load(self, inputs: Iterable[Tensor], turn: Index) -> Elements:
        """From outside the loop, which for a state gives its initial value."""
        evaluator, time = Evaluator(self.outer, (), {}), self.run.time(turn)
        places = [(x, at) for x in inputs for at in self.points(x)]
        return {(x, at): evaluator.value(self.operands[x], at_step(at, self.time_axes[x], time)) for x, at in places}

    def store(self, y: Tensor, like: Tensor, items: Iterable[tuple[Coordinates, Value]]) -> None:
        """Stores this thread's elements of `like` in `y`, which lies outside the loop."""
        mask = within(self.unit, 1) if like.size == 1 else ()
        self.outer.store(y, [(at, value, mask) for at, value in items])

    def evaluator(self, inputs: Elements, dense: Mapping[Tensor, PartialSums]) -> Evaluator:
        """An evaluator for the body's formulas, given this thread's `inputs` and the sums of the `dense` layers."""

        def element(x: Tensor, at: Coordinates) -> Value:
            return inputs[x, at]

        def total(layer: Tensor, at: Coordinates) -> Value:
            return _tree_sum([*dense[layer](at), *(inputs[bias, (ZERO, at[1])] for bias in layer.inputs[2:])])

        leaves: dict[Tensor, Callable[[Coordinates], Value]] = {x: functools.partial(element, x) for x, _ in inputs}
        leaves |= {layer: functools.cache(functools.partial(total, layer)) for layer in dense}
        outer, numbers = self.outer, {x: value for x in self.depths if (value := scalar(x)) is not None}
        plan = PlanTensors(outer.batch, outer.plan.machine, outer.plan.options, mixed=False, numbers=numbers)
        return _UnitEvaluator(TensorAccess(outer.writer, plan, outer.batch), leaves)

    def store_sequences(self, evaluator: Evaluator, depth: int, turn: Index) -> None:
        """This step's part of the outputs that wait for so many dense layers."""
        for index, sequence in self.run.sequences.items():
            (y, axis), time = self.body.outputs[index], self.run.time(turn)
            if self.depths[y] == depth:
                self.store(sequence, y, [(at_step(at, axis, time), evaluator.value(y, at)) for at in self.points(y)])

    def next_states(self, evaluator: Evaluator) -> Elements:
        pairs = zip(self.states, self.body.graph[1], strict=False)
        return {(x, at): evaluator.value(y, at) for x, y in pairs for at in self.points(x)}

    def store_final_states(self, states: Elements) -> None:
        for x, final in zip(self.states, self.run.final, strict=True):
            if final is not None:
                self.store(final, x, [(at, states[x, at]) for at in self.points(x)])
