"""The data of `fit` and `evaluate`: arrays, checked once, or a stream, whose batches are checked on arrival."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from numbers import Real
from typing import Any

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.backends.base import Backend, Data
from tinynet.inference.input_checks import (
    as_array,
    as_tuple,
    unlisted,
)
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array
from tinynet.training.examples import ExampleLayout, Examples, listed_weights
from tinynet.training.formula import user_code
from tinynet.training.labels import LabelEncoder
from tinynet.training.objective import Objective
from tinynet.training.split import split_rows, strata_of


def _unlisted(model: Model, x: Any, y: Any) -> tuple[Any, Any]:
    """Return x and y of a model with one input or output, although the user wrote them as [x] or [y]."""
    if type(x) is type(y) is np.ndarray:
        return x, y
    bare_x = unlisted(x, model.inputs[0].shape) if len(model.inputs) == 1 else x
    may_list_outputs = (
        len(model.outputs) == 1 and isinstance(y, list | tuple) and len(y) == 1 and isinstance(y[0], Sized)
    )
    # Beside a single sample that is not listed, [y] is that sample's target.
    return bare_x, y[0] if may_list_outputs and (bare_x is not x or len(model.samples(x)[0]) > 1) else y


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _is_scalar(value: object) -> bool:
    return type(value) is not np.ndarray and np.isscalar(value)  # NumPy's test is slowest for an array.


def _is_indexed(value: object) -> bool:
    return isinstance(value, Sized) and hasattr(value, "__getitem__")


def _is_stream(value: object) -> bool:
    if _is_array(value) or isinstance(value, str | bytes):
        return False
    return isinstance(value, Iterable) or _is_indexed(value) or callable(value)


def _rows_of(item: Any, rows: Array) -> Any:
    """Return some rows of the user's list, array, data frame or sparse matrix, without converting the others."""
    if item is None:
        return None
    if isinstance(item, list | tuple):
        return [item[row] for row in rows]
    if hasattr(item, "tocsr"):  # Most sparse formats cannot be indexed.
        return item.tocsr()[rows]
    return getattr(item, "iloc", item)[rows] if _is_indexed(item) else as_array(item, "the data")[rows]


