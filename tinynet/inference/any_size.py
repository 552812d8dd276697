"""`predict(any_size=True)`: outputs that cover the whole input, whatever sizes the model's layers accept.

Input: a model whose outputs have a value for each pixel, and samples of any spatial size.
Output: the outputs at the samples' size, times the model's scale.
Invariant: every stride has the phase that it has at the size for which the model was built, and memory beyond that of
the inputs and outputs is bounded.
Method: the input is padded by reflection to a size that suits the model, and the outputs are cropped. If the model
takes no other size, or looks at the whole image and so cannot be tiled, overlapping windows of its size are blended.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div, round_up
from tinynet.inference.inference_graph import Inference
from tinynet.ir.tensor import Array, Shape, Tensor, topological
from tinynet.ops.convolution import scatter
from tinynet.ops.pooling import window_place
from tinynet.passes.lower import lower
from tinynet.passes.volumes import WINDOW_OPS

_CHUNK_ELEMENTS = 2**20  # of the inputs and outputs of one call of the model, unless one sample has more
_WINDOW_STRIDE = Fraction(3, 4)  # as a share of what a window's output covers

Predict = Callable[[list[Array]], Sequence[Array]]


class _Extent(NamedTuple):
    """How an output's size along one axis follows from the input's: it is (size − `lost`) · `scale`."""

    scale: Fraction
    lost: Fraction  # input cells, such as those that "valid" convolutions take from the two ends together


class _Axis(NamedTuple):
    """A spatial axis of a model."""

    built: int  # the size that the model was built for
    period: int  # sizes that differ from that by a multiple of this keep every stride in phase
    outputs: list[_Extent]

    @property
    def before(self) -> int:
        """The padding before the input that lets every output begin at its first cell."""
        return max(0, *(y.lost // 2 for y in self.outputs))

    @property
    def after(self) -> int:
        """The least padding after the input that lets every output reach its last cell."""
        return max(0, *(math.ceil(y.lost - y.lost // 2) for y in self.outputs))

    def padded(self, size: int) -> int:
        """Return the least size that holds the input and its padding, and is in phase."""
        return self.built + round_up(self.before + size + self.after - self.built, self.period)

    def kept(self, output: int, size: int) -> slice:
        """Return the part of an output that lies over the first `size` cells after the padding."""
        scale, lost = self.outputs[output]
        start = math.floor((self.before - lost // 2) * scale)
        return slice(start, start + math.ceil(size * scale))

    def mirrored(self, size: int, padded: int) -> Array:
        """Return the input cell that each of `padded` cells holds."""
        return np.pad(np.arange(size), (self.before, padded - self.before - size), "reflect")


def _period(outputs: Sequence[Tensor], axis: int) -> int:
    """Return the least common multiple of the strides that accumulate along a negative axis."""
    jumps: dict[Tensor, Fraction] = {}  # input cells for each cell of a tensor
    for node in topological(lower(outputs, keep=WINDOW_OPS)):
        jump = max((jumps[x] for x in node.inputs if x.batched), default=Fraction(1))
        if node.op in WINDOW_OPS and len(axes := node.attrs["geometry"].axes) >= -axis:
            jump = jump / axes[axis].stride if node.op in (scatter, window_place) else jump * axes[axis].stride
        jumps[node] = jump
    return math.lcm(*(jump.numerator for jump in jumps.values()))


def _extent(built: int, output: int, growth: Fraction) -> _Extent:
    """Return how an output of `output` cells follows from an input of `built` cells.

    `growth` is the output's cells for each further cell of the input, or 0 if the model has only one size. Then the
    scale is the ratio of the sizes if one is a multiple of the other, and otherwise 1, with the difference lost.
    """
    is_multiple = max(built, output) % min(built, output) == 0
    scale = growth or (Fraction(output, built) if is_multiple else Fraction(1))
    return _Extent(scale, built - output / scale)


def _spatial_sizes(shapes: Sequence[Shape], rank: int) -> Shape:
    sizes = {shape[1:] for shape in shapes if len(shape) == rank + 1}
    if len(sizes) != 1:
        raise ValueError(
            f"any_size needs inputs of one size with {rank} spatial axes, like the outputs, not {list(shapes)}"
        )
    return sizes.pop()


def _resized(shapes: Sequence[Shape], sizes: Sequence[int]) -> tuple[Shape, ...]:
    """Give the inputs that are images other sizes. Any others, such as a vector of conditions, stay."""
    return tuple((shape[0], *sizes) if len(shape) == len(sizes) + 1 else shape for shape in shapes)


def _axes(built: Inference, trace: Callable[[tuple[Shape, ...]], Inference]) -> list[_Axis]:
    """Describe each spatial axis, by tracing the model once more on inputs that are one period larger."""
    shapes, rank = [x.shape for x in built.inputs], len(built.outputs[0].shape) - 1
    if any(len(y.shape) != rank + 1 or math.prod(y.shape[1:]) == 1 for y in built.outputs):
        raise ValueError(
            "any_size is for models whose outputs all have a value for each pixel, but this one gives "
            f"{' and '.join(str(y.shape) for y in built.outputs)}; resize the input, or cut the model with until"
        )
    sizes, periods = _spatial_sizes(shapes, rank), [_period(built.outputs, axis) for axis in range(-rank, 0)]
    try:
        grown = trace(_resized(shapes, np.add(sizes, periods).tolist())).outputs
    except ValueError:  # Some layer, such as a dense one, takes only one size.
        grown = built.outputs
    axes = []
    for axis, (size, period) in enumerate(zip(sizes, periods, strict=True), 1):
        pairs = [(y.shape[axis], larger.shape[axis]) for y, larger in zip(built.outputs, grown, strict=True)]
        axes.append(_Axis(size, period, [_extent(size, old, Fraction(new - old, period)) for old, new in pairs]))
    return axes


class _Window(NamedTuple):
    """One window along one axis."""

    source: Array  # the input cells that it reads
    kept: list[slice]  # for each output, the part that is used
    targets: list[slice]  # where that goes
    weights: list[Array]  # and its share of each cell there


def _windows(axis: _Axis, size: int) -> list[_Window]:
    """Cover an axis. A window's weight falls towards its edges, where it has seen least, so that no seams show."""
    covered = axis.built - axis.before - axis.after
    unit = math.lcm(*(y.scale.denominator for y in axis.outputs))
    stride = max(unit, covered * _WINDOW_STRIDE // unit * unit)
    origins = range(0, max(0, round_up(size - covered, stride)) + 1, stride)
    cells = axis.mirrored(size, origins[-1] + axis.built)
    windows = [_Window(cells[origin : origin + axis.built], [], [], []) for origin in origins]
    for number, (scale, _) in enumerate(axis.outputs):
        whole, total = axis.kept(number, covered), np.zeros(math.ceil(size * scale))
        length = whole.stop - whole.start
        tent = np.minimum(np.arange(length) + 1, np.arange(length, 0, -1))
        targets = [slice(int(origin * scale), min(int(origin * scale) + length, len(total))) for origin in origins]
        for target in targets:
            total[target] += tent[: target.stop - target.start]
        for window, target in zip(windows, targets, strict=True):
            count = target.stop - target.start
            window.kept.append(slice(whole.start, whole.start + count))
            window.targets.append(target)
            window.weights.append((tent[:count] / total[target]).astype(np.float32))
    return windows


class AnySizePlan:
    """How a model that was built for `built_shapes` predicts on samples of `shapes`.

    `trace` gives its graph for any shapes, and `fits_memory` tells whether that is small or can be tiled.
    """

    def __init__(
        self,
        built_shapes: tuple[Shape, ...],
        shapes: tuple[Shape, ...],
        trace: Callable[[tuple[Shape, ...]], Inference],
        fits_memory: Callable[[Inference], bool],
    ) -> None:
        built = trace(built_shapes)
        self._axes = _axes(built, trace)
        self._sizes = _spatial_sizes(shapes, len(self._axes))
        pairs = list(zip(self._axes, self._sizes, strict=True))
        self._padded = [axis.padded(size) for axis, size in pairs]
        self._kept = [[axis.kept(number, size) for axis, size in pairs] for number in range(len(built.outputs))]
        self._shapes = [
            (y.shape[0], *(part.stop - part.start for part in kept))
            for y, kept in zip(built.outputs, self._kept, strict=True)
        ]
        try:
            graph = trace(_resized(shapes, self._padded))
            self._in_windows = not (self._is_covered_by(graph) and fits_memory(graph))
        except ValueError:
            self._in_windows = True
        graph = built if self._in_windows else graph
        self._chunk = ceil_div(_CHUNK_ELEMENTS, sum(x.size for x in (*graph.inputs, *graph.outputs)))

    def _is_covered_by(self, graph: Inference) -> bool:
        """Return whether the outputs have the expected sizes. Those of a model that ends in a fixed size do not."""
        return all(
            y.shape[position] == (size - extent.lost) * extent.scale
            for position, (axis, size) in enumerate(zip(self._axes, self._padded, strict=True), 1)
            for y, extent in zip(graph.outputs, axis.outputs, strict=True)
        )

    def run(self, arrays: Sequence[Array], predict: Predict) -> list[Array]:
        """Return the outputs for one array of samples for each input."""
        if not self._in_windows and len(arrays[0]) <= self._chunk:
            return self._padded_and_cropped(arrays, predict)  # as views, since a copy of a large output doubles memory
        results = [np.zeros((len(arrays[0]), *shape), np.float32) for shape in self._shapes]
        if self._in_windows:
            self._add_windows(arrays, predict, results)
            return results
        for start in range(0, len(arrays[0]), self._chunk):
            rows = slice(start, start + self._chunk)
            for result, y in zip(results, self._padded_and_cropped([x[rows] for x in arrays], predict), strict=True):
                result[rows] = y
        return results

    def _is_image(self, array: Array) -> bool:
        return array.ndim == len(self._axes) + 2

    def _padded_and_cropped(self, arrays: Sequence[Array], predict: Predict) -> list[Array]:
        triples = zip(self._axes, self._sizes, self._padded, strict=True)
        widths = [(0, 0), (0, 0), *((axis.before, padded - axis.before - size) for axis, size, padded in triples)]
        padded = [np.pad(x, widths, "reflect") if self._is_image(x) and np.any(widths) else x for x in arrays]
        return [y[:, :, *kept] for y, kept in zip(predict(padded), self._kept, strict=True)]

    def _add_windows(self, arrays: Sequence[Array], predict: Predict, results: Sequence[Array]) -> None:
        jobs = itertools.product(range(len(arrays[0])), *map(_windows, self._axes, self._sizes))

        def read(x: Array, row: int, *windows: _Window) -> Array:
            sample: Array = x[row]
            sources = (window.source for window in windows)
            return sample[np.ix_(np.arange(len(sample)), *sources)] if self._is_image(x) else sample

        while batch := list(itertools.islice(jobs, self._chunk)):
            outputs = predict([np.stack([read(x, *job) for job in batch]) for x in arrays])
            for number, (result, output) in enumerate(zip(results, outputs, strict=True)):
                for (row, *windows), y in zip(batch, output, strict=True):
                    weights = functools.reduce(np.multiply.outer, [window.weights[number] for window in windows])
                    kept = y[:, *(window.kept[number] for window in windows)]
                    result[row, :, *(window.targets[number] for window in windows)] += kept * weights
