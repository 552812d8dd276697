"""Copying arrays between the host's memory and memory that a device can reach."""

import numpy as np

from tinynet._cpu import ffi, lib
from tinynet._util.threads import get_threads
from tinynet.ir.tensor import Array

_MAX_THREADS = 4  # one core cannot fill the bus, and more than these gain nothing
_THREAD_BYTES = 2**17  # fewer are copied in the time that it takes to hand them to a thread


def copy_into(target: Array, values: Array) -> None:
    """`target[...] = values`, for a contiguous target. Values that overflow are left to the check for finite values."""
    if values.dtype != target.dtype:
        with np.errstate(over="ignore"):
            target[...] = values
    elif values.nbytes < 2 * _THREAD_BYTES or values.shape != target.shape or not values.flags.c_contiguous:
        target[...] = values
    else:
        threads = min(values.nbytes // _THREAD_BYTES, _MAX_THREADS, get_threads())
        if not lib.tn_copy(ffi.from_buffer(target), ffi.from_buffer(values), values.nbytes, threads):
            raise RuntimeError(f"the system refused to start {threads} threads; try tn.set_threads(1)")
