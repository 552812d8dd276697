"""Grouping the new values of variables, so that each can overwrite its variable in place.

Input: for each variable, a copy of its new value. Output: groups that all run side by side, after the checks.
Invariant: a variable is only read by the group that overwrites it, and only by the thread that overwrites that element.
An optimizer's weight and moments meet this as one group. Any other new value is first computed during the step.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.compiler.fusion import Fusion, Users, accesses, any_element
from tinynet.backends.vulkan.compiler.materialization import Formula
from tinynet.backends.vulkan.compiler.scheduling import levels_of
from tinynet.backends.vulkan.kernels.group import Group, Partials, Stage
from tinynet.backends.vulkan.kernels.reduction import finishing_stage
from tinynet.backends.vulkan.kernels.tensors import PlanTensors, dimensions
from tinynet.backends.vulkan.spirv.indices import flatten
from tinynet.backends.vulkan.spirv.values import F32
from tinynet.ir.tensor import Tensor
from tinynet.ir.variable import Variable
from tinynet.ops.movement import storage

_SCATTERED_WEIGHTS = 2**14  # the most that the commit stores one by one into a packed copy


def _misaligned_loads(result: Tensor, formulas: Mapping[Tensor, Formula], plan: PlanTensors) -> set[Tensor]:
    """The named tensors that a result's formula may read at another element than the one that it computes."""
    at = any_element(result, plan.batch)
    own = flatten(at, dimensions(result, plan.batch))
    return {x for x, position in accesses(result, at, formulas, plan) if position != own or x.size != result.size}


def update_groups(formulas: Mapping[Tensor, Formula], plan: PlanTensors) -> tuple[list[Group], list[Tensor]]:
    """The groups, and the results that break the invariant. If there are any of those, the groups must not be used."""
    result_of = {home: result for result, home in plan.homes.items()}
    together = {result: [result] for result in plan.homes}
    unsafe = [result for result in plan.homes if not _misaligned_loads(result, formulas, plan).isdisjoint(result_of)]
    if unsafe:
        return [], unsafe
    for result in plan.homes:
        for x in formulas[result].loads:
            if x in result_of and (ours := together[result]) is not (theirs := together[result_of[x]]):
                ours += theirs
                together |= dict.fromkeys(theirs, ours)
    fusion = Fusion(formulas, {result: {None} for result in plan.homes}, (), plan)
    groups = []
    for results in {id(results): results for results in together.values()}.values():
        groups.append(functools.reduce(fusion.with_member, results, Group(results[0])))
        if len(results) > 1 and not fusion.fits(groups[-1]):
            unsafe += results
    return groups, unsafe


def carried_packs(nodes: Sequence[Tensor], updates: Mapping[Variable, Tensor]) -> dict[Tensor, Tensor]:
    """Packed weights that the commit can keep up to date as it goes, each with its new value.

    Those keep their order, having no taps, or are so small that scattered stores cost less than a level of the step.
    """
    packs = [node for node in nodes if node.op is ops.pack_weight]
    packs = [node for node in packs if math.prod(node.shape[2:]) == 1 or node.size <= _SCATTERED_WEIGHTS]
    return {node: updates[x] for node in packs if isinstance(x := node.inputs[0], Variable) and x in updates}


def _merging_update(
    partials: Partials, updates: Iterable[Group], formulas: Mapping[Tensor, Formula], users: Users, plan: PlanTensors
) -> Group | None:
    """The one update that reads a summed gradient, element for element, if the gradient is otherwise only checked."""
    gradient, *checks = partials.members
    readers = [update for update in updates if gradient in update.loads]
    if partials.totals.types != [F32] or len(readers) != 1 or readers[0].space.size != gradient.size:
        return None
    if any(x.op is not ops.check_finite or storage(x.inputs[0]) is not gradient for x in checks):
        return None
    results = readers[0].members
    aligned = all(gradient not in _misaligned_loads(result, formulas, plan) for result in results)
    return readers[0] if aligned and users[gradient] <= {*checks, *results} else None


def merge_in_commit(
    step: list[Stage], commit: dict[Group, Stage], formulas: Mapping[Tensor, Formula], users: Users, plan: PlanTensors
) -> tuple[list[Stage], list[Stage]]:
    """If the step's last level only merges gradients' partial sums, their updates do that instead, which saves a level.

    The checks of those gradients then apply to the partial sums.
    """
    last = levels_of(step)[-1] if step else []
    merged = [partials for stage in last for partials in stage.reads[:1] if isinstance(partials, Partials)]
    takers = {
        update: partials for partials in merged if (update := _merging_update(partials, commit, formulas, users, plan))
    }
    if len(takers) < len(last):
        return step, list(commit.values())
    for update, partials in takers.items():
        partials.checked, partials.members = len(partials.members) > 1, list(update.members)
        commit[update] = finishing_stage(update, partials, plan.machine)
        commit[update].reads, commit[update].writes = [partials, *update.loads], list(update.members)
    return [stage for stage in step if stage not in last], list(commit.values())
