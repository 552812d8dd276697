"""Import rules for ONNX's RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinynet._util.checks import check_choice
from tinynet.interop.common import emulated_math
from tinynet.interop.common.imported_graph import call_layer
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.operators import GATE_ORDERS
from tinynet.interop.onnx.values import Computed, KnownArray
from tinynet.ir.tensor import Array, Shape, Tensor, as_tensor, is_filled
from tinynet.layers.base import Layer
from tinynet.layers.recurrent import GRU, LSTM, RNN
from tinynet.ops import activations as act
from tinynet.ops.convolution import conv, dense
from tinynet.ops.movement import concat, expand_dims, index, reshape, transpose
from tinynet.ops.pointwise import broadcast, sigmoid, tanh, where
from tinynet.ops.recurrent import recurrence, step_mask
from tinynet.ops.scan import scan
from tinynet.ops.sizes import with_sizes

_DEFAULT_ACTIVATIONS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": sigmoid,
    "tanh": tanh,
    "relu": act.relu,
    "softsign": act.softsign,
    "softplus": act.softplus,
    "hardsigmoid": functools.partial(emulated_math.hard_sigmoid, alpha=0.2, beta=0.5),
}
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}  # whether each is reversed
_SUFFIXES = "", "_reverse"
_KEEPING_ZEROS = broadcast, with_sizes, index, reshape, transpose, expand_dims
_ADDING_NUMBERS = "add_numbers", "add_positions"  # the ops within `with_sizes` that do not keep zeros


class Recurrent(Layer):
    """A recurrent operator with options that `RNN`, `GRU` and `LSTM` lack. Its inputs and weights are like theirs.

    It gives the output at every step, and then the final states.
    """

    def __init__(self, operator: str, shapes: dict[str, Shape], masked: bool, **options: Any) -> None:
        super().__init__()
        self.operator, self.shapes, self.masked = operator, shapes, masked
        self.reversals: Sequence[bool] = options["reversals"]
        self.activations: Sequence[Sequence[str]] = options["activations"]  # for each direction
        self.limit: float | None = options["limit"]  # of the inputs of the gates' activations
        self.resets_first: bool = options["resets_first"]  # a GRU's reset gate comes before its recurrent weights

    def build(self, *shapes: Shape) -> None:
        for name, shape in self.shapes.items():
            self.add_parameter(name, shape)

    def built_in_cell(self) -> str | None:
        """The cell of `ops.recurrent` that all directions compute, if there is one."""
        (first, *others), is_plain = self.activations, self.limit is None and not self.resets_first
        if not is_plain or "peephole" in self.shapes or any(other != first for other in others):
            return None
        if self.operator == "RNN":
            return first[0] if first[0] in ("tanh", "relu") else None
        return self.operator.lower() if first == _DEFAULT_ACTIVATIONS[self.operator] else None

    def _step(self, direction: int, x: Tensor, h: Tensor, *c: Tensor) -> list[Tensor]:
        """The next states, from the projected input. Gates are in PyTorch's order."""
        units, suffix = h.shape[0], _SUFFIXES[direction]
        weight, bias = self.variables[f"weight_hh{suffix}"], self.variables[f"bias_hh{suffix}"]
        # As in ONNX's formulas, f is the gates' activation. The others are the candidate's and an LSTM's output's.
        f, *others = (_ACTIVATIONS[name] for name in self.activations[direction])

        def part(y: Tensor, gate: int) -> Tensor:
            return y[gate * units : (gate + 1) * units]

        def limited(y: Tensor) -> Tensor:
            return y if self.limit is None else act.clip(y, low=-self.limit, high=self.limit)

        recurrent = dense(h, weight, bias)
        total = x + recurrent
        if self.operator == "RNN":
            return [f(limited(total))]
        if self.operator == "GRU":
            reset, update = (f(limited(part(total, gate))) for gate in (0, 1))
            past = part(dense(reset * h, weight, bias), 2) if self.resets_first else reset * part(recurrent, 2)
            candidate = others[0](limited(part(x, 2) + past))
            return [candidate + update * (h - candidate)]
        peephole = self.variables.get(f"peephole{suffix}")  # for the input, output and forget gates

        def gate(number: int, cell: Tensor, row: int) -> Tensor:
            y = part(total, number)
            return f(limited(y if peephole is None else y + part(peephole, row) * cell))

        cell = gate(1, c[0], 2) * c[0] + gate(0, c[0], 0) * others[0](limited(part(total, 2)))
        return [gate(3, cell, 1) * others[1](cell), cell]

    def _run(self, direction: int, x: Tensor, masks: list[Tensor], initial: list[Tensor]) -> list[Tensor]:
        names = (f"{name}{_SUFFIXES[direction]}" for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
        weights, reverse = [self.variables[name] for name in names], self.reversals[direction]
        count = 2 if self.operator == "LSTM" else 1
        if cell := self.built_in_cell():
            settings: dict[str, Any] = {"cell": cell, "reverse": reverse, "masked": self.masked}
            return [recurrence(x, *weights, *masks, *initial, **settings, final=n) for n in (None, *range(count))]

        def step(states: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
            new = self._step(direction, inputs[0], *states)
            if not masks:
                return new, new[0]
            return [where(inputs[1], *pair) for pair in zip(new, states, strict=True)], where(inputs[1], new[0], 0.0)

        projected = conv(x, weights[0][:, :, None], weights[2])
        start = initial or [as_tensor(np.zeros(weights[1].shape[1]))] * count
        finals, outputs = scan(step, start, (projected, *masks), reverse=reverse)
        return [outputs, *finals]

    def forward(self, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        masks, units = [step_mask(x, lengths) for lengths in others[: self.masked]], self.shapes["weight_hh"][1]
        runs = [
            self._run(n, x, masks, [state[n * units : (n + 1) * units] for state in others[self.masked :]])
            for n in range(len(self.reversals))
        ]
        return tuple(concat(*parts) if len(parts) > 1 else parts[0] for parts in zip(*runs, strict=True))


def _read_weights(node: NodeReader, directions: int) -> dict[str, Array]:
    """The weights by the names that tinynet's layers give them, with the gates in PyTorch's order."""
    weight_ih, weight_hh, order = node.array(1), node.array(2), np.argsort(GATE_ORDERS[node.kind])
    units = node.attribute("hidden_size", weight_hh.shape[-1])
    rows = len(order) * units
    if weight_ih.shape[:2] != (directions, rows) or weight_hh.shape != (directions, rows, units) or weight_ih.ndim != 3:
        raise ValueError(f"its weights of {weight_ih.shape} and {weight_hh.shape} do not fit {units} units")
    biases = np.split(node.array(3, np.zeros((directions, 2 * rows))), 2, axis=1)
    arrays = dict(zip(("weight_ih", "weight_hh", "bias_ih", "bias_hh"), (weight_ih, weight_hh, *biases), strict=True))
    weights = {}
    for direction, suffix in enumerate(_SUFFIXES[:directions]):
        for name, array in arrays.items():
            gates = array[direction].reshape(len(order), units, -1)
            weights[name + suffix] = gates[order].reshape(array.shape[1:])
        if node.array(7, 0).any():
            weights[f"peephole{suffix}"] = node.array(7)[direction].reshape(3 * units)
    return weights


def _layer(node: NodeReader, reversals: Sequence[bool], masked: bool) -> Layer:
    """The layer for a node, with its weights. It is a built-in one if that computes the same."""
    defaults, weights = _DEFAULT_ACTIVATIONS[node.kind], _read_weights(node, len(reversals))
    names = [name.decode().lower() for name in node.attribute("activations", ())] or defaults * len(reversals)
    if len(names) < len(defaults) * len(reversals) or node.attribute("input_forget", 0):
        raise ValueError("it has too few activations, or couples its input and forget gates, which is not supported")
    for name in names:
        check_choice(name, _ACTIVATIONS, "activation")
    for setting, default in (("activation_alpha", 0.2), ("activation_beta", 0.5)):
        if not np.allclose(node.attribute(setting, default), default) and "hardsigmoid" in names:
            raise ValueError(f"its {setting} must be {default}")
    layer: Layer = Recurrent(
        node.kind,
        {name: array.shape for name, array in weights.items()},
        masked,
        reversals=reversals,
        activations=[tuple(names[n * len(defaults) :][: len(defaults)]) for n in range(len(reversals))],
        limit=node.attribute("clip"),
        resets_first=node.kind == "GRU" and not node.attribute("linear_before_reset", 0),
    )
    if isinstance(layer, Recurrent) and (cell := layer.built_in_cell()) and not reversals[0]:
        built_in: Any = {"gru": GRU, "lstm": LSTM}.get(cell, functools.partial(RNN, activation=cell))
        units = weights["weight_hh"].shape[1]
        layer = built_in(units, sequences=True, bidirectional=len(reversals) == 2, states=True, masked=masked)
    layer.build_for(((weights["weight_ih"].shape[1], 1),))
    for name, array in weights.items():
        layer.variables[name].value = array
    return layer


def _is_zero(node: NodeReader, position: int) -> bool:
    """Whether an initial state is absent or zero. Exporters spell zeros out for the batch size."""
    if not node.has(position):
        return True
    x = node.computed(position).tensor
    while x.op in _KEEPING_ZEROS and x.attrs.get("op") not in _ADDING_NUMBERS:
        x = x.inputs[0]
    return is_filled(x, 0)


def _lengths(node: NodeReader, steps: Any) -> list[Computed]:
    """Each sequence's length, unless all of them are whole."""
    if not node.has(4):
        return []
    known = node.value(4)
    is_whole = isinstance(known, KnownArray) and all(length == steps for length in known.objects.flat)
    return [] if is_whole else [node.computed(4)]


@rule(*GATE_ORDERS)
def _recurrent(node: NodeReader) -> tuple[Result, ...]:
    layouts, batch_first = node.layouts, bool(node.attribute("layout", 0))
    reversals = check_choice(node.attribute("direction", "forward"), _DIRECTIONS, "direction")
    x = layouts.transpose(node.computed(), (0, 2, 1) if batch_first else (1, 2, 0))
    batch, _, steps = layouts.dims(x)
    lengths, positions = _lengths(node, steps), (5, 6) if node.kind == "LSTM" else (5,)
    layer, initial = _layer(node, reversals, bool(lengths)), []
    units = layer.variables["weight_hh"].shape[1]
    if not all(_is_zero(node, position) for position in positions):
        given = node.computed(next(filter(node.has, positions)))
        for position in positions:
            state = node.computed(position) if node.has(position) else given.holding(given.tensor * 0)
            state = layouts.move_axis(state, 0 if batch_first else 1, 0)
            initial.append(layouts.reshape(state, (layouts.dims(state)[0], len(reversals) * units)))

    def run(*tensors: Tensor) -> list[Tensor]:
        inputs = list(map(node.sizes.batched, tensors))
        y, *finals = (call_layer(*inputs, layer=layer, position=n) for n in range(1 + len(positions)))
        if lengths and initial:  # For a length of 0, ONNX Runtime gives zeros in place of the initial state.
            finals = [where(inputs[1], final, 0.0) for final in finals]
        return [y, *finals]

    y, *finals = layouts.map_rows(run, x, *lengths, *initial)
    y = layouts.reshape(layouts.move_axis(y, 1, 2), (batch, steps, len(reversals), units))
    finals = [layouts.reshape(final, (batch, len(reversals), units)) for final in finals]
    if batch_first:
        return y, *finals
    return layouts.move_axis(y, 0, 2), *(layouts.move_axis(final, 0, 1) for final in finals)
