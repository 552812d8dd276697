"""`predict(any_size=True)` gives outputs that cover the input, against padding and cropping done by hand."""

import tracemalloc

import numpy as np
import pytest

import tinynet as tn
from tinynet.inference.tiled_inference import TileLimits

SMALL_TILES = TileLimits(max_untiled_elements=0, tile_elements=512, min_side_in_overlaps=1)


def images(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def unet(backend="auto", norm=tn.BatchNorm):
    image = tn.Input((1, 8, 8))
    skip = norm()(tn.Conv2D(2, 3, padding="same")(image))
    low = tn.Conv2D(2, 3, stride=2, padding="same")(tn.MaxPool2D(2)(skip))
    y = tn.Conv2D(3, 1)(tn.Concat()(tn.Deconv2D(2, 4, stride=4)(low), skip))
    return tn.Graph(image, y, backend=backend, seed=0)


def mirrored(x, *widths):
    return np.pad(x, [(0, 0), (0, 0), *widths], "reflect")


def test_a_unet_gives_the_size_back_in_tiles(backend):
    x, net = images(1, 1, 37, 42), unet(backend)
    net.tile_limits = SMALL_TILES
    expected = unet("numpy").predict(mirrored(x, (0, 3), (0, 2)))[..., :37, :42]
    np.testing.assert_allclose(net.predict(x, any_size=True), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 1, 12, 16), (2, 1, 1, 5), (0, 1, 9, 9), (4500, 1, 7, 7)])
def test_few_many_and_tiny_samples(shape):
    x, net, (height, width) = images(*shape), unet(), shape[2:]
    expected = net.predict(mirrored(x, (0, -height % 4), (0, -width % 4)))[..., :height, :width]
    np.testing.assert_allclose(net.predict(x, any_size=True), expected, atol=1e-6)


def test_strides_keep_the_phase_that_they_were_trained_in():
    """An odd size would run, but its "same" padding begins a cell earlier, which shifts the output."""
    layers = [tn.Conv1D(2, 3, stride=2, padding="same"), tn.Deconv1D(1, 3, stride=2, padding="same")]
    net, x = tn.Sequential(layers, (1, 8), seed=0), images(1, 1, 22)
    np.testing.assert_allclose(net.predict(x[..., :21], any_size=True)[..., :18], net.predict(x)[..., :18], atol=1e-6)


def test_valid_convolutions_upscalers_and_several_inputs_and_outputs():
    image, gain = tn.Input((1, 12, 12)), tn.Input(1)
    inner = tn.Crop2D(2)(image) * gain
    net = tn.Graph([image, gain], [inner, tn.Upsample2D(3)(tn.Crop2D(1)(image)), tn.MaxPool2D(2)(inner)])
    x = images(2, 1, 15, 20)
    same, larger, smaller = net.predict([x, [[1], [1]]], any_size=True)
    np.testing.assert_array_equal(same, x)
    np.testing.assert_array_equal(larger, x.repeat(3, 2).repeat(3, 3))
    np.testing.assert_array_equal(smaller, mirrored(x, (0, 1), (0, 0)).reshape(2, 1, 8, 2, 10, 2).max((3, 5)))


@pytest.mark.parametrize(
    ("last", "scale"), [(tn.ScaleShift, 1), (lambda: tn.Crop2D(1), 1), (lambda: tn.Upsample2D(2), 2)]
)
@pytest.mark.parametrize("size", [(23, 30), (8, 8), (3, 9)])
def test_a_model_of_one_size_runs_in_windows_whose_weights_add_up_to_one(last, scale, size):
    net = tn.Sequential([tn.Flatten(), tn.Dense(128, bias=False), tn.Reshape((2, 8, 8)), last()], (2, 8, 8))
    net.layers[1].weight, x = np.eye(128), images(2, 2, *size)
    np.testing.assert_allclose(net.predict(x, any_size=True), x.repeat(scale, 2).repeat(scale, 3), atol=1e-6)


def test_a_model_that_looks_at_the_whole_image_does_so_only_while_that_is_small():
    x, net = images(1, 1, 20, 24), unet(norm=lambda: tn.GroupNorm(1))
    np.testing.assert_array_equal(net.predict(x, any_size=True), net.predict(x))
    net.tile_limits = SMALL_TILES
    net.forget_inferences()
    np.testing.assert_allclose(
        net.predict(x, any_size=True)[..., :6, :6], net.predict(x[..., :8, :8])[..., :6, :6], 1e-4
    )


def test_a_photo_takes_little_memory_beyond_its_result():
    x, net = images(1, 1, 1411, 1411), unet()
    tracemalloc.start()
    y = net.predict(x, any_size=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert y.shape == (1, 3, 1411, 1411)
    assert peak < x.nbytes + y.nbytes + 2**25


def test_errors_say_what_to_do():
    with pytest.raises(ValueError, match=r"cannot take \(1, 9, 9\).*any_size=True"):
        unet().predict(images(1, 1, 9, 9))
    with pytest.raises(ValueError, match="a value for each pixel"):
        tn.Sequential([tn.Flatten(), tn.Dense(2)], (1, 4, 4)).predict(images(1, 1, 9, 9), any_size=True)
    with pytest.raises(ValueError, match="sample 1 of x"):
        unet().predict(images(2, 1, 9, 9) * [[[[1]]], [[[np.nan]]]], any_size=True)
