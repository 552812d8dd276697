"""Recurrent layers: `RNN`, `GRU` and `LSTM`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, field
from typing import Any

from tinynet._util.checks import check_bool, check_choice, check_int
from tinynet.initializers import Fans, Initializer, get_initializer
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.base import Layer, LayerError
from tinynet.layers.builtin import Weights, built_in, layer_fields
from tinynet.layers.tracing import source_name
from tinynet.ops.movement import concat
from tinynet.ops.recurrent import CELLS, recurrence, step_mask

_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")

_SHARED_DOC = """
    With `bidirectional`, a second set of weights, named with the suffix `_reverse`, runs from the last step to the
    first. Outputs and states then have 2·units channels, those of the forward direction first. By default all weights
    start uniform in ±1/sqrt(units).

    Args:
        units: The size of the state.
        sequences: Whether to give the output at every step, as another recurrent layer needs, or only the last.
        bidirectional: Whether to run in both directions.
        states: Whether to give a tuple of the output and the final states. Initial states, which are otherwise zero,
            may always be passed as the last inputs.
        masked: Whether the second input tells which steps are padding: each sample's length, or a mask of (steps,)
            that is 1 at real steps and 0 elsewhere. A step of padding keeps the state and gives zeros.
        weight_init: The initializer of `weight_ih` and `weight_hh`: a name such as "xavier", an object from
            `tn.initializers`, or a function `(rng, shape, fans)`.
        bias_init: The initializer of `bias_ih` and `bias_hh`, given in the same way.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
"""


@layer_fields
class _Recurrent(Layer):
    """A cell of `ops.recurrent.CELLS`, run over a sequence in one or both directions."""

    units: int
    _: KW_ONLY
    sequences: bool = False
    bidirectional: bool = False
    states: bool = False
    masked: bool = False
    weight_init: str | Initializer = "default"
    bias_init: str | Initializer = "default"

    weight_ih, weight_hh, bias_ih, bias_hh = Weights(), Weights(), Weights(), Weights()
    weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse = Weights(), Weights(), Weights(), Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(self.units, "units")
        for flag in ("sequences", "bidirectional", "states", "masked"):
            check_bool(getattr(self, flag), flag)
        get_initializer(self.weight_init)
        get_initializer(self.bias_init)

    @property
    def _cell(self) -> str:
        raise NotImplementedError

    @property
    def _suffixes(self) -> Sequence[str]:
        """What the names of each direction's weights end in."""
        return ("", "_reverse") if self.bidirectional else ("",)

    def _masks_and_states(self, others: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Split the inputs after the sequence into the lengths or mask, if the layer takes one, and initial states."""
        return (others[:1], others[1:]) if self.masked else ((), others)

    def check_inputs(self, x: Tensor, *others: Tensor) -> None:
        if len(x.shape) != 2:
            advice = "add a feature axis, or embed the tokens" if len(x.shape) < 2 else "put Reshape() between them"
            raise LayerError(
                f"{self.label} needs (features, steps) per sample, but {source_name(x)} gives {x.shape}; {advice}. "
                "A recurrent layer gives every step only with sequences=True."
            )
        if self.masked and not others:
            raise ValueError("with masked=True it needs lengths or a mask as its second input, in a tn.Graph")
        count, shape = CELLS[self._cell].states, (self.units * len(self._suffixes),)
        _, initial = self._masks_and_states(others)
        given = [state.shape for state in initial]
        if given and given != [shape] * count:
            advice = "" if self.masked else "; to pass lengths or a mask, set masked=True"
            raise ValueError(f"it takes {count} initial state{'s' * (count > 1)} of {shape}, not {given}{advice}")

    def build(self, shape: Shape, *others: Shape) -> None:
        rows = CELLS[self._cell].gates * self.units
        for suffix in self._suffixes:
            for name, inputs in (("ih", shape[0]), ("hh", self.units)):
                fans = Fans(inputs, rows, stored=self.units)
                self.add_parameter(f"weight_{name}{suffix}", (rows, inputs), self.weight_init, fans=fans)
            for name in ("ih", "hh"):
                fans = Fans(self.units, rows, stored=self.units)
                self.add_parameter(f"bias_{name}{suffix}", rows, self.bias_init, fans=fans)

    def forward(self, x: Tensor, *others: Tensor) -> Any:
        given_masks, initial = self._masks_and_states(others)
        masks = [step_mask(x, valid) for valid in given_masks]

        def result(final: int | None) -> Tensor:
            """The output at every step or, if `final` is a number, that state at the end. State 0 is the output."""
            parts = []
            for direction, suffix in enumerate(self._suffixes):
                weights = [self.variables[name + suffix] for name in _WEIGHT_NAMES]
                own = slice(direction * self.units, (direction + 1) * self.units)
                states = [state[own] if self.bidirectional else state for state in initial]
                settings: dict[str, Any] = {"cell": self._cell, "reverse": bool(direction), "masked": self.masked}
                parts.append(recurrence(x, *weights, *masks, *states, **settings, final=final))
            return concat(*parts) if self.bidirectional else parts[0]

        output = result(None if self.sequences else 0)
        return (output, *map(result, range(CELLS[self._cell].states))) if self.states else output


@built_in
class RNN(_Recurrent):
    __doc__ = f"""An Elman network: h = activation(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh) at each step.

    Shapes, without the batch axis:
        input (features, steps), output (units,) or with `sequences` (units, steps), state h (units,),
        `weight_ih` (units, features), `weight_hh` (units, units), `bias_ih` and `bias_hh` (units,)
    {_SHARED_DOC}        activation: "tanh" or "relu".
    """

    activation: str = field(default="tanh", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.activation, dict.fromkeys(("tanh", "relu")), "activation")

    @property
    def _cell(self) -> str:
        return self.activation


@built_in
class GRU(_Recurrent):
    __doc__ = f"""A gated recurrent unit.

    At each step, with a = weight_ih @ x + bias_ih and b = weight_hh @ h + bias_hh, each cut into r, z and n:

        r = sigmoid(a_r + b_r),  z = sigmoid(a_z + b_z),  n = tanh(a_n + r·b_n),  h = (1 − z)·n + z·h

    Shapes, without the batch axis:
        input (features, steps), output (units,) or with `sequences` (units, steps), state h (units,),
        `weight_ih` (3·units, features), `weight_hh` (3·units, units), `bias_ih` and `bias_hh` (3·units,)
    {_SHARED_DOC}"""

    _cell = "gru"


@built_in
class LSTM(_Recurrent):
    __doc__ = f"""Long short-term memory.

    At each step, weight_ih @ x + bias_ih + weight_hh @ h + bias_hh is cut into i, f, g, o:

        c = sigmoid(f)·c + sigmoid(i)·tanh(g),  h = sigmoid(o)·tanh(c)

    Shapes, without the batch axis:
        input (features, steps), output (units,) or with `sequences` (units, steps), states h and c (units,),
        `weight_ih` (4·units, features), `weight_hh` (4·units, units), `bias_ih` and `bias_hh` (4·units,)
    {_SHARED_DOC}"""

    _cell = "lstm"
