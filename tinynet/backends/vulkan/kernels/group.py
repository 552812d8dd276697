"""A group of tensors that one kernel computes, and the code that every kernel shares to finish and store them."""

import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.kernels.accumulators import ACCUMULATORS, State, Totals
from tinynet.backends.vulkan.kernels.expressions import Evaluator
from tinynet.backends.vulkan.kernels.tensors import Layout, dimensions, reshaped
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.elements import Element, as_stored, is_finite
from tinynet.backends.vulkan.spirv.indices import Coordinates, Index, Mask, condition
from tinynet.backends.vulkan.spirv.memory import Store
from tinynet.backends.vulkan.spirv.values import FALSE, U32, Value
from tinynet.ir.tensor import Shape, Tensor

MAX_STATE_WORDS = 6  # of all the reductions in one pass of a group
_FEW_ROWS = 1024  # up to here, a row's partial results lie together, as a workgroup will read them


@dataclass(eq=False)
class Group:
    """Named tensors with as many elements as `space`, and perhaps reductions of them and formulas of those.

    The elements come from a linear op, the `anchor`, or else from formulas alone. Reductions take away the `axes`; what
    is left of the space are the rows. A kernel may pass over a row several times, as for a softmax.
    """

    space: Tensor
    level: int = 0
    anchor: Tensor | None = None
    axes: Shape | None = None
    split: bool = False  # whether workgroups share rows, so that a second dispatch finishes the reductions
    members: dict[Tensor, int] = field(default_factory=dict)  # each with the number of passes that it waits for
    per_row: set[Tensor] = field(default_factory=set)
    loads: dict[Tensor, None] = field(default_factory=dict)  # named tensors of other groups, in the order of first use
    stored: set[Tensor] = field(default_factory=set)  # the members that other groups or the caller need
    innermost: int | None = None  # the axis of the space along which neighbouring threads go, if not the last
    terms: int = 1  # of the longest stencil
    cost: int = 0  # the instructions of its formulas, for one element
    awaited: bool = False  # whether batched work waits for any member

    def elements(self, number: int = 0) -> list[Tensor]:
        """The members that are computed for each element in one pass."""
        return [x for x, waits in self.members.items() if waits == number and x not in self.per_row]

    def row_members(self, number: int = 0) -> list[Tensor]:
        """The members that are computed for each row at the end of one pass."""
        return [x for x, waits in self.members.items() if waits == number + 1 and x in self.per_row]

    def totals(self, number: int = 0) -> Totals:
        return Totals.of_reductions([x for x in self.row_members(number) if x.op in ACCUMULATORS])

    @property
    def passes(self) -> int:
        return max(waits + (x not in self.per_row) for x, waits in self.members.items())

    def layout(self, batch: int) -> Layout:
        return Layout.of(dimensions(self.space, batch), self.innermost)

    def rows(self, batch: int) -> Layout:
        layout = self.layout(batch)
        return layout.only([axis for axis in layout.order if axis not in (self.axes or ())])


@dataclass(eq=False)
class Partials:
    """The states that `parts` workgroups leave for each row, for a second dispatch to merge."""

    rows: Layout
    parts: int
    totals: Totals
    members: Sequence[Tensor]  # what the second dispatch computes for each row
    checked: bool = False  # whether each part must be so small that their sum is sure to be finite

    @property
    def words(self) -> int:
        return self.rows.count * self.parts * len(self.totals.types)

    @property
    def by_row(self) -> bool:
        return self.rows.count <= _FEW_ROWS

    def _position(self, row: Index, part: Index, component: int) -> Index:
        if self.by_row:
            return (row * self.parts + part) * len(self.totals.types) + component
        return (part + component * self.parts) * self.rows.count + row

    def store(self, access: TensorAccess, part: Index, items: Sequence[tuple[Index, State, Mask]]) -> None:
        places = [(item, component) for item in items for component in range(len(self.totals.types))]
        if not self.by_row:
            places.sort(key=lambda place: place[1])
        stores = [Store(self._position(row, part, i), state[i].bitcast(U32), mask) for (row, state, mask), i in places]
        access.writer.buffer(self, self.words).store(stores, Element.INT32)
        if self.checked:
            failures = [condition(mask) & ~is_finite(state[0] * self.parts) for _, state, mask in items]
            access.raise_flag(functools.reduce(Value.__or__, failures))

    def load(self, access: TensorAccess, row: Index, part: Index, mask: Mask) -> State:
        """The empty state where the mask does not hold."""
        buffer = access.writer.buffer(self, self.words)
        words = [buffer.load(self._position(row, part, i), Element.INT32, mask) for i in range(len(self.totals.types))]
        return [word.bitcast(type) for word, type in zip(words, self.totals.types, strict=True)]


Key: TypeAlias = Tensor | Partials  # of a buffer that passes between stages


@dataclass(eq=False)
class Stage:
    """A kernel with its tile chosen. It becomes a dispatch, alone or together with others."""

    label: str
    threads: int
    workgroups: int
    nanoseconds: float  # estimated, without the barrier before it
    write: Callable[[TensorAccess, Index], None]  # writes the code of the workgroup with that number
    subgroups: bool = False  # whether it uses cooperative matrices
    shared_words: int = 0
    partials: Partials | None = None  # what it leaves for a second dispatch
    reads: Sequence[Key] = ()
    writes: Sequence[Key] = ()
    coherent: Sequence[Key] = ()  # what its threads both write and read
    mergeable: bool = False  # whether it may share a dispatch with other stages of its kind
    repeats: int = 1  # dispatches in a row, each with its number as the first push constant and a barrier after it
    waves: int = 1  # the most workgroups that `nanoseconds` allows for on one multiprocessor

    @property
    def workgroup_nanoseconds(self) -> float:
        return self.nanoseconds / self.waves


class Point(NamedTuple):
    """One element of a kernel's space, the condition that it exists, and the members that are known there."""

    at: Coordinates
    mask: Mask
    known: dict[Tensor, Value]


class Epilogue:
    """Computes members at several points. All loads come before `store`, which may overwrite what they read."""

    def __init__(self, access: TensorAccess, space: Shape, members: Sequence[Tensor], points: Sequence[Point]) -> None:
        self.access, self.points = access, points
        self.evaluators = [Evaluator(access, members, point.known) for point in points]
        self._results: dict[Tensor, list[tuple[Coordinates, Value, Mask]]] = {}
        plan = access.plan
        for member in members:
            sizes, results = dimensions(member, access.batch), self._results.setdefault(member, [])
            for point, evaluator in zip(points, self.evaluators, strict=True):
                at = reshaped(point.at, space, sizes)
                value = evaluator.value(member, at)
                results.append((at, value, point.mask))
                point.known[member] = as_stored(value, plan.element(member))  # as other kernels will see it

    def start(self, totals: Totals, point: int) -> State:
        return totals.start(lambda source: self.evaluators[point].value(source, self.points[point].at))

    def add_to(self, totals: Totals, point: int, state: State) -> State:
        (at, mask, _), evaluator = self.points[point], self.evaluators[point]
        return totals.add(state, lambda source: evaluator.value(source, at), condition(mask))

    def store(self, stored: Container[Tensor]) -> None:
        access, failed = self.access, FALSE
        for member, results in self._results.items():
            if member.op is ops.check_finite:
                for at, value, mask in results:
                    failed |= condition(mask + (access.in_batch(at[0]) if member.batched else ())) & ~is_finite(value)
            elif member in stored:
                access.store(member, results)
        access.raise_flag(failed)
