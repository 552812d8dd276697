"""How a small tensor's index follows from a large one's, whatever shapes the two are given."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from tinynet.ir.tensor import Tensor

# Runs of (stride, size), innermost first: the small index has a digit `index // stride % size` for each.
Pattern: TypeAlias = tuple[tuple[int, int], ...]


def dimensions(tensor: Tensor, batch: int, rank: int = 0) -> tuple[int, ...]:
    return (batch if tensor.batched else 1, *[1] * (rank - len(tensor.shape)), *tensor.shape)


def words(tensor: Tensor, batch: int) -> int:
    return tensor.size * (batch if tensor.batched else 1)


def count(runs: Pattern) -> int:
    return math.prod(size for _, size in runs)


def _runs(sizes: Sequence[int], chosen: Sequence[bool]) -> Pattern:
    runs: list[tuple[int, int]] = []
    stride = 1
    for size, wanted in zip(sizes[::-1], chosen[::-1], strict=True):
        if wanted and size > 1:
            joins = runs and math.prod(runs[-1]) == stride
            runs[len(runs) - bool(joins) :] = [(runs[-1][0], runs[-1][1] * size) if joins else (stride, size)]
        stride *= size
    return tuple(runs)


def identity(size: int) -> Pattern:
    return _runs([size], [True])


def broadcast_pattern(x: Tensor, space: Tensor, batch: int) -> Pattern:
    return _runs(dimensions(space, batch), [size > 1 for size in dimensions(x, batch, len(space.shape))])


def rows_and_columns(reduction: Tensor, batch: int) -> tuple[Pattern, Pattern]:
    """The axes of its input that a reduction keeps, and those that it takes away."""
    sizes = dimensions(reduction.inputs[0], batch)
    gone = [reduction.attrs.get("batch", False), *(axis in reduction.attrs["axes"] for axis in range(len(sizes) - 1))]
    return _runs(sizes, [not each for each in gone]), _runs(sizes, gone)
