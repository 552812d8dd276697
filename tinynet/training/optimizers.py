"""Optimizers: each is one formula in ops, with PyTorch's definitions and defaults."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import TYPE_CHECKING

from tinynet import ops
from tinynet._util.checks import check_bool, check_float, check_positive
from tinynet.ir.tensor import Array, Tensor
from tinynet.ir.variable import Variable
from tinynet.training.optimizer_state import OptimizerState

if TYPE_CHECKING:
    from tinynet.training.schedules import Schedule

Updates = dict[Variable, Tensor]

LARGEST = 1e38  # state is capped here, so that a finite gradient never leaves an infinity behind
_LAP = 2**20  # steps are counted in laps, because adding one stops changing a float32 at 2**24
_SHRINK = 2.0**-80  # brings the squares of the largest gradients, and their sum, into the range of float32


@dataclass(eq=False)
class Optimizer(ABC):
    """Holds the learning rate and the state for the parameters of one model. Only `lr` may change once it is in use.

    `schedule` scales `lr` by step. Gradients are limited to ±`clip_value`, then scaled to a total norm of at most
    `clip_norm`, and then `weight_decay` times the parameter is added.
    """

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    schedule: "Schedule | None" = None
    clip_norm: float | None = None
    clip_value: float | None = None

    def __post_init__(self) -> None:
        self.storage = OptimizerState()
        self.lr = self.lr
        check_float(self.weight_decay, "weight_decay", 0)
        for name in ("clip_norm", "clip_value"):
            if getattr(self, name) is not None:
                check_positive(getattr(self, name), name)
        if self.schedule is not None and not callable(self.schedule):
            raise TypeError(f"schedule must be like tn.schedules.Cosine(steps), or a function, not {self.schedule!r}")

    def __setattr__(self, name: str, value: object) -> None:
        if name == "lr" and "storage" in vars(self):
            self.storage.rate.value = value = check_float(value, "lr", 0, LARGEST)
        elif "storage" in vars(self) and self.storage.claimed and self._is_setting(name):
            raise AttributeError(f"this optimizer is in use, so its {name} is fixed; only lr may change")
        elif name == "learning_rate":
            raise AttributeError("an optimizer's learning rate is called lr")
        super().__setattr__(name, value)

    def _is_setting(self, name: str) -> bool:
        """A field, or a number that a subclass keeps, which its formula may have read."""
        own_number = isinstance(getattr(self, name, None), Real) and not self.storage.planning
        return name in self.__dataclass_fields__ or own_number

    def slot(self, parameter: Variable, name: str) -> Variable:
        """State in the shape of a parameter, which starts at zero."""
        return self.storage.slot(parameter, name)

    def scalar(self, parameter: Variable | None, name: str) -> Variable:
        """One number of state, which starts at zero and may depend only on how many steps the parameter has taken."""
        return self.storage.scalar(parameter, name)

    @abstractmethod
    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        """The parameter's new value. New values of slots and scalars go into `updates`."""

    def claim(self, variables: Collection[Variable]) -> None:
        """Tie this optimizer to a model, given all its variables."""
        if self.storage.claimed and self.storage.claimed.isdisjoint(variables):
            raise ValueError("this optimizer holds the state of another model's parameters; make one for each model")
        self.storage.claimed.update(variables)

    def updates(self, gradients: Mapping[Variable, Tensor]) -> Updates:
        """New values for the parameters and for the optimizer's own state."""
        self.storage.regroup(gradients)
        updates: Updates = {}
        lr = self._scheduled(updates)
        self.storage.planning = True
        try:
            for parameter, gradient in self._clipped(gradients).items():
                updates[parameter] = self._decayed_step(parameter, gradient, lr, updates)
        finally:
            self.storage.planning = False
        return updates

    def _decayed_step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        return self.step(parameter, gradient, lr, updates)

    def _scheduled(self, updates: Updates) -> Tensor:
        if self.schedule is None:
            return self.storage.rate
        laps, steps = self.scalar(None, "laps"), self.scalar(None, "steps")
        full = steps > _LAP - 2
        updates[laps], updates[steps] = laps + full, ops.where(full, 0.0, steps + 1)
        lr = self.storage.rate * self.schedule(laps * _LAP + steps)
        if lr.shape or lr.batched:
            raise ValueError(f"a schedule must give one number, not {lr!r}")
        return lr

    def _clipped(self, gradients: Mapping[Variable, Tensor]) -> Mapping[Variable, Tensor]:
        if self.clip_value:
            gradients = {p: ops.clip(g, low=-self.clip_value, high=self.clip_value) for p, g in gradients.items()}
        if self.clip_norm:
            gradients = _within_norm(gradients, self.clip_norm)
        return gradients

    def state(self, variables: Sequence[Variable]) -> dict[str, Array]:
        """Everything that it holds for a model with these variables, which are named by their positions."""
        return self.storage.arrays(variables)


