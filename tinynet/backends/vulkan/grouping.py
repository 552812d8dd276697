"""Gathering tensors into dispatches, and those into levels that a barrier separates.

A barrier costs more than most kernels of a small network, so a tensor joins the dispatch that computes its latest
input whenever the thread that needs that input already has it in a register.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tinynet.backends.vulkan.expression import MAX_LENGTH, MAX_PASSES, MAX_TOTALS, Context, Group
from tinynet.backends.vulkan.kernels import kernels_of
from tinynet.backends.vulkan.patterns import broadcast_pattern, count, identity, rows_and_columns, words
from tinynet.ir.tensor import Tensor, topological
from tinynet.ops.integer import quantize
from tinynet.ops.modes import hashed
from tinynet.ops.movement import MOVES, storage
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.reductions import REDUCTIONS
from tinynet.passes.recomputation import wrongly_repeated

Users: TypeAlias = Mapping[Tensor, set[Tensor | None]]  # None stands for whatever is outside the program


def _behind(tensors: Sequence[Tensor], context: Context) -> list[Tensor]:
    sources = (x for tensor in tensors for x in tensor.inputs)
    return topological(sources, inputs_of=lambda x: () if x in context.named else x.inputs)


def loads(tensor: Tensor, context: Context) -> list[Tensor]:
    """The named tensors that one is computed from."""
    return [x for x in _behind([tensor], context) if x in context.named]


def kept(group: Group, users: Users) -> set[Tensor]:
    """The members that must be stored."""
    return {member for member in group.members if not users[member] <= group.members.keys()}


def _empty_group(tensor: Tensor, level: int, batch: int) -> Group:
    if tensor.op in REDUCTIONS:
        rows, columns = rows_and_columns(tensor, batch)
        return Group(level, words(tensor.inputs[0], batch), None, rows, columns, tensor.attrs.get("splits", 1))
    pointwise = tensor.op in POINTWISE or tensor.op in (hashed, quantize)
    return Group(level, words(tensor, batch), None if pointwise else tensor)


def _joined(group: Group, tensor: Tensor, own: Group, sources: Sequence[Tensor], batch: int) -> Group | None:
    """`group` with `tensor` in it, if each of its sources in the group is at hand where the tensor needs it."""
    if own.producer is not None or (group.producer is not None and group.producer.op in MOVES):
        return None
    reduces = own.columns is not None
    if reduces and (own.size, own.rows, own.columns, own.splits) != (
        group.size,
        group.rows,
        group.columns,
        group.splits,
    ):
        return None
    space = tensor.inputs[0] if reduces else tensor
    inside = [(storage(x), broadcast_pattern(x, space, batch)) for x in sources if storage(x) in group.members]
    if inside and group.splits > 1:
        return None
    waits = max((group.members[x] for x, _ in inside), default=0) + reduces
    per_row = reduces or bool(
        inside
        and own.size == count(group.rows)
        and all(x in group.per_row and pattern == identity(own.size) for x, pattern in inside)
    )
    at_hand = all(pattern == (group.rows if x in group.per_row else identity(group.size)) for x, pattern in inside)
    if (reduces or not per_row) and not (own.size == group.size and at_hand):
        return None
    totals = sum(member.op in REDUCTIONS and passes == waits for member, passes in group.members.items())
    if waits + (not per_row) > MAX_PASSES or totals + reduces > MAX_TOTALS:
        return None
    return replace(
        group, members=group.members | {tensor: waits}, per_row=group.per_row | ({tensor} if per_row else set())
    )


def _fits(group: Group, context: Context, stored: Container[Tensor]) -> bool:
    (kernel,) = kernels_of(group, context, stored)
    return len(kernel.code) <= 2 * MAX_LENGTH and kernel.inputs.count + kernel.outputs.count < context.limits.buffers


def group_of_its_own(tensors: Sequence[Tensor], level: int, batch: int) -> Group:
    """For one tensor, or for the pointwise outputs of one loop."""
    group = _empty_group(tensors[0], level, batch)
    reduces = group.columns is not None
    return replace(group, members=dict.fromkeys(tensors, int(reduces)), per_row=set(tensors if reduces else ()))


def shorten(tensors: Sequence[Tensor], context: Context) -> None:
    """Name values inside an expression until it, and each of those, fits a dispatch."""
    group = group_of_its_own(tensors, 0, context.batch)
    while (inner := [x for x in _behind(tensors, context) if x not in context.named]) and not _fits(
        group, context, tensors
    ):
        middle = inner[len(inner) // 2]
        context.named.add(middle)
        shorten([middle], context)


def name_values(loops: Sequence[Sequence[Tensor]], nodes: Sequence[Tensor], context: Context) -> None:
    """Name values until each loop fits a dispatch, and no two dispatches repeat what must be computed once."""
    given = set(context.named)
    while True:
        for loop in loops:
            shorten(loop, context)
        dispatches = [*loops, *([x] for x in context.named - given)]
        inlined = ([x for x in _behind(tensors, context) if x not in context.named] for tensors in dispatches)
        if not (more := wrongly_repeated(inlined, nodes)):
            return
        context.named.update(more)
        loops = [*loops, *([x] for x in nodes if x in more)]


def grouped(tensors: Iterable[Tensor], context: Context, users: Users) -> list[Group]:
    """Groups for tensors that come in order, each at the first level that its inputs allow."""
    group_of: dict[Tensor, Group] = {}
    levels: defaultdict[int, list[Group]] = defaultdict(list)
    for tensor in tensors:
        sources = loads(tensor, context)
        before = {group_of[x] for x in map(storage, sources) if x in group_of}
        level = max((group.level for group in before), default=0)
        own = group_of_its_own([tensor], level + 1, context.batch)
        latest = [group for group in before if group.level == level]
        alike = [g for g in levels[level + 1] if g.producer is None and (g.columns is None) == (own.columns is None)]
        for group in [*latest * (len(latest) == 1), *alike]:
            joined = _joined(group, tensor, own, sources, context.batch)
            if joined and _fits(joined, context, kept(joined, users)):
                group.members, group.per_row = joined.members, joined.per_row
                break
        else:
            group = own
            levels[group.level].append(group)
        group_of[tensor] = group
    return [group for level in sorted(levels) for group in levels[level]]
