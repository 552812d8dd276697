"""The view of one ncnn layer that an import rule gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tinynet._util.checks import check_int
from tinynet.interop.common.imported_graph import ImportedGraph
from tinynet.interop.common.windows import Pads
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn import params as ids
from tinynet.interop.ncnn.parser import BinReader
from tinynet.ir.tensor import Array, Shape, Tensor, constant
from tinynet.ops.movement import reshape

T = TypeVar("T")
_INT32_MIN = -(2**31)


@dataclass
class LayerReader:
    """Gives a rule the inputs, parameters and weights of one layer.

    Reading a parameter removes it from the line. The importer refuses a layer that has a nonzero parameter left,
    since that might change the result. The defaults that rules pass are ncnn's own.
    """

    line: ncnn.LayerLine
    inputs: list[Tensor]
    graph: ImportedGraph
    bin_file: BinReader

    @property
    def x(self) -> Tensor:
        """The layer's only input."""
        if len(self.inputs) != 1:
            raise ValueError(f"it is supported with one input, not {len(self.inputs)}")
        return self.inputs[0]

    def read_int(self, param_id: int, default: int = 0) -> int:
        return check_int(self.line.params.pop(param_id, default), f"setting {param_id}", _INT32_MIN)

    def read_float(self, param_id: int, default: float = 0.0) -> float:
        return float(self.line.params.pop(param_id, default))

    def read_list(self, param_id: int) -> list[Any]:
        value = self.line.params.pop(param_id, [])
        values = value if isinstance(value, list) else [value]
        self.graph.charge(edges=len(values))
        return values

    def read_choice(self, param_id: int, choices: Mapping[int, T], what: str) -> T:
        """Read a code and return its entry in `choices`. `what` names the parameter in the error."""
        code = self.read_int(param_id)
        if code not in choices:
            raise ValueError(f"{what} {code} is not supported")
        return choices[code]

    def read_per_axis(self, axis_ids: ids.AxisIds, default: int) -> Shape:
        """Read a value for each spatial axis, of which the width is the last and the default of the others."""
        width = self.read_int(axis_ids.width, default)
        others = axis_ids[1 : ncnn.spatial_rank(self.line.kind)]
        return (*(self.read_int(param_id, width) for param_id in reversed(others)), width)

    def read_pads(self, begin_ids: ids.AxisIds, end_ids: ids.AxisIds) -> Pads:
        """Read a (begin, end) pair for each spatial axis. Each end defaults to its beginning."""
        begins = self.read_per_axis(begin_ids, 0)
        used_ids = reversed(end_ids[: len(begins)])
        return tuple((begin, self.read_int(end_id, begin)) for begin, end_id in zip(begins, used_ids, strict=True))

    def read_shape(self, unset: int) -> list[int]:
        """Read a shape, leaving out the axes whose size is missing or equal to `unset`."""
        sizes = [self.read_int(param_id, unset) for param_id in ids.SIZE_IDS[4]]
        return [size for size in sizes if size != unset]

    def read_vector(self, count: int) -> Tensor:
        """Read the next untagged vector of the .bin file as a constant."""
        return self.graph.constant(self.bin_file.read_untagged(count))

    def read_weights(self, count: int) -> Array:
        """Read the next tagged array of the .bin file, which must hold floats."""
        weights = self.bin_file.read_tagged(count)
        if weights.dtype == np.int8:
            raise ValueError("it is not supported with int8 weights")
        return weights.astype(np.float32)

    def filled_vector(self, count: int, value: float) -> Tensor:
        """Make a constant in place of a vector that the file leaves out."""
        return self.graph.constant(np.broadcast_to(value, count))

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """Reshape `x` so that a constant stays a constant, and can become a layer's weights."""
        return self.graph.constant(x.attrs["value"].reshape(shape)) if x.op is constant else reshape(x, shape=shape)


LayerRule: TypeAlias = Callable[[LayerReader], Tensor | Sequence[Tensor]]
