"""Data of many sizes: each is planned once, and memory stays bounded."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import Recording
from tests.helpers.support import calls_of
from tinynet._util import cache
from tinynet._util.cache import Footprint, PlanCache
from tinynet.backends import get_backend
from tinynet.backends.cpu.planning.emit import Emitter
from tinynet.inference.predictor import compile_inference


class Plan:
    def __init__(self, nbytes, working):
        self.nbytes, self.working = nbytes, working

    def footprint(self):
        return Footprint(self.nbytes, self.working)

    def release(self):
        self.working = 0


@pytest.mark.parametrize(("sizes", "most_misses"), [(9, 0), (108, 0), (109, 0.05), (130, 0.4)])
def test_misses_grow_gradually_past_the_budget(sizes, most_misses):
    plans, made, working = PlanCache(), [], cache.PARKED_WORKING_BYTES // 3

    def make():
        made.append(Plan(cache.PARKED_PLAN_BYTES // 100, 0))
        return made[-1]

    for size in list(range(sizes)) * 11:
        plans.get(size, make).working = working
        assert plans.footprint().plan <= 108 * made[0].nbytes
        assert plans.footprint().working <= (8 + 3) * working
    assert len(made) - sizes <= most_misses * 10 * sizes


def test_old_settings_of_one_size_are_dropped():
    plans = PlanCache()
    for setting in range(20):
        plans.get(setting, lambda setting=setting: Plan(setting, 0), size=(28, 28))
    assert [plan.nbytes for plan in plans.values()] == list(range(12, 20))


def work(backend, batches):
    """Return a function that runs all the batches through `fit`, a `Step`, `evaluate` and `predict`."""
    net = tn.Sequential([tn.Conv1D(2, 3, padding="same")], (2, 4), backend=backend, seed=0)
    step = tn.Step(lambda x: net(x) ** 2, tn.SGD(0.01), net)

    def once():
        net.fit([(x, x) for x in batches], loss="mse", progress=False)
        losses = [*map(step, batches), net.evaluate([(x, x) for x in batches], loss="mse").loss]
        return np.concatenate([losses, *(net.predict(x).ravel() for x in batches)])

    return once


def test_a_second_epoch_plans_nothing_and_released_plans_give_the_same():
    rng = np.random.default_rng(0)
    sizes = range(4, 22)  # More sizes than a cache keeps of executables whose footprint is unknown.
    batches = [rng.random((3, 2, size), np.float32) for size in sizes]
    kept = work("auto", batches)
    expected = kept(), kept()
    backend = Recording(get_backend("auto"))
    released = work(backend, batches)
    with calls_of(tn.Graph.trace, Emitter.__init__) as calls:
        work("auto", batches[:1])()
    assert set(calls) == {"Graph.trace", "Emitter.__init__"}
    np.testing.assert_array_equal(released(), expected[0])
    for executable in backend.executables:
        executable.release()
    with calls_of(tn.Graph.trace, Emitter.__init__) as calls:
        np.testing.assert_array_equal(released(), expected[1])
    assert calls == []


def test_a_released_executable_frees_its_memory_and_still_runs(backend):
    net, x = tn.Sequential([tn.Dense(4), tn.Dense(2)], 3, backend=backend), np.ones((5, 3), np.float32)
    executable = compile_inference(net, net.inference(((3,),)))
    expected = executable.run(tn.Data([x], len(x)))
    assert executable.footprint().working or net.backend.name == "numpy"
    executable.release()
    assert executable.footprint().plan > executable.footprint().working == 0
    np.testing.assert_array_equal(executable.run(tn.Data([x], len(x))), expected)
