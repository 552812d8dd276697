"""The Vulkan back end around its kernels: devices, data, memory, threads, processes and failures."""

import copy
import gc
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.processes import linux_only, status
from tests.helpers.support import unavailable
from tinynet.backends import get_backend
from tinynet.backends.vulkan import device_names
from tinynet.backends.vulkan.driver import instance
from tinynet.backends.vulkan.driver.commands import Commands
from tinynet.backends.vulkan.driver.device import Submitter
from tinynet.backends.vulkan.machine import PlanOptions
from tinynet.backends.vulkan.runtime.frames import ResidentData

X = np.random.default_rng(0).normal(size=(203, 6)).astype(np.float32)
Y = np.tanh(X[:, :3] * X[:, 3:])


def network(backend, seed=0):
    return tn.Sequential([tn.Dense(8, activation="tanh"), tn.Dense(3)], 6, backend=backend, seed=seed)


def trained(backend, seed=0, x=X, epochs=2):
    net = network(backend, seed)
    net.fit(x, Y, loss="mse", epochs=epochs, batch_size=4, progress=False)
    return net


def weights(net):
    return np.concatenate([layer.weight.ravel() for layer in net.layers])


class Altered:
    """The loader, with some functions replaced."""

    def __init__(self, lib, **functions):
        self.__dict__.update(functions, lib=lib)

    def __getattr__(self, name):
        return getattr(self.lib, name)


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_real_gpus_come_first_and_old_drivers_are_left_out():
    kinds = ["software", "integrated", "discrete", "discrete"]
    adapters = [instance.Adapter(None, str(i), kind, instance.VERSION) for i, kind in enumerate(kinds)]
    adapters.append(instance.Adapter(None, "1.0", "discrete", 1 << 22))
    assert [adapter.name for adapter in instance.ranked(adapters)] == ["2", "3", "1", "0"]


def test_devices_by_index_and_name(gpu):
    names = device_names()
    assert get_backend("vulkan:0").device is gpu.device
    assert names[0] in network(gpu).summary()
    with pytest.raises(RuntimeError, match=rf"no device vulkan:{len(names)}; choose from vulkan:0"):
        get_backend(f"vulkan:{len(names)}")
    with pytest.raises(ValueError, match="index of a device"):
        get_backend("vulkan:best")


def test_the_device_shows_in_the_progress_line_and_the_listing(gpu, capsys):
    network(gpu).fit(X, Y, loss="mse", batch_size=4)
    assert device_names()[0] in "".join(capsys.readouterr())
    assert device_names()[0] in python("import runpy; runpy.run_module('tinynet', run_name='__main__')")


def test_portability_drivers_are_asked_for(gpu, monkeypatch):
    vk, seen = gpu.device.vk, []

    def create(info, *_):
        names = [vk.ffi.string(info.ppEnabledExtensionNames[i]) for i in range(info.enabledExtensionCount)]
        seen.append((info.flags, b"VK_KHR_portability_enumeration" in names))
        return vk.VK_ERROR_INCOMPATIBLE_DRIVER

    monkeypatch.setattr(vk, "lib", Altered(vk.lib, vkCreateInstance=create))
    monkeypatch.setattr(instance, "extensions", lambda _: {"VK_KHR_portability_enumeration"})
    with pytest.raises(RuntimeError, match=r"no Vulkan 1\.1 device"):
        instance.Instance()
    assert seen == [(vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR, True)]


START = "import tinynet as tn; tn.Sequential([tn.Dense(1)], 1, backend='vulkan')"


@linux_only
def test_no_extra_no_loader_and_no_driver(gpu, tmp_path):
    assert 'pip install ".[vulkan]"' in python(f"import sys; sys.modules['vulkan'] = None; {START}")
    (tmp_path / "libvulkan.so.1").write_text("no library")
    assert "RuntimeError: the Vulkan loader" in python(START, LD_LIBRARY_PATH=str(tmp_path))
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    assert "RuntimeError: there is no Vulkan 1.1 device" in python(START, **nowhere)


def test_a_device_that_cannot_be_used_says_what_it_lacks(vulkan):
    with pytest.raises(RuntimeError, match=r"lacks 14 storage buffers in one shader \(it has 8\)"):
        vulkan(max_buffers=8)


