"""Losses: what targets each accepts, and its formula in ops."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from tinynet import checks, ops
from tinynet.graph.movement import index
from tinynet.graph.tensor import Array, Op, Shape, Tensor, composite
from tinynet.layers.base import layer_output
from tinynet.samples import as_array, as_samples, check_finite, check_range, check_values, pieces

ClassWeight: TypeAlias = str | Iterable[float] | Mapping[int, float] | None


class Classes(NamedTuple):
    """An output and its target as class numbers below `number`. A negative label is left out."""

    predicted: Tensor
    labels: Tensor
    number: int


_PICKS = ops.reshape, ops.transpose, index, ops.upsample, ops.pixel_shuffle, ops.max_pool, ops.max
_AVERAGES = ops.mean, ops.avg_pool, ops.upsample_linear


def _tail(output: Tensor, past: Container[Op[...]] = _PICKS) -> list[Tensor]:
    """From the output back to the first op that is not one of `past`."""
    nodes = [output]
    while nodes[-1].op in past or nodes[-1].op is layer_output:  # marks are still there within a Step
        nodes.append(nodes[-1].inputs[0])
    return [node for node in nodes if node.op is not layer_output]


def final_node(output: Tensor) -> Tensor:
    """The op that gives a network's output its values, looking past those that only move or pick values."""
    return _tail(output)[-1]


def _keeps_channels(node: Tensor) -> bool:
    if node.op is index:
        return tuple(node.attrs["items"][:1]) == ((None, None, None),)
    return node.op in (ops.reshape, ops.upsample) and node.shape[:1] == node.inputs[0].shape[:1]


def _logits(output: Tensor, own: Op[...], crossed: Op[...], advice: str) -> Tensor:
    *after, final = _tail(output, _PICKS + _AVERAGES)
    if final_node(output).op is crossed:
        raise ValueError(f"the network ends in {crossed.name}, which does not go with this loss; {advice}")
    if final.op is not own:
        return output
    if own is ops.softmax and final.attrs["axis"] % len(final.shape):
        raise ValueError("cross-entropy works on the channel axis, but the final softmax is over another")
    logits = final.inputs[0]
    for node in reversed(after):
        if node.op in _AVERAGES or (own is ops.softmax and not _keeps_channels(node)):
            raise ValueError(
                f"this loss needs the input of the network's {own.name}, which {node.op.name} follows; "
                f"put the {own.name} last, over the channel axis, or leave it out"
            )
        logits = node.with_inputs([logits])
    return logits


def _by_class(values: Iterable[float], like: Tensor) -> Tensor:
    return ops.constant(np.reshape(list(values), (-1, *[1] * (len(like.shape) - 1))))


def _channel_sum(x: Tensor) -> Tensor:
    return ops.sum(x, axis=0, keepdims=True)


def _argmax(x: Tensor) -> Tensor:
    """The first channel that holds the largest value."""
    last = x.shape[0] - 1
    winners = ops.equal(x, ops.max(x, axis=0, keepdims=True))
    return last - ops.max(winners * _by_class(range(last, -1, -1), x), axis=0, keepdims=True)


