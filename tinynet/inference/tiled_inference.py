"""Predicting on large images tile by tile: bounded memory, work that stays in cache, and the untiled result."""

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

LARGEST_UNTILED = 2**22  # values in any tensor of one sample
_TILE_VALUES = 2**19  # the same for a tile, unless its margins need more
_TILE_IN_OVERLAPS = 12  # so that little is computed twice
_TILES_A_THREAD = 2  # at once; with more, the CPU would put tiles side by side in lanes, and outgrow its cache


class Cut(NamedTuple):
    """One tile along one axis."""

    source: slice  # of the inputs
    kept: list[slice]  # of each of the tile's outputs
    targets: list[slice]  # where that goes in each whole output


class Tiling(NamedTuple):
    part: Program  # for one tile
    cuts: list[list[Cut]]  # for each spatial axis


def _overlap(local: "ReceptiveField", size: int, output_sizes: Sequence[int]) -> int:
    """How many input cells neighbouring tiles must share for their right outputs to meet."""
    pairs = zip(local.outputs, output_sizes, strict=True)
    return max(0, *(math.ceil(size - (cells - r.before - r.after) / r.scale) for r, cells in pairs))


def _cuts(local: "ReceptiveField", size: int, tile: int, stride: int, output_sizes: Sequence[int]) -> list[Cut]:
    origins = [*range(0, size - tile, stride), size - tile]
    cuts = [Cut(slice(origin, origin + tile), [], []) for origin in origins]
    for reach, cells in zip(local.outputs, output_sizes, strict=True):
        shifts = [int(origin * reach.scale) for origin in origins]
        seams = [0, *(shift + reach.before for shift in shifts[1:]), cells]
        for cut, shift, (start, stop) in zip(cuts, shifts, itertools.pairwise(seams), strict=True):
            cut.kept.append(slice(start - shift, stop - shift))
            cut.targets.append(slice(start, stop))
    return cuts


def plan_tiles(whole: Program, program_for: Callable[[tuple[Shape, ...]], Program]) -> Tiling | None:
    """How to cut the inputs of a program; None if they are small, or if tiles would change the result."""
    largest, sizes = max(node.size for node in whole.nodes if node.batched), whole.inputs[0].shape[1:]
    if largest <= LARGEST_UNTILED:
        return None
    from tinynet.passes.receptive_field import receptive_field

    whole = whole.lower()
    if not whole.separable or any(x.shape[1:] != sizes for x in whole.inputs):
        return None
    axes = range(-len(sizes), 0)
    localities = [local for axis in axes if (local := receptive_field(whole.outputs, axis))]
    if not sizes or len(localities) < len(sizes):
        return None
    side = (math.prod(sizes) * _TILE_VALUES / largest) ** (1 / len(sizes))
    tile, cuts = [], []
    for axis, size, local in zip(axes, sizes, localities, strict=True):
        output_sizes, period = [y.shape[axis] for y in whole.outputs], local.period
        overlap = _overlap(local, size, output_sizes)
        # Equal tiles, each a whole number of periods from the next and from the far edge.
        count = max(1, round((size - overlap) / max(side, _TILE_IN_OVERLAPS * overlap, period)))
        stride = period * max(1, ceil_div(size - overlap, count * period))
        tile.append(size - max(0, (size - stride - overlap) // period * period))
        cuts.append(_cuts(local, size, tile[-1], stride, output_sizes))
    shapes = tuple((x.shape[0], *tile) for x in whole.inputs)
    try:
        part = program_for(shapes)
    except ValueError:  # a layer takes only the whole size
        return None
    lowered = part.lower().outputs
    for axis, size, local in zip(axes, sizes, localities, strict=True):
        shrunk = [
            y.shape[axis] - (size - tile[axis]) * r.scale for y, r in zip(whole.outputs, local.outputs, strict=True)
        ]
        if receptive_field(lowered, axis) != local or [y.shape[axis] for y in part.outputs] != shrunk:
            return None
    return Tiling(part, cuts) if tuple(tile) != sizes else None


class Tiled(Executable):
    """Runs `whole` through the executable of one tile."""

    def __init__(self, whole: Program, tiling: Tiling, executable: Executable) -> None:
        self.shapes, self.tiling, self.executable = [y.shape for y in whole.outputs], tiling, executable

    def footprint(self) -> Footprint:
        return self.executable.footprint()

    def release(self) -> None:
        self.executable.release()

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        rows = range(data.count) if order is None else order
        results = [np.empty((len(rows), *shape), np.float32) for shape in self.shapes]
        tiles = itertools.product(enumerate(rows), *self.tiling.cuts)
        while batch := list(itertools.islice(tiles, _TILES_A_THREAD * get_threads())):
            inputs = [
                np.stack([x[row, ..., *(cut.source for cut in cuts)] for (_, row), *cuts in batch]) for x in data.arrays
            ]
            for number, outputs in enumerate(self.executable.run(Data(inputs, len(batch)))):
                for ((position, _), *cuts), output in zip(batch, outputs, strict=True):
                    kept = output[..., *(cut.kept[number] for cut in cuts)]
                    results[number][position, ..., *(cut.targets[number] for cut in cuts)] = kept
        return results
