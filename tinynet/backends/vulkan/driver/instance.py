"""The Vulkan loader, its errors, and the devices that it lists."""

import functools
import os
from typing import Any, NamedTuple

from tinynet._util.extras import require

VALIDATION = "TINYNET_VULKAN_VALIDATION"
VERSION = 1 << 22 | 1 << 12  # 1.1

_KINDS = {2: "discrete", 1: "integrated", 3: "virtual", 0: "other", 4: "software"}  # the best first
_DRIVER_ADVICE = "install your GPU's Vulkan driver (on Debian and Ubuntu, mesa-vulkan-drivers serves AMD and Intel)"


@functools.cache
def binding() -> Any:
    try:
        return require("vulkan", "vulkan")
    except OSError as error:
        raise RuntimeError(f"the Vulkan loader (libvulkan) is missing; {_DRIVER_ADVICE}") from error


def check(result: int, what: str) -> None:
    if result < 0:
        vk = binding()
        name = getattr(vk.exception_codes.get(result), "__name__", result)
        if result in (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_TOO_MANY_OBJECTS):
            raise MemoryError(f"Vulkan ran out of memory while {what} ({name}); try a smaller batch or model")
        if result == vk.VK_ERROR_INCOMPATIBLE_DRIVER:
            raise RuntimeError(f"there is no Vulkan 1.1 device; {_DRIVER_ADVICE}")
        raise RuntimeError(f"Vulkan failed while {what}: {name}")


def listing(function: Any, kind: str, *arguments: Any, structure_type: int | None = None) -> Any:
    """The array that one of Vulkan's count-then-fill functions gives."""
    ffi = binding().ffi
    count = ffi.new("uint32_t*")
    check(function(*arguments, count, ffi.NULL) or 0, "listing what it offers")
    items = ffi.new(f"{kind}[]", count[0] if structure_type is None else [{"sType": structure_type}] * count[0])
    check(function(*arguments, count, items) or 0, "listing what it offers")
    return items


def extensions(function: Any, *arguments: Any) -> set[str]:
    ffi = binding().ffi
    found = listing(function, "VkExtensionProperties", *arguments, ffi.NULL)
    return {ffi.string(extension.extensionName).decode() for extension in found}


class Adapter(NamedTuple):
    """A physical device."""

    handle: Any
    name: str
    kind: str
    version: int


def ranked(adapters: list[Adapter]) -> list[Adapter]:
    """Those that can serve, the best first; among equals the loader's order stands."""
    kinds = list(_KINDS.values())
    return sorted((a for a in adapters if a.version >= VERSION), key=lambda adapter: kinds.index(adapter.kind))


class Instance:
    """Lives as long as the process. With `VALIDATION` set, the Khronos layer checks every call and every barrier."""

    def __init__(self) -> None:
        vk = binding()
        self.process = os.getpid()
        self.complaints: list[str] = []
        validating = os.environ.get(VALIDATION) == "1"
        if validating:  # newer layers only follow what shaders read and write when asked to
            os.environ["VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC"] = "1"
        wanted = extensions(vk.lib.vkEnumerateInstanceExtensionProperties) & {"VK_KHR_portability_enumeration"}
        checks = [vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
        info = vk.VkInstanceCreateInfo(
            pNext=vk.VkValidationFeaturesEXT(pEnabledValidationFeatures=checks) if validating else None,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if wanted else 0,  # or MoltenVK is left out
            pApplicationInfo=vk.VkApplicationInfo(pApplicationName="tinynet", apiVersion=VERSION),
            ppEnabledLayerNames=["VK_LAYER_KHRONOS_validation"] * validating,
            ppEnabledExtensionNames=[*wanted, *["VK_EXT_debug_utils", "VK_EXT_validation_features"] * validating],
        )
        handle = vk.ffi.new("VkInstance*")
        check(vk.lib.vkCreateInstance(vk.ffi.addressof(info), vk.ffi.NULL, handle), "starting")
        self.handle = handle[0]
        if validating:
            self._listen()
        physical = listing(vk.lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", self.handle)
        self.adapters = ranked([self._adapter(device) for device in physical])
        if not self.adapters:
            check(vk.VK_ERROR_INCOMPATIBLE_DRIVER, "starting")

    @staticmethod
    def _adapter(handle: Any) -> Adapter:
        properties = binding().vkGetPhysicalDeviceProperties(handle)
        return Adapter(handle, properties.deviceName, _KINDS[properties.deviceType], properties.apiVersion)

    def _listen(self) -> None:
        vk = binding()

        def note(severity: int, kind: int, data: Any, _: Any) -> int:
            self.complaints.append(vk.ffi.string(data.pMessage).decode(errors="replace"))
            return 0

        info = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        )
        info.pfnUserCallback = self._callback = vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", note)
        vk.vkGetInstanceProcAddr(self.handle, "vkCreateDebugUtilsMessengerEXT")(self.handle, info, None)

    def check_process(self) -> None:
        if self.process != os.getpid():
            raise RuntimeError(
                "Vulkan was started before this process was forked, and cannot be used in it; "
                'start processes with multiprocessing.get_context("spawn"), or use a CPU back end'
            )

    def report(self) -> None:
        """Raise whatever the validation layer has said since the last call."""
        if self.complaints:
            said, self.complaints = self.complaints, []
            raise RuntimeError("the Vulkan validation layer reports:\n" + "\n".join(said[:5]))
