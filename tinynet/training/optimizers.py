"""Optimizers. Each is one formula in ops, with PyTorch's definition and defaults."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import NamedTuple

from tinynet import ops
from tinynet._util.checks import check_bool, check_choice, check_float, check_positive
from tinynet.ir.tensor import Array, Tensor
from tinynet.ir.variable import Variable
from tinynet.training.optimizer_state import OptimizerState
from tinynet.training.schedules import RateSchedule, spans_fit
from tinynet.training.settings import optional_setting

Updates = dict[Variable, Tensor]

STATE_LIMIT = 1e38  # State is capped at this, so that a finite gradient never leaves an infinity behind.
_STEPS_PER_LAP = 2**20  # The step count has two digits, laps and steps, since a float32 stops counting at 2**24.
_OVERFLOW_SCALE = 2.0**-80  # This brings the squares of the largest gradients, and their sum, within float32's range.
_NORM_EPS = 1e-6  # Added to the gradient norm before dividing by it, as in PyTorch.
_MIN_EPS = 1e-30  # A smaller `eps` could be flushed to zero, and 0 / 0 is NaN.


class Treatment(NamedTuple):
    """How a parameter's step differs from those of others."""

    lr_factor: float = 1.0
    decays: bool = True


@dataclass(eq=False)
class Optimizer(ABC):
    """The base class of optimizers. It holds the learning rate and the state for the parameters of one model.

    Subclass it and define `step`. Before that is called, each gradient g of a parameter θ goes through

        g ← clip(g, −clip_value, clip_value)
        g ← g · min(1, clip_norm / ‖all gradients‖)
        g ← g + weight_decay · θ

    Once the optimizer is in use, only `lr` may change.

    Args:
        lr: The learning rate.
        weight_decay: This times each parameter is added to its gradient, as an L2 penalty would.
        schedule: A factor on `lr` by the number of steps taken, such as `tn.schedules.Cosine()`.
        clip_norm: The limit on the L2 norm of all gradients together.
        clip_value: The limit on the magnitude of each element of a gradient.
        weight_decay_on: "all" parameters, or only the "weights", which leaves out biases and normalisation layers.
        lr_factors: Factors on `lr` for some layers or nested models, by their names.
        ema_decay: Keep an exponential moving average of the weights with this decay, to validate and end `fit` on.
    """

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    schedule: RateSchedule | None = None
    clip_norm: float | None = None
    clip_value: float | None = None
    weight_decay_on: str = optional_setting("all")
    lr_factors: Mapping[str, float] | None = optional_setting(None)
    ema_decay: float | None = optional_setting(None)

    def __post_init__(self) -> None:
        self.storage = OptimizerState()
        self.lr = self.lr  # Now that there is storage, `__setattr__` checks the rate and writes it there.
        check_float(self.weight_decay, "weight_decay", 0)
        for name in ("clip_norm", "clip_value"):
            if getattr(self, name) is not None:
                check_positive(getattr(self, name), name)
        if isinstance(self.schedule, type):
            raise TypeError(f"schedule must be an instance, not the class itself: write {self.schedule.__name__}()")
        if self.schedule is not None and not callable(self.schedule):
            raise TypeError(f"schedule must be like tn.schedules.Cosine(steps), or a function, not {self.schedule!r}")
        check_choice(self.weight_decay_on, dict.fromkeys(["all", "weights"]), "weight_decay_on")
        if self.lr_factors is not None:
            self.lr_factors = _checked_factors(self.lr_factors)
        if self.ema_decay is not None:
            check_float(self.ema_decay, "ema_decay", 0, 1)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "lr" and "storage" in vars(self):
            self.storage.rate.value = value = check_float(value, "lr", 0, STATE_LIMIT)
        elif "storage" in vars(self) and self.storage.claimed and self._is_setting(name):
            raise AttributeError(f"this optimizer is in use, so its {name} is fixed; only lr may change")
        elif name == "learning_rate":
            raise AttributeError("an optimizer's learning rate is called lr")
        super().__setattr__(name, value)

    def _is_setting(self, name: str) -> bool:
        """Return whether an attribute is a field, or a number of a subclass that its formula may have compiled in."""
        own_number = isinstance(getattr(self, name, None), Real) and not self.storage.planning
        return name in self.__dataclass_fields__ or own_number

    def slot(self, parameter: Variable, name: str) -> Variable:
        """Return a state variable in the shape of a parameter. It starts at zero."""
        return self.storage.slot(parameter, name)

    def scalar(self, parameter: Variable | None, name: str) -> Variable:
        """Return one number of state. It starts at zero, and may depend only on the parameter's step count."""
        return self.storage.scalar(parameter, name)

    @abstractmethod
    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        """Return the parameter's new value, and put the new values of its slots and scalars into `updates`.

        `gradient` has the parameter's shape, and `lr` is a scalar that includes the schedule's factor.
        """

    def claim(self, variables: Collection[Variable]) -> None:
        """Tie this optimizer to a model, given all its variables."""
        if self.storage.claimed and self.storage.claimed.isdisjoint(variables):
            raise ValueError("this optimizer holds the state of another model's parameters; make one for each model")
        self.storage.claimed.update(variables)

    def updates(self, gradients: Mapping[Variable, Tensor], treatments: Mapping[Variable, Treatment]) -> Updates:
        """Return the new values of the parameters and of the optimizer's own state."""
        self.storage.regroup(gradients)
        updates: Updates = {}
        lr = self._scheduled(updates)
        self.storage.planning = True
        try:
            for parameter, gradient in self._clipped(gradients).items():
                factor, decays = treatments.get(parameter, Treatment())
                step = self._decayed_step if decays else self.step
                updates[parameter] = step(parameter, gradient, lr if factor == 1 else lr * factor, updates)
        finally:
            self.storage.planning = False
        return updates

    def _decayed_step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        return self.step(parameter, gradient, lr, updates)

    def _scheduled(self, updates: Updates) -> Tensor:
        """Return this step's learning rate, and advance the step count in `updates`."""
        if self.schedule is None:
            return self.storage.rate
        laps, steps = self.scalar(None, "laps"), self.scalar(None, "steps")
        lap_ends = steps > _STEPS_PER_LAP - 2  # This is the lap's last step, number _STEPS_PER_LAP − 1.
        updates[laps], updates[steps] = laps + lap_ends, ops.where(lap_ends, 0.0, steps + 1)
        step = laps * _STEPS_PER_LAP + steps
        if spans_fit(self.schedule):
            return self.storage.rate * self.schedule.factor_at(step, self.scalar(None, "length"))
        lr = self.storage.rate * self.schedule(step)
        if lr.shape or lr.batched:
            raise ValueError(f"a schedule must give one number, not {lr!r}")
        return lr

    def _clipped(self, gradients: Mapping[Variable, Tensor]) -> Mapping[Variable, Tensor]:
        if self.clip_value:
            gradients = {
                parameter: ops.clip(gradient, low=-self.clip_value, high=self.clip_value)
                for parameter, gradient in gradients.items()
            }
        if self.clip_norm:
            gradients = _clip_by_global_norm(gradients, self.clip_norm)
        return gradients

    def state(self, variables: Sequence[Variable]) -> dict[str, Array]:
        """Return the state for these variables as named arrays, in which a variable is named by its position."""
        return self.storage.arrays(variables)


