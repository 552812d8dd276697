"""The ops that layers and losses are made of.

Shapes and axes are those of one sample: axis 0 is the channels. Tensors also take + - * / ** @, abs(), indexing,
and < > <= >=, which give 1 or 0.
"""

from tinynet.ir.tensor import as_tensor as constant
from tinynet.ops import products as products  # registers the op behind `a @ b`
from tinynet.ops import rearranging as rearranging  # registers ops that the files of imported models name
from tinynet.ops import sizes as sizes  # likewise
from tinynet.ops.activations import (
    asinh,
    clip,
    elu,
    gelu,
    hard_swish,
    leaky_relu,
    log_softmax,
    mish,
    prelu,
    relu,
    selu,
    silu,
    softmax,
    softplus,
    softsign,
)
from tinynet.ops.convolution import conv, deconv, dense, per_channel
from tinynet.ops.derivatives import grad
from tinynet.ops.indexing import argmax, resize, take
from tinynet.ops.modes import by_mode, dropout, normal, track, uniform
from tinynet.ops.movement import concat, reshape, stack, transpose
from tinynet.ops.normalization import group_norm, l2_norm, layer_norm, local_response_norm, scale_shift
from tinynet.ops.padding import avg_pool, max_pool, max_pool_positions, pad
from tinynet.ops.pointwise import (
    cos,
    equal,
    exp,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    sigmoid,
    sin,
    sqrt,
    stop_gradient,
    tanh,
    where,
)
from tinynet.ops.reductions import batch_size, cumsum, logsumexp, mean
from tinynet.ops.reductions import max_ as max
from tinynet.ops.reductions import min_ as min
from tinynet.ops.reductions import sum_ as sum
from tinynet.ops.scan import scan
from tinynet.ops.upsampling import avg_unpool, max_unpool, pixel_shuffle, upsample, upsample_linear

__all__ = [
    "argmax",
    "asinh",
    "avg_pool",
    "avg_unpool",
    "batch_size",
    "by_mode",
    "clip",
    "concat",
    "constant",
    "conv",
    "cos",
    "cumsum",
    "deconv",
    "dense",
    "dropout",
    "elu",
    "equal",
    "exp",
    "floor",
    "gelu",
    "grad",
    "group_norm",
    "hard_swish",
    "l2_norm",
    "layer_norm",
    "leaky_relu",
    "local_response_norm",
    "log",
    "log1p",
    "log_softmax",
    "logsumexp",
    "max",
    "max_pool",
    "max_pool_positions",
    "max_unpool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mish",
    "normal",
    "pad",
    "per_channel",
    "pixel_shuffle",
    "prelu",
    "relu",
    "reshape",
    "resize",
    "scale_shift",
    "scan",
    "selu",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "softsign",
    "sqrt",
    "stack",
    "stop_gradient",
    "sum",
    "take",
    "tanh",
    "track",
    "transpose",
    "uniform",
    "upsample",
    "upsample_linear",
    "where",
]
