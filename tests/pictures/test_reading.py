"""Reading common image files: colour modes, EXIF rotation, resizing and damage."""

import numpy as np
import pytest
from PIL import Image

from tinynet.pictures import read_image, to_image

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = COLOUR[..., 0]


def save_and_read(folder, image, name="a.png", save_options=None, **options):
    image.save(folder / name, **(save_options or {}))
    return read_image(folder / name, **options)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_round_trip(tmp_path, channels):
    array = np.random.default_rng(0).integers(0, 256, (channels, 5, 7)).astype(np.float32) / 255
    result = save_and_read(tmp_path, to_image(array), channels=channels)
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGBA"), ("a.png", "P"), ("a.BMP", "RGB"), ("a.tiff", "CMYK"), ("a.gif", "P")]
)
def test_colour_modes_agree(tmp_path, name, mode):
    image = Image.fromarray(COLOUR).convert(mode, palette=Image.Palette.ADAPTIVE)
    np.testing.assert_allclose(save_and_read(tmp_path, image, name), COLOUR.transpose(2, 0, 1) / 255, atol=1e-6)


@pytest.mark.parametrize("mode", ["L", "LA", "P"])
def test_grey_modes_agree(tmp_path, mode):
    np.testing.assert_allclose(
        save_and_read(tmp_path, Image.fromarray(GREY).convert(mode)), GREY[None] / 255, atol=1e-6
    )


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_keep_their_precision(tmp_path, name):
    values = np.array([[0, 1, 300, 65535]], np.uint16)
    np.testing.assert_allclose(save_and_read(tmp_path, Image.fromarray(values), name), values[None] / 65535, rtol=1e-6)
    np.testing.assert_allclose(read_image(tmp_path / name, channels=3), [values / 65535] * 3, rtol=1e-6)


def test_float_files_out_of_range_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"span 0\.\.7"):
        save_and_read(tmp_path, Image.fromarray(np.array([[0, 7]], np.float32)), "a.tif")


def test_transparency_lies_over_white(tmp_path):
    assert save_and_read(tmp_path, Image.new("RGBA", (1, 1), (9, 9, 9, 0))).ravel().tolist() == [1, 1, 1]
    assert save_and_read(tmp_path, Image.new("P", (1, 1)), save_options={"transparency": 0}).min() == 1


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_exif_rotation(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6  # shown turned clockwise
    stored = save_and_read(tmp_path, Image.fromarray(COLOUR), name)
    upright = save_and_read(tmp_path, Image.fromarray(COLOUR), name, {"exif": exif})
    np.testing.assert_array_equal(upright, np.rot90(stored, -1, (1, 2)))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_size_keeps_proportions_and_the_centre(tmp_path, name):
    ramp = np.tile(np.linspace(0, 1, 800), (200, 1))
    result = save_and_read(tmp_path, to_image(ramp), name, size=(5, 10))
    np.testing.assert_allclose(result, np.tile(0.25 + (np.arange(10) + 0.5) / 20, (1, 5, 1)), atol=0.01)


def test_wrong_settings_and_files(tmp_path):
    path = tmp_path / "a.png"
    with pytest.raises(FileNotFoundError):
        read_image(path)
    path.write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n")
    for options, message in [({}, "none of the formats"), ({"channels": 2}, "channels"), ({"size": 0}, "size")]:
        with pytest.raises(ValueError, match=message):
            read_image(path, **options)
    path.write_bytes(b"P5 60000 60000 255 ")
    with pytest.raises(ValueError, match="exceeds limit"):
        read_image(path)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.bmp"])
def test_truncated_files_are_named(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(COLOUR).save(path)
    whole = path.read_bytes()
    for length in range(0, len(whole) - 30, 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=name):
            read_image(path)
