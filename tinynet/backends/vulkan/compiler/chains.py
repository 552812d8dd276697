"""Vertical fusion: consecutive kernels in one dispatch, in which each workgroup carries a few samples through them all.

Input: groups in order, with their stages. Output: the stages, with some runs replaced by chains.
Between the stages of a chain a workgroup waits only for itself, which costs far less than a barrier between dispatches,
and its tensors stay in shared memory or in its cache. Dynamic programming on the estimated times decides where chains
begin and end.
Invariant: no stage of a chain mixes samples, or needs anything that is computed outside from the chain's results.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.vulkan.compiler.fusion import Users
from tinynet.backends.vulkan.compiler.lowering import products
from tinynet.backends.vulkan.compiler.scheduling import descriptors
from tinynet.backends.vulkan.compiler.stages import Budget, main_stage
from tinynet.backends.vulkan.kernels.gemm import HeldOperands
from tinynet.backends.vulkan.kernels.group import Group, Key, Stage
from tinynet.backends.vulkan.kernels.powers_of_two import next_power_of_two
from tinynet.backends.vulkan.kernels.relay import as_dense, relayed_tensor, write_link
from tinynet.backends.vulkan.kernels.tensors import Method, PlanTensors
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.machine import WARP
from tinynet.backends.vulkan.spirv.indices import Index
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS
from tinynet.ir.tensor import Tensor
from tinynet.ops.augmentation import roll_batch
from tinynet.passes.loops import loop
from tinynet.passes.memory_plan import LiveRange, assign_offsets

# The size of a chain's workgroup depends on the kernel of its linear ops.
_DIRECT_THREADS, _SOFTWARE_THREADS = 512, 32
_MATRIX_WARPS, _FLOAT32_WARPS = 8, 4

_GEMM_SAMPLES = 8  # with fewer for each workgroup, fragments would be mostly empty
_MAX_SAMPLES = 128
_MAX_STAGES = 16  # a chain is one pipeline, which a driver compiles on one thread
_FORCING = 1e9  # nanoseconds that `PlanOptions.chains` adds to each stage outside a chain
_MAX_TURNS = 64  # the workgroups of a stage, whose work the one workgroup of a chain does in turn
_REDUCTION_WORDS = 2  # of shared memory for each thread, which the GEMMs of a chain leave to its reductions


def chain_budget(groups: Sequence[Group], plan: PlanTensors) -> Budget:
    """The samples, shared memory and threads of one workgroup, in any chain of these groups."""
    machine = plan.machine
    samples = min(next_power_of_two(ceil_div(plan.batch, machine.units)), _MAX_SAMPLES)
    any_gemm = any(plan.methods.get(group.anchor) is Method.GEMM for group in groups if group.anchor is not None)
    if any_gemm and (samples >= _GEMM_SAMPLES or plan.options.chains):
        threads = _MATRIX_WARPS * machine.subgroup_size if machine.matrices else _FLOAT32_WARPS * WARP
        threads = min(threads, machine.max_threads)
        return Budget(
            samples, replace(machine, shared_words=machine.shared_words - _REDUCTION_WORDS * threads), threads
        )
    return Budget(
        samples, machine, min(_SOFTWARE_THREADS if machine.software else _DIRECT_THREADS, machine.max_threads)
    )


def _has_gemms(budget: Budget, plan: PlanTensors) -> bool:
    """Whether a chain's linear ops take the GEMM kernel. Only then does `chain_budget` set shared memory aside."""
    return budget.machine.shared_words < plan.machine.shared_words


