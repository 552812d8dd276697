"""Lowering the learning rate when progress stalls."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from tinynet import ops
from tinynet._util.checks import check_bool, check_float, check_int, check_positive
from tinynet.ir.tensor import Tensor

if TYPE_CHECKING:
    from tinynet.training.optimizers import Optimizer

_MAX_VALUE = 1e38  # The best value is kept in float32.


@dataclass(frozen=True)
class Plateau:
    """Multiply the optimizer's `lr` by `factor` whenever a monitored value has stalled.

    This is PyTorch's `ReduceLROnPlateau`. It acts between the epochs of `fit`, and carries on from one call to the
    next.

    Args:
        factor: A number between 0 and 1.
        patience: The number of epochs in a row without improvement that are tolerated. The next lowers the rate.
        monitor: A key of the history, perhaps from `run.record`. By default "val_loss", or else "loss".
        threshold: The fraction of the best value by which another must be better to count as an improvement.
        min_lr: The rate is not lowered below this.
        maximize: Whether higher is better. That is known for the built-in losses and metrics, and needed for others.
    """

    factor: float = 0.1
    patience: int = 10
    _: KW_ONLY
    monitor: str | None = None
    threshold: float = 1e-4
    min_lr: float = 0.0
    maximize: bool | None = None

    def __post_init__(self) -> None:
        check_float(check_positive(self.factor, "factor"), "factor", below=1)
        check_int(self.patience, "patience", 0)
        check_float(self.threshold, "threshold", 0, 1)
        check_float(self.min_lr, "min_lr", 0)
        if self.maximize is not None:
            check_bool(self.maximize, "maximize")

    def __call__(self, step: Tensor) -> Tensor:
        """Return 1, since this schedule changes `lr` itself."""
        return ops.constant(1.0)


def count_epoch(plateau: Plateau, optimizer: "Optimizer", value: float) -> None:
    """Lower the rate if that is due after an epoch with this value, for which lower is better.

    The state is among the optimizer's scalars, so checkpoints, copies and other ranks get it with those.
    """
    has_best, best, waited = (optimizer.scalar(None, f"plateau_{name}") for name in ("has_best", "best", "waited"))
    to_beat = float(best.value - plateau.threshold * abs(best.value)) if has_best.value else math.inf
    if abs(value) < _MAX_VALUE and value < to_beat:
        has_best.value, best.value, waited.value = 1, value, 0
    elif waited.value < plateau.patience:
        waited.value = waited.value + 1
    else:
        waited.value = 0
        optimizer.lr = min(optimizer.lr, max(optimizer.lr * plateau.factor, plateau.min_lr))
