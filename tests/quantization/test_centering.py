"""Centered inputs let more layers be int8, and noted grids let ONNX Runtime run more of them in integers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinynet as tn
from tests.helpers.runtimes import assert_same, predict, run_ncnn, run_onnx, samples
from tests.interop.test_c_export import compiled
from tests.interop.test_int8_interop import fused_operators
from tests.quantization.test_accuracy import layers_having


def error_of(actual, expected):
    """Relative to how the expected values vary between samples."""
    return np.sqrt(np.mean((actual - expected) ** 2) / expected.var(0).mean())


def far_from_zero(last):
    """The channels that `last` reads vary by about 1, around levels in the hundreds."""
    net = tn.Sequential([tn.Conv1D(4, 1), *last], (4, 6), backend="numpy", seed=0)
    net.layers[0].bias = [300, -200, 250, -350]
    return net


def assert_exports_match(net, x, tolerance, folder):
    net.save(folder / "saved")
    net, expected = tn.load(folder / "saved", backend="numpy"), net.predict(x)
    assert_array_equal(net.predict(x), expected)
    net.export_onnx(folder / "net")
    net.export_ncnn(folder / "net")
    _, run = compiled(net, folder)
    for actual in (run_onnx(folder / "net", x)[0], run_ncnn(folder / "net", x)[0], np.stack([run(a)[0] for a in x])):
        assert error_of(actual, expected) < tolerance


@pytest.mark.parametrize(
    "last", [lambda: [tn.Conv1D(6, 3, groups=2)], lambda: [tn.GlobalAvgPool1D(), tn.Dense(200)]], ids=["conv", "dense"]
)
def test_the_levels_of_channels_are_subtracted(last):
    net, x = far_from_zero(last()), samples(96, 4, 6)
    quantized = net.quantize(x[:64])
    assert layers_having(quantized, "input_offset")[-1]
    assert error_of(quantized.predict(x[64:]), net.predict(x[64:])) < 0.05


def test_subtracted_levels_survive_files_and_exports(tmp_path):
    x = samples(32, 4, 6)
    quantized = far_from_zero([tn.Conv1D(3, 3)]).quantize(x)
    assert_exports_match(quantized, x, 0.01, tmp_path)
    assert fused_operators(tmp_path / "net")["QLinearConv"] == 1


@pytest.mark.parametrize("last", [lambda: tn.Conv1D(3, 3, padding="same"), lambda: tn.Deconv1D(3, 3)])
def test_no_bias_can_undo_levels_where_windows_are_cut_off(last):
    net, x = far_from_zero([last()]), samples(32, 4, 6)
    assert layers_having(net.quantize(x), "multiplier") == [True, False]


@pytest.mark.parametrize("last", [lambda: tn.Conv1D(3, 3, padding="same"), lambda: tn.Deconv1D(3, 3, stride=2)])
def test_an_input_that_is_never_negative_gets_twice_the_steps_if_it_needs_them(last, tmp_path):
    net = tn.Sequential([tn.Conv1D(4, 1, activation="relu"), last()], (4, 16), backend="numpy", seed=0)
    x = np.abs(samples(32, 4, 16)) ** 1.5
    coarse = net.quantize(x)
    error = error_of(coarse.predict(x), net.predict(x))
    fine = net.quantize(x, tolerance=0.9 * error)
    before, after = (list(model.quantization_report(x, net).layers.values()) for model in (coarse, fine))
    assert [(layer.input_scale * 2, layer.saturation) for layer in after] == [(old.input_scale, 0) for old in before]
    assert error_of(fine.predict(x), net.predict(x)) < 0.8 * error
    assert_exports_match(fine, x, error / 2, tmp_path)


def test_centered_layers_run_on_every_back_end(backend, tmp_path):
    net = far_from_zero([tn.Conv1D(4, 1), tn.Activation("relu"), tn.Deconv1D(2, 2)])
    net.layers[1].bias = -net.layers[1].weight[..., 0] @ net.layers[0].bias
    x = samples(32, 4, 6)
    quantized = net.quantize(x)
    assert layers_having(quantized, "multiplier") == [True, True, False, True]
    quantized.save(tmp_path / "saved")
    assert error_of(tn.load(tmp_path / "saved", backend=backend).predict(x), quantized.predict(x)) < 0.01


def residual_model(bias=0.0):
    x = tn.Input((8, 5, 5))
    last = tn.Conv2D(8, 3, padding=1)
    y = x + last(tn.Conv2D(8, 3, padding=1, activation="relu")(x))
    y = tn.Deconv2D(8, 2, stride=2, activation="tanh")(y - np.float32(bias))
    y = tn.AvgPool2D(2)(tn.Conv2D(8, 3, activation="relu")(y))
    net = tn.Graph(x, tn.Conv2D(2, 3)(y), backend="numpy", seed=0)
    last.bias = np.full(8, bias)
    return net


def test_results_that_go_into_sums_and_pooling_are_rounded_in_the_export(tmp_path):
    net, x = residual_model(), samples(48, 8, 5, 5)
    net.quantize(x[:32]).save(tmp_path / "saved")
    quantized = tn.load(tmp_path / "saved", backend="numpy")
    quantized.export_onnx(tmp_path / "net")
    assert fused_operators(tmp_path / "net")["QLinearConv"] == 4  # all but the last, which gives the output
    exported, expected = run_onnx(tmp_path / "net", x), net.predict(x)
    assert error_of(exported[0], expected) < 2 * error_of(quantized.predict(x), expected)
    assert_same(predict(tn.load_onnx(tmp_path / "net", "numpy"), x), exported, 3 / 255)


def test_a_result_that_rounding_would_harm_is_not_rounded(tmp_path):
    net, x = residual_model(bias=1000), samples(32, 8, 5, 5)
    net.quantize(x, tolerance=None).export_onnx(tmp_path / "net")
    assert fused_operators(tmp_path / "net")["QLinearConv"] == 3
    assert error_of(run_onnx(tmp_path / "net", x)[0], net.predict(x)) < 0.05


def test_dense_layers_pass_bytes_in_onnx_runtime(tmp_path):
    x = samples(16, 5)
    net = tn.Sequential([tn.Dense(6, activation="relu"), tn.Dense(4), tn.Dense(3)], 5, backend="numpy", seed=0)
    quantized = net.quantize(x, tolerance=None)
    quantized.export_onnx(tmp_path / "net")
    assert fused_operators(tmp_path / "net")["QGemm"] == 2
    assert_same(run_onnx(tmp_path / "net", x), predict(quantized, x), 3 / 255)
