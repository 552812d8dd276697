"""A graph of layers and ops that is itself a layer."""

from collections.abc import Callable, Sequence
from typing import Any

from tinynet.ir.tensor import Tensor, input_, topological
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.tracing import Call, as_tensors, layer_output


def call_inputs(node: Tensor) -> Sequence[Tensor]:
    """A node's inputs when each call of a layer counts as one step."""
    return node.attrs["call"].inputs if node.op is layer_output else node.inputs


def name_layers(layers: Sequence[Layer]) -> None:
    """Name the unnamed by kind and position."""
    taken = {layer.name for layer in layers}
    for position, layer in enumerate(layers, 1):
        while layer.name is None:
            if f"{layer.kind}_{position}" not in taken:
                layer.name = f"{layer.kind}_{position}"
                taken.add(layer.name)
            position += len(layers)


class Network(Layer):
    """Whatever lies between some inputs and outputs. Calling it applies the same layers to new inputs."""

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

    def _check_change(self, name: str) -> None:
        if name == "layers":
            raise AttributeError("a model's layers are fixed; make a new model of them, and they keep their weights")

    def check_inputs(self, *inputs: Tensor) -> None:
        if len(inputs) != len(self.inputs):
            raise ValueError(f"it takes {len(self.inputs)} inputs, not {len(inputs)}")

    def in_call_order(self) -> list[Tensor]:
        """`nodes`, with the layers' calls in the order in which they were made, which a shared batch norm follows."""
        calls = sorted((n for n in self.nodes if n.op is layer_output), key=lambda node: node.attrs["call"].number)
        return topological([*calls, *self.outputs], set(self.inputs), call_inputs)

    def replay(
        self,
        inputs: Sequence[Tensor],
        layer_for: Callable[[Call, list[Tensor]], Layer] = lambda call, inputs: call.layer,
        visit: Callable[[Tensor], Tensor] = lambda node: node,
    ) -> dict[Tensor, Tensor]:
        """For each input and node, what it is with new inputs. The two functions may replace layers and ops."""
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

    def __getstate__(self) -> tuple[list[Tensor], dict[str, Any]]:
        # With every tensor listed after its inputs, pickle and deepcopy need not recurse along the whole graph.
        return topological(self.outputs, (), lambda node: (*call_inputs(node), *node.inputs)), vars(self)

    def __setstate__(self, state: tuple[list[Tensor], dict[str, Any]]) -> None:
        vars(self).update(state[1])


def layers_in(outputs: Sequence[Tensor]) -> list[Layer]:
    """Every layer that takes part in `outputs`, nested ones included."""
    return list(dict.fromkeys(n.attrs["call"].layer for n in topological(outputs) if n.op is layer_output))


def variables_in(outputs: Sequence[Tensor]) -> list[Variable]:
    """Every variable that `outputs` read or that belongs to one of their layers, in a fixed order."""
    owned = (variable for layer in layers_in(outputs) for variable in layer.variables.values())
    return list(dict.fromkeys([*owned, *(n for n in topological(outputs) if isinstance(n, Variable))]))
