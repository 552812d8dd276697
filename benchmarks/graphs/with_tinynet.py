"""Graphs in tinynet, through `tn.Step`."""

from functools import partial

import numpy as np

import tinynet as tn
from benchmarks.chains.with_tinynet import network
from benchmarks.graphs.spec import Graph, Ops
from benchmarks.task import LEARNING_RATE, Array, Run, Task, repeated

OPS = Ops(tn.ops.exp, tn.ops.softplus, partial(tn.ops.mean, batch=True), tn.ops.concat, lambda n: tn.ops.normal((n,)))


def build(graph: Graph, task: Task, x: Array, y: Array) -> Run:
    parts = {part.name: network(part, task.backend, mixed=task.mixed) for part in graph.parts}
    rng = np.random.default_rng(0)
    steps = [
        tn.Step(partial(loss, OPS, parts), tn.Adam(LEARNING_RATE), [parts[name] for name in update])
        for loss, update in graph.phases
    ]

    def epoch() -> float:
        order = rng.permutation(len(x))
        if len(steps) == 1:
            return float(steps[0].run(x, y, batch_size=task.batch, order=order)[-1])
        for batch in order.reshape(-1, task.batch):  # phases alternate, so Python calls each
            arrays = x[batch], y[batch]
            losses = [step(*arrays) for step in steps]
        return float(losses[-1])

    return repeated(epoch)
