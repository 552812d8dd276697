"""Scheduling stages into levels and dispatches (list scheduling, as soon as possible).

Input: stages, with what each reads and writes. Output: kernels in levels.
Invariant: the kernels of a level are independent, so one barrier between two levels is enough.
"""

import graphlib
import heapq
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.gemm import GemmStage
from tinynet.backends.vulkan.kernels.group import Group, Key, Partials, Stage
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import FLAG_COUNT, Kernel, KernelWriter, TensorAccess
from tinynet.backends.vulkan.machine import MESA_TURNS, Machine
from tinynet.backends.vulkan.spirv.indices import assume_below, within
from tinynet.ir.tensor import Tensor

_MAX_MERGED = 8  # stages that run side by side in one dispatch
_LEAST_TENANT = 0.25  # of the other GEMM's time; beside a shorter one, that keeps whole multiprocessors
_WORTH_SHARING = 0.85  # the estimates leave out that kernels side by side also share the memory's bandwidth
_MAX_SIMULATED_WAVES = 8  # beyond this, several workgroups are simulated as one


def levels_of(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Each stage in the earliest level that its reads allow.

    Within a level the longest workgroups start first, so that short ones fill their tail.
    """
    writer = {key: stage for stage in stages for key in stage.writes}
    sorter = graphlib.TopologicalSorter({stage: [writer[x] for x in stage.reads if x in writer] for stage in stages})
    sorter.prepare()
    levels = []
    while ready := sorter.get_ready():
        levels.append(sorted(ready, key=lambda stage: -stage.workgroup_nanoseconds))
        sorter.done(*ready)
    return levels


def _makespan(stages: Iterable[Stage], units: int) -> float:
    """The time of stages side by side, if each workgroup takes a whole multiprocessor as soon as one is free."""
    free = [0.0] * units
    for stage in sorted(stages, key=lambda stage: -stage.workgroup_nanoseconds):
        bundle = ceil_div(stage.workgroups, _MAX_SIMULATED_WAVES * units)
        for _ in range(ceil_div(stage.workgroups, bundle)):
            heapq.heapreplace(free, free[0] + bundle * stage.workgroup_nanoseconds)
    return max(free)


def _are_like_gemms(stages: Sequence[Stage]) -> bool:
    """Whether they are two GEMMs of like size, as the two gradients of a layer are."""
    times = [stage.nanoseconds for stage in stages if isinstance(stage, GemmStage)]
    return len(stages) == len(times) == 2 and min(times) >= _LEAST_TENANT * max(times)


def share_units(
    stages: Sequence[Stage],
    alone: Mapping[Group, Sequence[Stage]],
    machine: Machine,
    retile: Callable[[Group, Machine], list[Stage]],
) -> list[Stage]:
    """The linear ops of a level run side by side, so each is tiled again for its share of the device, if that gains.

    Two GEMMs each take half of every multiprocessor, where one multiplies while the other stages or stores.
    """
    owners = {own[0]: group for group, own in alone.items() if group.anchor is not None}
    dropped, added, units = set[Stage](), list[Stage](), machine.units
    for level in levels_of(stages):
        linear = [stage for stage in level if stage in owners]
        if _are_like_gemms(linear):
            shared = [retile(owners[stage], replace(machine, tenants=len(linear))) for stage in linear]
        elif len(linear) > 1:
            total = sum(stage.nanoseconds for stage in linear)
            shares = [replace(machine, units=max(round(units * stage.nanoseconds / total), 1)) for stage in linear]
            shared = [retile(owners[stage], share) for stage, share in zip(linear, shares, strict=True)]
            if _makespan((own[0] for own in shared), units) >= _WORTH_SHARING * _makespan(linear, units):
                continue
        else:
            continue
        dropped.update(each for stage in linear for each in alone[owners[stage]])
        added += (each for own in shared for each in own)
    return [stage for stage in stages if stage not in dropped] + added


def _fill_idle_levels(levels: list[list[Stage]], units: int) -> list[list[Stage]]:
    """Stages that would crowd a GEMM and are not needed yet, such as the packing of weights, move to an idle level."""
    idle = [sum(stage.workgroups for stage in level) <= units // 2 for level in levels]
    first_use: dict[Key, int] = {}
    for number, level in enumerate(levels):
        first_use = {key: number for stage in level for key in stage.reads} | first_use
    filled = [list(level) for level in levels]
    for number, level in enumerate(levels):
        others = [stage for stage in level if not isinstance(stage, GemmStage)]
        crowding = [stage for stage in others if stage.mergeable and stage.workgroups > units]
        has_gemm = len(others) < len(level)
        for stage in crowding if has_gemm else ():
            needed = min((first_use.get(key, len(levels)) for key in stage.writes), default=0)
            if later := next((i for i in range(number + 1, needed) if idle[i]), None):
                filled[number].remove(stage)
                filled[later].append(stage)
    return filled


def descriptors(keys: Iterable[Key], plan: PlanTensors) -> int:
    """The most that a dispatch needs for these buffers, with one for a flag."""
    sizes = (key.words if isinstance(key, Partials) else plan.words(key) for key in set(keys))
    return 1 + sum(ceil_div(size, plan.machine.page_words) for size in sizes)


def _kind(stage: Stage) -> Hashable:
    """What the stages of a dispatch have in common. A light stage must not take on a GEMM's registers."""
    return stage.threads, stage.loop.engine if isinstance(stage, GemmStage) else None


def _merged(level: Sequence[Stage], plan: PlanTensors) -> list[list[Stage]]:
    """Horizontal fusion: stages of one kind share a dispatch, which saves launches and spreads them evenly."""
    dispatches: list[list[Stage]] = []
    for stage in level:
        for others in dispatches if stage.mergeable else ():
            if others[0].mergeable and _kind(others[0]) == _kind(stage) and len(others) < _MAX_MERGED:
                keys = (key for each in (*others, stage) for key in (*each.reads, *each.writes))
                if descriptors(keys, plan) <= plan.machine.max_buffers:
                    others.append(stage)
                    break
        else:
            dispatches.append([stage])
    return dispatches


def write_kernel(stages: Sequence[Stage], plan: PlanTensors, flag: int = 0) -> Kernel:
    """One dispatch in which the stages run side by side."""
    first, total = stages[0], sum(stage.workgroups for stage in stages)
    coherent = {plan.buffer_of(key)[0] if isinstance(key, Tensor) else key for key in first.coherent}
    writer = KernelWriter(plan.machine, first.threads, subgroups=first.subgroups, coherent=coherent)
    access, workgroup = TensorAccess(writer, plan, plan.batch, flag=flag), writer.workgroup(total)
    for stage in stages:
        turns_before = writer.shader.turns
        with writer.shader.when(within(workgroup, stage.workgroups)):
            stage.write(access, assume_below(workgroup, stage.workgroups))
        if plan.machine.software and (turns := writer.shader.turns - turns_before) > MESA_TURNS:
            raise ValueError(
                f"on a software device, a thread's loops take at most {MESA_TURNS:,} turns, but one kernel needs "
                f"{turns:,}; use smaller pooling windows, or the CPU back end"
            )
        workgroup -= stage.workgroups
    return replace(writer.finish(" | ".join(stage.label for stage in stages), total), repeats=first.repeats)


def write_levels(stages: Sequence[Stage], plan: PlanTensors, written: Callable[[Kernel], object]) -> list[list[Kernel]]:
    """`written` is told of each kernel at once, so that a driver can compile it while the next ones are written."""
    levels = []
    for level in _fill_idle_levels(levels_of(stages), plan.machine.units):
        kernels, checks = list[Kernel](), 0
        for dispatch in _merged(level, plan):
            kernel = write_kernel(dispatch, plan, checks % FLAG_COUNT)
            checks += any(isinstance(binding.key, int) for binding in kernel.bindings)
            if kernel.bindings:
                kernels.append(kernel)
                written(kernel)
        levels.append(kernels)
    return levels
