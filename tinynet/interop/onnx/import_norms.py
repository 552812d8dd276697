"""Import rules for ONNX's normalization operators."""

import numpy as np

from tinynet._util.checks import check_int
from tinynet.interop.common import emulated_math
from tinynet.interop.onnx.import_layers import for_each_image, read_weights, record_weight_name
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.values import Computed
from tinynet.ir.tensor import Tensor
from tinynet.ops import normalization as norm
from tinynet.ops.pointwise import sqrt
from tinynet.ops.reductions import mean


def _epsilon(node: NodeReader) -> float:
    return emulated_math.positive_eps(node.attribute("epsilon", 1e-5))


@rule("BatchNormalization")
def _batch_norm(node: NodeReader) -> Result:
    if node.attribute("training_mode", 0) or not node.attribute("spatial", 1):
        raise ValueError("it is in training mode, or not spatial; export the model in inference mode")
    vectors, layouts = read_weights(node, 1, 2, 3, 4), node.layouts
    # ONNX's momentum is the share of the old statistics, and tinynet's that of the new ones.
    node.graph.momenta[vectors[0]] = round(1 - node.attribute("momentum", 0.9), 6)
    x = layouts.move_axis(layouts.freeing(node.computed(), [node.axis(1)]), 1, 0)
    return layouts.move_axis(x.holding(norm.batch_norm_inference(x.tensor, *vectors, eps=_epsilon(node))), 0, 1)


@rule("InstanceNormalization", "GroupNormalization")
@for_each_image
def _group_norm(node: NodeReader, x: Tensor) -> Tensor:
    node.ignore("stash_type")
    eps, groups = _epsilon(node), check_int(node.attribute("num_groups", x.shape[0]), "num_groups")
    scale, shift = node.array(1), node.array(2)
    # PyTorch writes group norm as a reshape into groups, a plain instance norm, a reshape back and an affine map.
    source = node.sizes.reshape_source(x)
    is_plain = groups == x.shape[0] and (scale == 1).all() and not shift.any()
    if source is not x and len(x.shape) == 2 and is_plain and source.shape and not source.shape[0] % groups:
        y = norm.standardize(source, axis=tuple(range(1, len(source.shape))), groups=groups, eps=eps)
        return node.sizes.reshape(y, node.sizes.of(x))
    # Before opset 21, the scale and the shift have a value for each group.
    repeats = x.shape[0] // groups if node.opset < 21 else 1
    node.graph.charge(2 * scale.size * repeats)
    weight, bias = (node.graph.constant(np.repeat(v, repeats)) for v in (scale, shift))
    return norm.group_norm(x, record_weight_name(node, 1, weight), bias, groups=groups, eps=eps)


@rule("LayerNormalization")
def _layer_norm(node: NodeReader) -> tuple[Result, ...]:
    node.ignore("stash_type")
    x, axes = node.along(*range(node.axis(node.attribute("axis", -1)), len(node.shape())))
    shape, eps = x.shape[axes[0] :], _epsilon(node)
    average = mean(x, axis=axes, keepdims=True)
    inverse_deviation = 1 / sqrt(mean((x - average) ** 2, axis=axes, keepdims=True) + eps)
    given = [position for position in (1, 2) if node.has(position)]
    if all(node.is_known(p) and len(node.shape(p)) <= len(shape) for p in given) and not node.sizes.any_free(
        node.sizes.of(x)[axes[0] :]
    ):
        weight, bias = (node.graph.constant(np.broadcast_to(v, shape)) for v in (node.array(1), node.array(2, 0.0)))
        y = norm.layer_norm(x, record_weight_name(node, 1, weight), bias, axis=tuple(axes), eps=eps)
        return y, average, inverse_deviation
    standardized = Computed(norm.standardize(x, axis=tuple(axes), groups=None, eps=eps), node.layout, node.dtype)
    scaled = node.call("Mul", standardized, node.value(1))
    return node.call("Add", scaled, node.value(2)) if node.has(2) else scaled, average, inverse_deviation


@rule("LRN")
@for_each_image
def _local_response_norm(node: NodeReader, x: Tensor) -> Tensor:
    size = node.attribute("size")
    settings = {"alpha": node.attribute("alpha", 1e-4), "beta": node.attribute("beta", 0.75)}
    settings["k"] = emulated_math.positive_eps(node.attribute("bias", 1.0))
    if size % 2:
        return norm.local_response_norm(x, size=size, **settings)
    return norm.local_response_norm(x[::-1], size=size, **settings)[::-1]  # ONNX's even window reaches forward
