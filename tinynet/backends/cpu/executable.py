"""Running plans. One C call does many steps, and releases the interpreter's lock meanwhile."""

import dataclasses
import functools
import importlib.util
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tinynet._cpu import ffi, lib
from tinynet._util.cache import Cache, Footprint, PlanCache
from tinynet._util.checks import check_int
from tinynet._util.collector import collector_paused
from tinynet._util.intmath import ceil_div
from tinynet._util.threads import get_threads
from tinynet.backends.base import DEFAULT_BATCH, Data, Executable, NonFiniteError
from tinynet.backends.cpu.machine import Partition, Remainder, Target
from tinynet.backends.cpu.plan_builder import Plan
from tinynet.backends.cpu.planning.analysis import ProgramAnalysis
from tinynet.backends.cpu.planning.emit import Emitter
from tinynet.backends.cpu.planning.explain import explain_plan
from tinynet.backends.cpu.planning.partition import PartitionChoice, PartitionSearch
from tinynet.backends.cpu.workspace import FIRST_ARRAY_BASE
from tinynet.ir.tensor import Array
from tinynet.ir.variable import VariableSet, aligned_zeros
from tinynet.passes.program import Program

_CYCLES_PER_C_CALL = 3e8  # Python notices Ctrl-C only between calls
_CDATA_BYTES = 100  # the Python object around a C table
_CACHED_PARTITIONS = 64
_ACTIVE_PLANS = 4

# These are looked up once, because a small prediction takes only microseconds.
_FLOATS, _ROWS = ffi.typeof("float[]"), ffi.typeof("int64_t[]")
_FLOAT32, _empty = np.dtype(np.float32), np.empty
_run, _pointer, _NULL, _OK, _IMPRECISE = lib.tn_run, ffi.from_buffer, ffi.NULL, lib.RUN_OK, lib.RUN_IMPRECISE

# The extension's library holds a second module, which is native/cpu/python/buffers.c.
_BUFFERS_MODULE = importlib.util.spec_from_file_location("tinynet._cpu_buffers", sys.modules["tinynet._cpu"].__file__)
assert _BUFFERS_MODULE
_run_on_buffers = importlib.util.module_from_spec(_BUFFERS_MODULE).run


class _Workspace:
    """The memory for one run of a plan. It remembers which values of the variables its setup stage has seen."""

    def __init__(self, plan: Plan, array_count: int) -> None:
        self.memory = aligned_zeros((plan.workspace_words,))
        self.bases = ffi.new("void *[]", [ffi.NULL, ffi.from_buffer(self.memory)] + [ffi.NULL] * array_count)
        self.pace = ffi.new("Pace *")
        self._plan = plan  # the context points into it, and the cache of plans may drop it
        self._context = ffi.new("RunContext *", (plan.handle, self.pace, self.bases, self.bases + FIRST_ARRAY_BASE))
        self.context_address = int(ffi.cast("uintptr_t", self._context))
        self.writes_seen = -1  # the `write_count` of the program's variables when it last looked at them
        self.versions: list[int] | None = None  # of the variables that the program only reads
        self._bound: list[object] = []

    def bind(self, arrays: Sequence[Array]) -> None:
        """Point at the same inputs and outputs for good, which keeps them alive."""
        self._bound = [_pointer(_FLOATS, array) for array in arrays]
        self.bases[FIRST_ARRAY_BASE : FIRST_ARRAY_BASE + len(arrays)] = self._bound


