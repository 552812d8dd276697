"""Transformers in PyTorch, with its fused attention and without the overhead of `nn.MultiheadAttention`."""

from torch import Tensor, nn

from benchmarks import torch_loops
from benchmarks.task import Array, Run, Task
from benchmarks.transformer.spec import Transformer


class _Block(nn.Module):  # type: ignore[misc]  # mypy does not follow torch
    def __init__(self, spec: Transformer) -> None:
        super().__init__()
        features, self.heads = spec.features, spec.heads
        self.project = nn.Sequential(nn.LayerNorm(features), nn.Linear(features, 3 * features))
        self.merge = nn.Linear(features, features)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(features), nn.Linear(features, spec.hidden), nn.GELU(), nn.Linear(spec.hidden, features)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        y: Tensor = x + self.feed_forward(x)
        return y


def build(spec: Transformer, task: Task, x: Array, y: Array) -> Run:
    tokens, positions = nn.Embedding(spec.tokens, spec.features), nn.Embedding(spec.length, spec.features)
    body = nn.Sequential(*(_Block(spec) for _ in range(spec.blocks)), nn.Linear(spec.features, spec.tokens))
    net = torch_loops.placed(nn.ModuleList([tokens, positions, body]), task)
    inputs, targets = torch_loops.gatherer(x, task), torch_loops.gatherer(y, task)

    def loss(batch: Tensor) -> Tensor:
        logits = body(tokens(inputs(batch)) + positions.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets(batch).flatten())

    return torch_loops.trainer([(loss, net)], task)
