"""Checkpoints of `fit`: model files that also hold everything else that a run needs to resume."""

import errno
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tinynet._util.atomic_write import FileInUseError, check_writable, try_replace
from tinynet._util.checks import check_bool, check_float, check_int
from tinynet._util.paths import PathLike
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.layers.network import variables_in
from tinynet.serialization.model_file import ModelFile, check_savable, save_model
from tinynet.serialization.serialize import Serializer
from tinynet.training import run_identity
from tinynet.training.early_stopping import EarlyStopState
from tinynet.training.loop import TrainingLoop
from tinynet.training.run_state import RunSnapshot, capture_run
from tinynet.training.stream_digest import StreamDigest

_PENDING_SUFFIX = ".pending"
_START_ANEW = "to train that model in a new way, open it with tn.load and call fit; for a new run, choose another path"


@dataclass(frozen=True)
class Checkpoint:
    """Where and how often `fit` saves its run, and whether it resumes one.

    The file is a model file, which `tn.load` opens. It is written atomically, also when the run ends. Windows replaces
    no file that a program has open: until that closes it, `fit` warns and writes to the path with ".pending" added.

    Args:
        path: The file.
        every: The number of epochs between two writes.
        resume: If the file exists, continue its run until that has `epochs` in all. On arrays, the result is that of an
            unbroken run, bit for bit.
        overwrite: Replace a file that this model did not write. Without this or `resume`, such a file is an error.
    """

    path: PathLike
    _: KW_ONLY
    every: int = 1
    resume: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path or a tn.Checkpoint, not {self.path!r}")
        check_int(self.every, "every")
        check_bool(self.resume, "resume")
        check_bool(self.overwrite, "overwrite")
        if self.resume and self.overwrite:
            raise ValueError("a checkpoint is either resumed or overwritten; choose one")


def _refuse_difference(name: str, saved: object, ours: object) -> None:
    if saved != ours:
        raise ValueError(f"it holds another run, whose {name} is {saved}, not {ours}; {_START_ANEW}")


