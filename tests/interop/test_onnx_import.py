"""Models that other tools wrote load, match and train."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.onnx_files import model, node, onnx, written
from tests.helpers.paths import DATA
from tests.helpers.runtimes import assert_same, predict, run_onnx, samples
from tests.helpers.support import require
from tinynet.ops.movement import transpose


def load_and_compare(proto, folder, x, **options):
    path = written(onnx.shape_inference.infer_shapes(proto), folder)
    net = tn.load_onnx(path, "numpy", **options)
    assert_same(predict(net, x), run_onnx(path, x))
    return net


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["UNet", "Classifier", "Assorted"])
def test_pytorch_exports_match_and_fine_tune(name, dynamo, tmp_path):
    torch, models = require("torch"), importlib.import_module("tests.helpers.torch_models")
    original = models.trained_looking(getattr(models, name))
    x = samples(8, *original.shape)
    free = {} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(original, (torch.tensor(x[:1]),), tmp_path / "model.onnx", dynamo=dynamo, verbose=False, **free)
    net = tn.load_onnx(tmp_path / "model.onnx")
    before = net.predict(x)
    assert_same([before], [original(torch.tensor(x)).detach().numpy()])

    convs = [layer for layer in net.layers if isinstance(layer, tn.Conv2D | tn.Deconv2D)]
    assert len(convs) == sum(isinstance(m, torch.nn.Conv2d | torch.nn.ConvTranspose2d) for m in original.modules())
    images = [layer.weight_image().tobytes() for layer in convs]
    target = np.flip(before, 1)
    net.fit(x, target, loss="mse", optimizer=tn.Adam(0.01), epochs=40, progress=False)
    assert np.square(net.predict(x) - target).mean() < 0.5 * np.square(before - target).mean()
    assert all(layer.weight_image().tobytes() != image for layer, image in zip(convs, images, strict=True))
    net.save(tmp_path / "tuned")
    np.testing.assert_array_equal(tn.load(tmp_path / "tuned").predict(x), net.predict(x))


@pytest.mark.parametrize("name", ["classifier", "unet", "unet_any_size", "signal", "norms"])
def test_keras_exports_match_and_fine_tune(name):
    """Keras 3.16 wrote the files, through tf2onnx 1.17, and gave the outputs."""
    folder = DATA / "keras"
    with np.load(folder / "outputs.npz") as arrays:
        x, y = arrays[f"{name}.x"], arrays[f"{name}.y"]
    net = tn.load_onnx(folder / f"{name}.onnx", input_shape=x.shape[1:] if "any_size" in name else None)
    assert_same(predict(net, x), [y])
    losses = net.fit(x, y / 2, loss="mse", optimizer=tn.Adam(1e-3), epochs=5, progress=False)["loss"]
    assert losses[-1] < losses[0]


def channels_last(kind, inputs, output, **attributes):
    """As converters from Keras write a layer."""
    first, *rest = inputs.split()
    return (
        node("Transpose", first, f"{output}_in", perm=[0, 3, 1, 2]),
        node(kind, " ".join([f"{output}_in", *rest]), f"{output}_out", **attributes),
        node("Transpose", f"{output}_out", output, perm=[0, 2, 3, 1]),
    )


def test_a_keras_classifier_is_transposed_once(tmp_path):
    proto = model(
        ["n", 9, 9, 3],
        *channels_last("Conv", "x w1", "a", strides=[2, 2], auto_pad="SAME_UPPER"),
        node("Add", "a b1", "b"),
        node("Relu", "b", "c"),
        node("Mul", "c gain", "d"),
        node("Add", "d shift", "e"),
        node("Pad", "e pads", "f"),
        *channels_last("Conv", "f w2", "g", group=4),
        node("Add", "g e", "h"),
        node("Concat", "h c", "i", axis=-1),
        *channels_last("MaxPool", "i", "j", kernel_shape=[2, 2]),
        node("PRelu", "j slopes", "k"),
        node("ReduceMean", "k", "l", axes=[1, 2], keepdims=0),
        node("MatMul", "l w3", "m"),
        node("Add", "m b3", "o"),
        node("Softmax", "o", "y"),
        **{"w1": (4, 3, 3, 3), "b1": (1, 1, 1, 4), "gain": (4,), "shift": (4,), "w2": (4, 1, 3, 3), "slopes": (8,)},
        **{"w3": (8, 5), "b3": (5,), "pads": [0, 1, 1, 0, 0, 1, 1, 0]},
    )
    net = load_and_compare(proto, tmp_path, samples(3, 9, 9, 3))
    assert sum(step.op is transpose for step in net.network.nodes) == 1
    kinds = ["conv", "scaleshift", "conv", "add", "concat", "maxpool", "prelu", "globalavgpool", "dense"]
    assert [layer.kind for layer in net.layers] == kinds
    assert (net.layers[0].activation, net.layers[0].bias.shape, net.layers[-1].activation.function) == (
        "relu",
        (4,),
        "softmax",
    )


def test_keras_shape_arithmetic_and_grey_images(tmp_path):
    proto = model(
        ["n", 6, 6, 1],
        node("Reshape", "x planar", "a"),
        node("ConvTranspose", "a w", "b", strides=[2, 2], auto_pad="SAME_UPPER"),
        node("Transpose", "b", "c", perm=[0, 2, 3, 1]),
        node("MatMul", "c mix", "d"),
        node("Shape", "d", "s"),
        node("Cast", "s", "s32", to=6),
        node("Slice", "s32 zero one", "n32"),
        node("Cast", "n32", "n", to=7),
        node("Concat", "n rest", "flat", axis=0),
        node("Reshape", "d flat", "y"),
        **{"planar": [-1, 1, 6, 6], "w": (1, 2, 3, 3), "mix": (2, 3), "zero": [0], "one": [1], "rest": [-1]},
    )
    net = load_and_compare(proto, tmp_path, samples(3, 6, 6, 1))
    assert [layer.kind for layer in net.layers] == ["deconv", "conv", "flatten"]


@pytest.mark.parametrize("transformation", ["half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scales", [[1, 1, 2, 3], [1, 1, 0.6, 1.5]])
def test_resizing_matches_and_has_no_weights(mode, transformation, scales, tmp_path):
    resize = onnx.helper.make_node(
        "Resize", ["x", "", "s"], ["y"], mode=mode, coordinate_transformation_mode=transformation
    )
    net = load_and_compare(model(["n", 2, 5, 6], resize, s=np.float32(scales)), tmp_path, samples(2, 2, 5, 6))
    assert not any(layer.variables for layer in net.layers)


def test_ceil_mode_pooling_takes_any_input_size(tmp_path):
    pool = node("MaxPool", "x", "y", kernel_shape=[3], strides=[2], ceil_mode=1)
    for length in (9, 10):
        load_and_compare(model(["n", 2, "length"], pool), tmp_path, samples(2, 2, length))


def test_a_size_independent_model_loads_without_input_shape(tmp_path):
    proto = model(["n", 2, "h", "w"], node("Conv", "x w", "y", auto_pad="SAME_LOWER", strides=[2, 2]), w=(3, 2, 3, 2))
    load_and_compare(proto, tmp_path, samples(2, 2, 7, 10))
    with pytest.raises(ValueError, match=r"input_shape is \(3, 7, 7\), but a sample of 'x' has \(2, None, None\)"):
        tn.load_onnx(tmp_path / "model.onnx", input_shape=(3, 7, 7))


def test_batch_norm_keeps_its_momentum(tmp_path):
    proto = model(
        ["n", 3],
        node("BatchNormalization", "x s b m v", "y", momentum=0.99),
        s=(3,),
        b=(3,),
        m=(3,),
        v=np.float32([1, 2, 3]),
    )
    assert load_and_compare(proto, tmp_path, samples(2, 3)).layers[0].momentum == 0.01


@pytest.mark.parametrize("signed", [False, True])
def test_models_quantized_by_onnx_runtime_match(signed, tmp_path):
    tool, x = require("onnxruntime.quantization"), samples(16, 2, 6, 6)
    layers = [tn.Conv2D(4, 3, activation="relu"), tn.MaxPool2D(2), tn.Flatten(), tn.Dense(3)]
    tn.Sequential(layers, x.shape[1:], seed=0).export_onnx(tmp_path / "float.onnx")
    feeds, kind = iter([{"input": x}]), tool.QuantType.QInt8 if signed else tool.QuantType.QUInt8
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    options = {"per_channel": True, "activation_type": kind, "extra_options": {"ActivationSymmetric": signed}}
    tool.quantize_static(tmp_path / "float.onnx", tmp_path / "int8.onnx", reader, **options)
    expected = run_onnx(tmp_path / "int8.onnx", x, signed_weights=True)
    assert_same(predict(tn.load_onnx(tmp_path / "int8.onnx"), x), expected, 2 / 127)


def test_unsupported_operators_are_named_together(tmp_path):
    nodes = (
        node("Det", "x", "a"),
        node("Relu", "a", "b"),
        node("Relu", "b", "c", domain="their"),
        node("Unique", "c", "y"),
    )
    with pytest.raises(ValueError, match=r"these operators: 'Det', 'Unique', 'their\.Relu'$"):
        tn.load_onnx(written(model(["n", 3], *nodes), tmp_path))


@pytest.mark.parametrize(
    "nodes",
    [
        [node("Softmax", "x", "y", axis=0)],
        [node("Transpose", "x", "y")],
        [node("Reshape", "x row", "y")],
        [node("Reshape", "x column", "a"), node("Relu", "a", "y")],
        [node("Unsqueeze", "x zero", "y")],
        [node("Unsqueeze", "x zero", "a"), node("Reshape", "a same", "y")],
        [node("Concat", "x x", "y", axis=0)],
        [node("Slice", "x zero one", "y")],
        [node("MatMul", "x x", "y")],
        [node("ReduceMax", "x", "a", axes=[1], keepdims=0), node("Add", "x a", "y")],
        [node("Shape", "x", "s", end=1), node("Cast", "s", "n", to=1), node("Div", "x n", "y")],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_mixing_samples_is_refused(nodes, tmp_path):
    with pytest.raises(ValueError, match=r"batch axis.*batch_axis=False"):
        tn.load_onnx(
            written(model(["n", 3], *nodes, row=[1, -1], same=[0, -1], column=[-1, 1], zero=[0], one=[1]), tmp_path)
        )
