"""Channels-first arrays as pictures."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from tinynet._util.arrays import real_array
from tinynet._util.checks import check_int
from tinynet._util.intmath import round_up
from tinynet.pictures.raster import Limits, Pixels, from_pixels, tile_sheet, to_levels, value_range

if TYPE_CHECKING:
    from PIL.Image import Image

UNIT_RANGE = (0.0, 1.0)


def to_image(array: ArrayLike, *, limits: Limits | None = UNIT_RANGE) -> Image:
    """Draw one (H, W), (1, H, W), (3, H, W) or (4, H, W) array as a grey, RGB or RGBA image.

    `limits` become 0 and 255, and values beyond them are clipped. `None` takes the array's own least and greatest.
    """
    return from_pixels(_checked_pixels(array, limits, batch=False)[0])


def image_grid(
    images: ArrayLike, *, columns: int | None = None, zoom: int = 1, limits: Limits | None = UNIT_RANGE
) -> Image:
    """Draw (N, H, W) or (N, C, H, W) images row by row, with 1-pixel white borders; square unless `columns` is given.

    All share one scale, as in `to_image`. `zoom` enlarges the images by a whole number.
    """
    pixels = _checked_pixels(images, limits, batch=True)
    count = len(pixels)
    columns = math.isqrt(count - 1) + 1 if columns is None else min(check_int(columns, "columns"), count)
    indices = np.arange(round_up(count, columns)).reshape(-1, columns)
    return tile_sheet(pixels.take(indices, axis=0, mode="clip"), indices < count, zoom)


def _checked_pixels(images: ArrayLike, limits: Limits | None, batch: bool) -> Pixels:
    """Check and scale channels-first images, giving (N, H, W, C) bytes."""
    name, axis = ("image_grid", "N, ") if batch else ("to_image", "")
    given = real_array(images, f"the array for {name}")
    array = given if batch else given[None]
    if array.ndim == 3:
        array = array[:, None]
    if array.ndim != 4 or array.shape[1] not in (1, 3, 4) or array.size == 0:
        hint = ""
        if array.ndim == 4 and array.shape[-1] in (1, 3, 4) and array.size:
            hint = f"; for channels-last data, pass x.transpose{(0, 3, 1, 2) if batch else (2, 0, 1)}"
        elif given.ndim > 2 and not batch:
            hint = "; image_grid draws several images"
        raise ValueError(
            f"{name} needs the shape ({axis}H, W) or ({axis}C, H, W) with 1, 3 or 4 channels, "
            f"but got {given.shape}{hint}"
        )
    is_default = limits is UNIT_RANGE  # a caller's own (0, 1) is another object, and is taken at its word
    if is_default and array.dtype.kind in "iu" and array.max() > 1:
        raise ValueError(f"{name} draws 0..1, but got integers up to {array.max()}; pass limits=(0, 255) or None")
    return to_levels(array, *value_range(array, limits)).transpose(0, 2, 3, 1)
