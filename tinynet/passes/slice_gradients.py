"""Adding up the gradients of many slices of one tensor.

Input: the gradients of strided slices of a tensor, with their ranges.
Output: the tensor's gradient, which is their sum once each is padded with zeros to the whole tensor.
Invariant: the work is about that of the slices and the tensor together. Padding each slice on its own would cost the
tensor's size every time, which is quadratic for a loop over time steps.
Method: interval partitioning (greedy colouring of an interval graph), one axis at a time. The slices of one colour do
not overlap, so they are concatenated, and only the few concatenations are added.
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

_MIN_INTERLEAVED = 3  # fewer strided slices are as cheap to pad one by one


class SliceGradient(NamedTuple):
    """The gradient of a slice, and the ranges that the slice takes from its tensor."""

    values: Tensor
    ranges: Ranges


def _splice(items: tuple[T, ...], axis: int, *new: T) -> tuple[T, ...]:
    """`items` with the one at `axis` replaced by all of `new`."""
    return (*items[:axis], *new, *items[axis + 1 :])


def _whole_ranges(shape: Shape) -> Ranges:
    return tuple(map(range, shape))


def _add_all(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def _zero_pad(part: SliceGradient, shape: Shape) -> Tensor:
    return part.values if part.ranges == _whole_ranges(shape) else embed(part.values, ranges=part.ranges, shape=shape)


def _ascending_range(indices: range) -> range:
    low, high = sorted((indices[0], indices[-1]))
    return range(low, high + 1, abs(indices.step) if len(indices) > 1 else 1)


def _ascending(part: SliceGradient) -> SliceGradient:
    """The same slice with positive steps, and a step of 1 along each axis where it has one element."""
    values, ranges = part
    if any(r.step < 0 for r in ranges):
        values = extract(values, ranges=tuple(range(len(r))[:: -1 if r.step < 0 else 1] for r in ranges))
    return SliceGradient(values, tuple(map(_ascending_range, ranges)))


def _disjoint_runs(slices: Sequence[SliceGradient], axis: int) -> list[list[SliceGradient]]:
    """Partition slices into the fewest runs in which, along `axis`, each slice ends before the next begins."""
    runs: list[list[SliceGradient]] = []
    ends: list[tuple[int, int]] = []  # a heap of (where a run ends, its index in `runs`)
    for part in sorted(slices, key=lambda part: part.ranges[axis].start):
        cells = part.ranges[axis]
        if ends and ends[0][0] <= cells.start:
            number = heapq.heappop(ends)[1]
        else:
            number = len(runs)
            runs.append([])
        runs[number].append(part)
        heapq.heappush(ends, (cells.stop, number))
    return runs


def _concatenated(run: Sequence[SliceGradient], axis: int, shape: Shape) -> Tensor:
    """Concatenate a run whose slices are whole along the other axes, with zeros in the gaps between them."""
    padded, start = [], 0
    for part in run:
        cells = part.ranges[axis]
        stop = shape[axis] if part is run[-1] else cells.stop
        shifted = _splice(part.ranges, axis, range(cells.start - start, cells.stop - start, cells.step))
        padded.append(_zero_pad(SliceGradient(part.values, shifted), _splice(shape, axis, stop - start)))
        start = stop
    return concat(*padded, axis=axis) if len(padded) > 1 else padded[0]


def _interleaved(slices: Sequence[SliceGradient], axis: int, shape: Shape) -> Tensor:
    """Add up slices that have the same step along `axis`, such as x[0::3], x[1::3] and x[2::3].

    Their intervals all overlap. With the axis reshaped to rows of `step` elements, each lies in a column of its own.
    """
    step = slices[0].ranges[axis].step
    rows = ceil_div(shape[axis], step)
    columns = []
    for values, ranges in slices:
        row, column = divmod(ranges[axis].start, step)
        ranges = _splice(ranges, axis, range(row, row + len(ranges[axis])), range(column, column + 1))
        columns.append(SliceGradient(reshape(values, shape=tuple(map(len, ranges))), ranges))
    total = sum_slice_gradients(columns, _splice(shape, axis, rows, step))
    return extract(reshape(total, shape=_splice(shape, axis, rows * step)), ranges=_whole_ranges(shape))


def sum_slice_gradients(slices: Sequence[SliceGradient], shape: Shape) -> Tensor:
    """The sum of the slices' gradients, each padded with zeros to `shape`."""
    sliced_axes = [axis for axis, size in enumerate(shape) if any(part.ranges[axis] != range(size) for part in slices)]
    if len(slices) == 1 or not sliced_axes:
        return _add_all(_zero_pad(part, shape) for part in slices)
    slices = [_ascending(part) for part in slices]

    # Slices that agree along one axis are first added up into a slab that is whole along the others. The best axis is
    # the one whose slabs cover the tensor the fewest times.
    axis = min(sliced_axes, key=lambda a: sum(map(len, {part.ranges[a] for part in slices})) / shape[a])
    by_range: defaultdict[range, list[SliceGradient]] = defaultdict(list)
    for values, ranges in slices:
        by_range[ranges[axis]].append(SliceGradient(values, _splice(ranges, axis, range(len(ranges[axis])))))
    by_step: defaultdict[int, list[SliceGradient]] = defaultdict(list)
    for cells, members in by_range.items():
        slab = sum_slice_gradients(members, _splice(shape, axis, len(cells)))
        by_step[cells.step].append(SliceGradient(slab, _splice(_whole_ranges(shape), axis, cells)))

    terms = []
    for step, slabs in by_step.items():
        if step > 1 and len(slabs) >= _MIN_INTERLEAVED and len(shape) < MAX_RANK:
            terms.append(_interleaved(slabs, axis, shape))
        else:
            terms += [_concatenated(run, axis, shape) for run in _disjoint_runs(slabs, axis)]
    return _add_all(terms)
