"""Decoding outputs and targets as classes, for accuracy, IoU and the confusion matrix."""

import math
from typing import NamedTuple, Self

import numpy as np

from tinynet import ops
from tinynet.inference.input_checks import check_range, check_values, sample_chunks
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.training.expectations import OutputKind
from tinynet.training.losses.base import Loss, per_class_constant
from tinynet.training.losses.classification import ClassLoss
from tinynet.training.probabilities import output_semantics

UNLABELLED = 255  # The usual void label of segmentation masks. It serves losses that have no `ignore_label`.
_ERROR_PREFIX = "accuracy and IoU need"


class ClassLabels(NamedTuple):
    """An output and its target as class numbers below `class_count`. A negative label marks a value to leave out."""

    predicted: Tensor
    labels: Tensor
    class_count: int


def _argmax(x: Tensor) -> Tensor:
    """Return the index of the first channel that holds the largest value."""
    last = x.shape[0] - 1
    winners = ops.equal(x, ops.max(x, axis=0, keepdims=True))
    return last - ops.max(winners * per_class_constant(range(last, -1, -1), x), axis=0, keepdims=True)


def _looks_one_hot(targets: Array, output: Tensor) -> bool:
    """Return whether targets of the output's shape look one-hot rather than multi-label."""
    if ops.sigmoid not in output_semantics(output).activations:
        return all(((chunk == 1).sum(1) <= 1).all() for _, chunk in sample_chunks(targets))
    # After a sigmoid, a sample or pixel without any class is background, which only multi-label decoding can score.
    return all(((chunk > 0.5).sum(1) <= 1).all() and chunk.any(1).all() for _, chunk in sample_chunks(targets))


class ClassDecoder(NamedTuple):
    """How a run turns outputs and targets into classes.

    It follows from the model, the loss's formula and the first targets, so a built-in loss and the same formula written
    as a function score alike.
    """

    binary: bool  # Whether each value is a decision of its own. Otherwise the largest channel is the class.
    threshold: float = 0.0  # Above this, a binary output that is not a probability means class 1.
    negative: float = 0.0  # The binary target of class 0. If it is below zero, the target of class 1 is its opposite.

    @classmethod
    def of(cls, kind: OutputKind, output: Tensor, targets: Array) -> Self:
        """Choose the decoder for an output that the loss treats as `kind`."""
        activations = output_semantics(output).activations
        if output.shape[:1] not in ((), (1,)):
            if targets.shape[1:] != output.shape or kind is OutputKind.CLASS_LOGITS or activations == {ops.softmax}:
                return cls(binary=False)
            binary = kind is OutputKind.BINARY_LOGITS or (kind is OutputKind.PROBABILITIES and activations)
            if not binary and _looks_one_hot(targets, output):
                return cls(binary=False)
        negative = min(0.0, *(float(chunk.min()) for _, chunk in sample_chunks(targets)))
        # An output that estimates targets of 0 and 1 is cut halfway. Logits, margins and targets of ±1 are cut at 0.
        halfway = kind in (OutputKind.TARGETS, OutputKind.PROBABILITIES) and not negative
        return cls(binary=True, threshold=0.5 if halfway else 0.0, negative=negative)

    def check(self, targets: Array, output: Tensor, what: str) -> None:
        """Refuse targets that this decoder cannot read as classes."""
        if targets.shape[1:] != output.shape:
            self._check_labels(targets, output, what)
        elif not self.binary:
            problem = (
                f"{_ERROR_PREFIX} one class for each sample or pixel here, but this has several; for multi-label "
                'targets, use loss="binary_cross_entropy" without a softmax, or a metric function'
            )
            check_values(targets, what, lambda chunk: (chunk != 1) | ((chunk == 1).sum(1, keepdims=True) < 2), problem)
        else:
            problem = (
                f"{_ERROR_PREFIX} targets of 0..1, or of -1 and 1, where each output value is one decision; for more "
                "classes give the network an output for each, and for ratings or amounts use a metric function"
            )
            if self.negative:
                check_values(targets, what, lambda chunk: np.isin(chunk, (self.negative, -self.negative)), problem)
            check_range(targets, what, -1 if self.negative else 0, 1, problem)

    def _check_labels(self, labels: Array, output: Tensor, what: str) -> None:
        if self.binary or math.prod(labels.shape[1:]) != math.prod(output.shape[1:]):
            raise ValueError(
                f"{_ERROR_PREFIX} a label for each sample or pixel, or targets in the output's shape, {output.shape}, "
                f"but {what} has {labels.shape[1:]} for each sample"
            )
        classes = output.shape[0]
        problem = f"{_ERROR_PREFIX} whole labels from 0 to {classes - 1}; negative ones and {UNLABELLED} are left out"
        check_values(
            labels, what, lambda chunk: ((chunk < classes) & (chunk % 1 == 0)) | (chunk == UNLABELLED), problem
        )

    def classes(self, loss: Loss, output: Tensor, target: Tensor) -> ClassLabels:
        """Return the predicted and the true classes as ops. Those that all parts of the loss ignore are left out."""
        if self.binary:
            threshold = 0.5 if output_semantics(output).activations else self.threshold
            labels = _without_ignored(target > (0.0 if self.negative else 0.5), target, loss, output.shape)
            return ClassLabels(output > threshold, labels, 2)
        predicted, classes = _argmax(output), output.shape[0]
        if target.shape == output.shape:
            labelled = ops.max(abs(target), axis=0, keepdims=True)
            return ClassLabels(predicted, ops.where(labelled, _argmax(target), -1.0), classes)
        labels = ops.reshape(target, shape=predicted.shape)
        labels = _without_ignored(labels, labels, loss, output.shape)
        return ClassLabels(predicted, ops.where(labels < classes, labels, -1.0), classes)


def _without_ignored(labels: Tensor, target: Tensor, loss: Loss, shape: Shape) -> Tensor:
    """Return the labels with −1 where the target is the loss's `ignore_label`. `shape` is the output's."""
    ignored = {part.ignore_label for _, part in loss._parts(shape) if isinstance(part, ClassLoss)}
    if len(ignored) != 1 or (label := ignored.pop()) is None:
        return labels
    return ops.where(ops.equal(target, label), -1.0, labels)
