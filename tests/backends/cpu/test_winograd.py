"""Winograd's algorithm: its results under every blocking, its accuracy, and where the planner chooses it."""

import random
import re

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import FORCINGS, Forcing, Recording, forced, with_machine
from tests.helpers.parity import Case, Trial, assert_close, definition
from tinynet.backends.cpu import CpuBackend, PlanOptions
from tinynet.backends.cpu.isa import Tile
from tinynet.backends.numpy import NumpyBackend

TOLERANCE = 1e-5
WINOGRAD_FORCINGS = [forcing._replace(across_channels=False) for forcing in FORCINGS]


def kernels_in(plan):
    return set(re.findall(r"(winograd\w*) \[", plan))


# The kernel, the stride and the dilation. The most common comes first, twice.
WINDOWS = [(3, 1, 1)] * 2 + [(3, 1, (2, 3)), (4, 2, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1)]
WINDOWS += [((2, 4), (1, 2), 1), ((4, 3), 1, 1), ((3, 6), (1, 3), (1, 2))]
FLAT_WINDOWS = [(3, 1, 1), (9, 1, 1), (5, 1, 2), (4, 2, 1), (7, 3, 1), (2, 1, 4)]


def random_case(rng, window, one_sample):
    kernel, stride, dilation = window
    padding = rng.choice(["same", "valid", [(rng.randint(0, 3), rng.randint(0, 1)), (rng.randint(0, 1), 3)]])
    options = {"stride": stride, "dilation": dilation, "padding": padding, "bias": rng.random() < 0.7}
    layer = rng.choice([tn.Conv2D, tn.Deconv2D])(rng.randint(1, 37), kernel, **options)
    shape = rng.randint(1, 37), rng.randint(7, 9), rng.randint(12, 35 if one_sample else 13)
    return Case("winograd", [shape], 2 if one_sample else rng.choice([2, 17]), [layer])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(44))
