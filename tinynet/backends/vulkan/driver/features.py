"""Asking a physical device what it can do: its `Machine`, and the extensions and features to turn on for that."""

from typing import Any, NamedTuple

from tinynet.backends.vulkan.driver.instance import Adapter, Instance, binding, extensions, listing
from tinynet.backends.vulkan.kernels.powers_of_two import power_of_two_within
from tinynet.backends.vulkan.machine import MAX_VALUES, MIN_BUFFERS, Machine, MatrixShape
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS
from tinynet.backends.vulkan.spirv.opcodes import SUBGROUP_SCOPE

_IMPORTS = "VK_EXT_external_memory_host"
_PORTABILITY = "VK_KHR_portability_subset"
_NVIDIA_UNITS, _AMD_UNITS = "VK_NV_shader_sm_builtins", "VK_AMD_shader_core_properties2"
_GUESSED_UNITS = {"discrete": 64, "software": 1}  # where no extension tells
_MAX_THREADS, _MAX_BUFFERS = 1024, 96  # more would gain nothing
_BFLOAT16 = 1000141000  # both the component type and the structure type, which are newer than the Python binding
_FLOAT16, _FLOAT32, _INT8, _INT32 = 0, 1, 3, 5  # the other component types
_MATRIX_TYPES = {  # by the component types of the operands and of the sums
    (_FLOAT16, _FLOAT32): Element.FLOAT16,
    (_BFLOAT16, _FLOAT32): Element.BFLOAT16,
    (_INT8, _INT32): Element.INT8,
}


class Feature(NamedTuple):
    """A structure of feature flags, and the places of the flags that are needed."""

    extension: str | None
    structure_type: int
    needed: tuple[int, ...]


_MEMORY_MODEL = Feature("VK_KHR_vulkan_memory_model", 1000211000, (0,))
_MATRIX_FEATURES = (
    _MEMORY_MODEL,
    Feature("VK_KHR_cooperative_matrix", 1000506000, (0,)),
    Feature("VK_EXT_subgroup_size_control", 1000225002, (0, 1)),
    Feature("VK_KHR_shader_float16_int8", 1000082000, (0, 1)),
    Feature("VK_KHR_8bit_storage", 1000177000, (0,)),
    Feature(None, 1000083000, (0,)),  # 16-bit storage is part of Vulkan 1.1
)
_BFLOAT16_FEATURE = Feature("VK_KHR_shader_bfloat16", _BFLOAT16, (0, 2))
# Without this feature, NVIDIA's driver checks the bounds of every access, although no robustness was asked for.
_PIPELINE_ROBUSTNESS = Feature("VK_EXT_pipeline_robustness", 1000068001, (0,))
_HEADER_WORDS, _FLAG_WORDS = 4, 4  # of a feature structure, on a 64-bit system


def feature_chain(features: list[Feature]) -> list[Any]:
    """Linked structures with the needed flags set. The first is the head; the list keeps them all alive."""
    ffi, chain = binding().ffi, list[Any]()
    for feature in features:
        words = ffi.new("uint32_t[]", _HEADER_WORDS + _FLAG_WORDS)
        header = ffi.cast("VkBaseOutStructure*", words)
        header.sType = feature.structure_type
        header.pNext = ffi.cast("VkBaseOutStructure*", chain[0] if chain else ffi.NULL)
        for flag in feature.needed:
            words[_HEADER_WORDS + flag] = True
        chain.insert(0, words)
    return chain


