"""The processes that train one model together: one alone, or the ranks of an MPI communicator."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from tinynet._util.intmath import ceil_div
from tinynet.backends.base import NonFiniteError
from tinynet.ir.tensor import Array

T = TypeVar("T")


class SharedNonFiniteError(NonFiniteError):
    """One that every rank meets at the same step, so that each can raise it."""


class ProcessGroup:
    """Every rank must call the same methods in the same order."""

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Allreduce"):
            raise TypeError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not {comm!r}")
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()

    def share(self, rows: Array) -> Array:
        """This rank's part of some rows; the last ranks may get one fewer."""
        return rows[ceil_div(len(rows) * self.rank, self.size) : ceil_div(len(rows) * (self.rank + 1), self.size)]

    def gathered(self, value: T) -> list[T]:
        return [value] if self.size == 1 else list(self.comm.allgather(value))

    def first(self, value: T) -> T:
        """Rank 0's value."""
        return value if self.size == 1 else self.comm.bcast(value)

    def added(self, values: dict[str, Any]) -> dict[str, Any]:
        everyone = self.gathered(values)
        return {name: sum((one[name] for one in everyone[1:]), everyone[0][name]) for name in values}

    def check_alike(self, settings: Mapping[str, object]) -> None:
        everyone = self.gathered(settings)
        for rank, other in enumerate(everyone):
            if different := [name for name in settings if other[name] != everyone[0][name]]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {', '.join(different)}; each must pass the same settings and the "
                    "whole data set (seed whatever is random in it), and fit gives it its share of each batch"
                )

    @contextmanager
    def together(self) -> Iterator[None]:
        """For work without messages: an error on one rank is raised on all."""
        try:
            yield
        except BaseException as error:
            self.gathered(f"{type(error).__name__}: {error}")
            raise
        for rank, problem in enumerate(self.gathered("")):
            if problem:
                raise RuntimeError(f"rank {rank} failed with {problem}")

    @contextmanager
    def aborting(self) -> Iterator[None]:
        """For work with messages: an error ends the job, since the other ranks would wait for this one for ever."""
        try:
            yield
        except BaseException as error:
            if self.size > 1 and not isinstance(error, SharedNonFiniteError):
                import traceback

                traceback.print_exc()
                sys.stderr.flush()
                self.comm.Abort(1)
            raise
