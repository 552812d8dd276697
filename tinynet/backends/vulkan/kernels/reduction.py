"""The kernels that reduce rows.

Contract of `reduction_stage`: for each row of a group, it makes the group's passes over the row's columns. A pass
computes that pass's members for each element, merges the totals, and computes the members that follow for the row.
If the group is split, several workgroups share a row and leave `Partials`.

Contract of `finishing_stage`: it merges the `Partials` of a reduction or of a split linear op, and computes the members
that wait for them. All sums have an order that only the tile decides.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.accumulators import State, Totals
from tinynet.backends.vulkan.kernels.elementwise import (
    THREADS,
    elements_per_thread,
    streaming_nanoseconds,
    vector_width,
)
from tinynet.backends.vulkan.kernels.exchange import Exchange
from tinynet.backends.vulkan.kernels.group import Epilogue, Group, Partials, Point, Stage
from tinynet.backends.vulkan.kernels.powers_of_two import next_power_of_two, power_of_two_dividing
from tinynet.backends.vulkan.kernels.tensors import Layout, PlanTensors
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.machine import WARP, Machine
from tinynet.backends.vulkan.spirv.indices import ZERO, Index, Mask, clamp_below, within
from tinynet.backends.vulkan.spirv.shader import Shader, Variables
from tinynet.backends.vulkan.spirv.values import Value
from tinynet.ir.tensor import Tensor

MAX_TURNS = 2**13  # of one thread's loop: it bounds rounding errors, and keeps four passes within `MESA_TURNS`
SECTOR_WORDS = 8  # the least that the memory system moves

_SPLIT_THREADS = 256
_SPLIT_WORKGROUPS = 4  # on each multiprocessor
_LEAST_SPLIT_TURNS = 2  # of each workgroup that shares a row
_LEAST_SIDE_TURNS = 8  # the same for a sum that runs beside other work, and should not crowd it
_UNROLLED_VALUES = 16  # of a thread in one turn, so that several loads are in flight
_MERGED_AT_ONCE = 8  # the partial results that a thread loads in one turn


class ReductionTile(NamedTuple):
    """A thread takes `row_width` rows and, in each turn, `unroll` runs of `column_width` columns."""

    rows: int
    columns: int
    rows_contiguous: bool  # whether neighbouring threads differ in their row, not in their column
    row_width: int
    column_width: int
    row_threads: int
    lanes: int  # the threads of a workgroup that share a row
    unroll: int
    splits: int  # the workgroups that share a row

    @property
    def threads(self) -> int:
        return self.row_threads * self.lanes

    @property
    def block_rows(self) -> int:
        return self.row_threads * self.row_width

    @property
    def workgroups(self) -> int:
        return ceil_div(self.rows, self.block_rows) * self.splits

    @property
    def turns(self) -> int:
        return ceil_div(self.columns, self.splits * self.lanes * self.unroll * self.column_width)

    def exchange(self, components: int) -> Exchange:
        return Exchange(self.block_rows, self.lanes, components)

    def __str__(self) -> str:
        return f"rows {self.row_threads}×{self.row_width}, columns {self.splits}×{self.lanes}×{self.column_width}"


def _fit_tile(
    tile: ReductionTile, machine: Machine, components: int, split_turns: int, threads: int | None
) -> ReductionTile:
    """Sets the threads and splits of a tile whose vector widths are chosen.

    If workgroups may share a row, `split_turns` is the least number of turns for each, and otherwise zero.
    """
    split = split_turns > 0
    vectors, runs = ceil_div(tile.rows, tile.row_width), ceil_div(tile.columns, tile.column_width)
    sector = min(ceil_div(SECTOR_WORDS, tile.row_width), next_power_of_two(vectors)) if tile.rows_contiguous else 1
    most = threads or min(machine.max_threads, _SPLIT_THREADS if split else 1024)
    if threads:
        lanes = max(threads // next_power_of_two(vectors), 1)
    elif split:
        lanes = most // min(next_power_of_two(vectors), WARP) if tile.rows_contiguous else most
    else:  # as many as keep the device busy, and enough for loads to fill cache lines
        busy = ceil_div(machine.units * machine.unit_threads // 2, vectors)
        lanes = next_power_of_two(max(busy, 1 if tile.rows_contiguous else WARP, ceil_div(runs, MAX_TURNS)))
    lanes = min(lanes, most // sector, next_power_of_two(runs))
    while True:
        row_threads = most // lanes if threads or split else max(sector, THREADS // lanes)
        tile = tile._replace(lanes=lanes, row_threads=min(row_threads, vectors) if split else row_threads)
        if lanes == 1 or tile.exchange(components).words <= machine.shared_words:
            break
        if tile.row_width > 1:
            return _fit_tile(tile._replace(row_width=tile.row_width // 2), machine, components, split_turns, threads)
        lanes //= 2
    if split:
        wanted = ceil_div(machine.units * _SPLIT_WORKGROUPS, ceil_div(vectors, tile.row_threads))
        splits = max(min(wanted, runs // (lanes * split_turns)), ceil_div(runs, lanes * MAX_TURNS))
        tile = tile._replace(splits=splits)
    return tile


def _unrolled(tile: ReductionTile, most: int) -> ReductionTile:
    """The tile with up to `most` turns written out in each turn of its loop."""
    unroll = min(tile.turns, most)
    if most < tile.turns <= 4 * most:  # so short a loop would waste much on a last turn that is partly empty
        unroll = power_of_two_dividing(tile.turns, most)
    tile = tile._replace(unroll=unroll)
    per_split = tile.turns * tile.unroll * tile.lanes * tile.column_width
    return tile._replace(splits=ceil_div(tile.columns, per_split))  # so that none is empty


class _Position(NamedTuple):
    """Where a thread stands in a tile."""

    first_row: Index  # of its workgroup
    slot: Index  # of its first row among those of the workgroup
    lane: Index
    split: Index

    @classmethod
    def of(cls, tile: ReductionTile, shader: Shader, workgroup: Index) -> "_Position":
        if tile.rows_contiguous:
            lane, row_thread = divmod(shader.thread, tile.row_threads)
        else:
            row_thread, lane = divmod(shader.thread, tile.lanes)
        split, block = divmod(workgroup, ceil_div(tile.rows, tile.block_rows))
        return cls(block * tile.block_rows, row_thread * tile.row_width, lane, split)

    def rows(self, tile: ReductionTile) -> list[Index]:
        return [self.first_row + self.slot + i for i in range(tile.row_width)]

    def columns(self, tile: ReductionTile, turn: Index) -> list[Index]:
        first = ((self.split * tile.turns + turn) * (tile.unroll * tile.lanes) + self.lane) * tile.column_width
        return [
            first + run * tile.lanes * tile.column_width + i
            for run in range(tile.unroll)
            for i in range(tile.column_width)
        ]


def _sweep(
    shader: Shader, tile: ReductionTile, states: list[State], step: Callable[[Index, list[State]], list[State]]
) -> list[State]:
    """The states of a thread's rows after all its turns."""
    if tile.turns == 1:
        return step(ZERO, states)
    variables = [Variables(shader, state) for state in states]
    with shader.loop(tile.turns) as turn:
        for row, state in zip(variables, step(turn, [row.get() for row in variables]), strict=True):
            row.set(state)
    return [row.get() for row in variables]


