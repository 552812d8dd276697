"""Result arrays that the device writes straight into, used again once the caller has dropped them.

Copying a batch of images out of the driver's memory takes as long as computing it, and showing new memory to the
device takes longer still. So a caller who keeps asking for the same number of samples is lent one of two arrays.
"""

import os
import weakref
from collections.abc import Hashable, Sequence

import numpy as np

from tinynet.backends.vulkan.driver.commands import Commands
from tinynet.backends.vulkan.driver.device import Device
from tinynet.backends.vulkan.driver.memory import Memory, regions
from tinynet.ir.tensor import Array, Tensor

_POOLED_WORDS = range(2**14, 2**23 + 1)  # less is as quickly copied; more would pin too much memory
_POOL_SIZE = 2  # `y = net.predict(x)` holds the last result until it has the next

# An entry for each fork so far. After one, the pages that the device writes to may be the child's alone.
_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=lambda: _forks.append(None))


class OutputBuffers:
    """Room for `count` rows of each output."""

    def __init__(self, device: Device, outputs: Sequence[Tensor], count: int) -> None:
        self.regions = regions(device, [y.size * count for y in outputs], Memory.ORDINARY)
        self.copy_commands: dict[Hashable, Commands] = {}
        self._parts = [(region.words.data, (count, *y.shape)) for y, region in zip(outputs, self.regions, strict=True)]
        self._lent: list[weakref.ref[Array]] = []

    def arrays(self) -> list[Array] | None:
        """None while an earlier result, or any view of one, is alive: all views have its flat array as their base."""
        for reference in self._lent:
            if reference() is not None:
                return None
        flat = [np.frombuffer(words, np.float32) for words, _ in self._parts]
        self._lent = [weakref.ref(array) for array in flat]
        return [array.reshape(shape) for array, (_, shape) in zip(flat, self._parts, strict=True)]


class OutputPool:
    """For the outputs of a separable program."""

    def __init__(self, device: Device, outputs: Sequence[Tensor]) -> None:
        self.device, self.outputs = device, outputs
        possible = device.machine.import_alignment_words and all(y.dtype == "float32" for y in outputs)
        self._size = sum(y.size for y in outputs) if possible else 0
        self._latest = 0, 0  # the rows of the last request, and the forks before it
        self._buffers: list[OutputBuffers] = []

    @property
    def nbytes(self) -> int:
        return 4 * self._size * self._latest[0] * len(self._buffers)

    def lend(self, count: int) -> tuple[OutputBuffers, list[Array]] | None:
        """Buffers for `count` rows and arrays that view them; None if the results must be copied as usual."""
        if count * self._size not in _POOLED_WORDS:
            return None
        if self._latest != (latest := (count, len(_forks))):
            self._latest, self._buffers = latest, []
            return None
        for index in range(_POOL_SIZE):
            if index == len(self._buffers):
                try:
                    self._buffers.append(OutputBuffers(self.device, self.outputs, count))
                except (MemoryError, RuntimeError):  # the system may refuse to pin pages; copies give the same results
                    self._size = 0
                    return None
            if arrays := self._buffers[index].arrays():
                return self._buffers[index], arrays
        return None
