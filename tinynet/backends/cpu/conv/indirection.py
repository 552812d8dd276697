"""Indirection tables: a geometry as lists of offsets, so that the kernels meet no padding, stride or dilation.

Input: the axes of a gather or a scatter, and the strides of its tensors.
Output: `IndirectionBlock`s, which a caller combines with channel offsets into the M, N and K tables of a GEMM.
Invariant: every output cell is in exactly one block, and every offset in a block lies inside its tensor.
Method: indirect convolution (Dukhan, 2019), with separable offsets in place of a pointer for each cell and tap.
Padding is handled by index-set splitting, and a deconvolution by sub-pixel (polyphase) decomposition.

The cells of a block all use the same taps. There is a block for the interior and one for each kind of edge, in each
stride phase of a deconvolution. Phases that read the same input cells share a block, and act like further output
channels in its GEMM.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.ir.geometry import Axis
from tinynet.ir.tensor import Array

TapShifts: TypeAlias = list[tuple[int, int]]  # pairs of a tap and a shift in cells
Locator: TypeAlias = Callable[[int], int]  # from a shift along one axis to an offset in words
Interval: TypeAlias = tuple[float, float]  # a part of an image, from 0 at its top to 1 at its bottom
WHOLE: Interval = (0, 1)


class AxisRegion(NamedTuple):
    """Positions along one axis that use the same taps. For each position q and each (p, out_shift) in `phases`:

    output[q·out_step + out_shift] = the sum over (t, in_shift) in `taps` of input[q·in_step + in_shift] · weight[p + t]
    """

    positions: range
    phases: TapShifts  # a gather has only (0, 0)
    taps: TapShifts


class IndirectionBlock(NamedTuple):
    """The product of two `AxisRegion`s. An address is the sum of one row's offset from each of the three arrays."""

    phases: Array  # rows of (tap, output offset)
    taps: Array  # rows of (tap, input offset)
    positions: Array  # rows of (input offset, output offset)
    interval: Interval = WHOLE  # where the positions lie

    def phase_table(self, tap_stride: int = 1) -> Array:
        """The phases as M or N entries: (weight offset, output offset, 0)."""
        return self.phases @ [[tap_stride, 0, 0], [0, 1, 0]]

    def position_table(self) -> Array:
        """The positions as M or N entries: (input offset, output offset, 0)."""
        return self.positions @ [[1, 0, 0], [0, 1, 0]]

    def tap_table(self, tap_stride: int = 1) -> Array:
        """The taps as the M or N entries of a weight gradient: (input offset, weight offset, 0)."""
        return self.taps @ [[0, tap_stride, 0], [1, 0, 0]]


def largest_block(blocks: list[IndirectionBlock]) -> IndirectionBlock:
    """The block with the most work, which is usually the interior."""
    return max(blocks, key=lambda block: len(block.positions) * len(block.taps))


class AxisPlan(NamedTuple):
    """One axis of a gather or a scatter, seen from input to output."""

    kernel: int
    in_size: int
    in_step: int
    out_size: int
    out_step: int
    unbounded: list[AxisRegion]  # one for each set of phases, as if the tensors had no edges; all have one range

    @property
    def positions(self) -> range:
        return self.unbounded[0].positions

    def interval(self, region: AxisRegion) -> Interval:
        """Where a region lies along the axis."""
        whole, part = self.positions, region.positions
        return (part.start - whole.start) / len(whole), (part.stop - whole.start) / len(whole)

    def _cuts(self, region: AxisRegion) -> tuple[list[int], list[range], list[range]]:
        """The positions where a phase or a tap enters or leaves its tensor, and the valid positions of each."""
        positions, phases, taps = region
        phase_spans = [valid_positions(shift, self.out_step, self.out_size) for _, shift in phases]
        tap_spans = [valid_positions(shift, self.in_step, self.in_size) for _, shift in taps]
        cuts = {edge for span in phase_spans + tap_spans for edge in (span.start, span.stop) if edge in positions}
        return sorted({positions.start, positions.stop, *cuts}), phase_spans, tap_spans

    def inside_fraction(self) -> float:
        """The share of the pairs of a position and a tap that do not fall in the padding."""
        shifts = [shift for region in self.unbounded for _, shift in region.taps]
        spans = [valid_positions(shift, self.in_step, self.in_size) for shift in shifts]
        first, stop = self.positions.start, self.positions.stop
        inside = sum(len(range(max(span.start, first), min(span.stop, stop))) for span in spans)
        return inside / (len(shifts) * len(self.positions))

    def max_regions(self) -> int:
        """An upper bound on the number of `regions`, which is cheaper than listing them."""
        return sum(len(self._cuts(region)[0]) - 1 for region in self.unbounded)

    def regions(self) -> list[AxisRegion]:
        """The axis cut into regions, each with only the phases and taps that stay inside the tensors."""
        found = []
        for region in self.unbounded:
            cuts, phase_spans, tap_spans = self._cuts(region)
            for start, stop in itertools.pairwise(cuts):
                if phases := [phase for phase, span in zip(region.phases, phase_spans, strict=True) if start in span]:
                    taps = [tap for tap, span in zip(region.taps, tap_spans, strict=True) if start in span]
                    found.append(AxisRegion(range(start, stop), phases, taps))
        return found

    def regions_by_tap(self) -> list[AxisRegion]:
        """For a gather: the taps, grouped by the positions at which they stay inside the input. Regions overlap."""
        ((positions, phases, taps),) = self.unbounded
        groups: dict[range, TapShifts] = {}
        for tap, shift in taps:
            span = valid_positions(shift, self.in_step, self.in_size)
            inside = range(max(span.start, positions.start), min(span.stop, positions.stop))
            groups.setdefault(inside, []).append((tap, shift))
        return [AxisRegion(span, phases, group) for span, group in groups.items() if span]


