"""A layer's weights as a picture."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tinynet._util.arrays import real_array
from tinynet.pictures.raster import MID_GREY, Limits, Pixels, tile_sheet, to_levels, value_range

if TYPE_CHECKING:
    from PIL.Image import Image


def weight_image(
    tiles: ArrayLike,
    connected: ArrayLike,
    *,
    zoom: int = 1,
    limits: Limits | None = None,
    signed: bool = False,
    rgb: bool = False,
) -> Image:
    """Draw (inputs, outputs, height, width) weights: a row of tiles per input and a column per output.

    One scale maps the connected weights, or else `limits`, to black..white. The 1-pixel borders are white, and so are
    the tiles where the (inputs, outputs) booleans `connected` are false. `zoom` enlarges the tiles, not the borders.
    `signed` draws negative weights blue, zero white and positive ones red, with grey borders and gaps.
    `rgb` makes one colour tile of three input channels, or else of three output channels.
    """
    tiles, connected = real_array(tiles, "tiles"), real_array(connected, "connected").astype(bool)
    if tiles.ndim != 4 or connected.shape != tiles.shape[:2]:
        raise ValueError(
            "weight_image needs (inputs, outputs, height, width) tiles and (inputs, outputs) connections, "
            f"but got {tiles.shape} and {connected.shape}"
        )
    if signed and rgb:
        raise ValueError("signed and rgb each need the colours; choose one of them")
    low, high = value_range(tiles[connected], limits)
    tiles = np.where(connected[..., None, None], tiles, 0)
    if signed:  # The signed colour map has no grey, so grey gaps cannot be mistaken for weights.
        return tile_sheet(_blue_to_red(tiles, max(abs(low), abs(high)) or 1.0), connected, zoom, MID_GREY)
    pixels = to_levels(tiles, low, high)[..., None]
    if rgb:
        if 3 not in connected.shape:
            raise ValueError(f"rgb needs three input or three output channels, but these are {connected.shape}")
        axis = connected.shape.index(3)
        pixels, connected = pixels.swapaxes(axis, -1), np.any(connected, axis, keepdims=True)
    return tile_sheet(pixels, connected, zoom)


def _blue_to_red(values: NDArray[Any], max_magnitude: float) -> Pixels:
    """Apply a diverging colour map, from blue at −max_magnitude through white to red at +max_magnitude."""
    values = values.astype(np.float64)  # negating unsigned integers would wrap around
    red, blue = to_levels(values, -max_magnitude, 0), to_levels(-values, -max_magnitude, 0)
    return np.stack([red, np.minimum(red, blue), blue], axis=-1)
