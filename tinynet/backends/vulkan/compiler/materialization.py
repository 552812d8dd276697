"""Deciding which tensors are *named*: computed once, by one kernel, and not again inside each formula that uses them.

Input: a lowered program's nodes. Output: `PlanTensors.named` and `numbers`. A named tensor reaches memory only if a
second kernel needs it, which fusion.py finds out.
Invariant: every formula fits one dispatch, and what must round alike everywhere (see passes/recomputation.py) is
computed in one place.
"""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.kernels.accumulators import ACCUMULATORS
from tinynet.backends.vulkan.kernels.expressions import MAX_UNROLLED_TERMS, stencil_terms
from tinynet.backends.vulkan.kernels.functions import FUNCTIONS
from tinynet.backends.vulkan.kernels.tensors import Method, PlanTensors, value_count
from tinynet.ir.tensor import Tensor, constant
from tinynet.ops import pooling
from tinynet.ops.augmentation import roll_batch
from tinynet.ops.convolution import gather
from tinynet.ops.indexing import take_rows
from tinynet.ops.integer import quantize
from tinynet.ops.movement import reshape, storage
from tinynet.ops.warping import warp
from tinynet.passes.loops import loop, loop_result
from tinynet.passes.recomputation import may_repeat, searched_tensors

_MAX_FORMULA_OPS, _MAX_FORMULA_LOADS = 64, 12
_OTHER_BUFFERS = 6  # of a dispatch, beside those that one formula loads
_REPEATED_OPS = 16  # a GPU has arithmetic to spare, so up to here it is cheaper to repeat a formula than to store it
_REPEATED_TRAFFIC = 1.5  # the same for what the formula loads, relative to its own size
_SAMPLE_SCALARS = 8  # a tensor with at most so many values in a sample, such as a random factor, is cheap to compute
_IDLE_THREADS = 1024  # a multiprocessor that runs at most so many threads has time to repeat that
_WINDOW_OPS = (pooling.window_max, pooling.window_argmax, pooling.window_pick, pooling.window_place)
_ALWAYS_NAMED = (ops.copy, ops.pack_weight, ops.check_finite, loop, loop_result, roll_batch, warp)


def is_anchor(node: Tensor, plan: PlanTensors) -> bool:
    """Whether it is a linear op with a kernel of its own."""
    return plan.methods.get(node, Method.STENCIL) is not Method.STENCIL


def term_count(node: Tensor, plan: PlanTensors) -> int:
    """How often one element's formula evaluates the node's input."""
    stencil = node.op in _WINDOW_OPS or plan.methods.get(node) is Method.STENCIL
    return math.prod(stencil_terms(node)) if stencil else 1


def keeps_index(node: Tensor) -> bool:
    """Whether its element number i is computed from element number i of any input of its own size."""
    return node.op in FUNCTIONS or node.op is reshape or node.op is quantize


def _reads_repeatedly(node: Tensor, x: Tensor, plan: PlanTensors) -> bool:
    """Whether the node reads each value of its input `x` more than once, so that `x` is better stored."""
    if node.op in FUNCTIONS:
        few_threads = value_count(node, plan.batch) <= plan.machine.units * _IDLE_THREADS
        if x.batched and x.size <= _SAMPLE_SCALARS and few_threads:
            return False  # each thread computing it again takes less time than a further stage and its barrier
        return (x.size < node.size or x.batched != node.batched) and storage(x).op is not ops.unfold
    if "geometry" not in node.attrs:
        return node.op in (loop, take_rows, roll_batch, warp) or is_anchor(node, plan)
    geometry = node.attrs["geometry"]
    windowed = (
        node.op in (gather, pooling.window_max, pooling.window_argmax, pooling.window_pick) and x is node.inputs[0]
    )
    disjoint = geometry.narrow_channels == geometry.groups and all(a.kernel <= a.stride for a in geometry.axes)
    return is_anchor(node, plan) or not (windowed and disjoint)


class Formula(NamedTuple):
    """What computing a tensor from named ones takes."""

    ops: dict[Tensor, int]  # each op's instructions; a view or a stencil counts those of its inputs as its own
    loads: dict[Tensor, None]
    terms: int  # of its longest stencil

    @property
    def cost(self) -> int:
        return sum(self.ops.values())


