"""The direct kernel, for linear ops that are too small or too narrow for the GEMM kernel.

Contract: it computes a group's anchor as the sum of direct_problem.py, in float32 or int32 multiply-adds, and then the
group's other members for each output. With splits, it leaves partial sums for a second dispatch instead.

A thread keeps a box of m times a few n in registers, and takes a box of k at a time. It loads the patch of the image
that the two boxes span straight from global memory, each cell once. Threads that share outputs add in shared memory.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.accumulators import Totals
from tinynet.backends.vulkan.kernels.direct_problem import DirectAxis, DirectProblem
from tinynet.backends.vulkan.kernels.exchange import Exchange
from tinynet.backends.vulkan.kernels.group import Epilogue, Group, Partials, Point, Stage
from tinynet.backends.vulkan.kernels.powers_of_two import power_of_two_dividing
from tinynet.backends.vulkan.kernels.tensors import Layout, PlanTensors, dimensions
from tinynet.backends.vulkan.kernels.windows import narrow_cell
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.indices import (
    Coordinates,
    Index,
    Mask,
    assume_below,
    clamp_below,
    condition,
    constant,
    dot,
    unflatten,
    within,
)
from tinynet.backends.vulkan.spirv.shader import Variables
from tinynet.backends.vulkan.spirv.values import Value, f32, multiply_add, select
from tinynet.ir.tensor import Tensor
from tinynet.ops.movement import storage


class DirectTile(NamedTuple):
    """Fields are numbers, or arrays of them when the search weighs many tiles at once."""

    n: Any  # a thread's outputs: this many n, times the box m0 × m1 × m2
    m0: Any
    m1: Any
    m2: Any
    k0: Any  # the box of k in one step; k1 and k2 divide the problem's
    k1: Any
    k2: Any
    lanes_m: Any  # the threads of a workgroup
    lanes_n: Any
    lanes_k: Any
    k_first: Any  # whether neighbouring threads differ in k, not in m
    splits: Any  # the workgroups that share outputs

    @property
    def threads(self) -> Any:
        return self.lanes_m * self.lanes_n * self.lanes_k

    @property
    def outputs(self) -> Any:
        return self.n * self.m0 * self.m1 * self.m2

    def boxes_m(self, p: DirectProblem) -> tuple[Any, Any, Any]:
        return ceil_div(p.m0, self.m0), ceil_div(p.y.m, self.m1), ceil_div(p.x.m, self.m2)

    def boxes_n(self, p: DirectProblem) -> tuple[Any, Any, Any, Any]:
        return p.groups, ceil_div(p.n, self.n), p.y.phases, p.x.phases

    def boxes_k(self, p: DirectProblem) -> tuple[Any, Any, Any]:
        return ceil_div(p.k0, self.k0), p.y.k // self.k1, p.x.k // self.k2

    def counts(self, p: DirectProblem) -> tuple[Any, Any, Any]:
        """The numbers of boxes of m, of n and of k."""
        (m0, m1, m2), (groups, n, y, x), (k0, k1, k2) = self.boxes_m(p), self.boxes_n(p), self.boxes_k(p)
        return m0 * m1 * m2, groups * n * y * x, k0 * k1 * k2

    def shared_words(self) -> Any:
        """The `Exchange` of the lanes along k, if there are several. Its pitch is odd."""
        return (self.lanes_k > 1) * self.lanes_k * ((self.outputs * self.lanes_m * self.lanes_n) | 1)

    def __str__(self) -> str:
        boxes = f"outputs {self.n}×{self.m0}×{self.m1}×{self.m2}, terms {self.k0}×{self.k1}×{self.k2}"
        split = f", split-K {self.splits}" if self.splits > 1 else ""
        return f"{boxes}, lanes {self.lanes_m}×{self.lanes_n}×{self.lanes_k}{split}"


def _image_cell(axis: DirectAxis, phase: Index, m: Index, k: Index) -> tuple[Index, Index, Mask]:
    """The image's cell and the factors' tap along one axis, and the condition that the tap exists."""
    if axis.transposed:  # taps go from last to first, so that cells rise with k as they do with m
        cell, tap, exists = narrow_cell(axis.transposed, phase, k * -1 + (axis.k - 1))
        return cell + m, tap, exists
    return m * axis.per_m + k * axis.per_k - axis.offset, k, ()


class _Box(NamedTuple):
    """A thread's first output."""

    group: Index
    n: Index
    phase: Coordinates
    m: Coordinates


