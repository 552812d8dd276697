"""The Vulkan kernels in forms that the software device would not choose, and under limits that it does not have."""

import dataclasses
import functools
import re
import shutil
import subprocess
import sys
from random import Random

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.parity import Case, Formula, check_backend
from tests.helpers.paths import ROOT
from tests.helpers.support import unavailable
from tinynet.backends.vulkan import expression, grouping, lowering, tiling
from tinynet.backends.vulkan.pipelines import Pipelines


def random_layer(rng):
    if rng.random() < 0.15:
        return (rng.choice([7, 24, 300]),), tn.Dense(rng.choice([3, 8, 12]), activation="tanh")
    rank, groups = rng.choice([1, 2, 2]), rng.choice([1, 1, 1, 2, 3])
    inputs, outputs = (groups * rng.choice([1, 3, 4, 4, 6, 7, 8]) for _ in range(2))
    kind = rng.choice([(tn.Conv1D, tn.Conv2D), (tn.Deconv1D, tn.Deconv2D)])[rank - 1]
    kernel, stride, dilation = rng.choice([1, 2, 3, 4, 4, 5]), rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 1, 1, 2])
    padding = rng.choice(["same", "same", kernel // 2 * dilation])
    layer = kind(outputs, kernel, stride=stride, dilation=dilation, groups=groups, padding=padding, activation="tanh")
    return (inputs, *(rng.choice([4, 5, 8, 8, 12]) for _ in range(rank))), layer


@pytest.mark.parametrize("seed", range(16))
def test_any_tiling_gives_the_same_sums(gpu, monkeypatch, seed):
    rng, limits = Random(seed), dataclasses.replace(gpu.device.limits, units=128)

    def any_tiling(c, _, split_cost):
        boxes, crews = tiling.boxes(c, limits).tolist(), tiling.crews(c, limits, True).tolist()
        while True:
            choice = tiling.Tiling(*rng.choice(boxes), *rng.choice(crews)[:4], rng.choice([1, 1, 2, 3]))
            lay = tiling.Layout(c, choice)
            quads = lay.image_quads or lay.out_quads or lay.quads_along_k or lay.quads_along_n
            quick = lay.image_loads + lay.factor_loads + lay.tile * (choice.lanes_k == 1) <= 20  # to compile
            if lay.shared <= limits.shared and quick and (quads or rng.random() < 0.2):
                return choice

    monkeypatch.setattr(lowering, "best_tiling", any_tiling)
    monkeypatch.setattr(lowering, "_WORTH_PACKING", rng.choice([0, 2**40]))
    shape, layer = random_layer(rng)
    check_backend(Case(f"tiling-{seed}", [shape], rng.choice([1, 3, 4, 6]), [layer]), gpu)


def small_network():
    return [
        tn.Conv2D(8, 3, padding="same"),
        tn.BatchNorm(),
        tn.MaxPool2D(2),
        tn.Deconv2D(4, 4, stride=2, padding="same", activation="tanh"),
        Formula(lambda x: tn.ops.concat(x[1:], x[:1])),
    ]


def test_more_workgroups_than_an_axis_takes_on_the_smallest_device(gpu, limit):
    limit(workgroups=3, threads=128, shared=4096, buffers=14, alignment=64)
    check_backend(Case("least", [(3, 8, 8)], 5, small_network()), gpu)


def test_really_more_than_65535_workgroups(gpu, limit):
    limit(workgroups=65535)
    x = np.random.default_rng(0).random((1, 128 * 65536 + 1), np.float32)
    net = tn.Sequential([Formula(lambda x: x * 2)], x.shape[1], backend=gpu)
    np.testing.assert_array_equal(net.predict(x), x * 2)


def test_tensors_larger_than_a_descriptor_covers(gpu, limit):
    limit(page=512, allocation=4096)
    check_backend(Case("paged", [(3, 8, 8)], 3, small_network()), gpu)


def test_weights_and_data_larger_than_a_descriptor_covers(gpu, limit):
    limit(page=256)
    x = np.random.default_rng(0).random((30, 25), np.float32)
    nets = [tn.Sequential([tn.Dense(25)], 25, backend=backend, seed=0) for backend in (gpu, "numpy")]
    for net in nets:
        net.fit(x, x, loss="mse", optimizer=tn.Adam(), batch_size=15, progress=False)
    np.testing.assert_allclose(nets[0].layers[0].weight, nets[1].layers[0].weight, atol=1e-6)


def test_too_many_pages_are_refused(gpu, limit):
    limit(page=64)
    with pytest.raises(MemoryError, match="storage buffers"):
        tn.Sequential([tn.Dense(64)], 64, backend=gpu).predict(np.ones((1, 64)))


def test_long_sums_are_split_as_on_a_large_gpu(gpu, limit, monkeypatch):
    limit(units=4)
    monkeypatch.setattr(lowering, "_LONG_ROW", 128)
    monkeypatch.setattr(lowering, "_LONG_SIDE_ROW", 128)
    check_backend(Case("long-rows", [(2, 10, 10)], 50, [tn.BatchNorm()]), gpu)
    check_backend(Case("long-softmax", [(5000,)], 2, [tn.Activation("softmax")]), gpu)
    x = np.random.default_rng(0).normal(1e4, 0.1, (50, 2, 10, 10)).astype(np.float32)
    net = tn.Sequential([tn.BatchNorm()], (2, 10, 10), backend=gpu)
    assert net.fit(x, x * 0, loss="mse", batch_size=50, progress=False)["loss"][0] == pytest.approx(0.999, abs=1e-3)


def test_long_formulas_are_cut_to_the_length_that_drivers_compile_well(gpu, monkeypatch):
    lengths, get = [], Pipelines.get
    monkeypatch.setattr(
        Pipelines, "get", lambda self, ks: (lengths.extend(len(k.code) // 2 for k in ks), get(self, ks))[1]
    )

    def series(x):
        return functools.reduce(lambda total, k: total * x + 1 / k, range(2, 40), x)

    check_backend(Case("series", [(6,)], 3, [Formula(series)], spread=0.3), gpu)
    monkeypatch.setattr(grouping, "MAX_LENGTH", 20)  # less than an optimizer's loop
    x = np.random.default_rng(0).random((8, 5), np.float32)
    nets = [tn.Sequential([tn.Dense(5)], 5, backend=backend, seed=0) for backend in (gpu, "numpy")]
    for net in nets:
        net.fit(x, x, loss="mse", optimizer=tn.Adam(0.1), batch_size=2, progress=False)
    np.testing.assert_allclose(nets[0].layers[0].weight, nets[1].layers[0].weight, atol=1e-5)
    assert 40 < max(lengths) <= expression.MAX_LENGTH


def test_a_sum_of_a_million_terms(gpu):
    x = np.random.default_rng(0).random((1, 2**20 + 3), np.float32)
    net = tn.Sequential([tn.Dense(1, bias=False)], x.shape[1], backend=gpu)
    net.layers[0].weight = x
    assert net.predict(x).item() == pytest.approx(np.square(x, dtype=float).sum(), rel=1e-5)


def test_the_packaged_shaders_are_current_valid_and_portable(tmp_path):
    if not all(map(shutil.which, ["glslangValidator", "spirv-val", "spirv-dis"])):
        unavailable("needs glslang-tools and spirv-tools")
    subprocess.run([sys.executable, ROOT / "native/shaders/build.py", tmp_path], check=True)
    packaged = sorted((ROOT / "tinynet/backends/vulkan/shaders").iterdir())
    assert [path.name for path in packaged] == sorted(path.name for path in tmp_path.iterdir())
    for path in packaged:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.1", path], check=True)
        # With no subgroup capability, the size of a subgroup (8, 32, 64 ...) cannot matter.
        assert re.findall(r"OpCapability (\w+)", subprocess.check_output(["spirv-dis", path], text=True)) == ["Shader"]
        fresh = (tmp_path / path.name).read_bytes()
        if fresh[:12] != path.read_bytes()[:12]:  # the header names the compiler's version
            unavailable("the shaders were built by another glslang")
        assert fresh == path.read_bytes(), f"{path.name} is stale; run python native/shaders/build.py"
