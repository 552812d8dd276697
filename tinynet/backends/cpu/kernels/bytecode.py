"""Compiling a fused kernel to bytecode for the elementwise interpreter.

Input: a fused kernel, and the products that the whole program has chosen to contract into multiply-adds.
Output: `Bytecode`, a list of register instructions.
Invariant: a node that several kernels compute is rounded alike in all of them. A fused multiply-add is the only
instruction that rounds differently from its parts, so `fused_products` places those once for the whole program.
Method: instruction selection by maximal munch with superinstructions, and then linear-scan register allocation.

An op that no pattern covers becomes the instruction of the same name in native/cpu/kernels/instructions.h.
"""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeAlias

from tinynet.backends.cpu.isa import elementwise_instructions
from tinynet.ir.tensor import Tensor, scalar
from tinynet.ir.variable import Variable
from tinynet.ops.pointwise import add, multiply
from tinynet.ops.reductions import REDUCTIONS, reduce_sum
from tinynet.passes.fusion import FusedKernel

# A pattern is one of these:
#   a name                          any node, which is bound to that name
#   a float                         that scalar constant
#   (op name, *patterns)            that op; "fused" is a product that is not rounded before its addition
#   ("result", name, pattern)       a node that the instruction writes as a further result
Pattern: TypeAlias = tuple[Any, ...] | str | float
Bindings: TypeAlias = dict[str, Tensor]
InteriorNodes: TypeAlias = dict[Tensor, str]  # those that a pattern may swallow, with the op name that it calls them


class _Superinstruction(NamedTuple):
    """A chain of ops that the interpreter does in one instruction. Names are listed in the order of its registers."""

    name: str
    inputs: tuple[str, ...]
    pattern: Pattern
    further_results: tuple[str, ...] = ()


def _moving_average(old: str, new: Pattern, rate: str) -> Pattern:
    return ("add", old, ("fused", rate, ("subtract", new, old)))


_ADAM_TENSORS = ("parameter", "gradient", "mean", "square")
_ADAM_SCALARS = ("step_size", "mean_rate", "square_rate", "max_square", "correction", "epsilon")
_GRADIENT_SQUARED = ("minimum", ("multiply", "gradient", "gradient"), "max_square")
_NEW_MEAN = ("result", "new_mean", _moving_average("mean", "gradient", "mean_rate"))
_NEW_SQUARE = ("result", "new_square", _moving_average("square", _GRADIENT_SQUARED, "square_rate"))
_ADAM_DIRECTION = ("divide", _NEW_MEAN, ("add", ("fused", ("sqrt", _NEW_SQUARE), "correction"), "epsilon"))
_ADAM = _Superinstruction(
    "adam",
    _ADAM_TENSORS + _ADAM_SCALARS,
    ("add", "parameter", ("fused", "step_size", _ADAM_DIRECTION)),
    further_results=("new_mean", "new_square"),
)

_NORMALIZE = ("add", ("fused", ("subtract", "x", "mean"), "scale"), "shift")
_NORMALIZE_INPUTS = ("x", "mean", "scale", "shift")

# By the op at the root of the chain, longest first.
_SUPERINSTRUCTIONS = {
    "maximum": [
        _Superinstruction("batch_norm_relu", _NORMALIZE_INPUTS, ("maximum", _NORMALIZE, 0.0)),
        _Superinstruction("relu", ("x",), ("maximum", "x", 0.0)),
    ],
    "add": [
        _ADAM,
        _Superinstruction(
            "batch_norm_backward", (*_NORMALIZE_INPUTS, "dy", "gain"), ("add", ("fused", "dy", "gain"), _NORMALIZE)
        ),
        _Superinstruction("batch_norm", _NORMALIZE_INPUTS, _NORMALIZE),
        _Superinstruction("axpby", ("x", "a", "y", "b"), ("add", ("fused", "x", "a"), ("multiply", "y", "b"))),
        _Superinstruction("mul_add", ("x", "a", "y"), ("add", ("fused", "x", "a"), "y")),
    ],
    "multiply": [
        _Superinstruction("tanh_backward", ("dy", "y"), ("multiply", "dy", ("subtract", 1.0, ("multiply", "y", "y")))),
        _Superinstruction(
            "sigmoid_backward", ("dy", "y"), ("multiply", "dy", ("subtract", "y", ("multiply", "y", "y")))
        ),
    ],
    "divide": [
        _Superinstruction(
            "divide_by_sqrt",
            ("x", "square", "scale", "epsilon"),
            ("divide", "x", ("add", ("fused", ("sqrt", "square"), "scale"), "epsilon")),
        ),
    ],
    "where": [_Superinstruction("relu_backward", ("x", "dy"), ("where", "x", "dy", 0.0))],
}


