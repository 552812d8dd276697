"""Limits, memory, and tinynet's effects on the process that it runs in."""

import gc
import subprocess
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.processes import in_own_process, linux_only, status
from tinynet import backends
from tinynet.backends import cpu

X = np.random.default_rng(0).random((300, 1, 6, 6), np.float32)


def small(backend="auto"):
    return tn.Sequential([tn.Conv2D(4, 3, activation="relu"), tn.Deconv2D(1, 3)], X.shape[1:], backend=backend, seed=0)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (tn.Activation("relu"), (2, 2**15, 2**15)),
        (tn.Upsample2D(2), (1, 2**15, 2**14)),
        (tn.Dense(2**16), (2**15,)),
        (tn.Deconv1D(1, 1, stride=2**31), (1, 2)),
        (tn.Conv1D(1, 1, padding=2**31), (1, 2)),
    ],
)
def test_a_sample_or_parameter_past_32_bits_is_refused(layer, shape):
    with pytest.raises(ValueError, match=r"(limit of|at most) [\d,]{9}"):
        tn.Sequential([layer], shape)


@pytest.mark.parametrize("batch", [1, 17])
@pytest.mark.parametrize(
    "settings",
    [{"stride": 2**20}, {"stride": 2**19, "padding": 2**19}, {"dilation": 2**18, "padding": "same"}],
    ids=["stride", "padding", "dilation"],
)
def test_huge_steps_over_a_small_image(settings, batch, cpu_backend):
    """Padded out, this image would pass 32 bits."""
    net = tn.Sequential([tn.Conv2D(2, 3, **settings)], X.shape[1:], backend=cpu_backend, seed=0)
    assert_allclose(net.predict(X[:batch]), net.to("numpy").predict(X[:batch]), atol=1e-5)


@pytest.mark.parametrize("batch", [1, 16])
def test_a_data_set_may_pass_32_bits(batch, cpu_backend, tmp_path):
    x = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2**22 + 16, 1024))  # takes no room until written
    x[-16:] = np.random.default_rng(0).random((16, 1024))
    source = tn.Input(1024)
    executable = cpu_backend.compile(tn.Program((source,), (source * 2,)))
    (y,) = executable.run(tn.Data([x], len(x)), order=np.arange(len(x) - batch, len(x)))
    assert_array_equal(y, x[-batch:] * 2)


def leave_room(kibibytes):
    import resource

    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (min((status("VmSize") + kibibytes) * 1024, hard % 2**63), hard))


@linux_only
@in_own_process
def test_running_out_of_memory_is_an_error_that_loses_nothing():
    tn.set_threads(1)
    layers = [tn.Conv2D(256, 1), tn.BatchNorm(), tn.GlobalAvgPool2D()]
    net = tn.Sequential(layers, X.shape[1:], seed=0)
    expected, many = net.predict(X), np.zeros((50_000, *X.shape[1:]), np.float32)
    leave_room(200_000)
    with pytest.raises(MemoryError):  # for the workspace
        net.fit(many, many[:, 0, 0, :1].repeat(256, 1), loss="mse", batch_size=len(many), progress=False)
    with pytest.raises(MemoryError):  # for the results
        net.predict(np.broadcast_to(X[0], (10**6, *X.shape[1:])))
    with pytest.raises(MemoryError):  # for the weights
        tn.Sequential([tn.Dense(2**15)], 2**15)
    assert_array_equal(net.predict(X), expected)


@linux_only
@in_own_process
def test_threads_that_cannot_start_are_an_error_that_loses_nothing():
    net, x = small(), np.tile(X, (100, 1, 1, 1))
    tn.set_threads(1)
    expected = net.predict(x)
    tn.set_threads(64)
    leave_room(16_000)  # less than their stacks
    with pytest.raises(RuntimeError, match="would not start"):
        net.predict(x)
    leave_room(10**8)
    assert_allclose(net.predict(x), expected, atol=1e-6)


def growth(work, warm_up, count):
    """Return how many KiB the process grows by over `count` calls of `work(number)`."""
    sizes = []
    for calls in (warm_up, count):
        for number in range(calls):
            work(number)
        gc.collect()
        sizes.append(status("VmRSS"))
    return sizes[1] - sizes[0]


