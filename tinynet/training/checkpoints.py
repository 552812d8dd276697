"""Checkpoints: model files that also hold all else that a run needs to carry on. The ranks of a team share the same."""

import errno
import os
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tinynet._util.atomic_write import check_writable
from tinynet._util.checks import check_bool, check_float, check_int
from tinynet._util.intmath import ceil_div
from tinynet._util.paths import PathLike
from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.layers.network import layers_in, variables_in
from tinynet.serialization import ModelFile, check_savable, save_model
from tinynet.serialization.serialize import Serializer, random_state_variables
from tinynet.training import identity
from tinynet.training.early_stopping import EarlyStopState
from tinynet.training.fit import TrainingLoop
from tinynet.training.optimizers import scheduled_steps
from tinynet.training.stream_digest import StreamDigest

_COMPARED_SAMPLES = 16
_START_ANEW = "to train that model in a new way, open it with tn.load and call fit; for a new run, choose another path"


@dataclass(frozen=True)
class Checkpoint:
    """Write the run to `path` after `every` so many epochs, and when it ends.

    With `resume`, a run that is already there carries on until it has `epochs` in all. Otherwise a file that this model
    did not write is an error, unless `overwrite` is set.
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
        if check_bool(self.resume, "resume") & check_bool(self.overwrite, "overwrite"):
            raise ValueError("a checkpoint is either resumed or overwritten; choose one")


def _capture(loop: TrainingLoop, variables: Sequence[Variable]) -> dict[str, Array]:
    """The state of a run, apart from the model's own."""
    seen = loop.seen
    return {
        "lr": np.array(loop.optimizer.lr),
        "orders": np.array(loop.memory.epochs, np.int64),
        "history": np.array(list(loop.history.values()), np.float64),
        "seen": np.array([seen.samples, seen.largest_batch, *seen.weights], np.float64),
        **{f"optimizer.{name}": array for name, array in loop.optimizer.state(variables).items()},
        **{f"best.{place}": loop.best[v] for place, v in enumerate(variables) if v in loop.best},
    }


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _values(prefix: str, arrays: Mapping[str, Array], variables: Sequence[Variable]) -> dict[Variable, Array]:
    values = {variables[int(place)]: array for place, array in _under(prefix, arrays).items()}
    for variable, array in values.items():
        Variable(variable.name, variable.shape, dtype=variable.dtype).value = array  # checks it
    return values


def _refuse_difference(name: str, saved: object, ours: object) -> None:
    if saved != ours:
        raise ValueError(f"it holds another run, whose {name} is {saved}, not {ours}; {_START_ANEW}")


class _State:
    """What `_capture` gave, checked against a run and ready to be put into it."""

    def __init__(self, loop: TrainingLoop, variables: Sequence[Variable], arrays: Mapping[str, Array]) -> None:
        self.loop = loop
        self.lr = check_float(arrays["lr"].item(), "lr", 0, 1e38)
        self.orders = check_int(arrays["orders"].item(), "the number of epochs", 0)
        self.history = dict(zip(loop.history, ([*map(float, row)] for row in arrays["history"]), strict=True))
        self.epochs = len(self.history["loss"])
        self.best, self.latest = _values("best.", arrays, variables), _values("latest.", arrays, variables)
        optimizer = _under("optimizer.", arrays)
        self.restore_optimizer = loop.optimizer.storage.prepare_restore(variables, optimizer)
        self.steps = scheduled_steps(optimizer)
        self.seen = arrays.get("seen")  # a stream's samples, largest batch and total weights; version 0.1.0 has none
        shapes = (2,), (2 + len(loop.source.objective),)
        if self.seen is not None and not (self.seen.shape in shapes and np.isfinite(self.seen).all()):
            raise ValueError("its record of the data seen so far is malformed")

    def apply(self) -> None:
        loop = self.loop
        self.restore_optimizer()
        loop.optimizer.lr, loop.memory.epochs, loop.best = self.lr, self.orders, self.best
        for name, values in self.history.items():
            loop.history[name][:] = values
        if self.seen is not None:
            loop.seen.samples, loop.seen.largest_batch = map(int, self.seen[:2])
            loop.seen.weights = self.seen[2:].tolist()
        for variable, array in self.latest.items():
            variable.value = array