def _merged_rows(
    access: TensorAccess,
    tile: ReductionTile,
    merge: Callable[[State, State], State],
    where: _Position,
    states: list[State],
    *,
    to_all: bool,
) -> list[tuple[Index, State, Mask]]:
    """The workgroup's merged rows, each with the condition that this thread is the one to store it.

    With `to_all` every thread gets its own rows back, for another pass. Otherwise the rows are dealt out anew.
    """
    shader = access.shader
    if tile.lanes == 1 or not states[0]:
        owner = within(where.lane, 1)
        return [
            (row, state, owner + within(row, tile.rows)) for row, state in zip(where.rows(tile), states, strict=True)
        ]
    given = [(where.slot + i, state) for i, state in enumerate(states)]
    merged = tile.exchange(len(states[0])).merge(access.writer, merge, where.lane, given)
    if to_all:
        slots = [(slot, within(where.lane, 1)) for slot, _ in given]
    else:
        jobs = [shader.thread + start for start in range(0, tile.block_rows, tile.threads)]
        slots = [(clamp_below(job, tile.block_rows), within(job, tile.block_rows)) for job in jobs]
    return [
        (where.first_row + slot, merged(slot), mask + within(where.first_row + slot, tile.rows)) for slot, mask in slots
    ]


class _Reduction:
    def __init__(self, group: Group, plan: PlanTensors, batch: int, chain_threads: int | None) -> None:
        self.group, self.layout, self.rows = group, group.layout(batch), group.rows(batch)
        self.columns = self.layout.only(group.axes or ())
        self.components = max(len(group.totals(number).types) for number in range(group.passes))
        self.units = 1 if chain_threads else plan.machine.units
        rows_contiguous = self.layout.innermost not in (group.axes or ()) and self.rows.count > 1
        budget = elements_per_thread(group, plan, self.layout.count, self.units)
        widest = min(vector_width(group, plan), budget)
        if rows_contiguous:
            spread_out = group.split or self.layout.count >= 4 * self.units * plan.machine.unit_threads
            row_width = power_of_two_dividing(self._run(self.rows), widest if spread_out else 1)
            column_width = power_of_two_dividing(self._run(self.columns), budget // row_width if group.terms > 1 else 1)
        else:
            row_width, column_width = 1, power_of_two_dividing(self._run(self.columns), widest)
        sizes = self.rows.count, self.columns.count
        tile = ReductionTile(*sizes, rows_contiguous, row_width, min(column_width, widest), 1, 1, 1, 1)
        least_turns = _LEAST_SPLIT_TURNS if group.awaited else _LEAST_SIDE_TURNS
        split_turns = least_turns if group.split else 0
        tile = _fit_tile(tile, plan.machine, self.components, split_turns, chain_threads)
        most = 1 if plan.machine.software or group.terms > 1 else min(_UNROLLED_VALUES // tile.row_width, 4)
        self.tile = _unrolled(tile, most)
        self.partials = (
            Partials(self.rows, self.tile.splits, group.totals(), group.row_members()) if group.split else None
        )

    def _run(self, part: Layout) -> int:
        """How many of the rows or of the columns lie side by side before the other kind comes between them."""
        run = 1
        for axis in reversed(self.layout.order):
            if run > 1 and part.dimensions[axis] < self.layout.dimensions[axis]:
                break
            run *= part.dimensions[axis]
        return part.dimensions[part.innermost] if self.group.innermost is not None else run

    def _points(self, rows: Sequence[Index], column: Index, known: Sequence[dict[Tensor, Value]]) -> list[Point]:
        column_at, mask = self.columns.coordinates(column), within(column, self.tile.columns)
        return [
            Point(
                tuple(map(Index.__add__, self.rows.coordinates(row), column_at)),
                mask + within(row, self.tile.rows),
                values,
            )
            for row, values in zip(rows, known, strict=True)
        ]

    def _pass(
        self,
        access: TensorAccess,
        where: _Position,
        number: int,
        row_known: list[dict[Tensor, Value]],
        element_known: defaultdict[tuple[int, int], dict[Tensor, Value]],
    ) -> list[State]:
        """With one turn, members stay in registers for later passes. With more, the thread stores and reloads them."""
        group, tile, space, rows = self.group, self.tile, self.layout.dimensions, where.rows(self.tile)
        totals, members = group.totals(number), group.elements(number)
        stored = group.stored if number + 1 == group.passes or tile.turns == 1 else group.members

        def step(turn: Index, states: list[State]) -> list[State]:
            points: list[Point] = []
            for j, column in enumerate(where.columns(tile, turn)):
                known = [element_known[i, j] if tile.turns == 1 else {} for i in range(tile.row_width)]
                for values, of_row in zip(known, row_known, strict=True):
                    values.update(of_row)
                points += self._points(rows, column, known)
            epilogue = Epilogue(access, space, members, points)
            for point in range(len(points)):
                states[point % tile.row_width] = epilogue.add_to(totals, point, states[point % tile.row_width])
            epilogue.store(stored)
            return states

        states = [totals.empty()] * tile.row_width
        if totals.needs_first:
            first = where._replace(lane=ZERO).columns(tile, ZERO)[0]
            # Members of earlier passes are computed again, as the thread that stores them may be another.
            so_far = [x for earlier in range(number + 1) for x in group.elements(earlier)]
            epilogue = Epilogue(access, space, so_far, self._points(rows, first, [dict(each) for each in row_known]))
            states = [epilogue.start(totals, i) for i in range(tile.row_width)]
        return _sweep(access.shader, tile, states, step)

    def write(self, access: TensorAccess, workgroup: Index) -> None:
        group, tile, shader = self.group, self.tile, access.shader
        where = _Position.of(tile, shader, workgroup)
        row_known: list[dict[Tensor, Value]] = [{} for _ in range(tile.row_width)]
        element_known = defaultdict[tuple[int, int], dict[Tensor, Value]](dict)
        for number in range(group.passes):
            totals, states = group.totals(number), self._pass(access, where, number, row_known, element_known)
            if not group.row_members(number):
                continue
            if number and tile.lanes > 1:
                shader.barrier()
            merged = _merged_rows(access, tile, totals.merge, where, states, to_all=group.passes > 1)
            merged = [(row, totals.close(state), mask) for row, state, mask in merged]
            if self.partials:
                self.partials.store(access, where.split, merged)
            else:
                known = row_known if group.passes > 1 else [{} for _ in merged]
                _finish_rows(access, group, self.rows, totals, group.row_members(number), merged, known)


def _finish_rows(
    access: TensorAccess,
    group: Group,
    rows: Layout,
    totals: Totals,
    members: Sequence[Tensor],
    merged: Sequence[tuple[Index, State, Mask]],
    known: Sequence[dict[Tensor, Value]],
) -> None:
    """Computes and stores the `members` of each merged row, and adds their values to that row's `known`."""
    points = []
    for (row, state, mask), values in zip(merged, known, strict=True):
        values.update(totals.results(state))
        points.append(Point(rows.coordinates(row), mask, values))
    Epilogue(access, rows.dimensions, members, points).store(group.stored)


def reduction_stage(group: Group, plan: PlanTensors, batch: int, chain_threads: int | None = None) -> Stage:
    reduction = _Reduction(group, plan, batch, chain_threads)
    tile = reduction.tile
    turns = (tile.turns + 1) * group.passes * (tile.workgroups if chain_threads else 1)
    time = streaming_nanoseconds(group, plan, batch, reduction.units, turns)
    words = tile.exchange(reduction.components).words if tile.lanes > 1 else 0
    label = f"reduction of {group.passes} pass{'es' * (group.passes > 1)}, {tile}"
    reloaded = [x for number in range(group.passes - 1) for x in group.elements(number)] if tile.turns > 1 else []
    return Stage(
        label,
        tile.threads,
        tile.workgroups,
        time,
        reduction.write,
        shared_words=words,
        partials=reduction.partials,
        coherent=reloaded,
    )


def finishing_stage(group: Group, partials: Partials, machine: Machine) -> Stage:
    rows, totals = partials.rows, partials.totals
    plenty = rows.count * partials.parts >= machine.units * machine.unit_threads
    row_width = power_of_two_dividing(rows.count, 4 if plenty and not partials.by_row else 1)
    tile = ReductionTile(rows.count, partials.parts, not partials.by_row, row_width, 1, 1, 1, 1, 1)
    unroll = 1 if machine.software else _MERGED_AT_ONCE
    # Only the lanes are fitted to fewer columns, so that each thread has several loads in flight.
    per_lane = ceil_div(unroll, len(totals.types))
    tile = _fit_tile(tile._replace(columns=ceil_div(partials.parts, per_lane)), machine, len(totals.types), 0, None)
    tile = _unrolled(tile._replace(columns=partials.parts), unroll)

    def write(access: TensorAccess, workgroup: Index) -> None:
        where = _Position.of(tile, access.shader, workgroup)

        def step(turn: Index, states: list[State]) -> list[State]:
            for part in where.columns(tile, turn):
                for i, row in enumerate(where.rows(tile)):
                    state = partials.load(access, row, part, within(row, tile.rows) + within(part, tile.columns))
                    states[i] = totals.merge_closed(states[i], state)
            return states

        states = _sweep(access.shader, tile, [totals.empty()] * tile.row_width, step)
        merged = _merged_rows(access, tile, totals.merge_closed, where, states, to_all=False)
        if any(member in access.plan.homes for member in partials.members):
            allowed = access.no_check_failed()
            merged = [(row, state, mask + allowed) for row, state, mask in merged]
        _finish_rows(access, group, rows, totals, partials.members, merged, [{} for _ in merged])

    time = (tile.turns + 1) * machine.stream.turn_latency + partials.words * machine.stream.partial_sum
    words = tile.exchange(len(totals.types)).words if tile.lanes > 1 else 0
    label = f"merge of {partials.parts} parts, {tile}"
    return Stage(label, tile.threads, tile.workgroups, time, write, shared_words=words, mergeable=True)
