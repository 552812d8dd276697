"""Other tools' int8 models stay int8, and int8 exports run in integers."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.runtimes import assert_same, predict, run_ncnn, run_onnx, samples
from tests.helpers.support import require
from tests.interop.test_c_export import compiled

onnx, runtime = require("onnx"), require("onnxruntime")
X = samples(16, 2, 6, 6) + 0.5
STEPS = 3 / 255  # the error allowed, as a share of the largest output


def fused_operators(path):
    """How often ONNX Runtime runs each operator, once it has optimized a file."""
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = f"{path}.fused", 3
    runtime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(f"{path}.fused").graph.node)


def uneven_relu6():
    """Its channels differ so much in size that equalization multiplies them, which ReLU6 keeps from being folded."""
    return tn.BatchNorm(activation="relu6", name="uneven")


def int8_layers(net):
    return sum(variable.dtype == "int8" for layer in net.layers for variable in layer.variables.values())


def quantized_by_onnx_runtime(folder, form, activations, weights, per_channel):
    x = tn.Input(X.shape[1:])
    y = tn.Conv2D(4, 3, padding=1, activation="relu")(x)
    z = tn.Conv2D(4, 1)(tn.Conv2D(4, 3, padding=1, groups=4, activation="leaky_relu")(y))
    y = tn.Concat()(tn.MaxPool2D(2)(y + z), tn.AvgPool2D(2)(y * tn.ops.sigmoid(z)))
    tn.Graph(x, tn.Dense(3)(tn.Flatten()(y)), backend="numpy", seed=0).export_onnx(folder / "float")
    tool, feeds = require("onnxruntime.quantization"), iter([{"input": X}])
    types = {"activation_type": tool.QuantType[activations], "weight_type": tool.QuantType[weights]}
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    path = folder / "int8.onnx"
    tool.quantize_static(onnx.load(folder / "float"), path, reader, tool.QuantFormat[form], None, per_channel, **types)
    return path


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        ("QDQ", "QInt8", "QInt8", True),
        ("QDQ", "QUInt8", "QUInt8", False),
        ("QOperator", "QUInt8", "QInt8", True),
        ("QOperator", "QUInt8", "QUInt8", False),
    ],
)
def test_onnx_runtimes_models_stay_int8(form, activations, weights, per_channel, tmp_path):
    path = quantized_by_onnx_runtime(tmp_path, form, activations, weights, per_channel)
    expected = run_onnx(path, X, signed_weights=True)
    tn.load_onnx(path, "numpy").save(tmp_path / "saved")
    net = tn.load(tmp_path / "saved")
    assert not any(isinstance(layer, tn.Conv2D | tn.Dense) for layer in net.layers)
    assert int8_layers(net) == 4 if weights == "QInt8" else int8_layers(net) > 4  # Their zero point takes another sum.
    assert_same(predict(net, X), expected, STEPS)
    net.export_onnx(tmp_path / "again")
    assert_same(run_onnx(tmp_path / "again", X, signed_weights=True), expected, STEPS)
    assert int8_layers(tn.load_onnx(tmp_path / "again", "numpy")) == int8_layers(net)
    net.export_ncnn(tmp_path / "again")
    assert_same(run_ncnn(tmp_path / "again", X), expected, 2 * STEPS)


def test_an_imported_int8_model_stays_int8_in_c_and_in_onnx_runtime(tmp_path):
    net = tn.load_onnx(quantized_by_onnx_runtime(tmp_path, "QDQ", "QInt8", "QInt8", True), "numpy")
    _, run = compiled(net, tmp_path)
    assert_same([np.stack([run(x)[0] for x in X])], predict(net, X), STEPS)
    assert (tmp_path / "model.c").read_text("utf-8").count("static const int8_t") == 4
    net.export_onnx(tmp_path / "again")
    assert fused_operators(tmp_path / "again")["QLinearConv"] >= fused_operators(tmp_path / "int8.onnx")["QLinearConv"]


@pytest.mark.parametrize(
    ("shape", "layers", "convolutions", "products"),
    [
        (
            (2, 9, 9),
            lambda: [tn.Conv2D(4, 3, activation="relu6"), tn.MaxPool2D(2), tn.Conv2D(4, 1), tn.Flatten()],
            2,
            1,
        ),
        ((4, 9), lambda: [tn.Conv1D(4, 3), uneven_relu6(), tn.Conv1D(4, 3, groups=4), tn.Flatten()], 2, 1),
        ((2, 4, 5), lambda: [tn.Deconv2D(3, 4, stride=2, padding="same", activation="relu"), tn.Flatten()], 1, 1),
        ((2, 5), lambda: [tn.Deconv1D(3, 5, stride=3, padding=1), tn.Deconv1D(2, 3), tn.Flatten()], 2, 1),
        ((2, 5), lambda: [tn.Conv1D(3, 1, activation="tanh"), tn.Conv1D(3, 3, activation="tanh"), tn.Flatten()], 0, 2),
    ],
)
def test_int8_exports_run_in_integers(shape, layers, convolutions, products, tmp_path):
    x = samples(16, *shape)
    net = tn.Sequential([*layers(), tn.Dense(3)], shape, backend="numpy", seed=0)
    for layer in net.layers:
        if layer.name == "uneven":
            layer.weight = [9, 1, 0.1, 0.01]
    net = net.quantize(x * 0.7, tolerance=None)
    x = x.clip(-0.7 * np.abs(x).max())  # Larger values saturate, and ONNX's lowest step is one below tinynet's.
    net.export_onnx(tmp_path / "net")
    operators = fused_operators(tmp_path / "net")
    assert (operators["QLinearConv"], operators["MatMulIntegerToFloat"]) == (convolutions, products)
    assert_same(run_onnx(tmp_path / "net", x), predict(net, x), STEPS)
    loaded = tn.load_onnx(tmp_path / "net", "numpy")
    assert int8_layers(loaded) == int8_layers(net)
    assert_same(predict(loaded, x), predict(net, x), STEPS)
    net.export_ncnn(tmp_path / "net")
    assert_same(run_ncnn(tmp_path / "net", x), predict(net, x), STEPS)


def test_a_quantized_file_trains_in_float32_if_asked(tmp_path):
    path = quantized_by_onnx_runtime(tmp_path, "QDQ", "QUInt8", "QInt8", True)
    net = tn.load_onnx(path, "numpy", int8=False)
    assert_same(predict(net, X), run_onnx(path, X, signed_weights=True), STEPS)
    losses = net.fit(X, np.zeros((len(X), 3)), loss="mse", optimizer=tn.Adam(0.02), epochs=3, progress=False)["loss"]
    assert losses[-1] < losses[0]
