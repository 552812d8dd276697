"""The syntax of ncnn's .param and .bin files, and the layer types and codes that stand for exactly one op."""

import itertools
import os
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from tinynet._util.paths import PathLike
from tinynet.interop.ncnn.params import BinaryType, ResizeType, UnaryType
from tinynet.ir.tensor import Op, Shape
from tinynet.ops import activations as act
from tinynet.ops import pointwise as pw

Params: TypeAlias = dict[int, Any]  # a layer's parameters by id: numbers, or lists of numbers

MAGIC = 7767517  # the first line of a .param file
ARRAY_ID_BASE = -23300  # A parameter that holds an array is written with this number minus its id.
OPEN_END = 2**31 - 1  # the end of a crop that runs to the end of its axis

# In a .bin file, a 32-bit tag gives the type of a layer's main weights. Other vectors are untagged float32.
TAG_FLOAT32 = 0
TAG_FLOAT32_RAW = 0x0002C056
TAG_FLOAT16 = 0x01306B47
TAG_INT8 = 0x000D4B38
ALIGNMENT = 4  # Each array in a .bin file is padded to a multiple of this many bytes.

BINARY_CODES: dict[Op[...], int] = {
    pw.add: BinaryType.ADD,
    pw.subtract: BinaryType.SUB,
    pw.multiply: BinaryType.MUL,
    pw.divide: BinaryType.DIV,
    pw.maximum: BinaryType.MAX,
    pw.minimum: BinaryType.MIN,
}
# The codes that compute op(b, a) from the inputs a and b.
SWAPPED_BINARY_CODES: dict[Op[...], int] = BINARY_CODES | {pw.subtract: BinaryType.RSUB, pw.divide: BinaryType.RDIV}
UNARY_CODES: dict[Op[...], int] = {
    pw.abs_: UnaryType.ABS,
    pw.floor: UnaryType.FLOOR,
    pw.sqrt: UnaryType.SQRT,
    pw.exp: UnaryType.EXP,
    pw.log: UnaryType.LOG,
    pw.sin: UnaryType.SIN,
    pw.cos: UnaryType.COS,
}
PARAMETERLESS_LAYERS: dict[Op[...], str] = {pw.sigmoid: "Sigmoid", pw.tanh: "TanH", act.mish: "Mish", act.silu: "Swish"}
RESIZE_MODES: dict[int, str] = {
    ResizeType.NEAREST: "nearest",
    ResizeType.BILINEAR: "linear",
    ResizeType.BICUBIC: "cubic",
}
CUBIC_COEFFICIENT = -0.75
HARD_SWISH_ALPHA, HARD_SWISH_BETA = 1 / 6, 0.5  # x·clip(alpha·x + beta, 0, 1) is the usual hard swish with these.


class RecurrentLayer(NamedTuple):
    """The layer type of a cell of `ops.recurrent.CELLS`."""

    kind: str
    gate_order: list[int]  # for each of ncnn's gates, its position in PyTorch's order


RECURRENT_LAYERS = {
    "tanh": RecurrentLayer("RNN", [0]),
    "gru": RecurrentLayer("GRU", [0, 1, 2]),
    "lstm": RecurrentLayer("LSTM", [0, 1, 3, 2]),
}


def spatial_rank(kind: str) -> int:
    """The number of spatial axes of a type of convolution or pooling."""
    return {"1D": 1, "3D": 3}.get(kind[-2:], 2)


def with_rank(kind: str, rank: int) -> str:
    """The type of a convolution or pooling for so many spatial axes."""
    return kind if rank == 2 else f"{kind}{rank}D"


@dataclass
class LayerLine:
    """One layer of a .param file. `inputs` and `outputs` name blobs, which are ncnn's tensors of one sample."""

    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    params: Params = field(default_factory=dict)

    def __str__(self) -> str:
        counts = f"{len(self.inputs)} {len(self.outputs)}"
        params = itertools.starmap(_format_param, self.params.items())
        return " ".join([f"{self.kind:24} {self.name:24}", counts, *self.inputs, *self.outputs, *params])


def _format_param(param_id: int, value: Any) -> str:
    if isinstance(value, list):
        return f"{ARRAY_ID_BASE - param_id}={','.join(map(_format_number, [len(value), *value]))}"
    return f"{param_id}={_format_number(value)}"


def _format_number(number: float) -> str:
    return f"{number:.8e}" if isinstance(number, float) else str(int(number))


def permute_orders(rank: int) -> list[Shape]:
    """Return the permutations of the axes, indexed by Permute's order type."""
    return list(itertools.permutations(range(rank)))


def file_names(stem: PathLike) -> tuple[str, str]:
    """Return the paths of the .param and the .bin file. `stem` may already end in .param."""
    stem = os.fspath(stem).removesuffix(".param")
    return f"{stem}.param", f"{stem}.bin"
