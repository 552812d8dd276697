"""A tensor that a loop grows with `concat`."""

import numpy as np
import pytest

import tinynet as tn
from tinynet import ops
from tinynet.ir.tensor import topological
from tinynet.passes.autodiff import gradients
from tinynet.passes.lower import lower

WINDOWS = [slice(-1, None), slice(-4, -1), slice(1, 3), slice(None, None, -2), slice(-12, None), slice(None)]


def grow(x, turns, window, concat, total):
    for turn in range(turns):
        new = total(x[..., window]) * 0.3
        x = concat(x, new) if turn % 5 else concat(new, x)
    return x


def grow_tensor(x, turns, window):
    return grow(
        x, turns, window, lambda *parts: ops.concat(*parts, axis=-1), lambda x: ops.sum(x, axis=1, keepdims=True)
    )


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_values_are_those_of_numpy(window):
    x, values = tn.Input((2, 4)), np.random.default_rng(0).normal(size=(3, 2, 4))
    expected = grow(values, 14, window, lambda *parts: np.concatenate(parts, -1), lambda x: x.sum(-1, keepdims=True))
    found = tn.Graph(x, grow_tensor(x, 14, window), backend="numpy").predict(values)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("window", WINDOWS[:2], ids=str)
def test_the_work_of_both_passes_is_linear(window):
    def values_computed(turns):
        y = grow_tensor(x := tn.Input((2, 4)), turns, window)
        return sum(node.size for node in topological(lower([y, *gradients(y * y, [x])])))

    assert values_computed(80) < 2.2 * values_computed(40)