class CheckpointWriter:
    """Looks after the checkpoint of one run. Making it checks the path and the model, and changes nothing.

    The model in the file is the one that the run has at that moment. When the run has ended on its best weights, or
    within an epoch, the values that resuming starts from are kept beside it, as the arrays "latest".
    """

    def __init__(self, checkpoint: Checkpoint | PathLike, loop: TrainingLoop) -> None:
        self.rule = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        self.loop, self.path = loop, check_writable(self.rule.path)
        description = check_savable(loop.net, self.rule.path)
        self.variables, self.layers = list(description.variables), list(description.layers)
        self.first: dict[str, Any] = {"first_lr": loop.optimizer.lr, "first_trainable": self._trainable()}
        self._marked: tuple[dict[str, Array], dict[str, Any]] | None = None  # the run after its last whole epoch
        self._digests: dict[str, tuple[object, str | None]] = {}
        self._sources = {"data": loop.source, "validation data": loop.validation}
        self._streams: dict[str, StreamDigest] = {}
        for name, source in self._sources.items():
            if source and not source.whole and not source.listed:
                self._streams[name] = StreamDigest(name)
                source.observer = self._streams[name].observed
        self.expected = self._stamp() if self.rule.resume or self.rule.overwrite else loop.memory.files.get(self.path)
        self._check_unclaimed()

    def _stamp(self) -> object:
        if not os.path.exists(self.path):
            return None
        status = os.stat(self.path)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _check_unclaimed(self) -> None:
        if self._stamp() not in (None, self.expected):
            advice = "pass tn.Checkpoint(path, resume=True) or overwrite=True, or choose another path"
            raise FileExistsError(errno.EEXIST, f"this run did not write the file; {advice}", os.fspath(self.rule.path))

    def _trainable(self) -> list[bool]:
        return [bool(layer.trainable) for layer in self.layers]

    def _data(self) -> dict[str, str | None]:
        """Data is read for its digest once, and again only if a callback may have refilled it."""
        for name, source in self._sources.items():
            examples = source and source.whole
            if name not in self._digests or self._digests[name][0] is not examples:
                self._digests[name] = examples, identity.data_digest(source)
        return {name: digest for name, (_, digest) in self._digests.items()}

    def _metadata(self) -> dict[str, Any]:
        loop = self.loop
        return self.first | {
            "settings": identity.settings(loop),
            "epochs": loop.history.epochs,
            "trainable": self._trainable(),
            "stopping": loop.watch and loop.watch.settings(),
            "digests": self._data(),
            "streams": {name: stream.state() for name, stream in self._streams.items()},
            "shapes": loop.shapes,
            "formulas": identity.formula_digests(loop, loop.shapes, self.variables) if loop.shapes else {},
        }

    def resume(self) -> bool:
        """Put the run where the file left it, if that is asked for. After an error nothing has changed."""
        if not self.rule.resume or self.expected is None:
            return False
        file, loop = ModelFile(self.path), self.loop
        with file.blamed():
            if file.metadata is None:
                raise ValueError("it is a model, not a checkpoint; open it with tn.load and call fit")
            saved = dict(file.metadata)
            self._check_settings(saved, file.arrays["lr"].item())
            file.check_structure(Serializer(loop.net))
            trainable = [check_bool(flag, "trainable") for flag in saved.get("trainable", file.trainable)]
            frozen = dict(zip(self.layers, trainable, strict=True))
            first = {"first_lr": saved["first_lr"], "first_trainable": saved.get("first_trainable", self._trainable())}
            if self._trainable() != trainable:  # a callback may have frozen or thawed some since the start
                _refuse_difference(
                    "list of frozen layers", *map(self._frozen, (first["first_trainable"], self._trainable()))
                )
            self._check_contents(saved)
            state = _State(loop, self.variables, file.arrays)
            if "stopping" not in saved:
                self._check_best_without_rule(state, dict(zip(self.variables, file.values, strict=True)))
            finished = self._is_finished(state)
            for name, stream in saved.get("streams", {}).items():
                self._streams[name].restore(stream, finished)
        for name, stream in self._streams.items():
            if finished and stream.digest is not None:  # no epoch will read it, so it is read now
                deque(self._sources[name] or (), maxlen=0)
        if not finished:
            loop.check_schedule(state.steps, state.epochs)
        file.load_into(loop.net)
        state.apply()
        for layer, flag in frozen.items():
            vars(layer)["trainable"] = flag  # assigning would also set the layers within it
        self.first, loop.memory.files[self.path] = first, self.expected
        loop.shapes = loop.shapes or saved.get("shapes")
        return True

    def _is_finished(self, state: _State) -> bool:
        watch = self.loop.watch and EarlyStopState(self.loop.watch.rule, state.history)
        if watch:
            watch.catch_up()
        return state.epochs >= self.loop.epochs or bool(watch and watch.exhausted)

    def _frozen(self, trainable: Sequence[bool]) -> list[str]:
        pairs = enumerate(zip(self.layers, trainable, strict=True))
        return [f"{layer.label} ({place})" for place, (layer, flag) in pairs if not flag]

    def _check_settings(self, saved: Mapping[str, Any], latest_lr: float) -> None:
        loop = self.loop
        for name, value in identity.settings(loop).items():
            _refuse_difference(name, saved["settings"][name], value)
        first_lr = check_float(saved["first_lr"], "lr")
        if loop.memory.files.get(self.path) != self.expected and loop.optimizer.lr != latest_lr:
            _refuse_difference("lr", first_lr, loop.optimizer.lr)

    def _check_contents(self, saved: Mapping[str, Any]) -> None:
        """Checkpoints of version 0.1.0 record none of these."""
        loop = self.loop
        if "stopping" in saved:
            _refuse_difference("early stopping", saved["stopping"], loop.watch and loop.watch.settings())
        for name, digest in saved.get("digests", {}).items():
            _refuse_difference(f"{name}, by its fingerprint,", digest, self._data()[name])
        if saved.get("shapes"):
            for name, digest in identity.formula_digests(loop, saved["shapes"], self.variables).items():
                if saved["formulas"].get(name) != digest:
                    raise ValueError(
                        f"it holds a run with another formula for {name}. If a callback changes a value that the "
                        f"formula reads, set that as it was after epoch {saved['epochs']}; otherwise, {_START_ANEW}"
                    )

    def _check_best_without_rule(self, state: _State, latest: dict[Variable, Array]) -> None:
        """A checkpoint of version 0.1.0 does not say which rule chose its best weights, if it has any."""
        watch = self.loop.watch
        if not watch or not watch.rule.restore_best or not state.epochs:
            return
        if EarlyStopState(watch.rule, state.history).catch_up():  # the best epoch is the last
            state.best = {variable: latest[variable] for variable in variables_in(self.loop.net.outputs)}
        elif all(np.array_equal(array, latest[variable]) for variable, array in state.best.items()):
            raise ValueError(f"it holds a run that did not keep the weights of its best epoch; {_START_ANEW}")

    def epoch_ended(self, last: bool) -> None:
        """Called after each whole epoch."""
        loop = self.loop
        if not last and loop.history.epochs % self.rule.every == 0:
            self._write(_capture(loop, self.variables), self._metadata())
        if last or loop.stepwise:
            self.mark()

    def mark(self) -> None:
        """Note the run as it is between two epochs, since it may end on other weights or within the next one."""
        arrays = _capture(self.loop, self.variables)
        if self.loop.stepwise or self.loop.best:
            arrays |= {f"latest.{place}": variable.value for place, variable in enumerate(self.variables)}
        self._marked = arrays, self._metadata()

    def run_ended(self) -> None:
        if self._marked:
            arrays, metadata = self._marked
            for place, variable in enumerate(self.variables):
                if (name := f"latest.{place}") in arrays and np.array_equal(arrays[name], variable.host()):
                    del arrays[name]
            self._write(arrays, metadata)

    def _write(self, arrays: Mapping[str, Array], metadata: Mapping[str, Any]) -> None:
        files = self.loop.memory.files
        self._check_unclaimed()
        try:
            save_model(self.loop.net, self.path, arrays=arrays, metadata=metadata)
        except KeyboardInterrupt:  # it may have come just after the file was replaced
            files[self.path] = self._stamp()
            raise
        self.expected = files[self.path] = self._stamp()


