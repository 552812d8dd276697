"""The patches of a matrix product: for each output cell, the inputs that it meets.

Where possible, patches are read in place from the input. Only those that overlap the padding are then copied, and the
copies keep the input's strides, so that one loop reads both kinds. Otherwise all are packed in the workspace (im2col).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.interop.c.memory import Operand, packed_strides
from tinynet.interop.c.step import Step
from tinynet.interop.c.syntax import C_TYPES, Index, affine, divided, grouped, plus
from tinynet.ir.geometry import Axis
from tinynet.ir.tensor import Tensor

_UNSIGNED_OFFSET = 128  # Added to int8 inputs, since x86 multiplies unsigned by signed bytes.


class Walk(NamedTuple):
    """How one axis is visited. Cell m of phase r is output m·len(taps) + r.

    Its tap number j uses the weights at `taps[r][j]`, and meets input m·stride + j·dilation + starts[r].
    """

    cells: int
    taps: list[range]
    starts: list[int]
    stride: int
    dilation: int


def walk_of(axis: Axis, *, transposed: bool) -> Walk:
    """How to visit an axis of a convolution or, if `transposed`, of a deconvolution."""
    if not transposed:
        return Walk(axis.narrow, [range(axis.kernel)], [-axis.offset], axis.stride, axis.dilation)
    phases, taps, starts = axis.stride_phases(), [], []
    for output in range(min(axis.stride, axis.wide)):
        position, phase = divmod(output + axis.offset, axis.stride)
        taps.append(phases[phase][::-1])  # backwards, so that the inputs are read forwards
        starts.append(position - taps[-1][0] * axis.dilation // axis.stride if taps[-1] else 0)
    return Walk(ceil_div(axis.wide, axis.stride), taps, starts, 1, axis.tap_period * axis.dilation // axis.stride)


class _InPlace(NamedTuple):
    """The workspace for the patches that meet the padding: how far apart they start, and its whole size."""

    spacing: int
    size: int


class Patches:
    """Writes the code that finds the patches of a `tile` of cells. With `packed`, each is contiguous in memory."""

    def __init__(self, step: Step, node: Tensor, walks: Sequence[Walk], tile: int, *, packed: bool) -> None:
        self.step, self.geometry, self.walks, self.tile = step, node.attrs["geometry"], walks, tile
        self.x: Operand = step.image(node.inputs[0])
        self.cells = math.prod(walk.cells for walk in walks)  # of a phase
        self.inputs: int = self.x.shape[0] // self.geometry.groups  # the channels of a group
        self.deepest = self.inputs * math.prod(max(map(len, walk.taps)) for walk in walks)
        self.is_int8 = node.inputs[0].dtype == "int8"
        self.offset = _UNSIGNED_OFFSET + int(self.x.zero)  # an int8 patch's value for an input of 0
        # The distances in the input between a patch's taps along each axis, and between its channels.
        self.strides = [stride * walk.dilation for stride, walk in zip(self.x.view.strides[1:], walks, strict=True)]
        self.strides.append(self._channel_stride)
        self.in_place = None if packed else self._placement()

    def _placement(self) -> _InPlace | None:
        """How a tile's patches fit side by side at the input's strides, or None if they are to be packed."""
        if not self.walks or self.x.buffer.dtype != "float32" or min(self.strides) < 1:
            return None
        counts = [*(max(map(len, walk.taps)) for walk in self.walks), self.inputs]
        axes = [(stride, (count - 1) * stride) for stride, count in zip(self.strides, counts, strict=True)]
        spacing = 1 + sum(reach for stride, reach in axes if stride <= self.strides[-2])
        offsets = np.dot([spacing, *self.strides], np.indices((self.tile, *counts)).reshape(len(counts) + 1, -1))
        # They overlap in a narrow image, or where the kernel is larger than the image.
        return _InPlace(spacing, int(offsets.max()) + 1) if 0 < len(np.unique(offsets)) == len(offsets) else None

    def layout(self, phase: Index, depth: str) -> tuple[list[str], list[int]]:
        """The turns and the strides of the nested loops that run through a patch."""
        if not self.in_place or self._input_is_patches():
            return [depth], [1]
        counts = self._tap_counts(phase)
        if self._rows_are_runs():
            return [*counts[:-1], affine([(counts[-1], self.inputs)])], [*self.strides[:-2], self.strides[-1]]
        return [*counts, str(self.inputs)], self.strides

    def cell(self, number: str) -> list[str]:
        """The position along each axis of the cell of a phase that has this number."""
        sizes = tuple(walk.cells for walk in self.walks)
        position = []
        for axis, stride in enumerate(packed_strides(sizes, range(len(sizes)))):
            quotient = divided(number, stride)
            expression = f"{grouped(quotient)} % {sizes[axis]}" if math.prod(sizes[:axis]) > 1 else quotient
            position.append("0" if sizes[axis] == 1 else self.step.let("int", f"i{axis}", expression))
        return position

    def _tile_cell(self, first_cell: str, p: str) -> str:
        """The number of cell `p` of a tile. The last tile is filled up by repeating its last cell."""
        number = plus(first_cell, p)
        return f"{number} < {self.cells} ? {number} : {self.cells - 1}" if self.cells % self.tile else number

    def pointers(self, group: str, phase: Index, first_cell: str) -> list[str]:
        """Bring a tile's patches into memory, and return a pointer to each."""
        step, x, first_channel = self.step, self.x, affine([(group, self.inputs)])
        if self._input_is_patches():
            pointers = []
            for p in map(str, range(self.tile)):
                number = step.let("int", f"cell{p}", self._tile_cell(first_cell, p))
                start = affine([(first_channel, 1), (number, x.shape[0])], x.view.offset)
                pointers.append(step.let("float *", f"patch{p}", plus(step.name_of(x.buffer), start)))
            return pointers
        if self.in_place:
            return self._patches_in_place(first_channel, phase, first_cell, self.in_place)
        dtype = "uint8" if self.is_int8 else "float32"
        patches = step.scratch("patches", dtype, max(self.tile * self.deepest, 1))
        with step.block(), step.loop("p", self.tile) as p:
            cell = self.cell(step.let("int", "cell", self._tile_cell(first_cell, p)))
            step.add(f"{C_TYPES[dtype]} *patch = {affine([(patches, 1), (p, self.deepest)])};")
            self._copy_patch(first_channel, phase, cell)
        starts = (affine([(patches, 1)], p * self.deepest) for p in range(self.tile))
        return [step.let(f"{C_TYPES[dtype]} *", f"patch{p}", start) for p, start in enumerate(starts)]

    def _input_is_patches(self) -> bool:
        """Whether each cell's patch is that cell of the input, as it lies in memory."""
        x, rank = self.x, len(self.x.shape)
        is_pointwise = all(axis == Axis(axis.wide, axis.wide) for axis in self.geometry.axes)
        is_packed = x.strides_in(rank) == Operand.packed(x.buffer, x.shape, self.step.order).strides_in(rank)
        return is_pointwise and is_packed and x.buffer.dtype == "float32"

    def _tap_counts(self, phase: Index) -> list[str]:
        taps = (list(map(len, walk.taps)) for walk in self.walks)
        return [self.step.lookup(counts, r, "The taps of each phase") for counts, r in zip(taps, phase, strict=True)]

    def _corner(self, phase: Index, cell: Index) -> list[str]:
        """The input that a cell's first tap meets."""
        corner = []
        for n, (walk, r) in enumerate(zip(self.walks, phase, strict=True)):
            start = self.step.lookup(walk.starts, r, "The first input of each phase")
            corner.append(self.step.let("int", f"corner{n}", affine([(cell[n], walk.stride), (start, 1)])))
        return corner

    def _met(self, corner: Index, taps: Index) -> list[str]:
        return [affine([(at, 1), (tap, walk.dilation)]) for at, tap, walk in zip(corner, taps, self.walks, strict=True)]

    def _inside(self, first: Index, last: Index) -> list[str]:
        """The conditions under which the cells from `first` to `last` lie within the input."""
        conditions = []
        for walk, low, high, size in zip(self.walks, first, last, self.x.shape[1:], strict=True):
            reach = (walk.cells - 1) * walk.stride + (max(map(len, walk.taps)) - 1) * walk.dilation
            conditions += [f"{low} >= 0"] * (min(walk.starts) < 0)
            conditions += [f"{high} < {size}"] * (max(walk.starts) + reach >= size)
        return conditions

    def _patches_in_place(self, first_channel: str, phase: Index, first_cell: str, place: _InPlace) -> list[str]:
        step, counts = self.step, self._tap_counts(phase)
        step.add(f"const float *starts[{self.tile}];")
        with step.block(), step.loop("p", self.tile) as p:
            corner = self._corner(phase, self.cell(step.let("int", "cell", self._tile_cell(first_cell, p))))
            interior = self._inside(corner, self._met(corner, [plus(count, "-1") for count in counts]))
            with step.provided(interior):
                step.add(f"starts[{p}] = &{step.element(self.x, [first_channel, *corner])};")
            if interior:
                with step.block("else"):
                    patch = affine([(step.scratch("patches", "float32", place.size), 1), (p, place.spacing)])
                    step.add(f"starts[{p}] = {patch};")
                    with step.loops("k", counts) as taps:
                        step.add(f"float *patch = {affine([(patch, 1), *zip(taps, self.strides, strict=False)])};")
                        self._copy_tap(first_channel, self._met(corner, taps), self._channel_stride)
        return [step.let("float *", f"patch{p}", f"starts[{p}]") for p in range(self.tile)]

    def _copy_tap(self, first_channel: str, cell: Index, stride: int = 1) -> None:
        """Copy the channels of a cell, which may lie in the padding, to `patch`."""
        step = self.step
        with step.provided(self._inside(cell, cell)):
            self._copy_run([first_channel, *cell], self.inputs, stride)
        with step.block("else"), step.loop("c", self.inputs, vector=True) as c:
            step.add(f"patch[{affine([(c, stride)])}] = {self.offset if self.is_int8 else '0.0f'};")

    def _copy_patch(self, first_channel: str, phase: Index, cell: Index) -> None:
        step, counts, corner = self.step, self._tap_counts(phase), self._corner(phase, cell)
        # Where no tap meets the padding, nothing needs checking, and a row of taps is often one run in memory.
        interior = self._inside(corner, self._met(corner, [plus(count, "-1") for count in counts]))
        in_rows = bool(counts) and counts[-1].isdigit() and self._rows_are_runs()
        with step.provided(interior), step.loops("k", [*counts[:-1], 1] if in_rows else counts) as taps:
            length = self.inputs * (int(counts[-1]) if in_rows else 1)
            self._copy_run([first_channel, *self._met(corner, taps)], length)
            step.add(f"patch += {length};")
        if not interior:
            return
        with step.block("else"), step.loops("k", counts) as taps:
            self._copy_tap(first_channel, self._met(corner, taps))
            step.add(f"patch += {self.inputs};")

    @property
    def _channel_stride(self) -> int:
        return self.x.view.strides[0] if self.inputs > 1 else 1

    def _rows_are_runs(self) -> bool:
        """Whether the channels of consecutive taps along the last axis follow each other in memory."""
        return self.x.view.strides[-1] * self.walks[-1].dilation == self.inputs * self._channel_stride

    def _copy_run(self, start: Index, length: int, stride: int = 1) -> None:
        """Copy evenly spaced inputs, from the one at `start` on, to `patch`, where they lie `stride` apart."""
        step, x = self.step, self.x
        source = step.let(f"{C_TYPES[x.buffer.dtype]} *", "source", f"&{step.element(x, start)}")
        with step.loop("c", length, vector=True) as c:
            value = f"{source}[{affine([(c, self._channel_stride)])}]"
            value = f"(uint8_t)({value} + {_UNSIGNED_OFFSET})" if self.is_int8 else x.decoded(value)
            step.add(f"patch[{affine([(c, stride)])}] = {value};")