def _link(group: Group, alone: float, budget: Budget, plan: PlanTensors) -> Stage | None:
    """The group as a stage of a chain, if it can be one and that is not plainly slower than its time `alone`."""
    machine, anchor = plan.machine, group.anchor
    with_gemm = _has_gemms(budget, plan)
    mixes_samples = 0 in (group.axes or ()) or any(member.op is roll_batch for member in group.members)
    if mixes_samples or not group.space.batched or group.split or group.space.op is loop:
        return None
    if anchor is not None:
        if plan.methods[anchor] is not (Method.GEMM if with_gemm else Method.DIRECT):
            return None
        per_product = machine.stream.matrix_product if with_gemm else machine.stream.float_product
        least = products(anchor, budget.samples) * per_product
        if least > alone + 2 * machine.stream.barrier and not plan.options.chains:
            return None
    stage = main_stage(group, plan, budget)
    if stage is None or stage.workgroups > _MAX_TURNS:
        return None
    return None if with_gemm and anchor is None and stage.shared_words > _REDUCTION_WORDS * stage.threads else stage


def _on_chip(links: Sequence[Stage], budget: Budget, plan: PlanTensors) -> dict[Tensor, int]:
    """Places in shared memory, after the stages' own scratch, for the tensors that pass between stages and fit."""
    start = round_up(max(link.shared_words for link in links), VECTOR_WORDS)
    if _has_gemms(budget, plan):  # GEMMs take all of it, and relay their operands instead
        return {}
    ranges = {}
    for first, link in enumerate(links):
        for x in link.writes:
            readers = [last for last, other in enumerate(links) if x in set(other.reads)]
            if readers and isinstance(x, Tensor) and x not in plan.elements and x not in set(link.coherent):
                ranges[x] = LiveRange(x.size * budget.samples, first, readers[-1])
    chosen: dict[Tensor, LiveRange] = {}
    for x in sorted(ranges, key=lambda x: ranges[x].size * (1 + ranges[x].last - ranges[x].first)):
        if start + assign_offsets(chosen | {x: ranges[x]}, VECTOR_WORDS)[1] <= plan.machine.shared_words:
            chosen[x] = ranges[x]
    return {x: start + offset for x, offset in assign_offsets(chosen, VECTOR_WORDS)[0].items()}


def _relays(links: Sequence[Stage], users: Users) -> dict[Stage, Tensor]:
    """The links that have a tensor from the registers of the link before, and need not load it at all."""
    found: dict[Stage, Tensor] = {}
    for first, second in itertools.pairwise(map(as_dense, links)):
        x = relayed_tensor(first, second) if first and second else None
        if second and x is not None and users[x].intersection(second.writes) == {second.epilogue.anchor}:
            found[second] = x
    return found


def chain_stage(links: Sequence[Stage], budget: Budget, users: Users, plan: PlanTensors) -> Stage:
    """One stage that runs the `links` in a row, with a barrier of the workgroup between each two."""
    on_chip, relays = _on_chip(links, budget, plan), _relays(links, users)
    loads = {link: [x for x in link.reads if x is not relays.get(link)] for link in links}
    written = dict.fromkeys(x for link in links for x in link.writes)
    reads = dict.fromkeys(x for link in links for x in loads[link])
    private = {x for x in on_chip if users[x] <= written.keys()}
    private |= {x for x in relays.values() if users[x] <= written.keys() and x not in reads}
    coherent = [x for x in written if x in reads and x not in on_chip]

    def write(access: TensorAccess, workgroup: Index) -> None:
        shader, first_sample = access.shader, workgroup * budget.samples
        own = replace(access, batch=budget.samples, first_sample=first_sample, on_chip=on_chip, private=private)
        unfenced, held = set[Key](), HeldOperands()
        for link, following in itertools.zip_longest(links, map(as_dense, links[1:])):
            if link is not links[0]:  # waiting for stores to global memory is slow, so it is put off until needed
                fence = not unfenced.isdisjoint(loads[link])
                shader.barrier(buffers=fence)
                unfenced = set() if fence else unfenced
            with shader.scope(), shader.loop(link.workgroups) as turn:
                if dense := as_dense(link):
                    held = write_link(own, dense, held, following, budget.machine.shared_words)
                else:
                    link.write(own, turn)
                if link.workgroups > 1 and link.shared_words:
                    shader.barrier()
            unfenced.update(set(link.writes).intersection(coherent))

    label = "".join(f"\n      {link.label}" + f", {link.workgroups} turns" * (link.workgroups > 1) for link in links)
    held_tensors = len(on_chip) + len(relays)
    assert budget.threads is not None
    return Stage(
        f"chain of {len(links)} stages on {budget.samples} of the samples, {held_tensors} tensors on chip:{label}",
        budget.threads,
        ceil_div(plan.batch, budget.samples),
        sum(link.nanoseconds for link in links),
        write,
        subgroups=any(link.subgroups for link in links),
        reads=[x for x in reads if x not in written],
        writes=list(written),
        coherent=[*coherent, *(x for link in links for x in link.coherent)],
    )


