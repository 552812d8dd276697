"""Predicting on large images in overlapping tiles, in bounded memory and with the untiled result.

Input: an inference program, and a way to trace the same model for other input shapes.
Output: a program for one tile, and for each spatial axis the spans that the tiles read and write.
Invariant: every output pixel comes from a tile that holds its whole receptive field, or that shares the image's edge.
Method: overlap-tile inference (Ronneberger et al., 2015), with halos from a receptive-field analysis. For
padding that wraps around, a tile at one edge of the image is joined to a strip from the other, so that it has both.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tinynet._util.cache import Footprint
from tinynet._util.intmath import ceil_div
from tinynet._util.threads import get_threads
from tinynet.backends.base import Data, Executable
from tinynet.ir.tensor import Array, Shape
from tinynet.passes.program import Program

if TYPE_CHECKING:
    from tinynet.passes.receptive_field import ReceptiveField

_TILES_PER_THREAD = 2  # In a batch. With more, the CPU would vectorise across tiles and outgrow its cache.


class TileLimits(NamedTuple):
    """When to tile, and how large the tiles are. Sizes count the elements in the largest tensor of one sample."""

    max_untiled_elements: int = 2**22
    tile_elements: int = 2**19  # A tile is larger only if its overlap needs that.
    min_side_in_overlaps: int = 12  # This keeps the part that is computed twice small.
    row_batch_elements: int = 2**19  # In a batch of rows, when `evaluate` scores a tiled output.


class TileSpan(NamedTuple):
    """The extent of one tile along one axis."""

    source: slice | Array  # The part of the inputs that the tile reads: a slice, or the indices of joined parts.
    kept: list[slice]  # For each of the tile's outputs, the part that is correct and is used.
    targets: list[slice]  # Where that part goes in the whole output.


class TilePlan(NamedTuple):
    """The program of one tile, and the tiles' spans along each spatial axis."""

    program: Program
    spans: list[list[TileSpan]]

    @property
    def tiles_per_sample(self) -> int:
        """The number of tiles in one sample."""
        return math.prod(map(len, self.spans))

    @property
    def batch_size(self) -> int:
        """The number of tiles that run together."""
        return _TILES_PER_THREAD * get_threads()


def _required_overlap(field: "ReceptiveField", size: int, output_sizes: Sequence[int]) -> int:
    """Return how many input pixels neighbouring tiles must share for the correct parts of their outputs to meet."""
    overlaps = [
        math.ceil(size - (output_size - halo.before - halo.after) / halo.scale)
        for halo, output_size in zip(field.outputs, output_sizes, strict=True)
    ]
    return max(0, *overlaps)


def _spans(field: "ReceptiveField", size: int, tile: int, stride: int, output_sizes: Sequence[int]) -> list[TileSpan]:
    """Place tiles `stride` apart, with the last at the far edge, and cut each output where a tile's halo ends."""
    origins = [*range(0, size - tile, stride), size - tile]
    spans = [TileSpan(slice(origin, origin + tile), [], []) for origin in origins]
    for halo, output_size in zip(field.outputs, output_sizes, strict=True):
        output_origins = [int(origin * halo.scale) for origin in origins]
        seams = [0, *(origin + halo.before for origin in output_origins[1:]), output_size]
        for span, origin, (start, stop) in zip(spans, output_origins, itertools.pairwise(seams), strict=True):
            span.kept.append(slice(start - origin, stop - origin))
            span.targets.append(slice(start, stop))
    return spans


def _join_far_edge(span: TileSpan, field: "ReceptiveField", size: int) -> TileSpan:
    """Lengthen a tile by the image's start, before the last tile, or by its end, after any other."""
    cells, margin = np.r_[span.source], field.wrap_margin
    if cells[-1] < size - 1:
        return span._replace(source=np.r_[cells, size - margin : size])
    shifts = [int(margin * halo.scale) for halo in field.outputs]
    kept = [slice(part.start + shift, part.stop + shift) for part, shift in zip(span.kept, shifts, strict=True)]
    return TileSpan(np.r_[:margin, cells], kept, span.targets)


