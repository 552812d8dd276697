"""`scan`: a loop over the time steps of sequences, which carries a state from each step to the next.

The cell's ops are ordinary nodes of the graph, so tracing, files and rewrites need no notion of a subgraph:

    h = scan_state(initial)                    the state before a step
    x = scan_step(sequence)                    the sequence at that step
    new = tanh(dense(h, weight) + x)
    loop = scan_loop(sequence, h, new, new)    binds h and x, as a lambda binds its variables
    scan_sequence(loop, new)                   a value at every step
    scan_final(loop)                           a state after the last step

A tensor that depends on an unbound `scan_state` or `scan_step` is *stepwise*. Lowering ends by moving those into the
body of a `loop` op (`passes/loops.py`), and `passes/scan_gradient.py` has the gradient.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from tinynet._util.checks import check_bool, check_int
from tinynet.ir.tensor import Spec, Tensor, primitive, topological
from tinynet.ops.modes import random

_in_cell = ContextVar("in_cell", default=False)


def _check_sequence(sequence: Tensor) -> None:
    if not sequence.shape:
        raise ValueError("a sequence needs a last axis, for time, but this has one number for each sample")


@primitive
def scan_step(sequence: Tensor) -> Spec:
    """A sequence, whose last axis is time, at the current step."""
    _check_sequence(sequence)
    return Spec(sequence.shape[:-1], True, sequence.dtype)


@primitive
def scan_state(initial: Tensor, *, index: int) -> Spec:
    """A loop's state number `index`, before the current step."""
    check_int(index, "the index of a state", 0)
    return Spec(initial.shape, True)


@primitive
def scan_loop(clock: Tensor, *tensors: Tensor, states: int, reverse: bool) -> Spec:
    """A loop with a step for each position on the last axis of `clock`. It has no value of its own.

    `tensors` are the `states` nodes of `scan_state`, then their next values, and then the cell's outputs.
    """
    _check_sequence(clock)
    check_bool(reverse, "reverse")
    if len(tensors) < 2 * check_int(states, "the number of states", 0):
        raise ValueError(f"a loop with {states} states needs a next value for each")
    for index, (old, new) in enumerate(zip(tensors[:states], tensors[states:], strict=False)):
        if old.op is not scan_state or old.attrs["index"] != index:
            raise ValueError(f"expected state {index} of the loop, but got {old!r}")
        if old.shape != new.shape:
            raise ValueError(f"state {index} starts with shape {old.shape}, but the cell returns {new.shape} for it")
    return Spec(clock.shape[-1:], True)


def _check_loop(loop: Tensor) -> None:
    if loop.op is not scan_loop:
        raise ValueError(f"expected the loop of a scan, but got {loop!r}")


@primitive
def scan_sequence(loop: Tensor, value: Tensor) -> Spec:
    """A value of the loop's cell at every step, along a new last axis."""
    _check_loop(loop)
    return Spec((*value.shape, *loop.shape), True, value.dtype)


@primitive
def scan_final(loop: Tensor, *, index: int) -> Spec:
    """The loop's state number `index` after its last step."""
    _check_loop(loop)
    if check_int(index, "the index of a state", 0) >= loop.attrs["states"]:
        raise ValueError(f"the loop has no state {index}")
    return states_of(loop)[index].spec


SCAN_OPS = (scan_step, scan_state, scan_loop, scan_sequence, scan_final)


def states_of(loop: Tensor) -> Sequence[Tensor]:
    """The `scan_state` nodes of a loop."""
    return loop.inputs[1 : 1 + loop.attrs["states"]]


def next_states_of(loop: Tensor) -> Sequence[Tensor]:
    """The values that a loop's states take for the next step."""
    return loop.inputs[1 + loop.attrs["states"] : 1 + 2 * loop.attrs["states"]]


def stepwise_among(nodes: Iterable[Tensor]) -> set[Tensor]:
    """Those of the topologically ordered `nodes` that have a value only within a step of a loop."""
    stepwise: set[Tensor] = set()
    for node in nodes:
        binds = node.op in (scan_loop, scan_sequence)
        if node.op in (scan_step, scan_state) or not (binds or stepwise.isdisjoint(node.inputs)):
            stepwise.add(node)
    return stepwise


def _listed(value: Any) -> list[Any]:
    """None, one value or a tuple of them, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, tuple | list) else [value]


def _packed_like(original: Any, tensors: Sequence[Tensor]) -> Any:
    """The inverse of `_listed`: None, a tuple or one tensor, as `original` is."""
    if original is None:
        return None
    return tuple(tensors) if isinstance(original, tuple | list) else tensors[0]


def _trace_cell(cell: Callable[[Any, Any], Any], state: Any, step: Any) -> tuple[Any, Any]:
    if _in_cell.get():
        raise ValueError("a scan or a recurrent layer cannot run inside the cell of another; apply it before or after")
    token = _in_cell.set(True)
    try:
        result = cell(state, step)
    finally:
        _in_cell.reset(token)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"the cell of a scan must return (next state, output), not {result!r}")
    return result[0], result[1]


def scan(cell: Callable[[Any, Any], Any], initial: Any, sequence: Any, *, reverse: bool = False) -> tuple[Any, Any]:
    """Run `state, y[..., t] = cell(state, sequence[..., t])` for each step t, and return the last state and y.

    The cell is traced once, so neither the graph nor a model file grows with the length. It may call layers and read
    any tensor from outside, but it may not mix samples, draw random numbers or hold another scan.

    Args:
        cell: A function from the state and the step's input to the next state and the step's output. The output is a
            tensor, a tuple of them or None.
        initial: The state before the first step: a tensor or an array, such as `np.zeros(units)`, or a tuple of them.
        sequence: A tensor whose last axis is time, or a tuple of them with one length.
        reverse: Whether to go from the last step to the first. Outputs keep the positions of their inputs.
    """
    sequences = _listed(sequence)
    if not sequences:
        raise ValueError("a scan needs a sequence, whose last axis gives the number of steps")
    states = [scan_state(x, index=index) for index, x in enumerate(_listed(initial))]
    steps = [scan_step(x) for x in sequences]
    next_state, output = _trace_cell(cell, _packed_like(initial, states), _packed_like(sequence, steps))
    next_states, outputs = _listed(next_state), _listed(output)
    if len(next_states) != len(states):
        raise ValueError(f"the scan starts with {len(states)} states, but its cell returns {len(next_states)}")
    loop = scan_loop(sequences[0], *states, *next_states, *outputs, states=len(states), reverse=reverse)
    if any(node.op is random for node in stepwise_among(topological([loop]))):
        raise ValueError(
            "the cell of a scan cannot draw random numbers or apply dropout, since every step would get the same; "
            "draw them outside, and pass them as a further sequence"
        )
    finals = [scan_final(loop, index=index) for index in range(len(states))]
    return _packed_like(initial, finals), _packed_like(output, [scan_sequence(loop, y) for y in outputs])
