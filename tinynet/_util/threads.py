"""How many threads the CPU back ends may use."""

import functools
import os

from tinynet._util.checks import check_int

MAX_THREADS = 256

_chosen: int | None = None


def set_threads(count: int | None) -> None:
    """Use at most so many threads from now on; None goes back to the default."""
    global _chosen
    count = None if count is None else check_int(count, "the thread count")
    if count and count > MAX_THREADS:
        raise ValueError(f"the thread count must be at most {MAX_THREADS}, not {count}")
    _chosen = count


def get_threads() -> int:
    """The count from `set_threads`, else TINYNET_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores."""
    return _chosen or _default_threads()


@functools.cache
def _default_threads() -> int:
    for name in ("TINYNET_NUM_THREADS", "OMP_NUM_THREADS"):
        text = os.environ.get(name, "").split(",")[0].strip()  # OpenMP allows a count for each level
        if text.isdecimal() and int(text):
            return min(int(text), MAX_THREADS)
        # OpenMP's variable is often set for other programs, and OpenMP itself ignores a value that is not a count.
        if text and name == "TINYNET_NUM_THREADS":
            raise ValueError(f"{name} must be a whole number above 0, not {text!r}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS, *cpu_quotas("/"))


os.register_at_fork(after_in_child=_default_threads.cache_clear)  # workers often set their own limits


def _text(path: str) -> str:
    if not os.path.exists(path):
        return ""
    with open(path) as file:
        return file.read()


def cpu_quotas(root: str | os.PathLike[str]) -> list[int]:
    """The limits, in whole cores, of this process's control groups and those above them (as in `docker --cpus`)."""
    quotas = []
    for line in _text(os.path.join(root, "proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        parts = [part for part in group.split("/") if part]
        for depth in range(len(parts), -1, -1):
            folder = os.path.join(root, "sys/fs/cgroup", controllers, *parts[:depth])
            quota, period, *_ = *" ".join(_text(os.path.join(folder, name)) for name in names).split(), "", ""
            if quota.isdecimal():
                quotas.append(max(1, int(quota) // int(period)))
    return quotas
