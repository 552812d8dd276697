"""Losses: what targets each accepts, and its formula in ops."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinynet import checks, ops
from tinynet.graph.tensor import Array, Op, Tensor
from tinynet.samples import as_array, as_samples, check_finite, check_range, check_values


def final_node(output: Tensor) -> Tensor:
    """The op that gives a network's output its values, looking past reshapes."""
    while output.op is ops.reshape:
        output = output.inputs[0]
    return output


def _logits(output: Tensor, own: Op[...], crossed: Op[...], advice: str) -> Tensor:
    final = final_node(output)
    if final.op is crossed:
        raise ValueError(f"the network ends in {crossed.name}, which does not go with this loss; {advice}")
    return ops.reshape(final.inputs[0], shape=output.shape) if final.op is own else output


class Loss(ABC):
    """`output` is the network's output with modes resolved and layer marks gone, so its last op can be read."""

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Check the user's targets, and return them with a row for each sample."""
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

    @abstractmethod
    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        """The values whose mean is the loss."""

    def weights(self, output: Tensor, target: Tensor) -> Tensor | None:
        """How much each term counts in the mean, if not all alike."""
        return None


@dataclass(frozen=True)
class MSE(Loss):
    """The mean of squared errors."""

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target) ** 2


@dataclass(frozen=True)
class MAE(Loss):
    """The mean of absolute errors."""

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return abs(output - target)


@dataclass(frozen=True)
class BinaryCrossEntropy(Loss):
    """Cross-entropy for each output on its own, on logits or on the input of a final sigmoid. Targets are 0..1."""

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        array = as_samples(y, output.shape, what)
        check_range(array, what, 0, 1, "binary cross-entropy needs targets in 0..1; scale them, e.g. divide by 255")
        return array

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        logits = _logits(output, ops.sigmoid, ops.softmax, 'use loss="cross_entropy", or end in sigmoid')
        return ops.softplus(logits) - logits * target


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Cross-entropy over the channel axis, on logits or on the input of a final softmax.

    Targets are integer labels, one for each sample or pixel, or probabilities in the output's shape. Labels equal to
    `ignore_label` are left out.
    """

    ignore_label: int | None = None

    def __post_init__(self) -> None:
        if self.ignore_label is not None:
            checks.whole(self.ignore_label, "ignore_label", -(2**24))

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
            return ((part >= 0) & (part < classes) & (part == np.floor(part))) | (part == self.ignore_label)  # type: ignore[no-any-return]

        check_values(array, what, good, f"labels must be whole numbers from 0 to {classes - 1}")
        return as_samples(array, labels, what)

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        logits = _logits(output, ops.softmax, ops.sigmoid, 'use loss="binary_cross_entropy", or end in softmax')
        final = final_node(output)
        if final.op is ops.softmax and (final.attrs["axis"] % len(final.shape) or final.shape[0] != output.shape[0]):
            raise ValueError("cross-entropy works on the channel axis, but the final softmax is over another")
        if target.shape != output.shape:
            target = ops.equal(target, ops.per_channel(ops.constant(np.arange(output.shape[0])), output))
        return -ops.sum(target * ops.log_softmax(logits), axis=0, keepdims=True)

    def weights(self, output: Tensor, target: Tensor) -> Tensor | None:
        if self.ignore_label is None or target.shape == output.shape:
            return None
        return 1 - ops.equal(target, self.ignore_label)


_NAMED: dict[str, Loss] = {
    "mse": MSE(),
    "mae": MAE(),
    "cross_entropy": CrossEntropy(),
    "binary_cross_entropy": BinaryCrossEntropy(),
}


def get_loss(loss: str | Loss) -> Loss:
    return loss if isinstance(loss, Loss) else checks.choice(loss, _NAMED, "loss")


def mean_loss(loss: Loss, output: Tensor, target: Tensor) -> Tensor:
    """The loss of a batch."""
    terms, weights = loss.terms(output, target), loss.weights(output, target)
    if weights is None:
        return ops.mean(terms, batch=True)
    total = ops.sum(weights, batch=True)
    return ops.sum(terms * weights, batch=True) / ops.where(total, total, 1.0)
