"""Import rules for ONNX's sequences, which are lists of values while loading. Their length must be known then."""

import numpy as np

from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.values import Entry, make_constant


def _items(node: NodeReader) -> list[Entry]:
    if not isinstance(items := node.inputs[0], list):
        raise ValueError("its first input is not a sequence")
    node.graph.charge(len(items))
    return list(items)


@rule("SequenceConstruct", "SequenceEmpty")
def _construct(node: NodeReader) -> Result:
    node.ignore("dtype")
    return [node.value(position) for position in range(len(node.inputs))]


@rule("SequenceInsert")
def _insert(node: NodeReader) -> Result:
    items = _items(node)
    (position,) = node.numbers(2, default=[len(items)])
    items.insert(position, node.value(1))
    return items


@rule("SequenceAt")
def _item(node: NodeReader) -> Result:
    (position,) = node.numbers(1)
    return _items(node)[int(position)]


@rule("SequenceLength")
def _length(node: NodeReader) -> Result:
    return make_constant(np.int64(len(_items(node))))


@rule("ConcatFromSequence")
def _join(node: NodeReader) -> Result:
    items, axis = _items(node), node.attribute("axis")
    if node.attribute("new_axis", 0):
        items = [node.call("Unsqueeze", item, make_constant([axis])) for item in items]
    return node.call("Concat", *items, axis=axis)
