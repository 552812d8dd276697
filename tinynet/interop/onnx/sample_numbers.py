"""Indexing along the batch axis in which each sample reads only its own cells, as in `x[arange(batch), positions]`.

Exporters write it for advanced indexing, for assignments to slices and for `as_strided`. The indices are then
base + step·n, where n is the number of the sample. Both parts are followed through the linear operators that build the
indices. If the step is the distance between samples in the indexed value, the base indexes one sample of it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinynet.backends.reference import evaluate
from tinynet.interop.common.untrusted import SamplesMixed
from tinynet.interop.onnx.node_reader import NodeReader
from tinynet.interop.onnx.size_tracker import FREE_BATCH
from tinynet.interop.onnx.values import Computed, Entry, KnownArray, Layout, Unavailable, make_constant
from tinynet.ir.tensor import Array, as_tensor, constant, input_, topological
from tinynet.ops.sizes import with_sizes
from tinynet.passes.lower import lower

_MOVING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice"}
_ADDITIVE = {"Add", "Sub", "Concat"}
_INDEXING = {"Gather", "GatherND", "ScatterND"}  # Their second input is the indices.


@dataclass(frozen=True)
class Numbered(Unavailable):
    """The value base + step·n for sample n. The two parts have one shape and layout."""

    base: Computed
    step: Computed


def _numbered(base: Entry, step: Entry) -> Numbered:
    if not (isinstance(base, Computed) and isinstance(step, Computed)):
        raise SamplesMixed
    return Numbered("it holds the numbers of the samples", base, step)


def _applied(node: NodeReader, *inputs: Entry) -> Entry:
    """The node's result for other inputs."""
    return NodeReader(node.context, node.scope, node.proto, inputs).results()[0]


def _zeros_like(node: NodeReader, position: int) -> Computed:
    x = node.computed(position)
    if x.tensor.op is constant:
        return x.holding(node.graph.constant(np.zeros(x.tensor.shape)))
    return x.holding(node.sizes.broadcast(as_tensor(0.0), node.sizes.of(x.tensor), x.tensor.batched))


def _evaluated(node: NodeReader, x: Computed) -> Array:
    """One sample of a value that does not depend on the values of the inputs."""
    lowered = lower([node.layouts.whole(x)])
    nodes = topological(lowered)
    if any(tensor.op is input_ for tensor in nodes):
        raise SamplesMixed("it indexes the batch axis by the values of its inputs")
    node.graph.charge(sum(tensor.size for tensor in nodes), edges=len(nodes))
    return evaluate(lowered, dtype=np.float64)[0].reshape(lowered[0].shape).astype(np.int64)


def _split_constant(node: NodeReader, indices: Array, axes: Iterable[int]) -> Numbered | None:
    """The parts of constant indices that count the samples along one of `axes`, in a file with a fixed batch size."""
    for axis in axes:
        if axis >= 0 and indices.shape[axis] == node.layouts.batch_size and indices.dtype.kind == "i":
            node.graph.charge(indices.size)
            steps = np.diff(indices, axis=axis)
            base, step = indices.take(0, axis), steps.take(0, axis)
            if step.any() and (steps == np.expand_dims(step, axis)).all():
                parts = (node.sizes.batched(node.graph.constant(part)) for part in (base, step))
                return _numbered(*(Computed(part, Layout(axis, True), indices.dtype) for part in parts))
    return None


def _split_constant_operands(node: NodeReader) -> None:
    """Replace the constants that count the samples, along the axis where another operand has the batch."""
    batched = [x for x in node.inputs if isinstance(x, Computed) and x.layout.has_batch]
    for position, x in enumerate(node.inputs if batched else ()):
        if isinstance(x, KnownArray):
            layout = batched[0].layout.shifted(x.value.ndim - batched[0].rank)
            if (numbered := _split_constant(node, x.value, [layout.axis or 0])) is not None:
                node.array(position)  # which fixes the sizes that it was computed from
                node.inputs[position] = numbered


def _indexed_batch_axis(node: NodeReader) -> int | None:
    """Which of the axes that an indexing node's indices stand for is the batch axis of its data, if any."""
    data, indices = node.inputs[:2]
    if not isinstance(data, Computed) or data.layout.axis is None or not data.layout.has_batch:
        return None
    if node.kind == "Gather":
        return 0 if node.axis(node.attributes.get("axis", 0)) == data.layout.axis else None
    shape = node.layouts.shape(indices.base) if isinstance(indices, Numbered) else node.shape(1)
    return data.layout.axis if data.layout.axis < shape[-1] and not node.attributes.get("batch_dims") else None


def _index_own_sample(node: NodeReader, column: int) -> Entry:
    layouts, data, indices = node.layouts, node.computed(), node.inputs[1]
    if not isinstance(indices, Numbered):
        indices = _split_constant(node, node.array(1), range(len(node.shape(1))))
    if indices is None:
        raise SamplesMixed
    sample, steps = layouts.whole(data), _evaluated(node, indices.step)
    distance = sample.shape[data.layout.axis or 0]
    expected = distance if node.kind == "Gather" else distance * (np.arange(steps.shape[-1]) == column)
    if (data.layout.outer or 1) != 1 or (steps != expected).any():
        raise SamplesMixed
    alone = Computed(sample, Layout(), data.dtype)
    if node.kind != "ScatterND":
        return _applied(node, alone, indices.base)
    node.graph.fixed_size |= any(x.op is with_sizes for x in node.sizes.sources(indices.base.tensor))
    updates = Computed(layouts.fit(node.computed(2), indices.base.layout), Layout(), data.dtype)
    y: Any = _applied(node, alone, make_constant(_evaluated(node, indices.base)), updates)
    return layouts.from_whole(layouts.whole(y), data.layout, data.dtype)


def _batch_range(node: NodeReader) -> Numbered:
    if node.numbers(0) != [0] or node.numbers(2) != [1]:
        raise SamplesMixed
    zero, one = (node.as_computed(make_constant(node.dtype.type(number))) for number in (0, 1))
    return _numbered(node.layouts.expand(zero, [FREE_BATCH]), node.layouts.expand(one, [FREE_BATCH]))


def read_numbered(node: NodeReader) -> Entry:
    """The result of a node that makes, passes on or uses the numbers of the samples. For any other node it is None."""
    if node.kind in _ADDITIVE:
        _split_constant_operands(node)
    numbered = [position for position, x in enumerate(node.inputs) if isinstance(x, Numbered)]
    if node.kind == "Range" and node.all_constant and node.symbols(1) == [FREE_BATCH]:
        return _batch_range(node)
    indexes = node.kind in _INDEXING and len(node.inputs) > 1 and isinstance(node.inputs[1], KnownArray | Numbered)
    if indexes and (column := _indexed_batch_axis(node)) is not None:
        return _index_own_sample(node, column)
    if not numbered:
        return None
    bases = [x.base if isinstance(x, Numbered) else x for x in node.inputs]
    if node.kind in ("Shape", "Size"):
        return _applied(node, *bases)
    if node.kind in _ADDITIVE:
        steps: list[Entry] = [
            x.step if isinstance(x, Numbered) else _zeros_like(node, n) for n, x in enumerate(node.inputs)
        ]
    elif (node.kind in _MOVING and numbered == [0]) or (node.kind == "Mul" and len(numbered) == 1):
        steps = [x.step if isinstance(x, Numbered) else x for x in node.inputs]
    else:
        raise SamplesMixed("it computes with the numbers of the samples")
    return _numbered(_applied(node, *bases), _applied(node, *steps))
