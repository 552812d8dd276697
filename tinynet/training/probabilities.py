"""Telling probabilities from logits by the ops at the end of a network, and taking their logarithms accurately."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinynet import ops
from tinynet._util.intmath import ceil_div
from tinynet.backends.reference import evaluate
from tinynet.ir.rewrite import rewrite
from tinynet.ir.tensor import Array, Op, Shape, Tensor, constant, input_, scalar, topological
from tinynet.ir.variable import Variable
from tinynet.layers.tracing import layer_output
from tinynet.ops.movement import index, pad
from tinynet.ops.padding import pad_with_copies
from tinynet.ops.pointwise import add, divide, greater, multiply
from tinynet.ops.pooling import avg_pool, max_pool
from tinynet.ops.reductions import resolve_axes
from tinynet.passes.lower import lower

# Markers return their first input. Only training graphs still have `by_mode`, whose first input is the training branch.
_MARKERS = layer_output, ops.by_mode, ops.track
_MOVEMENTS = ops.reshape, ops.transpose, index, ops.upsample, ops.pixel_shuffle
_SELECTIONS = *_MOVEMENTS, max_pool, ops.max
_JOINS = ops.concat, ops.maximum, ops.minimum, ops.where
_RANGE_PRESERVING = (
    *_MARKERS,
    *_SELECTIONS,
    *_JOINS,
    ops.mean,
    avg_pool,
    ops.upsample_linear,
    pad,
    pad_with_copies,
    ops.stop_gradient,
)
_NORMALIZERS = ops.sigmoid, ops.softmax
_ACTIVATION_PARTS = ops.exp, ops.tanh, ops.log_softmax, ops.clip  # What users write their own from.

_MIN_PROBABILITY = 1e-30  # Under a logarithm. The gradient has its reciprocal, which is far from overflow.
_TOLERANCE = 1e-6
_SUM_TOLERANCE = 1e-4
_PROBE_VALUES = 2**14
_PROBE_SPREAD = 8.0  # The standard deviation of the probe's logits, which brings sigmoids close to 0 and to 1.


class _Facts(NamedTuple):
    """What a forward data-flow analysis knows about a tensor's values."""

    activations: frozenset[Op[...]] = frozenset()  # Those that it is computed from, with no learned op after them.
    parameter_free: bool = False  # Whether it is a formula of those activations' results and constants alone.
    in_unit_range: bool = False  # Whether it is certain to lie in 0..1.
    mixed: bool = False  # Whether it holds probabilities beside other values.


def _value_inputs(node: Tensor) -> Sequence[Tensor]:
    """Return the inputs whose values flow into a node's. The analysis stops at activations and at learned ops."""
    if node.op in _MARKERS:
        return node.inputs[:1]
    if node.op in (*_NORMALIZERS, greater, ops.equal) or any(isinstance(x, Variable) for x in node.inputs):
        return ()
    return node.inputs[1:] if node.op is ops.where else node.inputs


def skip_markers(node: Tensor) -> Tensor:
    """Return the first tensor behind `node` that is not a marker."""
    while node.op in _MARKERS:
        node = node.inputs[0]
    return node


def final_node(output: Tensor) -> Tensor:
    """Return the op that computes an output's values, skipping those that only move or select values."""
    while output.op in _SELECTIONS or output.op in _MARKERS:
        output = output.inputs[0]
    return output


def _facts_of(node: Tensor, operands: list[_Facts]) -> _Facts:
    """Derive a node's facts from those of its `_value_inputs`."""
    if node.op in _NORMALIZERS:
        return _Facts(frozenset([node.op]), True, True)
    if node.op in (greater, ops.equal):
        return _Facts(parameter_free=True, in_unit_range=True)
    if node.op is constant:
        return _Facts(
            parameter_free=True, in_unit_range=bool(0 <= node.attrs["value"].min() <= node.attrs["value"].max() <= 1)
        )
    activations = frozenset[Op[...]]().union(*(x.activations for x in operands))
    if node.op is ops.clip and 0 <= node.attrs["low"] <= node.attrs["high"] <= 1:
        return _Facts(activations or frozenset([node.op]), True, True)
    if operands and all(x.parameter_free for x in operands):
        in_unit_range = (node.op in _RANGE_PRESERVING or node.op is multiply) and all(x.in_unit_range for x in operands)
        return _Facts(activations, True, in_unit_range)
    masked = node.op is multiply and any(final_node(x).op is input_ for x in node.inputs)
    if node.op in _RANGE_PRESERVING or masked:
        return _Facts(mixed=any(x.mixed or (x.in_unit_range and x.activations) for x in operands))
    return _Facts()


