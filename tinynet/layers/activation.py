"""Activations, as a layer or as the `activation=` of another."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, TypeAlias

from tinynet._util.checks import check_bool, check_choice, check_float
from tinynet.initializers import Constant
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.base import BUILT_IN, Layer
from tinynet.layers.builtin import Weights, built_in
from tinynet.layers.tracing import any_sample, plain
from tinynet.ops import activations, pointwise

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
    "elu": activations.elu,
    "selu": activations.selu,
    "gelu": activations.gelu,
    "silu": activations.silu,
    "softplus": activations.softplus,
    "softsign": activations.softsign,
    "asinh": activations.asinh,
}


def _function(name: str) -> Callable[..., Tensor]:
    if name == "prelu":
        raise ValueError("prelu has learned slopes, so it is a layer of its own: add tn.PReLU()")
    return check_choice(name, FUNCTIONS, "activation")


class Activation(Layer):
    """A named function with its parameters: `Activation("leaky_relu", slope=0.2)`."""

    def __init__(self, function: str, *, name: str | None = None, **parameters: float) -> None:
        super().__init__(name=name)
        self.function, self.parameters = function, {key: plain(value) for key, value in parameters.items()}
        try:
            self.forward(any_sample())
        except TypeError as error:
            raise TypeError(f"activation {function!r} cannot take {parameters}: {error}") from None

    def forward(self, x: Tensor) -> Tensor:
        return _function(self.function)(x, **self.parameters)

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
    return _function(activation)(x)


def check_activation(activation: ActivationLike) -> None:
    activate(any_sample(), activation)


@built_in
class PReLU(Layer):
    """x above zero, else weight·x. The learned weight starts at `slope`: one a channel or, if `shared`, just one."""

    slope: float = 0.25
    _: KW_ONLY
    shared: bool = False

    weight = Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float(self.slope, "slope")
        check_bool(self.shared, "shared")

    def build(self, shape: Shape) -> None:
        self.add_parameter("weight", 1 if self.shared else shape[:1], Constant(self.slope))

    def forward(self, x: Tensor) -> Tensor:
        return activations.prelu(x, self.variables["weight"])
