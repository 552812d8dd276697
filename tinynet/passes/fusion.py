"""Fusing the pointwise ops and reductions of a lowered program into loops.

Input: the nodes of a lowered program, the tensors that must end up in memory, and a phase for each node.
Output: kernels in an order in which they can run. A kernel is a `FusedKernel`, or one node of any other op.
Invariant: a kernel reads only tensors that are stored, and that earlier kernels write. A fused kernel stays within one
phase and within `MAX_NODES` and `MAX_OPERANDS`, and repeats only what `recomputation` allows.
Method: greedy loop fusion. Each stored tensor inlines its unstored producers (vertical fusion, with duplication), and
then joins a loop that touches the same data (horizontal, multi-output fusion). Whenever that repeats too much work, or
work that may not be repeated, more tensors are stored and the grouping starts again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tinynet.ir.tensor import Shape, Tensor, scalar, topological
from tinynet.ops import pointwise
from tinynet.ops.movement import reshape, storage
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.reductions import REDUCTIONS, batch_size
from tinynet.passes.recomputation import wrongly_repeated

MAX_NODES = 32  # in one fused kernel
MAX_OPERANDS = 12  # the loads and outputs of one fused kernel together

# Costs for each element, in units of one addition, which is the cost of any op that is not listed.
_SLOW_OPS = (
    pointwise.exp,
    pointwise.log,
    pointwise.log1p,
    pointwise.tanh,
    pointwise.sigmoid,
    pointwise.sqrt,
    pointwise.sin,
    pointwise.cos,
)
_OP_COSTS = dict.fromkeys(_SLOW_OPS, 8) | {pointwise.divide: 3}
_MAX_RECOMPUTED_COST = 5  # up to here, computing a value again is cheaper than storing and loading it


@dataclass(eq=False)
class FusedKernel:
    """One loop over `shape`, and over the batch if `batched`.

    It reads `loads`, which broadcast, and computes the pointwise `nodes` in order; their other inputs are scalar
    constants. It writes `outputs`, which are some of `nodes`, and reductions of loads or nodes that all have one shape.
    """

    shape: Shape
    batched: bool
    loads: list[Tensor] = field(default_factory=list)
    nodes: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


Kernel: TypeAlias = FusedKernel | Tensor


def reads(kernel: Kernel) -> Sequence[Tensor]:
    """The tensors that a kernel reads from memory."""
    return kernel.loads if isinstance(kernel, FusedKernel) else kernel.inputs


def writes(kernel: Kernel) -> Sequence[Tensor]:
    """The tensors that a kernel writes to memory."""
    return kernel.outputs if isinstance(kernel, FusedKernel) else (kernel,)


def _is_fusable(node: Tensor) -> bool:
    return node.op in POINTWISE or node.op in REDUCTIONS


def _iteration_space(node: Tensor) -> tuple[Shape, bool]:
    """The shape that a loop for `node` runs over, and whether it runs over the batch too."""
    node = node.inputs[0] if node.op in REDUCTIONS else node
    return node.shape, node.batched


def _without(tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    excluded = set(others)  # searching a list would call the slow `Tensor.__eq__` for each item
    return [x for x in tensors if x not in excluded]


class _Expression(NamedTuple):
    """How a tensor is computed from stored ones."""

    loads: list[Tensor]
    nodes: list[Tensor]  # pointwise, in topological order


def _inline(root: Tensor, stored: set[Tensor]) -> _Expression:
    """The expression for `root`, with every producer that is not stored inlined."""
    loads, nodes = [], []
    for node in topological([root], inputs_of=lambda x: x.inputs if x is root or x not in stored else ()):
        if node.op in POINTWISE and (node is root or node not in stored):
            nodes.append(node)
        elif node is not root and scalar(node) is None:
            loads.append(node)
    return _Expression(loads, nodes)


def _cut_long_expressions(nodes: Sequence[Tensor], stored: set[Tensor]) -> None:
    """Add tensors to `stored` until each expression fits one kernel, always cutting off its largest operand."""
    subexpressions: dict[Tensor, set[Tensor]] = {}  # all that a node's expression loads or computes, but for the node
    scalars = {node for node in nodes if scalar(node) is not None}
    for node in nodes:
        if node.op not in POINTWISE:
            continue
        while True:
            inlined = [x for x in node.inputs if x not in stored]
            parts = subexpressions[node] = set(node.inputs).union(*(subexpressions[x] for x in inlined))
            if len(parts) < MAX_OPERANDS:  # the common case, which needs no counting
                break
            load_count, node_count = len((parts & stored) - scalars), len(parts - stored)
            if load_count + 1 < MAX_OPERANDS and node_count + 1 < MAX_NODES:
                break
            stored.add(max(inlined, key=lambda x: len(subexpressions[x])))


class _Grouping:
    """One attempt at grouping stored tensors into kernels. Tensors are added in topological order.

    A kernel's *level* is one more than the highest level among the kernels whose results it reads. Sorting by level
    gives a valid order, provided that a kernel's level never rises once another kernel reads from it.
    """

    def __init__(self, stored: set[Tensor]) -> None:
        self._stored = stored
        self._levels: dict[Kernel, int] = {}  # of every kernel so far, in the order of their creation
        self._writer_of: dict[Tensor, Kernel] = {}
        self._loops_touching: dict[Tensor, list[FusedKernel]] = {}  # those that load or write all of a tensor
        self._has_readers: set[Kernel] = set()

    def kernels(self) -> list[Kernel]:
        """The kernels, each as early as it can run."""
        return sorted(self._levels, key=self._levels.__getitem__)

    def add(self, root: Tensor) -> None:
        """Have a kernel write `root`: a loop that shares data with it if one can, or else a new kernel."""
        if not _is_fusable(root):
            self._record(root, root, root.inputs)
            return
        expression = _inline(root, self._stored)
        space = _iteration_space(root)
        full_loads = [x for x in expression.loads if (x.shape, x.batched) == space]
        candidates = dict.fromkeys(loop for x in full_loads for loop in reversed(self._loops_touching.get(x, ())))
        loop = next((loop for loop in candidates if self._can_join(loop, root, expression)), FusedKernel(*space))
        memory_loads = _without(expression.loads, loop.nodes)
        loop.loads += _without(memory_loads, loop.loads)
        loop.nodes += _without(expression.nodes, loop.nodes)
        loop.outputs.append(root)
        self._record(loop, root, memory_loads)
        for x in (*full_loads, root):
            self._loops_touching.setdefault(x, []).append(loop)

    def _writers(self, tensors: Iterable[Tensor]) -> list[Kernel]:
        return [self._writer_of[x] for x in map(storage, tensors) if x in self._writer_of]

    def _level_after(self, tensors: Iterable[Tensor]) -> int:
        """The lowest level at which all of `tensors` can be read."""
        return 1 + max((self._levels[kernel] for kernel in self._writers(tensors)), default=0)

    def _record(self, kernel: Kernel, output: Tensor, loads: Sequence[Tensor]) -> None:
        self._levels[kernel] = max(self._levels.get(kernel, 0), self._level_after(loads))
        self._has_readers.update(self._writers(loads))
        self._writer_of[output] = kernel

    def _can_join(self, loop: FusedKernel, root: Tensor, expression: _Expression) -> bool:
        if (loop.shape, loop.batched) != _iteration_space(root):
            return False
        memory_loads = _without(expression.loads, loop.nodes)
        if loop in self._writers(memory_loads):  # such as a reduction, which is complete only once the loop has ended
            return False
        if memory_loads and not self._can_share_level(loop, self._level_after(memory_loads)):
            return False
        if root.op in REDUCTIONS and any(y.op in REDUCTIONS and y.spec != root.spec for y in loop.outputs):
            return False
        operand_count = len({*loop.loads, *memory_loads}) + len(loop.outputs) + 1
        return operand_count <= MAX_OPERANDS and len({*loop.nodes, *expression.nodes}) <= MAX_NODES

    def _can_share_level(self, loop: FusedKernel, level: int) -> bool:
        """Whether `loop` can take on work that could run at `level`. The earlier one then waits for the other."""
        loop_level = self._levels[loop]
        if level == loop_level:
            return True
        if not loop.batched and not loop.shape:
            return False  # fusing scalars saves next to nothing, and delaying one delays all the kernels that need it
        return level < loop_level or loop not in self._has_readers

    def worth_storing(self) -> set[Tensor]:
        """The values that several loops compute, and that cost more to compute than to load."""
        computed = [node for kernel in self._levels if isinstance(kernel, FusedKernel) for node in kernel.nodes]
        loop_counts = Counter(computed)
        # An input that more loops compute than its consumer is the root of a duplicated expression.
        duplicated = {x for node in computed for x in node.inputs if loop_counts[x] > loop_counts[node]}
        return {x for x in duplicated if x not in self._stored and self._is_costly(x)}

    def _is_costly(self, x: Tensor) -> bool:
        """Whether computing `x` takes much arithmetic, or loads more tensors of its size than storing it would."""
        loads, nodes = _inline(x, self._stored)
        arithmetic = sum(_OP_COSTS.get(node.op, 1) for node in nodes)
        return arithmetic > _MAX_RECOMPUTED_COST or sum(load.spec == x.spec for load in loads) > 1


def _needs_kernel(node: Tensor) -> bool:
    """Inputs, variables, constants and reshapes are in memory already."""
    return node.op is batch_size or (bool(node.inputs) and node.op is not reshape)


def _never_inlined(nodes: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that are not pointwise, and those that an unfusable op or a loop of another shape reads."""
    stored = set()
    for node in nodes:
        if node.op not in POINTWISE:
            stored.add(node)
        fusable, space = _is_fusable(node), _iteration_space(node)
        for x in node.inputs:
            if not fusable or (x.shape, x.batched) != space:
                stored.add(x)
    return stored


