"""Images and masks of every bit depth, polarity and kind of transparency."""

import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tinynet.pictures import read_image, read_mask

LEVELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3))
GREY = LEVELS[..., 0]
PNG_GREY, PNG_COLOUR, PNG_GREY_ALPHA = 0, 2, 4


def packed(samples, bits, order=">"):
    """The bytes of each row."""
    rows = samples.reshape(len(samples), -1)
    if bits % 8 == 0:
        return [row.astype(f"{order}u{bits // 8}").tobytes() for row in rows]
    return [np.packbits(row[:, None] >> np.arange(bits)[::-1] & 1).tobytes() for row in rows]


def write_png(path, samples, bits, kind, transparent=()):
    chunks = {b"IHDR": struct.pack(">IIBB3x", samples.shape[1], len(samples), bits, kind)}
    if len(transparent):
        chunks[b"tRNS"] = np.array(transparent, ">u2").tobytes()
    chunks |= {b"IDAT": zlib.compress(b"".join(b"\0" + row for row in packed(samples, bits))), b"IEND": b""}
    parts = [len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4) for name, data in chunks.items()]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    return path


def write_tiff(path, samples, bits, photometric, order="<", deflate=False):
    data = b"".join(packed(samples, bits, order))
    data = zlib.compress(data) if deflate else data
    tags = {256: samples.shape[1], 257: len(samples), 258: bits, 259: 8 if deflate else 1, 262: photometric}
    tags |= {273: 8, 277: 1, 278: len(samples), 279: len(data)}
    entries = b"".join(struct.pack(order + "HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack(order + "H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize("deflate", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("photometric", [0, 1])
def test_grey_tiffs_of_every_depth_and_polarity(tmp_path, photometric, bits, order, deflate):
    samples = GREY * 251 % 2**bits
    path, share = write_tiff(tmp_path / "a.tif", samples, bits, photometric, order, deflate), samples / (2**bits - 1)
    assert_allclose(read_image(path), [share if photometric else 1 - share], atol=1e-7)
    assert_array_equal(read_mask(path), samples)


def test_twelve_bit_tiffs_reach_white(tmp_path):
    assert_allclose(read_image(write_tiff(tmp_path / "a.tif", GREY * 16, 12, 1)), [GREY * 16 / 4095], atol=1e-7)


@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("channels", [None, 3, 4])
@pytest.mark.parametrize(
    ("kind", "samples", "key"),
    [(PNG_GREY, GREY, GREY[0, :1]), (PNG_GREY_ALPHA, LEVELS[..., :2], GREY[0, :0]), (PNG_COLOUR, LEVELS, LEVELS[0, 0])],
)
def test_transparent_sixteen_bit_pngs_match_their_eight_bit_versions(tmp_path, kind, samples, key, channels, size):
    twin = read_image(write_png(tmp_path / "8.png", samples, 8, kind, key), channels=channels, size=size)
    deep = write_png(tmp_path / "16.png", samples * 257 ^ 1, 16, kind, key * 257 ^ 1)
    rounding = (3 if size else 0.6) / 255  # the twin rounds after each step
    assert_allclose(read_image(deep, channels=channels, size=size), twin, atol=rounding, strict=True)


def test_grey_with_alpha_keeps_sixteen_bits(tmp_path):
    samples = LEVELS[..., :2] * 251
    image = read_image(write_png(tmp_path / "a.png", samples, 16, PNG_GREY_ALPHA), channels=4)
    assert_allclose(image, samples.transpose(2, 0, 1)[[0, 0, 0, 1]] / 65535, atol=1e-7)


@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_grey_pngs_of_every_depth(tmp_path, bits):
    samples = GREY % 2**bits
    samples[0, 0] = 1
    path = write_png(tmp_path / "a.png", samples, bits, PNG_GREY, [1])
    assert_array_equal(read_image(path, channels=4)[3], samples != 1)
    assert_array_equal(read_mask(path), samples, strict=True)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_a_palette_mask_gives_its_indices(tmp_path, name):
    labels = np.array([0, 3, 20, 255], np.uint8)[GREY % 4]
    mask = Image.fromarray(labels)
    mask.putpalette(np.random.default_rng(0).bytes(768))
    mask.save(tmp_path / name)
    assert_array_equal(read_mask(tmp_path / name), labels.astype(np.int64), strict=True)
    assert_array_equal(read_mask(tmp_path / name, size=12), labels[:, 1:-1].repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("largest", [20, 255, 1000])
def test_a_pgm_mask_is_not_stretched(tmp_path, largest):
    samples = b"".join(packed(GREY % 21, 8 if largest < 256 else 16))
    (tmp_path / "a.pgm").write_bytes(b"P5 8 6 %d " % largest + samples)
    assert_array_equal(read_mask(tmp_path / "a.pgm"), GREY % 21)
    assert_allclose(read_image(tmp_path / "a.pgm"), [GREY % 21 / largest], atol=0.51 / 255)


def test_read_mask_refuses_files_without_class_numbers(tmp_path):
    files = {"a.png": LEVELS.astype(np.uint8), "a.jpg": GREY.astype(np.uint8), "a.tif": np.float32(GREY / 255)}
    for name, pixels in files.items():
        Image.fromarray(pixels).save(tmp_path / name)
        with pytest.raises(ValueError, match=f"{name}.*class numbers"):
            read_mask(tmp_path / name)
