"""Running many steps in slices of time, so that progress shows and Ctrl-C takes effect between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from types import FrameType

from tinynet._util.cache import Footprint
from tinynet._util.intmath import ceil_div
from tinynet.backends.base import Data, Executable, NonFiniteError
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Array

SLICE_SECONDS = 0.08
MOST_STEPS = 2**16  # in a slice


class _Slice(threading.local):
    running = False
    interrupted = False


_slice = _Slice()


def _interrupt(number: int, frame: FrameType | None) -> None:
    if not _slice.running:
        raise KeyboardInterrupt
    _slice.interrupted = True


@contextmanager
def whole_steps() -> Iterator[None]:
    """Make Ctrl-C wait for the slice that is running, so that no step is half applied."""
    ours = threading.current_thread() is threading.main_thread()
    ours = ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    try:
        if ours:
            signal.signal(signal.SIGINT, _interrupt)
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class Paced:
    """An executable that remembers how many of its steps fill a slice."""

    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.uses: frozenset[object] = frozenset()  # the variables for which a slice takes turns with other threads
        self.writes: frozenset[object] = frozenset()
        self._batch_size, self._steps = 0, 1

    def footprint(self) -> Footprint:
        return self.executable.footprint()

    def release(self) -> None:
        self.executable.release()

    def slices(
        self, data: Data, batch_size: int, order: Array, most: int = MOST_STEPS
    ) -> Iterator[tuple[int, list[Array]]]:
        """Run all of `order`, at `most` that many steps at a time. Gives each slice's samples and results."""
        if batch_size != self._batch_size:
            self._batch_size, self._steps = batch_size, 1
        start = 0
        while start < len(order):
            rows = order[start : start + batch_size * min(self._steps, most)]
            began = perf_counter()
            try:
                _slice.running = True
                with VariableLock(self.uses, self.writes):
                    results = self.executable.run(data, batch_size, rows)
            except NonFiniteError as error:
                error.step += start // batch_size
                raise
            finally:
                _slice.running = False
                if _slice.interrupted:
                    _slice.interrupted = False
                    raise KeyboardInterrupt
            self._steps = 1 + int(SLICE_SECONDS * ceil_div(len(rows), batch_size) / (perf_counter() - began + 1e-7))
            start += len(rows)
            yield len(rows), results
