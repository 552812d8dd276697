"""What differs between training and inference, or between steps: modes, running averages and random numbers.

These ops are placeholders that `resolve` replaces, so a layer's `forward` and a saved model serve both modes.
"""

import math
from collections.abc import Container, Sequence

import numpy as np

from tinynet import checks
from tinynet.graph.pointwise import log, small_sine, sqrt, where
from tinynet.graph.rewrite import rewrite
from tinynet.graph.tensor import Shape, Spec, Tensor, primitive, topological
from tinynet.graph.variable import Variable

_EXACT = 2**24  # float32 counts exactly up to here


@primitive
def by_mode(training: Tensor, inference: Tensor) -> Spec:
    """One tensor while training and another at inference."""
    if training.spec != inference.spec:
        raise ValueError(f"by_mode needs two tensors of one shape, not {training!r} and {inference!r}")
    return training.spec


def check_momentum(momentum: float) -> None:
    if checks.real(momentum, "momentum", 0) > 1:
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
    return Spec(like[0].shape, like[0].batched) if like else Spec(checks.shape(shape, "shape"), True)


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
    gain = 1 / (1 - checks.real(rate, "rate", 0, 1))
    return by_mode(where(uniform(x) - rate, x * gain, 0.0), x) if rate else x


class RandomState:
    """Where a sequence of random steps stands. It lives in variables, so steps advance it without Python."""

    def __init__(self, seed: int | Sequence[int]) -> None:
        self.stream = Variable("random_stream", ())
        self.step = Variable("random_step", ())
        self.stream.value = np.random.SeedSequence(seed).generate_state(1)[0] % (_EXACT // 2)

    def advanced(self) -> dict[Variable, Tensor]:
        wraps = self.step > _EXACT - 1
        return {self.step: where(wraps, 0.0, self.step + 1), self.stream: self.stream + wraps}


def pin(outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, training: bool) -> list[Tensor]:
    """Fix the mode of everything between `inputs` and `outputs`."""

    def visit(node: Tensor) -> Tensor:
        return node.inputs[not training] if node.op is by_mode else node

    return rewrite(outputs, visit, {x: x for x in inputs})


def numbered_tracks(outputs: Sequence[Tensor], first: Sequence[Tensor]) -> list[Tensor]:
    """The same graph, in which each `track` has its turn for `resolve`: those that `first` need come in that order."""
    done: dict[Tensor, Tensor] = {}
    for turn, node in enumerate(topological([*first, *outputs])):
        new = node.with_inputs([done[x] for x in node.inputs])
        done[node] = Tensor(track, new.inputs, new.attrs | {"turn": turn}, *new.spec) if node.op is track else new
    return [done[y] for y in outputs]


def resolve(
    outputs: Sequence[Tensor],
    state: RandomState,
    *,
    training: bool,
    tracked: Container[Variable] = (),
    salt: int = 0,
    fullness: Tensor | float = 1.0,
) -> tuple[list[Tensor], dict[Variable, Tensor]]:
    """`outputs` without this module's placeholders, and the updates that they imply for `tracked` and `state`.

    Random ops are numbered from `salt` on. `fullness` is this batch's size over that of a full one; it scales every
    momentum, so that each sample has the same say in a running average.
    """
    tracks: list[Tensor] = []
    draws: list[Tensor] = []

    def visit(node: Tensor) -> Tensor:
        if node.op is random:
            number = salt + len(draws)
            draws.append(hashed(state.stream, state.step, salt=number, shape=node.shape, batched=node.batched))
            return draws[-1]
        if node.op is track:
            tracks.append(node)
            return node.inputs[0]
        return node

    outputs = rewrite(pin(outputs, (), training=training), visit)
    updates: dict[Variable, Tensor] = {}
    for node in sorted(tracks, key=lambda node: node.attrs.get("turn", 0)):
        _, average, target = node.inputs
        if isinstance(average, Variable) and average in tracked:
            before = updates.get(average, average)  # a layer that is used twice moves twice
            target = target.with_inputs([before if x is average else x for x in target.inputs])
            updates[average] = before + (target - before) * (fullness * node.attrs["momentum"])
    return outputs, updates | state.advanced() if draws else updates
