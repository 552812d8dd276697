"""State that outlives programs: parameters, running statistics and optimizer slots."""

from __future__ import annotations  # naming np.random would import it, which is slow

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tinynet._util.arrays import real_array
from tinynet._util.checks import MAX_ELEMENTS
from tinynet.ir.tensor import Array, Shape, Spec, Tensor, primitive, tracing
from tinynet.ir.turns import Turn

ALIGNMENT = 64  # a cache line, and the widest vector

_ticks = itertools.count(1)


def aligned_zeros(shape: Shape, dtype: DTypeLike = np.float32) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    start = -raw.__array_interface__["data"][0] % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


@primitive
def variable(*, shape: Shape) -> Spec:
    """The value that a `Variable` had when the step began."""
    return Spec(shape, False)


class Variable(Tensor):
    """A tensor with a stored value, shared by every program and back end that uses it.

    The value lives in one host array that never moves. A back end with memory of its own keeps a copy there, refreshes
    it when `version` has changed, and after writing to it leaves a `fetch` function, so nothing is read back unasked.
    """

    clock: ClassVar[int] = 0  # changes whenever any variable does: one comparison tells a cache that it is still good

    def __init__(
        self,
        name: str,
        shape: Shape,
        draw: Callable[[np.random.Generator], ArrayLike] | None = None,
        *,
        learned: bool = False,
        mask: Array | None = None,
        dtype: str = "float32",
    ) -> None:
        if math.prod(shape) > MAX_ELEMENTS:
            raise ValueError(f"{name} would have shape {shape}, over the limit of {MAX_ELEMENTS:,} values")
        super().__init__(variable, (), {}, shape, False, dtype)
        self.name = name
        self.learned = learned  # a parameter, which optimizers move
        self.draw = draw  # gives the initial value; without it that is zero
        self.mask = mask  # entries where it is False are always zero
        self.version = 0  # 0 until it has a value
        self._host = aligned_zeros(shape, dtype)
        self._fetch: Callable[[Array], None] | None = None

    def drawn(self, rng: np.random.Generator) -> Array:
        """A fresh initial value, which is not stored."""
        initial = real_array(self.draw(rng) if self.draw else 0, f"the initial value of {self.name}")
        return self.masked(np.broadcast_to(initial, self.shape))

    def masked(self, array: Array) -> Array:
        return array if self.mask is None else np.where(self.mask, array, 0)

    def initialize(self, rng: np.random.Generator) -> None:
        self.value = self.drawn(rng)

    def host(self) -> Array:
        """The live array, up to date. Whoever writes to it calls `written`."""
        if not self.version and self.draw:
            self.initialize(np.random.default_rng())
        if self._fetch:
            self._fetch(self._host)
            self._fetch = None
        return self._host

    def written(self, fetch: Callable[[Array], None] | None = None) -> None:
        """Note a new value: in the host array or, with `fetch`, somewhere that `fetch(host)` copies it from."""
        self._fetch = fetch
        self.version = Variable.clock = next(_ticks)

    @property
    def value(self) -> Array:
        """A read-only snapshot; assign to change it."""
        if tracing.get() is not None:
            raise TypeError(f"in a forward or a loss, {self.name}.value would stay as it is now; leave out .value")
        with Turn({self}):
            snapshot = self.host().copy()
        snapshot.flags.writeable = False
        return snapshot

    @value.setter
    def value(self, value: ArrayLike) -> None:
        array = real_array(value, f"the new value of {self.name}")
        if array.shape != self.shape:
            raise ValueError(f"{self.name} has shape {self.shape}, but the new value has {array.shape}")
        with np.errstate(over="ignore"):
            array = array.astype(self.dtype, copy=False)
        if not np.isfinite(array).all():
            raise ValueError(f"the new value of {self.name} holds NaN or infinity")
        self._host[...] = self.masked(array)
        self.written()

    def __getstate__(self) -> dict[str, Any]:
        slots = {name: getattr(self, name) for name in Tensor.__slots__}
        return slots | vars(self) | {"_host": self.host() if self.version else None, "_fetch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has aligned memory of its own, and a version from this process's clock."""
        for name, item in state.items():
            setattr(self, name, item)
        self._host = aligned_zeros(self.shape, self.dtype)
        if self.version:
            self._host[...] = state["_host"]
            self.written()

    def __repr__(self) -> str:
        return f"<Variable {self.name} {self.shape}>"
