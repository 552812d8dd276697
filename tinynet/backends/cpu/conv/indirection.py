"""A geometry as lists of offsets, so that kernels meet no border, stride or dilation.

Output cells are sorted into classes whose members use the same taps: the interior, each kind of edge, and for a
deconvolution each stride phase. Phases that read the same inputs share a class, as further rows of its product.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.ir.geometry import Axis
from tinynet.ir.tensor import Array

Shifts = list[tuple[int, int]]  # (tap, shift)


class AxisRegion(NamedTuple):
    """Along one axis, at each of `positions` q: output cell q·out_step + a row's shift sums, over the terms, input
    cell q·in_step + the term's shift times the weight at the row's tap + the term's tap."""

    positions: range
    rows: Shifts
    terms: Shifts


class IndirectionBlock(NamedTuple):
    """A class in two dimensions, as offsets that add up."""

    rows: Array  # (tap, output)
    terms: Array  # (tap, input)
    cells: Array  # (input, output)
    band: tuple[float, float] = (0, 1)  # where the cells lie, from the top of the image to its bottom

    def row_lines(self, tap_stride: int = 1) -> Array:
        """The rows as a job's lines of (from, to, bias), from a weight to an output."""
        return self.rows @ [[tap_stride, 0, 0], [0, 1, 0]]

    def cell_lines(self) -> Array:
        """The cells as lines from an input to an output."""
        return self.cells @ [[1, 0, 0], [0, 1, 0]]

    def term_lines(self, tap_stride: int = 1) -> Array:
        """The terms as lines from an input to a weight."""
        return self.terms @ [[0, tap_stride, 0], [1, 0, 0]]


def main_link(links: list[IndirectionBlock]) -> IndirectionBlock:
    return max(links, key=lambda link: len(link.cells) * len(link.terms))


class AxisPlan(NamedTuple):
    """One axis of a gather or a scatter."""

    kernel: int
    in_size: int
    in_step: int
    out_size: int
    out_step: int
    phases: list[AxisRegion]  # as if the input had no end

    def band(self, segment: AxisRegion) -> tuple[float, float]:
        whole, part = self.phases[0].positions, segment.positions
        return (part.start - whole.start) / len(whole), (part.stop - whole.start) / len(whole)

    def _cuts(self, phase: AxisRegion) -> tuple[list[int], list[range], list[range]]:
        """Where a row or a term enters or leaves its tensor, and the span of each."""
        positions, rows, terms = phase
        row_spans = [_span(shift, self.out_step, self.out_size) for _, shift in rows]
        term_spans = [_span(shift, self.in_step, self.in_size) for _, shift in terms]
        cuts = {edge for span in row_spans + term_spans for edge in (span.start, span.stop) if edge in positions}
        return sorted({positions.start, positions.stop, *cuts}), row_spans, term_spans

    def classes(self) -> int:
        """At most how many segments there are."""
        return sum(len(self._cuts(phase)[0]) - 1 for phase in self.phases)

    def segments(self) -> list[AxisRegion]:
        found = []
        for phase in self.phases:
            cuts, row_spans, term_spans = self._cuts(phase)
            for start, stop in itertools.pairwise(cuts):
                if rows := [row for row, span in zip(phase.rows, row_spans, strict=True) if start in span]:
                    terms = [term for term, span in zip(phase.terms, term_spans, strict=True) if start in span]
                    found.append(AxisRegion(range(start, stop), rows, terms))
        return found


def _span(shift: int, step: int, size: int) -> range:
    return range(ceil_div(-shift, step), ceil_div(size - shift, step))


def sweep(axis: Axis, transposed: bool) -> AxisPlan:
    wide, narrow, kernel, stride, dilation, offset = axis
    if not transposed:
        terms = [(tap, tap * dilation - offset) for tap in range(kernel)]
        return AxisPlan(kernel, wide, stride, narrow, 1, [AxisRegion(range(narrow), [(0, 0)], terms)])
    period = stride // math.gcd(stride, dilation)  # taps this far apart land on the same phase
    firsts = {tap * dilation % stride: tap for tap in range(min(kernel, period))}
    rows_of: dict[tuple[tuple[int, int], ...], Shifts] = {}
    for phase in range(min(stride, wide + offset)):
        first = firsts.get(phase, kernel)
        shared = tuple((tap - first, -(tap * dilation // stride)) for tap in range(first, kernel, period))
        rows_of.setdefault(shared, []).append((first if shared else 0, phase - offset))
    positions = range(offset // stride, (wide - 1 + offset) // stride + 1)
    return AxisPlan(
        kernel, narrow, 1, wide, stride, [AxisRegion(positions, rows, list(t)) for t, rows in rows_of.items()]
    )


def outer(*parts: Array) -> Array:
    """Every sum of one row from each part, the last part changing fastest."""
    total = parts[0]
    for part in parts[1:]:
        total = (total[:, None] + part).reshape(-1, part.shape[1])
    return total


def steps(counts: int | Sequence[int] | Array, *strides: int) -> Array:
    """A row of multiples of `strides` for each of 0..counts, or for each of the given counts."""
    return (np.arange(counts) if isinstance(counts, int) else np.asarray(counts))[:, None] * strides


def covering(length: int, vector: int) -> Array:
    """Where the vectors start that cover a run of at least one, the last reaching back from its end."""
    return np.minimum(np.arange(0, length, vector), length - vector)


Locator = Callable[[int], int]  # from a shift along one axis to an offset


def link(
    down: AxisRegion,
    across: AxisRegion,
    kernel_width: int,
    inputs: tuple[Locator, Locator],
    outputs: tuple[Locator, Locator],
    cells: Array,
    band: tuple[float, float] = (0, 1),
) -> IndirectionBlock:
    def pairs(ys: Shifts, xs: Shifts, locate: tuple[Locator, Locator]) -> Array:
        offsets = [(ty * kernel_width + tx, locate[0](y) + locate[1](x)) for ty, y in ys for tx, x in xs]
        return np.array(offsets, np.int64).reshape(-1, 2)

    return IndirectionBlock(
        pairs(down.rows, across.rows, outputs), pairs(down.terms, across.terms, inputs), cells, band
    )


def exact_links(y: AxisPlan, x: AxisPlan, in_cell: int, out_cell: int, within: Array) -> list[IndirectionBlock]:
    """Links on tensors as they lie: cells so many words apart, and the (input, output) offsets `within` each."""
    in_row, out_row = x.in_size * in_cell, x.out_size * out_cell
    inputs, outputs = (in_row.__mul__, in_cell.__mul__), (out_row.__mul__, out_cell.__mul__)
    runs = [(s, outer(steps(s.positions, x.in_step * in_cell, x.out_step * out_cell), within)) for s in x.segments()]
    links = []
    for down in y.segments():
        starts = steps(down.positions, y.in_step * in_row, y.out_step * out_row)
        for across, run in runs:
            band = y.band(down) if len(y.phases[0].positions) > 1 else x.band(across)
            links.append(link(down, across, x.kernel, inputs, outputs, outer(starts, run), band))
    return links
