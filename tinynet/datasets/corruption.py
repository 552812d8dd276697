"""Corrupting data, to train denoisers."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tinynet._util.arrays import real_array
from tinynet.datasets.common import BLOCK_VALUES, Images


def corrupt(
    x: ArrayLike, rate: float = 0.0, *, value: float = 0.0, noise: float = 0.0, seed: int | None = None
) -> Images:
    """Return a float32 copy of `x` with noise added and some elements replaced.

    Gaussian noise of standard deviation `noise` is added first. Each element is then replaced by `value` with
    probability `rate`. Nothing is clipped.
    """
    if not 0 <= rate <= 1:
        raise ValueError(f"rate is a probability and must lie in 0..1, but is {rate!r}")
    if not (0 <= noise < math.inf and math.isfinite(value)):
        raise ValueError(f"noise must be finite and not negative, and value finite, but they are {noise} and {value}")
    rng = np.random.default_rng(seed)
    result = np.array(real_array(x, "x"), np.float32, order="C")
    for start in range(0, result.size, BLOCK_VALUES):
        block = result.reshape(-1)[start : start + BLOCK_VALUES]
        if noise:
            block += noise * rng.standard_normal(len(block), np.float32)
        if rate:
            block[rng.random(len(block), np.float32) < rate] = value
    return result
