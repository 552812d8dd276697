"""Batches whose last samples are blocks of one sample, and steps that one thread runs for all."""

import numpy as np
import pytest

import tinynet as tn
from benchmarks.calibration.programs import training_program
from benchmarks.workloads import WORKLOADS
from tests.helpers.cpu_plans import Forcing, Recording, forced


def images():
    return (2, 6, 20), [
        tn.Conv2D(5, 3, padding="same"),
        tn.BatchNorm(activation="relu"),
        tn.Dropout(0.25),
        tn.Deconv2D(18, 2, stride=(1, 2), activation="tanh"),
        tn.MaxPool2D(3),
        tn.Flatten(),
        tn.Dense(3),
    ]


def sequences():
    return (4, 5), [tn.Conv1D(4, 1), tn.LayerNorm(), tn.GRU(16), tn.Flatten(), tn.Dense(3)]


def trained_weights(model, backend, batch, samples):
    shape, layers = model()
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(samples, *shape)), rng.normal(size=(samples, 3))
    net = tn.Sequential(layers, shape, backend=backend, seed=0)
    net.fit(x, y, loss="mse", optimizer=tn.SGD(0.02), batch_size=batch, progress=False)
    return np.concatenate([weight.ravel() for weight in net.weights.values()])


@pytest.mark.parametrize(
    ("model", "forcing", "threads", "last_step"),
    [
        (images, Forcing(1, 2, 1, True), 2, -2),  # the last step's remainder is too short for both threads
        (images, Forcing(2, 1, 3, False), 1, -5),  # and here it has none
        (sequences, Forcing(1, 2, 2, False), 3, -1),
    ],
)
def test_a_remainder_trains_like_the_definition_whoever_runs_it(model, forcing, threads, last_step, cpu_backend):
    batch = 2 * cpu_backend.isa.simd_width + 3
    options = {"remainder_threads": threads, "isolate_buffers": True}
    shared, alone = (Recording(forced(cpu_backend, forcing, shares_steps=way, **options)) for way in (True, False))
    weights = trained_weights(model, shared, batch, 2 * batch + last_step)
    assert f"a remainder of 3 samples on {threads} thread" in shared.explain(batch)
    np.testing.assert_allclose(weights, trained_weights(model, "numpy", batch, 2 * batch + last_step), atol=1e-5)
    np.testing.assert_array_equal(trained_weights(model, alone, batch, 2 * batch + last_step), weights)


def test_trials_of_running_alone_change_no_bit(cpu_backend):
    """A hundred short steps include a trial."""
    paced, shared = (forced(cpu_backend, Forcing(1, 1, 2, False), shares_steps=way) for way in (None, True))
    np.testing.assert_array_equal(trained_weights(sequences, paced, 2, 200), trained_weights(sequences, shared, 2, 200))


@pytest.mark.parametrize(("value", "message"), [(np.nan, "holds nan"), (1e30, "gradient|loss")])
def test_a_bad_sample_in_the_remainder_stops_the_step(value, message, cpu_backend):
    x = np.ones((cpu_backend.isa.simd_width + 1, 20), np.float32)
    x[-1] = value
    net = tn.Sequential(
        [tn.Dense(20)], (20,), backend=forced(cpu_backend, Forcing(1, 1, 2, False), remainder_threads=1)
    )
    before = net.layers[0].weight.copy()
    with pytest.raises(ValueError, match=message):
        net.fit(x, np.ones_like(x), loss="mse", optimizer=tn.SGD(0.1), batch_size=len(x), shuffle=False, progress=False)
    np.testing.assert_array_equal(net.layers[0].weight, before)


def test_the_planner_gives_one_sample_no_block_of_its_own(cpu_backend):
    executable = cpu_backend.compile(training_program(WORKLOADS["signal"]))
    assert "a remainder of 1 sample" in executable.explain(cpu_backend.isa.simd_width + 1)
    assert "remainder" not in executable.explain(2 * cpu_backend.isa.simd_width)