def _analyze(output: Tensor) -> dict[Tensor, _Facts]:
    facts: dict[Tensor, _Facts] = {}
    for node in topological([output], (), _value_inputs):
        facts[node] = _facts_of(node, [facts[x] for x in _value_inputs(node)])
    return facts


def _probe(nodes: Sequence[Tensor]) -> Array:
    """Evaluate a parameter-free formula of activations on random logits, to find its range.

    `nodes` is the formula in topological order. Any other tensor that they read is replaced by random values.
    Interval arithmetic cannot do this: it does not see that `g * a + (1 - g) * b` or `p / sum(p)` stays within 0..1.
    """
    rng = np.random.default_rng(0)
    samples = ceil_div(_PROBE_VALUES, max(node.size for node in nodes))
    read = dict.fromkeys(x for node in nodes for x in (node.inputs[:1] if node.op in _MARKERS else node.inputs))
    formula = set(nodes)
    stand_ins = {
        x: Tensor(input_, (), {"shape": x.shape}, *x.spec) for x in read if x not in formula and x.op is not constant
    }
    feeds = {x: rng.normal(0, _PROBE_SPREAD, (samples, *x.shape) if x.batched else x.shape) for x in stand_ins.values()}
    return evaluate(lower(rewrite(nodes[-1:], skip_markers, stand_ins)), feeds, samples, np.float64)[0]


class OutputSemantics(NamedTuple):
    """What a tensor holds: probabilities if there are `activations`, and otherwise logits.

    If it is neither, `ambiguity` says why, as a clause for an error message.
    """

    activations: frozenset[Op[...]] = frozenset()
    ambiguity: str = ""


def _written_out_activations(output: Tensor) -> frozenset[Op[...]]:
    """Recognise probabilities that were made without the built-in ops, such as `(tanh(x) + 1) / 2` or `e / sum(e)`.

    Those that sum to 1 over the channels count as a softmax, and other values within 0..1 as a clip to that range.
    """

    def formula_inputs(node: Tensor) -> Sequence[Tensor]:
        if node.op is ops.exp and skip_markers(node.inputs[0]).op is ops.log_softmax:
            return node.inputs
        return () if node.op in _ACTIVATION_PARTS else _value_inputs(node)

    nodes = topological([output], (), formula_inputs)
    sources = {node.op for node in nodes if not formula_inputs(node)} - {constant}
    if not sources or not sources.issubset(_ACTIVATION_PARTS) or not output.batched or not output.shape:
        return frozenset()
    results = _probe(nodes)
    if not -_TOLERANCE <= results.min() <= results.max() <= 1 + _TOLERANCE:
        return frozenset()
    is_distribution = output.shape[0] > 1 and np.allclose(results.sum(1), 1, rtol=_SUM_TOLERANCE)
    return frozenset([ops.softmax if is_distribution else ops.clip])


def output_semantics(output: Tensor) -> OutputSemantics:
    """Decide from the last ops of a graph whether its output is probabilities or logits."""
    facts = _analyze(output)
    values = facts[output]
    if values.mixed:
        return OutputSemantics(
            ambiguity="mixes probabilities with other values (to mask them, use tn.ops.where(mask, p, 0))"
        )
    if not values.activations:
        return OutputSemantics(_written_out_activations(output))
    if values.in_unit_range:
        return OutputSemantics(values.activations)
    results = _probe(
        topological([output], (), lambda node: [x for x in _value_inputs(node) if facts[x].parameter_free])
    )
    if not results.min() >= -_TOLERANCE:  # Negative values, such as log-probabilities, serve as logits.
        return OutputSemantics()
    if results.max() > 1 + _TOLERANCE:
        return OutputSemantics(ambiguity="scales probabilities, or adds them up, to more than 1 (as dropout does)")
    return OutputSemantics(values.activations)


def sigmoid_logits(output: Tensor) -> Tensor | None:
    """Return the logits of an output that only moves, selects or joins the results of sigmoids, and otherwise None."""
    logits: dict[Tensor, Tensor] = {}
    for node in topological([output], (), _value_inputs):
        if node.op is ops.sigmoid:
            logits[node] = node.inputs[0]
        elif node.op in _MARKERS and node.inputs[0] in logits:
            logits[node] = logits[node.inputs[0]]
        elif (
            node.op in (*_SELECTIONS, *_JOINS) and _value_inputs(node) and all(x in logits for x in _value_inputs(node))
        ):
            condition = node.inputs[:1] if node.op is ops.where else ()
            logits[node] = node.with_inputs([*condition, *(logits[x] for x in _value_inputs(node))])
        else:
            return None
    return logits[output]


