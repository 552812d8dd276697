"""The back end that runs whole steps on a GPU, through Vulkan 1.1. docs/vulkan.md describes how."""

from collections.abc import Sequence

from tinynet._util.checks import check_int
from tinynet.backends.base import Backend, Data, Executable
from tinynet.backends.vulkan.device import adapters, open_device
from tinynet.backends.vulkan.executable import VulkanExecutable
from tinynet.backends.vulkan.memory import regions
from tinynet.backends.vulkan.state import Staging
from tinynet.backends.vulkan.window import Resident
from tinynet.ir.tensor import Array
from tinynet.passes.program import Program

__all__ = ["VulkanBackend", "device_names"]


def device_names() -> list[str]:
    """The devices in the order of "vulkan:0", "vulkan:1" ...: discrete GPUs, integrated ones, and last software.

    Raises RuntimeError, with the reason, if there are none.
    """
    return [adapter.name for adapter in adapters()]


class VulkanBackend(Backend):
    """Runs on the device with this place in `device_names()`."""

    name = "vulkan"
    keeps_partial_results = True

    def __init__(self, index: int = 0) -> None:
        self.index, self.device = index, open_device(check_int(index, "the index of a Vulkan device", 0))
        self.uses_host_cores = self.device.adapter.kind == "software"

    @property
    def description(self) -> str:
        return f"vulkan ({self.device.adapter.name})"

    def compile(self, program: Program) -> Executable:
        return VulkanExecutable(self.device, program)

    def stage(self, arrays: Sequence[Array], count: int) -> Data:
        """Data stays on the device if it takes at most a quarter of its memory; other data streams."""
        device, sizes = self.device, [array.size for array in arrays]
        limits = device.limits
        if (
            not count
            or sum(sizes) > limits.heap // 4
            or max(sizes, default=0) > min(limits.allocation, 8 * limits.page)
        ):
            return Data(arrays, count)
        with device.lock:
            try:
                copies = regions(device, sizes)
            except MemoryError:
                return Data(arrays, count)
            data, start = Resident(arrays, count, device, copies), 0
            for chunk, _, rows in data.chunks(1, None):
                targets = (copy.part(copy.size // count * start, copy.size // count * rows) for copy in copies)
                device.part(Staging).upload(zip(chunk, targets, strict=True))
                start += rows
        return data

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return VulkanBackend, (self.index,)
