"""Imported resizing, powers, remainders and norms give what ONNX Runtime and ncnn give, also at the edges."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.ncnn_files import write_ncnn
from tests.helpers.onnx_files import model, node, onnx, written
from tests.helpers.runtimes import assert_same, run_ncnn, run_onnx, samples

SCALES = [1, 2, 3, 41, 0.3, 0.5, 0.6, 0.7, 0.8, 1.05, 1.2, 1.5, 1 / 3, 2 / 3, 4 / 3]
TRANSFORMATIONS = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
MODES = [{"nearest_mode": name} for name in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")]
MODES += [{"mode": mode, "antialias": antialias} for mode in ("linear", "cubic") for antialias in (0, 1)]


def write_with_shapes(proto, folder):
    """The file of a model, with the output shape that ONNX's checker asks for."""
    return written(onnx.shape_inference.infer_shapes(proto), folder)


def write_resize(folder, shape, target, opset=19, **settings):
    """Write a model of one Resize. `target` is a list of output sizes or an array of scales."""
    inputs = ["x", "t"] if opset < 11 else ["x", "", "", "t"] if isinstance(target, list) else ["x", "", "t"]
    return write_with_shapes(
        model(shape, onnx.helper.make_node("Resize", inputs, ["y"], **settings), opset=opset, t=target), folder
    )


def assert_agrees(path, x):
    assert_same([tn.load_onnx(path, "numpy").predict(x)], run_onnx(path, x), 2e-5)


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_onnx_resize_matches_the_runtime(transformation, tmp_path):
    rng = np.random.default_rng(TRANSFORMATIONS.index(transformation))
    for settings, by_size in itertools.product(MODES, (False, False, True)):
        x = samples(1, 1, *map(int, rng.integers(4, 31, 2)))
        target = [1, 1, *map(int, rng.integers(1, 40, 2))] if by_size else np.float32([1, 1, *rng.choice(SCALES, 2)])
        assert_agrees(
            write_resize(tmp_path, x.shape, target, coordinate_transformation_mode=transformation, **settings), x
        )


@pytest.mark.parametrize("scales", [(1.2, 0.8), (1 / 3, 4 / 3), (0.6, 2 / 3), (1.01, 1.02)])
@pytest.mark.parametrize("opset", [10, 19])
def test_nearest_resize_as_pytorch_exports_it(scales, opset, tmp_path):
    settings = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"} if opset > 10 else {}
    x = samples(1, 1, 30, 30)
    assert_agrees(write_resize(tmp_path, x.shape, np.float32([1, 1, *scales]), opset, **settings), x)


def test_antialiasing_leaves_an_axis_that_keeps_its_size(tmp_path):
    x = samples(1, 1, 6, 9)
    assert_agrees(write_resize(tmp_path, x.shape, np.float32([1, 1, 1.1, 0.5]), mode="linear", antialias=1), x)


def test_a_resize_that_equals_upsampling_only_at_size_one_is_right_at_other_sizes(tmp_path):
    path, x = write_resize(tmp_path, ("n", 1, "w"), np.float32([1, 1, 2]), nearest_mode="ceil"), samples(1, 1, 4)
    assert_same([tn.load_onnx(path, "numpy", input_shape=(1, 1)).predict(x)], run_onnx(path, x))


@pytest.mark.parametrize("mode", ["0=1", "0=2", "0=2 6=1"])
@pytest.mark.parametrize("shape", [(3, 7, 9), (4, 30)])
def test_ncnn_interp_matches_the_runtime(mode, shape, tmp_path):
    x = samples(1, *shape)
    targets = [f"1={a:e} 2={b:e}" for a, b in zip(np.roll(SCALES, 4), SCALES, strict=True)]
    for target in [*targets, "1=1.05 2=1.02", "3=5 4=13", "3=21 4=369", "1=1.5 2=0.7 3=4", "1=1.5 2=0.7 4=20"]:
        stem = write_ncnn(tmp_path, f"Interp i 1 1 x y {mode} {target}")
        assert_same([tn.load_ncnn(stem, "numpy", input_shape=shape).predict(x)], run_ncnn(stem, x), 2e-5)


def write_binary_operator(folder, kind, width, **settings):
    """Write a model that applies an operator to the two rows of each sample."""
    nodes = node("Split", "x", "a b", axis=1), node(kind, "a b", "y", **settings)
    return write_with_shapes(model(("n", 2, width), *nodes), folder)


@pytest.mark.parametrize("backend", ["numpy", "auto"])  # a software Vulkan device takes long to compile it
def test_float_mod_is_exact(backend, tmp_path):
    a, b = samples(2, 64) * np.float32(10.0 ** np.random.default_rng(0).integers(-3, 12, (2, 64)))
    a[:6], b[:6] = [1, 6, -0.9, 1e8, 3e30, 0], [0.1, -0.2, 0.3, 3, 7, 5]
    x = np.stack([a, b])[None]
    path = write_binary_operator(tmp_path, "Mod", 64, fmod=1)
    assert_array_equal(tn.load_onnx(path, backend).predict(x), run_onnx(path, x)[0])


