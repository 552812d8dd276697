"""Structural similarity (Wang et al., 2004), as scikit-image defines it."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tinynet import ops
from tinynet._util.checks import check_bool, check_int, check_positive
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.training.losses.base import Loss

_K1, _K2 = 0.01, 0.03  # The stabilisers of the luminance and contrast terms, as fractions of the data range.
_GAUSSIAN_SIGMA = 1.5
_UNIFORM_WINDOW, _GAUSSIAN_WINDOW = 7, 11
_MAX_DEFAULT_SPAN = 1.9  # Images in 0..1 may overshoot through noise or resampling, but those in -1..1 span 2.


def data_range_or_default(data_range: float | None) -> float:
    """Return the checked distance from the least possible value to the greatest."""
    return 1.0 if data_range is None else check_positive(data_range, "data_range")


def check_default_range(data_range: float | None, targets: Array, what: str, measure: str) -> None:
    """Refuse targets that are plainly not in 0..1, unless the user has given their range."""
    if data_range is None and targets.size:
        low, high = float(targets.min()), float(targets.max())
        if high - low > _MAX_DEFAULT_SPAN:
            raise ValueError(
                f"{what} holds values from {low:g} to {high:g}, but {measure} takes them to span 1; give it the "
                f"distance from the least possible value to the greatest, as in {measure}(data_range=255)"
            )


@dataclass(frozen=True)
class SSIM(Loss):
    """One minus the structural similarity of images or signals, (N, C, H, W) or (N, C, L).

        loss = 1 − mean((2·μx·μy + c1) · (2·σxy + c2) / ((μx² + μy² + c1) · (σx² + σy² + c2)))

    The moments are those of each window that lies within a channel, c1 = (0.01·data_range)² and c2 =
    (0.03·data_range)². With a weight for each pixel, a window has the least weight of its pixels.

    Args:
        data_range: The distance from the least possible value to the greatest. By default it is 1, and targets that
            span far more are refused.
        window: The odd side of a window. By default it is 7, or 11 with `gaussian`.
        gaussian: Weight each window by a Gaussian of σ = 1.5 and take population moments, as Wang et al. do. Otherwise
            it is uniform, with sample moments.
    """

    data_range: float | None = None
    _: KW_ONLY
    window: int | None = None
    gaussian: bool = False

    _per_pixel = False
    _checks_as_metric = True
    _name_suffix = "_loss"

    def __post_init__(self) -> None:
        data_range_or_default(self.data_range)
        check_bool(self.gaussian, "gaussian")
        if self.window is not None and check_int(self.window, "window", 3) % 2 == 0:
            raise ValueError(f"window must be odd, not {self.window}")

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        self._side(output.shape)
        targets = super().targets(y, output, what)
        check_default_range(self.data_range, targets, what, "tn.SSIM")
        return targets

    def _side(self, shape: Shape) -> int:
        """Return the side of a window, having checked that an output of this shape holds one."""
        side = self.window or (_GAUSSIAN_WINDOW if self.gaussian else _UNIFORM_WINDOW)
        if len(shape) not in (2, 3) or min(shape[1:]) < side:
            raise ValueError(
                f"SSIM needs outputs of (channels, height, width) or (channels, length) that hold a window of {side}, "
                f"not {shape}; reshape the output, or give a smaller window="
            )
        return side

    def _window_means(self, x: Tensor) -> Tensor:
        """Return the mean of each window. The filter is separable, so it takes one pass along each axis."""
        side, channels, rank = self._side(x.shape), x.shape[0], len(x.shape) - 1
        taps = np.exp(-0.5 * ((np.arange(side) - side // 2) / _GAUSSIAN_SIGMA) ** 2) if self.gaussian else np.ones(side)
        for axis in range(rank):
            kernel = [side if other == axis else 1 for other in range(rank)]
            weight = np.tile(taps / taps.sum(), channels).reshape(channels, 1, *kernel)
            x = ops.conv(x, ops.constant(weight), groups=channels)
        return x

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        cells = self._side(output.shape) ** (len(output.shape) - 1)
        correction = 1.0 if self.gaussian else cells / (cells - 1)
        # Second moments about the image's own mean lose far fewer digits than those about zero.
        centre = ops.stop_gradient(ops.mean(target, axis=tuple(range(1, len(target.shape))), keepdims=True))
        x, y = output - centre, target - centre
        mean_x, mean_y = self._window_means(x), self._window_means(y)
        variances = correction * (self._window_means(x * x + y * y) - mean_x * mean_x - mean_y * mean_y)
        covariance = correction * (self._window_means(x * y) - mean_x * mean_y)
        mean_x, mean_y = mean_x + centre, mean_y + centre
        c1, c2 = ((k * data_range_or_default(self.data_range)) ** 2 for k in (_K1, _K2))
        luminance = (2 * mean_x * mean_y + c1) / (mean_x * mean_x + mean_y * mean_y + c1)
        return 1 - luminance * (2 * covariance + c2) / (variances + c2)

    def _aligned(self, sample_weights: Tensor, shape: Shape) -> Tensor:
        """Return the least weight in each window."""
        return -ops.max_pool(-sample_weights, size=self._side(shape), stride=1)
