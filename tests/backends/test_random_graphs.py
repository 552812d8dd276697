"""A short run of the random-graph tester, injected faults that it must find, and the rounding of recomputed values."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.parity import Case, Formula, check_backend
from tests.helpers.random_graphs.checking import faults
from tinynet import ops
from tinynet.backends import get_backend
from tinynet.backends.cpu.kernels import bytecode
from tinynet.backends.cpu.planning import analysis
from tinynet.ops.pointwise import divide
from tinynet.passes import fusion
from tinynet.passes.fusion import FusedKernel
from tinynet.passes.schedule import schedule

RECOMPUTING_SEEDS = [2, 67, 76, 82, 221, 229, 266, 280]  # their graphs compare a recomputed value with its maximum
SEEDS = [*RECOMPUTING_SEEDS, *range(16, 21)]


def test_random_graphs_train_as_in_float64(backend):
    for seed in [67] if backend.name == "vulkan" else SEEDS:  # a software device compiles for seconds
        assert faults(seed, [backend]) == []


@pytest.fixture
def _repeat_anything(monkeypatch):
    """Inject a fault: let fusion recompute any value, including the input of a maximum."""
    monkeypatch.setattr(fusion, "wrongly_repeated", lambda *_: set())


@pytest.mark.usefixtures("_repeat_anything")
def test_loops_round_alike_even_where_a_maximum_reads_a_repeated_value(cpu_backend):
    for seed in RECOMPUTING_SEEDS[:4]:
        assert faults(seed, [cpu_backend]) == []


@pytest.mark.usefixtures("_repeat_anything")
def test_the_tester_names_the_node_that_meets_two_roundings(monkeypatch):
    def choose_fmas_for_each_loop(loop, homes, fused):
        return bytecode.compile_kernel(loop, homes, bytecode.fused_products([loop]))

    monkeypatch.setattr(analysis, "compile_kernel", choose_fmas_for_each_loop)
    (fault,) = faults(67, [get_backend("auto")])
    assert "the first wrong node is #14 equal(#12 add (2,), #13 max (1,))" in fault


def test_the_tester_notices_an_error_of_one_part_in_a_thousand():
    class InexactBackend(tn.Backend):
        name = "inexact"

        def compile(self, program):
            updates = {v: v + (new - v) * 1.001 for v, new in program.updates.items()}
            return exact.compile(tn.Program(program.inputs, program.outputs, program.checked, updates))

    exact = get_backend("numpy")
    (fault,) = faults(67, [InexactBackend()])
    assert "step 1: the new" in fault


def test_a_maximum_finds_its_winner_after_a_fused_multiply_add(backend):
    def wiring(layers, image):
        conv, norm, pool = layers
        h = conv(image)
        return pool(h + norm(h))

    check_backend(Case("winner", [(3, 6, 6)], 8, [tn.Conv2D(8, 3), tn.L2Norm(), tn.GlobalMaxPool2D()], wiring), backend)


def test_a_softmax_of_huge_recomputed_logits_is_finite(backend):
    def formula(x, gain):
        product = x * gain
        return ops.softmax(product + 1e9) + ops.tanh(product)

    net = tn.Sequential([Formula(formula, parameters=[()])], (20,), backend=backend, seed=0)
    x = np.random.default_rng(0).normal(0, 1e12, (8, 20))
    np.testing.assert_allclose((net.predict(x) - np.sign(x * net.layers[0].variables["p0"].value)).sum(1), 1, atol=1e-4)


def test_a_quotient_that_two_loops_read_is_computed_once():
    x = tn.Input((4, 5))
    quotient = x / 3
    program = tn.Program((x,), (quotient - ops.sum(quotient * 2),)).lower()
    loops = [kernel for kernel in schedule(program).compute if isinstance(kernel, FusedKernel)]
    assert len(loops) > 1
    assert sum(node.op is divide for loop in loops for node in loop.nodes) == 1