def _formula(node: Tensor, formulas: dict[Tensor, Formula], plan: PlanTensors) -> Formula:
    """A node's formula, given the `formulas` of its inputs."""
    counted: dict[Tensor, int] = {}
    loads: dict[Tensor, None] = {}
    terms = 1
    for x in node.inputs:
        if x in plan.named:
            loads[x] = None
        elif x not in plan.numbers:
            counted |= formulas[x].ops
            loads |= formulas[x].loads
            terms = max(terms, formulas[x].terms)
    if keeps_index(node):
        return Formula(counted | {node: int(node.op is not reshape)}, loads, terms)
    own = term_count(node, plan)
    return Formula({node: 1 + sum(counted.values()) * min(own, MAX_UNROLLED_TERMS)}, loads, terms * own)


def _cut_long_formulas(nodes: Sequence[Tensor], plan: PlanTensors) -> dict[Tensor, Formula]:
    """Names the costliest inputs of each formula until it is within the limits, and gives all the formulas."""
    formulas: dict[Tensor, Formula] = {}
    most_loads = min(_MAX_FORMULA_LOADS, plan.machine.max_buffers - _OTHER_BUFFERS)
    for node in nodes:
        while True:
            formula = formulas[node] = _formula(node, formulas, plan)
            inlined = [x for x in map(storage, node.inputs) if x not in plan.named and x not in plan.numbers]
            if not inlined or (formula.cost <= _MAX_FORMULA_OPS and len(formula.loads) <= most_loads):
                break
            plan.named.add(max(inlined, key=lambda x: (len(formulas[x].loads), formulas[x].cost)))
            for x in node.inputs:  # a reshape of it is now a plain load
                if x.op is reshape and storage(x) in plan.named:
                    formulas[x] = Formula({}, {storage(x): None}, 1)
    return formulas


def _name_repeated(
    nodes: Sequence[Tensor], formulas: dict[Tensor, Formula], exempt: Container[Tensor], plan: PlanTensors
) -> None:
    """Goes from results to inputs, so that naming a value spares everything behind it from being repeated."""
    searched = searched_tensors(nodes)
    sites: defaultdict[Tensor, set[Hashable]] = defaultdict(set)  # the places where a tensor's formula is written out
    for node in reversed(nodes):
        if len(sites[node]) > 1 and node.inputs and node.op is not reshape and node not in exempt:
            formula, size = formulas[node], value_count(node, plan.batch)
            traffic = sum(min(value_count(x, plan.batch), size) for x in formula.loads)
            costly = formula.cost > _REPEATED_OPS or traffic > _REPEATED_TRAFFIC * size
            inexact = node.op in FUNCTIONS and not may_repeat(node)
            if node.op is not ops.unfold and (costly or inexact or node in searched):
                plan.named.add(node)
        own = {node} if node in plan.named else sites[node]
        for x in node.inputs:
            if x not in plan.named:
                sites[x] |= own if keeps_index(node) else {(site, node) for site in own}


def name_tensors(
    nodes: Sequence[Tensor],
    wanted: Sequence[Tensor],
    fixed: Container[Tensor],
    updating: Container[Tensor],
    plan: PlanTensors,
) -> dict[Tensor, Formula]:
    """Gives every tensor's formula.

    The `fixed` tensors are computed once for many steps. The `updating` ones are only needed for new values of
    variables, which are computed side by side in one kernel.
    """
    named = plan.named = set[Tensor]()
    for node in nodes:
        if node.op is constant and (values := node.attrs["value"]).min() == values.max():
            plan.numbers[node] = float(values.flat[0])
        elif (
            not node.inputs
            or node.op in _ALWAYS_NAMED
            or node.op in ACCUMULATORS
            or is_anchor(node, plan)
            or term_count(node, plan) > 1
        ):
            named.add(node)
        for x in node.inputs:
            if _reads_repeatedly(node, x, plan) or (x in fixed and node not in fixed):
                named.add(storage(x))
    named.update(map(storage, wanted))
    named.difference_update(plan.numbers)
    while True:
        count = len(named)
        formulas = _cut_long_formulas(nodes, plan)
        _name_repeated(nodes, formulas, updating, plan)
        if len(named) == count:
            return formulas
