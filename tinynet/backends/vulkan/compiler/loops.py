"""Choosing the kernel of a `loop`.

Input: the group of a loop and its results. Output: its stages. Mostly that is one dispatch, in which each workgroup
carries a few samples through all the steps. A dense cell with very many weights takes a dispatch for each step instead.
Invariant: on a software device no thread exceeds Mesa's limit on the turns of its loops. A long loop is then cut into
several dispatches, which hand on the states and the number of steps done, and so can share one pipeline.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.compiler.gemm_search import gemm_tiles
from tinynet.backends.vulkan.compiler.lowering import wide_layer
from tinynet.backends.vulkan.compiler.staged_body import staged_body
from tinynet.backends.vulkan.kernels.dense_cell import dense_cell
from tinynet.backends.vulkan.kernels.gemm_tile import GemmTile
from tinynet.backends.vulkan.kernels.group import Group, Stage
from tinynet.backends.vulkan.kernels.loop_body import LoopBody, LoopRun
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.wide_cell import WideCell
from tinynet.backends.vulkan.kernels.writer import KernelWriter, TensorAccess
from tinynet.backends.vulkan.machine import SOFTWARE_TURNS
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Index, variable, within
from tinynet.backends.vulkan.spirv.memory import Store
from tinynet.ir.tensor import Spec, Tensor
from tinynet.ops.movement import storage
from tinynet.passes.loops import Body, placeholder

_WIDE_TILES = 1024  # the quickest tiles, among which one must suit a wide cell


class _Handover(NamedTuple):
    """What a dispatch starts from, or leaves behind."""

    states: Sequence[Tensor | None]  # None for a final state that nothing reads
    done: Tensor | None = None  # the steps so far, for each workgroup; None before the first and after the last


def _results(group: Group) -> dict[int, Tensor]:
    """The loop's results that are used, by the number of the body's output."""
    return {x.attrs["index"]: x for x in group.members if x is not group.space}


def _sequences(group: Group) -> dict[int, Tensor]:
    """The results that have a value at every step."""
    return {index: y for index, y in _results(group).items() if index >= group.space.attrs["body"].states}


def _run(group: Group, steps: int, done: Index, initial: Sequence[Tensor], final: Sequence[Tensor | None]) -> LoopRun:
    """The run of `steps` steps that follows `done` earlier ones."""
    body: Body = group.space.attrs["body"]

    def time(turn: Index) -> Index:
        return (done + turn) * -1 + (body.steps - 1) if body.reverse else done + turn

    return LoopRun(steps, time, group.space.inputs, initial, final, _sequences(group))


def _wide_stages(group: Group, plan: PlanTensors, final: Sequence[Tensor | None]) -> list[Stage]:
    """The stages of a `WideCell`; none if the loop is not one, or if no tile holds whole units."""
    body: Body = group.space.attrs["body"]
    if (found := wide_layer(body, plan)) is None:
        return []
    layer, width, engine = found
    cell = WideCell(
        body, layer, width, _run(group, body.steps, ZERO, group.space.inputs[: body.states], final), plan, engine
    )
    tiles, times = gemm_tiles(cell.shape, engine, plan.machine, None, None, False, _WIDE_TILES)
    for tile, time in zip(map(GemmTile._make, tiles.tolist()), times.tolist(), strict=True):
        if tile.n % cell.gates == 0 and cell.sum_words(tile) <= plan.machine.shared_words:
            return cell.stages(tile, time)
    return []


class _Loop:
    """A loop whose workgroups each carry their own samples through the steps."""

    def __init__(self, group: Group, plan: PlanTensors) -> None:
        self.group, self.node, self.plan = group, group.space, plan
        self.body: Body = self.node.attrs["body"]
        self.kernel: LoopBody = dense_cell(self.body, plan) or staged_body(self.body, plan)
        self.workgroups = ceil_div(plan.batch, self.kernel.samples)

    def _write(self, access: TensorAccess, workgroup: Index, steps: int, before: _Handover, after: _Handover) -> None:
        body, writer, samples, done = self.body, access.writer, self.kernel.samples, ZERO
        if before.done is not None:
            count = writer.buffer(before.done, self.workgroups).load(workgroup, Element.INT32)
            done = variable(count, body.steps - steps + 1)

        run = _run(self.group, steps, done, [x for x in before.states if x is not None], after.states)
        self.kernel.write(replace(access, batch=samples, first_sample=workgroup * samples), workgroup, run)
        if after.done is not None:
            total = Store(workgroup, (done + steps).value, within(access.shader.thread, 1))
            writer.buffer(after.done, self.workgroups).store([total], Element.INT32)

    def stage(self, steps: int, before: _Handover, after: _Handover) -> Stage:
        kernel, operands = self.kernel, [*self.node.inputs[self.body.states :], *before.states, before.done]
        sequences = list(_sequences(self.group).values()) if after.done is None else []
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
        """All of them, except on a software device, where one step is written on trial to count its turns."""
        if not self.plan.machine.software:
            return self.body.steps
        writer = KernelWriter(self.plan.machine, self.kernel.threads)
        self._write(TensorAccess(writer, self.plan, self.plan.batch), ZERO, 1, first, last)
        if (turns := 1 + writer.shader.turns) > SOFTWARE_TURNS:
            raise ValueError("one step of this scan is too large for a software Vulkan device; use the CPU back end")
        return SOFTWARE_TURNS // turns


def loop_stages(group: Group, plan: PlanTensors) -> list[Stage]:
    """The stages that compute a loop's results."""
    body: Body = group.space.attrs["body"]
    before = _Handover(group.space.inputs[: body.states])
    last = _Handover([_results(group).get(index) for index in range(body.states)])
    if wide := _wide_stages(group, plan, last.states):
        return wide
    loop = _Loop(group, plan)
    most = loop.steps_per_dispatch(before, last)
    full_dispatches, remainder = divmod(body.steps - 1, most)
    stages = []
    for number, steps in enumerate([remainder + 1, *[most] * full_dispatches]):
        after = last if number == full_dispatches else loop.handover()
        stages.append(loop.stage(steps, before, after))
        before = after
    return stages
