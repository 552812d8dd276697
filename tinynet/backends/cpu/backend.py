"""Running plans: one C call does many steps, without the interpreter's lock."""

import time
from typing import Any

import numpy as np

from tinynet._cpu import ffi, lib
from tinynet.backends.base import DEFAULT_BATCH, Backend, Data, Executable, NonFiniteError
from tinynet.backends.cpu.builder import FIRST_ARRAY, Plan
from tinynet.backends.cpu.division import Divider
from tinynet.backends.cpu.isa import Isa, instruction_sets
from tinynet.backends.cpu.planner import Planner
from tinynet.cache import Cache
from tinynet.graph.program import Program
from tinynet.graph.tensor import Array
from tinynet.graph.variable import Variable, aligned_zeros
from tinynet.threads import get_threads

_CYCLES_A_CALL = 3e8  # Ctrl-C is noticed between calls
_FLOATS, _ROWS = ffi.typeof("float[]"), ffi.typeof("int64_t[]")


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


class CpuBackend(Backend):
    """The best instruction set of a family ("avx" or "neon") that the processor has, or the one named."""

    def __init__(self, family: str | None = None, instruction_set: str | None = None) -> None:
        self.isa = _find_isa(family, instruction_set)
        self.name = self.isa.family
        self._request = family, instruction_set

    @property
    def description(self) -> str:
        return f"{self.name} ({self.isa.name}, {get_threads()} thread{'s' * (get_threads() > 1)})"

    def compile(self, program: Program) -> Executable:
        return _Executable(program, self.isa)

    def __reduce__(self) -> tuple[Any, ...]:
        return CpuBackend, self._request  # another machine chooses again


class _Workspace:
    """A plan's memory. It remembers which versions of the variables its setup stage has seen."""

    def __init__(self, plan: Plan, arrays: int) -> None:
        self.memory = aligned_zeros((plan.workspace_words,))
        self.bases = ffi.new("void *[]", [ffi.NULL, ffi.from_buffer(self.memory)] + [ffi.NULL] * arrays)
        self.clock = -1
        self.versions: list[int] | None = None


class _Executable(Executable):
    def __init__(self, program: Program, isa: Isa) -> None:
        self.planner = Planner(program, isa)
        self.divider = Divider(self.planner)
        self.program = self.planner.program
        self.separable = self.program.separable
        self.updated = list(self.program.updates)
        self.variables = program.variables
        self.read = [variable for variable in self.variables if variable not in program.updates]
        self.packed_versions: list[int] | None = None
        self.choices: Cache[tuple[Any, int]] = Cache(64)
        self.plans: Cache[tuple[Plan, list[_Workspace]]] = Cache(4)

    def _choose(self, samples: int, threads: int) -> tuple[Any, int]:
        """The key of the plan for batches of a size, and how many samples one C call should take."""
        cycles, shape = self.divider.divide(samples, threads)
        if self.separable:
            round_ = shape.lanes * shape.teams
            return (shape, 0), round_ * max(1, int(_CYCLES_A_CALL / cycles * samples / round_))
        return (shape, -(-samples // shape.lanes)), samples * max(1, int(_CYCLES_A_CALL / cycles))

    def _refresh(self, workspace: _Workspace) -> bool:
        """Bring variables to the host, and say whether the setup stage must run."""
        workspace.clock = Variable.clock
        for variable in self.variables:
            variable.host()
        before, workspace.versions = workspace.versions, [variable.version for variable in self.read]
        if self.packed_versions != workspace.versions:
            self.planner.words.refresh()
            self.packed_versions = workspace.versions
        return before != workspace.versions

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        count = data.count if order is None else len(order)
        if order is not None:
            order = np.ascontiguousarray(order, np.int64)
            if order.view(np.uint64).max() >= data.count:
                raise ValueError(f"the order names rows outside the {data.count} of the data")
        batch = count if self.separable else min(batch_size or DEFAULT_BATCH, data.count)
        threads = get_threads()
        key, stride = self.choices.get((batch, threads), lambda: self._choose(batch, threads))
        plan, idle = self.plans.get(key, lambda: (self.planner.plan(*key), []))
        outputs = self.program.outputs
        results = [np.empty((count if y.batched else -(-count // batch), *y.shape), np.float32) for y in outputs]
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = _Workspace(plan, len(data.arrays) + len(outputs))
        setup = workspace.clock != Variable.clock and self._refresh(workspace)
        bases, done = workspace.bases, 0
        try:
            for arrays, rows, length in data.chunks(key[0].lanes * key[0].teams if self.separable else batch, order):
                targets = (
                    results
                    if not done
                    else [r[done if y.batched else done // batch :] for r, y in zip(results, outputs, strict=True)]
                )
                for position, array in enumerate(arrays + targets, FIRST_ARRAY):
                    bases[position] = ffi.from_buffer(_FLOATS, array)
                chosen = ffi.NULL if rows is None else ffi.from_buffer(_ROWS, rows)
                for first in range(0, length, stride):
                    status = lib.tn_run(plan.handle, bases, chosen, first, min(first + stride, length), batch, setup)
                    if status == lib.RUN_NO_THREADS:
                        raise RuntimeError(f"the system would not start {threads} threads; lower tn.set_threads")
                    if status != lib.RUN_OK:
                        raise NonFiniteError(done // batch + status)
                    setup = False
                done += length
        finally:
            for variable in self.updated:
                variable.written()
        idle.append(workspace)  # not after an error, which may have come before its setup
        return results


def fma_peak(backend: CpuBackend | None = None) -> float:
    """The most float32 GFLOP/s that the threads in use can reach, measured in about a tenth of a second."""
    isa, best = (backend or CpuBackend()).isa, 0.0
    for _ in range(10):
        start = time.perf_counter()
        operations = lib.tn_burn(isa.index, get_threads(), 4_000_000)
        best = max(best, operations / (time.perf_counter() - start) / 1e9)
    return best
