"""The `tinynet` command."""

import importlib
import sys
import tomllib

import numpy as np
import pytest
from PIL import Image

import tinynet as tn
from tests.helpers.paths import ROOT
from tests.helpers.support import require
from tests.helpers.tiny_dnn_files import ENCODINGS, NETWORKS
from tinynet.cli.main import main

X = np.random.default_rng(0).random((8, 1, 6, 6), np.float32)


@pytest.fixture
def net(tmp_path, monkeypatch):
    """A model, saved as m.safetensors in the working folder, beside samples in x.npy."""
    monkeypatch.chdir(tmp_path)
    layers = [tn.Conv2D(4, 3, activation="relu", name="../a/b"), tn.GlobalAvgPool2D(), tn.Dense(2, name="head")]
    net = tn.Sequential(layers, (1, 6, 6), seed=0)
    net.save("m.safetensors")
    np.save("x.npy", X)
    return net


@pytest.fixture
def command(capsys):
    """Runs a command line, and returns its status and what it printed on each stream."""

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_installed_script_is_main():
    module, name = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]["tinynet"].split(
        ":"
    )
    assert getattr(importlib.import_module(module), name) is main


def test_devices_is_the_default(command):
    status, printed, _ = command("devices")
    assert (status, printed) == command("")[:2]
    assert "numpy: available" in printed


@pytest.mark.parametrize("name", ["", "devices", "info", "convert", "quantize", "benchmark", "weights"])
def test_help(command, name):
    status, printed, _ = command(f"{name} --help")
    assert status == 0
    assert printed.startswith(f"usage: tinynet {name}")


def test_convert_through_every_format(net, command, tmp_path):
    require("onnx")
    for line in ["m.safetensors a.onnx", "a.onnx b.param --input-shape 1,6,6", "b.bin c.safetensors"]:
        assert command(f"convert {line}")[0] == 0
    np.testing.assert_allclose(tn.load("c.safetensors").predict(X), net.predict(X), atol=1e-6)
    status, printed, _ = command("convert m.safetensors k.c --input-shape 1x9x8 --int8-input 0.5 --self-test --name kw")
    assert (status, "bytes of RAM" in printed, (tmp_path / "k_test.c").exists()) == (0, True, True)
    assert "KW_INPUT_SHAPE {1, 9, 8}" in (tmp_path / "k.h").read_text("utf-8")


@pytest.mark.parametrize("scalar", ["scalar", "()"])
def test_the_shape_of_a_scalar_input(net, command, scalar):
    require("onnx")
    image, gain = tn.Input((1, 6, 6)), tn.Input(())
    tn.Graph([image, gain], image * gain).export_onnx("gain.onnx")
    assert command("convert gain.onnx gain.safetensors")[0] == 0
    for name in ("gain.onnx", "gain.safetensors"):
        status, printed, _ = command(f"info {name} --input-shape 1,9,8 --input-shape {scalar}")
        assert (status, "inputs: (1, 9, 8), ()" in printed) == (0, True)


def test_an_ncnn_file_for_one_size_must_be_asked_for(net, command):
    tn.Sequential([tn.Slice(step=2, axis=1)], (1, 6, 6)).save("step.safetensors")
    assert "pass --fixed-size" in command("convert step.safetensors step.param")[2]
    assert command("convert step.safetensors step.param --fixed-size")[0] == 0


@pytest.mark.parametrize("encoding", ["json", "binary", "portable"])
def test_a_tiny_dnn_network_with_text_weights(net, command, tmp_path, encoding):
    network = NETWORKS["classifier"]
    (tmp_path / "whole").write_bytes(ENCODINGS[encoding](network.content()))
    (tmp_path / "bare.bin").write_bytes(ENCODINGS[encoding](network.content(weights=False)))
    (tmp_path / "w.txt").write_text(network.text_weights())
    assert command("info whole")[1].startswith("format: tiny-dnn\ninputs: (2, 6, 9)\noutputs: (4,)\n")
    assert "pass --weights FILE" in command("info bare.bin")[2]
    assert "would replace bare.bin" in command("convert bare.bin bare.param --weights w.txt")[2]
    assert command("convert bare.bin out.safetensors --weights w.txt")[0] == 0
    x = network.inputs()[0].reshape(-1, 2, 6, 9)
    np.testing.assert_array_equal(tn.load("out.safetensors").predict(x), tn.load_tiny_dnn("whole").predict(x))


