"""Tracing: running Python functions on symbolic tensors to obtain their graph.

Each result of a layer passes through a `layer_output` node, called its mark, which records the `Call`. One graph can
therefore be read op by op, through `node.inputs`, or layer by layer, through the inputs of the calls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tinynet._util.arrays import real_array
from tinynet._util.checks import MAX_RANK, check_bool, check_shape
from tinynet.ir.rewrite import rewrite
from tinynet.ir.tensor import Tensor, composite, constant, input_, topological, tracing
from tinynet.ir.variable import Variable

# The mode of what is being traced, where that is known beforehand. Only a layer whose shape depends on it needs that.
fixed_mode: ContextVar[bool | None] = ContextVar("fixed_mode", default=None)


@contextmanager
def in_mode(training: bool | None) -> Iterator[None]:
    """Trace a block for training or for inference. None keeps the mode of the enclosing block."""
    token = fixed_mode.set(fixed_mode.get() if training is None else check_bool(training, "training"))
    try:
        yield
    finally:
        fixed_mode.reset(token)


@composite
def layer_output(y: Tensor, *, call: object, position: int | None) -> Tensor:
    """`y`, marked as a result of a layer's `Call`. `position` is its index in a tuple of results, or else None."""
    return y


def strip_layer_marks(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same graph without its `layer_output` nodes."""
    return rewrite(outputs, lambda node: node.inputs[0] if node.op is layer_output else node)


def Input(shape: int | Sequence[int]) -> Tensor:
    """A symbolic input of a `Graph`.

    Args:
        shape: The shape of one sample, channels first and without the batch axis.
    """
    return input_(shape=check_shape(shape, "the input shape"))


def any_sample() -> Tensor:
    """A dummy input of the highest rank. Constructors apply their op to it to have the op check their settings."""
    return Input((1,) * MAX_RANK)


def as_tensors(value: object, what: str) -> tuple[Tensor, ...]:
    """A tensor, or a list or tuple of them, as a tuple. `what` names the value in the error for anything else."""
    tensors = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        kinds = ", ".join(type(item).__name__ for item in tensors) or "nothing"
        raise TypeError(f"{what} must be symbolic tensors, not {kinds}; to compute on arrays, use a model's predict")
    return tensors


def trace(
    function: Callable[..., Any], inputs: Sequence[Tensor], what: str = "the loss", instead: str = "outside it"
) -> Any:
    """Call a `forward` or a loss on symbolic tensors, and return its result.

    Such a function is traced again for each plan, so a layer with weights that it creates would be a new one each time.
    That is refused: `what` names the function in the error, and `instead` says where to create the layer.
    """
    new_layers: list[Any] = []  # `Layer.__new__` appends to it
    token = tracing.set(new_layers)
    try:
        result = function(*inputs)
    finally:
        tracing.reset(token)
    for layer in new_layers:
        if layer.variables:
            raise ValueError(f"{what} makes a new {type(layer).__name__}; make that {instead}")
    return result


def source_name(x: Tensor) -> str:
    """The name of the layer or op that produced a tensor, for error messages."""
    if x.op is layer_output:
        return str(x.attrs["call"].layer.label)
    return "the input" if x.op is input_ else x.op.name


def plain(value: Any) -> Any:
    """A setting as Python numbers and tuples, whether it came as NumPy values, a pandas Series or lists."""
    is_array_like = hasattr(value, "__array__") and not isinstance(value, np.generic | Tensor)
    if is_array_like and type(value) is not np.ndarray:
        value = real_array(value, "a layer's setting")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple | range) else value


def trace_fingerprint(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Any]:
    """A value that is equal for two traces with the same ops, settings, constants, variables and connections."""
    nodes = topological(outputs, set(inputs))
    numbers = {node: number for number, node in enumerate([*inputs, *nodes])}

    def operation(node: Tensor) -> Any:
        if node.op is constant:
            return node.shape, node.attrs["value"].tobytes()
        if isinstance(node, Variable):
            return id(node)
        if node.op is layer_output:  # each trace has `Call` objects of its own
            return node.op, node.attrs["position"]
        return node.op, {key: plain(value) for key, value in node.attrs.items()}

    steps = [(operation(node), [numbers[x] for x in node.inputs]) for node in nodes]
    return [*steps, [numbers[y] for y in outputs]]
