"""Simplifying a tensor that a Python loop grows with `concat`.

Input: a lowered graph.
Output: the same values, where a short slice of such a tensor reads its parts, and each chain of concats is one.
Invariant: no step copies all that came before it, unless something else reads all that, and the graph stays linear.
Method: the nested concats are read as a rope (a tree whose leaves are the parts), which is sliced and then flattened.
"""

from collections.abc import Sequence

from tinynet.ir.rewrite import Match, apply_rules, rule
from tinynet.ir.tensor import Tensor
from tinynet.ops.movement import axis_index, concat, extract

_MAX_SLICED_PARTS = 8  # each is a copy of its own


def _axis(x: Tensor | None) -> int | None:
    """The axis along which a tensor is joined, if it is a concat."""
    return axis_index(x.attrs["axis"], x) if x is not None and x.op is concat else None


def is_nested(x: Tensor) -> bool:
    """Whether a tensor is a concat with a part that is a concat along the same axis."""
    return x.op is concat and _axis(x) in map(_axis, x.inputs)


@rule(extract, when=lambda match: is_nested(match.node.inputs[0]))
def _slice_parts(match: Match) -> Tensor | None:
    """A contiguous slice of nested concats is a concat of slices of the parts that it covers, if those are few."""
    (rope,), ranges = match.node.inputs, match.node.attrs["ranges"]
    axis = axis_index(rope.attrs["axis"], rope)
    wanted, pieces, pending = ranges[axis], list[Tensor](), [(rope, 0)]
    if wanted.step != 1:
        return None
    while pending and len(pieces) <= _MAX_SLICED_PARTS:  # from the last part to the first
        part, start = pending.pop()
        cells = range(max(wanted.start - start, 0), min(wanted.stop - start, part.shape[axis]))
        if cells and _axis(part) == axis:
            for inner in part.inputs:
                pending.append((inner, start))
                start += inner.shape[axis]
        elif cells:
            own = (*ranges[:axis], cells, *ranges[axis + 1 :])
            pieces.append(part if own == tuple(map(range, part.shape)) else extract(part, ranges=own))
    if len(pieces) > _MAX_SLICED_PARTS:
        return None
    return concat(*reversed(pieces), axis=axis) if len(pieces) > 1 else pieces[0]


@rule(concat, when=lambda match: is_nested(match.node))
def _flatten(match: Match) -> Tensor | None:
    """A concat takes over the parts of the concats along its axis that nothing else reads."""
    axis = axis_index(match.node.attrs["axis"], match.node)

    def is_absorbed(original: Tensor) -> bool:
        return _axis(original) == axis == _axis(match.uses.only_consumer(original))

    if is_absorbed(match.original):  # only the last of a chain is rewritten, or the work would be quadratic
        return None
    parts, pending = [], list(zip(match.node.inputs, match.original.inputs, strict=True))
    while pending:
        part, original = pending.pop()
        if is_absorbed(original):
            pending += zip(part.inputs, original.inputs, strict=True)
        else:
            parts.append(part)
    return concat(*reversed(parts), axis=axis)


def simplify_nested_concats(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same outputs, with fewer copies."""
    sliced = apply_rules("slice_concats", outputs, [_slice_parts], merge_equal=True)
    return apply_rules("flatten_concats", sliced, [_flatten])
