"""A geometry as the kernels' planners see it."""

from typing import NamedTuple

import numpy as np

from tinynet.backends.cpu.conv.indirection import IndirectionBlock, exact_links, steps, sweep
from tinynet.backends.cpu.conv.polyphase import PolyphaseBuffer
from tinynet.ir.geometry import Axis, Geometry, table_array
from tinynet.ir.tensor import Array


def _plane(geometry: Geometry) -> tuple[Axis, Axis]:
    y, x = geometry.plane
    if all(axis == Axis(axis.wide, axis.wide) for axis in (y, x)):  # 1×1: the image is one long row
        return Axis(1, 1), Axis(y.wide * x.wide, y.wide * x.wide)
    return y, x


class ConvProblem:
    """A geometry seen from input to output. Channel counts and weight strides are those of one group."""

    def __init__(self, geometry: Geometry, transposed: bool, zeros_stored: bool = False) -> None:
        """`zeros_stored` says that the weights hold zeros wherever a table leaves a pair unconnected."""
        self.zeros_stored = zeros_stored
        self.y, self.x = (sweep(axis, transposed) for axis in _plane(geometry))
        self.is_matrix = self.y == self.x == sweep(Axis(1, 1), False)
        self.groups, self.taps = geometry.groups, self.y.kernel * self.x.kernel
        wide, narrow = geometry.wide_channels // self.groups, geometry.narrow_channels // self.groups
        self.group_stride = narrow * wide * self.taps
        sides = [(wide, self.taps), (narrow, wide * self.taps)]
        (self.inputs, self.in_stride), (self.outputs, self.out_stride) = sides[:: -1 if transposed else 1]
        self.table = None if geometry.table is None else table_array(geometry.table)
        if self.table is not None and transposed:
            self.table = self.table.T
        self.cells = self.y.out_size * self.x.out_size
        self.phases = min(self.y.out_step, self.y.out_size) * min(self.x.out_step, self.x.out_size)
        self.classes = self.y.classes() * self.x.classes()
        # A huge padded kernel has so many kinds of edge that listing them costs more than staging its image.
        self.listing_penalty = 1e15 * (self.classes * self.taps // self.phases * min(self.inputs, 32) > 2**22)

    def channel_sets(self) -> list[tuple[Array, Array]]:
        """Runs of (outputs, inputs) in which every pair is connected."""
        if self.table is None:
            return [(np.arange(self.outputs), np.arange(self.inputs))]
        sets: dict[bytes, list[int]] = {}
        for output, row in enumerate(self.table):
            sets.setdefault(row.tobytes(), []).append(output)
        return [(np.array(outputs), np.flatnonzero(self.table[outputs[0]])) for outputs in sets.values()]

    def paired_sets(self) -> list[tuple[Array, Array]]:
        """The same with lone outputs in pairs that share many inputs, each over the inputs of either."""
        sets = self.channel_sets()
        lone = [outputs[0] for outputs, inputs in sets if len(outputs) == 1 and len(inputs)]
        if self.table is None or not self.zeros_stored or len(lone) < 2:
            return sets
        rows = self.table[lone].astype(np.float32)
        shares = np.triu(rows @ rows.T / np.add.outer(rows.sum(1), rows.sum(1)), 1)
        candidates, taken, pairs = np.argwhere(shares > 0.15), set(), []
        for a, b in candidates[np.argsort(-shares[*candidates.T], kind="stable")].tolist():
            if lone[a] not in taken and lone[b] not in taken:
                taken |= {lone[a], lone[b]}
                pairs.append((np.array([lone[a], lone[b]]), np.flatnonzero(rows[a] + rows[b])))
        return pairs + [(outputs, inputs) for outputs, inputs in sets if outputs[0] not in taken]

    def sample_links(self, lanes: int, vector: int) -> list[IndirectionBlock]:
        return exact_links(self.y, self.x, lanes, lanes, steps(lanes // vector, vector, vector))

    def typical_set(self) -> tuple[int, int, int]:
        """How many sets there are in all groups, and their outputs and inputs, for estimates."""
        if self.table is None:
            return self.groups, self.outputs, self.inputs
        return self.outputs, 1, int(self.table.sum()) // self.outputs + 1

    def staging_cycles(self, staging: PolyphaseBuffer, vector: int) -> float:
        return self.groups * (
            self.inputs * staging.inputs.cycles(vector) + self.outputs * staging.outputs.cycles(vector)
        )


class Choice(NamedTuple):
    cycles: float  # for one block
    across_channels: bool

    @staticmethod
    def between(plain: float, across_channels: float) -> "Choice":
        return min(Choice(plain, False), Choice(across_channels, True))
