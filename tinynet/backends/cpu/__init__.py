"""The back ends that run C kernels: "avx" and "neon".

Python does all index arithmetic once, when it makes a plan, and C only walks the plan's tables. native/cpu/plan.h is
the contract between the two. Each module imports only from those after it in this list:

    backend, executable     the `Backend` and its `Executable`, which runs plans
    planning/               from a program to a plan: rewrites, analysis, partition and emission
    conv/                   linear ops and pooling, as indirect GEMMs
    kernels/                calls of the other kernels
    layout, plan_builder    where tensors lie; calls, stages and barriers
    workspace, buffers      addresses
    fused_ops, machine      this back end's own ops; the cost models' constants
    isa, caches             what the processor offers
"""

from tinynet.backends.cpu.backend import CpuBackend, fma_peak
from tinynet.backends.cpu.isa import instruction_sets
from tinynet.backends.cpu.machine import Machine, Partition, PlanOptions

__all__ = ["CpuBackend", "Machine", "Partition", "PlanOptions", "fma_peak", "instruction_sets"]
