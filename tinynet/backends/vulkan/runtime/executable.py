"""Running a program: choosing plans and frames, and keeping two submits in flight."""

from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import numpy as np

from tinynet._util.cache import Footprint, PlanCache
from tinynet._util.checks import check_int
from tinynet._util.collector import collector_paused
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.base import DEFAULT_BATCH, Data, Executable, NonFiniteError
from tinynet.backends.vulkan.compiler.dispatch_graph import DispatchGraph
from tinynet.backends.vulkan.compiler.kernel_cache import cache_folder
from tinynet.backends.vulkan.compiler.lowering import LINEAR_OPS, products
from tinynet.backends.vulkan.driver.device import Device
from tinynet.backends.vulkan.driver.memory import Region, regions
from tinynet.backends.vulkan.driver.pipelines import Pipeline, Pipelines
from tinynet.backends.vulkan.kernels.powers_of_two import next_power_of_two, power_of_two_within
from tinynet.backends.vulkan.kernels.tensors import value_count
from tinynet.backends.vulkan.kernels.writer import FLAG_COUNT, FLAGS, Kernel
from tinynet.backends.vulkan.machine import PlanOptions
from tinynet.backends.vulkan.runtime.frames import Frame, ResidentData
from tinynet.backends.vulkan.runtime.host_copy import copy_into
from tinynet.backends.vulkan.runtime.output_pool import OutputPool
from tinynet.backends.vulkan.runtime.plan import Plan
from tinynet.backends.vulkan.runtime.staging import Staging
from tinynet.backends.vulkan.runtime.variables import DeviceCopies
from tinynet.ir.tensor import Array
from tinynet.ir.variable import VariableSet
from tinynet.passes.program import Program

_PLANS = 12  # the batch sizes whose plans are kept
_PIPELINE_BYTES = 2**15  # an allowance for a pipeline, whose size Vulkan does not tell
_RESIDENT_WORDS = 2**24  # of the samples that one submit gathers
_SUBMIT_WORK = 2**28  # multiply-adds for each multiprocessor: milliseconds, so far from any driver's watchdog
_MATRIX_SPEEDUP = 8  # a cautious figure for a device with matrix units
_WORK_PER_VALUE = 8  # the multiply-adds that take as long as a value's trip through memory
_RETURN_SPEEDUP = 4  # of the device's copy of results over the host's copy of inputs
_TRANSFERS = 8  # an allowance for the dispatches that feed a step and take its results
_BATCH_WORDS = 2**24  # in the largest tensor, where the batch size is ours to choose
_MAX_BATCH, _MAX_PIECES = 4096, 4


class _Compiled:
    """What is slow to make for one batch size and, unless it has been released, its plan and frames on the device."""

    def __init__(self, executable: "VulkanExecutable", batch: int) -> None:
        self._pipelines: list[Pipeline] = []  # held, so that they need not compile again
        cache = None if executable.options.choose_tile else cache_folder()  # a function cannot be hashed
        with collector_paused(), executable.device.part(Pipelines).compiling() as start:
            self.graph = executable.graph(batch, lambda kernel: self._pipelines.append(start(kernel)), cache)
        self.placed: tuple[Plan, dict[Hashable, Frame]] | None = None

    def footprint(self) -> Footprint:
        placed, words = self.placed, 0
        if placed:
            plan, frames = placed
            steps = sum(frame.steps for frame in list(frames.values()))
            words = sum(live.size for live in self.graph.live_ranges.values())
            words += steps * sum(value_count(x, plan.batch) for x in (*self.graph.inputs, *self.graph.outputs))
        return Footprint(sum(_PIPELINE_BYTES + len(kernel.spirv) for kernel in self.graph.kernels), 4 * words)

    def release(self) -> None:
        self.placed = None


