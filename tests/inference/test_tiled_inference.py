"""Large images are predicted in tiles, with the untiled result."""

import random
import tracemalloc

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.support import calls_of
from tinynet import ops
from tinynet.inference.predictor import compile_inference
from tinynet.inference.tiled_inference import TiledExecutable, TileLimits

SMALL_TILES = TileLimits(max_untiled_elements=0, tile_elements=64, min_side_in_overlaps=1, row_batch_elements=500)


def use_small_tiles(net):
    net.tile_limits = SMALL_TILES
    net.forget_inferences()


def tiled_and_whole(net, x):
    """Return the prediction with small tiles, the one without, and whether the first really was tiled."""
    whole = net.predict(x)
    use_small_tiles(net)
    executable = compile_inference(net, net.inference((x.shape[1:],)))
    return net.predict(x), whole, isinstance(executable, TiledExecutable)


def random_layer(rng, rank):
    conv, deconv, pool = (tn.Conv1D, tn.Deconv1D, tn.MaxPool1D) if rank == 1 else (tn.Conv2D, tn.Deconv2D, tn.MaxPool2D)
    padding = rng.choice(["valid", "same", "same_lower", 1])
    options = {"stride": rng.randint(1, 3), "dilation": rng.randint(1, 2), "padding": padding, "activation": "tanh"}
    makers = [
        lambda: conv(4, rng.randint(1, 4), **options),
        lambda: deconv(4, rng.randint(1, 4), **options),
        lambda: pool(rng.randint(2, 3), padding=padding),
        lambda: (tn.AvgPool1D if rank == 1 else tn.AvgPool2D)(3, stride=1, padding="same", count_padding=False),
        lambda: (tn.ZeroPad1D if rank == 1 else tn.ZeroPad2D)(2),
        lambda: (tn.Crop1D if rank == 1 else tn.Crop2D)(1),
        lambda: tn.Activation("softmax"),
        tn.BatchNorm,
    ]
    return rng.choice(makers)()


@pytest.mark.parametrize("seed", range(40))
def test_tiles_give_the_whole_result(seed):
    rng = random.Random(seed)
    rank = 1 + seed % 2
    shape = (2, *(rng.randint(250, 300) for _ in range(rank)))
    layers = [random_layer(rng, rank) for _ in range(3)]
    x = np.random.default_rng(seed).normal(size=(2, *shape))
    result, whole, was_tiled = tiled_and_whole(tn.Sequential(layers, shape, seed=seed), x)
    assert was_tiled
    np.testing.assert_allclose(result, whole, atol=2e-6)


def test_an_upscaler_with_skips_and_two_outputs_is_tiled(backend):
    x = tn.Input((3, 8, 8))
    features = tn.Conv2D(8, 3, padding="same", activation="relu")(x)
    coarse = tn.Upsample2D(2)(tn.Conv2D(4, 3, stride=2, padding="same")(features))
    detail = tn.PixelShuffle(2)(tn.Conv2D(12, 3, padding="same")(ops.concat(features, coarse)))
    net = tn.Graph(x, [detail + tn.Upsample2D(2, mode="bilinear")(x), coarse], backend=backend, seed=0)
    results, wholes, was_tiled = tiled_and_whole(net, np.random.default_rng(0).random((1, 3, 70, 94), np.float32))
    assert was_tiled
    for result, whole in zip(results, wholes, strict=True):
        np.testing.assert_allclose(result, whole, atol=2e-6)


class Formula(tn.Layer):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - ops.mean(x, axis=2, keepdims=True),
        lambda x: x / x.shape[2],
        lambda x: x * np.linspace(0, 1, x.shape[2]) * np.linspace(0, 1, x.shape[1])[:, None],
        lambda x: x[:, ::-1],
        lambda x: x[:, :40, :40],
        lambda x: ops.transpose(x, axes=(0, 2, 1)),
        lambda x: ops.concat(x, x, axis=1),
    ],
)
def test_what_depends_on_the_whole_image_is_not_tiled(function):
    net = tn.Sequential([tn.Conv2D(2, 3), Formula(function)], (1, 90, 90), seed=0)
    result, whole, was_tiled = tiled_and_whole(net, np.random.default_rng(0).random((1, 1, 90, 90), np.float32))
    assert not was_tiled
    np.testing.assert_array_equal(result, whole)


