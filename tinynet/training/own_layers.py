"""Noticing that a layer of the user's own now computes something else, because a Python value that it reads changed."""

from collections.abc import Sequence

from tinynet.inference.interface import Model
from tinynet.ir.tensor import Tensor
from tinynet.layers.base import Layer
from tinynet.layers.network import layers_in
from tinynet.training.formula import Binding, Formula
from tinynet.training.reach import Reach


def own_layers_in(outputs: Sequence[Tensor]) -> list[Layer]:
    return [layer for layer in layers_in(outputs) if not type(layer).forward.__module__.startswith("tinynet.")]


class OwnLayers:
    """Those of one model. A model of built-in layers is searched once, and costs nothing after that."""

    def __init__(self) -> None:
        self._layers: list[Layer] | None = None
        self._latest: tuple[Reach, Formula] | None = None

    def changed(self, net: Model) -> bool:
        """Whether the model's formula has changed since the last call or, at the first, since it was built."""
        if self._layers is None:
            self._layers = own_layers_in(net.outputs)
        if not self._layers or (self._latest and not self._latest[0].changed()):
            return False
        before = self._latest[1] if self._latest else Formula(net.inputs, net.outputs)
        now = Formula(*net.trace([x.shape for x in net.inputs]))
        self._latest = Reach(*self._layers), now
        return not Binding(before).follow(now)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OwnLayers, ()  # a copy of a model has no plans that could be stale
