"""Layers that normalise."""

from dataclasses import KW_ONLY

from tinynet._util.checks import check_int, check_positive
from tinynet.initializers import Constant
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate, check_activation
from tinynet.layers.base import Layer
from tinynet.layers.builtin import Weights, built_in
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


@built_in
class _Norm(Affine):
    """A normalisation with a learned weight and bias, and an activation."""

    _: KW_ONLY
    eps: float = 1e-5
    activation: ActivationLike = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self.eps, "eps")
        check_activation(self.activation)


@built_in
class BatchNorm(_Norm):
    """(x − mean)·weight / sqrt(variance + eps) + bias for each channel, on samples of rank 1, 2 or 3.

    Training uses the batch's statistics and moves the running ones towards them by `momentum`. Inference, and a layer
    that is not `trainable`, use the running ones.
    """

    _: KW_ONLY
    momentum: float = 0.1

    running_mean = Weights()
    running_var = Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_momentum(self.momentum)

    def build(self, shape: Shape) -> None:
        if not 1 <= len(shape) <= 3:
            raise ValueError("expected samples of rank 1, 2 or 3, with channels first")
        self._add_affine(shape[:1])
        self.add_state("running_mean", shape[0], "zeros")
        self.add_state("running_var", shape[0], "ones")

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, mean, variance = self.variables.values()
        if self.trainable:
            y = batch_norm(x, weight, bias, mean, variance, eps=self.eps, momentum=self.momentum)
        else:
            y = batch_norm_inference(x, weight, bias, mean, variance, eps=self.eps)
        return activate(y, self.activation)


@built_in
class GroupNorm(_Norm):
    """Mean 0 and variance 1 in each of `groups` runs of a sample's channels, then a weight and bias a channel."""

    groups: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(self.groups, "groups")

    def build(self, shape: Shape) -> None:
        self._add_affine(shape[:1])

    def forward(self, x: Tensor) -> Tensor:
        return activate(group_norm(x, *self.variables.values(), groups=self.groups, eps=self.eps), self.activation)


@built_in
class LayerNorm(_Norm):
    """Mean 0 and variance 1 over the channels or another `axis` (None for all), then a weight and bias along it."""

    axis: Axes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        resolve_axes(any_sample(), self.axis)

    def build(self, shape: Shape) -> None:
        self._add_affine(tuple(shape[axis] for axis in resolve_axes(Input(shape), self.axis)))

    def forward(self, x: Tensor) -> Tensor:
        return activate(layer_norm(x, *self.variables.values(), axis=self.axis, eps=self.eps), self.activation)


@built_in
class L2Norm(Layer):
    """x / max(its Euclidean length, eps), over the channels or another `axis` (None for all)."""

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
    """x / (k + alpha·the mean of x² over `size` neighbouring channels)^beta."""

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
