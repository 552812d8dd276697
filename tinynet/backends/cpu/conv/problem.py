"""`ConvProblem`: the sizes and strides of a linear or pooling op, as the GEMM planners need them."""

from typing import NamedTuple

import numpy as np

from tinynet.backends.cpu.conv.indirection import IndirectionBlock, direct_blocks, plan_axis, strided
from tinynet.ir.geometry import Axis, Geometry, table_array
from tinynet.ir.tensor import Array

# A huge padded kernel has so many kinds of edge that its indirection tables would outweigh a padded copy of the image.
# Such a problem gets a prohibitive cost wherever it would need `direct_blocks`.
_MAX_TABLE_ENTRIES = 2**22
_CHANNELS_PER_TABLE = 32  # about the most that one pass over K lists
_PROHIBITIVE_CYCLES = 1e15

_MIN_SHARED_INPUT_FRACTION = 0.15  # of the inputs of two output channels, for pairing them to pay


class ChannelSet(NamedTuple):
    """Output channels that one GEMM computes from the same input channels."""

    outputs: Array
    inputs: Array


def _is_pointwise(geometry: Geometry) -> bool:
    return all(axis == Axis(axis.wide, axis.wide) for axis in geometry.plane)


def _image_axes(geometry: Geometry) -> tuple[Axis, Axis]:
    y, x = geometry.plane
    if _is_pointwise(geometry):  # to a 1×1 kernel, the image is one long row
        return Axis(1, 1), Axis(y.wide * x.wide, y.wide * x.wide)
    return y, x


class ConvProblem:
    """A geometry seen from input to output. Channel counts and weight strides are those of one convolution group."""

    def __init__(self, geometry: Geometry, transposed: bool, unconnected_are_zero: bool = False) -> None:
        """`unconnected_are_zero` says that the weights hold zeros wherever a connection table leaves out a pair."""
        self.unconnected_are_zero = unconnected_are_zero
        self.y, self.x = (plan_axis(axis, transposed) for axis in _image_axes(geometry))
        self.is_matrix = self.y == self.x == plan_axis(Axis(1, 1), False)  # a dense layer
        self.is_pointwise = _is_pointwise(geometry)
        self.groups = geometry.groups
        self.taps = self.y.kernel * self.x.kernel
        self.output_cells = self.y.out_size * self.x.out_size
        # A scatter's outputs fall into so many stride phases. A gather has one.
        self.phases = min(self.y.out_step, self.y.out_size) * min(self.x.out_step, self.x.out_size)
        self.max_blocks = self.y.max_regions() * self.x.max_regions()  # of `direct_blocks`

        # Weights are stored as [group][narrow channel][wide channel][tap].
        wide, narrow = geometry.wide_channels // self.groups, geometry.narrow_channels // self.groups
        self.weights_per_group = narrow * wide * self.taps
        wide_stride, narrow_stride = self.taps, wide * self.taps
        self.inputs, self.outputs = (narrow, wide) if transposed else (wide, narrow)
        self.weight_in_stride = narrow_stride if transposed else wide_stride
        self.weight_out_stride = wide_stride if transposed else narrow_stride
        input_cells = self.y.in_size * self.x.in_size
        # The words of one sample's input and output together.
        self.sample_words = self.groups * (self.inputs * input_cells + self.outputs * self.output_cells)

        self.connections: Array | None = None  # [output][input], if there is a connection table
        if geometry.table is not None:
            table = table_array(geometry.table)
            self.connections = table.T if transposed else table

        table_entries = self.max_blocks * self.taps // self.phases * min(self.inputs, _CHANNELS_PER_TABLE)
        self.direct_penalty_cycles = _PROHIBITIVE_CYCLES if table_entries > _MAX_TABLE_ENTRIES else 0.0

    def channel_sets(self) -> list[ChannelSet]:
        """The output channels, grouped by the inputs that they are connected to."""
        if self.connections is None:
            return [ChannelSet(np.arange(self.outputs), np.arange(self.inputs))]
        by_inputs: dict[bytes, list[int]] = {}
        for output, row in enumerate(self.connections):
            by_inputs.setdefault(row.tobytes(), []).append(output)
        return [
            ChannelSet(np.array(outputs), np.flatnonzero(self.connections[outputs[0]]))
            for outputs in by_inputs.values()
        ]

    def paired_channel_sets(self) -> list[ChannelSet]:
        """`channel_sets`, with single outputs greedily paired by the inputs that they share.

        A tile with one M index reuses no load. A pair runs over the inputs of either, multiplying by some zeros.
        """
        sets = self.channel_sets()
        singles = [outputs[0] for outputs, inputs in sets if len(outputs) == 1 and len(inputs)]
        if self.connections is None or not self.unconnected_are_zero or len(singles) < 2:
            return sets
        rows = self.connections[singles].astype(np.float32)
        input_counts = rows.sum(1)
        shared = np.triu(rows @ rows.T / np.add.outer(input_counts, input_counts), 1)
        candidates = np.argwhere(shared > _MIN_SHARED_INPUT_FRACTION)
        best_first = candidates[np.argsort(-shared[*candidates.T], kind="stable")]
        paired: set[int] = set()
        pairs = []
        for first, second in best_first.tolist():
            outputs = [singles[first], singles[second]]
            if paired.isdisjoint(outputs):
                paired.update(outputs)
                pairs.append(ChannelSet(np.array(outputs), np.flatnonzero(rows[first] + rows[second])))
        return pairs + [channels for channels in sets if channels.outputs[0] not in paired]

    def typical_channel_set(self) -> tuple[int, int, int]:
        """For estimates: the number of channel sets in all groups, and the outputs and the inputs of one."""
        if self.connections is None:
            return self.groups, self.outputs, self.inputs
        return self.outputs, 1, int(self.connections.sum()) // self.outputs + 1

    def sample_blocks(self, lanes: int, simd_width: int) -> list[IndirectionBlock]:
        """The indirection blocks when samples go across the lanes: each vector of a cell is a position."""
        return direct_blocks(self.y, self.x, lanes, lanes, strided(lanes // simd_width, simd_width, simd_width))
