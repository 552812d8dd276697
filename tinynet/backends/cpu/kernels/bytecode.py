"""Turning a fused loop's nodes into the map kernel's instructions.

Several loops may compute one node, each with other instructions, and all must round it alike. A fused multiply-add is
the only instruction that rounds differently from its parts, so `fused_products` places those for the whole program.
"""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeAlias

from tinynet.ir.tensor import Tensor, scalar
from tinynet.ir.variable import Variable
from tinynet.ops.pointwise import add, multiply
from tinynet.ops.reductions import REDUCTIONS, reduce_sum
from tinynet.passes.fusion import FusedKernel

Pattern: TypeAlias = tuple[Any, ...] | str | float
Bindings: TypeAlias = dict[str, Tensor]
Names: TypeAlias = dict[Tensor, str]  # what patterns call each node


def _average(result: str, old: str, new: Pattern, rate: str) -> Pattern:
    return ("=", result, ("add", old, ("fused", rate, ("subtract", new, old))))


_MEAN = _average("x", "c", "b", "f")
_SQUARE = _average("y", "d", ("minimum", ("multiply", "b", "b"), "h"), "g")
_ADAM = ("add", "a", ("fused", "e", ("divide", _MEAN, ("add", ("fused", ("sqrt", _SQUARE), "i"), "j"))))
_NORMALIZE = ("add", ("fused", ("subtract", "a", "b"), "c"), "d")

# Chains that elementwise.h does in one instruction, longest first. Letters are its registers, in their order:
# inputs, and then the further results that "=" names.
# A "fused" product is not rounded before its addition; a "multiply" is.
_CHAINS: dict[str, list[tuple[str, Pattern]]] = {
    "maximum": [
        ("normalize_relu", ("maximum", _NORMALIZE, 0.0)),
        ("relu", ("maximum", "a", 0.0)),
    ],
    "add": [
        ("adam", _ADAM),
        ("normalize_slope", ("add", ("fused", "e", "f"), _NORMALIZE)),
        ("normalize", _NORMALIZE),
        ("mix", ("add", ("fused", "a", "b"), ("multiply", "c", "d"))),
        ("mul_add", ("add", ("fused", "a", "b"), "c")),
    ],
    "multiply": [("tanh_slope", ("multiply", "a", ("subtract", 1.0, ("multiply", "b", "b"))))],
    "divide": [("over_root", ("divide", "a", ("add", ("fused", ("sqrt", "b"), "c"), "d")))],
    "where": [("gate", ("where", "a", "b", 0.0))],
}


class Code(NamedTuple):
    """Registers are the loop's loads, its outputs, `constants`, and then temporaries."""

    instructions: list[tuple[str, int, list[int]]]
    constants: list[float]
    temporaries: int
    reductions: dict[Tensor, list[int]]  # the registers whose product each one reduces
    overwrites: dict[Tensor, list[Tensor]]  # for each stored output, the loads like it that are done with by then


class _Step(NamedTuple):
    name: str
    results: list[Tensor]
    inputs: list[Tensor]


def _ordered(node: Tensor) -> list[Tensor]:
    """Of two terms or factors the smaller comes last, where the kernel expects what it can hold in a register."""
    if node.op not in (add, multiply):
        return list(node.inputs)
    return sorted(node.inputs, key=lambda x: (x.batched, x.size), reverse=True)


def fused_products(loops: Sequence[FusedKernel]) -> set[Tensor]:
    """The products that are never rounded, since only one addition or sum reads them. An addition has one at most."""
    stored = {y for loop in loops for y in loop.outputs}
    nodes = stored.union(*(loop.nodes for loop in loops))
    uses = Counter(x for node in nodes for x in node.inputs)
    candidates = {x for x in nodes - stored if x.op is multiply and uses[x] == 1}
    terms = ([x for x in _ordered(node) if x in candidates] for node in nodes if node.op in (add, reduce_sum))
    return {products[0] for products in terms if products}


