"""int8 models: the definition on every back end, and the pass that makes them."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.models_to_keep import MODELS, chain, flat, inputs_for, own_layers, train
from tests.helpers.parity import Formula, Trial
from tinynet import ops
from tinynet.ir.tensor import topological
from tinynet.layers.network import variables_in
from tinynet.ops.integer import quantize
from tinynet.ops.normalization import batch_norm_inference
from tinynet.quantization import int8_linear
from tinynet.quantization.linear import LINEAR, variable_with_value


def int8_op(op, x, weight, weight_scale=1.0, input_scale=1.0, bias=0.0, **settings):
    integers = variable_with_value("weight", np.asarray(weight), dtype="int8")
    return int8_linear(op(x, np.asarray(weight, float), **settings), integers, weight_scale, input_scale, bias)


def run(function, x, backend):
    source = tn.Input(np.shape(x)[1:])
    return tn.Graph(source, function(source), backend=backend).predict(x)


def inference_nodes(net):
    return topological(net.inference(net.built_for).outputs)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("op", "shape"), [(ops.dense, (1, 64)), (ops.conv, (1, 64, 1, 1)), (ops.deconv, (64, 1, 1, 1))]
)
def test_the_largest_products_sum_exactly(op, shape, sign, backend):
    x = np.full((3, 64, *shape[2:]), 127.0)
    assert (run(lambda x: int8_op(op, x, np.full(shape, 127 * sign)), x, backend) == 1_032_256 * sign).all()


@pytest.mark.parametrize(
    ("activation", "value", "scale", "integers"),
    [(lambda y: ops.clip(y, low=0.0, high=6.0), 9, 0.1, 60), (ops.tanh, 0.5, 1 / 127, 59), (ops.relu, 99, 0.1, 127)],
)
def test_activations_between_int8_layers(activation, value, scale, integers, backend):
    def pair(x):  # The second layer outputs the integers that it was given.
        y = activation(int8_op(ops.conv, x, [[[1]]], input_scale=0.5))
        return ops.conv(quantize(y, scale=scale), variable_with_value("one", np.ones((1, 1, 1)), dtype="int8"))

    assert (run(pair, np.full((2, 1, 5), value), backend) == integers).all()


def test_ties_go_away_from_zero_and_the_range_is_symmetric(backend):
    x = np.array([0.5, -0.5, 1.5, 2.5, -2.5, 0.49999997, 127.5, -128, 1e30, -1e30])[:, None]
    integers = run(lambda x: int8_op(ops.dense, x, [[1]]), x, backend)
    assert integers.ravel().tolist() == [1, -1, 2, 3, -3, 0, 127, -127, 127, -127]


@pytest.mark.parametrize("channels", [1, 7, 8, 9])
@pytest.mark.parametrize(
    ("op", "kernel", "depthwise", "settings"),
    [
        (ops.dense, (), False, {}),
        (ops.conv, (3, 3), False, {"padding": "same"}),
        (ops.conv, (4,), False, {"stride": 2, "dilation": 2, "padding": 2}),
        (ops.conv, (3, 3), True, {"padding": 1, "stride": 2}),
        (ops.conv, (5, 5), True, {"padding": "same"}),
        (ops.conv, (2, 7), True, {"padding": "same"}),
        (ops.deconv, (4, 4), False, {"stride": 2, "padding": "same"}),
        (ops.deconv, (3, 2), True, {"stride": 3, "output_padding": 1}),
    ],
)
def test_integer_sums_are_exact(op, kernel, depthwise, settings, channels, backend):
    """float32 holds these sums exactly too, so the float op, which is checked against PyTorch, is the oracle."""
    rng = np.random.default_rng(channels)
    weight = rng.integers(-127, 128, (channels, 1 if depthwise else channels, *kernel))
    x = rng.integers(-127, 128, (channels + 9, channels, *(6, 9)[: len(kernel)]))
    settings = settings | ({"groups": channels} if depthwise else {})
    expected = run(lambda x: op(x, weight, **settings), x, "numpy")
    assert_array_equal(run(lambda x: int8_op(op, x, weight, **settings), x, backend), expected)


def test_weights_take_one_scale_or_one_a_channel(backend):
    def layer(scale):
        return lambda x: int8_op(ops.dense, x, [[2], [3], [-4]], scale, 0.5, [1, 0, 0])

    assert run(layer([1, 10, 100]), [[1.0]], backend).tolist() == [[3, 30, -400]]
    assert run(layer(10), [[1.0]], backend).tolist() == [[21, 30, -40]]
    with pytest.raises(ValueError, match="one scale, or one for each of 3 outputs, not 2"):
        run(layer([1, 2]), [[1.0]], backend)


def relative_error(actual, expected):
    return np.linalg.norm(flat(actual) - flat(expected)) / np.linalg.norm(flat(expected))


@pytest.mark.parametrize("make", MODELS)
def test_a_quantized_model_is_close_all_int8_and_survives_a_file(make, backend, tmp_path):
    net = train(make()).to(backend)
    x = inputs_for(net, 40)
    expected = net.predict(x)
    quantized = net.quantize(
        x, tolerance=None if backend.name == "vulkan" else 0.05
    )  # The search compiles slowly on Vulkan.
    assert (type(quantized), quantized.backend) == (type(net), backend)
    assert 0 < relative_error(quantized.predict(x), expected) < 0.05
    assert all(node.inputs[1].dtype == "int8" for node in inference_nodes(quantized) if node.op in LINEAR)
    assert not any(node.op is batch_norm_inference for node in inference_nodes(quantized))
    assert {layer.name for layer in quantized.layers} == {layer.name for layer in net.layers}
    assert not set(variables_in(quantized.outputs)) & set(variables_in(net.outputs))
    assert_array_equal(flat(net.predict(x)), flat(expected))
    quantized.save(tmp_path / "int8")
    assert_array_equal(flat(tn.load(tmp_path / "int8", backend).predict(x)), flat(quantized.predict(x)))
    assert relative_error(tn.load(tmp_path / "int8", "numpy").predict(x), quantized.predict(x)) < 0.003


def test_every_case_with_weights_quantizes_and_saves(tmp_path):
    done = 0
    for case in CASES:
        trial = Trial(case, "numpy")
        net, x = trial.net, trial.x if len(trial.x) > 1 else trial.x[0]
        if case.trains and any(node.op in LINEAR for node in inference_nodes(net)) and "large" not in case.name:
            quantized = net.quantize(x)
            assert relative_error(quantized.predict(x), net.predict(x)) < 0.04, case.name
            quantized.save(tmp_path / "int8")
            done += 1
    assert done > 60


def test_scales_for_each_channel_keep_small_channels():
    net = tn.Sequential([tn.Deconv2D(4, 2, groups=2, bias=False)], (4, 3, 3), backend="numpy", seed=0)
    net.layers[0].weight = net.layers[0].weight * np.repeat([[1, 1e-3], [1e3, 0]], 2, 0)[:, :, None, None]
    x = inputs_for(net, 20)
    expected, per_channel_result = net.predict(x), net.quantize(x).predict(x)
    per_tensor_result = net.quantize(x, per_channel=False, tolerance=None).predict(x)
    assert all(relative_error(per_channel_result[:, c], expected[:, c]) < 0.02 for c in range(3))
    assert relative_error(per_tensor_result[:, 2], expected[:, 2]) < 0.02
    assert not per_tensor_result[:, 1].any()
    assert not per_channel_result[:, 3].any()


def test_a_convolutional_model_still_takes_any_size():
    net = tn.Sequential(own_layers().layers[:2], (2, 6, 6), backend="numpy")
    x = np.random.default_rng(0).normal(size=(3, 2, 11, 7))
    assert relative_error(net.quantize(x[:, :, 1:]).predict(x), net.predict(x)) < 0.03


def test_a_batch_norm_that_cannot_fold_stays():
    x = tn.Input(4)
    y = tn.Dense(4)(x)
    net = train(tn.Graph(x, tn.BatchNorm()(y) + y, backend="numpy", seed=0))
    quantized = net.quantize(inputs_for(net))
    assert sum(node.op is batch_norm_inference for node in inference_nodes(quantized)) == 1
    assert relative_error(quantized.predict(inputs_for(net)), net.predict(inputs_for(net))) < 0.03


def test_the_file_is_about_a_quarter_the_size(tmp_path):
    net = tn.Sequential([tn.Dense(300, activation="relu"), tn.Dense(100)], 400, backend="numpy")
    net.save(tmp_path / "float")
    net.quantize(inputs_for(net)).save(tmp_path / "int8")
    assert 0.25 < (tmp_path / "int8").stat().st_size / (tmp_path / "float").stat().st_size < 0.27


def test_the_report_gives_saturation_and_error(backend):
    net = tn.Sequential([tn.Dense(1, name="only", weight_init="ones", bias=False)], 1, backend=backend)
    report = net.quantize([[127.0]]).quantization_report([[0.25], [3], [-127], [254]], net)
    assert list(report.layers) == ["only"]
    gap = np.hypot(0.25, 127) / np.linalg.norm([0.25, 3, 127, 254])
    assert_allclose([*report.layers["only"], *report.output_errors], [1, 0.25, gap, gap], rtol=1e-5)
    assert "25.000%" in str(report)


def test_the_report_refuses_another_original():
    net, x = chain(), inputs_for(chain())
    other = tn.Sequential([tn.Flatten(), tn.Dense(3)], (1, 8, 8))
    for model, original, message in [(net, net.quantize(x), "ask the int8 model"), (net.quantize(x), other, "other")]:
        with pytest.raises(ValueError, match=message):
            model.quantization_report(x, original)


def test_skipped_layers_stay_float32():
    net = train(own_layers())
    x = inputs_for(net)
    report = net.quantize(x, skip=["residual_2", "noisy_5"]).quantization_report(x, net)
    assert list(report.layers) == ["conv_1", "dense_4"]
    assert {name.split("/")[0] for name in report.float32_layers} == {"residual_2", "noisy_5"}
    assert max(report.output_errors) < 0.03
    assert "residual_2/conv_1" in net.quantize(x).quantization_report(x, net).layers


def test_a_quantile_leaves_out_an_outlying_sample():
    net = tn.Sequential([tn.Dense(8)], 8, backend="numpy", seed=0)
    x = inputs_for(net, 200)
    calibration = np.concatenate([x, x[:1] * 1000])
    assert relative_error(net.quantize(calibration, tolerance=None).predict(x), net.predict(x)) > 0.5
    assert 0 < relative_error(net.quantize(calibration, quantile=0.99).predict(x), net.predict(x)) < 0.02
    with pytest.warns(UserWarning, match="every layer stays float32.*quantile=0.99"):
        unharmed = net.quantize(calibration)
    assert_array_equal(unharmed.predict(x), net.predict(x))
    assert unharmed.quantization_report(x, net).float32_layers == ("dense_1",)


@pytest.mark.parametrize(
    ("calibration", "options", "message"),
    [
        (np.ones((0, 1, 8, 8)), {}, "at least one sample"),
        (np.zeros((2, 1, 8, 8)), {}, "all zeros"),
        (np.full((2, 1, 8, 8), np.nan), {}, "sample 0 of calibration"),
        (np.ones((2, 3, 8, 8)), {}, "calibration must have shape"),
        (np.ones((2, 1, 8, 8)), {"skip": ["frist"]}, "unknown layer to skip 'frist'; choose from 'first'"),
        (np.ones((2, 1, 8, 8)), {"quantile": 99}, "at most 1"),
        (np.ones((2, 1, 8, 8)), {"tolerance": 0}, "tolerance"),
    ],
)
def test_bad_calibration_is_refused(calibration, options, message):
    with pytest.raises(ValueError, match=message):
        chain().quantize(calibration, **options)


def test_models_that_cannot_be_quantized_are_refused():
    x = np.ones((1, 70_000))
    wide = tn.Sequential([tn.Dense(1, name="wide")], 70_000, backend="numpy")
    plain = tn.Sequential([Formula(lambda x: x * 2)], 70_000, backend="numpy")
    for net, message in [(wide, "wide sums 70,000 products"), (plain, "nothing to quantize")]:
        with pytest.raises(ValueError, match=message):
            net.quantize(x)
    with pytest.raises(ValueError, match="int8 already"):
        chain().quantize(inputs_for(chain())).quantize(inputs_for(chain()))


def test_an_int8_model_evaluates_but_does_not_train(backend):
    net = tn.Sequential([tn.Dense(3)], 4, backend=backend, seed=0)
    x = inputs_for(net)
    quantized, y = net.quantize(x), net.predict(x) + 1
    before = copy.deepcopy(quantized).predict(x)
    assert quantized.evaluate(x, y, loss="mse").loss == pytest.approx(1, abs=0.02)
    with pytest.raises(ValueError, match="int8"):
        train(quantized)
    with pytest.raises(ValueError, match="int8"):
        tn.Step(lambda x: ops.mean(quantized(x) ** 2, batch=True), tn.SGD(0.1), update=[quantized])(x)
    with pytest.raises(ValueError, match="int8"):
        quantized.clone()
    assert_array_equal(quantized.predict(x), before)