def test_memory_does_not_grow_with_the_image():
    net = tn.Sequential([tn.Conv2D(64, 1, activation="relu"), tn.Conv2D(1, 3, padding="same")], (1, 8, 8), seed=0)
    x = np.random.default_rng(0).random((1, 1, 1500, 2000), np.float32)
    tracemalloc.start()
    y = net.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * x.nbytes / 4  # a quarter of the hidden layer
    np.testing.assert_allclose(y[..., -99:, -99:], net.predict(x[..., -100:, -100:])[..., 1:, 1:], atol=2e-6)


def test_evaluating_needs_little_more_memory_than_predicting():
    net = tn.Sequential([tn.Conv2D(64, 1, activation="relu"), tn.Conv2D(1, 3, padding="same")], (1, 8, 8), seed=0)
    x = np.random.default_rng(0).random((1, 1, 1000, 1500), np.float32)
    tracemalloc.start()
    loss = net.evaluate(x, x, loss="mse").loss
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * x.nbytes / 4
    assert loss == pytest.approx(np.mean((net.predict(x) - x) ** 2, dtype=np.float64), rel=1e-5)


def changes_between_rows(output, target):
    return abs(output[:, 1:] - target[:, :-1])


@pytest.mark.parametrize("sides", [(41, 37), (301,)])
@pytest.mark.parametrize("weighted", [None, "samples", "pixels"])
@pytest.mark.parametrize(
    ("last", "loss", "by_rows"),
    [
        (None, "mse", True),
        ("sigmoid", tn.BinaryCrossEntropy(class_weight=[1, 3]), True),
        ("softmax", tn.CrossEntropy(class_weight=[1, 2, 3], ignore_label=2), True),
        (None, "cross_entropy", True),
        (None, changes_between_rows, False),
    ],
)
def test_evaluating_by_rows_gives_the_whole_result(sides, weighted, last, loss, by_rows):
    rng, conv = np.random.default_rng(0), (tn.Conv1D, tn.Conv2D)[len(sides) - 1]
    layers = [conv(5, 3, padding="same"), tn.BatchNorm(), conv(3, 3, padding="same", activation=last)]
    net, x = tn.Sequential(layers, (3, *sides), seed=0), rng.random((3, 3, *sides), np.float32)
    y = rng.integers(3, size=(3, *sides)) if last == "softmax" or loss == "cross_entropy" else x
    weights = {None: None, "samples": rng.random(3), "pixels": rng.random((3, *sides)) if by_rows else None}[weighted]
    whole = net.evaluate(x, y, loss=loss, sample_weight=weights, metrics=["iou"])
    use_small_tiles(net)
    with calls_of(TiledExecutable.run) as tiled:
        result = net.evaluate(x, y, loss=loss, sample_weight=weights, metrics=["iou"])
    assert len(tiled) == len(x) * by_rows
    assert result.loss == pytest.approx(whole.loss, rel=1e-5)
    assert result.metrics == pytest.approx(whole.metrics, abs=1e-3)
    np.testing.assert_array_equal(result.confusion.sum(1), whole.confusion.sum(1))
    np.testing.assert_allclose(result.confusion, whole.confusion, atol=1)  # a near tie may fall either way


def test_a_bad_pixel_names_its_sample():
    net, x = tn.Sequential([tn.Conv2D(2, 3)], (1, 8, 8)), np.zeros((3, 1, 90, 90), np.float32)
    use_small_tiles(net)
    x[2, 0, 80, 7] = np.nan
    with pytest.raises(ValueError, match="sample 2"):
        net.predict(x)
