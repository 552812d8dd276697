"""Layers that enlarge the spatial axes without weights."""

from collections.abc import Callable
from dataclasses import KW_ONLY

from tinynet._util.checks import check_choice, check_int_tuple, check_shape
from tinynet.ir.geometry import Sizes
from tinynet.ir.tensor import Tensor
from tinynet.layers.base import Layer
from tinynet.layers.builtin import Spatial, built_in
from tinynet.layers.pooling import _Windows
from tinynet.layers.tracing import layer_output
from tinynet.ops.pooling import max_pool_positions, pool_geometry
from tinynet.ops.upsampling import avg_unpool, max_unpool, pixel_shuffle, unpool_geometry, upsample, upsample_linear


@built_in
class _Upsample(Spatial):
    """Enlargement by a whole number, at either rank."""

    scale: Sizes
    _: KW_ONLY
    mode: str = "nearest"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int_tuple(self.scale, self.rank, "scale")
        self._op()

    def _op(self) -> Callable[..., Tensor]:
        modes = {"nearest": upsample, "linear" if self.rank == 1 else "bilinear": upsample_linear}
        return check_choice(self.mode, modes, "mode")

    def forward(self, x: Tensor) -> Tensor:
        return self._op()(x, scale=self.scale)


class _AvgUnpool(_Windows):
    def forward(self, x: Tensor) -> Tensor:
        return avg_unpool(x, **self._window())


class _MaxUnpool(_Windows):
    def forward(self, x: Tensor, positions: Tensor, *like: Tensor) -> Tensor:
        y = max_unpool(x, positions, *like, **self._window())
        while positions.op is layer_output:
            positions = positions.inputs[0]
        if positions.op is max_pool_positions:  # other windows would put values in the wrong cells, unnoticed
            pooled = pool_geometry(positions.inputs[0], **positions.attrs)
            own = unpool_geometry(x, *like, **self._window())
            if [axis._replace(wide=0) for axis in pooled.axes] != [axis._replace(wide=0) for axis in own.axes]:
                raise ValueError(
                    f"its windows differ from those of the pooling ({positions.attrs} on {pooled.wide_shape}); "
                    "give it the same settings, and the tensor that was pooled as a third input"
                )
        return y


@built_in
class Upsample1D(_Upsample):
    """Each cell repeated `scale` times or, with `mode="linear"`, interpolated between cell centres."""

    rank = 1


@built_in
class Upsample2D(_Upsample):
    """Each pixel repeated `scale` times along each axis or, with `mode="bilinear"`, interpolated between centres."""

    rank = 2


@built_in
class AvgUnpool1D(_AvgUnpool):
    """Each value of (channels, length) copied to every cell of its window; overlapping copies add up."""

    rank = 1


@built_in
class AvgUnpool2D(_AvgUnpool):
    """Each value of (channels, height, width) copied to every cell of its window; overlapping copies add up."""

    rank = 2


@built_in
class MaxUnpool1D(_MaxUnpool):
    """`layer(x, positions)` puts values back where `MaxPool1D` found them. A third input gives the size."""

    rank = 1


@built_in
class MaxUnpool2D(_MaxUnpool):
    """`layer(x, positions)` puts values back where `MaxPool2D` found them. A third input gives the size."""

    rank = 2


@built_in
class PixelShuffle(Layer):
    """(C·scale², H, W) to (C, H·scale, W·scale), or (C·scale, L) to (C, L·scale)."""

    scale: Sizes

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shape(self.scale, "scale")

    def forward(self, x: Tensor) -> Tensor:
        return pixel_shuffle(x, scale=self.scale)
