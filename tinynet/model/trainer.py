"""The training methods of a model."""

from collections.abc import Sequence
from typing import Any

from tinynet._util.checks import check_bool, check_int
from tinynet._util.paths import PathLike
from tinynet.inference.predictor import Runner
from tinynet.training.checkpoints import Checkpoint, CheckpointWriter, follow_first_rank, team_settings
from tinynet.training.data import Source
from tinynet.training.distributed import ProcessGroup
from tinynet.training.early_stopping import EarlyStopping
from tinynet.training.evaluation import Evaluation, Evaluator, with_classes
from tinynet.training.fit import Callback, TrainingLoop, TrainingState
from tinynet.training.history import History
from tinynet.training.losses import LossLike
from tinynet.training.objective import Objective
from tinynet.training.optimizers import Optimizer, check_optimizer

DEFAULT_BATCH_SIZE = 32


class Trainer(Runner):
    """A network that can be fitted and evaluated."""

    def start(self, seed: int | None) -> None:
        super().start(seed)
        self._memory = TrainingState()

    @property
    def history(self) -> History:
        """The finished epochs of the latest `fit`, even if that ended in an error or Ctrl-C."""
        return self._memory.history

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        loss: LossLike | Sequence[LossLike],
        optimizer: Optimizer | None = None,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation: Any = None,
        progress: bool = True,
        metrics: Any = (),
        loss_weights: Sequence[float] | None = None,
        sample_weight: Any = None,
        on_batch: Callback | None = None,
        on_epoch: Callback | None = None,
        early_stopping: EarlyStopping | None = None,
        checkpoint: Checkpoint | PathLike | None = None,
        comm: Any = None,
    ) -> History:
        """Train on inputs `x` and targets `y`, or on a stream of (x, y) batches, and return the history.

        Without `optimizer`, the model uses an Adam(1e-3) of its own. `batch_size` is 32 by default. `validation` is
        (x, y), (x, y, weights) or a stream. `on_batch` and `on_epoch` are called with the `Run`. With several inputs
        or outputs, `x`, `y`, `loss`, `loss_weights` and `metrics` have an item for each. A later call with the same
        optimizer carries on exactly where this one ends.
        """
        team = ProcessGroup(comm)
        with team.together():
            optimizer = self._memory.optimizer if optimizer is None else check_optimizer(optimizer)
            epochs, show = check_int(epochs, "epochs"), check_bool(progress, "progress")
            size = DEFAULT_BATCH_SIZE if batch_size is None else check_int(batch_size, "batch_size")
            for name, callback in (("on_batch", on_batch), ("on_epoch", on_epoch)):
                if callback is not None and not callable(callback):
                    raise TypeError(f"{name} must be a function that takes the run, not {callback!r}")
            self._memory.drop_stale_plans(self)
            source = Source(self, Objective.of(len(self.outputs), loss, loss_weights, metrics), x, y, sample_weight)
            if batch_size is not None and not source.whole:
                raise ValueError("a stream brings its own batches, so leave out batch_size")
            held_out = None if validation is None else Source.for_validation(source, validation)
            settings = epochs, size, check_bool(shuffle, "shuffle"), on_batch, on_epoch, early_stopping
            loop = TrainingLoop(source, held_out, self._memory, optimizer, team, *settings)
            keeper = None if checkpoint is None or team.rank else CheckpointWriter(checkpoint, loop)
            shared = team_settings(loop) if team.size > 1 else {}
        team.check_alike(shared)
        with team.together():
            if not team.rank and not (keeper and keeper.resume()):
                loop.check_schedule()
        with team.aborting():
            if team.size > 1:
                follow_first_rank(loop)
            return loop.train(show, keeper)

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        loss: LossLike | Sequence[LossLike],
        metrics: Any = (),
        loss_weights: Sequence[float] | None = None,
        sample_weight: Any = None,
        batch_size: int | None = None,
        per_sample: bool = False,
    ) -> Evaluation:
        """The loss and metrics at inference, on data as `fit` takes it; for a classifier, also accuracy and confusion.

        With `per_sample`, the result has each sample's loss as well.
        """
        objective = Objective(map(with_classes, Objective.of(len(self.outputs), loss, loss_weights, metrics)))
        self._memory.drop_stale_plans(self)
        source = Source(self, objective, x, y, sample_weight)
        evaluator = Evaluator(source, self._memory.evaluations, ProcessGroup(), check_bool(per_sample, "per_sample"))
        with self._between_steps():
            return evaluator(None if batch_size is None else check_int(batch_size, "batch_size"))
