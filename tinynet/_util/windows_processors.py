"""The cores and caches that Windows reports, for the processor group of up to 64 hardware threads that we run in."""

import ctypes
import sys

assert sys.platform == "win32"

_RELATION_CORE, _RELATION_CACHE = 0, 2
_UNIFIED_CACHE, _DATA_CACHE = 0, 2
_MAX_RECORDS = 1024  # a group has at most 64 cores, each with a record of its own and one for each of its caches
_FIRST_PROCESSOR = 1  # as a mask
_CURRENT_PROCESS = ctypes.c_void_p(-1)

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


class _Record(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION, with its union read as a CACHE_DESCRIPTOR."""

    _fields_ = (
        ("processors", ctypes.c_size_t),
        ("relation", ctypes.c_int32),
        ("padding", ctypes.c_int32),
        ("level", ctypes.c_uint8),
        ("associativity", ctypes.c_uint8),
        ("line_bytes", ctypes.c_uint16),
        ("bytes", ctypes.c_uint32),
        ("kind", ctypes.c_int32),
        ("reserved", ctypes.c_int32),
    )


def _records(relation: int, processors: int) -> list[_Record]:
    """The cores or the caches that serve any hardware thread in the mask `processors`."""
    records = (_Record * _MAX_RECORDS)()
    length = ctypes.c_uint32(ctypes.sizeof(records))
    if not _kernel32.GetLogicalProcessorInformation(records, ctypes.byref(length)):
        raise ctypes.WinError(ctypes.get_last_error())
    filled = records[: length.value // ctypes.sizeof(_Record)]
    return [record for record in filled if record.relation == relation and record.processors & processors]


def usable_cores() -> int:
    """The number of physical cores in this process's affinity mask."""
    allowed, present = ctypes.c_size_t(), ctypes.c_size_t()
    if not _kernel32.GetProcessAffinityMask(_CURRENT_PROCESS, ctypes.byref(allowed), ctypes.byref(present)):
        raise ctypes.WinError(ctypes.get_last_error())
    # The mask is empty for a process whose threads lie in several groups, which may use every core.
    return len(_records(_RELATION_CORE, allowed.value or ~0))


def cache_sizes() -> dict[int, int]:
    """The bytes in each level of the first core's data caches."""
    caches = _records(_RELATION_CACHE, _FIRST_PROCESSOR)
    return {cache.level: cache.bytes for cache in caches if cache.bytes and cache.kind in (_UNIFIED_CACHE, _DATA_CACHE)}