class DataSource:
    """The training, validation or evaluation data, and the objective that it is scored by.

    Arrays are held as `dataset`. For a stream that is None. Iterating gives one epoch: the data set, or each batch.
    """

    def __init__(
        self, model: Model, objective: Objective, labels: LabelEncoder, items: Sequence[Any], name: str = ""
    ) -> None:
        x, y, weights = items
        if y is not None:
            x, y = _unlisted(model, x, y)
        self.model, self.objective, self.labels, self.name = model, objective, labels, name
        if len(objective) == 1:
            objective[0].number_classes(lambda: labels.names_for(y))
        self._trained_rows: Array | None = None  # With a validation split, the rows that this source is limited to,
        self._held_out: tuple[DataSource, Array] | None = None  # or the source and the rows that it is a copy of.
        self.dataset: Examples | None = None
        self.stream = x
        self.observer: Callable[[Iterator[Examples]], Iterator[Examples]] = iter  # Wraps each epoch of a stream.
        self._user_data, self._requested_objective = (x, y, weights), objective
        self._keys: dict[ExampleLayout, Hashable] = {}
        self._staged: tuple[Backend, Data] | None = None
        if y is not None:
            self.read()
        elif not _is_stream(x):
            raise TypeError(
                f"{name or 'the data'} must be inputs and targets (for an autoencoder, x twice), "
                f"or a stream of (x, y) batches, not a lone {type(x).__name__}"
            )
        elif weights is not None:
            raise ValueError("sample_weight goes with arrays; a stream gives (x, y, weights) for each batch")

    @classmethod
    def for_validation(cls, training: "DataSource", given: Any) -> "DataSource":
        """Return the source for `fit`'s `validation` argument, which is scored by the training objective."""
        x, y, weights = given, None, None
        if isinstance(given, Real):
            return training._split(given)
        if isinstance(given, tuple) or (isinstance(given, list) and any(map(_is_array, given))):
            if len(given) not in (2, 3):
                raise ValueError(f"validation must be (x, y) or (x, y, weights), but has {len(given)} items")
            x, y, weights = (*given, None)[:3]
        return cls(training.model, training.objective, training.labels, (x, y, weights), "validation")

    def _split(self, share: Any) -> "DataSource":
        """Hold out a share of this source's samples, and return a source with a copy of those."""
        if not self.dataset:
            raise ValueError("a stream cannot be split, so validation must be (x, y) or a stream of its own")
        pairs = zip(self.objective, self.dataset.targets, strict=True)
        strata = (strata_of(targets) for spec, targets in pairs if spec.loss.classifies or spec.counts_classes)
        first_strata = next((classes for classes in strata if classes is not None), None)
        self._trained_rows, rows = split_rows(self.dataset.count, share, first_strata)
        self._adopt(self.dataset)
        validation = DataSource(self.model, self.objective, self.labels, self._user_rows(rows), "validation")
        validation._held_out = self, rows
        return validation

    def read(self) -> None:
        """Check the user's arrays as they are now, and forget everything derived from their earlier contents."""
        if self._held_out:
            self._user_data = self._held_out[0]._user_rows(self._held_out[1])
        where = self.name and f" of {self.name}"
        self._adopt(Examples(self.model, self._requested_objective, self.labels, self._user_data, where))

    def _adopt(self, dataset: Examples) -> None:
        """Make this the data set, limited to the rows that a split has left, and adapt the losses to its targets."""
        self.dataset, targets = dataset, dataset.targets
        if (rows := self._trained_rows) is not None:
            dataset.rows, dataset.count = rows, len(rows)
            # Of the built-in losses only those for classes adapt. An autoencoder's targets would be a large copy.
            adapts = any(loss and (loss.classifies or user_code(loss)) for loss in self.objective.functions())
            targets = [array[rows] for array in targets] if adapts else targets
        self.objective = self._requested_objective.adapted(targets, dataset.outputs)
        self._keys, self._staged = {}, None

    def use_objective_of(self, training: "DataSource") -> None:
        """Score this data by the training objective as it is now."""
        self.objective = self._requested_objective = training.objective
        self._keys = {}

    def _items(self) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """Return the user's inputs, targets and sample weights, each as a sequence of their own objects."""
        x, y, weights = self._user_data
        outputs = len(self.objective)
        inputs = as_tuple(x, len(self.model.inputs), "x")
        samples = self.dataset.length if self.dataset else 0
        return inputs, as_tuple(y, outputs, "y"), listed_weights(weights, outputs, samples)

    def mutable_objects(self) -> list[object]:
        """Return the objects through which the data set could be changed. A stream has none: each epoch rereads it."""
        if self._held_out:
            return self._held_out[0].mutable_objects()
        if not self.dataset:
            return []
        items = (*self._user_data, *itertools.chain(*self._items()), *self.dataset.arrays)
        return [item for item in items if item is not None]

    def _user_rows(self, rows: Array) -> tuple[Any, ...]:
        """Return some samples as the user's x, y and weights hold them now."""
        groups = ([_rows_of(item, rows) for item in items] for items in self._items())
        return tuple(items[0] if len(items) == 1 else items or None for items in groups)

    def current_rows(self, rows: Array, where: str) -> Data:
        """Return some samples as the user's arrays hold them now, checked, and in the layout of `dataset`."""
        assert self.dataset
        batch = Examples(self.model, self.objective, self.labels, self._user_rows(rows), where)
        pairs = zip(batch.targets, self.dataset.layout.aliased_inputs, strict=True)
        targets = [target for target, alias in pairs if alias is None]
        weight_count = sum(shape is not None for shape in batch.layout.weights)
        weights = batch.arrays[len(batch.arrays) - weight_count :]
        return Data([*batch.arrays[: len(self.model.inputs)], *targets, *weights], len(rows))

    @property
    def is_batch_list(self) -> bool:
        """Whether the data is a plain list or tuple of batches, which can be read without side effects."""
        return self.dataset is None and type(self.stream) in (list, tuple)

    def check_repeatable(self) -> None:
        """Refuse an iterator without a length, which the first epoch would exhaust."""
        if self.dataset is None and isinstance(self.stream, Iterator) and self.batches(1) is None:
            raise TypeError(
                f"{self.name or 'the stream'} is an iterator, which would be empty after one epoch; "
                "pass something that can be iterated again, such as a list or the generator function itself"
            )

    def batches(self, batch_size: int) -> int | None:
        """Return the number of batches in an epoch, or None if that is unknown."""
        if self.dataset:
            return ceil_div(self.dataset.count, batch_size)
        try:
            return len(self.stream) if isinstance(self.stream, Sized) else None
        except TypeError:  # A DataLoader raises this if its data set has no length.
            return None

    def _epoch_of_stream(self) -> Iterator[Any]:
        """Yield one epoch's batches. A stream with a length ends there, since some loaders repeat for ever."""
        stream, length = self.stream, self.batches(1)
        if not isinstance(stream, Iterable):
            yield from map(stream.__getitem__, range(len(stream))) if _is_indexed(stream) else stream()
            return
        batches = iter(stream)
        yield from itertools.islice(batches, length)
        if length is not None and batches is not stream:
            next(batches, None)  # This runs any code that follows its last batch, such as a shuffle.

    def __iter__(self) -> Iterator[Examples]:
        return iter([self.dataset]) if self.dataset else self.observer(self._checked_batches())

    def _checked_batches(self) -> Iterator[Examples]:
        name, number = self.name or "the stream", 0
        for number, batch in enumerate(self._epoch_of_stream(), 1):
            if not isinstance(batch, list | tuple) or len(batch) not in (2, 3) or _is_scalar(batch[0]):
                raise TypeError(f"without y, each item of {name} must be a batch, (x, y) or (x, y, weights)")
            try:
                items = (*_unlisted(self.model, batch[0], batch[1]), *batch[2:])
                examples = Examples(self.model, self.objective, self.labels, items, f" in batch {number} of {name}")
            except ValueError:
                if getattr(batch[0], "shape", None) != self.model.inputs[0].shape or self._is_batch(batch[0]):
                    raise
                raise ValueError(
                    f"item {number} of {name} is a single sample, of shape {tuple(batch[0].shape)}, but a stream gives "
                    "batches; pass all the samples as arrays x and y, or batch them, as a PyTorch DataLoader does"
                ) from None
            yield examples
        if not number:
            raise ValueError(f"{name} gave no batches")

    def _is_batch(self, x: Any) -> bool:
        """Return whether x is a valid batch. A shape of (1, H, W) is one, for a model of grey images."""
        try:
            return bool(self.model.samples(x))
        except ValueError:
            return False

    def key(self, examples: Examples) -> Hashable:
        """Return everything that a program for these examples depends on, apart from the model."""
        layout = examples.layout
        if layout not in self._keys:
            self._keys[layout] = layout, self.objective.key(examples.outputs, layout.targets)
            for spec, targets in zip(self.objective, examples.targets, strict=True):
                # Making the key has traced the user's functions, and so found the built-in losses that they call.
                # These examples were made before that was known. Later ones are checked as they are made.
                if spec.called_losses:
                    spec.check_for_called_losses(targets, f"y{spec.suffix}{self.name and f' of {self.name}'}")
        return self.model.backend, self._keys[layout]

    def data(self, examples: Examples) -> Data:
        """Return the examples ready to run on. A data set is staged on each back end once."""
        if examples is not self.dataset:
            return Data(examples.arrays, examples.count)
        backend = self.model.backend
        if not self._staged or self._staged[0] is not backend:
            self._staged = backend, backend.stage(examples.arrays, examples.length)
        return self._staged[1]
