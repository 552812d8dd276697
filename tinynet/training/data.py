"""Where examples come from: arrays, which are checked once, or a stream of batches, checked as they arrive."""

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
from tinynet.training.optimizers import LARGEST


class Layout(NamedTuple):
    """The shapes of one example. A target that is the very array of an input, as in an autoencoder, is fed once."""

    inputs: tuple[Shape, ...]
    targets: tuple[Shape, ...]
    twins: tuple[int | None, ...]  # for each target, the input that it is
    weights: Shape | None

    def tensors(self, inputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[Tensor], Tensor | None]:
        """Given a network's inputs: all of a program's inputs, the targets, and the weights."""
        pairs = zip(self.targets, self.twins, strict=True)
        targets = [Input(shape) if twin is None else inputs[twin] for shape, twin in pairs]
        weights = [] if self.weights is None else [Input(self.weights)]
        return tuple(dict.fromkeys([*inputs, *targets, *weights])), targets, weights[0] if weights else None


def _weights(value: Any, shape: Shape, what: str) -> Array:
    array = as_array(value, what)
    array = as_samples(array, () if array.shape[1:] in ((), (1,)) else (1, *shape[1:]), what)
    check_range(array, what, 0, LARGEST, "weights must not be negative")
    return array


class Examples:
    """Checked arrays, in the order of `layout.tensors`. `where` says in messages what they are part of."""

    def __init__(self, net: Model, objective: Objective, items: Sequence[Any], where: str) -> None:
        x, y, w = (*items, None)[:3]
        inputs = net.samples(x, "x" + where)
        shapes = tuple([array.shape[1:] for array in inputs])
        self.outputs = net.inference(shapes).outputs
        self.targets = [
            goal.targets(item, output, f"y{goal.suffix}{where}")
            for goal, item, output in zip(
                objective, as_tuple(y, len(objective), "y" + where), self.outputs, strict=True
            )
        ]
        weights = [] if w is None else [_weights(w, self.outputs[0].shape, "sample_weight" + where)]
        self.count = common_length([*inputs, *self.targets, *weights])
        if not self.count:
            raise ValueError(f"x{where} holds no samples")
        views = [array.__array_interface__ for array in inputs]
        twins = [views.index(view) if (view := y.__array_interface__) in views else None for y in self.targets]
        for place, array in enumerate(inputs):
            if place not in twins:
                check_finite(array, "x" + where)
        self.arrays = [*inputs, *(y for y, twin in zip(self.targets, twins, strict=True) if twin is None), *weights]
        targets = tuple([y.shape[1:] for y in self.targets])
        self.layout = Layout(shapes, targets, tuple(twins), weights[0].shape[1:] if weights else None)


def _is_array(value: object) -> bool:
    return hasattr(value, "__array__")


def _is_indexed(value: object) -> bool:
    return isinstance(value, Sized) and hasattr(value, "__getitem__")


def _rows_of(item: Any, rows: Array) -> Any:
    if isinstance(item, list | tuple):
        return [item[row] for row in rows]
    if hasattr(item, "tocsr"):  # most sparse formats cannot be indexed
        return item.tocsr()[rows]
    return getattr(item, "iloc", item)[rows] if _is_indexed(item) else as_array(item, "the data")[rows]


