"""Batch norms and ReLU gradients inside the kernels of large layers, and training on max pooling's winners."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import Forcing, Recording, forced, with_machine
from tests.helpers.parity import Case, Trial, assert_close, chain, definition
from tinynet.backends.numpy import NumpyBackend

FORCINGS = [Forcing(1, 2, 1, False), Forcing(2, 1, 3, False), Forcing(1, 2, 2, False)]


def normalized(layer, activation="relu"):
    return [layer, tn.BatchNorm(), tn.Activation(activation)]


def check(case, backend):
    """Returns the lines of the plan."""
    trial = Trial(case, recording := Recording(backend))
    expected = {name: array for name, array in definition(case).items() if not name.startswith("prediction")}
    assert_close(trial.trained(), expected)
    return recording.explain(case.batch).partition("CPU plan")[2].splitlines()


def elementwise_calls(plan, instruction):
    return sum("elementwise" in line and instruction in line for line in plan)


def trained_case(name, shape, batch, layers, wiring=chain):
    return Case(name, [shape], batch, layers, wiring)


ABSORBING = {
    "relu": [tn.Conv2D(19, 3, activation="relu"), tn.Conv2D(5, 3, padding="same")],
    "batch norm": [*normalized(tn.Conv2D(19, 2)), tn.Conv2D(5, 3, padding="same")],
    "relu6 and a stride": [*normalized(tn.Conv2D(19, 2), "relu6"), tn.Conv2D(18, 4, stride=2, padding="same")],
    "deconvolution": [*normalized(tn.Conv2D(19, 2)), tn.Deconv2D(18, 4, stride=2, padding="same")],
}


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("number", range(len(ABSORBING)), ids=list(ABSORBING))
def test_winograd_absorbs_both_neighbours(number, balanced, cpu_backend):
    """The last block is partly empty. Without balanced panels, a tiny L2 cuts the channels into slices."""
    name, layers = list(ABSORBING.items())[number]
    backend = forced(cpu_backend, FORCINGS[number % 3], winograd_tile=4, balanced_panels=balanced, isolate_buffers=True)
    backend = backend if balanced else with_machine(backend, l2_bytes=1024, winograd_filter_bytes=20_000)
    plan = check(
        trained_case(name, (2, 7, 6), 2 * cpu_backend.isa.simd_width + 3, [*layers, tn.Activation("tanh")]), backend
    )
    assert not elementwise_calls(plan, "relu")


@pytest.mark.parametrize("forcing", FORCINGS, ids=str)
def test_the_packed_gemm_absorbs_the_gradient_of_a_relu(forcing, cpu_backend):
    layers = [tn.Dense(21, activation="relu"), tn.Dense(530)]
    backend = forced(cpu_backend, forcing, balanced_panels=True, isolate_buffers=True)
    assert not elementwise_calls(check(trained_case("dense", (7,), 53, layers), backend), "relu")


def test_many_blocks_share_one_transform_of_the_filters(cpu_backend):
    x = np.random.default_rng(0).normal(size=(4 * cpu_backend.isa.simd_width, 3, 8, 8))

    def trained(backend):
        net = tn.Sequential(
            [tn.Conv2D(6, 3, activation="tanh"), tn.Deconv2D(3, 3)], x.shape[1:], backend=backend, seed=0
        )
        net.fit(x, x, loss="mse", optimizer=tn.SGD(0.5), batch_size=len(x), epochs=3, progress=False)
        return net.layers[0].weight

    recording = Recording(forced(cpu_backend, FORCINGS[0], winograd_tile=4))
    np.testing.assert_allclose(trained(recording), trained("numpy"), atol=1e-6)
    once, _, per_block = recording.explain(len(x)).partition("(for each block)")
    assert (once.count("winograd_filters"), per_block.count("winograd_filters")) == (3, 0)


def with_skip(layers, x):
    y = chain(layers[:-1], x)
    return layers[-1](y), y


POOLED = {
    "relu": ([tn.Conv2D(9, 2, activation="relu"), tn.MaxPool2D(2)], chain),
    "batch norm": ([*normalized(tn.Conv2D(9, 2)), tn.MaxPool2D(2), tn.Conv2D(4, 2)], chain),
    "relu6 and overlaps": ([*normalized(tn.Conv2D(9, 2), "relu6"), tn.MaxPool2D(3, stride=2, padding="same")], chain),
    "skip connection": ([*normalized(tn.Conv2D(9, 2)), tn.MaxPool2D(2)], with_skip),
}


@pytest.mark.parametrize("vectors", [0, 1])
@pytest.mark.parametrize("name", POOLED)
def test_pooling_sends_gradients_to_the_same_cells(name, vectors, cpu_backend):
    """Batch norm's weights are positive, negative and zero, and large enough to reach the bound of ReLU6."""
    case = trained_case(name, (2, 8, 7), 19, *POOLED[name])
    backend = forced(cpu_backend, Forcing(vectors, 2, 1, False), isolate_buffers=True)
    trials = (
        Trial(case, recording := Recording(with_machine(backend, l2_bytes=1024))),
        Trial(case, NumpyBackend(np.float64)),
    )
    for trial in trials:
        for norm in (layer for layer in trial.layers if isinstance(layer, tn.BatchNorm)):
            norm.weight, norm.bias = np.arange(-4.0, 5), np.full(9, 0.25)
    assert_close(*(trial.trained() for trial in trials))
    program = recording.explain(case.batch).partition("CPU plan")[0].splitlines()
    masks = [line for line in program if "where(" in line or "relu_backward(" in line]
    assert any(line.endswith("[N,9,7,6]") for line in masks) == (name == "skip connection")
