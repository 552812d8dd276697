"""Each layer's twin: the same function in PyTorch.

Only settings and weights are read from tinynet. Sizes and padding are computed here again on purpose, so that the
oracle shares no code with what it checks.
"""

import math

import torch
from torch.nn import functional as F

import tinynet as tn
from tests.helpers.attention_twins import ATTENTION_TWINS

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
PADDING_MODES = {
    "zeros": {},
    "reflect": {"mode": "reflect"},
    "edge": {"mode": "replicate"},
    "wrap": {"mode": "circular"},
}


def activate(x, activation):
    if isinstance(activation, tn.Activation):
        return ACTIVATIONS[activation.function](x, **activation.parameters)
    return ACTIVATIONS[activation](x) if activation else x


def per_axis(value, x):
    return (value,) * (x.ndim - 2) if isinstance(value, int) else tuple(value)


def per_channel(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 2))


def pad_pairs(padding, totals):
    """Return (before, after) for each axis. `totals` is the padding that a "same" mode has to split."""
    if padding in ("same", "same_lower"):
        return [(total // 2, total - total // 2)[:: 1 if padding == "same" else -1] for total in totals]
    items = (
        [0] * len(totals) if padding == "valid" else [padding] * len(totals) if isinstance(padding, int) else padding
    )
    return [(item, item) if isinstance(item, int) else item for item in items]


def padded(x, pairs, value=0.0):
    """`value` is a number to pad with, or a `padding_mode`."""
    options = PADDING_MODES.get(value, {"value": value})
    return F.pad(x, [width for pair in reversed(pairs) for width in pair], **options)


def pad_for_windows(x, padding, extents, strides, value=0.0):
    """Pad the input of a convolution or a pooling layer explicitly."""
    if padding == "causal":
        return padded(x, [(extents[0] - 1, 0)], value)
    totals = [max((math.ceil(n / s) - 1) * s + e - n, 0) for n, e, s in zip(x.shape[2:], extents, strides, strict=True)]
    return padded(x, pad_pairs(padding, totals), value)


def torch_function(name, x):
    """Look up the 1-D, 2-D or 3-D variant of a function, according to the rank of `x`."""
    return getattr(F, f"{name}{x.ndim - 2}d")


def masked(weight, table, transposed):
    """Zero the weights of the channel pairs that a connection table leaves out."""
    if table is None:
        return weight
    connected = torch.tensor(table.connected if transposed else table.connected.T)
    return weight * connected.reshape(*connected.shape, *[1] * (weight.ndim - 2))


def conv(layer, x, weight, bias=None):
    strides, dilations = per_axis(layer.stride, x), per_axis(layer.dilation, x)
    extents = [d * (k - 1) + 1 for k, d in zip(weight.shape[2:], dilations, strict=True)]
    x = pad_for_windows(x, layer.padding, extents, strides, layer.padding_mode)
    return torch_function("conv", x)(x, masked(weight, layer.table, False), bias, strides, 0, dilations, layer.groups)


def deconv(layer, x, weight, bias=None):
    """Compute the full transposed convolution, and then extend and crop it."""
    strides, weight = per_axis(layer.stride, x), masked(weight, layer.table, True)
    y = torch_function("conv_transpose", x)(x, weight, None, strides, 0, 0, layer.groups, per_axis(layer.dilation, x))
    full, extras = y.shape[2:], per_axis(layer.output_padding, x)
    sizes = per_axis(layer.output_size or [n * s for n, s in zip(x.shape[2:], strides, strict=True)], x)
    crops = pad_pairs(layer.padding, [max(f - size, 0) for f, size in zip(full, sizes, strict=True)])
    if layer.padding in ("same", "same_lower"):
        extras = [max(size - f, 0) for f, size in zip(full, sizes, strict=True)]
    y = padded(padded(y, [(0, extra) for extra in extras]), [(-before, -after) for before, after in crops])
    return y if bias is None else y + per_channel(bias, y)


def size_and_stride(layer, x):
    return per_axis(layer.size, x), per_axis(layer.stride or layer.size, x)


def max_pool(layer, x):
    if layer.ceil_mode:
        return torch_function("max_pool", x)(x, *size_and_stride(layer, x), layer.padding, ceil_mode=True)
    x = pad_for_windows(x, layer.padding, *size_and_stride(layer, x), -math.inf)
    return torch_function("max_pool", x)(x, *size_and_stride(layer, x), return_indices=layer.positions)


def max_unpool(layer, x, indices, *like):
    """Only for windows without padding, which `max_pool` above counts among its indices."""
    return torch_function("max_unpool", x)(
        x, indices, *size_and_stride(layer, x), output_size=like[0].shape[2:] if like else None
    )


def avg_unpool(layer, x):
    size, stride = size_and_stride(layer, x)
    ones = x.new_ones(x.shape[1], 1, *size)
    return torch_function("conv_transpose", x)(x, ones, None, stride, per_axis(layer.padding, x), groups=x.shape[1])


def pixel_shuffle(layer, x):
    return F.pixel_shuffle(x, layer.scale) if x.ndim == 4 else x.unflatten(1, (-1, layer.scale)).mT.flatten(2)


def scale_shift(layer, x, weight, bias):
    return x * per_channel(weight, x) + per_channel(bias, x)


def layer_norm(layer, x, weight, bias):
    if layer.axis is None:
        return F.layer_norm(x, weight.shape, weight, bias, layer.eps)
    return F.layer_norm(x.movedim(layer.axis + 1, -1), weight.shape, weight, bias, layer.eps).movedim(
        -1, layer.axis + 1
    )


def sliced(layer, x):
    picked = range(x.shape[layer.axis + 1])[layer.start : layer.stop : layer.step]
    return x.index_select(layer.axis + 1, torch.tensor(picked))


def normalize(layer, x):
    return (x - per_channel(x.new_tensor(layer.mean), x)) / per_channel(x.new_tensor(layer.std), x)


def avg_pool(layer, x):
    if layer.ceil_mode:
        return torch_function("avg_pool", x)(x, *size_and_stride(layer, x), layer.padding, True, layer.count_padding)

    def mean(values):
        return torch_function("avg_pool", x)(
            pad_for_windows(values, layer.padding, *size_and_stride(layer, x)), *size_and_stride(layer, x)
        )

    return mean(x) if layer.count_padding else mean(x) / mean(torch.ones_like(x))


def recurrent(layer, x, *tensors):
    """PyTorch's own cell, run one step at a time so that a mask can hold the state."""
    count = len(tensors) - len(layer.variables)
    mask = tensors[0][:, None] > 0 if layer.masked else torch.ones_like(x[:, :1], dtype=torch.bool)
    initial, weights = tensors[layer.masked : count], tensors[count:]
    options = {"nonlinearity": layer.activation} if layer.kind == "rnn" else {}
    cell = getattr(torch.nn, f"{layer.kind.upper()}Cell")(x.shape[1], layer.units, **options)
    directions = []
    for direction in range(1 + layer.bidirectional):
        own = dict(zip(cell.state_dict(), weights[4 * direction :], strict=False))
        zeros = [x.new_zeros(len(x), layer.units)] * (1 + (layer.kind == "lstm"))
        states, outputs = [state.split(layer.units, 1)[direction] for state in initial] or zeros, {}
        for t in range(x.shape[-1])[:: -1 if direction else 1]:
            new = torch.func.functional_call(cell, own, (x[..., t], tuple(states) if states[1:] else states[0]))
            new = new if states[1:] else [new]
            states = [torch.where(mask[..., t], *pair) for pair in zip(new, states, strict=True)]
            outputs[t] = new[0] * mask[..., t]
        sequence = torch.stack([outputs[t] for t in sorted(outputs)], -1)
        directions.append([sequence if layer.sequences else states[0], *states])
    results = tuple(torch.cat(parts, 1) for parts in zip(*directions, strict=True))
    return results if layer.states else results[0]


# By `Layer.kind`: twin(layer, *inputs, *variables), before the layer's activation.
TWINS = {
    **ATTENTION_TWINS,
    "dense": lambda layer, *tensors: F.linear(*tensors),
    "conv": conv,
    "deconv": deconv,
    "maxpool": max_pool,
    "avgpool": avg_pool,
    "maxunpool": max_unpool,
    "avgunpool": avg_unpool,
    "subsample": lambda layer, x, *affine: scale_shift(layer, F.avg_pool2d(x, *size_and_stride(layer, x)), *affine),
    "globalavgpool": lambda layer, x: torch_function("adaptive_avg_pool", x)(x, 1).flatten(1),
    "globalmaxpool": lambda layer, x: torch_function("adaptive_max_pool", x)(x, 1).flatten(1),
    "upsample": lambda layer, x: F.interpolate(x, scale_factor=per_axis(layer.scale, x), mode=layer.mode),
    "pixelshuffle": pixel_shuffle,
    "groupnorm": lambda layer, x, *affine: F.group_norm(x, layer.groups, *affine, layer.eps),
    "layernorm": layer_norm,
    "l2norm": lambda layer, x: F.normalize(x, dim=layer.axis + 1, eps=layer.eps),
    "localresponsenorm": lambda layer, x: F.local_response_norm(x, layer.size, layer.alpha, layer.beta, layer.k),
    "scaleshift": scale_shift,
    "normalize": normalize,
    "power": lambda layer, x: layer.scale * x**layer.exponent,
    "prelu": lambda layer, x, weight: F.prelu(x, weight),
    "add": lambda layer, *inputs: sum(inputs),
    "concat": lambda layer, *inputs: torch.cat(inputs, layer.axis + 1),
    "slice": sliced,
    "zeropad": lambda layer, x: padded(x, pad_pairs(layer.widths, x.shape[2:])),
    "crop": lambda layer, x: padded(x, [(-before, -after) for before, after in pad_pairs(layer.widths, x.shape[2:])]),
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
        if isinstance(layer, tn.RNN | tn.GRU | tn.LSTM):
            return recurrent(layer, *inputs, *variables)
        if isinstance(layer, tn.BatchNorm):
            weight, bias, mean, variance = variables
            y = F.batch_norm(*inputs, mean, variance, weight, bias, training, layer.momentum, layer.eps)
        else:
            y = TWINS[layer.kind](layer, *inputs, *variables)
        return activate(y, getattr(layer, "activation", None))

    return call
