"""The buffers and command buffers that feed a plan for many steps in one submit, and take its results."""

from collections.abc import Hashable, Sequence

import numpy as np

from tinynet._util.cache import Cache
from tinynet.backends.base import Data
from tinynet.backends.vulkan.commands import Commands, Dispatch, bind, stages
from tinynet.backends.vulkan.device import Device, Submitter
from tinynet.backends.vulkan.kernels import THREADS, transfer
from tinynet.backends.vulkan.lending import Loan
from tinynet.backends.vulkan.memory import Memory, Region, regions
from tinynet.backends.vulkan.plan import Plan
from tinynet.backends.vulkan.tiling import parts
from tinynet.ir.tensor import Array, Tensor


def _transfers(device: Device, jobs: Sequence[tuple[int, Sequence[Region]]]) -> list[Dispatch]:
    """Each job is the size of a row, and the operands of `transfer`."""
    places: dict[Hashable, Region] = {region: region for _, operands in jobs for region in operands}
    kernels = [transfer(device.limits, size, *((r, r.size) for r in operands)) for size, operands in jobs]
    return bind(device, kernels, places)


def _moving(dispatch: Dispatch, source: int, target: int, count: int) -> Dispatch:
    settings = dispatch.kernel.settings
    workgroups = parts(count * settings["SIZE"] // settings["WIDTH"], THREADS)
    return dispatch._replace(workgroups=workgroups, pushed=(source, target, count))


def _rows(region: Region, like: Tensor) -> Array:
    return region.words.view(np.int32 if like.dtype == "int8" else np.float32).reshape(-1, *like.shape)


class Resident(Data):
    """Data with a copy on a device."""

    def __init__(self, arrays: Sequence[Array], count: int, device: Device, copies: list[Region]) -> None:
        super().__init__(arrays, count)
        self.device, self.copies = device, copies
        self.loaders: Cache[Commands] = Cache()


class Window:
    """Room for the samples and results of `steps` steps. While the device works on one window, the host fills another.

    If `resident`, the host gives only the numbers of the rows, and the device gathers them from a `Resident`. If
    `lent`, the results go to a `Loan`.
    """

    def __init__(self, plan: Plan, flags: Region, steps: int, resident: bool, lent: bool) -> None:
        device = self.device = plan.device
        self.plan, self.steps, self.submitter = plan, steps, Submitter(device)
        rows, blueprint = steps * plan.batch, plan.blueprint
        sizes, out_sizes = ([region.size * steps for region in side] for side in (plan.inputs, plan.outputs))
        self._inputs = regions(device, sizes, Memory.DEVICE if resident else Memory.INBOUND)
        self._outputs = regions(device, out_sizes, Memory.DEVICE if lent else Memory.HOST)
        (seen,) = regions(device, [flags.size * steps], Memory.HOST)
        self._order = regions(device, [rows] * resident, Memory.INBOUND)
        self._given = {r.buffer for r in (*self._inputs, *self._order) if not r.buffer.coherent}
        self._taken = {r.buffer for r in (*self._outputs, seen) if not r.buffer.coherent}

        # Views with a row for each sample or step. Results are valid from `wait` until the next `start`.
        self._samples = [] if resident else list(map(_rows, self._inputs, blueprint.inputs))
        self.results = [] if lent else list(map(_rows, self._outputs, blueprint.outputs))
        self.flags = seen.words.view(np.int32).reshape(steps, -1)

        sources, results = [*plan.outputs, flags], [*self._outputs, seen]
        jobs = [(x.size, (x, source)) for x, source in zip(plan.inputs, self._inputs, strict=True)]
        jobs += [(y.size, (target, y)) for y, target in zip(sources, results, strict=True)]
        transfers = _transfers(device, jobs)
        self._feeds, self._drains = transfers[: len(sizes)], transfers[len(sizes) :]
        self._blocks: dict[tuple[int, int], Commands] = {}
        self._sequences: dict[int, list[Commands]] = {}

    def _block(self, first: int, count: int) -> Commands:
        """A step's updates share a stage with its results leaving, and with the next batch coming in."""
        if (first, count) not in self._blocks:
            plan = self.plan
            ending = stages([*plan.commit, *self._drains])
            between = stages([*plan.commit, *self._drains, *self._feeds])
            feeds, drains = {id(d) for d in self._feeds}, {id(d) for d in self._drains}

            def at(step: int, d: Dispatch) -> Dispatch:
                return (
                    _moving(d, step + 1, 0, 1) if id(d) in feeds else _moving(d, 0, step, 1) if id(d) in drains else d
                )

            work = [[at(first - 1, feed) for feed in self._feeds]]
            for step in range(first, first + count):
                work += plan.step
                work += [[at(step, d) for d in stage] for stage in (between if step + 1 < first + count else ending)]
            self._blocks[first, count] = Commands(self.device, work)
        return self._blocks[first, count]

    def _sequence(self, steps: int) -> list[Commands]:
        """Blocks whose lengths are powers of two, so that few are ever recorded."""
        if steps not in self._sequences:
            bits = [bit for bit in reversed(range(steps.bit_length())) if steps >> bit & 1]
            self._sequences[steps] = [self._block(steps >> bit + 1 << bit + 1, 1 << bit) for bit in bits]
        return self._sequences[steps]

    def _loader(self, data: Resident, rows: int) -> Commands:
        pairs = zip(self._inputs, data.copies, strict=True)
        jobs = [(source.size // data.count, (target, source, *self._order)) for target, source in pairs]
        return Commands(self.device, [[_moving(dispatch, 0, 0, rows) for dispatch in _transfers(self.device, jobs)]])

    def _unloader(self, loan: Loan, start: int, count: int) -> Commands:
        if (self, start, count) not in loan.unloaders:
            parts_ = zip(self.plan.blueprint.outputs, loan.regions, self._outputs, strict=True)
            dispatches = _transfers(self.device, [(y.size, (target, source)) for y, target, source in parts_])
            loan.unloaders[self, start, count] = Commands(
                self.device, [[_moving(d, 0, start, count) for d in dispatches]]
            )
        return loan.unloaders[self, start, count]

    def start(self, data: Data, order: Array | None, start: int, stop: int, loan: Loan | None) -> None:
        """Run on these places of the order. The last row is repeated to fill the batch."""
        rows, count = slice(start, stop) if order is None else order[start:stop], stop - start
        steps = parts(count, self.plan.batch)
        filled, commands = steps * self.plan.batch, self._sequence(steps)
        if self._order and isinstance(data, Resident):
            numbers = self._order[0].words.view(np.int32)
            numbers[:count] = np.arange(start, stop) if isinstance(rows, slice) else rows
            numbers[count:filled] = _last(rows).start
            commands = [data.loaders.get((self, filled), lambda: self._loader(data, filled)), *commands]
        else:
            for target, array in zip(self._samples, data.arrays, strict=True):
                _gather(array, rows, target[:count])
                if filled > count:
                    _gather(array, _last(rows), target[count:filled])
        if loan:
            commands = [*commands, self._unloader(loan, start, count)]
        for buffer in self._given:
            buffer.flush()
        self.submitter.start(self.plan.due() + commands)

    def wait(self) -> None:
        self.submitter.wait()
        for buffer in self._taken:
            buffer.invalidate()


def _last(rows: Array | slice) -> slice:
    last = rows.stop - 1 if isinstance(rows, slice) else int(rows[-1])
    return slice(last, last + 1)


def _gather(array: Array, rows: Array | slice, target: Array) -> None:
    if array.dtype != target.dtype:
        with np.errstate(over="ignore"):  # the check for finite values names the sample
            target[...] = array[rows]
    elif isinstance(rows, slice) or not array.flags.c_contiguous:
        target[...] = array[rows]
    else:
        np.take(array, rows, 0, target, "clip")
