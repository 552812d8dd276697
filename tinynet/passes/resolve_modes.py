"""Specialising a traced graph for training or for inference.

Input: a graph with the placeholder ops of `ops.modes`: `by_mode`, `track` and `random`, and with `grad`.
Output: a graph without them, and the updates of variables that they imply.
Invariant: the result is a pure function of its inputs and variables. Each random op has a sequence of its own, which
is the same on every back end.
Method: partial evaluation for the mode, and functionalisation of the side effects. Random numbers come from a
counter-based generator whose counter is a variable.
"""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from tinynet.ir.rewrite import Match, apply_rules, rewrite, rule
from tinynet.ir.tensor import Spec, Tensor, private_op
from tinynet.ir.variable import Variable
from tinynet.ops.modes import by_mode, hashed, random, track
from tinynet.ops.pointwise import where
from tinynet.passes.resolve_gradients import resolve_gradients

_MAX_EXACT_COUNT = 2**24  # float32 holds every whole number up to this


class RandomState:
    """The position in a sequence of random steps. It lives in variables, so steps advance it without Python."""

    def __init__(self, seed: int | Sequence[int]) -> None:
        self.stream = Variable("random_stream", ())
        self.step = Variable("random_step", ())
        # Starting in the lower half leaves the stream room to count up.
        self.stream.value = np.random.SeedSequence(seed).generate_state(1)[0] % (_MAX_EXACT_COUNT // 2)

    def advanced(self) -> dict[Variable, Tensor]:
        """The updates that move on by one step. When the step counter is full, it carries into the stream."""
        carry = self.step > _MAX_EXACT_COUNT - 1
        return {self.step: where(carry, 0.0, self.step + 1), self.stream: self.stream + carry}


def pin_mode(outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, training: bool) -> list[Tensor]:
    """Replace each `by_mode` between `inputs` and `outputs` by its branch for the given mode."""
    branch = 0 if training else 1

    def select_branch(node: Tensor) -> Tensor:
        return node.inputs[branch] if node.op is by_mode else node

    return rewrite(outputs, select_branch, {x: x for x in inputs})


@private_op
def numbered_target(target: Tensor, *, number: int) -> Spec:
    """The target of a `track`, with its place in the order in which the running averages are updated."""
    return target.spec


def numbered_tracks(outputs: Sequence[Tensor], first: Sequence[Tensor]) -> list[Tensor]:
    """Fix the order in which `resolve_modes` applies the `track` ops: those that `first` need come in its order.

    The order matters where a layer is used twice, as its second update starts from the result of the first.
    """
    numbers = itertools.count(1)

    @rule(track)
    def number_track(match: Match) -> Tensor:
        x, average, target = match.node.inputs
        return match.node.with_inputs([x, average, numbered_target(target, number=next(numbers))])

    return apply_rules("number_tracks", [*first, *outputs], [number_track])[len(first) :]


class _Tracking(NamedTuple):
    """The side effect of one `track` op."""

    number: int  # from `numbered_tracks`, or else 0
    average: Tensor
    target: Tensor
    momentum: float


def _average_updates(
    trackings: Sequence[_Tracking], tracked: Container[Variable], fullness: Tensor | float
) -> dict[Variable, Tensor]:
    updates: dict[Variable, Tensor] = {}
    for _, average, target, momentum in sorted(trackings, key=lambda tracking: tracking.number):
        if isinstance(average, Variable) and average in tracked:
            current = updates.get(average, average)
            # A target may fall back on the average itself, as `unbiased_variance` does. It must see the current one.
            target = target.with_inputs([current if x is average else x for x in target.inputs])
            updates[average] = current + (target - current) * (fullness * momentum)
    return updates


def resolve_modes(
    outputs: Sequence[Tensor],
    state: RandomState,
    *,
    training: bool,
    tracked: Container[Variable] = (),
    salt: int = 0,
    fullness: Tensor | float = 1.0,
) -> tuple[list[Tensor], dict[Variable, Tensor]]:
    """`outputs` without placeholder ops, and the updates that those imply for the averages in `tracked` and `state`.

    Random ops are numbered from `salt` on. `fullness` is this batch's size divided by that of a full batch. It scales
    every momentum, so that each sample has the same weight in a running average.
    """
    trackings: list[_Tracking] = []
    draws: list[Tensor] = []

    @rule(random)
    def resolve_random(match: Match) -> Tensor:
        shape, batched, _ = match.node.spec
        draws.append(hashed(state.stream, state.step, salt=salt + len(draws), shape=shape, batched=batched))
        return draws[-1]

    @rule(track)
    def resolve_track(match: Match) -> Tensor:
        x, average, target = match.node.inputs
        number = 0
        if target.op is numbered_target:
            number, target = target.attrs["number"], target.inputs[0]
        trackings.append(_Tracking(number, average, target, match.node.attrs["momentum"]))
        return x

    # Branches go first, so that the placeholders in those that are not taken have no effect.
    outputs = apply_rules("resolve_modes", pin_mode(outputs, (), training=training), [resolve_random, resolve_track])
    updates = _average_updates(trackings, tracked, fullness)
    if draws:
        updates |= state.advanced()
    resolved = resolve_gradients([*outputs, *updates.values()])
    return resolved[: len(outputs)], dict(zip(updates, resolved[len(outputs) :], strict=True))
