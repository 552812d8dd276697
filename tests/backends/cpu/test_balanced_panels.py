"""Balanced panels, in floats and in int16: the packed GEMM, its fused update, and Winograd's algorithm on them."""

import random

import numpy as np
import pytest

import tinynet as tn
from tests.backends.cpu.test_winograd import INPUTS, WINDOWS, random_case
from tests.helpers.cpu_plans import Forcing, Recording, forced, with_machine
from tests.helpers.parity import Case, Trial, assert_close, definition
from tinynet.backends import get_backend
from tinynet.backends.numpy import NumpyBackend
from tinynet.ops.reductions import sum_
from tinynet.passes.autodiff import gradients

TOLERANCES = {"float32": 1e-5, "mixed": 2.5e-3}
FORCINGS = [Forcing(1, 1, 1, False), Forcing(3, 2, 1, False), Forcing(2, 1, 3, False), Forcing(1, 2, 2, False)]
precisions = pytest.mark.parametrize("precision", TOLERANCES)


def balanced(backend, precision, forcing=FORCINGS[0], fast=True, l2_bytes=2**20, **options):
    backend = forced(backend, forcing, balanced_panels=True, isolate_buffers=True, **options)
    backend = with_machine(backend, fast_inner_product_speedup=1.25 if fast else 1, l2_bytes=l2_bytes)
    return get_backend(backend, precision)


def float64_twin(case, backend, change):
    """Trials on `backend` and in float64, after `change(trial)` has altered the data of each."""
    trials = Trial(case, backend), Trial(case, NumpyBackend(np.float64))
    for trial in trials:
        change(trial)
    return [trial.trained() for trial in trials]


@precisions
@pytest.mark.parametrize("seed", range(8))
def test_dense_layers_of_any_size(seed, precision, cpu_backend):
    """Sizes past 512 make several passes. A tiny L2 makes several blocks of B, and packs weights in passing."""
    rng = random.Random(seed)
    inputs, outputs = rng.sample([rng.randint(1, 70), rng.choice([rng.randint(1, 70), rng.randint(513, 600)])], 2)
    case = Case("dense", [(inputs,)], rng.randint(1, 110), [tn.Dense(outputs, bias=seed % 3 > 0)])
    backend = balanced(cpu_backend, precision, FORCINGS[seed % 4], seed < 6, rng.choice([2**12, 2**15, 2**20]))
    trial = Trial(case, recording := Recording(backend))
    assert_close(
        trial.trained(), {k: v for k, v in definition(case).items() if k != "prediction 0"}, TOLERANCES[precision]
    )
    plan = recording.explain(case.batch)
    assert "igemm" not in plan
    assert ("balanced int16" if precision == "mixed" else "balanced float") in plan


def test_only_complete_sums_are_clamped(cpu_backend):
    case = Case("clamped", [(600,)], 5, [tn.Dense(9, activation="relu6")], spread=5, trains=False)
    assert_close(Trial(case, balanced(cpu_backend, "float32")).predicted(), definition(case), TOLERANCES["float32"])


@precisions
@pytest.mark.parametrize("seed", range(6))
def test_winograd_on_random_geometries(seed, precision, cpu_backend):
    rng, forcing = random.Random(seed), FORCINGS[seed % 4]._replace(vectors=seed % 3)
    case = random_case(rng, WINDOWS[2 * seed % len(WINDOWS)], one_sample=not forcing.vectors)
    backend = balanced(cpu_backend, precision, forcing, seed < 5, rng.choice([2**10, 2**20]), winograd_tile=4)
    if seed % 2:  # so that the filters are not transformed again for each group of tiles
        backend = get_backend(with_machine(backend, winograd_filter_cycles=1e6), precision)
    trial = Trial(case, recording := Recording(backend))
    assert_close(trial.predicted() | trial.trained(), definition(case), TOLERANCES[precision])
    plan = recording.explain(case.batch).splitlines()
    assert {"balanced" in line for line in plan if "F(4x4" in line} == {True}


@precisions
@pytest.mark.parametrize("kind", INPUTS)
def test_wide_layers_stay_close_to_float64(kind, precision, cpu_backend):
    def change(trial):
        trial.x = [np.float32(INPUTS[kind](np.random.default_rng(0), trial.x[0].shape))]

    backend = balanced(cpu_backend, precision, winograd_tile=4)
    for shape, layer in ((192, 8, 8), tn.Conv2D(16, 3, padding="same")), ((1024,), tn.Dense(16)):
        assert_close(*float64_twin(Case("accuracy", [shape], 2, [layer]), backend, change), TOLERANCES[precision])


