"""The state of a run beyond the model's own variables, as named arrays for a checkpoint or for the other MPI ranks.

The arrays' names are part of the checkpoint format. A variable is named by its position in a shared list.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from tinynet._util.checks import check_float, check_int
from tinynet._util.intmath import ceil_div
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.layers.network import layers_in, variables_in
from tinynet.serialization.serialize import random_state_variables
from tinynet.training import run_identity
from tinynet.training.loop import TrainingLoop
from tinynet.training.optimizers import STATE_LIMIT, scheduled_steps

_COMPARED_SAMPLES = 16  # Of each array, to notice ranks that were given different data.
_STREAM_COUNTS = 2  # The array "seen" holds a stream's samples and largest batch, and then any total weights.


def capture_run(loop: TrainingLoop, variables: Sequence[Variable]) -> dict[str, Array]:
    """Return the state of the optimizer, the shuffle, the history, the stream and early stopping."""
    stats, best = loop.stream_stats, loop.best_values
    return {
        "lr": np.array(loop.optimizer.lr),
        "orders": np.array(loop.state.epochs, np.int64),
        "history": np.array([loop.history[name] for name in loop.history_names], np.float64),
        **{f"recorded.{name}": np.array(values, np.float64) for name, values in loop.recorded().items()},
        "seen": np.array([stats.samples, stats.largest_batch, *stats.total_weights], np.float64),
        **{f"optimizer.{name}": array for name, array in loop.optimizer.state(variables).items()},
        **{f"best.{position}": best[variable] for position, variable in enumerate(variables) if variable in best},
    }


def arrays_under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def checked_values(prefix: str, arrays: Mapping[str, Array], variables: Sequence[Variable]) -> dict[Variable, Array]:
    """Return the arrays named `prefix` and a position by variable, having checked that each can be assigned."""
    values = {variables[int(position)]: array for position, array in arrays_under(prefix, arrays).items()}
    for variable, array in values.items():
        Variable(variable.name, variable.shape, dtype=variable.dtype).value = array  # The setter checks the array.
    return values


class RunSnapshot:
    """A result of `capture_run` that has been checked against a run, so that `apply` cannot fail halfway."""

    def __init__(self, loop: TrainingLoop, variables: Sequence[Variable], arrays: Mapping[str, Array]) -> None:
        self._loop = loop
        self._lr = check_float(arrays["lr"].item(), "lr", 0, STATE_LIMIT)
        self._epochs_begun = check_int(arrays["orders"].item(), "the number of epochs", 0)
        rows = dict(zip(loop.history_names, arrays["history"], strict=True)) | arrays_under("recorded.", arrays)
        self.history = {name: list(map(float, row)) for name, row in rows.items()}
        self.epochs = len(self.history["loss"])
        self.best_values = checked_values("best.", arrays, variables)
        self._latest_values = checked_values("latest.", arrays, variables)
        optimizer_arrays = arrays_under("optimizer.", arrays)
        self._restore_optimizer = loop.optimizer.storage.prepare_restore(variables, optimizer_arrays)
        self.steps = scheduled_steps(optimizer_arrays)
        self._stream_stats = stats = arrays.get("seen")  # Checkpoints of version 0.1.0 lack it.
        shapes = (_STREAM_COUNTS,), (_STREAM_COUNTS + len(loop.source.objective.spec_of_each_part()),)
        if stats is not None and not (stats.shape in shapes and np.isfinite(stats).all()):
            raise ValueError("its record of the data seen so far is malformed")

    def apply(self) -> None:
        """Put the run into this state."""
        loop = self._loop
        self._restore_optimizer()
        loop.optimizer.lr = self._lr
        loop.state.epochs = self._epochs_begun
        loop.best_values = self.best_values
        loop.history.update(self.history)
        if self._stream_stats is not None:
            stats = loop.stream_stats
            stats.samples, stats.largest_batch = map(int, self._stream_stats[:_STREAM_COUNTS])
            stats.total_weights = self._stream_stats[_STREAM_COUNTS:].tolist()
        for variable, array in self._latest_values.items():
            variable.value = array


def _shared_variables(loop: TrainingLoop) -> list[Variable]:
    return [*variables_in(loop.model.outputs), *random_state_variables(loop.model)]


def shared_settings(loop: TrainingLoop) -> dict[str, object]:
    """Return what must be the same on every rank."""
    datasets = [source.dataset for source in (loop.source, loop.validation) if source and source.dataset]
    arrays = [array for dataset in datasets for array in dataset.arrays]
    checksums = [zlib.crc32(array[:: ceil_div(len(array), _COMPARED_SAMPLES)].tobytes()) for array in arrays]
    return run_identity.settings(loop) | {
        "model": [(variable.shape, variable.learned) for variable in _shared_variables(loop)],
        "the model's constants, such as Normalize's or int8 scales": run_identity.constants_digest(loop.model.outputs),
        "frozen layers": [loop.model.trainable, *(layer.trainable for layer in layers_in(loop.model.outputs))],
        "samples": [[dataset.count for dataset in datasets], checksums],
        "epochs": loop.epochs,
        "early_stopping": loop.early_stopping,
    }


def copy_from_first_rank(loop: TrainingLoop) -> None:
    """Give every rank the model and the run as rank 0 has them."""
    group, model, variables = loop.group, loop.model, _shared_variables(loop)
    loop.stepwise = any(group.all_gather(loop.stepwise))
    values = [variable.host() for variable in variables]
    model.seed, values, arrays = group.broadcast((model.seed, values, capture_run(loop, variables)))
    if group.rank:
        RunSnapshot(loop, variables, arrays).apply()
        for variable, value in zip(variables, values, strict=True):
            variable.value = value