def _keeps_channels(node: Tensor) -> bool:
    """Return whether a node only moves or selects pixels, and leaves each value in its channel."""
    if node.op is index:
        return tuple(node.attrs["items"][:1]) == ((None, None, None),)
    return node.op in (ops.reshape, ops.upsample) and node.shape[:1] == node.inputs[0].shape[:1]


def _softmax_axes(node: Tensor) -> Shape:
    return resolve_axes(node, node.attrs["axis"])


def _softmax_units(node: Tensor) -> int:
    """Return the number of values that a softmax makes sum to one."""
    return math.prod(node.shape[axis] for axis in _softmax_axes(node))


def softmax_logits(output: Tensor) -> Tensor | None:
    """Return the logits of a softmax over the channels, after which pixels may have been moved, and otherwise None."""
    moves, node = [], skip_markers(output)
    while _keeps_channels(node):
        moves.append(node)
        node = skip_markers(node.inputs[0])
    if node.op is not ops.softmax or _softmax_axes(node) != (0,):
        return None
    logits = node.inputs[0]
    for move in reversed(moves):
        logits = move.with_inputs([logits])
    return logits


def classes_are_channels(output: Tensor) -> bool:
    """Return whether the softmaxes behind some probabilities can have been over the axis that is now the channels."""
    nodes = topological([output], (), _value_inputs)
    used = {node.op for node in nodes}
    moved = not used.isdisjoint((ops.transpose, ops.reshape, index, ops.mean, ops.sum))
    softmaxes = [node for node in nodes if node.op is ops.softmax]
    if not softmaxes:  # One that is written out was recognised by its sum over the channels.
        return True
    return any(
        (moved or _softmax_axes(node) == (0,)) and (_softmax_units(node) == output.shape[0] or ops.concat in used)
        for node in softmaxes
    )


def log_of(probabilities: Tensor) -> Tensor:
    """Return the logarithm of probabilities, which stays finite at 0."""
    return ops.log(ops.maximum(probabilities, _MIN_PROBABILITY))


def complement(output: Tensor) -> Tensor:
    """Return 1 − output without cancellation, by using 1 − sigmoid(x) = sigmoid(−x) in each term of an average."""
    complements: dict[Tensor, tuple[float, Tensor]] = {}  # Each node equals offset − rest.
    facts = _analyze(output)
    for node in topological([output], (), lambda node: _value_inputs(node) if facts[node].parameter_free else ()):
        parts = [complements[x] for x in _value_inputs(node)] if facts[node].parameter_free else []
        complements[node] = _complement_of(node, parts)
    offset, rest = complements[output]
    return rest if math.isclose(offset, 1) else rest + (1 - offset)


def _complement_of(node: Tensor, parts: list[tuple[float, Tensor]]) -> tuple[float, Tensor]:
    """Return (offset, rest) with node = offset − rest, given the same for its inputs."""
    if node.op is ops.sigmoid:
        return 1.0, ops.sigmoid(-node.inputs[0])
    if (number := scalar(node)) is not None:
        return number, node * 0
    if parts:
        offsets, rests = zip(*parts, strict=True)
        if node.op in _MARKERS:
            return parts[0]
        if node.op in (*_MOVEMENTS, ops.concat, ops.mean, ops.upsample_linear) and len(set(offsets)) == 1:
            return offsets[0], node.with_inputs(rests)
        if node.op is add:
            return sum(offsets), rests[0] + rests[1]
        if node.op is divide and (number := scalar(node.inputs[1])):
            return offsets[0] / number, rests[0] / node.inputs[1]
        for side in (0, 1) if node.op is multiply else ():
            if (number := scalar(node.inputs[side])) is not None:
                return offsets[1 - side] * number, rests[1 - side] * node.inputs[side]
    return 1.0, 1 - node


def check_softmaxes(results: Sequence[Tensor]) -> None:
    """Refuse a softmax over one unit, or of another softmax. Building a model allows both, so that any file opens."""
    for node in topological(results):
        if node.op not in (ops.softmax, ops.log_softmax):
            continue
        if _softmax_units(node) == 1:
            raise ValueError(
                f"a {node.op.name} over axis {node.attrs['axis']} of {node.shape} has one unit, so it is a constant "
                'and nothing before it can learn; use activation="sigmoid", a unit for each class, or another axis'
            )
        if output_semantics(node.inputs[0]).activations == {ops.softmax}:
            raise ValueError(
                f"a {node.op.name} takes the probabilities of an earlier softmax for logits; leave one of the two "
                "out, or take tn.ops.log of the probabilities"
            )
