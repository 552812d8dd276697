"""Causal padding, with which no output depends on a later input."""

import numpy as np
import pytest

import tinynet as tn

X = np.random.default_rng(0).normal(size=(2, 3, 11)).astype("f")


@pytest.mark.parametrize(
    ("layer", "explicit"),
    [
        (lambda padding: tn.Conv1D(2, 3, dilation=2, padding=padding), (4, 0)),
        (lambda padding: tn.Conv1D(2, 4, stride=3, padding=padding), (3, 0)),
        (lambda padding: tn.Deconv1D(2, 5, stride=2, padding=padding), (0, 3)),
        (lambda padding: tn.MaxPool1D(3, stride=2, padding=padding), (2, 0)),
    ],
)
def test_causal_padding_equals_explicit_padding(layer, explicit):
    causal, expected = (tn.Sequential([layer(p)], input_shape=X.shape[1:], seed=0) for p in ("causal", explicit))
    np.testing.assert_array_equal(causal.predict(X), expected.predict(X))


def test_causal_padding_needs_one_axis():
    with pytest.raises(ValueError, match="for 1-D layers"):
        tn.Conv2D(2, 3, padding="causal")
