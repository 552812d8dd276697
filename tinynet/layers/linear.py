"""Layers that weight their inputs and add a bias: dense, convolution and deconvolution."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tinynet._util.checks import check_bool, check_int, check_int_tuple, check_shape
from tinynet.initializers import Fans, Initializer, get_initializer
from tinynet.ir.geometry import Padding, Sizes, check_output, check_padding
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.activation import ActivationLike, activate, check_activation
from tinynet.layers.base import Layer, LayerError
from tinynet.layers.builtin import Spatial, Weights, built_in
from tinynet.layers.table import ConnectionTable
from tinynet.layers.tracing import source_name
from tinynet.ops.convolution import conv, deconv, dense

if TYPE_CHECKING:
    from PIL.Image import Image


class _Bias(Weights):
    """`bias` is both a constructor flag and, afterwards, the values (None without them)."""

    def __get__(self, layer: Any, owner: type | None = None) -> Any:
        if layer is None:
            return True  # the dataclass takes this as the default
        return super().__get__(layer) if layer.has_bias else None

    def __set__(self, layer: Any, value: Any) -> None:
        if "has_bias" in vars(layer):
            super().__set__(layer, value)
        else:
            layer.has_bias = check_bool(value, "bias")


@built_in
class _Linear(Layer):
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
        check_activation(self.activation)
        get_initializer(self.weight_init)
        get_initializer(self.bias_init)

    def _add_weights(self, shape: Shape, outputs: int, fans: Fans, mask: Array | None = None) -> None:
        self.add_parameter("weight", shape, self.weight_init, fans=fans, mask=mask)
        if self.has_bias:
            self.add_parameter("bias", outputs, self.bias_init, fans=fans)

    def _setting(self, name: str) -> Any:
        return self.has_bias if name == "bias" else getattr(self, name)


@built_in
class Dense(_Linear):
    """activation(weight @ x + bias) on one vector per sample. `weight` is (units, inputs)."""

    units: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.units = check_int(self.units, "units")

    def check_inputs(self, x: Tensor) -> None:
        if len(x.shape) != 1:
            raise LayerError(
                f"{self.label} needs one vector per sample, but {source_name(x)} gives {x.shape}; "
                "add Flatten() between them."
            )

    def build(self, shape: Shape) -> None:
        self._add_weights((self.units, shape[0]), self.units, Fans(shape[0], self.units, shape[0]))

    def forward(self, x: Tensor) -> Tensor:
        return activate(dense(x, *self.variables.values()), self.activation)

    def weight_image(self, tile: Sequence[int] | None = None, **options: Any) -> "Image":
        """A tile for each unit: its weights laid out as `tile`, (height, width) or (channels, height, width).

        The default is one row. `options` are those of `tn.pictures.weight_image`.
        """
        from tinynet.pictures import weight_image

        weight = self.weight
        shape = (1, 1, *check_shape(weight.shape[1] if tile is None else tile, "tile"))[-3:]
        if math.prod(shape) != weight.shape[1]:
            raise ValueError(f"{self.label} has {weight.shape[1]} weights a unit, which do not fill a tile of {tile}")
        tiles = weight.reshape(self.units, *shape).swapaxes(0, 1)
        return weight_image(tiles, np.ones(tiles.shape[:2], bool), **options)


@built_in
class _Convolution(_Linear, Spatial):
    """What convolution and deconvolution share."""

    out_channels: int
    kernel: Sizes
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = "valid"
    dilation: Sizes = 1
    groups: int = 1
    table: ConnectionTable | None = None

    transposed: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.out_channels = check_int(self.out_channels, "out_channels")
        for what in ("kernel", "stride", "dilation"):
            check_int_tuple(getattr(self, what), self.rank, what)
        check_padding(self.padding, self.rank)
        if self.out_channels % check_int(self.groups, "groups"):
            raise ValueError(f"{self.groups} groups do not divide {self.out_channels} output channels")
        if self.table is not None:
            if not isinstance(self.table, ConnectionTable):
                self.table = ConnectionTable(self.table)
            if self.groups != 1:
                raise ValueError("give a table or groups, not both; ConnectionTable.grouped makes a table of groups")
            if self.table.shape[1] != self.out_channels:
                raise ValueError(
                    f"the table has {self.table.shape[1]} columns, but the layer has {self.out_channels} output "
                    "channels; it needs a row per input and a column per output"
                )

    def build(self, shape: Shape) -> None:
        inputs, outputs, groups = shape[0], self.out_channels, self.groups
        if inputs % groups:
            raise ValueError(f"{groups} groups do not divide {inputs} input channels")
        pairs, mask = inputs * outputs // groups, None
        if self.table is not None:
            if self.table.shape[0] != inputs:
                raise ValueError(f"the table has {self.table.shape[0]} rows, but needs one for each input channel")
            mask = self.table.connected if self.transposed else self.table.connected.T
            pairs, mask = int(mask.sum()), mask.reshape(mask.shape + (1,) * self.rank)
        kernel = check_int_tuple(self.kernel, self.rank, "kernel")
        fan_in, fan_out = (pairs * math.prod(kernel) / channels for channels in (outputs, inputs))
        channels = (inputs, outputs // groups) if self.transposed else (outputs, inputs // groups)
        fans = Fans(fan_in, fan_out, fan_out if self.transposed else fan_in)
        self._add_weights(channels + kernel, outputs, fans, mask)

    def _geometry(self) -> dict[str, Any]:
        table = self.table and self.table.rows
        return {key: getattr(self, key) for key in ("stride", "padding", "dilation", "groups")} | {"table": table}

    def forward(self, x: Tensor) -> Tensor:
        op = deconv if self.transposed else conv
        return activate(op(x, *self.variables.values(), **self._geometry()), self.activation)

    def weight_image(self, **options: Any) -> "Image":
        """A row of tiles per input channel, a column per output. `options` are those of `tn.pictures.weight_image`."""
        from tinynet.pictures import weight_image

        weight = self.weight
        weight = weight.reshape(*weight.shape[:2], -1, weight.shape[-1])
        first, second = len(weight), weight.shape[1] * self.groups
        stored = ConnectionTable.grouped(self.groups, first, second).connected
        tiles = np.zeros((first, second, *weight.shape[2:]), weight.dtype)
        tiles[stored] = weight.reshape(-1, *weight.shape[2:])
        if not self.transposed:
            tiles, stored = tiles.swapaxes(0, 1), stored.T
        return weight_image(tiles, self.table.connected if self.table else stored, **options)


@built_in
class _Deconvolution(_Convolution):
    """A deconvolution also has to be told its output size."""

    _: KW_ONLY
    output_padding: Sizes = 0
    output_size: Sizes | None = None

    transposed: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_output(self.padding, self.output_padding, self.output_size, self.rank)

    def _geometry(self) -> dict[str, Any]:
        return super()._geometry() | {"output_padding": self.output_padding, "output_size": self.output_size}


@built_in
class Conv1D(_Convolution):
    """Convolution on (channels, length). `weight` is (out_channels, inputs / groups, kernel)."""

    rank = 1


@built_in
class Conv2D(_Convolution):
    """Convolution on (channels, height, width). `weight` is (out_channels, inputs / groups, *kernel).

    "same" padding gives ceil(n / stride) cells and pads an odd cell at the end; "same_lower" pads it at the start.
    """

    rank = 2


@built_in
class Deconv1D(_Deconvolution):
    """Deconvolution on (channels, length). `weight` is (inputs, out_channels / groups, kernel)."""

    rank = 1


@built_in
class Deconv2D(_Deconvolution):
    """Deconvolution on (channels, height, width). `weight` is (inputs, out_channels / groups, *kernel).

    Input cell i times tap t is added at i·stride + t·dilation. "valid" keeps all of that and `output_padding` cells
    more; explicit padding crops it; "same" gives n·stride cells, or `output_size`.
    """

    rank = 2
