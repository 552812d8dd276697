"""Convolutions with too few channels to fill a vector, whose lanes run along the rows of the image instead.

A *band* of the input's rows is copied to the workspace, with a plane for each channel and with its padding. A tile
is then some rows of all output channels, and each tap adds a shifted piece of the band to it.
"""

import math

from tinynet._util.intmath import round_up
from tinynet.interop.c.memory import flat_position
from tinynet.interop.c.step import Step
from tinynet.interop.c.syntax import TileWidth, affine, lanes_at, plus
from tinynet.interop.c.windows import range_checks, with_bias
from tinynet.ir.geometry import Geometry
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import scatter

_LANES, _MOST_COLUMNS = 16, 32  # of a vector, and of a tile
_ACCUMULATORS = 12  # the vectors of a tile
_BAND_ROWS = 16  # of the output. The rows that two bands share are copied twice, so a band should not be too low.
_MOST_OUTPUTS = 7  # With more, the next window op would copy the result to put its channels side by side.
_MOST_INPUTS = 16
_FEWEST_COLUMNS = 12


def suits_rows(node: Tensor) -> bool:
    """Whether a `gather` or `scatter` with constant weights is fastest in this way."""
    geometry: Geometry = node.attrs["geometry"]
    is_plain = geometry.groups == 1 and geometry.table is None and node.inputs[0].dtype == "float32"
    has_rows = [axis.stride for axis in geometry.axes] == [1, 1] and node.shape[2] >= _FEWEST_COLUMNS
    return is_plain and has_rows and node.shape[0] <= _MOST_OUTPUTS and node.inputs[0].shape[0] <= _MOST_INPUTS


class RowConvolution:
    """Writes the loops of one op that `suits_rows`. A deconvolution is the convolution with the mirrored kernel."""

    def __init__(self, step: Step, node: Tensor) -> None:
        self.step, self.node, self.axes = step, node, node.attrs["geometry"].axes
        self.x = step.operand(node.inputs[0])
        step.order = (0, 1, 2)
        outputs, height, width = node.shape
        columns = min(round_up(width, _LANES), _MOST_COLUMNS)
        self.columns = TileWidth(columns, columns // 2)  # as many vectors of half the lanes
        self.rows = min(max(_ACCUMULATORS * _LANES // (outputs * columns), 1), height)
        self.band_rows = round_up(min(_BAND_ROWS, height), self.rows)
        reaches = [(axis.kernel - 1) * axis.dilation for axis in self.axes]
        self.pads = [
            reach - axis.offset if node.op is scatter else axis.offset
            for axis, reach in zip(self.axes, reaches, strict=True)
        ]
        self.band_shape = self.x.shape[0], self.band_rows + reaches[0], round_up(width, columns) + reaches[1]

    def write(self) -> None:
        """Add the loops to the step."""
        step, (outputs, height, width) = self.step, self.node.shape
        band = step.scratch("band", "float32", math.prod(self.band_shape))
        with step.loop("first_row", height, self.band_rows) as first_row:
            self._copy_band(band, first_row)
            band_rows = step.run_length("band_rows", height, first_row, self.band_rows)
            with step.loop("top", band_rows, self.rows) as top, step.loop("left", width, self.columns) as left:
                step.add(f"float sums[{outputs}][{self.rows}][{self.columns}];")
                self._sum(step.let("float *", "corner", plus(band, flat_position(["0", top, left], self.band_shape))))
                self._store(plus(first_row, top), left)

    def _copy_band(self, band: str, first_row: str) -> None:
        step, (channels, rows, columns), (_, height, width) = self.step, self.band_shape, self.x.shape
        first, stop = max(self.pads[1], 0), min(self.pads[1] + width, columns)  # the band's columns within the input
        with step.loop("c", channels) as c, step.loop("r", rows) as r:
            step.add(f"float *to = {plus(band, flat_position([c, r, '0'], self.band_shape))};")
            row = step.let("int", "row", affine([(first_row, 1), (r, 1)], -self.pads[0]))
            with step.loop("j", columns, vector=True) as j:
                step.add(f"to[{j}] = 0.0f;")
            inside = range_checks(row, -self.pads[0], round_up(self.node.shape[1], self.band_rows) + rows, height)
            with step.provided(inside), step.loop("j", max(stop - first, 0), vector=True) as j:
                value = step.load(self.x, [c, row, affine([(j, 1)], first - self.pads[1])])
                step.add(f"to[{affine([(j, 1)], first)}] = {value};")

    def _sum(self, corner: str) -> None:
        step, outputs, (down, across) = self.step, self.node.shape[0], self.axes
        values = step.storage.value(self.node.inputs[1])
        values = values[..., ::-1, ::-1] if self.node.op is scatter else values.swapaxes(0, 1)
        packed = values.transpose(0, 2, 3, 1)  # (inputs, *kernel, outputs)
        origin = step.storage.origin(self.node.inputs[1])
        weights = step.name_of(step.storage.constants.add(packed, f"{origin} weights, packed".strip()))
        with step.loop("j", self.columns, vector=True) as j:
            step.add(*(f"sums[{o}][{r}][{j}] = 0.0f;" for o in range(outputs) for r in range(self.rows)))
        with step.loops("k", packed.shape[:3]) as (c, i, k):
            shift = [c, affine([(i, down.dilation)]), affine([(k, across.dilation)])]
            source = step.let("float *", "source", plus(corner, flat_position(shift, self.band_shape)))
            w = step.let("float *", "w", plus(weights, flat_position([c, i, k, "0"], packed.shape)))
            with step.accumulation("j", self.columns) as j:
                for r in range(self.rows):
                    element = f"{source}[{affine([(j, 1)], r * self.band_shape[2])}]"
                    value = step.let("lanes", f"x_{r}", lanes_at(element, const=True))
                    for o in range(outputs):
                        step.add(f"{lanes_at(f'sums[{o}][{r}][{j}]')} += {value} * {w}[{o}];")

    def _store(self, top: str, left: str) -> None:
        step, (outputs, height, width) = self.step, self.node.shape
        rows = step.run_length("rows", height, step.let("int", "first", top), self.rows)
        columns = step.run_length("columns", width, left, self.columns)
        with step.loop("o", outputs) as o, step.loop("r", rows) as r, step.loop("j", columns, vector=True) as j:
            step.store([o, plus(top, r), plus(left, j)], with_bias(step, self.node, f"sums[{o}][{r}][{j}]", o))
