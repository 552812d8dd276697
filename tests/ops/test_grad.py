"""`ops.grad`: against PyTorch, and the case table at second order."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.parity import Case, Trial, as_tuple, check_backend
from tests.helpers.runtimes import assert_same, samples
from tests.helpers.support import require
from tinynet import ops
from tinynet.layers.network import variables_in

DIFFERENTIABLE = {case.name: case for case in CASES if case.trains}
ON_EVERY_BACK_END = ["causal", "batch-norm-deconv", "max-pool-padded"]


def second_order(case):
    """The case whose outputs are the gradients of another's by its inputs and parameters."""

    def wiring(layers, *inputs):
        outputs = as_tuple(case.wiring(layers, *inputs))
        total = sum(ops.sum(ops.tanh(y * 0.5 + 0.3)) for y in outputs)
        by_parameter = [ops.grad(total, v) for v in variables_in([total]) if v.learned]
        penalty = sum((ops.mean(g * g) for g in by_parameter), ops.constant(0.0))
        return tuple(ops.grad(total, x) + penalty for x in inputs if x.dtype == "float32")

    return Case(f"{case.name}-second-order", case.shapes, min(case.batch, 3), case.layers, wiring, case.spread)


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivatives_match_finite_differences(name):
    trial = Trial(second_order(DIFFERENTIABLE[name]), "numpy")
    assert tn.gradient_check(trial.net, *trial.x) <= 1e-5


SAMPLE = [second_order(DIFFERENTIABLE[name]) for name in ON_EVERY_BACK_END]


@pytest.mark.parametrize("case", SAMPLE, ids=ON_EVERY_BACK_END)
def test_second_derivatives_on_each_back_end(case, backend):
    check_backend(case, backend)


@pytest.mark.parametrize("name", ["gelu", "huber", "silu", "softplus", "mish", "asinh"])
def test_three_nested_derivatives_match_pytorch(name):
    torch = require("torch")
    ours, theirs = {
        "huber": (lambda x: tn.Huber().terms(x, x * 0) * x, lambda x: torch.nn.HuberLoss("none")(x, x * 0) * x),
    }.get(name) or (getattr(ops, name), getattr(torch.nn.functional, name, torch.asinh))
    values = [[-1.7, -0.4, 0.0, 0.6, 2.2]]
    x, point = tn.Input(5), torch.tensor(values, dtype=torch.float64, requires_grad=True)
    found, expected = [ours(x)], [theirs(point)]
    for _ in range(3):
        found.append(ops.grad(found[-1], x))
        expected += torch.autograd.grad(expected[-1].sum(), point, create_graph=True)
    assert_same(tn.Graph(x, found, backend="numpy").predict(values), [y.detach().numpy() for y in expected], 1e-5)


def test_gradients_by_intermediate_tensors():
    x = tn.Input(3)
    hidden = x * 2
    twin = x * 2  # It has the same value, but what flows through it is no part of the gradient by `hidden`.
    y = hidden**3 + twin
    by_hidden = ops.grad(y, hidden)
    outputs = [by_hidden, ops.grad(by_hidden, x), ops.grad(ops.grad(y, x), hidden), ops.grad(ops.grad(twin, x), x)]
    values = samples(2, 3)
    assert_same(tn.Graph(x, outputs).predict(values), [12 * values**2, 24 * values, 24 * values, 0 * values], 1e-6)


def test_a_gradient_sees_the_dropout_mask_of_its_forward_pass():
    x = tn.Input(50)
    y = tn.Dropout(0.5)(x, training=True)
    dropped, mask = tn.Graph(x, [y, ops.grad(y, x)], seed=0).predict(np.ones((2, 50)))
    assert set(mask.flat) == {0, 2}
    np.testing.assert_array_equal(dropped, mask)


def test_a_gradient_by_the_state_inside_a_scan_can_be_differentiated():
    x, values = tn.Input((2, 5)), samples(3, 2, 5)

    def results(slope):
        _, states = ops.scan(lambda h, u: (h * 0.5 + slope(h, u),) * 2, x[:, 0], x)
        return tn.Graph(x, [states, ops.grad(states, x)], backend="numpy").predict(values)

    by_hand = results(lambda h, u: (1 - ops.tanh(h * u) ** 2) * u)
    assert_same(results(lambda h, u: ops.grad(ops.tanh(h * u), h)), by_hand, 1e-5)


def test_a_tensor_that_did_not_go_in_is_refused():
    x = tn.Input(2)
    with pytest.raises(ValueError, match=r"grad\(y, x\)\[0\]"):
        tn.Graph(x, ops.grad(x * x, x[0])).predict([[1, 2]])


class Force(tn.Layer):
    def __init__(self):
        self.energy = tn.Dense(4, activation="tanh")

    def forward(self, x):
        return -ops.grad(self.energy(x), x)


def test_a_layer_with_a_gradient_trains_and_is_saved_and_exports_refuse_it(tmp_path):
    net, x = tn.Sequential([Force()], 2, seed=0), samples(64, 2)
    history = net.fit(x, -np.tanh(x), loss="mse", optimizer=tn.Adam(0.05), epochs=30, progress=False)
    assert history["loss"][-1] < history["loss"][0] / 10
    net.save(tmp_path / "net")
    np.testing.assert_array_equal(tn.load(tmp_path / "net").predict(x), net.predict(x))
    for refusing in (net.export_onnx, net.export_ncnn, lambda path: net.quantize(x)):
        with pytest.raises(ValueError, match=r"op grad|ops\.grad"):
            refusing(tmp_path / "exported")
