"""Using a model while another thread trains it. A back end that pauses within a step forces each race."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import tinynet as tn
from tinynet.backends.numpy import NumpyBackend
from tinynet.ir import locks

X = np.ones((1, 1))
SHORT_WAIT, TIMEOUT = 0.03, 30  # seconds


class PausingBackend(NumpyBackend):
    """Pauses each training step with a wrong value in the weights, until `resume` is set."""

    def __init__(self):
        super().__init__()
        self.paused, self.resume, self.before_reading = threading.Event(), threading.Event(), lambda: None

    def compile(self, program):
        executable = super().compile(program)
        run, weights = executable.run, [variable for variable in program.updates if variable.learned]

        def run_with_pause(*arguments):
            if not weights:
                self.before_reading()
                return run(*arguments)
            weights[0].host()[...] += 1000
            self.paused.set()
            assert self.resume.wait(TIMEOUT)
            weights[0].host()[...] -= 1000
            return run(*arguments)

        executable.run = run_with_pause
        return executable


def model():
    return tn.Sequential([tn.Dense(1, bias=False, weight_init="ones")], 1, backend=PausingBackend())


def halve_weight(net):
    net.fit(X, X * 0, loss="mse", optimizer=tn.SGD(0.25), progress=False)


def read_from_saved_file(net, path):
    net.save(path)
    return tn.load(path).predict(X).item()


def read_as_a_fork_would(net, _):
    """Run the fork handlers without forking, which is unsafe in a test process that has other threads."""
    locks._before_fork()
    weight = net.layers[0].variables["weight"].host().item()
    locks._after_fork_in_parent()
    return weight


@pytest.mark.parametrize(
    "read",
    [
        lambda net, _: net.predict(X).item(),
        lambda net, _: net.evaluate(X, X * 0, loss="mae").loss,
        lambda net, _: net.layers[0].weight.item(),
        read_from_saved_file,
        read_as_a_fork_would,
    ],
)
def test_readers_wait_for_the_step_and_other_models_do_not(read, tmp_path):
    net = model()
    with ThreadPoolExecutor(2) as pool:
        training = pool.submit(halve_weight, net)
        assert net.backend.paused.wait(TIMEOUT)
        reading = pool.submit(read, net, tmp_path / "a.safetensors")
        wait([reading], SHORT_WAIT)
        assert model().evaluate(X, X * 0, loss="mae").loss == 1
        net.backend.resume.set()
        assert (reading.result(), training.result()) == (0.5, None)
    assert not locks.queue


def test_a_prediction_is_repeated_if_a_step_starts_during_it():
    net = model()
    with ThreadPoolExecutor(1) as pool:

        def start_training():
            net.backend.before_reading = lambda: None
            pool.submit(halve_weight, net)
            assert net.backend.paused.wait(TIMEOUT)
            threading.Timer(SHORT_WAIT, net.backend.resume.set).start()

        net.backend.before_reading = start_training
        assert net.predict(X).item() == 0.5
