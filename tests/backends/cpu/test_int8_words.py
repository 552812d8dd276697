"""How int8 activations get into words: rounding, neighbouring columns, padding and reshapes."""

import numpy as np
import pytest

import tinynet as tn
from tests.backends.cpu.test_nchwc import kernels_in, predicted_plan, without_biases
from tests.helpers.cpu_plans import FORCINGS, forced
from tinynet import ops
from tinynet.ir.variable import Variable
from tinynet.ops.integer import quantize


def exact_plan(layers, shape, backend, forcing):
    x = np.random.default_rng(0).normal(size=(3, *shape))
    net = without_biases(tn.Sequential(layers, shape, backend="numpy", seed=0).quantize(x, tolerance=None))
    return predicted_plan(net, 1.5 * x, forced(backend, forcing, isolate_buffers=True), 0)


@pytest.mark.parametrize("rectified", [False, True])
@pytest.mark.parametrize("forcing", FORCINGS[3:5], ids=str)
def test_ties_round_away_from_zero(forcing, rectified, cpu_backend):
    ties = np.arange(-129, 129, dtype=np.float32) + 0.5
    x = np.stack([ties, np.nextafter(ties, -999), np.nextafter(ties, 999), ties * 1e30])
    values, identity = tn.Input(ties.shape), Variable("identity", (len(ties), len(ties)), dtype="int8")
    identity.value = np.eye(len(ties))
    net = tn.Graph(values, ops.dense(quantize(ops.relu(values) if rectified else values, scale=1.0), identity))
    steps = np.trunc(x + np.copysign(0.5, x, dtype=np.float64)).clip(0 if rectified else -127, 127)
    np.testing.assert_array_equal(net.to(forced(cpu_backend, forcing)).predict(x), steps)


@pytest.mark.parametrize(
    ("forcing", "kernel", "stride", "shape"),
    [(0, 2, 1, (9, 40)), (1, 3, 2, (7, 9)), (2, 5, 1, (21,)), (3, 4, 2, (8, 19)), (4, 9, 4, (70,)), (5, 3, 1, (9, 8))],
)
def test_one_channel_fills_words_with_its_neighbours(forcing, kernel, stride, shape, cpu_backend):
    conv = (tn.Conv1D, tn.Conv2D)[len(shape) - 1]
    plan = exact_plan([conv(5, kernel, stride=stride, padding="same")], (1, *shape), cpu_backend, FORCINGS[forcing])
    assert kernels_in(plan)[:2] == ["pack_input", "quantize"]
    assert ("int16x2" not in plan) == (
        cpu_backend.isa.name == "neondot" or (kernel > 2 and "vnni" in cpu_backend.isa.name)
    )


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("forcing", FORCINGS[2:5], ids=str)
def test_an_epilogue_quantizes_through_a_reshape(forcing, activation, cpu_backend):
    layers = [tn.Conv2D(8, 1, activation=activation), tn.Flatten(), tn.Dense(7), tn.Dense(72, activation=activation)]
    plan = exact_plan([*layers, tn.Reshape((12, 2, 3)), tn.Conv2D(3, 2)], (3, 4, 5), cpu_backend, forcing)
    assert kernels_in(plan).count("quantize") == 1
