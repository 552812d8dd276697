"""Losses: the targets that each accepts, and its formula in ops."""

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
from tinynet.inference.input_checks import (
    are_indices,
    as_array,
    as_samples,
    check_finite,
    check_range,
    check_values,
    sample_chunks,
)
from tinynet.ir.tensor import Array, Op, Shape, Tensor, composite
from tinynet.training import probabilities

_EXACT_INTEGERS = 2**24  # Labels pass through float32, which holds whole numbers exactly up to this.
# A target this many widths outside the last activation's range is taken for a mistake, such as pixels of 0..255.
_RANGE_TOLERANCE = 2
_ACTIVATION_RANGES = {ops.sigmoid: (0, 1), ops.softmax: (0, 1), ops.tanh: (-1, 1)}

ClassWeight: TypeAlias = str | Iterable[float] | Mapping[int, float] | None


def _series_as_dict(series: Any) -> dict[int, float]:
    """Return a pandas Series of class weights by its index, since `value_counts` orders it by frequency."""
    classes = series.index.tolist()
    if not all(isinstance(label, int | float) and label % 1 == 0 for label in classes) or not series.index.is_unique:
        raise ValueError(
            f"the index of class_weight must hold class numbers, but is {classes}; "
            "give the weights in the order of the classes, as in weights[classes].to_numpy()"
        )
    return dict(zip(map(int, classes), real_array(series, "class_weight").tolist(), strict=True))


def _final_activations(output: Tensor, wrong_activation: Op[...], advice: str) -> frozenset[Op[...]]:
    """Return the activations that make an output probabilities (none for logits). Refuse `wrong_activation`."""
    activations, ambiguity = probabilities.output_semantics(output)
    if ambiguity:
        raise ValueError(
            f"this loss needs probabilities or logits, but the network's output {ambiguity}; "
            "put the sigmoid or softmax last, or leave it out"
        )
    if activations - {ops.clip} == {wrong_activation}:
        raise ValueError(f"the network ends in {wrong_activation.name}, which does not go with this loss; {advice}")
    return activations


def per_class_constant(values: Iterable[float], like: Tensor) -> Tensor:
    """Return a constant with one value for each channel, shaped to broadcast against `like`."""
    return ops.constant(np.reshape(list(values), (-1, *[1] * (len(like.shape) - 1))))


def _channel_sum(x: Tensor) -> Tensor:
    return ops.sum(x, axis=0, keepdims=True)


def _safe_ratio(part: Tensor, total: Tensor) -> Tensor:
    return part / ops.where(total, total, 1.0)


class Loss(ABC):
    """The base class of losses. Subclass it and define `terms`, and `targets` too if they differ from the output's
    shape.

    The loss is Σ weights · terms / Σ weights, over the samples of the data and the elements of each. The methods see
    one sample: `output` and `target` have no batch axis. `output` is the model's graph, so a loss can inspect its last
    ops.
    """

    classifies: ClassVar[bool] = False  # If set, `evaluate` always reports accuracy and a confusion matrix.

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Check the user's targets, including that they are finite, and return an array with a row for each sample.

        `what` names the targets in errors.
        """
        array = as_samples(y, output.shape, what)
        final = probabilities.final_node(output)
        bounds = (final.attrs["low"], final.attrs["high"]) if final.op is ops.clip else _ACTIVATION_RANGES.get(final.op)
        if bounds is None:
            check_finite(array, what)
        else:
            low, high = bounds
            margin = _RANGE_TOLERANCE * (high - low)
            problem = f"the network ends in {final.op.name}, which gives {low}..{high}; scale the targets to that range"
            check_range(array, what, low - margin, high + margin, problem)
        return array

    def adapted(self, targets: Array, shape: Shape) -> Self:
        """Return this loss with any settings that follow from the whole set of targets. `shape` is the output's."""
        return self

    @abstractmethod
    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the values whose mean is the loss."""

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        """Return each term's weight in the mean, or None if all count alike. `shape` is the output's."""
        return None


@dataclass(frozen=True)
class MSE(Loss):
    """Mean squared error, also named "mse".

        loss = mean((output − target)²)

    Targets have the output's shape, (N, *shape). The mean is over all samples and elements.
    """

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target) ** 2


@dataclass(frozen=True)
class MAE(Loss):
    """Mean absolute error, also named "mae".

        loss = mean(max(|output − target| − dead_zone, 0))

    Targets have the output's shape, (N, *shape). The mean is over all samples and elements.

    Args:
        dead_zone: Errors up to this size cost nothing, as in support vector regression.
    """

    dead_zone: float = 0.0

    def __post_init__(self) -> None:
        check_float(self.dead_zone, "dead_zone", 0)

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        error = abs(output - target)
        return ops.relu(error - self.dead_zone) if self.dead_zone else error


@dataclass(frozen=True)
class Huber(Loss):
    """The Huber loss, also named "huber": quadratic for small errors and linear for large ones.

        loss = mean(e² / 2 if |e| ≤ delta, else delta · (|e| − delta / 2)),  where e = output − target

    Targets have the output's shape, (N, *shape). The mean is over all samples and elements.

    Args:
        delta: The size of error at which the loss turns from quadratic to linear.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        check_positive(self.delta, "delta")

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        error = output - target
        slope = ops.stop_gradient(ops.clip(error, low=-self.delta, high=self.delta))
        return slope * (error - 0.5 * slope)


