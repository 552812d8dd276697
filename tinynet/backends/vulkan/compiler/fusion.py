"""Operator fusion: gathering named tensors into groups, each of which is one kernel.

Input: named tensors in topological order, with their formulas. Output: groups, and which members each must store.
A barrier costs more than most kernels of a small network, so a tensor joins the group of its latest input whenever the
thread that needs that input has it in a register (epilogue fusion). Otherwise it may join a sibling that loads the same
data. Invariant: whatever a member loads comes from a lower level, so the groups have no cycle.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.compiler.formats import iteration_order
from tinynet.backends.vulkan.compiler.materialization import Formula, is_anchor, keeps_index
from tinynet.backends.vulkan.kernels.accumulators import ACCUMULATORS, reduced_axes
from tinynet.backends.vulkan.kernels.gemm_problem import merges_phases
from tinynet.backends.vulkan.kernels.group import MAX_STATE_WORDS, Group
from tinynet.backends.vulkan.kernels.reduction import MAX_TURNS, SECTOR_WORDS
from tinynet.backends.vulkan.kernels.tensors import (
    CHANNEL_AXIS,
    Layout,
    Method,
    PlanTensors,
    broadcast_from,
    dimensions,
    reshaped,
    value_count,
)
from tinynet.backends.vulkan.spirv.indices import ZERO, Coordinates, Index, flatten, variable
from tinynet.backends.vulkan.spirv.values import u32
from tinynet.ir.tensor import Tensor
from tinynet.ops.movement import reshape
from tinynet.ops.pooling import window_pick
from tinynet.ops.products import matrix_product
from tinynet.passes.loops import loop, loop_result

_MAX_PASSES = 4
_MAX_GROUP_OPS = 192
_LARGE = 2**20  # values; reading more than this a second time costs more than a barrier
_RESERVED_BUFFERS = 2  # for a check's flag and for partial results

Users: TypeAlias = Mapping[Tensor, set[Tensor | None]]  # of each named tensor; None stands for the program's caller


def users_of(computed: Sequence[Tensor], formulas: Mapping[Tensor, Formula], outputs: Sequence[Tensor]) -> Users:
    users: Users = defaultdict(set, {y: {None} for y in outputs})
    for node in computed:
        for x in formulas[node].loads:
            users[x].add(node)
    return users


def accesses(
    node: Tensor, at: Coordinates, formulas: Mapping[Tensor, Formula], plan: PlanTensors
) -> Iterator[tuple[Tensor, Index | None]]:
    """The named tensors that a node's formula loads, each with its row-major position, or None behind a view."""
    pending, seen = [(node, at)], set()
    while pending:
        user, user_at = pending.pop()
        if user.op in ACCUMULATORS:
            inputs = [(user.inputs[0], user_at)]
        elif user.op is reshape:
            (x,) = user.inputs
            inputs = [(x, reshaped(user_at, dimensions(user, plan.batch), dimensions(x, plan.batch)))]
        elif keeps_index(user):
            inputs = [(x, broadcast_from(user_at, x)) for x in user.inputs]
        elif user.op is window_pick:  # its taps are those of its own window
            wide, taps = user.inputs
            yield from ((x, None) for x in ([wide] if wide in plan.named else formulas[wide].loads))
            inputs = [(taps, user_at)]
        else:
            yield from ((x, None) for x in formulas[user].loads)
            continue
        for x, x_at in inputs:
            if x in plan.named:
                yield x, flatten(x_at, dimensions(x, plan.batch))
            elif x not in plan.numbers and (x, x_at) not in seen:
                seen.add((x, x_at))
                pending.append((x, x_at))


def any_element(space: Tensor, batch: int) -> Coordinates:
    """Coordinates that stand for every element at once."""
    return tuple(variable(u32(0), size) for size in dimensions(space, batch))


