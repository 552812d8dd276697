"""Chains of calls that treat channels separately, which run for a few channels at a time."""

import re

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import Forcing, Recording, forced, with_machine


def trained_weights(backend):
    layers = [
        tn.Conv2D(24, 1),
        tn.BatchNorm(activation="relu"),
        tn.Conv2D(24, 3, stride=2, padding="same", groups=24),
        tn.BatchNorm(activation="relu"),
        tn.Conv2D(16, 3, padding="same", groups=8),
        tn.BatchNorm(activation="relu"),
        tn.MaxPool2D(2),
    ]
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(37, 2, 8, 7)), rng.normal(size=(37, 16, 2, 2))
    net = tn.Sequential(layers, x.shape[1:], backend=backend, seed=0)
    net.fit(x, y, loss="mse", optimizer=tn.SGD(0.1), epochs=2, batch_size=len(x), progress=False)
    return np.concatenate([weight.ravel() for weight in net.weights.values()])


@pytest.fixture(scope="module")
def expected():
    return trained_weights("numpy")


@pytest.mark.parametrize("forcing", [Forcing(1, 1, 1, False), Forcing(2, 2, 2, False)], ids=str)
def test_chains_match_the_definition(forcing, cpu_backend, expected):
    """With a tiny L2, every call that can be in a chain is. The last block is partial, and the buffers hold NaN."""
    backend = Recording(with_machine(forced(cpu_backend, forcing, isolate_buffers=True), l2_bytes=256))
    np.testing.assert_allclose(trained_weights(backend), expected, atol=2e-5)
    lengths = re.findall(r"begins a chain of (\d+) calls", backend.explain(37))
    assert max(map(int, lengths)) >= 5


def test_a_tensor_within_a_chain_is_never_held_whole(cpu_backend):
    def workspace_kibibytes(backend):
        recording, x = Recording(forced(backend, Forcing(1, 1, 1, False))), np.ones((1, 64, 16, 16))
        layers = [tn.Activation("tanh"), tn.Conv2D(64, 3, padding="same", groups=64), tn.MaxPool2D(8)]
        tn.Sequential(layers, x.shape[1:], backend=recording).predict(x)
        return int(re.search(r"workspace ([\d,]+) KiB", recording.explain(1))[1].replace(",", ""))

    chained = workspace_kibibytes(with_machine(cpu_backend, l2_bytes=2**16))
    assert chained < 0.6 * workspace_kibibytes(with_machine(cpu_backend, chained_l2_fraction=1000))
