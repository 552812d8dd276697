"""Running a program: choosing plans and windows, and keeping two submits in flight."""

import math
from collections.abc import Hashable, Iterator

import numpy as np

from tinynet._util.cache import Footprint, PlanCache
from tinynet.backends.base import DEFAULT_BATCH, Data, Executable, NonFiniteError
from tinynet.backends.vulkan.contraction import CONTRACTIONS
from tinynet.backends.vulkan.device import Device
from tinynet.backends.vulkan.kernels import FLAGS, power_of_two
from tinynet.backends.vulkan.lending import Lender
from tinynet.backends.vulkan.memory import Region, regions
from tinynet.backends.vulkan.pipelines import Pipelines
from tinynet.backends.vulkan.plan import Blueprint, Plan
from tinynet.backends.vulkan.state import Mirrors, Staging
from tinynet.backends.vulkan.tiling import parts
from tinynet.backends.vulkan.window import Resident, Window
from tinynet.ir.tensor import Array
from tinynet.ir.variable import VariableSet
from tinynet.passes.program import Program

_PLANS = 12
_KERNEL_BYTES = 2**15  # an allowance for a kernel and its pipeline, whose size Vulkan does not tell
_SUBMIT_DISPATCHES = 2**11  # enough to hide the cost of a submit, yet quick to record
_PIECE_WORDS, _RESIDENT_WORDS = 2**19, 2**24
_SUBMIT_WORK = 2**28  # multiply-adds for each multiprocessor: milliseconds, so far from any driver's watchdog
_BATCH_WORDS = 2**24  # in the largest tensor, where the batch size is ours to choose
_MAX_BATCH = 4096


def _power_of_two_within(size: int) -> int:
    return 1 << max(size, 1).bit_length() - 1


class _Compiled:
    """What is slow to make for one batch size and, unless it has been released, its plan and windows on the device."""

    def __init__(self, device: Device, program: Program, batch: int) -> None:
        self.blueprint = blueprint = Blueprint(program, batch, device.limits)
        kernels = [kernel for level in (*blueprint.setup, *blueprint.step, *blueprint.commit) for kernel in level]
        self._pipelines = device.part(Pipelines).get(kernels)  # held, so that they need not compile again
        self.placed: tuple[Plan, dict[Hashable, Window]] | None = None

    def footprint(self) -> Footprint:
        placed, words = self.placed, 0
        if placed:
            plan, windows = placed
            steps = sum(window.steps for window in list(windows.values()))
            words = sum(life.size for life in self.blueprint.lives.values())
            words += steps * sum(region.size for region in (*plan.inputs, *plan.outputs))
        return Footprint(_KERNEL_BYTES * len(self._pipelines), 4 * words)

    def release(self) -> None:
        self.placed = None


