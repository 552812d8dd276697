"""The export rule for `ops.scan`, whose cell becomes the body of ONNX's Scan."""

from collections.abc import Sequence
from typing import Any

from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.onnx.writer import OnnxWriter, needed_nodes
from tinynet.ir.rewrite import substitute
from tinynet.ir.tensor import Op, Spec, Tensor, topological
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.scan import scan_final, scan_sequence, scan_step, stepwise_among
from tinynet.passes.loops import CellGraph


def _written_for_each_sample(writer: OnnxWriter, x: Tensor) -> str:
    return writer.written(broadcast_like(x, Spec(x.shape, True)))


def _body(writer: OnnxWriter, cell: CellGraph, steps: Sequence[Tensor]) -> Any:
    """Write the cell as a graph from the states and `steps` to its outputs. It reads all else from outside."""
    inputs = {}
    for x in (*cell.states, *steps):
        inputs[x] = writer.alias(writer.unique_name(f"{writer.label}.step"), x)
        if x.inputs[0] in writer.open_sized and len(x.shape) > 1:
            writer.require_fixed_size(x.inputs[0])
    inner = dict(zip(cell.computed, substitute(cell.computed, inputs | {x: x for x in cell.captured}), strict=True))
    writer.labels |= {new: writer.labels[old] for old, new in inner.items() if old in writer.labels}
    outputs = [(inner | inputs).get(y, y) for y in cell.outputs]
    with writer.subgraph(outputs) as nodes:
        # Each output of a body must be the output of a node of its own.
        names = [writer.emit("Identity", _written_for_each_sample(writer, y)) for y in outputs]

    def described(name: str, x: Tensor) -> Any:
        return writer.onnx.helper.make_tensor_value_info(name, writer.type_code("float32"), ["batch", *x.shape])

    return writer.onnx.helper.make_graph(
        needed_nodes(nodes, names)[0],
        writer.unique_name(f"{writer.label}.cell"),
        [described(writer.names[x], x) for x in inputs.values()],
        list(map(described, names, outputs)),
    )


def _emit_scan(writer: OnnxWriter, loop: Tensor, values: Sequence[Tensor]) -> list[str]:
    """Write a loop, and return the names of its final states and of the sequences of `values`."""
    cell = CellGraph(loop, values, stepwise_among(topological([loop, *values])))
    steps = cell.steps or [scan_step(loop.inputs[0])]  # Scan counts its steps by an input.
    writer.write(*cell.captured)
    writer.require_fixed_size(*cell.captured, *(x.inputs[0] for x in cell.states))
    operands = [_written_for_each_sample(writer, x.inputs[0]) for x in (*cell.states, *steps)]
    label, reverse = writer.label, int(loop.attrs["reverse"])
    attributes = {
        "body": _body(writer, cell, steps),
        "num_scan_inputs": len(steps),
        "scan_input_axes": [len(x.shape) + 1 for x in steps],
        "scan_input_directions": [reverse] * len(steps),
    }
    if values:
        attributes["scan_output_axes"] = [len(y.shape) + 1 for y in values]
        attributes["scan_output_directions"] = [reverse] * len(values)
    writer.label = label
    return [writer.emit("Scan", *operands, **attributes), *writer.more_outputs(len(cell.outputs) - 1)]


def _scan_result(writer: OnnxWriter, node: Tensor) -> str:
    """All the results of a loop come from one Scan node, which the first of them writes."""
    loop, *value = node.inputs
    states = loop.attrs["states"]
    values = list(loop.inputs[1 + 2 * states :])
    results = writer.once(loop, lambda: _emit_scan(writer, loop, values))
    if node.op is scan_final:
        return results[int(node.attrs["index"])]
    if loop.inputs[0] in writer.open_sized:
        if len(node.shape) != 2:  # Only the axes after the first can be open, and then all of them are.
            writer.require_fixed_size(loop.inputs[0])
        writer.open_sized.add(node)
    position = next((n for n, y in enumerate(values) if y is value[0]), None)
    # A gradient may read a value that the cell does not return.
    return _emit_scan(writer, loop, value)[-1] if position is None else results[states + position]


RULES: dict[Op[...], ExportRule] = dict.fromkeys((scan_final, scan_sequence), _scan_result)
