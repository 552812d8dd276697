"""A step that is not finite names the op where that arose."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.parity import Formula
from tinynet import ops

X = np.float32([[1, 2, 3]] * 4 + [[1, -2, 0], [1, 2, 3]])  # the third batch of two is the bad one


def reported_origin(formula, backend="auto", x=X):
    """The origin in the error that `fit` raises for a layer that computes `formula(x, weight)`."""
    net = tn.Sequential([Formula(formula, parameters=[(3,)])], (3,), backend=backend, seed=0)
    weight = net.layers[0].variables["p0"]
    weight.value = np.ones(3)
    with pytest.raises(tn.NonFiniteError, match="batch 3 of epoch 1") as caught:
        net.fit(x, np.ones_like(x), loss="mse", optimizer=tn.SGD(1e-3), batch_size=2, shuffle=False, progress=False)
    assert caught.value.origin in str(caught.value)
    return caught.value.origin


def test_every_back_end_names_the_op(backend):
    found = reported_origin(lambda x, w: ops.tanh(ops.log(x) * w), backend)
    assert found == "NaN arose in log (result shape (3,), from values of -2 to 3)"


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        (lambda x, w: w / x, "infinity arose in divide"),
        (lambda x, w: x**1.5 * w, "NaN arose in power"),
        (lambda x, w: ops.sqrt(abs(x) * w), "infinity arose in the gradient of sqrt"),
        (lambda x, w: ops.where(x, ops.sqrt(x * w), 0.0), "NaN arose in sqrt"),
        (lambda x, w: w * (ops.where(x, ops.log(x), 0.0) + ops.exp(x * -50)), "infinity arose in exp"),
        (lambda x, w: w * (1 / ops.exp(x + 100) + ops.sqrt(x)), "NaN arose in sqrt"),
    ],
    ids=["forward", "composite", "backward", "branch not taken", "a discarded NaN", "a harmless infinity"],
)
def test_the_op_is_the_one_whose_value_reaches_the_check(formula, expected):
    assert reported_origin(formula).startswith(expected)


def test_the_op_is_found_when_the_back_end_flushes_a_denormal_to_zero(cpu_backend):
    x = np.where(X > 0, X, 1e-10)
    assert reported_origin(lambda x, w: ops.log(x * 1e-30) * w, cpu_backend, x).startswith("infinity arose in log")


def test_a_step_replays_its_own_rows_and_random_numbers():
    net = tn.Sequential([tn.Dense(1)], (3,), seed=0)
    step = tn.Step(lambda x: net(ops.sqrt(x + ops.uniform(x))), tn.SGD(0.1), update=net)
    with pytest.raises(tn.NonFiniteError, match=r"batch 2 of this call.*NaN arose in sqrt"):
        step.run(X, batch_size=2, order=[0, 1, 4])