def _same_dimensions(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and x.batched == y.batched


class Fusion:
    def __init__(
        self,
        formulas: Mapping[Tensor, Formula],
        users: Users,
        awaited: Container[Tensor],
        plan: PlanTensors,
    ) -> None:
        """The `awaited` tensors are those that batched work waits for."""
        self.formulas, self.users, self.awaited, self.plan = formulas, users, awaited, plan

    def with_member(self, group: Group, tensor: Tensor, waits: int = 0, *, per_row: bool = False) -> Group:
        """A copy of the group with one more member, which `waits` for so many passes over a row."""
        formula, members = self.formulas[tensor], group.members | {tensor: waits}
        return replace(
            group,
            members=members,
            per_row=group.per_row | {tensor} if per_row else group.per_row,
            loads=group.loads | {x: None for x in formula.loads if x not in members},
            stored={x for x in members if not self.users[x] <= members.keys()},
            terms=max(group.terms, formula.terms),
            cost=sum({op: count for x in members for op, count in self.formulas[x].ops.items()}.values()),
            awaited=group.awaited or tensor in self.awaited,
        )

    def fits(self, group: Group) -> bool:
        """Whether the group is within the limits of one kernel."""
        plan = self.plan
        written = group.members if group.passes > 1 else group.stored
        buffers = {plan.homes.get(x, x) for x in (*group.loads, *written)}
        pages = sum(ceil_div(value_count(x, plan.batch), plan.machine.page_words) for x in buffers)
        return (
            pages + _RESERVED_BUFFERS <= plan.machine.max_buffers
            and group.cost <= _MAX_GROUP_OPS
            and group.passes <= _MAX_PASSES
            and all(len(group.totals(number).types) <= MAX_STATE_WORDS for number in range(group.passes))
        )

    def _must_split(self, group: Group, reduction: Tensor) -> bool:
        """Whether rows are too long for one workgroup each. A workgroup takes at least a sector of contiguous rows."""
        plan, axes = self.plan, reduced_axes(reduction)
        loads = (*group.members, *group.loads, *self.formulas[reduction].loads)
        layout = Layout.of(dimensions(group.space, plan.batch), iteration_order(group.space, (), loads, plan))
        columns = layout.only(axes).count
        rows = layout.count // columns
        together = 1 if layout.innermost in axes else min(rows, SECTOR_WORDS)
        longest = plan.options.long_row if reduction in self.awaited else plan.options.long_row // 2
        if rows == 1 and reduction not in self.awaited:  # a loss is better summed slowly than in a level of its own
            longest = plan.options.long_row * 4
        idle = ceil_div(rows, together) < 2 * plan.machine.units
        return (idle and columns * together > longest) or columns > MAX_TURNS * SECTOR_WORDS

    def _alone(self, tensor: Tensor, level: int) -> Group:
        """A new group of this one tensor."""
        if tensor.op not in ACCUMULATORS:
            return self.with_member(Group(tensor, level, tensor if is_anchor(tensor, self.plan) else None), tensor)
        group = Group(tensor.inputs[0], level, axes=reduced_axes(tensor))
        group.split = self._must_split(group, tensor)
        return self.with_member(group, tensor, 1, per_row=True)

    def _with_axes(self, group: Group, reduction: Tensor) -> Group | None:
        """The group with the axes of `reduction` as its own; None if it cannot take that on, or would not gain."""
        plan, axes, space = self.plan, reduced_axes(reduction), group.space
        if not _same_dimensions(reduction.inputs[0], space):
            return None
        if group.axes is not None:
            return group if group.axes == axes else None
        large = value_count(space, plan.batch) >= _LARGE and math.prod(space.shape[1:]) > 1
        if reduction not in self.awaited and not large:  # it can run beside later work, and would only delay this
            return None
        split = self._must_split(group, reduction)
        if group.anchor is None:
            return replace(group, axes=axes, split=split)
        # The only reductions that a linear op takes on are totals for each channel, in the GEMM kernel's epilogue.
        spatial_axes = [axis for axis, size in enumerate(space.shape, 1) if axis != CHANNEL_AXIS and size > 1]
        by_channel = axes == (0, *spatial_axes)
        joins = split and by_channel and space.batched and plan.methods[group.anchor] is Method.GEMM
        joins = joins and group.anchor.op is not matrix_product and not merges_phases(group.anchor)
        return replace(group, axes=axes, split=True) if joins else None

    def _joined(self, group: Group, tensor: Tensor) -> Group | None:
        """The group with the tensor in it, if each member that the tensor needs is in a register where it needs it."""
        plan, reduces = self.plan, tensor.op in ACCUMULATORS
        if loop in (group.space.op, tensor.op):
            return None
        if reduces:
            if (reducing := self._with_axes(group, tensor)) is None:
                return None
            group = reducing
        space, rows = dimensions(group.space, plan.batch), group.rows(plan.batch).dimensions
        at = any_element(group.space, plan.batch)
        row_at = tuple(index if size > 1 else ZERO for index, size in zip(at, rows, strict=True))
        element, row = flatten(at, space), flatten(row_at, rows)
        own = dimensions(tensor, plan.batch)

        def needed(tensor_at: Coordinates) -> list[Tensor] | None:
            """The members that the tensor reads; None if it reads any at another element or row than the thread's."""
            found = [
                (x, position) for x, position in accesses(tensor, tensor_at, self.formulas, plan) if x in group.members
            ]
            at_hand = all(position == (row if x in group.per_row else element) for x, position in found)
            return [x for x, _ in found] if at_hand else None

        if reduces or (tensor.batched == group.space.batched and tensor.size == group.space.size):
            members = needed(at if reduces else reshaped(at, space, own))
            if members is not None:
                waits = max((group.members[x] for x in members), default=0)
                return (
                    None if waits and group.split else self.with_member(group, tensor, waits + reduces, per_row=reduces)
                )
        rows_batched = group.space.batched and 0 not in (group.axes or ())
        if (
            group.axes is not None
            and not reduces
            and (tensor.batched, math.prod(own)) == (rows_batched, math.prod(rows))
        ):
            members = needed(reshaped(row_at, rows, own))
            if members and group.per_row.issuperset(members):
                return self.with_member(group, tensor, max(group.members[x] for x in members), per_row=True)
        return None

    def _is_sibling(self, group: Group, own: Group) -> bool:
        """Whether two groups have the same form and load a large tensor in common, which one kernel reads once."""
        alike = group.anchor is None and group.axes == own.axes and _same_dimensions(group.space, own.space)
        return alike and any(x.size * 4 >= own.space.size and x in group.loads for x in own.loads)

    def groups(self, tensors: Sequence[Tensor]) -> list[Group]:
        """The groups of these tensors, ordered by level. Each tensor joins the first group that can take it."""
        groups: list[Group] = []
        place: dict[Tensor, int] = {}  # of each tensor's group in `groups`
        by_level: defaultdict[int, list[int]] = defaultdict(list)

        def level_of(x: Tensor, group: Group) -> int:
            """The totals of a split group come from a second dispatch, one level later."""
            return group.level + 1 if group.split and x in group.per_row else group.level

        for tensor in tensors:
            if tensor.op is loop_result:  # a loop's group holds its results, and nothing else
                i = place[tensor] = place[tensor.inputs[0]]
                groups[i] = self.with_member(groups[i], tensor)
                continue
            sources = {x: level_of(x, groups[place[x]]) for x in self.formulas[tensor].loads if x in place}
            latest = max(sources.values(), default=0)
            own = self._alone(tensor, latest + 1)
            producers = dict.fromkeys(place[x] for x, level in sources.items() if level == latest)
            siblings = [i for i in by_level[latest + 1] if self._is_sibling(groups[i], own)]
            for i in [] if own.anchor is not None else [*producers, *siblings]:
                joined = self._joined(groups[i], tensor)
                if joined and self.fits(joined):
                    level = level_of(tensor, joined) if tensor.op not in ACCUMULATORS else joined.level
                    if all(source < level for x, source in sources.items() if place[x] != i):
                        groups[i], place[tensor] = joined, i
                        break
            else:
                place[tensor] = len(groups)
                by_level[own.level].append(len(groups))
                groups.append(own)
        for group in groups:
            self._settle_order(group)
        return sorted(groups, key=lambda group: group.level)

    def _settle_order(self, group: Group) -> None:
        """Chooses the axis along which the neighbouring threads of a finished group go."""
        stored = [x for x in group.members if x in group.stored and x not in group.per_row]
        if group.anchor is not None:
            stored.append(group.anchor)
        group.innermost = iteration_order(group.space, stored, group.loads, self.plan)