def test_the_validation_layer_notices_a_missing_barrier(vulkan):
    if os.environ.get(instance.VALIDATION) != "1":
        unavailable(f"needs {instance.VALIDATION}=1")
    gpu, x = vulkan(PlanOptions(chains=False)), tn.Input(6)
    y = tn.ops.dense(tn.ops.dense(x, np.ones((5, 6))), np.ones((4, 5)))
    first, second = gpu.compile(tn.Program((x,), (y,))).frame(1).plan.step
    submitter = Submitter(gpu.device)
    submitter.start([Commands(gpu.device, [first + second])])
    with pytest.raises(RuntimeError, match=r"READ.AFTER.WRITE"):
        submitter.wait()


@pytest.mark.parametrize("shape", [(37, 7), (37, 8)])
def test_uint8_data_takes_a_byte_a_value_on_the_device(vulkan, shape):
    gpu, x = vulkan(staging_words=40), tn.Input(shape[1])
    pixels, order = np.random.default_rng(0).integers(0, 256, shape, np.uint8), np.arange(37)[::-1]
    data = gpu.stage([pixels], len(pixels))
    assert data.copies[0].size == -(-pixels.size // 4)
    np.testing.assert_array_equal(gpu.compile(tn.Program((x,), (x + 0.5,))).run(data, 8, order)[0], pixels[order] + 0.5)


def test_resident_and_streamed_data_train_alike_bit_for_bit(vulkan):
    several_frames = PlanOptions(submit_dispatches=200)
    roomy, small = (vulkan(several_frames, staging_words=40, heap_words=heap) for heap in (2**20, 100))
    assert isinstance(roomy.stage([X], len(X)), ResidentData)
    resident = weights(trained(roomy))
    np.testing.assert_allclose(resident, weights(trained("numpy")), atol=1e-5)
    assert not isinstance(small.stage([X], len(X)), ResidentData)
    for x in (X, np.asfortranarray(X), X.astype(np.float64)):
        np.testing.assert_array_equal(weights(trained(small, x=x)), resident)


def test_nothing_is_read_back_until_it_is_asked_for(vulkan):
    backend, copied = vulkan(), []
    net, lib = trained(backend), backend.device.lib
    net.predict(X)
    backend.device.lib = Altered(
        lib, vkCmdCopyBuffer=lambda *args: (copied.append(args[4].size), lib.vkCmdCopyBuffer(*args))
    )
    net.fit(X[:4], Y[:4], loss="mse", batch_size=4, progress=False)
    uploads = len(copied)
    assert 24 * 4 not in copied[2:]  # the first two are the data
    net.to("numpy")  # the back end object and the plans go, the values do not
    gc.collect()
    assert net.layers[1].weight.any()
    assert copied[uploads:] == [24 * 4]


@pytest.mark.parametrize("bad", [0, 37, 100])
def test_a_failed_check_stops_all_later_steps_of_that_run_only(vulkan, bad):
    x, total = tn.Input(()), tn.Variable("total", ())
    step = tn.Program((x,), (total,), (x,), {total: total + tn.ops.sum(x, batch=True)})
    program = vulkan(PlanOptions(submit_dispatches=100)).compile(step)
    data = np.ones(201, np.float32)
    data[2 * bad] = np.inf
    with pytest.raises(tn.NonFiniteError) as caught:
        program.run(tn.Data([data], 201), 2)
    assert (caught.value.step, total.value) == (bad, 2 * bad)
    assert program.run(tn.Data([np.ones(4)], 4), 2)[0].tolist() == [2 * bad, 2 * bad + 2]


def test_many_batch_sizes_share_a_few_plans(gpu):
    net = network(gpu)
    expected = net.to("numpy").predict(X)
    net.to(gpu).predict(X)
    before = gpu.device.alive
    for count in range(1, 65):
        np.testing.assert_allclose(net.predict(X[:count]), expected[:count], atol=1e-6)
    assert gpu.device.alive - before < 7 * 25  # the objects of seven plans


@pytest.mark.parametrize("copy_engine", [False, True])  # a device without one copies on its only queue
def test_lent_results_are_never_overwritten(vulkan, copy_engine):
    gpu = vulkan(PlanOptions(piece_words=2**14), copy_engine=copy_engine)
    if not gpu.device.machine.import_alignment_words:
        unavailable("the device cannot write to ordinary memory")
    x = np.random.default_rng(0).random((6, 5000), np.float32)
    net = tn.Sequential([tn.Activation("relu")], 5000, backend=gpu)
    kept = [net.predict(x + i)[1:, ::2] for i in range(5)]
    for _ in range(3):
        net.predict(x - 1)
    del net
    gc.collect()
    for i, view in enumerate(kept):
        np.testing.assert_array_equal(view, (x + i)[1:, ::2])
    assert [view.base.flags.owndata for view in kept] == [True, False, False, True, True]


def test_memory_that_is_not_coherent(vulkan):
    spare = vulkan()
    device, calls = spare.device, []

    def noting(name):
        return lambda *args: (calls.append((name, args[2].offset, args[2].size)), getattr(lib, name)(*args))[1]

    lib, names = device.lib, ["vkFlushMappedMemoryRanges", "vkInvalidateMappedMemoryRanges"]
    device.lib = Altered(lib, **{name: noting(name) for name in names})
    device.memory_types = [flags & ~device.vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT for flags in device.memory_types]
    net = trained(spare, epochs=1)
    np.testing.assert_allclose(weights(net), weights(trained("numpy", epochs=1)), atol=1e-5)
    net.predict(X)
    calls.clear()
    net.predict(X)
    assert list(dict.fromkeys(calls)) == [(name, 0, 2**64 - 1) for name in names]  # whole allocations are aligned


@pytest.mark.parametrize("failing", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_a_lost_device_is_an_error_and_never_stale_data(vulkan, failing):
    spare = vulkan()
    net, device = trained(spare, epochs=1), spare.device
    net.predict(X)
    device.lib = Altered(device.lib, **{failing: lambda *_: device.vk.VK_ERROR_DEVICE_LOST})
    for use in (lambda: net.predict(X), lambda: net.layers[0].weight, lambda: net.to("numpy").predict(X)):
        with pytest.raises(RuntimeError, match="was lost"):
            use()
    device.lib.vkDeviceWaitIdle(device.handle)  # it is not really lost


def test_running_out_of_memory_loses_nothing(gpu, vulkan, monkeypatch):
    net, device = trained(gpu), gpu.device
    with monkeypatch.context() as patch:
        patch.setattr(
            device, "lib", Altered(device.lib, vkAllocateMemory=lambda *_: device.vk.VK_ERROR_OUT_OF_DEVICE_MEMORY)
        )
        for use in (lambda: net.predict(X), lambda: net.fit(X, Y, loss="mse", batch_size=50, progress=False)):
            with pytest.raises(MemoryError, match="smaller batch"):
                use()
    np.testing.assert_array_equal(net.predict(X), trained(gpu).predict(X))
    with pytest.raises(MemoryError, match="in one piece"):
        network(vulkan(allocation_words=1000)).predict(X)


@pytest.mark.slow
@linux_only
def test_dropped_models_and_many_steps_leak_nothing(gpu):
    def settled():
        gc.collect()
        return gpu.device.alive, status("VmRSS")

    def cycle(models, steps):
        for _ in range(models):
            net = network(gpu)
            net.fit(X[:4], Y[:4], loss="mse", progress=False)
            net.predict(X[:4])
        net.fit(X, Y, loss="mse", batch_size=1, epochs=steps // len(X), progress=False)

    cycle(4, 300)
    objects, memory = settled()
    cycle(16, 1100)
    assert settled()[0] == objects
    assert settled()[1] - memory < 20_000


def test_threads_predict_on_one_model_and_train_their_own(gpu):
    shared = trained(gpu)

    def work(seed):
        return weights(trained(gpu, seed, epochs=1)), [shared.predict(X[seed : seed + 4]) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(4)))
    np.testing.assert_equal(together, list(map(work, range(4))))


def test_copies_keep_the_device_and_have_their_own_weights(gpu):
    net = trained(gpu)
    expected = net.predict(X)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert twin.backend.device is gpu.device
        np.testing.assert_array_equal(twin.predict(X), expected)
        twin.fit(X, Y, loss="mse", batch_size=4, progress=False)
    np.testing.assert_array_equal(net.predict(X), expected)


FORK = """
import gc, os, numpy as np, tinynet as tn
net = tn.Sequential([tn.Activation("relu")], 20000, backend="vulkan")
x = np.ones((2, 20000), np.float32)
results = [net.predict(x) for _ in range(2)]
if not os.fork():
    for use in (lambda: net.predict(x), lambda: net.to("vulkan")):
        try:
            use()
        except RuntimeError as error:
            print("spawn" in str(error))
    del net
    gc.collect()
    print(results[1].sum(), flush=True)
    os._exit(0)
print(os.wait()[1])
results[1][:] = 0
del results
print([float(net.predict(x * k).mean()) for k in (2, 3, 4)])
"""


@linux_only
def test_a_forked_child_gets_an_error_and_keeps_its_arrays(gpu):
    assert python(FORK, PYTHONWARNINGS="ignore").endswith("True\nTrue\n40000.0\n0\n[2.0, 3.0, 4.0]\n")
