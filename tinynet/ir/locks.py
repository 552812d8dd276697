"""A readers-writer lock on sets of variables, so that no thread sees half of another thread's training step.

Requests are served first come, first served. Each waits only for the earlier requests that it conflicts with.
"""

import os
import threading
from collections.abc import Set

queue: list["VariableLock"] = []  # the locks that are held or awaited, in the order in which they were requested


class VariableLock:
    """A context manager that waits for earlier ones which write a variable that it uses, or use one that it writes.

    Blocks that only read, or that share no variables, run concurrently.
    """

    __slots__ = ("_pending", "_thread", "_uses", "_writes")

    def __init__(self, uses: Set[object] | None, writes: Set[object] = frozenset()) -> None:
        """`uses` includes `writes`. None stands for every variable."""
        self._uses = uses
        self._writes = writes
        self._thread = threading.get_ident()
        self._pending = threading.Lock()  # held from the request to the end of the block; later requests wait on it

    def __enter__(self) -> None:
        self._pending.acquire()
        try:
            queue.append(self)
            if len(queue) > 1:
                self._wait_for_conflicts()
        except BaseException:  # such as Ctrl-C while waiting
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        if self in queue:  # a forked child starts with an empty queue
            queue.remove(self)
        self._pending.release()

    def _writes_what_is_used_by(self, other: "VariableLock") -> bool:
        if other._uses is None:
            return bool(self._writes)
        return not self._writes.isdisjoint(other._uses)

    def _wait_for_conflicts(self) -> None:
        requests = queue.copy()
        earlier = requests[: requests.index(self)]
        # A nested request must not wait: the requests between it and the outer one may be waiting for the outer one.
        if any(lock._thread == self._thread for lock in earlier):
            return
        for lock in earlier:
            if lock._writes_what_is_used_by(self) or self._writes_what_is_used_by(lock):
                with lock._pending:
                    pass


def being_written(variables: Set[object]) -> bool:
    """Whether a lock that writes any of `variables` is held or awaited."""
    return any(not lock._writes.isdisjoint(variables) for lock in queue.copy())


_forking = threading.local()


def _before_fork() -> None:
    """Wait for all writers, because a child copies every variable and must not start in the middle of a step."""
    _forking.lock = VariableLock(None)
    _forking.lock.__enter__()


def _after_fork_in_parent() -> None:
    _forking.lock.__exit__()


# The child forgets all locks, since the threads that would release them do not exist there.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=queue.clear)
