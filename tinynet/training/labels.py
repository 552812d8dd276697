"""Labels that are text: the names of a model's classes, and their translation to class numbers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tinynet._util.arrays import REAL_KINDS
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Tensor
from tinynet.serialization.paths import listed
from tinynet.training.probabilities import output_semantics


def _class_count(outputs: Sequence[Tensor]) -> int:
    if len(outputs) > 1:
        raise ValueError("class names need a model with one output; with several, give the labels as numbers")
    return max(2, math.prod(outputs[0].shape[:1]))


def checked_names(names: Iterable[str], outputs: Sequence[Tensor]) -> tuple[str, ...]:
    """Return a distinct name for each class of a model with these outputs, or raise an error."""
    items = list(names) if isinstance(names, Iterable) and not isinstance(names, str | dict | set) else None
    if items is None or not all(isinstance(name, str) for name in items):
        raise TypeError(f"classes must be a list of names as text, in the order of the outputs, not {names!r}")
    checked, count = tuple(map(str, items)), _class_count(outputs)
    if len(checked) != count or len(set(checked)) != count:
        raise ValueError(
            f"the model's output stands for {count} classes, which need as many distinct names, "
            f"not these {len(checked)}: {listed(checked)}"
        )
    return checked


def _as_text(y: Any) -> Array | None:
    """Return the targets as an array if any of them is text, and otherwise None."""
    if isinstance(y, list | tuple):
        if not _holds_text(y):
            return None
        array = np.array(y, object)
    elif isinstance(y, np.ndarray) or hasattr(y, "to_numpy"):
        array = np.asarray(y)
        if array.dtype.kind in REAL_KINDS or not any(isinstance(item, str | bytes) for item in array.flat):
            return None
    else:
        return None
    return array


def _holds_text(items: list[Any] | tuple[Any, ...]) -> bool:
    """Return whether a list holds text. Of nested lists, only the first is looked at."""
    if items and isinstance(items[0], list | tuple):
        return _holds_text(items[0])
    return any(issubclass(kind, str | bytes) for kind in set(map(type, items)))


class LabelEncoder:
    """Turns text into class numbers for one call of `fit` or `evaluate`. It leaves the model unchanged.

    `names` starts as the model's. If there are none and `may_learn` is set, they become the first labels, sorted.
    """

    def __init__(self, model: Model, *, may_learn: bool) -> None:
        self.names: tuple[str, ...] | None = model.classes
        self._outputs, self._may_learn = model.outputs, may_learn

    def encode(self, y: Any, what: str) -> Any:
        """Return class numbers in place of text. Other targets are returned as they are."""
        if (text := _as_text(y)) is None:
            return y
        # HDF5 and ARFF files give their text as bytes.
        labels = [label.decode() if isinstance(label, bytes) else label for label in text.ravel().tolist()]
        if self.names is None:
            self.names = self._learn(labels, what)
        numbers = {name: number for number, name in enumerate(self.names)}
        encoded = np.array([numbers.get(label, -1) if isinstance(label, str) else -1 for label in labels])
        if encoded.min() < 0:
            position = int(encoded.argmin())
            raise ValueError(
                f"sample {position * len(text) // text.size} of {what} holds {labels[position]!r}, which is not one of "
                f"the model's classes ({listed(self.names)}); remove such samples, or set the model's classes anew"
            )
        return encoded.reshape(text.shape)

    def names_for(self, y: Any) -> tuple[str, ...] | None:
        """Return the names of the classes, having learned them from the targets if need be."""
        if self.names is None:
            self.encode(y, "y")
        return self.names

    def _learn(self, labels: Sequence[object], what: str) -> tuple[str, ...]:
        count, advice = _class_count(self._outputs), 'name the classes first, as in net.classes = ["cat", "dog"]'
        if not self._may_learn:
            raise ValueError(f"{what} holds text, but the model has no class names; {advice}")
        names = sorted({str(label) for label in labels if isinstance(label, str)})
        if len(names) != count:
            raise ValueError(
                f"{what} holds {len(names)} classes ({listed(names)}), but the model's output stands for {count}; "
                f"give the model an output for each class, or {advice}"
            )
        return tuple(names)


def decode_classes(model: Model, result: Any) -> Array:
    """Return the classes for a result of `predict`."""
    if len(model.outputs) > 1:
        raise ValueError("classify needs a model with one output; with several, use predict and argmax")
    (output,) = model.outputs
    values = result[0] if isinstance(result, tuple) else result
    if output.shape[:1] > (1,):
        numbers = values.argmax(1)
    else:
        threshold = 0.5 if output_semantics(output).activations else 0.0
        numbers = ((values[:, 0] if output.shape else values) > threshold).astype(np.intp)
    return np.asarray(numbers if model.classes is None else np.array(model.classes)[numbers])