def _variables(loop: TrainingLoop) -> list[Variable]:
    return [*variables_in(loop.net.outputs), *random_state_variables(loop.net)]


def team_settings(loop: TrainingLoop) -> dict[str, object]:
    """What must be the same on every rank."""
    sources = [source.whole for source in (loop.source, loop.validation) if source and source.whole]
    picks = [a[:: ceil_div(len(a), _COMPARED_SAMPLES)] for examples in sources for a in examples.arrays]
    return identity.settings(loop) | {
        "model": [(v.shape, v.learned) for v in _variables(loop)],
        "frozen layers": [layer.trainable for layer in (loop.net, *layers_in(loop.net.outputs))],
        "samples": [[examples.count for examples in sources], [zlib.crc32(pick.tobytes()) for pick in picks]],
        "epochs": loop.epochs,
        "early_stopping": loop.early_stopping,
    }


def follow_first_rank(loop: TrainingLoop) -> None:
    """Give every rank the model and the run as rank 0 has them."""
    team, net, variables = loop.team, loop.net, _variables(loop)
    loop.stepwise = any(team.gathered(loop.stepwise))
    net.seed, values, arrays = team.first((net.seed, [v.host() for v in variables], _capture(loop, variables)))
    if team.rank:
        _State(loop, variables, arrays).apply()
        for variable, value in zip(variables, values, strict=True):
            variable.value = value