@pytest.mark.slow
@linux_only
@in_own_process
def test_100_000_steps_leak_nothing():
    def ten_steps(_):
        step.run(X[:20], batch_size=2)
        net.predict(X[:1])

    net = small()
    step = tn.Step(lambda x: (net(x) - x) ** 2, tn.Adam(), net)
    assert growth(ten_steps, 500, 10_000) < 256  # the smallest allocation in each call would add up to 312


@pytest.mark.slow
@linux_only
@in_own_process
def test_500_models_leak_nothing():
    def build_and_drop(_):
        tn.Sequential([tn.Dense(36)], 36).fit(x, x, loss="mse", optimizer=tn.SGD(0.1), progress=False)

    x = X[:8].reshape(8, 36)
    assert growth(build_and_drop, 100, 500) < 1000  # the weights alone would add up to 2,500


@pytest.mark.slow
@linux_only
@in_own_process
def test_many_batch_and_image_sizes_keep_memory_bounded():
    def predict(number):
        net.predict(x[: 1 + number * 7 % 2000])
        if number % 10 == 0:
            net.predict(np.zeros((1, 1, 100 + number // 10, 300), np.float32))

    net, x = small(), np.tile(X, (7, 1, 1, 1))
    # Parked workspaces may take 16,384, and the 120 new plans take up to 20,000, with AVX2's narrow vectors.
    assert growth(predict, 300, 1500) < 60_000  # keeping every workspace would add about 300,000


def test_nearby_batch_sizes_share_a_plan(cpu_backend):
    source = tn.Input(X.shape[1:])
    executable = cpu_backend.compile(tn.Program((source,), (tn.ops.mean(source, batch=True),)))
    sizes, plan_bytes = range(1, 100), set()
    for size in sizes:
        (mean,) = executable.run(tn.Data([X[:size]], size), size)
        assert_allclose(mean, X[:size].mean(), rtol=1e-5)
        plan_bytes.add(executable.footprint().plan)  # each new plan adds to it
    assert 1 < len(plan_bytes) < len(sizes) / 2


def test_denormals_are_flushed_only_inside_a_run(cpu_backend):
    source, tiny = tn.Input(1), np.full((1, 1), 1e-30, np.float32)
    net = tn.Graph(source, source * 1e-10, backend=cpu_backend)
    assert net.predict(tiny).view(np.int32) == 0
    with pytest.raises(ValueError, match="holds nan"):
        net.predict(tiny * np.nan)
    assert (tiny * np.float32(1e-10)).view(np.int32) > 0


def test_auto_warns_once_where_there_are_no_kernels(monkeypatch):
    monkeypatch.setattr(cpu, "instruction_sets", tuple)
    monkeypatch.setattr(cpu.backend, "instruction_sets", tuple)
    backends._warn_once_of_numpy.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [small().backend.name, small().backend.name] == ["numpy", "numpy"]
    assert ["much slower NumPy back end" in str(warning.message) for warning in caught] == [True]
    for name in ("avx", "neon"):
        with pytest.raises(RuntimeError, match="another kind of processor"):
            small(name)


def test_importing_loads_no_heavy_module():
    code = "import sys, numpy; before = set(sys.modules); import tinynet; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    packages = {name.split(".")[0] for name in loaded if not name.startswith("_")}
    assert packages - sys.stdlib_module_names <= {"tinynet", "numpy"}
    assert "tinynet.model.model" in loaded
    assert not {"numpy.random", "tinynet._cpu", "tinynet.backends.vulkan", "tinynet.training"} & set(loaded)


def test_a_plain_fit_loads_no_file_reader_and_no_unused_layers():
    code = """
import sys, tinynet as tn
tn.Sequential([tn.Dense(1)], 1, backend="numpy").fit([[0.0]], [[1.0]], loss="mse", progress=False)
print(*sys.modules)"""
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert "tinynet.training.loop" in loaded
    unused = ("serialization.model_file", "layers.convolution", "layers.augmentation", "training.checkpoints")
    assert not {f"tinynet.{name}" for name in unused} & set(loaded)
