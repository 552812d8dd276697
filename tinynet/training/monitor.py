"""The value of the history that early stopping or a plateau schedule watches."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from tinynet._util.checks import check_choice
from tinynet.training.objective import Objective


class Monitor(NamedTuple):
    """A key of the history, whether higher is better, and whether a callback records it."""

    name: str
    maximize: bool
    recorded: bool

    @classmethod
    def of(
        cls, name: str | None, maximize: bool | None, objective: Objective, keys: Sequence[str], *, may_record: bool
    ) -> Self:
        """Fill in the defaults of a rule. `keys` are those that the run records itself."""
        name = name or ("val_loss" if "val_loss" in keys else "loss")
        if not may_record or not isinstance(name, str):
            check_choice(name, dict.fromkeys(keys), "value to monitor")
        if maximize is None and name in keys:
            maximize = objective.higher_is_better().get(name.removeprefix("val_"))
        if maximize is None:
            unknown = "" if name in keys else f", which is not among this run's own {', '.join(keys)},"
            raise ValueError(
                f"cannot tell whether {name}{unknown} improves upwards or downwards; "
                "give maximize=True beside monitor= if higher is better, or maximize=False if lower is"
            )
        return cls(name, maximize, name not in keys)

    def values(self, history: Mapping[str, Sequence[float]], first_epoch: int) -> list[float]:
        """Return the values from this index on, negated if need be so that lower is better."""
        values, epochs = history.get(self.name, ()), len(history["loss"])
        if len(values) != epochs:
            raise ValueError(
                f"{self.name} is monitored, but has {len(values)} values after epoch {epochs}; have on_epoch call "
                f"run.record({self.name}=value) in every epoch, with NaN where it measures nothing"
            )
        return [-value if self.maximize else value for value in values[first_epoch:]]
