"""Connecting a list of layers into a chain, and refusing a list that was taken from a graph that is no chain."""

import warnings
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tinynet.ir.tensor import Shape, Tensor, topological
from tinynet.layers.base import Call, Layer
from tinynet.layers.builtin import Spatial
from tinynet.layers.network import Network, name_layers
from tinynet.layers.tracing import Input, layer_output

_SMALLEST_IMAGE_SIDE = 24  # Below this, a leading size is more likely a channel count than an image's height.


class _Wiring(NamedTuple):
    """How a graph connects one of its layers, where the graph's list of layers does not show it."""

    identity: str  # Stands for the layer and for its copies.
    previous: str | None  # The identity of the layer ahead of it in that list.
    fed_by_previous: bool  # Whether its only input is that layer's result or, for the first layer, the graph's input.
    ops_follow: bool  # Whether its result goes through ops to the next layer in the list, or to the graph's output.


def _wiring_of(layer: Layer) -> _Wiring | None:
    """Return what `remember_wiring` noted. The layer holds it as a plain tuple, which copies and pickles take along."""
    fields = vars(layer).get("_wiring")
    return _Wiring(*fields) if fields else None


def _calls_behind_ops(tensors: Sequence[Tensor]) -> list[Call]:
    """Return the calls whose results reach these tensors through at least one op, and no other layer."""
    from_ops = [x for x in tensors if x.op is not layer_output]
    nodes = topological(from_ops, (), lambda node: () if node.op is layer_output else node.inputs)
    return [node.attrs["call"] for node in nodes if node.op is layer_output]


def remember_wiring(network: Network) -> None:
    """Note how a graph connects its layers, for `checked_chain`. The notes outlast the graph."""
    calls = list(dict.fromkeys(node.attrs["call"] for node in network.nodes if node.op is layer_output))
    next_inputs = [call.inputs for call in calls[1:]] + [network.outputs]
    graph_identity = zlib.crc32(repr([(call.layer.name, len(call.inputs)) for call in calls]).encode())

    def identity(layer: Layer) -> str:
        return known.identity if (known := _wiring_of(layer)) else f"{graph_identity:x}/{layer.name}"

    unused_inputs, noted = set(network.inputs), set()
    for previous, call, following in zip([None, *calls], calls, next_inputs, strict=False):
        x, *others = call.inputs
        if previous is None or (x in unused_inputs and not others):  # It starts a branch of its own.
            reference, is_fed = None, x in network.inputs
        else:
            reference, is_fed = identity(previous.layer), x.op is layer_output and x.attrs["call"] is previous
        unused_inputs.difference_update(call.inputs)
        wiring = _Wiring(identity(call.layer), reference, is_fed and not others, call in _calls_behind_ops(following))
        earlier = _wiring_of(call.layer)
        # What a graph shows must outlast a plainer use of the layer, as in a cut of that graph.
        if call.layer not in noted and (earlier is None or wiring.ops_follow or not wiring.fed_by_previous):
            vars(call.layer)["_wiring"] = tuple(wiring)
        noted.add(call.layer)


def _miswired_layer(chain: Sequence[Layer]) -> Layer | None:
    """Return a layer at which the chain would compute something else than the graph that its layers come from.

    Two layers that were neighbours in a graph's list must have been connected directly. Ops before the first layer, or
    after any layer, count only while the chain repeats that list from its start, since it then passes for the graph.
    """
    wirings = [_wiring_of(layer) for layer in chain]
    from_start = True  # Whether the chain has so far been the start of a graph's list.
    for position, (layer, wiring) in enumerate(zip(chain, wirings, strict=True)):
        if wiring is None:
            from_start = False
            continue
        if position == 0:
            from_start = wiring.previous is None
        elif (ahead := wirings[position - 1]) is None or wiring.previous != ahead.identity:
            from_start = False
        elif not wiring.fed_by_previous:
            return layer
        elif from_start and wirings[0] and not wirings[0].fed_by_previous:
            return chain[0]
        if from_start and wiring.ops_follow:
            return layer
    return None


def checked_chain(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    """Return the layers of a chain. Refuse a run of a graph's layers that as a chain would compute something else."""
    chain = tuple(layers)
    if not chain:
        raise ValueError("a Sequential model needs at least one layer")
    for position, layer in enumerate(chain):
        if not isinstance(layer, Layer):
            raise TypeError(f"layers[{position}] must be a layer, such as tn.Flatten(), not {layer!r}")
    if miswired := _miswired_layer(chain):
        raise ValueError(
            f"{miswired.label} comes from a graph with a skip connection, a branch or ops beside it, which a "
            "Sequential of the graph's layers would drop; cut the graph with graph.until(name) instead, or connect the "
            "layers anew with tn.Graph"
        )
    return chain


def _looks_channels_last(shape: Shape) -> bool:
    """Return whether a shape looks like (H, W, C). It is valid and the data would match it, so no error would tell."""
    return len(shape) == 3 and shape[2] in (1, 3) and min(shape[:2]) >= _SMALLEST_IMAGE_SIDE


def trace_chain(chain: Sequence[Layer], input_shape: int | Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return a new input, and the result of applying the layers to it in turn."""
    name_layers(chain)
    x = y = Input(input_shape)
    if _looks_channels_last(x.shape) and any(isinstance(layer, Spatial) for layer in chain):
        wanted = (x.shape[2], *x.shape[:2])
        message = f"input_shape {x.shape} means {x.shape[0]} channels; for channels-last images, give {wanted}"
        warnings.warn(f"{message} and pass x.transpose(0, 3, 1, 2)", stacklevel=4)
    for layer in chain:
        y = layer(y)
    return x, y
