"""Early stopping."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace

from tinynet._util.checks import check_bool, check_choice, check_float, check_int

_RISING = {"accuracy", "iou"}
_FALLING = {"loss", "mse", "mae", "huber", "crossentropy", "binarycrossentropy"}


@dataclass(frozen=True)
class EarlyStopping:
    """Stop once `monitor` has not improved by more than `min_delta` for `patience` epochs.

    `monitor` is a key of the history: by default "val_loss", or "loss" without validation. Accuracy and IoU improve
    upwards, and losses and the built-in errors downwards; any other metric needs `maximize`. With `restore_best`, the
    run ends with the weights of its best epoch, however it ends.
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


def _rises(name: str, several_outputs: bool) -> bool:
    metric = name.removeprefix("val_")
    if several_outputs and metric != "loss":
        metric = metric.rpartition("_")[0]  # without the output's position
    if metric not in _RISING | _FALLING:
        raise ValueError(
            f"early stopping cannot tell whether {name} improves upwards or downwards; "
            "give tn.EarlyStopping maximize=True if higher is better, or maximize=False if lower is"
        )
    return metric in _RISING


class EarlyStopState:
    """Follows the monitored value of one run, whose history is `columns`."""

    def __init__(self, rule: EarlyStopping, columns: Mapping[str, Sequence[float]]) -> None:
        if not isinstance(rule, EarlyStopping):
            raise TypeError(f"early_stopping must be like tn.EarlyStopping(patience=5), not {rule!r}")
        name = rule.monitor or ("val_loss" if "val_loss" in columns else "loss")
        self.rule, self.values = rule, check_choice(name, columns, "value to monitor")
        self.name = name
        self.maximize = _rises(name, "loss_0" in columns) if rule.maximize is None else rule.maximize
        self.sign = -1 if self.maximize else 1
        self.best = self.mark = math.inf  # the lowest value, and the last one that counted as an improvement
        self.seen = self.waited = 0

    def settings(self) -> str:
        """The rule, with its defaults filled in."""
        rule = replace(self.rule, monitor=self.name, maximize=bool(self.maximize), min_delta=float(self.rule.min_delta))
        return ", ".join(f"{name}={value}" for name, value in asdict(rule).items())

    def catch_up(self) -> bool:
        """Read the new epochs; true if the latest is the best so far."""
        record = False
        for value in self.values[self.seen :]:
            value *= self.sign
            if record := value < self.best:
                self.best = value
            self.waited += 1
            if value < self.mark - self.rule.min_delta:
                self.mark, self.waited = value, 0
        self.seen = len(self.values)
        return record

    @property
    def exhausted(self) -> bool:
        return self.waited >= self.rule.patience
