"""A model as JSON and arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinynet.inference.interface import Model, as_layer
from tinynet.ir.tensor import Array, Tensor, constant
from tinynet.ir.variable import Variable
from tinynet.layers.base import Draw, Layer
from tinynet.layers.network import Network, call_inputs
from tinynet.layers.tracing import Call, layer_output
from tinynet.serialization.limits import check_op
from tinynet.serialization.traced_layer import (
    LayerTrace,
    Specs,
    TracedLayer,
    class_name,
    recordings_by_flag,
    specs_of,
    trace_layer,
    trace_of,
)
from tinynet.serialization.values import encode, encode_all, is_built_in


def is_model(layer: object) -> bool:
    """Whether a layer is a model that does just what its graph says."""
    return isinstance(layer, Model) and not layer.overrides_forward


def random_state_variables(model: Model) -> list[Variable]:
    return [
        v for state in (model.training_random_state, model.inference_random_state) for v in (state.stream, state.step)
    ]


class Serializer:
    """`document` lists a model's variables and layers; `variables` and `layers` are the objects, in that order."""

    def __init__(self, model: Model) -> None:
        import json

        if not is_model(model):
            raise TypeError(f"{type(model).__name__} overrides forward; write it as a tn.Layer inside a model instead")
        self.arrays: dict[str, Array] = {}
        self.variables: dict[Variable, int] = {}
        self.layers: dict[Layer, int] = {}
        self.document: dict[str, list[Any]] = {"variables": [], "layers": []}
        self._uses: dict[Layer, dict[Specs, tuple[LayerTrace, ...]]] = {}  # while trainable, and while not
        self._visit(as_layer(model), specs_of(model.inputs))
        # Built-in layers make their own variables, so they come before any other layer that reads those.
        for layer in [*filter(is_built_in, self._uses), as_layer(model)]:
            self._layer(layer)
        self.document = json.loads(json.dumps(self.document))  # as it would be read: with lists for tuples

    def store(self, array: Array, wanted: str) -> str:
        key = wanted.encode(errors="replace").decode()
        while key in self.arrays:
            key += f"#{len(self.arrays)}"
        self.arrays[key] = array
        return key

    def _visit(self, layer: Layer, specs: Specs) -> None:
        """Find every layer, and each set of shapes at which it is used."""
        uses = self._uses.setdefault(layer, {})
        if is_built_in(layer) or specs in uses:
            return
        if isinstance(layer, Model) and is_model(layer):
            uses[specs] = (LayerTrace(layer.network, True),)
            networks: list[Network] = [layer.network]
        else:
            recorded = isinstance(layer, TracedLayer)
            uses[specs] = (trace_of(layer, specs),) if recorded else recordings_by_flag(layer, specs)
            networks = [r.network for recordings in self._recordings(layer) for r in recordings]
        if specs_of(uses[specs][0].network.inputs) != specs:
            networks.append(trace_layer(uses[specs][0].network, specs))
        for network in networks:
            for node in network.nodes:
                if node.op is layer_output:
                    self._visit(node.attrs["call"].layer, specs_of(call_inputs(node)))

    def _recordings(self, layer: Layer) -> tuple[Sequence[LayerTrace], Sequence[LayerTrace]]:
        """A layer's recordings, and those for when it is not trainable, if any of them differs."""
        if isinstance(layer, TracedLayer):
            return layer.recordings, layer.frozen
        usual, frozen = zip(*self._uses[layer].values(), strict=True)
        return usual, () if frozen == usual else frozen

    def _variable(self, variable: Variable, owner: str, *, own: bool = True) -> int:
        """`own` is False where the owner makes the variable, so that only its value is needed."""
        if variable not in self.variables:
            entry: dict[str, Any] = {"array": self.store(variable.host(), f"{owner}.{variable.name}")}
            if own:
                entry |= {"name": variable.name, "learned": variable.learned}
                if variable.mask is not None:
                    entry["mask"] = self.store(np.asarray(variable.mask, bool), f"{entry['array']}.mask")
                if isinstance(draw := variable.draw, Draw):
                    entry |= {"init": encode(draw.initializer), "fans": list(map(float, draw.fans))}
            self.variables[variable] = len(self.variables)
            self.document["variables"].append(entry)
        return self.variables[variable]

    def _layer(self, layer: Layer) -> int:
        if layer in self.layers:
            return self.layers[layer]
        label, built_in = layer.label, is_built_in(layer)
        entry: dict[str, Any] = {"name": layer.name, "trainable": bool(layer.trainable)}
        entry["variables"] = {name: self._variable(v, label, own=not built_in) for name, v in layer.variables.items()}
        if built_in:
            entry |= {"class": class_name(layer), "built_for": layer.built_for}
            entry["settings"] = encode_all(layer.settings())
        elif isinstance(layer, Model) and is_model(layer):
            noise = [self._variable(variable, label, own=False) for variable in random_state_variables(layer)]
            entry |= {"seed": layer.seed, "noise": noise}
            if layer.is_chain:
                chain = [self._layer(item) for item in layer.layers]
                entry |= {"class": "Sequential", "built_for": layer.built_for, "chain": chain}
            else:
                entry |= {"class": "Graph", "bodies": [self._body(layer.network, label)]}
        else:
            usual, frozen = self._recordings(layer)
            bodies = [self._body(r.network, label) | {"any_size": r.any_size} for r in usual]
            bodies += [self._body(r.network, label) | {"any_size": r.any_size, "frozen": True} for r in frozen]
            entry |= {"class": "Recorded", "recorded_from": class_name(layer), "bodies": bodies}
        self.layers[layer] = len(self.layers)
        self.document["layers"].append(entry)
        return self.layers[layer]

    def _body(self, network: Network, owner: str) -> dict[str, Any]:
        references: dict[Tensor, Any] = {x: number for number, x in enumerate(network.inputs)}
        calls: dict[Call, int] = {}
        nodes: list[dict[str, Any]] = []
        for node in network.nodes:
            number, inputs = len(network.inputs) + len(nodes), [references[x] for x in call_inputs(node)]
            if node.op is not layer_output:
                references[node] = number
                nodes.append(self._node(node, inputs, owner))
                continue
            call, position = node.attrs["call"], node.attrs["position"]
            if call not in calls:
                calls[call] = number
                nodes.append({"layer": self._layer(call.layer), "inputs": inputs, "training": call.training})
            references[node] = calls[call] if position is None else [calls[call], position]
        order = [calls[call] for call in sorted(calls, key=lambda call: call.number)]
        return ({} if order == sorted(order) else {"call_order": order}) | {
            "inputs": [{"sample": x.shape, "batched": x.batched} for x in network.inputs],
            "nodes": nodes,
            "outputs": [references[y] for y in network.outputs],
            "single": network.single_output,
        }

    def _node(self, node: Tensor, inputs: list[Any], owner: str) -> dict[str, Any]:
        if isinstance(node, Variable):
            return {"variable": self._variable(node, owner)}
        if node.op is constant:
            value = node.attrs["value"]
            inline = not value.ndim and math.isfinite(value)
            return {"constant": float(value)} if inline else {"array": self.store(value, "constant")}
        check_op(node.op, node.inputs)
        return {"op": node.op.name, "inputs": inputs, "settings": encode_all(node.attrs)}
