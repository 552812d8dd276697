"""Copying a model for inference while changing its linear ops and batch norms, layer for layer."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from tinynet.inference.interface import Model, as_layer
from tinynet.inspection.text import unique
from tinynet.ir.tensor import Tensor
from tinynet.ir.variable import Variable
from tinynet.layers.base import Call, Layer
from tinynet.layers.network import Network
from tinynet.ops.modes import by_mode
from tinynet.ops.normalization import batch_norm_inference
from tinynet.quantization.linear import LINEAR
from tinynet.serialization.serialize import is_model
from tinynet.serialization.traced_layer import (
    LayerTrace,
    Specs,
    TracedLayer,
    class_name,
    placeholders,
    specs_of,
    trace_layer,
    trace_of,
)
from tinynet.serialization.values import is_built_in

Path = tuple[str, ...]  # the names of the layers around an op, outermost first


def _changeable(node: Tensor) -> bool:
    return node.op in LINEAR or node.op is batch_norm_inference


def rebuild(model: Model, change: Callable[[Tensor, Path], Tensor], keep: Callable[[Any], Any] = lambda x: x) -> Model:
    """A model with `change` applied to each linear op and batch norm, and `keep` to variables and other layers.

    Each call of a layer that holds one becomes a layer of its own, as two calls need not change alike.
    """

    def copied(layer: Layer, specs: Specs, path: Path, training: bool) -> Layer:
        if is_built_in(layer) and not any(map(_changeable, trace_layer(layer, specs).nodes)):
            return cast(Layer, keep(layer))
        inputs = placeholders(specs)
        chain: list[Layer] = []

        def layer_for(call: Call, sources: Sequence[Tensor]) -> Layer:
            mode = training if call.training is None else call.training
            chain.append(copied(call.layer, specs_of(sources), (*path, call.layer.label), mode))
            return chain[-1]

        def visit(node: Tensor) -> Tensor:
            if isinstance(node, Variable):
                return cast(Tensor, keep(node))
            if node.op is by_mode:
                return node.inputs[not training]
            return change(node, path) if _changeable(node) else node

        nested = layer if isinstance(layer, Model) and is_model(layer) else None
        network, any_size = (nested.network, True) if nested else trace_of(layer, specs)
        values = network.replay(inputs, layer_for, visit)
        outputs = values[network.outputs[0]] if network.single_output else [values[y] for y in network.outputs]
        if nested:
            options = {"backend": model.backend, "seed": nested.seed, "name": layer.name}
            if nested.is_chain:
                return as_layer(model.constructors.sequential(chain, specs[0].shape, **options))
            return as_layer(model.constructors.graph(inputs, outputs, **options))
        network = Network(inputs, outputs)
        result = TracedLayer(class_name(layer), [LayerTrace(network, any_size)], name=layer.name)
        for node in network.nodes:
            if isinstance(node, Variable):
                result.variables[unique(node.name, result.variables)] = node
        return result

    return cast(Model, copied(as_layer(model), specs_of(model.inputs), (), False))
