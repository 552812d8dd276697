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

Schedule: TypeAlias = Callable[[Tensor], Tensor]

__all__ = ["Cosine", "Exponential", "Linear"]

_SMALLEST = float(np.finfo(np.float32).tiny)  # back ends take anything below as zero


@dataclass(frozen=True)
class Linear:
    """Up to 1 over the first `warmup` steps, then in a straight line to `final`, which holds from `steps` on."""

    steps: int
    _: KW_ONLY
    final: float = 0.0
    warmup: int = 0

    def __post_init__(self) -> None:
        check_int(self.steps, "steps, which includes the warm-up,", check_int(self.warmup, "warmup", 0) + 1)
        check_float(self.final, "final", 0)

    def _curve(self, left: Tensor) -> Tensor:
        return left

    def __call__(self, step: Tensor) -> Tensor:
        left = ops.maximum((self.steps - step) / (self.steps - self.warmup), 0.0)
        factor = self.final + (1 - self.final) * self._curve(left)
        return ops.where(self.warmup - step, (step + 1) / self.warmup, factor) if self.warmup else factor


@dataclass(frozen=True)
class Cosine(Linear):
    """Up to 1 over the first `warmup` steps, then along half a cosine to `final`, which holds from `steps` on."""

    def _curve(self, left: Tensor) -> Tensor:
        sine = small_sine(left * (math.pi / 2))
        return sine * sine


@dataclass(frozen=True)
class Exponential:
    """A fall by `factor` over every `steps` steps: smoothly or, with `staircase`, all at once."""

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
        # Half a step keeps a division that rounds down from landing on the stair before.
        falls = ops.floor((step + 0.5) / self.steps) if self.staircase else step / self.steps
        return ops.exp(falls * math.log(self.factor))


def is_own(schedule: Schedule | None) -> bool:
    """Whether it is the user's code, whose formula may follow Python values."""
    return schedule is not None and type(schedule) not in (Linear, Cosine, Exponential)


def traced(schedule: Schedule) -> tuple[Tensor, Tensor]:
    """A step number for each sample, and its factor."""
    step = Input(())
    return step, strip_layer_marks([as_tensor(schedule(step))])[0]


def schedule_key(schedule: Schedule | None) -> Hashable:
    """Equal for schedules that have the same formula now."""
    return fingerprint(traced(schedule)) if schedule and is_own(schedule) else schedule


def is_spent(schedule: Schedule, steps: range) -> bool:
    """Whether the factor is zero at each of these steps."""
    if not is_own(schedule):
        if isinstance(schedule, Linear):
            return not schedule.final and steps.start >= schedule.steps
        if isinstance(schedule, Exponential):
            falls = steps.start // schedule.steps if schedule.staircase else steps.start / schedule.steps
            return bool(schedule.factor**falls < _SMALLEST)
    step, factor = traced(schedule)
    numbers = np.arange(steps.start, steps.stop, dtype=np.float64)
    (factors,) = NumpyBackend().compile(Program((step,), (factor,))).run(Data([numbers], len(steps)), len(steps))
    return bool((factors < _SMALLEST).all())
