"""The end of the GEMM kernel: from the warps' fragments of C to the group's members and totals.

A fragment's elements have no known place in a warp's registers, so they pass through shared memory, a few strips of
fragments in each round. A thread then keeps to a few neighbouring columns of C, which makes its stores contiguous and
lets it total those channels in registers. Where it can, a warp finishes its own fragments and waits for no other, so
that the stores of one overlap the arithmetic of the next.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.accumulators import State, Totals
from tinynet.backends.vulkan.kernels.elementwise import vector_width
from tinynet.backends.vulkan.kernels.exchange import Exchange
from tinynet.backends.vulkan.kernels.fragments import Engine, Fragments
from tinynet.backends.vulkan.kernels.gemm_problem import WEIGHT_WIDE_AXIS, GemmProblem, GemmShape
from tinynet.backends.vulkan.kernels.gemm_tile import GemmTile
from tinynet.backends.vulkan.kernels.group import Epilogue, Group, Partials, Point
from tinynet.backends.vulkan.kernels.powers_of_two import power_of_two_dividing
from tinynet.backends.vulkan.kernels.tensors import CHANNEL_AXIS, Layout, PlanTensors, dimensions
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import (
    NEVER,
    ZERO,
    Coordinates,
    Index,
    Mask,
    clamp_below,
    constant,
    unflatten,
    within,
)
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS, SharedMemory
from tinynet.backends.vulkan.spirv.shader import Shader, Variables
from tinynet.ops.products import matrix_product

_UNROLLED_OUTPUTS = 32  # of a thread, so that the loads of several rows are in flight together


class Block(NamedTuple):
    """One workgroup's part of the problem. `m` and `n` count tiles. Neighbours share pixels, and so cache lines."""

    split: Index
    m: Index
    group: Index
    phase: Index
    n: Index


class TileSums(NamedTuple):
    """A workgroup's tile of C, as fragments in the registers of its warps."""

    fragments: Fragments
    block: Block
    warp: Coordinates  # along K, M and N
    variables: Sequence[Variables]  # of each fragment

    def spill(self, shape: GemmShape, engine: Engine, tile: GemmTile, strips: int, round_: int) -> None:
        """Stores so many rows of each warp's fragments in shared memory, in the order of the warps along K and M."""
        (_, m, n, _), (along_k, down, across), pitch = engine.shape, self.warp, tile.sums_pitch(shape)
        per_tap, count = tile.n // tile.warps_n // n, tile.fragments(shape, engine)[1]
        for strip in range(strips):
            row = ((along_k * tile.warps_m + down) * strips + strip) * m
            for j in range(count):
                column = across * (per_tap * n) + j // per_tap * tile.n + j % per_tap * n
                fragment = self.variables[(round_ * strips + strip) * count + j]
                self.fragments.store(fragment.get(), row * pitch + column, pitch)


class _Share(NamedTuple):
    """A thread's outputs in a round: one vector of columns, in every `step`th of `rows` rows from `first_row` on."""

    vector: Index
    lane: Index  # among all the threads that share its columns
    first_row: Index
    rows: int
    own_row: Index
    step: int
    in_warp: bool  # whether its own warp has computed them


