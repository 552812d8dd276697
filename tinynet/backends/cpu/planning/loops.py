"""Emitting a `loop` as a run of calls that one stage repeats.

Input: a `loop` node, and the analysis of its body.
Output: copies of the initial states, the body's calls inside `PlanBuilder.loop`, and copies of the final states.
Invariant: the number of calls does not depend on the number of steps.
Method: the body's tensors have small buffers that stay in the L1 cache. Where a step of a sequence, a slice or a part
of a concatenation already has a tensor's layout, the tensor is placed there, and no copy is made.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tinynet.backends.cpu.buffers import BufferRef
from tinynet.backends.cpu.kernels.copy import CopyLoop, emit_copy
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.planning.analysis import ProgramAnalysis
from tinynet.ir.tensor import Shape, Tensor
from tinynet.ops.movement import concat, extract
from tinynet.passes.fusion import FusedKernel, Kernel, reads
from tinynet.passes.loops import Body, placeholder


class _Place(NamedTuple):
    """Where the values of a tensor lie. The strides are in words, along the axes of a sample."""

    start: BufferRef
    strides: Shape


def _place_of(layout: Layout, x: Tensor) -> _Place:
    return _Place(layout.start(x), layout.strides(x))


def _is_vector_move(kernel: Kernel) -> bool:
    """Whether a kernel joins vectors, or takes consecutive values from one."""
    if isinstance(kernel, FusedKernel) or len(kernel.shape) != 1:
        return False
    return kernel.op is concat or (kernel.op is extract and kernel.attrs["ranges"][0].step == 1)


class _LoopEmitter:
    def __init__(self, outer: Layout, body: Body, analysis: ProgramAnalysis) -> None:
        self.outer, self.builder, self.body = outer, outer.builder, body
        self.layout = Layout(outer.builder, analysis.program.nodes, {})
        self.kernels = analysis.schedule.compute
        # These kernels write nothing past their results, so their results may lie inside other tensors.
        self.movable = {y for kernel in self.kernels if isinstance(kernel, FusedKernel) for y in kernel.nodes}
        self.movable.update(kernel for kernel in self.kernels if isinstance(kernel, Tensor) and _is_vector_move(kernel))

    def outer_place(self, x: Tensor, time_axis: int | None) -> _Place:
        """A tensor outside the loop or, if it has a time axis, its part for the current step."""
        start, strides = _place_of(self.outer, x)
        if time_axis is None:
            return _Place(start, strides)
        stride = strides[time_axis]
        if self.body.reverse:
            start, stride = start.shifted((self.body.steps - 1) * stride), -stride
        return _Place(start._replace(per_iteration=stride), (*strides[:time_axis], *strides[time_axis + 1 :]))

    def try_place(self, x: Tensor, where: _Place) -> None:
        """Let a tensor of the body lie in other memory, if that has its layout."""
        if self.layout.strides(x) == where.strides:
            self.layout.place(x, where.start)
            self.movable.discard(x)

    def move_once(self, x: Tensor, where: _Place) -> None:
        """As `try_place`, for a computed tensor that has not been given a place before."""
        if x in self.movable:
            self.try_place(x, where)

    def copy(self, like: Tensor, source: _Place, target: _Place) -> None:
        if source != target:
            loops = [*map(CopyLoop, like.shape, source.strides, target.strides), CopyLoop(self.builder.lanes)]
            emit_copy(self.builder, source.start, target.start, loops)

    def load(self, x: Tensor, source: _Place) -> None:
        """Make `x` hold the values at `source`."""
        self.copy(x, source, _place_of(self.layout, x))

    def store(self, x: Tensor, target: _Place) -> None:
        self.copy(x, _place_of(self.layout, x), target)

    def _within(self, vector: Tensor, first: int) -> _Place:
        start, strides = _place_of(self.layout, vector)
        return _Place(start.shifted(first * strides[0]), strides)

    def parts(self, joined: Tensor) -> Iterator[tuple[Tensor, _Place]]:
        """Each input of a concatenation of vectors, with its place in the result."""
        firsts = itertools.accumulate((part.size for part in joined.inputs), initial=0)
        return ((part, self._within(joined, first)) for part, first in zip(joined.inputs, firsts, strict=False))

    def place_parts(self) -> None:
        for kernel in reversed(self.kernels):
            if isinstance(kernel, Tensor) and kernel.op is concat and _is_vector_move(kernel):
                for part, where in self.parts(kernel):
                    self.move_once(part, where)

    def emit_kernels(self, emit: Callable[[Kernel, Layout], None]) -> None:
        for kernel in self.kernels:
            if isinstance(kernel, FusedKernel) or not _is_vector_move(kernel):
                for x in reads(kernel):  # a rearranged copy may be of another part of the buffer, or of another step
                    self.layout.start(x).buffer.derived.clear()
                emit(kernel, self.layout)
            elif kernel.op is concat:
                for part, where in self.parts(kernel):
                    self.store(part, where)
            else:
                source = self._within(kernel.inputs[0], kernel.attrs["ranges"][0].start)
                self.move_once(kernel, source)
                self.load(kernel, source)

    def advance(self, states: Sequence[Tensor], next_states: Sequence[Tensor]) -> None:
        """Overwrite the states. A next value that is itself part of a state is first set aside."""
        buffers = {self.layout.start(state).buffer for state in states}
        sources = []
        for value in next_states:
            sources.append(_place_of(self.layout, value))
            if sources[-1].start.buffer in buffers:
                sources[-1] = _place_of(self.layout, placeholder(value))
                self.store(value, sources[-1])
        for state, source in zip(states, sources, strict=True):
            self.load(state, source)


def emit_loop(
    outer: Layout,
    node: Tensor,
    results: Sequence[Tensor],
    analysis: ProgramAnalysis,
    emit: Callable[[Kernel, Layout], None],
) -> None:
    """Compute the `results` of a loop. `analysis` is that of its body, and `emit` emits one kernel of the body."""
    body: Body = node.attrs["body"]
    emitter, outputs = _LoopEmitter(outer, body, analysis), analysis.program.outputs
    states = analysis.program.inputs[: body.states]
    steps, sequences, finals = [], [], []
    for index, ((x, time_axis), operand) in enumerate(zip(body.inputs, node.inputs, strict=True)):
        source = emitter.outer_place(operand, time_axis)
        if index >= body.states:
            emitter.try_place(x, source)
        if time_axis is None:
            emitter.load(x, source)
        else:
            steps.append((x, source))
    for result in results:
        index = result.attrs["index"]
        target = emitter.outer_place(result, body.outputs[index].time_axis)
        if index < body.states:
            finals.append((states[index], target))
        else:
            sequences.append((outputs[index], target))
            emitter.move_once(outputs[index], target)
    emitter.place_parts()

    with outer.builder.loop(body.steps):
        for x, source in steps:
            emitter.load(x, source)
        emitter.emit_kernels(emit)
        for y, target in sequences:
            emitter.store(y, target)
        emitter.advance(states, outputs[: body.states])
    for state, target in finals:
        emitter.store(state, target)
