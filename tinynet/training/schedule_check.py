"""Refusing epochs that would train nothing, because the schedule holds the learning rate at zero throughout."""

from tinynet.training.schedules import RateSchedule, is_zero_throughout

_ASSUMED_BATCHES = 1024  # Per epoch of a stream that has no length, until an epoch has been counted.


class ScheduleCheck:
    """Follows the schedule through a run of `epochs` epochs of `batches` steps. That number is None while unknown."""

    def __init__(
        self, schedule: RateSchedule, steps_taken: int, epochs_done: int, epochs: int, batches: int | None
    ) -> None:
        self.schedule, self.epochs, self.batches = schedule, epochs, batches
        self.steps_taken, self.epochs_done = steps_taken, epochs_done
        self._ends_at_zero: bool | None = None

    def _is_zero_in(self, epoch: int) -> bool:
        batches = self.batches or _ASSUMED_BATCHES
        first = self.steps_taken + (epoch - self.epochs_done - 1) * batches
        return is_zero_throughout(self.schedule, range(first, first + batches))

    def check_run(self, may_stop_early: bool) -> None:
        """Check the last epoch that is sure to run. With early stopping or an unknown length, that is the next one."""
        self.check_epoch(self.epochs_done + 1 if may_stop_early or not self.batches else self.epochs)

    def check_epoch(self, epoch: int) -> None:
        """Refuse an epoch at a rate of zero, unless the rate rises again before the end, as after a warm-up."""
        if self._ends_at_zero is None:
            self._ends_at_zero = self.epochs_done < self.epochs and self._is_zero_in(self.epochs)
        if self._ends_at_zero and self._is_zero_in(epoch):
            epochs_left = self.epochs - self.epochs_done
            length = f", and this run has {epochs_left} epochs of {self.batches} to go" if self.batches else ""
            raise ValueError(
                f"the schedule keeps the learning rate at zero for all of epoch {epoch}, which would train nothing. "
                f"It counts steps, not epochs: the optimizer has taken {self.steps_taken}{length}. "
                "Give the schedule more steps or a final factor above zero, use a new optimizer, or train fewer epochs"
            )

    def count_epoch(self, batches: int) -> None:
        """Count a finished epoch of this many batches."""
        self.steps_taken, self.epochs_done = self.steps_taken + batches, self.epochs_done + 1
        if batches != self.batches:
            self.batches, self._ends_at_zero = batches, None
