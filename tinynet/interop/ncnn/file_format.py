"""What the ncnn exporter and importer agree on: the lines of a .param file, and the meaning of some numbers."""

import itertools
import os
from dataclasses import dataclass, field
from typing import Any

from tinynet._util.paths import PathLike
from tinynet.ir.tensor import Op, Shape
from tinynet.ops import activations as act
from tinynet.ops import pointwise as pw

MAGIC = 7767517
ARRAY = -23300  # an array's id is this minus the setting's
FLOAT32, FLOAT16, INT8 = 0, 0x01306B47, 0x000D4B38  # the tags before weights
SAME = {"same": -233, "same_lower": -234}
SIZE_IDS = {1: (0,), 2: (1, 0), 3: (2, 1, 0), 4: (2, 11, 1, 0)}  # by rank, the ids of a shape's sizes

BINARY: dict[Op[...], int] = {pw.add: 0, pw.subtract: 1, pw.multiply: 2, pw.divide: 3, pw.maximum: 4, pw.minimum: 5}
SWAPPED: dict[Op[...], int] = BINARY | {pw.subtract: 7, pw.divide: 8}
UNARY: dict[Op[...], int] = {pw.abs_: 0, pw.floor: 2, pw.sqrt: 5, pw.exp: 7, pw.log: 8}
PLAIN: dict[Op[...], str] = {pw.sigmoid: "Sigmoid", pw.tanh: "TanH", act.mish: "Mish", act.silu: "Swish"}


@dataclass
class Line:
    """One layer. Its settings go by number."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[int, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        items = [
            f"{ARRAY - key}={','.join(map(_text, [len(value), *value]))}"
            if isinstance(value, list)
            else f"{key}={_text(value)}"
            for key, value in self.settings.items()
        ]
        counts = f"{len(self.inputs)} {len(self.outputs)}"
        return " ".join([f"{self.kind:24} {self.name:24}", counts, *self.inputs, *self.outputs, *items])


def _text(number: float) -> str:
    return f"{number:.8e}" if isinstance(number, float) else str(int(number))


def orders(rank: int) -> list[Shape]:
    """The axes that each of Permute's numbers stands for."""
    return list(itertools.permutations(range(rank)))


def file_names(stem: PathLike) -> tuple[str, str]:
    stem = os.fspath(stem).removesuffix(".param")
    return f"{stem}.param", f"{stem}.bin"