class _Direct:
    def __init__(self, group: Group, batch: int, problem: DirectProblem, tile: DirectTile) -> None:
        assert group.anchor is not None
        self.group, self.anchor, self.problem, self.tile = group, group.anchor, problem, tile
        self.layout, self.totals = Layout.of(dimensions(group.anchor, batch)), Totals.of_partial_sums(group.anchor)
        self.partials = Partials(self.layout, tile.splits, self.totals, group.elements()) if tile.splits > 1 else None
        self.count_m, self.count_n, self.count_k = tile.counts(problem)
        self.grid = tile.splits, ceil_div(self.count_m, tile.lanes_m), ceil_div(self.count_n, tile.lanes_n)
        self.offsets = list(itertools.product(range(tile.n), range(tile.m0), range(tile.m1), range(tile.m2)))

    def _box(self, index_m: Index, index_n: Index) -> _Box:
        """Surplus threads repeat the last box, so that their loads need no checks of their own."""
        tile = self.tile
        group, n, *phase = unflatten(clamp_below(index_n, self.count_n), tile.boxes_n(self.problem))
        m0, m1, m2 = unflatten(clamp_below(index_m, self.count_m), tile.boxes_m(self.problem))
        return _Box(group, n * tile.n, tuple(phase), (m0 * tile.m0, m1 * tile.m1, m2 * tile.m2))

    def _loader(self, access: TensorAccess, x: Tensor, packed: bool) -> Callable[[Index, Mask], Value]:
        """Loads by the problem's positions, which are row-major unless the weights are `packed`."""
        source = storage(x)
        if source in access.plan.numbers:
            return lambda position, mask: select(condition(mask), f32(access.plan.numbers[source]), 0)
        if packed or source not in access.plan.innermost:
            return functools.partial(access.load_stored, source)
        layout = Layout.of(dimensions(source, access.batch))
        return lambda position, mask: access.load(source, layout.coordinates(position), mask)

    def _add_step(self, access: TensorAccess, box: _Box, step: Index, sums: list[Value]) -> list[Value]:
        """The thread's sums after it has added the terms of one box of k."""
        p, tile = self.problem, self.tile
        image, factors = self.anchor.inputs[::-1] if p.swapped else self.anchor.inputs
        load_image, load_factor = self._loader(access, image, False), self._loader(access, factors, p.per_tap > 1)
        first_k0, first_k1, first_k2 = map(Index.__mul__, unflatten(step, tile.boxes_k(p)), (tile.k0, tile.k1, tile.k2))
        image_strides, factor_strides = (*p.image, p.x.size, 1), (*p.factor, p.x.taps * p.per_tap, p.per_tap)
        cells: dict[tuple[int, int, Index, Index, Mask], Value] = {}
        for s0, s1, s2 in itertools.product(range(tile.k0), range(tile.k1), range(tile.k2)):
            k0 = first_k0 + s0
            ys = [_image_cell(p.y, box.phase[0], box.m[1] + t, first_k1 + s1) for t in range(tile.m1)]
            xs = [_image_cell(p.x, box.phase[1], box.m[2] + t, first_k2 + s2) for t in range(tile.m2)]
            exists = within(k0, p.k0) + ys[0][2] + xs[0][2]
            start = dot((box.group, box.n, k0, ys[0][1], xs[0][1]), factor_strides)
            weights = [load_factor(start + n * p.factor[1], exists + within(box.n + n, p.n)) for n in range(tile.n)]
            for i, (n, t0, t1, t2) in enumerate(self.offsets):
                y, x = ys[t1][0], xs[t2][0]
                key = s0, t0, y, x, exists  # a missing tap must not meet a cell, which may be infinite
                if key not in cells:
                    m0 = box.m[0] + t0
                    mask = exists + within(m0, p.m0) + within(y, p.y.size) + within(x, p.x.size)
                    cells[key] = load_image(dot((box.group, m0, k0, y, x), image_strides), mask)
                sums[i] = multiply_add(cells[key], weights[n], sums[i])
        return sums

    def _output(self, box: _Box, offsets: Coordinates, mask: Mask) -> tuple[Index, Mask]:
        """The row-major position of the output at `offsets` in a box, and the condition that it exists."""
        p = self.problem
        n, m0, m1, m2 = map(Index.__add__, (box.n, *box.m), offsets)
        y, x = m1 * p.y.stride + box.phase[0], m2 * p.x.stride + box.phase[1]
        mask += within(n, p.n) + within(m0, p.m0) + within(y, p.y.out) + within(x, p.x.out)
        return dot((box.group, n, m0, y, x), (*p.out, p.x.out, 1)), mask

    def _finish(self, access: TensorAccess, split: Index, outputs: list[tuple[Index, Mask, Value]]) -> None:
        """Stores partial sums if the sum is split, and otherwise runs the epilogue."""
        if self.partials:
            self.partials.store(access, split, [(position, [value], mask) for position, mask, value in outputs])
            return
        points = [Point(self.layout.coordinates(at), mask, self.totals.results([value])) for at, mask, value in outputs]
        Epilogue(access, self.layout.dimensions, self.group.elements(), points).store(self.group.stored)

    def write(self, access: TensorAccess, workgroup: Index) -> None:
        shader, tile = access.shader, self.tile
        split, block_m, block_n = unflatten(workgroup, self.grid)
        active, thread = within(shader.thread, tile.threads), clamp_below(shader.thread, tile.threads)
        if tile.k_first:
            lane_n, lane_m, lane_k = unflatten(thread, (tile.lanes_n, tile.lanes_m, tile.lanes_k))
        else:
            lane_k, lane_n, lane_m = unflatten(thread, (tile.lanes_k, tile.lanes_n, tile.lanes_m))

        def box_of(lane_m: Index, lane_n: Index) -> tuple[_Box, Mask]:
            index_m, index_n = block_m * tile.lanes_m + lane_m, block_n * tile.lanes_n + lane_n
            return self._box(index_m, index_n), within(index_m, self.count_m) + within(index_n, self.count_n)

        box, exists = box_of(lane_m, lane_n)
        variables = Variables(shader, [self.totals.empty()[0]] * len(self.offsets))
        rounds = ceil_div(self.count_k, tile.lanes_k * tile.splits)
        with shader.loop(rounds) as turn:
            step = (split * rounds + turn) * tile.lanes_k + lane_k
            with shader.when(active + within(step, self.count_k)):
                sums = self._add_step(access, box, assume_below(step, self.count_k), variables.get())
                variables.set(sums)
        sums = variables.get()
        if tile.lanes_k == 1:
            places = [self._output(box, tuple(map(constant, offsets)), active + exists) for offsets in self.offsets]
            self._finish(access, split, [(*place, value) for place, value in zip(places, sums, strict=True)])
            return

        # The workgroup's outputs are numbered in the order in which they lie in memory, and then dealt out anew.
        sizes = tile.lanes_n, tile.n, tile.m0, tile.m1, tile.lanes_m, tile.m2
        rows = Layout.of(sizes)
        given = [
            (rows.position((lane_n, *map(constant, offsets[:3]), lane_m, constant(offsets[3]))), [value])
            for offsets, value in zip(self.offsets, sums, strict=True)
        ]
        merged = Exchange(rows.count, tile.lanes_k, 1).merge(access.writer, self.totals.merge, lane_k, given, active)
        widest = min(4, rows.count // shader.threads) if self.problem.x.stride == 1 else 1
        width = power_of_two_dividing(tile.m2, widest)
        jobs = rows.count // width
        turns = ceil_div(jobs, shader.threads)
        unroll = power_of_two_dividing(turns, 1 if access.plan.machine.software else 4 // width)
        with shader.when(within(shader.thread, jobs)), shader.loop(turns // unroll) as turn:
            outputs = []
            for job in ((turn * unroll + i) * shader.threads + shader.thread for i in range(unroll)):
                first = clamp_below(job, jobs) * width
                owner_n, n, t0, t1, owner_m, t2 = unflatten(first, sizes)
                box, exists = box_of(owner_m, owner_n)
                mask = exists + (within(job, jobs) if turns > 1 else ())
                for i in range(width):
                    outputs.append((*self._output(box, (n, t0, t1, t2 + i), mask), merged(first + i)[0]))
            self._finish(access, split, outputs)


def direct_stage(
    group: Group, plan: PlanTensors, batch: int, problem: DirectProblem, tile: DirectTile, nanoseconds: float
) -> Stage:
    direct = _Direct(group, batch, problem, tile)
    workgroups = tile.splits * direct.grid[1] * direct.grid[2]
    return Stage(
        f"direct, {tile}",
        tile.threads,
        workgroups,
        nanoseconds,
        direct.write,
        shared_words=tile.shared_words(),
        partials=direct.partials,
    )
