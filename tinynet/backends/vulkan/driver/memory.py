"""Buffers of 32-bit words, on the device or in host memory that it can reach."""

from collections.abc import Hashable, Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tinynet._util.intmath import round_up
from tinynet.backends.vulkan.driver.device import Device
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS
from tinynet.ir.tensor import Array
from tinynet.passes.memory_plan import LiveRange, assign_offsets

K = TypeVar("K", bound=Hashable)

_DEVICE_LOCAL, _VISIBLE, _COHERENT, _CACHED = 1, 2, 4, 8
_USAGE = 0x1 | 0x2 | 0x20  # source and target of copies, and storage
_HOST_ALLOCATION = 0x80  # the type of handle for imported memory
_LINE = 32  # words; tensors that start on a cache line take fewer of them


class Memory(Enum):
    """The flags that a kind of memory must have, then those that it should, the most important first."""

    DEVICE = (0, _DEVICE_LOCAL)
    INBOUND = (_VISIBLE, _DEVICE_LOCAL, _COHERENT)  # the host only writes to it, straight into the device if it can
    HOST = (_VISIBLE, _CACHED, _COHERENT)  # reading memory that is not cached is a hundred times slower
    ORDINARY = (_VISIBLE | _COHERENT, _CACHED)  # NumPy's own, so its content can outlive the buffer and survive a fork

    def best(self, flags: list[int], allowed: int) -> int:
        """The index of the best memory type, given each type's `flags` and a bit mask of those that are `allowed`."""
        needed, *wanted = self.value
        fit = [index for index, given in enumerate(flags) if allowed >> index & 1 and given & needed == needed]
        if not fit:
            raise MemoryError(f"the Vulkan device has no memory of the kind {self.name} for this buffer")
        return max(fit, key=lambda index: [flags[index] & flag for flag in wanted])


class Buffer:
    """If the host can reach it, `words` is its content. `flush` follows writes, and `invalidate` precedes reads."""

    words: Array

    def __init__(self, device: Device, size: int, memory: Memory = Memory.DEVICE) -> None:
        vk, lib, ffi = device.vk, device.lib, device.ffi
        self.device, self.size = device, size
        if size > device.machine.allocation_words:
            raise MemoryError(
                f"a tensor of {size * 4:,} bytes is over the {device.machine.allocation_words * 4:,} that "
                f"{device.adapter.name} allocates in one piece; try a smaller batch or model"
            )
        imported = memory is Memory.ORDINARY
        external = vk.VkExternalMemoryBufferCreateInfo(handleTypes=_HOST_ALLOCATION) if imported else None
        sharing = {"sharingMode": len(device.families) > 1, "pQueueFamilyIndices": device.families}
        self.handle = device.create(self, "Buffer", pNext=external, size=size * 4, usage=_USAGE, **sharing)
        needs = vk.vkGetBufferMemoryRequirements(device.handle, self.handle)
        info, allowed = self._import(needs) if imported else (vk.VkMemoryAllocateInfo(allocationSize=needs.size), -1)
        handle = ffi.new("VkDeviceMemory*")
        for choice in (memory, Memory.HOST):  # many cards show the host only 256 MB of their own memory
            info.memoryTypeIndex = choice.best(device.memory_types, needs.memoryTypeBits & allowed)
            result = lib.vkAllocateMemory(device.handle, ffi.addressof(info), ffi.NULL, handle)
            if not result or memory is not Memory.INBOUND:
                break
        what = f"allocating {size * 4:,} bytes for {device.adapter.name}"
        device.check(result, what)
        device.own(self, lib.vkFreeMemory, handle[0])
        device.check(lib.vkBindBufferMemory(device.handle, self.handle, handle[0], 0), what)
        self._range: Any = None
        if memory in (Memory.INBOUND, Memory.HOST):
            pointer, whole = ffi.new("void**"), 2**64 - 1
            device.check(lib.vkMapMemory(device.handle, handle[0], 0, whole, 0, pointer), what)
            self.words = np.frombuffer(ffi.buffer(pointer[0], size * 4), np.float32)
            if not device.memory_types[info.memoryTypeIndex] & _COHERENT:  # the whole is aligned on any device
                self._range = vk.VkMappedMemoryRange(memory=handle[0], size=whole)

    def _import(self, needs: Any) -> tuple[Any, int]:
        """How to allocate around a NumPy array, and the memory types that can."""
        device, vk, alignment = self.device, self.device.vk, self.device.machine.import_alignment_words * 4
        size = round_up(needs.size, alignment)
        raw = np.empty(size + alignment, np.uint8)
        self.words = raw[-raw.ctypes.data % alignment :][:size].view(np.float32)
        pointer, found = device.ffi.cast("void*", self.words.ctypes.data), vk.VkMemoryHostPointerPropertiesEXT()
        ask = device.lib.vkGetDeviceProcAddr(device.handle, b"vkGetMemoryHostPointerPropertiesEXT")
        ask = device.ffi.cast("PFN_vkGetMemoryHostPointerPropertiesEXT", ask)
        device.check(ask(device.handle, _HOST_ALLOCATION, pointer, device.ffi.addressof(found)), "sharing memory")
        self._source = vk.VkImportMemoryHostPointerInfoEXT(handleType=_HOST_ALLOCATION, pHostPointer=pointer)
        return vk.VkMemoryAllocateInfo(pNext=self._source, allocationSize=size), found.memoryTypeBits

    def _synchronize(self, function: Any) -> None:
        self.device.check(function(self.device.handle, 1, self.device.ffi.addressof(self._range)), "sharing memory")

    @property
    def coherent(self) -> bool:
        return self._range is None

    def flush(self) -> None:
        if not self.coherent:
            self._synchronize(self.device.lib.vkFlushMappedMemoryRanges)

    def invalidate(self) -> None:
        if not self.coherent:
            self._synchronize(self.device.lib.vkInvalidateMappedMemoryRanges)


class Region(NamedTuple):
    """A range of words in a buffer, which it keeps alive."""

    buffer: Buffer
    offset: int
    size: int

    @property
    def padded(self) -> "Region":
        """Up to a whole vector, which a shader may load. Allocations leave room for that."""
        return Region(self.buffer, self.offset, round_up(self.size, VECTOR_WORDS))

    def part(self, start: int, size: int) -> "Region":
        return Region(self.buffer, self.offset + start, min(size, self.size - start))

    def overlaps(self, other: "Region") -> bool:
        return self.buffer is other.buffer and -self.size < self.offset - other.offset < other.size

    @property
    def words(self) -> Array:
        """Valid only while the region is held."""
        return self.buffer.words[self.offset : self.offset + self.size]


def allocate(device: Device, ranges: Mapping[K, LiveRange], memory: Memory = Memory.DEVICE) -> dict[K, Region]:
    """Regions in as few buffers as the device allows. Those whose ranges do not overlap may share memory."""
    if not ranges:
        return {}
    offsets, total = assign_offsets(ranges, max(device.machine.alignment_words, _LINE))
    if total > device.machine.allocation_words and len(ranges) > 1:
        items, half = list(ranges.items()), len(ranges) // 2
        return allocate(device, dict(items[:half]), memory) | allocate(device, dict(items[half:]), memory)
    buffer = Buffer(device, total, memory)
    return {key: Region(buffer, offsets[key], live.size) for key, live in ranges.items()}


def regions(device: Device, sizes: list[int], memory: Memory = Memory.DEVICE) -> list[Region]:
    """Regions that share no memory."""
    found = allocate(device, {index: LiveRange(size, 0, 0) for index, size in enumerate(sizes)}, memory)
    return [found[index] for index in range(len(sizes))]
