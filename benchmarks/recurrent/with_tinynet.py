"""Recurrent networks in tinynet, through `fit`."""

import tinynet as tn
from benchmarks.recurrent.spec import Recurrent
from benchmarks.task import LEARNING_RATE, Array, Run, Task


def network(spec: Recurrent, backend: str, mixed: bool = False) -> tn.Graph:
    cell = getattr(tn, spec.cell)(spec.units, sequences=bool(spec.tokens))
    layers: list[tn.Layer] = [cell, tn.Dense(spec.classes)]
    if spec.tokens:
        layers = [tn.Embedding(spec.tokens, spec.features), cell, tn.Conv1D(spec.classes, 1)]
    shape = (spec.length,) if spec.tokens else (spec.features, spec.length)
    return tn.Sequential(layers, shape, backend=backend, precision="mixed" if mixed else "float32", seed=0)


def build(spec: Recurrent, task: Task, x: Array, y: Array) -> Run:
    net, adam = network(spec, task.backend, task.mixed), tn.Adam(LEARNING_RATE)
    return lambda epochs: net.fit(
        x, y, loss="cross_entropy", optimizer=adam, epochs=epochs, batch_size=task.batch, progress=False
    )
