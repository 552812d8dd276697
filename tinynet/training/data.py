"""The data of `fit` and `evaluate`: arrays, checked once, or a stream, whose batches are checked on arrival."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tinynet._util.arrays import REAL_KINDS
from tinynet._util.intmath import ceil_div
from tinynet.backends.base import Backend, Data
from tinynet.inference.input_checks import (
    as_array,
    as_samples,
    as_tuple,
    check_finite,
    check_range,
    common_length,
    sample_chunks,
    unlisted,
)
from tinynet.inference.interface import Model
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.network import layers_in
from tinynet.layers.tracing import Input
from tinynet.training.formula import user_code
from tinynet.training.labels import LabelEncoder
from tinynet.training.objective import Objective, OutputSpec, Weights
from tinynet.training.optimizers import STATE_LIMIT
from tinynet.training.split import split_rows, strata_of


class ExampleLayout(NamedTuple):
    """The shapes of one example. A target that is the same array as an input, as in an autoencoder, is fed once."""

    inputs: tuple[Shape, ...]
    targets: tuple[Shape, ...]
    aliased_inputs: tuple[int | None, ...]  # For each target, the position of the input that it is, if any.
    weights: tuple[Shape | None, ...]  # Of the sample weights: none, one for all outputs, or one for each.

    def tensors(self, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[Tensor], Weights]:
        """Given the model's inputs, return all of a program's inputs, the targets, and each output's sample weights."""
        pairs = zip(self.targets, self.aliased_inputs, strict=True)
        targets = [Input(shape) if alias is None else inputs[alias] for shape, alias in pairs]
        weights = [None if shape is None else Input(shape) for shape in self.weights]
        fed = [*inputs, *targets, *(x for x in weights if x is not None)]
        return tuple(dict.fromkeys(fed)), targets, _for_each_output(weights, len(targets))


def _for_each_output(weights: list[Any], outputs: int) -> list[Any]:
    return weights if len(weights) == outputs else (weights or [None]) * outputs


def _weight_items(sample_weight: Any, outputs: int, samples: int) -> list[Any]:
    """Return the user's sample weights as no item, one for all outputs, or one for each."""
    if sample_weight is None:
        return []
    is_list_of_outputs = isinstance(sample_weight, list | tuple) and len(sample_weight) == outputs
    if is_list_of_outputs and outputs == 1 and sample_weight[0] is not None:
        is_list_of_outputs = np.shape(sample_weight[0])[:1] == (samples,) != (1,)  # Otherwise it is one sample's.
    if is_list_of_outputs and not any(map(np.isscalar, sample_weight)):
        return list(sample_weight)
    return [sample_weight]


def _checked_weights(value: Any, spec: OutputSpec, output: Tensor, what: str) -> Array | None:
    """Return sample weights as (N,), as (N, 1, *spatial) for each pixel, or in the targets' shape for each value."""
    if value is None:
        return None
    array = as_array(value, what)
    given = array.shape[1:]
    if given in ((), (1,)):
        array = as_samples(array, (), what)
    elif given not in spec.loss._target_shapes(output.shape):
        array = as_samples(array, (1, *output.shape[1:]), what)
    check_range(array, what, 0, STATE_LIMIT, "weights must not be negative")
    return array


def _with_masked_filled(y: Any, weights: Array, what: str) -> Any:
    """Return the targets with a valid number in place of each NaN whose weight is 0."""
    targets = as_array(y, what)
    if targets.dtype.kind != "f" or len(targets) != len(weights):
        return targets
    if not any(np.isnan(chunk.min(initial=0)) for _, chunk in sample_chunks(targets)):
        return targets
    if targets.size == weights.size:
        masked = weights.reshape(targets.shape) == 0
    elif weights.shape[2:] in ((), targets.shape[2:]) and weights.shape[1:2] in ((), (1,)):
        masked = weights.reshape(weights.shape + (1,) * (targets.ndim - weights.ndim)) == 0
    else:
        return targets  # Its loss will refuse the shape.
    missing = np.isnan(targets)
    return np.where(missing & masked, 0 if missing.all() else np.nanmin(targets), targets)


