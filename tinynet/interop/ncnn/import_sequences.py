"""Import rules for ncnn's embeddings, matrix products and recurrent layers. Its sequences are (steps, features)."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tinynet._util.checks import check_int
from tinynet.interop.common.imported_graph import call_layer
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.ir.tensor import Array, Spec, Tensor
from tinynet.layers.base import Layer
from tinynet.layers.recurrent import GRU, LSTM, RNN
from tinynet.ops.indexing import take
from tinynet.ops.movement import reshape, transpose
from tinynet.ops.pointwise import broadcast_like
from tinynet.ops.recurrent import CELLS

_REVERSED = {0: (False,), 1: (True,), 2: (False, True)}  # for each code of a direction
_LAYERS: dict[str, Callable[..., Layer]] = {"tanh": RNN, "gru": GRU, "lstm": LSTM}
_GRU_BIASES = 4  # those of the two gates, and the candidate's for the input and for the state


def _embed(layer: LayerReader) -> Tensor:
    size, count = layer.read_int(ids.EmbedParam.NUM_OUTPUT), layer.read_int(ids.EmbedParam.INPUT_DIM)
    table = layer.read_weights(layer.read_int(ids.EmbedParam.WEIGHT_DATA_SIZE)).reshape(count, size)
    if layer.read_int(ids.EmbedParam.BIAS_TERM):
        table = table + layer.bin_file.read_untagged(size)
    return take(layer.graph.constant(table), layer.x if len(layer.x.shape) == 1 else reshape(layer.x, shape=(-1,)))


def _matmul(layer: LayerReader) -> Tensor:
    if len(layer.inputs) != 2:
        raise ValueError(f"it takes two inputs, not {len(layer.inputs)}")
    (a, b), rank = layer.inputs, len(layer.inputs[1].shape)
    if layer.read_int(ids.MatMulParam.TRANS_B) and rank > 1:
        b = transpose(b, axes=(*range(rank - 2), rank - 1, rank - 2))
    y = a @ b
    return y if y.shape else reshape(y, shape=(1,))


def _read_cells(layer: LayerReader, cell: str, directions: int) -> list[Array]:
    """Read the weights and then the biases of the input and of the state, each with a first axis for the directions."""
    units, gates = check_int(layer.read_int(ids.RecurrentParam.NUM_OUTPUT), "its size"), CELLS[cell].gates
    if layer.read_int(ids.RecurrentParam.HIDDEN_SIZE, units) != units:
        raise ValueError("an LSTM with a projection is not supported")
    biases = _GRU_BIASES if cell == "gru" else gates
    weight_ih = layer.read_weights(layer.read_int(ids.RecurrentParam.WEIGHT_DATA_SIZE))
    bias_ih = layer.read_weights(directions * biases * units).reshape(directions, biases, units)
    weight_hh = layer.read_weights(directions * gates * units * units)
    bias_hh = np.zeros((directions, gates, units))
    if cell == "gru":
        bias_ih, bias_hh[:, -1] = bias_ih[:, :gates], bias_ih[:, -1]

    def reordered(array: Array, *columns: int) -> Array:
        by_gate = array.reshape(directions, gates, -1)[:, np.argsort(ncnn.RECURRENT_LAYERS[cell].gate_order)]
        return by_gate.reshape(directions, gates * units, *columns)

    return [reordered(weight_ih, -1), reordered(weight_hh, units), reordered(bias_ih), reordered(bias_hh)]


def _recurrent(cell: str, layer: LayerReader) -> Sequence[Tensor]:
    """The optional states, which go in and out after the sequence, have a row for each direction."""
    reversals = layer.read_choice(ids.RecurrentParam.DIRECTION, _REVERSED, "direction")
    arrays = _read_cells(layer, cell, len(reversals))
    x, *initial = layer.inputs
    has_states = len(layer.line.outputs) > 1
    layer.graph.charge(sum(array.size for array in arrays))
    built = _LAYERS[cell](arrays[1].shape[2], sequences=True, bidirectional=len(reversals) > 1, states=has_states)
    built.build_for(((arrays[0].shape[2], 1),))
    for direction, suffix in enumerate(("", "_reverse")[: len(reversals)]):
        for name, array in zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), arrays, strict=True):
            built.variables[name + suffix].value = array[direction]

    def in_order(sequence: Tensor) -> Tensor:
        return sequence[:, ::-1] if reversals[0] else sequence

    steps = transpose(x, axes=(1, 0)) if len(x.shape) == 2 else reshape(x, shape=(-1, 1))
    inputs = (
        in_order(steps),
        *(broadcast_like(reshape(state, shape=(-1,)), Spec((state.size,), True)) for state in initial),
    )
    positions = range(1 + CELLS[cell].states) if has_states else [None]
    y, *finals = (call_layer(*inputs, layer=built, position=position) for position in positions)
    return [transpose(in_order(y), axes=(1, 0)), *(reshape(final, shape=(len(reversals), -1)) for final in finals)]


RULES: dict[str, LayerRule] = {
    "Embed": _embed,
    "MatMul": _matmul,
    **{layer.kind: partial(_recurrent, cell) for cell, layer in ncnn.RECURRENT_LAYERS.items()},
}
