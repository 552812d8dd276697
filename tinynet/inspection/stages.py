"""The top level of a network as a list of stages, which summaries, drawings and profiles all show."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from tinynet._util.names import unique_name
from tinynet.ir.tensor import Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.network import Network, call_inputs
from tinynet.layers.tracing import layer_output
from tinynet.ops.scan import scan_final, scan_loop, scan_sequence, stepwise_among
from tinynet.passes.loops import CellGraph
from tinynet.serialization.traced_layer import class_name


@dataclass
class ModelStage:
    """One call of a layer, or one op that is applied between layers."""

    name: str  # unique in its network
    layer: Layer | None  # None for an op
    inputs: list[Tensor]  # only the batched ones
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def variables(self) -> list[Variable]:
        """The variables that the stage reads, and any others that its layer owns."""
        found = [node for node in topological(self.outputs, set(self.inputs)) if isinstance(node, Variable)]
        return list(dict.fromkeys([*found, *(self.layer.variables.values() if self.layer else ())]))

    @property
    def kind(self) -> str:
        """The layer's class name, or "op", followed by "int8" if it is quantized."""
        name = class_name(self.layer) if self.layer else "op"
        int8 = any(variable.dtype == "int8" for variable in self.variables)
        return f"{name} int8" if int8 else name


def _sources(node: Tensor, stepwise: Container[Tensor]) -> Sequence[Tensor]:
    """What a stage reads. For a result of a scan, that is what the scan reads from outside its cell."""
    if node.op not in (scan_sequence, scan_final):
        return call_inputs(node)
    loop, *values = node.inputs
    return list(dict.fromkeys([loop.inputs[0], *CellGraph(loop, values, stepwise).operands]))


def stages(network: Network) -> list[ModelStage]:
    """List a network's stages in the order of computation, without looking into nested models."""
    found: dict[object, ModelStage] = {}
    names = set(input_names(network).values())
    stepwise = stepwise_among(topological(network.outputs))  # a cell's ops and layers are part of their scan's stages
    for node in network.nodes:
        if not node.batched or node.dtype != "float32" or node in stepwise or node.op is scan_loop:
            continue
        call = node.attrs["call"] if node.op is layer_output else None
        if (call or node) not in found:
            name = unique_name(call.layer.label if call else node.op.name, names)
            names.add(name)
            # A `quantize` is no stage of its own, so an int8 op is shown as reading that op's input.
            inputs = [x if x.dtype == "float32" else x.inputs[0] for x in _sources(node, stepwise) if x.batched]
            found[call or node] = ModelStage(name, call and call.layer, inputs)
        found[call or node].outputs.append(node)
    return list(found.values())


def input_names(network: Network) -> dict[Tensor, str]:
    """Name the inputs "input", or "input_1" and so on. Exported files use the same names."""
    numbered = len(network.inputs) > 1
    return {x: f"input_{number}" if numbered else "input" for number, x in enumerate(network.inputs, 1)}


def output_names(found: Sequence[ModelStage]) -> dict[Tensor, str]:
    """Name each stage's output after the stage, or `name[position]` if it has several."""
    return {
        y: stage.name if y.attrs.get("position") is None else f"{stage.name}[{y.attrs['position']}]"
        for stage in found
        for y in stage.outputs
    }


def format_shapes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(str(x.shape) for x in tensors)
