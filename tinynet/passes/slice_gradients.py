"""Adding up the gradients of many slices of one tensor.

Padding each to the whole tensor would cost its size for every slice, which is quadratic for a loop over time steps.
Slices that do not overlap are concatenated instead, so the work is about that of the slices and the tensor together.
"""

import functools
import heapq
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from tinynet._util.checks import MAX_RANK
from tinynet._util.intmath import ceil_div
from tinynet.ir.tensor import Shape, Tensor
from tinynet.ops.movement import Ranges, concat, embed, extract, reshape

T = TypeVar("T")


class Piece(NamedTuple):
    """Values, and the cells of a larger tensor that they belong to."""

    values: Tensor
    ranges: Ranges


def _replaced(items: tuple[T, ...], axis: int, *new: T) -> tuple[T, ...]:
    return (*items[:axis], *new, *items[axis + 1 :])


def _whole(shape: Shape) -> Ranges:
    return tuple(map(range, shape))


def _total(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def _padded(piece: Piece, shape: Shape) -> Tensor:
    return piece.values if piece.ranges == _whole(shape) else embed(piece.values, ranges=piece.ranges, shape=shape)


def _ascending(piece: Piece) -> Piece:
    """The same piece with positive steps, and a step of 1 along each axis where it has one cell."""
    values, ranges = piece
    if any(r.step < 0 for r in ranges):
        values = extract(values, ranges=tuple(range(len(r))[:: -1 if r.step < 0 else 1] for r in ranges))
    return Piece(
        values, tuple(range(min(r[0], r[-1]), max(r[0], r[-1]) + 1, abs(r.step) if r[1:] else 1) for r in ranges)
    )


def _tracks(pieces: Sequence[Piece], axis: int) -> list[list[Piece]]:
    """The fewest lists in which each piece ends before the next begins."""
    tracks: list[list[Piece]] = []
    ends: list[tuple[int, int]] = []  # a heap of (where a track ends, its number)
    for piece in sorted(pieces, key=lambda piece: piece.ranges[axis].start):
        cells = piece.ranges[axis]
        if ends and ends[0][0] <= cells.start:
            number = heapq.heappop(ends)[1]
        else:
            number = len(tracks)
            tracks.append([])
        tracks[number].append(piece)
        heapq.heappush(ends, (cells.stop, number))
    return tracks


def _concatenated(track: Sequence[Piece], axis: int, shape: Shape) -> Tensor:
    """Each piece is whole along the other axes. It is padded with the gap before it, and the last to the end."""
    parts, start = [], 0
    for piece in track:
        cells = piece.ranges[axis]
        stop = shape[axis] if piece is track[-1] else cells.stop
        shifted = _replaced(piece.ranges, axis, range(cells.start - start, cells.stop - start, cells.step))
        parts.append(_padded(Piece(piece.values, shifted), _replaced(shape, axis, stop - start)))
        start = stop
    return concat(*parts, axis=axis) if parts[1:] else parts[0]


def _interleaved(pieces: Sequence[Piece], axis: int, shape: Shape) -> Tensor:
    """Pieces with one step along `axis` are plain runs once that is folded into rows of so many cells."""
    step = pieces[0].ranges[axis].step
    rows = ceil_div(shape[axis], step)
    folded = []
    for values, ranges in pieces:
        row, column = divmod(ranges[axis].start, step)
        ranges = _replaced(ranges, axis, range(row, row + len(ranges[axis])), range(column, column + 1))
        folded.append(Piece(reshape(values, shape=tuple(map(len, ranges))), ranges))
    total = joined(folded, _replaced(shape, axis, rows, step))
    return extract(reshape(total, shape=_replaced(shape, axis, rows * step)), ranges=_whole(shape))


def joined(pieces: Sequence[Piece], shape: Shape) -> Tensor:
    """The sum of the pieces, each padded with zeros to `shape`."""
    axes = [axis for axis, size in enumerate(shape) if any(piece.ranges[axis] != range(size) for piece in pieces)]
    if len(pieces) == 1 or not axes:
        return _total(_padded(piece, shape) for piece in pieces)
    pieces = [_ascending(piece) for piece in pieces]

    # Pieces that agree along one axis are first joined into a slab that is whole along the others. The best axis is
    # the one whose slabs cover the tensor the fewest times.
    axis = min(axes, key=lambda a: sum(map(len, {piece.ranges[a] for piece in pieces})) / shape[a])
    alike: defaultdict[range, list[Piece]] = defaultdict(list)
    for values, ranges in pieces:
        alike[ranges[axis]].append(Piece(values, _replaced(ranges, axis, range(len(ranges[axis])))))
    by_step: defaultdict[int, list[Piece]] = defaultdict(list)
    for cells, members in alike.items():
        slab = joined(members, _replaced(shape, axis, len(cells)))
        by_step[cells.step].append(Piece(slab, _replaced(_whole(shape), axis, cells)))

    terms = []
    for step, slabs in by_step.items():
        if step > 1 and len(slabs) > 2 and len(shape) < MAX_RANK:
            terms.append(_interleaved(slabs, axis, shape))
        else:
            terms += [_concatenated(track, axis, shape) for track in _tracks(slabs, axis)]
    return _total(terms)
