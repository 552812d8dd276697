"""Training and predicting in JAX at its best, whatever the network."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.task import LEARNING_RATE, Array, Run, Task, repeated

Tree = Any


def start(parameters: Tree, statistics: Tree) -> Tree:
    """The state that `descend` carries: these two, Adam's moments and its step count."""
    zeros = jax.tree.map(np.zeros_like, parameters)
    return parameters, statistics, zeros, zeros, np.float32(0)


def descend(loss: Callable[..., tuple[jax.Array, Tree]], state: Tree, *batch: jax.Array) -> tuple[Tree, jax.Array]:
    """One Adam step on `loss(parameters, statistics, *batch) -> (value, statistics)`: the new state and the value."""
    parameters, statistics, first, second, count = state
    (value, statistics), gradients = jax.value_and_grad(loss, has_aux=True)(parameters, statistics, *batch)
    count += 1
    rate, correction = LEARNING_RATE / (1 - 0.9**count), 1 / (1 - 0.999**count)
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradients)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradients)
    parameters = jax.tree.map(
        lambda p, m, v: p - rate * m / (jax.numpy.sqrt(v * correction) + 1e-8), parameters, first, second
    )
    return (parameters, statistics, first, second, count), value


def trainer(update: Callable[..., tuple[Tree, jax.Array]], state: Tree, data: tuple[Array, ...], task: Task) -> Run:
    """Run `update(state, *batch) -> (state, loss)` with the data, the order and the place in it on the device."""

    def step(carry: Tree, data: Tree, order: jax.Array) -> Tree:
        state, place, _ = carry
        state, loss = update(state, *(array[order[place]] for array in data))
        return state, (place + 1) % task.steps, loss

    def epoch(carry: Tree, data: Tree, order: jax.Array) -> Tree:
        return jax.lax.scan(lambda carry, _: (step(carry, data, order), None), carry, length=task.steps)[0]

    scan, rng = "scan" in task.options, np.random.default_rng(0)
    advance = jax.jit(epoch if scan else step, donate_argnums=0)
    carry = jax.device_put(
        jax.tree.map(np.array, (state, np.int32(0), np.float32(0)))
    )  # donation needs distinct buffers
    data = jax.device_put(data)

    def run(epochs: int) -> float:
        nonlocal carry
        for _ in range(epochs):
            order = jax.device_put(rng.permutation(task.steps * task.batch).astype("i").reshape(task.steps, -1))
            for _ in range(1 if scan else task.steps):
                carry = advance(carry, data, order)
        return float(jax.block_until_ready(carry)[-1])

    return run


def predictor(forward: Callable[[jax.Array], jax.Array], x: Array) -> Run:
    """From a host array to a host array. The weights are constants, for XLA to fold."""
    compiled = jax.jit(forward)
    return repeated(lambda: np.asarray(compiled(x)))
