"""Losses for outputs that describe the spread of an amount, with several channels for each of the target's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tinynet import ops
from tinynet._util.checks import check_float, check_positive
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.tracing import plain
from tinynet.training.losses.base import Loss, per_class_constant


def _shape_of_block(shape: Shape, blocks: int, meaning: str) -> Shape:
    """Return the shape of one of the equal blocks of channels that an output consists of."""
    if blocks == 1:
        return shape
    if not shape or shape[0] % blocks:
        raise ValueError(f"the output needs {blocks} channels for each of the target's ({meaning}), but is {shape}")
    return (shape[0] // blocks, *shape[1:])


@dataclass(frozen=True)
class Quantile(Loss):
    """The quantile (pinball) loss, which draws outputs towards given quantiles q of the target.

        loss = mean(max(q · e, (q − 1) · e)),  where e = target − output

    For targets of K channels, the output has K channels for the first quantile, then K for the second, and so on.

    Args:
        quantiles: One number between 0 and 1, or several.
    """

    quantiles: float | Sequence[float] = 0.5

    def __post_init__(self) -> None:
        object.__setattr__(self, "quantiles", plain(self.quantiles))
        if not self._levels():
            raise ValueError("quantiles must hold at least one number")
        for level in self._levels():
            check_float(check_positive(level, "a quantile"), "a quantile", below=1)

    def _levels(self) -> Sequence[float]:
        return self.quantiles if isinstance(self.quantiles, Sequence) else (self.quantiles,)

    def _for_each_quantile(self, x: Tensor) -> Tensor:
        count = len(self._levels())
        return x if count == 1 or x.shape[:1] in ((), (1,)) else ops.concat(*[x] * count)

    def _target_shape(self, shape: Shape) -> Shape:
        return _shape_of_block(shape, len(self._levels()), "one for each quantile")

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        levels, error = self._levels(), self._for_each_quantile(target) - output
        level = levels[0] if len(levels) == 1 else per_class_constant(np.repeat(levels, target.shape[0]), output)
        return error * level + ops.relu(-error)

    def _aligned(self, sample_weights: Tensor, shape: Shape) -> Tensor:
        return self._for_each_quantile(sample_weights)


@dataclass(frozen=True)
class GaussianNLL(Loss):
    """The negative log-likelihood of a normal distribution whose mean μ and log-variance s are both predicted.

        loss = mean((s + (target − μ)² · exp(−s)) / 2)

    For targets of K channels, the output has the K means and then the K log-variances, without an activation. As in
    PyTorch, the constant log(2π) / 2 is left out, so the loss may be negative.
    """

    def _target_shape(self, shape: Shape) -> Shape:
        return _shape_of_block(shape, 2, "a mean and a log-variance")

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        channels = self._target_shape(output.shape)[0]
        mean, log_variance = output[:channels], output[channels:]
        return 0.5 * (log_variance + (target - mean) ** 2 * ops.exp(-log_variance))
