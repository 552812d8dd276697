"""Turning values into 8-bit pixels, and arranging tiles of pixels in a grid."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tinynet._util.arrays import real_array
from tinynet._util.checks import check_int

if TYPE_CHECKING:
    from PIL.Image import Image

Limits = tuple[float, float]
Pixels = NDArray[np.uint8]

WHITE = 255
MID_GREY = 128
OPAQUE = 255
MAX_PIXELS = 1 << 28


def value_range(values: NDArray[Any], limits: Limits | None) -> Limits:
    """Return the values to draw as black and white: the given limits, or else the minimum and the maximum."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    if not (math.isfinite(low) and math.isfinite(high)):
        raise ValueError("cannot draw NaN or infinity; replace such values first, for example with np.nan_to_num")
    if limits is None:
        return low, high
    pair = real_array(limits, "limits")
    if pair.shape != (2,) or not -math.inf < pair[0] < pair[1] < math.inf:
        raise ValueError(f"limits must be finite (low, high) with low < high, but are {limits!r}")
    return float(pair[0]), float(pair[1])


def to_levels(values: NDArray[Any], low: float, high: float) -> Pixels:
    """Map low..high to 0..255, clipping and rounding. An empty range gives mid-grey."""
    if low == high:
        return np.full(values.shape, MID_GREY, np.uint8)
    levels: NDArray[np.float64] = np.subtract(values, low, dtype=np.float64)
    levels /= high - low
    levels *= WHITE
    return np.rint(levels.clip(0, WHITE, out=levels), out=levels).astype(np.uint8)


def from_pixels(pixels: Pixels) -> Image:
    """Make a Pillow image from (height, width, channels) pixels."""
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def tile_sheet(tiles: Pixels, shown: NDArray[np.bool_], zoom: int, background: int = WHITE) -> Image:
    """Lay (rows, columns, height, width, channels) tiles out with 1-pixel borders, leaving gaps where not shown."""
    zoom = check_int(zoom, "zoom")
    rows, columns, height, width, channels = tiles.shape
    row_pitch, column_pitch = height * zoom + 1, width * zoom + 1
    size = rows * row_pitch + 1, columns * column_pitch + 1
    if math.prod(size) > MAX_PIXELS:
        raise ValueError(
            f"the picture would be {size[1]:,} × {size[0]:,}, over the limit of {MAX_PIXELS:,} pixels; "
            "draw fewer tiles or use a smaller zoom"
        )
    pixels = np.full((*size, channels), background, np.uint8)
    pixels[..., 3:] = OPAQUE  # the alpha channel, if there is one
    # This is a view, so writing to it fills `pixels`.
    cells = pixels[1:, 1:].reshape(rows, row_pitch, columns, column_pitch, channels).swapaxes(1, 2)
    cells[shown, :-1, :-1] = tiles[shown].repeat(zoom, axis=1).repeat(zoom, axis=2)
    return from_pixels(pixels)
