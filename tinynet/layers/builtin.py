"""What the built-in layers share: their decorators, spatial input checks and weight attributes."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, dataclass_transform

from numpy.typing import ArrayLike

from tinynet.ir.tensor import Tensor, tracing
from tinynet.ir.variable import Variable
from tinynet.layers.base import BUILT_IN, Layer, LayerError
from tinynet.layers.tracing import source_name

L = TypeVar("L", bound="Layer")

# Each is called with every built-in class that is defined from then on. This is how pickling learns of them.
BUILT_IN_HOOKS: list[Callable[[type[Layer]], None]] = []

_AXIS_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def layer_fields(cls: type[L]) -> type[L]:
    """Turn a layer class's annotated fields into its constructor's arguments and its `settings`."""
    cls = dataclass(eq=False, repr=False)(cls)
    cls._plain_fields = tuple(f.name for f in dataclasses.fields(cls))
    return cls


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def built_in(cls: type[L]) -> type[L]:
    """Apply `layer_fields` to a public layer class, and register it so that model files can name it."""
    BUILT_IN[cls.__name__] = cls
    for hook in BUILT_IN_HOOKS:
        hook(cls)
    return layer_fields(cls)


class Spatial(Layer):
    """A layer for samples with channels and `rank` spatial axes."""

    rank: ClassVar[int]

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        """The axes of a sample that follow the channels."""
        return tuple(range(1, self.rank + 1))

    def check_inputs(self, x: Tensor, *others: Tensor) -> None:
        if len(x.shape) != self.rank + 1:
            wanted = f"(channels, {_AXIS_NAMES[self.rank]})"
            advice = "add a channel axis to" if len(x.shape) <= self.rank else "leave the batch axis out of"
            raise LayerError(
                f"{self.label} needs {wanted} per sample, but {source_name(x)} gives {x.shape}; "
                f"{advice} the input shape, or put Reshape() between them."
            )


class Weights:
    """A descriptor for the layer's variable of the same name, such as `layer.weight`.

    Reading gives a read-only copy of the values, and assigning sets them. While a `forward` or a loss is traced,
    reading gives the variable itself, because a copy would be a constant that training never updates.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def _variable(self, layer: Layer) -> Variable:
        if self.name not in layer.variables:
            reason = "it was made without one" if layer.built_for else "put it in a model first, which sizes it"
            raise AttributeError(f"{layer.label} has no {self.name}: {reason}")
        return layer.variables[self.name]

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Any:
        if layer is None:
            raise AttributeError(f"{self.name} belongs to a layer, not to its class")
        variable = self._variable(layer)
        return variable.value if tracing.get() is None else variable

    def __set__(self, layer: Layer, value: ArrayLike) -> None:
        self._variable(layer).value = value