class CheckpointWriter:
    """Resumes and writes the checkpoint of one run. Constructing it checks the path and the model, and changes nothing.

    The file's model has the weights that the run has when it is written. If the run has ended on its best weights, or
    in the middle of an epoch, the weights to resume from are stored beside them as the arrays "latest".
    """

    def __init__(self, checkpoint: Checkpoint | PathLike, loop: TrainingLoop) -> None:
        self.options = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        self.loop, self.path = loop, check_writable(self.options.path)
        description = check_savable(loop.model, self.options.path)
        self.variables, self.layers = list(description.variables), list(description.layers)
        self.initial_settings: dict[str, Any] = {"first_lr": loop.optimizer.lr, "first_trainable": self._trainable()}
        self._boundary: tuple[dict[str, Array], dict[str, Any]] | None = None  # After the last complete epoch.
        self._is_held = False  # Whether a reader kept the last checkpoint from replacing the file.
        self._digests: dict[str, tuple[object, str | None]] = {}
        self._sources = {"data": loop.source, "validation data": loop.validation}
        self._streams: dict[str, StreamDigest] = {}
        for name, source in self._sources.items():
            if source and not source.dataset and not source.is_batch_list:
                self._streams[name] = StreamDigest(name)
                source.observer = self._streams[name].observed
        self._expected_stamp = (
            self._file_stamp()
            if self.options.resume or self.options.overwrite
            else loop.state.checkpoint_stamps.get(self.path)
        )
        self._check_not_foreign()

    def _file_stamp(self) -> object:
        """Return what identifies the file's present version, or None if there is no file."""
        if not os.path.exists(self.path):
            return None
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _check_not_foreign(self) -> None:
        """Refuse to replace a file that something else has written."""
        if self._file_stamp() not in (None, self._expected_stamp):
            advice = "pass tn.Checkpoint(path, resume=True) or overwrite=True, or choose another path"
            raise FileExistsError(
                errno.EEXIST, f"this run did not write the file; {advice}", os.fspath(self.options.path)
            )

    def _trainable(self) -> list[bool]:
        return [bool(layer.trainable) for layer in self.layers]

    def _data_digests(self) -> dict[str, str | None]:
        """Return the data's digests. It is read for them once, and again only if a callback may have changed it."""
        for name, source in self._sources.items():
            examples = source and source.dataset
            if name not in self._digests or self._digests[name][0] is not examples:
                self._digests[name] = examples, run_identity.data_digest(source)
        return {name: digest for name, (_, digest) in self._digests.items()}

    def _metadata(self) -> dict[str, Any]:
        """Return what `resume` compares with its own run, as JSON."""
        loop, shapes = self.loop, self.loop.loss_shapes
        return self.initial_settings | {
            "settings": run_identity.settings(loop),
            "epochs": loop.history.epochs,
            "trainable": self._trainable(),
            "stopping": loop.early_stop and loop.early_stop.settings(),
            "digests": self._data_digests(),
            "streams": {name: stream.state() for name, stream in self._streams.items()},
            "shapes": shapes,
            "formulas": run_identity.formula_digests(loop, shapes, self.variables) if shapes else {},
        }

    def resume(self) -> bool:
        """Restore the run from the file, and return whether there was one to resume. An error changes nothing."""
        if not self.options.resume or self._expected_stamp is None:
            return False
        file, loop = ModelFile(self.path), self.loop
        with file.blamed():
            if file.metadata is None:
                raise ValueError("it is a model, not a checkpoint; open it with tn.load and call fit")
            saved = dict(file.metadata)
            if "settings" not in saved:
                raise ValueError("it is not a checkpoint of fit; that of a Step loop opens with tn.load_checkpoint")
            self._check_settings(saved, file.arrays["lr"].item())
            file.check_structure(Serializer(loop.model))
            trainable = [check_bool(flag, "trainable") for flag in saved.get("trainable", file.trainable)]
            trainable_by_layer = dict(zip(self.layers, trainable, strict=True))
            first_trainable = saved.get("first_trainable", self._trainable())
            self._check_frozen_layers(first_trainable, trainable)
            self._check_contents(saved)
            snapshot = RunSnapshot(loop, self.variables, file.arrays)
            if "stopping" not in saved:
                self._check_best_without_rule(snapshot, dict(zip(self.variables, file.values, strict=True)))
            finished = self._is_finished(snapshot)
            for name, stream_state in saved.get("streams", {}).items():
                self._streams[name].restore(stream_state, finished)
        if finished:
            self._compare_streams_now()
        else:
            loop.check_schedule(snapshot.steps, snapshot.epochs)

        file.load_into(loop.model)
        snapshot.apply()
        for layer, flag in trainable_by_layer.items():
            vars(layer)["trainable"] = flag  # Plain assignment would also set the layers inside it.
        self.initial_settings = {"first_lr": saved["first_lr"], "first_trainable": first_trainable}
        loop.state.checkpoint_stamps[self.path] = self._expected_stamp
        loop.loss_shapes = loop.loss_shapes or saved.get("shapes")
        return True

    def _compare_streams_now(self) -> None:
        """Read each stream that has a digest, which compares it. A finished run has no epoch left that would."""
        for name, stream in self._streams.items():
            if stream.digest is not None:
                for _ in self._sources[name] or ():
                    pass

    def _check_frozen_layers(self, at_start: Sequence[bool], latest: Sequence[bool]) -> None:
        """Accept the layers frozen as at the run's start, or as its callbacks have left them since."""
        if self._trainable() != latest:
            ours = self._frozen_labels(self._trainable())
            _refuse_difference("list of frozen layers", self._frozen_labels(at_start), ours)

    def _is_finished(self, snapshot: RunSnapshot) -> bool:
        if snapshot.epochs >= self.loop.epochs:
            return True
        if not self.loop.early_stop:
            return False
        early_stop = EarlyStopState(self.loop.early_stop.rule, self.loop.early_stop.monitor, snapshot.history)
        early_stop.update()
        return early_stop.out_of_patience

    def _frozen_labels(self, trainable: Sequence[bool]) -> list[str]:
        pairs = enumerate(zip(self.layers, trainable, strict=True))
        return [f"{layer.label} ({position})" for position, (layer, flag) in pairs if not flag]

    def _check_settings(self, saved: Mapping[str, Any], latest_lr: float) -> None:
        """Compare the arguments of `fit`. The learning rate may be the run's first, or the one that it has reached."""
        loop = self.loop
        settings = run_identity.settings(loop)
        for name in settings | saved["settings"]:
            _refuse_difference(name, saved["settings"].get(name), settings.get(name))
        first_lr = check_float(saved["first_lr"], "lr")
        if loop.state.checkpoint_stamps.get(self.path) != self._expected_stamp and loop.optimizer.lr != latest_lr:
            _refuse_difference("lr", first_lr, loop.optimizer.lr)

    def _check_contents(self, saved: Mapping[str, Any]) -> None:
        """Compare the stopping rule, the data and the formulas, none of which checkpoints of version 0.1.0 record."""
        loop = self.loop
        if "stopping" in saved:
            _refuse_difference("early stopping", saved["stopping"], loop.early_stop and loop.early_stop.settings())
        for name, digest in saved.get("digests", {}).items():
            _refuse_difference(f"{name}, by its fingerprint,", digest, self._data_digests()[name])
        if saved.get("shapes"):
            for name, digest in run_identity.formula_digests(loop, saved["shapes"], self.variables).items():
                if saved["formulas"].get(name) != digest:
                    raise ValueError(
                        f"it holds a run with another formula for {name}. If a callback changes a value that the "
                        f"formula reads, set that as it was after epoch {saved['epochs']}; otherwise, {_START_ANEW}"
                    )

    def _check_best_without_rule(self, snapshot: RunSnapshot, latest: dict[Variable, Array]) -> None:
        """Make sure of the best weights in a checkpoint of version 0.1.0, which does not say what rule chose them."""
        early_stop = self.loop.early_stop
        if not early_stop or not early_stop.rule.restore_best or not snapshot.epochs:
            return
        last_is_best = EarlyStopState(early_stop.rule, early_stop.monitor, snapshot.history).update()
        if last_is_best:
            snapshot.best_values = {variable: latest[variable] for variable in variables_in(self.loop.model.outputs)}
        elif all(np.array_equal(array, latest[variable]) for variable, array in snapshot.best_values.items()):
            raise ValueError(f"it holds a run that did not keep the weights of its best epoch; {_START_ANEW}")

    def epochs_until_write(self) -> int:
        """Return how many more epochs end before the file is next due."""
        return self.options.every - self.loop.history.epochs % self.options.every

    def epoch_ended(self, last: bool) -> None:
        """Write the file if it is due after this complete epoch. After the last one, `run_ended` writes it instead."""
        loop = self.loop
        if not last and loop.history.epochs % self.options.every == 0:
            self._write(capture_run(loop, self.variables), self._metadata())
        if last or loop.stepwise:
            self.remember_epoch_boundary()

    def remember_epoch_boundary(self) -> None:
        """Keep the state between two epochs, since the run may end on its best weights or within the next epoch."""
        arrays = capture_run(self.loop, self.variables)
        if self.loop.stepwise or self.loop.best_values:
            arrays |= {f"latest.{position}": variable.value for position, variable in enumerate(self.variables)}
        self._boundary = arrays, self._metadata()

    def run_ended(self) -> None:
        """Write the final model, with the state of the last epoch boundary to resume from."""
        if self._boundary:
            arrays, metadata = self._boundary
            for position, variable in enumerate(self.variables):
                if (name := f"latest.{position}") in arrays and np.array_equal(arrays[name], variable.host()):
                    del arrays[name]
            self._write(arrays, metadata)

    def _save(self, arrays: Mapping[str, Array], metadata: Mapping[str, Any]) -> None:
        """Write the file or, while a reader on Windows holds it, beside it, without waiting for that reader again."""
        pending = self.path + _PENDING_SUFFIX
        if not self._is_held:
            try:
                return save_model(self.loop.model, self.path, arrays=arrays, metadata=metadata)
            except FileInUseError:
                message = f"a program has {self.path} open, so until it closes that, checkpoints go to {pending}"
                warnings.warn(message, stacklevel=2)
        save_model(self.loop.model, pending, arrays=arrays, metadata=metadata)
        self._is_held = not try_replace(pending, self.path)
        return None

    def _write(self, arrays: Mapping[str, Array], metadata: Mapping[str, Any]) -> None:
        checkpoint_stamps = self.loop.state.checkpoint_stamps
        self._check_not_foreign()
        try:
            self._save(arrays, metadata)
        except KeyboardInterrupt:  # The file may have been replaced already, and must still count as this run's.
            checkpoint_stamps[self.path] = self._file_stamp()
            raise
        self._expected_stamp = checkpoint_stamps[self.path] = self._file_stamp()
