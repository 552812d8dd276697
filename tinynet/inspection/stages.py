"""A network read one level deep: each call of a layer, and each op between layers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tinynet.inspection.text import unique
from tinynet.ir.tensor import Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.network import Network, call_inputs
from tinynet.layers.tracing import layer_output
from tinynet.serialization.traced_layer import class_name


@dataclass
class Stage:
    name: str  # unique in its network
    layer: Layer | None  # None for an op
    inputs: list[Tensor]  # those that have a value for each sample
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def variables(self) -> list[Variable]:
        found = [node for node in topological(self.outputs, set(self.inputs)) if isinstance(node, Variable)]
        return list(dict.fromkeys([*found, *(self.layer.variables.values() if self.layer else ())]))

    @property
    def kind(self) -> str:
        int8 = any(variable.dtype == "int8" for variable in self.variables)
        return (class_name(self.layer) if self.layer else "op") + " int8" * int8


def stages(network: Network) -> list[Stage]:
    found: dict[object, Stage] = {}
    names = set(input_names(network).values())
    for node in network.nodes:
        if not node.batched or node.dtype != "float32":
            continue
        call = node.attrs["call"] if node.op is layer_output else None
        if (call or node) not in found:
            name = unique(call.layer.label if call else node.op.name, names)
            names.add(name)
            inputs = [x if x.dtype == "float32" else x.inputs[0] for x in call_inputs(node) if x.batched]
            found[call or node] = Stage(name, call and call.layer, inputs)
        found[call or node].outputs.append(node)
    return list(found.values())


def input_names(network: Network) -> dict[Tensor, str]:
    several = len(network.inputs) > 1
    return {x: f"input_{number}" if several else "input" for number, x in enumerate(network.inputs, 1)}


def output_names(found: Sequence[Stage]) -> dict[Tensor, str]:
    """A stage's name for its output, or `name[position]` for each of several."""
    return {
        y: stage.name if y.attrs.get("position") is None else f"{stage.name}[{y.attrs['position']}]"
        for stage in found
        for y in stage.outputs
    }


def shapes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(str(x.shape) for x in tensors)
