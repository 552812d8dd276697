"""Exports give the model's outputs in ONNX Runtime, in ncnn, and after being loaded again."""

import importlib
import os
import re

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.parity import Formula, Trial
from tests.helpers.paths import ROOT
from tests.helpers.random_networks import perturb_constant_weights, random_network
from tests.helpers.runtimes import (
    assert_same,
    export_ncnn_at_any_or_one_size,
    onnx_session,
    predict,
    run_ncnn,
    run_onnx,
    samples,
)
from tests.helpers.support import require
from tinynet import ops

onnx = require("onnx")

NOT_IN_NCNN = {
    "max-unpool": "max unpooling",
    "broadcast-six-axes": "more than four axes",
    "reduce-": "depends on the batch",
    "random": "random sampling",
    "window-pick": "picking from windows",
    "recurrent-states-and-mask": "a mask",
}
EXAMPLES = sorted(p.stem for p in ROOT.glob("examples/*.py") if "def build(" in p.read_text("utf-8"))


@pytest.fixture(params=["onnx", "ncnn"])
def export(request, tmp_path):
    """Exports a model, and gives a function that runs the file, and the model that loads from it."""

    def write(net):
        path = tmp_path / "model"
        write_file = type(net).export_onnx if request.param == "onnx" else export_ncnn_at_any_or_one_size
        write_file(net, path)
        run = run_onnx if request.param == "onnx" else run_ncnn
        return lambda *x: run(path, *x), getattr(tn, f"load_{request.param}")(path, "numpy")

    write.format = request.param
    return write


def assert_round_trip(export, net, *x):
    run, loaded = export(net)
    expected = predict(net, *x)
    assert_same(run(*x), expected)
    assert_same(predict(loaded, *x), expected)
    return loaded


def sequential(shape, *layers):
    return perturb_constant_weights(tn.Sequential(layers, shape, backend="numpy", seed=0))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_case_of_the_table_exports_or_is_refused(export, case, tmp_path):
    trial = Trial(case, "numpy")
    refusal = next((why for start, why in NOT_IN_NCNN.items() if case.name.startswith(start)), None)
    if refusal and export.format == "ncnn":
        with pytest.raises(ValueError, match=f"cannot export '.+': ncnn cannot express .*{refusal}"):
            export(trial.net)
    elif case.name.startswith("random"):
        x = [np.ones((3000, *shape), np.float32) for shape in case.shapes]
        run, loaded = export(trial.net)
        for results in (run(*x), predict(loaded, *x)):
            ours, theirs = predict(trial.net, *x)[0], results[0]
            np.testing.assert_allclose(
                [theirs.mean(), theirs.std(0).mean()], [ours.mean(), ours.std(0).mean()], atol=0.1
            )
    else:  # ONNX's int8 saturates at -128, and ours at -127.
        assert_round_trip(export, trial.net, *(x[:3].clip(-2.5) if "int8" in case.name else x[:3] for x in trial.x))


@pytest.mark.parametrize("seed", range(int(os.environ.get("TINYNET_EXPORT_SEEDS", 24))))
def test_random_networks_at_several_sizes(export, seed):
    net = random_network(seed)
    run, loaded = export(net)
    channels, *sizes = net.inputs[0].shape
    for more in range(4):
        x = samples(2, channels, *(size + more * axis for axis, size in enumerate(sizes, 1)), seed=seed)
        assert_same(run(x), predict(net, x))
        assert_same(predict(loaded, x), predict(net, x))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_models_export(export, name):
    net = perturb_constant_weights(importlib.import_module(name).build(backend="numpy"))
    assert_round_trip(export, net, samples(2, *net.inputs[0].shape))


def test_layers_come_back_as_layers(export):
    net = sequential(
        (2, 8, 8),
        tn.BatchNorm(name="first"),
        tn.Conv2D(4, 3, padding=1, activation="tanh", name="second"),
        tn.MaxPool2D(2),
        tn.Deconv2D(4, 2, stride=2, groups=2, activation=tn.Activation("leaky_relu", slope=0.25)),
        tn.GroupNorm(2),
        tn.PReLU(),
        tn.Flatten(),
        tn.Dense(3, activation="softmax"),
    )
    loaded = assert_round_trip(export, net, samples(2, 2, 8, 8))
    assert [type(layer) for layer in loaded.layers] == [type(layer) for layer in net.layers]
    assert [layer.name for layer in loaded.layers[:2]] == ["first", "second"]
    assert loaded.layers[3].weight_image().tobytes() == net.layers[3].weight_image().tobytes()


