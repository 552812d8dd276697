"""Pixels across the lanes, for blocks of one sample.

Input: the two axes of a gather, a scatter or a pooling op.
Output: a layout for its input and one for its output, the copies to and from them, and indirection blocks on them.
Invariant: in these layouts each tap is a constant offset, and consecutive positions are consecutive words.
Method: polyphase decomposition (space to depth) with explicit padding.

A tensor that has padding or a stride is copied to or from a scratch buffer, which holds each stride phase as a plain
image with its border. Any other tensor is used in place.
"""

from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import conflict_free_stride
from tinynet.backends.cpu.conv.indirection import (
    AxisPlan,
    IndirectionBlock,
    Locator,
    covering_vectors,
    make_block,
    outer_sum,
    strided,
)
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import PlanBuilder

_VECTORIZED_STRIDES = (1, 2, 4)  # the column strides that polyphase.h copies with vectors
_COPY_WORTH_ROW_FRACTION = 6  # sparing the output's copy is worth wasting a sixth of each row's lanes


class PolyphaseAxis(NamedTuple):
    """Cell q of phase r is cell q·stride + r − offset of an axis of `size` cells, as in plan.h."""

    size: int
    stride: int
    offset: int
    phases: int
    length: int  # cells in each phase

    @property
    def is_identity(self) -> bool:
        return self.stride == 1 and self.offset == 0 and self.length == self.size

    def locator(self, first_position: int, phase_stride: int, cell_stride: int) -> Locator:
        """The offset, for the first position, of the cell at each shift along this axis."""

        def locate(shift: int) -> int:
            cell, phase = divmod(first_position * self.stride + shift + self.offset, self.stride)
            return phase * phase_stride + cell * cell_stride

        return locate


