"""Saving a model, and reading a saved one: as a new model, or as values for an existing one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinynet._util.cache import Cache
from tinynet._util.paths import PathLike, checked_path
from tinynet.backends import get_backend
from tinynet.backends.base import Backend
from tinynet.backends.numpy import NumpyBackend
from tinynet.inference.interface import Constructors, Model, is_model
from tinynet.ir.tensor import Array
from tinynet.serialization import container
from tinynet.serialization.deserialize import Deserializer, check_value
from tinynet.serialization.serialize import Serializer, is_plain_model, random_state_variables
from tinynet.serialization.structure import Comparison

_MAX_CAUSE_LENGTH = 600  # characters; a message may quote values of any length from the file
_CACHED_STRUCTURES = 8

_loadable: Cache[bool] = Cache(_CACHED_STRUCTURES)  # by the digest of a serialized model's structure


def check_savable(model: Model, path: PathLike) -> Serializer:
    """Return the serialized model, or raise the error that saving it to `path` would. Nothing is written.

    The model is loaded on trial, so that a file that would not load never replaces one that does. Successive
    checkpoints differ only in the values of variables, so one trial serves them all while those are finite.
    """
    serialized = Serializer(model)

    def loads() -> bool:
        try:
            Deserializer(serialized.document, serialized.arrays, NumpyBackend(), model.constructors).build()
        except ValueError as error:
            raise ValueError(f"cannot save {os.fspath(path)}: {error}") from None
        return True

    if all(np.isfinite(variable.host()).all() for variable in serialized.variables):
        _loadable.get(serialized.structure_digest(), loads)
    else:
        loads()
    return serialized


def save_model(
    model: Model, path: PathLike, *, arrays: Mapping[str, Array] | None = None, metadata: Any = None
) -> None:
    """Write a model atomically. A checkpoint adds named `arrays` and any JSON `metadata` (without NaN or infinity)."""
    serialized = check_savable(model, path)
    keys = {name: serialized.store(array, f"extra.{name}") for name, array in (arrays or {}).items()}
    extra = {"arrays": keys, "metadata": metadata}
    container.write(path, serialized.document | {"extra": extra}, serialized.arrays)


class ModelFile:
    """A model file, read whole and checked against its checksum. `arrays` and `metadata` are a checkpoint's extras."""

    def __init__(self, path: PathLike) -> None:
        self.path = checked_path(path)
        with self.blamed():
            self._document, self._arrays = container.read(self.path)
            extra = self._document["extra"]
            self.arrays: dict[str, Array] = {name: self._arrays.pop(key) for name, key in extra["arrays"].items()}
            self.metadata: Any = extra["metadata"]
        self.trainable: list[bool] = []  # set by `check_structure`

    @property
    def values(self) -> list[Array]:
        """Each variable's value, in the order of `Serializer.variables`."""
        return [self._arrays[entry["array"]] for entry in self._document["variables"]]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn any error in the block into a short ValueError that names this file.

        A malformed document can fail in many ways, such as a missing key or a list where a number should be.
        """
        try:
            yield
        except container.ForeignFileError as error:
            raise container.ForeignFileError(f"cannot load {self.path}: {error}") from None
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
        raise ValueError(f"cannot load {self.path}: {cause[:_MAX_CAUSE_LENGTH]}") from None

    def build(self, constructors: Constructors, backend: str | Backend = "auto") -> Model:
        """The model as it was saved."""
        deserializer = Deserializer(self._document, self._arrays, get_backend(backend), constructors)
        with self.blamed():
            return deserializer.build()

    def check_structure(self, serialized: Serializer, *, training: bool = True) -> None:
        """Refuse a model that computes something else at inference or, with `training`, in a training step.

        Afterwards `trainable` holds the file's flags in the order of `serialized.layers`. The file need not list the
        same layers: it lacks those that a `forward` calls only with the other value of its `trainable` flag.
        """
        numbers = Comparison(self._document, self._arrays, serialized, training=training).check()
        saved = {ours: self._document["layers"][in_file]["trainable"] for ours, in_file in numbers.items()}
        self.trainable = [saved.get(number, layer.trainable) for layer, number in serialized.layers.items()]

    def load_into(self, model: Model, *, random_state: bool = True) -> None:
        """Copy the file's values into a model of the same structure. After an error nothing has changed.

        With `random_state`, the model also takes the file's seeds and random counters, to continue a run. Without it,
        dropout and batch norm's momentum may differ from the file's. Names, initializers and `trainable` flags may
        always differ, and stay as they are.
        """
        serialized = Serializer(model)
        with self.blamed():
            self.check_structure(serialized, training=random_state)
            keys = [entry["array"] for entry in self._document["variables"]]
            values = {variable: self._arrays[keys[number]] for variable, number in serialized.variables.items()}
            for (variable, array), key in zip(values.items(), keys, strict=True):
                check_value(variable, array, key)
                if not np.isfinite(array).all():
                    raise ValueError(f"array {key!r} holds NaN or infinity")
            models = [layer for layer in serialized.layers if is_model(layer) and is_plain_model(layer)]
            saved_seeds = [abs(int(entry["seed"])) for entry in self._document["layers"] if "seed" in entry]
            seeds = dict(zip(models, saved_seeds, strict=True))
            # These stand for the outputs of the weights that are being loaded. The setter is the last check.
            model.classes = self._document["layers"][-1].get("classes", model.classes)
        for inner_model, seed in seeds.items():
            if random_state:
                inner_model.seed = seed
            else:
                for variable in random_state_variables(inner_model):
                    del values[variable]
        for variable, array in values.items():
            variable.value = array
