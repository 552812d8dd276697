"""Colour files of more than 8 bits a sample keep every bit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.helpers.support import require
from tests.pictures.test_formats import PNG_COLOUR, write_png
from tinynet.pictures import read_image, read_mask

PNG_COLOUR_ALPHA = 6
SAMPLES = np.random.default_rng(0).integers(2**16, size=(20, 35, 4)).astype(np.uint16)
PLANES = SAMPLES.transpose(2, 0, 1) / 65535
COLOUR, ALPHA = PLANES[:3], PLANES[3]


def write_tiff(path, samples, planes=False, **options):
    layout = {"planarconfig": "separate" if planes else "contig", "photometric": "rgb"}
    require("tifffile").imwrite(path, samples.transpose(2, 0, 1) if planes else samples, **layout, **options)
    return path


def test_png_with_alpha_in_each_number_of_channels(tmp_path):
    path, over_white = write_png(tmp_path / "a.png", SAMPLES, 16, PNG_COLOUR_ALPHA), COLOUR * ALPHA + 1 - ALPHA
    assert_allclose(read_image(path, channels=4), PLANES, atol=1e-7)
    assert_allclose(read_image(path), over_white, atol=1e-6)
    assert_allclose(read_image(path, channels=1)[0], np.tensordot([0.299, 0.587, 0.114], over_white, 1), atol=1e-6)


def test_only_the_very_colour_that_is_marked_is_transparent(tmp_path):
    samples = np.array([[[1000, 2, 3], [1001, 2, 3]]], np.uint16)
    path = write_png(tmp_path / "a.png", samples, 16, PNG_COLOUR, (1000, 2, 3))
    assert read_image(path, channels=4)[3].tolist() == [[0, 1]]


def test_resizing_keeps_the_depth_and_a_mask_its_numbers(tmp_path):
    path = write_png(tmp_path / "a.png", np.full((8, 6, 3), 300, np.uint16), 16, PNG_COLOUR)
    assert_allclose(read_image(path, size=3), np.full((3, 3, 3), 300 / 65535), atol=1e-7)
    assert_array_equal(read_mask(path), np.full((8, 6), 300))


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("bands", [3, 4])
@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "zlib", "predictor": True}, {"tile": (16, 16)}, {"planes": True, "rowsperstrip": 7}],
    ids=str,
)
def test_tiff(options, bands, byteorder, tmp_path):
    path = write_tiff(tmp_path / "a.tif", SAMPLES[..., :bands], byteorder=byteorder, **options)
    assert_allclose(read_image(path, channels=bands), PLANES[:bands], atol=1e-7)


@pytest.mark.parametrize("planes", [False, True])
def test_a_turned_tiff_with_premultiplied_alpha(planes, tmp_path):
    samples = np.dstack([np.rint(SAMPLES[..., :3] * ALPHA[..., None]).astype(np.uint16), SAMPLES[..., 3]])
    path = write_tiff(tmp_path / "a.tif", samples, planes, extrasamples=["assocalpha"], extratags=[(274, "H", 1, 3)])
    assert_allclose(read_image(path), (COLOUR * ALPHA + 1 - ALPHA)[:, ::-1, ::-1], atol=1e-5)


def test_tiles_of_separate_planes(tmp_path):
    path = write_tiff(tmp_path / "a.tif", SAMPLES[..., :3], planes=True, tile=(16, 16))
    assert_allclose(read_image(path), COLOUR, atol=1e-7)


@pytest.mark.parametrize("byteorder", "<>")
def test_compressed_planes_have_eight_bits(byteorder, tmp_path):
    path = write_tiff(tmp_path / "a.tif", SAMPLES[..., :3], planes=True, compression="zlib", byteorder=byteorder)
    assert_allclose(read_image(path), COLOUR, atol=1 / 255)


def test_ppm_as_bytes_and_as_text(tmp_path):
    samples, path = SAMPLES[..., :3] >> 4, tmp_path / "a.ppm"
    text = " ".join(map(str, samples.flat)).replace(" ", " # a comment\n", 1)
    for content in (b"P3 35 20 4095\n" + text.encode(), b"P6 35 20 4095\n" + samples.astype(">u2").tobytes()):
        path.write_bytes(content)
        assert_allclose(read_image(path), samples.transpose(2, 0, 1) / 4095, atol=1e-7)
        path.write_bytes(content[:-99])
        with pytest.raises(ValueError, match="cannot read the image"):
            read_image(path)
