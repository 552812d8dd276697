"""Losses: what targets each accepts, and its formula in ops."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from tinynet import ops
from tinynet._util.arrays import is_series, real_array
from tinynet._util.checks import check_choice, check_float, check_int, check_positive
from tinynet.inference.input_checks import as_array, as_samples, check_finite, check_range, check_values, sample_chunks
from tinynet.ir.tensor import Array, Op, Shape, Tensor, composite
from tinynet.training import probabilities

ClassWeight: TypeAlias = str | Iterable[float] | Mapping[int, float] | None


def _by_index(series: Any) -> dict[int, float]:
    """Class weights from a pandas Series. One made by `value_counts` is in order of frequency, not of class."""
    classes = series.index.tolist()
    if not all(isinstance(label, int | float) and label % 1 == 0 for label in classes) or not series.index.is_unique:
        raise ValueError(
            f"the index of class_weight must hold class numbers, but is {classes}; "
            "give the weights in the order of the classes, as in weights[classes].to_numpy()"
        )
    return dict(zip(map(int, classes), real_array(series, "class_weight").tolist(), strict=True))


def _activations(output: Tensor, crossed: Op[...], advice: str) -> frozenset[Op[...]]:
    """Those that make an output probabilities; none if it is logits."""
    activations, doubt = probabilities.ending(output)
    if doubt:
        raise ValueError(
            f"this loss needs probabilities or logits, but the network's output {doubt}; "
            "put the sigmoid or softmax last, or leave it out"
        )
    if activations - {ops.clip} == {crossed}:
        raise ValueError(f"the network ends in {crossed.name}, which does not go with this loss; {advice}")
    return activations


def by_class(values: Iterable[float], like: Tensor) -> Tensor:
    return ops.constant(np.reshape(list(values), (-1, *[1] * (len(like.shape) - 1))))


def _channel_sum(x: Tensor) -> Tensor:
    return ops.sum(x, axis=0, keepdims=True)


def _share_of(part: Tensor, total: Tensor) -> Tensor:
    return part / ops.where(total, total, 1.0)


class Loss(ABC):
    """`output` is the network's output as a graph, so a loss can read the ops at its end."""

    classifies: ClassVar[bool] = False  # whether `evaluate` gives accuracy and confusion unasked

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Check the user's targets, which includes that they are finite, and return a row for each sample."""
        array = as_samples(y, output.shape, what)
        final = probabilities.final_node(output)
        ranges = {ops.sigmoid: (0, 1), ops.softmax: (0, 1), ops.tanh: (-1, 1)}
        bounds = (final.attrs["low"], final.attrs["high"]) if final.op is ops.clip else ranges.get(final.op)
        if bounds is None:
            check_finite(array, what)
        else:
            low, high = bounds
            problem = f"the network ends in {final.op.name}, which gives {low}..{high}; scale the targets to that range"
            check_range(array, what, low - 2 * (high - low), high + 2 * (high - low), problem)
        return array

    def adapted(self, targets: Array, shape: Shape) -> Self:
        """This loss, with any setting that follows from the whole set of targets. `shape` is the output's."""
        return self

    @abstractmethod
    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        """The values whose mean is the loss."""

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        """How much each term counts in the mean, if not all alike. `shape` is the output's."""
        return None


@dataclass(frozen=True)
class MSE(Loss):
    """The mean of squared errors."""

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target) ** 2


@dataclass(frozen=True)
class MAE(Loss):
    """The mean of absolute errors, each less `dead_zone`, so that smaller ones cost nothing."""

    dead_zone: float = 0.0

    def __post_init__(self) -> None:
        check_float(self.dead_zone, "dead_zone", 0)

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        error = abs(output - target)
        return ops.relu(error - self.dead_zone) if self.dead_zone else error


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error up to `delta`, and a straight line from there on."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        check_positive(self.delta, "delta")

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        error = output - target
        slope = ops.stop_gradient(ops.clip(error, low=-self.delta, high=self.delta))
        return slope * (error - 0.5 * slope)


