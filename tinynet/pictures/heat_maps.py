"""Heat maps drawn over the images that they belong to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tinynet.pictures.images import image_grid
from tinynet.pictures.raster import WHITE, to_levels, value_range

if TYPE_CHECKING:
    from PIL.Image import Image

_TILE_PIXELS = 112  # By default, an image's longer side is enlarged to about this size.
_BACKGROUND_BRIGHTNESS = 0.4  # of the image under the heat


def _overlay(image: NDArray[Any], heat: NDArray[Any]) -> NDArray[Any]:
    """Blend a heat map, which runs from black through red to yellow, over a dim grey copy of a (3, H, W) image."""
    from PIL import Image

    resized = Image.fromarray(heat.astype(np.float32)).resize(image.shape[:0:-1], Image.Resampling.BILINEAR)
    strength = np.asarray(resized) / (value_range(np.asarray(resized), None)[1] or 1)
    colours = np.stack([2 * strength, 2 * strength - 1, 0 * strength]).clip(0, 1)
    blended: NDArray[Any] = colours + image.mean(0) * _BACKGROUND_BRIGHTNESS * (1 - colours[0])
    return blended


def heat_map_grid(images: NDArray[Any], heat: NDArray[Any], zoom: int | None) -> Image:
    """Draw (N, C, H, W) images in a row, and below each its (h, w) heat map, scaled to its own maximum."""
    shown = images if images.shape[1] == 3 else images.mean(1, keepdims=True).repeat(3, axis=1)
    shown = to_levels(shown, *value_range(shown, None)) / WHITE
    overlays = [_overlay(image, values) for image, values in zip(shown, heat, strict=True)]
    zoom = max(1, _TILE_PIXELS // max(images.shape[2:])) if zoom is None else zoom
    return image_grid(np.concatenate([shown, overlays]), columns=len(images), zoom=zoom)
