"""What differs between training and inference, or between steps: modes, running averages and random numbers.

These ops are placeholders that a pass replaces, so a layer's `forward` and a saved model serve both modes.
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
    if check_float(momentum, "momentum", 0) > 1:
        raise ValueError(f"momentum is the weight of the new batch, from 0 to 1, not {momentum}")


@primitive
def track(x: Tensor, average: Tensor, target: Tensor, *, momentum: float) -> Spec:
    """`x`; a training step that uses it also moves the variable `average` towards `target` by `momentum` of the gap."""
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
    """What `random` becomes: a hash of two scalars, the op's number and the index of the value in the batch."""
    return Spec(shape, batched)


def uniform(like: Tensor | Shape) -> Tensor:
    """Uniform random numbers in (0, 1), new for each step and sample, shaped like a tensor or as given."""
    return random(like) if isinstance(like, Tensor) else random(shape=like)


def normal(like: Tensor | Shape) -> Tensor:
    """Standard normal random numbers, new for each step and sample, shaped like a tensor or as given."""
    angle = (uniform(like) - 0.5) * math.pi  # Box and Muller's method; half a turn gives every sine
    sine = small_sine(angle)
    return sqrt(log(uniform(like)) * -2) * sine


def dropout(x: Tensor, *, rate: float) -> Tensor:
    """While training, a share `rate` of the values become zero and the rest grow to keep the mean; else `x`."""
    gain = 1 / (1 - check_float(rate, "rate", 0, 1))
    return by_mode(where(uniform(x) - rate, x * gain, 0.0), x) if rate else x
