"""Which values a back end may compute more than once.

Fusion repeats a cheap formula in each loop that needs it, and gradients compare the results: that of a maximum goes to
the cells that equal it. So only operations whose every bit IEEE 754 defines may be repeated, and a back end must round
them alike wherever they appear. Anything else is computed once and read back.
"""

from collections import Counter
from collections.abc import Iterable

from tinynet.ir.tensor import Tensor
from tinynet.ops import pointwise
from tinynet.ops.reductions import reduce_max

# Quotients and roots are missing because a GPU only approximates them, and may do so differently in each shader.
_EXACT = {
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


def wrongly_repeated(computed: Iterable[Iterable[Tensor]], nodes: Iterable[Tensor]) -> set[Tensor]:
    """Given the pointwise tensors that each kernel computes, those of a program's `nodes` that must be stored instead.

    The input of a maximum is among them however it is computed, since one bit of difference would leave no winner.
    """
    searched = {node.inputs[0] for node in nodes if node.op is reduce_max}
    counts = Counter(x for tensors in computed for x in set(tensors))
    return {x for x, count in counts.items() if count > 1 and (x.op not in _EXACT or x in searched)}
