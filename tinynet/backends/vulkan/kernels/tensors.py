"""What kernels know of a plan's tensors: their dimensions, which are in memory, and in what format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.machine import Machine, PlanOptions
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Coordinates, Index, flatten, unflatten
from tinynet.ir.tensor import Shape, Tensor

CHANNEL_AXIS = 1  # of a tensor's dimensions


def dimensions(tensor: Tensor, batch: int) -> Shape:
    """The shape after a batch axis, which has size 1 if the tensor is not batched. Coordinates follow this order."""
    return (batch if tensor.batched else 1, *tensor.shape)


def value_count(tensor: Tensor, batch: int) -> int:
    return tensor.size * batch if tensor.batched else tensor.size


def reshaped(at: Coordinates, old: Shape, new: Shape) -> Coordinates:
    """The coordinates of the same element in other dimensions. Axes that both have are left as they are."""
    if old == new:
        return at
    result: list[Index] = []
    sources = [(index, size) for index, size in zip(at, old, strict=True) if size > 1]
    position = 0
    while position < len(new):
        if new[position] == 1:
            result.append(ZERO)
            position += 1
            continue
        run, stop = [sources.pop(0)], position + 1
        while (have := math.prod(size for _, size in run)) != (need := math.prod(new[position:stop])):
            if have < need:
                run.append(sources.pop(0))
            else:
                stop += 1
        indices, sizes = zip(*run, strict=True)
        result += unflatten(flatten(indices, sizes), new[position:stop])
        position = stop
    return tuple(result)


def broadcast_from(at: Coordinates, source: Tensor) -> Coordinates:
    """The coordinates in a pointwise op's input that these coordinates of its result read."""
    own = at[len(at) - len(source.shape) :]
    sample = at[0] if source.batched else ZERO
    return (sample, *[index if size > 1 else ZERO for index, size in zip(own, source.shape, strict=True)])


class Layout(NamedTuple):
    """Dimensions, and the order of their axes in memory or in a loop, outermost first."""

    dimensions: Shape
    order: Shape

    @classmethod
    def of(cls, dimensions: Shape, innermost: int | None = None) -> "Layout":
        """Row-major, apart from the one axis that is moved last."""
        return cls(dimensions, tuple(sorted(range(len(dimensions)), key=lambda axis: axis == innermost)))

    def only(self, axes: Sequence[int]) -> "Layout":
        """The same order, with every other axis collapsed to size 1."""
        return Layout(tuple(size if axis in axes else 1 for axis, size in enumerate(self.dimensions)), self.order)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.dimensions)

    @property
    def innermost(self) -> int:
        """The axis along which neighbours lie."""
        return next((axis for axis in reversed(self.order) if self.dimensions[axis] > 1), self.order[-1])

    def position(self, at: Coordinates) -> Index:
        return flatten([at[axis] for axis in self.order], [self.dimensions[axis] for axis in self.order])

    def coordinates(self, position: Index) -> Coordinates:
        """A position past the end gives a coordinate that is out of range."""
        axes = [axis for axis in self.order if self.dimensions[axis] > 1]
        found = dict(zip(axes, unflatten(position, [self.dimensions[axis] for axis in axes]), strict=True))
        return tuple([found.get(axis, ZERO) for axis in range(len(self.order))])


class Method(Enum):
    """How a linear op is computed."""

    DIRECT = "direct"  # in register tiles, straight from global memory
    GEMM = "gemm"  # as an implicit matrix product of tiles in shared memory
    ADD_ROWS = "add_rows"  # by the kernel for that op alone
    STENCIL = "stencil"  # as a formula of a few terms for each output, which fuses like a pointwise op


@dataclass
class PlanTensors:
    """The compiler's passes fill this in, one after the other; kernels only read it."""

    batch: int
    machine: Machine
    options: PlanOptions
    mixed: bool  # whether mixed precision is allowed
    channels_last: bool = False
    methods: dict[Tensor, Method] = field(default_factory=dict)
    numbers: dict[Tensor, float] = field(default_factory=dict)  # constants with one value, which need no memory
    named: set[Tensor] = field(default_factory=set)  # formulas end at these; other tensors are computed at each use
    innermost: dict[Tensor, int] = field(default_factory=dict)  # for tensors that are not stored row-major
    elements: dict[Tensor, Element] = field(default_factory=dict)  # for tensors that are not float32 or int32
    homes: dict[Tensor, Tensor] = field(default_factory=dict)  # new values, and the tensors that they overwrite
    bundled: dict[Tensor, tuple[Tensor, int]] = field(default_factory=dict)  # a shared buffer, and a first word in it

    def buffer_of(self, tensor: Tensor) -> tuple[Tensor, int]:
        """The tensor whose buffer holds this one, which is mostly itself, and the word at which it starts there."""
        return self.bundled.get(tensor) or (self.homes.get(tensor, tensor), 0)

    def layout(self, tensor: Tensor) -> Layout:
        return Layout.of(dimensions(tensor, self.batch), self.innermost.get(self.homes.get(tensor, tensor)))

    def element(self, tensor: Tensor) -> Element:
        special = self.elements.get(self.homes.get(tensor, tensor))
        return special or (Element.FLOAT32 if tensor.dtype == "float32" else Element.INT32)

    def words(self, tensor: Tensor) -> int:
        return ceil_div(value_count(tensor, self.batch), self.element(tensor).per_word)
