"""Export rules for dense layers, convolutions, pooling and normalization."""

from collections.abc import Sequence

import numpy as np

from tinynet.interop.common.decompositions import broadcast_input_over_batch
from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.common.windows import WindowSpec, conv_geometry
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.file_format import Params
from tinynet.interop.ncnn.writer import NcnnWriter
from tinynet.ir.geometry import Geometry, window_extent
from tinynet.ir.tensor import Op, Tensor
from tinynet.ops import activations as act
from tinynet.ops import normalization as norm
from tinynet.ops import pointwise as pw
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.integer import INT8_MAX, step_range
from tinynet.ops.movement import pad
from tinynet.ops.pooling import avg_pool, max_pool, pool_geometry
from tinynet.ops.reductions import resolve_axes
from tinynet.passes.fold_batch_norm import folds_accurately
from tinynet.quantization.linear_sites import scale_outputs

_FUSED_ACTIVATIONS = {
    act.relu: ids.ActivationType.RELU,
    act.leaky_relu: ids.ActivationType.LEAKY_RELU,
    act.clip: ids.ActivationType.CLIP,
    pw.sigmoid: ids.ActivationType.SIGMOID,
    act.mish: ids.ActivationType.MISH,
    act.hard_swish: ids.ActivationType.HARD_SWISH,
}


def _activation_params(activation: Tensor) -> Params:
    """Return the parameters that fuse an activation into a linear layer."""
    params: Params = {ids.LinearParam.ACTIVATION_TYPE: _FUSED_ACTIVATIONS[activation.op]}
    if activation.op is act.hard_swish:
        values = [ncnn.HARD_SWISH_ALPHA, ncnn.HARD_SWISH_BETA]
    else:
        values = [float(activation.attrs[name]) for name in ("slope", "low", "high") if name in activation.attrs]
    return params | {ids.LinearParam.ACTIVATION_PARAMS: values} if values else params


def _per_axis(axis_ids: ids.AxisIds, values: Sequence[int]) -> Params:
    """Return the parameters for a value on each spatial axis, of which the width is the last."""
    return dict(zip(axis_ids, reversed(values), strict=False))


def _uses_auto_padding(writer: NcnnWriter, node: Tensor, window: WindowSpec) -> bool:
    """Tell whether to leave "same" padding to ncnn. Its result is wrong where a window is shorter than the stride."""
    axes = zip(window.kernel, window.stride, window.dilation, strict=True)
    if window.same_mode and any(window_extent(kernel, dilation) < stride for kernel, stride, dilation in axes):
        writer.require_fixed_size(node)
    return window.same_mode is not None


def _convolution_layer(writer: NcnnWriter, node: Tensor, geometry: Geometry, window: WindowSpec) -> tuple[str, Params]:
    """Return the layer type of a convolution or deconvolution, and the parameters of its geometry."""
    transposed, rank = node.op is deconv, len(geometry.axes)
    if _uses_auto_padding(writer, node, window):
        pads = (ids.SAME_PADDING[str(window.same_mode)],) * rank
        window = window._replace(pad_begin=pads, pad_end=pads)
    kind = "Deconvolution" if transposed else "Convolution"
    params = _per_axis(ids.ConvolutionParam.KERNEL, window.kernel)
    params |= _per_axis(ids.ConvolutionParam.DILATION, window.dilation)
    params |= _per_axis(ids.ConvolutionParam.STRIDE, window.stride)
    params |= _per_axis(ids.ConvolutionParam.PAD_BEGIN, window.pad_begin)
    params |= _per_axis(ids.ConvolutionParam.PAD_END, window.pad_end)
    if transposed:
        params |= _per_axis(ids.ConvolutionParam.OUTPUT_PAD, window.output_padding)
    if geometry.groups > 1:
        kind += "DepthWise"
        params[ids.ConvolutionParam.GROUP] = geometry.groups
    return ncnn.with_rank(kind, rank), params


