"""The processes that train one model together: one alone, or the ranks of an MPI communicator."""

import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.backends.base import NonFiniteError
from tinynet.ir.tensor import Array

T = TypeVar("T")


class SharedNonFiniteError(NonFiniteError):
    """A non-finite step that all ranks meet together, so each can raise it and the job need not be aborted."""


@functools.lru_cache(8)
def _fixed_permutation(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)


class ProcessGroup:
    """An MPI communicator, or a single process if `comm` is None.

    All methods but `shard` are collective: every rank must call the same ones in the same order.
    """

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Allreduce"):
            raise TypeError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not {comm!r}")
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()

    def shard(self, rows: Array) -> Array:
        """Return this rank's part of the rows. The sizes of the parts differ by at most one."""
        return rows[ceil_div(len(rows) * self.rank, self.size) : ceil_div(len(rows) * (self.rank + 1), self.size)]

    def mixed_shard(self, batch: Array) -> Array:
        """Return this rank's part of a batch, from positions that are spread over it in a fixed random way.

        Batch norm takes its statistics from one rank's part, which must therefore resemble the whole batch even if the
        rows are sorted or alternate.
        """
        return batch[self.shard(_fixed_permutation(len(batch)))]

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        return [value] if self.size == 1 else list(self.comm.allgather(value))

    def broadcast(self, value: T) -> T:
        """Return rank 0's value."""
        return value if self.size == 1 else self.comm.bcast(value)

    def all_sum(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return each named value summed over the ranks, in their order, so that all ranks get the same bits."""
        by_rank = self.all_gather(values)
        return {name: sum((one[name] for one in by_rank[1:]), by_rank[0][name]) for name in values}

    def check_same_on_all_ranks(self, settings: Mapping[str, object]) -> None:
        """Raise on every rank if any rank's settings differ from rank 0's."""
        by_rank = self.all_gather(settings)
        for rank, other in enumerate(by_rank):
            if different := [name for name in {**by_rank[0], **other} if other.get(name) != by_rank[0].get(name)]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {', '.join(different)}; each must pass the same settings and the "
                    "whole data set (seed whatever is random in it), and fit gives it its share of each batch"
                )

    def sharing_errors(self) -> AbstractContextManager[None]:
        """Wrap code that does not communicate. If it raises on one rank, an error is raised on all."""
        return nullcontext() if self.size == 1 else self._sharing_errors()

    def aborting_on_error(self) -> AbstractContextManager[None]:
        """Wrap code that communicates. An error aborts the job, since the other ranks would wait for ever."""
        return nullcontext() if self.size == 1 else self._aborting_on_error()

    @contextmanager
    def _sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.all_gather(f"{type(error).__name__}: {error}")
            raise
        for rank, problem in enumerate(self.all_gather("")):
            if problem:
                raise RuntimeError(f"rank {rank} failed with {problem}")

    @contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not isinstance(error, SharedNonFiniteError):
                import traceback

                traceback.print_exc()
                sys.stderr.flush()
                self.comm.Abort(1)
            raise
