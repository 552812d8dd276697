"""The order of the samples in each epoch.

An epoch's order depends only on the model's seed and the epoch's number, so orders can be drawn ahead, on any thread,
without changing a result. That matters on a GPU, where a permutation can take longer than the epoch that uses it.
"""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tinynet._util.threads import get_threads
from tinynet.inference.interface import SHUFFLE_STREAM
from tinynet.ir.tensor import Array

if TYPE_CHECKING:
    from concurrent.futures import Future

MIN_PREFETCH_ROWS = 2**15  # Fewer rows are drawn in about the time that handing them to another thread takes.
BLOCK_ROWS = 2**21  # The most rows (16 MB) in the orders of several epochs that are passed to a back end together.
_PREFETCH_ROWS = 2**22  # The most rows drawn ahead, unless one epoch alone has more.
_PREFETCH_TASKS = 32  # The most that are queued ahead, as each takes the training thread some microseconds.
_TASK_EPOCHS = 16  # The most short epochs that one task draws.
_MAX_THREADS = 8


def _shuffle_into(block: Array, seed: int, first_epoch: int) -> None:
    block[:] = np.arange(block.shape[1])
    for epoch, rows in enumerate(block, first_epoch):
        np.random.default_rng((seed, SHUFFLE_STREAM, epoch)).shuffle(rows)  # NumPy releases the GIL for this.


def epoch_orders(seed: int, first_epoch: int, epochs: int, samples: int) -> Array:
    """Return the orders of consecutive epochs, one after the other, as an array of `epochs * samples` rows."""
    if epochs == 1:
        return np.random.default_rng((seed, SHUFFLE_STREAM, first_epoch)).permutation(samples)
    block = np.empty((epochs, samples), np.int64)
    _shuffle_into(block, seed, first_epoch)
    return block.reshape(-1)


class _PendingOrder(NamedTuple):
    """One epoch's order, which is `block[row]` once `drawn` is done."""

    block: Array
    row: int
    drawn: "Future[None]"


class OrderPrefetcher:
    """Draws the orders of the epochs from `first_epoch` up to `end_epoch` ahead, on other threads.

    Consecutive epochs are drawn into the rows of one block, so that several can be handed out without a copy.
    """

    def __init__(self, seed: int, first_epoch: int, end_epoch: int, samples: int) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._seed, self._samples = seed, samples
        self._next_epoch, self._end_epoch = first_epoch, end_epoch
        self._epochs_per_task = max(1, min(_TASK_EPOCHS, MIN_PREFETCH_ROWS // samples))
        self._lookahead = max(1, min(_PREFETCH_TASKS * self._epochs_per_task, _PREFETCH_ROWS // samples))
        self._epochs_per_block = max(1, min(self._lookahead // 2, BLOCK_ROWS // samples))
        self._block: Array = np.empty((0, samples), np.int64)
        self._rows_used = 0
        self._pending: deque[_PendingOrder] = deque()
        self._pool = ThreadPoolExecutor(min(get_threads(), _MAX_THREADS), "tinynet-shuffle")
        self._queue_more()

    def continues_with(self, seed: int, epoch: int, samples: int) -> bool:
        """Return whether the next order is the one wanted. A callback may have changed the seed or the data."""
        return (seed, epoch, samples) == (self._seed, self._next_epoch, self._samples)

    def take(self, max_epochs: int) -> Array:
        """Return the next epoch's order, followed by those of any further epochs that are ready, up to `max_epochs`."""
        first = self._pending.popleft()
        first.drawn.result()
        epochs = 1
        while epochs < max_epochs and self._is_ready_in(first.block):
            self._pending.popleft().drawn.result()
            epochs += 1
        self._next_epoch += epochs
        self._queue_more()
        return first.block[first.row : first.row + epochs].reshape(-1)

    def _is_ready_in(self, block: Array) -> bool:
        return bool(self._pending) and self._pending[0].block is block and self._pending[0].drawn.done()

    def _queue_more(self) -> None:
        end = min(self._end_epoch, self._next_epoch + self._lookahead)
        while (epoch := self._next_epoch + len(self._pending)) < end:
            if self._rows_used == len(self._block):
                self._block = np.empty((self._epochs_per_block, self._samples), np.int64)
                self._rows_used = 0
            rows = self._block[self._rows_used :][: min(self._epochs_per_task, self._end_epoch - epoch)]
            drawn = self._pool.submit(_shuffle_into, rows, self._seed, epoch)
            self._pending.extend(_PendingOrder(self._block, self._rows_used + i, drawn) for i in range(len(rows)))
            self._rows_used += len(rows)

    def close(self) -> None:
        """Cancel the remaining work. This does not wait for a running shuffle, so that Ctrl-C takes effect at once."""
        self._pool.shutdown(wait=False, cancel_futures=True)


class Shuffler:
    """Gives one run its orders, through a prefetcher where the data is large and the host has cores to spare."""

    def __init__(self) -> None:
        self._prefetcher: OrderPrefetcher | None = None

    def orders(
        self,
        seed: int,
        epoch: int,
        samples: int,
        *,
        max_epochs: int,
        epochs_left: int,
        host_is_idle: bool,
        meanwhile: Callable[[], object],
    ) -> Array:
        """Return the orders of at least one and at most `max_epochs` epochs from `epoch` on, one after the other.

        `meanwhile` is called if other threads have only just begun to draw.
        """
        if self._prefetcher and not (host_is_idle and self._prefetcher.continues_with(seed, epoch, samples)):
            self.close()
        if not self._prefetcher:
            if not host_is_idle or samples * (epochs_left - max_epochs) < MIN_PREFETCH_ROWS or get_threads() == 1:
                return epoch_orders(seed, epoch, max_epochs, samples)
            self._prefetcher = OrderPrefetcher(seed, epoch, epoch + epochs_left, samples)
            meanwhile()
        return self._prefetcher.take(max_epochs)

    def close(self) -> None:
        """Stop drawing ahead."""
        if self._prefetcher:
            self._prefetcher.close()
            self._prefetcher = None
