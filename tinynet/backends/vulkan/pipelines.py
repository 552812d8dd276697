"""Shaders, specialised into pipelines."""

import functools
import os
import weakref
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import numpy as np

from tinynet.backends.vulkan.device import Device, Limits

PUSHED_BYTES = 12
_FIRST_CODE_ID = 1000
_OP_NAME, _OP_DECORATE, _SPEC_ID = 5, 71, 1
_REMEMBERED = 512  # pipelines that no plan uses any more


class Operands:
    """What a dispatch reads or what it writes, as the descriptors of one binding."""

    def __init__(self, limits: Limits) -> None:
        self.page = limits.page
        self.slots: dict[Hashable, int] = {}
        self.count, self.most_pages = 0, 1

    def slot(self, key: Hashable, size: int) -> int:
        if key not in self.slots:
            pages = -(-size // self.page)
            self.slots[key] = self.count
            self.count, self.most_pages = self.count + pages, max(self.most_pages, pages)
        return self.slots[key]


@dataclass(eq=False)
class Kernel:
    """A dispatch, before its operands have a place in memory. Settings that the shader lacks are an error."""

    shader: str
    threads: int
    workgroups: int
    inputs: Operands
    outputs: Operands
    settings: Mapping[str, int]
    code: Sequence[int] = field(default=())

    @property
    def key(self) -> Hashable:
        return self.shader, tuple(self.all_settings().items()), tuple(self.code)

    def all_settings(self) -> dict[str, int]:
        common = {
            "THREADS": self.threads,
            "INPUTS": max(self.inputs.count, 1),
            "OUTPUTS": self.outputs.count,
            "PAGES": max(self.inputs.most_pages, self.outputs.most_pages),
            "PAGE_WORDS": self.inputs.page,
        }
        return {**common, **self.settings, **({"LENGTH": len(self.code) // 2} if self.code else {})}


@functools.cache
def shader(name: str) -> tuple[bytes, dict[str, int]]:
    """Its SPIR-V, and the number of each specialization constant."""
    code = (resources.files("tinynet.backends.vulkan") / "shaders" / f"{name}.spv").read_bytes()
    words, names, numbers, at = np.frombuffer(code, "<u4").tolist(), {}, {}, 5
    while at < len(words):
        length, op = divmod(words[at], 2**16)
        if op == _OP_NAME:
            names[words[at + 1]] = code[4 * at + 8 : 4 * (at + length)].rstrip(b"\0").decode()
        elif op == _OP_DECORATE and words[at + 2] == _SPEC_ID and words[at + 1] in names:
            numbers[names[words[at + 1]]] = words[at + 3]
        at += length
    return code, numbers


class Pipeline:
    handle: Any
    layout: Any
    set_layout: Any


class Pipelines:
    """A device's pipelines: those in use, and the latest few besides."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._modules: dict[str, Any] = {}
        self._layouts: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._known: weakref.WeakValueDictionary[Hashable, Pipeline] = weakref.WeakValueDictionary()
        self._latest: deque[Pipeline] = deque(maxlen=_REMEMBERED)

    def _layout(self, counts: tuple[int, int]) -> tuple[Any, Any]:
        device, vk = self.device, self.device.vk
        if sum(counts) > device.limits.buffers:
            raise MemoryError(
                f"one kernel's tensors need {sum(counts)} storage buffers of {device.limits.page * 4:,} bytes, but "
                f"{device.adapter.name} binds {device.limits.buffers}; try a smaller batch or model"
            )
        if counts not in self._layouts:
            stage, storage = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
            bindings = [vk.VkDescriptorSetLayoutBinding(i, storage, count, stage) for i, count in enumerate(counts)]
            sets = device.create(self, "DescriptorSetLayout", pBindings=bindings)
            pushed = [vk.VkPushConstantRange(stage, 0, PUSHED_BYTES)]
            self._layouts[counts] = (
                sets,
                device.create(self, "PipelineLayout", pSetLayouts=[sets], pPushConstantRanges=pushed),
            )
        return self._layouts[counts]

    def _prepare(self, kernel: Kernel) -> Pipeline:
        if kernel.shader not in self._modules:
            code = shader(kernel.shader)[0]
            self._modules[kernel.shader] = self.device.create(self, "ShaderModule", codeSize=len(code), pCode=code)
        pipeline = Pipeline()
        pipeline.set_layout, pipeline.layout = self._layout((max(kernel.inputs.count, 1), kernel.outputs.count))
        return pipeline

    def _compile(self, kernel: Kernel, pipeline: Pipeline) -> None:
        device, vk, ffi = self.device, self.device.vk, self.device.ffi
        numbers = shader(kernel.shader)[1]
        values = {numbers[name]: value for name, value in kernel.all_settings().items()}
        values |= enumerate(kernel.code, _FIRST_CODE_ID)
        data = ffi.new("uint32_t[]", [int(value) % 2**32 for value in values.values()])
        entries = ffi.new("VkSpecializationMapEntry[]", [(number, 4 * i, 4) for i, number in enumerate(values)])
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=self._modules[kernel.shader],
            pName="main",
            pSpecializationInfo=ffi.new("VkSpecializationInfo*", (len(values), entries, 4 * len(values), data)),
        )
        info, handle = vk.VkComputePipelineCreateInfo(stage=stage, layout=pipeline.layout), ffi.new("VkPipeline*")
        result = device.lib.vkCreateComputePipelines(device.handle, ffi.NULL, 1, ffi.addressof(info), ffi.NULL, handle)
        device.check(result, f"compiling the {kernel.shader} shader")
        pipeline.handle = device.own(pipeline, device.lib.vkDestroyPipeline, handle[0])

    def get(self, kernels: Sequence[Kernel]) -> list[Pipeline]:
        """Those that are new compile side by side."""
        keys = [kernel.key for kernel in kernels]
        found = {key: pipeline for key in keys if (pipeline := self._known.get(key))}
        missing = {key: kernel for key, kernel in zip(keys, kernels, strict=True) if key not in found}
        if missing:
            new = {key: self._prepare(kernel) for key, kernel in missing.items()}
            with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
                list(pool.map(self._compile, missing.values(), new.values()))
            self._known.update(new)
            self._latest.extend(new.values())
            found |= new
        return [found[key] for key in keys]
