"""The data of `fit` and `evaluate`: arrays, checked once, or a stream, whose batches are checked on arrival."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.intmath import ceil_div
from tinynet.backends.base import Backend, Data
from tinynet.inference.input_checks import as_array, as_samples, as_tuple, check_finite, check_range, common_length
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.tracing import Input
from tinynet.training.objective import Objective
from tinynet.training.optimizers import STATE_LIMIT


class ExampleLayout(NamedTuple):
    """The shapes of one example. A target that is the same array as an input, as in an autoencoder, is fed once."""

    inputs: tuple[Shape, ...]
    targets: tuple[Shape, ...]
    aliased_inputs: tuple[int | None, ...]  # For each target, the position of the input that it is, if any.
    weights: Shape | None

    def tensors(self, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[Tensor], Tensor | None]:
        """Given the model's inputs, return all of a program's inputs, the targets, and the sample weights."""
        pairs = zip(self.targets, self.aliased_inputs, strict=True)
        targets = [Input(shape) if alias is None else inputs[alias] for shape, alias in pairs]
        weights = [] if self.weights is None else [Input(self.weights)]
        return tuple(dict.fromkeys([*inputs, *targets, *weights])), targets, weights[0] if weights else None


def _checked_weights(value: Any, output_shape: Shape, what: str) -> Array:
    """Return sample weights as (N,), or as (N, 1, *spatial) if there is one for each pixel."""
    array = as_array(value, what)
    one_per_sample = array.shape[1:] in ((), (1,))
    array = as_samples(array, () if one_per_sample else (1, *output_shape[1:]), what)
    check_range(array, what, 0, STATE_LIMIT, "weights must not be negative")
    return array


def _aliased_input(target: Array, inputs: Sequence[Array]) -> int | None:
    """Return the position of the input that views the same memory in the same way as `target`, if there is one."""
    for position, array in enumerate(inputs):
        if array.shape == target.shape and array.__array_interface__ == target.__array_interface__:
            return position
    return None


class Examples:
    """A checked data set or batch. `arrays` is in the order of `layout.tensors`, and has `count` rows each.

    `items` is (x, y) or (x, y, weights). `where` follows an array's name in errors, as in " of validation".
    """

    def __init__(self, model: Model, objective: Objective, items: Sequence[Any], where: str) -> None:
        x, y, sample_weight = (*items, None)[:3]
        inputs = model.samples(x, "x" + where)
        input_shapes = tuple([array.shape[1:] for array in inputs])
        self.outputs = model.inference(input_shapes).outputs
        per_output = zip(objective, as_tuple(y, len(objective), "y" + where), self.outputs, strict=True)
        self.targets = [spec.targets(item, output, f"y{spec.suffix}{where}") for spec, item, output in per_output]
        weights = []
        if sample_weight is not None:
            weights.append(_checked_weights(sample_weight, self.outputs[0].shape, "sample_weight" + where))
            objective.check_weights(weights[0], self.outputs, self.targets)
        self.count = common_length([*inputs, *self.targets, *weights])
        if not self.count:
            raise ValueError(f"x{where} holds no samples")
        aliases = tuple([_aliased_input(target, inputs) for target in self.targets])
        for position, array in enumerate(inputs):
            if position not in aliases:  # Otherwise its loss has checked it as a target.
                check_finite(array, "x" + where)
        fed_targets = [target for target, alias in zip(self.targets, aliases, strict=True) if alias is None]
        self.arrays = [*inputs, *fed_targets, *weights]
        target_shapes = tuple([target.shape[1:] for target in self.targets])
        self.layout = ExampleLayout(input_shapes, target_shapes, aliases, weights[0].shape[1:] if weights else None)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _is_indexed(value: object) -> bool:
    return isinstance(value, Sized) and hasattr(value, "__getitem__")


def _is_stream(value: object) -> bool:
    if _is_array(value) or isinstance(value, str | bytes):
        return False
    return isinstance(value, Iterable) or _is_indexed(value) or callable(value)


def _rows_of(item: Any, rows: Array) -> Any:
    """Return some rows of the user's list, array, data frame or sparse matrix, without converting the others."""
    if isinstance(item, list | tuple):
        return [item[row] for row in rows]
    if hasattr(item, "tocsr"):  # Most sparse formats cannot be indexed.
        return item.tocsr()[rows]
    return getattr(item, "iloc", item)[rows] if _is_indexed(item) else as_array(item, "the data")[rows]