class SizeDependent(tn.Layer):
    def forward(self, x):
        return x * float(x.shape[1])


@pytest.mark.parametrize(
    "layer",
    [
        SizeDependent(),
        tn.Flatten(),
        tn.Deconv1D(2, 3, stride=2, padding="same", output_size=17),
        tn.AvgPool1D(3, stride=2, padding="same", count_padding=False),
        Formula(lambda x: ops.mean(ops.transpose(x, axes=(1, 0)), axis=1)),
    ],
    ids=lambda layer: layer.kind,
)
def test_size_dependent_layers_export_with_a_fixed_input_shape(layer, tmp_path):
    net = sequential((2, 8), layer)
    net.export_onnx(tmp_path / "model")
    assert onnx_session(tmp_path / "model").get_inputs()[0].shape == ["batch", 2, 8]
    assert_same(run_onnx(tmp_path / "model", samples(3, 2, 8)), predict(net, samples(3, 2, 8)))


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((2, 8), [SizeDependent(name="culprit")]),
        ((2, 8, 8), [tn.AvgPool2D(3, stride=2, padding="same", count_padding=False, name="culprit")]),
        ((2, 8), [tn.Conv1D(2, 3, stride=2, padding="same", padding_mode="reflect", name="culprit")]),
        ((2, 8, 8), [tn.Slice(step=2, axis=1, name="culprit")]),
        ((2, 8, 8), [tn.Slice(-6, axis=1, name="culprit")]),
        ((2, 8, 8), [tn.Slice(-10, axis=2, name="culprit")]),
        ((4, 8), [tn.MultiHeadAttention(2, name="culprit")]),
    ],
)
def test_ncnn_refuses_a_file_for_one_size_of_a_model_that_takes_many(shape, layers, tmp_path):
    net, stem = sequential(shape, *layers), tmp_path / "model"
    with pytest.raises(ValueError, match=r"but 'culprit' ties .* pass any_size=False"):
        net.export_ncnn(stem)
    assert not list(tmp_path.iterdir())
    net.export_ncnn(stem, any_size=False)
    x = samples(2, *shape)
    assert_same(run_ncnn(stem, x), predict(net, x))


def test_ncnn_takes_a_model_of_one_size_as_it_is(tmp_path):
    net = sequential((2, 8, 8), tn.Conv2D(2, 3, stride=2, padding="same"), tn.Flatten(), tn.Dense(3))
    net.export_ncnn(tmp_path / "model")
    assert_same(run_ncnn(tmp_path / "model", samples(2, 2, 8, 8)), predict(net, samples(2, 2, 8, 8)))


@pytest.mark.parametrize("part", [np.s_[::-1], np.s_[-1:], np.s_[:10], np.s_[1:-1], -2], ids=str)
def test_slices_that_hold_at_any_size(export, part):
    net = graph((2, 8), lambda x: x[:, part])
    run, _ = export(net)
    for x in (samples(2, 2, length) for length in (3, 8, 13)):
        assert_same(run(x), predict(net, x))


def test_onnx_export_folds_batch_norm_and_states_pads(tmp_path):
    net = sequential((3, 8, 8), tn.Conv2D(4, 3, stride=2, padding="same"), tn.BatchNorm(activation="relu"))
    net.export_onnx(tmp_path / "model", any_size=False)
    conv, relu = onnx.load(tmp_path / "model").graph.node
    assert (conv.op_type, relu.op_type) == ("Conv", "Relu")
    assert {a.name: a.ints for a in conv.attribute}["pads"] == [0, 0, 1, 1]


def test_ncnn_export_fuses_batch_norm_and_activation(tmp_path):
    sequential((3, 8, 8), tn.Conv2D(3, 3, groups=3), tn.BatchNorm(activation="relu6")).export_ncnn(tmp_path / "model")
    _, _, _, line = (tmp_path / "model.param").read_text("utf-8").splitlines()
    assert line.startswith("ConvolutionDepthWise ")
    assert " 9=3 -23310=2,0.00000000e+00,6.00000000e+00 " in line


