"""Import rules for ncnn's normalization layers."""

import math

import numpy as np

from tinynet.interop.common import emulated_math
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.layer_reader import LayerReader, LayerRule
from tinynet.ir.tensor import Tensor
from tinynet.ops import normalization as norm
from tinynet.ops.convolution import per_channel

_ZERO_VARIANCE_SUBSTITUTE = 1e-8  # what ncnn's BatchNorm takes where variance + eps is 0
_DEFAULT_EPS = 1e-3  # of GroupNorm, InstanceNorm and LayerNorm


def _batch_norm(layer: LayerReader) -> Tensor:
    channels, eps = layer.read_int(ids.BatchNormParam.CHANNELS), layer.read_float(ids.BatchNormParam.EPS)
    scale, running_mean, variance, shift = (layer.read_vector(channels) for _ in range(4))
    stored = variance.attrs["value"]
    variance = layer.graph.constant(np.where(stored + eps == 0, _ZERO_VARIANCE_SUBSTITUTE - eps, stored))
    return norm.batch_norm_inference(layer.x, scale, shift, running_mean, variance, eps=emulated_math.positive_eps(eps))


def _read_affine(layer: LayerReader, count: int, affine_id: int) -> list[Tensor]:
    """Read a norm's scale and shift, or make ones and zeros if the layer has none."""
    if layer.read_int(affine_id, 1):
        return [layer.read_vector(count), layer.read_vector(count)]
    return [layer.filled_vector(count, 1.0), layer.filled_vector(count, 0.0)]


def _group_norm(layer: LayerReader, layer_ids: type[ids.GroupNormParam | ids.InstanceNormParam], groups: int) -> Tensor:
    affine = _read_affine(layer, layer.read_int(layer_ids.CHANNELS) or layer.x.shape[0], layer_ids.AFFINE)
    eps = emulated_math.positive_eps(layer.read_float(layer_ids.EPS, _DEFAULT_EPS))
    return norm.group_norm(layer.x, *affine, groups=groups, eps=eps)


def _layer_norm(layer: LayerReader) -> Tensor:
    """ncnn normalizes over as many of the last axes as its weights cover."""
    x, count = layer.x, layer.read_int(ids.LayerNormParam.AFFINE_SIZE)
    first_axis = next((axis for axis in reversed(range(len(x.shape))) if math.prod(x.shape[axis:]) == count), None)
    if first_axis is None or (first_axis == 0 and len(x.shape) > 1):
        raise ValueError(f"its {count} weights do not fit the last axes of {x.shape}")
    affine = [
        layer.reshape(vector, x.shape[first_axis:]) for vector in _read_affine(layer, count, ids.LayerNormParam.AFFINE)
    ]
    eps = emulated_math.positive_eps(layer.read_float(ids.LayerNormParam.EPS, _DEFAULT_EPS))
    return norm.layer_norm(x, *affine, axis=tuple(range(first_axis, len(x.shape))), eps=eps)


def _local_response_norm(layer: LayerReader) -> Tensor:
    size = layer.read_int(ids.LRNParam.LOCAL_SIZE, 5)
    if size % 2 == 0:
        raise ValueError("an even size is not supported")
    alpha, beta = layer.read_float(ids.LRNParam.ALPHA, 1), layer.read_float(ids.LRNParam.BETA, 0.75)
    k = emulated_math.positive_eps(layer.read_float(ids.LRNParam.BIAS, 1))
    return norm.local_response_norm(layer.x, size=size, alpha=alpha, beta=beta, k=k)


def _scale(layer: LayerReader) -> Tensor:
    count = layer.read_int(ids.ScaleParam.SIZE)
    if count == ids.UNSET and len(layer.inputs) == 2:  # The second input has the scales.
        x, scales = layer.inputs
        return x * per_channel(scales, x)
    scale = layer.read_vector(count)
    shift = layer.read_vector(count) if layer.read_int(ids.ScaleParam.BIAS_TERM) else layer.filled_vector(count, 0.0)
    return norm.scale_shift(layer.x, scale, shift)


RULES: dict[str, LayerRule] = {
    "BatchNorm": _batch_norm,
    "GroupNorm": lambda layer: _group_norm(layer, ids.GroupNormParam, layer.read_int(ids.GroupNormParam.GROUP, 1)),
    "InstanceNorm": lambda layer: _group_norm(layer, ids.InstanceNormParam, layer.x.shape[0]),
    "LRN": _local_response_norm,
    "LayerNorm": _layer_norm,
    "Scale": _scale,
}
