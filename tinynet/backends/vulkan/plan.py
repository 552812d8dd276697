"""A program's dispatches and memory, for one batch size."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from tinynet.backends.vulkan.commands import Commands, Dispatch, bind, stages
from tinynet.backends.vulkan.device import MAX_WORDS, Device, Limits
from tinynet.backends.vulkan.expression import Context, Group
from tinynet.backends.vulkan.grouping import group_of_its_own, grouped, kept, loads, name_values
from tinynet.backends.vulkan.kernels import FLAGS, kernels_of
from tinynet.backends.vulkan.lowering import for_batch
from tinynet.backends.vulkan.memory import Region, allocate
from tinynet.backends.vulkan.patterns import words
from tinynet.backends.vulkan.pipelines import Kernel
from tinynet.backends.vulkan.state import Staging
from tinynet.ir.tensor import Tensor, constant, topological
from tinynet.ir.variable import Variable
from tinynet.ops.movement import storage
from tinynet.ops.pointwise import POINTWISE, broadcast
from tinynet.passes.fusion import writes
from tinynet.passes.memory_plan import LiveRange
from tinynet.passes.program import Program
from tinynet.passes.schedule import schedule


def _copy(x: Tensor) -> Tensor:
    return broadcast(x, shape=x.shape, batched=x.batched)


class Blueprint:
    """The kernels of a program, in levels. It needs no device."""

    def __init__(self, program: Program, batch: int, limits: Limits) -> None:
        program = for_batch(program, batch, limits)
        if (largest := max(words(node, batch) for node in program.nodes)) > MAX_WORDS:
            raise MemoryError(f"a tensor has {largest:,} values in a batch of {batch}; the limit is {MAX_WORDS:,}")
        # Outputs leave while the updates run, so they must not be the variables themselves.
        outputs = tuple(_copy(y) if storage(y) in program.updates else y for y in program.outputs)
        order = schedule(replace(program, outputs=outputs))
        self.inputs, self.outputs = program.inputs, outputs

        setup = [tensor for kernel in order.setup for tensor in writes(kernel)]
        step = [x for kernel in order.compute + order.commit for x in writes(kernel) if x not in order.homes]
        checks = dict.fromkeys(map(_copy, program.checked))
        named = {*setup, *step, *(node for node in order.program.nodes if node.op not in POINTWISE)}
        context = Context(batch, limits, named, checks, order.homes)
        commits = [loop for k in order.commit if (loop := [x for x in writes(k) if x in order.homes])]
        given = set(named)
        name_values([*([x] for x in setup + step), *commits], order.program.nodes, context)
        computed = {*setup, *step} | (named - given)
        setup = [x for x in topological(setup) if x in computed]
        step = [x for x in topological([*step, *order.homes], set(setup)) if x in computed] + list(checks)

        users: defaultdict[Tensor, set[Tensor | None]] = defaultdict(set)
        for tensor in (*setup, *step, *order.homes):
            for x in loads(tensor, context):
                users[storage(x)].add(tensor)
        for y in (*outputs, *order.homes):
            users[storage(y)].add(None)
        updates = [group_of_its_own(loop, 1, batch) for loop in commits]
        phases = grouped(setup, context, users), grouped(step, context, users), updates
        flags = itertools.cycle(range(FLAGS))

        def kernels(group: Group) -> list[Kernel]:
            flag = None if checks.keys().isdisjoint(group.members) else next(flags)
            return kernels_of(group, context, kept(group, users), flag)

        self.setup, self.step, self.commit = (
            [
                [k for group in level for k in kernels(group)]
                for _, level in itertools.groupby(groups, lambda g: g.level)
            ]
            for groups in phases
        )
        self.setup_variables = [node for node in topological(setup) if isinstance(node, Variable)]
        self.lives = self._lives(batch, {*setup, *self.inputs})

    def _lives(self, batch: int, lasting: set[Tensor]) -> dict[Tensor, LiveRange]:
        levels = [*self.setup, *self.step, *self.commit]
        times: dict[Tensor, list[int]] = {x: [] for x in self.inputs}
        for time, level in enumerate(levels):
            for key in (key for kernel in level for key in (*kernel.inputs.slots, *kernel.outputs.slots)):
                if isinstance(key, Tensor):
                    times.setdefault(key, []).append(time)
        for y in map(storage, self.outputs):
            times.setdefault(y, []).append(len(levels))
        return {
            x: LiveRange(
                words(x, batch), *((0, len(levels)) if x in lasting or x.op is constant else (used[0], used[-1]))
            )
            for x, used in times.items()
            if not isinstance(x, Variable)
        }


class Plan:
    """A blueprint on a device. `step` is in stages; `commit` follows it, and may run beside other work."""

    def __init__(self, device: Device, blueprint: Blueprint, batch: int, state: Mapping[Hashable, Region]) -> None:
        """`state` has the regions of the variables and of the flags."""
        self.device, self.blueprint, self.batch = device, blueprint, batch
        places: dict[Hashable, Region] = {**state}
        places.update(allocate(device, blueprint.lives).items())
        device.part(Staging).upload((x.attrs["value"], places[x]) for x in blueprint.lives if x.op is constant)
        self.inputs, self.outputs = (
            [places[storage(x)] for x in side] for side in (blueprint.inputs, blueprint.outputs)
        )

        phases = blueprint.setup, blueprint.step, blueprint.commit
        bound = iter(bind(device, [kernel for phase in phases for level in phase for kernel in level], places))

        def staged(levels: Sequence[Sequence[Kernel]]) -> list[list[Dispatch]]:
            return [stage for level in levels for stage in stages(itertools.islice(bound, len(level)))]

        setup, self.step, commit = map(staged, phases)
        self.commit = [dispatch for stage in commit for dispatch in stage]
        self._setup = [Commands(device, setup)] if setup else []
        self.versions: list[int] | None = None

    def due(self) -> list[Commands]:
        """What must run before the next step, as the variables that the step only reads have changed."""
        versions = [variable.version for variable in self.blueprint.setup_variables]
        stale, self.versions = versions != self.versions, versions
        return self._setup if stale else []
