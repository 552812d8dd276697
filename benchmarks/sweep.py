"""Small random networks, to judge speed on shapes that nobody tuned for."""

import math
from random import Random

from benchmarks.chains.spec import Chain, Conv, Layer, Shape, Sized, output_shape, weight_count

BATCHES = (1, 4, 10, 50, 200, 1000)
# Caps on one training step, which keep fifty networks within minutes.
MAX_FLOPS = 3e9
MAX_VALUES = 1e7
MAX_WEIGHTS = 2e6


def random_chain(seed: str, index: int) -> Chain:
    """Batch size and rank follow from the index, or the caps would favour the cheap ones."""
    rng = Random(f"{seed}/{index}")
    lap, place = divmod(index, len(BATCHES))
    while True:
        chain = _draw(rng, f"net{index}", BATCHES[place], rank=1 if lap % 3 == 1 else 2)
        if (
            all(1 <= n <= (256 if len(shape) == 3 else math.inf) for shape in chain.shapes() for n in shape)
            and chain.flops(training=True) * chain.batch <= MAX_FLOPS
            and chain.values() * chain.batch <= MAX_VALUES
            and sum(weight_count(*pair) for pair in chain.with_inputs()) <= MAX_WEIGHTS
        ):
            return chain


def between(rng: Random, low: int, high: int) -> int:
    """Uniform on a log scale."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _draw(rng: Random, name: str, batch: int, rank: int) -> Chain:
    sides = [between(rng, 7, 256 if rank == 2 else 4096) for _ in range(rank)]
    shape = input_shape = (rng.choice([1, 3, between(rng, 1, 256)]), *sides)
    layers: list[Layer] = []
    for _ in range(rng.randint(2, 5)):
        for layer in _block(rng, shape):
            layers.append(layer)
            shape = output_shape(layer, shape)
    if rng.random() < 0.4:
        return Chain(
            name, input_shape, batch, "cross_entropy", (*layers, "flatten", Sized("dense", rng.randint(2, 20)))
        )
    return Chain(name, input_shape, batch, "mse", tuple(layers))


def _block(rng: Random, shape: Shape) -> list[Layer]:
    channels, groups = between(rng, 1, 256), 1
    if rng.random() < 0.25:
        groups = rng.choice([shape[0], rng.choice([n for n in range(1, shape[0] + 1) if shape[0] % n == 0])])
        channels = groups * max(1, channels // groups)
    kernel = rng.randint(1, 9)
    stride = rng.choice([1, 1, 1, 2, 2, 3, 4])
    dilation = rng.choice([1, 1, 1, 1, 2, 3]) if kernel > 1 else 1
    conv = Conv(channels, kernel, stride, dilation, groups, same=rng.random() < 0.7, transposed=rng.random() < 0.35)
    layers: list[Layer] = [conv]
    if min(output_shape(conv, shape)[1:]) > 1 and rng.random() < 0.25:  # PyTorch refuses to normalise one value
        layers.append("bn")
    layers.append(rng.choice(("relu", "relu", "tanh", "sigmoid")))
    if rng.random() < 0.2:
        layers.append(rng.choice([Sized("maxpool", 2), Sized("avgpool", 2)]))
    return layers
