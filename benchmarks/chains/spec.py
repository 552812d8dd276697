"""A chain of layers as plain data, with its shapes and operation counts. Shapes leave out the batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from benchmarks.task import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Conv:
    """1-D or 2-D, as its input is."""

    channels: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    same: bool = True
    transposed: bool = False

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def size(self, n: int) -> int:
        if self.transposed:
            return n * self.stride if self.same else (n - 1) * self.stride + self.extent
        return math.ceil(n / self.stride) if self.same else (n - self.extent) // self.stride + 1

    def margins(self, n: int) -> tuple[int, int]:
        """The cells padded (if transposed: cut) before and after an axis; negative for unused (extra) cells.

        An odd cell goes first, as in "same_lower". That is the same work as "same", and spares PyTorch a padded copy.
        """
        small, large = (n, self.size(n)) if self.transposed else (self.size(n), n)
        total = (small - 1) * self.stride + self.extent - large
        before = max(0, (total + 1) // 2)
        return before, total - before

    def __str__(self) -> str:
        sizes = {"s": self.stride, "d": self.dilation, "g": self.groups}
        words = ["deconv" if self.transposed else "conv", str(self.channels), f"k{self.kernel}"]
        words += [f"{letter}{size}" for letter, size in sizes.items() if size > 1]
        return " ".join(words if self.same else [*words, "valid"])


@dataclass(frozen=True)
class Sized:
    kind: Literal["dense", "avgpool", "maxpool", "upsample"]
    size: int

    def __str__(self) -> str:
        return f"{self.kind} {self.size}"


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    def __str__(self) -> str:
        return f"reshape {times(self.shape)}"


Leaf = Conv | Sized | Reshape | Literal["relu", "leaky_relu", "tanh", "sigmoid", "bn", "flatten"]


@dataclass(frozen=True)
class Residual:
    """The sum of two branches that take the same input. An empty shortcut is the identity."""

    body: tuple[Leaf, ...]
    shortcut: tuple[Leaf, ...] = ()

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.body))} + {', '.join(map(str, self.shortcut)) or 'identity'})"


Layer = Leaf | Residual


def times(shape: Shape) -> str:
    return "×".join(map(str, shape))


def output_shape(layer: Layer, shape: Shape) -> Shape:
    match layer:
        case Conv():
            return (layer.channels, *map(layer.size, shape[1:]))
        case Sized("dense", units):
            return (units,)
        case Sized(kind, size):
            return (shape[0], *(n * size if kind == "upsample" else n // size for n in shape[1:]))
        case Reshape():
            return layer.shape
        case Residual(body):
            return shapes_through(body, shape)[-1]
        case _:
            return (math.prod(shape),) if layer == "flatten" else shape


def shapes_through(layers: Sequence[Layer], shape: Shape) -> list[Shape]:
    """The input's shape, then that of each layer's output."""
    shapes = [shape]
    for layer in layers:
        shapes.append(output_shape(layer, shapes[-1]))
    return shapes


def leaves(layers: Sequence[Layer], shape: Shape) -> Iterator[tuple[Leaf, Shape]]:
    """Each layer with its input's shape. A residual block yields the layers of its body, then those of its shortcut."""
    for layer in layers:
        if isinstance(layer, Residual):
            yield from leaves(layer.body, shape)
            yield from leaves(layer.shortcut, shape)
        else:
            yield layer, shape
        shape = output_shape(layer, shape)


def weight_count(layer: Leaf, shape: Shape) -> int:
    match layer:
        case Conv():
            return shape[0] // layer.groups * layer.channels * math.prod(layer.kernel for _ in shape[1:])
        case Sized("dense", units):
            return shape[0] * units
        case _:
            return 0


@dataclass(frozen=True)
class Chain:
    name: str
    input_shape: Shape
    batch: int
    loss: Literal["mse", "cross_entropy"]
    layers: tuple[Layer, ...]
    builders = "benchmarks.chains"

    def shapes(self) -> list[Shape]:
        """The input's shape, then that of each layer's output."""
        return shapes_through(self.layers, self.input_shape)

    def with_inputs(self) -> list[tuple[Leaf, Shape]]:
        return list(leaves(self.layers, self.input_shape))

    @property
    def has_images(self) -> bool:
        return any(len(shape) == 3 for shape in self.shapes())

    def flops(self, training: bool) -> int:
        counts = []
        for layer, shape in self.with_inputs():
            if weights := weight_count(layer, shape):
                cells = shape if isinstance(layer, Conv) and layer.transposed else output_shape(layer, shape)
                counts.append(2 * weights * math.prod(cells[1:]))
        return 3 * sum(counts) - counts[0] if training else sum(counts)  # the data needs no gradient

    def values(self) -> int:
        return math.prod(self.input_shape) + sum(math.prod(output_shape(*pair)) for pair in self.with_inputs())

    def depth(self) -> int:
        return len(self.with_inputs())

    def data(self, samples: int) -> tuple[Array, Array]:
        rng, output = np.random.default_rng(0), self.shapes()[-1]
        x = rng.random((samples, *self.input_shape), np.float32)
        if self.loss == "mse":
            return x, rng.random((samples, *output), np.float32)
        return x, rng.integers(0, output[0], samples)

    def __str__(self) -> str:
        return f"{times(self.input_shape)}, batch {self.batch}, {self.loss}: {', '.join(map(str, self.layers))}"
