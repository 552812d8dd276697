"""Recurrent networks in JAX: one projection of all inputs, and then `lax.scan` over the steps."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_loops
from benchmarks.jax_loops import Tree
from benchmarks.recurrent.spec import Recurrent
from benchmarks.task import Array, Run, Task


def _initial(spec: Recurrent) -> Tree:
    rng = np.random.default_rng(0)
    sizes = (spec.features, spec.gate_rows), (spec.units, spec.gate_rows), (spec.units, spec.classes)
    linears = [(rng.uniform(-1, 1, size) / spec.units**0.5, np.zeros(size[1])) for size in sizes]
    return jax.tree.map(np.float32, (rng.normal(size=(spec.tokens, spec.features)), *linears))


def _gru(states: Tree, projected: jax.Array, recurrent: jax.Array) -> Tree:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = jnp.split(projected, 3, 1), jnp.split(recurrent, 3, 1)
    candidate = jnp.tanh(x_new + jax.nn.sigmoid(x_reset + h_reset) * h_new)
    return (candidate + jax.nn.sigmoid(x_update + h_update) * (states[0] - candidate),)


def _lstm(states: Tree, projected: jax.Array, recurrent: jax.Array) -> Tree:
    input_gate, forget_gate, candidate, output_gate = jnp.split(projected + recurrent, 4, 1)
    c = jax.nn.sigmoid(forget_gate) * states[1] + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(c), c


def build(spec: Recurrent, task: Task, x: Array, y: Array) -> Run:
    dtype = jnp.bfloat16 if task.mixed else jnp.float32
    cell, state_count = (_gru, 1) if spec.cell == "GRU" else (_lstm, 2)

    def linear(weights: Tree, x: jax.Array) -> jax.Array:
        y: jax.Array = x.astype(dtype) @ weights[0].astype(dtype) + weights[1]
        return y

    def loss(parameters: Tree, statistics: Tree, x: jax.Array, labels: jax.Array) -> tuple[jax.Array, Tree]:
        table, project, recur, head = parameters

        def step(states: Tree, projected: jax.Array) -> tuple[Tree, jax.Array]:
            states = cell(states, projected, linear(recur, states[0]))
            return states, states[0]

        steps_first = table[x.T] if spec.tokens else x.transpose(2, 0, 1)
        zeros = (jnp.zeros((task.batch, spec.units)),) * state_count
        states, outputs = jax.lax.scan(step, zeros, linear(project, steps_first))
        log_probabilities = jax.nn.log_softmax(linear(head, outputs if spec.tokens else states[0]))
        return -jnp.take_along_axis(log_probabilities, labels.T[..., None], -1).mean(), statistics

    state = jax_loops.start(_initial(spec), ())
    return jax_loops.trainer(lambda *arguments: jax_loops.descend(loss, *arguments), state, (x, y), task)