class Loss(ABC):
    """`output` is the network's output with modes resolved and layer marks gone, so its last op can be read."""

    classifies: ClassVar[bool] = False  # whether `evaluate` gives accuracy and confusion unasked

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Check the user's targets, which includes that they are finite, and return a row for each sample."""
        array = as_samples(y, output.shape, what)
        final = final_node(output)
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

    def classes(self, output: Tensor, target: Tensor) -> Classes:
        """The largest channel is the class; with one channel, a value above a half is class 1."""
        if output.shape[:1] in ((), (1,)):
            return Classes(output > 0.5, target > 0.5, 2)
        return Classes(_argmax(output), _argmax(target) if target.shape == output.shape else target, output.shape[0])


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
        checks.real(self.dead_zone, "dead_zone", 0)

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        error = abs(output - target)
        return ops.relu(error - self.dead_zone) if self.dead_zone else error


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error up to `delta`, and a straight line from there on."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        checks.positive(self.delta, "delta")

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
        if isinstance(given, str):
            checks.choice(given, {"balanced": None}, "class_weight")
        elif isinstance(given, Mapping):
            items = {checks.whole(k, "a class", 0): checks.real(v, "a class weight", 0) for k, v in given.items()}
            object.__setattr__(self, "class_weight", items)
        elif isinstance(given, Iterable):
            object.__setattr__(self, "class_weight", tuple(checks.real(v, "a class weight", 0) for v in given))
        elif given is not None:
            raise TypeError(f'class_weight must be "balanced", a weight for each class or a dict, not {given!r}')

    @abstractmethod
    def _counts(self, targets: Array, shape: Shape) -> Array:
        """How often each class occurs."""

    def adapted(self, targets: Array, shape: Shape) -> Self:
        if self.class_weight != "balanced":
            return self
        counts = np.sum([self._counts(part, shape) for _, part in pieces(targets)], axis=0)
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
    """Cross-entropy for each output on its own, on logits or on the input of a final sigmoid. Targets are 0..1.

    `class_weight` weights the classes 0 and 1, as in `CrossEntropy`.
    """

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        array = as_samples(y, output.shape, what)
        check_range(array, what, 0, 1, "binary cross-entropy needs targets in 0..1; scale them, e.g. divide by 255")
        return array

    def _logits(self, output: Tensor) -> Tensor:
        return _logits(output, ops.sigmoid, ops.softmax, 'use loss="cross_entropy", or end in sigmoid')

    def _counts(self, targets: Array, shape: Shape) -> Array:
        ones = targets.sum(dtype=np.float64)
        return np.array([targets.size - ones, ones])

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        logits = self._logits(output)
        return ops.softplus(logits) - logits * target

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        weights = self._class_weights(2)
        return None if weights is None else weights[0] * (1 - target) + weights[1] * target

    def classes(self, output: Tensor, target: Tensor) -> Classes:
        return Classes(self._logits(output) > 0, target > 0.5, 2)


@composite
def one_hot_cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    """−log softmax(logits) in the marked channel. Its gradient need not wait for its value."""
    centred = logits - ops.max(logits, axis=0, keepdims=True)
    return ops.log(_channel_sum(ops.exp(centred))) - _channel_sum(ops.where(one_hot, centred, 0.0))


one_hot_cross_entropy.differentiate(lambda y, dy: [dy * (ops.softmax(y.inputs[0]) - y.inputs[1]), None])


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(_Classification):
    """Cross-entropy over the channel axis, on logits or on the input of a final softmax.

    Targets are integer labels, one for each sample or pixel, or probabilities in the output's shape. Labels equal to
    `ignore_label` are left out. `class_weight` is a weight for each class, a dict of those that are not 1, or
    "balanced", which gives each class the same total.
    """

    ignore_label: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore_label is not None:
            checks.real(checks.whole(self.ignore_label, "ignore_label", -(2**24)), "ignore_label", below=2**24)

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
        logits = _logits(output, ops.softmax, ops.sigmoid, 'use loss="binary_cross_entropy", or end in softmax')
        if target.shape == output.shape:
            return -_channel_sum(target * ops.log_softmax(logits))
        return one_hot_cross_entropy(logits, self._one_hot(target, output.shape))

    def _one_hot(self, labels: Tensor, shape: Shape) -> Tensor:
        return ops.equal(labels, _by_class(range(shape[0]), labels))

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        weights, ignored = self._class_weights(shape[0]), None if target.shape == shape else self.ignore_label
        if weights is None:
            return None if ignored is None else 1 - ops.equal(target, ignored)
        shares = target if target.shape == shape else self._one_hot(target, shape)
        return _channel_sum(shares * _by_class((w * (c != ignored) for c, w in enumerate(weights)), target))

    def classes(self, output: Tensor, target: Tensor) -> Classes:
        if self.ignore_label is not None and target.shape != output.shape:
            target = ops.where(ops.equal(target, self.ignore_label), -1.0, target)
        return super().classes(output, target)


@dataclass(frozen=True, repr=False)
class _Function(Loss):
    function: Callable[[Tensor, Tensor], Tensor]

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
    return _Function(loss) if callable(loss) else checks.choice(loss, _NAMED, "loss")
