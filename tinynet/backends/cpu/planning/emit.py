"""Putting a program's kernels into the stages of one plan."""

from collections import Counter

from tinynet._cpu import lib
from tinynet.backends.cpu.conv.forward import add_linear
from tinynet.backends.cpu.conv.weight_gradient import add_weight_gradient
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS, add_moments
from tinynet.backends.cpu.kernels.copy import add_move, add_random, quantize, transfer
from tinynet.backends.cpu.kernels.elementwise import add_loop, combine
from tinynet.backends.cpu.kernels.pooling import FORMS, add_window
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.plan_builder import FIRST_ARRAY, SETUP, Partition, Plan, PlanBuilder
from tinynet.backends.cpu.planning.analysis import LINEAR, Planner, is_batched
from tinynet.backends.cpu.planning.int8_packing import pack_words
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import weight_gradient
from tinynet.ops.modes import hashed
from tinynet.ops.movement import MOVES, storage
from tinynet.ops.reductions import batch_size
from tinynet.passes.fusion import FusedKernel, Kernel, reads, writes


class _Assembly:
    def __init__(self, planner: Planner, shape: Partition, blocks: int) -> None:
        program = planner.program
        self.planner, self.builder = planner, PlanBuilder(planner.isa, shape, blocks)
        self.layout = Layout(self.builder, program.nodes, planner.schedule.homes)
        self.unchecked = {storage(x) for x in program.checked}
        self.unfed = {x: FIRST_ARRAY + position for position, x in enumerate(program.inputs)}
        self.ready: dict[Tensor, int] = {}  # the first stage that can read a tensor
        self.made: dict[Tensor, int] = {}  # the stage in which it was last computed
        self.readers = Counter(
            storage(x) for kernel in planner.schedule.compute for x in reads(kernel)
        )  # still to come
        self.readers.update(map(storage, [*program.outputs, *planner.moments]))  # the latter, by loops that repeat

    def add(self, kernel: Kernel) -> None:
        """To the present stage."""
        planner, layout, builder = self.planner, self.layout, self.builder
        if isinstance(kernel, FusedKernel):
            add_loop(layout, kernel, planner.codes[kernel], self.unchecked)
        elif kernel.op in LINEAR:
            way = planner.way(kernel, builder.lanes)
            add_linear(layout, kernel, planner.connections[kernel], way, planner.has_static_weights(kernel))
        elif kernel.op is weight_gradient:
            add_weight_gradient(layout, kernel, planner.connections[kernel], self.unchecked)
        elif kernel.op in FORMS:
            add_window(layout, kernel, planner.connections[kernel])
        elif kernel.op in MOVES:
            add_move(layout, kernel)
        elif kernel.op is pack_words:
            quantize(builder, layout.planes(kernel.inputs[0]), layout.planes(kernel), **kernel.attrs)
        elif kernel.op in MOMENTS:
            pair = planner.moments[kernel.inputs[0]]
            if kernel is pair[0]:
                add_moments(layout, kernel.inputs[0], pair)
        elif kernel.op is hashed:
            add_random(layout, kernel)
        elif kernel.op is batch_size:
            builder.call(lib.KERNEL_COUNT, "Ref", builder.ref(layout.place(kernel), writes=True), 1)
        else:
            raise RuntimeError(f"the CPU back end has no kernel for {kernel.op.name}")

    def enter(self, sources: list[Tensor], batched: bool) -> None:
        """Go to the first stage that has `sources`. Inputs are fed late, to be in cache when they are read."""
        stage = max((self.ready.get(x, 0) for x in sources), default=0)
        stage = self.builder.stage = stage + (stage % 2 != batched)
        for x in sources:
            if x in self.planner.repeatable and self.made[x] != stage:
                del self.layout.places[x]
                self.add(self.planner.repeatable[x])
                self.made[x] = stage
            if x in self.unfed:
                if x in self.planner.dense_inputs:
                    self.builder.make_private(self.layout.place(x))
                transfer(self.layout, x, self.unfed.pop(x), feeds=True, check=x in self.unchecked)
                self.ready[x] = stage
                self.unchecked.discard(x)

    def _work_in_place(self, loop: FusedKernel) -> None:
        """Let results take the memory of inputs that nothing else will read, which halves what the cache must hold."""
        owners = Counter(map(storage, loop.loads))
        free = {x for x in loop.loads if not self.readers[storage(x)] and owners[storage(x)] == 1}
        for y, loads in self.planner.codes[loop].overwrites.items():
            # The youngest is likeliest to be in this core's cache, and in no other's.
            candidates = sorted(loads, key=lambda x: self.layout.place(x).buffer.uses[:1], reverse=True)
            free.discard(next((x for x in candidates if x in free and self.layout.overwrite(x, y)), None))

    def add_early(self, kernel: Kernel) -> None:
        """To the first stage that it can be in."""
        sources = [storage(x) for x in reads(kernel)]
        self.enter(sources, is_batched(kernel))
        self.readers.subtract(sources)
        if isinstance(kernel, FusedKernel) and kernel.batched:
            self._work_in_place(kernel)
        self.add(kernel)
        stage = self.builder.stage
        for y in writes(kernel):
            self.made[y], self.ready[y] = stage, stage + (stage % 2 != y.batched)


def assemble(planner: Planner, shape: Partition, blocks: int) -> Plan:
    """The plan for batches of up to `blocks` blocks; with 0, for any number of independent ones."""
    program, schedule, assembly = planner.program, planner.schedule, _Assembly(planner, shape, blocks)
    builder, layout = assembly.builder, assembly.layout
    builder.stage = SETUP
    for kernel in schedule.setup:
        assembly.add(kernel)
    for kernel in schedule.compute:
        assembly.add_early(kernel)
    for array, y in enumerate(program.outputs, FIRST_ARRAY + len(program.inputs)):
        assembly.enter([storage(y)], y.batched)
        transfer(layout, y, array, feeds=False)
    for x in map(storage, program.checked):
        if x in assembly.unchecked:
            assembly.enter([x], x.batched)
            if not x.batched:
                combine(builder, layout.place(x), x.size, 0, check=True, stage=builder.stage)
    builder.stage = commit_stage = (max(assembly.ready.values(), default=0) // 2 + 2) * 2
    for kernel in schedule.commit:
        assembly.add(kernel)
    return builder.finish(commit_stage)