class Instruction(NamedTuple):
    """One instruction on numbered registers."""

    name: str
    result: int
    sources: list[int]  # followed by the registers of any further results


class Bytecode(NamedTuple):
    """A compiled fused kernel. Registers are its loads, its outputs, the `constants`, and then the temporaries."""

    instructions: list[Instruction]
    constants: list[float]
    temporaries: int
    reductions: dict[Tensor, list[int]]  # for each reduction, the one or two registers whose product it reduces
    may_overwrite: dict[Tensor, list[Tensor]]  # for each stored output, the loads of its type that are dead by then


class _Selected(NamedTuple):
    """An instruction before register allocation."""

    name: str
    results: list[Tensor]
    inputs: list[Tensor]


def _ordered_inputs(node: Tensor) -> list[Tensor]:
    """A node's inputs. For a commutative op the smaller comes last, where the interpreter can hoist it."""
    if node.op not in (add, multiply):
        return list(node.inputs)
    return sorted(node.inputs, key=lambda x: (x.batched, x.size), reverse=True)


def fused_products(kernels: Sequence[FusedKernel]) -> set[Tensor]:
    """The products to contract into multiply-adds: those that only one addition or sum reads, one for each at most."""
    stored = {y for kernel in kernels for y in kernel.outputs}
    nodes = stored.union(*(kernel.nodes for kernel in kernels))
    uses = Counter(x for node in nodes for x in node.inputs)
    candidates = {x for x in nodes - stored if x.op is multiply and uses[x] == 1}
    fused = set()
    for node in nodes:
        if node.op in (add, reduce_sum) and (products := [x for x in _ordered_inputs(node) if x in candidates]):
            fused.add(products[0])
    return fused


def _match(
    pattern: Pattern, node: Tensor, interior: InteriorNodes, bound: Bindings, is_result: bool = False
) -> Bindings | None:
    """Extend `bound` so that `pattern` matches `node`, or return None. Only a result need not be `interior`."""
    if isinstance(pattern, str):
        return bound | {pattern: node} if bound.get(pattern, node) is node else None
    if isinstance(pattern, float):
        return bound if scalar(node) == pattern else None
    head, *parts = pattern
    if head == "result":
        name, definition = parts
        return _match(definition, node, interior, bound | {name: node}, is_result=True)
    if head != (node.op.name if is_result else interior.get(node)):
        return None
    ordered = _ordered_inputs(node)
    for inputs in (ordered, ordered[::-1]) if node.op in (add, multiply) else (ordered,):
        found: Bindings | None = bound
        for part, x in zip(parts, inputs, strict=True):
            if found is not None:
                found = _match(part, x, interior, found)
        if found is not None:
            return found
    return None


def _adam_applies(node: Tensor, bound: Bindings, only_stored: set[Tensor]) -> bool:
    """The instruction cannot broadcast its tensors, and no earlier instruction may need its further results."""
    return (
        node.size > 1
        and all(bound[name].size == node.size for name in _ADAM_TENSORS)
        and all(bound[name].size == 1 for name in _ADAM_SCALARS)
        and all(bound[name] in only_stored for name in _ADAM.further_results)
    )


def _select_instruction(node: Tensor, interior: InteriorNodes, only_stored: set[Tensor]) -> _Selected:
    """The longest superinstruction whose pattern ends in `node`, or else the node's own instruction."""
    for candidate in _SUPERINSTRUCTIONS.get(node.op.name, ()):
        bound = _match(candidate.pattern, node, interior, {}, is_result=True)
        if bound and (candidate is not _ADAM or _adam_applies(node, bound, only_stored)):
            results = [node, *(bound[name] for name in candidate.further_results)]
            return _Selected(candidate.name, results, [bound[name] for name in candidate.inputs])
    if node.op.name not in elementwise_instructions():
        raise RuntimeError(f"the CPU back end has no instruction for {node.op.name}; add it to instructions.h")
    return _Selected(node.op.name, [node], _ordered_inputs(node))


