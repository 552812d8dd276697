"""Learning-rate schedules. Each maps the number of steps already taken to a factor on `lr`, in ops."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from tinynet import checks, ops
from tinynet.graph.pointwise import small_sine
from tinynet.graph.tensor import Tensor

Schedule: TypeAlias = Callable[[Tensor], Tensor]

__all__ = ["Cosine", "Exponential", "Linear"]


@dataclass(frozen=True)
class Linear:
    """Up to 1 over the first `warmup` steps, then in a straight line to `final`, which holds from `steps` on."""

    steps: int
    _: KW_ONLY
    final: float = 0.0
    warmup: int = 0

    def __post_init__(self) -> None:
        checks.whole(self.steps, "steps, which includes the warm-up,", checks.whole(self.warmup, "warmup", 0) + 1)
        checks.real(self.final, "final", 0)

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
        checks.whole(self.steps, "steps")
        checks.flag(self.staircase, "staircase")
        if checks.positive(self.factor, "factor") > 1:
            raise ValueError(f"factor must be at most 1, not {self.factor}")

    def __call__(self, step: Tensor) -> Tensor:
        # Half a step keeps a division that rounds down from landing on the stair before.
        falls = ops.floor((step + 0.5) / self.steps) if self.staircase else step / self.steps
        return ops.exp(falls * math.log(self.factor))
