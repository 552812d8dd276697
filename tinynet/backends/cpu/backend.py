"""The CPU back end: the choice of an instruction set and of a machine description."""

import time
from typing import Any

from tinynet._cpu import lib
from tinynet._util.threads import get_threads
from tinynet.backends.base import Backend, Executable
from tinynet.backends.cpu.executable import CpuExecutable
from tinynet.backends.cpu.isa import Isa, instruction_sets
from tinynet.backends.cpu.machine import DEFAULT_OPTIONS, Machine, PlanOptions, Target, host_machine
from tinynet.backends.indexed import compile_with_indices
from tinynet.passes.program import Program

_BFLOAT16_PRODUCTS = 2  # in each lane of one instruction
_PEAK_TRIALS = 30
_PEAK_ITERATIONS = 4_000_000  # about ten milliseconds


def _find_isa(family: str | None, name: str | None) -> Isa:
    built = [isa for isa in instruction_sets() if family in (None, isa.family)]
    if not built:
        raise RuntimeError(f'the "{family}" back end is for another kind of processor; use backend="auto"')
    named = [isa for isa in built if name in (None, isa.name)]
    if not named:
        raise ValueError(f"unknown instruction set {name!r}; choose from {', '.join(isa.name for isa in built)}")
    for isa in named:
        if isa.supported:
            return isa
    raise RuntimeError(f'this processor lacks the instructions for {named[-1].name}; use backend="auto"')


def _check_partition(target: Target) -> None:
    """The kernels check nothing, so a forced partition that they cannot run must be refused here."""
    partition = target.options.partition
    if partition and (min(partition) < 1 or (partition.lanes > 1 and partition.lanes % target.simd_width)):
        raise ValueError(
            f"a partition needs counts of at least 1, and lanes of 1 or a multiple of {target.simd_width} "
            f"on {target.isa.name}, not {partition}"
        )


class CpuBackend(Backend):
    """Runs programs with the C kernels.

    Args:
        family: "avx" or "neon"; by default, the processor's own.
        instruction_set: a name such as "avx2"; by default, the best that the processor has.
        machine: the constants of the cost models; by default, typical costs with this processor's cache sizes.
        options: planning choices to force, for tests and calibration.
    """

    def __init__(
        self,
        family: str | None = None,
        instruction_set: str | None = None,
        machine: Machine | None = None,
        options: PlanOptions | None = None,
    ) -> None:
        self.isa = _find_isa(family, instruction_set)
        self.name = self.isa.family
        self.target = Target(self.isa, machine or host_machine(self.isa), options or DEFAULT_OPTIONS)
        _check_partition(self.target)
        faster = self.isa.has_bfloat16 and self.target.machine.bfloat16_slowdown < _BFLOAT16_PRODUCTS
        forced = self.target.options.always_bfloat16 or bool(self.target.options.balanced_panels)
        self.mixes_precision = faster or self.isa.has_int16_dot or forced
        self._request = family, instruction_set, machine, options

    @property
    def description(self) -> str:
        return f"{self.name} ({self.isa.name}, {get_threads()} thread{'s' * (get_threads() > 1)})"

    def compile(self, program: Program) -> Executable:
        target = self.target._replace(mixed=self.mixes_precision and self.precision == "mixed")
        return compile_with_indices(self, program, lambda typed: CpuExecutable(typed, target))

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuBackend, self._request  # so that another processor makes its own choice


def fma_peak(backend: CpuBackend | None = None) -> float:
    """The most float32 GFLOP/s that the threads in use can reach, measured in under half a second."""
    isa, best = (backend or CpuBackend()).isa, 0.0
    for _ in range(_PEAK_TRIALS):
        start = time.perf_counter()
        operations = lib.tn_fma_loop(isa.index, get_threads(), _PEAK_ITERATIONS)
        best = max(best, operations / (time.perf_counter() - start) / 1e9)
    return best
