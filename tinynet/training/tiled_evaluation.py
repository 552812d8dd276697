"""Measuring on large images in about the memory of `predict`: the network runs in tiles, and the loss row by row."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tinynet import ops
from tinynet._util.cache import Footprint, total
from tinynet.backends.base import Data, Executable
from tinynet.inference.interface import Model
from tinynet.inference.predictor import trace_inference
from tinynet.inference.tiled_inference import Tiled, plan_tiles
from tinynet.ir.tensor import Array, Tensor
from tinynet.layers.tracing import Input
from tinynet.passes.program import Program
from tinynet.training.data import Layout
from tinynet.training.losses import MAE, MSE, BinaryCrossEntropy, CrossEntropy, Huber
from tinynet.training.objective import Objective
from tinynet.training.probabilities import Ending, ending, final_node

Results: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor | None], list[Tensor]]
"""What to compute from outputs, targets and weights."""

_BY_PIXEL = (MSE, MAE, Huber, BinaryCrossEntropy, CrossEntropy)  # a user's loss may compare rows, or count them
_ON_LOGITS = (ops.sigmoid, ops.softmax)  # losses look behind these, so they run with the loss
_VALUES = 2**19  # in a batch of rows


def _without_activations(program: Program) -> Program:
    return Program(program.inputs, tuple(y.inputs[0] if y.op in _ON_LOGITS else y for y in program.outputs))


def _splits(output: Tensor, objective: Objective) -> bool:
    """Whether a loss that sees only rows of this output, and a final activation, takes them for what they are."""
    final = final_node(output)
    if final.op in _ON_LOGITS:
        direct = final is output and final.attrs.get("axis", 0) % len(final.shape) == 0
        return direct and ending(final.inputs[0]) == Ending()
    return not objective.classifies or ending(output) == Ending()


def _row(x: Tensor) -> Tensor:
    return Input((x.shape[0], *x.shape[2:])) if x.shape else x


def by_rows(net: Model, objective: Objective, layout: Layout, results: Results) -> Executable | None:
    """An executable for sums and for values of each pixel; None unless the samples are large and that is exact."""
    inference = net.inference(layout.inputs)
    losses = [loss for goal in objective for loss in (goal.loss, *goal.metrics.values()) if loss is not None]
    if inference.updates or any(type(loss) not in _BY_PIXEL for loss in losses):
        return None
    if len({y.shape[1:] for y in inference.outputs}) > 1 or not all(
        y.shape and _splits(y, objective) for y in inference.outputs
    ):
        return None
    whole = _without_activations(inference.program())
    tiling = plan_tiles(whole, lambda shapes: _without_activations(trace_inference(net, shapes).program()))
    if not tiling:
        return None
    inputs, targets, weights = layout.tensors(inference.inputs)
    given = targets if weights is None else [*targets, weights]
    predicted, rows = list(map(_row, whole.outputs)), list(map(_row, given))
    pairs = zip(inference.outputs, predicted, strict=True)
    outputs = [y.with_inputs([row]) if y.op in _ON_LOGITS else row for y, row in pairs]
    roots = results(outputs, rows[: len(targets)], None if weights is None else rows[-1])
    network = Tiled(whole, tiling, net.backend.compile(tiling.part))
    return _ByRows(net, network, Program((*predicted, *rows), tuple(roots)), list(map(inputs.index, given)))


class _ByRows(Executable):
    """Each sample is a step. `program` takes rows of the network's outputs, and then of the arrays at `places`."""

    def __init__(self, net: Model, network: Executable, program: Program, places: list[int]) -> None:
        self.network, self.inputs, self.places = network, len(net.inputs), places
        self.executable, self.outputs = net.backend.compile(program), program.outputs
        self.batch_size = max(1, _VALUES // max(x.size for x in program.inputs))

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
        arrays = [*self.network.run(Data(sample[: self.inputs], 1)), *(sample[place] for place in self.places)]
        height = arrays[0].shape[2]
        rows = [array[0].swapaxes(0, 1) if array.ndim > 1 else array.repeat(height) for array in arrays]
        results = zip(self.executable.run(Data(rows, height), self.batch_size), self.outputs, strict=True)
        return [result.swapaxes(0, 1) if y.batched else result.sum(dtype=np.float64) for result, y in results]
