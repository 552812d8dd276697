"""The thread count, the pool, and models used from several threads and processes."""

import gc
import multiprocessing
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.processes import in_own_process, linux_only, posix_only, status
from tinynet._util import threads
from tinynet._util.cache import PlanCache

X = np.random.default_rng(0).random((96, 2, 16, 16), np.float32)


@pytest.fixture(autouse=True)
def _default_thread_count(monkeypatch):
    """Start and end each test with no thread count set. The default is cached for the life of a process."""
    for name in ("TINYNET_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    tn.set_threads(None)
    threads._default_threads.cache_clear()
    yield
    tn.set_threads(None)
    threads._default_threads.cache_clear()


def model(backend="auto", seed=0):
    """A model with enough work for several threads."""
    layers = [tn.Conv2D(16, 3, bias=False), tn.BatchNorm(activation="tanh"), tn.Dropout(0.1), tn.Deconv2D(2, 3)]
    return tn.Sequential(layers, X.shape[1:], backend=backend, seed=seed)


def train_and_predict(net):
    net.fit(X, X, loss="mse", batch_size=64, progress=False)
    return net.predict(X)


def test_set_threads_overrides_tinynet_num_threads_which_overrides_omp_num_threads(monkeypatch):
    for name, text, count in [
        ("OMP_NUM_THREADS", "5,2", 5),
        ("TINYNET_NUM_THREADS", "", 5),
        ("TINYNET_NUM_THREADS", "9999", threads.MAX_THREADS),
        ("TINYNET_NUM_THREADS", " 7 ", 7),
    ]:
        monkeypatch.setenv(name, text)
        threads._default_threads.cache_clear()
        assert tn.get_threads() == count
    tn.set_threads(np.int64(3))
    assert (tn.get_threads(), type(tn.get_threads())) == (3, int)
    tn.set_threads(None)
    assert tn.get_threads() == 7


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5"])
def test_a_bad_environment_variable_is_named(text, monkeypatch):
    monkeypatch.setenv("TINYNET_NUM_THREADS", text)
    with pytest.raises(ValueError, match="TINYNET_NUM_THREADS must be a whole number above 0"):
        tn.get_threads()


@pytest.mark.parametrize("count", [0, -1, 257, 2.0, "2", True])
def test_a_bad_count_changes_nothing(count):
    tn.set_threads(3)
    with pytest.raises((TypeError, ValueError), match="the thread count must be"):
        tn.set_threads(count)
    assert tn.get_threads() == 3


@pytest.mark.parametrize(("quota", "count"), [("max", 6), (900000, 6), (200000, 2)])
def test_the_default_is_the_usable_cores(quota, count, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{quota} 100000"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert threads.sysfs_usable_cores(tmp_path) == count


@pytest.mark.parametrize(("allowed", "count"), [({0, 1, 2, 3, 4}, 3), ({0, 2}, 1), ({0, 1}, 2)])
def test_hardware_threads_of_one_core_count_once(allowed, count, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3", "4"]):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{siblings}\n")
    assert threads.sysfs_usable_cores(tmp_path) == count


def test_the_default_is_what_the_system_reports():
    assert 1 <= tn.get_threads() == threads.usable_cores() <= os.cpu_count()


def cgroup_v1_files(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no control groups, nor colons in names")
@pytest.mark.parametrize(
    ("listing", "files", "quotas"),
    [
        (None, {}, []),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "250000 100000"}, [2]),
        ("0::/", {"cpu.max": "20000 100000"}, [1]),
        ("0::/a/b:c", {"a/b:c/cpu.max": "800000 100000", "a/cpu.max": "150000 50000"}, [8, 3]),
        ("5:memory:/a\n4:cpu,cpuacct:/a\n0::/", cgroup_v1_files("cpu,cpuacct/a", 400000), [4]),
        (
            "4:cpu,cpuacct:/docker/abc",
            cgroup_v1_files("cpu,cpuacct", 200000),
            [2],
        ),  # a container sees its group as the root
        ("4:cpu:/", cgroup_v1_files("cpu", -1), []),
    ],
)
def test_control_group_quotas(listing, files, quotas, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": listing} if listing else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert threads.cpu_quotas(tmp_path) == quotas


@linux_only
@in_own_process
def test_the_pool_keeps_to_the_count_and_sleeps_when_idle():
    net, others = model(), status("Threads") - 1
    for count in (1, 2):
        tn.set_threads(count)
        train_and_predict(net)
        assert status("Threads") - others == count
    time.sleep(0.05)
    before = time.process_time()
    time.sleep(0.5)
    assert time.process_time() - before < 0.02


def test_runs_repeat_bit_for_bit_and_thread_counts_agree(cpu_backend):
    expected = train_and_predict(model("numpy"))
    for count in (1, 2, 3, 8):
        tn.set_threads(count)
        first = train_and_predict(model(cpu_backend))
        assert_allclose(first, expected, atol=1e-4)
        assert_array_equal(train_and_predict(model(cpu_backend)), first)


@pytest.mark.parametrize("count", [1, 2])
def test_threads_predict_on_one_model(count, cpu_backend):
    tn.set_threads(count)
    batches = [X[start : start + size] for start in range(4) for size in (1, 2, 9, 17, 40, 64, 90)]
    expected = list(map(model(cpu_backend).predict, batches))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(np.concatenate([*pool.map(model(cpu_backend).predict, batches)]), np.concatenate(expected))


@pytest.mark.parametrize("count", [1, 2])
def test_threads_train_different_models(count, cpu_backend):
    def work(seed):
        return train_and_predict(model(cpu_backend, seed))

    tn.set_threads(count)
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal([*pool.map(work, range(4))], [*map(work, range(4))])


@posix_only
@in_own_process
def test_a_fork_trains_even_if_another_thread_was_training():
    def check():
        assert_array_equal(train_and_predict(net), expected)

    def stop_if_done(run):
        started.set()
        if done.is_set():
            run.stop()

    tn.set_threads(2)
    net, expected = model(), train_and_predict(model())
    net.predict(X)  # its plans are made for the parent's pool
    many, started, done = np.tile(X, (20, 1, 1, 1)), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(model().fit, many, many, loss="mse", epochs=10**6, on_epoch=stop_if_done, progress=False)
        try:
            assert started.wait(60)
            for _ in range(8):
                child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
                child.start()
                child.join(60)
                assert child.exitcode == 0
        finally:
            done.set()
        busy.result()
    check()


def test_a_spawned_process_carries_on_training(monkeypatch):
    monkeypatch.setenv("TINYNET_NUM_THREADS", "2")
    net = model()
    train_and_predict(net)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_array_equal(pool.submit(train_and_predict, net).result(), train_and_predict(net))


def test_a_repeated_prediction_keeps_its_plan_alive(cpu_backend):
    """A plan's cache may drop it, as when two threads make the same one at once."""
    x = tn.Input(3)
    executable = cpu_backend.compile(tn.Program((x,), (x * 2,)))
    repeat, ones = executable.specialize(1, None), np.ones((1, 3), np.float32)
    repeat(ones)
    plan = weakref.ref(executable._launch(1, None, 1, tn.get_threads()).plan.handle)
    executable._plans, executable._last_launch = PlanCache(), (None, None)
    gc.collect()
    assert plan() is not None
    assert_array_equal(repeat(ones)[0], 2 * ones)
