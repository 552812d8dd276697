"""The fused kernels for recurrent layers, attention and layer norm, against the definitions that NumPy runs."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import FORCINGS, forced
from tests.helpers.parity import Case, Formula, check_backend
from tinynet import ops
from tinynet.ops.attention import attention


def attending(name, shapes, batch, parameters=(), **settings):
    """Parameters come first among the operands."""

    def function(*tensors):
        return attention(*tensors[len(shapes) :], *tensors[: len(shapes)], **settings)

    return Case(name, shapes, batch, [Formula(function, parameters=parameters)])


def with_mask(layers, x, *states):
    return layers[0](x, x[0], *states)


def with_learned_state(layers, x):
    return layers[0](x, layers[1](x))


def attending_in_a_cell(layers, x, memory):
    def cell(h, step):
        h = attention((h + step)[:, None], memory, memory * 2, heads=2, causal=False)[:, 0]
        return h, h

    return ops.scan(cell, np.zeros(4), x)[1]


CASES = [
    Case("lstm-in-chunks", [(3, 101)], 2, [tn.LSTM(16, sequences=True)]),
    Case("lstm-last-state", [(18, 9)], 35, [tn.LSTM(41, bidirectional=True)]),
    Case("gru-in-chunks", [(2, 19)], 17, [tn.GRU(19, sequences=True, bidirectional=True), tn.GRU(32)]),
    Case(
        "gru-masked",
        [(2, 7), (18,)],
        5,
        [tn.GRU(9, sequences=True, bidirectional=True, states=True, masked=True)],
        with_mask,
    ),
    Case("lstm-masked", [(2, 7), (8,), (8,)], 18, [tn.LSTM(8, states=True, masked=True)], with_mask),
    Case("relu-masked", [(2, 18)], 3, [tn.RNN(20, sequences=True, activation="relu", masked=True)], with_mask),
    Case("one-step", [(1, 1)], 2, [tn.RNN(8), Formula(lambda x, p: p * 1, parameters=[(8,)])], with_learned_state),
    attending("causal", [(6, 70)] * 3, 3, heads=2, causal=True),
    attending("causal-with-few-keys", [(3, 37), (3, 18), (3, 18), (18,)], 18, heads=3, causal=True),
    attending("causal-with-few-queries", [(7, 5), (7, 40), (7, 40)], 2, heads=1, causal=True),
    attending("shared-queries", [(4, 2), (4, 2), (2,)], 19, [(4, 17)], heads=2, causal=False),
    Case("layer-norm", [(5, 75)], 19, [tn.LayerNorm()]),
    Case("layer-norm-of-images", [(17, 3, 5)], 3, [tn.LayerNorm(), tn.LayerNorm()], spread=1e-3),
    Case("attention-in-a-cell", [(4, 3), (4, 5)], 3, [], attending_in_a_cell),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_kernels_match_the_definition(case, cpu_backend):
    """The instruction sets take the forcings in turn."""
    for forcing in FORCINGS[(CASES.index(case) + cpu_backend.isa.index) % 2 :: 2]:
        print(forcing)  # shown if the check fails
        check_backend(case, forced(cpu_backend, forcing, isolate_buffers=True))


def test_training_uses_one_call_for_each_pass(cpu_backend):
    layers = [tn.LSTM(16, sequences=True), tn.MultiHeadAttention(2, causal=True), tn.LayerNorm()]
    plan = tn.Sequential(layers, (3, 16), backend=cpu_backend).explain(4, loss="mse").partition("CPU plan")[2]
    kernels = [name + suffix for name in ("recurrence", "attention", "layer_norm") for suffix in ("", "_gradient")]
    assert [plan.count(f" {kernel} [") for kernel in kernels] == [1] * len(kernels)


def test_tanh_saturates_at_exactly_one(cpu_backend):
    x = tn.Input(4)
    y, slope = tn.Graph(x, [ops.tanh(x), ops.grad(ops.tanh(x), x)], backend=cpu_backend).predict([[-1e30, -10, 10, 50]])
    assert (y.tolist(), slope.tolist()) == ([[-1, -1, 1, 1]], [[0, 0, 0, 0]])