class DataSource:
    """The training, validation or evaluation data, and the objective that it is scored by.

    Arrays are held as `dataset`. For a stream that is None. Iterating gives one epoch: the data set, or each batch.
    """

    def __init__(self, model: Model, objective: Objective, x: Any, y: Any, weights: Any, name: str = "") -> None:
        self.model, self.objective, self.name = model, objective, name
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
        if isinstance(given, tuple) or (isinstance(given, list) and any(map(_is_array, given))):
            if len(given) not in (2, 3):
                raise ValueError(f"validation must be (x, y) or (x, y, weights), but has {len(given)} items")
            x, y, weights = (*given, None)[:3]
        return cls(training.model, training.objective, x, y, weights, "validation")

    def read(self) -> None:
        """Check the user's arrays as they are now, and forget everything derived from their earlier contents."""
        self.dataset = Examples(
            self.model, self._requested_objective, self._user_data, self.name and f" of {self.name}"
        )
        self.objective = self._requested_objective.adapted(self.dataset.targets, self.dataset.outputs)
        self._keys, self._staged = {}, None

    def use_objective_of(self, training: "DataSource") -> None:
        """Score this data by the training objective as it is now."""
        self.objective = self._requested_objective = training.objective
        self._keys = {}

    def _items(self) -> tuple[Sequence[Any], Sequence[Any], Any]:
        x, y, weights = self._user_data
        return as_tuple(x, len(self.model.inputs), "x"), as_tuple(y, len(self.objective), "y"), weights

    def mutable_objects(self) -> list[object]:
        """Return the objects through which the data set could be changed. A stream has none: each epoch rereads it."""
        if not self.dataset:
            return []
        inputs, targets, weights = self._items()
        return [
            item
            for item in (*self._user_data[:2], *inputs, *targets, weights, *self.dataset.arrays)
            if item is not None
        ]

    def current_rows(self, rows: Array, where: str) -> Data:
        """Return some samples as the user's arrays hold them now, checked, and in the layout of `dataset`."""
        assert self.dataset
        inputs, targets, weights = self._items()
        x = [_rows_of(item, rows) for item in inputs]
        y = [_rows_of(item, rows) for item in targets]
        batch_weights = None if weights is None else _rows_of(weights, rows)
        items = x[0] if len(x) == 1 else x, y[0] if len(y) == 1 else y, batch_weights
        batch = Examples(self.model, self.objective, items, where)
        pairs = zip(batch.targets, self.dataset.layout.aliased_inputs, strict=True)
        arrays = [*batch.arrays[: len(x)], *(target for target, alias in pairs if alias is None)]
        if weights is not None:
            arrays.append(batch.arrays[-1])
        return Data(arrays, len(rows))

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
            if not isinstance(batch, list | tuple) or len(batch) not in (2, 3) or np.isscalar(batch[0]):
                raise TypeError(f"without y, each item of {name} must be a batch, (x, y) or (x, y, weights)")
            try:
                examples = Examples(self.model, self.objective, batch, f" in batch {number} of {name}")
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
        return self.model.backend, self._keys[layout]

    def data(self, examples: Examples) -> Data:
        """Return the examples ready to run on. A data set is staged on each back end once."""
        if examples is not self.dataset:
            return Data(examples.arrays, examples.count)
        backend = self.model.backend
        if not self._staged or self._staged[0] is not backend:
            self._staged = backend, backend.stage(examples.arrays, examples.count)
        return self._staged[1]
