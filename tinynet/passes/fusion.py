"""Grouping the pointwise ops and reductions of a lowered program into loops."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tinynet.ir.tensor import Shape, Tensor, scalar, topological
from tinynet.ops import pointwise
from tinynet.ops.movement import reshape, storage
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.reductions import REDUCTIONS, batch_size
from tinynet.passes.recomputation import wrongly_repeated

MAX_NODES = 32  # in one loop
MAX_OPERANDS = 12  # loads and outputs of one loop together

_SLOW = (pointwise.exp, pointwise.log, pointwise.log1p, pointwise.tanh, pointwise.sigmoid, pointwise.sqrt)
_COST = dict.fromkeys(_SLOW, 8) | {pointwise.divide: 3}
_RECOMPUTED = 5  # the cost up to which computing a value again beats storing it


@dataclass(eq=False)
class FusedKernel:
    """One pass over `shape`, and over the batch if `batched`.

    It reads `loads`, which broadcast, computes the pointwise `nodes` in order (their other inputs are scalar
    constants), and writes `outputs`: some of `nodes`, and reductions of loads or nodes, all to one shape.
    """

    shape: Shape
    batched: bool
    loads: list[Tensor] = field(default_factory=list)
    nodes: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


Kernel: TypeAlias = FusedKernel | Tensor


def reads(kernel: Kernel) -> Sequence[Tensor]:
    return kernel.loads if isinstance(kernel, FusedKernel) else kernel.inputs


def writes(kernel: Kernel) -> Sequence[Tensor]:
    return kernel.outputs if isinstance(kernel, FusedKernel) else (kernel,)


def _space(node: Tensor) -> tuple[Shape, bool]:
    node = node.inputs[0] if node.op in REDUCTIONS else node
    return node.shape, node.batched


def _without(tensors: list[Tensor], others: list[Tensor]) -> list[Tensor]:
    known = set(others)  # searching a list would call `Tensor.__eq__` for each item
    return [x for x in tensors if x not in known]


def _expression(root: Tensor, stored: set[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The loads and the pointwise nodes that give `root` from stored tensors."""
    loads, nodes = [], []
    for node in topological([root], inputs_of=lambda n: n.inputs if n is root or n not in stored else ()):
        if node.op in POINTWISE and (node is root or node not in stored):
            nodes.append(node)
        elif node is not root and scalar(node) is None:
            loads.append(node)
    return loads, nodes


def _cut_long_expressions(nodes: Sequence[Tensor], stored: set[Tensor]) -> None:
    behind: dict[Tensor, set[Tensor]] = {}
    scalars = {node for node in nodes if scalar(node) is not None}
    for node in nodes:
        if node.op in POINTWISE:
            while True:
                inlined = [x for x in node.inputs if x not in stored]
                parts = behind[node] = set(node.inputs).union(*(behind[x] for x in inlined))
                if len(parts) < MAX_OPERANDS:
                    break
                loads = len((parts & stored) - scalars)
                if loads < MAX_OPERANDS - 1 and len(parts - stored) < MAX_NODES - 1:
                    break
                stored.add(max(inlined, key=lambda x: len(behind[x])))


