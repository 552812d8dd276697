"""Arrays drawn as pictures: weights, single images and grids."""

import numpy as np
import pytest

from tinynet.pictures import image_grid, to_image, weight_image

ALL_CONNECTED = np.ones((1, 1), bool)


def test_weight_layout_matches_a_plain_loop():
    rng = np.random.default_rng(0)
    for _ in range(30):
        inputs, outputs, height, width, zoom = (int(n) for n in rng.integers(1, 5, 5))
        tiles = rng.normal(size=(inputs, outputs, height, width + 1))
        connected = rng.random((inputs, outputs)) < 0.7
        connected[0, 0] = True
        tiles[~connected] = 1e6  # must not stretch the scale
        low, high = tiles[connected].min(), tiles[connected].max()
        down, across = height * zoom + 1, (width + 1) * zoom + 1
        expected = np.full((inputs * down + 1, outputs * across + 1), 255)
        for i, o in np.argwhere(connected):
            tile = np.kron(np.rint((tiles[i, o] - low) / (high - low) * 255), np.ones((zoom, zoom)))
            expected[i * down + 1 : (i + 1) * down, o * across + 1 : (o + 1) * across] = tile
        image = weight_image(tiles, connected, zoom=zoom)
        assert image.mode == "L"
        np.testing.assert_array_equal(image, expected)


def test_constant_weights_are_mid_grey():
    assert weight_image(np.full((1, 1, 1, 1), 7.0), ALL_CONNECTED).getpixel((1, 1)) == 128


def test_fixed_limits_clip():
    image = weight_image([[[[-9.0, 0.0, 1.0, 9.0]]]], ALL_CONNECTED, limits=(-1, 4))
    assert np.asarray(image)[1, 1:-1].tolist() == [0, 51, 102, 255]


def test_signed_colours_centre_on_zero_and_mark_gaps():
    tiles = np.array([[[[-1.0, 0.0, 5.0]], [[0.0, 0.0, 0.0]]]])
    row = np.asarray(weight_image(tiles, [[True, False]], signed=True))[1].tolist()
    assert row[1:4] == [[204, 204, 255], [255, 255, 255], [255, 0, 0]]
    assert row[5:8] == [[128, 128, 128]] * 3


@pytest.mark.parametrize(("dtype", "values"), [(np.uint8, [0, 9, 255]), (np.int8, [-128, 0, 127])])
def test_signed_colours_do_not_depend_on_the_type(dtype, values):
    images = [weight_image(np.array([[[values]]], kind), [[True]], signed=True) for kind in (dtype, np.float64)]
    assert images[0].tobytes() == images[1].tobytes()


@pytest.mark.parametrize(("shape", "size"), [((3, 2), (5, 3)), ((2, 3), (3, 5)), ((3, 3), (7, 3))])
def test_rgb_joins_three_inputs_or_else_three_outputs(shape, size):
    tiles = np.zeros((*shape, 1, 1))
    tiles[(1, 0) if shape[0] == 3 else (0, 1)] = 1
    image = weight_image(tiles, np.ones(shape, bool), rgb=True)
    assert (image.size, image.getpixel((1, 1))) == (size, (0, 255, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zoom": 0}, "zoom must be at least 1"),
        ({"zoom": 10**6}, "over the limit"),
        ({"limits": (1, 1)}, "low < high"),
        ({"limits": 3}, "low < high"),
        ({"rgb": True}, "three input or three output"),
        ({"rgb": True, "signed": True}, "choose one"),
    ],
)
def test_wrong_weight_options(options, message):
    with pytest.raises(ValueError, match=message):
        weight_image(np.ones((1, 1, 2, 2)), ALL_CONNECTED, **options)


def test_a_fractional_zoom_is_refused():
    with pytest.raises(TypeError, match="zoom must be a whole number"):
        weight_image(np.ones((1, 1, 2, 2)), ALL_CONNECTED, zoom=1.5)


def test_to_image_scales_clips_and_rounds():
    assert np.asarray(to_image([[-1, 0.3 / 255, 0.7 / 255, 0.2, 2]])).tolist() == [[0, 0, 1, 51, 255]]
    assert np.asarray(to_image([[2, 3, 7]], limits=None)).tolist() == [[0, 51, 255]]


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_to_image_transposes(channels, mode):
    pixels = np.random.default_rng(0).integers(0, 256, (channels, 5, 7))
    image = to_image(pixels / 255)
    assert image.mode == mode
    np.testing.assert_array_equal(np.atleast_3d(image), pixels.transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((8, 8, 3)), r"transpose\(2, 0, 1\)"),
        (np.zeros((2, 1, 8, 8)), "image_grid"),
        (np.zeros(5), r"got \(5,\)"),
        (np.zeros((0, 5)), r"got \(0, 5\)"),
        (np.full((2, 2), np.nan), "NaN"),
        (np.full((2, 2), 200, np.uint8), r"limits=\(0, 255\)"),
    ],
)
def test_to_image_refuses(array, message):
    with pytest.raises(ValueError, match=message):
        to_image(array)


def test_grid_fills_rows_and_leaves_the_rest_white():
    images = np.arange(5).reshape(5, 1, 1) / 255
    assert np.asarray(image_grid(images))[1::2, 1::2].tolist() == [[0, 1, 2], [3, 4, 255]]
    assert image_grid(np.zeros((5, 3, 4, 6)), columns=2, zoom=2).size == (2 * 13 + 1, 3 * 9 + 1)
