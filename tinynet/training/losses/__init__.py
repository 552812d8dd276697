"""Losses: the targets that each accepts, and its formula in ops."""

from collections.abc import Callable
from typing import TypeAlias

from tinynet._util.checks import check_choice
from tinynet.ir.tensor import Tensor
from tinynet.training.losses.base import Loss, as_loss
from tinynet.training.losses.classification import BinaryCrossEntropy, CrossEntropy
from tinynet.training.losses.regression import MAE, MSE, Huber

LossLike: TypeAlias = str | Loss | Callable[[Tensor, Tensor], Tensor]

_NAMED: dict[str, Loss] = {
    "mse": MSE(),
    "mae": MAE(),
    "huber": Huber(),
    "cross_entropy": CrossEntropy(),
    "binary_cross_entropy": BinaryCrossEntropy(),
}


def get_loss(loss: LossLike) -> Loss:
    """Return the `Loss` for a name, a function or a `Loss`."""
    return as_loss(loss) if callable(loss) else check_choice(loss, _NAMED, "loss")
