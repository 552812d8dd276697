"""3-D layers with the other features. The case table compares their values and gradients with PyTorch's."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.runtimes import assert_same, run_ncnn, run_onnx, samples
from tests.inference.test_tiled_inference import tiled_and_whole
from tinynet.ir.geometry import Axis, Geometry


def volume_net():
    layers = [
        tn.Conv3D(4, 3, padding="same", padding_mode="reflect"),
        tn.BatchNorm(activation="relu"),
        tn.MaxPool3D(2, ceil_mode=True),
        tn.Deconv3D(2, 2, stride=2, table=[[1, 0], [1, 1], [0, 1], [1, 0]]),
        tn.AvgPool3D((1, 2, 2)),
    ]
    return tn.Sequential(layers, (2, 4, 5, 6), seed=0)


def test_files_onnx_and_int8(tmp_path):
    net, x = volume_net(), samples(2, 2, 5, 4, 7)
    net.save(tmp_path / "net")
    net.export_onnx(tmp_path / "net.onnx")
    imported = tn.load_onnx(tmp_path / "net.onnx")
    assert [type(layer) for layer in imported.layers] == [tn.Conv3D, tn.MaxPool3D, tn.Deconv3D, tn.AvgPool3D]
    results = [tn.load(tmp_path / "net").predict(x), *run_onnx(tmp_path / "net.onnx", x), imported.predict(x)]
    assert_same(results, [net.predict(x)] * 3)
    assert_same([net.quantize(x, tolerance=None).predict(x)], [net.predict(x)], 0.05)


@pytest.mark.parametrize("layer", [tn.Conv3D(1, 2), tn.MaxPool3D(2), lambda x: tn.ops.upsample(x, scale=2)])
def test_volumes_export_to_ncnn(layer, tmp_path):
    x, values = tn.Input((1, 4, 4, 4)), samples(1, 1, 4, 5, 6)
    net = tn.Graph(x, layer(x), backend="numpy")
    net.export_ncnn(tmp_path / "net")
    assert_same(run_ncnn(tmp_path / "net", values), [net.predict(values)])


def test_large_volumes_are_tiled():
    tiled, whole, was_tiled = tiled_and_whole(volume_net(), samples(1, 2, 21, 20, 19))
    assert was_tiled
    assert_same([tiled], [whole], 1e-5)


def test_a_weight_image_has_a_kernels_planes_one_below_the_other():
    conv = tn.Conv3D(2, (2, 1, 3), table=[[1, 0]])
    tn.Sequential([conv], (1, 2, 2, 3))
    conv.weight = np.arange(12).reshape(2, 1, 2, 1, 3)
    pixels = np.asarray(conv.weight_image())
    assert pixels[1:-1, 1:-1].tolist() == [[0, 51, 102, 255, 255, 255, 255], [153, 204, 255, 255, 255, 255, 255]]


def test_a_third_axis_is_not_dropped():
    with pytest.raises(ValueError, match="3 axes"):
        _ = Geometry((Axis(2, 2),) * 3, 1, 1).plane
