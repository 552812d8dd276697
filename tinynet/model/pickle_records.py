"""The state of a pickled model, as a record in the terms of the file format.

A record has the keys of the model's entry in a model file (docs/files.md), and its graph is a body of that format.
Where a file has the number of a layer or a variable, a record has the object itself. Pickle then keeps each object
once, so that layers shared between models, and the weights that an optimizer's state belongs to, stay shared.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model, as_layer, is_model
from tinynet.ir.tensor import Tensor, as_tensor, constant
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.network import Network, layers_in
from tinynet.layers.tracing import Input
from tinynet.serialization.body import Entry, read_body, write_body
from tinynet.serialization.container import FORMAT
from tinynet.serialization.serialize import random_state_variables

_PICKLE_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


@dataclass(frozen=True)
class BackendChoice:
    """A model's back end in a record. A pickle holds the name that chose it, and a copy shares the back end itself."""

    backend: Backend

    def __deepcopy__(self, memo: object) -> Self:
        return self


def check_format(version: int) -> None:
    """Refuse a pickle that a later version of the file format describes."""
    if version > FORMAT:
        raise ValueError(f"this pickle has format {version}, newer than the {FORMAT} that tinynet reads; upgrade it")


def network_record(network: Network) -> dict[str, Any]:
    """A network's body, and its input tensors, which other pickled tensors may depend on."""
    body = write_body(network, network.in_call_order(), lambda layer: layer, _write_node)
    return {"inputs": network.inputs, "body": body}


def replay_record(record: Entry) -> tuple[Sequence[Tensor], Tensor | list[Tensor]]:
    """The inputs and outputs of a `network_record`, from calling its layers again."""
    return record["inputs"], read_body(record["body"], record["inputs"], _read_node)


def _write_node(node: Tensor, inputs: list[Any]) -> Entry:
    if isinstance(node, Variable):
        return {"variable": node}
    if node.op is constant:
        return {"array": node.attrs["value"]}
    return {"op": node.op, "inputs": inputs, "settings": node.attrs}


def _read_node(node: Entry, inputs: list[Tensor]) -> Any:
    if "layer" in node:
        return node["layer"](*inputs, training=node["training"])
    if "variable" in node:
        return node["variable"]
    if "array" in node:
        return as_tensor(node["array"])
    return node["op"](*inputs, **node["settings"])


def model_record(model: Model) -> dict[str, Any]:
    """What defines a model, apart from its training state and the attributes that users added."""
    return {
        "format": FORMAT,
        "name": model.name,
        "trainable": model.trainable,
        "variables": as_layer(model).variables,
        "seed": model.seed,
        "noise": random_state_variables(model),
        "backend": BackendChoice(model.backend),
        "layers": model.layers,
        **network_record(model.network),
    }


def callee_states(model: Model) -> list[tuple[Layer, dict[str, Any]]]:
    """The states of the nested models and users' layers that `model` calls, innermost first.

    Restoring a model calls them. If one of them refers back to the model and is pickled first, pickle gives it its
    state only after the model's, so the model carries a copy. It holds references, not arrays.
    """
    states: list[tuple[Layer, dict[str, Any]]] = []
    for layer in layers_in(model.outputs):
        cls = type(layer)
        if is_model(layer):
            states.append((as_layer(layer), model_record(layer)))
        elif cls.__module__.partition(".")[0] != "tinynet" and not _customizes_pickling(cls):
            states.append((layer, dict(vars(layer))))
    return states


def restore_model(model: Model, state: Entry, graph: type[Any]) -> None:
    """Fill an empty model from its `model_record` and `callee_states`.

    `graph` is the class `Graph`, whose constructor runs in place of a subclass's own.
    """

    def restore(empty: Model, record: Entry) -> None:
        options = {"backend": record["backend"].backend, "seed": record["seed"], "name": record["name"]}
        graph.__init__(empty, *replay_record(record), **options)
        vars(empty).update({key: record[key] for key in ("layers", "variables", "trainable")})
        for counter, saved in zip(random_state_variables(empty), record["noise"], strict=True):
            counter.value = saved.host()

    check_format(state["format"])
    for layer, layer_state in state["callees"]:
        if layer.built_for is not None:  # It has its state already, unless it refers back to this model.
            continue
        if isinstance(layer, graph):
            restore(layer, layer_state)
        else:
            vars(layer).update(layer_state)
    if model.built_for is None:
        restore(model, state)


def _customizes_pickling(cls: type) -> bool:
    return any(getattr(cls, hook, None) is not getattr(Layer, hook, None) for hook in _PICKLE_HOOKS)


def added_attributes(model: Model) -> dict[str, Any]:
    """The attributes that a subclass, or the user, gave a model."""
    usual = _attributes_of_any_model(model.constructors)
    return {name: value for name, value in vars(model).items() if name not in usual}


@functools.cache
def _attributes_of_any_model(constructors: Constructors) -> frozenset[str]:
    x = Input(1)
    return frozenset(vars(constructors.graph(x, x, backend="numpy", seed=0)))
