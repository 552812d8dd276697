"""Vectors across pixels, for blocks of one sample.

A side that has padding or a stride is copied to or from a scratch buffer that holds each stride phase as a plain
image with its border. Every tap is then one offset, and a whole phase is one run of vectors.
"""

from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.conv.indirection import AxisPlan, IndirectionBlock, Locator, covering, link, outer, steps
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.plan_builder import PlanBuilder, spread


class PolyphaseAxis(NamedTuple):
    """As in plan.h."""

    size: int
    stride: int
    offset: int
    phases: int
    length: int


class Side(NamedTuple):
    rows: PolyphaseAxis
    columns: PolyphaseAxis
    phase_stride: int  # 0 if the tensor is used as it lies

    @property
    def channel_words(self) -> int:
        return self.phase_stride * self.rows.phases * self.columns.phases

    def locators(self, y: AxisPlan, x: AxisPlan) -> tuple[Locator, Locator]:
        def along(axis: PolyphaseAxis, first: int, phase_stride: int, cell_stride: int) -> Locator:
            def locate(shift: int) -> int:
                cell, phase = divmod(first * axis.stride + shift + axis.offset, axis.stride)
                return phase * phase_stride + cell * cell_stride

            return locate

        down = along(
            self.rows, y.phases[0].positions.start, self.phase_stride * self.columns.phases, self.columns.length
        )
        return down, along(self.columns, x.phases[0].positions.start, self.phase_stride, 1)

    def scratch(self, builder: PlanBuilder, planes: TensorView) -> TensorView:
        if not self.phase_stride:
            return planes
        stride = spread(self.channel_words)
        return planes._replace(place=builder.allocate(planes.channels * stride, batched=True), stride=stride)

    def move(
        self, builder: PlanBuilder, planes: TensorView, scratch: TensorView, *, back: bool, fill: float = 0.0
    ) -> None:
        if not self.phase_stride:
            return
        fields = {
            "planes": builder.ref(planes.place, writes=back),
            "phased": builder.ref(scratch.place, writes=not back),
            "channels": planes.channels,
            "plane_stride": planes.stride,
            "channel_stride": scratch.stride,
            "phase_stride": self.phase_stride,
            "rows": self.rows,
            "columns": self.columns,
            "fill": fill,
            "back": back,
            "by_region": builder.by_region(self.phase_stride) and self.rows.length >= builder.members,
        }
        builder.call(
            lib.KERNEL_PHASES, "Phases", fields, builder.parts(planes.channels * self.cycles(builder.isa.lanes))
        )

    def staged(self, builder: PlanBuilder, planes: TensorView, fill: float = 0.0) -> TensorView:
        """A stage makes each copy once, as when an op and its weight gradient read the same."""
        made, key = planes.place.buffer.copies, (self, planes[1:], fill, builder.stage)
        if key not in made:
            made[key] = self.scratch(builder, planes)
            self.move(builder, planes, made[key], back=False, fill=fill)
        scratch: TensorView = made[key]
        return scratch

    def cycles(self, vector: int) -> float:
        """To move one channel."""
        if not self.phase_stride:
            return 0
        x = self.columns
        vectorised = x.stride in (1, 2, 4)
        words = self.channel_words * round_up(x.length, vector) // x.length if vectorised else self.channel_words
        return copy_cycles(words, vector if vectorised else 2) * (1 + self.rows.phases / 8)


def _phasing(axis: AxisPlan, size: int, step: int, shifts: list[int]) -> PolyphaseAxis:
    positions = axis.phases[0].positions
    low, high = min(shifts, default=0), max(shifts, default=0)
    offset = -(positions.start * step + low)
    return PolyphaseAxis(size, step, offset, min(step, high - low + 1), len(positions) + (high - low) // step)


def _lies_ready(rows: PolyphaseAxis, columns: PolyphaseAxis) -> bool:
    return all(axis.stride == 1 and not axis.offset and axis.length == axis.size for axis in (rows, columns))


class PolyphaseBuffer:
    """Both sides of a gather or scatter. With `disjoint`, no two vectors may cover one output cell."""

    def __init__(self, y: AxisPlan, x: AxisPlan, vector: int, *, disjoint: bool = False) -> None:
        self.y, self.x, self.vector = y, x, vector
        in_y, in_x = (_phasing(a, a.in_size, a.in_step, [s for p in a.phases for _, s in p.terms]) for a in (y, x))
        out_y, out_x = (_phasing(a, a.out_size, a.out_step, [s for p in a.phases for _, s in p.rows]) for a in (y, x))
        self.height, self.width = out_y.length, out_x.length
        # Long rows are covered one by one where they lie, the last vector reaching back; short ones run together.
        waste = -self.width % vector
        self.by_row = (
            _lies_ready(out_y, out_x)
            and self.width >= vector
            and (not waste if disjoint else waste <= in_x.length - self.width + self.width // 6)
        )
        self.overlaps = self.by_row and waste > 0
        self.run = (self.height - 1) * in_x.length + self.width
        self.vectors = self.height * ceil_div(self.width, vector) if self.by_row else ceil_div(self.run, vector)
        as_it_lies = self.by_row and _lies_ready(in_y, in_x)
        self.inputs = Side(
            in_y, in_x, 0 if as_it_lies else spread(round_up(in_y.length * in_x.length + vector, vector))
        )
        if self.by_row:
            self.outputs = Side(out_y, out_x, 0)
        else:
            words = spread(round_up(self.height * in_x.length, vector))
            self.outputs = Side(out_y, out_x._replace(length=in_x.length), words)

    def links(self) -> list[IndirectionBlock]:
        if self.by_row:
            starts = covering(self.width, self.vector)
            cells = outer(steps(self.height, self.inputs.columns.length, self.width), steps(starts, 1, 1))
        else:
            cells = steps(self.vectors, self.vector, self.vector)
        y, x = self.y, self.x
        inputs, outputs = self.inputs.locators(y, x), self.outputs.locators(y, x)
        return [link(down, across, x.kernel, inputs, outputs, cells) for down in y.phases for across in x.phases]
