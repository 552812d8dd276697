"""Opening image files, and what their formats say that Pillow does not act on."""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from tinynet._util.paths import PathLike

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# Files are untrusted: Pillow hands PostScript to an outside program, and IPTC may wrap PostScript. It recognises the
# other formats here, but cannot decode them.
_NOT_READ = frozenset({"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"})
# Images all the same, so an error that names them is better than a silent gap in a data set.
_UNREADABLE_SUFFIXES = frozenset({".avif", ".eps", ".heic", ".heif", ".jxl"})
# Pillow would take the thumbnail in a camera's raw file for the photo.
_RAW_SUFFIXES = frozenset({".3fr", ".arw", ".cr2", ".dng", ".erf", ".iiq", ".nef", ".nrw", ".pef", ".sr2", ".srw"})

_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_SHORT = 258, 262, 3
_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_TIFF_ENTRY_BYTES = 12
_PNG_LARGEST = {"1": 1, "L;2": 3, "L;4": 15}  # by raw mode; Pillow stretches these samples to 0..255


class Opened(NamedTuple):
    """An upright image, and how its file stores grey levels."""

    image: Image
    largest: int | None = None  # the greatest number that a sample can hold, if the image's mode does not tell
    white_is_zero: bool = False  # Pillow inverts such samples only up to 8 bits
    split_grey_alpha: bool = False  # the four bands are the high and low bytes of grey, and then of alpha


def _formats() -> list[str]:
    """Those that Pillow and its plug-ins read, with the ones that have no signature last."""
    from PIL import Image

    Image.init()
    return sorted((name for name in Image.OPEN if name not in _NOT_READ), key=lambda name: not Image.OPEN[name][1])


def image_suffixes() -> frozenset[str]:
    """The suffixes that promise an image, so that a file which is not one is an error."""
    from PIL import Image

    formats = _formats()
    return _UNREADABLE_SUFFIXES | {suffix for suffix, name in Image.registered_extensions().items() if name in formats}


def holds_image(path: str) -> bool:
    """Whether a file begins like an image, whatever it is called."""
    from PIL import Image

    if os.path.splitext(path)[1].lower() in _RAW_SUFFIXES:
        return False
    with open(path, "rb") as file:
        try:
            _open(file)
        except Image.DecompressionBombError:
            return True
        except Exception:  # any of Pillow's parsers may trip over a file of another kind, each in its own way
            return False
    return True


@contextmanager
def opened(path: PathLike, at_least: int | None = None) -> Iterator[Opened]:
    """Decode a file, perhaps reduced to sides of `at_least` pixels. Any failure inside the block names the file."""
    from PIL import ImageOps, UnidentifiedImageError

    with open(os.path.expanduser(path), "rb") as file:
        try:
            result = _open(file)
            if at_least:
                result.image.draft(None, (at_least, at_least))
            ImageOps.exif_transpose(result.image, in_place=True)
            yield result
        except UnidentifiedImageError:
            raise ValueError(f"{path} is damaged, or in none of the formats that are read; save it as PNG") from None
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise errors of many kinds on damaged files
            raise ValueError(f"cannot read the image {path}: {error}") from error


def _open(file: IO[bytes]) -> Opened:
    from PIL import Image, UnidentifiedImageError

    try:
        image: Any = Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        if not (relabelled := _as_black_is_zero(file)):
            raise
        image = Image.open(relabelled, formats=["TIFF"])
        if image.mode[0] != "I":
            raise
        return Opened(image, white_is_zero=True)
    if image.format == "PNG":
        return _png(image)
    if image.format == "TIFF" and image.mode[0] in "1LIF" and image.mode != "LAB":
        bits = image.tag_v2.get(_TIFF_BITS, (1,))[0]
        white_is_zero = image.tag_v2.get(_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO) == _WHITE_IS_ZERO
        return Opened(image, 2**bits - 1 if bits in (2, 4, 12) else None, white_is_zero)
    if image.format == "PPM" and image.mode in ("L", "I") and image.tile[0].codec_name != "raw":
        return Opened(image, image.tile[0].args[-1])
    return Opened(image)


def _png(image: ImageFile) -> Opened:
    raw_mode = str(image.tile[0].args) if image.tile else ""
    if raw_mode == "LA;16B":  # Pillow would give 8-bit colour; a pixel has four bytes either way
        image.tile = [image.tile[0]._replace(args="RGBA")]
        return Opened(image, split_grey_alpha=True)
    # Pillow scales the samples to 8 bits, but not the colour that is marked as transparent.
    largest, key = _PNG_LARGEST.get(raw_mode), image.info.get("transparency")
    if key is not None and largest and key <= largest:
        image.info["transparency"] = key * 255 // largest
    elif key is not None and raw_mode == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
    return Opened(image, largest)


def _as_black_is_zero(file: IO[bytes]) -> IO[bytes] | None:
    """A copy of a big-endian WhiteIsZero TIFF that claims the opposite, since Pillow refuses one of 16 bits."""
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
