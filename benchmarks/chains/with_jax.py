"""Chains in JAX, channels-last as it prefers. Option: scan (a whole epoch under `lax.scan`)."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import jax_loops
from benchmarks.chains.spec import Chain, Conv, Reshape, Sized
from benchmarks.task import Array, Run, Task

Pairs = dict[int, tuple[jax.Array, jax.Array]]
"""By layer: weight and bias, or running mean and variance."""


def initial(chain: Chain) -> tuple[Pairs, Pairs]:
    rng, parameters, statistics = np.random.default_rng(0), {}, {}

    def draw(*shape: int) -> tuple[Array, Array]:
        bound = 1 / math.sqrt(math.prod(shape[:-1]))
        return rng.uniform(-bound, bound, shape).astype("f"), rng.uniform(-bound, bound, shape[-1]).astype("f")

    for index, (layer, (inputs, *sides)) in enumerate(chain.with_inputs()):
        match layer:
            case Conv():
                parameters[index] = draw(*[layer.kernel] * len(sides), inputs // layer.groups, layer.channels)
            case Sized("dense", units):
                parameters[index] = draw(inputs, units)
            case "bn":
                parameters[index] = np.ones(inputs, "f"), np.zeros(inputs, "f")
                statistics[index] = np.zeros(inputs, "f"), np.ones(inputs, "f")
    return parameters, statistics


def forward(
    chain: Chain, parameters: Pairs, statistics: Pairs, x: jax.Array, training: bool = False
) -> tuple[jax.Array, Pairs]:
    statistics = dict(statistics)
    for index, layer in enumerate(chain.layers):
        match layer:
            case Conv():
                x = _convolution(layer, x, parameters[index][0]) + parameters[index][1]
            case Sized("dense"):
                x = x @ parameters[index][0] + parameters[index][1]
            case Sized():
                x = _resample(layer, x)
            case Reshape(shape):
                x = x.reshape(len(x), *shape[1:], shape[0])
            case "flatten":
                x = x.reshape(len(x), -1)
            case "bn":
                (scale, shift), (mean, variance) = parameters[index], statistics[index]
                if training:
                    axes, old = tuple(range(x.ndim - 1)), statistics[index]
                    mean, variance = x.mean(axes), x.var(axes)
                    statistics[index] = 0.9 * old[0] + 0.1 * mean, 0.9 * old[1] + 0.1 * variance
                x = (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + shift
            case _:
                x = getattr(jax.nn, layer)(x)
    return x, statistics


def _convolution(conv: Conv, x: jax.Array, weight: jax.Array) -> jax.Array:
    margins = [conv.margins(n) for n in x.shape[1:-1]]
    rank = len(margins)
    strides, spread, axes = (conv.stride,) * rank, (1,) * rank, "HW"[:rank]
    if conv.transposed:
        strides, spread = spread, strides
        margins = [(conv.extent - 1 - before, conv.extent - 1 - after) for before, after in margins]
    else:
        margins = [(before, max(after, 0)) for before, after in margins]
    layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return lax.conv_general_dilated(x, weight, strides, margins, spread, (conv.dilation,) * rank, layout, conv.groups)


def _resample(layer: Sized, x: jax.Array) -> jax.Array:
    size, sides = layer.size, x.shape[1:-1]
    if layer.kind == "upsample":
        return x.repeat(size, 1).repeat(size, 2)
    whole = x[:, *(slice(n - n % size) for n in sides)]
    windows = whole.reshape(len(x), *(part for n in sides for part in (n // size, size)), -1)
    return (jnp.max if layer.kind == "maxpool" else jnp.mean)(windows, tuple(range(2, windows.ndim - 1, 2)))


def build(chain: Chain, task: Task, x: Array, y: Array) -> Run:
    x, y = (np.ascontiguousarray(np.moveaxis(array, 1, -1)) if array.ndim > 2 else array for array in (x, y))
    parameters, statistics = initial(chain)
    if not task.training:
        return jax_loops.predictor(lambda x: forward(chain, parameters, statistics, x)[0], x)

    def loss(parameters: Pairs, statistics: Pairs, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Pairs]:
        output, statistics = forward(chain, parameters, statistics, x, training=True)
        if chain.loss == "mse":
            return jnp.mean((output - y) ** 2), statistics
        return -jnp.take_along_axis(jax.nn.log_softmax(output), y[:, None], 1).mean(), statistics

    return jax_loops.trainer(partial(jax_loops.descend, loss), jax_loops.start(parameters, statistics), (x, y), task)