def check_optimizer(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an instance such as tn.Adam(1e-3), not {optimizer!r}")
    return optimizer


def scheduled_steps(state: Mapping[str, Array]) -> int:
    """How many steps of its schedule an optimizer has taken, given its `state`."""
    return int(state.get("scalar.-1.laps", 0)) * _LAP + int(state.get("scalar.-1.steps", 0))


def _sum_of_squares(tensors: Iterable[Tensor]) -> Tensor:
    return sum((ops.sum(x * x) for x in tensors), ops.constant(0.0))


def _within_norm(gradients: Mapping[Variable, Tensor], limit: float) -> Updates:
    """Squares of gradients above 1e19 overflow; then the norm is that of the gradients times `_SHRINK`.

    Both sums are taken in one pass, where scaling by the largest gradient would need two.
    """
    plain = _sum_of_squares(gradients.values())
    # The minimum changes no value. It keeps a shader compiler from squaring first and scaling afterwards.
    shrunk = _sum_of_squares(ops.minimum(g * _SHRINK, LARGEST) for g in gradients.values())
    overflows = plain > LARGEST
    unit = ops.where(overflows, _SHRINK, 1.0)
    norm = ops.sqrt(ops.where(overflows, shrunk, plain)) + 1e-6 * unit
    scale = ops.minimum(limit / norm, ops.where(overflows, 1 / _SHRINK, 1.0))
    return {parameter: g * unit * scale for parameter, g in gradients.items()}


def _average(slot: Variable, value: Tensor | float, beta: float, updates: Updates) -> Tensor:
    if slot not in updates:  # many parameters share a scalar
        updates[slot] = slot + (1 - beta) * (value - slot)
    return updates[slot]


def _square(gradient: Tensor) -> Tensor:
    return ops.minimum(gradient * gradient, LARGEST)


@dataclass(eq=False)
class SGD(Optimizer):
    """Gradient descent, with optional momentum and Nesterov's look-ahead."""

    momentum: float = 0.0
    _: KW_ONLY
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.momentum, "momentum", 0, 1)
        if check_bool(self.nesterov, "nesterov") and not self.momentum:
            raise ValueError("nesterov=True needs a momentum above 0")

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.momentum:
            slot = self.slot(parameter, "velocity")
            velocity = updates[slot] = self.momentum * slot + gradient
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return ops.clip(parameter + -lr * gradient, low=-LARGEST, high=LARGEST)


@dataclass(eq=False)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    betas: tuple[float, float] = (0.9, 0.999)
    _: KW_ONLY
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, not {self.betas!r}")
        self.betas = check_float(self.betas[0], "betas[0]", 0, 1), check_float(self.betas[1], "betas[1]", 0, 1)
        check_float(self.eps, "eps", 1e-30)

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        mean = _average(self.slot(parameter, "mean"), gradient, self.betas[0], updates)
        # The same average of the constant 1 is the correction 1 − beta^t, without the cancellation.
        weight = _average(self.scalar(parameter, "mean_weight"), 1.0, self.betas[0], updates)
        return parameter + (-lr / weight) * (mean / self._spread(parameter, gradient, updates))

    def _spread(self, parameter: Variable, gradient: Tensor, updates: Updates) -> Tensor:
        square = _average(self.slot(parameter, "square"), _square(gradient), self.betas[1], updates)
        weight = _average(self.scalar(parameter, "square_weight"), 1.0, self.betas[1], updates)
        return ops.sqrt(square) * (1 / ops.sqrt(weight)) + self.eps


@dataclass(eq=False)
class AdamW(Adam):
    """Adam whose `weight_decay` shrinks the parameter itself, by lr·weight_decay (Loshchilov and Hutter, 2019)."""

    _: KW_ONLY
    weight_decay: float = 0.01

    def _decayed_step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        return self.step(parameter, gradient, lr, updates) + (lr * -self.weight_decay) * parameter


@dataclass(eq=False)
class Adamax(Adam):
    """Adam that divides by a decaying maximum of the gradient's magnitude (Kingma and Ba, 2015)."""

    lr: float = 2e-3

    def _spread(self, parameter: Variable, gradient: Tensor, updates: Updates) -> Tensor:
        slot = self.slot(parameter, "peak")
        return updates.setdefault(slot, ops.maximum(self.betas[1] * slot, abs(gradient) + self.eps))


@dataclass(eq=False)
class Adagrad(Optimizer):
    """Divides by the root of the sum of all squared gradients so far (Duchi, Hazan and Singer, 2011)."""

    lr: float = 1e-2
    _: KW_ONLY
    eps: float = 1e-10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.eps, "eps", 1e-30)

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        slot = self.slot(parameter, "sum")
        total = updates[slot] = ops.minimum(slot + gradient * gradient, LARGEST)
        return parameter + -lr * (gradient / (ops.sqrt(total) + self.eps))


@dataclass(eq=False)
class RMSprop(Optimizer):
    """Divides by the root of an average of squared gradients that decays by `alpha` (Tieleman and Hinton, 2012)."""

    lr: float = 1e-2
    alpha: float = 0.99
    _: KW_ONLY
    eps: float = 1e-8
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.alpha, "alpha", 0, 1)
        check_float(self.eps, "eps", 1e-30)
        check_float(self.momentum, "momentum", 0, 1)

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        square = _average(self.slot(parameter, "square"), _square(gradient), self.alpha, updates)
        move = gradient / (ops.sqrt(square) + self.eps)
        if self.momentum:
            slot = self.slot(parameter, "velocity")
            move = updates[slot] = self.momentum * slot + move
        return parameter + -lr * move
