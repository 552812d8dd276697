"""Checkpoints: model files that also hold all else that a run needs to carry on. The ranks of a team share the same."""

import errno
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np

from tinynet import checks
from tinynet.graph.tensor import Array
from tinynet.graph.variable import Variable
from tinynet.layers.network import layers_in, variables_in
from tinynet.paths import PathLike
from tinynet.storage import ModelFile, check_writable, save_model
from tinynet.storage.describing import Description, noise_variables
from tinynet.training.fit import Loop

_COMPARED_SAMPLES = 16


@dataclass(frozen=True)
class Checkpoint:
    """Write the run to `path` after `every` so many epochs, and after the last.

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
        checks.whole(self.every, "every")
        if checks.flag(self.resume, "resume") & checks.flag(self.overwrite, "overwrite"):
            raise ValueError("a checkpoint is either resumed or overwritten; choose one")


def _text(value: object) -> str:
    """The same in every process: no addresses."""
    if hasattr(value, "__dataclass_fields__") or type(value).__module__ in ("builtins", "numpy"):
        return str(getattr(value, "__name__", value))
    return type(value).__name__


def _settings(loop: Loop) -> dict[str, Any]:
    """What makes this run the one it is, apart from the model and the learning rate."""
    optimizer, whole = loop.optimizer, loop.source.whole
    options = [f"{f.name}={_text(getattr(optimizer, f.name))}" for f in fields(optimizer) if f.name != "lr"]
    return {
        "optimizer": f"{type(optimizer).__name__}({', '.join(options)})",
        "loss": [[_text(goal.loss), goal.share] for goal in loop.source.objective],
        "history": list(loop.history),
        "data": whole and [list(array.shape) for array in whole.arrays],
        "batch_size": loop.batch_size,
        "shuffle": loop.shuffle,
    }


def _capture(loop: Loop, variables: Sequence[Variable]) -> dict[str, Array]:
    """The state of a run, apart from the model's own."""
    return {
        "lr": np.array(loop.optimizer.lr),
        "orders": np.array(loop.memory.epochs, np.int64),
        "history": np.array(list(loop.history.values()), np.float64),
        **{f"optimizer.{name}": array for name, array in loop.optimizer.state(variables).items()},
        **{f"best.{place}": loop.best[v] for place, v in enumerate(variables) if v in loop.best},
    }


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


class _State:
    """What `_capture` gave, checked against a run and ready to be put into it."""

    def __init__(self, loop: Loop, variables: Sequence[Variable], arrays: Mapping[str, Array]) -> None:
        self.loop = loop
        self.lr = checks.real(arrays["lr"].item(), "lr", 0, 1e38)
        self.orders = checks.whole(arrays["orders"].item(), "the number of epochs", 0)
        self.history = dict(zip(loop.history, ([*map(float, row)] for row in arrays["history"]), strict=True))
        self.best = {variables[int(place)]: array for place, array in _under("best.", arrays).items()}
        for variable, array in self.best.items():
            Variable(variable.name, variable.shape).value = array
        self.restore_optimizer = loop.optimizer.prepare_restore(variables, _under("optimizer.", arrays))

    def apply(self) -> None:
        loop = self.loop
        self.restore_optimizer()
        loop.optimizer.lr, loop.memory.epochs, loop.best = self.lr, self.orders, self.best
        for name, values in self.history.items():
            loop.history[name][:] = values


class Keeper:
    """Looks after the checkpoint of one run. Making it checks the path, and changes nothing."""

    def __init__(self, checkpoint: Checkpoint | PathLike, loop: Loop) -> None:
        self.rule = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint)
        self.loop, self.path = loop, check_writable(self.rule.path)
        self.variables = list(Description(loop.net).variables)
        self.metadata = {"settings": _settings(loop), "first_lr": loop.optimizer.lr}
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

    def resume(self) -> None:
        """Put the run where the file left it, if that is asked for. After an error nothing has changed."""
        if not self.rule.resume or self.expected is None:
            return
        file, loop = ModelFile(self.path), self.loop
        with file.blamed():
            if file.metadata is None:
                raise ValueError("it is a model, not a checkpoint; open it with tn.load and call fit")
            saved, ours = dict(file.metadata["settings"]), _settings(loop)
            first_lr = checks.real(file.metadata["first_lr"], "lr")
            if loop.memory.files.get(self.path) != self.expected and loop.optimizer.lr != file.arrays["lr"].item():
                saved["lr"], ours["lr"] = first_lr, loop.optimizer.lr
            for name, value in ours.items():
                if saved[name] != value:
                    raise ValueError(
                        f"it holds another run, whose {name} is {saved[name]}, not {value}; "
                        "to train that model in a new way, open it with tn.load and call fit"
                    )
            file.check_structure(Description(loop.net))
            state = _State(loop, self.variables, file.arrays)
        file.load_into(loop.net)
        state.apply()
        self.metadata["first_lr"], loop.memory.files[self.path] = first_lr, self.expected

    def keep(self, last: bool) -> None:
        loop = self.loop
        if last or loop.history.epochs % self.rule.every == 0:
            self._check_unclaimed()
            try:
                save_model(loop.net, self.path, arrays=_capture(loop, self.variables), metadata=self.metadata)
            except KeyboardInterrupt:  # it may have come just after the file was replaced
                loop.memory.files[self.path] = self._stamp()
                raise
            self.expected = loop.memory.files[self.path] = self._stamp()


def _variables(loop: Loop) -> list[Variable]:
    return [*variables_in(loop.net.outputs), *noise_variables(loop.net)]


def team_settings(loop: Loop) -> dict[str, object]:
    """What must be the same on every rank."""
    sources = [source.whole for source in (loop.source, loop.validation) if source and source.whole]
    picks = [a[:: -(-len(a) // _COMPARED_SAMPLES)] for examples in sources for a in examples.arrays]
    return _settings(loop) | {
        "model": [(v.shape, v.learned) for v in _variables(loop)],
        "frozen layers": [layer.trainable for layer in (loop.net, *layers_in(loop.net.outputs))],
        "samples": [[examples.count for examples in sources], [zlib.crc32(pick.tobytes()) for pick in picks]],
        "epochs": loop.epochs,
        "early_stopping": loop.early_stopping,
    }


def follow_first_rank(loop: Loop) -> None:
    """Give every rank the model and the run as rank 0 has them."""
    team, net, variables = loop.team, loop.net, _variables(loop)
    loop.stepwise = any(team.gathered(loop.stepwise))
    net.seed, values, arrays = team.first((net.seed, [v.host() for v in variables], _capture(loop, variables)))
    if team.rank:
        _State(loop, variables, arrays).apply()
        for variable, value in zip(variables, values, strict=True):
            variable.value = value
