"""Early stopping."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace

from tinynet._util.checks import check_bool, check_choice, check_float, check_int

_HIGHER_IS_BETTER = {"accuracy", "iou"}
_LOWER_IS_BETTER = {"loss", "mse", "mae", "huber", "crossentropy", "binarycrossentropy"}


@dataclass(frozen=True)
class EarlyStopping:
    """Stop `fit` once a monitored value has stopped improving.

    An epoch improves if its value is better, by more than `min_delta`, than that of the last epoch that improved.

    Args:
        patience: The number of epochs in a row without improvement after which the run stops.
        monitor: A key of the history. By default it is "val_loss", or "loss" without validation.
        min_delta: The margin by which a value must be better to count as an improvement.
        maximize: Whether higher is better. That is known for the built-in losses and metrics, and needed for others.
        restore_best: End with the weights and running statistics of the best epoch, however the run ends.
    """

    patience: int = 5
    _: KW_ONLY
    monitor: str | None = None
    min_delta: float = 0.0
    maximize: bool | None = None
    restore_best: bool = True

    def __post_init__(self) -> None:
        check_int(self.patience, "patience")
        check_float(self.min_delta, "min_delta", 0)
        check_bool(self.restore_best, "restore_best")
        if self.maximize is not None:
            check_bool(self.maximize, "maximize")


def _higher_is_better(name: str, several_outputs: bool) -> bool:
    metric = name.removeprefix("val_")
    if several_outputs and metric != "loss":
        metric = metric.rpartition("_")[0]  # Drop the output's position.
    if metric not in _HIGHER_IS_BETTER | _LOWER_IS_BETTER:
        raise ValueError(
            f"early stopping cannot tell whether {name} improves upwards or downwards; "
            "give tn.EarlyStopping maximize=True if higher is better, or maximize=False if lower is"
        )
    return metric in _HIGHER_IS_BETTER


class EarlyStopState:
    """Applies a stopping rule to the history of one run, as that grows."""

    def __init__(self, rule: EarlyStopping, history: Mapping[str, Sequence[float]]) -> None:
        if not isinstance(rule, EarlyStopping):
            raise TypeError(f"early_stopping must be like tn.EarlyStopping(patience=5), not {rule!r}")
        name = rule.monitor or ("val_loss" if "val_loss" in history else "loss")
        self.rule, self.values = rule, check_choice(name, history, "value to monitor")
        self.name = name
        self.maximize = _higher_is_better(name, "loss_0" in history) if rule.maximize is None else rule.maximize
        self.sign = -1 if self.maximize else 1
        # Both are multiplied by `sign`, so lower is better. They differ after a gain of less than `min_delta`.
        self.best = self.last_improvement = math.inf
        self.epochs_read = self.epochs_waited = 0

    def settings(self) -> str:
        """Return the rule as text, with its defaults filled in, for a checkpoint to compare."""
        rule = replace(self.rule, monitor=self.name, maximize=bool(self.maximize), min_delta=float(self.rule.min_delta))
        return ", ".join(f"{name}={value}" for name, value in asdict(rule).items())

    def update(self) -> bool:
        """Read the epochs added since the last call, and return whether the latest of them is the best so far."""
        is_best = False
        for value in self.values[self.epochs_read :]:
            value *= self.sign
            if is_best := value < self.best:
                self.best = value
            self.epochs_waited += 1
            if value < self.last_improvement - self.rule.min_delta:
                self.last_improvement, self.epochs_waited = value, 0
        self.epochs_read = len(self.values)
        return is_best

    @property
    def out_of_patience(self) -> bool:
        """Whether the run should stop."""
        return self.epochs_waited >= self.rule.patience
