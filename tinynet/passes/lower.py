"""Lowering a graph to the ops that a back end implements.

Input: a graph whose modes are resolved, with any mix of composite and primitive ops.
Output: a graph of primitives, and of the composites that the caller keeps.
Invariant: each output keeps its shape and its value. No two nodes are equal, and no rule below applies to any node.
Method: macro expansion, constant folding, algebraic simplification and common subexpression elimination, applied
together until a fixpoint. Nested concats are then flattened (`nested_concats.py`), and scans become `loop` ops
(`loops.py`).
"""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tinynet.ir.rewrite import Match, OpsWhere, Rule, apply_rules, expand, rule
from tinynet.ir.tensor import OPS, Op, Tensor, as_tensor, constant, scalar
from tinynet.ops.attention import attention
from tinynet.ops.movement import concat, extract, reshape
from tinynet.ops.normalization import layer_norm
from tinynet.ops.pointwise import POINTWISE, add, broadcast, broadcast_like, divide, multiply, subtract
from tinynet.ops.recurrent import recurrence
from tinynet.ops.reductions import reduce_max, reduce_sum
from tinynet.ops.scan import SCAN_OPS, scan_loop
from tinynet.passes.loops import outline_loops
from tinynet.passes.nested_concats import is_nested, simplify_nested_concats
from tinynet.passes.volumes import WINDOW_OPS, lower_volume

Expansions: TypeAlias = Mapping[Op[...], Callable[[Tensor], Tensor]]

DEFERRED_OPS = (recurrence, attention, layer_norm)  # their gradients stay whole too; see `deferred_gradients.py`
_IDENTITY_ELEMENTS = {add: 0.0, subtract: 0.0, multiply: 1.0, divide: 1.0}


def _input_is(op: Op[...]) -> Callable[[Match], bool]:
    return lambda match: match.node.inputs[0].op is op


def _keeps_type(match: Match) -> bool:
    node = match.node
    return node.inputs[0].shape == node.shape and node.inputs[0].spec == node.spec  # the first test is quicker


@rule((reshape, reduce_sum, reduce_max, broadcast), when=_keeps_type)
def drop_no_op(match: Match) -> Tensor:
    """A reshape, reduction or broadcast to the shape that its input has already is that input."""
    return match.node.inputs[0]


@rule(reshape, when=_input_is(constant))
def reshape_constant(match: Match) -> Tensor:
    """A reshaped constant is a constant."""
    return as_tensor(match.node.inputs[0].attrs["value"].reshape(match.node.shape))


@rule(reshape, when=_input_is(reshape))
def merge_reshapes(match: Match) -> Tensor:
    """Of two reshapes in a row, only the last matters."""
    return reshape(match.node.inputs[0].inputs[0], shape=match.node.shape)


@rule(extract)
def drop_whole_extract(match: Match) -> Tensor | None:
    """A slice that takes every element in order is its input."""
    (x,) = match.node.inputs
    return x if match.node.attrs["ranges"] == tuple(map(range, x.shape)) else None


def _compose_ranges(first: range, second: range) -> range:
    """The elements of `first` at the positions `second`."""
    step = first.step * second.step if len(second) > 1 else 1
    return range(first[second[0]], first[second[-1]] + (1 if step > 0 else -1), step)


@rule(extract, when=_input_is(extract))
def merge_extracts(match: Match) -> Tensor:
    """A slice of a slice is one slice. Otherwise a loop that drops one element a turn would copy the rest each time."""
    (first,) = match.node.inputs
    ranges = tuple(map(_compose_ranges, first.attrs["ranges"], match.node.attrs["ranges"]))
    return extract(first.inputs[0], ranges=ranges)


@rule(POINTWISE)
def sink_broadcast(match: Match) -> Tensor | None:
    """f(broadcast(x)) is broadcast(f(x)), which computes fewer elements."""
    node = match.node
    for candidate in node.inputs:
        if candidate.op is broadcast:
            operands = [x.inputs[0] if x.op is broadcast else x for x in node.inputs]
            return broadcast_like(node.op(*operands, **node.attrs), node)
    return None


@rule(OpsWhere(lambda op: op in POINTWISE and op is not broadcast))
def fold_constants(match: Match) -> Tensor | None:
    """A pointwise op on constants is a constant. A broadcast is left alone, since its result would be large."""
    node = match.node
    for x in node.inputs:
        if x.op is not constant:
            return None
    with np.errstate(all="ignore"):
        return as_tensor(POINTWISE[node.op](*(x.attrs["value"] for x in node.inputs)))


@rule(_IDENTITY_ELEMENTS)
def drop_identity_operand(match: Match) -> Tensor | None:
    """x + 0, 0 + x, x − 0, x·1, 1·x and x / 1 are x."""
    node = match.node
    (left, right), identity = node.inputs, _IDENTITY_ELEMENTS[node.op]
    if scalar(right) == identity:
        return broadcast_like(left, node)
    if node.op in (add, multiply) and scalar(left) == identity:
        return broadcast_like(right, node)
    return None


SIMPLIFICATIONS = (
    drop_no_op,
    reshape_constant,
    merge_reshapes,
    drop_whole_extract,
    merge_extracts,
    sink_broadcast,
    fold_constants,
    drop_identity_operand,
)


def lower(
    outputs: Sequence[Tensor],
    keep: Container[Op[...]] = (),
    expansions: Expansions | None = None,
    rules: Sequence[Rule] = (),
) -> list[Tensor]:
    """Expand the composites that are not in `keep`, and simplify the result. 3-D ops not in `keep` become 2-D.

    A back end can add to this in two ways, and what they return is lowered in turn. Its `rules` see each node first.
    Its `expansions` then take the place of the standard treatment of their ops; one that returns its node keeps it.
    """
    custom = expansions or {}
    expanded_ops = OpsWhere(lambda op: op.composite and op not in keep)
    # The "note" rules rewrite nothing. They record that a later step is needed, which saves a search of the graph.
    scans: list[Match] = []
    nested: list[Match] = []
    all_rules = [
        Rule("lower_volume", [op for op in WINDOW_OPS if op not in keep], lower_volume),
        Rule("note_scan", () if scan_loop in keep else SCAN_OPS, scans.append),
        Rule("note_nested_concat", (concat,), nested.append, lambda match: is_nested(match.node)),
        *rules,
        Rule("custom_expansion", custom, lambda match: custom[match.node.op](match.node)),
        Rule("expand_composite", expanded_ops, lambda match: expand(match.node)),
        *SIMPLIFICATIONS,
    ]
    lowered = apply_rules("lower", outputs, all_rules, fixpoint=True, merge_equal=True)
    if nested:
        lowered = simplify_nested_concats(lowered)
    return lower(outline_loops(lowered), keep, expansions, rules) if scans else lowered


def lower_for_gradients(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Expand the composites that have no gradient rule, which are differentiated through their definitions."""
    return lower(outputs, keep={scan_loop, *DEFERRED_OPS, *(op for op in OPS.values() if op.gradient)})
