"""Synchronous data parallelism: each rank differentiates its shard of a batch, and all apply the summed gradients."""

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
from tinynet.training.metrics import Metric, losses_among, step_loss, step_sums
from tinynet.training.optimizers import STATE_LIMIT
from tinynet.training.train_step import HostSetting, TrainStepBuilder


class DataParallelStep(Executable):
    """A training step whose results, on every rank, are those of the global batch.

    It is two programs. The first writes the gradients, the changes of the running statistics and the metrics' sums
    into one flat vector. MPI adds up the ranks' vectors, and the second program applies the total. The `unsummed`
    results, which follow the sums, hold this rank's samples alone.
    """

    def __init__(
        self,
        model: Model,
        builder: TrainStepBuilder,
        inputs: tuple[Tensor, ...],
        metrics: Sequence[Metric],
        unsummed: Sequence[Tensor],
        mean_weights: Tensor,
        group: ProcessGroup,
    ) -> None:
        self._group = group
        random_state = model.training_random_state
        losses = losses_among(metrics)

        # Every rank divides by the size of the global batch, so that the gradients simply add up.
        self._global_batch_size = HostSetting("samples")
        samples = self._global_batch_size.variable
        loss = step_loss(losses, samples, mean_weights)
        sums = step_sums(metrics)
        outputs, gradients, state = builder.differentiate(loss, [*sums, *unsummed], random_state, group.rank, samples)
        results, self._unsummed = outputs[: len(sums)], outputs[len(sums) :]
        # The random counters advance alike on every rank. Running statistics move by the ranks' weighted mean change.
        counters = {v: state.pop(v) for v in (random_state.stream, random_state.step) if v in state}
        fraction = ops.batch_size() / samples
        changes = [ops.clip(value - v, low=-STATE_LIMIT, high=STATE_LIMIT) * fraction for v, value in state.items()]
        parts = [*gradients.values(), *changes, *results]
        self._differentiate = model.backend.compile(Program(inputs, (_flat(parts), *self._unsummed)))
        # If a step is not finite, this program is replayed in NumPy to find the op at fault.
        self._diagnosis = Program(inputs, tuple(results), (*results[: len(losses)], *gradients.values(), *changes))

        offsets = [0, *itertools.accumulate(part.size for part in parts)]
        self._total = Variable("total", (offsets[-1],))
        summed = (
            ops.reshape(self._total[start:stop], shape=part.shape)
            for (start, stop), part in zip(itertools.pairwise(offsets), parts, strict=True)
        )
        summed_gradients = {parameter: next(summed) for parameter in gradients}
        next_state = {variable: variable + next(summed) for variable in state}
        updates = builder.updates(summed_gradients, next_state)
        self._result_offsets = offsets[-1 - len(results) : -1]
        up_to_last_loss = self._total[: self._result_offsets[len(losses) - 1] + 1]
        self._apply = model.backend.compile(Program((), (), (up_to_last_loss,), updates | counters))

    def run(self, data: Data, batch_size: int | None = None, order: Array | None = None) -> list[Array]:
        """Take a step for each global batch. Every rank must pass the same data and order."""
        batch_size = batch_size or DEFAULT_BATCH
        rows = np.arange(data.count) if order is None else order
        starts = range(0, len(rows), batch_size)
        results = np.empty((len(self._result_offsets), len(starts)), np.float32)
        no_inputs = Data([], 1)
        unsummed = [[np.empty((0, *y.shape), np.float32) for y in self._unsummed]]
        for step, start in enumerate(starts):
            batch = rows[start : start + batch_size]
            self._global_batch_size.set(len(batch))
            shard, total = self._group.mixed_shard(batch), self._total.host()
            if len(shard):
                (local,), *own = self._differentiate.run(data, len(shard), shard)
                unsummed.append(own)
            else:
                local = np.zeros_like(total)
            self._group.comm.Allreduce(np.ascontiguousarray(local, np.float32), total)
            self._total.written()
            results[:, step] = total[self._result_offsets]
            try:
                self._apply.run(no_inputs, 1)
            except NonFiniteError:
                error = SharedNonFiniteError(step)
                local_origin = find_origin(self._diagnosis, data.arrays, shard) if len(shard) else None
                error.origin = next(filter(None, self._group.all_gather(local_origin)), None)
                raise error from None
        return [*results, *map(np.concatenate, zip(*unsummed, strict=True))]


def _flat(parts: Sequence[Tensor]) -> Tensor:
    return ops.concat(*(ops.reshape(part, shape=(-1,)) for part in parts))
