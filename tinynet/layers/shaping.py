"""Layers that rearrange the values of a sample."""

import math
from collections.abc import Sequence

from tinynet import checks
from tinynet.graph.movement import reshape
from tinynet.graph.tensor import Tensor
from tinynet.layers.base import Layer, built_in


@built_in
class _Reshaping(Layer):
    def check_inputs(self, x: Tensor) -> None:
        # With another count of values, whatever follows notices; with the same count, nothing would.
        if self.built_for and x.shape != self.built_for[0] and x.size == math.prod(self.built_for[0]):
            raise ValueError(f"it was built for {self.built_for[0]}, and the same values would land in other places")


@built_in
class Flatten(_Reshaping):
    """Each sample as one vector, channel by channel."""

    def forward(self, x: Tensor) -> Tensor:
        return reshape(x, shape=(-1,))


@built_in
class Reshape(_Reshaping):
    """Each sample in a new shape, in which one size may be -1."""

    shape: int | Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.shape = checks.shape(self.shape, "shape", -1)

    def forward(self, x: Tensor) -> Tensor:
        return reshape(x, shape=checks.shape(self.shape, "shape", -1))
