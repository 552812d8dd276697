"""The base class of losses, weighted sums of losses, and functions as losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tinynet import ops
from tinynet._util.checks import check_positive
from tinynet.inference.input_checks import as_array, as_samples, check_finite, check_range
from tinynet.ir.tensor import Array, Shape, Spec, Tensor
from tinynet.layers.tracing import as_tensors
from tinynet.ops.pointwise import broadcast_like
from tinynet.training import probabilities

# A target this many widths outside the last activation's range is taken for a mistake, such as pixels of 0..255.
_RANGE_TOLERANCE = 2
_ACTIVATION_RANGES = {ops.sigmoid: (0, 1), ops.softmax: (0, 1), ops.tanh: (-1, 1)}


class LossCall(NamedTuple):
    """One call of a loss on tensors."""

    loss: "Loss"
    output: Tensor
    target: Tensor


_loss_calls: ContextVar[list[LossCall] | None] = ContextVar("loss_calls", default=None)


@contextmanager
def collected_loss_calls() -> Iterator[list[LossCall]]:
    """Collect the calls of losses that a traced function makes, so that their targets can be checked."""
    calls: list[LossCall] = []
    token = _loss_calls.set(calls)
    try:
        yield calls
    finally:
        _loss_calls.reset(token)


def per_class_constant(values: Iterable[float], like: Tensor) -> Tensor:
    """Return a constant with one value for each channel, shaped to broadcast against `like`."""
    return ops.constant(np.reshape(list(values), (-1, *[1] * (len(like.shape) - 1))))


def channel_sum(x: Tensor) -> Tensor:
    """Return the sum over the channels, as one channel."""
    return ops.sum(x, axis=0, keepdims=True)


def safe_ratio(part: Tensor, total: Tensor) -> Tensor:
    """Return part / total, or the part itself where the total is zero."""
    return part / ops.where(total, total, 1.0)


def as_batched(terms: Tensor) -> Tensor:
    """Return the terms with a value for each sample, repeating them if they were reduced over the batch."""
    return broadcast_like(terms, Spec(terms.shape, True))


def _with_channel_axis(x: Tensor, shapes: Sequence[Shape], what: str) -> Tensor:
    """Return `x` in the first of `shapes` that it has, or has but for a channel axis of size 1."""
    for shape in shapes:
        if shape in (x.shape, (1, *x.shape)) or x.shape == (1, *shape):
            return x if x.shape == shape else ops.reshape(x, shape=shape)
    raise ValueError(f"{what} must have {' or '.join(map(str, dict.fromkeys(shapes)))} for each sample, not {x.shape}")


class Loss(ABC):
    """The base class of losses.

    Subclass it and define `terms`. If the targets do not have the output's shape, also define `targets`.

    The loss is Σ weights · terms / Σ weights, over the samples of the data and the elements of each. The methods see
    one sample: `output` and `target` have no batch axis. `output` is the model's graph, so a loss can inspect its last
    ops.

    Losses add and scale, as in `CrossEntropy() + 0.5 * Dice()`, and a `Step` or a loss function may call one.
    """

    classifies: ClassVar[bool] = False  # If set, `evaluate` always reports accuracy and a confusion matrix.
    _per_pixel: ClassVar[bool] = True  # Whether a built-in loss scores each pixel without regard to the others.
    _checks_as_metric: ClassVar[bool] = False  # Whether it checks the targets as a metric too, as those for classes do.
    _name_suffix: ClassVar[str] = ""  # Ends its name as a metric, if the plain name is that of a score.

    __array_ufunc__ = None  # This makes a NumPy number leave `number * loss` to `__rmul__`.

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        """Check the user's targets, including that they are finite, and return an array with a row for each sample.

        `what` names the targets in errors.
        """
        array = as_samples(y, self._target_shape(output.shape), what)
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

    def _numbered(self, class_names: Callable[[], Sequence[str] | None]) -> Self:
        """Return this loss with numbers in place of any names of classes in its settings."""
        return self

    @abstractmethod
    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the values whose mean is the loss."""

    def weights(self, target: Tensor, shape: Shape) -> Tensor | None:
        """Return each term's weight in the mean, or None if all count alike. `shape` is the output's."""
        return None

    def __call__(self, output: Tensor, target: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        """Return a number for each sample, whose mean over the batch is the batch's loss.

        Args:
            output: A model's output.
            target: The targets, as `fit` would take them.
            sample_weight: A weight for each sample, pixel or target value.
        """
        as_tensors([output, target], "the arguments of a loss")
        if (calls := _loss_calls.get()) is not None and sample_weight is None:  # Weights of 0 excuse any target.
            calls.append(LossCall(self, output, target))
        if not is_users(self):
            target = _with_channel_axis(target, self._target_shapes(output.shape), f"the targets of {self!r}")
        if sample_weight is not None:
            shapes = (), (1, *output.shape[1:]), target.shape
            sample_weight = _with_channel_axis(sample_weight, shapes, "sample_weight")
        total = ops.constant(0.0)
        for factor, part in self._parts(output.shape):
            terms = part._weighted_terms(output, target, sample_weight)
            part._check_weights(sample_weight, terms, output.shape)
            if (weights := part._term_weights(target, output.shape, sample_weight)) is not None:
                terms = safe_ratio(terms * weights, ops.mean(as_batched(weights), batch=True))
            total += factor * ops.mean(terms)
        return total

    def __add__(self, other: "Loss | Callable[[Tensor, Tensor], Tensor]") -> "Loss":
        if not callable(other):
            raise TypeError(f"a loss adds to another loss, such as tn.MSE(), or to a function, not to {other!r}")
        return LossSum((*self._addends(), *as_loss(other)._addends()))

    def __radd__(self, other: Callable[[Tensor, Tensor], Tensor] | int) -> "Loss":
        return self if other == 0 else self + other  # type: ignore[operator]  # `sum` starts from 0.

    def __mul__(self, factor: float) -> "Loss":
        factor = check_positive(factor, "the factor of a loss")
        return LossSum(tuple((factor * own, loss) for own, loss in self._addends()))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "Loss":
        return self * (1 / check_positive(divisor, "the divisor of a loss"))

    # The rest serves tinynet's own losses and its training code. The underscores keep it clear of subclasses' names.

    def _addends(self) -> tuple[tuple[float, "Loss"], ...]:
        """Return the single losses that this is the sum of, each with its factor."""
        return ((1.0, self),)

    def _users_parts(self) -> list["Loss"]:
        """Return those of the `_addends` that are the user's code."""
        return [self] if is_users(self) else []

    def _parts(self, shape: Shape) -> Sequence[tuple[float, "Loss"]]:
        """Return the `_addends` as they apply to an output of this shape."""
        return self._addends()

    def _beside(self, others: Sequence["Loss"], shape: Shape) -> Self:
        """Return this loss with the settings that it takes from the others in a sum, which share its targets."""
        return self

    def _target_shape(self, shape: Shape) -> Shape:
        """Return the usual shape of one target, for an output of this shape."""
        return shape

    def _target_shapes(self, shape: Shape) -> Sequence[Shape]:
        """Return each shape that one target may have."""
        return [self._target_shape(shape)]

    def _weighted_terms(self, output: Tensor, target: Tensor, sample_weights: Tensor | None) -> Tensor:
        """Return the terms. A loss whose terms each span many pixels applies the pixels' weights here."""
        return self.terms(output, target)

    def _aligned(self, sample_weights: Tensor, shape: Shape) -> Tensor:
        """Return weights of pixels or of target values as weights of terms."""
        return sample_weights

    def _term_weights(self, target: Tensor, shape: Shape, sample_weights: Tensor | None) -> Tensor | None:
        """Return the loss's own weights times the sample weights, or None without either."""
        own = self.weights(target, shape)
        if sample_weights is None:
            return own
        aligned = self._aligned(sample_weights, shape) if sample_weights.shape else sample_weights
        return aligned if own is None else own * aligned

    def _takes_weights(self, sample_weights: Tensor, terms: Tensor, shape: Shape) -> bool:
        """Return whether these give a weight to each sample, to each pixel of the terms, or to each term."""
        given = self._aligned(sample_weights, shape).shape if sample_weights.shape else ()
        return terms.batched and given in ((), (1, *terms.shape[1:]), terms.shape)

    def _check_weights(self, sample_weights: Tensor | None, terms: Tensor, shape: Shape) -> None:
        if sample_weights is not None and not self._takes_weights(sample_weights, terms, shape):
            given = sample_weights.shape
            raise ValueError(f"sample_weight of {given} a sample does not fit {self!r}, whose terms are {terms!r}")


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


@dataclass(frozen=True, repr=False)
class LossSum(Loss):
    """A weighted sum of losses on the same targets. Each part is a mean of its own, with its own weights."""

    addends: tuple[tuple[float, Loss], ...]

    @property
    def classifies(self) -> bool:  # type: ignore[override]
        return any(loss.classifies for _, loss in self.addends)

    def targets(self, y: Any, output: Tensor, what: str) -> Array:
        arrays = [loss.targets(y, output, what) for _, loss in self._parts(output.shape)]
        if len({array.shape for array in arrays}) > 1:
            shapes = " and ".join(str(array.shape[1:]) for array in arrays)
            raise ValueError(f"the parts of {self!r} must read {what} alike, but take its samples for {shapes}")
        return arrays[0]

    def adapted(self, targets: Array, shape: Shape) -> Self:
        return type(self)(tuple((factor, loss.adapted(targets, shape)) for factor, loss in self._parts(shape)))

    def _numbered(self, class_names: Callable[[], Sequence[str] | None]) -> Self:
        return type(self)(tuple((factor, loss._numbered(class_names)) for factor, loss in self.addends))

    def terms(self, output: Tensor, target: Tensor) -> Tensor:
        return self(output, target)

    def _addends(self) -> tuple[tuple[float, Loss], ...]:
        return self.addends

    def _users_parts(self) -> list[Loss]:
        return [loss for _, loss in self.addends if is_users(loss)]

    def _parts(self, shape: Shape) -> Sequence[tuple[float, Loss]]:
        losses = [loss for _, loss in self.addends]
        return [(factor, loss._beside(losses, shape)) for factor, loss in self.addends]

    def _target_shape(self, shape: Shape) -> Shape:
        return self._target_shapes(shape)[-1]

    def _target_shapes(self, shape: Shape) -> Sequence[Shape]:
        first, *rest = [loss._target_shapes(shape) for _, loss in self._parts(shape) if not is_users(loss)] or [[shape]]
        if shared := [candidate for candidate in first if all(candidate in shapes for shapes in rest)]:
            return shared
        raise ValueError(f"the parts of {self!r} take targets of different shapes, so they cannot be added")

    def __repr__(self) -> str:
        return " + ".join(repr(loss) if factor == 1 else f"{factor} * {loss!r}" for factor, loss in self.addends)


def is_users(loss: Loss) -> bool:
    """Return whether a single loss is the user's code, whose formula may read any Python value."""
    return type(loss) is FunctionLoss or not type(loss).__module__.startswith("tinynet.")


def as_loss(loss: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    """Return the `Loss` for a function or a `Loss`."""
    if isinstance(loss, type):
        raise TypeError(f"a loss or metric must be an instance, not the class itself: write {loss.__name__}()")
    return loss if isinstance(loss, Loss) else FunctionLoss(loss)
