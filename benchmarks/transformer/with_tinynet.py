"""Transformers in tinynet, through `fit`."""

import tinynet as tn
from benchmarks.task import LEARNING_RATE, Array, Run, Task
from benchmarks.transformer.spec import Transformer


def build(spec: Transformer, task: Task, x: Array, y: Array) -> Run:
    blocks = [tn.TransformerBlock(spec.heads, spec.hidden, causal=True) for _ in range(spec.blocks)]
    layers = [tn.Embedding(spec.tokens, spec.features), tn.PositionEmbedding(), *blocks, tn.Conv1D(spec.tokens, 1)]
    precision = "mixed" if task.mixed else "float32"
    net, adam = (
        tn.Sequential(layers, spec.length, backend=task.backend, precision=precision, seed=0),
        tn.Adam(LEARNING_RATE),
    )
    return lambda epochs: net.fit(
        x, y, loss="cross_entropy", optimizer=adam, epochs=epochs, batch_size=task.batch, progress=False
    )
