"""Colour of more than 8 bits a sample, in PNG, TIFF and PPM files.

Pillow's colour modes have 8 bits, so its decoders keep one byte of each sample, which their raw mode selects. Decoding
the file twice, once as if it had the other byte order, gives both bytes.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_WHITE = 2**16 - 1
_TIFF_BITS, _TIFF_PLANAR_CONFIGURATION, _SEPARATE_PLANES = 258, 284, 2
_WIDE_RAW_MODE = re.compile(r"(RGB[AaX]?);16([BLN])")  # the bands, and big-endian, little-endian or native
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class WideColour(NamedTuple):
    """The upright pixels of a colour image, as the file stores them."""

    samples: NDArray[np.uint16]  # (height, width, 3), or 4 with alpha
    white: int = _WHITE
    premultiplied: bool = False


def read_wide_colour(image: Any, reopen: Callable[[], Any]) -> WideColour | None:
    """Decode an opened image if it has colour of more than 8 bits. `reopen` gives it anew."""
    if image.mode not in ("RGB", "RGBA") or image.format not in ("PNG", "PPM", "TIFF") or not image.tile:
        return None
    if image.format == "PPM":
        return _read_ppm(image)
    if image.format == "TIFF" and image.tag_v2.get(_TIFF_PLANAR_CONFIGURATION) == _SEPARATE_PLANES:
        # Compressed planes go to libtiff's decoder, which gives the high bytes whatever the raw mode.
        is_readable = image.tag_v2[_TIFF_BITS][0] == 16 and image.tile[0].codec_name == "raw"
        return _read_planes(image, reopen) if is_readable else None
    if not (match := _WIDE_RAW_MODE.fullmatch(_raw_mode(image.tile[0]))):
        return None
    bands, byte_order = match.groups()
    samples = _both_bytes(reopen, lambda _: bands.upper(), byte_order)
    if (transparent := image.info.get("transparency")) is not None:
        samples = np.dstack([samples, (samples != transparent).any(2) * np.uint16(_WHITE)])
    return WideColour(samples, premultiplied=bands == "RGBa")


def _raw_mode(tile: Any) -> str:
    return str(tile.args if isinstance(tile.args, str) else tile.args[0])


def _both_bytes(reopen: Callable[[], Any], bands_of: Callable[[Any], str], byte_order: str) -> NDArray[np.uint16]:
    """Return all 16 bits of each sample. `bands_of` names the bands that a tile holds."""
    from PIL import ImageOps

    def decode(order: str) -> NDArray[np.uint16]:
        image = reopen()
        for position, tile in enumerate(image.tile):
            mode = f"{bands_of(tile)};16{order}"
            image.tile[position] = tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image, np.uint16)

    return decode(byte_order) << np.uint16(8) | decode(_OTHER_BYTE_ORDER[byte_order])


def _read_planes(image: Any, reopen: Callable[[], Any]) -> WideColour:
    """Read a TIFF that stores one band after another. A tile's raw mode starts with the letter of its band."""
    byte_order = "B" if image.tag_v2.prefix == b"MM" else "L"
    samples = _both_bytes(reopen, lambda tile: _raw_mode(tile)[0].upper(), byte_order)
    return WideColour(samples, premultiplied=_raw_mode(image.tile[-1])[0] == "a")


def _read_ppm(image: Any) -> WideColour | None:
    tile = image.tile[0]
    if tile.codec_name == "raw" or (white := tile.args[-1]) < 2**8:
        return None
    image.fp.seek(tile.offset)
    content, shape = image.fp.read(), (image.height, image.width, 3)
    count = image.height * image.width * 3
    if tile.codec_name == "ppm_plain":
        samples = np.array(re.sub(rb"#.*", b"", content).split()[:count], np.uint16)
    else:
        samples = np.frombuffer(content, ">u2", count).astype(np.uint16)
    return WideColour(samples.reshape(shape), white)
