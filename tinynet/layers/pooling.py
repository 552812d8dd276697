"""Pooling layers, which reduce windows of the spatial axes, or the whole axes."""

from dataclasses import KW_ONLY
from typing import Any

from tinynet._util.checks import check_bool, check_int_tuple
from tinynet.ir.geometry import Padding, Sizes, check_padding
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate, check_activation
from tinynet.layers.builtin import Spatial, built_in, layer_fields
from tinynet.layers.normalization import Affine
from tinynet.ops.normalization import scale_shift
from tinynet.ops.padding import avg_pool, max_pool, max_pool_positions
from tinynet.ops.reductions import max_, mean


@layer_fields
class Windowed(Spatial):
    """The window settings that pooling and unpooling share. The stride defaults to the size."""

    size: Sizes
    _: KW_ONLY
    stride: Sizes | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int_tuple(self.size, self.rank, "size")
        check_int_tuple(self.size if self.stride is None else self.stride, self.rank, "stride")
        check_padding(self.padding, self.rank)

    def _window_settings(self) -> dict[str, Any]:
        return {"size": self.size, "stride": self.stride, "padding": self.padding}


@layer_fields
class _Pool(Windowed):
    """Pooling, which may round its output size up."""

    _: KW_ONLY
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool(self.ceil_mode, "ceil_mode")

    def _window_settings(self) -> dict[str, Any]:
        return super()._window_settings() | {"ceil_mode": self.ceil_mode}


@layer_fields
class _MaxPool(_Pool):
    """Max pooling along any number of axes."""

    _: KW_ONLY
    positions: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool(self.positions, "positions")

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        y = max_pool(x, **self._window_settings())
        return (y, max_pool_positions(x, **self._window_settings())) if self.positions else y


@layer_fields
class _AvgPool(_Pool):
    """Average pooling along any number of axes."""

    _: KW_ONLY
    count_padding: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_bool(self.count_padding, "count_padding")

    def forward(self, x: Tensor) -> Tensor:
        return avg_pool(x, **self.settings())


@built_in
class MaxPool1D(_MaxPool):
    """1-D max pooling: y[c, i] = max over t in the window of x[c, i·stride + t − before].

    Shapes, without the batch axis:
        input (channels, length), output (channels, out_length)

    An axis of size n gives floor((n + before + after − size) / stride) + 1, where `before` and `after` are its padding.
    Padding is never the maximum.

    Args:
        size: The window's size.
        stride: The step between windows; by default, `size`.
        padding: "valid" for none; "same" or "same_lower" for the output size ceil(n / stride), with an odd element
            padded at the end or at the start; "causal" for size − 1 at the start; or a number for both ends, or
            (before, after).
        ceil_mode: Whether to round the output size up, and so keep a last, partial window if it holds any input.
        positions: Whether to return (y, positions), for `MaxUnpool1D`. `positions` has the shape of y and holds the
            index of each maximum within its window.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class MaxPool2D(_MaxPool):
    """2-D max pooling: y[c, i] = max over t in the window of x[c, i·stride + t − before].

    Shapes, without the batch axis:
        input (channels, height, width), output (channels, out_height, out_width)

    An axis of size n gives floor((n + before + after − size) / stride) + 1, where `before` and `after` are its padding.
    Padding is never the maximum.

    Args:
        size: The window's size. One number, or (height, width).
        stride: The step between windows; by default, `size`. One number, or (height, width).
        padding: "valid" for none; "same" or "same_lower" for the output size ceil(n / stride), with an odd element
            padded at the end or at the start; or one number, a number for each axis, or a (before, after) pair for each
            axis.
        ceil_mode: Whether to round the output size up, and so keep a last, partial window if it holds any input.
        positions: Whether to return (y, positions), for `MaxUnpool2D`. `positions` has the shape of y and holds the
            index of each maximum within its window, counted row by row.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class MaxPool3D(_MaxPool):
    """3-D max pooling: y[c, i] = max over t in the window of x[c, i·stride + t − before].

    Shapes, without the batch axis:
        input (channels, depth, height, width), output (channels, out_depth, out_height, out_width)

    An axis of size n gives floor((n + before + after − size) / stride) + 1, where `before` and `after` are its padding.
    Padding is never the maximum.

    Args:
        size: The window's size. One number, or (depth, height, width).
        stride: The step between windows; by default, `size`. One number, or (depth, height, width).
        padding: "valid" for none; "same" or "same_lower" for the output size ceil(n / stride), with an odd element
            padded at the end or at the start; or one number, a number for each axis, or a (before, after) pair for each
            axis.
        ceil_mode: Whether to round the output size up, and so keep a last, partial window if it holds any input.
        positions: Whether to return (y, positions), for `MaxUnpool3D`. `positions` has the shape of y and holds the
            index of each maximum within its window, counted row by row and plane by plane.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 3


@built_in
class AvgPool1D(_AvgPool):
    """1-D average pooling: y[c, i] = mean over t in the window of x[c, i·stride + t − before].

    Shapes, without the batch axis:
        input (channels, length), output (channels, out_length)

    An axis of size n gives floor((n + before + after − size) / stride) + 1, where `before` and `after` are its padding.

    Args:
        size: The window's size.
        stride: The step between windows; by default, `size`.
        padding: "valid" for none; "same" or "same_lower" for the output size ceil(n / stride), with an odd element
            padded at the end or at the start; "causal" for size − 1 at the start; or a number for both ends, or
            (before, after).
        ceil_mode: Whether to round the output size up, and so keep a last, partial window if it holds any input.
        count_padding: Whether padding counts in the mean, as zeros. If not, the mean is over real elements only.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class AvgPool2D(_AvgPool):
    """2-D average pooling: y[c, i] = mean over t in the window of x[c, i·stride + t − before].

    Shapes, without the batch axis:
        input (channels, height, width), output (channels, out_height, out_width)

    An axis of size n gives floor((n + before + after − size) / stride) + 1, where `before` and `after` are its padding.

    Args:
        size: The window's size. One number, or (height, width).
        stride: The step between windows; by default, `size`. One number, or (height, width).
        padding: "valid" for none; "same" or "same_lower" for the output size ceil(n / stride), with an odd element
            padded at the end or at the start; or one number, a number for each axis, or a (before, after) pair for each
            axis.
        ceil_mode: Whether to round the output size up, and so keep a last, partial window if it holds any input.
        count_padding: Whether padding counts in the mean, as zeros. If not, the mean is over real elements only.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class AvgPool3D(_AvgPool):
    """3-D average pooling: y[c, i] = mean over t in the window of x[c, i·stride + t − before].

    Shapes, without the batch axis:
        input (channels, depth, height, width), output (channels, out_depth, out_height, out_width)

    An axis of size n gives floor((n + before + after − size) / stride) + 1, where `before` and `after` are its padding.

    Args:
        size: The window's size. One number, or (depth, height, width).
        stride: The step between windows; by default, `size`. One number, or (depth, height, width).
        padding: "valid" for none; "same" or "same_lower" for the output size ceil(n / stride), with an odd element
            padded at the end or at the start; or one number, a number for each axis, or a (before, after) pair for each
            axis.
        ceil_mode: Whether to round the output size up, and so keep a last, partial window if it holds any input.
        count_padding: Whether padding counts in the mean, as zeros. If not, the mean is over real elements only.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 3


