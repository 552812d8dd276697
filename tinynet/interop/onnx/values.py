"""The values of an ONNX graph while it is read: arrays that are known already, and tensors that the model computes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinynet.interop.onnx.symbolic import Size, value_of
from tinynet.ir.tensor import Array, Tensor

MAX_LIST = 1024  # of axes, sizes or pads, and so of the numbers in an array that may be symbolic


class KnownArray(NamedTuple):
    """An array that is known while loading. Those that come from Shape hold symbolic sizes too."""

    value: Array  # at the sizes that the model is loaded for
    symbols: Array | None = None  # the same numbers as Python objects, if any of them is a `Size`

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype

    @property
    def objects(self) -> Array:
        """The numbers as Python objects, whether or not any is symbolic."""
        if self.symbols is not None:
            return self.symbols
        return (self.value.astype(np.int8) if self.dtype.kind == "b" else self.value).astype(object)


def make_constant(value: Any) -> KnownArray:
    value = np.asarray(value)
    if not value.size and math.prod(filter(None, value.shape)) > MAX_LIST:  # NumPy would loop over those axes
        raise ValueError(f"an empty tensor has the absurd shape {value.shape}")
    return KnownArray(value)


def make_symbolic(numbers: Any, dtype: Any) -> KnownArray:
    """An array of numbers, some of which may be symbolic."""
    objects = np.asarray(numbers, object)
    value = np.array([value_of(number) for number in objects.flat]).astype(dtype).reshape(objects.shape)
    return KnownArray(value, objects if any(isinstance(number, Size) for number in objects.flat) else None)


class Layout(NamedTuple):
    """How the tensor of one sample stands for a value of the file.

    Without `axis`, the tensor is the whole value. Otherwise it lacks that axis, which holds the batch or else has size
    1. A reshape may merge the batch with other axes into one of (outer, batch, inner). The tensor then keeps that axis,
    with its own outer·inner cells.
    """

    axis: int | None = None
    has_batch: bool = False
    outer: int | None = None  # if the batch is merged

    @property
    def omitted(self) -> int | None:
        """The axis of the value that the tensor lacks."""
        return self.axis if self.outer is None else None

    def sample_axis(self, axis: int) -> int:
        """The tensor's axis for one of the value's."""
        return axis - (self.omitted is not None and axis > self.omitted)

    def at(self, axis: int | None) -> "Layout":
        return self._replace(axis=axis)

    def shifted(self, count: int, first: int = 0) -> "Layout":
        """The layout after the axes from `first` on have moved back by `count`."""
        return self.at(self.axis + count) if self.axis is not None and self.axis >= first else self


class Computed(NamedTuple):
    """A value that the model computes. Whatever its type in the file, the tensor is float32."""

    tensor: Tensor
    layout: Layout
    dtype: np.dtype[Any]

    @property
    def rank(self) -> int:
        return len(self.tensor.shape) + (self.layout.omitted is not None)

    def holding(self, tensor: Tensor) -> "Computed":
        """A value of the same layout and type."""
        return self._replace(tensor=tensor)


@dataclass(frozen=True)
class Unavailable:
    """A result that tinynet cannot compute, which matters only if something reads it."""

    reason: str


EMPTY = Unavailable("it is empty, and only Concat takes an empty tensor")

Value: TypeAlias = Computed | KnownArray
# What a name in a graph stands for. A list is one of ONNX's sequences, and None an optional input that is absent.
Entry: TypeAlias = Value | list[Any] | Unavailable | None
