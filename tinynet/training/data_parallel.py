"""A training step that several ranks share: each takes part of the batch, and all apply the sum of the gradients."""

import itertools
from collections.abc import Sequence

import numpy as np

from tinynet import ops
from tinynet.backends.base import DEFAULT_BATCH, Data, Executable, NonFiniteError
from tinynet.backends.non_finite import find_origin
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Tensor
from tinynet.ir.variable import Variable
from tinynet.passes.program import Program
from tinynet.training.distributed import ProcessGroup, SharedNonFiniteError
from tinynet.training.metrics import Metric, step_loss, sums
from tinynet.training.optimizers import LARGEST
from tinynet.training.train_step import Setting, TrainStepBuilder


class DataParallelStep(Executable):
    """Gives the same results on every rank: those of the whole batch."""

    def __init__(
        self,
        net: Model,
        descent: TrainStepBuilder,
        inputs: tuple[Tensor, ...],
        measures: Sequence[Metric],
        mean_weights: Tensor,
        team: ProcessGroup,
    ) -> None:
        self.team = team
        compile_, noise = net.backend.compile, net.training_random_state
        losses = [m for m in measures if m.share is not None]

        # Every rank divides by the whole batch's samples, so that the gradients simply add up.
        self.samples = Setting("samples")
        samples = self.samples.variable
        loss = step_loss(losses, samples, mean_weights)
        results, found, state = descent.differentiate(loss, sums(measures), noise, team.rank, samples)
        counters = {v: state.pop(v) for v in (noise.stream, noise.step) if v in state}
        share = ops.batch_size() / samples
        moves = [ops.clip(value - v, low=-LARGEST, high=LARGEST) * share for v, value in state.items()]
        parts = [*found.values(), *moves, *results]
        self.gradients = compile_(Program(inputs, (_flat(parts),)))
        self.replayed = Program(inputs, tuple(results), (*results[: len(losses)], *found.values(), *moves))

        edges = list(itertools.pairwise([0, *itertools.accumulate(part.size for part in parts)]))
        self.total = Variable("total", (edges[-1][1],))
        added = (ops.reshape(self.total[a:b], shape=part.shape) for (a, b), part in zip(edges, parts, strict=True))
        updates = descent.updates({v: next(added) for v in found}, {v: v + next(added) for v in state})
        self.results = [start for start, _ in edges[-len(results) :]]
        checked = self.total[: self.results[len(losses) - 1] + 1]
        self.commit = compile_(Program((), (), (checked,), updates | counters))

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        batch_size, rows = batch_size or DEFAULT_BATCH, np.arange(data.count) if order is None else order
        starts = range(0, len(rows), batch_size)
        results, nothing = np.empty((len(self.results), len(starts)), np.float32), Data([], 1)
        for step, start in enumerate(starts):
            batch = rows[start : start + batch_size]
            self.samples.set(len(batch))
            mine, total = self.team.share(batch), self.total.host()
            part = self.gradients.run(data, len(mine), mine)[0][0] if len(mine) else np.zeros_like(total)
            self.team.comm.Allreduce(np.ascontiguousarray(part, np.float32), total)
            self.total.written()
            results[:, step] = total[self.results]
            try:
                self.commit.run(nothing, 1)
            except NonFiniteError:
                error = SharedNonFiniteError(step)
                own = find_origin(self.replayed, data.arrays, mine) if len(mine) else None
                error.origin = next(filter(None, self.team.gathered(own)), None)
                raise error from None
        return list(results)


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return ops.concat(*(ops.reshape(part, shape=(-1,)) for part in parts))
