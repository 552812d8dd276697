"""Learning-rate schedules. Each maps the number of steps already taken to a factor on `lr`, in ops."""

import math
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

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

RateSchedule: TypeAlias = Callable[[Tensor], Tensor]

__all__ = ["Cosine", "Exponential", "Linear"]

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)  # The native back ends flush smaller values to zero.


@dataclass(frozen=True)
class Linear:
    """A linear warm-up, followed by a linear decay.

    After t steps the factor on `lr` is (t + 1) / warmup while t < warmup, and then

        final + (1 − final) · r,  where r = max(0, (steps − t) / (steps − warmup)).

    Args:
        steps: The step at which the factor reaches `final`, and then stays. It includes the warm-up.
        final: The last factor.
        warmup: The number of steps over which the factor rises to 1.
    """

    steps: int
    _: KW_ONLY
    final: float = 0.0
    warmup: int = 0

    def __post_init__(self) -> None:
        check_int(self.steps, "steps, which includes the warm-up,", check_int(self.warmup, "warmup", 0) + 1)
        check_float(self.final, "final", 0)

    def _curve(self, remaining: Tensor) -> Tensor:
        return remaining

    def __call__(self, step: Tensor) -> Tensor:
        """Return the factor after `step` steps."""
        remaining = ops.maximum((self.steps - step) / (self.steps - self.warmup), 0.0)
        factor = self.final + (1 - self.final) * self._curve(remaining)
        return ops.where(self.warmup - step, (step + 1) / self.warmup, factor) if self.warmup else factor


@dataclass(frozen=True)
class Cosine(Linear):
    """A linear warm-up, followed by a decay along half a cosine (Loshchilov and Hutter, 2017).

    After t steps the factor on `lr` is (t + 1) / warmup while t < warmup, and then

        final + (1 − final) · (1 + cos(π · p)) / 2,  where p = min(1, (t − warmup) / (steps − warmup)).

    Args:
        steps: The step at which the factor reaches `final`, and then stays. It includes the warm-up.
        final: The last factor.
        warmup: The number of steps over which the factor rises to 1.
    """

    def _curve(self, remaining: Tensor) -> Tensor:
        # This equals (1 + cos(π · p)) / 2 for p = 1 − remaining, without its cancellation near the end.
        sine = small_sine(remaining * (math.pi / 2))
        return sine * sine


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
    return schedule is not None and type(schedule) not in (Linear, Cosine, Exponential)


def trace_schedule(schedule: RateSchedule) -> tuple[Tensor, Tensor]:
    """Return an input that holds step numbers, and the schedule's factor for it."""
    step = Input(())
    return step, strip_layer_marks([as_tensor(schedule(step))])[0]


def schedule_key(schedule: RateSchedule | None) -> Hashable:
    """Return a key that is equal for schedules that have the same formula now."""
    return fingerprint(trace_schedule(schedule)) if schedule and is_user_defined(schedule) else schedule


def is_zero_throughout(schedule: RateSchedule, steps: range) -> bool:
    """Return whether the factor is zero at every one of these steps."""
    if not is_user_defined(schedule):
        if isinstance(schedule, Linear):
            return not schedule.final and steps.start >= schedule.steps
        if isinstance(schedule, Exponential):
            decays = steps.start // schedule.steps if schedule.staircase else steps.start / schedule.steps
            return bool(schedule.factor**decays < _SMALLEST_NORMAL)
    step, factor = trace_schedule(schedule)
    numbers = np.arange(steps.start, steps.stop, dtype=np.float64)
    (factors,) = NumpyBackend().compile(Program((step,), (factor,))).run(Data([numbers], len(steps)), len(steps))
    return bool((factors < _SMALLEST_NORMAL).all())
