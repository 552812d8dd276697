"""A layer's weights as a picture."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tinynet._util.arrays import real_array
from tinynet.pictures.pixels import Limits, Pixels, shade, sheet, value_range

if TYPE_CHECKING:
    from PIL.Image import Image

GREY = 128  # the signed colour map holds no grey, so gaps cannot be taken for weights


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
    if signed:
        return sheet(_blue_to_red(tiles, max(abs(low), abs(high)) or 1.0), connected, zoom, GREY)
    pixels = shade(tiles, low, high)[..., None]
    if rgb:
        if 3 not in connected.shape:
            raise ValueError(f"rgb needs three input or three output channels, but these are {connected.shape}")
        axis = connected.shape.index(3)
        pixels, connected = pixels.swapaxes(axis, -1), np.any(connected, axis, keepdims=True)
    return sheet(pixels, connected, zoom)


def _blue_to_red(values: NDArray[Any], reach: float) -> Pixels:
    red, blue = shade(values, -reach, 0), shade(-values, -reach, 0)
    return np.stack([red, np.minimum(red, blue), blue], axis=-1)
