"""Dispatches with their memory bound, and command buffers of them with a barrier wherever one is needed."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tinynet.backends.vulkan.driver.device import Device, Queue
from tinynet.backends.vulkan.driver.memory import Region
from tinynet.backends.vulkan.driver.pipelines import PUSHED_BYTES, Pipeline, Pipelines
from tinynet.backends.vulkan.kernels.writer import Kernel, dispatch_grid


class _DescriptorPool:
    """Owns a pool, which lasts for as long as any dispatch has descriptors from it."""

    handle: Any


class Dispatch(NamedTuple):
    """A kernel with its pipeline and its buffers, ready to be recorded."""

    kernel: Kernel
    pipeline: Pipeline
    pool: _DescriptorPool
    descriptors: Any
    reads: list[Region]
    writes: list[Region]
    workgroups: int
    pushed: tuple[int, ...] = ()

    def conflicts(self, other: "Dispatch") -> bool:
        """Whether either writes memory that the other uses, so that a barrier must stand between them."""
        pairs = ((self.writes, other.reads), (self.writes, other.writes), (self.reads, other.writes))
        return any(a.overlaps(b) for ours, theirs in pairs for a in ours for b in theirs)


def bind(device: Device, kernels: Sequence[Kernel], places: Mapping[Hashable, Region]) -> list[Dispatch]:
    """Each buffer is bound as its exact range, so that the validation layer can check every barrier."""
    if not kernels:
        return []
    vk, ffi, page = device.vk, device.ffi, device.machine.page_words
    pipelines, storage = device.part(Pipelines).get(kernels), vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
    pool, sizes = _DescriptorPool(), [vk.VkDescriptorPoolSize(storage, sum(kernel.descriptors for kernel in kernels))]
    pool.handle = device.create(pool, "DescriptorPool", maxSets=len(kernels), pPoolSizes=sizes)
    info = vk.VkDescriptorSetAllocateInfo(descriptorPool=pool.handle, pSetLayouts=[p.set_layout for p in pipelines])
    sets = ffi.new("VkDescriptorSet[]", len(kernels))
    device.check(device.lib.vkAllocateDescriptorSets(device.handle, ffi.addressof(info), sets), "binding buffers")
    dispatches = []
    for kernel, pipeline, descriptors in zip(kernels, pipelines, sets, strict=True):
        regions = [places[binding.key].padded for binding in kernel.bindings]
        pages = [region.part(start, page) for region in regions for start in range(0, region.size, page)]
        buffers = ffi.new("VkDescriptorBufferInfo[]", [(p.buffer.handle, 4 * p.offset, 4 * p.size) for p in pages])
        head = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET, ffi.NULL, descriptors
        updates = ffi.new(
            "VkWriteDescriptorSet[]", [(*head, i, 0, 1, storage, ffi.NULL, buffers + i) for i in range(len(pages))]
        )
        device.lib.vkUpdateDescriptorSets(device.handle, len(pages), updates, 0, ffi.NULL)
        reads = [region for region, binding in zip(regions, kernel.bindings, strict=True) if not binding.written]
        writes = [region for region, binding in zip(regions, kernel.bindings, strict=True) if binding.written]
        handle = ffi.new("VkDescriptorSet*", descriptors)
        dispatches.append(Dispatch(kernel, pipeline, pool, handle, reads, writes, kernel.workgroups))
    return dispatches


def independent_sets(dispatches: Iterable[Dispatch]) -> list[list[Dispatch]]:
    """The same work in as few lists as may be, each of which needs no barrier inside it."""
    found: list[list[Dispatch]] = []
    for dispatch in dispatches:
        blocked = (i + 1 for i in reversed(range(len(found))) if any(map(dispatch.conflicts, found[i])))
        index = next(blocked, 0)
        if index == len(found):
            found.append([])
        found[index].append(dispatch)
    return found


class Commands:
    """A command buffer that may be submitted any number of times.

    It ends with a barrier for the host and for all that follows, so it needs none at its start.
    """

    def __init__(
        self,
        device: Device,
        work: Iterable[Sequence[Dispatch]] = (),
        copies: Sequence[tuple[Region, Region]] = (),
        queue: Queue | None = None,
    ) -> None:
        """`work` is sets of independent dispatches, with a barrier between each two; `copies` are (source, target)."""
        vk, lib, ffi = device.vk, device.lib, device.ffi
        self.device, self.work, self.copies = device, [level for level in work if level], copies
        queue = queue or device.queue
        pool = device.create(self, "CommandPool", queueFamilyIndex=queue.family)
        info = vk.VkCommandBufferAllocateInfo(commandPool=pool, commandBufferCount=1)
        handle = ffi.new("VkCommandBuffer*")
        device.check(lib.vkAllocateCommandBuffers(device.handle, ffi.addressof(info), handle), "recording")
        self.handle = handle[0]
        begin = vk.VkCommandBufferBeginInfo()
        device.check(lib.vkBeginCommandBuffer(self.handle, ffi.addressof(begin)), "recording")
        for source, target in copies:
            span = ffi.new("VkBufferCopy*", (4 * source.offset, 4 * target.offset, 4 * source.size))
            lib.vkCmdCopyBuffer(self.handle, source.buffer.handle, target.buffer.handle, 1, span)
        compute, transfer = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        shaders = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
        for index, level in enumerate(self.work):
            if index:
                self._barrier(compute, vk.VK_ACCESS_SHADER_WRITE_BIT, compute, shaders)
            for dispatch in level:
                self._dispatch(dispatch)
        before = (transfer, vk.VK_ACCESS_TRANSFER_WRITE_BIT) if copies else (compute, vk.VK_ACCESS_SHADER_WRITE_BIT)
        if queue != device.queue:  # it has no shaders, and the host waits for it before any others run
            compute = shaders = 0
        others = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT | vk.VK_ACCESS_HOST_READ_BIT
        self._barrier(*before, compute | transfer | vk.VK_PIPELINE_STAGE_HOST_BIT, shaders | others)
        device.check(lib.vkEndCommandBuffer(self.handle), "recording")

    def _barrier(self, before: int, written: int, after: int, accessed: int) -> None:
        device, null = self.device, self.device.ffi.NULL
        barrier = device.ffi.new(
            "VkMemoryBarrier*", (device.vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, null, written, accessed)
        )
        device.lib.vkCmdPipelineBarrier(self.handle, before, after, 0, 1, barrier, 0, null, 0, null)

    def _dispatch(self, dispatch: Dispatch) -> None:
        vk, lib, ffi, most = self.device.vk, self.device.lib, self.device.ffi, self.device.machine.max_workgroups
        compute, layout = vk.VK_PIPELINE_BIND_POINT_COMPUTE, dispatch.pipeline.layout
        lib.vkCmdBindPipeline(self.handle, compute, dispatch.pipeline.handle)
        lib.vkCmdBindDescriptorSets(self.handle, compute, layout, 0, 1, dispatch.descriptors, 0, ffi.NULL)
        if dispatch.pushed:
            pushed = ffi.new("int32_t[]", dispatch.pushed)
            lib.vkCmdPushConstants(self.handle, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSHED_BYTES, pushed)
        lib.vkCmdDispatch(self.handle, *dispatch_grid(dispatch.workgroups, most))
