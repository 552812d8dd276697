"""Training and running multilayer perceptrons on plans that all estimators share.

Planning a step takes longer than training on a small table. So an estimator holds only arrays of weights, and borrows
a `_Workspace` of its architecture, which has the compiled programs, for the length of one call. All other settings
are variables in those programs. Every batch is full, so that one plan serves any number of rows.
"""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

import tinynet.backends.cpu  # noqa: F401  # Like scikit-learn's own estimators, these load their code on import.
from tinynet import ops
from tinynet._util.intmath import round_up
from tinynet._util.threads import get_threads
from tinynet.ir.tensor import Array, Tensor
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.elementwise import Dropout
from tinynet.layers.linear import Dense
from tinynet.model.model import Sequential
from tinynet.ops.cross_entropy import one_hot_cross_entropy
from tinynet.passes.resolve_modes import RandomState
from tinynet.training.optimizers import Adam, Updates
from tinynet.training.schedules import Linear
from tinynet.training.step import Step

_KEPT_ARCHITECTURES = 32  # The workspaces of those used longest ago are freed.
_PREDICTION_BATCH = 64  # With one batch size, a row's prediction does not depend on the rows beside it.
_WARMUP_SHARE = 0.1
_BETAS = (0.9, 0.99)


class Architecture(NamedTuple):
    """All that the compiled programs depend on."""

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    activation: str
    dropout: float
    classifies: bool
    backend: str

    def new_model(self) -> Sequential:
        """Return an untrained model, which ends in logits or standardised targets."""
        layers: list[Layer] = []
        for units in self.hidden:
            layers.append(Dense(units, activation=self.activation))
            if self.dropout:
                layers.append(Dropout(self.dropout))
        return Sequential([*layers, Dense(self.outputs)], self.inputs, backend=self.backend, seed=0)


class Settings(NamedTuple):
    """The settings of one training run that need no plan of their own, and the batch size."""

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    label_smoothing: float


class _AdamWithVariableDecay(Adam):
    """AdamW on the weight matrices, with the decay in a variable."""

    decay: Variable

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        moved = super().step(parameter, gradient, lr, updates)
        return moved + (lr * -self.decay) * parameter if len(parameter.shape) > 1 else moved


def _variables(model: Sequential) -> list[Variable]:
    return [variable for layer in model.layers for variable in layer.variables.values()]


def _assign(variables: Sequence[Variable], weights: Sequence[Array]) -> None:
    for variable, value in zip(variables, weights, strict=True):
        variable.value = value


def build(architecture: Architecture, weights: Sequence[Array]) -> Sequential:
    """Return a model of its own with these weights."""
    model = architecture.new_model()
    _assign(_variables(model), weights)
    return model


def _cross_entropy(logits: Tensor, label: Tensor, smoothing: Tensor) -> Tensor:
    """`tn.CrossEntropy` would compile the smoothing in as a constant."""
    (classes,) = logits.shape
    one_hot = ops.equal(label, np.arange(classes))
    # Smoothing adds a term that is linear in the logits. This form needs fewer kernels than smoothed targets do.
    return one_hot_cross_entropy(logits, one_hot) + ops.sum((one_hot - 1 / classes) * smoothing * logits)


def _squared_error(output: Tensor, target: Tensor) -> Tensor:
    return (output - target) ** 2


class _Workspace:
    """A model with its plans, and the training step once one is needed."""

    def __init__(self, architecture: Architecture) -> None:
        self.model = architecture.new_model()
        self.variables = _variables(self.model)
        self.steps, self.decay, self.smoothing = (Variable(name, ()) for name in ("steps", "decay", "smoothing"))
        self.loss = partial(_cross_entropy, smoothing=self.smoothing) if architecture.classifies else _squared_error
        self.drops = architecture.dropout > 0
        self.holds: Sequence[Array] | None = None  # The weights that are in the model now.

    @cached_property
    def step(self) -> Step:
        model, loss = self.model, self.loss
        optimizer = _AdamWithVariableDecay(
            betas=_BETAS, schedule=partial(Linear(warmup=_WARMUP_SHARE).factor_at, steps=self.steps)
        )
        optimizer.decay = self.decay
        return Step(lambda x, target: loss(model(x), target), optimizer, model)

    def restart(self, settings: Settings, rng: np.random.Generator) -> None:
        """Forget the previous run, and draw new weights and a new random state."""
        self.holds = None
        for variable in self.variables:
            variable.initialize(rng)
        if self.drops:
            state, fresh = self.model.training_random_state, RandomState(int(rng.integers(2**32)))
            state.stream.value, state.step.value = fresh.stream.host(), fresh.step.host()
        self.step.optimizer.storage.reset()
        self.step.optimizer.lr = settings.learning_rate
        self.steps.value, self.decay.value = settings.steps, settings.weight_decay
        self.smoothing.value = settings.label_smoothing


@lru_cache(_KEPT_ARCHITECTURES)
def _idle_workspaces(architecture: Architecture, threads: int) -> deque[_Workspace]:
    return deque()


@contextlib.contextmanager
def _borrowed(architecture: Architecture) -> Iterator[_Workspace]:
    """Lend a workspace to this thread alone. One in which an error arose is not used again."""
    idle = _idle_workspaces(architecture, get_threads())
    try:
        workspace = idle.pop()
    except IndexError:
        workspace = _Workspace(architecture)
    yield workspace
    idle.append(workspace)


def train(
    architecture: Architecture,
    settings: Settings,
    data: tuple[Array, Array],
    orders: Iterable[Array],
    rng: np.random.Generator,
) -> tuple[list[Array], Array]:
    """Train on the rows of (inputs, targets) that `orders` list. Return the new weights and each step's loss."""
    with _borrowed(architecture) as workspace:
        workspace.restart(settings, rng)
        losses = [workspace.step.run(*data, batch_size=settings.batch_size, order=order) for order in orders]
        workspace.holds = weights = [variable.value for variable in workspace.variables]
    return weights, np.concatenate(losses)


def predict(architecture: Architecture, weights: Sequence[Array], x: Array) -> Array:
    """Return the outputs of the network with these weights, as float64."""
    padded = np.zeros((round_up(len(x), _PREDICTION_BATCH), x.shape[1]), np.float32)
    padded[: len(x)] = x
    with _borrowed(architecture) as workspace:
        if workspace.holds is not weights:
            _assign(workspace.variables, weights)
            workspace.holds = weights
        outputs: Array = workspace.model.predict(padded, _PREDICTION_BATCH)
    return outputs[: len(x)].astype(np.float64)
