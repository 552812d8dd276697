"""Recovering layers from an imported graph of ops, so that the model trains, draws and saves like any other."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model
from tinynet.inference.signature import Signature
from tinynet.interop.common.canonicalize import ACTIVATIONS, canonicalize, per_channel_values
from tinynet.interop.common.imported_graph import ImportedGraph, Int8Weights, call_layer
from tinynet.interop.common.int8_recovery import recover_int8
from tinynet.interop.common.untrusted import SamplesMixed, errors_located
from tinynet.ir.rewrite import Uses
from tinynet.ir.tensor import Array, Op, Tensor, constant, topological
from tinynet.ir.variable import Variable
from tinynet.layers.activation import Activation, ActivationLike, activate
from tinynet.layers.base import Layer
from tinynet.layers.catalog import BUILT_IN
from tinynet.layers.network import Network
from tinynet.layers.shaping import Reshape
from tinynet.layers.tracing import Input
from tinynet.ops import activations as act
from tinynet.ops import normalization as norm
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.movement import concat, reshape
from tinynet.ops.pointwise import add
from tinynet.ops.pooling import avg_pool, max_pool
from tinynet.ops.reductions import max_, mean
from tinynet.ops.upsampling import pixel_shuffle, upsample, upsample_linear
from tinynet.quantization.linear import int8_linear, variable_with_value
from tinynet.serialization.traced_layer import LayerTrace, TracedLayer

_LINEAR: dict[Op[...], str] = {dense: "Dense", conv: "Conv{}D", deconv: "Deconv{}D"}
# The layers whose settings are those of their op. "{}" is the number of spatial axes.
_LAYER_OF_OP: dict[Op[...], str] = {
    norm.batch_norm_inference: "BatchNorm",
    norm.group_norm: "GroupNorm",
    norm.layer_norm: "LayerNorm",
    norm.scale_shift: "ScaleShift",
    norm.local_response_norm: "LocalResponseNorm",
    act.prelu: "PReLU",
    max_pool: "MaxPool{}D",
    avg_pool: "AvgPool{}D",
    upsample: "Upsample{}D",
    upsample_linear: "Upsample{}D",
    pixel_shuffle: "PixelShuffle",
    concat: "Concat",
}
_DEFAULT_MOMENTUM = 0.1  # BatchNorm's own, for files that state none
# The multiples of a guessed size at which a model is tried. Twice the size is not enough, since a model may have a
# greatest length, or need its height to pool to 1.
_OTHER_SIZES = 2, 0.5, 0.75
_TAKES_ACTIVATION = {*_LINEAR, norm.batch_norm_inference, norm.group_norm, norm.layer_norm, add}


def _activation(node: Tensor) -> Activation | None:
    """Return the layer for an activation op, or None for any other op."""
    return Activation(node.op.name, **node.attrs) if node.op in ACTIVATIONS or node.op is act.softmax else None


def _int8_layer(node: Tensor, int8: Int8Weights, bias: Sequence[Array], activation: ActivationLike) -> Layer:
    """Build the layer that `quantize` would have made of a linear op with these int8 weights."""
    x, weight = Input(node.inputs[0].shape), variable_with_value("weight", int8.quantized, dtype="int8")
    linear, offset = node.with_inputs([x, *node.inputs[1:]]), bias[0] if bias else 0.0
    y = int8_linear(linear, weight, int8.weight_scale, int8.input_scale, offset, zero_point=int8.input_zero_point)
    network = Network(x, activate(y, activation))
    layer = TracedLayer(_LINEAR[node.op].format(len(x.shape) - 1), [LayerTrace(network, True)])
    layer.variables = {variable.name: variable for variable in network.nodes if isinstance(variable, Variable)}
    return layer


def _share_weights(layer: Layer, first: Layer) -> None:
    """Let a layer train the same variables as the first layer that read its weights, where their values agree.

    Exporters also merge arrays that merely start out equal, such as ones and zeros. Those stay apart.
    """
    equal = [
        name
        for name, variable in first.variables.items()
        if name in layer.variables and np.array_equal(variable.value, layer.variables[name].value)
    ]
    if "weight" in equal and np.ptp(first.variables["weight"].value):
        layer.variables.update({name: first.variables[name] for name in equal})


class _LayerRecovery:
    """Matches ops to built-in layers, fusing a bias and an activation into the layer before them."""

    def __init__(self, graph: ImportedGraph) -> None:
        nodes = topological(graph.outputs)
        canonical = dict(zip(nodes, canonicalize(recover_int8(graph, nodes)), strict=True))
        self.graph, self.outputs = graph, [canonical[y] for y in graph.outputs]
        self.names = {canonical[node]: graph.names[node] for node in reversed(nodes) if node in graph.names}
        self.uses = Uses(self.outputs)
        self.used_names: set[str] = set()
        self.calls: dict[tuple[Layer, tuple[Tensor, ...]], Any] = {}
        self.first_layer_by_weight: dict[str, Layer] = {}  # by the file's name for their weights

    def _layer_type(self, node: Tensor) -> tuple[str, dict[str, Any]] | None:
        """Return the class name and the arguments of the built-in layer for a node, if there is one."""
        op, x, settings = node.op, node.inputs[0], dict(node.attrs)
        if op is add:
            return ("Add", {}) if all(operand.spec == node.spec for operand in node.inputs) else None
        if op is reshape:
            return ("Flatten", {}) if len(node.shape) == 1 else ("Reshape", {"shape": node.shape})
        spatial_axes = (1, 2, 3)[: len(x.shape) - 1]
        if op in (mean, max_) and spatial_axes and settings["axis"] == spatial_axes and len(node.shape) == 1:
            return ("GlobalAvgPool{}D" if op is mean else "GlobalMaxPool{}D", {}) if node.batched else None
        if op is not concat and any(
            weight.op is not constant or weight in self.graph.fixed_weights for weight in node.inputs[1:]
        ):
            return None
        if op in _LINEAR:
            kernel = node.inputs[1].shape[2:]
            sizes = {"out_channels": node.shape[0], "kernel": kernel} if kernel else {"units": node.shape[0]}
            return _LINEAR[op], settings | sizes
        if op is norm.batch_norm_inference:
            settings["momentum"] = self.graph.momenta.get(node.inputs[1], _DEFAULT_MOMENTUM)
        elif op is act.prelu:
            settings["shared"] = node.inputs[1].size == 1
        elif op is upsample_linear:
            settings["mode"] = "linear" if len(x.shape) == 2 else "bilinear"
        unfit = op not in _LAYER_OF_OP or (op is norm.batch_norm_inference and len(x.shape) > 4)
        return None if unfit else (_LAYER_OF_OP[op], settings)

    def _fuse_bias(self, linear: Tensor) -> tuple[Array, Tensor] | None:
        """If a linear op's only consumer adds a constant for each channel, return that constant and the consumer."""
        consumer = self.uses.only_consumer(linear)
        if consumer is None or consumer.op is not add:
            return None
        other = consumer.inputs[1] if consumer.inputs[0] is linear else consumer.inputs[0]
        bias = per_channel_values(other, linear) if other.shape else None
        return None if bias is None else (bias, consumer)

    def _set_weights(self, layer: Layer, node: Tensor, weights: Sequence[Array]) -> None:
        """Build a layer's variables and fill them, tying them to an earlier layer that read the same array."""
        if weights:
            layer.build_for((node.inputs[0].shape,))
        for variable, value in zip(layer.variables.values(), weights, strict=True):
            variable.value = value
        if weights and (weight_name := self.graph.weight_names.get(node.inputs[1])):
            _share_weights(layer, self.first_layer_by_weight.setdefault(weight_name, layer))
        if node.op is norm.batch_norm_inference:
            *_, variance = weights
            if not np.all(variance + node.attrs["eps"] > 0):
                raise ValueError("a variance is negative")

    def _build_layer(self, node: Tensor) -> tuple[Layer | None, Tensor]:
        """Return the layer for a node, with its weights, and the last op that was fused into it."""
        if (found := self._layer_type(node)) is None:
            return _activation(node), node
        (class_name, settings), last = found, node
        weights = [] if node.op in (add, concat) else [weight.attrs["value"] for weight in node.inputs[1:]]
        if node.op in _LINEAR:
            if len(weights) == 1 and (fused := self._fuse_bias(node)):
                bias, last = fused
                weights.append(bias)
            settings["bias"] = len(weights) == 2
        consumer = self.uses.only_consumer(last) if node.op in _TAKES_ACTIVATION else None
        if consumer is not None and (activation := _activation(consumer)):
            settings["activation"] = activation if activation.parameters else activation.function
            last = consumer
        if node.op in _LINEAR and (int8 := self.graph.int8_weights.get(node.inputs[1])):
            return _int8_layer(node, int8, weights[1:], settings.get("activation")), last
        layer_class: Callable[..., Layer] = BUILT_IN[class_name.format(len(node.inputs[0].shape) - 1)]
        layer = layer_class(**settings)
        self._set_weights(layer, node, weights)
        return layer, last

    def _name(self, layer: Layer, name: str | None) -> None:
        if name and layer.name is None and name not in self.used_names:
            layer.name = name
            self.used_names.add(name)

    def _call(self, node: Tensor, name: str | None, inputs: tuple[Tensor, ...]) -> Tensor:
        """Apply the layer of a `call_layer`, once for all the nodes that stand for its results."""
        layer, position = node.attrs["layer"], node.attrs["position"]
        if (layer, inputs) not in self.calls:
            self._name(layer, name)
            self.calls[layer, inputs] = layer(*inputs)
        result: Tensor = self.calls[layer, inputs] if position is None else self.calls[layer, inputs][position]
        return result

    def apply_layers(self) -> list[Tensor]:
        """Apply the layers to the graph's inputs and return the outputs. Ops without a layer stay ops."""
        # A Reshape to its own shape makes the model refuse other input sizes.
        values = {
            x: Reshape(x.shape)(x) if self.graph.fixed_size and len(x.shape) > 1 else x for x in self.graph.inputs
        } | self.graph.checked_inputs
        for node in topological(self.outputs, values):
            if node in values:
                continue
            name = self.names.get(node)
            with errors_located(repr(name or node.op.name)):
                if node.op is constant and np.isnan(node.attrs["value"]).any():
                    raise ValueError("it holds NaN")
                if node.op is call_layer:
                    values[node] = self._call(node, name, tuple(values[x] for x in node.inputs))
                    continue
                layer, last = self._build_layer(node) if node.inputs and node.inputs[0].batched else (None, node)
                if layer is None:
                    values[node] = node.with_inputs([values[x] for x in node.inputs])
                    continue
                self._name(layer, name)
                data_inputs = node.inputs if node.op in (add, concat) else node.inputs[:1]  # The others are weights.
                values[last] = layer(*(values[x] for x in data_inputs))
            while node is not last:  # The ops that were fused into the layer have no other consumer.
                values[node], node = values[last], self.uses.consumers(node)[0]
        return [values[y] for y in self.outputs]