def test_quantize_from_an_array_or_from_images(net, command, tmp_path):
    status, printed, _ = command("quantize m.safetensors q.safetensors --samples x.npy --tolerance none --skip head")
    assert (status, "../a/b" in printed) == (0, True)
    expected = net.quantize(X, tolerance=None, skip=["head"]).predict(X)
    np.testing.assert_array_equal(tn.load("q.safetensors").predict(X), expected)
    (tmp_path / "images").mkdir()
    for number, image in enumerate(X):
        tn.pictures.to_image(image).resize((12, 12)).save(f"images/{number}.png")
    assert command("quantize m.safetensors q.c --samples images --tolerance none --int8-input auto")[0] == 0
    assert "const int8_t *input" in (tmp_path / "q.h").read_text("utf-8")


def test_benchmark(net, command):
    status, printed, _ = command("benchmark m.safetensors --backend numpy --batch-size 1 --batch-size 3 --seconds 1e-3")
    assert status == 0
    assert [line.split(":")[0] for line in printed.splitlines()] == ["numpy; threads", "batch 1", "batch 3"]


def test_weight_images_stay_in_their_folder(net, command, tmp_path):
    assert command("weights m.safetensors out --zoom 2")[0] == 0
    assert sorted(path.name for path in tmp_path.rglob("out/*.png")) == ["1__a_b.png", "2_head.png"]
    with Image.open("out/2_head.png") as image:
        np.testing.assert_array_equal(image, net.layers[2].weight_image(zoom=2))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "invalid choice"),
        ("info", "required: model"),
        ("info gone.onnx", "gone.onnx: " + ("" if sys.platform == "win32" else "No such file")),
        ("info .", "a folder"),
        ("info x.npy", "is not a model of"),
        ("info m.safetensors --input-shape 3,a", "whole number above 0"),
        ("info m.safetensors --input-shape 3,6,6", "cannot take (3, 6, 6)"),
        ("convert m.safetensors m.tflite", "names no format"),
        ("convert m.safetensors m.safetensors", "would replace"),
        ("convert m.safetensors no/m.c", "folder does not exist"),
        ("convert m.safetensors m.onnx --self-test", "only for an output that ends in .c"),
        ("quantize m.safetensors q.c --samples m.safetensors", "neither a .npy file"),
        ("quantize m.safetensors q.c --samples x.npy --samples x.npy", "once for each"),
        ("benchmark m.safetensors --backend abacus", "abacus"),
        ("benchmark m.safetensors --seconds nan", "above 0"),
        ("weights m.safetensors out --layer tail", "no layer 'tail'"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(net, command, tmp_path, line, message):
    if ".onnx" in line:
        require("onnx")
    status, _, complaint = command(line)
    assert status != 0
    assert (complaint.startswith("tinynet: error: "), complaint.count("\n")) == (True, 1)
    assert message in complaint
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.safetensors", "x.npy"]


def test_export_options(net, command):
    onnx = require("onnx")
    assert command("convert m.safetensors m.onnx --float16 --opset 11 --input-name x --fixed-size")[0] == 0
    model = onnx.load("m.onnx")
    assert (model.opset_import[0].version, model.graph.input[0].name) == (11, "x")
    assert model.graph.input[0].type.tensor_type.shape.dim[2].dim_value == 6
    assert onnx.TensorProto.FLOAT16 in {array.data_type for array in model.graph.initializer}
    assert "named: 'x'" in command("info m.onnx")[1]
    assert "--opset is only for an output that ends in .onnx" in command("convert m.onnx m.param --opset 13")[2]


def test_int8_weights_are_drawn_like_float32_ones(net, command, tmp_path):
    net.quantize(X, per_channel=False, tolerance=None).save("small.safetensors")
    assert command("weights small.safetensors small")[0] == command("weights m.safetensors float")[0] == 0
    for small, plain in zip(*(sorted((tmp_path / name).iterdir()) for name in ("small", "float")), strict=True):
        np.testing.assert_allclose(np.array(Image.open(small), int), np.array(Image.open(plain), int), atol=2)


def test_benchmark_of_a_model_that_takes_ids(net, command):
    tn.Sequential([tn.Embedding(5, 2)], 3).save("tokens.safetensors")
    assert "samples/s" in command("benchmark tokens.safetensors --seconds 0.001")[1]


def test_an_onnx_file_can_be_cut(net, command):
    net.export_onnx("m.onnx")
    assert command("convert m.onnx cut.safetensors --until ../a/b --per-sample")[0] == 0
    assert tn.load("cut.safetensors").predict(X).shape == (8, 4, 4, 4)
    assert "only for an ONNX" in command("info m.safetensors --until head")[2]
