"""Observing which sizes a Python function reads from its tensors while it is traced.

The function's inputs, and all that it computes from them, get shapes that note each read, wherever in the user's code
it happens. Reads within an op or a called layer are left out, as those are made again for each new size. Tracing for
a plan uses plain tuples.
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
    """`first_axes` lists the sizes read from axis 0: the channels, unless a reshape or the like put others there."""

    spatial: bool = False
    first_axes: list[int] = field(default_factory=list)

    def observe(self, function: Callable[[Sequence[Tensor]], T], inputs: Sequence[Tensor]) -> T:
        """`function(inputs)`, with its reads noted. The inputs must be new tensors, as their shapes are replaced."""
        trace = _Trace(self)
        for x in inputs:
            trace.watch(x)
        noting, calls = _reads.set(self), observer.set(trace.call)
        try:
            result = function(inputs)
        finally:
            _reads.reset(noting)
            observer.reset(calls)
        for x in trace.tensors:
            x.shape = _ObservedShape(x.shape)
        # Only shapes that the function has stored still refer to the trace. Another layer may read those at any time.
        kept = weakref.ref(trace)
        del trace, calls
        self.spatial |= kept() is not None
        return result


_reads: ContextVar[SizeReads | None] = ContextVar("reads", default=None)


def _reading_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def read(shape: "_ObservedShape", *others: object) -> Any:
        return method(shape[:], *(other[:] if isinstance(other, _ObservedShape) else other for other in others))

    return read


class _ObservedShape(tuple[int, ...]):
    """A shape of which only the length can be read unnoticed."""

    trace: "_Trace"

    def __getitem__(self, index: Any) -> Any:
        result = super().__getitem__(index)
        if (reads := _reads.get()) is not None:
            axes = range(len(self))[index] if isinstance(index, slice) else [range(len(self))[index]]
            reads.spatial |= any(axis > 0 for axis in axes)
            reads.first_axes += [super().__getitem__(0)] if 0 in axes else []
        return result

    __eq__, __ne__ = _reading_all(tuple.__eq__), _reading_all(tuple.__ne__)
    __lt__, __le__ = _reading_all(tuple.__lt__), _reading_all(tuple.__le__)
    __gt__, __ge__ = _reading_all(tuple.__gt__), _reading_all(tuple.__ge__)
    __add__, __radd__ = _reading_all(tuple.__add__), _reading_all(lambda sizes, other: other + sizes)
    __mul__ = __rmul__ = _reading_all(tuple.__mul__)
    __iter__, __contains__ = _reading_all(tuple.__iter__), _reading_all(tuple.__contains__)
    __hash__, __repr__ = _reading_all(tuple.__hash__), _reading_all(tuple.__repr__)
    count, index = _reading_all(tuple.count), _reading_all(tuple.index)
    __reduce__ = _reading_all(lambda sizes: (tuple, (sizes,)))


class _Trace:
    """The tensors of one observed call whose shapes may depend on those of its inputs."""

    def __init__(self, reads: SizeReads) -> None:
        self.reads = reads
        self.tensors: list[Tensor] = []

    def watch(self, x: Tensor) -> None:
        x.shape = shape = _ObservedShape(x.shape)
        shape.trace = self
        self.tensors.append(x)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call an op or a layer unobserved, and watch its results if they come from watched tensors."""
        # A shape that is handed on, as in reshape(y, shape=x.shape), is read.
        kwargs = {key: value[:] if isinstance(value, _ObservedShape) else value for key, value in kwargs.items()}
        args = tuple(value[:] if isinstance(value, _ObservedShape) else value for value in args)
        watched = [(x, x.shape) for x in args if isinstance(x, Tensor) and isinstance(x.shape, _ObservedShape)]
        noting, calls = _reads.set(None), observer.set(None)
        try:
            for x, shape in watched:
                x.shape = shape[:]  # a plain tuple, which ops may keep
            result = function(*args, **kwargs)
            for y in (result if isinstance(result, tuple) else [result]) if watched else ():
                self.watch(y)
            return result
        except Exception:
            self.reads.spatial = True  # a caller that catches the error has learned something of the sizes
            raise
        finally:
            for x, shape in watched:
                x.shape = shape
            _reads.reset(noting)
            observer.reset(calls)