def _checked_factors(factors: object) -> dict[str, float]:
    if not isinstance(factors, Mapping) or not all(isinstance(name, str) for name in factors):
        raise TypeError(f'lr_factors must map the names of layers to numbers, like {{"conv_1": 0.1}}, not {factors!r}')
    return {name: check_float(factors[name], f"lr_factors[{name!r}]", 0) for name in sorted(factors)}


def restart_schedule(optimizer: Optimizer, length: int) -> None:
    """Have a schedule that spans a `fit` start again, with this many steps. Compiled programs stay valid."""
    for name, value in (("laps", 0), ("steps", 0), ("length", length)):
        optimizer.scalar(None, name).value = value


def check_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the argument if it is an optimizer, and raise `TypeError` otherwise."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an instance such as tn.Adam(1e-3), not {optimizer!r}")
    return optimizer


def scheduled_steps(state: Mapping[str, Array]) -> int:
    """Return how many steps of its schedule an optimizer has taken, given its `state`."""
    return int(state.get("scalar.-1.laps", 0)) * _STEPS_PER_LAP + int(state.get("scalar.-1.steps", 0))


def _sum_of_squares(tensors: Iterable[Tensor]) -> Tensor:
    return sum((ops.sum(x * x) for x in tensors), ops.constant(0.0))


def _clip_by_global_norm(gradients: Mapping[Variable, Tensor], limit: float) -> Updates:
    """Scale the gradients so that their joint L2 norm is at most `limit`.

    Squares of gradients above 1e19 overflow, in which case the norm is that of the gradients times `_OVERFLOW_SCALE`.
    Both sums take one pass, whereas scaling by the largest gradient would take two.
    """
    unscaled = _sum_of_squares(gradients.values())
    # The minimum changes no value. It keeps a shader compiler from squaring first and scaling afterwards.
    scaled = _sum_of_squares(ops.minimum(gradient * _OVERFLOW_SCALE, STATE_LIMIT) for gradient in gradients.values())
    overflows = unscaled > STATE_LIMIT
    prescale = ops.where(overflows, _OVERFLOW_SCALE, 1.0)
    norm = ops.sqrt(ops.where(overflows, scaled, unscaled)) + _NORM_EPS * prescale
    scale = ops.minimum(limit / norm, ops.where(overflows, 1 / _OVERFLOW_SCALE, 1.0))
    return {parameter: gradient * prescale * scale for parameter, gradient in gradients.items()}


