"""Moving arrays to and from the device, and keeping a copy of each variable there."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tinynet.backends.vulkan.commands import Commands
from tinynet.backends.vulkan.device import Device, Submitter
from tinynet.backends.vulkan.memory import Memory, Region, regions
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable

_STAGING_WORDS = 2**22


class Staging:
    """Memory through which arrays of any size pass in pieces."""

    def __init__(self, device: Device) -> None:
        self.device, self.submitter = device, Submitter(device)
        (self.inbound,) = regions(device, [_STAGING_WORDS], Memory.INBOUND)
        (self.outbound,) = regions(device, [_STAGING_WORDS], Memory.HOST)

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
                with np.errstate(over="ignore"):
                    source.words.view(np.int32 if array.dtype == np.int8 else np.float32)[:] = piece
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


def _fetch(region: Region, host: Array) -> None:
    device = region.buffer.device
    with device.lock:
        device.part(Staging).download(region, host)


@dataclass
class Mirror:
    """A variable's copy. It does not refer to the variable, so both go when the model does."""

    region: Region
    version: int = -1

    def written(self, variable: Variable) -> None:
        variable.written(functools.partial(_fetch, self.region))
        self.version = variable.version


class Mirrors:
    """One copy of each variable, for all programs on the device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._known: weakref.WeakKeyDictionary[Variable, Mirror] = weakref.WeakKeyDictionary()

    def of(self, variables: Sequence[Variable]) -> dict[Variable, Mirror]:
        new = [variable for variable in variables if variable not in self._known]
        self._known.update(zip(new, map(Mirror, regions(self.device, [v.size for v in new])), strict=True))
        return {variable: self._known[variable] for variable in variables}

    def refresh(self, mirrors: dict[Variable, Mirror]) -> None:
        stale = [(v, v.host(), v.version) for v, mirror in mirrors.items() if mirror.version != v.version]
        if stale:
            self.device.part(Staging).upload((host, mirrors[variable].region) for variable, host, _ in stale)
            for variable, _, version in stale:
                mirrors[variable].version = version
