"""`explain` describes predicting and training, and changes nothing."""

import pytest

import tinynet as tn
from tests.helpers.learners import assert_same, fit, noisy, plain
from tinynet.inference.tiled_inference import TileLimits


def test_it_shows_the_ops_of_each_mode_and_changes_nothing(backend):
    explained, untouched = noisy(backend), noisy(backend)
    predicting, training = explained.explain(), explained.explain(8, "cross_entropy")
    assert f"Plan on {explained.backend.description} for a batch of 32" in predicting
    assert "for a batch of 8" in training
    for op in ("weight_gradient", "random"):
        assert op in training
        assert op not in predicting
    assert explained.explain(8, "cross_entropy") == training
    assert fit(explained) == fit(untouched)
    assert_same(explained, untouched)


def test_it_takes_losses_as_fit_does():
    x = tn.Input(4)
    net = tn.Graph(x, [tn.Dense(3)(x), tn.Dense(2)(x)], backend="numpy")
    assert "tanh" in net.explain(loss=[tn.CrossEntropy(class_weight="balanced"), lambda y, t: tn.ops.tanh(y - t)])
    with pytest.raises(ValueError, match="does not go with this loss"):
        plain(activation="sigmoid").explain(loss="cross_entropy")
    with pytest.raises(ValueError, match="batch_size"):
        net.explain(0)


def test_a_tiled_model_shows_the_plan_of_a_tile():
    net = tn.Sequential([tn.Conv2D(1, 1)], (1, 16, 16), backend="numpy")
    net.tile_limits = TileLimits(max_untiled_elements=0, tile_elements=64)
    assert net.explain().startswith("Prediction, in 4 tiles a sample")
