"""The kernels. Each is a Python function that writes a SPIR-V shader for one group of fused tensors and one tile."""
