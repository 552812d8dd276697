"""Learning-rate schedules. Each maps the number of steps already taken to a factor on `lr`, in ops."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import TypeAlias, TypeGuard

import numpy as np

from tinynet import ops
from tinynet._util.checks import check_bool, check_float, check_int, check_positive
from tinynet.backends.base import Data
from tinynet.backends.numpy import NumpyBackend
from tinynet.ir.rewrite import fingerprint
from tinynet.ir.tensor import Tensor, as_tensor
from tinynet.layers.tracing import Input, strip_layer_marks
from tinynet.ops.pointwise import small_sine
from tinynet.passes.program import Program
from tinynet.training.plateau import Plateau

RateSchedule: TypeAlias = Callable[[Tensor], Tensor]

__all__ = ["Cosine", "Exponential", "Linear", "OneCycle", "Plateau"]

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # The native back ends flush smaller values to zero.


@dataclass(frozen=True)
class Finite(ABC):
    """A schedule with a length. Without `steps`, it spans each call of `fit`."""

    steps: int | None = None

    @abstractmethod
    def factor_at(self, step: Tensor, steps: Tensor | int) -> Tensor:
        """Return the factor after `step` steps, for a length of `steps`."""

    def __call__(self, step: Tensor) -> Tensor:
        """Return the factor after `step` steps."""
        if self.steps is None:
            raise ValueError(f"{type(self).__name__} takes its length from fit; to use it elsewhere, give it steps")
        return self.factor_at(step, self.steps)


def _half_cosine(remaining: Tensor) -> Tensor:
    """Return (1 + cos(π · p)) / 2 for p = 1 − remaining, without its cancellation near the end."""
    sine = small_sine(remaining * (math.pi / 2))
    return sine * sine


@dataclass(frozen=True)
class Linear(Finite):
    """A linear warm-up, followed by a linear decay.

    After t steps the factor on `lr` is (t + 1) / warmup while t < warmup, and then

        final + (1 − final) · r,  where r = max(0, (steps − t) / (steps − warmup)).

    Args:
        steps: The step at which the factor reaches `final`, and then stays. It includes the warm-up. By default the
            schedule spans each `fit`.
        final: The last factor.
        warmup: The number of steps over which the factor rises to 1, or a share of `steps` below 1.
    """

    _: KW_ONLY
    final: float = 0.0
    warmup: float = 0

    def __post_init__(self) -> None:
        is_share = not isinstance(self.warmup, Integral) and 0 < check_float(self.warmup, "warmup") < 1
        warmup_steps = 0 if is_share else check_int(self.warmup, "warmup, unless it is a share below 1,", 0)
        if self.steps is not None:
            check_int(self.steps, "steps, which includes the warm-up,", warmup_steps + 1)
        check_float(self.final, "final", 0)

    def _curve(self, remaining: Tensor) -> Tensor:
        return remaining

    def factor_at(self, step: Tensor, steps: Tensor | int) -> Tensor:
        warmup: Tensor | float = self.warmup
        if 0 < self.warmup < 1:
            warmup = ops.minimum(ops.floor(self.warmup * steps + 0.5), steps - 1)
        remaining = ops.maximum((steps - step) / (steps - warmup), 0.0)
        factor = self.final + (1 - self.final) * self._curve(remaining)
        if not self.warmup:
            return factor
        divisor = ops.maximum(warmup, 1.0) if self.warmup < 1 else warmup  # A small share may round to no steps.
        return ops.where(warmup - step, (step + 1) / divisor, factor)


@dataclass(frozen=True)
class Cosine(Linear):
    """A linear warm-up, followed by a decay along half a cosine (Loshchilov and Hutter, 2017).

    After t steps the factor on `lr` is (t + 1) / warmup while t < warmup, and then

        final + (1 − final) · (1 + cos(π · p)) / 2,  where p = min(1, (t − warmup) / (steps − warmup)).

    Args:
        steps: The step at which the factor reaches `final`, and then stays. It includes the warm-up. By default the
            schedule spans each `fit`.
        final: The last factor.
        warmup: The number of steps over which the factor rises to 1, or a share of `steps` below 1.
    """

    def _curve(self, remaining: Tensor) -> Tensor:
        return _half_cosine(remaining)


@dataclass(frozen=True)
class OneCycle(Finite):
    """The one-cycle policy (Smith and Topin, 2019): up from `start` to 1 and down to `final`, each along half a cosine.

    The rates are those of PyTorch's `OneCycleLR` with `lr` as the peak. Momentum is not cycled.

    Args:
        steps: The number of steps, of which the last has the factor `final`. By default, those of each `fit`.
        rise: The share of the steps over which the factor rises.
        start: The first factor.
        final: The last factor.
    """

    _: KW_ONLY
    rise: float = 0.3
    start: float = 0.04
    final: float = 4e-6

    def __post_init__(self) -> None:
        if self.steps is not None:
            check_int(self.steps, "steps")
        check_float(check_positive(self.rise, "rise"), "rise", below=1)
        check_float(self.start, "start", 0)
        check_float(self.final, "final", 0)

    def factor_at(self, step: Tensor, steps: Tensor | int) -> Tensor:
        peak = as_tensor(self.rise * steps - 1)
        # Past the peak `rising` is unused, and dividing by step + 1 there only keeps it finite.
        rising = _half_cosine(step / ops.where(peak - step, peak, step + 1))
        falling = _half_cosine(ops.clip((steps - 1 - step) / (steps - 1 - peak), low=0.0, high=1.0))
        return ops.where(peak - step, self.start + (1 - self.start) * rising, self.final + (1 - self.final) * falling)


@dataclass(frozen=True)
class Exponential:
    """An exponential decay: after t steps, `lr` is multiplied by factor^(t / steps).

    Args:
        steps: The number of steps over which the rate falls by `factor`.
        factor: A number above 0 and at most 1.
        staircase: Round t / steps down, so that the rate falls all at once every `steps` steps.
    """

    steps: int
    factor: float
    _: KW_ONLY
    staircase: bool = False

    def __post_init__(self) -> None:
        check_int(self.steps, "steps")
        check_bool(self.staircase, "staircase")
        if check_positive(self.factor, "factor") > 1:
            raise ValueError(f"factor must be at most 1, not {self.factor}")

    def __call__(self, step: Tensor) -> Tensor:
        """Return the factor after `step` steps."""
        # Adding half a step keeps an inexact division from falling just short of a whole number.
        decays = ops.floor((step + 0.5) / self.steps) if self.staircase else step / self.steps
        return ops.exp(decays * math.log(self.factor))


def is_user_defined(schedule: RateSchedule | None) -> bool:
    """Return whether a schedule is the user's code, whose formula may depend on Python values."""
    return schedule is not None and type(schedule) not in (Linear, Cosine, Exponential, OneCycle, Plateau)