class VulkanExecutable(Executable):
    def __init__(self, device: Device, program: Program) -> None:
        self.device, self._written, self.program = device, program, program.lower()
        nodes = self.program.nodes
        batched = [node.size for node in nodes if node.batched]
        geometries = [node.attrs["geometry"] for node in nodes if node.op in CONTRACTIONS]
        products = sum(math.prod(g.weight_shape + g.narrow_shape[1:]) for g in geometries)
        self._work = products + 8 * sum(batched) + 1  # for one sample
        self._fed = sum(x.size for x in program.inputs) + 1
        self._traffic = self._fed + sum(y.size for y in program.outputs if y.batched)
        fitting = min(_BATCH_WORDS // max(batched, default=1), _SUBMIT_WORK * device.limits.units // self._work)
        self._largest_batch = _power_of_two_within(min(fitting, _MAX_BATCH))
        self._plans: PlanCache[_Compiled] = PlanCache(_PLANS)
        self._lender = Lender(device, self.program.outputs)
        self._variables, self._clock = VariableSet(program.variables), -1
        with device.lock:
            self._mirrors = device.part(Mirrors).of(self.program.variables)
            (self._flags,) = regions(device, [FLAGS * device.limits.alignment])
        self._flags_clear = False
        self._state: dict[Hashable, Region] = {variable: mirror.region for variable, mirror in self._mirrors.items()}
        self._state |= {flag: self._flags.part(flag * device.limits.alignment, 1) for flag in range(FLAGS)}
        self._state[FLAGS] = self._flags

    def footprint(self) -> Footprint:
        plans, working = self._plans.footprint()
        return Footprint(plans + self.program.nbytes, working + self._lender.nbytes)

    def release(self) -> None:
        self._plans.release()
        self._lender = Lender(self.device, self.program.outputs)

    def _batch(self, count: int, asked: int | None) -> int:
        """Where samples are independent, a batch may be padded, so a few powers of two serve every count."""
        if count <= 1:
            return 1
        if not self.program.separable:
            return min(count, asked or DEFAULT_BATCH)
        if asked and asked < count:
            return asked
        # With much to copy, the host copies one part while the device works on another.
        pieces = min(power_of_two(parts(count * self._fed, _PIECE_WORDS)), 4)
        batch = min(power_of_two(parts(count, pieces)), self._largest_batch)
        while -count % batch * self._work > max(count * self._work / 4, _SUBMIT_WORK):
            batch //= 2
        return batch

    def _window(self, batch: int, long: bool, resident: bool, lent: bool, turn: int) -> Window:
        compiled = self._plans.get(batch, lambda: _Compiled(self.device, self._written, batch))
        placed = compiled.placed or (Plan(self.device, compiled.blueprint, batch, self._state), {})
        plan, windows = compiled.placed = placed
        window = windows.get(key := (long, resident, lent, turn))
        if window is None:
            room = (_RESIDENT_WORDS if resident else _PIECE_WORDS // 2) // self._traffic
            samples = min(room, _SUBMIT_WORK * self.device.limits.units // self._work)
            steps = min(samples // batch, _SUBMIT_DISPATCHES // (sum(map(len, plan.step)) + len(plan.commit) + 8))
            window = windows[key] = Window(plan, self._flags, _power_of_two_within(steps * long), resident, lent)
        return window

    def _jobs(self, count: int, batch: int, resident: bool, lent: bool) -> Iterator[tuple[Window, int, int]]:
        """Each is a window, and the start and stop of its rows."""
        whole = count if self.program.separable else count - count % batch
        start = turn = 0
        while start < whole:
            window = self._window(batch, whole > batch, resident, lent, turn)
            stop = min(start + window.steps * batch, whole)
            yield window, start, stop
            start, turn = stop, 1 - turn
        if whole < count:
            yield self._window(count - whole, False, resident, lent, 0), whole, count

    def _collect(self, window: Window, start: int, stop: int, results: list[Array], batch: int) -> None:
        first, steps = start // batch, parts(stop - start, batch)
        window.wait()
        for y, values, result in zip(self.program.outputs, window.results, results, strict=False):
            if y.batched:
                result[start:stop] = values[: stop - start]
            else:
                result[first : first + steps] = values[:steps]
        if window.flags[steps - 1].tobytes().strip(b"\0"):  # they stay set
            raise NonFiniteError(first + int(window.flags[:steps].any(1).argmax()), results)

    def _prepare(self) -> None:
        if self._clock != (clock := self._variables.write_count):
            self.device.part(Mirrors).refresh(self._mirrors)
            self._clock = clock
        if not self._flags_clear:
            self.device.part(Staging).upload([(np.zeros(self._flags.size), self._flags)])

    def _empty_results(self, count: int, batch: int) -> list[Array]:
        steps = parts(count, batch)
        return [np.empty((count if y.batched else steps, *y.shape), np.float32) for y in self.program.outputs]

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        count = data.count if order is None else len(order)
        if order is not None and count and not 0 <= order.min() <= order.max() < data.count:
            raise ValueError(f"the order names rows outside the {data.count:,} of the data")
        batch = self._batch(count, batch_size)
        resident = isinstance(data, Resident) and data.device is self.device
        flying: list[tuple[Window, int, int]] = []
        with self.device.lock:
            self._prepare()
            lent = self._lender.lend(count) if self.program.separable and not batch_size else None
            loan, results = lent or (None, self._empty_results(count, batch))
            self._flags_clear = False
            try:
                try:
                    for window, start, stop in self._jobs(count, batch, resident, bool(loan)):
                        if len(flying) == 2:
                            self._collect(*flying[0], results, batch)
                        flying = [*flying[-1:], (window, start, stop)]
                        window.start(data, order, start, stop, loan)
                finally:  # while the device works
                    for variable in self.program.updates if flying else ():
                        self._mirrors[variable].written(variable)
                for job in flying:
                    self._collect(*job, results, batch)
            except BaseException as error:
                if isinstance(error, NonFiniteError):
                    error.step = error.step * batch // max(batch_size or 0, batch)
                for window, _, _ in flying:
                    window.plan.versions = None  # its setup may not have run
                    window.wait()
                raise
            self._flags_clear = True
        return results
