"""What both importers share: limits for untrusted files, input shapes, and the way from a graph of ops to a model."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.checks import check_shape
from tinynet._util.paths import PathLike, file_size
from tinynet.ir.tensor import Array, Shape, Tensor, as_tensor, topological
from tinynet.serialization.limits import MAX_CONSTANTS, limited_constants

MAX_BYTES = 2**31 - 1  # of one file, which is also the most that a protocol buffer holds
MAX_NODES = 10_000
MAX_STEPS = 50_000  # uses of a value by the ops that the nodes become
GUESS = 64  # for a spatial size that a file leaves open


class Int8(NamedTuple):
    """Integer weights, and the scales that go with a linear op on them."""

    steps: Array
    weight_scale: Array
    input_scale: float


@dataclass
class Draft:
    """A file's graph as ops whose weights are constants, and what the ops do not say. Notes go by weight tensor."""

    allowance: int  # values that may still be worked out
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    names: dict[Tensor, str] = field(default_factory=dict)
    int8: dict[Tensor, Int8] = field(default_factory=dict)
    momenta: dict[Tensor, float] = field(default_factory=dict)
    origins: dict[Tensor, str] = field(default_factory=dict)  # the file's name for weights, which nodes may share
    filters: set[Tensor] = field(default_factory=set)  # weights that are part of a formula, and must not be trained
    one_size: bool = False  # something was worked out from the spatial sizes, so others must be refused
    guessed: bool = False  # the file left sizes open
    steps: int = 0

    @classmethod
    def for_bytes(cls, count: int) -> "Draft":
        return cls(MAX_CONSTANTS + 4 * count)

    def charge(self, values: int, steps: int = 0) -> None:
        """Call this before the work: a few bytes of a file can ask for gigabytes."""
        self.allowance -= max(values, 0)
        self.steps += steps
        if self.allowance < 0:
            raise ValueError(
                f"its constants come to more than the limit of {MAX_CONSTANTS:,} values and 4 for each byte"
            )
        if self.steps > MAX_STEPS:
            raise ValueError(f"its graph has more than the limit of {MAX_STEPS:,} steps")

    def constant(self, array: Array) -> Tensor:
        self.charge(array.size)
        return as_tensor(array)

    def name(self, y: Tensor, name: str) -> None:
        """Name the ops that a node of the file became."""
        for made in topological([y], self.names):
            self.names[made] = name
            self.charge(0, len(made.inputs))

    def sample_shape(self, declared: Sequence[int | None] | None, given: Any, name: str) -> Shape:
        """The shape to build for, from the file's (None where it is open) and the caller's."""
        if given is not None:
            shape = check_shape(given, "input_shape")
            if declared is not None and (
                len(shape) != len(declared)
                or any(size not in (None, n) for size, n in zip(declared, shape, strict=True))
            ):
                raise ValueError(f"input_shape is {shape}, but a sample of {name!r} has {tuple(declared)}")
            return shape
        if declared is None or None in declared[:1]:
            raise ValueError(f"it does not say what shape {name!r} has; pass input_shape=")
        self.guessed |= None in declared
        return tuple(GUESS if size is None else size for size in declared)


def each_input(input_shape: Any, count: int) -> Sequence[Any]:
    """The caller's `input_shape` as one item for each input."""
    if input_shape is None:
        return [None] * count
    nested = isinstance(input_shape, Sequence) and any(isinstance(item, Sequence) for item in input_shape)
    shapes: Sequence[Any] = input_shape if nested else [input_shape]
    if len(shapes) != count:
        raise ValueError(f"it has {count} inputs, so input_shape must be a list of {count} shapes")
    return shapes


def read_file(path: PathLike, limit: int = MAX_BYTES) -> bytes:
    if not 0 <= (size := file_size(path)) <= limit:
        raise ValueError(f"{os.path.basename(path)} has {size:,} bytes, over the limit of {limit:,}")
    with open(path, "rb") as file:
        return file.read(size)


def check_supported(kinds: Sequence[str], known: Callable[[str], bool], what: str) -> None:
    if len(kinds) > MAX_NODES:
        raise ValueError(f"it has {len(kinds):,} nodes, over the limit of {MAX_NODES:,}")
    if unknown := sorted({repr(kind[:60]) for kind in kinds if not known(kind)}):
        raise ValueError(f"tinynet does not support these {what}: {', '.join(unknown)}")


@contextmanager
def blamed(where: str) -> Iterator[None]:
    """Content of the wrong form fails in many ways; each becomes a ValueError that says where."""
    try:
        with np.errstate(all="ignore"):
            yield
    except ValueError as error:
        raise ValueError(f"{where}: {str(error)[:4000]}") from None
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{where}: it is inconsistent ({type(error).__name__}: {str(error)[:300]})") from None


@contextmanager
def loading(path: PathLike) -> Iterator[None]:
    with blamed(f"cannot load {os.fspath(path)}"), limited_constants():
        yield