def _decompose(positions: range, size: int, step: int, shifts: list[int]) -> PolyphaseAxis:
    """The smallest decomposition that holds cell q·step + shift for every position q and every shift."""
    low, high = min(shifts, default=0), max(shifts, default=0)
    offset = -(positions.start * step + low)
    return PolyphaseAxis(size, step, offset, min(step, high - low + 1), len(positions) + (high - low) // step)


def _input_axis(axis: AxisPlan) -> PolyphaseAxis:
    shifts = [shift for region in axis.unbounded for _, shift in region.taps]
    return _decompose(axis.positions, axis.in_size, axis.in_step, shifts)


def _output_axis(axis: AxisPlan) -> PolyphaseAxis:
    shifts = [shift for region in axis.unbounded for _, shift in region.phases]
    return _decompose(axis.positions, axis.out_size, axis.out_step, shifts)


class PolyphaseBuffer(NamedTuple):
    """The layout [channel][row phase][column phase][row][column] for one tensor."""

    rows: PolyphaseAxis
    columns: PolyphaseAxis
    phase_stride: int  # in words, or 0 if the tensor is used in place

    @property
    def in_place(self) -> bool:
        return self.phase_stride == 0

    @property
    def channel_words(self) -> int:
        return self.phase_stride * self.rows.phases * self.columns.phases

    def locators(self, y: AxisPlan, x: AxisPlan) -> tuple[Locator, Locator]:
        """The functions that locate a shift along the rows and along the columns of this layout."""
        along_y = self.rows.locator(y.positions.start, self.phase_stride * self.columns.phases, self.columns.length)
        return along_y, self.columns.locator(x.positions.start, self.phase_stride, 1)

    def allocate(self, builder: PlanBuilder, image: TensorView) -> TensorView:
        """An empty buffer for `image`, or `image` itself if that is used in place."""
        if self.in_place:
            return image
        stride = conflict_free_stride(self.channel_words)
        return image._replace(start=builder.allocate(image.channels * stride, batched=True), stride=stride)

    def split(self, builder: PlanBuilder, image: TensorView, fill: float = 0.0) -> TensorView:
        """`image` in this layout, padded with `fill`. An op and its weight gradient in one stage share the copy."""
        derived = image.start.buffer.derived
        key = self, image.channels, image.cells, image.lanes, image.stride, fill, builder.stage
        if key not in derived:
            derived[key] = self.allocate(builder, image)
            self._emit_copy(builder, image, derived[key], fill, to_image=False)
        buffer: TensorView = derived[key]
        return buffer

    def merge(self, builder: PlanBuilder, buffer: TensorView, image: TensorView) -> None:
        """Copy results from a buffer that `allocate` gave into their image."""
        self._emit_copy(builder, image, buffer, 0.0, to_image=True)

    def _emit_copy(
        self, builder: PlanBuilder, image: TensorView, buffer: TensorView, fill: float, *, to_image: bool
    ) -> None:
        if self.in_place:
            return
        fields = {
            "image": builder.write(image.start) if to_image else builder.read(image.start),
            "buffer": builder.read(buffer.start) if to_image else builder.write(buffer.start),
            "channels": image.channels,
            "image_channel_stride": image.stride,
            "buffer_channel_stride": buffer.stride,
            "phase_stride": self.phase_stride,
            "rows": self.rows,
            "columns": self.columns,
            "fill": fill,
            "to_image": to_image,
            "split_rows": builder.splits_rows(self.phase_stride) and self.rows.length >= builder.group_size,
        }
        builder.call(lib.KERNEL_POLYPHASE, fields, builder.shards(image.channels * self.channel_cycles(builder.target)))

    def channel_cycles(self, target: Target) -> float:
        """The estimated time to copy one channel."""
        if self.in_place:
            return 0
        machine, length = target.machine, self.columns.length
        if self.columns.stride in _VECTORIZED_STRIDES:
            words = self.channel_words * round_up(length, target.simd_width) // length  # rows take whole vectors
            cycles = copy_cycles(machine, words, target.simd_width)
        else:
            cycles = copy_cycles(machine, self.channel_words, machine.scalar_copy_width)
        return cycles * (1 + self.rows.phases * machine.polyphase_row_phase_overhead)


class PolyphasePlan:
    """The buffers of an op's input and output, and how vectors cover its positions.

    Long output rows are covered one by one, in place, and the last vector of each overlaps the one before it.
    Otherwise the rows are taken as one run with the input's row length, and the surplus columns are discarded.
    """

    def __init__(self, conv: ConvProblem, simd_width: int, *, disjoint: bool = False, overreads: bool = False) -> None:
        """With `disjoint`, no two vectors cover the same output cell, as a kernel that adds to its result needs.

        With `overreads`, the surplus columns may be computed from whatever follows a channel of the input.
        """
        self._conv, self._simd_width = conv, simd_width
        in_y, in_x = _input_axis(conv.y), _input_axis(conv.x)
        out_y, out_x = _output_axis(conv.y), _output_axis(conv.x)
        self._height, self._width = height, width = out_y.length, out_x.length

        overlap = -width % simd_width  # the cells that a row's last vector would share with the one before it
        surplus_columns = in_x.length - width
        max_overlap = 0 if disjoint else surplus_columns + width // _COPY_WORTH_ROW_FRACTION
        self._row_by_row = out_y.is_identity and out_x.is_identity and width >= simd_width and overlap <= max_overlap
        self.overlaps = self._row_by_row and overlap > 0

        if self._row_by_row:
            self.vectors = height * ceil_div(width, simd_width)
            self.output = PolyphaseBuffer(out_y, out_x, 0)
        else:
            self.vectors = ceil_div((height - 1) * in_x.length + width, simd_width)
            phase_words = conflict_free_stride(round_up(height * in_x.length, simd_width))
            self.output = PolyphaseBuffer(out_y, out_x._replace(length=in_x.length), phase_words)
        if (self._row_by_row or overreads) and in_y.is_identity and in_x.is_identity:
            self.input = PolyphaseBuffer(in_y, in_x, 0)
        else:
            phase_words = round_up(in_y.length * in_x.length + simd_width, simd_width)  # the last load may overrun
            self.input = PolyphaseBuffer(in_y, in_x, conflict_free_stride(phase_words))

    def copy_cycles(self, target: Target) -> float:
        """The estimated time for the copies of all input and output channels."""
        conv = self._conv
        return conv.groups * (
            conv.inputs * self.input.channel_cycles(target) + conv.outputs * self.output.channel_cycles(target)
        )

    def blocks(self) -> list[IndirectionBlock]:
        """One block for each set of phases. The buffers have borders, so edges need none of their own."""
        if self._row_by_row:
            rows = strided(self._height, self.input.columns.length, self._width)
            positions = outer_sum(rows, strided(covering_vectors(self._width, self._simd_width), 1, 1))
        else:
            positions = strided(self.vectors, self._simd_width, self._simd_width)
        y, x = self._conv.y, self._conv.x
        inputs, outputs = self.input.locators(y, x), self.output.locators(y, x)
        return [
            make_block(y_region, x_region, x.kernel, inputs, outputs, positions)
            for y_region in y.unbounded
            for x_region in x.unbounded
        ]
