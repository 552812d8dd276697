"""Import rules for ONNX's convolutions and pooling, and its STFT."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet._util.checks import check_choice, check_int, check_int_tuple
from tinynet.interop.common import emulated_spatial
from tinynet.interop.common.windows import Pads
from tinynet.interop.onnx.node_reader import NodeReader, NodeRule, Result, rule
from tinynet.ir.geometry import ceil_mode_padding, resolve_conv_axes, same_padding, split_same_padding, window_extent
from tinynet.ir.tensor import Shape, Tensor
from tinynet.ops.convolution import conv, deconv

_AUTO_PAD_MODES = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower", "VALID": "valid"}


def for_each_image(function: Callable[[NodeReader, Tensor], Tensor]) -> NodeRule:
    """Make the rule of an operator on (batch, channels, ...) from a function on one item of that batch."""

    def apply(node: NodeReader) -> Result:
        attributes = dict(node.attributes)

        def on_image(x: Tensor) -> list[Tensor]:
            node.attributes = dict(attributes)  # Reading removes them, and this may run for several images.
            return [function(node, x)]

        if len(node.shape()) < 2:
            raise ValueError(f"it needs (batch, channels, ...), but its input has shape {node.shape()}")
        return node.layouts.map_rows(on_image, node.computed())[0]

    return apply


def record_weight_name(node: NodeReader, position: int, weights: Tensor) -> Tensor:
    """Record the file's name for some weights, so that the nodes that share them become tied layers."""
    node.graph.weight_names[weights] = node.proto.input[position]
    return weights


def read_weights(node: NodeReader, *positions: int) -> list[Tensor]:
    """Read those of the constant inputs at `positions` that are present."""
    return [record_weight_name(node, p, node.graph.constant(node.array(p))) for p in positions if node.has(p)]


def _per_axis(node: NodeReader, name: str, rank: int, default: int | None = 1) -> Shape:
    """Read an attribute with a number for each axis. Only pads, whose default is 0, may be 0."""
    return check_int_tuple(node.attribute(name, default), rank, name, 0 if default == 0 else 1)


def _padding(node: NodeReader, rank: int) -> str | Pads:
    """Read `auto_pad` and `pads` as a "same" mode or as explicit pads."""
    mode, pads = node.attribute("auto_pad", "NOTSET"), _per_axis(node, "pads", 2 * rank, 0)
    if mode not in ("NOTSET", ""):
        padding = check_choice(mode, _AUTO_PAD_MODES, "auto_pad")
        return padding if padding != "valid" else ((0, 0),) * rank
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def _input_and_padding(
    node: NodeReader, given: Tensor, kernel: Shape, stride: Shape, dilation: Shape, fill: float | None
) -> tuple[Tensor, Any]:
    """Return the input and its padding. A Pad that tinynet wrote for a "same" mode becomes that mode again."""
    padding = _padding(node, len(kernel))
    if given in node.context.same_padded and padding == ((0, 0),) * len(kernel):
        x, mode, *found = node.context.same_padded[given]
        node.graph.charge(16 * sum(stride))
        axes = zip(x.shape[1:], kernel, stride, dilation, strict=True)
        if found == [[(0, 0), *(same_padding(size, k, s, d, mode) for size, k, s, d in axes)], fill]:
            return x, mode
    return given, padding


def _spatial_rank(node: NodeReader) -> int:
    if len(node.shape()) not in (3, 4, 5):
        raise ValueError(f"only 1-D, 2-D and 3-D windows are supported, but its input has shape {node.shape()}")
    return len(node.shape()) - 2


def _deconv_padding(node: NodeReader, x: Tensor, extents: list[int], stride: Shape) -> dict[str, Any]:
    """Return the padding and the output padding of a ConvTranspose, which may follow from `output_shape`."""
    rank = len(stride)
    padding, output_padding = _padding(node, rank), _per_axis(node, "output_padding", rank, 0)
    output_shape = node.attribute("output_shape")
    if output_shape is None and not (isinstance(padding, str) and any(output_padding)):
        return {"padding": padding, "output_padding": output_padding}
    node.graph.fixed_size |= output_shape is not None
    upsampled = [size * step for size, step in zip(x.shape[1:], stride, strict=True)]
    output_sizes = output_shape[-rank:] if output_shape else upsampled
    mode = "same" if padding == "same" else "same_lower"  # The standard splits as SAME_LOWER unless told otherwise.
    crops, extensions = [], []
    for size, step, extent, extra, wanted in zip(
        x.shape[1:], stride, extents, output_padding, output_sizes, strict=True
    ):
        surplus = (size - 1) * step + extent + extra - wanted
        crops.append(split_same_padding(surplus, mode))
        extensions.append(extra + max(-surplus, 0))
    return {"padding": tuple(crops), "output_padding": tuple(extensions)}