class _Grouping:
    """Kernels for the stored tensors. A kernel's level is one more than that of the latest kernel that it reads."""

    def __init__(self, stored: set[Tensor]) -> None:
        self.stored = stored
        self.kernels: list[Kernel] = []
        self.level: dict[Kernel, int] = {}
        self.writer: dict[Tensor, Kernel] = {}
        self.touching: dict[Tensor, list[FusedKernel]] = {}
        self.consumed: set[Kernel] = set()

    def _writers(self, tensors: Iterable[Tensor]) -> list[Kernel]:
        return [self.writer[x] for x in map(storage, tensors) if x in self.writer]

    def _level_after(self, tensors: Iterable[Tensor]) -> int:
        return 1 + max((self.level[kernel] for kernel in self._writers(tensors)), default=0)

    def _place(self, kernel: Kernel, node: Tensor, sources: Sequence[Tensor]) -> None:
        if kernel not in self.level:
            self.kernels.append(kernel)
        self.level[kernel] = max(self.level.get(kernel, 0), self._level_after(sources))
        self.consumed.update(self._writers(sources))
        self.writer[node] = kernel

    def _can_join(self, loop: FusedKernel, root: Tensor, loads: list[Tensor], nodes: list[Tensor]) -> bool:
        if (loop.shape, loop.batched) != _space(root):
            return False
        outside = _without(loads, loop.nodes)
        early, late = sorted((self._level_after(outside), self.level[loop]))
        # Joining delays one or the other, which a loop that is being read cannot bear, nor scalars that others await.
        may_wait = (loop.batched or loop.shape) and (loop not in self.consumed or late == self.level[loop])
        return (
            loop not in self._writers(outside)
            and (bool(may_wait) or early == late or not outside)
            and (root.op in POINTWISE or all(y.op in POINTWISE or y.spec == root.spec for y in loop.outputs))
            and len({*loop.loads, *outside}) + len(loop.outputs) < MAX_OPERANDS
            and len({*loop.nodes, *nodes}) <= MAX_NODES
        )

    def add(self, root: Tensor) -> None:
        if root.op not in POINTWISE and root.op not in REDUCTIONS:
            self._place(root, root, root.inputs)
            return
        loads, nodes = _expression(root, self.stored)
        space = _space(root)
        shared = [x for x in loads if (x.shape, x.batched) == space]
        near = dict.fromkeys(loop for x in shared for loop in reversed(self.touching.get(x, ())))
        loop = next((loop for loop in near if self._can_join(loop, root, loads, nodes)), None) or FusedKernel(*space)
        outside = _without(loads, loop.nodes)
        loop.loads += _without(outside, loop.loads)
        loop.nodes += _without(nodes, loop.nodes)
        loop.outputs.append(root)
        self._place(loop, root, outside)
        for x in (*shared, root):
            self.touching.setdefault(x, []).append(loop)

    def worth_storing(self) -> set[Tensor]:
        """Values that several loops compute, and that cost more to compute than to load."""
        loops = [kernel for kernel in self.kernels if isinstance(kernel, FusedKernel)]
        uses = Counter(node for loop in loops for node in loop.nodes)
        found = set()
        for node in (node for loop in loops for node in loop.nodes):
            for x in node.inputs:
                if uses[x] > uses[node] and x not in self.stored:
                    loads, nodes = _expression(x, self.stored)
                    if (
                        sum(_COST.get(n.op, 1) for n in nodes) > _RECOMPUTED
                        or [n.spec for n in loads].count(x.spec) > 1
                    ):
                        found.add(x)
        return found


def fuse(nodes: Sequence[Tensor], wanted: Iterable[Tensor], phase: Callable[[Tensor], int]) -> list[Kernel]:
    """Kernels that leave `wanted` in memory, ordered by phase and then as early as each can run.

    Inputs, variables, constants and reshapes need no kernel. A loop never spans two phases.
    """
    stored = set(wanted)
    for node in nodes:
        fusable = node.op in POINTWISE or node.op in REDUCTIONS
        if node.op not in POINTWISE:
            stored.add(node)
        space = _space(node)
        for x in node.inputs:
            if not fusable or (x.shape, x.batched) != space:
                stored.add(x)
    while True:
        kernels = _kernels(nodes, stored, phase)
        if not (more := wrongly_repeated((k.nodes for k in kernels if isinstance(k, FusedKernel)), nodes)):
            return kernels
        stored |= more


def _kernels(nodes: Sequence[Tensor], stored: set[Tensor], phase: Callable[[Tensor], int]) -> list[Kernel]:
    """Adds to `stored` whatever else is better kept in memory."""
    kernels: list[Kernel] = []
    _cut_long_expressions(nodes, stored)
    for number in sorted(set(map(phase, nodes)), reverse=True):  # a phase may ask earlier ones to store more
        so_far = [node for node in nodes if phase(node) <= number]
        own = [n for n in so_far if phase(n) == number and n.op is not reshape and (n.inputs or n.op is batch_size)]
        while True:
            grouping = _Grouping(stored)
            for node in own:
                if node in stored:
                    grouping.add(node)
            if not (more := grouping.worth_storing()):
                break
            stored |= more
            _cut_long_expressions(so_far, stored)
        kernels[:0] = sorted(grouping.kernels, key=grouping.level.__getitem__)
    return kernels
