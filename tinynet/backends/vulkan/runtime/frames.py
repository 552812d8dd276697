"""The buffers and command buffers that feed a plan for many steps in one submit, and take its results."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tinynet._util.cache import Cache
from tinynet._util.intmath import ceil_div
from tinynet.backends.base import Data
from tinynet.backends.vulkan.driver.commands import Commands, Dispatch, bind, independent_sets
from tinynet.backends.vulkan.driver.device import Device, Queue, Submitter
from tinynet.backends.vulkan.driver.memory import Memory, Region, regions
from tinynet.backends.vulkan.kernels.powers_of_two import power_of_two_within
from tinynet.backends.vulkan.kernels.tensors import value_count
from tinynet.backends.vulkan.kernels.transfer import Operand, transfer_kernel, transfer_workgroups
from tinynet.backends.vulkan.runtime.host_copy import copy_into
from tinynet.backends.vulkan.runtime.output_pool import OutputBuffers
from tinynet.backends.vulkan.runtime.plan import Plan
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.ir.tensor import Array, Tensor


class _Transfer(NamedTuple):
    """A bound kernel that copies rows of `row_size` values."""

    dispatch: Dispatch
    row_size: int

    def rows(self, source: int, target: int, count: int) -> Dispatch:
        workgroups = transfer_workgroups(self.row_size, count)
        return self.dispatch._replace(workgroups=workgroups, pushed=(source, target, count))


def _transfers(
    device: Device, jobs: Sequence[tuple[int, Sequence[Region]]], elements: Mapping[Region, Element]
) -> list[_Transfer]:
    """Each job is the size of a row, and the target, the source and perhaps a list of the source's rows.

    `elements` has the regions that do not hold one word for each value, as the host does.
    """
    places: dict[Hashable, Region] = {region: region for _, operands in jobs for region in operands}
    kernels = [
        transfer_kernel(device.machine, size, *(Operand(r, r.size, elements.get(r)) for r in operands))
        for size, operands in jobs
    ]
    return list(map(_Transfer, bind(device, kernels, places), [size for size, _ in jobs]))


def _rows(region: Region, like: Tensor) -> Array:
    """A view of a region in host memory, with a row for each value of the tensor `like`."""
    return region.words.view(np.int32 if like.dtype == "int8" else np.float32).reshape(-1, *like.shape)


class ResidentData(Data):
    """Data with a copy on a device, which holds an array of uint8 as bytes and any other as float32."""

    def __init__(self, arrays: Sequence[Array], count: int, device: Device, copies: list[Region]) -> None:
        super().__init__(arrays, count)
        self.device, self.copies = device, copies
        self.elements = {
            copy: Element.UINT8 for copy, array in zip(copies, arrays, strict=True) if array.dtype == np.uint8
        }
        self.gather_commands: Cache[Commands] = Cache()


class Frame:
    """Room for the samples and results of `steps` steps. While the device works on one frame, the host fills another.

    If `resident`, the host gives only the numbers of the rows, and the device gathers them from a `ResidentData`. If
    `pooled`, the results go on to `OutputBuffers`; a copy engine takes them there while the next frame runs.
    """

    def __init__(self, plan: Plan, flags: Region, steps: int, resident: bool, pooled: bool) -> None:
        device = self.device = plan.device
        self.plan, self.steps = plan, steps
        self.submitter, self._copier = Submitter(device), Submitter(device, device.copy_queue)
        self._awaiting_copy: list[Commands] = []
        program, formats = plan.graph.program, plan.graph.plan.elements
        sizes = [value_count(x, plan.batch) * steps for x in program.inputs]
        out_sizes = [region.size * steps for region in plan.outputs]
        self._inputs = regions(device, sizes, Memory.DEVICE if resident else Memory.INBOUND)
        self._outputs = regions(device, out_sizes, Memory.DEVICE if pooled else Memory.HOST)
        (seen_flags,) = regions(device, [flags.size * steps], Memory.HOST)
        self._order = regions(device, [steps * plan.batch], Memory.INBOUND) if resident else []
        self._to_flush = {r.buffer for r in (*self._inputs, *self._order) if not r.buffer.coherent}
        self._to_invalidate = {r.buffer for r in (*self._outputs, seen_flags) if not r.buffer.coherent}

        # Views with a row for each sample or step. Results are valid from `wait` until the next `start`.
        self._samples = [] if resident else list(map(_rows, self._inputs, program.inputs))
        self.results = [] if pooled else list(map(_rows, self._outputs, program.outputs))
        self.flags = seen_flags.words.view(np.int32).reshape(steps, -1)

        sources, results = [*plan.outputs, flags], [*self._outputs, seen_flags]
        self._sending: list[Commands] = []
        if steps > 1:  # A barrier waits for stores to cross the bus, so the steps' sums and flags cross it together.
            small = [region for region, y in zip(self._outputs, program.outputs, strict=True) if not y.batched]
            small.append(seen_flags)
            kept = dict(zip(small, regions(device, [region.size for region in small]), strict=True))
            results = [kept.get(region, region) for region in results]
            self._sending = [Commands(device, copies=[(source, target) for target, source in kept.items()])]
        jobs = [(source.size // steps, (x, source)) for x, source in zip(plan.inputs, self._inputs, strict=True)]
        jobs += [(y.size, (target, y)) for y, target in zip(sources, results, strict=True)]
        narrowed = {region: formats[x] for x, region in zip(program.inputs, plan.inputs, strict=True) if x in formats}
        transfers = _transfers(device, jobs, narrowed)
        self._feeds, self._drains = transfers[: len(sizes)], transfers[len(sizes) :]
        self._blocks: dict[tuple[int, int], Commands] = {}
        self._sequences: dict[int, list[Commands]] = {}

    def block(self, first: int, count: int) -> Commands:
        """The commands for `count` steps from step `first` on.

        A step's updates run beside its results leaving, and beside the next batch coming in.
        """
        if (first, count) not in self._blocks:
            plan = self.plan
            feeds, drains = ({id(each.dispatch): each for each in side} for side in (self._feeds, self._drains))
            leaving = [*plan.commit, *(drain.dispatch for drain in self._drains)]
            ending = independent_sets(leaving)
            between = independent_sets([*leaving, *(feed.dispatch for feed in self._feeds)])

            def after(step: int, dispatch: Dispatch) -> Dispatch:
                """The dispatch as it follows `step`: a feed brings the next batch, a drain takes these results."""
                if id(dispatch) in feeds:
                    return feeds[id(dispatch)].rows(step + 1, 0, 1)
                return drains[id(dispatch)].rows(0, step, 1) if id(dispatch) in drains else dispatch

            work = [[feed.rows(first, 0, 1) for feed in self._feeds]]
            for step in range(first, first + count):
                work += plan.step
                work += [[after(step, d) for d in part] for part in (between if step + 1 < first + count else ending)]
            self._blocks[first, count] = Commands(self.device, work)
        return self._blocks[first, count]

    def _sequence(self, steps: int) -> list[Commands]:
        """Blocks whose lengths are powers of two, so that few are ever recorded."""
        if steps not in self._sequences:
            blocks, first = [], 0
            while first < steps:
                count = power_of_two_within(steps - first)
                blocks.append(self.block(first, count))
                first += count
            self._sequences[steps] = blocks + self._sending
        return self._sequences[steps]

    def _gather_commands(self, data: ResidentData, rows: int) -> Commands:
        """The commands that copy the rows which the order names from the data into this frame's inputs."""
        triples = zip(self.plan.graph.program.inputs, self._inputs, data.copies, strict=True)
        jobs = [(x.size, (target, source, *self._order)) for x, target, source in triples]
        return Commands(self.device, [[each.rows(0, 0, rows) for each in _transfers(self.device, jobs, data.elements)]])

    def _copy_commands(self, buffers: OutputBuffers, start: int, count: int, queue: Queue) -> Commands:
        """The commands that copy `count` of this frame's results to the pooled arrays, from row `start` on."""
        if (self, start, count) not in buffers.copy_commands:
            triples = zip(self.plan.graph.outputs, self._outputs, buffers.regions, strict=True)
            copies = [
                (ours.part(0, count * y.size), pool.part(start * y.size, count * y.size)) for y, ours, pool in triples
            ]
            buffers.copy_commands[self, start, count] = Commands(self.device, copies=copies, queue=queue)
        return buffers.copy_commands[self, start, count]

    def start(self, data: Data, order: Array | None, start: int, stop: int, buffers: OutputBuffers | None) -> None:
        """Submits the steps for places `start` to `stop` of the order. The last row is repeated to fill the batch."""
        rows, count = slice(start, stop) if order is None else order[start:stop], stop - start
        # Checking a whole order at once would leave the device idle. As unsigned, a negative row is too large.
        if not isinstance(rows, slice) and rows.astype(np.int64, copy=False).view(np.uint64).max() >= data.count:
            raise ValueError(f"the order names rows outside the {data.count:,} of the data")
        steps = ceil_div(count, self.plan.batch)
        filled, commands = steps * self.plan.batch, self._sequence(steps)
        if self._order and isinstance(data, ResidentData):
            numbers = self._order[0].words.view(np.int32)
            numbers[:count] = np.arange(start, stop) if isinstance(rows, slice) else rows
            numbers[count:filled] = _last(rows).start
            commands = [
                data.gather_commands.get((self, filled), lambda: self._gather_commands(data, filled)),
                *commands,
            ]
        else:
            for target, array in zip(self._samples, data.arrays, strict=True):
                _gather(array, rows, target[:count])
                if filled > count:
                    copy_into(target[count:filled], array[_last(rows)])
        if buffers:
            is_last = stop == (data.count if order is None else len(order))
            if self.device.machine.copy_engine and not is_last:
                self._awaiting_copy = [self._copy_commands(buffers, start, count, self.device.copy_queue)]
            else:
                commands = [*commands, self._copy_commands(buffers, start, count, self.device.queue)]
            self._copier.wait()  # for the results that these steps overwrite
        for buffer in self._to_flush:
            buffer.flush()
        self.submitter.start(self.plan.pending_setup() + commands)

    def wait(self) -> None:
        """Wait for the steps. Pooled results may be on their way until `finish`."""
        self.submitter.wait()
        if self._awaiting_copy:
            commands, self._awaiting_copy = self._awaiting_copy, []
            self._copier.start(commands)
        for buffer in self._to_invalidate:
            buffer.invalidate()

    def finish(self) -> None:
        self.wait()
        self._copier.wait()


def _last(rows: Array | slice) -> slice:
    last = rows.stop - 1 if isinstance(rows, slice) else int(rows[-1])
    return slice(last, last + 1)


def _gather(array: Array, rows: Array | slice, target: Array) -> None:
    if isinstance(rows, slice) or array.dtype != target.dtype or not array.flags.c_contiguous:
        copy_into(target, array[rows])
    else:
        np.take(array, rows, 0, target, "clip")
