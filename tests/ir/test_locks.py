"""Using a model while another thread trains it. A back end that stops in the middle of a step makes the race sure."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import tinynet as tn
from tinynet.backends.numpy import NumpyBackend
from tinynet.ir import locks

X = np.ones((1, 1))
BRIEFLY, PATIENCE = 0.03, 30  # seconds


class Halting(NumpyBackend):
    """Spoils the weights during a training step, until `resume` is set."""

    def __init__(self):
        super().__init__()
        self.halted, self.resume, self.before_reading = threading.Event(), threading.Event(), lambda: None

    def compile(self, program):
        executable = super().compile(program)
        run, weights = executable.run, [variable for variable in program.updates if variable.learned]

        def halting(*arguments):
            if not weights:
                self.before_reading()
                return run(*arguments)
            weights[0].host()[...] += 1000
            self.halted.set()
            assert self.resume.wait(PATIENCE)
            weights[0].host()[...] -= 1000
            return run(*arguments)

        executable.run = halting
        return executable


def model():
    return tn.Sequential([tn.Dense(1, bias=False, weight_init="ones")], 1, backend=Halting())


def halve(net):
    net.fit(X, X * 0, loss="mse", optimizer=tn.SGD(0.25), progress=False)


def saved(net, path):
    net.save(path)
    return tn.load(path).predict(X).item()


def forked(net, _):
    locks._before_fork()
    weight = net.layers[0].variables["weight"].host().item()
    locks._forking.lock.__exit__()
    return weight


@pytest.mark.parametrize(
    "read",
    [
        lambda net, _: net.predict(X).item(),
        lambda net, _: net.evaluate(X, X * 0, loss="mae").loss,
        lambda net, _: net.layers[0].weight.item(),
        saved,
        forked,
    ],
)
def test_readers_wait_for_the_step_and_other_models_do_not(read, tmp_path):
    net = model()
    with ThreadPoolExecutor(2) as pool:
        training = pool.submit(halve, net)
        assert net.backend.halted.wait(PATIENCE)
        reading = pool.submit(read, net, tmp_path / "a.safetensors")
        wait([reading], BRIEFLY)
        assert model().evaluate(X, X * 0, loss="mae").loss == 1
        net.backend.resume.set()
        assert (reading.result(), training.result()) == (0.5, None)
    assert not locks.queue


def test_a_prediction_that_a_step_overtakes_is_made_again():
    net = model()
    with ThreadPoolExecutor(1) as pool:

        def start_training():
            net.backend.before_reading = lambda: None
            pool.submit(halve, net)
            assert net.backend.halted.wait(PATIENCE)
            threading.Timer(BRIEFLY, net.backend.resume.set).start()

        net.backend.before_reading = start_training
        assert net.predict(X).item() == 0.5
