"""What each augmentation layer draws, and that it is absent outside training."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.support import require

IMAGES = np.random.default_rng(0).random((200, 2, 6, 8), np.float32)


def augmented(layer, *arrays, seed=0):
    inputs = [tn.Input(array.shape[1:]) for array in arrays]
    return tn.Graph(inputs, layer(*inputs, training=True), seed=seed).predict(arrays if arrays[1:] else arrays[0])


def assert_uniform(values, low, high):
    assert require("scipy.stats").kstest(values, "uniform", (low, high - low)).pvalue > 1e-3
    assert low - 1e-3 <= values.min() <= values.max() <= high + 1e-3


def match_counts(results, candidates):
    """How many results equal each of the candidates. Every result must equal exactly one."""
    matches = np.array([(results == candidate).all((1, 2, 3)) for candidate in candidates])
    assert (matches.sum(0) == 1).all()
    return matches.sum(1)


@pytest.mark.parametrize(
    ("axes", "flips"), [("horizontal", [(), 3]), (1, [(), 2]), ("vertical", [(), 2]), ("both", [(), 2, 3, (2, 3)])]
)
def test_flips_are_equally_likely(axes, flips):
    counts = match_counts(augmented(tn.RandomFlip(axes), IMAGES), [np.flip(IMAGES, axis) for axis in flips])
    assert counts.min() > 0.7 * len(IMAGES) / len(flips)


def test_a_crop_is_any_window_of_the_padded_image_and_the_middle_one_at_inference():
    layer, padded = tn.RandomCrop((5, 6), (1, 0), fill=7), np.pad(IMAGES, [(0,), (0,), (1,), (0,)], constant_values=7)
    windows = [padded[..., top : top + 5, left : left + 6] for top in range(4) for left in range(3)]
    assert match_counts(augmented(layer, IMAGES), windows).min() > 5
    np.testing.assert_array_equal(tn.Sequential([layer], (2, 6, 8)).predict(IMAGES), IMAGES[..., :5, 1:7])


def test_affine_maps_have_the_ranges_that_were_asked_for():
    """An image of its own coordinates shows where each pixel came from."""
    grid = np.mgrid[-10:11, -15:16].astype(np.float32)
    layer = tn.RandomAffine(30, shift=(0.1, 0.2), scale=(0.8, 1.5), shear=20)
    y = augmented(layer, np.broadcast_to(grid, (300, *grid.shape)))
    shift = y[..., 10, 15]
    down, across = ((step - shift) @ [1, 1j] for step in (y[..., 11, 15], y[..., 10, 16]))
    assert_uniform(shift[:, 0], -2.1, 2.1)
    assert_uniform(shift[:, 1], -6.2, 6.2)
    assert_uniform(1 / abs(across), 0.8, 1.5)
    assert_uniform(np.angle(across / 1j, deg=True), -30, 30)
    assert_uniform(np.angle(down / across * 1j, deg=True), -20, 20)


def test_further_inputs_move_along_as_labels_at_their_own_size():
    mask = np.random.default_rng(0).integers(0, 5, (20, 6, 8))
    twice = mask.repeat(2, 1).repeat(2, 2)[:, None]
    layer = tn.RandomAffine(40, shift=0.2, interpolation="nearest", fill=255, target_fill=255)
    image, moved = augmented(layer, mask[:, None], mask)
    np.testing.assert_array_equal(image[:, 0], moved)
    assert set(np.unique(moved)) == {0, 1, 2, 3, 4, 255}
    image, moved = augmented(tn.RandomCrop(4), mask[:, None], twice)
    np.testing.assert_array_equal(image.repeat(2, 2).repeat(2, 3), moved)


def test_brightness_contrast_and_noise():
    factors = augmented(tn.RandomBrightness(0.3), IMAGES) / IMAGES
    assert np.ptp(factors, axis=(1, 2, 3)).max() < 1e-5
    assert_uniform(factors[:, 0, 0, 0], 0.7, 1.3)
    y, mean = augmented(tn.RandomContrast(0.5), IMAGES), IMAGES.mean((1, 2, 3), keepdims=True)
    factors = y.std((1, 2, 3), keepdims=True) / IMAGES.std((1, 2, 3), keepdims=True)
    np.testing.assert_allclose(y, mean + factors * (IMAGES - mean), atol=1e-5)
    assert_uniform(factors.ravel(), 0.5, 1.5)
    noisy = augmented(tn.GaussianNoise(0.2), IMAGES)
    assert require("scipy.stats").kstest((noisy - IMAGES).ravel(), "norm", (0, 0.2)).pvalue > 1e-3
    np.testing.assert_array_equal(augmented(tn.GaussianNoise(0.2, clip=(0, 1)), IMAGES), noisy.clip(0, 1))


def test_erasing_removes_one_box_of_the_given_area():
    y = augmented(tn.RandomErasing(0.7, area=(0.1, 0.2), ratio=(0.5, 2), fill=3), np.zeros((300, 2, 30, 40)))
    erased = y[y.any((1, 2, 3))] == 3
    assert len(erased) / len(y) == pytest.approx(0.7, abs=0.08)
    rows, columns = erased.any((1, 3)), erased.any((1, 2))
    assert (erased == (rows[:, :, None] & columns[:, None])[:, None]).all()
    assert np.quantile(erased.mean((1, 2, 3)), [0, 0.5, 1]) == pytest.approx([0.1, 0.15, 0.2], abs=0.015)
    assert np.quantile(rows.mean(1) / columns.mean(1), [0, 0.5, 1]) == pytest.approx([0.5, 1, 2], rel=0.12)
    assert rows.any(0).all()
    assert columns.any(0).all()


@pytest.mark.parametrize("alpha", [0.5, 4])
def test_mixup_blends_neighbours_by_a_beta_distribution(alpha):
    y, twice = augmented(tn.Mixup(alpha), np.eye(250), 2 * np.eye(250))
    share = np.diag(y)
    np.testing.assert_allclose(y, np.diag(share) + np.roll(np.diag(1 - share), 1, 1), atol=1e-6)
    np.testing.assert_array_equal(twice, 2 * y)
    stats = require("scipy.stats")
    assert stats.kstest(share, lambda x: 2 * stats.beta.cdf(x, alpha, alpha) - 1).pvalue > 1e-3


def test_predictions_int8_and_weights_ignore_the_layers(tmp_path):
    layers = [tn.RandomFlip(), tn.RandomCrop(padding=1), tn.RandomAffine(9), tn.RandomErasing(), tn.Mixup()]
    net = tn.Sequential([*layers, tn.GaussianNoise(1), tn.Conv2D(3, 3)], (2, 6, 8), seed=0)
    bare = tn.Sequential([tn.Conv2D(3, 3)], (2, 6, 8), seed=1)
    net.save(tmp_path / "net")
    bare.load_weights(tmp_path / "net")
    np.testing.assert_array_equal(net.predict(IMAGES), bare.predict(IMAGES))
    np.testing.assert_array_equal(net.quantize(IMAGES).predict(IMAGES), bare.quantize(IMAGES).predict(IMAGES))


def test_an_exported_crop_fixes_the_size_that_its_window_depends_on(tmp_path):
    onnx, sizes = require("onnx"), []
    for crop in (tn.RandomCrop(4), tn.RandomCrop(padding=1)):
        tn.Sequential([crop, tn.Conv2D(1, 1)], (2, 6, 8)).export_onnx(tmp_path / "net.onnx")
        sizes.append(onnx.load(tmp_path / "net.onnx").graph.input[0].type.tensor_type.shape.dim[3].dim_value)
    assert sizes == [8, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tn.RandomFlip("diagonal"), "choose from"),
        (lambda: tn.RandomFlip(()), "at least one axis"),
        (lambda: tn.RandomFlip(0)(tn.Input((3, 4, 4))), "only the spatial axes"),
        (lambda: tn.RandomFlip()(tn.Input(784)), "expected samples of"),
        (lambda: tn.RandomCrop(), "size or padding"),
        (lambda: tn.RandomCrop(5)(tn.Input((3, 4, 4))), "larger than the sample"),
        (lambda: tn.RandomAffine(), "needs a rotation"),
        (lambda: tn.RandomAffine(shift=2), "share of the axis"),
        (lambda: tn.RandomAffine(scale=(1.2, 0.8)), "high end of scale"),
        (lambda: tn.RandomAffine(10)(tn.Input((3, 4))), "signal cannot be rotated"),
        (lambda: tn.RandomAffine(10)(tn.Input((3, 4, 4)), tn.Input((4, 4))), "target_fill"),
        (lambda: tn.RandomCrop(2)(tn.Input((3, 4, 4)), tn.Input((5, 5))), "whole multiple or fraction"),
        (lambda: tn.RandomErasing(area=(0.1, 2)), "area must be from 0 to 1"),
        (lambda: tn.RandomBrightness(20), "amount must be from 0 to 1"),
        (lambda: tn.Sequential([tn.Mixup(), tn.Embedding(5, 2)], 3), "after the Embedding"),
        (lambda: tn.Mixup(0), "alpha must be above 0"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
