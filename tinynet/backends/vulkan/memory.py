"""Buffers of 32-bit words, on the device or in host memory that it can reach."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tinynet.backends.vulkan.device import Device
from tinynet.graph.arena import Life, place
from tinynet.graph.tensor import Array

K = TypeVar("K", bound=Hashable)

_DEVICE_LOCAL, _VISIBLE, _COHERENT, _CACHED = 1, 2, 4, 8
_LINE = 32  # words; tensors that start on a cache line take fewer of them


def _memory_type(device: Device, allowed: int, host: bool) -> int:
    def merit(index: int) -> tuple[bool, ...]:
        flags = device.memory_types[index]
        if host:  # reading memory that is not cached is a hundred times slower
            return bool(flags & _VISIBLE), bool(flags & _CACHED), bool(flags & _COHERENT)
        return (bool(flags & _DEVICE_LOCAL),)

    return max((index for index in range(len(device.memory_types)) if allowed >> index & 1), key=merit)


class Buffer:
    """With `host`, `words` is its content; writing ends with `flush`, and reading begins with `invalidate`."""

    def __init__(self, device: Device, size: int, *, host: bool = False) -> None:
        vk, lib, ffi = device.vk, device.lib, device.ffi
        self.device, self.size = device, size
        if size > device.limits.allocation:
            raise MemoryError(
                f"a tensor of {size * 4:,} bytes is over the {device.limits.allocation * 4:,} that "
                f"{device.adapter.name} allocates in one piece; try a smaller batch or model"
            )
        usage = vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
        self.handle = device.create(self, "Buffer", size=size * 4, usage=usage | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT)
        needs = vk.vkGetBufferMemoryRequirements(device.handle, self.handle)
        kind = _memory_type(device, needs.memoryTypeBits, host)
        info, memory = (
            vk.VkMemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=kind),
            ffi.new("VkDeviceMemory*"),
        )
        what = f"allocating {size * 4:,} bytes for {device.adapter.name}"
        device.check(lib.vkAllocateMemory(device.handle, ffi.addressof(info), ffi.NULL, memory), what)
        device.own(self, lib.vkFreeMemory, memory[0])
        device.check(lib.vkBindBufferMemory(device.handle, self.handle, memory[0], 0), what)
        self._range: Any = None
        if host:
            pointer, whole = ffi.new("void**"), 2**64 - 1
            device.check(lib.vkMapMemory(device.handle, memory[0], 0, whole, 0, pointer), what)
            self.words: Array = np.frombuffer(ffi.buffer(pointer[0], size * 4), np.float32)
            if not device.memory_types[kind] & _COHERENT:  # the whole of it is aligned on any device
                self._range = vk.VkMappedMemoryRange(memory=memory[0], size=whole)

    def _synchronize(self, function: Any) -> None:
        self.device.check(function(self.device.handle, 1, self.device.ffi.addressof(self._range)), "sharing memory")

    def flush(self) -> None:
        if self._range is not None:
            self._synchronize(self.device.lib.vkFlushMappedMemoryRanges)

    def invalidate(self) -> None:
        if self._range is not None:
            self._synchronize(self.device.lib.vkInvalidateMappedMemoryRanges)


class Region(NamedTuple):
    """Keeps its buffer alive."""

    buffer: Buffer
    offset: int
    size: int

    def part(self, start: int, size: int) -> "Region":
        return Region(self.buffer, self.offset + start, min(size, self.size - start))

    def overlaps(self, other: "Region") -> bool:
        return self.buffer is other.buffer and -self.size < self.offset - other.offset < other.size

    @property
    def words(self) -> Array:
        """Valid only while the region is held."""
        return self.buffer.words[self.offset : self.offset + self.size]


def allocate(device: Device, lives: Mapping[K, Life], *, host: bool = False) -> dict[K, Region]:
    """Regions in as few buffers as the device allows. Those whose lives do not overlap may share memory."""
    if not lives:
        return {}
    offsets, total = place(lives, max(device.limits.alignment, _LINE))
    if total > device.limits.allocation and len(lives) > 1:
        items, half = list(lives.items()), len(lives) // 2
        return allocate(device, dict(items[:half]), host=host) | allocate(device, dict(items[half:]), host=host)
    buffer = Buffer(device, total, host=host)
    return {key: Region(buffer, offsets[key], life.size) for key, life in lives.items()}


def regions(device: Device, sizes: list[int], *, host: bool = False) -> list[Region]:
    """Regions that share no memory."""
    found = allocate(device, {index: Life(size, 0, 0) for index, size in enumerate(sizes)}, host=host)
    return [found[index] for index in range(len(sizes))]
