"""Calling layers on symbolic tensors, and the marks that record each call in the graph."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tinynet._util.arrays import real_array
from tinynet._util.checks import MAX_RANK, check_shape
from tinynet.ir.rewrite import rewrite
from tinynet.ir.tensor import Tensor, composite, constant, input_, topological, tracing
from tinynet.ir.variable import Variable

if TYPE_CHECKING:
    from tinynet.layers.base import Layer

_call_numbers = itertools.count()


@dataclass(eq=False)
class Call:
    """One use of a layer."""

    layer: "Layer"
    inputs: tuple[Tensor, ...]
    training: bool | None
    number: int = field(default_factory=_call_numbers.__next__)  # later calls have higher ones

    def make_latest(self) -> None:
        self.number = next(_call_numbers)


@composite
def layer_output(y: Tensor, *, call: Call, position: int | None) -> Tensor:
    """`y`, marked as the result of a call (or one of several), so that a graph can also be read layer by layer."""
    return y


def strip_layer_marks(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same graph as ops alone."""
    return rewrite(outputs, lambda node: node.inputs[0] if node.op is layer_output else node)


def Input(shape: int | Sequence[int]) -> Tensor:
    """A symbolic input of a `Graph`; `shape` is that of one sample."""
    return input_(shape=check_shape(shape, "the input shape"))


def any_sample() -> Tensor:
    """An input that has every axis, on which a constructor can try its settings."""
    return Input((1,) * MAX_RANK)


def as_tensors(value: object, what: str) -> tuple[Tensor, ...]:
    tensors = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        kinds = ", ".join(type(item).__name__ for item in tensors) or "nothing"
        raise TypeError(f"{what} must be symbolic tensors, not {kinds}; to compute on arrays, use a model's predict")
    return tensors


def trace(
    function: Callable[..., Any], inputs: Sequence[Tensor], what: str = "the loss", instead: str = "outside it"
) -> Any:
    """Call a formula on symbolic tensors. It runs once for each plan, so it must not make weights of its own."""
    made: list[Layer] = []
    token = tracing.set(made)
    try:
        result = function(*inputs)
    finally:
        tracing.reset(token)
    for layer in made:
        if layer.variables:
            raise ValueError(f"{what} makes a new {type(layer).__name__}; make that {instead}")
    return result


def source_name(x: Tensor) -> str:
    """What produced a tensor, for error messages."""
    if x.op is layer_output:
        return str(x.attrs["call"].layer.label)
    return "the input" if x.op is input_ else x.op.name


def plain(value: Any) -> Any:
    """A setting as Python's own immutable values, whatever arrays, Series or lists it came in."""
    if hasattr(value, "__array__") and type(value) is not np.ndarray and not isinstance(value, np.generic | Tensor):
        value = real_array(value, "a layer's setting")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


def trace_fingerprint(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Any]:
    """The ops, settings and constants between some tensors, in a form that is equal for two traces that do the same."""
    nodes = topological(outputs, set(inputs))
    numbers = {node: number for number, node in enumerate([*inputs, *nodes])}

    def action(node: Tensor) -> Any:
        if node.op is constant:
            return node.shape, node.attrs["value"].tobytes()
        if isinstance(node, Variable):
            return id(node)
        return node.op, {key: plain(value) for key, value in node.attrs.items() if not isinstance(value, Call)}

    return [*((action(node), [numbers[x] for x in node.inputs]) for node in nodes), [numbers[y] for y in outputs]]
