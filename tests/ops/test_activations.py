"""The relative error of each activation, for tiny to huge inputs. The case table judges only the absolute error."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinynet as tn
from tests.helpers.parity import Case, Trial
from tests.helpers.support import require
from tinynet.layers.activation import FUNCTIONS

MAGNITUDES = np.concatenate([np.logspace(-20, 30, 100), np.linspace(0.013, 12, 400)])


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"softmax"}))
def test_values_and_derivatives_have_float32_accuracy(backend, name):
    torch = require("torch")
    from tests.helpers.twins import ACTIVATIONS

    trial = Trial(Case(name, [MAGNITUDES.shape], 2, [tn.Activation(name)]), backend)
    trial.x = [np.float32([MAGNITUDES, -MAGNITUDES])]
    trial.dy = [np.ones_like(trial.x[0])]
    results = trial.trained()
    x = torch.tensor(trial.x[0], dtype=torch.float64, requires_grad=True)
    y = ACTIVATIONS[name](x)
    y.sum().backward()
    errors = abs(results["output 0"] - y.detach().numpy())
    vanishes_at_zero = name not in ("sigmoid", "softplus")  # then the error must shrink with the input
    allowed = 2e-6 * abs(y.detach().numpy()) + 4e-7 * (np.minimum(MAGNITUDES, 1) if vanishes_at_zero else 1)
    assert (errors <= allowed).all(), trial.x[0][~(errors <= allowed)]
    assert_allclose(results["gradient of input 0"], x.grad, rtol=2e-6, atol=5e-6)
