"""Lowering 3-D convolution and pooling to 2-D, so that kernels need only the 2-D case.

Input: a node of one of `WINDOW_OPS` whose geometry has three axes. `lower` applies the rule.
Output: 2-D ops of the same kind, between copies.
Invariant: the node keeps its value, up to the order of its sums.
Method: for the linear ops, im2col along the depth alone. The depth taps become channels, and the planes are stacked
into one tall image, with rows of zeros between them that serve as their padding. Max pooling is separable.
"""

import functools
import operator
from collections.abc import Callable

from tinynet._util.intmath import ceil_div
from tinynet.ir.geometry import Axis, Geometry, window_extent
from tinynet.ir.rewrite import Match
from tinynet.ir.tensor import Op, Shape, Tensor
from tinynet.ops.convolution import gather, per_channel, scatter, weight_gradient
from tinynet.ops.integer import quantize
from tinynet.ops.movement import Ranges, concat, embed, extract, reshape
from tinynet.ops.pooling import window_argmax, window_max, window_pick, window_place
from tinynet.passes.slice_gradients import SliceGradient, sum_slice_gradients


def _embedded(x: Tensor, ranges: Ranges, shape: Shape) -> Tensor:
    return x if x.shape == shape else embed(x, ranges=ranges, shape=shape)


def _reach(axis: Axis) -> int:
    """The cells from the first tap of the first window to the last tap of the last."""
    return (axis.narrow - 1) * axis.stride + window_extent(axis.kernel, axis.dilation)


class _DepthTaps:
    """The wide side, padded in depth and to `height` rows, as the planes that each depth tap meets."""

    def __init__(self, geometry: Geometry, height: int) -> None:
        depth, rows, columns = geometry.axes
        channels = range(geometry.wide_channels)
        self.padded_shape = len(channels), max(depth.offset + depth.wide, _reach(depth)), height, columns.wide
        self.interior = channels, range(depth.offset, depth.offset + depth.wide), range(rows.wide), range(columns.wide)
        starts = range(0, depth.kernel * depth.dilation, depth.dilation)
        planes = [range(start, start + (depth.narrow - 1) * depth.stride + 1, depth.stride) for start in starts]
        self.taps = [(channels, cells, range(height), range(columns.wide)) for cells in planes]
        self.tap_shape = tuple(map(len, self.taps[0]))

    def split(self, wide: Tensor) -> list[Tensor]:
        """A tensor of `tap_shape` for each tap."""
        padded = _embedded(wide, self.interior, self.padded_shape)
        return [extract(padded, ranges=ranges) for ranges in self.taps]

    def merge(self, parts: list[Tensor]) -> Tensor:
        """The adjoint of `split`."""
        pairs = zip(parts, self.taps, strict=True)
        slices = [SliceGradient(reshape(part, shape=self.tap_shape), ranges) for part, ranges in pairs]
        return extract(sum_slice_gradients(slices, self.padded_shape), ranges=self.interior)


