"""The distance between a quantized model's outputs and the float32 model's, which needs neither labels nor a loss."""

from collections.abc import Sequence

import numpy as np

from tinynet.ir.tensor import Array
from tinynet.quantization.samples import outlier_count

_ACCURACY_PER_ERROR = 0.2  # A tolerance of 5% allows the loss of one point of accuracy.
_MIN_VARIATION = 1e-4  # relative to an output's magnitude; smaller variation is float32's own rounding
# A changed class is as often a gain as a loss where the model is unsure, so it costs less than a whole sample.
_MIN_COST_OF_A_CHANGED_CLASS = 1 / 3
_MAX_CLASSES = 100  # A longer vector may well be a signal, whose argmax means nothing.


def _probabilities(y: Array, in_unit_range: bool) -> Array | None:
    """Read an output as class probabilities along axis 1, or return None if it cannot be a classifier's."""
    if y.ndim > 1 and y.shape[1] > 1 and in_unit_range and np.allclose(y.sum(1), 1, atol=1e-3):
        return y
    if y.ndim > 1 and y[0].size != y.shape[1]:
        return None
    if y[0].size == 1:
        return _binary_probabilities(y, in_unit_range)
    exponentials = np.exp(y - y.max(1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(1, keepdims=True))


def _binary_probabilities(y: Array, in_unit_range: bool) -> Array:
    """Turn a single probability or logit into the probabilities of two classes."""
    positive = (y if in_unit_range else 0.5 + 0.5 * np.tanh(y / 2)).reshape(-1, 1)
    return np.concatenate([1 - positive, positive], axis=1)


def _flatten_samples(y: Array) -> Array:
    return y.reshape(len(y), -1)


def _sums_of_squares(y: Array) -> Array:
    """The sum of squares of each sample."""
    return np.asarray(np.einsum("ij,ij->i", _flatten_samples(y), _flatten_samples(y), dtype=np.float64))


def _channel_factors(y: Array, deviations: Array) -> Array:
    """Return factors that give all channels the same spread, since each may have a unit of its own.

    Channels that are mostly constant get the factor 1.
    """
    other_axes = (0, *range(2, y.ndim))
    spread, level = (np.abs(values).mean(other_axes, np.float64, keepdims=True) for values in (deviations, y))
    is_varying = (spread > level * _MIN_VARIATION) & ((deviations != 0).mean(other_axes, keepdims=True) > 0.5)
    return np.asarray(np.divide(spread.max(), spread, out=np.ones_like(spread), where=is_varying))


class OutputReference:
    """One output of the float32 model on the calibration samples, to compare quantized outputs with."""

    def __init__(self, y: Array, quantile: float) -> None:
        self.finite = np.isfinite(y)
        self.y = y = np.where(self.finite, y, 0)
        self.inlier_count = len(y) - outlier_count(len(y), quantile)
        self.in_unit_range = bool(y.min() >= 0 and y.max() <= 1)
        # Errors are relative to how the output varies between samples, as a constant offset would hide them. The
        # median keeps a few huge outputs from hiding them too; between 0 and 1 there are none.
        deviations = y - np.median(y, axis=0) if len(y) > 1 else y
        self.channel_factors = np.ones(()) if self.in_unit_range or len(y) == 1 else _channel_factors(y, deviations)
        variation = _sums_of_squares(deviations * self.channel_factors)
        typical = (0 if self.in_unit_range else np.median(variation)) or variation.mean()
        floor = np.maximum(_sums_of_squares(y * self.channel_factors) * _MIN_VARIATION**2, np.finfo(np.float32).tiny)
        self.squared_scales = np.maximum(variation, np.maximum(typical, floor))
        self.probabilities = _probabilities(y, self.in_unit_range)

    def random_projection(self, rng: np.random.Generator) -> Array:
        """Draw scaled random signs for the output's values.

        The expected square of an error's dot product with them is the squared relative error that `distance`
        uses.
        """
        signs = rng.integers(2, size=_flatten_samples(self.y).shape, dtype=np.int8) * np.float32(2) - 1
        weights = (signs / np.sqrt(self.squared_scales)[:, None]).reshape(self.y.shape) * self.channel_factors
        return np.asarray(weights * self.finite, np.float32)

    def distance(self, y: Array) -> float:
        """Return the relative RMS error of `y` or, if larger, the estimated loss of accuracy on the same scale."""
        y = np.where(self.finite, y, 0)
        if not np.isfinite(y).all():
            return np.inf
        errors = _sums_of_squares((y - self.y) * self.channel_factors) / self.squared_scales
        inlier_count = np.argsort(errors)[: self.inlier_count]
        return max(
            float(np.sqrt(errors[inlier_count].mean())), self._accuracy_lost(y, inlier_count) / _ACCURACY_PER_ERROR
        )

    def _accuracy_lost(self, y: Array, inlier_count: Array) -> float:
        """Estimate the loss of accuracy, with the float32 model's probabilities in place of labels."""
        if self.probabilities is None:
            return 0.0
        scores = _binary_probabilities(y, self.in_unit_range) if y[0].size == 1 else y
        chosen = np.take_along_axis(self.probabilities, scores.argmax(1, keepdims=True), axis=1)
        costs = (self.probabilities.max(1, keepdims=True) - chosen)[inlier_count]
        if self.probabilities.shape[1] <= _MAX_CLASSES:  # The model may be underconfident.
            costs = np.where(costs > 0, np.maximum(costs, _MIN_COST_OF_A_CHANGED_CLASS), 0)
        # Leave out the worst sample, since among few samples one near tie would decide the result.
        return float((costs.sum() - costs.max()) / costs.size)


def distances(references: Sequence[OutputReference], outputs: Sequence[Array]) -> Array:
    """The distance of each of a model's outputs from its reference."""
    return np.array([reference.distance(y) for reference, y in zip(references, outputs, strict=True)])
