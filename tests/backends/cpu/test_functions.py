"""The C kernels' elementary functions against float64, over the whole range of float32."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinynet as tn
from tinynet import ops

SMALLEST, LARGEST = np.finfo(np.float32).tiny, np.finfo(np.float32).max

# Each op, its exact function, and the largest relative error allowed.
FUNCTIONS = [
    (ops.exp, np.exp, 4e-7),
    (ops.log, np.log, 4e-7),
    (ops.log1p, np.log1p, 5e-7),
    (ops.tanh, np.tanh, 5e-7),
    (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x)), 5e-7),
    (ops.sqrt, np.sqrt, 6e-8),
    (ops.floor, np.floor, 0),
]


def arguments():
    """Evenly spaced bit patterns, and the neighbours of each value at which a function switches formula."""
    edges = np.float32([SMALLEST, 2**-24, 0.5**0.5, 1, 2**0.5, 8.12, 87.336, 87.5, 88.722839, 89, 2**23, LARGEST])
    near = (edges.view(np.uint32)[:, None] + np.arange(-200, 200)).ravel()
    x = np.concatenate([np.arange(0, 2**31, 16411), near]).astype(np.uint32).view(np.float32)
    x = np.append(x[np.isfinite(x) & (x >= SMALLEST)], np.float32([0, np.inf, np.nan]))  # denormals count as zero
    return np.concatenate([x, -x])


def computed(op, x, backend):
    source = tn.Input(len(x))
    return backend.compile(tn.Program((source,), (op(source),))).run(tn.Data([x[None]], 1))[0][0]


@pytest.mark.parametrize(("op", "exact", "tolerance"), FUNCTIONS, ids=[op.name for op, *_ in FUNCTIONS])
def test_accuracy_over_the_whole_range(op, exact, tolerance, cpu_backend):
    x = arguments()
    with np.errstate(all="ignore"):
        expected = exact(np.float64(x))
    expected[expected > LARGEST] = np.inf
    actual, underflows = computed(op, x, cpu_backend), np.abs(expected) < 2 * SMALLEST
    assert_allclose(actual[~underflows], expected[~underflows], rtol=tolerance)
    assert_allclose(actual[underflows], expected[underflows], atol=2 * SMALLEST)


@pytest.mark.parametrize(("op", "low"), [(ops.tanh, -1), (ops.sigmoid, 0)], ids=["tanh", "sigmoid"])
def test_saturating_functions_stay_within_their_bounds(op, low, cpu_backend):
    y = computed(op, np.linspace(-20, 20, 400_001, dtype=np.float32), cpu_backend)
    assert low <= y.min() < y.max() <= 1
