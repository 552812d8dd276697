"""JSON and arrays as a model again. Nothing in them is trusted: layers and ops check their own settings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinynet._util.checks import check_bool, check_float, check_int, check_positive
from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model, as_layer
from tinynet.initializers import Fans, get_initializer
from tinynet.ir.tensor import OPS, Array, Spec, Tensor, as_tensor
from tinynet.ir.variable import Variable
from tinynet.layers.base import BUILT_IN, Draw, Layer
from tinynet.layers.network import Network
from tinynet.layers.tracing import Input, as_tensors, layer_output
from tinynet.ops.integer import INT8_MAX
from tinynet.serialization.limits import check_float32_tensors, check_op, check_size, earlier, limited_constants
from tinynet.serialization.serialize import random_state_variables
from tinynet.serialization.traced_layer import LayerTrace, TracedLayer, placeholders
from tinynet.serialization.values import decode, decode_all


def check_value(variable: Variable, array: Array, key: str) -> None:
    if (array.shape, array.dtype.name) != (variable.shape, variable.dtype):
        raise ValueError(f"array {key!r} is {array.dtype} {array.shape}, not {variable.dtype} {variable.shape}")
    if array.dtype == np.int8 and array.min() < -INT8_MAX:
        raise ValueError(f"array {key!r} holds {array.min()}, but int8 weights lie in ±{INT8_MAX}")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a name must be text, not {type(value).__name__}")
    return value


class Deserializer:
    def __init__(
        self, document: Mapping[str, Any], arrays: Mapping[str, Array], backend: Backend, constructors: Constructors
    ) -> None:
        self.document, self.backend, self.constructors = document, backend, constructors
        self.unused = dict(arrays)
        self.variables: dict[int, Variable] = {}
        self.layers: list[Layer] = []

    def build(self) -> Model:
        check_size(self.document["layers"])
        with limited_constants():
            for entry in self.document["layers"]:
                try:
                    self.layers.append(self._layer(entry))
                except (ValueError, TypeError) as error:
                    raise ValueError(f"layer {entry.get('name')!r} is inconsistent: {error}") from None
        if not self.layers or not isinstance(self.layers[-1], Model):
            raise ValueError("its last layer is not a model")
        if self.unused:
            raise ValueError(f"its graph has no use for the arrays {list(self.unused)[:5]}")
        return self.layers[-1]

    def _take(self, key: str) -> Array:
        """Each array serves once, so a model never needs much more memory than its file."""
        if key not in self.unused:
            raise ValueError(f"array {key!r} is missing or used twice")
        return self.unused.pop(key)

    def _variable(self, number: int, made: Variable | None = None) -> Variable:
        """The variable of a number, with its value. `made` is what its owner has made for it, if anything."""
        entry = earlier(self.document["variables"], number, "variable")
        if number not in self.variables:
            array = self._take(entry["array"])
            variable = self._new_variable(entry, array) if made is None else made
            check_value(variable, array, entry["array"])
            variable.value = array
            self.variables[number] = variable
        if made is not None and made.spec != self.variables[number].spec:
            raise ValueError(f"it needs {made!r}, but shares {self.variables[number]!r}")
        return self.variables[number]

    def _new_variable(self, entry: Mapping[str, Any], array: Array) -> Variable:
        shape, draw, mask = Input(array.shape).shape, None, None
        if "init" in entry:
            fans = Fans(*(check_positive(fan, "a fan") for fan in entry["fans"]))
            draw = Draw(get_initializer(decode(entry["init"])), shape, fans)
        if "mask" in entry:
            mask = self._take(entry["mask"]).astype(bool)
            np.broadcast_to(mask, shape)  # checks that it fits
        learned = check_bool(entry["learned"], "learned")
        dtype = "int8" if array.dtype == np.int8 and not learned else "float32"
        return Variable(_text(entry["name"]), shape, draw, learned=learned, mask=mask, dtype=dtype)

    def _layer(self, entry: Mapping[str, Any]) -> Layer:
        kind = entry["class"]
        if kind in ("Graph", "Sequential"):
            layer = as_layer(self._model(entry))
        elif kind == "Recorded":
            usual: list[LayerTrace] = []
            frozen: list[LayerTrace] = []
            for body in entry["bodies"]:
                recording = LayerTrace(Network(*self._body(body)), check_bool(body["any_size"], "any_size"))
                (frozen if check_bool(body.get("frozen", False), "frozen") else usual).append(recording)
            layer = TracedLayer(_text(entry["recorded_from"]), usual, frozen, name=entry["name"])
        else:
            if kind not in BUILT_IN:
                raise ValueError(f"there is no layer class {kind!r}; if a newer tinynet wrote the file, upgrade")
            layer = BUILT_IN[kind](**decode_all(entry["settings"]), name=entry["name"])
            layer.build_for(tuple(Input(shape).shape for shape in entry["built_for"]))
            if list(layer.variables) != list(entry["variables"]):
                raise ValueError(f"it has the variables {list(layer.variables)}, not {list(entry['variables'])}")
        for name, number in entry["variables"].items():
            layer.variables[name] = self._variable(number, layer.variables.get(name))
        vars(layer)["trainable"] = check_bool(entry["trainable"], "trainable")  # the layers inside have their own
        return layer

    def _model(self, entry: Mapping[str, Any]) -> Model:
        options = {"backend": self.backend, "seed": check_int(entry["seed"], "seed", 0), "name": entry["name"]}
        if entry["class"] == "Sequential":
            chain = [earlier(self.layers, number, "layer") for number in entry["chain"]]
            model = self.constructors.sequential(chain, *entry["built_for"], **options)
        else:
            (body,) = entry["bodies"]
            model = self.constructors.graph(*self._body(body), **options)
        if not all(x.batched for x in model.inputs):
            raise ValueError("a model's inputs must have a value for each sample")
        for number, variable in zip(entry["noise"], random_state_variables(model), strict=True):
            if self._variable(number, variable) is not variable or not 0 <= variable.host() <= 2**24:
                raise ValueError("its random state is shared or out of range")
        return model

    def _body(self, body: Mapping[str, Any]) -> tuple[list[Tensor], Tensor | Sequence[Tensor]]:
        specs = (Spec(Input(x["sample"]).shape, check_bool(x["batched"], "batched")) for x in body["inputs"])
        inputs = placeholders(tuple(specs))
        values: list[Any] = list(inputs)

        def tensors(references: Sequence[Any]) -> list[Tensor]:
            found = [
                earlier(earlier(values, r[0], "node"), r[1], "output")
                if type(r) is list
                else earlier(values, r, "node")
                for r in references
            ]
            return list(as_tensors(found, "what a node refers to")) if found else []

        for node in body["nodes"]:
            values.append(self._node(node, tensors(node.get("inputs", ()))))
        for number in body.get("call_order", ()):
            result = as_tensors(earlier(values, number, "node"), "what call_order refers to")[0]
            if result.op is not layer_output:
                raise ValueError(f"call_order lists node {number}, which calls no layer")
            result.attrs["call"].make_latest()
        outputs = tensors(body["outputs"])
        check_float32_tensors(outputs)
        return inputs, outputs[0] if check_bool(body["single"], "single") else outputs

    def _node(self, node: Mapping[str, Any], inputs: list[Tensor]) -> Any:
        if "layer" in node:
            check_float32_tensors(inputs)
            return earlier(self.layers, node["layer"], "layer")(*inputs, training=node["training"])
        if "variable" in node:
            return self._variable(node["variable"])
        if "constant" in node:
            return as_tensor(check_float(node["constant"], "a constant"))
        if "array" in node:
            value = as_tensor(self._take(node["array"]))
            Input(value.shape)  # checks the rank
            return value
        if node["op"] not in OPS:
            raise ValueError(f"there is no op {node['op']!r}; if a newer tinynet wrote the file, upgrade")
        op = OPS[node["op"]]
        check_op(op, inputs)
        settings = decode_all(node["settings"])
        if unknown := [key for key in settings if key not in _settings_of(op.rule)]:
            raise ValueError(f"{op.name} has no setting {unknown[0]!r}")
        return op(*inputs, **settings)


def _settings_of(rule: Any) -> Sequence[str]:
    """Keyword-only parameters; any other keyword would stand in for a tensor."""
    code = rule.__code__
    return tuple(code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount])
