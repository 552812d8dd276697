"""Reflect, edge and wrap padding and `ceil_mode`: against PyTorch, in tiles, in files and in exports."""

import itertools
import random

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.runtimes import assert_same, run_ncnn, run_onnx, samples
from tests.helpers.support import require
from tests.inference.test_tiled_inference import tiled_and_whole
from tinynet import ops

MODES = ["reflect", "edge", "wrap"]


@pytest.mark.parametrize("mode", MODES)
def test_pad_matches_numpy(mode):
    x, image, widths = samples(2, 3, 4, 5), tn.Input((3, 4, 5)), ((1, 0), (3, 2), (0, 4))
    net = tn.Graph(image, ops.pad(image, widths=widths, mode=mode))
    np.testing.assert_array_equal(net.predict(x), np.pad(x, ((0, 0), *widths), mode))


def test_bad_padding_is_refused():
    with pytest.raises(ValueError, match="at most 2 cells"):
        tn.Conv1D(1, 7, padding="same", padding_mode="reflect")(tn.Input((1, 3)))
    with pytest.raises(ValueError, match="wrap"):
        tn.Conv2D(1, 3, padding_mode="circular")


def test_ceil_mode_matches_pytorch_at_every_size():
    torch = require("torch")
    functional = torch.nn.functional
    for (size, pad), stride, length in itertools.product([(2, 0), (3, 1), (4, 1)], (2, 3), (4, 5, 6)):
        x, signal = samples(1, 2, length), tn.Input((2, length))
        options = {"stride": stride, "padding": pad, "ceil_mode": True}
        outputs = [ops.avg_pool(signal, size=size, count_padding=count, **options) for count in (True, False)]
        net = tn.Graph(signal, [*outputs, ops.max_pool(signal, size=size, **options)], backend="numpy")
        expected = [functional.avg_pool1d(torch.tensor(x), size, count_include_pad=c, **options) for c in (True, False)]
        expected.append(functional.max_pool1d(torch.tensor(x), size, **options))
        assert_same(net.predict(x), [y.numpy() for y in expected], 1e-6)


def test_unpooling_restores_the_size_after_ceil_mode():
    signal = tn.Input((1, 3))
    net = tn.Graph(signal, tn.MaxUnpool1D(2)(*tn.MaxPool1D(2, positions=True, ceil_mode=True)(signal), signal))
    assert net.predict([[[1, 4, 3]]]).tolist() == [[[0, 4, 3]]]


@pytest.mark.parametrize("seed", range(9))
def test_tiles_give_the_whole_result(seed):
    """Wrapped layers read the far side of the image, also when layers with other padding come between them."""
    rng = random.Random(seed)
    conv, deconv, shape = [(tn.Conv1D, tn.Deconv1D, (2, 301)), (tn.Conv2D, tn.Deconv2D, (2, 61, 72))][seed % 2]
    layers = [
        conv(2, rng.randint(2, 4), stride=rng.randint(1, 2), padding=rng.choice(["same", 2]), padding_mode=mode)
        for mode in (MODES[seed % 3], rng.choice(["zeros", *MODES]), MODES[seed % 3])
    ]
    layers.insert(rng.randrange(4), rng.choice([conv(2, 3), deconv(2, 3, stride=2)]))
    net = tn.Sequential(layers, shape, seed=seed)
    tiled, whole, was_tiled = tiled_and_whole(net, samples(1, *shape))
    assert was_tiled
    assert_same([tiled], [whole], 1e-5)


def test_tiles_wrap_around_what_an_earlier_layer_reflected():
    layers = [tn.Conv1D(2, 3, padding=(0, 9), padding_mode="reflect"), tn.Conv1D(2, 2, padding=1, padding_mode="wrap")]
    tiled, whole, was_tiled = tiled_and_whole(tn.Sequential(layers, (2, 300), seed=0), samples(1, 2, 300))
    assert was_tiled
    assert_same([tiled], [whole], 1e-5)


@pytest.mark.parametrize(("mode", "stride"), [("reflect", 1), ("edge", 1), ("wrap", 1), ("reflect", 2)])
def test_files_and_exports_keep_padding(mode, stride, tmp_path):
    layers = [
        tn.Conv2D(4, (3, 4), stride=stride, padding="same", padding_mode=mode),
        tn.MaxPool2D(3, stride=2, ceil_mode=True),
        tn.AvgPool2D(3, stride=2, padding=1, ceil_mode=True),
    ]
    net = tn.Sequential(layers, (4, 12, 11), seed=0)
    net.save(tmp_path / "net")
    net.export_onnx(tmp_path / "net.onnx")
    net.export_ncnn(tmp_path / "net", any_size=stride == 1)
    x = samples(2, 4, 12, 11) if stride > 1 else samples(2, 4, 9, 16)  # Without a stride, the sizes stay open.
    loaded = [tn.load(tmp_path / "net"), tn.load_onnx(tmp_path / "net.onnx"), tn.load_ncnn(tmp_path / "net")]
    results = [*run_onnx(tmp_path / "net.onnx", x), *run_ncnn(tmp_path / "net", x), *(m.predict(x) for m in loaded)]
    assert_same(results, [net.predict(x)] * len(results))
    assert_same([net.quantize(x, tolerance=None).predict(x)], [net.predict(x)], 0.05)
