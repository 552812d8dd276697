"""Detecting that a user-defined layer computes something else, because a Python value that it reads has changed."""

from tinynet.inference.interface import Model
from tinynet.layers.base import Layer
from tinynet.layers.network import user_layers_in
from tinynet.training.formula import ConstantBinding, Formula
from tinynet.training.reachable_state import ReachableState


class UserLayerMonitor:
    """Watches the user-defined layers of one model. A model that has none is searched once, and then costs nothing."""

    def __init__(self) -> None:
        self._layers: list[Layer] | None = None
        self._latest: tuple[ReachableState, Formula] | None = None

    def changed(self, model: Model) -> bool:
        """Return whether the model's formula has changed since the last call or, at first, since it was built."""
        if self._layers is None:
            self._layers = user_layers_in(model.outputs)
        if not self._layers or (self._latest and not self._latest[0].changed()):
            return False
        before = self._latest[1] if self._latest else Formula(model.inputs, model.outputs)
        now = Formula(*model.trace([x.shape for x in model.inputs]))
        self._latest = ReachableState(*self._layers), now
        return not ConstantBinding(before).update(now)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return UserLayerMonitor, ()  # A copy of a model has no plans that could be stale.
