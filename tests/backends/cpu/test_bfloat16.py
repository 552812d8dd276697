"""Mixed precision. Where the processor or the instruction set has no bfloat16 products, they are emulated."""

import re

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases.linear import random_geometry
from tests.helpers.cpu_plans import FORCINGS, Forcing, Recording, forced, with_machine
from tests.helpers.parity import Case, Trial, assert_close, definition
from tinynet.backends import get_backend
from tinynet.backends.numpy import NumpyBackend

BATCH_FORCINGS = [Forcing(1, 1, 1, True), *(forcing for forcing in FORCINGS if forcing.vectors)]


def mixed(backend, forcing=BATCH_FORCINGS[0], **options):
    return get_backend(forced(backend, forcing, always_bfloat16=True, **options), "mixed")


def to_bfloat16(x):
    """Round to 8 significant bits, ties to even."""
    mantissa, exponent = np.frexp(x)
    return np.float32(np.ldexp(np.rint(mantissa * 256), exponent - 8))


def check_against_rounded_operands(case, backend):
    """Returns the plan. The definition gets operands that are already rounded, and the back end rounds its own."""
    trial, reference = Trial(case, recording := Recording(backend)), Trial(case, NumpyBackend(np.float64))
    reference.x, reference.dy = [*map(to_bfloat16, trial.x)], [*map(to_bfloat16, trial.dy)]
    reference.layers[0].weight = to_bfloat16(reference.layers[0].weight)
    actual, expected = trial.trained(), reference.trained()
    for results in actual, expected:
        results.pop("gradient of bias 1", None)  # a plain sum, with no rounding
    assert_close(actual, expected, 1e-5)
    return recording.explain(case.batch)


LAYERS = {
    "dense": ((38,), tn.Dense(22)),
    "two inputs": ((2,), tn.Dense(2)),
    "padded rows": ((512,), tn.Dense(256)),
    "pointwise": ((18, 3, 5), tn.Conv2D(4, 1)),
    "strided": ((6, 9, 7), tn.Conv2D(18, (3, 5), stride=2, padding="same")),
    "grouped": ((12, 17), tn.Conv1D(6, 20, groups=3, padding="same")),
    "deconvolution": ((4, 4, 5), tn.Deconv2D(6, 3, stride=2)),
}


@pytest.mark.parametrize("forcing", BATCH_FORCINGS, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_each_product_is_exact_on_operands_rounded_to_nearest(name, forcing, cpu_backend):
    shape, layer = LAYERS[name]
    case = Case(name, [shape], 2 * cpu_backend.isa.simd_width + 3, [layer])
    plan = check_against_rounded_operands(case, mixed(cpu_backend, forcing, isolate_buffers=True))
    assert len(re.findall(r"igemm \[.*\] bfloat16x2", plan)) == 3


@pytest.mark.parametrize("seed", range(4000, 4020))
def test_random_geometries(seed, cpu_backend):
    """Odd channel counts and connection tables leave some products in float32."""
    case = random_geometry(seed)
    case.layers[0].activation = None  # rounding would move some values across the kink of a ReLU
    trial = Trial(case, mixed(cpu_backend, BATCH_FORCINGS[seed % len(BATCH_FORCINGS)], isolate_buffers=True))
    assert_close(trial.predicted() | trial.trained(), definition(case), 2e-2)


def test_rounding_keeps_ties_even_and_the_range_of_float32(cpu_backend):
    all_ones_nan = np.uint32(0x7FFFFFFF).view(np.float32)
    values = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 1e-30, 3e38, np.inf, all_ones_nan])
    x = tn.Input(2)
    executable = mixed(cpu_backend).compile(tn.Program((x,), (tn.ops.dense(x, np.float32([[1, 0]])),)))
    (y,) = executable.run(tn.Data([np.stack([values, np.zeros_like(values)], 1)], len(values)))
    np.testing.assert_array_equal(y[:, 0], to_bfloat16(values))


def test_training_repeats_and_follows_float32(cpu_backend):
    x = np.random.default_rng(0).normal(size=(64, 12))

    def trained(backend):
        net = tn.Sequential([tn.Dense(24, activation="tanh"), tn.Dense(12)], 12, backend=backend, seed=0)
        net.predict(x)  # whose rounded weights must not outlive the training
        net.fit(x, x, loss="mse", optimizer=tn.SGD(0.5), batch_size=32, epochs=5, progress=False)
        return net.predict(x)

    first, second = (trained(mixed(cpu_backend, Forcing(1, 2, 1, True))) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    exact = trained(cpu_backend)
    assert 1e-4 < abs(first - exact).max() / abs(exact).max() < 1e-2


def test_it_is_used_only_if_allowed_and_faster(cpu_backend):
    def plan(units, precision, slowdown):
        backend = with_machine(cpu_backend, bfloat16_slowdown=slowdown)
        return tn.Sequential([tn.Dense(units)], units, backend=backend, precision=precision).explain(128)

    assert ("bfloat16x2" in plan(256, "mixed", 1)) == cpu_backend.isa.has_bfloat16
    assert ("all is float32" in plan(256, "mixed", 1)) != cpu_backend.isa.has_int16_dot
    assert "bfloat16x2" not in plan(256, "float32", 1) + plan(256, "mixed", 3) + plan(4, "mixed", 1)
