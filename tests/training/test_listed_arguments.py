"""Arguments in forms that users bring from other frameworks."""

import numpy as np
import pytest

from tests.helpers.learners import X, Y, fit, plain


def test_one_output_takes_its_weights_in_a_list():
    def loss(count, weights):
        return plain().evaluate(X[:count], Y[:count], loss="mse", sample_weight=weights).loss

    assert loss(50, [np.arange(50)]) == loss(50, np.arange(50)) != loss(50, [None]) == loss(50, None)
    assert loss(1, [[1, 0, 2]]) == loss(1, np.array([[1, 0, 2]])) != loss(1, [2])
    listed, bare = (fit(plain(), sample_weight=w, validation=0.2) for w in ([np.arange(50)], np.arange(50)))
    assert listed == bare


def test_an_activation_of_another_library_is_named():
    with pytest.raises(TypeError, match=r"ufunc 'tanh'.*write it with tn\.ops"):
        plain(activation=np.tanh)
