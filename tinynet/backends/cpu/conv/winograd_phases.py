"""A convolution as convolutions of stride 1 with two or three taps on each axis, which Winograd's algorithm can take.

Input: one axis of a gather or a scatter.
Output: its phases, or none if it has no such form.
Invariant: every pair of an output cell and a tap is in exactly one phase.
Method: polyphase decomposition. A gather of stride 2 with four taps is the sum of two phases, which read the even and
the odd input cells. Its scatter has two phases that write the even and the odd output cells. A dilation of d gives d
phases, each of which reads and writes every d-th cell.
"""

import itertools
from typing import NamedTuple

from tinynet.backends.cpu.conv.indirection import AxisPlan, valid_positions


class AxisPhase(NamedTuple):
    """outputs[q] += the sum over t of input[input_start + (q + t)·input_step] · weight[taps[t]]."""

    outputs: range  # of cells
    input_start: int
    input_step: int
    taps: tuple[int, ...]  # evenly spaced
    is_first: bool  # among the phases that add to these outputs
    is_last: bool


def axis_phases(axis: AxisPlan) -> list[AxisPhase]:
    """The phases in the order in which they must run, or an empty list unless all have the same number of taps."""
    phases = []
    for _, output_phases, taps in axis.unbounded:
        by_remainder: dict[int, list[tuple[int, int]]] = {}
        for tap, shift in sorted(taps, key=lambda pair: pair[1]):
            by_remainder.setdefault(shift % axis.in_step, []).append((tap, shift))
        terms = list(by_remainder.values())
        if min(map(len, terms), default=0) < 2:
            return []
        input_step = terms[0][1][1] - terms[0][0][1]
        dilation = input_step // axis.in_step
        for (first_tap, output_shift), (number, term) in itertools.product(output_phases, enumerate(terms)):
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
    return phases if len({len(phase.taps) for phase in phases}) == 1 else []
