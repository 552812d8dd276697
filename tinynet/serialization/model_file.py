"""Saving a model, and the two things to do with a saved one: build it, or load its values into a model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinynet._util.paths import PathLike, checked_path
from tinynet.backends import get_backend
from tinynet.backends.base import Backend
from tinynet.backends.numpy import NumpyBackend
from tinynet.inference.interface import Constructors, Model
from tinynet.ir.tensor import Array
from tinynet.serialization import container
from tinynet.serialization.deserialize import Deserializer, check_value
from tinynet.serialization.serialize import Serializer, is_model, random_state_variables
from tinynet.serialization.structure import Comparison


def check_savable(model: Model, path: PathLike) -> Serializer:
    """The model's description, or the error that saving it would raise. Nothing is written."""
    description = Serializer(model)
    try:  # a file that would not load must not replace one that does
        Deserializer(description.document, description.arrays, NumpyBackend(), model.constructors).build()
    except ValueError as error:
        raise ValueError(f"cannot save {os.fspath(path)}: {error}") from None
    return description


def save_model(
    model: Model, path: PathLike, *, arrays: Mapping[str, Array] | None = None, metadata: Any = None
) -> None:
    """Write a model atomically. A checkpoint adds named `arrays` and any JSON `metadata` (without NaN or infinity)."""
    description = check_savable(model, path)
    keys = {name: description.store(array, f"extra.{name}") for name, array in (arrays or {}).items()}
    extra = {"arrays": keys, "metadata": metadata}
    container.write(path, description.document | {"extra": extra}, description.arrays)


class ModelFile:
    """A model file, read whole and checked against its checksum. `arrays` and `metadata` are a checkpoint's extras."""

    def __init__(self, path: PathLike) -> None:
        self.path = checked_path(path)
        with self.blamed():
            self._document, self._arrays = container.read(self.path)
            extra = self._document["extra"]
            self.arrays: dict[str, Array] = {name: self._arrays.pop(key) for name, key in extra["arrays"].items()}
            self.metadata: Any = extra["metadata"]
        self.trainable: list[bool] = []  # see `check_structure`

    @property
    def values(self) -> list[Array]:
        """Each variable's value, in the order of `Serializer.variables`."""
        return [self._arrays[entry["array"]] for entry in self._document["variables"]]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """JSON of the wrong form fails in many ways; each becomes one short error that names the file."""
        try:
            yield
        except ValueError as error:
            cause = str(error)
        except RecursionError:
            cause = "its graph is nested too deeply"
        except KeyError as error:
            cause = f"it is inconsistent: {error} is missing"
        except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
            cause = f"it is inconsistent: {error}"
        except MemoryError as error:
            raise MemoryError(f"cannot load {self.path}: it needs more memory than there is ({error})") from None
        else:
            return
        raise ValueError(f"cannot load {self.path}: {cause[:600]}") from None

    def build(self, constructors: Constructors, backend: str | Backend = "auto") -> Model:
        """The model as it was saved."""
        builder = Deserializer(self._document, self._arrays, get_backend(backend), constructors)
        with self.blamed():
            return builder.build()

    def check_structure(self, description: Serializer, *, training: bool = True) -> None:
        """Refuse a model that computes something else at inference or, with `training`, in a training step.

        Afterwards `trainable` holds the file's flags in the order of `description.layers`. The file need not list the
        same layers: it may lack those that a `forward` makes only when its own flag is the other way.
        """
        numbers = Comparison(self._document, self._arrays, description, training=training).check()
        saved = {ours: self._document["layers"][theirs]["trainable"] for ours, theirs in numbers.items()}
        self.trainable = [saved.get(number, layer.trainable) for layer, number in description.layers.items()]

    def load_into(self, model: Model, *, random_state: bool = True) -> None:
        """Give a model of the same structure the file's values and, with `random_state`, its seed and noise counters.

        Names, initialisers and what is frozen may differ, and stay. Without `random_state` no run is continued, so
        the same goes for dropout and batch norm's momentum. After an error nothing has changed.
        """
        description = Serializer(model)
        with self.blamed():
            self.check_structure(description, training=random_state)
            keys = [entry["array"] for entry in self._document["variables"]]
            values = {variable: self._arrays[keys[number]] for variable, number in description.variables.items()}
            for (variable, array), key in zip(values.items(), keys, strict=True):
                check_value(variable, array, key)
                if not np.isfinite(array).all():
                    raise ValueError(f"array {key!r} holds NaN or infinity")
            runners = [layer for layer in description.layers if isinstance(layer, Model) and is_model(layer)]
            saved_seeds = [abs(int(entry["seed"])) for entry in self._document["layers"] if "seed" in entry]
            seeds = dict(zip(runners, saved_seeds, strict=True))
        for runner, seed in seeds.items():
            if random_state:
                runner.seed = seed
            else:
                for variable in random_state_variables(runner):
                    del values[variable]
        for variable, array in values.items():
            variable.value = array
