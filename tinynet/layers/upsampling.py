"""Upsampling and unpooling layers, which enlarge the spatial axes and have no weights."""

from collections.abc import Callable
from dataclasses import KW_ONLY

from tinynet._util.checks import check_choice, check_int_tuple, check_shape
from tinynet.ir.geometry import Sizes
from tinynet.ir.tensor import Tensor
from tinynet.layers.base import Layer
from tinynet.layers.builtin import Spatial, built_in, layer_fields
from tinynet.layers.pooling import Windowed
from tinynet.layers.tracing import layer_output
from tinynet.ops.pooling import max_pool_positions, pool_geometry
from tinynet.ops.upsampling import avg_unpool, max_unpool, pixel_shuffle, unpool_geometry, upsample, upsample_linear


@layer_fields
class _Upsample(Spatial):
    """Upsampling by an integer factor, in one or two dimensions."""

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


class _AvgUnpool(Windowed):
    def forward(self, x: Tensor) -> Tensor:
        return avg_unpool(x, **self._window_settings())


class _MaxUnpool(Windowed):
    def forward(self, x: Tensor, positions: Tensor, *like: Tensor) -> Tensor:
        y = max_unpool(x, positions, *like, **self._window_settings())
        while positions.op is layer_output:
            positions = positions.inputs[0]
        if positions.op is max_pool_positions:  # with other windows, values would silently land in the wrong places
            pooled = pool_geometry(positions.inputs[0], **positions.attrs)
            own = unpool_geometry(x, *like, **self._window_settings())
            # The size of the unpooled tensor may differ; everything else about the windows must agree.
            if [axis._replace(wide=0) for axis in pooled.axes] != [axis._replace(wide=0) for axis in own.axes]:
                raise ValueError(
                    f"its windows differ from those of the pooling ({positions.attrs} on {pooled.wide_shape}); "
                    "give it the same settings, and the tensor that was pooled as a third input"
                )
        return y


@built_in
class Upsample1D(_Upsample):
    """1-D upsampling by an integer factor.

        "nearest": y[c, i] = x[c, i // scale]
        "linear": y[c, i] = x[c] interpolated at (i + 0.5) / scale − 0.5, holding the edge values

    The second is PyTorch's `align_corners=False`.

    Shapes, without the batch axis:
        input (channels, length), output (channels, length·scale)

    Args:
        scale: The factor.
        mode: "nearest" or "linear".
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class Upsample2D(_Upsample):
    """2-D upsampling by an integer factor.

        "nearest": y[c, i] = x[c, i // scale]
        "bilinear": y[c, i] = x[c] interpolated at (i + 0.5) / scale − 0.5, holding the edge values

    The second is PyTorch's `align_corners=False`.

    Shapes, without the batch axis:
        input (channels, height, width), output (channels, height·scale, width·scale)

    Args:
        scale: The factor. One number, or (height, width).
        mode: "nearest" or "bilinear".
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class AvgUnpool1D(_AvgUnpool):
    """1-D average unpooling: y[c, i·stride + t − before] += x[c, i] for every t in the window.

    Each value is copied over its window, and overlapping copies add up.

    Shapes, without the batch axis:
        input (channels, length), output (channels, out_length)

    An axis of size n gives (n − 1)·stride + size − before − after, where `before` and `after` are its padding.

    Args:
        size: The window's size.
        stride: The step between windows; by default, `size`.
        padding: What is cropped from the result: "valid" for nothing; "same" or "same_lower" for the output size
            n·stride; or a number for both ends, or (before, after).
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class AvgUnpool2D(_AvgUnpool):
    """2-D average unpooling: y[c, i·stride + t − before] += x[c, i] for every t in the window.

    Each value is copied over its window, and overlapping copies add up.

    Shapes, without the batch axis:
        input (channels, height, width), output (channels, out_height, out_width)

    An axis of size n gives (n − 1)·stride + size − before − after, where `before` and `after` are its padding.

    Args:
        size: The window's size. One number, or (height, width).
        stride: The step between windows; by default, `size`. One number, or (height, width).
        padding: What is cropped from the result: "valid" for nothing; "same" or "same_lower" for the output size
            n·stride; or one number, a number for each axis, or a (before, after) pair for each axis.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class MaxUnpool1D(_MaxUnpool):
    """1-D max unpooling: y[c, i·stride + positions[c, i] − before] = x[c, i], and y is zero elsewhere.

    Call it as `layer(x, positions)`, with the positions from `MaxPool1D(..., positions=True)` and the settings of that
    layer. Values that land in the same place are averaged.

    Shapes, without the batch axis:
        input and `positions` (channels, length), output (channels, out_length)

    An axis of size n gives (n − 1)·stride + size − before − after, where `before` and `after` are its padding. In
    `layer(x, positions, like)`, the output has the spatial size of `like`, which is usually the tensor that was pooled.

    Args:
        size: The window's size.
        stride: The step between windows; by default, `size`.
        padding: What is cropped from the result: "valid" for nothing; "same" or "same_lower" for the output size
            n·stride; or a number for both ends, or (before, after).
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class MaxUnpool2D(_MaxUnpool):
    """2-D max unpooling: y[c, i·stride + positions[c, i] − before] = x[c, i], and y is zero elsewhere.

    Call it as `layer(x, positions)`, with the positions from `MaxPool2D(..., positions=True)` and the settings of that
    layer. Values that land in the same place are averaged.

    Shapes, without the batch axis:
        input and `positions` (channels, height, width), output (channels, out_height, out_width)

    An axis of size n gives (n − 1)·stride + size − before − after, where `before` and `after` are its padding. In
    `layer(x, positions, like)`, the output has the spatial size of `like`, which is usually the tensor that was pooled.

    Args:
        size: The window's size. One number, or (height, width).
        stride: The step between windows; by default, `size`. One number, or (height, width).
        padding: What is cropped from the result: "valid" for nothing; "same" or "same_lower" for the output size
            n·stride; or one number, a number for each axis, or a (before, after) pair for each axis.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class MaxUnpool3D(_MaxUnpool):
    """3-D max unpooling: y[c, i·stride + positions[c, i] − before] = x[c, i], and y is zero elsewhere.

    Call it as `layer(x, positions)`, with the positions from `MaxPool3D(..., positions=True)` and the settings of that
    layer. Values that land in the same place are averaged.

    Shapes, without the batch axis:
        input and `positions` (channels, depth, height, width), output (channels, out_depth, out_height, out_width)

    An axis of size n gives (n − 1)·stride + size − before − after, where `before` and `after` are its padding. In
    `layer(x, positions, like)`, the output has the spatial size of `like`, which is usually the tensor that was pooled.

    Args:
        size: The window's size. One number, or (depth, height, width).
        stride: The step between windows; by default, `size`. One number, or (depth, height, width).
        padding: What is cropped from the result: "valid" for nothing; "same" or "same_lower" for the output size
            n·stride; or one number, a number for each axis, or a (before, after) pair for each axis.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 3


@built_in
class PixelShuffle(Layer):
    """Sub-pixel upsampling (Shi et al., 2016), which moves channels into blocks of pixels.

        y[c, h·scale + i, w·scale + j] = x[c·scale² + i·scale + j, h, w]

    Shapes, without the batch axis:
        input (channels·scale², height, width), output (channels, height·scale, width·scale); or
        input (channels·scale, length), output (channels, length·scale)

    Args:
        scale: The factor: one number, or one for each spatial axis.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    scale: Sizes

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shape(self.scale, "scale")

    def forward(self, x: Tensor) -> Tensor:
        return pixel_shuffle(x, scale=self.scale)