def test_random_geometries_under_any_blocking(seed, cpu_backend):
    """Buffers are isolated, as in test_bounds.py. A tiny L2 cuts the channels into slices."""
    rng, window = random.Random(seed), WINDOWS[seed % len(WINDOWS)]
    forcing = WINOGRAD_FORCINGS[seed // 2 % len(WINOGRAD_FORCINGS)]._replace(vectors=rng.randint(1, 2) * (seed % 2))
    case, tile = random_case(rng, window, one_sample=not forcing.vectors), rng.choice([2, 4, 4])
    max_tile = rng.choice([None, Tile(rng.randint(2, 12), rng.randint(1, 4))])
    backend = forced(cpu_backend, forcing, winograd_tile=tile, max_tile=max_tile, isolate_buffers=True)
    if rng.random() < 0.5:
        backend = with_machine(backend, l2_bytes=1024, winograd_filter_bytes=20_000)
    if rng.random() < 0.5:  # so that the filters are not transformed again for each group of tiles
        backend = with_machine(backend, winograd_filter_cycles=1e6)
    trial = Trial(case, recording := Recording(backend))
    assert_close(trial.predicted() | trial.trained(), definition(case), TOLERANCE)
    assert kernels_in(recording.explain(case.batch)) >= {"winograd", "winograd_gradient"}


@pytest.mark.parametrize("seed", range(12))
def test_flat_forms_on_signals_and_on_filters_of_one_row(seed, cpu_backend):
    rng, (kernel, stride, dilation) = random.Random(seed), FLAT_WINDOWS[seed % len(FLAT_WINDOWS)]
    forcing = WINOGRAD_FORCINGS[seed % len(WINOGRAD_FORCINGS)]._replace(vectors=seed // len(FLAT_WINDOWS))
    options = {"stride": stride, "dilation": dilation, "padding": rng.choice(["same", "valid"])}
    shape, channels = (rng.randint(1, 37), rng.randint(20, 90)), rng.randint(1, 37)
    layer = rng.choice([tn.Conv1D, tn.Deconv1D])(channels, kernel, **options)
    if stride == 1 and rng.random() < 0.5:
        layer, shape = tn.Conv2D(channels, (1, kernel), **options), (shape[0], 3, shape[1])
    case = Case("flat", [shape], 17 if forcing.vectors else 2, [layer])
    trial = Trial(case, recording := Recording(forced(cpu_backend, forcing, winograd_tile=4, isolate_buffers=True)))
    assert_close(trial.predicted() | trial.trained(), definition(case), TOLERANCE)
    assert re.search(r"winograd_gradient .* F\(1x4, 1x\d\)", recording.explain(case.batch))


@pytest.mark.parametrize("vectors", [0, 1])
def test_only_complete_sums_are_clamped(vectors, cpu_backend):
    layers = [tn.Conv2D(20, 3, activation="relu6"), tn.Conv2D(5, 4, stride=2, activation="relu")]
    case = Case("clamped", [(40, 8, 9)], 2, layers, spread=5, trains=False)
    backend = with_machine(forced(cpu_backend, Forcing(vectors, 1, 1, False), winograd_tile=4), l2_bytes=1024)
    assert_close(Trial(case, backend).predicted(), definition(case), TOLERANCE)


INPUTS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "large mean": lambda rng, shape: rng.normal(1000, 1, shape),
    "pixels": lambda rng, shape: rng.integers(0, 256, shape),
}


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("window", [(3, 1, 4), (4, 2, 4), (5, 1, 2), ((1, 10), 1, 4)], ids=str)
def test_wide_layers_stay_close_to_float64(kind, window, cpu_backend):
    case = Case("accuracy", [(192, 8, 8)], 2, [tn.Conv2D(16, window[0], stride=window[1], padding="same")])
    backend = forced(cpu_backend, Forcing(1, 1, 1, False), winograd_tile=window[2])
    trials = Trial(case, backend), Trial(case, NumpyBackend(np.float64))
    for trial in trials:
        trial.x = [np.float32(INPUTS[kind](np.random.default_rng(0), trial.x[0].shape))]
    assert_close(*(trial.trained() for trial in trials), TOLERANCE / 2)


def test_training_repeats_bit_for_bit_and_predictions_follow_the_new_weights(cpu_backend):
    x = np.random.default_rng(0).normal(size=(40, 5, 9, 9))

    def trained(backend):
        layers = [tn.Conv2D(18, 3, activation="tanh"), tn.Deconv2D(5, 3)]
        net = tn.Sequential(layers, x.shape[1:], backend=backend, seed=0)
        net.predict(x)
        net.fit(x, x, loss="mse", optimizer=tn.SGD(0.1), batch_size=36, epochs=2, progress=False)
        return net.predict(x)

    backend = forced(cpu_backend, Forcing(1, 2, 2, False), winograd_tile=4)
    recording = Recording(with_machine(backend, winograd_filter_cycles=1e6))  # which rules out fusing the filters
    first, second = trained(recording), trained(recording)
    assert "winograd_filters" in kernels_in(recording.explain(36))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, trained("numpy"), atol=TOLERANCE * abs(first).max())


def plan_of(layers, shape, backend, batch):
    recording = Recording(backend)
    tn.Sequential(layers, shape, backend=recording, seed=0).predict(np.zeros((1, *shape)))
    return recording.explain(batch)


@pytest.mark.parametrize("batch", [1, 32])
def test_the_planner_chooses_it_for_many_channels_only(batch, cpu_backend):
    assert "F(4x4, 3x3)" in plan_of([tn.Conv2D(48, 3, padding="same")], (48, 32, 32), cpu_backend, batch)
    assert not kernels_in(plan_of([tn.Conv2D(48, 3, padding="same")], (1, 32, 32), cpu_backend, batch))


def test_transformed_filters_are_kept_only_within_a_budget(cpu_backend):
    backend = CpuBackend(cpu_backend.isa.family, cpu_backend.isa.name, options=PlanOptions(winograd_tile=4))
    layers = [tn.Conv2D(16, 3, padding="same") for _ in range(4)]
    plan = plan_of(layers, (16, 16, 16), with_machine(backend, winograd_filter_bytes=40_000), 16)
    setup, _, per_block = plan.partition("(for each block)")
    assert (setup.count("winograd_filters"), per_block.count("winograd_filters")) == (1, 3)
