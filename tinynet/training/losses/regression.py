"""Losses for targets that are amounts."""

from dataclasses import dataclass

from tinynet import ops
from tinynet._util.checks import check_float, check_positive
from tinynet.ir.tensor import Tensor
from tinynet.ops.activations import huber
from tinynet.training.losses.base import Loss


@dataclass(frozen=True)
class MSE(Loss):
    """Mean squared error, also named "mse".

        loss = mean((output − target)²)

    Targets have the output's shape, (N, *shape). The mean is over all samples and elements.
    """

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target) ** 2


@dataclass(frozen=True)
class MAE(Loss):
    """Mean absolute error, also named "mae".

        loss = mean(max(|output − target| − dead_zone, 0))

    Targets have the output's shape, (N, *shape). The mean is over all samples and elements.

    Args:
        dead_zone: Errors up to this size cost nothing, as in support vector regression.
    """

    dead_zone: float = 0.0

    def __post_init__(self) -> None:
        check_float(self.dead_zone, "dead_zone", 0)

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        error = abs(output - target)
        return ops.relu(error - self.dead_zone) if self.dead_zone else error


@dataclass(frozen=True)
class Huber(Loss):
    """The Huber loss, also named "huber": quadratic for small errors and linear for large ones.

        loss = mean(e² / 2 if |e| ≤ delta, else delta · (|e| − delta / 2)),  where e = output − target

    Targets have the output's shape, (N, *shape). The mean is over all samples and elements.

    Args:
        delta: The size of error at which the loss turns from quadratic to linear.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        check_positive(self.delta, "delta")

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return huber(output - target, delta=self.delta)
