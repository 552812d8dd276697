"""Copying a model for inference, layer by layer, while replacing its linear ops and batch norms."""

from collections.abc import Callable, Sequence
from typing import Any, cast

from tinynet._util.names import unique_name
from tinynet.inference.interface import Model, as_layer, is_model
from tinynet.ir.tensor import Tensor
from tinynet.ir.variable import Variable
from tinynet.layers.base import Call, Layer
from tinynet.layers.network import Network
from tinynet.ops.modes import by_mode
from tinynet.ops.normalization import batch_norm_inference
from tinynet.quantization.linear import LINEAR
from tinynet.serialization.serialize import is_plain_model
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

LayerPath = tuple[str, ...]  # the names of the layers around an op, outermost first


def _is_linear_or_norm(node: Tensor) -> bool:
    return node.op in LINEAR or node.op is batch_norm_inference


def copy_model(
    model: Model, change: Callable[[Tensor, LayerPath], Tensor], keep: Callable[[Any], Any] = lambda x: x
) -> Model:
    """Copy a model, applying `change` to each linear op and batch norm, and `keep` to variables and other layers.

    Each call of a layer that holds such an op becomes a separate layer, since two calls may be quantized
    differently.
    """

    def copy_layer(layer: Layer, specs: Specs, path: LayerPath, training: bool) -> Layer:
        if is_built_in(layer) and not any(map(_is_linear_or_norm, trace_layer(layer, specs).nodes)):
            return cast(Layer, keep(layer))
        inputs = placeholders(specs)
        chain: list[Layer] = []

        def layer_for(call: Call, sources: Sequence[Tensor]) -> Layer:
            mode = training if call.training is None else call.training
            chain.append(copy_layer(call.layer, specs_of(sources), (*path, call.layer.label), mode))
            return chain[-1]

        def visit(node: Tensor) -> Tensor:
            if isinstance(node, Variable):
                return cast(Tensor, keep(node))
            if node.op is by_mode:
                return node.inputs[not training]
            return change(node, path) if _is_linear_or_norm(node) else node

        nested = layer if is_model(layer) and is_plain_model(layer) else None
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
                result.variables[unique_name(node.name, result.variables)] = node
        return result

    return cast(Model, copy_layer(as_layer(model), specs_of(model.inputs), (), False))