class Capabilities:
    def __init__(self, instance: Instance, adapter: Adapter) -> None:
        vk = binding()
        self._instance, self._adapter = instance, adapter
        self._offered = extensions(vk.lib.vkEnumerateDeviceExtensionProperties, adapter.handle)
        self.features = [_MEMORY_MODEL] * self._supports(_MEMORY_MODEL)
        subgroup_size, matrices = self._matrices()
        if matrices:
            self.features = [
                *_MATRIX_FEATURES,
                *[_BFLOAT16_FEATURE] * any(m.element is Element.BFLOAT16 for m in matrices),
            ]
        self.features += [_PIPELINE_ROBUSTNESS] * self._supports(_PIPELINE_ROBUSTNESS)
        self.extensions = sorted(self._offered & {_PORTABILITY, _IMPORTS, *(f.extension for f in self.features)})
        families = listing(vk.lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", adapter.handle)
        graphics, compute, transfer = vk.VK_QUEUE_GRAPHICS_BIT, vk.VK_QUEUE_COMPUTE_BIT, vk.VK_QUEUE_TRANSFER_BIT
        kinds = [family.queueFlags & (graphics | compute | transfer) for family in families]
        # The best come first. NVIDIA overlaps the dispatches of a level better on a queue that cannot draw.
        self.queue_families = sorted((i for i, kind in enumerate(kinds) if kind & compute), key=kinds.__getitem__)
        self.copy_families = [i for i, kind in enumerate(kinds) if kind == transfer]
        self.machine = self._machine(subgroup_size, matrices)

    def _supports(self, feature: Feature) -> bool:
        if feature.extension and feature.extension not in self._offered:
            return False
        vk, (words,) = binding(), feature_chain([feature._replace(needed=())])
        answer = vk.VkPhysicalDeviceFeatures2(pNext=words)
        vk.lib.vkGetPhysicalDeviceFeatures2(self._adapter.handle, vk.ffi.addressof(answer))
        return all(words[_HEADER_WORDS + flag] for flag in feature.needed)

    def _properties(self, name: str) -> Any:
        vk = binding()
        answer = getattr(vk, f"VkPhysicalDevice{name}")()
        question = vk.VkPhysicalDeviceProperties2(pNext=answer)
        vk.lib.vkGetPhysicalDeviceProperties2(self._adapter.handle, vk.ffi.addressof(question))
        return answer

    def _matrices(self) -> tuple[int, tuple[MatrixShape, ...]]:
        """The size of a subgroup, and the largest product that it offers for each type of operand."""
        vk, handle = binding(), self._adapter.handle
        if not all(map(self._supports, _MATRIX_FEATURES)) or not vk.vkGetPhysicalDeviceFeatures(handle).shaderInt16:
            return Machine.subgroup_size, ()
        sizes = self._properties("SubgroupSizeControlProperties")
        if not sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            return Machine.subgroup_size, ()
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        ask = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(self._instance.handle, name.encode()))
        structure = vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
        shapes: dict[Element, MatrixShape] = {}
        offers = listing(ask, "VkCooperativeMatrixPropertiesKHR", handle, structure_type=structure)
        for offer in sorted(offers, key=lambda offer: offer.MSize * offer.NSize * offer.KSize):
            element = _MATRIX_TYPES.get((offer.AType, offer.CType))
            plain = offer.scope == SUBGROUP_SCOPE and not offer.saturatingAccumulation
            if element and plain and (offer.BType, offer.ResultType) == (offer.AType, offer.CType):
                shapes[element] = MatrixShape(element, offer.MSize, offer.NSize, offer.KSize)
        if not self._supports(_BFLOAT16_FEATURE):
            shapes.pop(Element.BFLOAT16, None)
        size = min(max(Machine.subgroup_size, sizes.minSubgroupSize), sizes.maxSubgroupSize)
        return size, tuple(shapes.values())

    def _units(self) -> int:
        if _NVIDIA_UNITS in self._offered:
            return int(self._properties("ShaderSMBuiltinsPropertiesNV").shaderSMCount)
        if _AMD_UNITS in self._offered:
            return int(self._properties("ShaderCoreProperties2AMD").activeComputeUnitCount)
        return _GUESSED_UNITS.get(self._adapter.kind, Machine.units)

    def _machine(self, subgroup_size: int, matrices: tuple[MatrixShape, ...]) -> Machine:
        vk, handle = binding(), self._adapter.handle
        properties, memory = vk.vkGetPhysicalDeviceProperties(handle), vk.vkGetPhysicalDeviceMemoryProperties(handle)
        limits, heaps = properties.limits, [memory.memoryHeaps[i] for i in range(memory.memoryHeapCount)]
        threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0], _MAX_THREADS)
        alignment = max(limits.minStorageBufferOffsetAlignment // 4, VECTOR_WORDS)
        imports = _IMPORTS in self._offered and self._properties("ExternalMemoryHostPropertiesEXT")
        return Machine(
            max_threads=power_of_two_within(threads),
            max_workgroups=min(limits.maxComputeWorkGroupCount),
            max_buffers=min(
                limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers, _MAX_BUFFERS
            ),
            shared_words=limits.maxComputeSharedMemorySize // 4,
            page_words=limits.maxStorageBufferRange // 4 // alignment * alignment,
            alignment_words=alignment,
            allocation_words=min(self._properties("Maintenance3Properties").maxMemoryAllocationSize // 4, MAX_VALUES),
            heap_words=max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) // 4,
            import_alignment_words=imports.minImportedHostPointerAlignment // 4 if imports else 0,
            copy_engine=bool(self.copy_families),
            software=self._adapter.kind == "software",
            vulkan_memory_model=_MEMORY_MODEL in self.features,
            matrices=matrices,
            subgroup_size=subgroup_size,
            units=self._units(),
        )


def shortcomings(machine: Machine, queue_families: list[int]) -> list[str]:
    """What a device lacks, if it cannot be used."""
    lacking = [] if queue_families else ["a queue for compute shaders"]
    if machine.max_buffers < MIN_BUFFERS:
        lacking.append(f"{MIN_BUFFERS} storage buffers in one shader (it has {machine.max_buffers})")
    return lacking
