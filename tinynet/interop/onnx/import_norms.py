"""Import rules for ONNX's normalization operators."""

import numpy as np

from tinynet._util.checks import check_int
from tinynet.interop.common import emulated_math
from tinynet.interop.onnx.import_layers import read_weights, record_weight_name
from tinynet.interop.onnx.node_reader import NodeReader, Value, rule
from tinynet.ops import normalization as norm
from tinynet.ops.movement import reshape


def _epsilon(node: NodeReader) -> float:
    return emulated_math.positive_eps(node.attribute("epsilon", 1e-5))


@rule("BatchNormalization")
def _batch_norm(node: NodeReader) -> Value:
    if node.attribute("training_mode", 0) or not node.attribute("spatial", 1):
        raise ValueError("it is in training mode, or not spatial; export the model in inference mode")
    vectors = read_weights(node, 1, 2, 3, 4)
    node.graph.momenta[vectors[0]] = round(
        1 - node.attribute("momentum", 0.9), 6
    )  # ONNX's momentum weights the old value.
    return norm.batch_norm_inference(node.channels_first(), *vectors, eps=_epsilon(node))


@rule("InstanceNormalization", "GroupNormalization")
def _group_norm(node: NodeReader) -> Value:
    node.ignore("stash_type")
    x, eps = node.channels_first(), _epsilon(node)
    groups = check_int(node.attribute("num_groups", x.shape[0]), "num_groups")
    scale, shift = node.array(1), node.array(2)
    # PyTorch writes group norm as a reshape, a plain instance norm and a reshape back, which `_reshape` completes.
    if x.op is reshape and len(x.shape) == 2 and groups == x.shape[0] and (scale == 1).all() and not shift.any():
        return norm.standardize(x, axis=(1,), groups=groups, eps=eps)
    # Before opset 21, the scale and the shift have a value for each group.
    repeats = x.shape[0] // groups if node.opset < 21 else 1
    node.graph.charge(2 * scale.size * repeats)
    weight, bias = (node.graph.constant(np.repeat(v, repeats)) for v in (scale, shift))
    return norm.group_norm(x, record_weight_name(node, 1, weight), bias, groups=groups, eps=eps)


@rule("LayerNormalization")
def _layer_norm(node: NodeReader) -> Value:
    node.ignore("stash_type")
    x, first = node.tensor(), node.sample_axis(node.attribute("axis", -1))
    weight, bias = (
        node.graph.constant(np.broadcast_to(v, x.shape[first:])) for v in (node.array(1), node.array(2, 0.0))
    )
    return norm.layer_norm(
        x, record_weight_name(node, 1, weight), bias, axis=tuple(range(first, len(x.shape))), eps=_epsilon(node)
    )


@rule("LRN")
def _local_response_norm(node: NodeReader) -> Value:
    x, size = node.channels_first(), node.attribute("size")
    settings = {
        "alpha": node.attribute("alpha", 1e-4),
        "beta": node.attribute("beta", 0.75),
    }
    settings["k"] = emulated_math.positive_eps(node.attribute("bias", 1.0))
    if size % 2:
        return norm.local_response_norm(x, size=size, **settings)
    return norm.local_response_norm(x[::-1], size=size, **settings)[::-1]  # ONNX's even window reaches forward
