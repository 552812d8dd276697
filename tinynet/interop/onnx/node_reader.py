"""The view of one ONNX node that an import rule gets, and the registry of those rules.

A value is either a `Tensor`, which depends on the model's inputs, or a `KnownArray`, which is folded while loading.
ONNX's values include the batch axis, and tinynet's tensors describe one sample.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinynet.interop.onnx.parser import OnnxFile
from tinynet.ir.tensor import Array, Shape, Tensor

FROM_BATCH_SIZE, FROM_SPATIAL_SIZE = 1, 2  # the bits of `KnownArray.origins`
MAX_LIST = 1024  # of axes, sizes or pads


class KnownArray(NamedTuple):
    """An array that is known while loading.

    Graphs compute with the results of Shape, so `origins` tracks which elements would differ at another input
    size.
    """

    value: Array
    origins: Array  # for each element, the FROM_ bits of the sizes that it was computed from


def make_constant(value: Any, origins: Any = 0) -> KnownArray:
    """Wrap an array, with `origins` broadcast to its shape."""
    value = np.asarray(value)
    if not value.size and math.prod(filter(None, value.shape)) > MAX_LIST:  # NumPy would loop over those axes
        raise ValueError(f"an empty tensor has the absurd shape {value.shape}")
    return KnownArray(value, np.broadcast_to(np.asarray(origins, np.uint8), value.shape))


Value: TypeAlias = Tensor | KnownArray
NodeRule: TypeAlias = Callable[["NodeReader"], Value | list[Value]]
RULES: dict[str, NodeRule] = {}


def rule(*kinds: str) -> Callable[[NodeRule], NodeRule]:
    """Register a function as the import rule of these operators."""

    def register(function: NodeRule) -> NodeRule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


@dataclass
class ImportContext:
    """What the rules record about tensors for the rules of later nodes."""

    file: OnnxFile
    batch_axes: int  # 1 if the first axis of a value is the batch, and 0 if a whole value is one sample
    batch_size: int | None = None  # if the file fixes it; otherwise shapes are computed for a batch of 1
    # Tensors that hold integers or booleans in the file, and float32 here.
    integers: set[Tensor] = field(default_factory=set)
    # The shape in the file of each tensor for which that is not (batch, *sample).
    irregular_shapes: dict[Tensor, Shape] = field(default_factory=dict)
    # For each Pad that tinynet wrote for a "same" mode: its input, the mode, its widths and its fill value.
    same_padded: dict[Tensor, tuple[Tensor, str, Any, float]] = field(default_factory=dict)


class NodeReader:
    """Gives a rule the inputs and attributes of one node. A node with only constant inputs has no batch axis."""

    def __init__(self, context: ImportContext, proto: Any, inputs: list[Value | None]) -> None:
        self.context, self.proto, self.inputs = context, proto, inputs
        self.kind: str = proto.op_type
        self.graph, self.opset = context.file.graph, context.file.opset
        self.attributes = {a.name: context.file.onnx.helper.get_attribute_value(a) for a in proto.attribute}
        for name, value in self.attributes.items():
            if isinstance(value, list) and len(value) > MAX_LIST and self.kind != "Constant":
                raise ValueError(f"its attribute {name!r} has more than the limit of {MAX_LIST:,} values")
        self.all_constant = not any(isinstance(value, Tensor) for value in inputs)
        self.batch_axes = 0 if self.all_constant else context.batch_axes

    def attribute(self, name: str, default: Any = None) -> Any:
        """Read and remove an attribute. Any that no rule reads is refused, as it might change the result."""
        value = self.attributes.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        """Accept attributes that do not affect inference."""
        for name in names:
            self.attribute(name)

    def has(self, position: int) -> bool:
        """Tell whether an optional input is present."""
        return position < len(self.inputs) and self.inputs[position] is not None

    def value(self, position: int = 0) -> Value:
        if not self.has(position):
            raise ValueError(f"its input {position} is missing")
        return self.inputs[position]  # type: ignore[return-value]

    def constant_input(self, position: int) -> KnownArray:
        if isinstance(value := self.value(position), Tensor):
            raise ValueError(f"its input {position} must be a constant, but depends on the model's inputs")
        return value

    def embed(self, value: KnownArray) -> Array:
        """Unwrap a constant for use in the model. If it came from a spatial size, that fixes the model's size."""
        origins = int(np.bitwise_or.reduce(value.origins, None))
        if origins & FROM_BATCH_SIZE and self.context.batch_size is None:
            raise self.batch_axis_error()
        self.graph.fixed_size |= bool(origins & FROM_SPATIAL_SIZE)
        return value.value

    def array(self, position: int, default: Any = None) -> Array:
        """Read a constant input, or return `default` if it is absent."""
        if default is not None and not self.has(position):
            return np.asarray(default)
        self.graph.charge(self.constant_input(position).value.size)
        return self.embed(self.constant_input(position))

    def numbers(self, position: int, name: str = "", default: Any = None) -> Any:
        """Read a short list from an input or, as in older opsets, from the attribute `name`."""
        if not self.has(position):
            return self.attribute(name, default)
        if (array := self.array(position)).size > MAX_LIST:
            raise ValueError(f"its input {position} has more than the limit of {MAX_LIST:,} values")
        return array.ravel().tolist()

    def shape(self, position: int = 0) -> Shape:
        """Return an input's shape as ONNX has it, with the batch axis."""
        x = self.value(position)
        if isinstance(x, KnownArray):
            return x.value.shape
        batch = (self.context.batch_size or 1) if x.batched else 1
        return self.context.irregular_shapes.get(x, (batch,) * self.context.batch_axes + x.shape)

    def tensor(self, position: int = 0, rank: int | None = None) -> Tensor:
        """Return an input as a tensor of one sample. A constant is taken to broadcast against `rank` axes."""
        x = self.value(position)
        if isinstance(x, Tensor):
            self.graph.fixed_size |= x in self.context.same_padded
            return x
        array = self.embed(x)
        if self.batch_axes and array.ndim and array.ndim == (rank or array.ndim):
            self.graph.charge(array.size)
            if not np.array_equal(array, np.broadcast_to(array[0], array.shape), equal_nan=True) or (
                len(array) not in (1, self.context.batch_size)
            ):
                raise self.batch_axis_error()
            array = array[0]
        return self.graph.constant(array)

    def operands(self) -> list[Tensor]:
        """Return the inputs of an operator that broadcasts them against each other."""
        ranks = [len(self.shape(position)) for position in range(len(self.inputs))]
        tensors = [self.tensor(position, max(ranks)) for position in range(len(ranks))]
        shifted = any(x.batched and rank < max(ranks) for x, rank in zip(tensors, ranks, strict=True))
        if shifted and self.batch_axes and self.context.batch_size != 1:
            raise self.batch_axis_error()
        return tensors

    def channels_first(self) -> Tensor:
        """Return the input of an operator that is defined on (batch, channels, ...)."""
        if not self.batch_axes:
            raise ValueError("it needs an input that has a batch axis and is no constant")
        return self.tensor()

    def onnx_axis(self, axis: int, rank: int | None = None) -> int:
        """Check an axis and make it non-negative. It still counts the batch axis."""
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise ValueError(f"a value of {rank} axes has no axis {axis}")
        return axis % rank

    def sample_axis(self, axis: int) -> int:
        """Turn one of ONNX's axes into an axis of the sample."""
        if self.onnx_axis(axis) < self.batch_axes:
            raise self.batch_axis_error()
        return self.onnx_axis(axis) - self.batch_axes

    def batch_axis_error(self) -> ValueError:
        return ValueError("it works along the batch axis; if the model has no batch axis, pass batch_axis=False")

    def rearrange(self, function: Callable[..., Array], *parts: KnownArray) -> KnownArray:
        """Apply a function that only moves elements to constants, and to their origins alike."""
        parts = parts or (self.constant_input(0),)
        self.graph.charge(sum(part.value.size for part in parts))
        return make_constant(function(*(part.value for part in parts)), function(*(part.origins for part in parts)))