def _select_instructions(
    kernel: FusedKernel, homes: dict[Tensor, Variable], fused: Container[Tensor], reduced: list[Tensor]
) -> list[_Selected]:
    """The instructions, in order, that compute a kernel's stored outputs and the `reduced` values."""
    uses = Counter(x for node in {*kernel.nodes, *kernel.outputs} for x in set(node.inputs))
    interior = {
        x: "fused" if x in fused else x.op.name for x in kernel.nodes if uses[x] == 1 and x not in kernel.outputs
    }
    # These have one use besides being stored into their variable.
    only_stored = {y.inputs[0] for y in kernel.outputs if y in homes and uses[y.inputs[0]] == 2}
    only_stored.intersection_update(kernel.nodes)
    needed = {*kernel.outputs, *reduced}
    selected = []
    in_order = sorted(kernel.nodes, key=lambda x: x in homes)  # variables are written last
    for node in reversed(in_order):
        if node in needed:
            instruction = _select_instruction(node, interior, only_stored)
            selected.append(instruction)
            needed = needed.difference(instruction.results).union(instruction.inputs)
    return selected[::-1]


def _allocate_temporaries(
    selected: list[_Selected], registers: dict[Tensor, int], last_use: dict[Tensor, int], first_temporary: int
) -> tuple[list[Instruction], int]:
    """Give each result that is not yet in `registers` a temporary. Returns the code and the number of temporaries."""
    instructions, temporaries = [], 0
    free: list[int] = []
    for position, (name, results, inputs) in enumerate(selected):
        sources = [registers[x] for x in inputs]
        free += sorted({registers[x] for x in inputs if last_use[x] == position and registers[x] >= first_temporary})
        for y in results:
            if y in registers:
                continue
            if not free:
                free.append(first_temporary + temporaries)
                temporaries += 1
            registers[y] = free.pop()
        result, *further_results = (registers[y] for y in results)
        copies_onto_itself = name == "broadcast" and sources == [result]
        if not copies_onto_itself:
            instructions.append(Instruction(name, result, sources + further_results))
    return instructions, temporaries


def compile_kernel(kernel: FusedKernel, homes: dict[Tensor, Variable], fused: Container[Tensor]) -> Bytecode:
    """Compile one kernel. `fused` is the `fused_products` of all the program's kernels."""
    factors = {
        y: _ordered_inputs(y.inputs[0]) if y.inputs[0] in fused else [y.inputs[0]]
        for y in kernel.outputs
        if y.op in REDUCTIONS
    }
    reduced = [x for sources in factors.values() for x in sources]
    selected = _select_instructions(kernel, homes, fused, reduced)
    defined_at = {y: position for position, instruction in enumerate(selected) for y in instruction.results}
    last_use = {x: position for position, instruction in enumerate(selected) for x in instruction.inputs}
    last_use |= dict.fromkeys(reduced, len(selected))  # reductions run after all instructions

    registers = {x: number for number, x in enumerate([*kernel.loads, *kernel.outputs])}
    for y in kernel.outputs:
        # A variable's new value is computed straight into the variable if the old value is dead by then.
        x = y.inputs[0]
        if y in homes and x in defined_at and x not in registers and last_use.get(homes[y], -1) <= defined_at[x]:
            registers[x] = registers[y]
    scalars = {x: value for x in last_use if (value := scalar(x)) is not None}
    constants = list(dict.fromkeys(scalars.values()))
    first_constant = len(kernel.loads) + len(kernel.outputs)
    registers |= {x: first_constant + constants.index(value) for x, value in scalars.items()}
    instructions, temporaries = _allocate_temporaries(selected, registers, last_use, first_constant + len(constants))

    reductions = {y: [registers[x] for x in sources] for y, sources in factors.items()}
    may_overwrite = {
        y: [x for x in kernel.loads if x.spec == y.spec and last_use[x] <= defined_at[y]]
        for y in kernel.outputs
        if y in defined_at
    }
    return Bytecode(instructions, constants, temporaries, reductions, may_overwrite)