def _check_guess(graph: ImportedGraph, model: Model) -> None:
    """Guessed sizes do no harm only if the model also works at another size."""
    *others, last = (
        [tuple(guess if size is None else size for size in shape) for shape in graph.open_shapes]
        for guess in (int(factor * graph.guessed_size) for factor in _OTHER_SIZES)
    )
    for shapes in others:
        with contextlib.suppress(ValueError):
            model.trace(shapes)
            return
    model.trace(last)


def _to_model(graph: ImportedGraph, backend: Backend, constructors: Constructors) -> Model:
    if not graph.inputs or not graph.outputs:
        raise ValueError("it has no inputs or no outputs")
    outputs = _LayerRecovery(graph).apply_layers()
    model = constructors.graph(graph.inputs, outputs if len(outputs) > 1 else outputs[0], backend=backend)
    if graph.input_endpoints:
        endpoints = graph.input_endpoints, graph.output_endpoints
        model.signature = Signature.checked(endpoints, len(graph.inputs), len(outputs))
    if graph.sizes_guessed:
        _check_guess(graph, model)
    return model


def build_model(graph: ImportedGraph, read: Callable[[], None], backend: Backend, constructors: Constructors) -> Model:
    """Call `read`, which fills `graph`, and turn the result into a model."""
    try:
        read()
        return _to_model(graph, backend, constructors)
    except ValueError as error:
        if not graph.sizes_guessed or isinstance(error, SamplesMixed):
            raise
        raise ValueError(
            f"it leaves its input size open, so pass input_shape=; with sizes of {graph.guessed_size}: {error}"
        ) from None
