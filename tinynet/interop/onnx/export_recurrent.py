"""Export rules for recurrent layers, which become ONNX's RNN, GRU and LSTM, with one node for each direction."""

from typing import Any, NamedTuple

import numpy as np

from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.onnx.operators import GATE_ORDERS
from tinynet.interop.onnx.writer import OnnxWriter, float_scalar
from tinynet.ir.rewrite import expand
from tinynet.ir.tensor import Array, Op, Spec, Tensor
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.recurrent import CELLS, recurrence, step_mask


class _Operator(NamedTuple):
    name: str
    attributes: dict[str, Any]


_OPERATORS = {
    "tanh": _Operator("RNN", {"activations": ["Tanh"]}),
    "relu": _Operator("RNN", {"activations": ["Relu"]}),
    "gru": _Operator("GRU", {"linear_before_reset": 1}),
    "lstm": _Operator("LSTM", {}),
}


def _emit_steps(writer: OnnxWriter, x: Tensor) -> str:
    """The number of steps of a sequence, as a float32 vector of one element."""
    return writer.emit_cast(writer.emit_size(writer.name_of(x), len(x.shape)), "float32")


def _is_length(mask: Tensor) -> bool:
    return mask.op is step_mask and mask.inputs[1].size == 1 and mask.inputs[1].batched


def _step_mask(writer: OnnxWriter, node: Tensor) -> str | None:
    """A mask of (batch, steps), for any number of steps."""
    x, valid = node.inputs
    if valid.size > 1:
        if valid not in writer.open_sized:
            writer.require_fixed_size(x)
        return writer.emit("Flatten", writer.name_of(valid)) if valid.batched else None
    steps = writer.emit("Squeeze", _emit_steps(writer, x), [0])
    positions = writer.emit("Range", float_scalar(0), steps, float_scalar(1))
    lengths = writer.emit("Reshape", writer.name_of(valid), [-1, 1])
    return writer.emit_cast(writer.emit("Greater", lengths, positions), "float32")


def _emit_lengths(writer: OnnxWriter, mask: Tensor) -> str:
    """Each sample's length as ONNX's recurrent operators take it."""
    x, valid = mask.inputs
    lengths = writer.emit("Relu", writer.emit("Ceil", writer.emit("Reshape", writer.name_of(valid), [-1])))
    return writer.emit_cast(writer.emit("Min", lengths, _emit_steps(writer, x)), "int32")


def _emit_operator(writer: OnnxWriter, node: Tensor, x: Tensor, initial: list[Tensor], lengths: str) -> list[str]:
    """Write one direction, and return the names of its outputs and of its final states."""
    cell, parameters = node.attrs["cell"], node.inputs[1:5]
    operator, units = _OPERATORS[cell], parameters[1].shape[1]

    def reordered(parameter: Tensor) -> Array:
        gates = np.split(writer.constant_of(parameter), len(GATE_ORDERS[operator.name]))
        return np.concatenate([gates[gate] for gate in GATE_ORDERS[operator.name]])[None]

    weight_ih, weight_hh, *biases = map(reordered, parameters)
    name = writer.emit(
        operator.name,
        writer.emit("Transpose", writer.name_of(x), perm=[2, 0, 1]),
        writer.emit_weights(weight_ih, "weight_ih"),
        writer.emit_weights(weight_hh, "weight_hh"),
        writer.emit_initializer(np.concatenate(biases, 1), "bias"),
        lengths,
        *(writer.emit("Unsqueeze", writer.name_of(state), [0]) for state in initial),
        hidden_size=units,
        direction="reverse" if node.attrs["reverse"] else "forward",
        **operator.attributes,
    )
    return [name, *writer.more_outputs(CELLS[cell].states)]


def _recurrence(writer: OnnxWriter, node: Tensor) -> str | Tensor:
    masked, final = node.attrs["masked"], node.attrs["final"]
    masks = node.inputs[5 : 5 + masked]
    if final is not None:
        writer.open_sized.discard(node)
    if not all(map(_is_length, masks)):
        return expand(node)  # ONNX's operators take lengths but no masks, so the cell becomes a Scan.
    x, *initial = (broadcast_like(y, Spec(y.shape, True)) for y in (node.inputs[0], *node.inputs[5 + masked :]))
    writer.write(x, *initial)
    lengths = _emit_lengths(writer, masks[0]) if masked else ""
    key = node.inputs, node.attrs["cell"], node.attrs["reverse"]
    outputs, *states = writer.once(key, lambda: _emit_operator(writer, node, x, initial, lengths))
    if final is None:
        return writer.emit("Transpose", writer.emit("Squeeze", outputs, [1]), perm=[1, 2, 0])
    state = writer.emit("Squeeze", states[final], [0])
    if not (masked and initial):
        return state
    # For a length of 0, ONNX Runtime gives zeros in place of the initial state.
    has_steps = writer.emit("Unsqueeze", writer.emit_cast(lengths, "bool"), [1])
    return writer.emit("Where", has_steps, state, writer.name_of(initial[final]))


RULES: dict[Op[...], ExportRule] = {recurrence: _recurrence, step_mask: _step_mask}