@dataclass(frozen=True, kw_only=True)
class _Classification(Loss):
    """What the cross-entropies share: class weights."""

    class_weight: ClassWeight = None

    classifies = True

    def __post_init__(self) -> None:
        given = self.class_weight
        if is_series(given):
            given = _series_as_dict(given)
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
        """Return how often each class occurs in some targets. `shape` is the output's."""

    def adapted(self, targets: Array, shape: Shape) -> Self:
        if self.class_weight != "balanced":
            return self
        counts = np.sum([self._counts(chunk, shape) for _, chunk in sample_chunks(targets)], axis=0)
        count_if_even = counts.sum() / max(1, np.count_nonzero(counts))
        return dataclasses.replace(
            self, class_weight=np.divide(count_if_even, counts, np.ones(len(counts)), where=counts > 0)
        )

    def _class_weights(self, classes: int) -> list[float] | None:
        """Return a weight for each of this many classes, or None if there are no class weights."""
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
    """Cross-entropy of each output value on its own, also named "binary_cross_entropy".

        loss = mean(−t · log p − (1 − t) · log(1 − p))

    The targets t lie in 0..1 and have the output's shape, (N, *shape). If the model ends in a sigmoid, or in a formula
    of sigmoids, p is its output. Otherwise the output is logits and p = sigmoid(output).

    Args:
        class_weight: Weights for the classes 0 and 1, in any form that `CrossEntropy` takes. They multiply the two
            terms, and the sum is divided by the total weight.
    """

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        array = as_samples(y, output.shape, what)
        check_range(array, what, 0, 1, "binary cross-entropy needs targets in 0..1; scale them, e.g. divide by 255")
        return array

    def _counts(self, targets: Array, shape: Shape) -> Array:
        ones = targets.sum(dtype=np.float64)
        return np.array([targets.size - ones, ones])

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        if (
            (weights := self._class_weights(2)) is not None
        ):  # Each class's part of a soft target gets that class's weight. `weights` supplies the total again.
            zero, one = weights
            target = _safe_ratio(one * target, zero * (1 - target) + one * target)
        logits: Tensor | None = output
        if _final_activations(output, ops.softmax, 'use loss="cross_entropy", or end in sigmoid'):
            logits = probabilities.sigmoid_logits(output)
        if logits is None:
            log_one, log_zero = probabilities.log_of(output), probabilities.log_of(probabilities.complement(output))
            return -(target * log_one + (1 - target) * log_zero)
        if logits is not output and ops.sigmoid in probabilities.output_semantics(logits).activations:
            raise ValueError("the network ends in a sigmoid of probabilities, which is never below 0.5; leave one out")
        return ops.softplus(logits) - logits * target

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        weights = self._class_weights(2)
        return None if weights is None else weights[0] * (1 - target) + weights[1] * target


@composite
def one_hot_cross_entropy(logits: Tensor, one_hot: Tensor) -> Tensor:
    """Return −log softmax(logits) in the channel that `one_hot` marks.

    It is one op so that its gradient, softmax(logits) − one_hot, can be computed without its value.
    """
    centred = logits - ops.max(logits, axis=0, keepdims=True)
    return ops.log(_channel_sum(ops.exp(centred))) - _channel_sum(ops.where(one_hot, centred, 0.0))


