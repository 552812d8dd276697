"""Cutting a model at a layer, and refusing to do so by slicing a graph's list of layers."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from tinynet.inference.interface import Model, as_layer
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.base import Call, Layer
from tinynet.layers.network import Network, call_inputs
from tinynet.layers.tracing import as_tensors, layer_output
from tinynet.serialization.paths import layer_paths, no_such_layer


def _tensors_at(model: Model, name: str) -> Sequence[Tensor]:
    """Return the results of a layer or op, which may be inside nested models, as tensors of the model's inputs."""
    from tinynet.inspection.stages import stages

    by_name = {stage.name: stage for stage in stages(model.network)}
    if name in by_name:
        return by_name[name].outputs
    for outer, stage in by_name.items():
        if name.startswith(outer + ".") and isinstance(stage.layer, Model) and not stage.layer.overrides_forward:
            call, inner = stage.outputs[0].attrs["call"], cut(stage.layer, name.removeprefix(outer + "."))
            as_layer(inner).name, vars(inner)["trainable"] = stage.layer.name, stage.layer.trainable
            inputs = [x for x, own in zip(call.inputs, stage.layer.inputs, strict=True) if own in inner.inputs]
            return as_tensors(as_layer(inner)(*inputs, training=call.training), "a model's outputs")
    if name in layer_paths(as_layer(model)):
        raise ValueError(f"{name} is inside a layer with a forward of its own, which cannot be cut; cut at that layer")
    raise KeyError(no_such_layer(name, by_name))


def cut(model: Model, name: str) -> Model:
    """Implement `Graph.until`."""
    if not isinstance(name, str):
        raise TypeError(f"a model is cut at the name of a layer, as summary() shows it, not at {name!r}")
    if model.overrides_forward:
        raise TypeError(f"{type(model).__name__} overrides forward, so it cannot be cut")
    outputs = sorted(_tensors_at(model, name), key=lambda y: y.attrs.get("position") or 0)
    needed = set(topological(outputs, (), call_inputs))
    inputs = [x for x in model.inputs if x in needed]
    result = outputs[0] if len(outputs) == 1 else outputs
    return model.constructors.graph(inputs, result, backend=model.backend, seed=model.seed)


class _Wiring(NamedTuple):
    """How a graph connects one of its layers, where the graph's list of layers does not show it."""

    previous: "weakref.ref[Layer] | None"  # The layer ahead of it in that list.
    fed_by_previous: bool  # Whether its only input is that layer's result or, for the first layer, the graph's input.
    ops_follow: bool  # Whether its result goes through ops to the next layer in the list, or to the graph's output.


_wirings: weakref.WeakKeyDictionary[Layer, _Wiring] = weakref.WeakKeyDictionary()


def _calls_behind_ops(tensors: Sequence[Tensor]) -> list[Call]:
    """Return the calls whose results reach these tensors through at least one op, and no other layer."""
    from_ops = [x for x in tensors if x.op is not layer_output]
    nodes = topological(from_ops, (), lambda node: () if node.op is layer_output else node.inputs)
    return [node.attrs["call"] for node in nodes if node.op is layer_output]


def remember_wiring(network: Network) -> None:
    """Note how a graph connects its layers, for `check_chain`. The notes outlast the graph, but not the layers."""
    calls = list(dict.fromkeys(node.attrs["call"] for node in network.nodes if node.op is layer_output))
    next_inputs = [call.inputs for call in calls[1:]] + [network.outputs]
    unused_inputs, noted = set(network.inputs), set()
    for previous, call, following in zip([None, *calls], calls, next_inputs, strict=False):
        x, *others = call.inputs
        if previous is None or (x in unused_inputs and not others):  # It starts a branch of its own.
            reference, is_fed = None, x in network.inputs
        else:
            reference, is_fed = weakref.ref(previous.layer), x.op is layer_output and x.attrs["call"] is previous
        unused_inputs.difference_update(call.inputs)
        wiring = _Wiring(reference, is_fed and not others, call in _calls_behind_ops(following))
        earlier = _wirings.get(call.layer)
        # What a graph shows must outlast a plainer use of the layer, as in a cut of that graph.
        if call.layer not in noted and (earlier is None or wiring.ops_follow or not wiring.fed_by_previous):
            _wirings[call.layer] = wiring
        noted.add(call.layer)


def _miswired_layer(chain: Sequence[Layer]) -> Layer | None:
    from_start = True  # Whether the chain has so far been the start of a graph's list.
    for position, layer in enumerate(chain):
        if (wiring := _wirings.get(layer)) is None:
            from_start = False
            continue
        if position == 0:
            from_start = wiring.previous is None
        elif wiring.previous is None or wiring.previous() is not chain[position - 1]:
            from_start = False
        elif not wiring.fed_by_previous:
            return layer
        elif from_start and not _wirings[chain[0]].fed_by_previous:
            return chain[0]
        if from_start and wiring.ops_follow:
            return layer
    return None


def check_chain(chain: Sequence[Layer]) -> None:
    """Refuse a run of a graph's layers, in the order of its list, which as a chain would compute something else."""
    if layer := _miswired_layer(chain):
        raise ValueError(
            f"{layer.label} comes from a graph with a skip connection, a branch or ops beside it, which a Sequential "
            "of the graph's layers would drop; cut the graph with graph.until(name) instead, or connect the layers "
            "anew with tn.Graph"
        )
