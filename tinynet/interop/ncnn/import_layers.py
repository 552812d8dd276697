"""Import rules for ncnn's dense layers, convolutions and pooling."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tinynet._util.checks import check_int
from tinynet.interop.common import emulated_spatial
from tinynet.interop.common.imported_graph import Int8Weights
from tinynet.interop.common.windows import Pads
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.import_arithmetic import apply_fused_activation
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.ir.geometry import ceil_mode_padding, split_same_padding
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.movement import reshape
from tinynet.ops.reductions import max_, mean

_CONVOLUTION_PARTS = ("Convolution", "Deconvolution"), ("", "DepthWise"), ("", "1D", "3D")
CONVOLUTIONS = list(map("".join, itertools.product(*_CONVOLUTION_PARTS)))
POOLINGS = ("Pooling", "Pooling1D", "Pooling3D")
_SAME_MODES = {pad_value: mode for mode, pad_value in ids.SAME_PADDING.items()}
_PER_GROUP = (ids.Int8Scales.PER_GROUP, ids.Int8Scales.PER_GROUP_REQUANTIZED)
_REQUANTIZED = (ids.Int8Scales.PER_GROUP_REQUANTIZED, ids.Int8Scales.PER_TENSOR_REQUANTIZED)
_IS_AVERAGE: dict[int, bool] = {ids.PoolingType.MAX: False, ids.PoolingType.AVERAGE: True}
_POOLING_PAD_MODES: dict[int, str] = {
    ids.PoolingPadMode.FULL: "ceil",
    ids.PoolingPadMode.VALID: "floor",
    ids.PoolingPadMode.SAME_UPPER: "same",
    ids.PoolingPadMode.SAME_LOWER: "same_lower",
}


def _read_weights(
    layer: LayerReader,
    layer_ids: type[ids.InnerProductParam | ids.ConvolutionParam],
    arrange: Callable[[Array, int], Array],
    groups: int = 1,
) -> list[Tensor]:
    """Read a linear layer's weight and, if it has one, its bias. int8 scales are noted in the graph.

    `arrange(flat weights, output channels)` gives the weights in the layout of the op.
    """
    outputs, scale_term = layer.read_int(layer_ids.NUM_OUTPUT), layer.read_int(layer_ids.INT8_SCALE_TERM)
    flat = layer.bin_file.read_tagged(layer.read_int(layer_ids.WEIGHT_DATA_SIZE))
    bias = [layer.read_vector(outputs)] if layer.read_int(layer_ids.BIAS_TERM) else []
    if bool(scale_term) != (flat.dtype == np.int8) or scale_term not in set(ids.Int8Scales):
        raise ValueError("int8 weights and int8 scales must come together")
    if scale_term == ids.Int8Scales.NONE:
        return [layer.graph.constant(arrange(flat, outputs)), *bias]
    scale_count = outputs
    if "DepthWise" in layer.line.kind:
        scale_count = groups if scale_term in _PER_GROUP else 1
    # ncnn stores reciprocal scales: those of the weights, that of the input and, if it requantizes, that of the output.
    inverse_scales = layer.bin_file.read_untagged(scale_count)
    quantized = arrange(flat, outputs)
    inverse_input_scale = layer.bin_file.read_untagged(2 if scale_term in _REQUANTIZED else 1)[0]
    scales = np.repeat(np.where(inverse_scales, 1 / inverse_scales.astype(np.float64), 0), outputs // scale_count)
    weight = layer.graph.constant(quantized)
    layer.graph.int8_weights[weight] = Int8Weights(quantized, scales, 1 / float(inverse_input_scale))
    return [weight, *bias]


def _inner_product(layer: LayerReader) -> Tensor:
    x, params = layer.x, layer.line.params
    outputs = params.get(ids.InnerProductParam.NUM_OUTPUT, 0)
    weight_count = params.get(ids.InnerProductParam.WEIGHT_DATA_SIZE, 0)
    if len(x.shape) == 2 and x.shape[1] * outputs == weight_count:  # ncnn then applies the layer to each row.
        weights = _read_weights(layer, ids.InnerProductParam, lambda flat, outputs: flat.reshape(outputs, -1, 1))
        y = emulated_spatial.dense_along_axis(x, *weights, axis=1)
    else:
        weights = _read_weights(layer, ids.InnerProductParam, lambda flat, outputs: flat.reshape(outputs, -1))
        y = dense(reshape(x, shape=(-1,)), *weights)
    return apply_fused_activation(layer, y)


def _gemm(layer: LayerReader) -> Tensor:
    x, graph = layer.x, layer.graph
    layer.read_int(ids.GemmParam.CONSTANT_M)  # The number of rows follows from the input.
    outputs, inputs = layer.read_int(ids.GemmParam.CONSTANT_N), layer.read_int(ids.GemmParam.CONSTANT_K)
    bias_type = (
        layer.read_int(ids.GemmParam.BROADCAST_TYPE_C)
        if layer.read_int(ids.GemmParam.CONSTANT_C)
        else ids.GemmBias.NONE
    )
    unscaled = layer.read_float(ids.GemmParam.ALPHA, 1) == layer.read_float(ids.GemmParam.BETA, 1) == 1
    if (
        not unscaled
        or layer.read_int(ids.GemmParam.CONSTANT_B) != 1
        or len(x.shape) != 2
        or bias_type not in set(ids.GemmBias)
    ):
        raise ValueError("it is supported only as a dense layer on each row")
    flat = layer.read_weights(outputs * inputs)
    matrix = flat.reshape(outputs, -1) if layer.read_int(ids.GemmParam.TRANS_B) else flat.reshape(inputs, -1).T
    weight = emulated_spatial.dense_axis_weights(graph, matrix, x)
    bias = [] if bias_type == ids.GemmBias.NONE else [graph.constant(layer.bin_file.read_tagged(outputs))]
    return emulated_spatial.dense_along_axis(x, weight, *bias, axis=1)


def _convolution(layer: LayerReader) -> Tensor:
    """Import any of the `CONVOLUTIONS`."""
    transposed = layer.line.kind.startswith("Deconv")
    kernel = layer.read_per_axis(ids.ConvolutionParam.KERNEL, 0)
    pads = layer.read_pads(ids.ConvolutionParam.PAD_BEGIN, ids.ConvolutionParam.PAD_END)
    groups = check_int(layer.read_int(ids.ConvolutionParam.GROUP, 1), "the number of groups")
    attrs = {
        "dilation": layer.read_per_axis(ids.ConvolutionParam.DILATION, 1),
        "stride": layer.read_per_axis(ids.ConvolutionParam.STRIDE, 1),
        "groups": groups,
    }

    def arrange(flat: Array, outputs: int) -> Array:
        grouped = flat.reshape(groups, outputs // groups, -1, *kernel)
        grouped = grouped.swapaxes(1, 2) if transposed else grouped
        return grouped.reshape(-1, *grouped.shape[2:])

    if transposed and layer.line.params.get(ids.ConvolutionParam.INT8_SCALE_TERM):
        raise ValueError("ncnn has no int8 deconvolution")
    weights = _read_weights(layer, ids.ConvolutionParam, arrange, groups)
    apply = _apply_deconv if transposed else _apply_conv
    pad_left = pads[-1][0]
    return apply_fused_activation(layer, apply(layer, weights, pads, _SAME_MODES.get(pad_left), attrs))


def _apply_conv(
    layer: LayerReader, weights: list[Tensor], pads: Pads, mode: str | None, attrs: dict[str, Any]
) -> Tensor:
    x = layer.x
    if fill := layer.read_float(ids.ConvolutionParam.PAD_VALUE):
        if mode:
            raise ValueError('"same" padding with a value other than zero is not supported')
        x, mode = emulated_spatial.pad_with_mode(x, [(0, 0), *pads], "constant", fill), "valid"
    if len(x.shape) == 1 and weights[0].shape[2:] == (1, 1):  # On a vector, ncnn's 1×1 convolution is a dense layer.
        return reshape(conv(reshape(x, shape=(-1, 1, 1)), *weights, **attrs), shape=(-1,))
    return conv(x, *weights, padding=mode or pads, **attrs)


def _apply_deconv(
    layer: LayerReader, weights: list[Tensor], pads: Pads, mode: str | None, attrs: dict[str, Any]
) -> Tensor:
    output_padding = layer.read_per_axis(ids.ConvolutionParam.OUTPUT_PAD, 0)
    size_ids = ids.ConvolutionParam.OUTPUT_SIZE_3D if len(pads) == 3 else ids.ConvolutionParam.OUTPUT_SIZE
    output_size = layer.read_per_axis(size_ids, 0)
    attrs = attrs | {"padding": "valid" if mode else pads, "output_padding": output_padding}
    if mode and all(output_size):  # A "same" mode crops the full output to the stated size.
        layer.graph.fixed_size = True
        full_size = deconv(layer.x, *weights, **attrs).shape[1:]
        crops = [full - size for full, size in zip(full_size, output_size, strict=True)]
        if min(crops) < 0:
            raise ValueError(f"its output size {output_size} is larger than the full output of {full_size}")
        attrs["padding"] = tuple(split_same_padding(crop, mode) for crop in crops)
    return deconv(layer.x, *weights, **attrs)


def _pooling(layer: LayerReader) -> Tensor:
    x, average = layer.x, layer.read_choice(ids.PoolingParam.TYPE, _IS_AVERAGE, "type")
    kernel, stride = layer.read_per_axis(ids.PoolingParam.KERNEL, 0), layer.read_per_axis(ids.PoolingParam.STRIDE, 1)
    pads = layer.read_pads(ids.PoolingParam.PAD_BEGIN, ids.PoolingParam.PAD_END)
    count_padding = bool(layer.read_int(ids.PoolingParam.COUNT_INCLUDE_PAD))
    if len(x.shape) != len(kernel) + 1:
        raise ValueError(f"it cannot pool samples of {x.shape}")
    if layer.read_int(ids.PoolingParam.GLOBAL):
        layer.read_int(ids.PoolingParam.PAD_MODE)  # Global pooling ignores it.
        return (mean if average else max_)(x, axis=tuple(range(1, len(x.shape))))
    mode = layer.read_choice(ids.PoolingParam.PAD_MODE, _POOLING_PAD_MODES, "padding mode")
    padding: Any = pads
    if mode == "ceil":
        # At other sizes the last window may hold no input. ncnn keeps such a window, and tinynet does not.
        axes = zip(kernel, stride, pads, strict=True)
        layer.graph.fixed_size |= any(after + step > taps for taps, step, (_, after) in axes)
        padding = ceil_mode_padding(len(kernel), kernel, stride, pads)
    elif mode != "floor":
        if any(map(any, pads)):
            raise ValueError('it has both "same" padding and padding of its own')
        padding, count_padding = mode, True  # ncnn always counts the padding that it works out itself.
    y = emulated_spatial.pool(x, kernel, stride, padding, count_padding if average else None)
    if mode == "ceil":
        for size, windows, taps, step, pair in zip(x.shape[1:], y.shape[1:], kernel, stride, pads, strict=True):
            if (windows - 1) * step + taps < size + sum(pair):
                raise ValueError("its last window would hold no input")
    return y


RULES: dict[str, LayerRule] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
    "Gemm": _gemm,
    "InnerProduct": _inner_product,
    **dict.fromkeys(POOLINGS, _pooling),
}
