"""The back end's public face: choosing a device, compiling programs and staging data."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from tinynet._util.checks import check_int
from tinynet._util.intmath import ceil_div
from tinynet.backends.base import Backend, Data, Executable
from tinynet.backends.indexed import compile_with_indices
from tinynet.backends.vulkan.driver.device import Device, adapters, open_device
from tinynet.backends.vulkan.driver.memory import Region, regions
from tinynet.backends.vulkan.machine import MAX_VALUES, PlanOptions
from tinynet.backends.vulkan.runtime.executable import VulkanExecutable
from tinynet.backends.vulkan.runtime.frames import ResidentData
from tinynet.backends.vulkan.runtime.staging import Staging
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.ir.tensor import Array
from tinynet.passes.program import Program

_RESIDENT_SHARE = 4  # data stays on the device if it takes at most one part in this many of its memory
_RESIDENT_PAGES = 8  # of one array
_PIECE_WORDS = 2**22  # of an array that are converted at once


def device_names() -> list[str]:
    """The devices in the order of "vulkan:0", "vulkan:1" ...: discrete GPUs, integrated ones, and last software.

    Raises RuntimeError, with the reason, if there are none.
    """
    return [adapter.name for adapter in adapters()]


def _values_per_word(array: Array) -> int:
    return Element.UINT8.per_word if array.dtype == np.uint8 else 1


def _pieces(array: Array, copy: Region) -> Iterator[tuple[Array, Region]]:
    """The words of an array with their places in its copy, a few rows at a time, so that memory stays bounded."""
    per_word, row_size = _values_per_word(array), array.size // len(array)
    rows = per_word * ceil_div(_PIECE_WORDS, row_size)
    for start in range(0, len(array), rows):
        piece = array[start : start + rows].reshape(-1)
        if per_word > 1:
            words = np.pad(piece, (0, -piece.size % per_word)).view(np.float32)
        else:
            words = piece.astype(np.float32) if piece.dtype == np.int8 else piece  # which `upload` would keep whole
        yield words, copy.part(start * row_size // per_word, words.size)


class VulkanBackend(Backend):
    """Runs on the device with this place in `device_names()`. Tests may give a `device` and `options` of their own."""

    name = "vulkan"
    keeps_partial_results = True
    mixes_precision = True

    def __init__(self, index: int = 0, *, device: Device | None = None, options: PlanOptions | None = None) -> None:
        self.index, self.options = check_int(index, "the index of a Vulkan device", 0), options or PlanOptions()
        self.device = device or open_device(index)
        self.uses_host_cores = self.device.machine.software

    @property
    def description(self) -> str:
        return f"vulkan ({self.device.adapter.name})"

    def compile(self, program: Program) -> Executable:
        mixed = self.precision == "mixed"
        return compile_with_indices(
            self, program, lambda typed: VulkanExecutable(self.device, typed, self.options, mixed=mixed)
        )

    def stage(self, arrays: Sequence[Array], count: int) -> Data:
        """Data stays on the device if it takes at most a quarter of its memory; other data streams."""
        device, sizes = self.device, [ceil_div(array.size, _values_per_word(array)) for array in arrays]
        machine = device.machine
        largest = min(machine.allocation_words, _RESIDENT_PAGES * machine.page_words)
        if not count or sum(sizes) > machine.heap_words // _RESIDENT_SHARE or max(sizes, default=0) > largest:
            return Data(arrays, count)
        if any(array.size > MAX_VALUES for array in arrays):  # a shader could not count its bytes
            return Data(arrays, count)
        with device.lock:
            try:
                copies = regions(device, sizes)
            except MemoryError:
                return Data(arrays, count)
            device.part(Staging).upload(itertools.chain(*map(_pieces, arrays, copies)))
        return ResidentData(arrays, count, device, copies)

    def __reduce__(self) -> tuple[type, tuple[int], dict[str, str]]:
        return VulkanBackend, (self.index,), {"precision": self.precision}

    def __copy__(self) -> "VulkanBackend":
        twin = VulkanBackend(self.index, device=self.device, options=self.options)
        vars(twin).update(vars(self))
        return twin
