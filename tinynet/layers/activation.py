"""Activations, as a layer or as the `activation=` of another."""

from collections.abc import Callable
from typing import Any, TypeAlias

from tinynet import checks
from tinynet.graph import activations, pointwise
from tinynet.graph.tensor import Tensor
from tinynet.layers.base import BUILT_IN, Input, Layer

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": activations.relu,
    "leaky_relu": activations.leaky_relu,
    "clip": activations.clip,
    "relu6": lambda x: activations.clip(x, low=0.0, high=6.0),
    "sigmoid": pointwise.sigmoid,
    "tanh": pointwise.tanh,
    "mish": activations.mish,
    "hard_swish": activations.hard_swish,
    "softmax": activations.softmax,
}


class Activation(Layer):
    """A named function with its parameters: `Activation("leaky_relu", slope=0.2)`."""

    def __init__(self, function: str, *, name: str | None = None, **parameters: float) -> None:
        super().__init__(name=name)
        self.function, self.parameters = function, parameters
        checks.choice(function, FUNCTIONS, "activation")
        try:
            self.forward(Input((1, 1, 1)))
        except TypeError as error:
            raise TypeError(f"activation {function!r} cannot take {parameters}: {error}") from None

    def forward(self, x: Tensor) -> Tensor:
        return FUNCTIONS[self.function](x, **self.parameters)

    @property
    def kind(self) -> str:
        return self.function

    def settings(self) -> dict[str, Any]:
        return {"function": self.function, **self.parameters}


BUILT_IN["Activation"] = Activation

ActivationLike: TypeAlias = str | Activation | None


def activate(x: Tensor, activation: ActivationLike) -> Tensor:
    if activation is None:
        return x
    if isinstance(activation, Activation):
        return activation.forward(x)
    return checks.choice(activation, FUNCTIONS, "activation")(x)
