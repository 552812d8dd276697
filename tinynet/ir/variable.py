"""State that outlives programs: parameters, running statistics and optimizer slots."""

from __future__ import annotations  # naming np.random would import it, which is slow

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tinynet._util.arrays import real_array
from tinynet._util.checks import MAX_ELEMENTS
from tinynet.ir.locks import VariableLock
from tinynet.ir.tensor import Array, Shape, Spec, Tensor, primitive, tracing

ALIGNMENT = 64  # a cache line, and the widest vector

_versions = itertools.count(1)


def aligned_zeros(shape: Shape, dtype: DTypeLike = np.float32) -> Array:
    """An array of zeros whose address is a multiple of `ALIGNMENT`."""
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

    The value lives in one host array that never moves. A back end with memory of its own keeps a copy there, and
    refreshes it when `version` has changed. After writing to that copy it passes `written` a function that fetches the
    value, so nothing is read back until someone asks for it.
    """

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
        self.learned = learned  # True for a parameter, which optimizers update
        self.draw = draw  # draws the initial value, which is otherwise zero
        self.mask = mask  # elements where the mask is False are always zero
        self.version = 0  # changes with each write; 0 until the variable has a value
        self._host = aligned_zeros(shape, dtype)
        self._fetch: Callable[[Array], None] | None = None
        self._sets: list[weakref.ref[VariableSet]] = []  # those that hold this variable, and count its writes

    def drawn(self, rng: np.random.Generator) -> Array:
        """A fresh initial value, which is not stored."""
        initial = real_array(self.draw(rng) if self.draw else 0, f"the initial value of {self.name}")
        return self.masked(np.broadcast_to(initial, self.shape))

    def masked(self, array: Array) -> Array:
        """`array` with zeros where the mask demands them."""
        return array if self.mask is None else np.where(self.mask, array, 0)

    def initialize(self, rng: np.random.Generator) -> None:
        """Draw an initial value and store it."""
        self.value = self.drawn(rng)

    def host(self) -> Array:
        """The host array itself, brought up to date. A caller that writes to it must then call `written`."""
        if not self.version and self.draw:
            self.initialize(np.random.default_rng())
        if self._fetch:
            self._fetch(self._host)
            self._fetch = None
        return self._host

    def written(self, fetch: Callable[[Array], None] | None = None) -> None:
        """Record a write: to the host array or, with `fetch`, to memory from which `fetch(host)` copies it."""
        self._fetch = fetch
        self.version = next(_versions)
        for reference in self._sets.copy():  # a set that is collected meanwhile removes itself
            if (variables := reference()) is not None:
                variables.write_count += 1

    @property
    def value(self) -> Array:
        """A read-only snapshot; assign to change it."""
        if tracing.get() is not None:
            raise TypeError(f"in a forward or a loss, {self.name}.value would stay as it is now; leave out .value")
        with VariableLock({self}):
            snapshot = self.host().copy()
        snapshot.flags.writeable = False
        return snapshot

    @value.setter
    def value(self, value: ArrayLike) -> None:
        array = real_array(value, f"the new value of {self.name}")
        if array.shape != self.shape:
            raise ValueError(f"{self.name} has shape {self.shape}, but the new value has {array.shape}")
        if array.dtype != self._host.dtype:
            with np.errstate(over="ignore"):
                array = array.astype(self.dtype)
        if not np.isfinite(array).all():
            raise ValueError(f"the new value of {self.name} holds NaN or infinity")
        self._host[...] = self.masked(array)
        self.written()

    def __repr__(self) -> str:
        return f"<Variable {self.name} {self.shape}>"


class VariableSet(frozenset[Variable]):
    """A frozen set of variables that counts the writes to them, so that one comparison validates a cache.

    Equal sets are one object. A write therefore costs the same however many plans a model has for different sizes.
    """

    write_count: int  # grows by one with each `Variable.written` of a member

    _created: ClassVar[int] = 0  # changes whenever a set is made, which may overlap those that exist
    _overlaps: tuple[int, list[tuple[weakref.ref[VariableSet], int]]] = -1, []  # with `_created` when they were found

    def __new__(cls, variables: Iterable[Variable]) -> VariableSet:
        members = frozenset(variables)
        self = _variable_sets.get(members)
        if self is None:
            self = super().__new__(cls, members)
            self.write_count = 0
            self._subscribe()
            _variable_sets[members] = self
            VariableSet._created = next(_versions)
        return self

    def all_written(self) -> None:
        """Do as `written()` on each member. It is several times quicker, which counts in a step of microseconds."""
        version = next(_versions)
        for member in self:
            member._fetch, member.version = None, version
        if self._overlaps[0] != (created := VariableSet._created):
            references = [reference for member in self for reference in member._sets.copy()]
            shared_members = Counter(map(id, references))  # by identity, since a dead reference may have no hash
            self._overlaps = created, list({id(ref): (ref, shared_members[id(ref)]) for ref in references}.values())
        for reference, count in self._overlaps[1]:
            if (variables := reference()) is not None:
                variables.write_count += count

    def _subscribe(self) -> None:
        """Have each member report its writes, without keeping this set, and so the other members, alive."""
        subscriptions = [member._sets for member in self]

        def unsubscribe(dead: weakref.ref[VariableSet]) -> None:
            for sets in subscriptions:
                sets.remove(dead)

        reference = weakref.ref(self, unsubscribe)
        for sets in subscriptions:
            sets.append(reference)

    def __reduce__(self) -> tuple[Any, ...]:
        return VariableSet, (list(self),)


_variable_sets: weakref.WeakValueDictionary[frozenset[Variable], VariableSet] = weakref.WeakValueDictionary()
