"""Running parts of a model's graph on users' samples, for a few numbers a sample."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from tinynet.backends.base import DEFAULT_BATCH, Data
from tinynet.inference.input_checks import check_finite, common_length
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.passes.program import Program


def outlier_count(count: int, quantile: float) -> int:
    """How many of so many samples lie above a quantile."""
    return count - 1 - math.floor(quantile * (count - 1))


class Samples:
    def __init__(self, model: Model, x: Any, what: str) -> None:
        arrays = model.samples(x, what)
        count = common_length(arrays)
        if not count:
            raise ValueError(f"{what} must hold at least one sample")
        for array in arrays:
            check_finite(array, what)
        self.shapes: tuple[Shape, ...] = tuple(array.shape[1:] for array in arrays)
        self.backend, self.data = model.backend, Data(arrays, count)

    def measure(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Array]:
        return self.backend.compile(Program(tuple(inputs), tuple(tensors))).run(self.data)

    def in_parts(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Iterator[list[Array]]:
        """What `measure` gives, a batch at a time."""
        executable = self.backend.compile(Program(tuple(inputs), tuple(tensors)))
        for start in range(0, self.data.count, DEFAULT_BATCH):
            arrays = [array[start : start + DEFAULT_BATCH] for array in self.data.arrays]
            yield executable.run(Data(arrays, len(arrays[0])))

    def at_most(self, count: int) -> Self:
        """So many of the samples. They are drawn at random, the same each time, since data is often sorted."""
        if self.data.count <= count:
            return self
        rows = np.sort(np.random.default_rng(0).choice(self.data.count, count, replace=False))
        fewer = copy.copy(self)
        fewer.data = Data([array[rows] for array in self.data.arrays], count)
        return fewer
