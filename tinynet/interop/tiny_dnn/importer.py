"""Building a model from a tiny-dnn file.

In tiny-dnn the steps of a sequence are rows of the batch, and only recurrent layers tell them apart. Here a sample is
a whole sequence, with its steps on the last axis, and the network is unrolled: every value is a tensor for each step.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tinynet._util.checks import check_int
from tinynet._util.paths import PathLike
from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model
from tinynet.interop.common.imported_graph import ImportedGraph
from tinynet.interop.common.untrusted import errors_located, loading, read_file
from tinynet.interop.tiny_dnn.cells import UnrolledCell
from tinynet.interop.tiny_dnn.import_layers import RULES, Recipe
from tinynet.interop.tiny_dnn.parser import LayerRecord, ModelRecord, parse
from tinynet.interop.tiny_dnn.weights import Slot, arranged, slots_of
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.base import Layer
from tinynet.layers.shaping import Flatten, Reshape
from tinynet.layers.tracing import Input, as_tensors, layer_output
from tinynet.ops.movement import concat, reshape

Steps: TypeAlias = Sequence[Tensor]
_EDGES_PER_CALL, _EDGES_PER_CELL_STEP = 3, 50  # roughly, for the budget


def _sequence_length(record: ModelRecord) -> int | None:
    lengths = {check_int(layer.settings["seq_len"], "seq_len") for layer in record.layers if "cell" in layer.settings}
    if len(lengths) > 1:
        raise ValueError(f"its recurrent layers must have one seq_len, but they have {sorted(lengths)[:10]}")
    return lengths.pop() if lengths else None


def _fitted(steps: Steps, shape: Shape, kept_axes: int | None) -> Steps:
    """A value in a shape that a layer can take."""
    given = steps[0]
    if given.size != math.prod(shape):
        raise ValueError(f"it takes {shape}, but is given {given.shape}")
    if given.shape[:kept_axes] == shape[:kept_axes]:
        return steps
    layer = Flatten() if len(shape) == 1 else Reshape(shape)
    return [layer(x) for x in steps]


def _apply(recipe: Recipe, inputs: Sequence[Steps]) -> tuple[Sequence[Steps], list[Slot]]:
    """A layer's outputs, and the slots of its weights."""
    values = [_fitted(inputs[0], recipe.shapes[0], recipe.kept_axes)]
    for steps, shape in zip(inputs[1:], recipe.shapes[1:], strict=True):
        values.append(_fitted(steps, values[0][0].shape if recipe.kept_axes == 0 else shape, None))
    slots = []
    for item in recipe.chain:
        if isinstance(item, UnrolledCell):
            values = [item(*values[0])]
        else:
            results = [as_tensors(item(*operands), "outputs") for operands in zip(*values, strict=True)]
            values = list(zip(*results, strict=True))
        if isinstance(item, Layer) and item.variables:
            slots += slots_of(values[0][0].attrs["call"])
    return values, slots


def _arrays(layer: LayerRecord, saved: list[Array]) -> list[Array]:
    """The arrays for a layer's slots. Batch norm keeps its statistics among its settings, and has no other weights."""
    if layer.kind != "batchnorm":
        return saved
    if (layer.settings["variance"] < 0).any():
        raise ValueError("its variance is negative")
    return [np.empty(0), np.empty(0), layer.settings["mean"], layer.settings["variance"]]


class _Builder:
    """Applies a file's layers in their order, which is topological."""

    def __init__(self, record: ModelRecord, budget: ImportedGraph) -> None:
        self.record, self.budget = record, budget
        self.length = _sequence_length(record)
        self.input_numbers = set(record.inputs)
        self.inputs: dict[int, Tensor] = {}
        self.values: dict[tuple[int, int], Steps] = {}  # by layer and output
        self.sources = {(c.target, c.target_port): (c.source, c.source_port) for c in record.connections}

    def _input(self, number: int, port: int, shape: Shape) -> Steps:
        if (source := self.sources.pop((number, port), None)) in self.values:
            return self.values[source]
        if source or port or number not in self.input_numbers:
            raise ValueError(f"no earlier layer gives its input {port}")
        x = self.inputs[number] = Input(shape if self.length is None else (*shape, self.length))
        return [x] if self.length is None else [x[..., step] for step in range(self.length)]

    def add(self, number: int, layer: LayerRecord) -> None:
        """Build a layer, and fill in its weights if the record has any."""
        recipe = RULES[layer.kind](layer.settings)
        ports = len(recipe.shapes) + layer.settings.get("num_outputs", 0)
        edges = _EDGES_PER_CELL_STEP if "cell" in layer.settings else _EDGES_PER_CALL * (ports + len(recipe.chain))
        self.budget.charge(recipe.weights, edges * (self.length or 1))
        outputs, slots = _apply(recipe, [self._input(number, port, shape) for port, shape in enumerate(recipe.shapes)])
        self.values |= {(number, port): steps for port, steps in enumerate(outputs)}
        if self.record.weights is not None:
            for variable, value in arranged(slots, _arrays(layer, self.record.weights[number])).items():
                variable.value = value

    def ends(self) -> tuple[list[Tensor], list[Tensor]]:
        """The model's inputs and outputs."""
        record = self.record
        if self.sources:
            raise ValueError(
                "a connection leads to layer {}, input {}, which does not exist".format(*min(self.sources))
            )
        if (
            not record.outputs
            or set(record.inputs) != set(self.inputs)
            or any((number, 0) not in self.values for number in record.outputs)
        ):
            raise ValueError(f"layers {record.inputs[:10]} and {record.outputs[:10]} cannot be its inputs and outputs")
        outputs = [self.values[number, 0] for number in record.outputs]
        if self.length is not None:
            self.budget.charge(edges=_EDGES_PER_CALL * self.length * len(outputs))
            outputs = [[concat(*(reshape(y, shape=(*y.shape, 1)) for y in steps), axis=-1)] for steps in outputs]
        return [self.inputs[number] for number in record.inputs], [y for (y,) in outputs]


def _chain(x: Tensor, y: Tensor) -> list[Layer] | None:
    """The layers from `x` to `y`, if each takes only the one before."""
    layers = []
    while y is not x:
        if y.op is not layer_output or len(y.attrs["call"].inputs) > 1:
            return None
        layers.append(y.attrs["call"].layer)
        (y,) = y.attrs["call"].inputs
    return layers[::-1]


def load(path: PathLike, backend: Backend, weights: bool, constructors: Constructors) -> Model:
    """Import the model in a file: a `Sequential` if it is a chain of layers, and otherwise a `Graph`."""
    with loading(path):
        data = read_file(path)
        record = parse(data)
        if weights and record.weights is None:
            raise ValueError("it holds a network but no weights; pass weights=False to get that untrained")
        builder = _Builder(record if weights else record._replace(weights=None), ImportedGraph.for_file_size(len(data)))
        for number, layer in enumerate(record.layers):
            with errors_located(f"layer {number} ({layer.kind})"):
                builder.add(number, layer)
        inputs, outputs = builder.ends()
        if len(inputs) == len(outputs) == 1 and (chain := _chain(inputs[0], outputs[0])):
            model = constructors.sequential(chain, inputs[0].shape, backend=backend)
        else:
            model = constructors.graph(inputs, outputs if len(outputs) > 1 else outputs[0], backend=backend)
    return model
