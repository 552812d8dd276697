"""A program as kernels in levels, for one batch size. This runs the compiler's passes in order, and needs no device."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.compiler.bundles import bundle_buffers
from tinynet.backends.vulkan.compiler.chains import chained
from tinynet.backends.vulkan.compiler.formats import assign_elements, assign_orders
from tinynet.backends.vulkan.compiler.fusion import Fusion, Users, users_of
from tinynet.backends.vulkan.compiler.kernel_cache import CacheEntry, Phases, Scratch
from tinynet.backends.vulkan.compiler.loops import loop_stages
from tinynet.backends.vulkan.compiler.lowering import lower
from tinynet.backends.vulkan.compiler.materialization import Formula, name_tensors
from tinynet.backends.vulkan.compiler.scheduling import share_units, write_levels
from tinynet.backends.vulkan.compiler.stages import stages_of
from tinynet.backends.vulkan.compiler.updates import carried_packs, merge_in_commit, update_groups
from tinynet.backends.vulkan.kernels.add_rows import add_rows_stage
from tinynet.backends.vulkan.kernels.group import Group, Partials, Stage
from tinynet.backends.vulkan.kernels.tensors import PlanTensors, value_count
from tinynet.backends.vulkan.kernels.writer import Kernel
from tinynet.backends.vulkan.machine import MAX_VALUES, Machine, PlanOptions
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.ir.tensor import Tensor, constant, topological
from tinynet.ir.variable import Variable
from tinynet.ops.indexing import add_rows
from tinynet.ops.movement import storage
from tinynet.passes.loops import loop
from tinynet.passes.memory_plan import LiveRange, assign_offsets
from tinynet.passes.program import Program


def _stages(
    setup: Sequence[Group],
    step: Sequence[Group],
    updates: Sequence[Group],
    formulas: Mapping[Tensor, Formula],
    users: Users,
    plan: PlanTensors,
) -> list[list[Stage]]:
    """The stages of the setup, of the step and of the commit."""

    def staged(group: Group, share: Machine = plan.machine) -> list[Stage]:
        if group.space.op is loop:
            return loop_stages(group, plan)
        if group.space.op is add_rows:
            return [add_rows_stage(group, plan)]
        return stages_of(group, plan, formulas, share)

    alone = {group: staged(group) for group in step}
    together = share_units(chained(alone, users, plan), alone, plan.machine, staged)
    rest = merge_in_commit(together, {update: staged(update)[0] for update in updates}, formulas, users, plan)
    return [[stage for group in setup for stage in staged(group)], *rest]


class DispatchGraph:
    """Kernels in three phases.

    `setup` runs again only when one of the `setup_variables` has changed. `step` computes outputs, checks and
    gradients. `commit` overwrites variables, unless a check has failed.
    """

    def __init__(
        self,
        program: Program,
        batch: int,
        machine: Machine,
        options: PlanOptions,
        *,
        mixed: bool,
        written: Callable[[Kernel], object] = id,
        cache: Path | None = None,
    ) -> None:
        """`written` is told of each kernel as soon as its shader exists. `cache` is a folder that keeps kernels."""
        plan = self.plan = PlanTensors(batch, machine, options, mixed)
        program = lower(program, plan)
        # Outputs leave while the commit runs, so they must not be the variables themselves.
        outputs = [
            ops.copy(y) if storage(y).op is constant or storage(y) in program.updates else y for y in program.outputs
        ]
        self.program = program = replace(program, outputs=tuple(outputs))
        self.inputs, self.outputs = program.inputs, tuple(map(storage, outputs))
        nodes, formulas, updates = self._name_tensors()
        if (largest := max(value_count(x, batch) for x in nodes if x in plan.named)) > MAX_VALUES:
            raise MemoryError(f"a tensor has {largest:,} values in a batch of {batch}; the limit is {MAX_VALUES:,}")

        computed = [node for node in nodes if node in plan.named and node.inputs]
        users = users_of(computed, formulas, self.outputs)
        assign_orders(nodes, formulas, set(self.outputs), plan)
        fusion = Fusion(formulas, users, self._awaited, plan)
        setup = fusion.groups([x for x in computed if x in self._fixed])
        self.groups = fusion.groups([x for x in computed if x not in self._fixed and x not in plan.homes])
        assign_elements(nodes, [*setup, *self.groups], outputs, plan)

        ends = [self.inputs, self.outputs, nodes, [x for x in nodes if x in self._fixed]]
        entry = CacheEntry(cache, plan, ends) if cache else None
        phases = entry.load() if entry else None
        if phases:
            for kernel in itertools.chain(*itertools.chain(*phases)):
                written(kernel)
        else:
            phases = self._write_phases(_stages(setup, self.groups, updates, formulas, users, plan), written)
            if entry:
                entry.store(phases)
        self.setup, self.step, self.commit = phases
        self.setup_variables = [
            x for x in topological(x for x in computed if x in self._fixed) if isinstance(x, Variable)
        ]
        self.live_ranges = self._live_ranges()

    def _name_tensors(self) -> tuple[list[Tensor], dict[Tensor, Formula], list[Group]]:
        """Every tensor with its formula, and the groups that overwrite variables."""
        program, plan = self.program, self.plan
        early = [*program.outputs, *map(ops.check_finite, program.checked)]
        carried = carried_packs(program.nodes, program.updates)
        plan.homes = {ops.copy(value): home for home, value in (*program.updates.items(), *carried.items())}
        while True:
            nodes = topological([*program.inputs, *early, *plan.homes])
            self._awaited = set(topological(node for node in nodes if node.batched))
            self._fixed: set[Tensor] = set(carried)  # computed in the setup
            for node in nodes:
                changes = node.batched or node in program.updates or node in plan.homes or node.op is ops.check_finite
                if not changes and self._fixed.issuperset(node.inputs):
                    self._fixed.add(node)
            updating = set(nodes) - self._awaited - set(topological(early))
            formulas = name_tensors(nodes, program.outputs, self._fixed, updating, plan)
            updates, unsafe = update_groups(formulas, plan)
            if not unsafe:
                return nodes, formulas, updates
            # A further copy makes the step compute such a value, which the commit then only moves into place.
            plan.homes = {ops.copy(x) if x in unsafe else x: home for x, home in plan.homes.items()}

    def _write_phases(self, stages: Sequence[Sequence[Stage]], written: Callable[[Kernel], object]) -> Phases:
        """The kernels of each phase. Only a finished shader tells exactly whether it binds too many buffers."""
        plan, oversized = self.plan, list[Kernel]()

        def check(kernel: Kernel) -> None:
            if kernel.descriptors > plan.machine.max_buffers:
                oversized.append(kernel)
            elif not oversized:  # or else it may be about to change, and is not worth compiling
                written(kernel)

        phases = [write_levels(each, plan, check) for each in stages]
        if not oversized:
            return phases
        bundle_buffers(oversized, {*self.inputs, *self.outputs}, plan)
        return [write_levels(each, plan, written) for each in stages]

    def _live_ranges(self) -> dict[Hashable, LiveRange]:
        """The levels during which each buffer is needed. Inputs and the results of the setup are always needed."""
        levels = [*self.setup, *self.step, *self.commit]
        ranges: dict[Hashable, LiveRange] = {}
        for time, level in enumerate(levels):
            for key, words, _ in (binding for kernel in level for binding in kernel.bindings):
                if isinstance(key, Tensor | Partials | Scratch) and not isinstance(key, Variable):
                    first, last = ranges[key].first if key in ranges else time, time
                    if key in self._fixed:
                        first, last = 0, len(levels)
                    elif key in self.outputs:
                        last = len(levels)
                    ranges[key] = LiveRange(words, first, last)
        return ranges | {x: LiveRange(self.plan.words(x), 0, len(levels)) for x in self.inputs}

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for level in (*self.setup, *self.step, *self.commit) for kernel in level]

    def __str__(self) -> str:
        plan = self.plan
        _, words = assign_offsets(self.live_ranges, plan.machine.alignment_words)
        layout = "channels-last" if plan.channels_last else "channels-first"
        narrow = sum(element is Element.BFLOAT16 for element in plan.elements.values())
        lines = [f"{layout}, {narrow} tensors in bfloat16, {4 * words:,} bytes of working memory"]
        if plan.mixed and not any(kernel.subgroup_size for kernel in self.kernels):
            reason = "no product is large enough to gain" if plan.machine.matrices else "the device has no matrix units"
            lines.append(f"mixed precision is allowed, but {reason}, so all is float32")
        phases: Sequence[tuple[str, list[list[Kernel]]]] = (
            ("setup", self.setup),
            ("step", self.step),
            ("commit", self.commit),
        )
        for name, levels in phases:
            if levels:
                lines.append(f"{name} (level, workgroups×threads, kernel; a barrier follows each level):")
            for number, level in enumerate(levels, 1):
                lines += [f"{number:3} {kernel.workgroups}×{kernel.threads} {kernel.label}" for kernel in level]
        return "\n".join(lines)