one_hot_cross_entropy.differentiate(lambda y, dy: [dy * (ops.softmax(y.inputs[0]) - y.inputs[1]), None])


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(_Classification):
    """Cross-entropy over the channel axis, also named "cross_entropy".

        loss = mean(−Σ_c t[c] · log p[c])

    The output has shape (N, classes, *spatial). If the model ends in a softmax, or in a formula of softmaxes, p is its
    output. Otherwise the output is logits and p = softmax(output). Targets are integer labels of shape (N, *spatial),
    for which t is one-hot, or probabilities in the output's shape. Probabilities that are all zero are left out.

    Args:
        class_weight: A weight for each class, a dict of those that are not 1, or "balanced", which gives each class the
            same total. They multiply t, and the sum is divided by the total weight.
        ignore_label: A label whose samples or pixels are left out.
    """

    ignore_label: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ignore_label is not None:
            label = check_int(self.ignore_label, "ignore_label", -_EXACT_INTEGERS)
            check_float(label, "ignore_label", below=_EXACT_INTEGERS)

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Return probabilities in the output's shape, or labels as (N, 1, *spatial)."""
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

        def is_valid(chunk: Array) -> Array:
            valid: Array = (chunk >= 0) & (chunk < classes)
            if chunk.dtype.kind == "f":
                valid &= chunk == np.floor(chunk)
            return valid if self.ignore_label is None else valid | (chunk == self.ignore_label)

        problem = f"labels must be whole numbers from 0 to {classes - 1}"
        check_values(array, what, is_valid, problem, lambda chunk: are_indices(chunk, classes))
        return as_samples(array, labels, what)

    def _counts(self, targets: Array, shape: Shape) -> Array:
        if targets.shape[1:] == shape:
            return np.asarray(targets.sum((0, *range(2, targets.ndim)), np.float64))
        labels = targets.ravel() if self.ignore_label is None else targets[targets != self.ignore_label]
        return np.bincount(labels.astype(np.intp), minlength=shape[0])

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        logits: Tensor | None = output
        if ops.softmax in _final_activations(output, ops.sigmoid, 'use loss="binary_cross_entropy", or end in softmax'):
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
            weighted = target * per_class_constant(
                weights, target
            )  # Each class's part of a soft target gets its weight.
            target = _safe_ratio(weighted, _channel_sum(weighted))
        return -_channel_sum(target * (probabilities.log_of(output) if logits is None else ops.log_softmax(logits)))

    def _one_hot(self, labels: Tensor, shape: Shape) -> Tensor:
        return ops.equal(labels, per_class_constant(range(shape[0]), labels))

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        weights, ignored = self._class_weights(shape[0]), None if target.shape == shape else self.ignore_label
        if weights is None and target.shape == shape:
            return ops.max(target, axis=0, keepdims=True) > 0  # A target of zeros is unlabelled.
        if weights is None:
            return None if ignored is None else 1 - ops.equal(target, ignored)
        shares = target if target.shape == shape else self._one_hot(target, shape)
        return _channel_sum(shares * per_class_constant((w * (c != ignored) for c, w in enumerate(weights)), target))


@dataclass(frozen=True, repr=False)
class FunctionLoss(Loss):
    """A user's function of (output, target), used as a loss or a metric."""

    function: Callable[[Tensor, Tensor], Tensor]

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Also accept targets narrower than the output: one number for each sample or pixel, or fewer channels."""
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

BUILT_IN_LOSSES = (MSE, MAE, Huber, BinaryCrossEntropy, CrossEntropy)

_NAMED: dict[str, Loss] = {
    "mse": MSE(),
    "mae": MAE(),
    "huber": Huber(),
    "cross_entropy": CrossEntropy(),
    "binary_cross_entropy": BinaryCrossEntropy(),
}


def get_loss(loss: LossLike) -> Loss:
    """Return the `Loss` for a name, a function or a `Loss`."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, type):
        raise TypeError(f"loss must be an instance, not the class itself: write {loss.__name__}()")
    return FunctionLoss(loss) if callable(loss) else check_choice(loss, _NAMED, "loss")
