"""Running many steps in time slices, so that progress can be shown and Ctrl-C takes effect between two steps.

A slice is one call of `Executable.run`, with as many steps as took about `SLICE_SECONDS` the last time.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType

from tinynet._util.cache import Footprint
from tinynet._util.intmath import ceil_div
from tinynet.backends.base import Data, Executable, NonFiniteError
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Array

SLICE_SECONDS = 0.08
MAX_SLICE_STEPS = 2**16
_CLOCK_RESOLUTION_SECONDS = 1e-7  # Added to a measured duration, which may otherwise be zero.


class _CriticalSection(threading.local):
    """A re-entrant context during which Ctrl-C is held back. It is raised when the outermost context ends."""

    depth = 0
    interrupted = False

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if self.interrupted and not self.depth:
            self.interrupted = False
            raise KeyboardInterrupt


critical_section = _CriticalSection()


def _on_sigint(number: int, frame: FrameType | None) -> None:
    if not critical_section.depth:
        raise KeyboardInterrupt
    critical_section.interrupted = True


@contextmanager
def deferred_ctrl_c() -> Iterator[None]:
    """Make Ctrl-C wait for the end of a `critical_section`, so that no step is half applied.

    Only the main thread receives signals, and a handler that the application has installed is left in place.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    install = is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if install:
            signal.signal(signal.SIGINT, _on_sigint)
        yield
    finally:
        if install:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class SlicedExecutable:
    """An executable that is run in time slices, and remembers how many of its steps fill one."""

    def __init__(self, executable: Executable, clock: Callable[[], float] = perf_counter) -> None:
        self.executable = executable
        # The variables that a slice locks against other threads. `uses` includes `writes`.
        self.uses: frozenset[object] = frozenset()
        self.writes: frozenset[object] = frozenset()
        self._clock = clock
        self._timed_batch_size, self._steps_per_slice = 0, 1

    def footprint(self) -> Footprint:
        """Return the memory that the executable holds."""
        return self.executable.footprint()

    def release(self) -> None:
        """Free the executable's workspace."""
        self.executable.release()

    def steps_per_slice(self, batch_size: int) -> int:
        """Return how many steps fill a slice, or 1 if none has been timed at this batch size."""
        return min(self._steps_per_slice, MAX_SLICE_STEPS) if batch_size == self._timed_batch_size else 1

    def run_untimed(self, data: Data, batch_size: int, rows: Array) -> list[Array]:
        """Run a step for each batch of `rows`, undisturbed by Ctrl-C and by other threads."""
        with critical_section, VariableLock(self.uses, self.writes):
            return self.executable.run(data, batch_size, rows)

    def run_slice(self, data: Data, batch_size: int, rows: Array) -> list[Array]:
        """Do as `run_untimed`, and size the next slice by how long this one took."""
        started = self._clock()
        results = self.run_untimed(data, batch_size, rows)
        seconds = self._clock() - started + _CLOCK_RESOLUTION_SECONDS
        self._timed_batch_size = batch_size
        self._steps_per_slice = 1 + int(SLICE_SECONDS * ceil_div(len(rows), batch_size) / seconds)
        return results

    def slices(
        self, data: Data, batch_size: int, order: Array, max_steps: int = MAX_SLICE_STEPS
    ) -> Iterator[tuple[int, list[Array]]]:
        """Run all of `order`, at most `max_steps` steps at a time, and yield each slice's sample count and results."""
        start = 0
        while start < len(order):
            rows = order[start : start + batch_size * min(self.steps_per_slice(batch_size), max_steps)]
            try:
                results = self.run_slice(data, batch_size, rows)
            except NonFiniteError as error:
                error.step += start // batch_size
                raise
            start += len(rows)
            yield len(rows), results
