"""Finding how far a graph's outputs look along one spatial axis, so that `predict` can run it on tiles.

Input: a graph that is lowered except for `SEEN_WHOLE`, traced for the size of one tile, and an axis.
Output: for each output, its scale and its halo. There is none if an op looks along the whole axis or depends on the
position.
Invariant: outside its halo, a tile's output equals that part of the whole image's output, provided that the tile
starts at a multiple of the period.
Method: receptive field arithmetic, as a forward dataflow analysis (halo inference for overlapped tiling).
"""

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.ir.geometry import window_extent
from tinynet.ir.tensor import Tensor, constant, input_, topological
from tinynet.ops.convolution import scatter
from tinynet.ops.integer import quantize
from tinynet.ops.movement import check_pad_widths, concat, embed, extract, reshape
from tinynet.ops.padding import pad_with_copies
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.pooling import window_pick, window_place
from tinynet.ops.reductions import REDUCTIONS
from tinynet.passes.volumes import WINDOW_OPS

# Lowered to slices, padding and 3-D windows would look as if they depended on the position.
SEEN_WHOLE = (pad_with_copies, *WINDOW_OPS)


class Halo(NamedTuple):
    """A tensor along the axis, when the graph's input is a tile of a larger image."""

    scale: Fraction  # its cells for each cell of the input
    before: int  # how many cells at its start differ from those that the whole image gives
    after: int  # likewise at its end


class ReceptiveField(NamedTuple):
    """The result of the analysis along one axis."""

    outputs: list[Halo]
    period: int  # tiles that start at multiples of this keep every stride in phase
    wrap_margin: int  # the cells of the image's far end that a tile at its edge needs, a multiple of the period
    signature: Hashable  # equal for the graphs of two input sizes only if they compute the same local function


class _NotLocal(Exception):
    """An op looks along the whole axis, or depends on the position."""


class _Border(NamedTuple):
    """An unbatched operand that is uniform along the axis but for its ends, as the divisors of average pooling are."""

    before: int
    after: int
    values: bytes  # what it holds, in a form that does not depend on its length


