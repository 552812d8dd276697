"""Chains in JAX, channels-last as it prefers. Options: scan (a whole epoch under `lax.scan`), mixed (bfloat16)."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import jax_loops
from benchmarks.chains.spec import Chain, Conv, Layer, Leaf, Reshape, Residual, Sized
from benchmarks.task import Array, Run, Task

Pairs = dict[int, tuple[jax.Array, jax.Array]]
"""By index in `Chain.with_inputs`: weight and bias, or running mean and variance."""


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
    chain: Chain, parameters: Pairs, statistics: Pairs, x: jax.Array, training: bool = False, mixed: bool = False
) -> tuple[jax.Array, Pairs]:
    """With `mixed`, products and activations are bfloat16. Parameters, batch norm and the result stay float32."""
    statistics, indices = dict(statistics), itertools.count()
    dtype = jnp.bfloat16 if mixed else jnp.float32

    def through(layers: Sequence[Layer], x: jax.Array) -> jax.Array:
        for layer in layers:
            if isinstance(layer, Residual):
                x = through(layer.body, x) + through(layer.shortcut, x)
            elif layer == "bn":
                x = normalized(next(indices), x.astype(jnp.float32)).astype(dtype)
            else:
                x = _apply(layer, x, *(array.astype(dtype) for array in parameters.get(next(indices), ())))
        return x

    def normalized(index: int, x: jax.Array) -> jax.Array:
        (scale, shift), (mean, variance) = parameters[index], statistics[index]
        if training:
            axes, old = tuple(range(x.ndim - 1)), statistics[index]
            mean, variance = x.mean(axes), x.var(axes)
            statistics[index] = 0.9 * old[0] + 0.1 * mean, 0.9 * old[1] + 0.1 * variance
        return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + shift

    return through(chain.layers, x.astype(dtype)).astype(jnp.float32), statistics


def _apply(layer: Leaf, x: jax.Array, weight: jax.Array = None, bias: jax.Array = None) -> jax.Array:
    match layer:
        case Conv():
            return _convolution(layer, x, weight) + bias
        case Sized("dense"):
            return x @ weight + bias
        case Sized():
            return _resample(layer, x)
        case Reshape(shape):
            return x.reshape(len(x), *shape[1:], shape[0])
        case "flatten":
            return x.reshape(len(x), -1)
        case _:
            return getattr(jax.nn, layer)(x)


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
        return jax_loops.predictor(lambda x: forward(chain, parameters, statistics, x, mixed=task.mixed)[0], x)

    def loss(parameters: Pairs, statistics: Pairs, x: jax.Array, y: jax.Array) -> tuple[jax.Array, Pairs]:
        output, statistics = forward(chain, parameters, statistics, x, training=True, mixed=task.mixed)
        if chain.loss == "mse":
            return jnp.mean((output - y) ** 2), statistics
        return -jnp.take_along_axis(jax.nn.log_softmax(output), y[:, None], 1).mean(), statistics

    return jax_loops.trainer(partial(jax_loops.descend, loss), jax_loops.start(parameters, statistics), (x, y), task)