def _checked_targets(
    spec: OutputSpec, y: Any, output: Tensor, weights: Array | None, labels: LabelEncoder, where: str
) -> Array:
    """Return one output's targets as numbers. Those that have a weight of 0 may be missing."""
    what = f"y{spec.suffix}{where}"
    is_numeric = type(y) is np.ndarray and y.dtype.kind in REAL_KINDS
    if not is_numeric and (spec.loss.classifies or labels.names or spec.counts_classes):
        y = labels.encode(y, what)
    if weights is None:
        return spec.targets(y, output, what)
    targets = spec.targets(_with_masked_filled(y, weights, what), output, what)
    spec.check_weights(weights, output, targets)
    return targets


def _crops_at_inference(model: Model) -> bool:
    from tinynet.layers.geometric_augmentation import RandomCrop  # Only an error's advice needs it.

    return any(isinstance(layer, RandomCrop) and layer.crops_at_inference for layer in layers_in(model.outputs))


def _aliased_input(target: Array, inputs: Sequence[Array]) -> int | None:
    """Return the position of the input that views the same memory in the same way as `target`, if there is one."""
    for position, array in enumerate(inputs):
        if array.shape == target.shape and array.__array_interface__ == target.__array_interface__:
            return position
    return None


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


class Examples:
    """A checked data set or batch. `arrays` is in the order of `layout.tensors`, and has `length` rows each.

    It has `count` samples: all rows, or with a validation split those in `rows`. `items` is (x, y) or (x, y, weights).
    `where` follows an array's name in errors, as in " of validation".
    """

    rows: Array | None = None

    def __init__(
        self, model: Model, objective: Objective, labels: LabelEncoder, items: Sequence[Any], where: str
    ) -> None:
        x, y, sample_weight = (*items, None)[:3]
        inputs = model.samples(x, "x" + where)
        input_shapes = tuple([array.shape[1:] for array in inputs])
        inference = model.inference(input_shapes)
        self.outputs = inference.outputs
        self.targets: list[Array] = []
        weights: list[Array] = []
        weight_shapes: tuple[Shape | None, ...] = ()
        weights_by_output = [None] * len(objective)
        if sample_weight is not None:
            weight_items = _weight_items(sample_weight, len(objective), len(inputs[0]))
            weighted = zip(weight_items, objective, self.outputs, strict=False)
            given = [_checked_weights(*arguments, "sample_weight" + where) for arguments in weighted]
            weights = [array for array in given if array is not None]
            weight_shapes = tuple([None if array is None else array.shape[1:] for array in given])
            weights_by_output = _for_each_output(given, len(objective))
        for position, item in enumerate(as_tuple(y, len(objective), "y" + where)):
            spec, output = objective[position], self.outputs[position]
            try:
                self.targets.append(_checked_targets(spec, item, output, weights_by_output[position], labels, where))
            except ValueError as error:
                if len(output.shape) < 2 or not _crops_at_inference(model):
                    raise
                advice = "for targets of the whole image, give RandomCrop predict_whole=True"
                raise ValueError(f"{error}; {advice}") from None
        self.count = self.length = common_length([*inputs, *self.targets, *weights])
        if not self.count:
            raise ValueError(f"x{where} holds no samples")
        inference.index_checks.check(inputs, "x" + where)
        aliases = tuple([_aliased_input(target, inputs) for target in self.targets])
        for position, array in enumerate(inputs):
            if position not in aliases:  # Otherwise its loss has checked it as a target.
                check_finite(array, "x" + where)
        fed_targets = [target for target, alias in zip(self.targets, aliases, strict=True) if alias is None]
        self.arrays = [*inputs, *fed_targets, *weights]
        target_shapes = tuple([target.shape[1:] for target in self.targets])
        self.layout = ExampleLayout(input_shapes, target_shapes, aliases, weight_shapes)

    def ordered(self, samples: Array) -> Array:
        """Return the rows of `arrays` that hold the samples with these numbers."""
        return samples if self.rows is None else self.rows[samples]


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
        x, y, weights = self._user_data
        outputs = len(self.objective)
        inputs = as_tuple(x, len(self.model.inputs), "x")
        samples = self.dataset.length if self.dataset else 0
        return inputs, as_tuple(y, outputs, "y"), _weight_items(weights, outputs, samples)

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
                if spec.called_losses:  # That trace has found them. Later examples are checked as they are made.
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
