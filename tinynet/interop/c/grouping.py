"""Deciding which ops share a loop nest, and so which tensors are stored.

Input: the nodes that are computed at run time, in topological order.
Output: groups, in an order in which they can run.
Invariant: each node is computed once. Only the last node of a group is stored, and only that one is used outside it.
Method: epilogue fusion, from the outputs backwards. A node joins a group if all its consumers are in that group and
visit each of its elements once.

`passes.fusion` groups for back ends whose linear ops are kernels of their own. Here those join the loops as well.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from tinynet.interop.c.scalar_math import EXPRESSIONS
from tinynet.ir.tensor import Op, Shape, Tensor
from tinynet.ops.reductions import REDUCTIONS


@dataclass(eq=False)
class Group:
    """One loop nest over `shape`.

    The `producer`, if there is one, is an op with a kernel, which writes the loops. The `epilogue` is applied to each
    element: elementwise ops, and perhaps a reduction at the end. `root` is the last node of all.
    """

    root: Tensor
    shape: Shape
    epilogue: list[Tensor]
    producer: Tensor | None = None

    @property
    def nodes(self) -> list[Tensor]:
        """The producer and the epilogue, in order."""
        return self.epilogue if self.producer is None else [self.producer, *self.epilogue]


def _is_epilogue(node: Tensor) -> bool:
    return node.op in EXPRESSIONS or node.op in REDUCTIONS


def group_nodes(nodes: Sequence[Tensor], outputs: Sequence[Tensor], kernel_ops: Container[Op[...]]) -> list[Group]:
    """Partition `nodes`. One that is neither elementwise, nor a reduction, nor in `kernel_ops` stays alone."""
    groups: list[Group] = []
    readers: dict[Tensor, set[Group | None]] = defaultdict(set)  # None stands for a consumer that needs it in memory
    readers.update((y, {None}) for y in outputs)
    for node in reversed(nodes):
        group = next(iter(readers[node])) if len(readers[node]) == 1 else None
        fits = group and (node.op in EXPRESSIONS or (node.op in kernel_ops and group.producer is None))
        if group is None or not fits or group.shape != node.shape:
            group = Group(node, node.inputs[0].shape if node.op in REDUCTIONS else node.shape, [])
            groups.append(group)
        if _is_epilogue(node):
            group.epilogue.append(node)
        else:
            group.producer = node
        for x in node.inputs:
            readers[x].add(group if _is_epilogue(node) else None)
    for group in groups:
        group.epilogue.reverse()
    return groups[::-1]
