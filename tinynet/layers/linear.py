"""The dense layer, and what it shares with convolutions: a linear map, a bias and an activation."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any

import numpy as np

from tinynet._util.checks import check_bool, check_int, check_shape
from tinynet.initializers import Fans, Initializer, get_initializer
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate, check_activation
from tinynet.layers.base import Layer, LayerError
from tinynet.layers.builtin import Weights, built_in, layer_fields
from tinynet.layers.tracing import source_name
from tinynet.ops.convolution import dense

if TYPE_CHECKING:
    from PIL.Image import Image


class _Bias(Weights):
    """The `bias` attribute, which is a flag in the constructor and afterwards the values, or None without a bias."""

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        if layer is None:
            return True  # the dataclass takes this as the default
        return super().__get__(layer) if layer.has_bias else None

    def __set__(self, layer: Any, value: Any) -> None:
        if "has_bias" in vars(layer):  # the first assignment is the constructor's flag
            super().__set__(layer, value)
        else:
            layer.has_bias = check_bool(value, "bias")


@layer_fields
class LinearLayer(Layer):
    """A layer with a weight, an optional bias and an activation."""

    _: KW_ONLY
    bias: Any = _Bias()
    activation: ActivationLike = None
    weight_init: str | Initializer = "default"
    bias_init: str | Initializer = "default"

    weight = Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.has_bias: bool
        self.activation = check_activation(self.activation)
        get_initializer(self.weight_init)
        get_initializer(self.bias_init)

    def _add_weights(self, shape: Shape, outputs: int, fans: Fans, mask: Array | None = None) -> None:
        self.add_parameter("weight", shape, self.weight_init, fans=fans, mask=mask)
        if self.has_bias:
            self.add_parameter("bias", outputs, self.bias_init, fans=fans)

    def _weight_and_bias(self) -> list[Tensor]:
        """The weight, followed by the bias if there is one. A subclass may have further variables."""
        return [self.variables[name] for name in (("weight", "bias") if self.has_bias else ("weight",))]

    def _setting(self, name: str) -> Any:
        return self.has_bias if name == "bias" else getattr(self, name)


@built_in
class Dense(LinearLayer):
    """A fully connected layer: y = activation(weight @ x + bias).

    Shapes, without the batch axis:
        input (inputs,), output (units,), `weight` (units, inputs), `bias` (units,)

    The number of inputs is inferred at the first call. By default `weight` and `bias` start uniform in ±1/sqrt(inputs).

    Args:
        units: The number of outputs.
        bias: Whether to add a learned bias.
        activation: Applied to the result: a name such as "relu", a `tn.Activation`, a function of ops, or None.
        weight_init: The initializer of `weight`: a name such as "he", an object from `tn.initializers`, or a function
            `(rng, shape, fans)`.
        bias_init: The initializer of `bias`, given in the same way.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    units: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.units = check_int(self.units, "units")

    def check_inputs(self, x: Tensor) -> None:
        if len(x.shape) != 1:
            per_step = f" For a dense layer at every step of a sequence, use Conv1D({self.units}, 1) instead."
            raise LayerError(
                f"{self.label} needs one vector per sample, but {source_name(x)} gives {x.shape}; "
                f"add Flatten() between them.{per_step if len(x.shape) == 2 else ''}"
            )

    def build(self, shape: Shape) -> None:
        (inputs,) = shape
        self._add_weights((self.units, inputs), self.units, Fans(inputs, self.units, stored=inputs))

    def forward(self, x: Tensor) -> Tensor:
        return activate(dense(x, *self._weight_and_bias()), self.activation)

    def weight_image(self, tile: Sequence[int] | None = None, **options: Any) -> "Image":
        """Draw the weights as an image with one tile for each unit.

        `tile` lays out a unit's weights as (height, width) or (channels, height, width); the default is one row.
        `options` are those of `tn.pictures.weight_image`.
        """
        from tinynet.pictures import weight_image

        weight = self.weight
        sizes = check_shape(weight.shape[1] if tile is None else tile, "tile")
        shape = (1, 1, *sizes)[-3:]  # (channels, height, width)
        if math.prod(shape) != weight.shape[1]:
            raise ValueError(f"{self.label} has {weight.shape[1]} weights a unit, which do not fill a tile of {tile}")
        tiles = weight.reshape(self.units, *shape).swapaxes(0, 1)
        return weight_image(tiles, np.ones(tiles.shape[:2], bool), **options)
