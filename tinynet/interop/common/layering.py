"""An imported graph of ops as a model of ordinary layers, which train, draw and save like any others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model
from tinynet.interop.common.reading import GUESS, Draft, Int8, blamed
from tinynet.interop.common.tidying import ACTIVATIONS, channel_values, tidied
from tinynet.ir.rewrite import consumers, rewrite
from tinynet.ir.tensor import Array, Op, Tensor, constant, topological
from tinynet.ir.variable import Variable
from tinynet.layers.activation import Activation, ActivationLike, activate
from tinynet.layers.base import BUILT_IN, Layer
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
from tinynet.quantization.linear import int8_linear, stored
from tinynet.serialization.traced_layer import LayerTrace, TracedLayer

_LINEAR: dict[Op[...], str] = {dense: "Dense", conv: "Conv{}D", deconv: "Deconv{}D"}
# The layers whose settings are those of their op. "{}" is the number of spatial axes.
_ALIKE: dict[Op[...], str] = {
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
_ACTIVATED = {*_LINEAR, norm.batch_norm_inference, norm.group_norm, norm.layer_norm, add}


def _activation(node: Tensor) -> Activation | None:
    return Activation(node.op.name, **node.attrs) if node.op in ACTIVATIONS or node.op is act.softmax else None


def _int8_layer(node: Tensor, int8: Int8, bias: Sequence[Array], activation: ActivationLike) -> Layer:
    x, weight = Input(node.inputs[0].shape), stored("weight", int8.steps, dtype="int8")
    y = int8_linear(node.with_inputs([x, *node.inputs[1:]]), weight, int8.weight_scale, int8.input_scale, *bias)
    network = Network(x, activate(y, activation))
    layer = TracedLayer(_LINEAR[node.op].format(len(x.shape) - 1), [LayerTrace(network, True)])
    layer.variables = {v.name: v for v in network.nodes if isinstance(v, Variable)}
    return layer


def _tie(layer: Layer, first: Layer) -> None:
    """Let a layer train the same variables as the first one that read its weights, as far as their values agree.

    Exporters also merge arrays that merely start out equal, such as ones and zeros. Those stay apart.
    """
    same = [
        name
        for name, v in first.variables.items()
        if name in layer.variables and np.array_equal(v.value, layer.variables[name].value)
    ]
    if "weight" in same and np.ptp(first.variables["weight"].value):
        layer.variables.update({name: first.variables[name] for name in same})


class _Layering:
    def __init__(self, draft: Draft) -> None:
        nodes = topological(draft.outputs)
        tidy = dict(zip(nodes, rewrite(nodes, tidied), strict=True))
        self.draft, self.outputs = draft, [tidy[y] for y in draft.outputs]
        self.names = {tidy[node]: draft.names[node] for node in reversed(nodes) if node in draft.names}
        self.users = consumers(topological(self.outputs))
        self.ends, self.taken = set(self.outputs), set[str]()
        self.first_readers: dict[str, Layer] = {}  # by the file's name for their weights

    def _follower(self, node: Tensor) -> Tensor | None:
        return self.users[node][0] if len(self.users[node]) == 1 and node not in self.ends else None

    def _kind(self, node: Tensor) -> tuple[str, dict[str, Any]] | None:
        """The class and settings of the layer that does what a node does, if there is one."""
        op, x, settings = node.op, node.inputs[0], dict(node.attrs)
        if op is add:
            return ("Add", {}) if all(i.spec == node.spec for i in node.inputs) else None
        if op is reshape:
            return ("Flatten", {}) if len(node.shape) == 1 else ("Reshape", {"shape": node.shape})
        if (
            op in (mean, max_)
            and settings["axis"] == (1, 2)[: len(x.shape) - 1]
            and len(node.shape) == 1 < len(x.shape)
        ):
            return ("GlobalAvgPool{}D" if op is mean else "GlobalMaxPool{}D", {}) if node.batched else None
        if op is not concat and any(w.op is not constant or w in self.draft.filters for w in node.inputs[1:]):
            return None
        if op in _LINEAR:
            kernel = node.inputs[1].shape[2:]
            sizes = {"out_channels": node.shape[0], "kernel": kernel} if kernel else {"units": node.shape[0]}
            return _LINEAR[op], settings | sizes
        if op is norm.batch_norm_inference:
            settings["momentum"] = self.draft.momenta.get(node.inputs[1], 0.1)
        elif op is act.prelu:
            settings["shared"] = node.inputs[1].size == 1
        elif op is upsample_linear:
            settings["mode"] = "linear" if len(x.shape) == 2 else "bilinear"
        unfit = op not in _ALIKE or (op is norm.batch_norm_inference and len(x.shape) > 3)
        return None if unfit else (_ALIKE[op], settings)

    def _layer(self, node: Tensor) -> tuple[Layer | None, Tensor]:
        """A built layer with its weights, and the last of the ops from `node` on that it stands for."""
        if (found := self._kind(node)) is None:
            return _activation(node), node
        (kind, settings), last = found, node
        values = [] if node.op in (add, concat) else [w.attrs["value"] for w in node.inputs[1:]]
        if node.op in _LINEAR:
            after = self._follower(node)
            if len(values) == 1 and after is not None and after.op is add:
                other = after.inputs[after.inputs[0] is node]
                if other.shape and (bias := channel_values(other, node)) is not None:
                    values, last = [*values, bias], after
            settings["bias"] = len(values) == 2
        after = self._follower(last) if node.op in _ACTIVATED else None
        if after is not None and (activation := _activation(after)):
            settings["activation"], last = activation if activation.parameters else activation.function, after
        if node.op in _LINEAR and (int8 := self.draft.int8.get(node.inputs[1])):
            return _int8_layer(node, int8, values[1:], settings.get("activation")), last
        make: Callable[..., Layer] = BUILT_IN[kind.format(len(node.inputs[0].shape) - 1)]
        layer = make(**settings)
        if values:
            layer.build_for((node.inputs[0].shape,))
        for variable, value in zip(layer.variables.values(), values, strict=True):
            variable.value = value
        if values and (origin := self.draft.origins.get(node.inputs[1])):
            _tie(layer, self.first_readers.setdefault(origin, layer))
        if node.op is norm.batch_norm_inference and not np.all(values[3] + settings["eps"] > 0):
            raise ValueError("a variance is negative")
        return layer, last

    def applied(self) -> list[Tensor]:
        values = {x: Reshape(x.shape)(x) if self.draft.one_size and len(x.shape) > 1 else x for x in self.draft.inputs}
        for node in topological(self.outputs, values):
            if node in values:
                continue
            name = self.names.get(node)
            with blamed(repr(name or node.op.name)):
                if node.op is constant and np.isnan(node.attrs["value"]).any():
                    raise ValueError("it holds NaN")
                layer, last = self._layer(node) if node.inputs and node.inputs[0].batched else (None, node)
                if layer is None:
                    values[node] = node.with_inputs([values[x] for x in node.inputs])
                    continue
                layer.name = name if name and name not in self.taken else None
                self.taken.add(name or "")
                values[last] = layer(*(values[x] for x in node.inputs[: None if node.op in (add, concat) else 1]))
            while node is not last:  # what lies between has no other reader
                values[node], node = values[last], self.users[node][0]
        return [values[y] for y in self.outputs]


def _model(draft: Draft, backend: Backend, constructors: Constructors) -> Model:
    if not draft.inputs or not draft.outputs:
        raise ValueError("it has no inputs or no outputs")
    outputs = _Layering(draft).applied()
    model = constructors.graph(draft.inputs, outputs if len(outputs) > 1 else outputs[0], backend=backend)
    if draft.guessed:
        model.trace(
            [tuple(2 * n if axis and n == GUESS else n for axis, n in enumerate(x.shape)) for x in draft.inputs]
        )
    return model


def imported(draft: Draft, read: Callable[[], None], backend: Backend, constructors: Constructors) -> Model:
    """The model that `read` puts into `draft`."""
    try:
        read()
        return _model(draft, backend, constructors)
    except ValueError as error:
        if not draft.guessed:
            raise
        raise ValueError(
            f"it leaves its input size open, so pass input_shape=; with sizes of {GUESS}: {error}"
        ) from None
