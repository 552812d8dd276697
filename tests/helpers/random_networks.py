"""Seeded random convolutional networks, for the tests of export and import."""

import random

import numpy as np

import tinynet as tn

ACTIVATIONS = [None, "relu", "relu6", "tanh", "sigmoid", "mish", "hard_swish", "gelu", "silu", "elu", "softsign"]


def perturb_constant_weights(net):
    """Randomize the weights that start as all ones or all zeros, since those would hide faults."""
    rng = np.random.default_rng(0)
    for layer in net.layers:
        for variable in layer.variables.values():
            if np.ptp(variable.value) == 0:
                variable.value = variable.value + rng.uniform(-0.4, 0.4, variable.shape)
    return net


def random_layer(rng, shape):
    rank, channels = len(shape) - 1, shape[0]

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    def kind(name):
        return getattr(tn, f"{name}{rank}D")

    groups = rng.choice([1, 1, channels, 2 - channels % 2])
    padding = rng.choice(["same", "same", "same_lower", 1])
    linear = {"groups": groups, "padding": padding, "activation": rng.choice(ACTIVATIONS), "bias": rng.random() < 0.8}
    makers = [
        lambda: kind("Conv")(groups * rng.randint(1, 4), each(2, 3, 4), stride=each(1, 2, 2), **linear),
        lambda: kind("Conv")(groups * 4, each(2, 3), stride=each(1, 2, 3), dilation=2, **linear),
        lambda: kind("Deconv")(groups * 2, each(3, 4), stride=each(1, 2), **linear),
        lambda: kind(rng.choice(["MaxPool", "AvgPool"]))(each(2, 3), stride=each(1, 2), padding=padding),
        lambda: kind("Upsample")(each(1, 2, 3), mode=rng.choice(["nearest", "bilinear" if rank == 2 else "linear"])),
        lambda: tn.BatchNorm(activation=rng.choice(ACTIVATIONS)),
        lambda: tn.BatchNorm(),
        lambda: rng.choice(
            [tn.GroupNorm(groups, eps=0.01), tn.LayerNorm(eps=0.01), tn.LocalResponseNorm(rng.randint(2, 3))]
        ),
        lambda: rng.choice(
            [tn.PReLU(), tn.ScaleShift(), tn.Dropout(0.5), tn.Activation("softmax"), tn.L2Norm(eps=0.1)]
        ),
        lambda: rng.choice([kind("ZeroPad")(1), kind("Crop")(1), kind("AvgUnpool")(2)]),
    ]
    return rng.choice(makers)()


def random_network(seed):
    """A chain with residual and concatenated branches, and sometimes a classifier's head."""
    rng = random.Random(seed)
    x = y = tn.Input((rng.choice([1, 3, 4, 8]), *(rng.randint(17, 22) for _ in range(1 + bool(seed % 3)))))
    conv = tn.Conv2D if seed % 3 else tn.Conv1D
    for _ in range(6):
        if min(y.shape[1:]) > 5 and y.size < 20_000:
            y = random_layer(rng, y.shape)(y)
        if rng.random() < 0.2:
            y = rng.choice([tn.Add(activation="relu"), tn.Concat()])(y, conv(y.shape[0], 3, padding="same")(y))
    if seed % 4 == 0:
        y = tn.Dense(5)((tn.GlobalAvgPool2D if seed % 3 else tn.GlobalMaxPool1D)()(y))
    return perturb_constant_weights(tn.Graph(x, y, backend="numpy", seed=seed))
