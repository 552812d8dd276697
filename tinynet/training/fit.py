"""The entry points of `fit` and `evaluate`: checking the arguments, and setting up the loop, checkpoint and ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tinynet._util.checks import check_bool, check_int
from tinynet._util.paths import PathLike
from tinynet.inference.interface import Model
from tinynet.training.data import DataSource
from tinynet.training.distributed import ProcessGroup
from tinynet.training.evaluation import Evaluator, with_class_metrics
from tinynet.training.history import History
from tinynet.training.labels import LabelEncoder
from tinynet.training.loop import TrainingLoop
from tinynet.training.objective import Objective
from tinynet.training.optimizers import Optimizer, check_optimizer
from tinynet.training.run import Callback
from tinynet.training.state import TrainingState

if TYPE_CHECKING:
    from tinynet.training.checkpoints import Checkpoint, CheckpointWriter
    from tinynet.training.early_stopping import EarlyStopping

DEFAULT_BATCH_SIZE = 32


def _check_callback(callback: Callback | None, name: str) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"{name} must be a function that takes the run, not {callback!r}")


def _checkpoint_writer(checkpoint: Checkpoint | PathLike | None, loop: TrainingLoop) -> CheckpointWriter | None:
    if checkpoint is None or loop.group.rank != 0:
        return None
    # This loads the file format and every layer class, which takes longer than planning a small model.
    from tinynet.training.checkpoints import CheckpointWriter

    return CheckpointWriter(checkpoint, loop)


def fit_model(
    model: Model,
    state: TrainingState,
    x: Any,
    y: Any,
    *,
    loss: Any,
    optimizer: Optimizer | None,
    epochs: int,
    batch_size: int | None,
    shuffle: bool,
    validation: Any,
    progress: bool,
    metrics: Any,
    loss_weights: Any,
    sample_weight: Any,
    on_batch: Callback | None,
    on_epoch: Callback | None,
    early_stopping: EarlyStopping | None,
    checkpoint: Checkpoint | PathLike | None,
    comm: Any,
) -> History:
    """Implement `Graph.fit`, which documents the arguments. All are checked, on every rank, before anything changes."""
    group = ProcessGroup(comm)
    with group.sharing_errors():
        optimizer = state.optimizer if optimizer is None else check_optimizer(optimizer)
        epochs, progress = check_int(epochs, "epochs"), check_bool(progress, "progress")
        checked_batch_size = DEFAULT_BATCH_SIZE if batch_size is None else check_int(batch_size, "batch_size")
        _check_callback(on_batch, "on_batch")
        _check_callback(on_epoch, "on_epoch")
        state.drop_stale_plans(model)
        objective = Objective.of(len(model.outputs), loss, loss_weights, metrics)
        source = DataSource(model, objective, LabelEncoder(model, may_learn=y is not None), (x, y, sample_weight))
        if batch_size is not None and not source.dataset:
            raise ValueError("a stream brings its own batches, so leave out batch_size")
        loop = TrainingLoop(
            source=source,
            validation=None if validation is None else DataSource.for_validation(source, validation),
            state=state,
            optimizer=optimizer,
            group=group,
            epochs=epochs,
            batch_size=checked_batch_size,
            shuffle=check_bool(shuffle, "shuffle"),
            on_batch=on_batch,
            on_epoch=on_epoch,
            early_stopping=early_stopping,
        )
        writer = _checkpoint_writer(checkpoint, loop)
        settings = {}
        if group.size > 1:
            from tinynet.training.run_state import copy_from_first_rank, shared_settings

            settings = shared_settings(loop)
    group.check_same_on_all_ranks(settings)
    with group.sharing_errors():
        resumed = writer is not None and writer.resume()
        if group.rank == 0 and not resumed:
            loop.check_schedule()
    with group.aborting_on_error():
        if group.size > 1:
            copy_from_first_rank(loop)
        return loop.train(progress, writer)


def make_evaluator(
    model: Model,
    state: TrainingState,
    x: Any,
    y: Any,
    *,
    loss: Any,
    metrics: Any,
    loss_weights: Any,
    sample_weight: Any,
    per_sample: bool,
) -> Evaluator:
    """Check the arguments of `Graph.evaluate`, and return the evaluator to call."""
    objective = Objective(map(with_class_metrics, Objective.of(len(model.outputs), loss, loss_weights, metrics)))
    state.drop_stale_plans(model)
    source = DataSource(model, objective, LabelEncoder(model, may_learn=False), (x, y, sample_weight))
    return Evaluator(source, state.evaluation_plans, ProcessGroup(), check_bool(per_sample, "per_sample"))
