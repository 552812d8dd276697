"""Image files as channels-first arrays."""

from __future__ import annotations

import os
import struct
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tinynet import checks
from tinynet.paths import PathLike

if TYPE_CHECKING:
    from PIL.Image import Image

Size = int | tuple[int, int]

# Files are untrusted, and some of Pillow's other formats start outside programs.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(path: PathLike, *, size: Size | None = None, channels: int | None = None) -> NDArray[np.float32]:
    """Read an image as float32 in 0..1, of shape (channels, height, width), upright as its EXIF tag says.

    `size`, an int or (height, width), scales the image to cover that size and keeps the centre. `channels` is 1, 3 or
    4; by default 1 for a grey file and 3 for a colour one. Unless it is 4, transparent parts are laid over white.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    if channels is not None and channels not in MODES:
        raise ValueError(f"channels must be 1 (grey), 3 (RGB) or 4 (RGBA), but is {channels!r}")
    target = None if size is None else _width_and_height(size)
    with open(os.path.expanduser(path), "rb") as file:
        try:
            image: Image.Image = Image.open(file, formats=FORMATS)
            if target:  # JPEG decodes much faster at a fraction of its size; twice the target keeps it sharp
                image.draft(None, (2 * max(target), 2 * max(target)))
            ImageOps.exif_transpose(image, in_place=True)
            channels = channels or (1 if _is_grey(image) else 3)
            image = _deep_grey(image) if image.mode[0] in "IF" else _eight_bit(image, MODES[channels])
        except UnidentifiedImageError:
            raise ValueError(f"{path} is damaged, or in none of the formats {', '.join(FORMATS)}") from None
        except (OSError, ValueError, SyntaxError, TypeError, struct.error, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {path}: {error}") from error
    if target and image.size != target:
        image = ImageOps.fit(image, target, Image.Resampling.BILINEAR)
    planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    result = np.empty((channels, image.height, image.width), np.float32)
    if image.mode == "F":
        result[:3], result[3:] = planes.clip(0, 1), 1
    else:
        np.divide(planes, np.float32(255), out=result)
    return result


def _width_and_height(size: Size) -> tuple[int, int]:
    height, width = checks.per_axis(size, 2, "size")
    return width, height


def _is_grey(image: Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode in ("1", "L", "LA") or image.mode[0] in "IF"


def _eight_bit(image: Image, mode: str) -> Image:
    from PIL import Image

    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _deep_grey(image: Image) -> Image:
    """Scale 16-bit or float grey to 0..1. Pillow's own conversion would clip it at 255."""
    from PIL import Image

    values = np.asarray(image, np.float32)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values should lie in 0..{white}, but span {values.min():g}..{values.max():g}")
    return Image.fromarray(values / np.float32(white))