def _path(groups: Sequence[Group]) -> list[Group]:
    """The batched work that other batched work is tied to. Checks of inputs and weight gradients run beside it."""
    batched = [group for group in groups if any(x.batched for x in group.stored)]
    needed = {x for group in batched for x in group.loads}
    made = {x for group in batched for x in group.members}
    return [group for group in batched if not (needed.isdisjoint(group.members) and made.isdisjoint(group.loads))]


def _legal_ends(
    groups: Sequence[Group], links: Mapping[Group, Stage | None], first: Group, plan: PlanTensors
) -> Iterator[Group]:
    """The groups of the path, from `first` on, for as long as one chain can hold them."""
    inside: set[Tensor] = set()
    outside: set[Tensor] = set()  # what other groups compute from the chain's results
    keys: list[Tensor] = []
    for group in groups[groups.index(first) :]:
        if group not in links:
            if not (inside.isdisjoint(group.loads) and outside.isdisjoint(group.loads)):
                outside.update(group.members)
            continue
        keys += [*group.loads, *(group.members if group.passes > 1 else group.stored)]
        if (
            links[group] is None
            or not outside.isdisjoint(group.loads)
            or descriptors(keys, plan) > plan.machine.max_buffers
        ):
            return
        inside.update(group.members)
        yield group


def chained(stages: Mapping[Group, Sequence[Stage]], users: Users, plan: PlanTensors) -> list[Stage]:
    """The stages of all groups, with a chain in place of each run that is estimated to be quicker as one."""
    machine, costs, groups = plan.machine, plan.machine.stream, list(stages)
    allowed = not machine.software if plan.options.chains is None else plan.options.chains
    if not allowed or not machine.vulkan_memory_model:
        return [stage for group in groups for stage in stages[group]]
    budget, path = chain_budget(groups, plan), _path(groups)
    waves = ceil_div(ceil_div(plan.batch, budget.samples), machine.units)
    links = {group: _link(group, stages[group][0].nanoseconds, budget, plan) for group in path}

    # best[i] is the least time of path[i:], and runs[i] are the stages of the chain that then starts at i.
    best, runs = [0.0] * (len(path) + 1), [list[Stage]() for _ in path]
    for first in reversed(range(len(path))):
        group = path[first]
        shares_barrier = first > 0 and group.level == path[first - 1].level
        alone = sum(stage.nanoseconds + costs.barrier for stage in stages[group]) - costs.barrier * shares_barrier
        best[first] = alone + best[first + 1] + _FORCING * bool(plan.options.chains)
        legal = itertools.islice(_legal_ends(groups, links, group, plan), _MAX_STAGES)
        run, time = list[Stage](), costs.barrier
        for link in filter(None, map(links.get, legal)):
            run.append(link)
            time += waves * max(link.nanoseconds - costs.chain_saving, costs.chain_link)
            if len(run) > 1 and time + best[first + len(run)] < best[first]:
                best[first], runs[first] = time + best[first + len(run)], list(run)

    result, linked, first = [], set[Group](), 0
    while first < len(path):
        if run := runs[first]:
            result.append(chain_stage(run, budget, users, plan))
            linked.update(path[first : first + len(run)])
        first += max(len(run), 1)
    return result + [stage for group in groups if group not in linked for stage in stages[group]]