@dataclass(frozen=True, kw_only=True)
class _Classification(Loss):
    class_weight: ClassWeight = None

    classifies = True

    def __post_init__(self) -> None:
        given = self.class_weight
        if is_series(given):
            given = _by_index(given)
        elif hasattr(given, "__array__") and not isinstance(given, str):
            given = real_array(given, "class_weight").tolist()
        if isinstance(given, str):
            check_choice(given, {"balanced": None}, "class_weight")
        elif isinstance(given, Mapping):
            items = {check_int(k, "a class", 0): check_float(v, "a class weight", 0) for k, v in given.items()}
            object.__setattr__(self, "class_weight", items)
        elif isinstance(given, Iterable):
            object.__setattr__(self, "class_weight", tuple(check_float(v, "a class weight", 0) for v in given))
        elif given is not None:
            raise TypeError(f'class_weight must be "balanced", a weight for each class or a dict, not {given!r}')

    @abstractmethod
    def _counts(self, targets: Array, shape: Shape) -> Array:
        """How often each class occurs."""

    def adapted(self, targets: Array, shape: Shape) -> Self:
        if self.class_weight != "balanced":
            return self
        counts = np.sum([self._counts(part, shape) for _, part in sample_chunks(targets)], axis=0)
        even = counts.sum() / max(1, np.count_nonzero(counts))
        return dataclasses.replace(self, class_weight=np.divide(even, counts, np.ones(len(counts)), where=counts > 0))

    def _class_weights(self, classes: int) -> list[float] | None:
        given = self.class_weight
        if given is None:
            return None
        if isinstance(given, str):
            raise ValueError('class_weight="balanced" needs all targets as an array; with a stream, give the weights')
        weights = dict.fromkeys(range(classes), 1.0) | given if isinstance(given, dict) else dict(enumerate(given))
        if len(weights) != classes:
            raise ValueError(f"there are {classes} classes, numbered from 0, but class_weight is {given}")
        return list(weights.values())


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy(_Classification):
    """Cross-entropy for each output on its own, on logits or on the probabilities of sigmoids. Targets are 0..1.

    `class_weight` weights the classes 0 and 1, as in `CrossEntropy`.
    """

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        array = as_samples(y, output.shape, what)
        check_range(array, what, 0, 1, "binary cross-entropy needs targets in 0..1; scale them, e.g. divide by 255")
        return array

    def _counts(self, targets: Array, shape: Shape) -> Array:
        ones = targets.sum(dtype=np.float64)
        return np.array([targets.size - ones, ones])

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        if (weights := self._class_weights(2)) is not None:  # each class's part of a soft target gets its weight
            zero, one = weights
            target = _share_of(one * target, zero * (1 - target) + one * target)
        logits: Tensor | None = output
        if _activations(output, ops.softmax, 'use loss="cross_entropy", or end in sigmoid'):
            logits = probabilities.sigmoid_logits(output)
        if logits is None:
            log_one, log_zero = probabilities.log_of(output), probabilities.log_of(probabilities.complement(output))
            return -(target * log_one + (1 - target) * log_zero)
        if logits is not output and ops.sigmoid in probabilities.ending(logits).activations:
            raise ValueError("the network ends in a sigmoid of probabilities, which is never below 0.5; leave one out")
        return ops.softplus(logits) - logits * target

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        weights = self._class_weights(2)
        return None if weights is None else weights[0] * (1 - target) + weights[1] * target


@composite
def one_hot_cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    """−log softmax(logits) in the marked channel. Its gradient need not wait for its value."""
    centred = logits - ops.max(logits, axis=0, keepdims=True)
    return ops.log(_channel_sum(ops.exp(centred))) - _channel_sum(ops.where(one_hot, centred, 0.0))


