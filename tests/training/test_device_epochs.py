"""What `fit` does to keep a device busy changes no result: merging short epochs, and shuffling ahead on threads."""

import signal
import threading

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import X, Y, assert_same, fit, noisy, plain
from tinynet.backends.numpy import NumpyBackend
from tinynet.inference.interface import SHUFFLE_STREAM
from tinynet.training import shuffling


class Device(NumpyBackend):
    """NumPy, with the attributes of a GPU. It records the rows of each run, and calls `before_run` first."""

    uses_host_cores = False
    keeps_partial_results = True

    def __init__(self, before_run=lambda runs: None):
        super().__init__()
        self.runs, self.before_run = [], before_run

    def compile(self, program):
        return DeviceExecutable(self, super().compile(program))


class DeviceExecutable(tn.Executable):
    def __init__(self, device, executable):
        self.device, self.executable = device, executable

    def run(self, data, batch_size=None, order=None):
        self.device.runs.append(len(order))
        self.device.before_run(self.device.runs)
        return self.executable.run(data, batch_size, order)


@pytest.fixture
def two_threads():
    before = tn.get_threads()
    tn.set_threads(2)
    yield
    tn.set_threads(before)


def train(net, **options):
    return fit(net, **{"batch_size": 25, "epochs": 12, "metrics": ["mae"]} | options)


@pytest.mark.parametrize("shuffle", [True, False])
def test_merged_epochs_give_the_same_history_and_weights(shuffle):
    device = Device()
    merged, single = noisy(device), noisy()
    assert train(merged, shuffle=shuffle) == train(single, shuffle=shuffle)
    assert max(device.runs) > len(X)
    assert fit(merged) == fit(single)
    assert_same(merged, single)


def test_each_back_end_gives_the_history_of_single_epochs(backend):
    whole, pieces = noisy(backend), noisy(backend)
    assert train(whole, epochs=6)["loss"] == [train(pieces, epochs=1)["loss"][0] for _ in range(6)]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 16},
        {"on_epoch": lambda run: None},
        {"validation": (X, Y)},
        {"early_stopping": tn.EarlyStopping()},
        {"progress": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_epochs_run_singly_if_something_is_due_between_them(options):
    device = Device()
    train(plain(device), epochs=5, **options)
    assert max(device.runs) <= len(X)


def test_merged_epochs_end_where_a_checkpoint_is_due(tmp_path):
    path, written = tmp_path / "run", set()
    device = Device(lambda runs: path.exists() and written.add((sum(runs[:-1]), path.read_bytes())))
    train(plain(device), checkpoint=tn.Checkpoint(path, every=4))
    assert {4 * len(X), 8 * len(X)} <= {rows for rows, _ in written}
    assert len({content for _, content in written}) == 2


def test_divergence_in_merged_epochs_keeps_the_finished_ones(backend):
    def diverge(net, **options):
        # The ninth step throws the weights so far that the tenth, which is the second of epoch 5, overflows.
        optimizer = tn.SGD(0.01, schedule=lambda step: tn.ops.where(tn.ops.equal(step, 8), 1e30, 1.0))
        with pytest.raises(tn.NonFiniteError, match="batch 2 of epoch 5") as caught:
            train(net, optimizer=optimizer, **options)
        return net.history, caught.value.step, caught.value.origin, net._training.epochs

    for make_backend in (Device, lambda: backend):
        merged, single = plain(make_backend()), plain(make_backend())
        assert diverge(merged) == diverge(single, on_epoch=lambda run: None)
        assert merged.history.epochs == 4
        assert_same(merged, single)


def test_ctrl_c_in_merged_epochs_records_all_that_were_trained():
    device = Device(lambda runs: runs[-1] > len(X) and signal.raise_signal(signal.SIGINT))
    interrupted, finished = plain(device), plain()
    with pytest.raises(KeyboardInterrupt):
        train(interrupted, epochs=10**4)
    assert interrupted.history == train(finished, epochs=sum(device.runs) // len(X))
    assert fit(interrupted) == fit(finished)


def test_prefetched_orders_are_those_of_their_epochs(two_threads):
    samples, first, end = 1000, 3, 80
    prefetcher, orders = shuffling.OrderPrefetcher(7, first, end, samples), []
    while (done := sum(map(len, orders)) // samples) < end - first:
        assert prefetcher.continues_with(7, first + done, samples)
        orders.append(prefetcher.take(1 + done % 5))
    prefetcher.close()
    expected = [np.random.default_rng((7, SHUFFLE_STREAM, epoch)).permutation(samples) for epoch in range(first, end)]
    np.testing.assert_array_equal(np.concatenate(orders), np.concatenate(expected))


def test_large_data_is_shuffled_ahead_only_for_a_device_and_follows_a_new_seed(two_threads):
    x = np.random.default_rng(0).normal(size=(shuffling.MIN_PREFETCH_ROWS, 6)).astype(np.float32)

    def run_on(backend):
        threads_before, started = set(threading.enumerate()), set()

        def reseed(run):
            started.update(set(threading.enumerate()) - threads_before)
            run.model.seed += run.epoch == 2

        history = fit(plain(backend), x, x[:, :3], batch_size=len(x) // 2, epochs=5, on_epoch=reseed)
        for thread in started:
            thread.join(10)
            assert not thread.is_alive()
        return history, bool(started)

    expected, used_threads = run_on("numpy")
    assert not used_threads
    assert run_on(Device()) == (expected, True)