class _TallImage:
    """A 3-D linear op as a 2-D one on `geometry`, and the conversions of its two sides."""

    def __init__(self, volume: Geometry) -> None:
        depth, rows, columns = volume.axes
        # The rows that each plane takes up. No window of a plane may reach the rows of the one before it or after it.
        wide_rows = max(rows.wide + rows.offset, _reach(rows) - rows.offset)
        narrow_pitch = max(ceil_div(wide_rows, rows.stride), rows.narrow)
        self._depth_taps = _DepthTaps(volume, narrow_pitch * rows.stride)
        self._narrow_planes = volume.narrow_channels, depth.narrow, narrow_pitch, columns.narrow
        self._narrow_cells = tuple(map(range, volume.narrow_shape))
        tall = rows._replace(wide=depth.narrow * narrow_pitch * rows.stride, narrow=depth.narrow * narrow_pitch)
        table = volume.table and tuple("".join(entry * depth.kernel for entry in row) for row in volume.table)
        self.geometry = volume._replace(
            axes=(tall, columns), wide_channels=volume.wide_channels * depth.kernel, table=table
        )

    def from_wide(self, wide: Tensor) -> Tensor:
        by_tap = [reshape(part, shape=(wide.shape[0], -1)) for part in self._depth_taps.split(wide)]
        return reshape(concat(*by_tap, axis=1), shape=self.geometry.wide_shape)

    def to_wide(self, image: Tensor) -> Tensor:
        taps = len(self._depth_taps.taps)
        by_tap = reshape(image, shape=(image.shape[0] // taps, taps, -1))
        return self._depth_taps.merge([by_tap[:, tap] for tap in range(taps)])

    def from_narrow(self, narrow: Tensor) -> Tensor:
        return reshape(_embedded(narrow, self._narrow_cells, self._narrow_planes), shape=self.geometry.narrow_shape)

    def to_narrow(self, image: Tensor) -> Tensor:
        return extract(reshape(image, shape=self._narrow_planes), ranges=self._narrow_cells)


def _converted(x: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Convert an operand before its quantization, if any, since int8 values go straight into their linear op."""
    return x.with_inputs([convert(x.inputs[0])]) if x.op is quantize else convert(x)


def _gather(wide: Tensor, weight: Tensor, *bias: Tensor, geometry: Geometry) -> Tensor:
    tall = _TallImage(geometry)
    weight = reshape(weight, shape=tall.geometry.weight_shape)
    return tall.to_narrow(gather(_converted(wide, tall.from_wide), weight, *bias, geometry=tall.geometry))


def _scatter(narrow: Tensor, weight: Tensor, *bias: Tensor, geometry: Geometry) -> Tensor:
    tall = _TallImage(geometry)
    weight = reshape(weight, shape=tall.geometry.weight_shape)
    wide = tall.to_wide(scatter(_converted(narrow, tall.from_narrow), weight, geometry=tall.geometry))
    return wide + per_channel(bias[0], wide) if bias else wide


def _weight_gradient(wide: Tensor, narrow: Tensor, *, geometry: Geometry) -> Tensor:
    tall = _TallImage(geometry)
    gradient = weight_gradient(tall.from_wide(wide), tall.from_narrow(narrow), geometry=tall.geometry)
    return reshape(gradient, shape=geometry.weight_shape)


def _in_planes(op: Op[...], geometry: Geometry, *volumes: Tensor) -> Tensor:
    """Apply a pooling primitive to each plane by itself. The result is (channels, planes, cells of a plane)."""
    channels, planes = volumes[0].shape[:2]
    count = channels * planes
    images = [reshape(volume, shape=(count, *volume.shape[2:])) for volume in volumes]
    return reshape(op(*images, geometry=Geometry(geometry.axes[1:], count, count, count)), shape=(channels, planes, -1))


def _along_depth(op: Op[...], geometry: Geometry, *operands: Tensor) -> Tensor:
    """Apply a pooling primitive along the depth of results from `_in_planes`."""
    cells = operands[0].shape[2]
    return op(*operands, geometry=geometry._replace(axes=(geometry.axes[0], Axis(cells, cells))))


def _taps_in_plane(geometry: Geometry) -> int:
    return geometry.axes[1].kernel * geometry.axes[2].kernel


def _window_max(wide: Tensor, *, geometry: Geometry) -> Tensor:
    maxima = _along_depth(window_max, geometry, _in_planes(window_max, geometry, wide))
    return reshape(maxima, shape=geometry.narrow_shape)


def _window_argmax(wide: Tensor, *, geometry: Geometry) -> Tensor:
    plane = _along_depth(window_argmax, geometry, _in_planes(window_max, geometry, wide))
    within_plane = _along_depth(window_pick, geometry, _in_planes(window_argmax, geometry, wide), plane)
    return reshape(plane * _taps_in_plane(geometry) + within_plane, shape=geometry.narrow_shape)


def _taps_by_plane(taps: Tensor, geometry: Geometry) -> list[Tensor]:
    """The taps as each plane of the window counts them. Those of other planes fall outside it and select nothing."""
    return [taps - plane * _taps_in_plane(geometry) for plane in range(geometry.axes[0].kernel)]


def _window_pick(wide: Tensor, taps: Tensor, *, geometry: Geometry) -> Tensor:
    planes = _DepthTaps(geometry, geometry.axes[1].wide).split(wide)
    picks = [
        _in_planes(window_pick, geometry, *pair) for pair in zip(planes, _taps_by_plane(taps, geometry), strict=True)
    ]
    return reshape(functools.reduce(operator.add, picks), shape=geometry.narrow_shape)


def _window_place(narrow: Tensor, taps: Tensor, *, geometry: Geometry) -> Tensor:
    parts = [_in_planes(window_place, geometry, narrow, own_taps) for own_taps in _taps_by_plane(taps, geometry)]
    return _DepthTaps(geometry, geometry.axes[1].wide).merge(parts)


_IN_TWO_DIMENSIONS: dict[Op[...], Callable[..., Tensor]] = {
    gather: _gather,
    scatter: _scatter,
    weight_gradient: _weight_gradient,
    window_max: _window_max,
    window_argmax: _window_argmax,
    window_pick: _window_pick,
    window_place: _window_place,
}
WINDOW_OPS = tuple(_IN_TWO_DIMENSIONS)


def lower_volume(match: Match) -> Tensor | None:
    """A 3-D node of `WINDOW_OPS` in terms of 2-D ones, or None for a node of fewer axes."""
    node = match.node
    return _IN_TWO_DIMENSIONS[node.op](*node.inputs, **node.attrs) if len(node.attrs["geometry"].axes) == 3 else None
