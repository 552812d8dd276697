"""Dense layers, convolutions and deconvolutions with constant weights, as tiled matrix products.

The inputs that an output cell meets are its *patch*, and their count is the *depth*. The patches of a few cells are
multiplied by the weights of a *block* of output channels at a time. The sums of such a *tile* fit a processor's vector
registers; where those are small, a tile takes only part of a block. A deconvolution is one such product for each stride
phase.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tinynet._util.intmath import ceil_div, round_up
from tinynet.interop.c.memory import flat_position
from tinynet.interop.c.patches import Patches, walk_of
from tinynet.interop.c.step import Step
from tinynet.interop.c.syntax import C_TYPES, Index, TileWidth, affine, lanes_at, plus
from tinynet.interop.c.windows import range_checks, with_bias
from tinynet.ir.geometry import table_array
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.convolution import scatter

# For each width of a block, the cells of a tile. Together they fill most of the registers, at 16 lanes a register.
_TILE_CELLS = {128: 1, 64: 4, 32: 6, 16: 8, 8: 8}
# The part of a block whose sums fill 8 to 12 registers of 8 lanes.
_NARROW_TILES = {64: 16, 32: 16, 16: 8, 8: 8}
_MOST_PADDING = 1.15  # A wider block may pad the channels by this factor beyond the narrowest.
_FEWEST_BLOCKED_CHANNELS = 5  # With fewer output channels, the lanes run along the depth instead.
# Where the lanes run along the depth: their number, and the most cells and output channels of a tile.
_DOT_LANES, _DOT_CELLS, _DOT_BLOCK = 16, 4, 64


def _row(weights: str, number: str, depth: str) -> str:
    """A pointer to the weights of an output channel, or of the block that starts with it."""
    return weights if number == "0" else f"{weights} + {number} * {depth}"


class MatrixProduct:
    """Writes the loops of one `gather` or `scatter`."""

    def __init__(self, step: Step, node: Tensor) -> None:
        self.step, self.node, self.geometry = step, node, node.attrs["geometry"]
        self.outputs: int = node.shape[0] // self.geometry.groups  # of a group
        self.walks = [walk_of(axis, transposed=node.op is scatter) for axis in self.geometry.axes]
        self.cells = math.prod(walk.cells for walk in self.walks)  # of a phase
        self.is_int8 = node.inputs[0].dtype == "int8"
        # Compilers vectorize a sum of integers by themselves, with dot-product instructions where there are any.
        self.along_depth = self.is_int8 or self.outputs < _FEWEST_BLOCKED_CHANNELS
        if self.along_depth:
            self.width, most_cells = min(self.outputs, _DOT_BLOCK), _DOT_CELLS
            self.tile_width = TileWidth(self.width, self.width)
        else:
            most_channels = _MOST_PADDING * round_up(self.outputs, min(_TILE_CELLS))
            widths = [w for w, cells in _TILE_CELLS.items() if cells > 1 or self.cells == 1]
            self.width = next(w for w in widths if round_up(self.outputs, w) <= most_channels)
            # A single cell uses each weight once. It is bound by reading them, which is quickest in their order.
            self.tile_width = TileWidth(self.width, self.width if self.cells == 1 else _NARROW_TILES[self.width])
            most_cells = _TILE_CELLS[self.width]
        self.tile = ceil_div(self.cells, ceil_div(self.cells, most_cells))
        self.patches = Patches(step, node, self.walks, self.tile, packed=self.along_depth)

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
        values = np.concatenate(packed) if self.patches.deepest else np.zeros(1, packed[0].dtype)
        weights = step.name_of(step.storage.constants.add(values, f"{origin} weights, packed".strip()))
        starts = [0, *itertools.accumulate(map(len, packed[:-1]))]
        counts = (self.geometry.groups, *(len(walk.taps) for walk in self.walks))
        with step.loop("group", counts[0]) as group, step.loops("phase", counts[1:]) as phase:
            matrix = flat_position([group, *phase], counts)
            weights = plus(weights, step.lookup(starts, matrix, "Where the weights of each group and phase start"))
            depth = step.let("int", "depth", step.lookup([m.shape[1] for m in matrices], matrix, "The phases' depths"))
            with step.loop("first_cell", self.cells, self.tile) as first_cell:
                patches = self.patches.pointers(group, phase, first_cell)
                with step.loop("first", self.outputs, self.tile_width) as first:
                    block = step.let(f"{C_TYPES[values.dtype.name]} *", "w", self._tile_weights(weights, first, depth))
                    count = step.run_length("channels", self.outputs, first, self.tile_width)
                    step.add(f"{'int32_t' if self.is_int8 else 'float'} sums[{self.tile}][{self.tile_width}];")
                    if self.is_int8:
                        first_row = affine([(matrix, self.outputs), (first, 1)])
                        self._integer_dots(patches, block, depth, count, matrices, first_row)
                    elif self.along_depth:
                        self._float_dots(patches, block, depth, count)
                    else:
                        self._outer_products(patches, block, depth, phase)
                    self._store(affine([(group, self.outputs), (first, 1)]), count, phase, first_cell)

    def _tile_weights(self, weights: str, first: str, depth: str) -> str:
        """A pointer to the first weight of the tile that starts with this output channel."""
        if first == "0" or self.tile_width.narrow == self.width:
            return _row(weights, first, depth)
        within_block = self.step.let("int", "within_block", f"{first} % {self.width}")
        return plus(_row(weights, f"({first} - {within_block})", depth), within_block)

    def _outer_products(self, patches: Sequence[str], block: str, depth: str, phase: Index) -> None:
        """Sum with the lanes along the output channels."""
        step, (counts, strides) = self.step, self.patches.layout(phase, depth)
        with step.loop("j", self.tile_width, vector=True) as j:
            step.add(*(f"sums[{p}][{j}] = 0.0f;" for p in range(self.tile)))
        step.add(f"const float *weights = {block};")
        with step.loops("k", counts) as k:
            at = step.let("int", "at", affine(zip(k, strides, strict=True)))
            with step.accumulation("j", self.tile_width) as j:
                weight = step.let("lanes", "weight", lanes_at(f"weights[{j}]", const=True))
                for p, patch in enumerate(patches):
                    step.add(f"{lanes_at(f'sums[{p}][{j}]')} += {patch}[{at}] * {weight};")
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
            zero = self.patches.offset
            excess = [zero * int(total) for matrix in matrices for total in matrix.sum(1)]
            offset = step.lookup(excess, plus(first_row, j), f"{zero} times the sum of each row of weights")
            step.add(*(f"sums[{p}][{j}] = dot{p} - {offset};" for p, _ in rows))

    def _store(self, first_channel: str, count: str, phase: Index, first_cell: str) -> None:
        step = self.step
        with step.loop("p", step.run_length("cells", self.cells, first_cell, self.tile)) as p:
            cell, conditions, index = self.patches.cell(plus(first_cell, p)), [], []
            for walk, m, r, size in zip(self.walks, cell, phase, self.node.shape[1:], strict=True):
                index.append(affine([(m, len(walk.taps)), (r, 1)]))
                conditions += range_checks(index[-1], 0, walk.cells * len(walk.taps) - 1, size)
            with step.provided(conditions), step.loop("j", count, vector=True) as j:
                channel = plus(first_channel, j)
                step.store([channel, *index], with_bias(step, self.node, f"sums[{p}][{j}]", channel))
