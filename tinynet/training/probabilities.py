"""Telling probabilities from logits by the ops at the end of a network, and taking their logarithms accurately."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinynet import ops
from tinynet._util.intmath import ceil_div
from tinynet.backends.reference import evaluate
from tinynet.ir.tensor import Array, Op, Tensor, constant, input_, scalar, topological
from tinynet.ir.variable import Variable
from tinynet.layers.tracing import layer_output
from tinynet.ops.movement import index
from tinynet.ops.pointwise import add, divide, greater, multiply
from tinynet.passes.lower import lower

# These give their first input. Only a training graph still has `by_mode`, so its training side is the one that counts.
_MARKS = layer_output, ops.by_mode, ops.track
_MOVES = ops.reshape, ops.transpose, index, ops.upsample, ops.pixel_shuffle
_PICKS = *_MOVES, ops.max_pool, ops.max
_JOINS = ops.concat, ops.maximum, ops.minimum, ops.where
_KEEP_RANGE = *_MARKS, *_PICKS, *_JOINS, ops.mean, ops.avg_pool, ops.upsample_linear, ops.pad, ops.stop_gradient
_SQUASHES = ops.sigmoid, ops.softmax

_FLOOR = 1e-30  # of a probability under a logarithm; its reciprocal, in the gradient, is still far from overflow
_ROUNDING = 1e-6
_PROBE_VALUES = 2**14
_PROBE_SPREAD = 8.0  # wide enough that sigmoids come close to 0 and to 1


class Values(NamedTuple):
    """What is known of a tensor."""

    activations: frozenset[Op[...]] = frozenset()  # those that it is made from, with no learned op after them
    fixed: bool = False  # whether it is a formula of those activations' results and constants alone
    unit: bool = False  # whether it is sure to lie in 0..1
    mixed: bool = False  # whether it holds probabilities beside other values


def _operands(node: Tensor) -> Sequence[Tensor]:
    """The inputs whose values carry on into a node's."""
    if node.op in _MARKS:
        return node.inputs[:1]
    if node.op in (*_SQUASHES, greater, ops.equal) or any(isinstance(x, Variable) for x in node.inputs):
        return ()
    return node.inputs[1:] if node.op is ops.where else node.inputs


def past_marks(node: Tensor) -> Tensor:
    while node.op in _MARKS:
        node = node.inputs[0]
    return node


def final_node(output: Tensor) -> Tensor:
    """The op that gives a network's output its values, looking past those that only move or pick values."""
    while output.op in _PICKS or output.op in _MARKS:
        output = output.inputs[0]
    return output


def _values(node: Tensor, operands: list[Values]) -> Values:
    if node.op in _SQUASHES:
        return Values(frozenset([node.op]), True, True)
    if node.op in (greater, ops.equal):
        return Values(fixed=True, unit=True)
    if node.op is constant:
        return Values(fixed=True, unit=bool(0 <= node.attrs["value"].min() <= node.attrs["value"].max() <= 1))
    activations = frozenset[Op[...]]().union(*(x.activations for x in operands))
    if node.op is ops.clip and 0 <= node.attrs["low"] <= node.attrs["high"] <= 1:
        return Values(activations or frozenset([node.op]), True, True)
    if operands and all(x.fixed for x in operands):
        unit = (node.op in _KEEP_RANGE or node.op is multiply) and all(x.unit for x in operands)
        return Values(activations, True, unit)
    masked = node.op is multiply and any(final_node(x).op is input_ for x in node.inputs)
    if node.op in _KEEP_RANGE or masked:
        return Values(mixed=any(x.mixed or (x.unit and x.activations) for x in operands))
    return Values()


def _known(output: Tensor) -> dict[Tensor, Values]:
    known: dict[Tensor, Values] = {}
    for node in topological([output], (), _operands):
        known[node] = _values(node, [known[x] for x in _operands(node)])
    return known


def _probe(output: Tensor, known: dict[Tensor, Values]) -> Array:
    """A fixed formula's results when its activations get random inputs.

    Interval arithmetic would not do: it cannot see that `g * a + (1 - g) * b` or `p / sum(p)` stays within 0..1.
    """
    rng, given, copies = np.random.default_rng(0), {}, {}
    nodes = topological([output], (), lambda node: [x for x in _operands(node) if known[x].fixed])
    samples = ceil_div(_PROBE_VALUES, max(node.size for node in nodes))
    for node in nodes:
        for x in node.inputs[:1] if node.op in _MARKS else node.inputs:
            if x not in copies:
                copies[x] = x if x.op is constant else Tensor(input_, (), {"shape": x.shape}, *x.spec)
                if x.op is not constant:
                    given[copies[x]] = rng.normal(0, _PROBE_SPREAD, (samples, *x.shape) if x.batched else x.shape)
        marks = node.op in _MARKS
        copies[node] = copies[node.inputs[0]] if marks else node.with_inputs([copies[x] for x in node.inputs])
    return evaluate(lower([copies[output]]), given, samples, np.float64)[0]


class Ending(NamedTuple):
    """What a tensor holds: probabilities from `activations`, or else logits, unless there is a `doubt`."""

    activations: frozenset[Op[...]] = frozenset()
    doubt: str = ""


