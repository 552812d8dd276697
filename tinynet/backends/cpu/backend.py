"""Running plans: one C call does many steps, without the interpreter's lock."""

import functools
import time
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from tinynet._cpu import ffi, lib
from tinynet._util.cache import Cache, Footprint, PlanCache
from tinynet._util.intmath import ceil_div
from tinynet._util.threads import get_threads
from tinynet.backends.base import DEFAULT_BATCH, Backend, Data, Executable, NonFiniteError
from tinynet.backends.cpu.isa import Isa, instruction_sets
from tinynet.backends.cpu.plan_builder import FIRST_ARRAY, Plan
from tinynet.backends.cpu.planning.analysis import Planner
from tinynet.backends.cpu.planning.emit import assemble
from tinynet.backends.cpu.planning.partition import PartitionChoice, PartitionSearch
from tinynet.ir.tensor import Array
from tinynet.ir.variable import VariableSet, aligned_zeros
from tinynet.passes.program import Program

_CYCLES_A_CALL = 3e8  # Ctrl-C is noticed between calls
_CDATA_BYTES = 100  # the Python object around a C table
# Looked up once: a small prediction takes microseconds.
_FLOATS, _ROWS = ffi.typeof("float[]"), ffi.typeof("int64_t[]")
_empty = functools.partial(np.empty, dtype=np.dtype(np.float32))
_run, _pointer, _NULL, _OK = lib.tn_run, ffi.from_buffer, ffi.NULL, lib.RUN_OK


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
        self.writes_seen = -1
        self.versions: list[int] | None = None


class _Assembled:
    """A plan, and the workspaces for it that no run is using."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.idle: list[_Workspace] = []

    @functools.cached_property
    def _bytes(self) -> int:
        tables = [item for item in self.plan.owned if isinstance(item, ffi.CData)]
        return sum(ffi.sizeof(table) + _CDATA_BYTES for table in tables)

    def footprint(self) -> Footprint:
        return Footprint(self._bytes, sum(workspace.memory.nbytes for workspace in list(self.idle)))

    def release(self) -> None:
        self.idle.clear()


class _Recipe(NamedTuple):
    """How to run so many samples."""

    plan: Plan
    idle: list[_Workspace]
    batch: int
    unit: int  # the samples that must stay together
    stride: int  # samples in one C call
    result_shapes: list[tuple[int, ...]]


class _Executable(Executable):
    def __init__(self, program: Program, isa: Isa) -> None:
        self.planner = Planner(program, isa)
        self.divider = PartitionSearch(self.planner)
        self.outputs, self.separable = program.outputs, self.planner.program.separable
        self.updated, self.variables = list(program.updates), VariableSet(program.variables)
        self.read = [variable for variable in program.variables if variable not in program.updates]
        self.packed_versions: list[int] | None = None
        self.divisions: Cache[PartitionChoice] = Cache(64)
        self.plans: PlanCache[_Assembled] = PlanCache(4)
        self.last: tuple[Hashable, _Recipe | None] = None, None

    def footprint(self) -> Footprint:
        plans, working = self.plans.footprint()
        return Footprint(plans + self.planner.program.nbytes + self.planner.words.nbytes, working)

    def release(self) -> None:
        self.plans.release()

    def _recipe(self, count: int, batch_size: int | None, available: int, threads: int) -> _Recipe:
        batch = count if self.separable else min(batch_size or DEFAULT_BATCH, available)
        cycles, shape = self.divisions.get((batch, threads), lambda: self.divider.divide(batch, threads))
        blocks, unit = (0, shape.lanes * shape.teams) if self.separable else (ceil_div(batch, shape.lanes), batch)
        assembled = self.plans.get((shape, blocks), lambda: _Assembled(assemble(self.planner, shape, blocks)))
        stride = unit * max(1, int(_CYCLES_A_CALL / cycles * batch / unit))
        shapes = [(count if y.batched else ceil_div(count, batch), *y.shape) for y in self.outputs]
        return _Recipe(assembled.plan, assembled.idle, batch, unit, stride, shapes)

    def _refresh(self, workspace: _Workspace) -> bool:
        """Bring variables to the host, and say whether the setup stage must run."""
        workspace.writes_seen = self.variables.write_count
        for variable in self.variables:
            variable.host()
        before, workspace.versions = workspace.versions, [variable.version for variable in self.read]
        if self.packed_versions != workspace.versions:
            self.planner.words.refresh()
            self.packed_versions = workspace.versions
        return before != workspace.versions

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        count = data.count
        if order is not None:
            order, count = np.ascontiguousarray(order, np.int64), len(order)
            if not lib.tn_within(_pointer(_ROWS, order), count, data.count):
                raise ValueError(f"the order names rows outside the {data.count} of the data")
        key = count, batch_size, data.count, get_threads()
        last_key, recipe = self.last
        if key != last_key or recipe is None:
            self.last = key, (recipe := self._recipe(*key))
        results = [*map(_empty, recipe.result_shapes)]
        try:
            workspace = recipe.idle.pop()
        except IndexError:
            workspace = _Workspace(recipe.plan, len(data.arrays) + len(results))
        setup = workspace.writes_seen != self.variables.write_count and self._refresh(workspace)
        try:
            if data.ready:
                _run_rows(recipe, workspace, data.arrays + results, order, count, setup, 0)
            else:
                done = 0
                for arrays, rows, length in data.chunks(recipe.unit, order):
                    step = done // recipe.batch
                    rest = [r[done if y.batched else step :] for r, y in zip(results, self.outputs, strict=True)]
                    _run_rows(recipe, workspace, arrays + rest, rows, length, setup and not done, step)
                    done += length
        finally:
            for variable in self.updated:
                variable.written()
        if self.variables.write_count == workspace.writes_seen + len(self.updated):  # only this run has written
            workspace.writes_seen += len(self.updated)
        recipe.idle.append(workspace)  # not after an error, which may have come before its setup
        return results


def _run_rows(
    recipe: _Recipe, workspace: _Workspace, arrays: list[Array], order: Array | None, count: int, setup: bool, step: int
) -> None:
    bases, position = workspace.bases, FIRST_ARRAY
    for array in arrays:
        bases[position] = _pointer(_FLOATS, array)
        position += 1
    rows, first = _NULL if order is None else _pointer(_ROWS, order), 0
    while first < count:
        last = first + recipe.stride if first + recipe.stride < count else count
        status = _run(recipe.plan.handle, bases, rows, first, last, recipe.batch, setup)
        if status != _OK:
            if status == lib.RUN_NO_THREADS:
                raise RuntimeError("the system would not start more threads; ask for fewer with tn.set_threads")
            raise NonFiniteError(step + status)
        first, setup = last, False


def fma_peak(backend: CpuBackend | None = None) -> float:
    """The most float32 GFLOP/s that the threads in use can reach, measured in under half a second."""
    isa, best = (backend or CpuBackend()).isa, 0.0
    for _ in range(30):
        start = time.perf_counter()
        operations = lib.tn_burn(isa.index, get_threads(), 4_000_000)
        best = max(best, operations / (time.perf_counter() - start) / 1e9)
    return best