def spans_fit(schedule: RateSchedule | None) -> TypeGuard[Finite]:
    """Return whether a schedule takes its length from `fit`."""
    return schedule is not None and isinstance(schedule, Finite) and schedule.steps is None


def trace_schedule(schedule: RateSchedule) -> tuple[Tensor, Tensor]:
    """Return an input that holds step numbers, and the schedule's factor for it."""
    step = Input(())
    factor = schedule.factor_at(step, step) if spans_fit(schedule) else schedule(step)  # Any length shows its formula.
    return step, strip_layer_marks([as_tensor(factor)])[0]


def schedule_key(schedule: RateSchedule | None) -> Hashable:
    """Return a key that is equal for schedules that have the same formula now."""
    return fingerprint(trace_schedule(schedule)) if schedule and is_user_defined(schedule) else schedule


def is_zero_throughout(schedule: RateSchedule, steps: range) -> bool:
    """Return whether the factor is zero at every one of these steps."""
    if not is_user_defined(schedule):
        if isinstance(schedule, Linear) and schedule.steps:
            return not schedule.final and steps.start >= schedule.steps
        if isinstance(schedule, Exponential):
            decays = steps.start // schedule.steps if schedule.staircase else steps.start / schedule.steps
            return bool(schedule.factor**decays < _SMALLEST_NORMAL)
    step, factor = trace_schedule(schedule)
    numbers = np.arange(steps.start, steps.stop, dtype=np.float64)
    (factors,) = NumpyBackend().compile(Program((step,), (factor,))).run(Data([numbers], len(steps)), len(steps))
    return bool((factors < _SMALLEST_NORMAL).all())
