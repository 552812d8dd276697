"""One direction of a recurrent layer, with PyTorch's formulas and order of gates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tinynet._util.checks import check_bool, check_choice, check_int
from tinynet.ir.tensor import Spec, Tensor, as_tensor, composite
from tinynet.ops.activations import relu
from tinynet.ops.allocation import on_constant_allocation
from tinynet.ops.convolution import conv, dense
from tinynet.ops.movement import reshape
from tinynet.ops.pointwise import broadcast_like, sigmoid, tanh, where
from tinynet.ops.scan import scan


def _gates(x: Tensor, count: int) -> list[Tensor]:
    units = x.shape[0] // count
    return [x[gate * units : (gate + 1) * units] for gate in range(count)]


def _gru(projected: Tensor, recurrent: Tensor, h: Tensor) -> list[Tensor]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = _gates(projected, 3), _gates(recurrent, 3)
    candidate = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return [candidate + sigmoid(x_update + h_update) * (h - candidate)]


def _lstm(projected: Tensor, recurrent: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = _gates(recurrent + projected, 4)
    c = sigmoid(forget_gate) * c + sigmoid(input_gate) * tanh(candidate)
    return [sigmoid(output_gate) * tanh(c), c]


class Cell(NamedTuple):
    """A kind of recurrent cell. Its first state is its output."""

    gates: int
    states: int
    step: Callable[..., list[Tensor]]  # the next states, from the projected input, the projected output and the states
    adds_projections: bool = True  # it only uses their sum, so both biases can be added before the loop


CELLS = {
    "tanh": Cell(1, 1, lambda projected, recurrent, h: [tanh(recurrent + projected)]),
    "relu": Cell(1, 1, lambda projected, recurrent, h: [relu(recurrent + projected)]),
    "gru": Cell(3, 1, _gru, adds_projections=False),
    "lstm": Cell(4, 2, _lstm),
}


@composite
def step_mask(x: Tensor, valid: Tensor) -> Tensor:
    """A mask of (steps,) for the sequence `x`, from `valid`, which is such a mask already or a sample's length."""
    steps = x.shape[-1]
    if valid.size == 1:
        on_constant_allocation.get()(steps)
        return reshape(valid, shape=()) > as_tensor(np.arange(steps))
    if valid.shape not in ((steps,), (1, steps)):
        raise ValueError(f"expected a length or a mask of ({steps},) for each sample of {x.shape}, not {valid.shape}")
    return reshape(valid, shape=(steps,))


@composite
def recurrence(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor,
    bias_hh: Tensor,
    *more: Tensor,
    cell: str,
    reverse: bool,
    masked: bool,
    final: int | None,
) -> Tensor:
    """The outputs of a cell of `CELLS` for (features, steps) or, if `final` is a number, that state at the end.

    `more` is a mask of (steps,) if `masked`, and then the initial states, unless they are zero. Nodes that differ only
    in `final` expand to equal loops, which lowering merges.
    """
    kind = CELLS[cell]
    masks, given_states = (more[:1], more[1:]) if masked else ((), more)
    initial = given_states or (broadcast_like(0.0, Spec(weight_hh.shape[1:], True)),) * kind.states

    # The inputs of all steps are projected at once, by a convolution with one tap.
    input_bias, recurrent_bias = (bias_ih + bias_hh, []) if kind.adds_projections else (bias_ih, [bias_hh])
    projected = conv(x, reshape(weight_ih, shape=(*weight_ih.shape, 1)), input_bias)

    def step(states: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        new = kind.step(inputs[0], dense(states[0], weight_hh, *recurrent_bias), *states)
        if not masked:
            return new, new[0]
        return [where(inputs[1], *pair) for pair in zip(new, states, strict=True)], where(inputs[1], new[0], 0.0)

    results: tuple[Sequence[Tensor], Tensor] = scan(step, initial, (projected, *masks), reverse=reverse)
    finals, outputs = results
    return outputs if final is None else finals[final]


def _recurrence_type(x: Tensor, *operands: Tensor, cell: str, reverse: bool, masked: bool, final: int | None) -> Spec:
    """Check the arguments of `recurrence` and give its type, without tracing the cell."""
    kind, shapes = check_choice(cell, CELLS, "cell"), [operand.shape for operand in operands]
    check_bool(reverse, "reverse")
    if len(x.shape) != 2 or len(shapes) < 2 or len(shapes[1]) != 2:
        raise ValueError(f"expected samples of (features, steps) and two matrices, not {x.shape} and {shapes[:2]}")
    (features, steps), units = x.shape, shapes[1][1]
    rows = kind.gates * units
    required = [(rows, features), (rows, units), (rows,), (rows,), *[(steps,)] * check_bool(masked, "masked")]
    if shapes not in (required, required + [(units,)] * kind.states) or any(w.batched for w in operands[:4]):
        raise ValueError(f"weights, a mask and initial states of {shapes} do not fit {x.shape} and {units} units")
    if final is not None and check_int(final, "final", 0) >= kind.states:
        raise ValueError(f"a {cell} cell has no state {final}")
    return Spec((units, steps) if final is None else (units,), True)


recurrence.infer_type = _recurrence_type
