"""Dense layers, convolutions and deconvolutions with constant weights, as tiled matrix products.

The inputs that an output cell meets are its *patch*, and their count is the *depth*. The patches of a few cells are
multiplied by the weights of a *block* of output channels at a time. The sums of such a *tile* fit a processor's vector
registers. A deconvolution is one such product for each stride phase.

Patches are read where they lie if that is possible, and only one that meets the padding is then copied, with the
input's strides. Otherwise all are copied to the workspace without gaps (im2col).
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div, round_up
from tinynet.interop.c.memory import Operand, flat_position, packed_strides
from tinynet.interop.c.step import Step
from tinynet.interop.c.syntax import C_TYPES, Index, affine, divided, grouped, plus
from tinynet.interop.c.windows import range_checks, with_bias
from tinynet.ir.geometry import Axis, table_array
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.convolution import scatter

# For each width of a block, the cells of a tile. Together they fill most of the registers, at 16 lanes a register.
_TILE_CELLS = {128: 1, 64: 4, 32: 6, 16: 8, 8: 8}
_MOST_PADDING = 1.15  # A wider block may pad the channels by this factor beyond the narrowest.
_FEWEST_BLOCKED_CHANNELS = 5  # With fewer output channels, the lanes run along the depth instead.
_DOT_LANES, _DOT_CELLS, _DOT_BLOCK = 16, 4, 64
_UNSIGNED_OFFSET = 128  # Added to int8 inputs, since x86 multiplies unsigned by signed bytes.


class _Walk(NamedTuple):
    """How one axis is visited. Cell m of phase r is output m·len(taps) + r.

    Its tap number j uses the weights at `taps[r][j]`, and meets input m·stride + j·dilation + starts[r].
    """

    cells: int
    taps: list[range]
    starts: list[int]
    stride: int
    dilation: int


def _walk(axis: Axis, *, transposed: bool) -> _Walk:
    if not transposed:
        return _Walk(axis.narrow, [range(axis.kernel)], [-axis.offset], axis.stride, axis.dilation)
    phases, taps, starts = axis.stride_phases(), [], []
    for output in range(min(axis.stride, axis.wide)):
        position, phase = divmod(output + axis.offset, axis.stride)
        taps.append(phases[phase][::-1])  # backwards, so that the inputs are read forwards
        starts.append(position - taps[-1][0] * axis.dilation // axis.stride if taps[-1] else 0)
    return _Walk(ceil_div(axis.wide, axis.stride), taps, starts, 1, axis.tap_period * axis.dilation // axis.stride)


class _InPlace(NamedTuple):
    """The workspace for the patches that meet the padding: how far apart they start, and its whole size."""

    spacing: int
    size: int


def _row(weights: str, number: str, depth: str) -> str:
    """A pointer to the weights of an output channel, or of the block that starts with it."""
    return weights if number == "0" else f"{weights} + {number} * {depth}"


class MatrixProduct:
    """Writes the loops of one `gather` or `scatter`."""

    def __init__(self, step: Step, node: Tensor) -> None:
        self.step, self.node, self.geometry = step, node, node.attrs["geometry"]
        self.x: Operand = step.image(node.inputs[0])
        self.walks = [_walk(axis, transposed=node.op is scatter) for axis in self.geometry.axes]
        self.cells = math.prod(walk.cells for walk in self.walks)  # of a phase
        self.inputs: int = self.x.shape[0] // self.geometry.groups  # the channels of a group
        self.outputs: int = node.shape[0] // self.geometry.groups
        self.deepest = self.inputs * math.prod(max(map(len, walk.taps)) for walk in self.walks)
        self.is_int8 = node.inputs[0].dtype == "int8"
        self.offset = _UNSIGNED_OFFSET + int(self.x.zero)  # an int8 patch's value for an input of 0
        # Compilers vectorize a sum of integers by themselves, with dot-product instructions where there are any.
        self.along_depth = self.is_int8 or self.outputs < _FEWEST_BLOCKED_CHANNELS
        if self.along_depth:
            self.width, most_cells = min(self.outputs, _DOT_BLOCK), _DOT_CELLS
        else:
            most_channels = _MOST_PADDING * round_up(self.outputs, min(_TILE_CELLS))
            widths = [w for w, cells in _TILE_CELLS.items() if cells > 1 or self.cells == 1]
            self.width = next(w for w in widths if round_up(self.outputs, w) <= most_channels)
            most_cells = _TILE_CELLS[self.width]
        self.tile = ceil_div(self.cells, ceil_div(self.cells, most_cells))
        # The distances in the input between a patch's taps along each axis, and between its channels.
        self.strides = [
            stride * walk.dilation for stride, walk in zip(self.x.view.strides[1:], self.walks, strict=True)
        ]
        self.strides.append(self._channel_stride)
        self.in_place = self._placement()

    def _placement(self) -> _InPlace | None:
        """How a tile's patches fit side by side at the input's strides, or None if they are to be packed."""
        if self.along_depth or not self.walks or self.x.buffer.dtype != "float32" or min(self.strides) < 1:
            return None
        counts = [*(max(map(len, walk.taps)) for walk in self.walks), self.inputs]
        axes = [(stride, (count - 1) * stride) for stride, count in zip(self.strides, counts, strict=True)]
        spacing = 1 + sum(reach for stride, reach in axes if stride <= self.strides[-2])
        if any(reach and self.strides[-2] < stride < self.tile * spacing for stride, reach in axes):
            return None
        return _InPlace(spacing, 1 + sum(reach for _, reach in axes) + (self.tile - 1) * spacing)

    def _matrices(self) -> list[Array]:
        """The weights of each group and phase, as (output channels, depth)."""
        weight, groups = self.step.storage.value(self.node.inputs[1]), self.geometry.groups
        if self.geometry.table:
            weight = weight * table_array(self.geometry.table).reshape(weight.shape[:2] + (1,) * len(self.walks))
        by_group = weight.reshape(groups, -1, *weight.shape[1:])
        by_group = np.moveaxis(by_group, 1 if self.node.op is scatter else 2, -1)  # the input channels
        return [
            group[np.ix_(range(self.outputs), *taps)].reshape(self.outputs, -1)
            for group in by_group
            for taps in itertools.product(*(walk.taps for walk in self.walks))
        ]

    def _packed(self, matrix: Array) -> Array:
        """One matrix in the order in which the loops read it."""
        if self.along_depth:
            return matrix.ravel()
        padded = np.pad(matrix, ((0, -self.outputs % self.width), (0, 0)))
        return padded.reshape(len(padded) // self.width, self.width, -1).transpose(0, 2, 1).ravel()

    def write(self) -> None:
        """Add the loops to the step."""
        step, matrices = self.step, self._matrices()
        packed, origin = list(map(self._packed, matrices)), step.storage.origin(self.node.inputs[1])
        # The array has an element even if cropping leaves no tap in use, because C has no empty arrays.
        values = np.concatenate(packed) if self.deepest else np.zeros(1, packed[0].dtype)
        weights = step.name_of(step.storage.constants.add(values, f"{origin} weights, packed".strip()))
        starts = [0, *itertools.accumulate(map(len, packed[:-1]))]
        counts = (self.geometry.groups, *(len(walk.taps) for walk in self.walks))
        with step.loop("group", counts[0]) as group, step.loops("phase", counts[1:]) as phase:
            matrix = flat_position([group, *phase], counts)
            weights = plus(weights, step.lookup(starts, matrix, "Where the weights of each group and phase start"))
            depth = step.let("int", "depth", step.lookup([m.shape[1] for m in matrices], matrix, "The phases' depths"))
            with step.loop("first_cell", self.cells, self.tile) as first_cell:
                patches = self._patches(group, phase, first_cell)
                with step.loop("first", self.outputs, self.width) as first:
                    block = step.let(f"{C_TYPES[values.dtype.name]} *", "w", _row(weights, first, depth))
                    count = step.run_length("channels", self.outputs, first, self.width)
                    step.add(f"{'int32_t' if self.is_int8 else 'float'} sums[{self.tile}][{self.width}];")
                    if self.is_int8:
                        first_row = affine([(matrix, self.outputs), (first, 1)])
                        self._integer_dots(patches, block, depth, count, matrices, first_row)
                    elif self.along_depth:
                        self._float_dots(patches, block, depth, count)
                    else:
                        self._outer_products(patches, block, depth, phase)
                    self._store(affine([(group, self.outputs), (first, 1)]), count, phase, first_cell)

    def _cell(self, number: str) -> list[str]:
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

    def _patches(self, group: str, phase: Index, first_cell: str) -> list[str]:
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
            cell = self._cell(step.let("int", "cell", self._tile_cell(first_cell, p)))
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
            conditions += [f"{low} >= 0"] * (min(walk.starts) < 0) + [f"{high} < {size}"] * (
                max(walk.starts) + reach >= size
            )
        return conditions

    def _patches_in_place(self, first_channel: str, phase: Index, first_cell: str, place: _InPlace) -> list[str]:
        step, counts = self.step, self._tap_counts(phase)
        step.add(f"const float *starts[{self.tile}];")
        with step.block(), step.loop("p", self.tile) as p:
            corner = self._corner(phase, self._cell(step.let("int", "cell", self._tile_cell(first_cell, p))))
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

    def _outer_products(self, patches: Sequence[str], block: str, depth: str, phase: Index) -> None:
        """Sum with the lanes along the output channels."""
        step, counts, strides = self.step, [depth], [1]
        if self.in_place and not self._input_is_patches():
            counts, strides = [*self._tap_counts(phase), str(self.inputs)], self.strides
            if self._rows_are_runs():
                counts, strides = [*counts[:-2], affine([(counts[-2], self.inputs)])], [*strides[:-2], strides[-1]]
        with step.loop("j", self.width, vector=True) as j:
            step.add(*(f"sums[{p}][{j}] = 0.0f;" for p in range(self.tile)))
        step.add(f"const float *weights = {block};")
        with step.loops("k", counts) as k:
            at = step.let("int", "at", affine(zip(k, strides, strict=True)))
            with step.accumulation("j", self.width) as j:
                weight = step.let("float", "weight", f"weights[{j}]")
                step.add(*(f"sums[{p}][{j}] += {patch}[{at}] * {weight};" for p, patch in enumerate(patches)))
            step.add(f"weights += {self.width};")

    def _float_dots(self, patches: Sequence[str], block: str, depth: str, count: str) -> None:
        """Sum with the lanes along the depth. A compiler may not reorder a sum of floats, so the lanes are explicit."""
        step, rows = self.step, list(enumerate(patches))
        with step.loop("j", count) as j:
            row = step.let("float *", "row", _row(block, j, depth))
            step.add(f"float lanes[{self.tile}][{_DOT_LANES}];", "int k = 0;")
            with step.loop("lane", _DOT_LANES, vector=True):
                step.add(*(f"lanes[{p}][lane] = 0.0f;" for p, _ in rows))
            with (
                step.block(f"for (; k + {_DOT_LANES} <= {depth}; k += {_DOT_LANES})"),
                step.loop("lane", _DOT_LANES, vector=True),
            ):
                step.add(*(f"lanes[{p}][lane] += {patch}[k + lane] * {row}[k + lane];" for p, patch in rows))
            with step.loop("lane", _DOT_LANES // 4, vector=True):
                for p, _ in rows:
                    quarters = (f"lanes[{p}][lane + {start}]" for start in range(4, _DOT_LANES, 4))
                    step.add(f"lanes[{p}][lane] += {' + '.join(quarters)};")
            for p, _ in rows:
                step.add(f"sums[{p}][{j}] = {' + '.join(f'lanes[{p}][{lane}]' for lane in range(_DOT_LANES // 4))};")
            if not depth.isdigit() or int(depth) % _DOT_LANES:
                with step.block(f"for (; k < {depth}; k++)"):
                    step.add(*(f"sums[{p}][{j}] += {patch}[k] * {row}[k];" for p, patch in rows))

    def _integer_dots(
        self, patches: Sequence[str], block: str, depth: str, count: str, matrices: Sequence[Array], first_row: str
    ) -> None:
        """Sum int8 products along the depth. What the inputs' offset adds to each sum is subtracted again."""
        step, rows = self.step, list(enumerate(patches))
        with step.loop("j", count) as j:
            row = step.let("int8_t *", "row", _row(block, j, depth))
            step.add(f"int32_t {', '.join(f'dot{p} = 0' for p, _ in rows)};")
            with step.loop("k", depth) as k:
                step.add(*(f"dot{p} += {patch}[{k}] * {row}[{k}];" for p, patch in rows))
            excess = [self.offset * int(total) for matrix in matrices for total in matrix.sum(1)]
            offset = step.lookup(excess, plus(first_row, j), f"{self.offset} times the sum of each row of weights")
            step.add(*(f"sums[{p}][{j}] = dot{p} - {offset};" for p, _ in rows))

    def _store(self, first_channel: str, count: str, phase: Index, first_cell: str) -> None:
        step = self.step
        with step.loop("p", step.run_length("cells", self.cells, first_cell, self.tile)) as p:
            cell, conditions, index = self._cell(plus(first_cell, p)), [], []
            for walk, m, r, size in zip(self.walks, cell, phase, self.node.shape[1:], strict=True):
                index.append(affine([(m, len(walk.taps)), (r, 1)]))
                conditions += range_checks(index[-1], 0, walk.cells * len(walk.taps) - 1, size)
            with step.provided(conditions), step.loop("j", count, vector=True) as j:
                channel = plus(first_channel, j)
                step.store([channel, *index], with_bias(step, self.node, f"sums[{p}][{j}]", channel))