def _split_axis(
    field: "ReceptiveField", size: int, output_sizes: Sequence[int], wanted_side: float, limits: TileLimits
) -> tuple[int, list[TileSpan]]:
    """Return the side and the spans of equal tiles, each a whole number of periods from the next and the far edge."""
    period, overlap = field.period, _required_overlap(field, size, output_sizes)
    count = max(1, round((size - overlap) / max(wanted_side, limits.min_side_in_overlaps * overlap, period)))
    stride = period * max(1, ceil_div(size - overlap, count * period))
    last_origin = max(0, (size - stride - overlap) // period * period)
    side = size - last_origin
    if side + field.wrap_margin >= size:
        return size, _spans(field, size, size, stride, output_sizes)
    spans = _spans(field, size, side, stride, output_sizes)
    if field.wrap_margin:
        spans = [_join_far_edge(span, field, size) for span in spans]
    return side + field.wrap_margin, spans


def largest_sample(program: Program) -> int:
    """Return the most elements that a tensor of the program has for one sample."""
    return max(node.size for node in program.nodes if node.batched)


def plan_tiles(
    whole: Program, program_for: Callable[[tuple[Shape, ...]], Program], limits: TileLimits
) -> TilePlan | None:
    """Return how to tile a program's inputs, or None if they are small or if tiles would change the result."""
    largest, sizes = largest_sample(whole), whole.inputs[0].shape[1:]
    if largest <= limits.max_untiled_elements:
        return None
    from tinynet.passes.receptive_field import SEEN_WHOLE, receptive_field

    whole = whole.lower(SEEN_WHOLE)
    if not whole.separable or any(x.shape[1:] != sizes for x in whole.inputs):
        return None
    axes = range(-len(sizes), 0)
    fields = [field for axis in axes if (field := receptive_field(whole.outputs, axis))]
    if not sizes or len(fields) < len(sizes):
        return None

    wanted_side = (math.prod(sizes) * limits.tile_elements / largest) ** (1 / len(sizes))
    sides, spans = [], []
    for axis, size, field in zip(axes, sizes, fields, strict=True):
        side, axis_spans = _split_axis(field, size, [y.shape[axis] for y in whole.outputs], wanted_side, limits)
        sides.append(side)
        spans.append(axis_spans)
    try:
        program = program_for(tuple((x.shape[0], *sides) for x in whole.inputs))
    except ValueError:  # Some layer accepts only the whole size.
        return None

    # A layer may behave differently at the tile's size, for example by choosing other padding.
    lowered = program.lower(SEEN_WHOLE).outputs
    for axis, size, side, field in zip(axes, sizes, sides, fields, strict=True):
        pairs = zip(whole.outputs, field.outputs, strict=True)
        expected_sizes = [y.shape[axis] - (size - side) * halo.scale for y, halo in pairs]
        if receptive_field(lowered, axis) != field or [y.shape[axis] for y in program.outputs] != expected_sizes:
            return None
    return TilePlan(program, spans) if tuple(sides) != sizes else None


def _read_tile(sample: Array, spans: Sequence[TileSpan]) -> Array:
    sources = [span.source for span in spans]
    if all(isinstance(source, slice) for source in sources):
        return sample[..., *sources]
    return sample[..., *np.ix_(*(np.r_[source] for source in sources))]


class TiledExecutable(Executable):
    """Computes the outputs of `whole` by running the executable of one tile on each tile of each sample."""

    def __init__(self, whole: Program, tiling: TilePlan, executable: Executable) -> None:
        self.shapes, self.tiling, self.executable = [y.shape for y in whole.outputs], tiling, executable

    def footprint(self) -> Footprint:
        return self.executable.footprint()

    def release(self) -> None:
        self.executable.release()

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        rows = range(data.count) if order is None else order
        results = [np.empty((len(rows), *shape), np.float32) for shape in self.shapes]
        tiles = itertools.product(enumerate(rows), *self.tiling.spans)
        while batch := list(itertools.islice(tiles, self.tiling.batch_size)):
            inputs = [np.stack([_read_tile(x[row], spans) for (_, row), *spans in batch]) for x in data.arrays]
            for number, outputs in enumerate(self.executable.run(Data(inputs, len(batch)))):
                for ((position, _), *spans), output in zip(batch, outputs, strict=True):
                    kept = output[..., *(span.kept[number] for span in spans)]
                    results[number][position, ..., *(span.targets[number] for span in spans)] = kept
        return results
