"""Reductions as monoids: a thread adds values to a state, and states merge in a fixed order."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.kernels.functions import maximum
from tinynet.backends.vulkan.spirv.elements import is_nan
from tinynet.backends.vulkan.spirv.opcodes import Glsl, Op
from tinynet.backends.vulkan.spirv.values import F32, U32, Type, Value, f32, glsl, multiply_add, select, u32, zero
from tinynet.ir import tensor
from tinynet.ir.tensor import Shape, Tensor
from tinynet.ops.normalization import channel_mean, channel_variance
from tinynet.ops.reductions import reduce_max, reduce_sum

State = Sequence[Value]
_SIGN = 0x80000000


class Accumulator(ABC):
    """The state of no values is all zeros."""

    types: tuple[Type, ...]

    def start(self, first: Callable[[], Value]) -> State:
        """A thread's state before it adds anything. `first()` is one of the values, the same in the whole workgroup."""
        return [zero(type) for type in self.types]

    @abstractmethod
    def add(self, state: State, x: Value, valid: Value) -> State: ...

    @abstractmethod
    def merge(self, a: State, b: State) -> State:
        """For two states of one workgroup."""

    def close(self, state: State) -> State:
        """A workgroup's state, in the form for `merge_closed` and `result`."""
        return state

    def merge_closed(self, a: State, b: State) -> State:
        return self.merge(a, b)

    @abstractmethod
    def result(self, state: State, node: Tensor) -> Value: ...


class Sum(Accumulator):
    def __init__(self, type: Type) -> None:
        self.types = (type,)

    def add(self, state: State, x: Value, valid: Value) -> State:
        return self.merge(state, [select(valid, x, 0)])

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]

    def result(self, state: State, node: Tensor) -> Value:
        return state[0] if state[0].type is F32 else Value(F32, Op.CONVERT_S_TO_F, state[0])


class _Maximum(Accumulator):
    """Compares integer keys that sort as the floats do, with NaN on top, so that no infinity is needed to start."""

    types = (U32,)

    def add(self, state: State, x: Value, valid: Value) -> State:
        bits = x.bitcast(U32)
        key = select(is_nan(x), u32(-1), bits ^ select(bits < _SIGN, u32(_SIGN), -1))
        return self.merge(state, [select(valid, key, 0)])

    def merge(self, a: State, b: State) -> State:
        return [glsl(Glsl.U_MAX, a[0], b[0])]

    def result(self, state: State, node: Tensor) -> Value:
        (key,) = state
        return (key ^ select(key < _SIGN, u32(-1), _SIGN)).bitcast(F32)


class _Moments(Accumulator):
    """Mean and variance in one pass, as accurate with a large mean as with none.

    A workgroup sums the differences from one of its values, and their squares: (count, pivot, sum, sum of squares). The
    closed states (count, pivot, mean − pivot, sum of squared deviations) merge as Chan, Golub and LeVeque describe.
    """

    types = (F32, F32, F32, F32)

    def start(self, first: Callable[[], Value]) -> State:
        return [f32(0), first(), f32(0), f32(0)]

    def add(self, state: State, x: Value, valid: Value) -> State:
        count, pivot, total, squares = state
        rest = select(valid, x - pivot, 0)
        return [count + select(valid, f32(1), 0), pivot, total + rest, multiply_add(rest, rest, squares)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0], a[1], a[2] + b[2], a[3] + b[3]]

    def close(self, state: State) -> State:
        count, pivot, total, squares = state
        shift = total / select(count > 0, count, 1)
        return [count, pivot, shift, maximum(multiply_add(total * -1, shift, squares), f32(0))]

    def merge_closed(self, a: State, b: State) -> State:
        count, pivot = a[0] + b[0], select(a[0] > 0, a[1], b[1])
        gap = (b[1] - pivot) + (b[2] - a[2])
        step = gap * (b[0] / select(count > 0, count, 1))
        return [count, pivot, a[2] + step, multiply_add(step * a[0], gap, a[3] + b[3])]

    def result(self, state: State, node: Tensor) -> Value:
        count, pivot, shift, squares = state
        return pivot + shift if node.op is channel_mean else squares / count


FLOAT_SUM, INTEGER_SUM = Sum(F32), Sum(U32)
_MAXIMUM, _MOMENTS = _Maximum(), _Moments()
ACCUMULATORS: dict[tensor.Op[...], Accumulator] = {
    reduce_sum: FLOAT_SUM,
    reduce_max: _MAXIMUM,
    ops.batch_max: _MAXIMUM,
    channel_mean: _MOMENTS,
    channel_variance: _MOMENTS,
}


def reduced_axes(node: Tensor) -> Shape:
    """The axes of its input's dimensions that a reduction takes away, where axis 0 is the batch."""
    (x,) = node.inputs
    over_batch = [0] if x.batched and not node.batched else []
    return (*over_batch, *(axis + 1 for axis, size in enumerate(x.shape) if size != node.shape[axis]))


class Totals:
    """Several reductions over the same elements, with one flat state. Those of one kind and input share a part."""

    def __init__(self, sources: dict[Tensor, tuple[Accumulator, Tensor]]) -> None:
        self._sources, self.nodes = sources, list(sources)
        self._parts = list(dict.fromkeys(sources.values()))
        self.types = [type for accumulator, _ in self._parts for type in accumulator.types]

    @classmethod
    def of_reductions(cls, nodes: Sequence[Tensor]) -> "Totals":
        return cls({node: (ACCUMULATORS[node.op], node.inputs[0]) for node in nodes})

    @classmethod
    def of_partial_sums(cls, linear: Tensor) -> "Totals":
        return cls({linear: (INTEGER_SUM if linear.inputs[0].dtype == "int8" else FLOAT_SUM, linear)})

    def _split(self, state: State) -> Iterator[tuple[Accumulator, Tensor, State]]:
        start = 0
        for accumulator, source in self._parts:
            yield accumulator, source, state[start : start + len(accumulator.types)]
            start += len(accumulator.types)

    def empty(self) -> State:
        return [zero(type) for type in self.types]

    @property
    def needs_first(self) -> bool:
        """Whether `start` looks at a first value."""
        return any(accumulator is _MOMENTS for accumulator, _ in self._parts)

    def start(self, first: Callable[[Tensor], Value]) -> State:
        return [value for each, source in self._parts for value in each.start(functools.partial(first, source))]

    def add(self, state: State, term: Callable[[Tensor], Value], valid: Value) -> State:
        return [value for each, source, part in self._split(state) for value in each.add(part, term(source), valid)]

    def close(self, state: State) -> State:
        return [value for each, _, part in self._split(state) for value in each.close(part)]

    def merge(self, a: State, b: State) -> State:
        pairs = zip(self._split(a), self._split(b), strict=True)
        return [value for (each, _, ours), (_, _, theirs) in pairs for value in each.merge(ours, theirs)]

    def merge_closed(self, a: State, b: State) -> State:
        pairs = zip(self._split(a), self._split(b), strict=True)
        return [value for (each, _, ours), (_, _, theirs) in pairs for value in each.merge_closed(ours, theirs)]

    def results(self, state: State) -> dict[Tensor, Value]:
        parts = {(each, source): part for each, source, part in self._split(state)}
        return {node: key[0].result(parts[key], node) for node, key in self._sources.items()}
