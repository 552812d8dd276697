"""Keeping a copy of each variable on the device."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

from tinynet.backends.vulkan.driver.device import Device
from tinynet.backends.vulkan.driver.memory import Region, regions
from tinynet.backends.vulkan.runtime.staging import Staging
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable


def _fetch(region: Region, host: Array) -> None:
    device = region.buffer.device
    with device.lock:
        device.part(Staging).download(region, host)


@dataclass
class DeviceCopy:
    """A variable's copy. It does not refer to the variable, so both go when the model does."""

    region: Region
    version: int = -1

    def written(self, variable: Variable) -> None:
        """Notes that the device has the newest value, which the host fetches only when it is read."""
        variable.written(functools.partial(_fetch, self.region))
        self.version = variable.version


class DeviceCopies:
    """One copy of each variable, for all programs on the device."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._known: weakref.WeakKeyDictionary[Variable, DeviceCopy] = weakref.WeakKeyDictionary()

    def of(self, variables: Sequence[Variable]) -> dict[Variable, DeviceCopy]:
        new = [variable for variable in variables if variable not in self._known]
        self._known.update(zip(new, map(DeviceCopy, regions(self.device, [v.size for v in new])), strict=True))
        return {variable: self._known[variable] for variable in variables}

    def refresh(self, copies: dict[Variable, DeviceCopy]) -> None:
        """Uploads the variables that have changed since their copies were made."""
        stale = [(v, v.host(), v.version) for v, copy in copies.items() if copy.version != v.version]
        if stale:
            self.device.part(Staging).upload((host, copies[variable].region) for variable, host, _ in stale)
            for variable, _, version in stale:
                copies[variable].version = version
