"""What a feature's benchmark is, and the models and data that several share."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

import tinynet as tn
from benchmarks.task import Array

Call: TypeAlias = Callable[[], object]
Setup: TypeAlias = Callable[[int], Call]  # From a scale to the call that is timed. It may write to the current folder.

CHANNELS, BLOCKS, SIDE = 32, 4, 16  # of the residual network at a scale of 1


class Job(NamedTuple):
    name: str
    size: str  # at a scale of 1; the scale multiplies its first number
    ours: Setup
    peer_name: str = ""
    peer: Setup | None = None
    command: tuple[str, ...] = ()  # what `ours` runs in another process, whose memory then counts instead


def random(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def labels(classes: int, *shape: int) -> Array:
    return np.random.default_rng(1).integers(classes, size=shape)


def residual_network(scale: int) -> tn.Graph:
    """A classifier whose depth grows with the scale."""
    image = tn.Input((3, SIDE, SIDE))
    h = tn.Conv2D(CHANNELS, 3, padding="same")(image)
    for _ in range(BLOCKS * scale):
        h = h + tn.BatchNorm(activation="relu")(tn.Conv2D(CHANNELS, 3, padding="same")(h))
    return tn.Graph(image, tn.Dense(10)(tn.GlobalAvgPool2D()(h)), seed=0)


def transformer(scale: int) -> tn.Graph:
    blocks = [tn.TransformerBlock(4, 128, causal=True) for _ in range(scale)]
    return tn.Sequential([tn.Embedding(100, 64), tn.PositionEmbedding(), *blocks, tn.Conv1D(100, 1)], 32, seed=0)
