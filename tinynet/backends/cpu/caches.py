"""The sizes of the processor's caches, as the operating system reports them."""

import ctypes
import sys
from pathlib import Path

# Always the first core, so that on a processor with two kinds of core a plan does not depend on where it was made.
_SYSFS_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_SYSCTL_NAMES = {1: b"hw.l1dcachesize", 2: b"hw.l2cachesize", 3: b"hw.l3cachesize"}


def cache_sizes() -> dict[int, int]:
    """The bytes in the data cache of each level. Levels that the system does not report are left out."""
    return _sysctl_cache_sizes() if sys.platform == "darwin" else sysfs_cache_sizes(_SYSFS_CACHES)


def sysfs_cache_sizes(folder: Path) -> dict[int, int]:
    """The same from Linux's description of one core's caches."""
    sizes = {}
    for size_file in folder.glob("index*/size"):
        cache = size_file.parent
        kibibytes = int(size_file.read_text().strip().removesuffix("K"))
        if kibibytes and (cache / "type").read_text().strip() != "Instruction":
            sizes[int((cache / "level").read_text())] = kibibytes * 1024
    return sizes


def _sysctl_cache_sizes() -> dict[int, int]:
    sizes = {}
    for level, name in _SYSCTL_NAMES.items():
        size = ctypes.c_int64(0)  # stays zero if there is no such cache
        length = ctypes.c_size_t(ctypes.sizeof(size))
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(size), ctypes.byref(length), None, ctypes.c_size_t(0))
        if size.value:
            sizes[level] = size.value
    return sizes
