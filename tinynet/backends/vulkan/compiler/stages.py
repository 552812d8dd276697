"""Giving each group its kernel and tile.

Input: a group. Output: its stage, and a second one if workgroups leave partial results.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.compiler.direct_search import chained_direct_tiles, direct_tiles
from tinynet.backends.vulkan.compiler.gemm_search import gemm_tiles
from tinynet.backends.vulkan.compiler.lowering import engine_for
from tinynet.backends.vulkan.compiler.materialization import Formula
from tinynet.backends.vulkan.kernels.direct import DirectTile, direct_stage
from tinynet.backends.vulkan.kernels.direct_problem import direct_problem
from tinynet.backends.vulkan.kernels.elementwise import elementwise_stage
from tinynet.backends.vulkan.kernels.gemm import GemmStage, gemm_stage
from tinynet.backends.vulkan.kernels.gemm_problem import gemm_problems
from tinynet.backends.vulkan.kernels.gemm_tile import GemmTile
from tinynet.backends.vulkan.kernels.group import Group, Key, Stage
from tinynet.backends.vulkan.kernels.reduction import finishing_stage, reduction_stage
from tinynet.backends.vulkan.kernels.tensors import Method, PlanTensors
from tinynet.backends.vulkan.machine import Machine
from tinynet.ir.tensor import Tensor
from tinynet.ops.movement import storage

_OFFERED_TILES = 2048  # to `PlanOptions.choose_tile`


class Budget(NamedTuple):
    """What a stage may use."""

    samples: int  # the batch, or a workgroup's part of it in a chain
    machine: Machine
    threads: int | None = None  # of the one workgroup, in a chain
    split_cost: float = math.inf  # the nanoseconds that a second dispatch would add


class Offer(NamedTuple):
    """A tile that a search has found, with its estimated time."""

    nanoseconds: float
    key: Any  # what the cost model was given
    tile: list[int]
    problem: Any  # what the kernel is given


def _offered(plan: PlanTensors) -> int:
    return _OFFERED_TILES if plan.options.choose_tile else 1


def _choose(offers: list[Offer], plan: PlanTensors) -> Offer | None:
    if not offers:
        return None
    offers.sort(key=lambda offer: offer.nanoseconds)
    return offers[plan.options.choose_tile(offers) if plan.options.choose_tile else 0]


def _gemm_stage(group: Group, anchor: Tensor, plan: PlanTensors, budget: Budget) -> Stage | None:
    engine, problems = engine_for(anchor, plan), gemm_problems(anchor, budget.samples)
    assert engine is not None
    split_cost = None if budget.threads or group.axes else budget.split_cost
    offers: list[Offer] = []
    for problem in problems:
        shape = problem.shape(plan)._replace(epilogue=group.cost)
        if problem is problems[0] or (shape.taps > 1 and shape.columns > 1):
            found = gemm_tiles(
                shape, engine, budget.machine, split_cost, budget.threads, bool(group.axes), _offered(plan)
            )
            offers += [
                Offer(time, (shape, engine), tile, problem)
                for tile, time in zip(*(a.tolist() for a in found), strict=True)
            ]
    offer = _choose(offers, plan)
    return offer and gemm_stage(
        group, plan, budget.samples, offer.problem, engine, GemmTile(*offer.tile), offer.nanoseconds
    )


def _direct_stage(group: Group, anchor: Tensor, plan: PlanTensors, budget: Budget) -> Stage | None:
    weight = anchor.inputs[1]
    problem = direct_problem(anchor, budget.samples, packed=not weight.batched and storage(weight) in plan.innermost)
    if budget.threads:
        found = chained_direct_tiles(problem, budget.machine, budget.threads, _offered(plan))
    else:
        found = direct_tiles(problem, budget.machine, budget.split_cost, _offered(plan))
    offer = _choose(
        [Offer(time, problem, tile, problem) for tile, time in zip(*(a.tolist() for a in found), strict=True)], plan
    )
    return offer and direct_stage(group, plan, budget.samples, problem, DirectTile(*offer.tile), offer.nanoseconds)


def main_stage(group: Group, plan: PlanTensors, budget: Budget) -> Stage | None:
    """A group's stage, without the second one that merges partial results; None if no tile fits the budget."""
    if group.anchor is not None:
        build = _gemm_stage if plan.methods[group.anchor] is Method.GEMM else _direct_stage
        stage = build(group, group.anchor, plan, budget)
    else:
        stage = (elementwise_stage if group.axes is None else reduction_stage)(
            group, plan, budget.samples, budget.threads
        )
    if stage:
        stage.reads, stage.writes = list(group.loads), list(group.members)
        light = group.anchor is None and group.terms == group.passes == 1
        # A dispatch has the registers of its most demanding stage, which must still leave room for two workgroups.
        paired = 2 * stage.threads * plan.machine.thread_registers <= plan.machine.unit_registers
        stage.mergeable = light or (isinstance(stage, GemmStage) and (paired or budget.machine.tenants > 1))
    return stage


def stages_of(group: Group, plan: PlanTensors, formulas: Mapping[Tensor, Formula], share: Machine) -> list[Stage]:
    """The one or two stages of a group that has this `share` of the device."""
    costs = plan.machine.stream
    split_cost = costs.barrier + costs.turn_latency * 2 if group.awaited else costs.side_barrier
    stage = main_stage(group, plan, Budget(plan.batch, share, split_cost=split_cost))
    assert stage is not None
    stage.waves = ceil_div(stage.workgroups, share.units)
    partials = stage.partials
    if partials is None:
        return [stage]

    def loads(members: Iterable[Tensor]) -> list[Key]:
        return list(dict.fromkeys(x for member in members for x in formulas[member].loads if x not in group.members))

    second, reduced = finishing_stage(group, partials, plan.machine), set(partials.totals.nodes)
    second.reads = [partials, *loads(x for x in partials.members if x not in reduced)]
    second.writes = list(partials.members)
    first = [x for x in group.members if x not in second.writes or x in reduced]
    stage.reads, stage.writes = loads(first), [partials, *(x for x in first if x not in reduced)]
    return [stage, second]
