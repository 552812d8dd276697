"""Medium random networks: the usual architectures, at sizes that nobody tuned for."""

import math
from collections.abc import Callable
from random import Random

from benchmarks.chains.spec import Chain, Conv, Layer, Reshape, Residual, Shape, shapes_through, weight_count
from benchmarks.sweep import between
from benchmarks.workloads import avgpool, deconv, dense, maxpool, normalized

BATCHES = (10, 24, 50, 72, 100, 200)
DENSE_BATCHES = (200, 500, 1000, 3000, 5000)
# Limits on one training step.
MIN_FLOPS, MAX_FLOPS = 2e9, 150e9
MAX_VALUES = 2e8
MAX_WEIGHTS = 2e7
MAX_DATA_VALUES = 4e6  # of inputs and targets, which leaves an epoch on a GPU at least 16 steps

Draft = tuple[Shape, list[Layer]]
"""An input's shape and the layers. A network that ends in "flatten" is given a classifier's head."""


def _channels(rng: Random, low: int = 24, high: int = 200) -> int:
    """Mostly a multiple of 4 or 8, as people choose them, and now and then any number."""
    multiple = rng.choice([1, 4, 4, 8, 8])
    return multiple * round(between(rng, low, high) / multiple)


def _image(rng: Random) -> Shape:
    height = between(rng, 20, 100)
    return rng.choice([1, 3, 3]), height, rng.choice([height, between(rng, 20, 100)])


def _pooled(shape: Shape, layers: list[Layer]) -> Draft:
    """End with an average over the largest square that fits."""
    side = min(shapes_through(layers, shape)[-1][1:])
    return shape, [*layers, avgpool(max(side, 1)), "flatten"]


def _basic_block(inputs: int, channels: int, stride: int) -> tuple[Layer, ...]:
    """ResNet's, with a projection shortcut wherever the shape changes."""
    body = (*normalized(Conv(channels, 3, stride)), Conv(channels, 3), "bn")
    projects = stride > 1 or inputs != channels
    return Residual(body, (Conv(channels, 1, stride), "bn") if projects else ()), "relu"


def residual(rng: Random) -> Draft:
    channels = _channels(rng, 24, 80)
    layers: list[Layer] = [*normalized(Conv(channels, rng.choice([3, 3, 5, 7]), rng.choice([1, 1, 2])))]
    layers += _basic_block(channels, channels, 1)
    for _ in range(2):
        inputs, channels = channels, _channels(rng, channels * 4 // 3, channels * 2)
        layers += _basic_block(inputs, channels, 2)
    return _pooled(_image(rng), layers)


def _hourglass(rng: Random, shape: Shape, kernels: list[int], strides: list[int]) -> Draft:
    """Strided convolutions, some at the lowest resolution, and deconvolutions back."""
    chosen = [rng.choice(strides) for _ in range(rng.randint(1, 2))]
    layers: list[Layer] = []
    for stride in chosen:
        layers += [Conv(_channels(rng), rng.choice(kernels), stride), "relu"]
    for _ in range(rng.randint(1, 2)):
        layers += [Conv(_channels(rng), 3, dilation=rng.choice([1, 1, 2])), "relu"]
    for stride in reversed(chosen):
        layers += [deconv(_channels(rng), rng.choice(kernels), stride), "relu"]
    return shape, [*layers, Conv(shape[0], 3)]


def autoencoder(rng: Random) -> Draft:
    return _hourglass(rng, _image(rng), [3, 4, 4, 5], [2, 2, 2, 3])


def signal(rng: Random) -> Draft:
    return _hourglass(rng, (rng.choice([1, 2, 9, 12]), between(rng, 300, 4000)), [4, 5, 7, 8, 9], [2, 3, 4])


def perceptron(rng: Random) -> Draft:
    activation: Layer = rng.choice(("relu", "relu", "tanh"))
    layers: list[Layer] = []
    for _ in range(rng.randint(2, 5)):
        layers += [dense(_channels(rng, 100, 2000)), activation]
    return (between(rng, 30, 1000),), [*layers, rng.choice([dense(between(rng, 1, 50)), "flatten"])]


def grouped(rng: Random) -> Draft:
    """Grouped convolutions, then depthwise ones, each followed by a 1×1."""
    groups = rng.choice([2, 3, 4, 5])
    channels = groups * _channels(rng, 10, 40)
    layers: list[Layer] = [*normalized(Conv(channels, 3))]
    layers += normalized(Conv(groups * _channels(rng, 10, 40), 3, rng.choice([1, 2]), groups=groups))
    for stride in (1, 2):
        channels = _channels(rng, 40, 240)
        layers += normalized(Conv(channels, 1))
        layers += normalized(Conv(channels, rng.choice([3, 5]), stride, groups=channels))
    return _pooled(_image(rng), [*layers, *normalized(Conv(_channels(rng, 72, 320), 1))])


def classifier(rng: Random) -> Draft:
    layers: list[Layer] = []
    after: tuple[Layer, ...] = rng.choice([("relu",), ("bn", "relu")])
    for channels in sorted(_channels(rng, 24, 260) for _ in range(3)):
        for _ in range(rng.randint(1, 2)):
            layers += [Conv(channels, rng.choice([3, 3, 3, 5]), same=rng.random() < 0.8), *after]
        layers.append(maxpool(2))
    return _image(rng), [*layers, "flatten"]


def generator(rng: Random) -> Draft:
    first, *widths = sorted((_channels(rng, 24, 320) for _ in range(rng.randint(3, 4))), reverse=True)
    start = first, rng.randint(3, 7), rng.randint(3, 7)
    layers: list[Layer] = [dense(math.prod(start)), Reshape(start), "bn", "relu"]
    for channels in widths:
        layers += normalized(deconv(channels, rng.choice([3, 4, 4, 5]), 2))
    return (between(rng, 30, 200),), [*layers, deconv(rng.choice([1, 3]), 4, 2), "tanh"]


FAMILIES: tuple[Callable[[Random], Draft], ...] = (
    residual, autoencoder, perceptron, grouped, signal, classifier, generator
)  # fmt: skip


def random_medium_chain(seed: str, index: int) -> Chain:
    """The families take turns, so that the first network of every sweep is residual."""
    rng, family, name = Random(f"medium/{seed}/{index}"), FAMILIES[index % len(FAMILIES)], f"net{index}"
    batch = rng.choice(DENSE_BATCHES if family is perceptron else BATCHES)  # once, or the limits would bias it
    while True:
        shape, layers = family(rng)
        if layers[-1] == "flatten":
            chain = Chain(name, shape, batch, "cross_entropy", (*layers, dense(between(rng, 5, 100))))
        else:
            chain = Chain(name, shape, batch, "mse", tuple(layers))
        if _within_limits(chain):
            return chain


def _within_limits(chain: Chain) -> bool:
    shapes = chain.shapes()
    return (
        all(size >= 1 for shape in shapes for size in shape)
        and MIN_FLOPS <= chain.flops(training=True) * chain.batch <= MAX_FLOPS
        and chain.values() * chain.batch <= MAX_VALUES
        and sum(weight_count(*pair) for pair in chain.with_inputs()) <= MAX_WEIGHTS
        and (math.prod(shapes[0]) + math.prod(shapes[-1])) * chain.batch <= MAX_DATA_VALUES
    )
