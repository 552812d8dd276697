"""From a program to plans: its kernels once, and then a plan for each way of dividing a batch."""

from collections import Counter

from tinynet._cpu import lib
from tinynet.backends.cpu import linear, weight_gradient
from tinynet.backends.cpu.builder import FIRST_ARRAY, SETUP, Builder, Plan, Shape
from tinynet.backends.cpu.connection import Connection
from tinynet.backends.cpu.expressions import compile_loop
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.loops import add_loop, combine, loop_cycles
from tinynet.backends.cpu.moments import MOMENTS, add_moments
from tinynet.backends.cpu.moves import add_move, add_random, copy_cycles, quantize, transfer
from tinynet.backends.cpu.passes import prepare
from tinynet.backends.cpu.windows import FORMS, add_window
from tinynet.backends.cpu.words import Words, pack_words
from tinynet.graph import convolution
from tinynet.graph.fusion import Kernel, Loop, reads, storage, writes
from tinynet.graph.modes import hashed
from tinynet.graph.movement import MOVES
from tinynet.graph.pooling import window_place
from tinynet.graph.program import Program
from tinynet.graph.reductions import batch_size
from tinynet.graph.schedule import schedule
from tinynet.graph.tensor import Tensor

_LINEAR = (convolution.gather, convolution.scatter)


def is_batched(kernel: Kernel) -> bool:
    return kernel.batched or any(x.batched for x in reads(kernel))