def test_batch_norm_with_a_large_mean_keeps_its_precision(export):
    net = sequential((2, 5), tn.BatchNorm())
    net.layers[0].running_mean, net.layers[0].running_var = [1e4, -1e4], [0.01, 0.01]
    assert_round_trip(export, net, samples(3, 2, 5) * 0.1 + np.float32([[1e4], [-1e4]]))


def test_outputs_that_are_inputs_or_repeat(export):
    a, b = tn.Input(3), tn.Input(4)
    y = tn.Dense(2)(a)
    assert_round_trip(export, tn.Graph([a, b], [y, a, y, b], backend="numpy"), samples(2, 3), samples(2, 4))


@pytest.mark.parametrize("axis", range(3))
def test_reductions_and_powers_of_zero(export, axis):
    def function(x):
        return (
            ops.sum(x, axis=axis),
            ops.max(x, axis=axis),
            x - ops.mean(x, axis=axis, keepdims=True),
            ops.relu(x) ** 1.5,
        )

    assert_round_trip(export, graph((8, 3, 4), function), samples(2, 8, 3, 4))


def graph(shape, function):
    x = tn.Input(shape)
    return tn.Graph(x, function(x), backend="numpy", seed=0)


def test_ncnn_refuses_a_choice_that_may_be_nan(tmp_path):
    with pytest.raises(ValueError, match="may be infinite or NaN"):
        graph(3, lambda x: ops.where(x, ops.log(x), 0.0)).export_ncnn(tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("per_channel", [True, False])
def test_int8_models_round_trip(export, per_channel):
    layers = [tn.Conv2D(8, 3, stride=2, padding="same"), tn.BatchNorm(activation="relu"), tn.Conv2D(8, 3, groups=8)]
    layers += [tn.Conv2D(6, 1, groups=2, activation="tanh")]
    if export.format == "onnx":
        layers += [tn.Deconv2D(6, 2, groups=6), tn.Deconv2D(4, 2, groups=2), tn.Deconv2D(5, 2, stride=2)]
    x = samples(16, 3, 10, 10)
    net = sequential((3, 10, 10), *layers, tn.GlobalAvgPool2D(), tn.Dense(7))
    net.layers[0].weight = net.layers[0].weight * (np.arange(8) > 0).reshape(-1, 1, 1, 1)  # a dead channel
    small = net.quantize(x, per_channel=per_channel, tolerance=None)
    run, loaded = export(small)
    assert_same(run(x), predict(small, x), len(layers) / 127)  # rounding differs by up to a step a layer
    assert_same(predict(loaded, x), predict(small, x))
    with pytest.raises((ValueError, RuntimeError), match="int8"):
        loaded.fit(x, np.zeros((16, 7)), loss="mse", progress=False)
    assert loaded.summary().count("int8") == small.summary().count("int8") > 3


NAMES = ["a b", 'say "hi"', "two\nlines 0=1", "input", "output", "%20", "é\0\ud800", "x" * 1000, "a_b", "a b"]


def test_special_characters_in_layer_names_survive(export):
    net = sequential(3, *(tn.Dense(3, name=name, weight_init="normal") for name in NAMES))
    names = [layer.name for layer in assert_round_trip(export, net, samples(2, 3)).layers]
    assert names[:3] + names[5:6] == NAMES[:3] + NAMES[5:6]
    assert len(set(names)) == len(NAMES)


def test_a_failed_write_leaves_the_earlier_files(export, tmp_path, monkeypatch):
    export(sequential(3, tn.Dense(2)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        export(sequential(3, tn.Dense(5)))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_manual_lists_every_importable_operator():
    from tinynet.interop.ncnn import import_layers
    from tinynet.interop.ncnn import importer as ncnn_importer
    from tinynet.interop.onnx import importer

    words = set(
        re.findall(
            r"\w+", "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("export.md", "onnx-import.md"))
        )
    )
    operators = {kind.removeprefix("ai.onnx.ml.") for kind in importer.RULES}
    assert not {*operators, *ncnn_importer.RULES} - {*import_layers.CONVOLUTIONS, *import_layers.POOLINGS} - words
