"""Replacing the placeholder ops for modes, running averages and random numbers, for training or for inference."""

from collections.abc import Container, Sequence

import numpy as np

from tinynet.ir.rewrite import rewrite
from tinynet.ir.tensor import Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.ops.modes import by_mode, hashed, random, track
from tinynet.ops.pointwise import where

_EXACT = 2**24  # float32 counts exactly up to here


class RandomState:
    """Where a sequence of random steps stands. It lives in variables, so steps advance it without Python."""

    def __init__(self, seed: int | Sequence[int]) -> None:
        self.stream = Variable("random_stream", ())
        self.step = Variable("random_step", ())
        self.stream.value = np.random.SeedSequence(seed).generate_state(1)[0] % (_EXACT // 2)

    def advanced(self) -> dict[Variable, Tensor]:
        wraps = self.step > _EXACT - 1
        return {self.step: where(wraps, 0.0, self.step + 1), self.stream: self.stream + wraps}


def pin_mode(outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, training: bool) -> list[Tensor]:
    """Fix the mode of everything between `inputs` and `outputs`."""

    def visit(node: Tensor) -> Tensor:
        return node.inputs[not training] if node.op is by_mode else node

    return rewrite(outputs, visit, {x: x for x in inputs})


def numbered_tracks(outputs: Sequence[Tensor], first: Sequence[Tensor]) -> list[Tensor]:
    """The same graph with each `track` numbered for `resolve_modes`: those that `first` need come in that order."""
    done: dict[Tensor, Tensor] = {}
    for turn, node in enumerate(topological([*first, *outputs])):
        new = node.with_inputs([done[x] for x in node.inputs])
        done[node] = Tensor(track, new.inputs, new.attrs | {"turn": turn}, *new.spec) if node.op is track else new
    return [done[y] for y in outputs]


def resolve_modes(
    outputs: Sequence[Tensor],
    state: RandomState,
    *,
    training: bool,
    tracked: Container[Variable] = (),
    salt: int = 0,
    fullness: Tensor | float = 1.0,
) -> tuple[list[Tensor], dict[Variable, Tensor]]:
    """`outputs` without placeholder ops, and the updates that they imply for `tracked` and `state`.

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

    outputs = rewrite(pin_mode(outputs, (), training=training), visit)
    updates: dict[Variable, Tensor] = {}
    for node in sorted(tracks, key=lambda node: node.attrs.get("turn", 0)):
        _, average, target = node.inputs
        if isinstance(average, Variable) and average in tracked:
            before = updates.get(average, average)  # a layer that is used twice moves twice
            target = target.with_inputs([before if x is average else x for x in target.inputs])
            updates[average] = before + (target - before) * (fullness * node.attrs["momentum"])
    return outputs, updates | state.advanced() if draws else updates