class _CachedPlan:
    """A plan, and the workspaces for it that no run is using."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.idle: list[_Workspace] = []

    @functools.cached_property
    def _plan_bytes(self) -> int:
        tables = [item for item in self.plan.owned if isinstance(item, ffi.CData)]
        return sum(ffi.sizeof(table) + _CDATA_BYTES for table in tables)

    def footprint(self) -> Footprint:
        return Footprint(self._plan_bytes, sum(workspace.memory.nbytes for workspace in list(self.idle)))

    def release(self) -> None:
        self.idle.clear()


class _Launch(NamedTuple):
    """Everything that `run` needs for one sample count, batch size and thread count."""

    plan: Plan
    idle: list[_Workspace]
    batch: int
    granule: int  # the data may be cut only at multiples of so many samples
    samples_per_call: int
    result_shapes: list[tuple[int, ...]]


class CpuExecutable(Executable):
    """A program with its plans, one for each partition and block count in use. Threads may share it."""

    @collector_paused()
    def __init__(self, program: Program, target: Target) -> None:
        self._program = program
        self._analysis = ProgramAnalysis(program, target)
        self._search = PartitionSearch(self._analysis)
        self._separable = self._analysis.program.separable
        self._variables = VariableSet(program.variables)
        self._updated = VariableSet(program.updates)
        self._read_only = [variable for variable in program.variables if variable not in program.updates]
        self._packed_versions: list[int] | None = None  # of the variables, when the int8 weights were last packed
        self._partitions: Cache[PartitionChoice] = Cache(_CACHED_PARTITIONS)
        self._plans: PlanCache[_CachedPlan] = PlanCache(_ACTIVE_PLANS)
        self._last_launch: tuple[Hashable, _Launch | None] = None, None

    def footprint(self) -> Footprint:
        plan_bytes, working_bytes = self._plans.footprint()
        return Footprint(plan_bytes + self._analysis.program.nbytes + self._analysis.int8_packer.nbytes, working_bytes)

    def release(self) -> None:
        self._plans.release()

    def explain(self, batch_size: int) -> str:
        """The program after this back end's rewrites, and its plan: partition, memory, stages, barriers and calls."""
        batch = check_int(batch_size, "batch_size")
        choice = self._search.choose_partition(batch, get_threads())
        emitter = Emitter(self._analysis, *self._plan_key(batch, choice))
        return explain_plan(self._analysis, emitter.builder, emitter.emit_program(), batch, choice)

    def _plan_key(self, batch: int, choice: PartitionChoice) -> tuple[Partition, int, Remainder | None]:
        """The partition, the blocks that a plan must hold at once, and the remainder.

        Independent blocks need no room, so one plan serves any number.
        """
        return choice.partition, 0 if self._separable else choice.blocks(batch), choice.remainder

    @collector_paused()
    def _make_plan(self, partition: Partition, blocks: int, remainder: Remainder | None) -> _CachedPlan:
        emitter = Emitter(self._analysis, partition, blocks, remainder)
        return _CachedPlan(emitter.builder.finish(emitter.emit_program()))

    def _launch(self, count: int, batch_size: int | None, available: int, threads: int) -> _Launch:
        """For `count` samples out of `available`. A full batch is planned for even if fewer rows were asked for."""
        batch = count if self._separable else min(batch_size or DEFAULT_BATCH, max(count, available))
        choice = self._partitions.get((batch, threads), lambda: self._search.choose_partition(batch, threads))
        (cycles, partition, _), key = choice, self._plan_key(batch, choice)
        cached = self._plans.get(key, lambda: self._make_plan(*key))
        granule = partition.lanes * partition.thread_groups if self._separable else batch
        samples_per_call = granule * max(1, int(_CYCLES_PER_C_CALL / cycles * batch / granule))
        shapes = [(count if y.batched else ceil_div(count, batch), *y.shape) for y in self._program.outputs]
        return _Launch(cached.plan, cached.idle, batch, granule, samples_per_call, shapes)

    def _refresh(self, workspace: _Workspace) -> bool:
        """Bring the variables to the host, and return whether the setup stage must run."""
        workspace.writes_seen = self._variables.write_count
        for variable in self._variables:
            variable.host()
        before, workspace.versions = workspace.versions, [variable.version for variable in self._read_only]
        if self._packed_versions != workspace.versions:
            self._analysis.int8_packer.pack_weights()
            self._packed_versions = workspace.versions
        return before != workspace.versions

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        count = data.count
        if order is not None:
            order, count = np.ascontiguousarray(order, np.int64), len(order)
            if not lib.tn_rows_in_range(_pointer(_ROWS, order), count, data.count):
                raise ValueError(f"the order names rows outside the {data.count} of the data")
        key = count, batch_size, data.count, get_threads()
        last_key, launch = self._last_launch
        if key != last_key or launch is None:
            launch = self._launch(*key)
            self._last_launch = key, launch
        results = [_empty(shape, _FLOAT32) for shape in launch.result_shapes]
        try:
            workspace = launch.idle.pop()
        except IndexError:
            workspace = _Workspace(launch.plan, len(data.arrays) + len(results))
        setup = workspace.writes_seen != self._variables.write_count and self._refresh(workspace)
        try:
            if data.ready:
                self._run_rows(launch, workspace, data.arrays + results, order, count, setup, 0)
            else:
                self._run_chunks(launch, workspace, data, results, order, setup)
        finally:
            if self._updated:
                self._updated.all_written()
        if self._variables.write_count == workspace.writes_seen + len(self._updated):  # only this run has written
            workspace.writes_seen += len(self._updated)
        launch.idle.append(workspace)  # after an error it is dropped, because its setup stage may not have run
        return results

    def specialize(self, count: int, batch_size: int | None) -> Callable[[Array], list[Array]]:
        run_in_general, threads, variables = super().specialize(count, batch_size), get_threads(), self._variables
        _, idle, batch, _, samples_per_call, shapes = self._launch(count, batch_size, count, threads)
        if self._updated or count > samples_per_call:
            return run_in_general

        def run(x: Array) -> list[Array]:
            if x.dtype is not _FLOAT32 or threads != get_threads():
                return run_in_general(x)
            try:
                workspace = idle.pop()
            except IndexError:
                return run_in_general(x)
            setup = workspace.writes_seen != variables.write_count and self._refresh(workspace)
            results = []
            for shape in shapes:  # a comprehension would take longer
                results.append(_empty(shape, _FLOAT32))
            status = _run_on_buffers(workspace.context_address, count, batch, setup, x, results)
            if status != _OK:
                if status is not None and status > _IMPRECISE:
                    raise _failure(status, 0)
                if not setup:  # or else its setup stage is still due
                    idle.append(workspace)
                return run_in_general(x)
            idle.append(workspace)
            return results

        return run

    def bind(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[], None]:
        arrays, count, variables = [*inputs, *outputs], len(inputs[0]), self._variables
        launch = self._launch(count, None, count, get_threads())
        in_place = all(array.dtype == np.float32 and array.flags.carray for array in arrays)
        if self._updated or not in_place or count > launch.samples_per_call:
            return super().bind(inputs, outputs)
        workspace = _Workspace(launch.plan, len(arrays))
        workspace.bind(arrays)

        def run() -> None:
            setup = workspace.writes_seen != variables.write_count and self._refresh(workspace)
            status = _run(launch.plan.handle, workspace.pace, workspace.bases, _NULL, 0, count, launch.batch, setup)
            if status != _OK:
                workspace.writes_seen, workspace.versions = -1, None  # its setup stage may not have run
                if status > _IMPRECISE:
                    raise _failure(status, 0)
                self._redo_step(arrays, None, slice(0, count), launch.batch, 0)

        return run

    def _run_chunks(
        self, launch: _Launch, workspace: _Workspace, data: Data, results: list[Array], order: Array | None, setup: bool
    ) -> None:
        """Run on data that is converted to contiguous float32 a chunk at a time."""
        done = 0
        for arrays, rows, count in data.chunks(launch.granule, order):
            step = done // launch.batch
            unwritten = [
                result[done if y.batched else step :] for result, y in zip(results, self._program.outputs, strict=True)
            ]
            self._run_rows(launch, workspace, arrays + unwritten, rows, count, setup and not done, step)
            done += count

    def _run_rows(
        self,
        launch: _Launch,
        workspace: _Workspace,
        arrays: list[Array],
        order: Array | None,
        count: int,
        setup: bool,
        step: int,
    ) -> None:
        """Run `count` samples. `arrays` are the inputs and then the outputs, and `step` numbers the first step."""
        bases, position = workspace.bases, FIRST_ARRAY_BASE
        for array in arrays:
            bases[position] = _pointer(_FLOATS, array)
            position += 1
        rows = _NULL if order is None else _pointer(_ROWS, order)
        first = 0
        while first < count:
            last = first + launch.samples_per_call
            if last > count:
                last = count
            status = _run(launch.plan.handle, workspace.pace, bases, rows, first, last, launch.batch, setup)
            if status <= _IMPRECISE:
                first = (_IMPRECISE - status) * launch.batch
                last = min(first + launch.batch, count)
                self._redo_step(arrays, order, slice(first, last), launch.batch, step)
            elif status != _OK:
                raise _failure(status, step)
            first, setup = last, False

    @functools.cached_property
    def _unbalanced(self) -> "CpuExecutable":
        target = self._analysis.target
        options = dataclasses.replace(target.options, balanced_panels=False)
        return CpuExecutable(self._program, target._replace(options=options))

    def _redo_step(self, arrays: list[Array], order: Array | None, samples: slice, batch: int, first_step: int) -> None:
        """Run a step of `_run_rows` without balanced panels, whose int16 was too coarse for its values."""
        input_count, step = len(self._program.inputs), samples.start // batch
        rows = np.arange(samples.start, samples.stop) if order is None else order[samples]
        try:
            results = self._unbalanced.run(Data([x[rows] for x in arrays[:input_count]], len(rows)), batch)
        except NonFiniteError:
            raise NonFiniteError(first_step + step) from None
        for output, result, y in zip(arrays[input_count:], results, self._program.outputs, strict=True):
            output[samples if y.batched else slice(step, step + 1)] = result


def _failure(status: int, first_step: int) -> Exception:
    if status == lib.RUN_NO_THREADS:
        return RuntimeError("the system would not start more threads; ask for fewer with tn.set_threads")
    return NonFiniteError(first_step + status)
