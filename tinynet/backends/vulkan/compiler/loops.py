"""A `loop` as one dispatch, in which each workgroup carries a few samples through all the steps.

Input: the group of a loop and its results. Output: its stage, with the kernel for dense cells if the body is one.
Invariant: on a software device no thread exceeds Mesa's limit on the turns of its loops. A long loop is then cut into
several dispatches, which hand on the states and the number of steps done, and so can share one pipeline.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.compiler.staged_body import staged_body
from tinynet.backends.vulkan.kernels.dense_cell import dense_cell
from tinynet.backends.vulkan.kernels.group import Group, Stage
from tinynet.backends.vulkan.kernels.loop_body import LoopBody, LoopRun
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import KernelWriter, TensorAccess
from tinynet.backends.vulkan.machine import SOFTWARE_TURNS
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Index, variable, within
from tinynet.backends.vulkan.spirv.memory import Store
from tinynet.ir.tensor import Spec, Tensor
from tinynet.ops.movement import storage
from tinynet.passes.loops import Body, placeholder


class _Handover(NamedTuple):
    """What a dispatch starts from, or leaves behind."""

    states: Sequence[Tensor | None]  # None for a final state that nothing reads
    done: Tensor | None = None  # the steps so far, for each workgroup; None before the first and after the last


class _Loop:
    def __init__(self, group: Group, plan: PlanTensors) -> None:
        self.node, self.plan = group.space, plan
        self.body: Body = self.node.attrs["body"]
        self.kernel: LoopBody = dense_cell(self.body, plan) or staged_body(self.body, plan)
        self.workgroups = ceil_div(plan.batch, self.kernel.samples)
        self.results = {x.attrs["index"]: x for x in group.members if x is not self.node}
        self.sequences = {index: y for index, y in self.results.items() if index >= self.body.states}

    def _write(self, access: TensorAccess, workgroup: Index, steps: int, before: _Handover, after: _Handover) -> None:
        body, writer, samples, done = self.body, access.writer, self.kernel.samples, ZERO
        if before.done is not None:
            count = writer.buffer(before.done, self.workgroups).load(workgroup, Element.INT32)
            done = variable(count, body.steps - steps + 1)

        def time(turn: Index) -> Index:
            return (done + turn) * -1 + (body.steps - 1) if body.reverse else done + turn

        initial = [x for x in before.states if x is not None]
        run = LoopRun(steps, time, self.node.inputs, initial, after.states, self.sequences)
        self.kernel.write(replace(access, batch=samples, first_sample=workgroup * samples), workgroup, run)
        if after.done is not None:
            total = Store(workgroup, (done + steps).value, within(access.shader.thread, 1))
            writer.buffer(after.done, self.workgroups).store([total], Element.INT32)

    def stage(self, steps: int, before: _Handover, after: _Handover) -> Stage:
        kernel, operands = self.kernel, [*self.node.inputs[self.body.states :], *before.states, before.done]
        sequences = list(self.sequences.values()) if after.done is None else []
        return Stage(
            f"loop of {steps} steps on {kernel.samples} of the samples, {kernel.label}",
            kernel.threads,
            self.workgroups,
            steps * kernel.step_nanoseconds,
            lambda access, workgroup: self._write(access, workgroup, steps, before, after),
            reads=[storage(x) for x in operands if x is not None],
            writes=[y for y in (*after.states, after.done) if y is not None] + sequences,
            coherent=kernel.coherent(self.node.inputs),
        )

    def handover(self) -> _Handover:
        """New buffers between two dispatches."""
        states = [placeholder(x) for x, _ in self.body.inputs[: self.body.states]]
        self.plan.named.update(states)
        return _Handover(states, placeholder(Spec((self.workgroups,), False)))

    def steps_per_dispatch(self, first: _Handover, last: _Handover) -> int:
        if not self.plan.machine.software:
            return self.body.steps
        writer = KernelWriter(self.plan.machine, self.kernel.threads)
        self._write(TensorAccess(writer, self.plan, self.plan.batch), ZERO, 1, first, last)
        if (turns := 1 + writer.shader.turns) > SOFTWARE_TURNS:
            raise ValueError("one step of this scan is too large for a software Vulkan device; use the CPU back end")
        return SOFTWARE_TURNS // turns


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
