"""The back ends that run C kernels: "avx" and "neon"."""

from tinynet.backends.cpu.backend import CpuBackend, fma_peak
from tinynet.backends.cpu.isa import instruction_sets

__all__ = ["CpuBackend", "fma_peak", "instruction_sets"]
