"""One ONNX node as its rule sees it. A value is a `Tensor`, or a `Known` array that is worked out while loading."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinynet.interop.onnx.parser import OnnxFile
from tinynet.ir.tensor import Array, Shape, Tensor

BATCH, SIZE = 1, 2
MAX_LIST = 1024  # of axes, sizes or pads


class Known(NamedTuple):
    value: Array
    marks: Array  # for each number, whether it came from the batch size (BATCH) or from a spatial size (SIZE)
    steps: tuple[Array, Array] | None = None  # int8 values and their scales, if this is their product


def known(value: Any, marks: Any = 0) -> Known:
    value = np.asarray(value)
    if not value.size and math.prod(filter(None, value.shape)) > MAX_LIST:  # NumPy would loop over those axes
        raise ValueError(f"an empty tensor has the absurd shape {value.shape}")
    return Known(value, np.broadcast_to(np.asarray(marks, np.uint8), value.shape))


Value: TypeAlias = Tensor | Known
Rule: TypeAlias = Callable[["Node"], Value | list[Value]]
RULES: dict[str, Rule] = {}


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


@dataclass
class Context:
    """What one node leaves for later ones."""

    file: OnnxFile
    lead: int  # 1 if the first axis of a value is the batch; 0 if a whole value is one sample
    batch: int | None = None  # if the file fixes it; else 1 stands in
    whole: set[Tensor] = field(default_factory=set)  # integers and booleans, which are held as float32
    passing: dict[Tensor, Shape] = field(default_factory=dict)  # the file's shape, where that is not (batch, *sample)
    rounded: dict[Tensor, tuple[Tensor, float]] = field(default_factory=dict)  # int8 steps: of what, and their scale
    restored: dict[Tensor, tuple[Tensor, float]] = field(default_factory=dict)  # the same, times that scale again
    same: dict[Tensor, tuple[Tensor, str, Any, float]] = field(default_factory=dict)  # source, mode, widths and fill


class Node:
    def __init__(self, context: Context, proto: Any, inputs: list[Value | None]) -> None:
        self.context, self.proto, self.inputs = context, proto, inputs
        self.kind: str = proto.op_type
        self.draft, self.opset = context.file.draft, context.file.opset
        self.attributes = {a.name: context.file.onnx.helper.get_attribute_value(a) for a in proto.attribute}
        for name, value in self.attributes.items():
            if isinstance(value, list) and len(value) > MAX_LIST and self.kind != "Constant":
                raise ValueError(f"its attribute {name!r} has more than the limit of {MAX_LIST:,} values")
        self.constant = not any(isinstance(value, Tensor) for value in inputs)
        self.lead = 0 if self.constant else context.lead

    def setting(self, name: str, default: Any = None) -> Any:
        """An attribute. Those that no rule asks for are refused, as they might change the result."""
        value = self.attributes.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        for name in names:
            self.setting(name)

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def value(self, position: int = 0) -> Value:
        if not self.has(position):
            raise ValueError(f"its input {position} is missing")
        return self.inputs[position]  # type: ignore[return-value]

    def known(self, position: int) -> Known:
        if isinstance(value := self.value(position), Tensor):
            raise ValueError(f"its input {position} must be a constant, but depends on the model's inputs")
        return value

    def settled(self, value: Known) -> Array:
        """A constant that goes into the model as it is."""
        marks = int(np.bitwise_or.reduce(value.marks, None))
        if marks & BATCH and self.context.batch is None:
            raise self.off_batch()
        self.draft.one_size |= bool(marks & SIZE)
        return value.value

    def array(self, position: int, default: Any = None) -> Array:
        if default is not None and not self.has(position):
            return np.asarray(default)
        self.draft.charge(self.known(position).value.size)
        return self.settled(self.known(position))

    def numbers(self, position: int, name: str = "", default: Any = None) -> Any:
        """A short list from an input or, in older opsets, from an attribute."""
        if not self.has(position):
            return self.setting(name, default)
        if (array := self.array(position)).size > MAX_LIST:
            raise ValueError(f"its input {position} has more than the limit of {MAX_LIST:,} values")
        return array.ravel().tolist()

    def shape(self, position: int = 0) -> Shape:
        """As ONNX has it, with the batch axis."""
        x = self.value(position)
        if isinstance(x, Known):
            return x.value.shape
        batch = (self.context.batch or 1) if x.batched else 1
        return self.context.passing.get(x, (batch,) * self.context.lead + x.shape)

    def tensor(self, position: int = 0, rank: int | None = None) -> Tensor:
        """An input as one sample. A constant is taken to broadcast against a value of `rank` axes."""
        x = self.value(position)
        if isinstance(x, Tensor):
            self.draft.one_size |= x in self.context.same
            return x
        array = self.settled(x)
        if self.lead and array.ndim and array.ndim == (rank or array.ndim):
            self.draft.charge(array.size)
            if not np.array_equal(array, np.broadcast_to(array[0], array.shape), equal_nan=True) or (
                len(array) not in (1, self.context.batch)
            ):
                raise self.off_batch()
            array = array[0]
        return self.draft.constant(array)

    def operands(self) -> list[Tensor]:
        """The inputs of a node that broadcasts them."""
        ranks = [len(self.shape(position)) for position in range(len(self.inputs))]
        tensors = [self.tensor(position, max(ranks)) for position in range(len(ranks))]
        shifted = any(x.batched and rank < max(ranks) for x, rank in zip(tensors, ranks, strict=True))
        if shifted and self.lead and self.context.batch != 1:
            raise self.off_batch()
        return tensors

    def channels_first(self) -> Tensor:
        """The input of a node that is defined on (batch, channels, ...)."""
        if not self.lead:
            raise ValueError("it needs an input that has a batch axis and is no constant")
        return self.tensor()

    def whole_axis(self, axis: int, rank: int | None = None) -> int:
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise ValueError(f"a value of {rank} axes has no axis {axis}")
        return axis % rank

    def axis(self, axis: int) -> int:
        """One of ONNX's axes as an axis of the sample."""
        if self.whole_axis(axis) < self.lead:
            raise self.off_batch()
        return self.whole_axis(axis) - self.lead

    def off_batch(self) -> ValueError:
        return ValueError("it works along the batch axis; if the model has no batch axis, pass batch_axis=False")

    def moved(self, function: Callable[..., Array], *parts: Known) -> Known:
        """Constants, rearranged together with their marks."""
        parts = parts or (self.known(0),)
        self.draft.charge(sum(part.value.size for part in parts))
        return known(function(*(part.value for part in parts)), function(*(part.marks for part in parts)))