@precisions
def test_each_sample_keeps_its_precision_at_any_size_and_zeros_stay_exact(precision, cpu_backend):
    sizes = np.float32([1e-25, 1e-8, 0, 1, 1e25])[:, None]

    def change(trial):
        trial.x[0] *= sizes
        trial.x[0][:, 3] = trial.dy[0][:, 5] = 0

    case = Case("sizes", [(64,)], len(sizes), [tn.Dense(40, bias=False)])
    actual, expected = float64_twin(case, balanced(cpu_backend, precision), change)
    for row, wanted in zip(actual["output 0"], expected["output 0"], strict=True):
        np.testing.assert_allclose(row, wanted, rtol=0, atol=TOLERANCES[precision] * abs(wanted).max())
    np.testing.assert_array_equal(actual["gradient of weight 0"] == 0, expected["gradient of weight 0"] == 0)


@pytest.mark.parametrize("nonzero", [1, 4, 7, 8, 9, 100, 512])
def test_int16_sums_of_parallel_lines_do_not_overflow(nonzero, cpu_backend):
    """Equal entries reach the bound on the norm, and their sizes take its estimate through a whole octave."""
    x = np.float32(np.linspace(1, 2, 32)[:, None] * (np.arange(512) < nonzero))
    sample = tn.Input(512)
    executable = balanced(cpu_backend, "mixed").compile(tn.Program((sample,), (tn.ops.dense(sample, x),)))
    np.testing.assert_allclose(executable.run(tn.Data([x], len(x)))[0], x @ x.T, rtol=1e-3)


def small_network(backend):
    return tn.Sequential([tn.Dense(203, activation="tanh"), tn.Dense(150)], 150, backend=backend, seed=0)


OPTIMIZERS = {
    "adam": (lambda: tn.Adam(1e-2, eps=1e-4), True),
    "momentum": (lambda: tn.SGD(0.5, momentum=0.9), True),
    "clipped": (lambda: tn.SGD(0.5, clip_norm=0.01), False),
    "remainder": (lambda: tn.SGD(0.5), False),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fused_update_repeats_and_follows_numpy(name, cpu_backend):
    """The last batch has fewer blocks. Clipping and a remainder need the whole gradient first."""
    x, (optimizer, is_fused) = np.random.default_rng(0).normal(size=(100, 150)), OPTIMIZERS[name]

    def trained(backend):
        net = small_network(backend)
        net.fit(x, x, loss="mse", optimizer=optimizer(), batch_size=45, progress=False)
        return np.concatenate([layer.weight.ravel() for layer in net.layers])

    threads = int(name == "remainder")
    recording = Recording(balanced(cpu_backend, "float32", FORCINGS[3], l2_bytes=2**15, remainder_threads=threads))
    first, second = trained(recording), trained(recording)
    assert ("with its update" in recording.explain(45)) == is_fused
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, trained("numpy"), rtol=0, atol=1e-6)


@precisions
@pytest.mark.parametrize("size", [1e15, 1e25])
def test_a_gradient_that_would_overflow_stops_its_fused_update(size, precision, cpu_backend):
    """The loss and both operands of the gradient are finite either way."""
    x = tn.Input(70)
    weight = tn.Variable("weight", (70, 70))
    weight.value = np.zeros(weight.shape)
    (gradient,) = gradients(sum_(tn.ops.dense(x, weight) * x, batch=True), [weight])
    program = tn.Program((x,), (), (gradient,), {weight: weight + gradient})
    executable, data = balanced(cpu_backend, precision).compile(program), tn.Data([np.full((4, 70), size)], 4)
    assert "with its update" in executable.explain(4)
    if size**2 < float(np.finfo(np.float32).max):
        executable.run(data, 4)
        np.testing.assert_allclose(weight.value, 4 * size**2, rtol=1e-3)
    else:
        with pytest.raises(tn.NonFiniteError):
            executable.run(data, 4)
        assert not weight.value.any()


def test_the_planner_balances_only_large_products(cpu_backend):
    backend = with_machine(cpu_backend, fast_inner_product_speedup=1.25, l2_bytes=2**20)
    large, small = (tn.Sequential([tn.Dense(units)], units, backend=backend) for units in (512, 8))
    assert "packed_gemm" in large.explain(512, loss="mse")
    assert "packed_gemm" not in large.explain(512) + small.explain(512, loss="mse")


