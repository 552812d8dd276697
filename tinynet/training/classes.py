"""Reading outputs and targets as classes, for accuracy, IoU and the confusion matrix."""

import math
from typing import NamedTuple, Self

import numpy as np

from tinynet import ops
from tinynet.inference.input_checks import check_range, check_values, sample_chunks
from tinynet.ir.tensor import Array, Tensor
from tinynet.training.expectations import Expects
from tinynet.training.losses import CrossEntropy, Loss, by_class
from tinynet.training.probabilities import ending

UNLABELLED = 255  # the void label of segmentation masks; for a loss that has no `ignore_label`
_NEED = "accuracy and IoU need"


class Classes(NamedTuple):
    """An output and its target as class numbers below `number`. A negative label is left out."""

    predicted: Tensor
    labels: Tensor
    number: int


def _argmax(x: Tensor) -> Tensor:
    """The first channel that holds the largest value."""
    last = x.shape[0] - 1
    winners = ops.equal(x, ops.max(x, axis=0, keepdims=True))
    return last - ops.max(winners * by_class(range(last, -1, -1), x), axis=0, keepdims=True)


def _one_class_a_cell(targets: Array, output: Tensor) -> bool:
    """Whether targets of the output's shape look one-hot rather than multi-label."""
    if ops.sigmoid not in ending(output).activations:
        return all(((part == 1).sum(1) <= 1).all() for _, part in sample_chunks(targets))
    # After a sigmoid, a cell without any class is background, which only a multi-label reading can score.
    return all(((part > 0.5).sum(1) <= 1).all() and part.any(1).all() for _, part in sample_chunks(targets))


class Reading(NamedTuple):
    """How a run reads classes. It follows from the network, the loss's formula and the first targets, not from
    whether the loss is built in.
    """

    binary: bool  # each value is a decision of its own; otherwise the largest channel is the class
    threshold: float = 0.0  # of a binary output that is not a probability
    negative: float = 0.0  # the binary target of class 0; if it is below zero, that of class 1 is its opposite

    @classmethod
    def of(cls, expects: Expects, output: Tensor, targets: Array) -> Self:
        activations = ending(output).activations
        if output.shape[:1] not in ((), (1,)):
            if targets.shape[1:] != output.shape or expects is Expects.CLASS_LOGITS or activations == {ops.softmax}:
                return cls(False)
            binary = expects is Expects.BINARY_LOGITS or (expects is Expects.PROBABILITIES and activations)
            if not binary and _one_class_a_cell(targets, output):
                return cls(False)
        negative = min(0.0, *(float(part.min()) for _, part in sample_chunks(targets)))
        halfway = expects in (Expects.TARGETS, Expects.PROBABILITIES) and not negative
        return cls(True, 0.5 * halfway, negative)

    def check(self, targets: Array, output: Tensor, what: str) -> None:
        """Refuse targets that are not classes in this reading."""
        if targets.shape[1:] != output.shape:
            self._check_labels(targets, output, what)
        elif not self.binary:
            problem = (
                f"{_NEED} one class for each sample or pixel here, but this has several; for multi-label "
                'targets, use loss="binary_cross_entropy" without a softmax, or a metric function'
            )
            check_values(targets, what, lambda part: (part != 1) | ((part == 1).sum(1, keepdims=True) < 2), problem)
        else:
            problem = (
                f"{_NEED} targets of 0..1, or of -1 and 1, where each output value is one decision; for more "
                "classes give the network an output for each, and for ratings or amounts use a metric function"
            )
            if self.negative:
                check_values(targets, what, lambda part: np.isin(part, (self.negative, -self.negative)), problem)
            check_range(targets, what, -1 if self.negative else 0, 1, problem)

    def _check_labels(self, labels: Array, output: Tensor, what: str) -> None:
        if self.binary or math.prod(labels.shape[1:]) != math.prod(output.shape[1:]):
            raise ValueError(
                f"{_NEED} a label for each sample or pixel, or targets in the output's shape, {output.shape}, "
                f"but {what} has {labels.shape[1:]} for each sample"
            )
        classes = output.shape[0]
        problem = f"{_NEED} whole labels from 0 to {classes - 1}; negative ones and {UNLABELLED} are left out"
        check_values(labels, what, lambda part: ((part < classes) & (part % 1 == 0)) | (part == UNLABELLED), problem)

    def classes(self, loss: Loss, output: Tensor, target: Tensor) -> Classes:
        if self.binary:
            threshold = 0.5 if ending(output).activations else self.threshold
            return Classes(output > threshold, target > (0.0 if self.negative else 0.5), 2)
        predicted, classes = _argmax(output), output.shape[0]
        if target.shape == output.shape:
            labelled = ops.max(abs(target), axis=0, keepdims=True)
            return Classes(predicted, ops.where(labelled, _argmax(target), -1.0), classes)
        labels = ops.reshape(target, shape=predicted.shape)
        if isinstance(loss, CrossEntropy) and loss.ignore_label is not None:
            labels = ops.where(ops.equal(labels, loss.ignore_label), -1.0, labels)
        return Classes(predicted, ops.where(labels < classes, labels, -1.0), classes)
