"""The sizes of the processor's caches, as the operating system reports them."""

import sys
from pathlib import Path

# Always the first core, so that on a processor with two kinds of core a plan does not depend on where it was made.
_SYSFS_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_SYSCTL_NAMES = {1: "hw.l1dcachesize", 2: "hw.l2cachesize", 3: "hw.l3cachesize"}


def cache_sizes() -> dict[int, int]:
    """The bytes in the data cache of each level. Levels that the system does not report are left out."""
    if sys.platform == "win32":
        from tinynet._util import windows_processors

        return windows_processors.cache_sizes()
    if sys.platform == "darwin":
        from tinynet._util.sysctl import sysctl

        return {level: size for level, name in _SYSCTL_NAMES.items() if (size := sysctl(name))}
    return sysfs_cache_sizes(_SYSFS_CACHES)


def sysfs_cache_sizes(folder: Path) -> dict[int, int]:
    """The same from Linux's description of one core's caches."""
    sizes = {}
    for size_file in folder.glob("index*/size"):
        cache = size_file.parent
        kibibytes = int(size_file.read_text("ascii").strip().removesuffix("K"))
        if kibibytes and (cache / "type").read_text("ascii").strip() != "Instruction":
            sizes[int((cache / "level").read_text("ascii"))] = kibibytes * 1024
    return sizes
