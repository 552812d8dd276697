"""Running parts of a model's graph on users' samples, for a few numbers a sample."""

from collections.abc import Sequence
from typing import Any

from tinynet.backends.base import Data
from tinynet.graph.program import Program
from tinynet.graph.tensor import Array, Shape, Tensor
from tinynet.runner import Runner
from tinynet.samples import check_finite, common_length


class Samples:
    def __init__(self, model: Runner, x: Any, what: str) -> None:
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
