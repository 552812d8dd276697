"""A convolution as convolutions of stride 1 with few taps, which Winograd's algorithm can take.

Input: one axis of a gather or a scatter.
Output: its phases, or none if it has no such form.
Invariant: every pair of an output cell and a tap is in exactly one phase.
Method: polyphase decomposition. A gather of stride 2 with four taps is the sum of two phases, which read the even and
the odd input cells. Its scatter has two phases that write the even and the odd output cells. A dilation of d gives d
phases, each of which reads and writes every d-th cell. A long kernel is cut into pieces, whose results are added.
"""

import itertools
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import whole_cache_lines
from tinynet.backends.cpu.conv.indirection import AxisPlan, AxisRegion, TapShifts, valid_positions
from tinynet.backends.cpu.conv.polyphase import PolyphaseAxis, PolyphaseBuffer

_MAX_DILATION = 8


class AxisPhase(NamedTuple):
    """outputs[q] += the sum over t of input[input_start + (q + t)·input_step] · weight[taps[t]]."""

    outputs: range  # of cells
    input_start: int
    input_step: int
    taps: tuple[int, ...]  # evenly spaced
    is_first: bool  # among the phases that add to these outputs
    is_last: bool

    @property
    def tap_step(self) -> int:
        return self.taps[1] - self.taps[0] if len(self.taps) > 1 else 0


def _by_input_phase(axis: AxisPlan, region: AxisRegion) -> list[TapShifts]:
    """A region's taps from left to right, grouped by the stride phase of the input that they read."""
    by_remainder: dict[int, TapShifts] = {}
    for tap, shift in sorted(region.taps, key=lambda pair: pair[1]):
        by_remainder.setdefault(shift % axis.in_step, []).append((tap, shift))
    return list(by_remainder.values())


def axis_phases(axis: AxisPlan, max_taps: int) -> list[AxisPhase]:
    """The phases, of up to `max_taps` taps each, in the order in which they must run.

    There are none if some outputs have no taps, or if the dilation is very large. Nor are there if each phase would
    have a single tap, unless that is all that it may have.
    """
    runs_by_region = [_by_input_phase(axis, region) for region in axis.unbounded]
    # The cells from one tap of a run to the next. If no run has two taps, a step of 0 rejects the axis.
    tap_distances = (run[1][1] - run[0][1] for runs in runs_by_region for run in runs if len(run) > 1)
    input_step = next(tap_distances, axis.in_step if max_taps == 1 else 0)
    dilation = input_step // axis.in_step
    if not 0 < dilation <= _MAX_DILATION or not all(runs_by_region):
        return []
    phases = []
    for region, runs in zip(axis.unbounded, runs_by_region, strict=True):
        terms = [run[start : start + max_taps] for run in runs for start in range(0, len(run), max_taps)]
        for (first_tap, output_shift), (number, term) in itertools.product(region.phases, enumerate(terms)):
            phases += [
                AxisPhase(
                    range(q * axis.out_step + output_shift, axis.out_size, dilation * axis.out_step),
                    q * axis.in_step + term[0][1],
                    input_step,
                    tuple(first_tap + tap for tap, _ in term),
                    is_first=number == 0,
                    is_last=number == len(terms) - 1,
                )
                for q in valid_positions(output_shift, axis.out_step, axis.out_size)[:dilation]
            ]
    return phases


def phase_buffer(height: int, width: int, row_step: int, column_step: int) -> PolyphaseBuffer:
    """The layout in which the cells of each phase of one sample are adjacent. It is in place if they already are."""
    rows = PolyphaseAxis(height, row_step, 0, row_step, ceil_div(height, row_step))
    columns = PolyphaseAxis(width, column_step, 0, column_step, ceil_div(width, column_step))
    in_place = rows.is_identity and columns.is_identity
    return PolyphaseBuffer(rows, columns, 0 if in_place else whole_cache_lines(rows.length * columns.length))
