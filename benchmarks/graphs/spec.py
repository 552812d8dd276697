"""Chains joined by losses. A loss is written once, over the few operations that each framework supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from benchmarks.chains.spec import Chain
from benchmarks.task import Array

Value = Any
"""A batch, as a framework's tensor."""
Parts = Mapping[str, Callable[[Value], Value]]


class Ops(NamedTuple):
    exp: Callable[[Value], Value]
    softplus: Callable[[Value], Value]
    mean: Callable[[Value], Value]  # of everything
    concat: Callable[[Value, Value], Value]  # along the channels
    normal: Callable[[int], Value]  # that many new random numbers for each sample


class Phase(NamedTuple):
    """One Adam step: `loss(ops, parts, x, y)` moves the parts named in `update`."""

    loss: Callable[[Ops, Parts, Value, Value], Value]
    update: tuple[str, ...]


@dataclass(frozen=True)
class Graph:
    """The first part takes the data. Only training is timed, and a step is each phase in turn."""

    name: str
    batch: int
    parts: tuple[Chain, ...]
    phases: tuple[Phase, ...]
    step_flops: int
    builders = "benchmarks.graphs"
    has_images = True

    def flops(self, training: bool) -> int:
        return self.step_flops

    def values(self) -> int:
        return len(self.phases) * sum(part.values() for part in self.parts)

    def depth(self) -> int:
        return len(self.phases) * sum(part.depth() for part in self.parts)

    def data(self, samples: int) -> tuple[Array, Array]:
        x, y = np.random.default_rng(0).random((2, samples, *self.parts[0].input_shape), np.float32)
        return x, y

    def __str__(self) -> str:
        return "; ".join(f"{part.name}: {', '.join(map(str, part.layers))}" for part in self.parts)
