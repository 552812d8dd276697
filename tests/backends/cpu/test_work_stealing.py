"""Calls with several shards for each thread, of which waiting threads steal some."""

import re

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import Forcing, Recording, forced


def trained_weights(backend, samples):
    layers = [
        tn.Conv2D(8, 3, padding="same"),
        tn.BatchNorm(activation="relu"),
        tn.Conv2D(8, 3, padding="same", groups=8, activation="tanh"),
        tn.MaxPool2D(4),
        tn.Flatten(),
        tn.Dense(100),
    ]
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(samples, 2, 16, 32)), rng.normal(size=(samples, 100))
    net = tn.Sequential(layers, x.shape[1:], backend=backend, seed=0)
    net.fit(x, y, loss="mse", optimizer=tn.SGD(0.1), epochs=2, batch_size=samples, progress=False)
    return np.concatenate([weight.ravel() for weight in net.weights.values()])


@pytest.mark.parametrize(
    ("forcing", "winograd_tile"), [(Forcing(1, 2, 1, False), 0), (Forcing(1, 2, 2, True), 4)], ids=str
)
def test_stolen_shards_give_the_same_bits_in_every_run(forcing, winograd_tile, cpu_backend):
    """One thread group has two blocks and the other one, so the latter waits, and steals."""
    samples = 3 * cpu_backend.isa.simd_width
    backend = Recording(forced(cpu_backend, forcing, winograd_tile=winograd_tile))
    first = trained_weights(backend, samples)
    cut = re.findall(rf"(\w+) \[.* {2 * forcing.group_size} shards", backend.explain(samples))
    assert set(cut) >= {"igemm", "elementwise"} | ({"winograd", "winograd_gradient"} if winograd_tile else set())
    np.testing.assert_array_equal(trained_weights(backend, samples), first)
    np.testing.assert_allclose(first, trained_weights("numpy", samples), atol=2e-5)
