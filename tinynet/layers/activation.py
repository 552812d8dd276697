"""Activation functions, as layers of their own or as the `activation` argument of another layer."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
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


def _by_name(function: str | Callable[..., Tensor]) -> str | Callable[..., Tensor]:
    """Return a function's name if it has one. Any other may need the real shape, so it is first tried in a call."""
    if isinstance(function, type | Layer):
        raise TypeError(
            f"activation must be a name, a tn.Activation or a function, not {function!r}; add it as a layer"
        )
    return next((name for name, known in FUNCTIONS.items() if known is function), function)


class Activation(Layer):
    """An activation function, as a layer or as another layer's `activation`: `Activation("leaky_relu", slope=0.2)`.

    The functions, with the defaults of their parameters:
        relu, relu6               max(x, 0); min(max(x, 0), 6)
        leaky_relu(slope=0.01)    x if x > 0, else slope·x
        clip(low=-1, high=1)      min(max(x, low), high)
        elu(alpha=1), selu        x if x > 0, else alpha·(exp(x) − 1); 1.0507·elu with alpha 1.6733
        gelu                      x·Φ(x), where Φ is the normal distribution function
        silu, mish                x·sigmoid(x); x·tanh(softplus(x))
        hard_swish                x·min(max(x/6 + 1/2, 0), 1)
        sigmoid, tanh, asinh      1/(1 + exp(−x)); tanh(x); asinh(x)
        softplus, softsign        log(1 + exp(x)); x/(1 + |x|)
        softmax(axis=0)           exp(x)/Σ exp(x) along `axis`; axis 0 is the channels

    The output has the shape of the input.

    Args:
        function: The function's name, or a function of a tensor that is written with `tn.ops`.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
        parameters: The function's parameters, by keyword.
    """

    def __init__(self, function: str | Callable[..., Tensor], *, name: str | None = None, **parameters: float) -> None:
        super().__init__(name=name)
        self.function = _by_name(function)
        self.parameters = {key: plain(value) for key, value in parameters.items()}
        if callable(self.function):
            return
        try:
            self.forward(any_sample())
        except TypeError as error:
            raise TypeError(f"activation {function!r} cannot take {parameters}: {error}") from None

    def forward(self, x: Tensor) -> Tensor:
        if callable(self.function):
            return activate(x, partial(self.function, **self.parameters) if self.parameters else self.function)
        return _function(self.function)(x, **self.parameters)

    def _has_activation_function(self) -> bool:
        return callable(self.function)

    @property
    def kind(self) -> str:
        return "activation" if callable(self.function) else self.function

    def settings(self) -> dict[str, Any]:
        return {"function": self.function, **self.parameters}


BUILT_IN["Activation"] = Activation

ActivationLike: TypeAlias = str | Activation | Callable[[Tensor], Tensor] | None


def activate(x: Tensor, activation: ActivationLike) -> Tensor:
    """Apply a layer's `activation` argument as ops, without recording a call of a layer."""
    if activation is None:
        return x
    if isinstance(activation, Activation):
        return activation.forward(x)
    if not callable(activation):
        return _function(activation)(x)
    try:
        return activation(x)
    except TypeError as error:
        raise TypeError(
            f"the activation {activation!r} failed on a tn.Tensor ({error}); write it with tn.ops, such as "
            "tn.ops.tanh, in place of NumPy's or PyTorch's functions"
        ) from error


def check_activation(activation: ActivationLike) -> ActivationLike:
    """Return an `activation` argument, by its name if it has one. Refuse one that `activate` could not apply."""
    if isinstance(activation, Activation):
        return activation.forward if activation._has_activation_function() else activation
    if callable(activation):
        return _by_name(activation)
    activate(any_sample(), activation)
    return activation


@built_in
class PReLU(Layer):
    """A leaky ReLU with a learned slope (He et al., 2015): y = x if x > 0, else weight·x.

    The output has the shape of the input. `weight` has shape (channels,), or (1,) if it is shared.

    Args:
        slope: The initial value of `weight`.
        shared: Whether all channels share one slope.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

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
