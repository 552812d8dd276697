"""Summing the gradient of a max pool before it is spread out.

Input and output: a lowered program. Batch norm's backward pass sums the gradient that a max pool has placed on its
large input, where most cells get none. As placing is the adjoint of picking, Σ place(d) · f = Σ d · pick(f). The
forward pass picks f while it has the windows at hand, and the smaller sum then fits in the epilogue of the op that
computes d.
"""

from collections.abc import Callable

from tinynet.ir.rewrite import Match, rule
from tinynet.ir.tensor import Tensor, scalar
from tinynet.ops.pointwise import multiply, where
from tinynet.ops.pooling import window_argmax, window_max, window_pick, window_place
from tinynet.ops.reductions import reduce_sum

_MAX_FACTORS = 4

_Picker = Callable[[Tensor], Tensor | None]


def _picker(taps: Tensor) -> _Picker:
    """Gives a factor's value at the maximum of each window; None for a factor that is not that simple."""
    (searched,), geometry = taps.inputs, taps.attrs["geometry"]

    def pick(x: Tensor) -> Tensor | None:
        if x is searched:
            return window_max(x, geometry=geometry)
        if x.spec == searched.spec:
            return window_pick(x, taps, geometry=geometry)
        return x if set(x.shape[-len(geometry.axes) :]) <= {1} else None

    return pick


def _by_window(x: Tensor, factors: int = _MAX_FACTORS) -> tuple[Tensor, _Picker] | None:
    """The terms of each window, if `x` is a placed gradient times some factors."""
    if x.op is window_place:
        values, taps = x.inputs
        return (values, _picker(taps)) if taps.op is window_argmax and taps.attrs == x.attrs else None
    gated = x.op is where and scalar(x.inputs[2]) == 0
    if not factors or not (gated or x.op is multiply):
        return None
    for factor, placed in [x.inputs[:2]] if gated else [x.inputs, x.inputs[::-1]]:
        found = _by_window(placed, factors - 1) if placed.spec == x.spec else None
        if found and (picked := found[1](factor)) is not None:
            return where(picked, found[0], 0.0) if gated else picked * found[0], found[1]
    return None


@rule(reduce_sum)
def sum_by_window(match: Match) -> Tensor | None:
    node = match.node
    over_cells = set(node.attrs["axes"]).issuperset(range(1, len(node.shape)))
    found = _by_window(node.inputs[0]) if over_cells else None
    return found and reduce_sum(found[0], **node.attrs)
