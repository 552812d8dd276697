"""Recurrent networks in tinynet, through `fit`."""

import tinynet as tn
from benchmarks.recurrent.spec import Recurrent
from benchmarks.task import LEARNING_RATE, Array, Run, Task


def build(spec: Recurrent, task: Task, x: Array, y: Array) -> Run:
    cell = getattr(tn, spec.cell)(spec.units, sequences=bool(spec.tokens))
    layers: list[tn.Layer] = [cell, tn.Dense(spec.classes)]
    if spec.tokens:
        layers = [tn.Embedding(spec.tokens, spec.features), cell, tn.Conv1D(spec.classes, 1)]
    precision = "mixed" if task.mixed else "float32"
    net = tn.Sequential(layers, x.shape[1:], backend=task.backend, precision=precision, seed=0)
    adam = tn.Adam(LEARNING_RATE)
    return lambda epochs: net.fit(
        x, y, loss="cross_entropy", optimizer=adam, epochs=epochs, batch_size=task.batch, progress=False
    )
