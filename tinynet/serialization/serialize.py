"""Turning a model into the JSON document and the arrays of a model file."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tinynet.inference.interface import Model, as_layer, is_model
from tinynet.ir.tensor import Array, Tensor, constant
from tinynet.ir.variable import Variable
from tinynet.layers.base import Draw, Layer
from tinynet.layers.network import Network, call_inputs
from tinynet.layers.tracing import layer_output
from tinynet.serialization.body import write_body
from tinynet.serialization.limits import check_op
from tinynet.serialization.traced_layer import (
    LayerTrace,
    Specs,
    TracedLayer,
    class_name,
    specs_of,
    trace_layer,
    trace_of,
    trainable_and_frozen_traces,
)
from tinynet.serialization.values import encode, encode_all, is_built_in


def is_plain_model(layer: object) -> bool:
    """Whether a layer is a model that computes exactly its network, so that saving the network saves the model."""
    return is_model(layer) and not layer.overrides_forward


def random_state_variables(model: Model) -> list[Variable]:
    """The counters of a model's random numbers, in the order of the file format's `noise`."""
    training, inference = model.training_random_state, model.inference_random_state
    return [training.stream, training.step, inference.stream, inference.step]


class Serializer:
    """The serialized form of a model. Constructing it does all the work, and writes nothing.

    Attributes:
        document: The JSON object, with the entries of the model's variables and layers.
        arrays: The values, by the keys that the entries use.
        variables: The number of each variable's entry.
        layers: The number of each layer's entry.
    """

    def __init__(self, model: Model) -> None:
        import json

        if not is_plain_model(model):
            raise TypeError(f"{type(model).__name__} overrides forward; write it as a tn.Layer inside a model instead")
        self.arrays: dict[str, Array] = {}
        self.variables: dict[Variable, int] = {}
        self.layers: dict[Layer, int] = {}
        self.document: dict[str, list[Any]] = {"variables": [], "layers": []}
        # For each layer and each set of input specs, its trace while it is trainable and while it is frozen.
        self._traces: dict[Layer, dict[Specs, tuple[LayerTrace, ...]]] = {}
        self._trace_all(as_layer(model), specs_of(model.inputs))
        # Built-in layers create their variables when loaded, so they must precede any other layer that reads them.
        for layer in [*filter(is_built_in, self._traces), as_layer(model)]:
            self._layer(layer)
        self._text = json.dumps(self.document)
        self.document = json.loads(self._text)  # tuples become lists, as in a file that was read

    def structure_digest(self) -> bytes:
        """A value that is equal for models that differ at most in the values of their arrays."""
        import hashlib

        types = [(array.shape, array.dtype.char) for array in self.arrays.values()]
        return hashlib.sha256(f"{self._text}{types}".encode()).digest()

    def store(self, array: Array, wanted: str) -> str:
        """Add an array, and return its key: `wanted`, with a suffix if that is taken."""
        key = wanted.encode(errors="replace").decode()
        while key in self.arrays:
            key += f"#{len(self.arrays)}"
        self.arrays[key] = array
        return key

    def _trace_all(self, layer: Layer, specs: Specs) -> None:
        """Find every layer inside `layer`, and trace each that is not built in at each set of input specs it gets."""
        traces = self._traces.setdefault(layer, {})
        if is_built_in(layer) or specs in traces:
            return
        if is_model(layer) and is_plain_model(layer):
            traces[specs] = (LayerTrace(layer.network, True),)
            networks: list[Network] = [layer.network]
        else:
            already_traced = isinstance(layer, TracedLayer)
            traces[specs] = (trace_of(layer, specs),) if already_traced else trainable_and_frozen_traces(layer, specs)
            networks = [trace.network for group in self._traces_to_save(layer) for trace in group]
        own_network = traces[specs][0].network
        if specs_of(own_network.inputs) != specs:  # at this size, the layers inside get other specs too
            networks.append(trace_layer(own_network, specs))
        for network in networks:
            for node in network.nodes:
                if node.op is layer_output:
                    self._trace_all(node.attrs["call"].layer, specs_of(call_inputs(node)))

    def _traces_to_save(self, layer: Layer) -> tuple[Sequence[LayerTrace], Sequence[LayerTrace]]:
        """A layer's traces while it is trainable, and those while it is frozen, or none if these are the same."""
        if isinstance(layer, TracedLayer):
            return layer.traces, layer.frozen_traces
        traces, frozen_traces = zip(*self._traces[layer].values(), strict=True)
        return traces, () if frozen_traces == traces else frozen_traces

    def _variable(self, variable: Variable, owner: str, *, in_full: bool = True) -> int:
        """The number of a variable's entry. Without `in_full` it has only the value, as its owner creates the rest."""
        if variable not in self.variables:
            entry: dict[str, Any] = {"array": self.store(variable.host(), f"{owner}.{variable.name}")}
            if in_full:
                entry |= {"name": variable.name, "learned": variable.learned}
                if variable.mask is not None:
                    entry["mask"] = self.store(np.asarray(variable.mask, bool), f"{entry['array']}.mask")
                if isinstance(draw := variable.draw, Draw):
                    entry |= {"init": encode(draw.initializer), "fans": list(map(float, draw.fans))}
            self.variables[variable] = len(self.variables)
            self.document["variables"].append(entry)
        return self.variables[variable]

    def _layer(self, layer: Layer) -> int:
        """The number of a layer's entry, which is added after those of the layers that it calls."""
        if layer in self.layers:
            return self.layers[layer]
        label, built_in = layer.label, is_built_in(layer)
        entry: dict[str, Any] = {"name": layer.name, "trainable": bool(layer.trainable)}
        entry["variables"] = {
            name: self._variable(v, label, in_full=not built_in) for name, v in layer.variables.items()
        }
        if built_in:
            entry |= {"class": class_name(layer), "built_for": layer.built_for}
            entry["settings"] = encode_all(layer.settings())
        elif is_model(layer) and is_plain_model(layer):
            counters = [self._variable(variable, label, in_full=False) for variable in random_state_variables(layer)]
            entry |= {"seed": layer.seed, "noise": counters}
            if layer.classes is not None:
                entry["classes"] = layer.classes
            if layer.signature is not None:
                entry["signature"] = layer.signature
            if layer.is_chain:
                chain = [self._layer(item) for item in layer.layers]
                entry |= {"class": "Sequential", "built_for": layer.built_for, "chain": chain}
            else:
                entry |= {"class": "Graph", "bodies": [self._body(layer.network, label)]}
        else:
            traces, frozen_traces = self._traces_to_save(layer)
            bodies = [self._traced_body(trace, label) for trace in traces]
            bodies += [self._traced_body(trace, label) | {"frozen": True} for trace in frozen_traces]
            entry |= {"class": "Recorded", "recorded_from": class_name(layer), "bodies": bodies}
        self.layers[layer] = len(self.layers)
        self.document["layers"].append(entry)
        return self.layers[layer]

    def _traced_body(self, trace: LayerTrace, owner: str) -> dict[str, Any]:
        return self._body(trace.network, owner) | {"any_size": trace.any_size}

    def _body(self, network: Network, owner: str) -> dict[str, Any]:
        return write_body(network, network.nodes, self._layer, partial(self._node, owner=owner))

    def _node(self, node: Tensor, inputs: list[Any], owner: str) -> dict[str, Any]:
        if isinstance(node, Variable):
            return {"variable": self._variable(node, owner)}
        if node.op is constant:
            value = node.attrs["value"]
            fits_json = not value.ndim and math.isfinite(value)
            return {"constant": float(value)} if fits_json else {"array": self.store(value, "constant")}
        check_op(node.op, node.inputs)
        return {"op": node.op.name, "inputs": inputs, "settings": encode_all(node.attrs)}
