"""What differs between training and inference, or between steps: modes, running averages and random numbers.

These ops are placeholders that `passes.resolve_modes` replaces, so one traced graph serves both modes.
"""

import math

from tinynet._util.checks import check_float, check_shape
from tinynet.ir.tensor import Shape, Spec, Tensor, primitive
from tinynet.ir.variable import Variable
from tinynet.ops.pointwise import log, small_sine, sqrt, where


@primitive
def by_mode(training: Tensor, inference: Tensor) -> Spec:
    """One tensor while training and another at inference."""
    if training.spec != inference.spec:
        raise ValueError(f"by_mode needs two tensors of one shape, not {training!r} and {inference!r}")
    return training.spec


def check_momentum(momentum: float) -> None:
    """Refuse a running average's momentum unless it lies from 0 to 1."""
    if check_float(momentum, "momentum", 0) > 1:
        raise ValueError(f"momentum is the weight of the new batch, from 0 to 1, not {momentum}")


@primitive
def track(x: Tensor, average: Tensor, target: Tensor, *, momentum: float) -> Spec:
    """Return `x`. A training step that uses the result also sets `average += momentum·(target − average)`."""
    check_momentum(momentum)
    if not isinstance(average, Variable) or average.learned or target.spec != average.spec:
        raise ValueError(f"track needs a state variable and an unbatched target of its shape, not {average}, {target}")
    return x.spec


@primitive
def random(*like: Tensor, shape: Shape | None = None) -> Spec:
    """Uniform numbers in (0, 1), new for each step and sample, in the shape of a tensor or in `shape`."""
    return Spec(like[0].shape, like[0].batched) if like else Spec(check_shape(shape, "shape"), True)


@primitive
def hashed(stream: Tensor, step: Tensor, *, salt: int, shape: Shape, batched: bool) -> Spec:
    """A counter-based random generator, which is what `random` is resolved to.

    Each element is a hash, in (0, 1), of the scalars `stream` and `step`, of `salt` and of its index in the batch.
    """
    return Spec(shape, batched)


def uniform(like: Tensor | Shape) -> Tensor:
    """Uniform random numbers in (0, 1), new for each step and sample, shaped like a tensor or as given."""
    return random(like) if isinstance(like, Tensor) else random(shape=like)


def normal(like: Tensor | Shape) -> Tensor:
    """Standard normal random numbers, new for each step and sample, shaped like a tensor or as given."""
    # The Box-Muller transform. The sine has the same distribution over half a circle as over a whole one.
    angle = (uniform(like) - 0.5) * math.pi
    sine = small_sine(angle)
    return sqrt(log(uniform(like)) * -2) * sine


def dropout(x: Tensor, *, rate: float) -> Tensor:
    """While training, a share `rate` of the values become zero and the rest grow to keep the mean; else `x`."""
    gain = 1 / (1 - check_float(rate, "rate", 0, 1))
    return by_mode(where(uniform(x) - rate, x * gain, 0.0), x) if rate else x
