"""Corrupting data with noise and replaced elements."""

import numpy as np
import pytest

from tinynet.datasets import corrupt


def test_corrupt_replaces_a_share_and_leaves_the_original():
    x = np.ones((1100, 1000), np.float32).T
    result = corrupt(x, 0.1, value=-1, seed=0)
    assert (x == 1).all()
    assert np.unique(result).tolist() == [-1, 1]
    assert [np.mean(part == -1) for part in (result[:40], result[-40:])] == pytest.approx([0.1, 0.1], abs=0.005)
    assert not corrupt([1, 2], 1).any()


def test_corrupt_adds_seeded_noise():
    x = np.full(100_000, 2)
    result = corrupt(x, noise=0.3, seed=1)
    assert (result.mean(), result.std()) == pytest.approx((2, 0.3), abs=0.005)
    np.testing.assert_array_equal(result, corrupt(x, noise=0.3, seed=1))
    assert not np.array_equal(corrupt(x, 0.5), corrupt(x, 0.5))


@pytest.mark.parametrize("options", [{"rate": 10}, {"rate": np.nan}, {"noise": -1}, {"value": np.inf}])
def test_corrupt_refuses(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        corrupt([1.0], **options)
