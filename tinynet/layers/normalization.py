"""Layers that normalise."""

from dataclasses import KW_ONLY

from tinynet import checks
from tinynet.graph.normalization import batch_norm, batch_norm_inference
from tinynet.graph.tensor import Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate
from tinynet.layers.base import Input, Layer, Weights, built_in


@built_in
class BatchNorm(Layer):
    """(x − mean)·weight / sqrt(variance + eps) + bias for each channel, on samples of rank 1, 2 or 3.

    Training uses the batch's statistics and moves the running ones towards them by `momentum`. Inference, and a layer
    that is not `trainable`, use the running ones.
    """

    _: KW_ONLY
    eps: float = 1e-5
    momentum: float = 0.1
    activation: ActivationLike = None

    weight = Weights()
    bias = Weights()
    running_mean = Weights()
    running_var = Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.positive(self.eps, "eps")
        if checks.real(self.momentum, "momentum", 0) > 1:
            raise ValueError(f"momentum is the weight of the new batch, from 0 to 1, not {self.momentum}")
        activate(Input((1, 1, 1)), self.activation)

    def build(self, shape: Shape) -> None:
        if not 1 <= len(shape) <= 3:
            raise ValueError("expected samples of rank 1, 2 or 3, with channels first")
        self.add_parameter("weight", shape[0], "ones")
        self.add_parameter("bias", shape[0], "zeros")
        self.add_state("running_mean", shape[0], "zeros")
        self.add_state("running_var", shape[0], "ones")

    def forward(self, x: Tensor) -> Tensor:
        weight, bias, mean, variance = self.variables.values()
        if self.trainable:
            y = batch_norm(x, weight, bias, mean, variance, eps=self.eps, momentum=self.momentum)
        else:
            y = batch_norm_inference(x, weight, bias, mean, variance, eps=self.eps)
        return activate(y, self.activation)
