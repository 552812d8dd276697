"""Deciding which values a back end may compute more than once.

Input: pointwise nodes of a lowered program, grouped by the kernel that computes them.
Output: those that must be computed once and stored instead.
Invariant: a tensor has the same bits wherever it is used. Gradients rely on that: the gradient of a maximum goes to the
elements that equal it. So only operations that IEEE 754 defines to the bit may be repeated, and a back end must round
them alike wherever they appear.
Method: a legality test for rematerialisation (producer duplication in loop fusion).
"""

from collections import Counter
from collections.abc import Iterable

from tinynet.ir.tensor import Tensor
from tinynet.ops import pointwise
from tinynet.ops.reductions import reduce_max

# Quotients and roots are missing because a GPU only approximates them, and may do so differently in each shader.
_BIT_EXACT_OPS = {
    pointwise.add,
    pointwise.subtract,
    pointwise.multiply,
    pointwise.maximum,
    pointwise.minimum,
    pointwise.greater,
    pointwise.equal,
    pointwise.where,
    pointwise.abs_,
    pointwise.floor,
    pointwise.broadcast,
}


def may_repeat(node: Tensor) -> bool:
    """Whether a pointwise node gives the same bits in every kernel. Those in `searched_tensors` are still stored."""
    return node.op in _BIT_EXACT_OPS


def searched_tensors(nodes: Iterable[Tensor]) -> set[Tensor]:
    """The inputs of maxima. They are never repeated, since with one bit of difference none would equal the maximum."""
    return {node.inputs[0] for node in nodes if node.op is reduce_max}


def wrongly_repeated(computed: Iterable[Iterable[Tensor]], nodes: Iterable[Tensor]) -> set[Tensor]:
    """Given the pointwise tensors that each kernel computes, those of a program's `nodes` that must be stored."""
    searched = searched_tensors(nodes)
    kernel_counts = Counter(x for tensors in computed for x in set(tensors))
    return {x for x, count in kernel_counts.items() if count > 1 and (not may_repeat(x) or x in searched)}
