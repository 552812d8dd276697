"""What keeps an int8 model close: equalization, bias correction and float32 layers, in tinynet and in its exports."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.parity import Formula
from tests.helpers.runtimes import assert_same, run_ncnn, run_onnx, samples
from tests.helpers.support import require
from tinynet import ops
from tinynet.backends.numpy import NumpyBackend
from tinynet.quantization.output_error import OutputReference

GAIN = np.array([300, 1, 1, 0.1])


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def along(values, array, axis):
    return np.reshape(values, [-1 if a == axis else 1 for a in range(array.ndim)])


def unbalanced_model(between, last, backend="numpy", activation="relu"):
    """A model whose first layer gives channels of very unequal range, which the `last` layer evens out."""
    first = tn.Conv2D(4, 3, activation=activation)
    net = tn.Sequential([first, *between, last], (2, 6, 6), backend=backend, seed=0)
    first.weight = first.weight * along(GAIN, first.weight, 0)
    groups = getattr(last, "groups", 1)
    if isinstance(last, tn.Deconv2D):
        last.weight = last.weight / along(GAIN, last.weight, 0)
    else:
        split = last.weight.reshape(groups, len(last.weight) // groups, 4 // groups, -1)
        last.weight = (split / GAIN.reshape(groups, 1, -1, 1)).reshape(last.weight.shape)
    return net


def layers_having(model, name):
    return [name in layer.variables for layer in model.layers]


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: ([], tn.Conv2D(4, 3, groups=4)),
        lambda: ([], tn.Conv2D(6, 3, groups=2)),
        lambda: ([tn.MaxPool2D(2), tn.Upsample2D(2)], tn.Conv2D(3, 1)),
        lambda: ([], tn.Deconv2D(6, 2, groups=2)),
        lambda: ([tn.Flatten()], tn.Dense(5)),
        lambda: ([tn.GlobalAvgPool2D()], tn.Dense(5)),
    ],
)
def test_equalization_folds_gains_into_the_weights(make, per_channel):
    net, x = unbalanced_model(*make()), samples(64, 2, 6, 6)
    quantized = net.quantize(x, per_channel=per_channel, tolerance=None)
    assert relative_error(quantized.predict(x), net.predict(x)) < 0.03
    assert layers_having(quantized, "output_gain")[0]
    assert not any(layers_having(quantized, "input_gain"))
    assert max(layer.error for layer in quantized.quantization_report(x, net).layers.values()) < 0.03


@pytest.mark.parametrize("activation", ["relu", "hard_swish"])
def test_an_equalized_model_survives_files(activation, tmp_path):
    net, x = unbalanced_model([], tn.Conv2D(4, 3, groups=4), "auto", activation), samples(32, 2, 6, 6)
    quantized = net.quantize(x)
    assert layers_having(quantized, "input_gain") == [False, activation == "hard_swish"]
    assert 0 < relative_error(quantized.predict(x), net.predict(x)) < 0.03
    path = tmp_path / "model"
    quantized.save(path)
    assert tn.load(path).quantization_report(x, net) == quantized.quantization_report(x, net)
    require("onnx")
    quantized.export_onnx(path)
    quantized.export_ncnn(path)
    for outputs in (run_onnx(path, x), run_ncnn(path, x), [tn.load_onnx(path, "numpy").predict(x)]):
        assert_same(outputs, [quantized.predict(x)], 2 / 127)


def test_gains_are_not_folded_into_a_tensor_with_other_consumers():
    first, last = unbalanced_model([], tn.Conv2D(4, 3, groups=4)).layers
    source, x = tn.Input((2, 6, 6)), samples(32, 2, 6, 6)
    hidden = first(source)
    net = tn.Graph(source, [hidden, last(hidden)], backend="numpy")
    for actual, expected in zip(net.quantize(x, tolerance=None).predict(x), net.predict(x), strict=True):
        assert relative_error(actual, expected) < 0.03


def test_input_features_of_unequal_range_and_one_that_calibration_never_saw():
    net, scales = tn.Sequential([tn.Dense(6)], 5, backend="numpy", seed=0), np.array([1e4, 1, 1, 1e-2, 1])
    net.layers[0].weight = net.layers[0].weight / scales
    x = samples(200, 5) * scales
    quantized = net.quantize(x * [1, 1, 1, 1, 0])
    assert 0 < relative_error(quantized.predict(x), net.predict(x)) < 0.04


def test_bias_correction_removes_the_mean_rounding_error():
    net = tn.Sequential([tn.Dense(1)], 200, backend="numpy")
    net.layers[0].weight = np.array([[127.0] + [100.4] * 199]) / 127  # all round down, by 0.63 in all
    x = samples(600, 200) * 0.05 + 1
    quantized = net.quantize(x[:300], tolerance=None)
    assert abs((quantized.predict(x[300:]) - net.predict(x[300:])).mean()) < 0.02


def model_with_sensitive_layers(depth, sensitive, backend, offset=0.0):
    """A chain of rotations. Each `sensitive` one cancels a large common-mode signal, which uses up its int8 range."""
    rng, layers = np.random.default_rng(0), []
    for position in range(depth):
        layers += [Formula(lambda x: x + 50.0 * ops.sum(x, keepdims=True))] * (position in sensitive) + [
            tn.Dense(6, name=f"d{position}")
        ]
    net = tn.Sequential(layers, 6, backend=backend)
    for position, layer in enumerate(layer for layer in layers if isinstance(layer, tn.Dense)):
        layer.weight = np.linalg.qr(rng.normal(size=(6, 6)))[0] @ np.linalg.inv(
            np.eye(6) + 50 * (position in sensitive)
        )
        layer.bias = np.full(6, offset * (position == depth - 1))
    return net


@pytest.mark.parametrize("offset", [0, 1000])
def test_only_the_layers_that_int8_harms_stay_float32(offset):
    net, x = model_with_sensitive_layers(5, (1, 3), "auto", offset), samples(64, 6)
    quantized = net.quantize(x)
    report = quantized.quantization_report(x, net)
    assert (report.float32_layers, list(report.layers)) == (("d1", "d3"), ["d0", "d2", "d4"])
    assert "Left in float32: d1, d3" in str(report)
    assert relative_error(quantized.predict(x) - offset, net.predict(x) - offset) < 0.03


def test_the_search_runs_on_every_back_end(backend):
    net, x = model_with_sensitive_layers(2, (1,), backend), samples(16, 6)
    assert ["int8" in {v.dtype for v in layer.variables.values()} for layer in net.quantize(x).layers] == [1, 0, 0]


def test_a_larger_tolerance_or_none_leaves_fewer_in_float32():
    net, x = model_with_sensitive_layers(3, (1,), "numpy"), samples(64, 6)
    for tolerance in (5.0, None):
        assert not net.quantize(x, tolerance=tolerance).quantization_report(x, net).float32_layers


def test_sensitive_layers_are_found_behind_stop_gradient():
    layers = [*model_with_sensitive_layers(4, (2,), "numpy").layers, Formula(ops.stop_gradient)]
    net, x = tn.Sequential(layers, 6, backend="numpy"), samples(64, 6)
    assert net.quantize(x).quantization_report(x, net).float32_layers == ("d2",)


def test_the_runs_of_a_search_grow_with_the_logarithm_of_depth():
    class Counting(NumpyBackend):
        programs = 0

        def compile(self, program):
            self.programs += 1
            return super().compile(program)

    net, x = model_with_sensitive_layers(32, (20,), Counting()), samples(32, 6)
    quantized = net.quantize(x, tolerance=0.2)
    assert net.backend.programs <= 10 + 5
    assert quantized.quantization_report(x, net).float32_layers == ("d20",)


@pytest.mark.parametrize("form", ["logits", "softmax", "logit", "sigmoid"])
def test_changed_classes_count_even_where_the_error_is_small(form):
    def output(margins):
        sigmoid = 1 / (1 + np.exp(-margins))
        forms = {"logits": [margins, margins * 0], "softmax": [sigmoid, 1 - sigmoid]}
        return np.stack((forms | {"logit": [margins], "sigmoid": [sigmoid]})[form], 1)

    margins = np.tile([5, -5, 5, -5, 0.01], 20)
    reference = OutputReference(output(margins), 1.0)
    assert reference.distance(output(margins + 0.02)) < 0.01
    assert reference.distance(output(margins - 0.02)) > 0.05


def test_an_output_in_large_units_does_not_hide_the_error_of_another():
    y = samples(50, 200) * np.array([1e5] + [1] * 199)
    assert OutputReference(y, 1.0).distance(y * 1.01) == pytest.approx(0.01, rel=0.1)
    assert OutputReference(y, 1.0).distance(y + 0.2) == pytest.approx(0.2, rel=0.1)


FIRST_LAYERS = {
    "conv": lambda: [tn.Conv2D(4, 3)],
    "depthwise": lambda: [tn.Conv2D(4, 3, groups=4)],
    "grouped": lambda: [tn.Conv2D(4, 3, groups=2)],
    "deconv": lambda: [tn.Deconv2D(4, 3)],
    "dense": lambda: [tn.Flatten(), tn.Dense(4)],
}


@pytest.mark.parametrize("scales", [[1, 1e-5, 0, 1e-38], [0, 0, 0, 0], [1e-9] * 4], ids=["some", "zero", "tiny"])
@pytest.mark.parametrize("first_layer", FIRST_LAYERS)
def test_dead_channels_survive_both_exports(first_layer, scales, tmp_path):
    require("onnx")
    norm, path = tn.BatchNorm(activation="relu"), tmp_path / "model"
    last = tn.Dense(3) if first_layer == "dense" else tn.Conv2D(3, 1)
    net, x = (
        tn.Sequential([*FIRST_LAYERS[first_layer](), norm, last], (4, 5, 5), backend="numpy", seed=0),
        samples(16, 4, 5, 5),
    )
    norm.weight, norm.bias = scales, [0, 1.2, 0.7, 0]
    quantized = net.quantize(x, tolerance=None)
    assert relative_error(quantized.predict(x), net.predict(x)) < 0.02
    quantized.export_onnx(path)
    assert_same(run_onnx(path, x), [quantized.predict(x)], 2 / 127)
    if first_layer != "deconv":
        quantized.export_ncnn(path)
        assert_same(run_ncnn(path, x), [quantized.predict(x)], 2 / 127)


@pytest.mark.parametrize(
    "formula",
    [
        lambda y: ops.maximum(y, -np.inf),
        lambda y: ops.minimum(np.inf, y),
        lambda y: ops.clip(y, low=-1e300, high=1e300),
        lambda y: ops.leaky_relu(y, slope=-1e-300),
        lambda y: (y > -np.inf) + (y > np.inf) + (y < np.inf) + y,
        lambda y: y + y / np.inf,
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_constants_beyond_float32_export_to_ncnn(formula, tmp_path):
    source, x = tn.Input((2, 3, 3)), samples(2, 2, 3, 3)
    net = tn.Graph(source, formula(tn.Conv2D(2, 1)(source)), backend="numpy", seed=0)
    net.export_ncnn(tmp_path / "model")
    assert_allclose(run_ncnn(tmp_path / "model", x)[0], net.predict(x), atol=1e-6)
    assert_array_equal(tn.load_ncnn(tmp_path / "model", "numpy").predict(x), net.predict(x))