def _moving_average(slot: Variable, value: Tensor | float, beta: float, updates: Updates) -> Tensor:
    """Update an exponential moving average to beta · slot + (1 − beta) · value, and return the new value."""
    if slot not in updates:  # A scalar that many parameters share is updated once.
        updates[slot] = slot + (1 - beta) * (value - slot)
    return updates[slot]


def _capped_square(gradient: Tensor) -> Tensor:
    return ops.minimum(gradient * gradient, STATE_LIMIT)


@dataclass(eq=False)
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    For a parameter θ with gradient g, and a velocity v of the same shape that starts at zero:

        v ← momentum · v + g
        θ ← θ − lr · v,  or with `nesterov`,  θ ← θ − lr · (g + momentum · v)

    Args:
        lr: The learning rate.
        momentum: The decay of the velocity, from 0 to below 1.
        nesterov: Use Nesterov's momentum. It needs a momentum above 0.
        weight_decay: This times each parameter is added to its gradient, as an L2 penalty would.
        schedule: A factor on `lr` by the number of steps taken, such as `tn.schedules.Cosine()`.
        clip_norm: The limit on the L2 norm of all gradients together.
        clip_value: The limit on the magnitude of each element of a gradient.
        weight_decay_on: "all" parameters, or only the "weights", which leaves out biases and normalisation layers.
        lr_factors: Factors on `lr` for some layers or nested models, by their names.
        ema_decay: Keep an exponential moving average of the weights with this decay, to validate and end `fit` on.
    """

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
        return ops.clip(parameter + -lr * gradient, low=-STATE_LIMIT, high=STATE_LIMIT)


@dataclass(eq=False)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015).

    For a parameter θ with gradient g at step t, and moments m and v of the same shape that start at zero:

        m ← β₁ · m + (1 − β₁) · g
        v ← β₂ · v + (1 − β₂) · g²
        θ ← θ − lr · (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps)

    Args:
        lr: The learning rate.
        betas: The decay rates (β₁, β₂) of the two moments.
        eps: Added to the denominator.
        weight_decay: This times each parameter is added to its gradient, as an L2 penalty would.
        schedule: A factor on `lr` by the number of steps taken, such as `tn.schedules.Cosine()`.
        clip_norm: The limit on the L2 norm of all gradients together.
        clip_value: The limit on the magnitude of each element of a gradient.
        weight_decay_on: "all" parameters, or only the "weights", which leaves out biases and normalisation layers.
        lr_factors: Factors on `lr` for some layers or nested models, by their names.
        ema_decay: Keep an exponential moving average of the weights with this decay, to validate and end `fit` on.
    """

    betas: tuple[float, float] = (0.9, 0.999)
    _: KW_ONLY
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, not {self.betas!r}")
        self.betas = check_float(self.betas[0], "betas[0]", 0, 1), check_float(self.betas[1], "betas[1]", 0, 1)
        check_float(self.eps, "eps", _MIN_EPS)

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        mean = _moving_average(self.slot(parameter, "mean"), gradient, self.betas[0], updates)
        # The moving average of the constant 1 equals the bias correction 1 − beta^t, and avoids its cancellation.
        weight = _moving_average(self.scalar(parameter, "mean_weight"), 1.0, self.betas[0], updates)
        return parameter + (-lr / weight) * (mean / self._denominator(parameter, gradient, updates))

    def _denominator(self, parameter: Variable, gradient: Tensor, updates: Updates) -> Tensor:
        square = _moving_average(self.slot(parameter, "square"), _capped_square(gradient), self.betas[1], updates)
        weight = _moving_average(self.scalar(parameter, "square_weight"), 1.0, self.betas[1], updates)
        return ops.sqrt(square) * (1 / ops.sqrt(weight)) + self.eps


