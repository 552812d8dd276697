"""How far a model's outputs are from the float32 model's, judged without labels or a loss."""

import numpy as np

from tinynet.ir.tensor import Array
from tinynet.quantization.measuring import outlier_count

_ACCURACY_PER_ERROR = 0.2  # a tolerance of 5% allows one point of accuracy
_LEAST_VARIATION = 1e-4  # of an output's magnitude; less than this is float32's own rounding
# A changed class is as often a gain as a loss where the model is unsure, so it costs less than a whole sample.
_LEAST_COST_OF_A_CHANGE = 1 / 3
_MOST_CLASSES = 100  # a longer vector may well be a signal, whose largest value means nothing


def _probabilities(y: Array, bounded: bool) -> Array | None:
    """An output read as classes along axis 1, if it may be a classifier's."""
    if y.ndim > 1 and y.shape[1] > 1 and bounded and np.allclose(y.sum(1), 1, atol=1e-3):
        return y
    if y.ndim > 1 and y[0].size != y.shape[1]:
        return None
    if y[0].size == 1:
        return _both_classes(y, bounded)
    exponentials = np.exp(y - y.max(1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(1, keepdims=True))


def _both_classes(y: Array, bounded: bool) -> Array:
    positive = (y if bounded else 0.5 + 0.5 * np.tanh(y / 2)).reshape(-1, 1)
    return np.concatenate([1 - positive, positive], axis=1)


def _rows(y: Array) -> Array:
    return y.reshape(len(y), -1)


def _squares(y: Array) -> Array:
    """The sum of squares of each sample."""
    return np.asarray(np.einsum("ij,ij->i", _rows(y), _rows(y), dtype=np.float64))


def _channel_factors(y: Array, deviations: Array) -> Array:
    """Factors that make all channels vary alike, as each may have a unit of its own. Mostly constant ones get 1."""
    others = (0, *range(2, y.ndim))
    spread, level = (np.abs(values).mean(others, np.float64, keepdims=True) for values in (deviations, y))
    varies = (spread > level * _LEAST_VARIATION) & ((deviations != 0).mean(others, keepdims=True) > 0.5)
    return np.asarray(np.divide(spread.max(), spread, out=np.ones_like(spread), where=varies))


class Reference:
    """One output of the float32 model on the calibration samples."""

    def __init__(self, y: Array, quantile: float) -> None:
        self.finite = np.isfinite(y)
        self.y = y = np.where(self.finite, y, 0)
        self.counted = len(y) - outlier_count(len(y), quantile)
        self.bounded = bool(y.min() >= 0 and y.max() <= 1)
        # Errors are relative to how the output varies between samples, as a constant offset would hide them. The
        # median keeps a few huge outputs from hiding them too; between 0 and 1 there are none.
        deviations = y - np.median(y, axis=0) if len(y) > 1 else y
        self.factors = np.ones(()) if self.bounded or len(y) == 1 else _channel_factors(y, deviations)
        variation = _squares(deviations * self.factors)
        typical = (0 if self.bounded else np.median(variation)) or variation.mean()
        least = np.maximum(_squares(y * self.factors) * _LEAST_VARIATION**2, np.finfo(np.float32).tiny)
        self.squared_scales = np.maximum(variation, np.maximum(typical, least))
        self.probabilities = _probabilities(y, self.bounded)

    def weights(self, rng: np.random.Generator) -> Array:
        """Random weights for the output's values. The mean square of the weighted error is that of `distance`."""
        signs = rng.integers(2, size=_rows(self.y).shape, dtype=np.int8) * np.float32(2) - 1
        weights = (signs / np.sqrt(self.squared_scales)[:, None]).reshape(self.y.shape) * self.factors
        return np.asarray(weights * self.finite, np.float32)

    def distance(self, y: Array) -> float:
        """The relative RMS error of `y` or, if that is more, the accuracy that it would cost, on the same scale."""
        y = np.where(self.finite, y, 0)
        if not np.isfinite(y).all():
            return np.inf
        errors = _squares((y - self.y) * self.factors) / self.squared_scales
        counted = np.argsort(errors)[: self.counted]
        return max(float(np.sqrt(errors[counted].mean())), self._accuracy_lost(y, counted) / _ACCURACY_PER_ERROR)

    def _accuracy_lost(self, y: Array, counted: Array) -> float:
        """An estimate, for which the float32 model's probabilities stand in for the labels."""
        if self.probabilities is None:
            return 0.0
        scores = _both_classes(y, self.bounded) if y[0].size == 1 else y
        chosen = np.take_along_axis(self.probabilities, scores.argmax(1, keepdims=True), axis=1)
        costs = (self.probabilities.max(1, keepdims=True) - chosen)[counted]
        if self.probabilities.shape[1] <= _MOST_CLASSES:  # the model may be less sure than it is right
            costs = np.where(costs > 0, np.maximum(costs, _LEAST_COST_OF_A_CHANGE), 0)
        return float((costs.sum() - costs.max()) / costs.size)  # among few samples, one near tie would decide
