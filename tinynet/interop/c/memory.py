"""Where the generated code keeps tensors: buffers, strided views of them, and constant arrays."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinynet.interop.c.syntax import Index, affine, array_definition, comment, grouped, literal
from tinynet.ir.tensor import Array, Shape
from tinynet.ops.movement import View


@dataclass(eq=False)
class Buffer:
    """An array. It has a `name` if it is a constant or the caller's, and otherwise lies in the workspace."""

    dtype: str
    size: int
    name: str | None = None
    values: Array | None = None  # of a constant

    @property
    def nbytes(self) -> int:
        """The size in bytes."""
        return self.size * np.dtype(self.dtype).itemsize


def channels_last(rank: int) -> Shape:
    """The order of axes in memory, from the outermost, in which the channels of a cell are adjacent."""
    return (*range(1, rank), 0)[:rank]


def packed_strides(shape: Shape, order: Sequence[int]) -> Shape:
    """The strides of an array without gaps whose axes lie in `order`, from the outermost."""
    strides = {axis: math.prod(shape[inner] for inner in order[place + 1 :]) for place, axis in enumerate(order)}
    return tuple(strides[axis] for axis in range(len(shape)))


def flat_position(index: Index, shape: Shape) -> str:
    """The number of the element at `index`, in C order."""
    return affine(zip(index, packed_strides(shape, range(len(shape))), strict=True))


@dataclass(frozen=True)
class Operand:
    """A tensor in memory. If the buffer holds bytes, the tensor is byte − zero: as an integer, or times a `scale`."""

    buffer: Buffer
    shape: Shape
    view: View
    scale: float | None = None
    zero: float = 0.0
    displacement: str = "0"  # added to each position at run time

    @classmethod
    def packed(cls, buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> "Operand":
        """A whole buffer, with its axes in `order`, or else in C order."""
        return cls(buffer, shape, View(0, packed_strides(shape, order or range(len(shape)))))

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory to the innermost. Those of size 1 come first."""
        strides = self.view.strides
        return tuple(sorted(range(len(self.shape)), key=lambda axis: (self.shape[axis] > 1, -abs(strides[axis]))))

    def strides_in(self, rank: int) -> Shape:
        """The strides when broadcast to `rank` axes: zero along each axis that it lacks or that has size 1."""
        own = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.view.strides, strict=True)]
        return (0,) * (rank - len(own)) + tuple(own)

    def position(self, index: Index) -> str:
        """The place in the buffer of the element at `index`, which broadcasts."""
        terms = zip(index, self.strides_in(len(index)), strict=True)
        return affine([*terms, (self.displacement, 1)], self.view.offset)

    def at(self, axis: int, position: str) -> "Operand":
        """The slice at a position along an axis. Only `Storage.copy` takes the result."""
        shape, strides = (tuple(items[:axis] + items[axis + 1 :]) for items in (self.shape, self.view.strides))
        displacement = affine([(position, self.view.strides[axis])])
        return replace(self, shape=shape, view=View(self.view.offset, strides), displacement=displacement)

    def decoded(self, element: str) -> str:
        """The value that an element of the buffer stands for, as an expression that needs no parentheses."""
        if self.scale is None:
            return grouped(affine([(element, 1)], -int(self.zero))) if self.zero else element
        steps = f"((float){element} - {literal(self.zero)})" if self.zero else f"(float){element}"
        return steps if self.scale == 1 else f"({steps} * {literal(self.scale)})"

    def reshaped(self, shape: Shape) -> "Operand | None":
        """The same memory in another shape, or None if that needs a copy."""
        strides = [stride for stride, size in zip(self.view.strides, self.shape, strict=True) if size > 1]
        sizes = tuple(size for size in self.shape if size > 1)
        if sizes != tuple(size for size in shape if size > 1):
            if tuple(strides) != packed_strides(sizes, range(len(sizes))):
                return None
            return replace(self, shape=shape, view=View(self.view.offset, packed_strides(shape, range(len(shape)))))
        remaining = iter(strides)
        new_strides = tuple(next(remaining) if size > 1 else 0 for size in shape)
        return replace(self, shape=shape, view=View(self.view.offset, new_strides))


class Constants:
    """The constant arrays of a source file. Equal ones are stored once."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, bytes], Buffer] = {}
        self._descriptions: dict[Buffer, str] = {}

    def add(self, values: Array, description: str) -> Buffer:
        """The buffer that holds `values` in C order."""
        key = values.dtype.name, values.tobytes()
        if key not in self._buffers:
            buffer = Buffer(values.dtype.name, values.size, f"$constant_{len(self._buffers)}", values)
            self._buffers[key], self._descriptions[buffer] = buffer, description
        return self._buffers[key]

    def operand(self, values: Array, order: Sequence[int], description: str) -> Operand:
        """`values` with their axes in `order`. An axis along which they repeat, as pooling's do, is stored once."""
        distinct = values
        for axis in range(values.ndim):
            first = distinct.take([0], axis)
            if np.broadcast_to(first, distinct.shape).tobytes() == distinct.tobytes():
                distinct = first
        stored = Operand.packed(self.add(distinct.transpose(order), description), distinct.shape, order)
        return Operand(stored.buffer, values.shape, View(0, stored.strides_in(values.ndim)))

    def used_by(self, code: str) -> list[Buffer]:
        """The buffers that C text names. Others have become literals."""
        names = set(re.findall(r"\$\w+", code))
        return [buffer for buffer in self._buffers.values() if buffer.name in names]

    def definition(self, buffer: Buffer) -> str:
        """The C text that defines one of the buffers."""
        assert buffer.name is not None
        assert buffer.values is not None
        return f"{comment(self._descriptions[buffer])}\n{array_definition(buffer.name, buffer.values, aligned=True)}"