@built_in
class Subsample2D(Windowed, Affine):
    """LeNet's trainable subsampling: y[c] = activation(weight[c]·avg_pool(x[c]) + bias[c]).

    Shapes, without the batch axis:
        input (channels, height, width), output (channels, out_height, out_width), `weight` and `bias` (channels,)

    An axis of size n gives floor((n + before + after − size) / stride) + 1, where `before` and `after` are its padding.
    Padding counts as zeros. `weight` starts at 1 and `bias` at 0.

    Args:
        size: The window's size. One number, or (height, width).
        stride: The step between windows; by default, `size`. One number, or (height, width).
        padding: "valid" for none; "same" or "same_lower" for the output size ceil(n / stride), with an odd element
            padded at the end or at the start; or one number, a number for each axis, or a (before, after) pair for each
            axis.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    _: KW_ONLY
    activation: ActivationLike = None

    rank = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        self.activation = check_activation(self.activation)

    def build(self, shape: Shape) -> None:
        self._add_affine(shape[:1])

    def forward(self, x: Tensor) -> Tensor:
        return activate(scale_shift(avg_pool(x, **self._window_settings()), *self._weight_and_bias()), self.activation)


class _GlobalAvgPool(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        return mean(x, axis=self.spatial_axes)


class _GlobalMaxPool(Spatial):
    def forward(self, x: Tensor) -> Tensor:
        return max_(x, axis=self.spatial_axes)


@built_in
class GlobalAvgPool1D(_GlobalAvgPool):
    """The mean of each channel: y[c] = mean over all positions i of x[c, i].

    Shapes, without the batch axis:
        input (channels, length), output (channels,)

    Args:
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class GlobalAvgPool2D(_GlobalAvgPool):
    """The mean of each channel: y[c] = mean over all positions i of x[c, i].

    Shapes, without the batch axis:
        input (channels, height, width), output (channels,)

    Args:
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class GlobalAvgPool3D(_GlobalAvgPool):
    """The mean of each channel: y[c] = mean over all positions i of x[c, i].

    Shapes, without the batch axis:
        input (channels, depth, height, width), output (channels,)

    Args:
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 3


@built_in
class GlobalMaxPool1D(_GlobalMaxPool):
    """The maximum of each channel: y[c] = max over all positions i of x[c, i].

    Shapes, without the batch axis:
        input (channels, length), output (channels,)

    Equal maxima share the gradient.

    Args:
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class GlobalMaxPool2D(_GlobalMaxPool):
    """The maximum of each channel: y[c] = max over all positions i of x[c, i].

    Shapes, without the batch axis:
        input (channels, height, width), output (channels,)

    Equal maxima share the gradient.

    Args:
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class GlobalMaxPool3D(_GlobalMaxPool):
    """The maximum of each channel: y[c] = max over all positions i of x[c, i].

    Shapes, without the batch axis:
        input (channels, depth, height, width), output (channels,)

    Equal maxima share the gradient.

    Args:
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 3
