"""Transformers in JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_loops
from benchmarks.jax_loops import Tree
from benchmarks.task import Array, Run, Task
from benchmarks.transformer.spec import Transformer


def _initial(spec: Transformer) -> Tree:
    rng, features = np.random.default_rng(0), spec.features

    def linear(inputs: int, outputs: int) -> Tree:
        return rng.uniform(-1, 1, (inputs, outputs)) / inputs**0.5, np.zeros(outputs)

    def block() -> Tree:
        norm = np.ones(features), np.zeros(features)
        attention = norm, linear(features, 3 * features), linear(features, features)
        return *attention, norm, linear(features, spec.hidden), linear(spec.hidden, features)

    tables = [rng.normal(size=(rows, features)) for rows in (spec.tokens, spec.length)]
    return jax.tree.map(np.float32, (*tables, [block() for _ in range(spec.blocks)], linear(features, spec.tokens)))


def build(spec: Transformer, task: Task, x: Array, y: Array) -> Run:
    dtype = jnp.bfloat16 if task.mixed else jnp.float32

    def linear(weights: Tree, x: jax.Array) -> jax.Array:
        y: jax.Array = x.astype(dtype) @ weights[0].astype(dtype) + weights[1].astype(dtype)
        return y

    def norm(weights: Tree, x: jax.Array) -> jax.Array:
        y: jax.Array = jax.nn.standardize(x) * weights[0] + weights[1]
        return y

    def loss(parameters: Tree, statistics: Tree, ids: jax.Array, labels: jax.Array) -> tuple[jax.Array, Tree]:
        tokens, positions, blocks, head = parameters
        x = tokens[ids] + positions
        for norm1, project, merge, norm2, expand, contract in blocks:
            projected = linear(project, norm(norm1, x)).reshape(*ids.shape, 3 * spec.heads, -1)
            query, key, value = jnp.split(projected, 3, 2)
            x += linear(merge, jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape))
            x += linear(contract, jax.nn.gelu(linear(expand, norm(norm2, x)), approximate=False))
        log_probabilities = jax.nn.log_softmax(linear(head, x).astype(jnp.float32))
        return -jnp.take_along_axis(log_probabilities, labels[..., None], 2).mean(), statistics

    state = jax_loops.start(_initial(spec), ())
    return jax_loops.trainer(lambda *arguments: jax_loops.descend(loss, *arguments), state, (x, y), task)