def _group_phases(nodes: Sequence[Tensor], stored: set[Tensor], phase: Callable[[Tensor], int]) -> list[Kernel]:
    """The kernels of all phases. This adds to `stored` whatever else is better kept in memory."""
    kernels: list[Kernel] = []
    _cut_long_expressions(nodes, stored)
    for current in sorted(set(map(phase, nodes)), reverse=True):  # a phase may make earlier ones store more
        available = [node for node in nodes if phase(node) <= current]
        members = [node for node in available if phase(node) == current and _needs_kernel(node)]
        while True:
            grouping = _Grouping(stored)
            for node in members:
                if node in stored:
                    grouping.add(node)
            if not (costly := grouping.worth_storing()):
                break
            stored |= costly
            _cut_long_expressions(available, stored)
        kernels = grouping.kernels() + kernels
    return kernels


def fuse(nodes: Sequence[Tensor], required: Iterable[Tensor], phase: Callable[[Tensor], int]) -> list[Kernel]:
    """Kernels that leave `required` in memory, ordered by phase and then as early as each can run."""
    stored = {*required, *_never_inlined(nodes)}
    while True:
        kernels = _group_phases(nodes, stored, phase)
        repeated = wrongly_repeated((kernel.nodes for kernel in kernels if isinstance(kernel, FusedKernel)), nodes)
        if not repeated:
            return kernels
        stored |= repeated
