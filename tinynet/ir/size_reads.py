"""Observing which sizes a Python function reads from its tensors while it is traced.

A user's layer is saved as the graph that it traces. That graph serves other input sizes only if the layer's Python code
never looked at them, which this module finds out by taint tracking. The function's inputs, and all that it computes
from them, get shapes that record each read, wherever in the user's code it happens. Reads within an op or a called
layer are left out, because those run again for each new size. Ordinary tracing uses plain tuples and pays nothing.
"""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tinynet.ir.tensor import Tensor, observer

T = TypeVar("T")


@dataclass
class SizeReads:
    """The sizes that the observed functions have read."""

    spatial: bool = False  # whether they may know the size of any axis after the first
    # The sizes read from axis 0. That is the channels, unless an op such as a reshape has put something else there.
    first_axes: list[int] = field(default_factory=list)

    def observe(self, function: Callable[[Sequence[Tensor]], T], inputs: Sequence[Tensor]) -> T:
        """Call `function(inputs)` and record its reads. The inputs must be new tensors: their shapes are replaced."""
        trace = _Trace(self)
        for x in inputs:
            trace.watch(x)
        reads_token, observer_token = _reads.set(self), observer.set(trace.call)
        try:
            result = function(inputs)
        finally:
            _reads.reset(reads_token)
            observer.reset(observer_token)
        for x in trace.tensors:
            x.shape = _ObservedShape(x.shape)  # without its reference to the trace
        # Only shapes that the function has stored still refer to the trace. Another layer may read those at any time.
        surviving_trace = weakref.ref(trace)
        del trace, observer_token
        self.spatial |= surviving_trace() is not None
        return result


_reads: ContextVar[SizeReads | None] = ContextVar("reads", default=None)


def _reads_all(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method of `tuple` so that it counts as a read of every size."""

    def read(shape: "_ObservedShape", *others: object) -> Any:
        return method(shape[:], *(other[:] if isinstance(other, _ObservedShape) else other for other in others))

    return read


class _ObservedShape(tuple[int, ...]):
    """A shape that records each read of its sizes. Only its length can be read without a record."""

    trace: "_Trace"

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if (reads := _reads.get()) is not None:
            axes = range(len(self))[index] if isinstance(index, slice) else [range(len(self))[index]]
            reads.spatial |= any(axis > 0 for axis in axes)
            if 0 in axes:
                reads.first_axes.append(super().__getitem__(0))
        return result

    __eq__, __ne__ = _reads_all(tuple.__eq__), _reads_all(tuple.__ne__)
    __lt__, __le__ = _reads_all(tuple.__lt__), _reads_all(tuple.__le__)
    __gt__, __ge__ = _reads_all(tuple.__gt__), _reads_all(tuple.__ge__)
    __add__, __radd__ = _reads_all(tuple.__add__), _reads_all(lambda sizes, other: other + sizes)
    __mul__ = __rmul__ = _reads_all(tuple.__mul__)
    __iter__, __contains__ = _reads_all(tuple.__iter__), _reads_all(tuple.__contains__)
    __hash__, __repr__ = _reads_all(tuple.__hash__), _reads_all(tuple.__repr__)
    count, index = _reads_all(tuple.count), _reads_all(tuple.index)
    __reduce__ = _reads_all(lambda sizes: (tuple, (sizes,)))


class _Trace:
    """The tensors of one observed call whose shapes may depend on those of its inputs."""

    def __init__(self, reads: SizeReads) -> None:
        self.reads = reads
        self.tensors: list[Tensor] = []

    def watch(self, x: Tensor) -> None:
        """Record reads of the shape of `x` from now on."""
        x.shape = shape = _ObservedShape(x.shape)
        shape.trace = self
        self.tensors.append(x)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call an op or a layer unobserved, and watch its results if they come from watched tensors."""
        # Passing a shape as an argument, as in reshape(y, shape=x.shape), counts as reading it.
        kwargs = {key: value[:] if isinstance(value, _ObservedShape) else value for key, value in kwargs.items()}
        args = tuple(value[:] if isinstance(value, _ObservedShape) else value for value in args)
        watched = [(x, x.shape) for x in args if isinstance(x, Tensor) and isinstance(x.shape, _ObservedShape)]
        reads_token, observer_token = _reads.set(None), observer.set(None)
        try:
            for x, shape in watched:
                x.shape = shape[:]  # a plain tuple, which ops may keep
            result = function(*args, **kwargs)
            if watched:
                for y in result if isinstance(result, tuple) else [result]:
                    self.watch(y)
            return result
        except Exception:
            self.reads.spatial = True  # a caller that catches the error has learned something of the sizes
            raise
        finally:
            for x, shape in watched:
                x.shape = shape
            _reads.reset(reads_token)
            observer.reset(observer_token)
