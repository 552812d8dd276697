"""The linear primitives as implicit matrix products C[m, n] = Σ A[m, k] · B[k, n].

| Op                | M                | N                    | K                          |
|-------------------|------------------|----------------------|----------------------------|
| `gather`          | pixels           | narrow channels      | taps × wide channels       |
| `scatter`         | a phase's pixels | wide channels        | its taps × narrow channels |
| `weight_gradient` | narrow channels  | taps × wide channels | pixels                     |
| `matrix_product`  | rows             | columns              | depth                      |

There is a product for each group and, in a `scatter`, for each phase of the stride, so no inserted zero is multiplied.
A `scatter` to few channels takes its phases into N instead, with zeros for the taps that a phase lacks.

No im2col matrix exists in memory. Pixels are counted as lines × columns, and a sum's terms as *shared taps* × *terms*.
In the plain form there is one column and one shared tap. In the sharing form, the columns and the shared taps are those
of the last spatial axis: neighbouring columns then meet the same cells of the image, which a workgroup stages once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.tensors import CHANNEL_AXIS, PlanTensors, dimensions, reshaped
from tinynet.backends.vulkan.kernels.windows import narrow_cell, phase_taps, wide_cell
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Coordinates, Index, Mask, constant, inside, unflatten, within
from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import gather, scatter, weight_gradient
from tinynet.ops.movement import storage
from tinynet.ops.products import matrix_product, product_depth

WEIGHT_NARROW_AXIS, WEIGHT_WIDE_AXIS = 1, 2  # of a weight's dimensions
_FEW_CHANNELS = 8  # a `scatter` to fewer takes its phases into N
_MERGED_COLUMNS = 32  # the most that N may then have

Place = tuple[Coordinates, Mask]


class OperandFormat(NamedTuple):
    """What the choice of a tile needs to know of an operand."""

    k_contiguous: bool  # whether its tile's innermost axis is K, or else M or N
    run: int  # the channels that lie side by side in memory along that axis; 1 if they do not
    element: Element


class GemmShape(NamedTuple):
    """The sizes of a `GemmProblem`, which are all that the search for a tile knows of it."""

    gradient: bool  # whether the pixels are K, not M
    lines: int
    columns: int
    taps: int  # that are shared
    column_step: int  # the image's cells between two columns
    tap_step: int  # and between two shared taps
    terms: int
    channels: int  # N or, in a weight gradient, M
    products: int  # groups × phases
    a: OperandFormat
    b: OperandFormat
    epilogue: int = 0  # the instructions of the formulas that follow for each output

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        pixels, terms = self.lines * self.columns, self.taps * self.terms
        return (self.channels, terms, pixels) if self.gradient else (pixels, self.channels, terms)


def merges_phases(node: Tensor) -> bool:
    """Whether it is a `scatter` to so few channels that the phases of its stride join them in N."""
    if node.op is not scatter:
        return False
    geometry: Geometry = node.attrs["geometry"]
    channels, phases = geometry.weight_shape[1], math.prod(axis.stride for axis in geometry.axes)
    plain = all(axis.dilation == 1 for axis in geometry.axes)
    return plain and channels < _FEW_CHANNELS and 1 < phases <= _MERGED_COLUMNS // channels


class _GatherAxis:
    """Along one spatial axis: how a pixel, a phase and a turn give a cell of the image and a tap of the weights."""

    def __init__(self, axis: Axis) -> None:
        self.axis, self.pixels, self.turns, self.phases = axis, axis.narrow, axis.kernel, 1
        self.pixel_step, self.turn_step = axis.stride, axis.dilation

    def cell(self, pixel: Index, phase: Index, turn: Index) -> Index:
        return wide_cell(self.axis, pixel, turn)

    def tap(self, phase: Index, turn: Index) -> tuple[Index, Mask]:
        return turn, ()

    def output(self, pixel: Index, phase: Index) -> Index:
        return pixel


class _ScatterAxis(_GatherAxis):
    """Taps go from last to first, so that cells rise with the turn as they do with the pixel."""

    def __init__(self, axis: Axis) -> None:
        self.axis, self.pixels, self.turns = axis, ceil_div(axis.wide, axis.stride), phase_taps(axis)
        self.phases = min(axis.stride, axis.wide)
        self.pixel_step, self.turn_step = 1, axis.dilation * axis.tap_period // axis.stride

    def cell(self, pixel: Index, phase: Index, turn: Index) -> Index:
        return narrow_cell(self.axis, phase, turn * -1 + (self.turns - 1))[0] + pixel

    def tap(self, phase: Index, turn: Index) -> tuple[Index, Mask]:
        return narrow_cell(self.axis, phase, turn * -1 + (self.turns - 1))[1:]

    def output(self, pixel: Index, phase: Index) -> Index:
        return pixel * self.axis.stride + phase


class _MergedScatterAxis(_ScatterAxis):
    """The turns cover the cells that any phase meets."""

    def __init__(self, axis: Axis) -> None:
        super().__init__(axis)
        last = ceil_div(axis.offset, axis.stride)
        self._first = min(ceil_div(axis.offset - axis.kernel + 1, axis.stride), last)
        self.turns = last - self._first + 1

    def cell(self, pixel: Index, phase: Index, turn: Index) -> Index:
        return pixel + turn + self._first

    def tap(self, phase: Index, turn: Index) -> tuple[Index, Mask]:
        return phase + self.axis.offset - (turn + self._first) * self.axis.stride, ()


class GemmProblem(Protocol):
    """Where the elements of A, B and C lie. A mask is the condition that an element exists."""

    operands: Sequence[Tensor]  # the image, and the weights or the narrow operand
    groups: int
    phase_count: int  # of the phases that have products of their own

    def image_at(self, group: Index, phase: Index, line: Index, column: Index, cell: Index, term: Index) -> Coordinates:
        """The image `cell` cells past the one that the first shared tap meets in this column."""

    def weight_at(self, group: Index, phase: Index, channel: Index, tap: Index, term: Index) -> Place: ...

    def output_at(self, group: Index, phase: Index, line: Index, column: Index, channel: Index) -> Place:
        """The result or, of a `weight_gradient`, the narrow operand."""

    def shape(self, plan: PlanTensors) -> GemmShape: ...


class _Convolution:
    def __init__(self, node: Tensor, batch: int, *, sharing: bool) -> None:
        geometry: Geometry = node.attrs["geometry"]
        self.operands: Sequence[Tensor] = node.inputs
        self.node, self.groups, self.merged = node, geometry.groups, merges_phases(node)
        kind = _MergedScatterAxis if self.merged else _ScatterAxis if node.op is scatter else _GatherAxis
        self._axes = axes = [kind(axis) for axis in geometry.axes]
        self._shared = axes[-1] if sharing else None
        others = axes[:-1] if sharing else axes
        wide, narrow = geometry.wide_channels // geometry.groups, geometry.narrow_channels // geometry.groups
        self._inputs, self._outputs = (narrow, wide) if node.op is scatter else (wide, narrow)  # channels of a group
        self._lines = (batch, *(axis.pixels for axis in others))
        self._terms = (*(axis.turns for axis in others), self._inputs)  # channels last, as they lie in memory
        self._phases = tuple(axis.phases for axis in axes)
        self.phase_count = 1 if self.merged else math.prod(self._phases)

    def _with_shared(self, others: Coordinates, shared: Index) -> Coordinates:
        return (*others, shared) if self._shared else others

    def image_at(self, group: Index, phase: Index, line: Index, column: Index, cell: Index, term: Index) -> Coordinates:
        (sample, *pixels), (*turns, channel) = unflatten(line, self._lines), unflatten(term, self._terms)
        parts = (
            self._with_shared(tuple(pixels), column),
            unflatten(phase, self._phases),
            self._with_shared(tuple(turns), ZERO),
        )
        cells = [axis.cell(*each) for axis, *each in zip(self._axes, *parts, strict=True)]
        if self._shared:
            cells[-1] += cell
        return (sample, group * self._inputs + channel, *cells)

    def _channel_and_phases(self, phase: Index, channel: Index) -> Coordinates:
        if self.merged:
            return unflatten(channel, (self._outputs, *self._phases))
        return (channel, *unflatten(phase, self._phases))

    def weight_at(self, group: Index, phase: Index, channel: Index, tap: Index, term: Index) -> Place:
        (*turns, source), (target, *phases) = unflatten(term, self._terms), self._channel_and_phases(phase, channel)
        found = [
            axis.tap(*each)
            for axis, *each in zip(self._axes, phases, self._with_shared(tuple(turns), tap), strict=True)
        ]
        taps, mask = [tap for tap, _ in found], tuple(bound for _, bounds in found for bound in bounds)
        if self.node.op is scatter:
            return (ZERO, group * self._inputs + source, target, *taps), mask
        return (ZERO, group * self._outputs + target, source, *taps), mask

    def output_at(self, group: Index, phase: Index, line: Index, column: Index, channel: Index) -> Place:
        (sample, *pixels), (target, *phases) = unflatten(line, self._lines), self._channel_and_phases(phase, channel)
        cells = [
            axis.output(*each)
            for axis, *each in zip(self._axes, self._with_shared(tuple(pixels), column), phases, strict=True)
        ]
        sizes = [axis.axis.wide if self.node.op is scatter else axis.axis.narrow for axis in self._axes]
        mask = within(sample, self._lines[0]) + within(target, self._outputs) + inside(cells, sizes)
        return (sample, group * self._outputs + target, *cells), mask

    def shape(self, plan: PlanTensors) -> GemmShape:
        op, (image, other) = self.node.op, self.node.inputs

        def describe(x: Tensor, channel_axis: int, channels: int, k_contiguous: bool) -> OperandFormat:
            source = storage(x)
            side_by_side = math.prod(x.shape[channel_axis:]) == 1 or plan.innermost.get(source) == channel_axis
            return OperandFormat(k_contiguous, channels if side_by_side else 1, plan.element(source))

        if op is weight_gradient:
            a = describe(other, CHANNEL_AXIS, self._outputs, False)
            b = describe(image, CHANNEL_AXIS, self._inputs, False)
        else:
            a = describe(image, CHANNEL_AXIS, self._inputs, True)
            if op is gather or plan.innermost.get(storage(other)) == WEIGHT_NARROW_AXIS:
                b = describe(other, WEIGHT_WIDE_AXIS if op is gather else WEIGHT_NARROW_AXIS, self._inputs, True)
            else:
                b = describe(other, WEIGHT_WIDE_AXIS, 1 if self.merged else self._outputs, False)
        shared = self._shared
        along = (shared.pixels, shared.turns, shared.pixel_step, shared.turn_step) if shared else (1, 1, 1, 1)
        channels = self._outputs * (math.prod(self._phases) if self.merged else 1)
        sizes = math.prod(self._lines), *along, math.prod(self._terms), channels, self.groups * self.phase_count
        return GemmShape(op is weight_gradient, *sizes, a, b)


class _MatrixProduct:
    """Each matrix of each sample is a group. The left operand takes the image's part, and the right the weights'."""

    phase_count = 1

    def __init__(self, node: Tensor, batch: int) -> None:
        self.node, self._stacks = node, dimensions(node, batch)[:2]
        self.operands: Sequence[Tensor] = node.inputs
        self.groups = math.prod(self._stacks)

    def _at(self, group: Index, row: Index, column: Index, *, transposed: bool = False) -> Coordinates:
        return (*unflatten(group, self._stacks), *((column, row) if transposed else (row, column)))

    def image_at(self, group: Index, phase: Index, line: Index, column: Index, cell: Index, term: Index) -> Coordinates:
        return self._at(group, line, term, transposed=self.node.attrs["transpose_a"])

    def weight_at(self, group: Index, phase: Index, channel: Index, tap: Index, term: Index) -> Place:
        return self._at(group, term, channel, transposed=self.node.attrs["transpose_b"]), ()

    def output_at(self, group: Index, phase: Index, line: Index, column: Index, channel: Index) -> Place:
        return self._at(group, line, channel), inside((line, channel), self.node.shape[1:])

    def _is_contiguous(self, x: Tensor, at: Coordinates, plan: PlanTensors) -> bool:
        """Whether the element at these coordinates follows the first one in memory."""
        source = storage(x)
        at = reshaped(at, dimensions(x, plan.batch), dimensions(source, plan.batch))
        return plan.layout(source).position(at) == constant(1)

    def shape(self, plan: PlanTensors) -> GemmShape:
        (left, right), (_, rows, columns), depth = self.node.inputs, self.node.shape, product_depth(self.node)
        one, left_element, right_element = constant(1), *(plan.element(storage(x)) for x in (left, right))
        left_run = depth if self._is_contiguous(left, self.image_at(ZERO, ZERO, ZERO, ZERO, ZERO, one), plan) else 1
        if self._is_contiguous(right, self.weight_at(ZERO, ZERO, ZERO, ZERO, one)[0], plan):
            b = OperandFormat(True, depth, right_element)
        else:
            along_n = self._is_contiguous(right, self.weight_at(ZERO, ZERO, one, ZERO, ZERO)[0], plan)
            b = OperandFormat(False, columns if along_n else 1, right_element)
        a = OperandFormat(True, left_run, left_element)
        return GemmShape(False, rows, 1, 1, 1, 1, depth, columns, self.groups, a, b)


def gemm_problems(node: Tensor, batch: int) -> list[GemmProblem]:
    """The plain form of a linear op and, if it has a spatial axis, the sharing form."""
    if node.op is matrix_product:
        return [_MatrixProduct(node, batch)]
    forms = (False, True) if node.attrs["geometry"].axes else (False,)
    return [_Convolution(node, batch, sharing=sharing) for sharing in forms]
