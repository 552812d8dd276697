"""What each layer is in PyTorch. Only settings and weights are read from tinynet; sizes are worked out anew here."""

import math

import torch
from torch.nn import functional as F

import tinynet as tn

ACTIVATIONS = {
    "relu": F.relu,
    "leaky_relu": lambda x, slope=0.01: F.leaky_relu(x, slope),
    "clip": lambda x, low=-1.0, high=1.0: F.hardtanh(x, low, high),
    "relu6": F.relu6,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "mish": F.mish,
    "hard_swish": F.hardswish,
    "softmax": lambda x, axis=0: F.softmax(x, axis + (axis >= 0)),
    "elu": F.elu,
    "selu": F.selu,
    "gelu": F.gelu,
    "silu": F.silu,
    "softplus": lambda x: F.softplus(x, threshold=100),
    "softsign": F.softsign,
    "asinh": torch.asinh,
}


def activate(x, activation):
    if isinstance(activation, tn.Activation):
        return ACTIVATIONS[activation.function](x, **activation.parameters)
    return ACTIVATIONS[activation](x) if activation else x


def per_axis(value, x):
    return (value,) * (x.ndim - 2) if isinstance(value, int) else tuple(value)


def per_channel(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 2))


def margins(padding, cuts):
    """(before, after) for each axis. `cuts` are the totals that the "same" modes have to split."""
    if padding in ("same", "same_lower"):
        return [(cut // 2, cut - cut // 2)[:: 1 if padding == "same" else -1] for cut in cuts]
    items = [0] * len(cuts) if padding == "valid" else [padding] * len(cuts) if isinstance(padding, int) else padding
    return [(item, item) if isinstance(item, int) else item for item in items]


def padded(x, pairs, value=0.0):
    return F.pad(x, [width for pair in reversed(pairs) for width in pair], value=value)


def padded_for(x, padding, extents, strides, value=0.0):
    cuts = [max((math.ceil(n / s) - 1) * s + e - n, 0) for n, e, s in zip(x.shape[2:], extents, strides, strict=True)]
    return padded(x, margins(padding, cuts), value)


def spatial(name, x):
    return getattr(F, f"{name}{x.ndim - 2}d")


def masked(weight, table, transposed):
    if table is None:
        return weight
    connected = torch.tensor(table.connected if transposed else table.connected.T)
    return weight * connected.reshape(*connected.shape, *[1] * (weight.ndim - 2))


def conv(layer, x, weight, bias=None):
    strides, dilations = per_axis(layer.stride, x), per_axis(layer.dilation, x)
    extents = [d * (k - 1) + 1 for k, d in zip(weight.shape[2:], dilations, strict=True)]
    x = padded_for(x, layer.padding, extents, strides)
    return spatial("conv", x)(x, masked(weight, layer.table, False), bias, strides, 0, dilations, layer.groups)


def deconv(layer, x, weight, bias=None):
    strides, weight = per_axis(layer.stride, x), masked(weight, layer.table, True)
    y = spatial("conv_transpose", x)(x, weight, None, strides, 0, 0, layer.groups, per_axis(layer.dilation, x))
    full, extras = y.shape[2:], per_axis(layer.output_padding, x)
    sizes = per_axis(layer.output_size or [n * s for n, s in zip(x.shape[2:], strides, strict=True)], x)
    crops = margins(layer.padding, [max(f - size, 0) for f, size in zip(full, sizes, strict=True)])
    if layer.padding in ("same", "same_lower"):
        extras = [max(size - f, 0) for f, size in zip(full, sizes, strict=True)]
    y = padded(padded(y, [(0, extra) for extra in extras]), [(-before, -after) for before, after in crops])
    return y if bias is None else y + per_channel(bias, y)


def windows(layer, x):
    return per_axis(layer.size, x), per_axis(layer.stride or layer.size, x)


def max_pool(layer, x):
    return spatial("max_pool", x)(padded_for(x, layer.padding, *windows(layer, x), -math.inf), *windows(layer, x))


def avg_pool(layer, x):
    def mean(values):
        return spatial("avg_pool", x)(padded_for(values, layer.padding, *windows(layer, x)), *windows(layer, x))

    return mean(x) if layer.count_padding else mean(x) / mean(torch.ones_like(x))


# By `Layer.kind`: twin(layer, *inputs, *variables), before the layer's activation.
TWINS = {
    "dense": lambda layer, *tensors: F.linear(*tensors),
    "conv": conv,
    "deconv": deconv,
    "maxpool": max_pool,
    "avgpool": avg_pool,
    "upsample": lambda layer, x: F.interpolate(x, scale_factor=per_axis(layer.scale, x)),
    "flatten": lambda layer, x: x.flatten(1),
    "reshape": lambda layer, x: x.reshape(len(x), *layer.shape),
    "formula": lambda layer, *tensors: layer.twin(torch, *tensors),
}


def twin(layer, values, mode):
    """A function of PyTorch tensors that does what `layer` does. `values` holds a tensor for each variable."""

    def call(*inputs, training=mode):
        variables = [values[variable] for variable in layer.variables.values()]
        if isinstance(layer, tn.Activation):
            return activate(*inputs, layer)
        if isinstance(layer, tn.BatchNorm):
            weight, bias, mean, variance = variables
            y = F.batch_norm(*inputs, mean, variance, weight, bias, training, layer.momentum, layer.eps)
        else:
            y = TWINS[layer.kind](layer, *inputs, *variables)
        return activate(y, getattr(layer, "activation", None))

    return call
