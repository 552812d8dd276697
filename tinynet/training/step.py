"""Building the program of one training step."""

from collections.abc import Callable, Sequence

from tinynet.graph.gradients import gradients
from tinynet.graph.modes import RandomState, resolve
from tinynet.graph.program import Program
from tinynet.graph.tensor import Tensor
from tinynet.graph.variable import Variable
from tinynet.layers.base import unmarked
from tinynet.training.optimizers import Optimizer


def training_program(
    inputs: Sequence[Tensor],
    traced: Sequence[Tensor],
    outputs_of: Callable[[list[Tensor]], Sequence[Tensor]],
    optimizer: Optimizer,
    variables: Sequence[Variable],
    random_state: RandomState,
) -> Program:
    """A step that lowers the first of `outputs_of(traced in training mode)` by moving `variables`."""
    resolved, updates = resolve(unmarked(traced), random_state, training=True, tracked=set(variables))
    outputs = outputs_of(resolved)
    parameters = [variable for variable in variables if variable.learned]
    found = {p: g for p, g in zip(parameters, gradients(outputs[0], parameters), strict=True) if g is not None}
    if not found:
        raise ValueError("there is nothing to train: the loss depends on no trainable parameter")
    checked = (outputs[0], *found.values())
    return Program(tuple(inputs), tuple(outputs), checked, updates | optimizer.updates(found))
