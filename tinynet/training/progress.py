"""The progress display: one bar for the whole run, and above it a line for each finished epoch."""

import sys
from collections.abc import Mapping
from time import perf_counter

from tinynet._util.intmath import ceil_div
from tinynet.training.metrics import MetricAccumulator

_LINES = 50  # at most, however many epochs there are
_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 10  # in a file or a pipe, every redrawing stays


class Progress:
    """`batches` is the number in an epoch, if it is known."""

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
        self.began = perf_counter()
        self.due = 0.0
        self.pause = _REDRAW_SECONDS if sys.stderr.isatty() or "ipykernel" in sys.modules else _LOG_SECONDS

    def advance(self, epoch: int, batches: int, samples: int, tally: MetricAccumulator) -> None:
        self.samples += samples
        self.bar.n += batches
        if perf_counter() >= self.due:
            self._draw(epoch, tally.means()["loss"])

    def _draw(self, epoch: int, loss: float) -> None:
        speed = self.bar.format_sizeof(self.samples / (perf_counter() - self.began))
        self.bar.set_description_str(f"epoch {epoch}/{self.epochs}", refresh=False)
        self.bar.set_postfix_str(f"loss {loss:.4g}, {speed} samples/s, {self.backend}")
        self.due = perf_counter() + self.pause

    def finish_epoch(self, epoch: int, values: Mapping[str, float], last: bool) -> None:
        if last or epoch % ceil_div(self.epochs, _LINES) == 0:
            self._draw(epoch, values["loss"])
            line = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
            self.bar.write(f"epoch {epoch}/{self.epochs}: {line}", file=sys.stderr)

    def close(self) -> None:
        self.bar.close()