def _without_zero_point(writer: NcnnWriter, node: Tensor, window: WindowSpec | None) -> tuple[Tensor, int]:
    """ncnn's int8 is symmetric, so pad an int8 op's input and shift it by whole steps. Return it and the shift.

    Of the 256 levels one is lost. That is the lowest, unless it stands for 0.
    """
    (x,), attrs = node.inputs[0].inputs, node.inputs[0].attrs
    if window and any(window.pad_begin + window.pad_end):
        if window.same_mode:
            writer.require_fixed_size(node)
        x = pad(x, widths=((0, 0), *zip(window.pad_begin, window.pad_end, strict=True)))
    shift = max(attrs["zero_point"], -INT8_MAX)
    return x + shift * attrs["scale"], shift


def _rounded_steps(quantized: Tensor) -> Tensor:
    """The result of a `quantize` node, as float32."""
    low, high = map(float, step_range(quantized.attrs["zero_point"]))
    return pw.floor(act.clip(quantized.inputs[0] * (1 / quantized.attrs["scale"]), low=low, high=high) + 0.5)


def _linear(writer: NcnnWriter, node: Tensor) -> str | Tensor:
    """Write a dense, conv or deconv op as one layer, with its int8 scales and the activation that follows."""
    x = node.inputs[0]
    if not x.batched:
        return broadcast_input_over_batch(node)
    geometry, transposed, outputs = conv_geometry(node), node.op is deconv, node.shape[0]
    groups, rank = geometry.groups, len(geometry.axes)
    int8 = x.dtype == "int8" and not transposed and rank in (0, 2)  # ncnn has no other int8 layers.
    # A grouped layer has one scale for each group, so scales per channel fit only if each group has one channel.
    absorbs = not int8 or groups in (1, outputs)
    weight, bias, multiplier, last = writer.linear_weights(node, geometry, absorb_scales=absorbs)
    window, source = writer.window_of(node, geometry, transposed=transposed) if rank else None, x
    if x.dtype == "int8" and not int8:  # The layer computes in float32, on the same rounded inputs and weights.
        source, weight = _rounded_steps(x), scale_outputs(node, weight, multiplier)
    elif int8 and x.attrs["zero_point"]:
        source, shift = _without_zero_point(writer, node, window)
        window = window and window._replace(pad_begin=(0, 0), pad_end=(0, 0))
        bias = (0 if bias is None else bias) - shift * multiplier * weight.reshape(outputs, -1).sum(1)
    elif int8:
        source = x.inputs[0]
    source_name = writer.written(source)
    kind, params = _convolution_layer(writer, node, geometry, window) if window else ("InnerProduct", {})
    layer_ids = ids.ConvolutionParam if rank else ids.InnerProductParam
    params[layer_ids.NUM_OUTPUT] = outputs
    params[layer_ids.BIAS_TERM] = int(bias is not None)
    params[layer_ids.WEIGHT_DATA_SIZE] = weight.size
    if transposed:  # ncnn puts each group's output channels first, also for a deconvolution.
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
    writer.store_weights(weight, int8=int8)
    vectors = [] if bias is None else [bias]
    if int8:  # ncnn stores the reciprocals of the weight scales and of the input scale.
        input_scale = x.attrs["scale"]
        vectors += [input_scale / multiplier[: groups if groups > 1 else outputs], np.array(1 / input_scale)]
        params[layer_ids.INT8_SCALE_TERM] = ids.Int8Scales.PER_GROUP
    consumer = writer.uses.only_consumer(last)
    if consumer is not None and consumer.op in _FUSED_ACTIVATIONS:
        params |= _activation_params(consumer)
        last = consumer
    return writer.name_fused(node, last, writer.emit(kind, [source_name], dict(sorted(params.items())), *vectors))