one_hot_cross_entropy.differentiate(lambda y, dy: [dy * (ops.softmax(y.inputs[0]) - y.inputs[1]), None])


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(_Classification):
    """Cross-entropy over the channel axis, on logits or on the probabilities of softmaxes.

    Targets are integer labels, one for each sample or pixel, or probabilities in the output's shape. Labels equal to
    `ignore_label`, and probabilities that are all zero, are left out. `class_weight` is a weight for each class, a dict
    of those that are not 1, or "balanced", which gives each class the same total.
    """

    ignore_label: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore_label is not None:
            check_float(check_int(self.ignore_label, "ignore_label", -(2**24)), "ignore_label", below=2**24)

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Labels come back with a channel axis of one."""
        classes, array = output.shape[0] if output.shape else 1, as_array(y, what)
        if classes < 2:
            raise ValueError('cross-entropy needs an output for each class; for one, use loss="binary_cross_entropy"')
        if array.shape[1:] == output.shape:
            check_range(array, what, 0, 1, "targets of the output's shape are probabilities, in 0..1")
            return array
        labels = (1, *output.shape[1:])
        if array.ndim == 1 and math.prod(labels) == 1:
            array = array.reshape(-1, *labels)
        if array.shape[1:] not in (labels, labels[1:]):
            raise ValueError(
                f"{what} must be labels of {labels[1:] or 'one number'} or probabilities of {output.shape} "
                f"for each sample, channels first, but has shape {array.shape}"
            )

        def good(part: Array) -> Array:
            fine: Array = (part >= 0) & (part < classes)
            if part.dtype.kind == "f":
                fine &= part == np.floor(part)
            return fine if self.ignore_label is None else fine | (part == self.ignore_label)

        check_values(array, what, good, f"labels must be whole numbers from 0 to {classes - 1}")
        return as_samples(array, labels, what)

    def _counts(self, targets: Array, shape: Shape) -> Array:
        if targets.shape[1:] == shape:
            return np.asarray(targets.sum((0, *range(2, targets.ndim)), np.float64))
        labels = targets.ravel() if self.ignore_label is None else targets[targets != self.ignore_label]
        return np.bincount(labels.astype(np.intp), minlength=shape[0])

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        logits: Tensor | None = output
        if ops.softmax in _activations(output, ops.sigmoid, 'use loss="binary_cross_entropy", or end in softmax'):
            if not probabilities.classes_are_channels(output):
                raise ValueError(
                    f"cross-entropy works on the channel axis, but the {output.shape[0]} channels of the output are "
                    "not the classes of the network's softmax; put the softmax last, over the channel axis"
                )
            logits = probabilities.softmax_logits(output)
        if target.shape != output.shape:
            target = self._one_hot(target, output.shape)
            if logits is not None:
                return one_hot_cross_entropy(logits, target)
        elif (weights := self._class_weights(output.shape[0])) is not None:
            weighted = target * by_class(weights, target)  # each class's part of a soft target gets its weight
            target = _share_of(weighted, _channel_sum(weighted))
        return -_channel_sum(target * (probabilities.log_of(output) if logits is None else ops.log_softmax(logits)))

    def _one_hot(self, labels: Tensor, shape: Shape) -> Tensor:
        return ops.equal(labels, by_class(range(shape[0]), labels))

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        weights, ignored = self._class_weights(shape[0]), None if target.shape == shape else self.ignore_label
        if weights is None and target.shape == shape:
            return ops.max(target, axis=0, keepdims=True) > 0  # a target of zeros has no label
        if weights is None:
            return None if ignored is None else 1 - ops.equal(target, ignored)
        shares = target if target.shape == shape else self._one_hot(target, shape)
        return _channel_sum(shares * by_class((w * (c != ignored) for c, w in enumerate(weights)), target))


@dataclass(frozen=True, repr=False)
class FunctionLoss(Loss):
    function: Callable[[Tensor, Tensor], Tensor]

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Targets may also have fewer channels than the output, as labels do, or be one number for each sample."""
        array = as_array(y, what)
        given, cells = array.shape[1:], output.shape[1:]
        if given in ((), (1,)) and output.size > 1:
            narrow: Shape = (1,)
        elif given == cells and output.shape[:1] > (1,):
            narrow = (1, *cells)
        elif given and given[1:] == cells and (0,) < given[:1] < output.shape[:1]:
            narrow = given
        else:
            return super().targets(array, output, what)
        check_finite(array, what)
        return as_samples(array, narrow, what)

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return self.function(output, target)

    def __repr__(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__)).strip("<>")


LossLike: TypeAlias = str | Loss | Callable[[Tensor, Tensor], Tensor]

_NAMED: dict[str, Loss] = {
    "mse": MSE(),
    "mae": MAE(),
    "huber": Huber(),
    "cross_entropy": CrossEntropy(),
    "binary_cross_entropy": BinaryCrossEntropy(),
}


def get_loss(loss: LossLike) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise TypeError(f"loss must be an instance, not the class itself: write {loss.__name__}()")
    return FunctionLoss(loss) if callable(loss) else check_choice(loss, _NAMED, "loss")
