"""Resizing as ONNX defines it, as a product with a fixed matrix along each axis.

Scales and coordinates are computed in float32 and in ONNX Runtime's order of operations. Nearest mode rounds
them, so the last bit decides which cell is read: 6 / 1.2 is 5 in float32, and just below 5 in float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.checks import check_choice, check_float, check_int, check_positive
from tinynet.ir.tensor import Array, Shape, Spec, Tensor, as_tensor, composite
from tinynet.ops.allocation import on_constant_allocation
from tinynet.ops.convolution import conv
from tinynet.ops.movement import reshape, transpose
from tinynet.ops.upsampling import upsample, upsample_linear

_TIE = 1e-6  # a coordinate this close to the middle between two cells counts as a tie
_GENERAL_SIZE = 3  # the shortest axis that has an inner cell, and so shows what a mode does at every size
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda v: np.floor(v) + (v - np.floor(v) - 0.5 > _TIE),
    "round_prefer_ceil": lambda v: np.floor(v) + (v - np.floor(v) - 0.5 >= -_TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_LARGEST_UPSAMPLING = 1024


def filter_matrix(
    size: int, sources: Array, *, cubic: float | None = None, filter_scale: float = 1.0, exclude_outside: bool = False
) -> Array:
    """The (outputs, size) matrix that samples an axis at the fractional positions `sources`.

    The filter is linear or, if `cubic` gives its coefficient, Keys' cubic. `filter_scale` widens it for
    antialiasing. Cells beyond the ends repeat the edge or, with `exclude_outside`, get no weight.
    """
    radius = math.ceil((1 if cubic is None else 2) * filter_scale)
    sources = sources.astype(np.float64)
    cells = np.floor(sources)[:, None].astype(np.int64) + np.arange(1 - radius, radius + 1)
    distance = abs(cells - sources[:, None]) / filter_scale
    if cubic is None:
        weights = np.maximum(1 - distance, 0)
    else:
        near = ((cubic + 2) * distance - (cubic + 3)) * distance**2 + 1
        far = cubic * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.where(distance <= 1, near, far * (distance < 2))
    weights *= (cells >= 0) & (cells < size) if exclude_outside else 1
    matrix = np.zeros((len(sources), size))
    np.add.at(matrix, (np.arange(len(sources))[:, None], cells.clip(0, size - 1)), weights / weights.sum(1)[:, None])
    return matrix


class Resampling(NamedTuple):
    """How each output cell is computed. The fields are the attributes of ONNX's Resize."""

    mode: str  # "nearest", "linear" or "cubic"
    transformation: str  # from output to input coordinates
    rounding: str  # of nearest mode: one of ONNX's, or "inward", which is up when shrinking and else down
    cubic_coefficient: float
    antialias: bool
    exclude_outside: bool

    def sources(self, size: int, scale: np.float32, count: int) -> Array:
        """Where each of `count` output cells lies on an input axis of `size` cells."""
        cells = np.arange(count, dtype=np.float32)
        shifted = (cells + 0.5) / scale
        offset = np.float32(size / 2) * (1 - count / (scale * size))
        transformations: dict[str, Array] = {
            "half_pixel": shifted - 0.5,
            "pytorch_half_pixel": (shifted - 0.5) * (count > 1),
            "half_pixel_symmetric": (offset + (cells.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32),
            "align_corners": cells * (size - 1) / max(count - 1, 1),
            "asymmetric": cells / scale,
            "tf_half_pixel_for_nn": shifted,
        }
        coordinates = check_choice(self.transformation, transformations, "coordinate_transformation_mode")
        roundings = _ROUNDINGS | {"inward": np.ceil if scale < 1 else np.floor}
        rounded = check_choice(self.rounding, roundings, "nearest_mode")
        return rounded(coordinates).clip(0, size - 1) if self.mode == "nearest" else coordinates

    def matrix(self, size: int, scale: np.float32, count: int) -> Array:
        """The (count, size) matrix that resizes one axis."""
        widens = self.antialias and self.mode != "nearest"
        if widens and count == size:  # Antialiasing leaves out an axis that keeps its size.
            return np.eye(size)
        return filter_matrix(
            size,
            self.sources(size, scale, count),
            cubic=self.cubic_coefficient if self.mode == "cubic" else None,
            filter_scale=max(1 / float(scale), 1) if widens else 1,
            exclude_outside=self.exclude_outside,
        )

    def _upsamples(self, scale: np.float32) -> bool:
        """Whether, at this scale, an axis reads the same positions as in `upsample` or `upsample_linear`."""
        if not scale.is_integer() or scale > _LARGEST_UPSAMPLING:
            return False
        cells = np.arange(_GENERAL_SIZE * int(scale))
        own_sources = cells // scale if self.mode == "nearest" else (cells + 0.5) / scale - 0.5
        return np.allclose(self.sources(_GENERAL_SIZE, scale, len(cells)), own_sources, rtol=0, atol=_TIE)

    def as_upsampling(self, x: Tensor, scales: Sequence[np.float32]) -> Tensor | None:
        """`upsample` or `upsample_linear` of `x`, if that reads the same cells at every size."""
        is_spatial = x.batched and len(scales) in (2, 3) and scales[0] == 1
        if not is_spatial or self.mode == "cubic" or self.transformation == "align_corners":
            return None
        if not all(scale == 1 or self._upsamples(scale) for scale in scales):
            return None
        return (upsample if self.mode == "nearest" else upsample_linear)(x, scale=tuple(map(int, scales[1:])))


def resolve_scales(
    shape: Shape, sizes: Sequence[int | None], scales: Sequence[float | None]
) -> tuple[Shape, list[np.float32]]:
    """The new size and the scale of each axis, of which either may be given. With neither, the axis stays as it is."""
    new_sizes, factors = [], []
    for old, size, scale in zip(shape, sizes, scales, strict=True):
        if size is None:
            size = old if scale is None else int(np.float32(check_float(scale, "a scale", 0, 2**31)) * np.float32(old))
        new_sizes.append(check_int(size, "the size of a resized axis"))
        factors.append(np.float32(size) / np.float32(old) if scale is None else np.float32(scale))
    return tuple(new_sizes), factors


@composite
def interpolate(
    x: Tensor, *, sizes: Sequence[int | None], scales: Sequence[float | None], resampling: Sequence[Any]
) -> Tensor:
    """`x` with its axes resized as `resolve_scales` says, by the fields of a `Resampling`."""
    (shape, factors), method = resolve_scales(x.shape, sizes, scales), Resampling(*resampling)
    if shape == x.shape:  # a copy, even if a scale is not quite 1
        return x
    if (upsampled := method.as_upsampling(x, factors)) is not None and upsampled.shape == shape:
        return upsampled
    for axis, (count, scale) in enumerate(zip(shape, factors, strict=True)):
        if scale != 1:  # With the axis moved to the channels, its matrix is a convolution with one tap.
            order = (axis, *(other for other in range(len(shape)) if other != axis))
            moved = transpose(x, axes=order)
            weights = as_tensor(method.matrix(x.shape[axis], scale, count)[:, :, None])
            rows = conv(reshape(moved, shape=(x.shape[axis], -1)), weights)
            x = transpose(reshape(rows, shape=(count, *moved.shape[1:])), axes=tuple(map(order.index, sorted(order))))
    return x


def _interpolate_type(
    x: Tensor, *, sizes: Sequence[int | None], scales: Sequence[float | None], resampling: Sequence[Any]
) -> Spec:
    """Check the arguments of `interpolate` and give its type, without building its matrices."""
    (shape, factors), method = resolve_scales(x.shape, sizes, scales), Resampling(*resampling)
    check_choice(method.mode, dict.fromkeys(("nearest", "linear", "cubic")), "mode")
    check_float(method.cubic_coefficient, "cubic_coeff_a")
    method.sources(1, np.float32(1), 1)  # refuses an unknown transformation or rounding
    if method.as_upsampling(x, factors) is None:
        for old, new, scale in zip(x.shape, shape, factors, strict=True):
            filter_width = math.ceil(1 / check_positive(float(scale), "a scale"))
            on_constant_allocation.get()(new * max(old, filter_width) if scale != 1 else 0)
    return Spec(shape, x.batched)


interpolate.infer_type = _interpolate_type
