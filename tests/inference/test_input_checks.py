"""The one-pass checks of large arrays accept and refuse exactly what the elementwise ones do."""

import numpy as np
import pytest

import tinynet as tn
from tinynet.inference.input_checks import check_finite

SAMPLES = 5000


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_sum_that_overflows_is_no_error_but_a_bad_value_is(bad):
    x = np.full((SAMPLES, 6), 3e38, np.float32)[:, ::2]
    check_finite(x, "x")
    x[:] = 1
    x[4321, 2] = bad
    with pytest.raises(ValueError, match="sample 4321 of x"):
        check_finite(x, "x")


@pytest.mark.parametrize(
    ("dtype", "bad"), [("i8", -1), ("i8", 300), ("i1", -128), ("u2", 300), (">i2", 512), ("f4", 0.5)]
)
def test_a_bad_label_among_many_is_named(dtype, bad):
    labels, output = np.ones(SAMPLES, dtype), tn.Input(300)
    tn.CrossEntropy().targets(labels, output, "y")
    labels[4321] = bad
    with pytest.raises(ValueError, match="sample 4321 of y"):
        tn.CrossEntropy().targets(labels, output, "y")