class GemmEpilogue:
    def __init__(
        self,
        group: Group,
        plan: PlanTensors,
        shape: GemmShape,
        problem: GemmProblem,
        engine: Engine,
        tile: GemmTile,
        batch: int,
        unrolled_words: int = 0,
    ) -> None:
        """With `unrolled_words`, it may use that much shared memory, and has no loops. See `unrolled`."""
        self.plan, self.batch, self.is_unrolled = plan, batch, unrolled_words > 0
        self.group, self.anchor, self.shape = group, group.space, shape
        self.problem, self.engine, self.tile = problem, engine, tile
        self.dimensions = dimensions(self.anchor, batch)
        self.threads, self.n = tile.warps * engine.warp, tile.sums_n(shape)
        self.fragments_m = tile.fragments(shape, engine)[0]
        room, strip = unrolled_words or tile.staging_words(shape, engine), tile.strip_words(shape, engine)
        self.strips = max(  # the rows of each warp's fragments that one round takes
            n for n in range(1, self.fragments_m + 1) if self.fragments_m % n == 0 and (n == 1 or n * strip <= room)
        )
        self.rows = tile.warps_m * self.strips * engine.shape.m  # of one round

        n_axis = WEIGHT_WIDE_AXIS if shape.gradient else CHANNEL_AXIS
        if self.anchor.op is matrix_product:
            n_axis = len(self.anchor.shape)
        self.n_contiguous = math.prod(self.anchor.shape[n_axis:]) == 1 or group.innermost == n_axis or tile.splits > 1
        self.totals, self.sums = group.totals(), Totals.of_partial_sums(self.anchor)
        self.width = VECTOR_WORDS if tile.splits > 1 else vector_width(group, plan)
        if self._exchange().words > plan.machine.shared_words:
            self.width = VECTOR_WORDS
        if self.is_unrolled:
            self.width = engine.chunk
        self.unroll = 1 if plan.machine.software else _UNROLLED_OUTPUTS // self.width // (1 if self.n_contiguous else 4)
        self.shared_words = max(self.strips * strip, self._exchange().words)
        self.partials: Partials | None = None
        if tile.splits > 1:
            self.partials = Partials(Layout.of(self.dimensions, n_axis), tile.splits, self.sums, group.elements())
        elif group.axes:
            parts = tile.blocks(shape)[0] * problem.phase_count
            self.partials = Partials(group.rows(batch), parts, self.totals, group.row_members())

    def unrolled(self, shared_words: int) -> "GemmEpilogue":
        """The same epilogue in a form that leaves a thread with all its outputs, in vectors that a GEMM can stage."""
        parts = self.group, self.plan, self.shape, self.problem, self.engine, self.tile
        return GemmEpilogue(*parts, self.batch, shared_words)

    def _repeat(self, shader: Shader, count: int, body: Callable[[Index], None]) -> None:
        if self.is_unrolled:
            for turn in range(count):
                body(constant(turn))
        else:
            with shader.loop(count) as counter:
                body(counter)

    @property
    def lanes(self) -> int:
        """The threads that share columns."""
        return int(self.threads // (self.n // self.width))

    def _exchange(self) -> Exchange:
        return Exchange(self.n, self.lanes, len(self.totals.types), self.engine.vector_words)

    def _point(self, memory: SharedMemory, block: Block, round_: Index, row: Index, column: Index, mask: Mask) -> Point:
        """The output that lies at a row and column of shared memory in this round."""
        problem, shape, tile, fragment_m = self.problem, self.shape, self.tile, self.engine.shape.m
        element = Element.INT32 if self.engine.shape.element is Element.INT8 else Element.FLOAT32
        pitch = tile.sums_pitch(shape)
        parts = [memory.load((row + warp * self.rows) * pitch + column, element) for warp in range(tile.warps_k)]
        total = sum(parts[1:], parts[0])
        warp, strip, in_fragment = unflatten(row, (tile.warps_m, self.strips, fragment_m))
        fragment = warp * self.fragments_m + round_ * self.strips + strip
        if shape.gradient:
            tap, term = divmod(column, tile.n)
            channel, term = block.m * tile.m + fragment * fragment_m + in_fragment, block.n * tile.n + term
            at, _ = problem.weight_at(block.group, ZERO, channel, tap, term)
            mask += within(channel, shape.channels) + within(term, shape.terms)
        else:
            down, across = unflatten(block.m, tile.pixel_blocks(shape))
            lower, further = divmod(fragment, tile.columns)
            line = down * tile.lines(shape) + lower * fragment_m + in_fragment
            at, exists = problem.output_at(
                block.group, block.phase, line, across * tile.columns + further, block.n * tile.n + column
            )
            mask += exists
        return Point(at, mask, {self.anchor: total} if tile.splits > 1 else self.sums.results([total]))

    def _share(self, shader: Shader, warp: Coordinates) -> _Share:
        tile, engine, vectors = self.tile, self.engine, self.n // self.width
        if not self.n_contiguous:
            vector, lane = divmod(shader.thread, self.lanes)
            return _Share(vector, lane, ZERO, self.rows, lane, self.lanes, in_warp=False)
        across, rows = vectors // tile.warps_n, self.rows // tile.warps_m
        if engine.on_matrix_units and tile.warps_k == 1 and not self.shape.gradient and engine.warp % across == 0:
            (row, vector), step = divmod(shader.subgroup_lane(engine.warp), across), engine.warp // across
            return _Share(
                warp[2] * across + vector, warp[1] * step + row, warp[1] * rows, rows, row, step, in_warp=True
            )
        lane, vector = divmod(shader.thread, vectors)
        return _Share(vector, lane, ZERO, self.rows, lane, self.lanes, in_warp=False)

    def _start_totals(
        self, access: TensorAccess, block: Block, columns: Sequence[Index], states: Sequence[Variables]
    ) -> None:
        """From the tile's first row, which the first round has left in shared memory."""
        memory = access.writer.shared(self.engine.vector_words, self.shared_words)
        points = [self._point(memory, block, ZERO, ZERO, column, ()) for column in columns]
        epilogue = Epilogue(access, self.dimensions, self.group.elements(), points)
        for point, variables in enumerate(states):
            variables.set(epilogue.start(self.totals, point))

    def write(self, access: TensorAccess, sums: TileSums) -> list[tuple[Point, Mask]]:
        """Writes the epilogue, which must not begin while any thread still reads shared memory.

        If it is unrolled, the result is the thread's points, each with the condition that it is the thread's own.
        """
        block = sums.block
        shader, totals, vectors = access.shader, self.totals, self.n // self.width
        memory = access.writer.shared(self.engine.vector_words, self.shared_words)
        share = self._share(shader, sums.warp)
        active = within(share.lane, self.lanes) + within(share.vector, vectors)
        first = clamp_below(share.vector, vectors) * self.width
        columns = [first + i for i in range(self.width)]
        states = [Variables(shader, totals.empty()) for _ in columns]
        rounds, turns = self.fragments_m // self.strips, ceil_div(share.rows, share.step)
        unroll = turns if self.is_unrolled else power_of_two_dividing(turns, self.unroll)
        own: list[tuple[Point, Mask]] = []

        def finish_rows(round_: Index, turn: Index) -> None:
            points = []
            for job in ((turn * unroll + i) * share.step + share.own_row for i in range(unroll)):
                row, mask = clamp_below(job, share.rows) + share.first_row, active + within(job, share.rows)
                if not self.n_contiguous and self.tile.columns > 1:  # neighbours take neighbouring columns
                    in_fragment, fragment = divmod(row, self.rows // self.engine.shape.m)
                    row = fragment * self.engine.shape.m + in_fragment
                points += [(self._point(memory, block, round_, row, column, mask), mask) for column in columns]
            self._finish(access, block, [point for point, _ in points], states)
            own.extend(points)

        def finish_round(round_: Index) -> None:
            for number in range(rounds):  # registers cannot be indexed by a variable
                if NEVER not in (is_due := within(round_ - number, 1)):
                    with shader.when(is_due):
                        sums.spill(self.shape, self.engine, self.tile, self.strips, number)
            shader.barrier(subgroup=share.in_warp)
            if totals.needs_first:
                with shader.when(within(round_, 1)):
                    if share.in_warp:
                        shader.barrier()
                    self._start_totals(access, block, columns, states)
                    if share.in_warp:
                        shader.barrier()
            with shader.loop(turns // unroll) as turn:
                finish_rows(round_, turn)
            if rounds > 1:
                shader.barrier(subgroup=share.in_warp)

        self._repeat(shader, rounds, finish_round)
        if totals.types:
            if rounds == 1 or share.in_warp:
                shader.barrier()
            finished = [(column, state.get()) for column, state in zip(columns, states, strict=True)]
            self._store_totals(access, block, share.lane, finished, active)
        return own

    def _finish(self, access: TensorAccess, block: Block, points: list[Point], states: Sequence[Variables]) -> None:
        """Computes and stores the members at these points, and adds them to the totals of their columns."""
        if self.partials and self.tile.splits > 1:
            items = [(self.partials.rows.position(at), [known[self.anchor]], mask) for at, mask, known in points]
            self.partials.store(access, block.split, items)
            return
        epilogue = Epilogue(access, self.dimensions, self.group.elements(), points)
        for column, variables in enumerate(states):
            state: State = variables.get()
            for point in range(column, len(points), len(states)):
                state = epilogue.add_to(self.totals, point, state)
            variables.set(state)
        epilogue.store(self.group.stored)

    def _store_totals(
        self, access: TensorAccess, block: Block, lane: Index, states: Sequence[tuple[Index, State]], active: Mask
    ) -> None:
        """Merges the threads' totals of each column, and leaves them as the workgroup's `Partials`."""
        assert self.partials is not None
        shader, width, channels = access.shader, self.engine.vector_words, self.shape.channels
        merged = self._exchange().merge(access.writer, self.totals.merge, lane, states, active)
        with shader.loop(ceil_div(self.n // width, self.threads)) as turn:
            job = turn * self.threads + shader.thread
            with shader.when(within(job, self.n // width)):
                items, first = [], clamp_below(job, self.n // width) * width
                for column in (first + i for i in range(width)):
                    channel = block.n * self.n + column
                    items.append(
                        (block.group * channels + channel, self.totals.close(merged(column)), within(channel, channels))
                    )
                self.partials.store(access, block.m * self.problem.phase_count + block.phase, items)
