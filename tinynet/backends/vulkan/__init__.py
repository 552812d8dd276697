"""The back end that runs whole steps on a GPU, through Vulkan 1.1. docs/internals/vulkan.md describes how."""

from tinynet.backends.vulkan.backend import VulkanBackend, device_names

__all__ = ["VulkanBackend", "device_names"]
