"""Model files are raced in every runtime on the same function."""

import importlib

import numpy as np
import pytest

import tinynet as tn
from benchmarks.files.spec import ModelFile
from benchmarks.task import Task
from tests.helpers.support import require


@pytest.mark.parametrize("framework", ["onnxruntime", "ncnn"])
@pytest.mark.parametrize("name", ["net.onnx", "net.param@2x6x5"])
def test_peers_run_both_formats(tmp_path, framework, name):
    require(framework)
    net = tn.Sequential([tn.Conv2D(3, 3, padding="same", activation="relu")], (2, 6, 5), seed=0)
    net.export_onnx(tmp_path / "net.onnx", any_size=False)
    net.export_ncnn(tmp_path / "net")
    model = ModelFile.parse(f"{tmp_path}/{name}")
    x, y = model.data(1)
    run = importlib.import_module(f"benchmarks.files.with_{framework}").build(model, Task(False, 1, 1, 1, "auto"), x, y)
    np.testing.assert_allclose(run(1)[0], net.predict(x), atol=1e-5)
    assert model.flops(False) == 2 * 3 * 2 * 9 * 30


@pytest.mark.parametrize("name", ["net.bin", "net.onnx@3,4"])
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match=r"expected FILE\.onnx or FILE\.param"):
        ModelFile.parse(name)
