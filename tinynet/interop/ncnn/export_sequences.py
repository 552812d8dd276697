"""Export rules for embeddings, matrix products and recurrent layers. ncnn's sequences are (steps, features)."""

import numpy as np

from tinynet.interop.common.decompositions import take_as_product
from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.writer import NcnnWriter
from tinynet.ir.tensor import Array, Op, Tensor
from tinynet.ops.indexing import take, take_rows
from tinynet.ops.movement import transpose
from tinynet.ops.products import matrix_product
from tinynet.ops.recurrent import CELLS, recurrence

_SWAP_ROWS_AND_COLUMNS = {ids.PermuteParam.ORDER_TYPE: 1}


def _take(writer: NcnnWriter, node: Tensor) -> str | Tensor | None:
    """Embed looks the ids of an input up in a constant table. Any other lookup is a matrix product."""
    table, indices = node.inputs
    writer.require_fixed_size(node)
    if indices in writer.id_inputs and table not in writer.runtime_values and not node.attrs.get("axis"):
        return writer.emit_lookup(indices, writer.constant_of(table), node.shape)
    return take_as_product(node) if node.op is take_rows else None


def _matrix_product(writer: NcnnWriter, node: Tensor) -> str:
    a, b = node.inputs
    left = writer.written(transpose(a, axes=(0, 2, 1)) if node.attrs["transpose_a"] else a)
    return writer.emit("MatMul", [left, writer.name_of(b)], {ids.MatMulParam.TRANS_B: int(node.attrs["transpose_b"])})


def _store_cell(writer: NcnnWriter, node: Tensor) -> int:
    """Store the weights of a `recurrence`, and return how many of them read its input."""
    cell = node.attrs["cell"]

    def reordered(parameter: Tensor) -> Array:
        gates = np.split(writer.constant_of(parameter), CELLS[cell].gates)
        return np.stack([gates[gate] for gate in ncnn.RECURRENT_LAYERS[cell].gate_order])

    weight_ih, weight_hh, bias_ih, bias_hh = map(reordered, node.inputs[1:5])
    bias = bias_ih + bias_hh
    if cell == "gru":  # The candidate's two biases stay apart, since the reset gate multiplies one of them.
        bias = np.stack([*bias[:2], bias_ih[2], bias_hh[2]])
    for array in (weight_ih, bias, weight_hh):
        writer.store_weights(array)
    return int(weight_ih.size)


def _emit_recurrent_layer(writer: NcnnWriter, node: Tensor) -> list[str]:
    """Write the layer. Return the blobs of its outputs and, if it is needed, of an LSTM's final cell state."""
    x, weight_hh, initial = node.inputs[0], node.inputs[2], node.inputs[5:]
    inputs = [writer.emit("Permute", [writer.name_of(x)], _SWAP_ROWS_AND_COLUMNS)]
    inputs += [writer.written(state[None]) for state in initial]
    params = {
        ids.RecurrentParam.NUM_OUTPUT: weight_hh.shape[1],
        ids.RecurrentParam.WEIGHT_DATA_SIZE: _store_cell(writer, node),
        ids.RecurrentParam.DIRECTION: int(node.attrs["reverse"]),
    }
    name = writer.emit(ncnn.RECURRENT_LAYERS[node.attrs["cell"]].kind, inputs, params)
    siblings = (user for user in (node, *writer.uses.consumers(x)) if user.op is recurrence)
    if not any(user.attrs["final"] and user.inputs == node.inputs for user in siblings):
        return [name]
    # ncnn would take a blob that nothing reads for an output of the model, so all three are joined and then cut.
    joined = writer.emit("Concat", [name, *writer.more_outputs(2)], {ids.ConcatParam.AXIS: 0})
    return [name, _emit_row(writer, joined, -1)]


def _emit_row(writer: NcnnWriter, name: str, row: int) -> str:
    params = {ids.CropParam.STARTS: [row], ids.CropParam.ENDS: [row + 1 or ncnn.OPEN_END], ids.CropParam.AXES: [0]}
    return writer.emit("Flatten", [writer.emit("Crop", [name], params)])


def _recurrence(writer: NcnnWriter, node: Tensor) -> str:
    cell, reverse, final = (node.attrs[key] for key in ("cell", "reverse", "final"))
    if node.attrs["masked"] or cell not in ncnn.RECURRENT_LAYERS:
        raise writer.unsupported("a recurrent layer with lengths, a mask or ReLU; use export_onnx")
    outputs, *cell_state = writer.once((node.inputs, cell, reverse), lambda: _emit_recurrent_layer(writer, node))
    if final is None:
        return writer.emit("Permute", [outputs], _SWAP_ROWS_AND_COLUMNS)
    writer.open_sized.discard(node)
    return cell_state[0] if final else _emit_row(writer, outputs, 0 if reverse else -1)


RULES: dict[Op[...], ExportRule] = {
    take: _take,
    take_rows: _take,
    matrix_product: _matrix_product,
    recurrence: _recurrence,
}
