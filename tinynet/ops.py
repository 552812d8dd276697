"""The ops that layers and losses are made of.

Shapes and axes are those of one sample: axis 0 is the channels. Tensors also take + - * / **, abs(), indexing,
and < > <= >=, which give 1 or 0.
"""

from tinynet.graph.activations import clip, hard_swish, leaky_relu, log_softmax, mish, relu, softmax, softplus
from tinynet.graph.convolution import conv, deconv, dense, per_channel
from tinynet.graph.modes import by_mode, normal, track, uniform
from tinynet.graph.movement import concat, pad, reshape, transpose
from tinynet.graph.pointwise import (
    equal,
    exp,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    sigmoid,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from tinynet.graph.pooling import avg_pool, max_pool, upsample
from tinynet.graph.reductions import batch_size, mean
from tinynet.graph.reductions import max_ as max
from tinynet.graph.reductions import sum_ as sum
from tinynet.graph.tensor import as_tensor as constant

__all__ = [
    "avg_pool",
    "batch_size",
    "by_mode",
    "clip",
    "concat",
    "constant",
    "conv",
    "deconv",
    "dense",
    "equal",
    "exp",
    "floor",
    "hard_swish",
    "leaky_relu",
    "log",
    "log1p",
    "log_softmax",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "minimum",
    "mish",
    "normal",
    "pad",
    "per_channel",
    "relu",
    "reshape",
    "sigmoid",
    "softmax",
    "softplus",
    "sqrt",
    "stop_gradient",
    "sum",
    "tanh",
    "track",
    "transpose",
    "uniform",
    "upsample",
    "where",
]
