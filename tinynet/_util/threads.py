"""How many threads the CPU back ends may use."""

import functools
import os
import sys

from tinynet._util.checks import check_int

MAX_THREADS = 256

_requested_count: int | None = None


def set_threads(count: int | None) -> None:
    """Use at most `count` threads from now on. None restores the default."""
    global _requested_count
    count = None if count is None else check_int(count, "the thread count")
    if count and count > MAX_THREADS:
        raise ValueError(f"the thread count must be at most {MAX_THREADS}, not {count}")
    _requested_count = count


def get_threads() -> int:
    """The count from `set_threads`, else TINYNET_NUM_THREADS, else OMP_NUM_THREADS, else the usable cores."""
    return _requested_count or _default_threads()


@functools.cache
def _default_threads() -> int:
    for name in ("TINYNET_NUM_THREADS", "OMP_NUM_THREADS"):
        text = os.environ.get(name, "").split(",")[0].strip()  # OpenMP allows a count for each level
        if text.isdecimal() and int(text):
            return min(int(text), MAX_THREADS)
        # OpenMP's variable is often set for other programs, and OpenMP itself ignores a value that is not a count.
        if text and name == "TINYNET_NUM_THREADS":
            raise ValueError(f"{name} must be a whole number above 0, not {text!r}")
    return min(usable_cores(), MAX_THREADS)


def usable_cores() -> int:
    """The number of physical cores that this process may run on.

    Hardware threads of one core share its multipliers and caches, which one thread of the kernels already keeps busy.
    """
    if sys.platform == "win32":
        from tinynet._util import windows_processors

        return windows_processors.usable_cores()
    if sys.platform == "darwin":
        from tinynet._util.sysctl import sysctl

        return sysctl("hw.physicalcpu")
    return sysfs_usable_cores("/")


def sysfs_usable_cores(root: str | os.PathLike[str]) -> int:
    """The same from Linux's description of the cores in the file system at `root`, within the quotas there."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read_if_present(os.path.join(root, siblings.format(cpu))) or cpu for cpu in cpus}
    return min([len(cores), *cpu_quotas(root)])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_default_threads.cache_clear)  # a forked worker may set its own limits


def _read_if_present(path: str) -> str:
    if not os.path.exists(path):
        return ""
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        return file.read()


def cpu_quotas(root: str | os.PathLike[str]) -> list[int]:
    """The limits, in whole cores, of this process's control groups and those above them (as in `docker --cpus`)."""
    quotas = []
    for line in _read_if_present(os.path.join(root, "proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        # Version 1 of cgroups names its controllers and has two files. Version 2 has both numbers in one.
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        parts = [part for part in group.split("/") if part]
        for depth in range(len(parts), -1, -1):
            folder = os.path.join(root, "sys/fs/cgroup", controllers, *parts[:depth])
            fields = [field for name in names for field in _read_if_present(os.path.join(folder, name)).split()]
            if fields and fields[0].isdecimal():  # without a limit, the quota is "max" or -1
                quota, period = fields
                quotas.append(max(1, int(quota) // int(period)))
    return quotas
