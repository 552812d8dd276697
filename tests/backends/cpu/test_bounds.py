"""Random geometries with each buffer in an allocation of its own, filled with NaN.

A result that depends on memory that was never written then fails here, and an overrun, which the workspace would hide,
fails under AddressSanitizer (.ci/sanitizers).
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinynet as tn
from tests.backends.cpu.test_plans import WAYS, check_chain, force
from tests.helpers.cases import CASES, random_geometry
from tests.helpers.parity import check_backend
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.plan_builder import WORD, PlanBuilder
from tinynet.ir import variable


@pytest.fixture(autouse=True)
def _separate_buffers(monkeypatch):
    assign_addresses = PlanBuilder._assign_addresses

    def separate(builder):
        refs = [(ref, buffer, ref["offset"]) for ref, buffer in builder._refs if buffer.array is None]
        assign_addresses(builder)
        for ref, buffer, offset in refs:
            words = builder._block_words(buffer) * (ceil_div(builder.blocks, builder.teams) if ref.get("round") else 1)
            if buffer.batched and any(stage % 2 == 0 for stage, _ in buffer.uses):
                words = buffer.size * builder.blocks
            elif buffer.batched:
                words, ref["team"] = words * builder.teams, words * WORD
            if buffer.array is None:
                buffer.array = np.full(words, np.nan, np.float32)
            ref |= {"base": 0, "offset": buffer.array.ctypes.data + offset}
        return 1

    monkeypatch.setattr(PlanBuilder, "_assign_addresses", separate)
    monkeypatch.setattr(variable, "ALIGNMENT", 1)  # leaves no spare word around weights and constants


def divide(number, backend, monkeypatch):
    """Numbers in a row go through the ways of dividing a batch, and the one that would be chosen."""
    if way := [None, *WAYS][number % (len(WAYS) + 1)]:
        force(way, backend, monkeypatch)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_case_table(case, cpu_backend, monkeypatch):
    divide(CASES.index(case), cpu_backend, monkeypatch)
    check_backend(case, cpu_backend)


@pytest.mark.parametrize("seed", range(1000, 1070))
def test_random_geometries(seed, cpu_backend, monkeypatch):
    divide(seed, cpu_backend, monkeypatch)
    check_backend(random_geometry(seed), cpu_backend)


@pytest.mark.parametrize("seed", range(3000, 3020))
def test_random_chains(seed, cpu_backend, monkeypatch):
    check_chain(seed, cpu_backend, monkeypatch)


@pytest.mark.parametrize("seed", range(2000, 2070))
def test_random_int8_geometries(seed, cpu_backend, monkeypatch):
    """A second layer makes the first pack its results. Every back end must find the same integers."""
    case = random_geometry(seed)
    (shape,), (layer,) = case.shapes, case.layers
    layer.activation = tn.Activation("relu") if seed % 4 else None
    x = np.random.default_rng(seed).random((case.batch, *shape), np.float32) - seed % 3 / 4
    net = tn.Sequential([layer, type(layer)(3, 1)], shape, backend="numpy", seed=seed).quantize(x, tolerance=None)
    expected = net.predict(x)
    divide(seed, cpu_backend, monkeypatch)
    assert_allclose(net.to(cpu_backend).predict(x), expected, atol=1e-6 * np.abs(expected).max())
