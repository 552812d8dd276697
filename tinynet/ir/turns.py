"""Taking turns at variables, so that a thread which uses a model never sees half a training step of another."""

import os
import threading
from collections.abc import Set

queue: list["Turn"] = []  # the turns that are running or waiting, in the order in which they were asked for


class Turn:
    """A block that waits for earlier ones which write what it uses, or use what it writes.

    Blocks that only read, or that share no variables, run side by side.
    """

    __slots__ = ("_running", "_thread", "_uses", "_writes")

    def __init__(self, uses: Set[object] | None, writes: Set[object] = frozenset()) -> None:
        """`uses` includes `writes`; None stands for every variable."""
        self._uses, self._writes = uses, writes
        self._thread, self._running = threading.get_ident(), threading.Lock()

    def __enter__(self) -> None:
        self._running.acquire()
        try:
            queue.append(self)
            if len(queue) > 1:
                self._wait()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        if self in queue:
            queue.remove(self)
        self._running.release()

    def _disturbs(self, other: "Turn") -> bool:
        return bool(self._writes) if other._uses is None else not self._writes.isdisjoint(other._uses)

    def _wait(self) -> None:
        turns = queue.copy()
        earlier = turns[: turns.index(self)]
        if any(turn._thread == self._thread for turn in earlier):  # nested: others may be waiting for the outer turn
            return
        for turn in earlier:
            if turn._disturbs(self) or self._disturbs(turn):
                with turn._running:
                    pass


def being_written(variables: Set[object]) -> bool:
    """Whether a turn that writes any of them is running or waiting."""
    return any(not turn._writes.isdisjoint(variables) for turn in queue.copy())


_forking = threading.local()


def _before_fork() -> None:
    """A child copies every variable, so it must not begin in the middle of a step."""
    _forking.turn = Turn(None)
    _forking.turn.__enter__()


# The threads that would end the other turns do not exist in the child.
os.register_at_fork(before=_before_fork, after_in_parent=lambda: _forking.turn.__exit__(), after_in_child=queue.clear)
