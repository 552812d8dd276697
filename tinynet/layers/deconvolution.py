"""Deconvolution layers, also known as transposed convolutions."""

from dataclasses import KW_ONLY
from typing import ClassVar

from tinynet.ir.geometry import Sizes, check_output
from tinynet.ir.tensor import Tensor
from tinynet.layers.activation import activate
from tinynet.layers.builtin import built_in, layer_fields
from tinynet.layers.convolution import ConvolutionBase
from tinynet.ops.convolution import deconv


@layer_fields
class _Deconvolution(ConvolutionBase):
    """A transposed convolution. Several output sizes fit one input size, so two more settings choose among them."""

    _: KW_ONLY
    output_padding: Sizes = 0
    output_size: Sizes | None = None

    transposed: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_output(self.padding, self.output_padding, self.output_size, self.rank)

    def forward(self, x: Tensor) -> Tensor:
        settings = self._op_settings() | {key: getattr(self, key) for key in ("output_padding", "output_size")}
        return activate(deconv(x, *self._weight_and_bias(), **settings), self.activation)


@built_in
class Deconv1D(_Deconvolution):
    """A 1-D transposed convolution (deconvolution), the adjoint of `Conv1D`, like PyTorch's `ConvTranspose1d`.

        y[o, i·stride + t·dilation − before] += weight[c, o, t]·x[c, i]    for every c, i and t

    The bias is then added and the activation applied. `before` is the padding at the start.

    Shapes, without the batch axis:
        input (in_channels, length), output (out_channels, out_length),
        `weight` (in_channels, out_channels / groups, kernel), `bias` (out_channels,)

    The output size for an input size n is (n − 1)·stride + dilation·(kernel − 1) + 1 + output_padding − before − after.

    The input channels are inferred at the first call. By default `weight` and `bias` start uniform in ±1/sqrt(fan_in),
    where fan_in, as in PyTorch, is the number of weights that one input value feeds.

    Args:
        out_channels: The number of output channels.
        kernel: The kernel's size.
        stride: The distance in the output between neighbouring inputs, and so the factor of enlargement.
        padding: What is cropped from the full result. "valid" crops nothing. "same" gives the size n·stride and crops
            an odd element at the end; "same_lower" crops it at the start. "causal" gives n·stride and crops only at the
            end. Otherwise give a number for both ends, or (before, after).
        dilation: The distance between the kernel's taps.
        groups: Splits the input and output channels into this many groups, each connected only within itself. As many
            groups as input channels make a depthwise layer.
        table: A `tn.ConnectionTable` of the pairs of channels that are connected, in place of `groups`. The other
            weights are always zero.
        output_padding: Extra elements at the end of the output, for any padding but "same" and "same_lower".
        output_size: The output's size in place of n·stride, for "same" and "same_lower" only.
        bias: Whether to add a learned bias.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        weight_init: The initializer of `weight`: a name such as "he", an object from `tn.initializers`, or a function
            `(rng, shape, fans)`.
        bias_init: The initializer of `bias`, given in the same way.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 1


@built_in
class Deconv2D(_Deconvolution):
    """A 2-D transposed convolution (deconvolution), the adjoint of `Conv2D`, like PyTorch's `ConvTranspose2d`.

        y[o, i·stride + t·dilation − before] += weight[c, o, t]·x[c, i]    for every c, i and t

    The bias is then added and the activation applied. `before` is the padding at the start. Positions i and taps t are
    (row, column) pairs.

    Shapes, without the batch axis:
        input (in_channels, height, width), output (out_channels, out_height, out_width),
        `weight` (in_channels, out_channels / groups, *kernel), `bias` (out_channels,)

    Along each axis, the output size for an input size n is (n − 1)·stride + dilation·(kernel − 1) + 1 + output_padding
    − before − after.

    The input channels are inferred at the first call. By default `weight` and `bias` start uniform in ±1/sqrt(fan_in),
    where fan_in, as in PyTorch, is the number of weights that one input value feeds.

    Args:
        out_channels: The number of output channels.
        kernel: The kernel's size. One number, or (height, width).
        stride: The distance in the output between neighbouring inputs, and so the factor of enlargement. One number, or
            (height, width).
        padding: What is cropped from the full result. "valid" crops nothing. "same" gives the size n·stride and crops
            an odd element at the end; "same_lower" crops it at the start. Otherwise give one number, a number for each
            axis, or a (before, after) pair for each axis.
        dilation: The distance between the kernel's taps. One number, or (height, width).
        groups: Splits the input and output channels into this many groups, each connected only within itself. As many
            groups as input channels make a depthwise layer.
        table: A `tn.ConnectionTable` of the pairs of channels that are connected, in place of `groups`. The other
            weights are always zero.
        output_padding: Extra elements at the end of the output, for any padding but "same" and "same_lower". One
            number, or (height, width).
        output_size: The output's size in place of n·stride, for "same" and "same_lower" only. One number, or (height,
            width).
        bias: Whether to add a learned bias.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        weight_init: The initializer of `weight`: a name such as "he", an object from `tn.initializers`, or a function
            `(rng, shape, fans)`.
        bias_init: The initializer of `bias`, given in the same way.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 2


@built_in
class Deconv3D(_Deconvolution):
    """A 3-D transposed convolution (deconvolution), the adjoint of `Conv3D`, like PyTorch's `ConvTranspose3d`.

        y[o, i·stride + t·dilation − before] += weight[c, o, t]·x[c, i]    for every c, i and t

    The bias is then added and the activation applied. `before` is the padding at the start. Positions i and taps t are
    (plane, row, column) triples.

    Shapes, without the batch axis:
        input (in_channels, depth, height, width),
        output (out_channels, out_depth, out_height, out_width),
        `weight` (in_channels, out_channels / groups, *kernel), `bias` (out_channels,)

    Along each axis, the output size for an input size n is (n − 1)·stride + dilation·(kernel − 1) + 1 + output_padding
    − before − after.

    The input channels are inferred at the first call. By default `weight` and `bias` start uniform in ±1/sqrt(fan_in),
    where fan_in, as in PyTorch, is the number of weights that one input value feeds.

    Args:
        out_channels: The number of output channels.
        kernel: The kernel's size. One number, or (depth, height, width).
        stride: The distance in the output between neighbouring inputs, and so the factor of enlargement. One number, or
            (depth, height, width).
        padding: What is cropped from the full result. "valid" crops nothing. "same" gives the size n·stride and crops
            an odd element at the end; "same_lower" crops it at the start. Otherwise give one number, a number for each
            axis, or a (before, after) pair for each axis.
        dilation: The distance between the kernel's taps. One number, or (depth, height, width).
        groups: Splits the input and output channels into this many groups, each connected only within itself. As many
            groups as input channels make a depthwise layer.
        table: A `tn.ConnectionTable` of the pairs of channels that are connected, in place of `groups`. The other
            weights are always zero.
        output_padding: Extra elements at the end of the output, for any padding but "same" and "same_lower". One
            number, or (depth, height, width).
        output_size: The output's size in place of n·stride, for "same" and "same_lower" only. One number, or (depth,
            height, width).
        bias: Whether to add a learned bias.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        weight_init: The initializer of `weight`: a name such as "he", an object from `tn.initializers`, or a function
            `(rng, shape, fans)`.
        bias_init: The initializer of `bias`, given in the same way.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    rank = 3
