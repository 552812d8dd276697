"""Layers that shrink the spatial axes."""

from dataclasses import KW_ONLY
from typing import Any

from tinynet._util.checks import check_bool, check_int_tuple
from tinynet.ir.geometry import Padding, Sizes, check_padding
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate, check_activation
from tinynet.layers.builtin import Spatial, built_in
from tinynet.layers.normalization import Affine
from tinynet.ops.normalization import scale_shift
from tinynet.ops.pooling import avg_pool, max_pool, max_pool_positions
from tinynet.ops.reductions import max_, mean


@built_in
class _Windows(Spatial):
    """A layer that works window by window. The stride defaults to the size."""

    size: Sizes
    _: KW_ONLY
    stride: Sizes | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int_tuple(self.size, self.rank, "size")
        check_int_tuple(self.size if self.stride is None else self.stride, self.rank, "stride")
        check_padding(self.padding, self.rank)

    def _window(self) -> dict[str, Any]:
        return {"size": self.size, "stride": self.stride, "padding": self.padding}


@built_in
class _MaxPool(_Windows):
    """Max pooling at either rank."""

    _: KW_ONLY
    positions: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool(self.positions, "positions")

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        y = max_pool(x, **self._window())
        return (y, max_pool_positions(x, **self._window())) if self.positions else y


@built_in
class _AvgPool(_Windows):
    """Average pooling at either rank."""

    _: KW_ONLY
    count_padding: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool(self.count_padding, "count_padding")

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool(x, **self.settings())


@built_in
class MaxPool1D(_MaxPool):
    """The maximum of each window on (channels, length); with `positions`, also where each was found."""

    rank = 1


@built_in
class MaxPool2D(_MaxPool):
    """The maximum of each window on (channels, height, width); with `positions`, also where each was found."""

    rank = 2


@built_in
class AvgPool1D(_AvgPool):
    """The mean of each window on (channels, length). Padding counts as zeros unless `count_padding` is False."""

    rank = 1


@built_in
class AvgPool2D(_AvgPool):
    """The mean of each window on (channels, height, width). Padding counts as zeros unless `count_padding` is False."""

    rank = 2


@built_in
class Subsample2D(_Windows, Affine):
    """LeNet's trainable subsampling: activation(weight·the mean of each window + bias), for each channel."""

    _: KW_ONLY
    activation: ActivationLike = None

    rank = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)

    def build(self, shape: Shape) -> None:
        self._add_affine(shape[:1])

    def forward(self, x: Tensor) -> Tensor:
        return activate(scale_shift(avg_pool(x, **self._window()), *self.variables.values()), self.activation)


class _GlobalAvgPool(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        return mean(x, axis=(1, 2)[: self.rank])


class _GlobalMaxPool(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        return max_(x, axis=(1, 2)[: self.rank])


@built_in
class GlobalAvgPool1D(_GlobalAvgPool):
    """Each channel's mean: (channels, length) to (channels,)."""

    rank = 1


@built_in
class GlobalAvgPool2D(_GlobalAvgPool):
    """Each channel's mean: (channels, height, width) to (channels,)."""

    rank = 2


@built_in
class GlobalMaxPool1D(_GlobalMaxPool):
    """Each channel's maximum: (channels, length) to (channels,)."""

    rank = 1


@built_in
class GlobalMaxPool2D(_GlobalMaxPool):
    """Each channel's maximum: (channels, height, width) to (channels,)."""

    rank = 2
