"""Decoding image files, including the bit depths, polarity and transparency that Pillow does not handle itself."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from tinynet._util.paths import PathLike
from tinynet.pictures.wide_colour import WideColour, read_wide_colour

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# Files are untrusted: Pillow hands PostScript to an outside program, and IPTC may wrap PostScript. It recognises the
# other formats here, but cannot decode them.
_REFUSED_FORMATS = frozenset({"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"})
# These are images that cannot be decoded. An error that names such a file is better than a silent gap in a data set.
_UNREADABLE_SUFFIXES = frozenset({".avif", ".eps", ".heic", ".heif", ".jxl"})
# Pillow would take the thumbnail in a camera's raw file for the photo.
_RAW_SUFFIXES = frozenset({".3fr", ".arw", ".cr2", ".dng", ".erf", ".iiq", ".nef", ".nrw", ".pef", ".sr2", ".srw"})

_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_SHORT = 258, 262, 3
_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_TIFF_ENTRY_BYTES = 12
_PNG_MAX_SAMPLE = {"1": 1, "L;2": 3, "L;4": 15}  # by raw mode; Pillow stretches these samples to 0..255


class DecodedImage(NamedTuple):
    """An upright image, and how its file stores grey levels."""

    image: Image
    max_sample: int | None = None  # the greatest number that a sample can hold, if the image's mode does not tell
    white_is_zero: bool = False  # Pillow inverts such samples only up to 8 bits
    split_grey_alpha: bool = False  # the four bands are the high and low bytes of grey, and then of alpha
    wide_colour: WideColour | None = None  # colour of over 8 bits, in which case `image` is not decoded


def _readable_formats() -> list[str]:
    """List the formats to try. Those without a signature come last, as they might match any file."""
    from PIL import Image

    Image.init()
    return sorted(
        (name for name in Image.OPEN if name not in _REFUSED_FORMATS), key=lambda name: not Image.OPEN[name][1]
    )


def image_suffixes() -> frozenset[str]:
    """Return the suffixes of image files. A file that has one and is not an image is an error."""
    from PIL import Image

    formats = _readable_formats()
    return _UNREADABLE_SUFFIXES | {suffix for suffix, name in Image.registered_extensions().items() if name in formats}


def holds_image(path: str) -> bool:
    """Tell from its header whether a file is an image, whatever its suffix."""
    from PIL import Image

    if os.path.splitext(path)[1].lower() in _RAW_SUFFIXES:
        return False
    with open(path, "rb") as file:
        try:
            _open(file)
        except Image.DecompressionBombError:
            return True
        except Exception:  # Pillow's parsers raise errors of many kinds on files that are not images.
            return False
    return True


@contextmanager
def decode_image(path: PathLike, min_side: int | None = None) -> Iterator[DecodedImage]:
    """Decode a file. Any failure inside the block becomes a ValueError that names it.

    With `min_side`, a JPEG may be decoded at a reduced size whose sides are at least that long.
    """
    from PIL import ImageOps, UnidentifiedImageError

    with open(os.path.expanduser(path), "rb") as file:
        try:
            result = _open(file)
            if colour := read_wide_colour(result.image, lambda: _open(file).image):
                yield result._replace(wide_colour=colour)
                return
            if min_side:
                result.image.draft(None, (min_side, min_side))
            ImageOps.exif_transpose(result.image, in_place=True)
            yield result
        except UnidentifiedImageError:
            raise ValueError(f"{path} is damaged, or in none of the formats that are read; save it as PNG") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds on damaged files
            raise ValueError(f"cannot read the image {path}: {error}") from error


def _open(file: IO[bytes]) -> DecodedImage:
    """Read a file's header, and find out how it stores grey levels."""
    from PIL import Image, UnidentifiedImageError

    try:
        image: Any = Image.open(file, formats=_readable_formats())
    except UnidentifiedImageError:
        if not (relabelled := _as_black_is_zero(file)):
            raise
        image = Image.open(relabelled, formats=["TIFF"])
        if image.mode[0] != "I":
            raise
        return DecodedImage(image, white_is_zero=True)
    if image.format == "PNG":
        return _inspect_png(image)
    if image.format == "TIFF" and image.mode[0] in "1LIF" and image.mode != "LAB":  # the grey modes
        bits = image.tag_v2.get(_TIFF_BITS, (1,))[0]
        white_is_zero = image.tag_v2.get(_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO) == _WHITE_IS_ZERO
        return DecodedImage(image, 2**bits - 1 if bits in (2, 4, 12) else None, white_is_zero)
    if image.format == "PPM" and image.mode in ("L", "I") and image.tile[0].codec_name != "raw":
        return DecodedImage(image, image.tile[0].args[-1])
    return DecodedImage(image)


def _inspect_png(image: ImageFile) -> DecodedImage:
    """Correct Pillow's handling of 16-bit grey with alpha, and of a transparent level of under 8 bits."""
    raw_mode = str(image.tile[0].args) if image.tile else ""
    if raw_mode == "LA;16B":  # Pillow would reduce it to 8 bits. Reading it as RGBA keeps all four bytes.
        image.tile = [image.tile[0]._replace(args="RGBA")]
        return DecodedImage(image, split_grey_alpha=True)
    # Pillow scales the samples to 8 bits, but not the colour that is marked as transparent.
    max_sample, key = _PNG_MAX_SAMPLE.get(raw_mode), image.info.get("transparency")
    if key is not None and max_sample and key <= max_sample:
        image.info["transparency"] = key * 255 // max_sample
    return DecodedImage(image, max_sample)


def _as_black_is_zero(file: IO[bytes]) -> IO[bytes] | None:
    """Copy a big-endian WhiteIsZero TIFF with its tag set to BlackIsZero, since Pillow refuses a 16-bit one."""
    file.seek(0)
    if file.read(4) != b"MM\0*":
        return None
    file.seek(0)
    content = bytearray(file.read())
    directory = int.from_bytes(content[4:8])
    entries = int.from_bytes(content[directory : directory + 2])
    old, new = (struct.pack(">HHIH", _TIFF_PHOTOMETRIC, _TIFF_SHORT, 1, n) for n in (_WHITE_IS_ZERO, _BLACK_IS_ZERO))
    start = content.find(old, directory, directory + 2 + entries * _TIFF_ENTRY_BYTES)
    if start < 0:
        return None
    content[start : start + len(new)] = new
    return io.BytesIO(content)
