"""Compiling kernels into pipelines, and keeping those for other plans."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from tinynet.backends.vulkan.driver.device import Device
from tinynet.backends.vulkan.kernels.transfer import PUSH_CONSTANTS
from tinynet.backends.vulkan.kernels.writer import Kernel

PUSHED_BYTES = 4 * PUSH_CONSTANTS
_REMEMBERED = 512  # pipelines that no plan uses any more
_MAX_COMPILERS = 16
_REQUIRE_FULL_SUBGROUPS = 0x2


class Pipeline:
    """A compiled kernel, which the driver destroys when this object goes."""

    handle: Any
    layout: Any
    set_layout: Any


class _ShaderModule:
    """Owns a module for as long as its pipeline is being compiled."""


class Pipelines:
    """A device's pipelines: those in use, and the latest few besides."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._layouts: dict[int, tuple[Any, Any]] = {}
        self._known: weakref.WeakValueDictionary[bytes, Pipeline] = weakref.WeakValueDictionary()
        self._latest: deque[Pipeline] = deque(maxlen=_REMEMBERED)

    def _layout(self, descriptors: int) -> tuple[Any, Any]:
        """The layouts of the descriptor set and of the pipeline, for a kernel with so many descriptors."""
        device, vk = self.device, self.device.vk
        if descriptors > device.machine.max_buffers:
            raise MemoryError(
                f"one kernel's tensors need {descriptors} storage buffers of {device.machine.page_words * 4:,} bytes, "
                f"but {device.adapter.name} binds {device.machine.max_buffers}; try a smaller batch or model, or "
                "another back end"
            )
        if descriptors not in self._layouts:
            stage, storage = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
            bindings = device.ffi.new(
                "VkDescriptorSetLayoutBinding[]", [(i, storage, 1, stage) for i in range(descriptors)]
            )
            sets = device.create(self, "DescriptorSetLayout", bindingCount=descriptors, pBindings=bindings)
            pushed = [vk.VkPushConstantRange(stage, 0, PUSHED_BYTES)]
            layout = device.create(self, "PipelineLayout", pSetLayouts=[sets], pPushConstantRanges=pushed)
            self._layouts[descriptors] = sets, layout
        return self._layouts[descriptors]

    def _compile(self, kernel: Kernel, pipeline: Pipeline, module: Any, module_owner: object) -> None:
        device, vk, ffi = self.device, self.device.vk, self.device.ffi
        stage = vk.VkPipelineShaderStageCreateInfo(stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main")
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=kernel.subgroup_size)
        if kernel.subgroup_size:
            stage.pNext, stage.flags = ffi.addressof(size), _REQUIRE_FULL_SUBGROUPS
        info, handle = vk.VkComputePipelineCreateInfo(stage=stage, layout=pipeline.layout), ffi.new("VkPipeline*")
        result = device.lib.vkCreateComputePipelines(device.handle, ffi.NULL, 1, ffi.addressof(info), ffi.NULL, handle)
        device.check(result, f"compiling the kernel {kernel.label}")
        pipeline.handle = device.own(pipeline, device.lib.vkDestroyPipeline, handle[0])

    @contextmanager
    def compiling(self) -> Iterator[Callable[[Kernel], Pipeline]]:
        """Gives a function that starts compiling a kernel on another thread. Its pipeline is ready after the block."""
        new: dict[bytes, tuple[Pipeline, Future[None]]] = {}

        def start(kernel: Kernel) -> Pipeline:
            if pipeline := self._known.get(kernel.spirv):
                return pipeline
            if kernel.spirv not in new:
                pipeline, owner = Pipeline(), _ShaderModule()
                pipeline.set_layout, pipeline.layout = self._layout(kernel.descriptors)
                module = self.device.create(owner, "ShaderModule", codeSize=len(kernel.spirv), pCode=kernel.spirv)
                new[kernel.spirv] = pipeline, pool.submit(self._compile, kernel, pipeline, module, owner)
            return new[kernel.spirv][0]

        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILERS)) as pool:
            yield start
        for spirv, (pipeline, compiled) in new.items():
            compiled.result()
            self._known[spirv] = pipeline
            self._latest.append(pipeline)

    def get(self, kernels: Sequence[Kernel]) -> list[Pipeline]:
        with self.compiling() as start:
            return list(map(start, kernels))
