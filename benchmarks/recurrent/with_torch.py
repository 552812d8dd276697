"""Recurrent networks in PyTorch, on its fused layers: those of oneDNN or cuDNN, where it has them."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from benchmarks import torch_loops
from benchmarks.recurrent.spec import Recurrent
from benchmarks.task import Array, Run, Task


def build(spec: Recurrent, task: Task, x: Array, y: Array) -> Run:
    task = replace(task, options=task.options - {"compiled"})  # torch.compile leaves these layers to eager mode
    embed = nn.Embedding(spec.tokens, spec.features) if spec.tokens else nn.Identity()
    cell = getattr(nn, spec.cell)(spec.features, spec.units, batch_first=True)
    head = nn.Linear(spec.units, spec.classes)
    net = torch_loops.placed(nn.ModuleList([embed, cell, head]), task)
    inputs = torch_loops.gatherer(np.ascontiguousarray(x.swapaxes(1, -1)), task)
    targets = torch_loops.gatherer(y, task)

    def loss(batch: Tensor) -> Tensor:
        outputs, _ = cell(embed(inputs(batch)))
        logits = head(outputs[:, -spec.classified_steps :])
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets(batch).flatten())

    return torch_loops.trainer([(loss, net)], task)
