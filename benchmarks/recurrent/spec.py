"""The recurrent workloads."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from benchmarks.task import Array


@dataclass(frozen=True)
class Recurrent:
    """One recurrent layer and a linear classifier. Only training is timed.

    With `tokens`, the input is embedded and every step has a class. Otherwise the last state gives one class.
    """

    name: str
    batch: int
    cell: Literal["GRU", "LSTM"]
    features: int
    length: int
    units: int
    classes: int
    tokens: int = 0
    builders = "benchmarks.recurrent"
    has_images = False

    @property
    def gate_rows(self) -> int:
        return self.units * (3 if self.cell == "GRU" else 4)

    @property
    def classified_steps(self) -> int:
        return self.length if self.tokens else 1

    def flops(self, training: bool) -> int:
        recurrence = self.length * self.gate_rows * (self.features + self.units)
        return (6 if training else 2) * (recurrence + self.classified_steps * self.units * self.classes)

    def values(self) -> int:
        return self.length * (self.features + self.gate_rows + self.units) + self.classified_steps * self.classes

    def depth(self) -> int:
        return 3

    def data(self, samples: int) -> tuple[Array, Array]:
        rng = np.random.default_rng(0)
        if self.tokens:
            shape = samples, self.length
            return rng.integers(0, self.tokens, shape), rng.integers(0, self.classes, shape)
        return rng.random((samples, self.features, self.length), np.float32), rng.integers(0, self.classes, samples)


CHAR_GRU = Recurrent("char-gru", 32, "GRU", features=32, length=64, units=128, classes=65, tokens=65)
SENSOR_LSTM = Recurrent("sensor-lstm", 64, "LSTM", features=9, length=128, units=32, classes=6)