class Planner:
    def __init__(self, program: Program, isa: Isa) -> None:
        self.isa = isa
        self.words = Words(isa)
        self.program = prepare(program, self.words)
        self.schedule = schedule(self.program)
        kernels = [*self.schedule.setup, *self.schedule.compute, *self.schedule.commit]
        self.codes = {k: compile_loop(k, self.schedule.homes) for k in kernels if isinstance(k, Loop)}
        self.connections = {
            k: Connection(k.attrs["geometry"], k.op in (convolution.scatter, window_place))
            for k in kernels
            if isinstance(k, Tensor) and "geometry" in k.attrs
        }
        self._moments: dict[Tensor, list[Tensor]] = {}
        for kernel in kernels:
            if isinstance(kernel, Tensor) and kernel.op in MOMENTS:
                self._moments.setdefault(kernel.inputs[0], []).append(kernel)
        self._repeatable = {k.outputs[0]: k for k in self.codes if self._is_repeatable(k)}
        self._changing = {*self.program.updates, *(y for k in self.schedule.compute for y in writes(k))}

    def _is_repeatable(self, loop: Loop) -> bool:
        """Whether a loop's result is better computed again in each stage that reads it than kept for the whole batch.

        That holds for a batch norm and its activation, whose input is kept for the gradient anyway.
        """
        batched = [x for x in loop.loads if x.batched]
        single = len(batched) == len(loop.outputs) == 1 and loop.outputs[0].spec == batched[0].spec
        return single and batched[0] in self._moments and len(self.codes[loop].instructions) <= 3

    def _static_weights(self, node: Tensor) -> bool:
        return self._changing.isdisjoint(map(storage, node.inputs[1:]))

    def cycles(self, kernel: Kernel, lanes: int) -> float:
        """About how long one thread computes a kernel for one block, with everything in cache."""
        vector = self.isa.lanes
        if isinstance(kernel, Loop):
            return loop_cycles(kernel, self.codes[kernel], lanes, vector)
        if kernel.op in _LINEAR:
            return linear.choose(self.connections[kernel], self.isa, lanes, self._static_weights(kernel)).cycles
        if kernel.op is convolution.weight_gradient:
            return weight_gradient.choose(self.connections[kernel], self.isa, lanes).cycles
        words = max(x.size for x in (kernel, *kernel.inputs)) * (lanes if is_batched(kernel) else 1)
        return copy_cycles(words, vector) * (3 if kernel.op in FORMS and lanes == 1 else 1)

    def _add(self, layout: Layout, kernel: Kernel, checked: set[Tensor]) -> None:
        builder = layout.builder
        if isinstance(kernel, Loop):
            add_loop(layout, kernel, self.codes[kernel], checked)
        elif kernel.op in _LINEAR:
            static = self._static_weights(kernel)
            early = SETUP if static else builder.stage - 1
            linear.add_linear(layout, kernel, self.connections[kernel], early, static)
        elif kernel.op is convolution.weight_gradient:
            weight_gradient.add_weight_gradient(layout, kernel, self.connections[kernel], checked)
        elif kernel.op in FORMS:
            add_window(layout, kernel, self.connections[kernel])
        elif kernel.op in MOVES:
            add_move(layout, kernel)
        elif kernel.op is pack_words:
            quantize(builder, layout.planes(kernel.inputs[0]), layout.planes(kernel), **kernel.attrs)
        elif kernel.op in MOMENTS:
            pair = self._moments[kernel.inputs[0]]
            if kernel is pair[0]:
                add_moments(layout, kernel.inputs[0], pair)
        elif kernel.op is hashed:
            add_random(layout, kernel)
        elif kernel.op is batch_size:
            builder.call(lib.KERNEL_COUNT, "Ref", builder.ref(layout.place(kernel), writes=True), 1)
        else:
            raise RuntimeError(f"the CPU back end has no kernel for {kernel.op.name}")

    def _work_in_place(self, layout: Layout, loop: Loop, unread: Counter[Tensor]) -> None:
        """Let results take the memory of inputs that nothing else will read, which halves what the cache must hold."""
        owners = Counter(map(storage, loop.loads))
        free = {x for x in loop.loads if not unread[storage(x)] and owners[storage(x)] == 1}
        for y, candidates in self.codes[loop].overwrites.items():
            free.discard(next((x for x in candidates if x in free and layout.overwrite(x, y)), None))

    def plan(self, shape: Shape, blocks: int) -> Plan:
        program, builder = self.program, Builder(self.isa, shape)
        layout = Layout(builder, program.nodes, self.schedule.homes)
        checked = {storage(x) for x in program.checked}
        unfed = {x: FIRST_ARRAY + position for position, x in enumerate(program.inputs)}
        ready: dict[Tensor, int] = {}  # the first stage that can read a tensor

        unread = Counter(storage(x) for kernel in self.schedule.compute for x in reads(kernel))
        unread.update(map(storage, [*program.outputs, *self._moments]))  # these last are read again, to repeat loops
        made: dict[Tensor, int] = {}  # the stage in which a tensor was last computed

        def enter(sources: list[Tensor], batched: bool) -> None:
            """Go to the first stage that has `sources`. Inputs are fed late, to be in cache when they are read."""
            builder.stage = max((ready.get(x, 0) for x in sources), default=0)
            builder.stage += builder.stage % 2 != batched
            for x in sources:
                if x in self._repeatable and made[x] != builder.stage:
                    del layout.places[x]
                    self._add(layout, self._repeatable[x], checked)
                    made[x] = builder.stage
                if x in unfed:
                    transfer(layout, x, unfed.pop(x), feeds=True, check=x in checked)
                    ready[x] = builder.stage
                    checked.discard(x)

        for kernel in self.schedule.setup:
            self._add(layout, kernel, checked)
        for kernel in self.schedule.compute:
            enter([storage(x) for x in reads(kernel)], is_batched(kernel))
            unread.subtract(map(storage, reads(kernel)))
            if isinstance(kernel, Loop) and kernel.batched:
                self._work_in_place(layout, kernel, unread)
            self._add(layout, kernel, checked)
            made |= dict.fromkeys(writes(kernel), builder.stage)
            ready |= {y: builder.stage + (builder.stage % 2 != y.batched) for y in writes(kernel)}
        for position, y in enumerate(program.outputs):
            enter([storage(y)], y.batched)
            transfer(layout, y, FIRST_ARRAY + len(program.inputs) + position, feeds=False)
        for x in map(storage, program.checked):
            if x in checked:
                enter([x], x.batched)
                if not x.batched:
                    combine(builder, layout.place(x), x.size, 0, check=True, stage=builder.stage)
        builder.stage = commit_stage = (max(ready.values(), default=0) // 2 + 2) * 2
        for kernel in self.schedule.commit:
            self._add(layout, kernel, checked)
        return builder.finish(blocks, commit_stage)
