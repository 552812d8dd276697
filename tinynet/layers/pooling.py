"""Layers that shrink or enlarge the spatial axes without weights."""

from dataclasses import KW_ONLY
from typing import ClassVar

from tinynet import checks
from tinynet.graph.geometry import Padding, Sizes, check_padding
from tinynet.graph.pooling import avg_pool, max_pool, upsample
from tinynet.graph.tensor import Tensor
from tinynet.layers.base import Layer, built_in, check_spatial


@built_in
class _Pool(Layer):
    size: Sizes
    _: KW_ONLY
    stride: Sizes | None = None
    padding: Padding = "valid"

    rank: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.per_axis(self.size, self.rank, "size")
        checks.per_axis(self.size if self.stride is None else self.stride, self.rank, "stride")
        check_padding(self.padding, self.rank)

    def check_inputs(self, x: Tensor) -> None:
        check_spatial(self, x, self.rank)


@built_in
class _MaxPool(_Pool):
    def forward(self, x: Tensor) -> Tensor:
        return max_pool(x, **self.settings())


@built_in
class _AvgPool(_Pool):
    _: KW_ONLY
    count_padding: bool = True

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool(x, **self.settings())


@built_in
class MaxPool1D(_MaxPool):
    """The maximum of each window on (channels, length). The stride defaults to the size."""

    rank: ClassVar[int] = 1


@built_in
class MaxPool2D(_MaxPool):
    """The maximum of each window on (channels, height, width). The stride defaults to the size."""

    rank: ClassVar[int] = 2


@built_in
class AvgPool1D(_AvgPool):
    """The mean of each window on (channels, length). Padding counts as zeros unless `count_padding` is False."""

    rank: ClassVar[int] = 1


@built_in
class AvgPool2D(_AvgPool):
    """The mean of each window on (channels, height, width). Padding counts as zeros unless `count_padding` is False."""

    rank: ClassVar[int] = 2


@built_in
class Upsample2D(Layer):
    """Each pixel repeated `scale` times along each axis."""

    scale: Sizes

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.per_axis(self.scale, 2, "scale")

    def check_inputs(self, x: Tensor) -> None:
        check_spatial(self, x, 2)

    def forward(self, x: Tensor) -> Tensor:
        return upsample(x, scale=self.scale)