@rule("Conv", "ConvTranspose")
@for_each_image
def _conv(node: NodeReader, x: Tensor) -> Tensor:
    rank, groups = _spatial_rank(node), check_int(node.attribute("group", 1), "group")
    weight, *bias = read_weights(node, 1, 2)
    stride, dilation, kernel = _per_axis(node, "strides", rank), _per_axis(node, "dilations", rank), weight.shape[2:]
    if len(kernel) != rank or tuple(node.attribute("kernel_shape", kernel)) != kernel or weight.shape[0] % groups:
        raise ValueError(f"its weights of {weight.shape} do not fit its attributes and an input of {node.shape()}")
    if node.kind == "Conv":
        x, padding = _input_and_padding(node, x, kernel, stride, dilation, 0)
        settings = {"padding": padding}
    else:
        settings = _deconv_padding(
            node, x, [window_extent(k, d) for k, d in zip(kernel, dilation, strict=True)], stride
        )
    op = conv if node.kind == "Conv" else deconv
    return op(x, weight, *bias, stride=stride, dilation=dilation, groups=groups, **settings)


@rule("MaxPool", "AveragePool")
@for_each_image
def _pool(node: NodeReader, x: Tensor) -> Tensor:
    node.ignore("storage_order")
    x = node.sizes.batched(x)
    rank = _spatial_rank(node)
    size, stride = _per_axis(node, "kernel_shape", rank, None), _per_axis(node, "strides", rank)
    dilation = _per_axis(node, "dilations", rank)
    count_padding = None if node.kind == "MaxPool" else bool(node.attribute("count_include_pad", 0))
    neutral_fill = {None: -np.inf, True: 0, False: None}[count_padding]  # No fill can stand for uncounted padding.
    x, padding = _input_and_padding(node, x, size, stride, dilation, neutral_fill)
    ceil_mode = bool(node.attribute("ceil_mode", 0))
    if max(dilation) == 1:
        return emulated_spatial.pool(x, size, stride, padding, count_padding, ceil_mode)
    if ceil_mode and not isinstance(padding, str):
        extents = tuple(window_extent(k, d) for k, d in zip(size, dilation, strict=True))
        wider: Any = ceil_mode_padding(rank, extents, stride, padding)
        if count_padding and tuple(wider) != padding:
            raise ValueError("the standard and ONNX Runtime disagree on dilation with ceil_mode and count_include_pad")
        padding = wider
    axes = resolve_conv_axes(x.shape[1:], size, stride, padding, dilation)
    return emulated_spatial.dilated_pool(node.graph, x, axes, count_padding)


@rule("LpPool")
def _lp_pool(node: NodeReader) -> Result:
    """A sum over each window is a mean that counts the padding, times the window's size."""
    power, x = node.attribute("p", 2), node.computed()
    if node.attribute("ceil_mode", 0):
        raise ValueError("its ceil_mode is not supported")
    attributes, node.attributes = node.attributes, {}
    means = node.as_computed(
        node.call("AveragePool", x.holding(abs(x.tensor) ** power), **attributes, count_include_pad=1)
    )
    return means.holding((means.tensor * math.prod(attributes["kernel_shape"])) ** (1 / power))


@rule("STFT")
def _short_time_fourier_transform(node: NodeReader) -> Result:
    """A convolution with the windowed Fourier basis, which does not train."""
    (step,), layouts = node.numbers(1), node.layouts
    (length,) = node.shape(2) if node.has(2) else node.numbers(3)
    if node.shape()[2:] not in ((), (1,)):
        raise ValueError("only real signals are supported")
    bins = length // 2 + 1 if node.attribute("onesided", 1) else length
    node.graph.charge(4 * bins * length)
    angles = np.outer(np.arange(bins), np.arange(length)) * (2 * np.pi / length)
    basis = np.stack([np.cos(angles), -np.sin(angles)], axis=1) * node.array(2, 1.0)
    weight = node.graph.constant(basis.reshape(2 * bins, 1, length))
    node.graph.fixed_weights.add(weight)
    batch, samples = node.dims()[:2]
    signal = layouts.reshape(node.computed(), (batch, 1, samples))
    (y,) = layouts.map_rows(lambda x: [conv(x, weight, stride=step)], signal)
    return layouts.reshape(layouts.transpose(y, (0, 2, 1)), (batch, layouts.dims(y)[2], bins, 2))
