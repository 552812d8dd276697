"""tiny-dnn's recurrent cells, whose formulas differ from the usual ones. Each layer takes and gives a tensor a step."""

from typing import ClassVar

import numpy as np

from tinynet.ir.tensor import Shape, Tensor, as_tensor
from tinynet.layers.base import Layer
from tinynet.ops.convolution import dense
from tinynet.ops.pointwise import sigmoid, tanh


class UnrolledCell(Layer):
    """A cell that is unrolled over its inputs, from a state of zeros. Its parameters are in the order of the file."""

    INPUT_WEIGHTS: ClassVar[tuple[str, ...]]
    STATE_WEIGHTS: ClassVar[tuple[str, ...]]
    BIASES: ClassVar[tuple[str, ...]]

    def __init__(self, units: int, *, has_bias: bool) -> None:
        super().__init__()
        self.units, self.has_bias = units, has_bias

    @classmethod
    def parameter_names(cls, *, has_bias: bool) -> tuple[str, ...]:
        """The names of the arrays that tiny-dnn saves, in order."""
        return cls.INPUT_WEIGHTS + cls.STATE_WEIGHTS + (cls.BIASES if has_bias else ())

    def build(self, *shapes: Shape) -> None:
        for name in self.parameter_names(has_bias=self.has_bias):
            columns = shapes[0] if name in self.INPUT_WEIGHTS else (self.units,) if name in self.STATE_WEIGHTS else ()
            self.add_parameter(name, (self.units, *columns))

    def _sum(self, bias: str, **operands: Tensor) -> Tensor:
        """Each operand times the weights that it is named after, summed, plus the bias."""
        first, *others = (dense(x, self.variables[name]) for name, x in operands.items())
        return sum([*others, self.variables[bias]] if self.has_bias else others, first)

    def _step(self, x: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the next `hidden` and `memory`."""
        raise NotImplementedError

    def forward(self, *steps: Tensor) -> tuple[Tensor, ...]:
        hidden = memory = as_tensor(np.zeros(self.units))
        outputs = []
        for x in steps:
            y, hidden, memory = self._step(x, hidden, memory)
            outputs.append(y)
        return tuple(outputs)


class RnnCell(UnrolledCell):
    """h = tanh(U·x + W·h + b), and the output is V·h + c."""

    INPUT_WEIGHTS, STATE_WEIGHTS, BIASES = ("u",), ("w", "v"), ("b", "c")

    def _step(self, x: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = tanh(self._sum("b", u=x, w=hidden))
        return self._sum("c", v=hidden), hidden, memory


class GruCell(UnrolledCell):
    """A GRU whose reset gate acts before the state's weights, as in Cho et al. (2014)."""

    INPUT_WEIGHTS, STATE_WEIGHTS, BIASES = ("xz", "xr", "xh"), ("hh", "hz", "hr"), ("z", "r", "h")

    def _step(self, x: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        update, reset = sigmoid(self._sum("z", xz=x, hz=hidden)), sigmoid(self._sum("r", xr=x, hr=hidden))
        hidden = update * hidden + (1 - update) * tanh(self._sum("h", xh=x, hh=reset * hidden))
        return hidden, hidden, memory


class LstmCell(UnrolledCell):
    """An LSTM that, like tiny-dnn's, passes on its output gate rather than its hidden state."""

    INPUT_WEIGHTS, STATE_WEIGHTS, BIASES = ("xi", "xf", "xc", "xo"), ("hi", "hf", "hc", "ho"), ("i", "f", "c", "o")

    def _step(self, x: Tensor, hidden: Tensor, memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        i, f, c, o = (self._sum(gate, **{f"x{gate}": x, f"h{gate}": hidden}) for gate in self.BIASES)
        memory = sigmoid(f) * memory + sigmoid(i) * tanh(c)
        return sigmoid(o), sigmoid(o) * tanh(memory), memory


CELLS: dict[str, type[UnrolledCell]] = {"rnn_cell": RnnCell, "gru_cell": GruCell, "lstm_cell": LstmCell}
