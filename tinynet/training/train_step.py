"""From a traced loss to the program of one training step. `fit` and `Step` share this."""

import zlib
from collections.abc import Mapping, Sequence

from tinynet import ops
from tinynet.backends.base import Executable, NonFiniteError
from tinynet.inference.interface import network_of
from tinynet.ir.rewrite import Match, Rule, apply_rules
from tinynet.ir.tensor import Shape, Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.network import layers_in, variables_in
from tinynet.layers.tracing import layer_output, strip_layer_marks
from tinynet.passes.autodiff import gradients
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import RandomState, resolve_modes
from tinynet.training.batch_norms import needs_two_samples, single_value_error, with_tracks_in_call_order
from tinynet.training.interrupts import SlicedExecutable
from tinynet.training.optimizers import STATE_LIMIT, Optimizer, Updates
from tinynet.training.probabilities import check_softmaxes
from tinynet.training.treatments import treatments
from tinynet.training.weight_average import average_updates

_SALT_SHIFT = 9  # Leaves 23 bits of a CRC-32, so that a salt plus a random stream's number is exact in float32.


class HostSetting:
    """A variable that Python sets and a step reads. Each write costs a back end a copy, so repeats are skipped."""

    def __init__(self, name: str, shape: Shape = ()) -> None:
        self.variable = Variable(name, shape)
        self._value: float | list[float] | None = None

    def set(self, value: float | list[float]) -> None:
        """Write the value, unless the variable has it already."""
        if value != self._value:
            self.variable.value = self._value = value


def _model_outputs(layers: Sequence[Layer]) -> list[Tensor]:
    """Return the outputs of those layers that are models."""
    return [y for layer in layers if (network := network_of(layer)) for y in network.outputs]


def _variables_of(layers: Sequence[Layer], layer_outputs: Sequence[Tensor]) -> list[Variable]:
    """Return the variables of `layers`, of the layers inside them, and those read by their calls in a trace."""
    variables = [variable for layer in layers for variable in layer.variables.values()]
    variables += variables_in(_model_outputs(layers))
    for y in layer_outputs:
        call = y.attrs["call"]
        if call.layer in layers:
            variables += [node for node in topological([y], call.inputs) if isinstance(node, Variable)]
    return list(dict.fromkeys(variables))


def _frozen_variables(layers: Sequence[Layer], layer_outputs: Sequence[Tensor]) -> set[Variable]:
    """Return the variables of the frozen layers, except those of a trainable layer inside a frozen one."""
    frozen = [layer for layer in layers if not layer.trainable]
    unfrozen = [inner for layer in frozen for inner in layer.sublayers() if inner.trainable]
    return set(_variables_of(frozen, layer_outputs)).difference(*(layer.variables.values() for layer in unfrozen))


def _in_training_mode(outputs: Sequence[Tensor], frozen: set[Variable]) -> list[Tensor]:
    """Take the training branch of each `by_mode`, except where it would update frozen running statistics."""

    def choose_branch(match: Match) -> Tensor:
        training, inference = match.node.inputs
        return inference if training.op is ops.track and training.inputs[1] in frozen else training

    return apply_rules("select_training_mode", outputs, [Rule("choose_branch", (ops.by_mode,), choose_branch)])


