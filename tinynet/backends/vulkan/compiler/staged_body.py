"""The body of any loop as a small program, whose stages follow each other as in a chain.

Input: a `Body`. Output: a `LoopBody`, whose code does not depend on the number of steps.
Its tensors stay in shared memory if they fit. Each state has two places, which swap roles at every step.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.compiler.chains import chain_budget
from tinynet.backends.vulkan.compiler.fusion import Fusion, users_of
from tinynet.backends.vulkan.compiler.lowering import lower
from tinynet.backends.vulkan.compiler.materialization import name_tensors
from tinynet.backends.vulkan.compiler.scheduling import levels_of
from tinynet.backends.vulkan.compiler.stages import Budget, main_stage
from tinynet.backends.vulkan.kernels.add_rows import add_rows_stage
from tinynet.backends.vulkan.kernels.expressions import Evaluator
from tinynet.backends.vulkan.kernels.group import Group, Stage
from tinynet.backends.vulkan.kernels.loop_body import LoopBody, LoopRun, at_step
from tinynet.backends.vulkan.kernels.tensors import Layout, PlanTensors, dimensions, value_count
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.indices import (
    ZERO,
    Coordinates,
    Index,
    Mask,
    assume_below,
    constant,
    within,
)
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS, SharedMemory, StorageBuffer, Store
from tinynet.backends.vulkan.spirv.values import Value
from tinynet.ir.tensor import Spec, Tensor
from tinynet.ops.indexing import add_rows
from tinynet.ops.movement import storage
from tinynet.passes.loops import Body, Port, placeholder
from tinynet.passes.program import Program


class StagedBody(LoopBody):
    """The stages of one step for the samples of one workgroup, and the places of the tensors between them."""

    def __init__(self, body: Body, outer: PlanTensors, budget: Budget) -> None:
        assert budget.threads is not None
        self.body, self.samples, self.threads = body, budget.samples, budget.threads
        options = replace(outer.options, linear="direct", long_row=sys.maxsize)
        self.plan = plan = PlanTensors(budget.samples, outer.machine, options, mixed=False)
        program = lower(Program(*body.graph), plan)
        self.outputs = tuple(map(ops.copy, program.outputs))
        nodes = Program(program.inputs, self.outputs).nodes
        formulas = name_tensors(nodes, self.outputs, (), (), plan)
        computed = [node for node in nodes if node in plan.named and node.inputs]
        groups = Fusion(formulas, users_of(computed, formulas, self.outputs), set(nodes), plan).groups(computed)

        def staged(group: Group) -> Stage | None:
            if group.space.op is add_rows:
                return add_rows_stage(group, plan, budget.threads)
            return main_stage(group, plan, budget)

        stages = [stage for group in groups if not group.split and (stage := staged(group))]
        if len(stages) < len(groups):
            raise ValueError("a sum in the cell of a scan is too long for one workgroup of the Vulkan back end")
        self.levels = levels_of(stages)

        # In shared memory these follow the stages' own scratch. A state's slot has room for its next value too.
        self.states = dict(zip(program.inputs[: body.states], self.outputs, strict=False))
        kept = [x for group in groups for x in group.members if x in group.stored or group.passes > 1]
        self.slots: dict[Tensor, int] = {}
        self.words = 0
        for x in (*self.states, *(x for x in kept if x not in set(self.outputs))):
            self.slots[x] = self.words
            self.words += self.slot_words(x) * (2 if x in self.states else 1)
        self.scratch_words = round_up(max(stage.shared_words for stage in stages), VECTOR_WORDS)
        self.on_chip = self.scratch_words + self.words <= plan.machine.shared_words
        self.spilled = placeholder(Spec((ceil_div(outer.batch, self.samples) * self.words,), False))
        self.step_nanoseconds = sum(stage.nanoseconds for stage in stages)
        labels = "".join(f"\n      {stage.label}" for level in self.levels for stage in level)
        self.label = f"tensors in {'shared' if self.on_chip else 'global'} memory:{labels}"

    def coherent(self, operands: Sequence[Tensor]) -> list[Tensor]:
        return [] if self.on_chip else [self.spilled]

    def slot_words(self, x: Tensor) -> int:
        return round_up(value_count(x, self.plan.batch), VECTOR_WORDS)

    def slots_at(self, start: Index, parity: Index) -> dict[Tensor, Index]:
        """Where the tensors lie in an even or an odd step."""
        slots = {x: start + offset for x, offset in self.slots.items()}
        for state, next_state in self.states.items():
            first, words = slots[state], self.slot_words(state)
            slots[state], slots[next_state] = first + parity * words, first + words - parity * words
        return slots

    def _write_step(self, access: "_StepAccess") -> None:
        shader = access.shader
        for level in self.levels:
            for stage in level:
                with shader.scope(), shader.loop(stage.workgroups) as turn:
                    stage.write(access, turn)
                    if stage.shared_words and (stage.workgroups > 1 or stage is not level[-1]):
                        shader.barrier()  # the scratch is about to be used again
            shader.barrier(buffers=not self.on_chip)

    def write(self, outer: TensorAccess, workgroup: Index, run: LoopRun) -> None:
        body, shader, writer = self.body, outer.shader, outer.writer
        ports = {x: Port(operand, axis) for (x, axis), operand in zip(body.inputs, run.operands, strict=True)}
        ports |= {self.outputs[index]: Port(y, body.outputs[index].time_axis) for index, y in run.sequences.items()}
        memory: SharedMemory | StorageBuffer
        if self.on_chip:
            memory, start = writer.shared(1, self.scratch_words + self.words), constant(self.scratch_words)
        else:
            memory, start = writer.buffer(self.spilled, self.spilled.size), workgroup * self.words

        def step_access(turn: Index, time: Index = ZERO) -> _StepAccess:
            slots = self.slots_at(start, turn % 2)
            return _StepAccess(
                writer, self.plan, self.samples, outer=outer, memory=memory, slots=slots, ports=ports, time=time
            )

        for state, initial in zip(self.states, run.initial, strict=True):
            _copy(outer, initial, step_access(ZERO), state)
        shader.barrier(buffers=not self.on_chip)
        with shader.loop(run.steps) as turn:
            self._write_step(step_access(turn, run.time(turn)))
        for state, final in zip(self.states, run.final, strict=True):
            if final is not None:
                _copy(step_access(constant(run.steps)), state, outer, final)


@dataclass(kw_only=True)
class _StepAccess(TensorAccess):
    """The tensors of a body during one step. Those without a slot are parts of tensors outside the loop."""

    outer: TensorAccess
    memory: SharedMemory | StorageBuffer
    slots: Mapping[Tensor, Index]
    ports: Mapping[Tensor, Port] = field(default_factory=dict)  # the tensor outside, and its time axis
    time: Index = ZERO

    def _outside(self, tensor: Tensor, at: Coordinates) -> tuple[Tensor, Coordinates]:
        operand, axis = self.ports[tensor]
        return operand, at_step(at, axis, self.time)

    def load(self, tensor: Tensor, at: Coordinates, mask: Mask = ()) -> Value:
        if tensor in self.slots:
            return super().load(tensor, at, mask)
        return Evaluator(self.outer, (), {}).padded(*self._outside(tensor, at), mask)

    def load_stored(self, tensor: Tensor, position: Index, mask: Mask) -> Value:
        if tensor in self.slots:
            return self.memory.load(position + self.slots[tensor], self.plan.element(tensor), mask)
        (operand, axis), plan = self.ports[tensor], self.outer.plan
        if axis is None and storage(operand) in plan.named and storage(operand) not in plan.innermost:
            return self.outer.load_stored(storage(operand), position, mask)
        return self.load(tensor, self.plan.layout(tensor).coordinates(position), mask)

    def store(self, tensor: Tensor, items: Iterable[tuple[Coordinates, Value, Mask]]) -> None:
        if tensor in self.slots:
            placed = [(*self._position(tensor, at), value, mask) for at, value, mask in items]
            stores = [Store(place + self.slots[tensor], value, mask + exists) for place, exists, value, mask in placed]
            self.memory.store(stores, self.plan.element(tensor))
        else:
            outside = [(self._outside(tensor, at)[1], value, mask) for at, value, mask in items]
            self.outer.store(self.ports[tensor].tensor, outside)


def _copy(source: TensorAccess, x: Tensor, target: TensorAccess, y: Tensor) -> None:
    """Copy a workgroup's samples of `x` to `y`."""
    shader, layout = source.shader, Layout.of(dimensions(y, target.batch))
    with shader.loop(ceil_div(layout.count, shader.threads)) as turn:
        job = turn * shader.threads + shader.thread
        with shader.when(within(job, layout.count)):
            at = layout.coordinates(assume_below(job, layout.count))
            target.store(y, [(at, Evaluator(source, (), {}).value(x, at), ())])


def staged_body(body: Body, plan: PlanTensors) -> StagedBody:
    """A workgroup takes fewer samples until their tensors fit in shared memory."""
    budget = chain_budget((), plan)
    while not (staged := StagedBody(body, plan, budget)).on_chip and budget.samples > 1:
        budget = budget._replace(samples=budget.samples // 2)
    return staged
