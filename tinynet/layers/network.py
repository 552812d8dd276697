"""The topology of a model, or of a traced layer: the layer calls and ops between some inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any, final

from tinynet.ir.tensor import Tensor, input_, topological
from tinynet.ir.variable import Variable
from tinynet.layers.base import Call, Layer
from tinynet.layers.tracing import as_tensors, layer_output


def call_inputs(node: Tensor) -> Sequence[Tensor]:
    """Return a node's inputs, treating each call of a layer as a single node."""
    return node.attrs["call"].inputs if node.op is layer_output else node.inputs


def name_layers(layers: Sequence[Layer]) -> None:
    """Give each unnamed layer a unique name made of its kind and its position."""
    taken = {layer.name for layer in layers}
    for position, layer in enumerate(layers, 1):
        while layer.name is None:
            if f"{layer.kind}_{position}" not in taken:
                layer.name = f"{layer.kind}_{position}"
                taken.add(layer.name)
            position += len(layers)  # past every other layer's position, so that those keep their own numbers


@final
class Network(Layer):
    """The layer calls and ops between some inputs and outputs. Calling it applies them to new inputs.

    `nodes` lists them in topological order, with each call of a layer as one node; `layers` lists each layer once.
    """

    def __init__(
        self, inputs: Tensor | Sequence[Tensor], outputs: Tensor | Sequence[Tensor], *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.inputs, self.outputs = as_tensors(inputs, "a graph's inputs"), as_tensors(outputs, "a graph's outputs")
        self.single_output = isinstance(outputs, Tensor)
        if any(x.op is not input_ for x in self.inputs) or len(set(self.inputs)) != len(self.inputs):
            raise ValueError("a graph's inputs must be distinct tensors made by tn.Input")
        self.nodes = topological(self.outputs, set(self.inputs), call_inputs)
        if any(node.op is input_ for node in self.nodes):
            raise ValueError("the outputs depend on an Input that is not among the graph's inputs; list it too")
        self.layers: tuple[Any, ...] = tuple(
            dict.fromkeys(node.attrs["call"].layer for node in self.nodes if node.op is layer_output)
        )
        name_layers(self.layers)
        self.built_for = tuple(x.shape for x in self.inputs)

    def check_inputs(self, *inputs: Tensor) -> None:
        if len(inputs) != len(self.inputs):
            raise ValueError(f"it takes {len(self.inputs)} inputs, not {len(inputs)}")

    def in_call_order(self) -> list[Tensor]:
        """Return `nodes` with layer calls in the order they were made, in which a shared batch norm is updated."""
        calls = sorted((n for n in self.nodes if n.op is layer_output), key=lambda node: node.attrs["call"].number)
        return topological([*calls, *self.outputs], set(self.inputs), call_inputs)

    def replay(
        self,
        inputs: Sequence[Tensor],
        layer_for: Callable[[Call, list[Tensor]], Layer] = lambda call, inputs: call.layer,
        visit: Callable[[Tensor], Tensor] = lambda node: node,
    ) -> dict[Tensor, Tensor]:
        """Apply the network to new inputs, and return the new tensor for each of its inputs and nodes.

        `layer_for` may substitute another layer in a call, and `visit` another tensor for an op.
        """
        values = dict(zip(self.inputs, inputs, strict=True))
        results: dict[Call, Any] = {}
        for node in self.in_call_order():
            sources = [values[x] for x in call_inputs(node)]
            if node.op is not layer_output:
                values[node] = visit(node.with_inputs(sources))
                continue
            call: Call = node.attrs["call"]
            if call not in results:
                results[call] = layer_for(call, sources)(*sources, training=call.training)
            position = node.attrs["position"]
            values[node] = results[call] if position is None else results[call][position]
        return values

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        values = self.replay(inputs)
        return values[self.outputs[0]] if self.single_output else tuple(values[y] for y in self.outputs)


def layers_in(outputs: Sequence[Tensor]) -> list[Layer]:
    """Return every layer that takes part in `outputs`, nested ones included."""
    return list(dict.fromkeys(n.attrs["call"].layer for n in topological(outputs) if n.op is layer_output))


def user_layers_in(outputs: Sequence[Tensor]) -> list[Layer]:
    """Return the layers behind `outputs` whose `forward` or `activation` is not tinynet's own."""
    return [
        layer
        for layer in layers_in(outputs)
        if not str(type(layer).forward.__module__).startswith("tinynet.") or layer._has_activation_function()
    ]


def variables_in(outputs: Sequence[Tensor]) -> list[Variable]:
    """Return every variable that `outputs` read or that belongs to one of their layers, in a fixed order."""
    owned = (variable for layer in layers_in(outputs) for variable in layer.variables.values())
    return list(dict.fromkeys([*owned, *(n for n in topological(outputs) if isinstance(n, Variable))]))
