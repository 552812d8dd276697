"""Normalisation layers."""

from dataclasses import KW_ONLY

from tinynet._util.checks import check_int, check_positive
from tinynet.initializers import Constant
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate, check_activation
from tinynet.layers.base import Layer
from tinynet.layers.builtin import Weights, built_in, layer_fields
from tinynet.layers.tracing import Input, any_sample
from tinynet.ops.modes import check_momentum
from tinynet.ops.normalization import (
    batch_norm,
    batch_norm_inference,
    group_norm,
    l2_norm,
    layer_norm,
    local_response_norm,
)
from tinynet.ops.reductions import Axes, resolve_axes


class Affine(Layer):
    """A layer that multiplies by a learned `weight` and adds a learned `bias`."""

    weight = Weights()
    bias = Weights()

    def _add_affine(self, shape: Shape, scale: float = 1.0, shift: float = 0.0) -> None:
        self.add_parameter("weight", shape, Constant(scale))
        self.add_parameter("bias", shape, Constant(shift))

    def _weight_and_bias(self) -> tuple[Tensor, Tensor]:
        return self.variables["weight"], self.variables["bias"]


@layer_fields
class _Norm(Affine):
    """A normalisation with a learned weight and bias, and an activation."""

    _: KW_ONLY
    eps: float = 1e-5
    activation: ActivationLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.eps, "eps")
        self.activation = check_activation(self.activation)


@built_in
class BatchNorm(_Norm):
    """Batch normalisation (Ioffe and Szegedy, 2015), for each channel over the batch and the spatial axes.

        y = activation((x − mean) / sqrt(variance + eps)·weight + bias)

    Training uses the batch's mean and variance, and updates the running statistics: running += momentum·(batch −
    running). Inference, and a layer that is not `trainable`, use the running statistics.

    Shapes, without the batch axis:
        input and output (channels,), or channels and up to three spatial axes;
        `weight`, `bias`, `running_mean` and `running_var` (channels,)

    `weight` and `running_var` start at 1, and `bias` and `running_mean` at 0.

    Args:
        momentum: The weight of a new, full batch in the running statistics, from 0 to 1. A short batch counts in
            proportion to its size.
        eps: Added to the variance, to avoid dividing by zero.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    _: KW_ONLY
    momentum: float = 0.1

    running_mean = Weights()
    running_var = Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_momentum(self.momentum)

    def build(self, shape: Shape) -> None:
        if not 1 <= len(shape) <= 4:
            raise ValueError("expected samples of rank 1 to 4, with channels first")
        self._add_affine(shape[:1])
        self.add_state("running_mean", shape[0], "zeros")
        self.add_state("running_var", shape[0], "ones")

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias()
        mean, variance = self.variables["running_mean"], self.variables["running_var"]
        if self.trainable:
            y = batch_norm(x, weight, bias, mean, variance, eps=self.eps, momentum=self.momentum)
        else:
            y = batch_norm_inference(x, weight, bias, mean, variance, eps=self.eps)
        return activate(y, self.activation)


@built_in
class GroupNorm(_Norm):
    """Group normalisation (Wu and He, 2018), within each sample over each group of consecutive channels.

        y = activation((x − mean) / sqrt(variance + eps)·weight + bias)

    The output has the shape of the input. `weight` and `bias` have shape (channels,). `weight` starts at 1 and `bias`
    at 0.

    Args:
        groups: The number of groups, which must divide the channels.
        eps: Added to the variance, to avoid dividing by zero.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    groups: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(self.groups, "groups")

    def build(self, shape: Shape) -> None:
        self._add_affine(shape[:1])

    def forward(self, x: Tensor) -> Tensor:
        return activate(group_norm(x, *self._weight_and_bias(), groups=self.groups, eps=self.eps), self.activation)


@built_in
class LayerNorm(_Norm):
    """Layer normalisation (Ba et al., 2016), within each sample over `axis`.

        y = activation((x − mean) / sqrt(variance + eps)·weight + bias)

    The output has the shape of the input. `weight` and `bias` have the sizes of the normalised axes. `weight` starts at
    1 and `bias` at 0.

    Args:
        axis: The axis or axes of a sample to normalise over. Axis 0 is the channels, and None is the whole sample.
        eps: Added to the variance, to avoid dividing by zero.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    axis: Axes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        resolve_axes(any_sample(), self.axis)

    def build(self, shape: Shape) -> None:
        self._add_affine(tuple(shape[axis] for axis in resolve_axes(Input(shape), self.axis)))

    def forward(self, x: Tensor) -> Tensor:
        return activate(layer_norm(x, *self._weight_and_bias(), axis=self.axis, eps=self.eps), self.activation)


@built_in
class L2Norm(Layer):
    """Scaling to unit Euclidean length: y = x / max(sqrt(Σ x²), eps), with the sum over `axis`.

    The output has the shape of the input.

    Args:
        axis: The axis or axes of a sample to normalise over. Axis 0 is the channels, and None is the whole sample.
        eps: The smallest divisor.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    axis: Axes = 0
    _: KW_ONLY
    eps: float = 1e-12

    def __post_init__(self) -> None:
        super().__post_init__()
        self.forward(any_sample())

    def forward(self, x: Tensor) -> Tensor:
        return l2_norm(x, **self.settings())


@built_in
class LocalResponseNorm(Layer):
    """Local response normalisation across channels (Krizhevsky et al., 2012).

        y[c] = x[c] / (k + alpha·Σ x[j]² / size)^beta    for j from c − size // 2 to c + (size − 1) // 2

    Channels outside the input count as zero. The output has the shape of the input.

    Args:
        size: The number of neighbouring channels in the sum.
        alpha: The factor on the mean of the squares.
        beta: The exponent.
        k: The positive offset.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    size: int
    _: KW_ONLY
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.forward(any_sample())

    def forward(self, x: Tensor) -> Tensor:
        return local_response_norm(x, **self.settings())
