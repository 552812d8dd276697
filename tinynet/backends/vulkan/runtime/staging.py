"""Moving arrays to and from the device's own memory."""

from collections.abc import Iterable, Sequence

import numpy as np

from tinynet.backends.vulkan.driver.commands import Commands
from tinynet.backends.vulkan.driver.device import Device, Submitter
from tinynet.backends.vulkan.driver.memory import Memory, Region, regions
from tinynet.backends.vulkan.runtime.host_copy import copy_into
from tinynet.ir.tensor import Array


class Staging:
    """Memory through which arrays of any size pass in pieces."""

    def __init__(self, device: Device) -> None:
        self.device, self.submitter = device, Submitter(device)
        (self.inbound,) = regions(device, [device.machine.staging_words], Memory.INBOUND)
        (self.outbound,) = regions(device, [device.machine.staging_words], Memory.HOST)

    def _copy(self, copies: Sequence[tuple[Region, Region]]) -> None:
        self.inbound.buffer.flush()
        self.submitter.start([Commands(self.device, copies=copies)])
        self.submitter.wait()

    def upload(self, items: Iterable[tuple[Array, Region]]) -> None:
        """Arrays of int8 become int32, and all others float32."""
        self.submitter.wait()  # Ctrl-C may have left a copy running
        copies: list[tuple[Region, Region]] = []
        used, room = 0, self.inbound.size
        for array, target in items:
            values = array.reshape(-1)
            for start in range(0, values.size, room):
                piece = values[start : start + room]
                if used + piece.size > room:
                    self._copy(copies)
                    copies, used = [], 0
                source = self.inbound.part(used, piece.size)
                copy_into(source.words.view(np.int32 if array.dtype == np.int8 else np.float32), piece)
                copies.append((source, target.part(start, piece.size)))
                used += piece.size
        if copies:
            self._copy(copies)

    def download(self, source: Region, array: Array) -> None:
        for start in range(0, source.size, self.outbound.size):
            piece = source.part(start, self.outbound.size)
            target = self.outbound.part(0, piece.size)
            self._copy([(piece, target)])
            target.buffer.invalidate()
            array.reshape(-1)[start : start + piece.size] = target.words