class Source:
    """The examples for `fit` or `evaluate`, and the objective that they are for."""

    def __init__(self, net: Model, objective: Objective, x: Any, y: Any, weights: Any, name: str = "") -> None:
        self.net, self.objective, self.name = net, objective, name
        self.whole: Examples | None = None  # unless it is a stream
        self.stream = x
        self.observer: Callable[[Iterator[Examples]], Iterator[Examples]] = iter  # sees each epoch of a stream
        self._given, self._asked = (x, y, weights), objective
        self._keys: dict[Layout, Hashable] = {}
        self._staged: tuple[Backend, Data] | None = None
        if y is not None:
            self.read()
        elif (
            _is_array(x) or isinstance(x, str | bytes) or not (isinstance(x, Iterable) or _is_indexed(x) or callable(x))
        ):
            raise TypeError(
                f"{name or 'the data'} must be inputs and targets (for an autoencoder, x twice), "
                f"or a stream of (x, y) batches, not a lone {type(x).__name__}"
            )
        elif weights is not None:
            raise ValueError("sample_weight goes with arrays; a stream gives (x, y, weights) for each batch")

    @classmethod
    def for_validation(cls, training: "Source", given: Any) -> "Source":
        x, y, weights = given, None, None
        if isinstance(given, tuple) or (isinstance(given, list) and any(map(_is_array, given))):
            if len(given) not in (2, 3):
                raise ValueError(f"validation must be (x, y) or (x, y, weights), but has {len(given)} items")
            x, y, weights = (*given, None)[:3]
        return cls(training.net, training.objective, x, y, weights, "validation")

    def read(self) -> None:
        """Check the user's arrays as they are now, and forget all that was derived from them before."""
        self.whole = Examples(self.net, self._asked, self._given, self.name and f" of {self.name}")
        self.objective = self._asked.adapted(self.whole.targets, self.whole.outputs)
        self._keys, self._staged = {}, None

    def follow(self, training: "Source") -> None:
        """Measure with the training objective as it is now."""
        self.objective = self._asked = training.objective
        self._keys = {}

    def _items(self) -> tuple[Sequence[Any], Sequence[Any], Any]:
        x, y, weights = self._given
        return as_tuple(x, len(self.net.inputs), "x"), as_tuple(y, len(self.objective), "y"), weights

    def holders(self) -> list[object]:
        """The objects through which the data could be changed; none for a stream, which is read anew each epoch."""
        if not self.whole:
            return []
        inputs, targets, weights = self._items()
        return [item for item in (*self._given[:2], *inputs, *targets, weights, *self.whole.arrays) if item is not None]

    def current_rows(self, rows: Array, where: str) -> Data:
        """Some samples of `whole` as the user's arrays hold them now, checked, in the layout of `whole`."""
        assert self.whole
        inputs, targets, weights = self._items()
        x, y = ([_rows_of(item, rows) for item in items] for items in (inputs, targets))
        items = (
            x[0] if len(x) == 1 else x,
            y[0] if len(y) == 1 else y,
            None if weights is None else _rows_of(weights, rows),
        )
        batch = Examples(self.net, self.objective, items, where)
        fed = [y for y, twin in zip(batch.targets, self.whole.layout.twins, strict=True) if twin is None]
        return Data([*batch.arrays[: len(x)], *fed, *([] if weights is None else batch.arrays[-1:])], len(rows))

    @property
    def listed(self) -> bool:
        """Whether it is a plain list of batches."""
        return self.whole is None and type(self.stream) in (list, tuple)

    def check_repeatable(self) -> None:
        if self.whole is None and isinstance(self.stream, Iterator) and self.batches(1) is None:
            raise TypeError(
                f"{self.name or 'the stream'} is an iterator, which would be empty after one epoch; "
                "pass something that can be iterated again, such as a list or the generator function itself"
            )

    def batches(self, batch_size: int) -> int | None:
        """How many there are in an epoch, if that is known."""
        if self.whole:
            return ceil_div(self.whole.count, batch_size)
        try:
            return len(self.stream) if isinstance(self.stream, Sized) else None
        except TypeError:  # a DataLoader over a source without a length
            return None

    def _epoch_of_stream(self) -> Iterator[Any]:
        """A stream's length is its epoch, since a loader may well go on for ever."""
        stream, length = self.stream, self.batches(1)
        if not isinstance(stream, Iterable):
            yield from map(stream.__getitem__, range(len(stream))) if _is_indexed(stream) else stream()
            return
        batches = iter(stream)
        yield from itertools.islice(batches, length)
        if length is not None and batches is not stream:
            next(batches, None)  # lets it run what follows its last batch, such as a shuffle

    def __iter__(self) -> Iterator[Examples]:
        return iter([self.whole]) if self.whole else self.observer(self._checked_batches())

    def _checked_batches(self) -> Iterator[Examples]:
        name, number = self.name or "the stream", 0
        for number, batch in enumerate(self._epoch_of_stream(), 1):
            if not isinstance(batch, list | tuple) or len(batch) not in (2, 3) or np.isscalar(batch[0]):
                raise TypeError(f"without y, each item of {name} must be a batch, (x, y) or (x, y, weights)")
            try:
                examples = Examples(self.net, self.objective, batch, f" in batch {number} of {name}")
            except ValueError:
                if getattr(batch[0], "shape", None) != self.net.inputs[0].shape or self._takes(batch[0]):
                    raise
                raise ValueError(
                    f"item {number} of {name} is a single sample, of shape {tuple(batch[0].shape)}, but a stream gives "
                    "batches; pass all the samples as arrays x and y, or batch them, as a PyTorch DataLoader does"
                ) from None
            yield examples
        if not number:
            raise ValueError(f"{name} gave no batches")

    def _takes(self, x: Any) -> bool:
        """Whether x is a batch, as (1, H, W) is for a model of grey images."""
        try:
            return bool(self.net.samples(x))
        except ValueError:
            return False

    def key(self, examples: Examples) -> Hashable:
        """Whatever a program for these examples depends on, apart from the model."""
        layout = examples.layout
        if layout not in self._keys:
            self._keys[layout] = layout, self.objective.key(examples.outputs, layout.targets)
        return self.net.backend, self._keys[layout]

    def data(self, examples: Examples) -> Data:
        if examples is not self.whole:
            return Data(examples.arrays, examples.count)
        backend = self.net.backend
        if not self._staged or self._staged[0] is not backend:
            self._staged = backend, backend.stage(examples.arrays, examples.count)
        return self._staged[1]
