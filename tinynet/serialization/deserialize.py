"""Building a model from a file's JSON document and arrays.

Nothing in them is trusted. Layers and ops validate their own settings, and `limits` bounds the work.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tinynet._util.checks import check_bool, check_float, check_int, check_positive
from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model, as_layer, is_model
from tinynet.inference.signature import Signature
from tinynet.initializers import Fans, get_initializer
from tinynet.ir.tensor import OPS, Array, Shape, Spec, Tensor, as_tensor
from tinynet.ir.variable import Variable
from tinynet.layers.base import Draw, Layer
from tinynet.layers.catalog import BUILT_IN
from tinynet.layers.network import Network
from tinynet.layers.tracing import Input
from tinynet.serialization.body import Entry, read_body
from tinynet.serialization.limits import (
    check_float32_tensors,
    check_op,
    check_scans,
    check_size,
    earlier,
    limited_constants,
)
from tinynet.serialization.serialize import random_state_variables
from tinynet.serialization.traced_layer import LayerTrace, TracedLayer, placeholders
from tinynet.serialization.values import decode, decode_all

_MAX_RANDOM_COUNTER = 2**24  # the random state counts in float32, which is exact up to here


def check_value(variable: Variable, array: Array, key: str) -> None:
    """Refuse an array, stored under `key`, that cannot be the value of `variable`."""
    if array.shape != variable.shape or array.dtype != variable.dtype:
        raise ValueError(f"array {key!r} is {array.dtype} {array.shape}, not {variable.dtype} {variable.shape}")


def _check_name(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a name must be text, not {type(value).__name__}")
    return value


def _checked_shape(shape: Any) -> Shape:
    """A shape from a file, if a tensor can have it."""
    return Input(shape).shape


class Deserializer:
    """Builds the layers of one document in order. Each refers only to earlier ones, and the last is the model."""

    def __init__(
        self, document: Entry, arrays: Mapping[str, Array], backend: Backend, constructors: Constructors
    ) -> None:
        self.document, self.backend, self.constructors = document, backend, constructors
        self.unused_arrays = dict(arrays)
        self.variables: dict[int, Variable] = {}
        self.layers: list[Layer] = []

    def build(self) -> Model:
        """Return the model, or raise an error that names the first inconsistency."""
        check_size(self.document["layers"])
        with limited_constants():
            for entry in self.document["layers"]:
                try:
                    self.layers.append(self._layer(entry))
                except (ValueError, TypeError) as error:
                    raise ValueError(f"layer {entry.get('name')!r} is inconsistent: {error}") from None
        if not self.layers or not is_model(self.layers[-1]):
            raise ValueError("its last layer is not a model")
        if self.unused_arrays:
            raise ValueError(f"its graph has no use for the arrays {list(self.unused_arrays)[:5]}")
        check_scans(self.layers[-1].outputs)
        return self.layers[-1]

    def _take_array(self, key: str) -> Array:
        """Each array may be used only once, so that a model never needs much more memory than its file."""
        if key not in self.unused_arrays:
            raise ValueError(f"array {key!r} is missing or used twice")
        return self.unused_arrays.pop(key)

    def _variable(self, number: int, created: Variable | None = None) -> Variable:
        """The variable with this number, holding its saved value.

        Built-in layers and models create their variables themselves, and pass that one as `created`. It is used unless
        an earlier layer shares the variable.
        """
        entry = earlier(self.document["variables"], number, "variable")
        if number not in self.variables:
            array = self._take_array(entry["array"])
            variable = self._new_variable(entry, array) if created is None else created
            check_value(variable, array, entry["array"])
            variable.value = array
            self.variables[number] = variable
        if created is not None and created.spec != self.variables[number].spec:
            raise ValueError(f"it needs {created!r}, but shares {self.variables[number]!r}")
        return self.variables[number]

    def _new_variable(self, entry: Entry, array: Array) -> Variable:
        """A variable that the file describes in full, as it does those of traced layers."""
        shape = _checked_shape(array.shape)
        draw, mask = None, None
        if "init" in entry:
            fans = Fans(*(check_positive(fan, "a fan") for fan in entry["fans"]))
            draw = Draw(get_initializer(decode(entry["init"])), shape, fans)
        if "mask" in entry:
            mask = self._take_array(entry["mask"]).astype(bool)
            np.broadcast_to(mask, shape)  # raises a ValueError unless it fits
        learned = check_bool(entry["learned"], "learned")
        dtype = "int8" if array.dtype == np.int8 and not learned else "float32"
        return Variable(_check_name(entry["name"]), shape, draw, learned=learned, mask=mask, dtype=dtype)

    def _layer(self, entry: Entry) -> Layer:
        if entry["class"] in ("Graph", "Sequential"):
            layer = as_layer(self._model(entry))
        elif entry["class"] == "Recorded":
            layer = self._traced_layer(entry)
        else:
            layer = self._built_in_layer(entry)
        for name, number in entry["variables"].items():
            layer.variables[name] = self._variable(number, layer.variables.get(name))
        # An assignment would also set the flags of the layers inside, which have entries of their own.
        vars(layer)["trainable"] = check_bool(entry["trainable"], "trainable")
        return layer

    def _built_in_layer(self, entry: Entry) -> Layer:
        name = entry["class"]
        if name not in BUILT_IN:
            raise ValueError(f"there is no layer class {name!r}; if a newer tinynet wrote the file, upgrade")
        layer = BUILT_IN[name](**decode_all(entry["settings"]), name=entry["name"])
        layer.build_for(tuple(map(_checked_shape, entry["built_for"])))
        if list(layer.variables) != list(entry["variables"]):
            raise ValueError(f"it has the variables {list(layer.variables)}, not {list(entry['variables'])}")
        return layer

    def _traced_layer(self, entry: Entry) -> TracedLayer:
        traces: list[LayerTrace] = []
        frozen_traces: list[LayerTrace] = []
        for body in entry["bodies"]:
            trace = LayerTrace(Network(*self._body(body)), check_bool(body["any_size"], "any_size"))
            is_frozen = check_bool(body.get("frozen", False), "frozen")
            (frozen_traces if is_frozen else traces).append(trace)
        return TracedLayer(_check_name(entry["recorded_from"]), traces, frozen_traces, name=entry["name"])

    def _model(self, entry: Entry) -> Model:
        options = {"backend": self.backend, "seed": check_int(entry["seed"], "seed", 0), "name": entry["name"]}
        if entry["class"] == "Sequential":
            chain = [earlier(self.layers, number, "layer") for number in entry["chain"]]
            model = self.constructors.sequential(chain, *entry["built_for"], **options)
        else:
            (body,) = entry["bodies"]
            model = self.constructors.graph(*self._body(body), **options)
        if not all(x.batched for x in model.inputs):
            raise ValueError("a model's inputs must have a value for each sample")
        model.classes = entry.get("classes")
        if "signature" in entry:
            model.signature = Signature.checked(entry["signature"], len(model.inputs), len(model.outputs))
        for number, variable in zip(entry["noise"], random_state_variables(model), strict=True):
            if self._variable(number, variable) is not variable or not 0 <= variable.host() <= _MAX_RANDOM_COUNTER:
                raise ValueError("its random state is shared or out of range")
        return model

    def _body(self, body: Entry) -> tuple[list[Tensor], Tensor | Sequence[Tensor]]:
        """New inputs for a body, and its output or outputs."""
        specs = (Spec(_checked_shape(x["sample"]), check_bool(x["batched"], "batched")) for x in body["inputs"])
        inputs = placeholders(tuple(specs))
        outputs = read_body(body, inputs, self._node)
        check_float32_tensors([outputs] if isinstance(outputs, Tensor) else outputs)
        return inputs, outputs

    def _node(self, node: Entry, inputs: list[Tensor]) -> Any:
        if "layer" in node:
            check_float32_tensors(inputs)
            return earlier(self.layers, node["layer"], "layer")(*inputs, training=node["training"])
        if "variable" in node:
            return self._variable(node["variable"])
        if "constant" in node:
            return as_tensor(check_float(node["constant"], "a constant"))
        if "array" in node:
            value = as_tensor(self._take_array(node["array"]))
            _checked_shape(value.shape)
            return value
        if node["op"] not in OPS:
            raise ValueError(f"there is no op {node['op']!r}; if a newer tinynet wrote the file, upgrade")
        op = OPS[node["op"]]
        check_op(op, inputs)
        settings = decode_all(node["settings"])
        if unknown := [key for key in settings if key not in _setting_names(op.rule)]:
            raise ValueError(f"{op.name} has no setting {unknown[0]!r}")
        return op(*inputs, **settings)


def _setting_names(rule: Any) -> Sequence[str]:
    """The keyword-only parameters of an op's rule. Any other keyword could replace one of its input tensors."""
    code = rule.__code__
    return tuple(code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount])
