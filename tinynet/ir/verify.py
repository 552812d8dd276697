"""Checking that every node of a graph obeys its op's rule, and the hook through which tests do so after each pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

from tinynet.ir.tensor import Spec, Tensor, input_, topological
from tinynet.ir.variable import variable

PassObserver: TypeAlias = Callable[[str, Sequence[Tensor]], None]

_observer: ContextVar[PassObserver | None] = ContextVar("pass_observer", default=None)


class InvalidGraphError(Exception):
    """A node disagrees with its op's rule. This is a fault of the pass that made it, never of the user's model."""


def verify(outputs: Sequence[Tensor], after: str | None = None) -> None:
    """Raise `InvalidGraphError` for the first node whose op would refuse its inputs or would give another result type.

    `after` names the pass that made the graph, for the message.
    """
    for node in topological(outputs):
        if fault := _fault(node):
            where = f"after {after}, " if after else ""
            inputs = ", ".join(map(repr, node.inputs))
            raise InvalidGraphError(f"{where}{node!r} on ({inputs}) {fault}")


def _fault(node: Tensor) -> str | None:
    if node.op is input_ or node.op is variable:  # their types are declared, not derived
        return None
    try:
        result = node.op.rule(*node.inputs, **node.attrs)
    except (TypeError, ValueError) as error:
        return f"is refused by its rule: {error}"
    expected = Spec(result.shape, result.batched, result.dtype)
    return None if node.spec == expected else f"has {node.spec}, but its rule gives {expected}"


def report_pass(name: str, outputs: Sequence[Tensor]) -> None:
    """Show the result of a pass to the current observer, if there is one. `apply_rules` calls this itself."""
    if observer := _observer.get():
        observer(name, outputs)


@contextmanager
def observe_passes(observer: PassObserver) -> Iterator[None]:
    """Call `observer(name, outputs)` after each pass that this thread runs within the block."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextmanager
def verify_passes() -> Iterator[list[str]]:
    """Verify the result of each pass within the block. The list that it yields collects the names of those passes."""
    names: list[str] = []

    def check(name: str, outputs: Sequence[Tensor]) -> None:
        names.append(name)
        verify(outputs, after=name)

    with observe_passes(check):
        yield names
