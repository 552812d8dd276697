"""A Vulkan device: its queues, and the lifetime of what is made on it."""

import functools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tinynet.backends.vulkan.driver.features import Capabilities, feature_chain, shortcomings
from tinynet.backends.vulkan.driver.instance import Adapter, Instance, binding, check

T = TypeVar("T")

_POLLING = 2e-3  # seconds; waking from a sleep would double the time of a small prediction


class Queue(NamedTuple):
    family: int
    handle: Any


class Device:
    """Shared by all models of the process. Whoever submits work holds `lock`, and waits for it before letting go."""

    def __init__(self, instance: Instance, adapter: Adapter, **changes: Any) -> None:
        """`changes` replace fields of the device's `Machine`, so that it can stand in for a smaller or larger one."""
        vk = binding()
        self.vk, self.lib, self.ffi = vk, vk.lib, vk.ffi
        capabilities = Capabilities(instance, adapter)
        self.instance, self.adapter, self.machine = instance, adapter, replace(capabilities.machine, **changes)
        self.lost = False
        self.alive = 0  # Vulkan objects made by `create`
        self._lock = threading.RLock()
        self._parts: dict[type, Any] = {}
        if lacking := shortcomings(self.machine, capabilities.queue_families):
            raise RuntimeError(
                f"{adapter.name} cannot be used: it lacks {' and '.join(lacking)}; "
                "choose another device (python -m tinynet lists them)"
            )
        self.families = [capabilities.queue_families[0], *capabilities.copy_families[:1]]
        queues = [vk.VkDeviceQueueCreateInfo(queueFamilyIndex=i, pQueuePriorities=[1.0]) for i in self.families]
        features = feature_chain(capabilities.features)
        info = vk.VkDeviceCreateInfo(
            pNext=features[0] if features else None,
            pQueueCreateInfos=queues,
            ppEnabledExtensionNames=capabilities.extensions,
            pEnabledFeatures=vk.VkPhysicalDeviceFeatures(shaderInt16=bool(capabilities.machine.matrices)),
        )
        handle = self.ffi.new("VkDevice*")
        check(self.lib.vkCreateDevice(adapter.handle, self.ffi.addressof(info), self.ffi.NULL, handle), "starting")
        self.handle = handle[0]
        found = [Queue(family, vk.vkGetDeviceQueue(self.handle, family, 0)) for family in self.families]
        self.queue, self.copy_queue = found[0], found[-1]
        memory = vk.vkGetPhysicalDeviceMemoryProperties(adapter.handle)
        self.memory_types: list[int] = [memory.memoryTypes[i].propertyFlags for i in range(memory.memoryTypeCount)]

    @property
    def lock(self) -> threading.RLock:
        self.instance.check_process()  # first, as a forked child may have inherited the lock held
        if self.lost:
            raise RuntimeError(
                f"the Vulkan device {self.adapter.name} was lost (the driver crashed or was reset), with any values "
                "that only it held; load a saved model"
            )
        return self._lock

    def part(self, kind: type[T]) -> T:
        """The device's one `kind(device)`, such as its cache of pipelines."""
        with self.lock:
            if kind not in self._parts:
                self._parts[kind] = kind(self)  # type: ignore[call-arg]
            return self._parts[kind]  # type: ignore[no-any-return]

    def check(self, result: int, what: str) -> None:
        if result == self.vk.VK_ERROR_DEVICE_LOST:
            self.lost = True
            _ = self.lock  # which now raises the error for a lost device
        check(result, what)

    def own(self, owner: object, destroy: Any, handle: Any) -> Any:
        """Destroy an object when `owner` goes."""

        def release() -> None:
            if self.instance.process == os.getpid():
                destroy(self.handle, handle, self.ffi.NULL)
                self.alive -= 1

        self.alive += 1
        weakref.finalize(owner, release).atexit = False
        return handle

    def create(self, owner: object, kind: str, **fields: Any) -> Any:
        """An object such as a "Fence", from the fields of its create-info, that lives as long as `owner`."""
        info, handle = getattr(self.vk, f"Vk{kind}CreateInfo")(**fields), self.ffi.new(f"Vk{kind}*")
        result = getattr(self.lib, f"vkCreate{kind}")(self.handle, self.ffi.addressof(info), self.ffi.NULL, handle)
        self.check(result, f"making a {kind}")
        return self.own(owner, getattr(self.lib, f"vkDestroy{kind}"), handle[0])


class Submitter:
    """Has one list of command buffers in flight at a time. Only `wait` orders the work of two queues."""

    def __init__(self, device: Device, queue: Queue | None = None) -> None:
        self.device, self._queue = device, (queue or device.queue).handle
        self._fence = device.ffi.new("VkFence*", device.create(self, "Fence"))
        self._info = device.ffi.new("VkSubmitInfo*", {"sType": device.vk.VK_STRUCTURE_TYPE_SUBMIT_INFO})
        self._running: Sequence[Any] = ()  # kept alive until they finish

    def start(self, commands: Sequence[Any]) -> None:
        device, info = self.device, self._info
        if self._running:
            self.wait()
        info.pCommandBuffers = handles = device.ffi.new("VkCommandBuffer[]", [each.handle for each in commands])
        info.commandBufferCount = len(handles)
        result = device.lib.vkResetFences(device.handle, 1, self._fence)
        self._running = commands
        if result := result or device.lib.vkQueueSubmit(self._queue, 1, info, self._fence[0]):
            self._running = ()
            device.check(result, "submitting work")

    def wait(self) -> None:
        device = self.device
        if self._running and not device.lost:
            status, fence, handle = device.lib.vkGetFenceStatus, self._fence[0], device.handle
            patience = time.perf_counter() + (0 if device.machine.software else _POLLING)
            while (result := status(handle, fence)) > 0:
                if time.perf_counter() > patience:
                    result = device.lib.vkWaitForFences(handle, 1, self._fence, True, 2**64 - 1)
                    break
            if result:
                device.check(result, "waiting for work")
            self._running = ()
            device.instance.report()


@functools.cache
def instance() -> Instance:
    return Instance()


_devices: dict[int, Device] = {}
_opening = threading.Lock()


def adapters() -> list[Adapter]:
    with _opening:
        return instance().adapters


def open_device(index: int) -> Device:
    """The device with this place in `adapters()`; a new one, if the last was lost."""
    found = adapters()
    instance().check_process()
    if index >= len(found):
        names = ", ".join(f"vulkan:{i} ({adapter.name})" for i, adapter in enumerate(found))
        raise RuntimeError(f"there is no device vulkan:{index}; choose from {names}")
    with _opening:
        if index not in _devices or _devices[index].lost:
            _devices[index] = Device(instance(), found[index])
        return _devices[index]