class TrainStepBuilder:
    """Builds a step that minimises a loss by updating the variables of the layers in `update`.

    `outputs` is `traced` in training mode. The caller computes its loss from those and passes it to `program`.
    """

    def __init__(self, traced: Sequence[Tensor], update: Sequence[Layer], optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.layers = layers_in([*traced, *_model_outputs(update)])
        layer_outputs = [node for node in topological(traced) if node.op is layer_output]
        self._variables = _variables_of(update, layer_outputs)
        frozen = _frozen_variables([*update, *self.layers], layer_outputs)
        self.updated = [variable for variable in self._variables if variable not in frozen]
        if any(variable.dtype != "float32" for variable in self.updated):
            raise ValueError(
                "an int8 model cannot be trained; train the float32 model and quantize it again or, to train the "
                "layers after an int8 part, freeze it with part.trainable = False"
            )
        self._treatments = treatments(optimizer, update)
        self.outputs = _in_training_mode(strip_layer_marks(with_tracks_in_call_order(traced)), frozen)
        self.full_batch_size = HostSetting("full_batch")
        self.needs_two_samples = False  # Set by `differentiate`.

    def differentiate(
        self,
        loss: Tensor,
        results: Sequence[Tensor],
        random_state: RandomState,
        rank: int = 0,
        samples: Tensor | None = None,
    ) -> tuple[list[Tensor], Updates, Updates]:
        """Return the results, each parameter's gradient, and the next running statistics and random state.

        `loss` and `results` are computed from `self.outputs`. `samples` is the size of the global batch, if this rank
        has only a shard of it.
        """
        # The salt gives different random numbers to different models with the same seed, and to each rank.
        model_size = sum(variable.size for variable in self._variables)
        salt = zlib.crc32(f"{model_size} {rank}".encode()) >> _SALT_SHIFT
        samples = ops.batch_size() if samples is None else samples
        fullness = samples / ops.maximum(samples, self.full_batch_size.variable)
        traced = strip_layer_marks([loss, *results])
        (loss, *outputs), next_state = resolve_modes(
            traced, random_state, training=True, tracked=set(self.updated), salt=salt, fullness=fullness
        )
        # A cross-entropy replaces the final softmax by its logits, so the model's own outputs are checked as well.
        check_softmaxes([*self.outputs, loss, *outputs])
        self.needs_two_samples = needs_two_samples([loss, *outputs])
        parameters = [variable for variable in self.updated if variable.learned]
        pairs = zip(parameters, gradients(loss, parameters), strict=True)
        by_parameter = {parameter: gradient for parameter, gradient in pairs if gradient is not None}
        if not by_parameter:
            raise ValueError("there is nothing to train: the loss depends on no trainable parameter")
        self.optimizer.claim(self._variables)
        return outputs, by_parameter, next_state

    def updates(self, by_parameter: Mapping[Variable, Tensor], next_state: Mapping[Variable, Tensor]) -> Updates:
        """Return the new value of every variable that the step writes, given the results of `differentiate`."""
        capped = {
            variable: ops.minimum(value, STATE_LIMIT) if variable in self.updated else value
            for variable, value in next_state.items()
        }
        updates = capped | self.optimizer.updates(by_parameter, self._treatments)
        if self.optimizer.ema_decay is not None:
            updates |= average_updates(self.optimizer, {v: updates[v] for v in self.updated if v in updates})
        return updates

    def program(
        self, inputs: Sequence[Tensor], loss: Tensor, results: Sequence[Tensor], checked: int, random_state: RandomState
    ) -> Program:
        """Return the whole step. It is applied only if the gradients and the first `checked` results are finite."""
        outputs, by_parameter, next_state = self.differentiate(loss, results, random_state)
        must_be_finite = (*outputs[:checked], *by_parameter.values())
        return Program(tuple(inputs), tuple(outputs), must_be_finite, self.updates(by_parameter, next_state))


class TrainStepPlan(SlicedExecutable):
    """A compiled training step. It is valid while the same layers are frozen and the optimizer has the same variables.

    It refers neither to the models nor to the optimizer, so that they are freed without a garbage collection.
    """

    def __init__(self, executable: Executable, builder: TrainStepBuilder) -> None:
        super().__init__(executable)
        self.writes: frozenset[Variable] = frozenset(builder.updated)
        self.uses = self.writes.union(variables_in(builder.outputs))
        self.needs_two_samples = builder.needs_two_samples
        self._full_batch_size = builder.full_batch_size
        self._layers, self._optimizer_state = builder.layers, builder.optimizer.storage
        self._revision = self._optimizer_state.revision
        self._trainable = [layer.trainable for layer in self._layers]

    def set_full_batch_size(self, size: int, ranks: int = 1) -> None:
        """Set the size of a full batch. A smaller batch moves running statistics less, in proportion."""
        if self.needs_two_samples and size < 2 * ranks:
            raise single_value_error(ranks)
        self._full_batch_size.set(size)

    def is_valid(self) -> bool:
        """Return whether the step still updates the right variables."""
        trainable = [layer.trainable for layer in self._layers]
        return trainable == self._trainable and self._optimizer_state.revision == self._revision


def add_advice(error: NonFiniteError, batch: int, where: str) -> None:
    """Give the error of a failed step its message. `batch` counts from 1 within `where`, such as "epoch 3"."""
    origin = f": {error.origin}" if error.origin else ""
    error.args = (
        f"the loss or a gradient was not finite at batch {batch} of {where}, so that step was not "
        f"applied and the model keeps its last good state{origin}; try a lower learning rate, clip_norm= on the "
        "optimizer, or scaling the data",
    )
