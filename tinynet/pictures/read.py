"""Image files as channels-first arrays, and masks as class numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tinynet._util.checks import check_int_tuple
from tinynet._util.paths import PathLike
from tinynet.pictures.file_formats import DecodedImage, decode_image
from tinynet.pictures.wide_colour import WideColour

if TYPE_CHECKING:
    from PIL.Image import Image

ImageSize = int | tuple[int, int]
Plane = NDArray[np.float32]

MODE_OF_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}
WHITE_8_BIT, WHITE_16_BIT = 2**8 - 1, 2**16 - 1
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601, as Pillow uses for 8 bits


def read_image(path: PathLike, *, size: ImageSize | None = None, channels: int | None = None) -> NDArray[np.float32]:
    """Read an image as float32 in 0..1, of shape (channels, height, width), upright as its EXIF tag says.

    `size`, an int or (height, width), scales the image to cover that size and keeps the centre. `channels` is 1, 3 or
    4; by default 1 for a grey file and 3 for a colour one. Unless it is 4, transparent parts are laid over white.
    """
    if channels is not None and channels not in MODE_OF_CHANNELS:
        raise ValueError(f"channels must be 1 (grey), 3 (RGB) or 4 (RGBA), but is {channels!r}")
    target = _width_and_height(size)
    # JPEG decodes much faster at a fraction of its size; twice the target keeps it sharp.
    with decode_image(path, 2 * max(target) if target else None) as file:
        if file.wide_colour:
            return _from_planes(*_colour_and_alpha(file.wide_colour, channels or 3), channels or 3, target)
        if file.split_grey_alpha or file.image.mode[0] in "IF":
            grey, alpha = _grey_and_alpha(file)
            return _from_planes(grey[None], alpha, channels or 1, target)
        return _from_eight_bits(file.image, channels or (1 if _is_grey(file.image) else 3), target)


def read_mask(path: PathLike, *, size: ImageSize | None = None) -> NDArray[np.int64]:
    """Read a segmentation mask as int64 class numbers of shape (height, width): palette indices, or grey levels.

    `size` and EXIF rotation move the pixels as in `read_image`, but each takes its nearest class, never a blend.
    """
    from PIL import Image, ImageOps

    target = _width_and_height(size)
    with decode_image(path) as file:
        labels = _class_numbers(file)
    if target:
        labels = np.asarray(ImageOps.fit(Image.fromarray(labels), target, Image.Resampling.NEAREST))
    return labels.astype(np.int64)


def _width_and_height(size: ImageSize | None) -> tuple[int, int] | None:
    """Convert a user's size to Pillow's order."""
    if size is None:
        return None
    height, width = check_int_tuple(size, 2, "size")
    return width, height


def _resize_and_crop(image: Image, target: tuple[int, int] | None) -> Image:
    """Scale an image to cover `target`, and keep the centre."""
    from PIL import Image, ImageOps

    return ImageOps.fit(image, target, Image.Resampling.BILINEAR) if target and image.size != target else image


def _is_grey(image: Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return image.mode in ("1", "L", "LA")


def _from_eight_bits(image: Image, channels: int, target: tuple[int, int] | None) -> NDArray[np.float32]:
    """Convert an image of up to 8 bits a sample to a float32 array."""
    from PIL import Image

    if image.has_transparency_data and channels != 4:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = MODE_OF_CHANNELS[channels]
    image = _resize_and_crop(image if image.mode == mode else image.convert(mode), target)
    result = np.empty((channels, image.height, image.width), np.float32)
    np.divide(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), np.float32(WHITE_8_BIT), out=result)
    return result


def _grey_and_alpha(file: DecodedImage) -> tuple[Plane, Plane | None]:
    """Scale grey of more than 8 bits to 0..1. Pillow's own conversion would clip it at 255."""
    image = file.image
    if file.split_grey_alpha:
        both = np.asarray(image).view(">u2") / np.float32(WHITE_16_BIT)
        return both[..., 0], both[..., 1]
    values = np.asarray(image, np.float32)
    if image.mode == "F":
        white = 1
    elif image.format == "TIFF" and file.max_sample:  # Pillow stretches a PPM's samples to 16 bits, but not a TIFF's.
        white = file.max_sample
    else:
        white = WHITE_16_BIT
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values should lie in 0..{white}, but span {values.min():g}..{values.max():g}")
    alpha = (values != image.info["transparency"]).astype(np.float32) if "transparency" in image.info else None
    return (white - values if file.white_is_zero else values) / np.float32(white), alpha


def _colour_and_alpha(file: WideColour, channels: int) -> tuple[Plane, Plane | None]:
    """Scale colour of more than 8 bits to 0..1, as three planes or, for one channel, as its luma."""
    planes: Plane = np.divide(file.samples.transpose(2, 0, 1), file.white, dtype=np.float32)
    colour, alpha = planes[:3], planes[3] if len(planes) > 3 else None
    if file.premultiplied and alpha is not None:
        colour = _unpremultiplied(colour, alpha)
    return np.tensordot(_LUMA_WEIGHTS, colour, 1)[None] if channels == 1 else colour, alpha


def _unpremultiplied(weighted: Plane, alpha: Plane) -> Plane:
    return np.divide(weighted, alpha, np.zeros_like(weighted), where=alpha > 0)


def _from_planes(planes: Plane, alpha: Plane | None, channels: int, target: tuple[int, int] | None) -> Plane:
    """Composite, resize and stack one or three planes and their alpha in float32, which keeps their precision."""
    from PIL import Image

    def resize_and_crop(stack: Plane) -> Plane:
        return np.stack([np.asarray(_resize_and_crop(Image.fromarray(plane), target)) for plane in stack])

    if alpha is None:
        planes = resize_and_crop(planes)
    elif channels != 4:
        planes = resize_and_crop(planes * alpha + (1 - alpha))
    elif target:  # weighted by alpha, so that what is transparent does not bleed into its neighbours
        weighted, alpha = resize_and_crop(planes * alpha), resize_and_crop(alpha[None])[0]
        planes = _unpremultiplied(weighted, alpha)
    result = np.empty((channels, *planes.shape[1:]), np.float32)
    result[:3] = planes
    if channels == 4:
        result[3] = 1 if alpha is None else alpha
    return result.clip(0, 1, out=result)


def _class_numbers(file: DecodedImage) -> NDArray[np.int32]:
    """Return the integers that the file stores, undoing Pillow's rescaling and inversion of grey levels."""
    image = file.image
    if image.format in ("JPEG", "MPO"):
        raise ValueError("JPEG blurs class numbers at every edge; save masks as PNG")
    values = file.wide_colour.samples if file.wide_colour else np.asarray(image)
    if file.split_grey_alpha:
        values = values.view(">u2")[..., 0]
    elif image.mode in ("LA", "PA"):
        values = values[..., 0]
    elif values.ndim == 3:
        if image.mode not in ("RGB", "RGBA") or (values[..., 1:3] != values[..., :1]).any():
            raise ValueError("it holds colours, not class numbers; save masks with a palette, or in grey")
        values = values[..., 0]
    elif image.mode == "F" and not ((values == np.floor(values)) & (np.abs(values) < 2**31)).all():
        raise ValueError("it holds values that are not whole numbers, so they are not class numbers")
    if file.white_is_zero and image.mode in ("1", "L"):
        values = ~values
    if file.max_sample and (image.mode == "L" or image.format == "PPM"):
        values = np.rint(values * (file.max_sample / (WHITE_8_BIT if image.mode == "L" else WHITE_16_BIT)))
    return values.astype(np.int32)
