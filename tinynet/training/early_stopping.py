"""Early stopping."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace

from tinynet._util.checks import check_bool, check_float, check_int
from tinynet.training.monitor import Monitor


@dataclass(frozen=True)
class EarlyStopping:
    """Stop `fit` once a monitored value has stopped improving.

    An epoch improves if its value is better, by more than `min_delta`, than that of the last epoch that improved.

    Args:
        patience: The number of epochs in a row without improvement after which the run stops.
        monitor: A key of the history, perhaps from `run.record`. By default "val_loss", or else "loss".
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


class EarlyStopState:
    """Applies a stopping rule to the history of one run, as that grows."""

    def __init__(self, rule: EarlyStopping, monitor: Monitor, history: Mapping[str, Sequence[float]]) -> None:
        self.rule, self.monitor, self.history = rule, monitor, history
        # For both of these, lower is better. They differ after a gain of less than `min_delta`.
        self.best = self.last_improvement = math.inf
        self.epochs_read = self.epochs_waited = 0

    def settings(self) -> str:
        """Return the rule as text, with its defaults filled in, for a checkpoint to compare."""
        name, maximize, _ = self.monitor
        rule = replace(self.rule, monitor=name, maximize=maximize, min_delta=float(self.rule.min_delta))
        return ", ".join(f"{key}={value}" for key, value in asdict(rule).items())

    def update(self) -> bool:
        """Read the epochs added since the last call, and return whether the latest of them is the best so far."""
        is_best = False
        for value in self.monitor.values(self.history, self.epochs_read):
            self.epochs_read += 1
            if is_best := value < self.best:
                self.best = value
            self.epochs_waited += 1
            if value < self.last_improvement - self.rule.min_delta:
                self.last_improvement, self.epochs_waited = value, 0
        return is_best

    @property
    def out_of_patience(self) -> bool:
        """Whether the run should stop."""
        return self.epochs_waited >= self.rule.patience
