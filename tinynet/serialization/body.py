"""The body of the file format: a network's topology as a list of numbered nodes.

Inputs and then nodes are numbered from 0. A reference is such a number, or `[number, position]` for one of the several
results of a layer call. Model files and pickles share this form and differ in how they name layers and variables, so
those parts are left to the caller.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tinynet._util.checks import check_bool
from tinynet.ir.tensor import Tensor
from tinynet.layers.base import Call, Layer
from tinynet.layers.network import Network, call_inputs
from tinynet.layers.tracing import as_tensors, layer_output
from tinynet.serialization.limits import earlier

Entry: TypeAlias = Mapping[str, Any]  # a layer, a variable, a body or a node, in the form that docs/files.md describes


def write_body(
    network: Network,
    nodes: Sequence[Tensor],
    write_layer: Callable[[Layer], Any],
    write_node: Callable[[Tensor, list[Any]], Entry],
) -> dict[str, Any]:
    """Return the body of `network`, whose `nodes` are given in any topological order.

    `write_layer` gives the value that stands for a called layer. `write_node` gives the entry of any node other than a
    layer call, from the node and the references to its inputs.
    """
    references: dict[Tensor, Any] = {x: number for number, x in enumerate(network.inputs)}
    call_numbers: dict[Call, int] = {}
    entries: list[Entry] = []
    for node in nodes:
        number = len(network.inputs) + len(entries)
        inputs = [references[x] for x in call_inputs(node)]
        if node.op is not layer_output:
            references[node] = number
            entries.append(write_node(node, inputs))
            continue
        call, position = node.attrs["call"], node.attrs["position"]
        if call not in call_numbers:  # all results of one call share an entry
            call_numbers[call] = number
            entries.append({"layer": write_layer(call.layer), "inputs": inputs, "training": call.training})
        references[node] = call_numbers[call] if position is None else [call_numbers[call], position]
    call_order = [call_numbers[call] for call in sorted(call_numbers, key=lambda call: call.number)]
    body: dict[str, Any] = {} if call_order == sorted(call_order) else {"call_order": call_order}
    return body | {
        "inputs": [{"sample": x.shape, "batched": x.batched} for x in network.inputs],
        "nodes": entries,
        "outputs": [references[y] for y in network.outputs],
        "single": network.single_output,
    }


def read_body(
    body: Entry, inputs: Sequence[Tensor], read_node: Callable[[Entry, list[Tensor]], Any]
) -> Tensor | list[Tensor]:
    """Apply a body to `inputs` and return its output or outputs. `read_node` applies one node to its input tensors."""
    values: list[Any] = list(inputs)
    for node in body["nodes"]:
        values.append(read_node(node, _resolve(values, node.get("inputs", ()))))
    for number in body.get("call_order", ()):
        result = as_tensors(earlier(values, number, "node"), "what call_order refers to")[0]
        if result.op is not layer_output:
            raise ValueError(f"call_order lists node {number}, which calls no layer")
        result.attrs["call"].make_latest()
    outputs = _resolve(values, body["outputs"])
    return outputs[0] if check_bool(body["single"], "single") else outputs


def _resolve(values: Sequence[Any], references: Sequence[Any]) -> list[Tensor]:
    found = []
    for reference in references:
        if type(reference) is list:
            found.append(earlier(earlier(values, reference[0], "node"), reference[1], "output"))
        else:
            found.append(earlier(values, reference, "node"))
    return list(as_tensors(found, "what a node refers to")) if found else []
