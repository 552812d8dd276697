"""Reading what macOS reports about the machine."""

import ctypes


def sysctl(name: str) -> int:
    """The number of that name, or 0 if the system has none."""
    value = ctypes.c_int64(0)  # A number of 32 bits fills the low half, since every Mac is little-endian.
    length = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(length), None, ctypes.c_size_t(0))
    return value.value
