"""The Vulkan API: devices, memory, pipelines and command buffers."""
