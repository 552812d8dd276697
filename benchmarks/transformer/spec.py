"""The transformer workloads."""

from dataclasses import dataclass

import numpy as np

from benchmarks.task import Array

_LAYERS_PER_BLOCK = 10  # two norms, four projections, two attention products and two feed-forward layers


@dataclass(frozen=True)
class Transformer:
    """Token and position embeddings, causal pre-norm blocks, and a class for every step. Only training is timed."""

    name: str
    batch: int
    tokens: int
    length: int
    features: int
    blocks: int
    heads: int
    hidden: int
    builders = "benchmarks.transformer"
    has_images = False

    def flops(self, training: bool) -> int:
        block = self.features * (4 * self.features + 2 * self.length + 2 * self.hidden)
        return (6 if training else 2) * self.length * (self.blocks * block + self.features * self.tokens)

    def values(self) -> int:
        block = 8 * self.features + self.heads * self.length + self.hidden
        return self.length * (1 + self.features + self.blocks * block + self.tokens)

    def depth(self) -> int:
        return 3 + _LAYERS_PER_BLOCK * self.blocks

    def data(self, samples: int) -> tuple[Array, Array]:
        x, y = np.random.default_rng(0).integers(0, self.tokens, (2, samples, self.length))
        return x, y


CHAR_TRANSFORMER = Transformer("char-transformer", 32, tokens=65, length=64, features=64, blocks=2, heads=4, hidden=256)
