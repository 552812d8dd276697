"""Choosing the opset of an ONNX export.

The export rules write each operator in its newest form. This finds the oldest opset that has them all, and converts the
nodes whose form differs there.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinynet.ir.tensor import Array

OLDEST, NEWEST = 11, 22
# Unless the user names an opset. Tools cannot quantize an older file by channel, and operators that came after the
# newest are spelled out in older ones.
OLDEST_BY_DEFAULT, NEWEST_BY_DEFAULT = 13, 17

# The opset that introduced each operator, for those that came after `OLDEST`.
SINCE = {"HardSwish": 14, "LayerNormalization": 17, "Mish": 18, "Gelu": 20}
WRAP_PADDING_SINCE = 19
_BYTES_SINCE = 13  # from when quantization has an axis, and the operators that select values take bytes
_ANY_SOFTMAX_AXIS_SINCE = 13  # Before, a softmax ran over its axis and all later ones.
_OPTIONAL_ROI_SINCE = 13
# The opset from which each of these operators takes its axes as an input. Before, they are an attribute.
_AXES_AS_INPUT = {"ReduceMax": 18, "ReduceMean": 18, "ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}


def _with_bodies(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from attribute.g.node


def _oldest_opset(node: Any) -> int:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type in ("Softmax", "LogSoftmax") and attributes["axis"].i != -1:
        return _ANY_SOFTMAX_AXIS_SINCE
    if node.op_type == "Pad" and "mode" in attributes and attributes["mode"].s == b"wrap":
        return WRAP_PADDING_SINCE
    return _BYTES_SINCE if node.op_type in ("QuantizeLinear", "DequantizeLinear") else SINCE.get(node.op_type, OLDEST)


def choose_opset(nodes: Sequence[Any], wanted: int | None) -> int:
    """Return the `wanted` opset, or else the oldest that has all the nodes."""
    needs = {_oldest_opset(node): node for node in _with_bodies(nodes)}
    oldest = max(needs)
    if wanted is not None and wanted < oldest:
        node = needs[oldest]
        raise ValueError(f"cannot export {node.name!r} in opset {wanted}: its {node.op_type} needs opset {oldest}")
    return wanted or max(oldest, OLDEST_BY_DEFAULT)


def convert(nodes: Sequence[Any], initializers: dict[str, Array], opset: int, helper: Any) -> None:
    """Give each node the form that it has in an opset. `helper` is `onnx.helper`."""
    for node in _with_bodies(nodes):
        if opset < _AXES_AS_INPUT.get(node.op_type, 0):
            node.attribute.append(helper.make_attribute("axes", initializers[node.input.pop()].tolist()))
        elif node.op_type == "Resize" and opset < _OPTIONAL_ROI_SINCE:
            node.input[1] = f"{node.input[2]}.roi"
            initializers[node.input[1]] = np.zeros(0, np.float32)