def unscaled_errors(actual, expected):
    """The errors of a matrix, each relative to the largest value in its row or its column, whichever is less."""
    return abs(actual - expected) / np.minimum(*(abs(expected).max(axis, keepdims=True) for axis in (0, 1)))


@pytest.mark.parametrize("size", [30, 1e3, 1e6, 1e12])
@pytest.mark.parametrize("rows", [slice(None), slice(3, 4)], ids=["all units", "one unit"])
@pytest.mark.parametrize("columns", [slice(None), slice(5, 6)], ids=["all samples", "one sample"])
def test_floats_stay_precise_where_tiny_weights_meet_a_huge_input(size, rows, columns, cpu_backend):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((32, 256), np.float32), rng.standard_normal((24, 256), np.float32)
    x[columns, 0] *= size
    weight[rows, 0] /= size
    sample = tn.Input(256)
    executable = balanced(cpu_backend, "float32").compile(tn.Program((sample,), (tn.ops.dense(sample, weight),)))
    actual, expected = executable.run(tn.Data([x], len(x)))[0], x.astype(float) @ weight.T
    if rows.start and columns.start:  # its row and its column have huge results, which set the scale of its error
        assert abs(actual - expected).max() < TOLERANCES["float32"] * abs(expected).max()
    else:
        assert unscaled_errors(actual, expected).max() < TOLERANCES["float32"]


def test_an_outlier_with_no_gradient_leaves_the_weight_gradient_precise(cpu_backend):
    def change(trial):
        trial.x[0][2, 7], trial.dy[0][2] = 1e9, 0

    case = Case("outlier", [(40,)], 64, [tn.Dense(24, bias=False)])
    trained = float64_twin(case, balanced(cpu_backend, "float32", FORCINGS[1]), change)
    assert unscaled_errors(*(each["gradient of weight 0"] for each in trained)).max() < TOLERANCES["float32"]


def rescaled_network(layer, shape, backend, size):
    """One function for any `size`, by which a hidden channel grows and the weights that read it shrink."""
    net = tn.Sequential([layer(40, "relu"), layer(24, "relu"), layer(shape[0], None)], shape, backend=backend, seed=0)
    first, second = (each.weight.copy() for each in net.layers[:2])
    first[0] *= size
    second[:, 0] /= size
    net.layers[0].weight, net.layers[1].weight = first, second
    return net


LAYERS = {
    "dense": (lambda units, activation: tn.Dense(units, activation=activation, bias=False), (64,)),
    "conv": (
        lambda units, activation: tn.Conv2D(units, 3, padding="same", activation=activation, bias=False),
        (9, 4, 4),
    ),
}


@precisions
@pytest.mark.parametrize("kind", LAYERS)
def test_training_follows_numpy_where_a_hidden_channel_is_huge(kind, precision, cpu_backend):
    """In int16, each step is run again. The last is short, and the losses of all must land in their places."""
    layer, shape = LAYERS[kind]
    x = np.random.default_rng(0).standard_normal((80, *shape), np.float32)

    def trained(backend):
        net = rescaled_network(layer, shape, backend, 2.0**20)
        history = net.fit(x, x, loss="mse", optimizer=tn.Adam(1e-9), epochs=2, batch_size=32, progress=False)
        return history["loss"], net.layers[1].weight[:, 0]

    backend = balanced(cpu_backend, precision, winograd_tile=4)
    (losses, weights), (expected_losses, expected_weights) = trained(backend), trained("numpy")
    np.testing.assert_allclose(losses, expected_losses, rtol=TOLERANCES[precision])
    assert abs(weights - expected_weights).mean() < 1e-10  # a step that was lost or done twice would move them by 1e-9


def test_only_the_imprecise_steps_of_a_run_leave_int16(cpu_backend):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((96, 64), np.float32), rng.standard_normal((16, 64), np.float32)
    x[32:64, 0] *= 1e6
    weight[:, 0] /= 1e6
    sample = tn.Input(64)
    y = tn.ops.dense(sample, weight)
    program = tn.Program((sample,), (y, sum_(y, batch=True)))
    executable, expected = balanced(cpu_backend, "mixed").compile(program), x.astype(float) @ weight.T
    actual, totals = executable.run(tn.Data([x], len(x)), 32)
    errors = abs(actual - expected).reshape(3, -1).max(1) / abs(expected).max()
    assert errors.max() < TOLERANCES["mixed"]
    assert min(errors[0], errors[2]) > TOLERANCES["float32"]
    np.testing.assert_allclose(totals.reshape(3, -1).sum(1), actual.reshape(3, -1).sum(1), atol=1e-2)
