"""Where examples come from: arrays, which are checked once, or a stream of batches, checked as they arrive."""

from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from tinynet.backends.base import Backend, Data
from tinynet.graph.tensor import Array, Shape, Tensor
from tinynet.layers.base import Input
from tinynet.runner import Runner
from tinynet.samples import as_array, as_samples, check_finite, check_range, common_length, several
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

    def __init__(self, net: Runner, objective: Objective, items: Sequence[Any], where: str) -> None:
        x, y, w = (*items, None)[:3]
        inputs = net.samples(x, "x" + where)
        shapes = tuple([array.shape[1:] for array in inputs])
        self.outputs = net.inference(shapes).outputs
        self.targets = [
            goal.loss.targets(item, output, f"y{goal.suffix}{where}")
            for goal, item, output in zip(objective, several(y, len(objective), "y" + where), self.outputs, strict=True)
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


class Source:
    """The examples for `fit` or `evaluate`, and the objective that they are for."""

    def __init__(self, net: Runner, objective: Objective, x: Any, y: Any, weights: Any, name: str = "") -> None:
        self.net, self.objective, self.name = net, objective, name
        self.whole: Examples | None = None  # unless it is a stream
        self._stream = x
        self._keys: dict[Layout, Hashable] = {}
        self._staged: tuple[Backend, Data] | None = None
        if y is not None:
            self.whole = Examples(net, objective, (x, y, weights), name and f" of {name}")
            self.objective = objective.adapted(self.whole.targets, self.whole.outputs)
        elif _is_array(x) or isinstance(x, str | bytes) or not (isinstance(x, Iterable) or callable(x)):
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

    def check_repeatable(self) -> None:
        if self.whole is None and isinstance(self._stream, Iterator):
            raise TypeError(
                f"{self.name or 'the stream'} is an iterator, which would be empty after one epoch; "
                "pass something that can be iterated again, such as a list or the generator function itself"
            )

    def batches(self, batch_size: int) -> int | None:
        """How many there are in an epoch, if that is known."""
        if self.whole:
            return -(-self.whole.count // batch_size)
        try:
            return len(self._stream) if isinstance(self._stream, Sized) else None
        except TypeError:  # a DataLoader over a source without a length
            return None

    def __iter__(self) -> Iterator[Examples]:
        if self.whole:
            yield self.whole
            return
        name, number = self.name or "the stream", 0
        for number, batch in enumerate(self._stream if isinstance(self._stream, Iterable) else self._stream(), 1):
            if not isinstance(batch, list | tuple) or len(batch) not in (2, 3) or np.isscalar(batch[0]):
                raise TypeError(f"without y, each item of {name} must be a batch, (x, y) or (x, y, weights)")
            yield Examples(self.net, self.objective, batch, f" in batch {number} of {name}")
        if not number:
            raise ValueError(f"{name} gave no batches")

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
