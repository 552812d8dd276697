"""Evaluating tensors of a model's graph on the user's samples."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from tinynet.backends.base import DEFAULT_BATCH, Data, Executable
from tinynet.inference.input_checks import check_finite, common_length
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.passes.program import Program


def outlier_count(count: int, quantile: float) -> int:
    """Return how many of `count` samples lie above a quantile."""
    return count - 1 - math.floor(quantile * (count - 1))


class SampleSet:
    """Checked samples, and the back end that runs them. `what` names the user's argument in errors."""

    def __init__(self, model: Model, x: Any, what: str) -> None:
        arrays = model.samples(x, what)
        count = common_length(arrays)
        if not count:
            raise ValueError(f"{what} must hold at least one sample")
        for array in arrays:
            check_finite(array, what)
        self.shapes: tuple[Shape, ...] = tuple(array.shape[1:] for array in arrays)
        self.backend, self.data = model.backend, Data(arrays, count)

    def compile(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Executable:
        """Compile the program that computes `tensors` from samples."""
        return self.backend.compile(Program(tuple(inputs), tuple(tensors)))

    def measure(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Array]:
        """Compute `tensors` for all samples."""
        return self.compile(inputs, tensors).run(self.data)

    def measure_batches(self, inputs: Sequence[Tensor], tensors: Sequence[Tensor]) -> Iterator[list[Array]]:
        """Compute `tensors` one batch at a time, so that the results need not all be in memory."""
        executable = self.compile(inputs, tensors)
        for start in range(0, self.data.count, DEFAULT_BATCH):
            arrays = [array[start : start + DEFAULT_BATCH] for array in self.data.arrays]
            yield executable.run(Data(arrays, len(arrays[0])))

    def subsample(self, count: int) -> Self:
        """Take at most `count` samples. They are drawn at random, with a fixed seed, since data is often sorted."""
        if self.data.count <= count:
            return self
        rows = np.sort(np.random.default_rng(0).choice(self.data.count, count, replace=False))
        subset = copy.copy(self)
        subset.data = Data([array[rows] for array in self.data.arrays], count)
        return subset
