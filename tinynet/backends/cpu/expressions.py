"""Turning a fused loop's nodes into the map kernel's instructions."""

from collections import Counter
from typing import Any, NamedTuple, TypeAlias

from tinynet.graph.fusion import REDUCTIONS, Loop
from tinynet.graph.pointwise import add, broadcast, multiply
from tinynet.graph.reductions import reduce_sum
from tinynet.graph.tensor import Tensor, scalar
from tinynet.graph.variable import Variable

Pattern: TypeAlias = tuple[Any, ...] | str | float

# Chains that native/cpu/map.h does in one instruction, longest first. Letters are its inputs.
_CHAINS: dict[str, list[tuple[str, Pattern]]] = {
    "maximum": [
        ("normalize_relu", ("maximum", ("add", ("multiply", ("subtract", "a", "b"), "c"), "d"), 0.0)),
        ("relu", ("maximum", "a", 0.0)),
    ],
    "add": [
        ("normalize", ("add", ("multiply", ("subtract", "a", "b"), "c"), "d")),
        ("mix", ("add", ("multiply", "a", "b"), ("multiply", "c", "d"))),
        ("mul_add", ("add", ("multiply", "a", "b"), "c")),
    ],
    "multiply": [("tanh_slope", ("multiply", "a", ("subtract", 1.0, ("multiply", "b", "b"))))],
    "divide": [("over_root", ("divide", "a", ("add", ("multiply", ("sqrt", "b"), "c"), "d")))],
    "where": [("gate", ("where", "a", "b", 0.0))],
}


class Code(NamedTuple):
    """Registers are the loop's loads, its outputs, `constants`, and then temporaries."""

    instructions: list[tuple[str, int, list[int]]]
    constants: list[float]
    temporaries: int
    reductions: dict[Tensor, list[int]]  # the registers whose product each one reduces


def _match(pattern: Pattern, node: Tensor, private: set[Tensor], bound: dict[str, Tensor]) -> dict[str, Tensor] | None:
    """Bind a pattern's letters. Nodes inside a chain must be `private`: nothing else needs their values."""
    if isinstance(pattern, str):
        return bound | {pattern: node} if bound.get(pattern, node) is node else None
    if isinstance(pattern, float):
        return bound if scalar(node) == pattern else None
    if node.op.name != pattern[0] or node not in private:
        return None
    for inputs in (node.inputs, node.inputs[::-1]) if node.op in (add, multiply) else (node.inputs,):
        found: dict[str, Tensor] | None = bound
        for part, x in zip(pattern[1:], inputs, strict=True):
            if found is not None:
                found = _match(part, x, private, found)
        if found is not None:
            return found
    return None


def _select(loop: Loop) -> tuple[list[tuple[str, Tensor, list[Tensor]]], dict[Tensor, list[Tensor]]]:
    """Instructions as (name, result, inputs) in order, and the factors of each reduction."""
    uses = Counter(x for node in {*loop.nodes, *loop.outputs} for x in set(node.inputs))
    private = {node for node in loop.nodes if uses[node] == 1 and node not in loop.outputs}
    factors = {}
    for y in loop.outputs:
        if y.op in REDUCTIONS:
            x = y.inputs[0]
            factors[y] = list(x.inputs) if y.op is reduce_sum and x.op is multiply and x in private else [x]
    needed = {*loop.outputs, *(x for sources in factors.values() for x in sources)}
    steps = []
    for node in reversed(loop.nodes):
        if node in needed:
            name, inputs = node.op.name, list(node.inputs)
            for chain, pattern in _CHAINS.get(name, ()):
                if bound := _match(pattern, node, private | {node}, {}):
                    name, inputs = chain, [bound[letter] for letter in sorted(bound)]
                    break
            needed.update(inputs)
            steps.append((name, node, inputs))
    return steps[::-1], factors


def compile_loop(loop: Loop, homes: dict[Tensor, Variable]) -> Code:
    steps, factors = _select(loop)
    # New values of variables go last, or straight to their place once nothing reads the old value any more.
    steps.sort(key=lambda step: step[1] in homes)
    last_use = {x: position for position, (_, _, inputs) in enumerate(steps) for x in inputs}
    last_use |= {x: len(steps) for sources in factors.values() for x in sources}
    register = {tensor: number for number, tensor in enumerate([*loop.loads, *loop.outputs])}
    made_at = {node: position for position, (_, node, _) in enumerate(steps)}
    for _, node, inputs in list(steps):
        if node.op is broadcast and node in homes and inputs[0] in made_at and inputs[0] not in register:
            if last_use.get(homes[node], -1) <= made_at[inputs[0]]:
                register[inputs[0]] = register[node]
    numbers = {x: value for x in last_use if (value := scalar(x)) is not None}
    constants = list(dict.fromkeys(numbers.values()))
    first_constant = len(loop.loads) + len(loop.outputs)
    register |= {x: first_constant + constants.index(value) for x, value in numbers.items()}

    first_temporary = first_constant + len(constants)
    temporaries, free, instructions = 0, [], []
    for position, (name, node, inputs) in enumerate(steps):
        sources = [register[x] for x in inputs]
        free += [
            register[x] for x in dict.fromkeys(inputs) if last_use[x] == position and register[x] >= first_temporary
        ]
        if node not in register:
            if not free:
                free.append(first_temporary + temporaries)
                temporaries += 1
            register[node] = free.pop()
        if name != "broadcast" or sources != [register[node]]:
            instructions.append((name, register[node], sources))
    return Code(instructions, constants, temporaries, {y: [register[x] for x in xs] for y, xs in factors.items()})
