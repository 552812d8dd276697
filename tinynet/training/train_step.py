"""From a traced loss to the program of one training step: what `fit` and `Step` share."""

import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from tinynet import ops
from tinynet._util.cache import PlanCache
from tinynet.backends.base import Executable, NonFiniteError
from tinynet.inference.interface import Model
from tinynet.ir.rewrite import rewrite
from tinynet.ir.tensor import Shape, Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.network import Network, layers_in, variables_in
from tinynet.layers.tracing import layer_output, strip_layer_marks
from tinynet.passes.autodiff import gradients
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import RandomState, resolve_modes
from tinynet.training.batch_norms import in_call_order, needs_two_samples, one_value_a_channel
from tinynet.training.interrupts import Paced
from tinynet.training.optimizers import LARGEST, Optimizer, Updates
from tinynet.training.probabilities import check_softmaxes


class Setting:
    """A variable that a step reads and Python sets. It is written only when it changes, as back ends then copy it."""

    def __init__(self, name: str, shape: Shape = ()) -> None:
        self.variable = Variable(name, shape)
        self._value: float | list[float] | None = None

    def set(self, value: float | list[float]) -> None:
        if value != self._value:
            self.variable.value = self._value = value


def _outputs_of(layers: Sequence[Layer]) -> list[Tensor]:
    return [y for layer in layers if isinstance(layer, Model | Network) for y in layer.outputs]


def _variables_of(layers: Sequence[Layer], calls: Sequence[Tensor]) -> list[Variable]:
    """The layers' own variables, and those of any layers within them."""
    found = [variable for layer in layers for variable in layer.variables.values()]
    found += variables_in(_outputs_of(layers))
    for y in calls:
        call = y.attrs["call"]
        if call.layer in layers:
            found += [node for node in topological([y], call.inputs) if isinstance(node, Variable)]
    return list(dict.fromkeys(found))


class TrainStepBuilder:
    """One traced step that lowers a loss by moving the variables of the layers in `update`."""

    def __init__(self, traced: Sequence[Tensor], update: Sequence[Layer], optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.layers = layers_in([*traced, *_outputs_of(update)])
        calls = [node for node in topological(traced) if node.op is layer_output]
        self._owned = _variables_of(update, calls)
        if any(variable.dtype != "float32" for variable in self._owned):
            raise ValueError("an int8 model cannot be trained; train the float32 model, and quantize it again")
        fixed = [layer for layer in (*update, *self.layers) if not layer.trainable]
        thawed = [inner for layer in fixed for inner in layer.sublayers() if inner.trainable]
        frozen = set(_variables_of(fixed, calls)).difference(*(layer.variables.values() for layer in thawed))
        self._moving = [variable for variable in self._owned if variable not in frozen]

        def in_training(node: Tensor) -> Tensor:
            if node.op is not ops.by_mode:
                return node
            training, inference = node.inputs  # statistics that are frozen are used as at inference
            return inference if training.op is ops.track and training.inputs[1] in frozen else training

        self.outputs = rewrite(strip_layer_marks(in_call_order(traced)), in_training)
        self.full_batch = Setting("full_batch")
        self.needs_two_samples = False  # known once the loss has been differentiated

    def differentiate(
        self, loss: Tensor, results: Sequence[Tensor], noise: RandomState, rank: int = 0, samples: Tensor | None = None
    ) -> tuple[list[Tensor], Updates, Updates]:
        """For tensors made from `self.outputs`: the results, the gradients, and the next running and random state.

        `samples` is the size of the whole batch, if this rank has only a part of it.
        """
        # Models with one seed, and the ranks that share a model, each get random numbers of their own.
        salt = zlib.crc32(f"{sum(variable.size for variable in self._owned)} {rank}".encode()) >> 9
        samples = ops.batch_size() if samples is None else samples
        fullness, tracked = samples / ops.maximum(samples, self.full_batch.variable), set(self._moving)
        traced = strip_layer_marks([loss, *results])
        roots, state = resolve_modes(traced, noise, training=True, tracked=tracked, salt=salt, fullness=fullness)
        check_softmaxes([*self.outputs, *roots])  # a loss may have gone behind the last one
        self.needs_two_samples = needs_two_samples(roots)
        parameters = [variable for variable in self._moving if variable.learned]
        found = {p: g for p, g in zip(parameters, gradients(roots[0], parameters), strict=True) if g is not None}
        if not found:
            raise ValueError("there is nothing to train: the loss depends on no trainable parameter")
        self.optimizer.claim(self._owned)
        return roots[1:], found, state

    def updates(self, found: Mapping[Variable, Tensor], state: Mapping[Variable, Tensor]) -> Updates:
        capped = {v: ops.minimum(value, LARGEST) if v in self._moving else value for v, value in state.items()}
        return capped | self.optimizer.updates(found)

    def program(
        self, inputs: Sequence[Tensor], loss: Tensor, results: Sequence[Tensor], checked: int, noise: RandomState
    ) -> Program:
        """The whole step. The first `checked` results, and the gradients, must be finite for it to be applied."""
        outputs, found, state = self.differentiate(loss, results, noise)
        return Program(tuple(inputs), tuple(outputs), (*outputs[:checked], *found.values()), self.updates(found, state))


class Plan(Paced):
    """A compiled step, which holds for as long as the same layers are frozen.

    It does not refer to the updated models or the optimizer, so that they are freed without a collection.
    """

    def __init__(self, executable: Executable, descent: TrainStepBuilder) -> None:
        super().__init__(executable)
        self._layers, self._storage = descent.layers, descent.optimizer.storage
        self.writes = frozenset(descent._moving)
        self.uses = self.writes.union(variables_in(descent.outputs))
        self._made_for = self._conditions()
        self._full_batch = descent.full_batch
        self.needs_two_samples = descent.needs_two_samples

    def expect(self, full_batch: int, ranks: int = 1) -> None:
        """Say how large a full batch is. A smaller one moves running statistics less, in proportion."""
        if self.needs_two_samples and full_batch < 2 * ranks:
            raise one_value_a_channel(ranks)
        self._full_batch.set(full_batch)

    def _conditions(self) -> Iterable[object]:
        return self._storage.revision, [layer.trainable for layer in self._layers]

    def holds(self) -> bool:
        return self._conditions() == self._made_for


T = TypeVar("T")
P = TypeVar("P", bound=Plan)


def current_plan(plans: PlanCache[P], key: Hashable, make: Callable[[], P], size: Hashable) -> P:
    plan = plans.get(key, make, size)
    if plan.holds():
        return plan
    plans.drop(key)
    return plans.get(key, make, size)


def explained(slices: Iterator[T], taken: int, where: str) -> Iterator[T]:
    """The same slices, with advice on a step that is not finite. `taken` batches of `where` came before them."""
    try:
        yield from slices
    except NonFiniteError as error:
        origin = f": {error.origin}" if error.origin else ""
        error.args = (
            f"the loss or a gradient was not finite at batch {taken + error.step + 1} of {where}, so that step was not "
            f"applied and the model keeps its last good state{origin}; try a lower learning rate, clip_norm= on the "
            "optimizer, or scaling the data",
        )
        raise