def _match(pattern: Pattern, node: Tensor, private: Names, bound: Bindings, top: bool = False) -> Bindings | None:
    """Bind a pattern's letters. Nodes inside a chain must be `private`: nothing else in the loop needs their values."""
    if isinstance(pattern, str):
        return bound | {pattern: node} if bound.get(pattern, node) is node else None
    if isinstance(pattern, float):
        return bound if scalar(node) == pattern else None
    if pattern[0] == "=":
        return _match(pattern[2], node, private, bound | {pattern[1]: node}, top=True)
    if (node.op.name if top else private.get(node)) != pattern[0]:
        return None
    ordered = _ordered(node)
    for inputs in (ordered, ordered[::-1]) if node.op in (add, multiply) else (ordered,):
        found: Bindings | None = bound
        for part, x in zip(pattern[1:], inputs, strict=True):
            if found is not None:
                found = _match(part, x, private, found)
        if found is not None:
            return found
    return None


def _step(node: Tensor, private: Names, only_copied: set[Tensor]) -> _Step:
    for name, pattern in _CHAINS.get(node.op.name, ()):
        if bound := _match(pattern, node, private, {}, top=True):
            values = [bound[letter] for letter in sorted(bound)]
            if name != "adam":
                return _Step(name, [node], values)
            # It takes four whole tensors and six numbers, and nothing before it may need its further results.
            if (
                [x.size for x in values[:10]] == [node.size] * 4 + [1] * 6
                and node.size > 1
                and only_copied.issuperset(values[10:])
            ):
                return _Step(name, [node, *values[10:]], values[:10])
    return _Step(node.op.name, [node], _ordered(node))


def _select(
    loop: FusedKernel, homes: dict[Tensor, Variable], fused: Container[Tensor]
) -> tuple[list[_Step], dict[Tensor, list[Tensor]]]:
    """The steps in order, and the factors of each reduction."""
    uses = Counter(x for node in {*loop.nodes, *loop.outputs} for x in set(node.inputs))
    private = {x: "fused" if x in fused else x.op.name for x in loop.nodes if uses[x] == 1 and x not in loop.outputs}
    only_copied = {y.inputs[0] for y in loop.outputs if y in homes and uses[y.inputs[0]] == 2}.intersection(loop.nodes)
    factors = {}
    for y in loop.outputs:
        if y.op in REDUCTIONS:
            x = y.inputs[0]
            factors[y] = _ordered(x) if x in fused else [x]
    needed = {*loop.outputs, *(x for sources in factors.values() for x in sources)}
    steps = []
    for node in sorted(loop.nodes, key=homes.__contains__)[::-1]:  # new values of variables go last
        if node in needed:
            steps.append(_step(node, private, only_copied))
            needed = needed.difference(steps[-1].results).union(steps[-1].inputs)
    return steps[::-1], factors


def compile_loop(loop: FusedKernel, homes: dict[Tensor, Variable], fused: Container[Tensor]) -> Code:
    """`fused` is the `fused_products` of all the program's loops."""
    steps, factors = _select(loop, homes, fused)
    last_use = {x: position for position, step in enumerate(steps) for x in step.inputs}
    last_use |= {x: len(steps) for sources in factors.values() for x in sources}
    register = {tensor: number for number, tensor in enumerate([*loop.loads, *loop.outputs])}
    made_at = {y: position for position, step in enumerate(steps) for y in step.results}
    for y in loop.outputs:  # a new value is computed straight into its variable if the old one is done with by then
        x = y.inputs[0]
        if y in homes and x in made_at and x not in register and last_use.get(homes[y], -1) <= made_at[x]:
            register[x] = register[y]
    numbers = {x: value for x in last_use if (value := scalar(x)) is not None}
    constants = list(dict.fromkeys(numbers.values()))
    first_constant = len(loop.loads) + len(loop.outputs)
    register |= {x: first_constant + constants.index(value) for x, value in numbers.items()}

    first_temporary = first_constant + len(constants)
    temporaries, instructions = 0, []
    free: list[int] = []
    for position, (name, results, inputs) in enumerate(steps):
        sources = [register[x] for x in inputs]
        free += sorted({register[x] for x in inputs if last_use[x] == position and register[x] >= first_temporary})
        for y in results:
            if y not in register:
                register[y] = free.pop() if free else first_temporary + temporaries
                temporaries = max(temporaries, register[y] - first_temporary + 1)
        to, *further = (register[y] for y in results)
        if name != "broadcast" or sources != [to]:
            instructions.append((name, to, sources + further))
    overwrites = {
        y: [x for x in loop.loads if x.spec == y.spec and last_use[x] <= made_at[y]]
        for y in loop.outputs
        if y in made_at
    }
    reductions = {y: [register[x] for x in sources] for y, sources in factors.items()}
    return Code(instructions, constants, temporaries, reductions, overwrites)