def valid_positions(shift: int, step: int, size: int) -> range:
    """The q for which 0 <= q·step + shift < size."""
    return range(ceil_div(-shift, step), ceil_div(size - shift, step))


def plan_axis(axis: Axis, transposed: bool) -> AxisPlan:
    """One axis of a gather or, if `transposed`, of a scatter."""
    wide, narrow, kernel, stride, dilation, offset = axis
    if not transposed:
        taps = [(tap, tap * dilation - offset) for tap in range(kernel)]
        return AxisPlan(kernel, wide, stride, narrow, 1, [AxisRegion(range(narrow), [(0, 0)], taps)])
    # Taps are counted from the first of their phase, so that phases which read the same cells have equal lists.
    phases_by_taps: dict[tuple[tuple[int, int], ...], TapShifts] = {}
    for phase, phase_taps in enumerate(axis.stride_phases()):
        first = phase_taps.start if phase_taps else 0
        relative_taps = tuple((tap - first, -(tap * dilation // stride)) for tap in phase_taps)
        phases_by_taps.setdefault(relative_taps, []).append((first, phase - offset))
    positions = range(offset // stride, (wide - 1 + offset) // stride + 1)
    regions = [AxisRegion(positions, phases, list(taps)) for taps, phases in phases_by_taps.items()]
    return AxisPlan(kernel, narrow, 1, wide, stride, regions)


def outer_sum(*tables: Array) -> Array:
    """Every sum of one row from each table, with the last table changing fastest."""
    total = tables[0]
    for table in tables[1:]:
        total = (total[:, None] + table).reshape(-1, table.shape[1])
    return total


def strided(indices: int | Sequence[int] | Array, *strides: int) -> Array:
    """A table with the row `index * strides` for each of `indices`. A number stands for its range."""
    return (np.arange(indices) if isinstance(indices, int) else np.asarray(indices))[:, None] * strides


def covering_vectors(length: int, simd_width: int) -> Array:
    """The starts of vectors that cover `length` >= `simd_width` words. The last overlaps instead of overrunning."""
    return np.minimum(np.arange(0, length, simd_width), length - simd_width)


def make_block(
    y_region: AxisRegion,
    x_region: AxisRegion,
    kernel_width: int,
    inputs: tuple[Locator, Locator],
    outputs: tuple[Locator, Locator],
    positions: Array,
    interval: Interval = WHOLE,
) -> IndirectionBlock:
    """Combine a region of each axis. `inputs` and `outputs` locate shifts along y and along x in those tensors."""

    def table(along_y: TapShifts, along_x: TapShifts, locate_y: Locator, locate_x: Locator) -> Array:
        rows = [
            (y_tap * kernel_width + x_tap, locate_y(y_shift) + locate_x(x_shift))
            for y_tap, y_shift in along_y
            for x_tap, x_shift in along_x
        ]
        return np.array(rows, np.int64).reshape(-1, 2)

    phases, taps = table(y_region.phases, x_region.phases, *outputs), table(y_region.taps, x_region.taps, *inputs)
    return IndirectionBlock(phases, taps, positions, interval)


def direct_blocks(
    y: AxisPlan, x: AxisPlan, in_cell_words: int, out_cell_words: int, within_cell: Array, by_tap: bool = False
) -> list[IndirectionBlock]:
    """The blocks for tensors that are used in place, with no padded copy.

    Each cell gives a position for each row of `within_cell`, which holds (input offset, output offset).
    With `by_tap`, each tap is in at most one block, and a cell may be in several.
    """
    regions = AxisPlan.regions_by_tap if by_tap else AxisPlan.regions
    in_row_words, out_row_words = x.in_size * in_cell_words, x.out_size * out_cell_words
    inputs = in_row_words.__mul__, in_cell_words.__mul__
    outputs = out_row_words.__mul__, out_cell_words.__mul__
    x_regions = regions(x)
    x_offsets = [
        outer_sum(strided(region.positions, x.in_step * in_cell_words, x.out_step * out_cell_words), within_cell)
        for region in x_regions
    ]
    blocks = []
    for y_region in regions(y):
        y_offsets = strided(y_region.positions, y.in_step * in_row_words, y.out_step * out_row_words)
        for x_region, offsets in zip(x_regions, x_offsets, strict=True):
            interval = y.interval(y_region) if len(y.positions) > 1 else x.interval(x_region)
            positions = outer_sum(y_offsets, offsets)
            blocks.append(make_block(y_region, x_region, x.kernel, inputs, outputs, positions, interval))
    return blocks