class VulkanExecutable(Executable):
    def __init__(self, device: Device, program: Program, options: PlanOptions, *, mixed: bool) -> None:
        self.device, self.options, self.mixed = device, options, mixed
        self._as_written, self.program = program, program.lower()
        machine, nodes = device.machine, self.program.nodes
        batched = [node.size for node in nodes if node.batched]
        # For one sample: the multiply-adds, the words that are copied, and those whose copying can overlap the kernels.
        self._work = sum(products(n, 1) for n in nodes if n.op in LINEAR_OPS) + _WORK_PER_VALUE * sum(batched) + 1
        fed, returned = sum(x.size for x in program.inputs) + 1, sum(y.size for y in program.outputs if y.batched)
        self._traffic = fed + returned
        self._overlapped = fed + returned * machine.copy_engine // _RETURN_SPEEDUP
        speed = _MATRIX_SPEEDUP if machine.matrices and not machine.software else 1
        self._submit_samples = _SUBMIT_WORK * speed * machine.units // self._work
        fitting = min(_BATCH_WORDS // max(batched, default=1), self._submit_samples)
        self._largest_batch = power_of_two_within(min(fitting, _MAX_BATCH))
        self._plans: PlanCache[_Compiled] = PlanCache(_PLANS)
        self._pool = OutputPool(device, self.program.outputs)
        self._variables, self._write_count = VariableSet(self.program.variables), -1
        with device.lock:
            self._copies = device.part(DeviceCopies).of(self.program.variables)
            (self._flags,) = regions(device, [FLAG_COUNT * machine.alignment_words])
        self._flags_clear = False
        self._state: dict[Hashable, Region] = {variable: copy.region for variable, copy in self._copies.items()}
        self._state |= {flag: self._flags.part(flag * machine.alignment_words, 1) for flag in range(FLAG_COUNT)}
        self._state[FLAGS] = self._flags

    def footprint(self) -> Footprint:
        plans, working = self._plans.footprint()
        return Footprint(plans + self.program.nbytes, working + self._pool.nbytes)

    def release(self) -> None:
        self._plans.release()
        self._pool = OutputPool(self.device, self.program.outputs)

    def graph(self, batch: int, written: Callable[[Kernel], object] = id, cache: Path | None = None) -> DispatchGraph:
        return DispatchGraph(
            self._as_written, batch, self.device.machine, self.options, mixed=self.mixed, written=written, cache=cache
        )

    def explain(self, batch_size: int) -> str:
        """The kernels of one batch in their levels, with their tiles."""
        return str(self.graph(check_int(batch_size, "batch_size")))

    def _batch(self, count: int, asked: int | None) -> int:
        """Where samples are independent, a batch may be padded, so a few powers of two serve every count."""
        if count <= 1:
            return 1
        if not self.program.separable:
            return min(count, asked or DEFAULT_BATCH)
        if asked and asked < count:
            return asked
        # With much to copy, one part is copied while the device works on another.
        pieces = min(next_power_of_two(ceil_div(count * self._overlapped, self.options.piece_words)), _MAX_PIECES)
        batch = min(next_power_of_two(ceil_div(count, pieces)), self._largest_batch)
        most_wasted = max(count * self._work / 4, _SUBMIT_WORK)  # on the samples that pad the last batch
        while (round_up(count, batch) - count) * self._work > most_wasted:
            batch //= 2
        return batch

    def frame(
        self, batch: int, *, long: bool = False, resident: bool = False, pooled: bool = False, turn: int = 0
    ) -> Frame:
        """The cached frame for a batch size. A `long` one has room for many steps; `turn` picks one of two alike.

        `Frame` explains `resident` and `pooled`.
        """
        compiled = self._plans.get(batch, lambda: _Compiled(self, batch))
        plan, frames = compiled.placed = compiled.placed or (Plan(self.device, compiled.graph, self._state), {})
        frame = frames.get(key := (long, resident, pooled, turn))
        if frame is None:
            words = _RESIDENT_WORDS if resident else self.options.piece_words // 2
            room = min(words, self.device.machine.page_words) // self._traffic
            dispatches = sum(map(len, plan.step)) + len(plan.commit) + _TRANSFERS
            steps = min(min(room, self._submit_samples) // batch, self.options.submit_dispatches // dispatches)
            frame = frames[key] = Frame(plan, self._flags, power_of_two_within(steps if long else 1), resident, pooled)
        return frame

    def _jobs(self, count: int, batch: int, resident: bool, pooled: bool) -> Iterator[tuple[Frame, int, int]]:
        """Each is a frame, and the start and stop of its rows."""
        whole = count if self.program.separable else count - count % batch
        start = turn = 0
        while start < whole:
            frame = self.frame(batch, long=whole > batch, resident=resident, pooled=pooled, turn=turn)
            stop = min(start + frame.steps * batch, whole)
            yield frame, start, stop
            start, turn = stop, 1 - turn
        if whole < count:
            yield self.frame(count - whole, resident=resident, pooled=pooled), whole, count

    def _collect(self, frame: Frame, start: int, stop: int, results: list[Array], batch: int) -> None:
        """Waits for a frame and copies out its results. Raises `NonFiniteError` if one of its steps failed a check."""
        first, steps = start // batch, ceil_div(stop - start, batch)
        frame.wait()
        for y, values, result in zip(self.program.outputs, frame.results, results, strict=False):
            if y.batched:
                copy_into(result[start:stop], values[: stop - start])
            else:
                result[first : first + steps] = values[:steps]
        # A flag stays set, so the last step's flags tell of all. Stripping bytes is quicker than `any`.
        if frame.flags[steps - 1].tobytes().strip(b"\0"):
            raise NonFiniteError(first + int(frame.flags[:steps].any(1).argmax()), results)

    def _prepare(self) -> None:
        """Uploads the variables that have changed, and clears the flags if the last run did not end well."""
        if self._write_count != (write_count := self._variables.write_count):
            self.device.part(DeviceCopies).refresh(self._copies)
            self._write_count = write_count
        if not self._flags_clear:
            self.device.part(Staging).upload([(np.zeros(self._flags.size), self._flags)])

    def _empty_results(self, count: int, batch: int) -> list[Array]:
        steps = ceil_div(count, batch)
        return [np.empty((count if y.batched else steps, *y.shape), np.float32) for y in self.program.outputs]

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        count = data.count if order is None else len(order)
        batch = self._batch(count, batch_size)
        resident = isinstance(data, ResidentData) and data.device is self.device
        in_flight, started = list[tuple[Frame, int, int]](), set[Frame]()
        with self.device.lock:
            self._prepare()
            lent = self._pool.lend(count) if self.program.separable and not batch_size else None
            buffers, results = lent or (None, self._empty_results(count, batch))
            self._flags_clear = False
            try:
                try:
                    for frame, start, stop in self._jobs(count, batch, resident, bool(buffers)):
                        started.add(frame)
                        if len(in_flight) == 2:
                            self._collect(*in_flight[0], results, batch)
                        in_flight = [*in_flight[-1:], (frame, start, stop)]
                        frame.start(data, order, start, stop, buffers)
                finally:  # while the device works
                    for variable in self.program.updates if in_flight else ():
                        self._copies[variable].written(variable)
                for job in in_flight:
                    self._collect(*job, results, batch)
                for frame in started if len(started) > 1 else ():
                    frame.finish()
            except BaseException as error:
                if isinstance(error, NonFiniteError):
                    # The caller counts steps of `batch_size` samples, but smaller batches may have run.
                    error.step = error.step * batch // max(batch_size or 0, batch)
                for frame in started:
                    frame.plan.versions = None  # its setup may not have run
                    frame.finish()
                raise
            self._flags_clear = True
        return results
