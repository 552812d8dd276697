"""The progress display: one bar for the whole run, and above it a line for each finished epoch."""

import sys
from collections.abc import Mapping
from time import perf_counter

from tinynet._util.intmath import ceil_div
from tinynet.training.metrics import MetricAccumulator

_MAX_LINES = 50  # A longer run prints a line only every few epochs.
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 10  # The interval for a file or a pipe, which keeps every redraw.


class Progress:
    """The display of a run that has `done` of its `epochs` behind it. `batches` is the number per epoch, if known."""

    def __init__(self, backend: str, done: int, epochs: int, batches: int | None) -> None:
        from tqdm import tqdm

        self.backend, self.epochs = backend, epochs
        middle = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}" if batches else "batch {n} {elapsed}"
        self.bar = tqdm(
            desc=f"epoch {min(done + 1, epochs)}/{epochs}",
            total=batches and epochs * batches,
            initial=done * (batches or 0),
            bar_format="{desc} " + middle + "{postfix}",
            postfix=backend,
            file=sys.stderr,
            dynamic_ncols=True,
        )
        self.samples = 0
        self._started = perf_counter()
        self._next_redraw = 0.0
        self._redraw_interval = _REDRAW_SECONDS if sys.stderr.isatty() or "ipykernel" in sys.modules else _LOG_SECONDS

    def advance(self, epoch: int, batches: int, samples: int, accumulator: MetricAccumulator) -> None:
        """Count some finished batches, and redraw the bar if that is due."""
        self.samples += samples
        self.bar.n += batches
        if perf_counter() >= self._next_redraw:
            self._draw(epoch, accumulator.means()["loss"])

    def _draw(self, epoch: int, loss: float) -> None:
        speed = self.bar.format_sizeof(self.samples / (perf_counter() - self._started))
        self.bar.set_description_str(f"epoch {epoch}/{self.epochs}", refresh=False)
        self.bar.set_postfix_str(f"loss {loss:.4g}, {speed} samples/s, {self.backend}")
        self._next_redraw = perf_counter() + self._redraw_interval

    def epochs_until_line(self, done: int) -> int:
        """Return how many epochs after the first `done` the next line is due."""
        interval = ceil_div(self.epochs, _MAX_LINES)
        return interval - done % interval

    def finish_epoch(self, epoch: int, values: Mapping[str, float], last: bool) -> None:
        """Print the epoch's values, if a line is due."""
        if last or self.epochs_until_line(epoch - 1) == 1:
            self._draw(epoch, values["loss"])
            line = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
            self.bar.write(f"epoch {epoch}/{self.epochs}: {line}", file=sys.stderr)

    def close(self) -> None:
        """Leave the bar in its final state."""
        self.bar.close()
