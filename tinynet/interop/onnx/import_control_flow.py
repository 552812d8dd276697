"""Import rules for If, whose branches are inlined, and for Loop and Scan, which are unrolled."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinynet.interop.onnx.graph_reader import ordered_nodes, read_initializers, read_nodes
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.values import Computed, Entry, KnownArray, Value, make_constant
from tinynet.ops.pointwise import where


def _read_subgraph(node: NodeReader, graph: Any, inputs: Sequence[Entry] = ()) -> list[Entry]:
    """Read a graph that may also use the values around the node, and return its outputs."""
    if len(inputs) != len(graph.input):
        raise ValueError(f"its subgraph takes {len(graph.input)} inputs, not {len(inputs)}")
    node.graph.charge(graph.ByteSize(), edges=1)  # A loop parses its constants and walks its nodes again at each step.
    given = {info.name: value for info, value in zip(graph.input, inputs, strict=True)}
    values = ChainMap(read_initializers(node.context.file, graph) | given, node.scope.values)
    read_nodes(node.context, node.scope._replace(values=values, depth=node.scope.depth + 1), ordered_nodes(graph.node))
    return [values[info.name] for info in graph.output]


def _either(node: NodeReader, condition: Computed, first: Entry, second: Entry) -> Computed:
    if not (isinstance(first, Computed | KnownArray) and isinstance(second, Computed | KnownArray)):
        raise ValueError("its branches must give tensors, since its condition depends on the model's inputs")
    layouts, a, b = node.layouts, node.as_computed(first), node.as_computed(second)
    if layouts.shape(a) != layouts.shape(b):
        raise ValueError(f"its branches give different shapes: {layouts.shape(a)} and {layouts.shape(b)}")
    return layouts.pointwise(lambda a, b, condition: where(condition, a, b), a, b, condition)


@rule("If")
def _if(node: NodeReader) -> tuple[Result, ...]:
    """A known condition chooses its branch while loading. Otherwise both are computed, and each sample takes one."""
    then_branch, else_branch = node.attribute("then_branch"), node.attribute("else_branch")
    if node.is_known(0):
        (condition,) = node.numbers(0)
        return tuple(_read_subgraph(node, then_branch if condition else else_branch))
    is_true = node.layouts.reshape(node.computed(), ())
    pairs = zip(*(_read_subgraph(node, branch) for branch in (then_branch, else_branch)), strict=True)
    return tuple(_either(node, is_true, *pair) for pair in pairs)


def _stacked(node: NodeReader, items: Sequence[Entry], axis: int) -> Value:
    if not items:
        raise ValueError("it has no steps")
    return node.call("Concat", *(node.call("Unsqueeze", item, make_constant([axis])) for item in items), axis=axis)


def _goes_on(node: NodeReader, condition: Entry) -> bool:
    if not isinstance(condition, KnownArray):
        raise ValueError("the number of its steps depends on the model's inputs")
    return bool(node.sizes.concrete(condition.objects.item()))


@rule("Loop")
def _loop(node: NodeReader) -> tuple[Result, ...]:
    body, (limit,) = node.attribute("body"), node.numbers(0, default=[np.inf])
    condition: Entry = node.value(1) if node.has(1) else make_constant(True)
    states, steps = node.inputs[2:], list[list[Entry]]()
    while len(steps) < limit and (not node.has(1) or _goes_on(node, condition)):
        condition, *results = _read_subgraph(node, body, [make_constant(np.int64(len(steps))), condition, *states])
        states = results[: len(states)]
        steps.append(results[len(states) :])
    return *states, *(_stacked(node, column, 0) for column in zip(*steps, strict=True))


@rule("Scan")
def _scan(node: NodeReader) -> tuple[Result, ...]:
    body, count = node.attribute("body"), node.attribute("num_scan_inputs")
    if node.opset < 9 or not 0 < count <= len(node.inputs):
        raise ValueError("it needs opset 9 or later, and at least one input to scan")
    states, positions = node.inputs[:-count], range(len(node.inputs))[-count:]
    outputs = len(body.output) - len(states)
    input_axes, input_reversals, output_axes, output_reversals = (
        node.attribute(f"scan_{side}_{what}", [0] * number)
        for side, number in (("input", count), ("output", outputs))
        for what in ("axes", "directions")
    )
    scanned = list(zip(positions, input_axes, input_reversals, strict=True))
    (length,) = {node.sizes.concrete(node.dims(position)[axis]) for position, axis, _ in scanned}
    steps = []
    for step in range(length):
        cells = [
            node.call("Gather", node.value(position), make_constant(-1 - step if reverse else step), axis=axis)
            for position, axis, reverse in scanned
        ]
        results = _read_subgraph(node, body, [*states, *cells])
        states = results[: len(states)]
        steps.append(results[len(states) :])
    columns = zip(zip(*steps, strict=True), output_axes, output_reversals, strict=True)
    return *states, *(_stacked(node, column[:: -1 if reverse else 1], axis) for column, axis, reverse in columns)
