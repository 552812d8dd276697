"""Running a program: choosing plans and windows, and keeping two submits in flight."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from tinynet.backends.base import DEFAULT_BATCH, Data, Executable, NonFiniteError
from tinynet.backends.vulkan.contraction import CONTRACTIONS
from tinynet.backends.vulkan.device import Device
from tinynet.backends.vulkan.kernels import FLAGS, power_of_two
from tinynet.backends.vulkan.memory import Region, regions
from tinynet.backends.vulkan.plan import Plan
from tinynet.backends.vulkan.state import Mirrors, Staging
from tinynet.backends.vulkan.tiling import parts
from tinynet.backends.vulkan.window import Resident, Window
from tinynet.cache import Cache
from tinynet.graph.program import Program
from tinynet.graph.tensor import Array
from tinynet.graph.variable import Variable

_PLANS = 12
_MAX_STEPS = 64  # in one submit
_WINDOW_WORDS, _RESIDENT_WINDOW_WORDS = 2**20, 2**24
_SUBMIT_WORK = 2**28  # multiply-adds for each multiprocessor: milliseconds, so far from any driver's watchdog
_BATCH_WORDS = 2**24  # in the largest tensor, where the batch size is ours to choose
_MAX_BATCH = 4096


class _Job(NamedTuple):
    window: Window
    start: int  # among the rows of the run
    count: int


class VulkanExecutable(Executable):
    def __init__(self, device: Device, program: Program) -> None:
        self.device, self.program = device, program.lower()
        nodes = self.program.nodes
        batched = [node.size for node in nodes if node.batched]
        geometries = [node.attrs["geometry"] for node in nodes if node.op in CONTRACTIONS]
        products = sum(int(np.prod(g.weight_shape + g.narrow_shape[1:], dtype=float)) for g in geometries)
        self._work = products + 8 * sum(batched) + 1  # for one sample
        self._traffic = sum(x.size for x in (*program.inputs, *program.outputs) if x.batched) + 1
        fitting = min(_BATCH_WORDS // max(batched, default=1), _SUBMIT_WORK * device.limits.units // self._work)
        self._largest_batch = power_of_two(min(max(fitting, 1), _MAX_BATCH) + 1) // 2
        self._plans: Cache[tuple[Plan, dict[Hashable, Window]]] = Cache(_PLANS)
        self._clock = -1
        with device.lock:
            self._mirrors = device.part(Mirrors).of(self.program.variables)
            (self._flags,) = regions(device, [FLAGS * device.limits.alignment])
        self._flags_clear = False
        self._state: dict[Hashable, Region] = {variable: mirror.region for variable, mirror in self._mirrors.items()}
        self._state |= {flag: self._flags.part(flag * device.limits.alignment, 1) for flag in range(FLAGS)}
        self._state[FLAGS] = self._flags

    def _batch(self, count: int, asked: int | None) -> int:
        """Where samples are independent, a batch may be padded, so a few powers of two serve every count."""
        if not self.program.separable:
            return min(count, asked or DEFAULT_BATCH)
        if asked and asked < count:
            return asked
        batch = min(power_of_two(count), self._largest_batch)
        while -count % batch * self._work > max(count * self._work / 4, _SUBMIT_WORK):
            batch //= 2
        return batch

    def _window(self, batch: int, steps: int, resident: bool, turn: int) -> Window:
        plan, windows = self._plans.get(batch, lambda: (Plan(self.device, self.program, batch, self._state), {}))
        if (key := (steps, resident, turn % 2)) not in windows:
            windows[key] = Window(plan, self._flags, steps, resident)
        return windows[key]

    def _jobs(self, count: int, batch: int, resident: bool) -> Iterator[_Job]:
        whole = count if self.program.separable else count - count % batch
        steps = 1
        if whole > batch:
            room = (_RESIDENT_WINDOW_WORDS if resident else _WINDOW_WORDS) // self._traffic
            fitting = min(room, _SUBMIT_WORK * self.device.limits.units // self._work) // batch
            steps = power_of_two(min(max(fitting, 1), _MAX_STEPS) + 1) // 2
        for turn, start in enumerate(range(0, whole, steps * batch)):
            yield _Job(self._window(batch, steps, resident, turn), start, min(steps * batch, whole - start))
        if whole < count:
            yield _Job(self._window(count - whole, 1, resident, 0), whole, count - whole)

    def _collect(self, job: _Job, results: list[Array], batch: int) -> None:
        *found, flags = job.window.wait()
        first, steps = job.start // batch, parts(job.count, batch)
        if np.count_nonzero(flags[steps - 1].view(np.int32)):  # they stay set
            raise NonFiniteError(first + int(flags[:steps].view(np.int32).any(1).argmax()))
        for y, values, result in zip(self.program.outputs, found, results, strict=True):
            part = result[job.start : job.start + job.count] if y.batched else result[first : first + steps]
            values = values.reshape(-1)[: part.size].reshape(part.shape)
            part[...] = values.view(np.int32) if y.dtype == "int8" else values

    def _prepare(self) -> None:
        if self._clock != (clock := Variable.clock):
            self.device.part(Mirrors).refresh(self._mirrors)
            self._clock = clock
        if not self._flags_clear:
            self.device.part(Staging).upload([(np.zeros(self._flags.size), self._flags)])

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        count = data.count if order is None else len(order)
        if order is not None and count and not 0 <= order.min() <= order.max() < data.count:
            raise ValueError(f"the order names rows outside the {data.count:,} of the data")
        batch = self._batch(max(count, 1), batch_size)
        results = [
            np.empty((count if y.batched else parts(count, batch), *y.shape), np.float32) for y in self.program.outputs
        ]
        resident = isinstance(data, Resident) and data.device is self.device
        flying: deque[_Job] = deque()
        with self.device.lock:
            self._prepare()
            self._flags_clear = started = False
            try:
                for job in self._jobs(count, batch, resident):
                    if len(flying) == 2:
                        self._collect(flying[0], results, batch)
                        flying.popleft()
                    flying.append(job)
                    started, stop = True, job.start + job.count
                    job.window.start(
                        data, slice(job.start, stop) if order is None else order[job.start : stop], job.count
                    )
                for job in flying:
                    self._collect(job, results, batch)
                self._flags_clear = True
            except BaseException:
                for job in flying:
                    job.window.plan.versions = None
                    job.window.submitter.wait()
                raise
            finally:
                for variable in self.program.updates if started else ():
                    self._mirrors[variable].written(variable)
        return results
