"""A `Step` whose arguments have different numbers of rows, such as the inner and the boundary points of a domain.

A program has one batch axis. Arguments with equally many rows form a group, and the shorter groups are filled up to
the longest with copies of their own rows. A weight for each row, which is 0 for the copies, keeps those out of every
sum and mean over the batch.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tinynet.ir.rewrite import Match, OpsWhere, Rule, apply_rules
from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.layers.tracing import Input
from tinynet.ops.derivatives import grad
from tinynet.ops.movement import reshape
from tinynet.ops.pointwise import add, divide, multiply, subtract
from tinynet.ops.reductions import batch_size, mean, sum_
from tinynet.passes.program import mixes_samples

_MIXED = -1  # the group of a sum of weighted terms from several groups, of which only the mean has a meaning
_ADVICE = (
    "terms from arguments with different numbers of rows can only be scaled and added up, and each is averaged over "
    "its own rows. If the rows belong together, pass equally many"
)


def row_counts(arrays: Sequence[Array]) -> list[int]:
    """Return the number of rows of each group. Group 0 is the longest."""
    return sorted({len(array) for array in arrays}, reverse=True)


def filled_up(arrays: Sequence[Array], counts: Sequence[int]) -> list[Array]:
    """Return the arrays at the length of the longest, followed by the row weights of each shorter group."""
    rows = np.arange(counts[0])
    weights = [np.where(rows < count, counts[0] / count, 0).astype(np.float32) for count in counts[1:]]
    return [array if len(array) == counts[0] else array[rows % len(array)] for array in arrays] + weights


def _commutes_with_mean(node: Tensor) -> bool:
    if node.op is multiply:
        return not all(x.batched for x in node.inputs)
    if node.op is divide:
        return not node.inputs[1].batched
    return node.op in (add, subtract, reshape, mean) or (node.op is sum_ and node.batched)


class RowGroups:
    """Rewrites a loss so that each group's copies take no part in it. `weights` are its further inputs."""

    def __init__(self, input_groups: Mapping[Tensor, int]) -> None:
        self._group_of = dict(input_groups)  # Random tensors without an argument have no group.
        self.weights = [Input(()) for _ in range(max(input_groups.values(), default=0))]

    def rewrite(self, outputs: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
        """Return the new outputs, and the group of each."""
        if not self.weights:
            return list(outputs), [0] * len(outputs)
        results = apply_rules("row_groups", outputs, [Rule("weigh_rows", OpsWhere(lambda op: True), self._visit)])
        groups = [self._group_of.get(y, 0) for y in outputs]
        if _MIXED in groups:
            raise ValueError(f"a returned value cannot be given for each sample: {_ADVICE}")
        return results, groups

    def _weighted(self, x: Tensor, group: int) -> Tensor:
        return x * self.weights[group - 1] if group > 0 else x

    def _visit(self, match: Match) -> Tensor:
        node, original = match.node, match.original
        groups = {self._group_of[x] for x in original.inputs if x in self._group_of}
        if node.op is batch_size:
            raise ValueError("ops.batch_size() is ambiguous when the arguments have different numbers of rows")
        if not groups:
            return node
        group = min(groups) if len(groups) == 1 else _MIXED
        if group == _MIXED and not _commutes_with_mean(node):
            raise ValueError(f"the loss cannot apply {node.op.name} here: {_ADVICE}")
        if node.batched:
            self._group_of[original] = group
        if len(groups) > 1:
            pairs = zip(node.inputs, original.inputs, strict=True)
            return node.with_inputs([self._weighted(x, self._group_of[before]) for x, before in pairs])
        return self._without_copies(node, group) if group > 0 else node

    def _without_copies(self, node: Tensor, group: int) -> Tensor:
        """Keep the copies out of a node of a shorter group, if it combines rows."""
        x, *others = node.inputs
        is_real = self.weights[group - 1] > 0
        if node.op is grad:
            # Where each row's gradient is its own, a copy keeps it: a zero there would give a norm's gradient NaN.
            couples_rows = not node.batched or any(map(mixes_samples, topological([x], set(others))))
            return node.with_inputs([x * is_real, *others]) if x.batched and couples_rows else node
        if node.batched:
            return node
        if node.op not in (sum_, mean):
            raise ValueError(
                "batch norm in training mode cannot take an argument that has fewer rows than another; call the "
                "model on it with training=False, or pass equally many rows"
            )
        return node.with_inputs([self._weighted(x, group) if node.op is mean else x * is_real])