@dataclass(eq=False)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019).

    The decay shrinks a parameter θ directly, instead of being added to its gradient. With m and v as in `Adam`:

        θ ← θ − lr · ((m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + eps) + weight_decay · θ)

    Args:
        lr: The learning rate.
        betas: The decay rates (β₁, β₂) of the two moments.
        eps: Added to the denominator.
        weight_decay: The fraction of each parameter, times `lr`, that a step removes.
        schedule: A factor on `lr` by the number of steps taken, such as `tn.schedules.Cosine()`.
        clip_norm: The limit on the L2 norm of all gradients together.
        clip_value: The limit on the magnitude of each element of a gradient.
        weight_decay_on: "all" parameters, or only the "weights", which leaves out biases and normalisation layers.
        lr_factors: Factors on `lr` for some layers or nested models, by their names.
        ema_decay: Keep an exponential moving average of the weights with this decay, to validate and end `fit` on.
    """

    _: KW_ONLY
    weight_decay: float = 0.01

    def _decayed_step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        return self.step(parameter, gradient, lr, updates) + (lr * -self.weight_decay) * parameter


@dataclass(eq=False)
class Adamax(Adam):
    """Adam with the infinity norm in place of the second moment (Kingma and Ba, 2015).

    For a parameter θ with gradient g at step t, and m and u of the same shape that start at zero:

        m ← β₁ · m + (1 − β₁) · g
        u ← max(β₂ · u, |g| + eps)
        θ ← θ − lr · (m / (1 − β₁ᵗ)) / u

    Args:
        lr: The learning rate.
        betas: The decay rates (β₁, β₂) of m and u.
        eps: Added to the gradient's magnitude.
        weight_decay: This times each parameter is added to its gradient, as an L2 penalty would.
        schedule: A factor on `lr` by the number of steps taken, such as `tn.schedules.Cosine()`.
        clip_norm: The limit on the L2 norm of all gradients together.
        clip_value: The limit on the magnitude of each element of a gradient.
        weight_decay_on: "all" parameters, or only the "weights", which leaves out biases and normalisation layers.
        lr_factors: Factors on `lr` for some layers or nested models, by their names.
        ema_decay: Keep an exponential moving average of the weights with this decay, to validate and end `fit` on.
    """

    lr: float = 2e-3

    def _denominator(self, parameter: Variable, gradient: Tensor, updates: Updates) -> Tensor:
        slot = self.slot(parameter, "peak")
        return updates.setdefault(slot, ops.maximum(self.betas[1] * slot, abs(gradient) + self.eps))


@dataclass(eq=False)
class Adagrad(Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011).

    For a parameter θ with gradient g, and a sum s of the same shape that starts at zero:

        s ← s + g²
        θ ← θ − lr · g / (√s + eps)

    Args:
        lr: The learning rate.
        eps: Added to the denominator.
        weight_decay: This times each parameter is added to its gradient, as an L2 penalty would.
        schedule: A factor on `lr` by the number of steps taken, such as `tn.schedules.Cosine()`.
        clip_norm: The limit on the L2 norm of all gradients together.
        clip_value: The limit on the magnitude of each element of a gradient.
        weight_decay_on: "all" parameters, or only the "weights", which leaves out biases and normalisation layers.
        lr_factors: Factors on `lr` for some layers or nested models, by their names.
        ema_decay: Keep an exponential moving average of the weights with this decay, to validate and end `fit` on.
    """

    lr: float = 1e-2
    _: KW_ONLY
    eps: float = 1e-10

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.eps, "eps", _MIN_EPS)

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        slot = self.slot(parameter, "sum")
        total = updates[slot] = ops.minimum(slot + gradient * gradient, STATE_LIMIT)
        return parameter + -lr * (gradient / (ops.sqrt(total) + self.eps))


@dataclass(eq=False)
class RMSprop(Optimizer):
    """RMSprop (Tieleman and Hinton, 2012).

    For a parameter θ with gradient g, and s and v of the same shape that start at zero:

        s ← alpha · s + (1 − alpha) · g²
        v ← momentum · v + g / (√s + eps)
        θ ← θ − lr · v

    Args:
        lr: The learning rate.
        alpha: The decay rate of the mean square.
        eps: Added to the denominator.
        momentum: The decay of the velocity, from 0 to below 1.
        weight_decay: This times each parameter is added to its gradient, as an L2 penalty would.
        schedule: A factor on `lr` by the number of steps taken, such as `tn.schedules.Cosine()`.
        clip_norm: The limit on the L2 norm of all gradients together.
        clip_value: The limit on the magnitude of each element of a gradient.
        weight_decay_on: "all" parameters, or only the "weights", which leaves out biases and normalisation layers.
        lr_factors: Factors on `lr` for some layers or nested models, by their names.
        ema_decay: Keep an exponential moving average of the weights with this decay, to validate and end `fit` on.
    """

    lr: float = 1e-2
    alpha: float = 0.99
    _: KW_ONLY
    eps: float = 1e-8
    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.alpha, "alpha", 0, 1)
        check_float(self.eps, "eps", _MIN_EPS)
        check_float(self.momentum, "momentum", 0, 1)

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        square = _moving_average(self.slot(parameter, "square"), _capped_square(gradient), self.alpha, updates)
        direction = gradient / (ops.sqrt(square) + self.eps)
        if self.momentum:
            slot = self.slot(parameter, "velocity")
            direction = updates[slot] = self.momentum * slot + direction
        return parameter + -lr * direction