def ending(output: Tensor) -> Ending:
    known = _known(output)
    values = known[output]
    if values.mixed:
        return Ending(doubt="mixes probabilities with other values (to mask them, use tn.ops.where(mask, p, 0))")
    if values.unit or not values.activations:
        return Ending(values.activations)
    results = _probe(output, known)
    if not results.min() >= -_ROUNDING:  # such as logarithms of probabilities
        return Ending()
    if results.max() > 1 + _ROUNDING:
        return Ending(doubt="scales probabilities, or adds them up, to more than 1 (as dropout does)")
    return Ending(values.activations)


def sigmoid_logits(output: Tensor) -> Tensor | None:
    """The logits of a tensor that is made of sigmoids which are only moved, picked or joined."""
    logits: dict[Tensor, Tensor] = {}
    for node in topological([output], (), _operands):
        if node.op is ops.sigmoid:
            logits[node] = node.inputs[0]
        elif node.op in _MARKS and node.inputs[0] in logits:
            logits[node] = logits[node.inputs[0]]
        elif node.op in (*_PICKS, *_JOINS) and _operands(node) and all(x in logits for x in _operands(node)):
            condition = node.inputs[:1] if node.op is ops.where else ()
            logits[node] = node.with_inputs([*condition, *(logits[x] for x in _operands(node))])
        else:
            return None
    return logits[output]


def _keeps_channels(node: Tensor) -> bool:
    if node.op is index:
        return tuple(node.attrs["items"][:1]) == ((None, None, None),)
    return node.op in (ops.reshape, ops.upsample) and node.shape[:1] == node.inputs[0].shape[:1]


def softmax_logits(output: Tensor) -> Tensor | None:
    """The logits of a softmax over the channels, whose cells may since have been moved."""
    moves, node = [], past_marks(output)
    while _keeps_channels(node):
        moves.append(node)
        node = past_marks(node.inputs[0])
    if node.op is not ops.softmax or node.attrs["axis"] % len(node.shape):
        return None
    logits = node.inputs[0]
    for move in reversed(moves):
        logits = move.with_inputs([logits])
    return logits


def classes_are_channels(output: Tensor) -> bool:
    """Whether the softmaxes behind some probabilities can have been over what are now the channels."""
    nodes = topological([output], (), _operands)
    used = {node.op for node in nodes}
    moved = not used.isdisjoint((ops.transpose, ops.reshape, index, ops.mean, ops.sum))
    softmaxes = [(node.attrs["axis"] % len(node.shape), node.shape) for node in nodes if node.op is ops.softmax]
    return any(
        (moved or not axis) and (shape[axis] == output.shape[0] or ops.concat in used) for axis, shape in softmaxes
    )


def log_of(probabilities: Tensor) -> Tensor:
    return ops.log(ops.maximum(probabilities, _FLOOR))


def complement(output: Tensor) -> Tensor:
    """1 − output. Averages of sigmoids are mirrored term by term, as a subtraction would lose a small result."""
    mirrored: dict[Tensor, tuple[float, Tensor]] = {}  # each node is the number less the tensor
    known = _known(output)
    for node in topological([output], (), lambda node: _operands(node) if known[node].fixed else ()):
        parts = [mirrored[x] for x in _operands(node)] if known[node].fixed else []
        mirrored[node] = _mirrored(node, parts)
    top, rest = mirrored[output]
    return rest if math.isclose(top, 1) else rest + (1 - top)


def _mirrored(node: Tensor, parts: list[tuple[float, Tensor]]) -> tuple[float, Tensor]:
    if node.op is ops.sigmoid:
        return 1.0, ops.sigmoid(-node.inputs[0])
    if (number := scalar(node)) is not None:
        return number, node * 0
    if parts:
        tops, rests = zip(*parts, strict=True)
        if node.op in _MARKS:
            return parts[0]
        if node.op in (*_MOVES, ops.concat, ops.mean, ops.upsample_linear) and len(set(tops)) == 1:
            return tops[0], node.with_inputs(rests)
        if node.op is add:
            return sum(tops), rests[0] + rests[1]
        if node.op is divide and (number := scalar(node.inputs[1])):
            return tops[0] / number, rests[0] / node.inputs[1]
        for side in (0, 1) if node.op is multiply else ():
            if (number := scalar(node.inputs[side])) is not None:
                return tops[1 - side] * number, rests[1 - side] * node.inputs[side]
    return 1.0, 1 - node


def check_softmaxes(results: Sequence[Tensor]) -> None:
    """Refuse a softmax that can only be a mistake. This is not done as a model is built, so that any file opens."""
    for node in topological(results):
        if node.op not in (ops.softmax, ops.log_softmax):
            continue
        if node.shape[node.attrs["axis"]] == 1:
            raise ValueError(
                f"a {node.op.name} over axis {node.attrs['axis']} of {node.shape} has one unit, so it is a constant "
                'and nothing before it can learn; use activation="sigmoid", a unit for each class, or another axis'
            )
        if ending(node.inputs[0]).activations == {ops.softmax}:
            raise ValueError(
                f"a {node.op.name} takes the probabilities of an earlier softmax for logits; leave one of the two "
                "out, or take tn.ops.log of the probabilities"
            )
