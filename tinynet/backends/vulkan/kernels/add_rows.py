"""The kernel for `add_rows`, which is the gradient of a table that is read by index.

Contract: it computes a group's anchor, and then the group's other members for each element. A workgroup owns some
columns of a few rows of the table. Its threads first mark the runs of indices that name any of those rows, and then
visit only the marked runs. Each thread adds to sums of its own in shared memory, so there are no atomics, and the
order of each sum is fixed.
"""

import functools

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.expressions import Evaluator, nearest_row
from tinynet.backends.vulkan.kernels.group import Epilogue, Group, Point, Stage
from tinynet.backends.vulkan.kernels.powers_of_two import next_power_of_two, power_of_two_within
from tinynet.backends.vulkan.kernels.tensors import PlanTensors, dimensions
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.machine import SOFTWARE_TURNS, WARP
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Index, Mask, clamp_below, condition, unflatten, within
from tinynet.backends.vulkan.spirv.memory import Store
from tinynet.backends.vulkan.spirv.values import Value, f32, select, u32

_FEWEST_THREADS, _MOST_LANES = 64, 32
_WORKGROUPS_PER_UNIT = 4  # workgroups take fewer rows until there are so many
_RUN = 8  # indices that share a mark, and whose values are loaded together


class _AddRows:
    """The threads of a workgroup are `lanes` × `width` columns. Each lane visits its own share of the runs."""

    def __init__(self, group: Group, plan: PlanTensors, loop_threads: int | None) -> None:
        self.group, machine = group, plan.machine
        values, indices = group.space.inputs
        self.dimensions = tables, rows, columns = dimensions(group.space, plan.batch)
        self.summed = (plan.batch if values.batched and not group.space.batched else 1, indices.size)
        self.terms = self.summed[0] * self.summed[1]  # the samples times their indices
        if machine.software and self.terms > SOFTWARE_TURNS * _RUN:
            limit = SOFTWARE_TURNS * _RUN
            raise ValueError(
                f"on a software device, a table is trained by at most {limit:,} ids a step; use smaller batches"
            )
        self.width = min(next_power_of_two(columns), WARP, (loop_threads or _FEWEST_THREADS) // 2)
        across, room = ceil_div(columns, self.width), machine.shared_words // 4
        wanted_rows = ceil_div(tables * rows * across, machine.units * _WORKGROUPS_PER_UNIT)
        self.own_rows = min(wanted_rows, room // (loop_threads or _FEWEST_THREADS), rows)
        most = min(room // self.own_rows, machine.max_threads, self.width * _MOST_LANES)
        own_threads = _FEWEST_THREADS if machine.software else max(power_of_two_within(most), _FEWEST_THREADS)
        self.threads = loop_threads or own_threads
        self.lanes = min(self.threads // self.width, _MOST_LANES)
        self.grid = tables, ceil_div(rows, self.own_rows), across
        self.marks = self.lanes * self.width  # for each turn
        self.turns = ceil_div(self.terms, self.marks * _RUN)
        self.shared_words = self.marks * (1 + self.own_rows)

    def _run(self, access: TensorAccess, table: Index, block: Index, run: Index) -> list[tuple[Index, Index, Mask]]:
        """The terms of a run, each with its row among the workgroup's and the condition that it is one of those.

        Workgroups take turns at the rows, as the most frequent ids tend to be neighbours.
        """
        indices, found = self.group.space.inputs[1], []
        for term in (run * _RUN + offset for offset in range(min(_RUN, self.terms))):
            sample, position = unflatten(term, self.summed)
            index = Evaluator(access, (), {}).value(indices, (table + sample if indices.batched else ZERO, position))
            row, owner = divmod(nearest_row(index, self.dimensions[1]), self.grid[1])
            found.append((term, row, within(term, self.terms) + within(owner - block, 1)))
        return found

    def write(self, access: TensorAccess, workgroup: Index) -> None:
        shader, memory, marks = access.shader, access.writer.shared(1, self.shared_words), self.marks
        table, block, across = unflatten(workgroup, self.grid)
        active, thread = within(shader.thread, marks), clamp_below(shader.thread, marks)
        lane, own_column = divmod(thread, self.width)
        column, values = across * self.width + own_column, self.group.space.inputs[0]

        def place(row: Index, lane: Index) -> Index:
            return (row + 1) * marks + lane * self.width + own_column

        with shader.loop(self.own_rows) as row:
            memory.store([Store(place(row, lane), f32(0), active)], Element.FLOAT32)
        with shader.loop(self.turns) as turn:
            owned = [condition(mask) for _, _, mask in self._run(access, table, block, turn * marks + thread)]
            marked = select(functools.reduce(Value.__or__, owned), u32(1), 0)
            memory.store([Store(thread, marked, active)], Element.INT32)
            shader.barrier()
            with shader.loop(min(self.width, ceil_div(self.terms, self.lanes * _RUN))) as visit:
                mark = visit * self.lanes + lane
                with shader.when(memory.load(mark, Element.INT32, active) > 0):
                    evaluator, loaded = Evaluator(access, (), {}), []
                    for term, row, mask in self._run(access, table, block, turn * marks + mark):
                        sample, position = unflatten(term, self.summed)
                        value = evaluator.padded(values, (table + sample, position, column), mask)
                        loaded.append((place(row, lane), value, mask))
                    for slot, value, mask in loaded:
                        total = memory.load(slot, Element.FLOAT32, mask) + value
                        memory.store([Store(slot, total, mask)], Element.FLOAT32)
            shader.barrier()
        with shader.loop(ceil_div(self.own_rows, self.lanes)) as turn:
            row = turn * self.lanes + lane
            at = table, row * self.grid[1] + block, column
            mask = active + within(at[1], self.dimensions[1]) + within(column, self.dimensions[2])
            first, *others = (memory.load(place(row, ZERO + i), Element.FLOAT32, mask) for i in range(self.lanes))
            point = Point(at, mask, {self.group.space: sum(others, first)})
            Epilogue(access, self.dimensions, self.group.elements(), [point]).store(self.group.stored)


def add_rows_stage(group: Group, plan: PlanTensors, loop_threads: int | None = None) -> Stage:
    """The stage of a group whose anchor is an `add_rows` node. The body of a loop fixes its `loop_threads`."""
    kernel = _AddRows(group, plan, loop_threads)
    visits = ceil_div(kernel.terms, kernel.lanes * _RUN)
    return Stage(
        f"add_rows, {kernel.own_rows} rows a workgroup, {kernel.lanes} lanes",
        kernel.threads,
        kernel.grid[0] * kernel.grid[1] * kernel.grid[2],
        (kernel.turns + visits) * plan.machine.stream.turn_latency,
        kernel.write,
        shared_words=kernel.shared_words,
        reads=list(group.loads),
        writes=list(group.members),
    )
