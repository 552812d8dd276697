"""Export rules for recurrent layers, which become ONNX's RNN, GRU and LSTM, with one node for each direction."""

from typing import Any, NamedTuple

import numpy as np

from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.onnx.writer import OnnxWriter
from tinynet.ir.tensor import Array, Op, Tensor
from tinynet.ops.recurrent import CELLS, recurrence, step_mask


class _Operator(NamedTuple):
    name: str
    gate_order: list[int]  # for each of ONNX's gates, its position in PyTorch's order
    attributes: dict[str, Any]


_OPERATORS = {
    "tanh": _Operator("RNN", [0], {"activations": ["Tanh"]}),
    "relu": _Operator("RNN", [0], {"activations": ["Relu"]}),
    "gru": _Operator("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "lstm": _Operator("LSTM", [0, 3, 1, 2], {}),
}


def _lengths(writer: OnnxWriter, node: Tensor) -> str:
    """Only `recurrence` reads a `step_mask`, so it is written as the lengths that ONNX takes."""
    x, valid = node.inputs
    if valid.size != 1 or not valid.batched:
        raise writer.unsupported("a recurrent layer with a mask; give it each sample's length instead")
    to = writer.onnx.TensorProto
    steps = writer.emit("Cast", writer.emit("Shape", writer.name_of(x), start=-1), to=to.FLOAT)
    lengths = writer.emit("Relu", writer.emit("Ceil", writer.emit("Reshape", writer.name_of(valid), [-1])))
    return writer.emit("Cast", writer.emit("Min", lengths, steps), to=to.INT32)


def _recurrence(writer: OnnxWriter, node: Tensor) -> str:
    x, *parameters = node.inputs[:5]
    cell, masked, final = node.attrs["cell"], node.attrs["masked"], node.attrs["final"]
    masks, initial = node.inputs[5 : 5 + masked], node.inputs[5 + masked :]
    if any(mask.op is not step_mask for mask in masks) or not all(tensor.batched for tensor in (x, *initial)):
        raise writer.unsupported("a recurrent layer whose input or initial state is the same for all samples")
    operator, units = _OPERATORS[cell], parameters[1].shape[1]

    def reordered(parameter: Tensor) -> Array:
        gates = np.split(writer.constant_of(parameter), len(operator.gate_order))
        return np.concatenate([gates[gate] for gate in operator.gate_order])[None]

    weight_ih, weight_hh, *biases = map(reordered, parameters)
    lengths = writer.name_of(masks[0]) if masked else ""
    name = writer.emit(
        operator.name,
        writer.emit("Transpose", writer.name_of(x), perm=[2, 0, 1]),
        writer.emit_initializer(weight_ih, "weight_ih"),
        writer.emit_initializer(weight_hh, "weight_hh"),
        writer.emit_initializer(np.concatenate(biases, 1), "bias"),
        lengths,
        *(writer.emit("Unsqueeze", writer.name_of(state), [0]) for state in initial),
        hidden_size=units,
        direction="reverse" if node.attrs["reverse"] else "forward",
        **operator.attributes,
    )
    if final is None:
        return writer.emit("Transpose", writer.emit("Squeeze", name, [1]), perm=[1, 2, 0])
    writer.open_sized.discard(node)
    states = [writer.unique_name(f"{writer.label}.state") for _ in range(CELLS[cell].states)]
    writer.nodes[-1].output.extend(states)
    state = writer.emit("Squeeze", states[final], [0])
    if not (masked and initial):
        return state
    # For a length of 0, ONNX Runtime gives zeros in place of the initial state.
    has_steps = writer.emit("Unsqueeze", writer.emit("Cast", lengths, to=writer.onnx.TensorProto.BOOL), [1])
    return writer.emit("Where", has_steps, state, writer.name_of(initial[final]))


RULES: dict[Op[...], ExportRule] = {recurrence: _recurrence, step_mask: _lengths}
