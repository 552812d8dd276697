"""The names of the layers and variables inside a model, as dotted paths like those of a PyTorch `state_dict`.

A model's layers go by their names. Those that a user's layer holds go by its attributes, as in "blocks.0.conv".
"""

from collections.abc import Collection, Iterator

from tinynet._util.names import unique_name
from tinynet.inference.interface import network_of
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.network import Network
from tinynet.serialization.traced_layer import TracedLayer

_LISTED_NAMES = 20


def _networks(layer: Layer) -> list[Network]:
    if isinstance(layer, TracedLayer):
        return [trace.network for trace in (*layer.traces, *layer.frozen_traces)]
    return [network] if (network := network_of(layer)) else []


def _held_layers(path: str, value: object, seen: set[int]) -> Iterator[tuple[str, Layer]]:
    if isinstance(value, Layer):
        yield path, value
    elif isinstance(value, list | tuple | dict) and id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _held_layers(f"{path}.{key}", item, seen)


def _children(layer: Layer) -> list[tuple[str, Layer]]:
    if networks := _networks(layer):
        return [(child.label, child) for network in networks for child in network.layers]
    return [child for name, value in vars(layer).items() for child in _held_layers(name, value, set())]


def layer_paths(root: Layer) -> dict[str, Layer]:
    """Return each layer inside `root` once, by its path, with every layer ahead of those inside it."""
    paths: dict[str, Layer] = {}
    seen = {root}

    def visit(prefix: str, layer: Layer) -> None:
        for name, child in _children(layer):
            if child not in seen:
                seen.add(child)
                paths[path := unique_name(prefix + name, paths)] = child
                visit(path + ".", child)

    visit("", root)
    return paths


def variable_paths(root: Layer) -> dict[str, Variable]:
    """Return each parameter and state variable of `root` and of the layers inside it once, by its path."""
    layers = {"": root} | {path + ".": layer for path, layer in layer_paths(root).items()}
    named = [(prefix + name, v) for prefix, layer in layers.items() for name, v in layer.variables.items()]
    for prefix, layer in layers.items():  # A graph's ops may also read variables that no layer owns.
        nodes = (node for network in _networks(layer) for node in network.nodes)
        named += [(prefix + node.name, node) for node in nodes if isinstance(node, Variable)]
    paths: dict[str, Variable] = {}
    seen: set[Variable] = set()
    for path, variable in named:
        if variable not in seen:
            seen.add(variable)
            paths[unique_name(path, paths)] = variable
    return paths


def listed(names: Collection[str]) -> str:
    """Return the first few names, for a message."""
    rest = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(map(repr, list(names)[:_LISTED_NAMES])) + rest


def no_such_layer(name: object, known: Collection[str]) -> str:
    """Return the message for a name that is not among the known ones."""
    return f"there is no layer {name!r}; choose from {listed(known)}"
