"""Random geometries with each buffer in an allocation of its own, filled with NaN.

A result that depends on memory that was never written then fails here, and an overrun, which the workspace would hide,
fails under AddressSanitizer (.ci/sanitizers).
"""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.cases.linear import random_geometry
from tests.helpers.cpu_plans import FORCINGS, check_random_chain, forced
from tests.helpers.parity import check_backend
from tinynet.ir import variable


@pytest.fixture(autouse=True)
def _no_slack_around_variables(monkeypatch):
    """Variables exist before any back end does, so no plan option can remove the slack that aligns them."""
    monkeypatch.setattr(variable, "ALIGNMENT", 1)


shared_geometry = functools.cache(random_geometry)  # so that the instruction sets share a case's definition


def isolating(backend, number):
    """Consecutive numbers take turns with the planner's own partition and each forced one."""
    forcings = [None, *FORCINGS]
    return forced(backend, forcings[number % len(forcings)], isolate_buffers=True)


def test_isolated_buffers_leave_the_workspace_empty(cpu_backend):
    x = tn.Input(5)
    program = tn.Program((x,), (x * 2,))
    assert "workspace 0 KiB" not in cpu_backend.compile(program).explain(3)
    assert "workspace 0 KiB" in isolating(cpu_backend, 0).compile(program).explain(3)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_case_table(case, cpu_backend):
    check_backend(case, isolating(cpu_backend, CASES.index(case)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1070))
def test_random_geometries(seed, cpu_backend):
    check_backend(shared_geometry(seed), isolating(cpu_backend, seed))


@pytest.mark.parametrize("seed", range(3000, 3020))
def test_random_chains(seed, cpu_backend):
    check_random_chain(seed, cpu_backend, isolate_buffers=True)


@functools.cache
def int8_geometry(seed):
    """A second layer makes the first quantize its results into words."""
    case = random_geometry(seed)
    (shape,), (layer,) = case.shapes, case.layers
    layer.activation = tn.Activation("relu") if seed % 4 else None
    x = np.random.default_rng(seed).random((case.batch, *shape), np.float32) - seed % 3 / 4
    net = tn.Sequential([layer, type(layer)(3, 1)], shape, backend="numpy", seed=seed).quantize(x, tolerance=None)
    return net, x, net.predict(x)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2000, 2070))
def test_random_int8_geometries(seed, cpu_backend):
    """Every back end must find the same integers."""
    net, x, expected = int8_geometry(seed)
    assert_allclose(net.to(isolating(cpu_backend, seed)).predict(x), expected, atol=1e-6 * np.abs(expected).max())
