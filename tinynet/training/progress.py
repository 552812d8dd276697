"""The progress display, which suits itself to a terminal, a notebook or a log file."""

import io
import sys
from collections.abc import Mapping
from importlib import import_module
from time import perf_counter

from tinynet._util.intmath import ceil_div
from tinynet.training.metrics import MetricAccumulator

_MAX_LINES = 50  # A longer run prints a line only every few epochs.
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 10  # A log that has had no line for this long gets one within the epoch.
_NOTEBOOK_BAR = "{bar:20}"  # A notebook reports no width.


def _in_kernel() -> bool:
    """Return whether a Jupyter kernel runs this code. A script may import IPython without running in it."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _NotebookLine(io.TextIOBase):
    """A file whose latest text is an output of its own in the cell, so that what callbacks print cannot break it."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._output = import_module("IPython.display").display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> int:
        if line := text.strip():
            self._output.update({"text/plain": line}, raw=True)
        return len(text)


class Progress:
    """The display of a run that has `done` of its `epochs` behind it. `batches` is the number per epoch, if known.

    A terminal gets one bar for the whole run, and above it a line for each epoch. A notebook gets the bar alone, with
    the latest values. A file or a pipe gets only whole lines.
    """

    def __init__(self, backend: str, done: int, epochs: int, batches: int | None) -> None:
        from tqdm import tqdm

        self._backend, self._epochs = backend, epochs
        self._in_notebook = _in_kernel() and not sys.stderr.isatty()
        self._in_log = not (self._in_notebook or sys.stderr.isatty())
        bar = _NOTEBOOK_BAR if self._in_notebook else "{bar}"
        middle = "{percentage:3.0f}%|" + bar + "| {elapsed}<{remaining}" if batches else "batch {n} {elapsed}"
        self._bar = tqdm(
            desc=f"epoch {min(done + 1, epochs)}/{epochs}",
            total=batches and epochs * batches,
            initial=done * (batches or 0),
            bar_format="{desc} " + middle + "{postfix}",
            postfix=backend,
            file=_NotebookLine() if self._in_notebook else sys.stderr,
            dynamic_ncols=not self._in_notebook,
            disable=self._in_log,
        )
        self._samples = self._batches = self._epoch = 0
        self._latest_values: Mapping[str, float] = {}
        self._started = perf_counter()
        self._next_redraw = self._started + _LOG_SECONDS if self._in_log else 0.0

    def advance(self, epoch: int, batches: int, samples: int, accumulator: MetricAccumulator) -> None:
        """Count some finished batches, and show them if that is due."""
        self._samples += samples
        self._batches = batches + (self._batches if epoch == self._epoch else 0)
        self._epoch = epoch
        self._bar.n += batches
        if perf_counter() >= self._next_redraw:
            values = {"loss": accumulator.means()["loss"]}
            if self._in_log:
                self._print(f", batch {self._batches}", values)
            else:
                self._draw({**self._latest_values, **values})

    def _speed(self) -> str:
        return f"{self._bar.format_sizeof(self._samples / (perf_counter() - self._started))} samples/s, {self._backend}"

    def _draw(self, values: Mapping[str, float]) -> None:
        self._bar.set_description_str(f"epoch {self._epoch}/{self._epochs}", refresh=False)
        self._bar.set_postfix_str(f"{_formatted(values)}, {self._speed()}")
        self._next_redraw = perf_counter() + _REDRAW_SECONDS

    def _print(self, position: str, values: Mapping[str, float]) -> None:
        line = f"epoch {self._epoch}/{self._epochs}{position}: {_formatted(values)}"
        if self._in_log:
            print(line, file=sys.stderr, flush=True)
            self._next_redraw = perf_counter() + _LOG_SECONDS
        else:
            self._draw({"loss": values["loss"]})
            self._bar.write(line, file=sys.stderr)

    def make_room(self) -> None:
        """Take the bar off a terminal's last line, where a callback may print. The next batch draws it again."""
        if not (self._in_log or self._in_notebook):
            self._bar.clear()
            self._next_redraw = 0.0

    def epochs_until_line(self, done: int) -> int:
        """Return how many epochs after the first `done` the next line is due."""
        interval = ceil_div(self._epochs, _MAX_LINES)
        return interval - done % interval

    def finish_epoch(self, epoch: int, values: Mapping[str, float], last: bool) -> None:
        """Show the epoch's values, if that is due."""
        if self._in_notebook:
            self._latest_values = values
        elif last or self.epochs_until_line(epoch - 1) == 1:
            self._print("", values)

    def close(self) -> None:
        """Leave the bar in its final state, or end the log with the run's speed."""
        if self._in_log:
            print(f"{perf_counter() - self._started:.3g} s, {self._speed()}", file=sys.stderr, flush=True)
        elif self._latest_values:
            self._draw(self._latest_values)
        self._bar.close()


def _formatted(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items())
