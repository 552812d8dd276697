"""Graphs in JAX, with the options of the chains."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import jax_loops
from benchmarks.chains.spec import Chain
from benchmarks.chains.with_jax import forward, initial
from benchmarks.graphs.spec import Graph, Ops, Phase
from benchmarks.jax_loops import Tree
from benchmarks.task import Array, Run, Task


def build(graph: Graph, task: Task, x: Array, y: Array) -> Run:
    def loss(
        phase: Phase, others: Tree, key: jax.Array, parameters: Tree, statistics: Tree, x: jax.Array, y: jax.Array
    ) -> tuple[jax.Array, Tree]:
        statistics = dict(statistics)

        def call(part: Chain, x: jax.Array) -> jax.Array:
            name = part.name
            if name not in parameters:
                return forward(part, others[0][name], others[1][name], x, training=True, mixed=task.mixed)[0]
            result, statistics[name] = forward(
                part, parameters[name], statistics[name], x, training=True, mixed=task.mixed
            )
            return result

        def normal(size: int) -> jax.Array:
            return jax.random.normal(key, (task.batch, size))

        ops = Ops(jnp.exp, jax.nn.softplus, jnp.mean, lambda a, b: jnp.concatenate([a, b], -1), normal)
        return phase.loss(ops, {part.name: partial(call, part) for part in graph.parts}, x, y), statistics

    def update(state: Tree, x: jax.Array, y: jax.Array) -> tuple[Tree, jax.Array]:
        """The state is that of each phase's Adam, which holds its parts' parameters and statistics."""
        state = list(state)
        for index, phase in enumerate(graph.phases):
            others = [{name: value for own in state for name, value in own[kind].items()} for kind in (0, 1)]
            key = jax.random.fold_in(jax.random.key(index), state[index][-1].astype(int))
            state[index], value = jax_loops.descend(partial(loss, phase, others, key), state[index], x, y)
        return state, value

    drawn = {part.name: initial(part) for part in graph.parts}
    state = [jax_loops.start(*({n: drawn[n][kind] for n in phase.update} for kind in (0, 1))) for phase in graph.phases]
    return jax_loops.trainer(update, state, tuple(np.ascontiguousarray(np.moveaxis(a, 1, -1)) for a in (x, y)), task)