@pytest.mark.parametrize("divisor", [0.1, -3, 0.25])
def test_mod_by_a_constant(divisor, tmp_path):
    x = np.float32([[1, -1, 0.3, 6, -7.5, 1e9, -1e-9]])
    for fmod, function in enumerate((np.mod, np.fmod)):
        path = written(model(x.shape, node("Mod", "x b", "y", fmod=fmod), b=np.float32(divisor)), tmp_path)
        assert_array_equal(tn.load_onnx(path, "numpy").predict(x), function(x, np.float32(divisor)))


def test_pow(backend, tmp_path):
    x = np.float32([[[-2, -2, -0.5, -3, 0, 0, 0, 2.5, -1], [3, -2, 5, 0, 0, 2, 0.5, -1.5, 1001]]])
    path = write_binary_operator(tmp_path, "Pow", 9)
    assert_allclose(tn.load_onnx(path, backend).predict(x), run_onnx(path, x)[0], rtol=1e-5)


@pytest.mark.parametrize(("kind", "a", "b"), [("Pow", -2, 0.5), ("Pow", -8, 1.5), ("Pow", 0, -1), ("Mod", 1, 0)])
def test_nan_and_infinity_match_the_runtime(kind, a, b, tmp_path):
    x, path = np.float32([[[a], [b]]]), write_binary_operator(tmp_path, kind, 1, **{"fmod": 1} if kind == "Mod" else {})
    assert not np.isfinite(run_onnx(path, x)[0]).any()
    assert_array_equal(tn.load_onnx(path, "numpy").predict(x), run_onnx(path, x)[0])


def test_pow_and_mod_have_gradients(tmp_path):
    x = np.array([[[2.3, 7.1, 0.4], [1.5, -2.2, 0.9]]])
    for kind, settings in [("Pow", {}), ("Mod", {"fmod": 1})]:
        assert tn.gradient_check(tn.load_onnx(write_binary_operator(tmp_path, kind, 3, **settings), "numpy"), x) < 1e-5


def test_ncnn_pow_of_a_negative_base(tmp_path):
    stem = write_ncnn(tmp_path, "Slice s 1 2 x a b -23300=2,1,1; BinaryOp p 2 1 a b y 0=6")
    x = np.float32([[[-2, -3, 0], [3, 2, 0]]])
    assert_allclose(tn.load_ncnn(stem, "numpy", input_shape=(2, 3)).predict(x), run_ncnn(stem, x)[0], rtol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        node("BatchNormalization", "x s b m v", "y", epsilon=0.0),
        node("InstanceNormalization", "x s b", "y", epsilon=0.0),
        node("GroupNormalization", "x s b", "y", epsilon=0.0, num_groups=2),
        node("LayerNormalization", "x s b", "y", epsilon=0.0),
    ],
    ids=lambda layer: layer.op_type,
)
def test_an_epsilon_of_zero(layer, tmp_path):
    x = samples(2, 4, 3, 4) * 1e-6  # so small that a usual epsilon in its place would show
    constants = {"s": (4,), "b": (4,), "m": np.zeros(4, "f"), "v": np.full(4, 1e-12, "f")}
    proto = model(x.shape, layer, opset=21, **constants)
    proto.graph.output[0].type.CopyFrom(proto.graph.input[0].type)
    assert_agrees(written(proto, tmp_path), x)


@pytest.mark.parametrize(
    "line",
    [
        "InstanceNorm n 1 1 x y 1=0.0 2=0",
        "GroupNorm n 1 1 x y 0=2 1=4 2=0.0 3=0",
        "LayerNorm n 1 1 x y 0=5 1=0.0 2=0",
        "LRN n 1 1 x y 4=0.0",
    ],
)
def test_an_ncnn_eps_of_zero(line, tmp_path):
    stem, x = write_ncnn(tmp_path, line), samples(1, 4, 3, 5) * 1e-6
    assert_same([tn.load_ncnn(stem, "numpy", input_shape=(4, 3, 5)).predict(x)], run_ncnn(stem, x))


def test_ncnn_batch_norm_with_tiny_variances(tmp_path):
    stem, x = write_ncnn(tmp_path, "BatchNorm n 1 1 x y 0=2"), samples(1, 2, 3)
    (tmp_path / "m.bin").write_bytes(np.float32([[1, 1], [0, 0], [0, 1e-12], [0, 0]]).tobytes())
    assert_allclose(tn.load_ncnn(stem, "numpy", input_shape=(2, 3)).predict(x), run_ncnn(stem, x)[0], rtol=1e-3)


def test_weights_that_nodes_share_stay_tied(tmp_path):
    nodes = node("Gemm", "x w b", "h"), node("Tanh", "h", "t"), node("Gemm", "t w b", "u"), node("Gemm", "u v b", "y")
    tn.load_onnx(written(model(("n", 3), *nodes, w=(3, 3), v=(3, 3), b=(3,)), tmp_path)).save(tmp_path / "saved")
    net, x = tn.load(tmp_path / "saved", "numpy"), samples(8, 3)
    first, second, third = net.layers
    before = first.weight
    net.fit(x, x, loss="mse", optimizer=tn.SGD(0.1), progress=False)
    assert not np.array_equal(first.weight, before)
    assert_array_equal(first.weight, second.weight)
    assert_array_equal(first.bias, second.bias)
    assert not np.array_equal(first.bias, third.bias)
