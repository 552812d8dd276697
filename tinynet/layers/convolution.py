"""Convolution layers, and the settings and weights that deconvolutions share with them."""

import math
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tinynet._util.checks import check_choice, check_int, check_int_tuple
from tinynet.initializers import Fans
from tinynet.ir.geometry import Padding, Sizes, check_padding
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.activation import activate
from tinynet.layers.builtin import Spatial, built_in, layer_fields
from tinynet.layers.linear import LinearLayer
from tinynet.layers.table import ConnectionTable
from tinynet.ops.convolution import conv
from tinynet.ops.padding import COPYING_MODES, pad_for_conv

if TYPE_CHECKING:
    from PIL.Image import Image


@layer_fields
class ConvolutionBase(LinearLayer, Spatial):
    """The settings and weights that convolution and deconvolution share."""

    out_channels: int
    kernel: Sizes
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = "valid"
    dilation: Sizes = 1
    groups: int = 1
    table: ConnectionTable | None = None

    transposed: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.out_channels = check_int(self.out_channels, "out_channels")
        for what in ("kernel", "stride", "dilation"):
            check_int_tuple(getattr(self, what), self.rank, what)
        check_padding(self.padding, self.rank)
        if self.out_channels % check_int(self.groups, "groups"):
            raise ValueError(f"{self.groups} groups do not divide {self.out_channels} output channels")
        if self.table is not None:
            if not isinstance(self.table, ConnectionTable):
                self.table = ConnectionTable(self.table)
            if self.groups != 1:
                raise ValueError("give a table or groups, not both; ConnectionTable.grouped makes a table of groups")
            if self.table.shape[1] != self.out_channels:
                raise ValueError(
                    f"the table has {self.table.shape[1]} columns, but the layer has {self.out_channels} output "
                    "channels; it needs a row per input and a column per output"
                )

    def build(self, shape: Shape) -> None:
        inputs, outputs, groups = shape[0], self.out_channels, self.groups
        if inputs % groups:
            raise ValueError(f"{groups} groups do not divide {inputs} input channels")
        mask = self._weight_mask(inputs)
        connected_pairs = inputs * outputs // groups if mask is None else int(mask.sum())
        kernel = check_int_tuple(self.kernel, self.rank, "kernel")
        weight_count = connected_pairs * math.prod(kernel)
        fan_in, fan_out = weight_count / outputs, weight_count / inputs
        if self.transposed:
            channels, fans = (inputs, outputs // groups), Fans(fan_in, fan_out, stored=fan_out)
        else:
            channels, fans = (outputs, inputs // groups), Fans(fan_in, fan_out, stored=fan_in)
        self._add_weights(channels + kernel, outputs, fans, mask)

    def _weight_mask(self, inputs: int) -> Array | None:
        """The connection table as booleans that broadcast against the weight, or None without a table."""
        if self.table is None:
            return None
        if self.table.shape[0] != inputs:
            raise ValueError(f"the table has {self.table.shape[0]} rows, but needs one for each input channel")
        connected = self.table.connected if self.transposed else self.table.connected.T
        return connected.reshape(connected.shape + (1,) * self.rank)

    def _op_settings(self) -> dict[str, Any]:
        table = None if self.table is None else self.table.rows
        return {key: getattr(self, key) for key in ("stride", "padding", "dilation", "groups")} | {"table": table}

    def weight_image(self, **options: Any) -> "Image":
        """Draw the kernels as tiles, with a row for each input channel and a column for each output channel.

        A 3-D kernel's planes lie one below the other. `options` are those of `tn.pictures.weight_image`.
        """
        from tinynet.pictures import weight_image

        weight = self.weight
        weight = weight.reshape(*weight.shape[:2], -1, weight.shape[-1])  # one row in 1-D, and stacked planes in 3-D
        tile_shape = weight.shape[2:]
        # A grouped weight stores only the blocks on the diagonal; spread them over all pairs of channels.
        rows, columns = len(weight), weight.shape[1] * self.groups
        in_group = ConnectionTable.grouped(self.groups, rows, columns).connected
        tiles = np.zeros((rows, columns, *tile_shape), weight.dtype)
        tiles[in_group] = weight.reshape(-1, *tile_shape)
        if not self.transposed:  # a convolution's weight has its output channels first
            tiles, in_group = tiles.swapaxes(0, 1), in_group.T
        return weight_image(tiles, self.table.connected if self.table else in_group, **options)


@layer_fields
class _ForwardConvolution(ConvolutionBase):
    """A convolution that is not transposed, and so reads padding."""

    _: KW_ONLY
    padding_mode: str = "zeros"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.padding_mode, dict.fromkeys(("zeros", *COPYING_MODES)), "padding_mode")

    def forward(self, x: Tensor) -> Tensor:
        settings = self._op_settings()
        if self.padding_mode != "zeros":
            window = {key: settings[key] for key in ("stride", "dilation", "padding")}
            x = pad_for_conv(x, kernel=self.variables["weight"].shape[2:], mode=self.padding_mode, **window)
            settings["padding"] = "valid"
        return activate(conv(x, *self._weight_and_bias(), **settings), self.activation)


@built_in
class Conv1D(_ForwardConvolution):
    """A 1-D convolution, computed as a cross-correlation like PyTorch's `Conv1d`.

        y[o, i] = activation(bias[o] + Σ_c Σ_t weight[o, c, t]·x[c, i·stride + t·dilation − before])

    `before` is the padding at the start, and by default x is zero out of bounds.

    Shapes, without the batch axis:
        input (in_channels, length), output (out_channels, out_length),
        `weight` (out_channels, in_channels / groups, kernel), `bias` (out_channels,)

    The output size for an input size n is floor((n + before + after − dilation·(kernel − 1) − 1) / stride) + 1.

    The input channels are inferred at the first call. By default `weight` and `bias` start uniform in ±1/sqrt(fan_in),
    where fan_in is the number of weights that feed one output value.

    Args:
        out_channels: The number of output channels.
        kernel: The kernel's size.
        stride: The step between windows.
        padding: The zeros added around the input. "valid" adds none. "same" gives the size ceil(n / stride) and puts an
            odd zero at the end; "same_lower" puts it at the start. "causal" puts dilation·(kernel − 1) at the start, so
            that no output depends on a later input. Otherwise give a number for both ends, or (before, after).
        padding_mode: What the padding holds: "zeros", the input mirrored about its edge ("reflect"), its edge repeated
            ("edge"), or its other end ("wrap").
        dilation: The distance between the kernel's taps.
        groups: Splits the input and output channels into this many groups, each connected only within itself. As many
            groups as input channels make a depthwise layer.
        table: A `tn.ConnectionTable` of the pairs of channels that are connected, in place of `groups`. The other
            weights are always zero.
        bias: Whether to add a learned bias.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        weight_init: The initializer of `weight`: a name such as "he", an object from `tn.initializers`, or a function
            `(rng, shape, fans)`.
        bias_init: The initializer of `bias`, given in the same way.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class Conv2D(_ForwardConvolution):
    """A 2-D convolution, computed as a cross-correlation like PyTorch's `Conv2d`.

        y[o, i] = activation(bias[o] + Σ_c Σ_t weight[o, c, t]·x[c, i·stride + t·dilation − before])

    `before` is the padding at the start, and by default x is zero out of bounds. Positions i and taps t are (row,
    column) pairs.

    Shapes, without the batch axis:
        input (in_channels, height, width), output (out_channels, out_height, out_width),
        `weight` (out_channels, in_channels / groups, *kernel), `bias` (out_channels,)

    Along each axis, the output size for an input size n is floor((n + before + after − dilation·(kernel − 1) − 1) /
    stride) + 1.

    The input channels are inferred at the first call. By default `weight` and `bias` start uniform in ±1/sqrt(fan_in),
    where fan_in is the number of weights that feed one output value.

    Args:
        out_channels: The number of output channels.
        kernel: The kernel's size. One number, or (height, width).
        stride: The step between windows. One number, or (height, width).
        padding: The zeros added around the input. "valid" adds none. "same" gives the size ceil(n / stride) and puts an
            odd zero at the end; "same_lower" puts it at the start. Otherwise give one number, a number for each axis,
            or a (before, after) pair for each axis.
        padding_mode: What the padding holds: "zeros", the input mirrored about its edge ("reflect"), its edge repeated
            ("edge"), or its other end ("wrap").
        dilation: The distance between the kernel's taps. One number, or (height, width).
        groups: Splits the input and output channels into this many groups, each connected only within itself. As many
            groups as input channels make a depthwise layer.
        table: A `tn.ConnectionTable` of the pairs of channels that are connected, in place of `groups`. The other
            weights are always zero.
        bias: Whether to add a learned bias.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        weight_init: The initializer of `weight`: a name such as "he", an object from `tn.initializers`, or a function
            `(rng, shape, fans)`.
        bias_init: The initializer of `bias`, given in the same way.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class Conv3D(_ForwardConvolution):
    """A 3-D convolution, computed as a cross-correlation like PyTorch's `Conv3d`.

        y[o, i] = activation(bias[o] + Σ_c Σ_t weight[o, c, t]·x[c, i·stride + t·dilation − before])

    `before` is the padding at the start, and by default x is zero out of bounds. Positions i and taps t are (plane,
    row, column) triples.

    Shapes, without the batch axis:
        input (in_channels, depth, height, width),
        output (out_channels, out_depth, out_height, out_width),
        `weight` (out_channels, in_channels / groups, *kernel), `bias` (out_channels,)

    Along each axis, the output size for an input size n is floor((n + before + after − dilation·(kernel − 1) − 1) /
    stride) + 1.

    The input channels are inferred at the first call. By default `weight` and `bias` start uniform in ±1/sqrt(fan_in),
    where fan_in is the number of weights that feed one output value.

    Args:
        out_channels: The number of output channels.
        kernel: The kernel's size. One number, or (depth, height, width).
        stride: The step between windows. One number, or (depth, height, width).
        padding: The zeros added around the input. "valid" adds none. "same" gives the size ceil(n / stride) and puts an
            odd zero at the end; "same_lower" puts it at the start. Otherwise give one number, a number for each axis,
            or a (before, after) pair for each axis.
        padding_mode: What the padding holds: "zeros", the input mirrored about its edge ("reflect"), its edge repeated
            ("edge"), or its other end ("wrap").
        dilation: The distance between the kernel's taps. One number, or (depth, height, width).
        groups: Splits the input and output channels into this many groups, each connected only within itself. As many
            groups as input channels make a depthwise layer.
        table: A `tn.ConnectionTable` of the pairs of channels that are connected, in place of `groups`. The other
            weights are always zero.
        bias: Whether to add a learned bias.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        weight_init: The initializer of `weight`: a name such as "he", an object from `tn.initializers`, or a function
            `(rng, shape, fans)`.
        bias_init: The initializer of `bias`, given in the same way.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 3
