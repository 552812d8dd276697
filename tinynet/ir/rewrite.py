"""Walking, rebuilding and comparing graphs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from tinynet.ir.tensor import Tensor, topological
from tinynet.ir.variable import variable


def rewrite(
    outputs: Sequence[Tensor], visit: Callable[[Tensor], Tensor], given: Mapping[Tensor, Tensor] | None = None
) -> list[Tensor]:
    """Rebuild a graph, inputs first. `visit` sees each node on its new inputs; `given` replaces nodes outright."""
    done = dict(given or {})
    for node in topological(outputs, done):
        done[node] = visit(node.with_inputs([done[x] for x in node.inputs]))
    return [done[output] for output in outputs]


def consumers(nodes: Sequence[Tensor]) -> defaultdict[Tensor, list[Tensor]]:
    users = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            users[x].append(node)
    return users


def expand(node: Tensor) -> Tensor:
    """A composite node, built from the ops that define it."""
    result = node.op.rule(*node.inputs, **node.attrs)
    assert isinstance(result, Tensor)
    return result


def hashable_attr(value: object) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return tuple(map(hashable_attr, value)) if isinstance(value, list) or type(value) is tuple else value


def fingerprint(outputs: Sequence[Tensor]) -> Hashable:
    """Equal for graphs that apply the same ops and settings to the same variables."""
    places = {node: place for place, node in enumerate(topological(outputs))}
    nodes = [
        n if n.op is variable else (n.op, *map(places.get, n.inputs), *n.attrs, *map(hashable_attr, n.attrs.values()))
        for n in places
    ]
    return tuple(nodes), tuple(map(places.get, outputs))