def _border(operand: Tensor, axis: int) -> _Border:
    """Describe an unbatched operand, or raise `_NotLocal` if it varies along the axis anywhere but at its ends."""
    varies = len(operand.shape) >= -axis and operand.shape[axis] > 1
    if operand.op is not constant:
        if varies:
            raise _NotLocal
        return _Border(0, 0, b"")
    values = operand.attrs["value"]
    if not varies:  # if it varies along another axis, the analysis of that axis judges it
        return _Border(0, 0, np.unique(values).tobytes())
    if values.size != operand.shape[axis]:
        raise _NotLocal
    values = values.ravel()
    interior = np.flatnonzero(values == values[len(values) // 2])
    first, last = int(interior[0]), int(interior[-1])
    if len(interior) != last - first + 1:
        raise _NotLocal
    return _Border(first, len(values) - 1 - last, np.delete(values, interior[1:]).tobytes())


def _union(halos: Sequence[Halo]) -> Halo:
    """The halo of a result that combines, cell by cell, tensors with these halos."""
    if len({halo.scale for halo in halos}) != 1:
        raise _NotLocal
    return Halo(halos[0].scale, max(halo.before for halo in halos), max(halo.after for halo in halos))


def _window_halo(node: Tensor, input_halos: Sequence[Halo], axis: int) -> tuple[Halo, Hashable]:
    """A result cell is valid if every input cell that it depends on is valid, and so lies inside the tile."""
    wide, narrow, kernel, stride, dilation, offset = node.attrs["geometry"].axes[axis]
    extent = window_extent(kernel, dilation)
    x = _union(input_halos) if node.op is window_place else input_halos[0]
    if node.op in (scatter, window_place):
        first_valid = (x.before - 1) * stride + extent - offset
        end_valid = (narrow - x.after) * stride - offset
        halo = Halo(x.scale * stride, max(first_valid, 0), max(wide - end_valid, 0))
    else:
        first_valid = ceil_div(x.before + offset, stride)
        end_valid = (wide - x.after + offset - extent) // stride + 1
        halo = Halo(x.scale / stride, first_valid, max(narrow - end_valid, 0))
    if node.op is window_pick:  # its taps lie on the narrow side, like its result
        halo = _union([halo, input_halos[1]])
    weights = [operand.attrs["value"].tobytes() for operand in node.inputs[1:] if operand.op is constant]
    return halo, (kernel, stride, dilation, offset, *weights)


def _crop_or_pad_halo(node: Tensor, x: Halo, axis: int) -> tuple[Halo, Hashable]:
    """Cropping removes cells from the halo, and padding adds to it."""
    cells = node.attrs["ranges"][axis]
    if cells.step != 1:
        raise _NotLocal
    sign, larger = (-1, node.inputs[0]) if node.op is extract else (1, node)
    before, after = cells.start, larger.shape[axis] - cells.stop
    return Halo(x.scale, max(x.before + sign * before, 0), max(x.after + sign * after, 0)), (before, after)


def _copied_pad_halo(node: Tensor, x: Halo, axis: int) -> tuple[Halo, Hashable]:
    """Padding adds to the halo. At the image's edge it must copy no cell of the halo at the tile's other end."""
    (source,), mode = node.inputs, node.attrs["mode"]
    before, after = check_pad_widths(source, node.attrs["widths"])[axis]
    if max(before + x.after, after + x.before) >= source.shape[axis]:
        raise _NotLocal
    return Halo(x.scale, x.before + before, x.after + after), (before, after, mode)


def _wrap_margin(halos: dict[Tensor, Halo], axis: int) -> Fraction:
    """How long a strip from the image's far end must be, if padding wraps, for every pad there to copy valid cells."""
    pads = [x for x in halos if x.op is pad_with_copies and x.shape[axis] != x.inputs[0].shape[axis]]
    if all(pad.attrs["mode"] != "wrap" for pad in pads):
        return Fraction(0)
    size = next(x.shape[axis] for x in halos if x.op is input_)
    margins = []
    for pad in pads:
        (source,), (scale, before, after) = pad.inputs, halos[pad]
        lost_cells = size * scale - source.shape[axis]  # to windows without padding, for example
        margins.append((before + after + 1 + lost_cells) / scale)
    return max(Fraction(0), *margins)


def _halo(node: Tensor, input_halos: Sequence[Halo], axis: int) -> tuple[Halo, Hashable]:
    """A batched node's halo, from those of its batched inputs, and the settings that must not change with the size."""
    op = node.op
    if len(node.shape) <= -axis or not input_halos:
        raise _NotLocal
    if op in WINDOW_OPS:
        return _window_halo(node, input_halos, axis)
    if op in (extract, embed):
        return _crop_or_pad_halo(node, input_halos[0], axis)
    if op is pad_with_copies:
        return _copied_pad_halo(node, input_halos[0], axis)
    # Any other op is local only if it leaves the axis as it is.
    if any(x.shape[axis:][:1] != node.shape[axis:][:1] for x in node.inputs if x.batched):
        raise _NotLocal
    if op in (concat, quantize, *REDUCTIONS) or (op is reshape and node.inputs[0].shape[axis:] == node.shape[axis:]):
        return _union(input_halos), None
    if op in POINTWISE:
        borders = tuple(_border(operand, axis) for operand in node.inputs if not operand.batched)
        border_halos = [Halo(input_halos[0].scale, border.before, border.after) for border in borders]
        return _union([*input_halos, *border_halos]), borders
    raise _NotLocal


def receptive_field(outputs: Sequence[Tensor], axis: int) -> ReceptiveField | None:
    """Analyse the negative `axis`. The result is None if an output may depend on cells at any distance."""
    halos: dict[Tensor, Halo] = {}
    signature: list[Hashable] = []
    try:
        for node in topological(outputs):
            settings: Hashable = None
            if node.op is input_:
                halos[node] = Halo(Fraction(1), 0, 0)
            elif node.batched:
                halos[node], settings = _halo(node, [halos[x] for x in node.inputs if x.batched], axis)
            elif any(x.batched for x in node.inputs):
                raise _NotLocal
            elif node.op is constant and node.size == 1:
                settings = node.attrs["value"].tobytes()
            signature.append((node.op, halos.get(node), settings))
    except _NotLocal:
        return None
    period = math.lcm(*(halo.scale.denominator for halo in halos.values()))
    wrap_margin = period * math.ceil(_wrap_margin(halos, axis) / period)
    return ReceptiveField([halos[y] for y in outputs], period, wrap_margin, tuple(signature))
