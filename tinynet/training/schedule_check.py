"""Refusing epochs that a schedule would leave without any effect."""

from tinynet.training.schedules import Schedule, is_spent

_ASSUMED_BATCHES = 1024  # in an epoch of a stream that has no length, until one has been counted


class ScheduleCheck:
    """Follows the schedule through one run, in which the optimizer has `taken` steps after `done` of the `epochs`."""

    def __init__(self, schedule: Schedule, taken: int, done: int, epochs: int, batches: int | None) -> None:
        self.schedule, self.taken, self.done, self.epochs, self.batches = schedule, taken, done, epochs, batches
        self._ends_spent: bool | None = None

    def _spent(self, epoch: int) -> bool:
        batches = self.batches or _ASSUMED_BATCHES
        first = self.taken + (epoch - self.done - 1) * batches
        return is_spent(self.schedule, range(first, first + batches))

    def check_run(self, may_stop_early: bool) -> None:
        """With early stopping `epochs` is only a bound, so then just the next epoch is known to run."""
        self.check_epoch(self.done + 1 if may_stop_early or not self.batches else self.epochs)

    def check_epoch(self, epoch: int) -> None:
        if self._ends_spent is None:  # a factor of zero that rises again is a warm-up or a pause
            self._ends_spent = self.done < self.epochs and self._spent(self.epochs)
        if self._ends_spent and self._spent(epoch):
            length = f", and this run has {self.epochs - self.done} epochs of {self.batches} to go" * bool(self.batches)
            raise ValueError(
                f"the schedule keeps the learning rate at zero for all of epoch {epoch}, which would train nothing. "
                f"It counts steps, not epochs: the optimizer has taken {self.taken}{length}. "
                "Give the schedule more steps or a final factor above zero, use a new optimizer, or train fewer epochs"
            )

    def count(self, batches: int) -> None:
        """Note an epoch that has ended."""
        self.taken, self.done = self.taken + batches, self.done + 1
        if batches != self.batches:
            self.batches, self._ends_spent = batches, None