def _pool(writer: NcnnWriter, node: Tensor) -> str:
    attrs = dict(node.attrs)
    count_padding = attrs.pop("count_padding", None)
    window = writer.window_of(node, pool_geometry(node.inputs[0], **attrs))
    params: Params = {
        ids.PoolingParam.TYPE: ids.PoolingType.AVERAGE if node.op is avg_pool else ids.PoolingType.MAX,
        ids.PoolingParam.PAD_MODE: ids.PoolingPadMode.VALID,
        ids.PoolingParam.COUNT_INCLUDE_PAD: int(bool(count_padding)),
        **_per_axis(ids.PoolingParam.KERNEL, window.kernel),
        **_per_axis(ids.PoolingParam.STRIDE, window.stride),
    }
    if not _uses_auto_padding(writer, node, window):
        params |= _per_axis(ids.PoolingParam.PAD_BEGIN, window.pad_begin)
        params |= _per_axis(ids.PoolingParam.PAD_END, window.pad_end)
    elif count_padding is False:  # ncnn always counts the padding that it works out itself.
        writer.require_fixed_size(node)
    elif window.same_mode == "same":
        params[ids.PoolingParam.PAD_MODE] = ids.PoolingPadMode.SAME_UPPER
    else:
        params[ids.PoolingParam.PAD_MODE] = ids.PoolingPadMode.SAME_LOWER
    return writer.emit_unary(node, ncnn.with_rank("Pooling", len(window.kernel)), dict(sorted(params.items())))


def _batch_norm(writer: NcnnWriter, node: Tensor) -> str | None:
    if not folds_accurately(node):  # ncnn computes x·a + b, which would lose precision by cancellation.
        return None
    scale, shift, running_mean, variance = writer.weights_of(node)
    params = {ids.BatchNormParam.CHANNELS: node.shape[0], ids.BatchNormParam.EPS: float(node.attrs["eps"])}
    return writer.emit_unary(node, "BatchNorm", params, scale, running_mean, variance, shift)


def _scale_shift(writer: NcnnWriter, node: Tensor) -> str:
    params = {ids.ScaleParam.SIZE: node.shape[0], ids.ScaleParam.BIAS_TERM: 1}
    return writer.emit_unary(node, "Scale", params, *writer.weights_of(node))


def _group_norm(writer: NcnnWriter, node: Tensor) -> str:
    params = {
        ids.GroupNormParam.GROUP: node.attrs["groups"],
        ids.GroupNormParam.CHANNELS: node.shape[0],
        ids.GroupNormParam.EPS: float(node.attrs["eps"]),
        ids.GroupNormParam.AFFINE: 1,
    }
    return writer.emit_unary(node, "GroupNorm", params, *writer.weights_of(node))


def _layer_norm(writer: NcnnWriter, node: Tensor) -> str | None:
    if len(node.shape) > 1:
        if resolve_axes(node, node.attrs["axis"]) != (0,):
            writer.require_fixed_size(node)
        return None
    params = {
        ids.LayerNormParam.AFFINE_SIZE: node.size,
        ids.LayerNormParam.EPS: float(node.attrs["eps"]),
        ids.LayerNormParam.AFFINE: 1,
    }
    return writer.emit_unary(node, "LayerNorm", params, *writer.weights_of(node))


def _local_response_norm(writer: NcnnWriter, node: Tensor) -> str | None:
    if len(node.shape) != 3 or node.attrs["size"] % 2 == 0:
        return None
    params = {
        ids.LRNParam.REGION_TYPE: 0,  # across channels
        ids.LRNParam.LOCAL_SIZE: node.attrs["size"],
        ids.LRNParam.ALPHA: float(node.attrs["alpha"]),
        ids.LRNParam.BETA: float(node.attrs["beta"]),
        ids.LRNParam.BIAS: float(node.attrs["k"]),
    }
    return writer.emit_unary(node, "LRN", params)


RULES: dict[Op[...], ExportRule] = {
    **dict.fromkeys((dense, conv, deconv), _linear),
    **dict.fromkeys((max_pool, avg_pool), _pool),
    norm.batch_norm_inference: _batch_norm,
    norm.scale_shift: _scale_shift,
    norm.group_norm: _group_norm,
    norm.layer_norm: _layer_norm,
    norm.local_response_norm: _local_response_norm,
}
