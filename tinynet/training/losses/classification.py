"""The cross-entropies, and what all losses for classes share."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeGuard

import numpy as np

from tinynet import ops
from tinynet._util.arrays import is_series, real_array
from tinynet._util.checks import check_choice, check_float, check_int
from tinynet.inference.input_checks import are_indices, as_array, as_samples, check_range, check_values, sample_chunks
from tinynet.ir.tensor import Array, Op, Shape, Tensor
from tinynet.ops.cross_entropy import one_hot_cross_entropy
from tinynet.serialization.paths import listed
from tinynet.training import probabilities
from tinynet.training.losses.base import Loss, channel_sum, per_class_constant, safe_ratio
from tinynet.training.settings import optional_setting

_EXACT_INTEGERS = 2**24  # Labels pass through float32, which holds whole numbers exactly up to this.

ClassWeight: TypeAlias = str | Iterable[float] | Mapping[int, float] | Mapping[str, float] | None


def _has_names(weights: object) -> TypeGuard[Mapping[str, float]]:
    """Return whether class weights go by the names of the classes."""
    return isinstance(weights, Mapping) and bool(weights) and all(isinstance(label, str) for label in weights)


def _series_as_dict(series: Any) -> dict[Any, float]:
    """Return a pandas Series of class weights by its index, since `value_counts` orders it by frequency."""
    classes, weights = series.index.tolist(), real_array(series, "class_weight").tolist()
    if series.index.is_unique and all(isinstance(label, str) for label in classes):
        return dict(zip(classes, weights, strict=True))
    if not all(isinstance(label, int | float) and label % 1 == 0 for label in classes) or not series.index.is_unique:
        raise ValueError(
            f"the index of class_weight must hold each class's number or name once, but is {classes}; "
            "give the weights in the order of the classes, as in weights[classes].to_numpy()"
        )
    return dict(zip(map(int, classes), weights, strict=True))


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


@dataclass(frozen=True, kw_only=True)
class ClassLoss(Loss):
    """What the losses for classes share: class weights, and a label to leave out."""

    class_weight: ClassWeight = None
    ignore_label: int | None = None

    classifies = True

    def __post_init__(self) -> None:
        if self.ignore_label is not None:
            label = check_int(self.ignore_label, "ignore_label", -_EXACT_INTEGERS)
            check_float(label, "ignore_label", below=_EXACT_INTEGERS)
        given = self.class_weight
        if is_series(given):
            given = _series_as_dict(given)
        elif hasattr(given, "__array__") and not isinstance(given, str):
            given = real_array(given, "class_weight").tolist()
        if isinstance(given, str):
            check_choice(given, {"balanced": None}, "class_weight")
        elif isinstance(given, Mapping):
            labels = given if _has_names(given) else [check_int(label, "a class", 0) for label in given]
            items = {k: check_float(v, "a class weight", 0) for k, v in zip(labels, given.values(), strict=True)}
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

    def _numbered(self, class_names: Callable[[], Sequence[str] | None]) -> Self:
        if not _has_names(self.class_weight) or (names := class_names()) is None:
            return self
        if unknown := [name for name in self.class_weight if name not in names]:
            raise ValueError(f"class_weight names {unknown}, but the classes are {listed(names)}")
        return dataclasses.replace(self, class_weight={names.index(k): v for k, v in self.class_weight.items()})

    def _beside(self, others: Sequence[Loss], shape: Shape) -> Self:
        """Take another part's `ignore_label` if that is no class, since such a target can mean nothing else."""
        labels = [loss.ignore_label for loss in others if isinstance(loss, ClassLoss) and loss.ignore_label is not None]
        void = [label for label in labels if not 0 <= label < max((2, *shape[:1]))]
        return dataclasses.replace(self, ignore_label=void[0]) if void and self.ignore_label is None else self

    def _class_weights(self, classes: int) -> list[float] | None:
        """Return a weight for each of this many classes, or None if there are no class weights."""
        given: Any = self.class_weight
        if given is None:
            return None
        if isinstance(given, str):
            raise ValueError(
                'class_weight="balanced" needs all targets as an array; for a stream or a Step, give the weights'
            )
        if _has_names(given):
            raise ValueError(
                f"class_weight goes by names, as in {given}, which needs labels that are text or net.classes; "
                "otherwise, and in a Step or a loss function, give the classes' numbers"
            )
        weights = dict.fromkeys(range(classes), 1.0) | given if isinstance(given, dict) else dict(enumerate(given))
        if len(weights) != classes:
            raise ValueError(f"there are {classes} classes, numbered from 0, but class_weight is {given}")
        return list(weights.values())


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy(ClassLoss):
    """Cross-entropy of each output value on its own, also named "binary_cross_entropy".

        loss = mean(−t · log p − (1 − t) · log(1 − p))

    The targets t lie in 0..1 and have the output's shape, (N, *shape). If the model ends in a sigmoid, or in a formula
    of sigmoids, p is its output. Otherwise the output is logits and p = sigmoid(output).

    Args:
        class_weight: Weights for the classes 0 and 1, in any form that `CrossEntropy` takes. They multiply the two
            terms, and the sum is divided by the total weight.
        ignore_label: A target value that is left out.
    """

    ignore_label: int | None = optional_setting(None)

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        array = as_samples(y, output.shape, what)
        problem = "binary cross-entropy needs targets in 0..1; scale them, e.g. divide by 255"
        if (ignored := self.ignore_label) is None:
            check_range(array, what, 0, 1, problem)
        else:
            check_values(array, what, lambda chunk: ((chunk >= 0) & (chunk <= 1)) | (chunk == ignored), problem)
        return array

    def _counts(self, targets: Array, shape: Shape) -> Array:
        counted = targets if self.ignore_label is None else targets[targets != self.ignore_label]
        ones = counted.sum(dtype=np.float64)
        return np.array([counted.size - ones, ones])

    def _logits(self, output: Tensor) -> Tensor | None:
        """Return the logits, or None if the output is a formula of probabilities that has none."""
        logits: Tensor | None = output
        if _final_activations(output, ops.softmax, 'use loss="cross_entropy", or end in sigmoid'):
            logits = probabilities.sigmoid_logits(output)
        if logits is None or logits is output:
            return logits
        if ops.sigmoid in probabilities.output_semantics(logits).activations:
            raise ValueError("the network ends in a sigmoid of probabilities, which is never below 0.5; leave one out")
        return logits

    def _probabilities(self, output: Tensor) -> Tensor:
        return ops.sigmoid(output) if self._logits(output) is output else output

    def _shares(self, target: Tensor, shape: Shape) -> Tensor:
        """Return the probability of class 1 in each target, with 0 for those that are ignored."""
        return target if self.ignore_label is None else ops.where(ops.equal(target, self.ignore_label), 0.0, target)

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        target = self._shares(target, output.shape)
        if (weights := self._class_weights(2)) is not None:
            # Each class's part of a soft target gets that class's weight. `weights` supplies the total again.
            zero, one = weights
            target = safe_ratio(one * target, zero * (1 - target) + one * target)
        if (logits := self._logits(output)) is None:
            log_one, log_zero = probabilities.log_of(output), probabilities.log_of(probabilities.complement(output))
            return -(target * log_one + (1 - target) * log_zero)
        return ops.softplus(logits) - logits * target

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        weights = self._class_weights(2)
        by_class = None if weights is None else weights[0] * (1 - target) + weights[1] * target
        if self.ignore_label is None:
            return by_class
        return ops.where(ops.equal(target, self.ignore_label), 0.0, 1.0 if by_class is None else by_class)


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(ClassLoss):
    """Cross-entropy over the channel axis, also named "cross_entropy".

        loss = mean(−Σ_c t[c] · log p[c])

    The output has shape (N, classes, *spatial). If the model ends in a softmax, or in a formula of softmaxes, p is its
    output. Otherwise the output is logits and p = softmax(output). Targets are integer labels of shape (N, *spatial),
    for which t is one-hot, or probabilities in the output's shape. Probabilities that are all zero are left out.

    Args:
        class_weight: A weight for each class, a dict of those that are not 1, or "balanced", which gives each class the
            same total. They multiply t, and the sum is divided by the total weight.
        ignore_label: A label whose samples or pixels are left out.
        label_smoothing: The share of each target that is spread evenly over all classes, from 0 to below 1.
    """

    label_smoothing: float = optional_setting(0.0)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.label_smoothing, "label_smoothing", 0, 1)

    def _target_shape(self, shape: Shape) -> Shape:
        return (1, *shape[1:])

    def _target_shapes(self, shape: Shape) -> Sequence[Shape]:
        if shape[:1] in ((), (1,)):
            raise ValueError('cross-entropy needs an output for each class; for one, use loss="binary_cross_entropy"')
        return shape, (1, *shape[1:])

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Return probabilities in the output's shape, or labels as (N, 1, *spatial)."""
        array, labels = as_array(y, what), self._target_shapes(output.shape)[1]
        classes = output.shape[0]
        if array.shape[1:] == output.shape:
            check_range(array, what, 0, 1, "targets of the output's shape are probabilities, in 0..1")
            return array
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

    def _logits(self, output: Tensor) -> Tensor | None:
        """Return the logits, or None if the output is a formula of probabilities that has none."""
        advice = 'use loss="binary_cross_entropy" (for Focal or Dice, multi_label=True), or end in softmax'
        if ops.softmax not in _final_activations(output, ops.sigmoid, advice):
            return output
        if not probabilities.classes_are_channels(output):
            raise ValueError(
                f"cross-entropy works on the channel axis, but the {output.shape[0]} channels of the output are "
                "not the classes of the network's softmax; put the softmax last, over the channel axis"
            )
        return probabilities.softmax_logits(output)

    def _probabilities(self, output: Tensor) -> Tensor:
        return ops.softmax(output) if self._logits(output) is output else output

    def _shares(self, target: Tensor, shape: Shape) -> Tensor:
        """Return each class's probability in a target, which for labels is one-hot."""
        return target if target.shape == shape else ops.equal(target, per_class_constant(range(shape[0]), target))

    def _terms_by_class(self, output: Tensor, target: Tensor) -> Tensor:
        """Return t[c] · log p[c], with t smoothed and weighted by class. `weights` supplies the total weight again."""
        classes, logits = output.shape[0], self._logits(output)
        smoothed = shares = self._shares(target, output.shape)
        if self.label_smoothing:
            smoothed = shares * (1 - self.label_smoothing) + self.label_smoothing / classes
        if (weights := self._class_weights(classes)) is not None:
            by_class = per_class_constant(weights, shares)
            smoothed = safe_ratio(smoothed * by_class, channel_sum(shares * by_class))
        return smoothed * (probabilities.log_of(output) if logits is None else ops.log_softmax(logits))

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        if target.shape != output.shape and not self.label_smoothing and (logits := self._logits(output)) is not None:
            return one_hot_cross_entropy(logits, self._shares(target, output.shape))
        return -channel_sum(self._terms_by_class(output, target))

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        weights = self._class_weights(shape[0])
        ignored = None if target.shape == shape else self.ignore_label
        if weights is None and target.shape == shape:
            return ops.max(target, axis=0, keepdims=True) > 0  # A target of zeros is unlabelled.
        if weights is None:
            return None if ignored is None else 1 - ops.equal(target, ignored)
        counted = [0.0 if label == ignored else weight for label, weight in enumerate(weights)]
        return channel_sum(self._shares(target, shape) * per_class_constant(counted, target))
