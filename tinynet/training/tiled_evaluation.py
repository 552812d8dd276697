"""Evaluating large images in about the memory of `predict`: the model runs in tiles, and the loss row by row."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tinynet import ops
from tinynet._util.cache import Footprint, total
from tinynet.backends.base import Data, Executable
from tinynet.inference.interface import Model
from tinynet.inference.predictor import trace_inference
from tinynet.inference.tiled_inference import TiledExecutable, plan_tiles
from tinynet.ir.tensor import Array, Tensor
from tinynet.layers.tracing import Input
from tinynet.passes.program import Program
from tinynet.training.examples import ExampleLayout
from tinynet.training.objective import Objective, Weights
from tinynet.training.probabilities import OutputSemantics, final_node, output_semantics

BuildResults: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Weights], list[Tensor]]
"""Builds a program's results from the model's outputs, the targets and the sample weights."""


_FUSED_WITH_LOSS = (ops.sigmoid, ops.softmax)  # A cross-entropy reads the logits of these, so they run in its program.


def _without_activations(program: Program) -> Program:
    return Program(program.inputs, tuple(y.inputs[0] if y.op in _FUSED_WITH_LOSS else y for y in program.outputs))


def _can_split_rows(output: Tensor, objective: Objective) -> bool:
    """Return whether a loss still tells probabilities from logits when it sees only rows and a final activation."""
    final = final_node(output)
    if final.op in _FUSED_WITH_LOSS:
        direct = final is output and final.attrs.get("axis", 0) % len(final.shape) == 0
        return direct and output_semantics(final.inputs[0]) == OutputSemantics()
    return not objective.classifies or output_semantics(output) == OutputSemantics()


def _row_input(x: Tensor) -> Tensor:
    return Input((x.shape[0], *x.shape[2:])) if x.shape else x


def compile_by_rows(
    model: Model, objective: Objective, layout: ExampleLayout, build_results: BuildResults
) -> Executable | None:
    """Return an executable for sums and per-pixel results, or None if samples are small or it would be inexact."""
    inference = model.inference(layout.inputs)
    same_size = len({y.shape[1:] for y in inference.outputs}) == 1
    if inference.updates or not objective.is_per_pixel or not same_size:
        return None
    if not all(y.shape and _can_split_rows(y, objective) for y in inference.outputs):
        return None
    whole = _without_activations(inference.program())
    tiling = plan_tiles(
        whole, lambda shapes: _without_activations(trace_inference(model, shapes).program()), model.tile_limits
    )
    if not tiling:
        return None
    inputs, targets, weights = layout.tensors(inference.inputs)
    given = [*targets, *(x for x in weights if x is not None)]
    predicted, rows = list(map(_row_input, whole.outputs)), list(map(_row_input, given))
    pairs = zip(inference.outputs, predicted, strict=True)
    outputs = [y.with_inputs([row]) if y.op in _FUSED_WITH_LOSS else row for y, row in pairs]
    weight_rows = iter(rows[len(targets) :])
    roots = build_results(outputs, rows[: len(targets)], [None if x is None else next(weight_rows) for x in weights])
    network = TiledExecutable(whole, tiling, model.backend.compile(tiling.program))
    return _RowwiseExecutable(
        model, network, Program((*predicted, *rows), tuple(roots)), list(map(inputs.index, given))
    )


class _RowwiseExecutable(Executable):
    """Treats each sample as one step, whose rows are the batch of `program`.

    That program takes rows of the model's outputs, and then rows of the data's arrays at `positions`.
    """

    def __init__(self, model: Model, network: Executable, program: Program, positions: list[int]) -> None:
        self.network, self.inputs, self.positions = network, len(model.inputs), positions
        self.executable, self.outputs = model.backend.compile(program), program.outputs
        self.batch_size = max(1, model.tile_limits.row_batch_elements // max(x.size for x in program.inputs))

    def footprint(self) -> Footprint:
        return total([self.network.footprint(), self.executable.footprint()])

    def release(self) -> None:
        self.network.release()
        self.executable.release()

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        samples = range(data.count) if order is None else order
        steps = [self._step([array[sample : sample + 1] for array in data.arrays]) for sample in samples]
        return [np.stack(results) for results in zip(*steps, strict=True)]

    def _step(self, sample: list[Array]) -> list[Array]:
        arrays = [*self.network.run(Data(sample[: self.inputs], 1)), *(sample[position] for position in self.positions)]
        height = arrays[0].shape[2]
        rows = [array[0].swapaxes(0, 1) if array.ndim > 1 else array.repeat(height) for array in arrays]
        results = zip(self.executable.run(Data(rows, height), self.batch_size), self.outputs, strict=True)
        return [result.swapaxes(0, 1) if y.batched else result.sum(dtype=np.float64) for result, y in results]
