"""How far the ops of a lowered graph look along one spatial axis, which says whether and how it can run on tiles."""

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.ir.tensor import Tensor, constant, input_, topological
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.integer import quantize
from tinynet.ops.movement import concat, embed, extract, reshape
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.pooling import window_argmax, window_max, window_pick, window_place
from tinynet.ops.reductions import REDUCTIONS


class Halo(NamedTuple):
    """A tensor along the axis, when the input is a cut-out of a larger one."""

    scale: Fraction  # its cells for each cell of the input
    before: int  # how many cells at each end differ from those that the whole input gives
    after: int


class ReceptiveField(NamedTuple):
    outputs: list[Halo]
    period: int  # cuts at multiples of this keep every stride in phase
    signature: Hashable  # equal for two sizes of input if they are treated alike


class _NotLocal(Exception):
    """An op looks along the whole axis, or depends on the position."""


def _edges(operand: Tensor, axis: int) -> tuple[int, int, bytes]:
    """For an unbatched operand: the cells at each end where it differs from its middle, and what it holds."""
    varies = len(operand.shape) >= -axis and operand.shape[axis] > 1
    if operand.op is not constant:
        if varies:
            raise _NotLocal
        return 0, 0, b""
    values = operand.attrs["value"]
    if not varies:  # if it varies along another axis, that axis answers for it
        return 0, 0, np.unique(values).tobytes()
    if values.size != operand.shape[axis]:
        raise _NotLocal
    values = values.ravel()
    same = np.flatnonzero(values == values[len(values) // 2])
    if len(same) != same[-1] - same[0] + 1:
        raise _NotLocal
    return int(same[0]), int(len(values) - 1 - same[-1]), np.delete(values, same[1:]).tobytes()


def _through_windows(node: Tensor, x: Halo, axis: int) -> Halo:
    wide, narrow, kernel, stride, dilation, offset = node.attrs["geometry"].axes[axis]
    span = (kernel - 1) * dilation
    if node.op in (scatter, window_place):
        first, stop = (x.before - 1) * stride + span - offset + 1, (narrow - x.after) * stride - offset
        return Halo(x.scale * stride, max(first, 0), max(wide - stop, 0))
    first, stop = ceil_div(x.before + offset, stride), (wide - 1 - x.after + offset - span) // stride + 1
    return Halo(x.scale / stride, first, max(narrow - stop, 0))


def _joined(reaches: Sequence[Halo]) -> Halo:
    if len({reach.scale for reach in reaches}) != 1:
        raise _NotLocal
    return Halo(reaches[0].scale, max(r.before for r in reaches), max(r.after for r in reaches))


def _halo(node: Tensor, sources: list[Halo], axis: int) -> tuple[Halo, Hashable]:
    """A batched node's reach, and whatever else about it must not change with the size."""
    op, x = node.op, node.inputs[0]
    if len(node.shape) <= -axis or not sources:
        raise _NotLocal
    if op in (gather, scatter, window_max, window_argmax, window_pick, window_place):
        weights = [w.attrs["value"].tobytes() for w in node.inputs[1:] if w.op is constant]
        found = _through_windows(node, _joined(sources) if op is window_place else sources[0], axis)
        found = _joined([found, sources[1]]) if op is window_pick else found
        return found, (node.attrs["geometry"].axes[axis][2:], *weights)
    if op in (extract, embed):
        cells = node.attrs["ranges"][axis]
        sign, size = (-1, x.shape[axis]) if op is extract else (1, node.shape[axis])
        scale, before, after = sources[0]
        if cells.step != 1:
            raise _NotLocal
        margins = cells.start, size - cells.stop
        return Halo(scale, max(before + sign * margins[0], 0), max(after + sign * margins[1], 0)), margins
    keeps_axis = all(source.shape[axis:][:1] == node.shape[axis:][:1] for source in node.inputs if source.batched)
    if keeps_axis and (
        op in (concat, quantize, *REDUCTIONS) or (op is reshape and x.shape[axis:] == node.shape[axis:])
    ):
        return _joined(sources), None
    if keeps_axis and op in POINTWISE:
        edges = [_edges(operand, axis) for operand in node.inputs if not operand.batched]
        return _joined([*sources, *(Halo(sources[0].scale, *edge[:2]) for edge in edges)]), tuple(edges)
    raise _NotLocal


def receptive_field(outputs: Sequence[Tensor], axis: int) -> ReceptiveField | None:
    """Along `axis`, counted from the end. None if an output may depend on cells that lie any distance away."""
    reaches: dict[Tensor, Halo] = {}
    signature: list[Hashable] = []
    try:
        for node in topological(outputs):
            detail: Hashable = None
            if node.op is input_:
                reaches[node] = Halo(Fraction(1), 0, 0)
            elif node.batched:
                reaches[node], detail = _halo(node, [reaches[x] for x in node.inputs if x.batched], axis)
            elif any(x.batched for x in node.inputs):
                raise _NotLocal
            elif node.op is constant and node.size == 1:
                detail = node.attrs["value"].tobytes()
            signature.append((node.op, reaches.get(node), detail))
    except _NotLocal:
        return None
    period = math.lcm(*(reach.scale.denominator for reach in reaches.values()))
    return ReceptiveField([reaches[y] for y in outputs], period, tuple(signature))
