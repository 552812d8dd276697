"""A `loop` as one dispatch, in which each workgroup carries a few samples through all the steps.

Input: the group of a loop and its results. Output: its stage, whose code does not depend on the number of steps.
The body is compiled as a program for one workgroup's samples, and its stages follow each other as in a chain. Its
tensors stay in shared memory if they fit. Each state has two places, which swap roles at every step.
Invariant: on a software device no thread exceeds Mesa's limit on the turns of its loops. A long loop is then cut into
several dispatches, which hand on the states and the number of steps done, and so can share one pipeline.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
from tinynet.backends.vulkan.kernels.tensors import Layout, PlanTensors, dimensions, value_count
from tinynet.backends.vulkan.kernels.writer import KernelWriter, TensorAccess
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import (
    ZERO,
    Coordinates,
    Index,
    Mask,
    assume_below,
    constant,
    variable,
    within,
)
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS, SharedMemory, StorageBuffer, Store
from tinynet.backends.vulkan.spirv.values import Value
from tinynet.ir.tensor import Spec, Tensor
from tinynet.ops.indexing import add_rows
from tinynet.ops.movement import storage
from tinynet.passes.loops import Body, Port, placeholder
from tinynet.passes.program import Program

_SOFTWARE_TURNS = 60_000  # Mesa silently ends a thread's loops after 65,535 turns in all


class _CompiledBody:
    """The stages of one step for the samples of one workgroup, and the places of the tensors between them."""

    def __init__(self, body: Body, outer: PlanTensors, budget: Budget) -> None:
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

    def slot_words(self, x: Tensor) -> int:
        return round_up(value_count(x, self.plan.batch), VECTOR_WORDS)

    def slots_at(self, start: Index, parity: Index) -> dict[Tensor, Index]:
        """Where the tensors lie in an even or an odd step."""
        slots = {x: start + offset for x, offset in self.slots.items()}
        for state, next_state in self.states.items():
            first, words = slots[state], self.slot_words(state)
            slots[state], slots[next_state] = first + parity * words, first + words - parity * words
        return slots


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
        return operand, at if axis is None else (*at[: axis + 1], self.time, *at[axis + 1 :])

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


class _Handover(NamedTuple):
    """What a dispatch starts from, or leaves behind."""

    states: Sequence[Tensor | None]  # None for a final state that nothing reads
    done: Tensor | None = None  # the steps so far, for each workgroup; None before the first and after the last


class _Loop:
    def __init__(self, group: Group, plan: PlanTensors) -> None:
        self.node, self.plan = group.space, plan
        self.body: Body = self.node.attrs["body"]
        budget = chain_budget((), plan)
        self.compiled = _CompiledBody(self.body, plan, budget)
        while not self.compiled.on_chip and budget.samples > 1:
            budget = budget._replace(samples=budget.samples // 2)
            self.compiled = _CompiledBody(self.body, plan, budget)
        assert budget.threads is not None
        self.samples, self.threads, self.workgroups = (
            budget.samples,
            budget.threads,
            ceil_div(plan.batch, budget.samples),
        )
        self.spilled = placeholder(Spec((self.workgroups * self.compiled.words,), False))
        self.results = {x.attrs["index"]: x for x in group.members if x is not self.node}
        self.ports = {
            x: Port(operand, axis) for (x, axis), operand in zip(self.body.inputs, self.node.inputs, strict=True)
        }
        for index in range(self.body.states, len(self.body.outputs)):
            self.ports[self.compiled.outputs[index]] = Port(self.results[index], self.body.outputs[index].time_axis)

    def _barrier(self, access: TensorAccess) -> None:
        access.shader.barrier(buffers=not self.compiled.on_chip)

    def _write_step(self, access: _StepAccess) -> None:
        shader = access.shader
        for level in self.compiled.levels:
            for stage in level:
                with shader.scope(), shader.loop(stage.workgroups) as turn:
                    stage.write(access, turn)
                    if stage.shared_words and (stage.workgroups > 1 or stage is not level[-1]):
                        shader.barrier()  # the scratch is about to be used again
            self._barrier(access)

    def _write(self, access: TensorAccess, workgroup: Index, steps: int, before: _Handover, after: _Handover) -> None:
        compiled, body, shader, writer = self.compiled, self.body, access.shader, access.writer
        outer = replace(access, batch=self.samples, first_sample=workgroup * self.samples)
        memory: SharedMemory | StorageBuffer
        if compiled.on_chip:
            memory, start = writer.shared(1, compiled.scratch_words + compiled.words), constant(compiled.scratch_words)
        else:
            memory, start = writer.buffer(self.spilled, self.spilled.size), workgroup * compiled.words

        def step_access(turn: Index, time: Index = ZERO) -> _StepAccess:
            slots = compiled.slots_at(start, turn % 2)
            return _StepAccess(
                writer,
                compiled.plan,
                self.samples,
                outer=outer,
                memory=memory,
                slots=slots,
                ports=self.ports,
                time=time,
            )

        for state, initial in zip(compiled.states, before.states, strict=True):
            assert initial is not None
            _copy(outer, initial, step_access(ZERO), state)
        done = ZERO
        if before.done is not None:
            count = writer.buffer(before.done, self.workgroups).load(workgroup, Element.INT32)
            done = variable(count, body.steps - steps + 1)
        self._barrier(access)
        with shader.loop(steps) as turn:
            time = (done + turn) * -1 + (body.steps - 1) if body.reverse else done + turn
            self._write_step(step_access(turn, time))
        for state, final in zip(compiled.states, after.states, strict=True):
            if final is not None:
                _copy(step_access(constant(steps)), state, outer, final)
        if after.done is not None:
            total = Store(workgroup, (done + steps).value, within(shader.thread, 1))
            writer.buffer(after.done, self.workgroups).store([total], Element.INT32)

    def stage(self, steps: int, before: _Handover, after: _Handover) -> Stage:
        compiled, links = self.compiled, [stage for level in self.compiled.levels for stage in level]
        place = "shared" if compiled.on_chip else "global"
        label = f"loop of {steps} steps on {self.samples} of the samples, tensors in {place} memory:"
        operands = [*self.node.inputs[self.body.states :], *before.states, before.done]
        sequences = [y for index, y in self.results.items() if index >= self.body.states]
        return Stage(
            label + "".join(f"\n      {link.label}" for link in links),
            self.threads,
            self.workgroups,
            steps * sum(link.nanoseconds for link in links),
            lambda access, workgroup: self._write(access, workgroup, steps, before, after),
            reads=[storage(x) for x in operands if x is not None],
            writes=[y for y in (*after.states, after.done) if y is not None] + sequences * (after.done is None),
            coherent=[] if compiled.on_chip else [self.spilled],
        )

    def handover(self) -> _Handover:
        """New buffers between two dispatches."""
        states = [placeholder(x) for x in self.compiled.states]
        self.plan.named.update(states)
        return _Handover(states, placeholder(Spec((self.workgroups,), False)))

    def steps_per_dispatch(self, first: _Handover, last: _Handover) -> int:
        if not self.plan.machine.software:
            return self.body.steps
        writer = KernelWriter(self.plan.machine, self.threads)
        self._write(TensorAccess(writer, self.plan, self.plan.batch), ZERO, 1, first, last)
        if (turns := 1 + writer.shader.turns) > _SOFTWARE_TURNS:
            raise ValueError("one step of this scan is too large for a software Vulkan device; use the CPU back end")
        return _SOFTWARE_TURNS // turns


def loop_stages(group: Group, plan: PlanTensors) -> list[Stage]:
    """The stages that compute a loop's results: one, except for a long loop on a software device."""
    loop = _Loop(group, plan)
    body = loop.body
    before = _Handover(group.space.inputs[: body.states])
    last = _Handover([loop.results.get(index) for index in range(body.states)])
    most = loop.steps_per_dispatch(before, last)
    full_dispatches, remainder = divmod(body.steps - 1, most)
    stages = []
    for number, steps in enumerate([remainder + 1, *[most] * full_dispatches]):
        after = last if number == full_dispatches else loop.handover()
        stages.append(loop.stage(steps, before, after))
        before = after
    return stages
