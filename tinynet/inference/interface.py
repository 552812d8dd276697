"""A model as the packages below `tinynet.model` see it.

Training, serialization, inspection, quantization and interop work on models, and some of them produce models, but none
may import `Graph`, which imports them. They accept a `Model`, and build one with the `Constructors` handed to them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, cast

from tinynet.backends.base import Backend
from tinynet.inference.inference_graph import Inference
from tinynet.inference.signature import Signature
from tinynet.inference.tiled_inference import TileLimits
from tinynet.ir.tensor import Array, Shape, Tensor
from tinynet.layers.base import Layer
from tinynet.layers.network import Network
from tinynet.passes.resolve_modes import RandomState

# A model's seed gives independent random streams, one for each of these purposes.
WEIGHT_STREAM, SHUFFLE_STREAM, TRAINING_STREAM, INFERENCE_STREAM = range(4)


class Constructors(NamedTuple):
    """Functions that take the arguments of `tn.Graph` and of `tn.Sequential`, and return the model."""

    graph: Callable[..., "Model"]
    sequential: Callable[..., "Model"]


class Model(Protocol):
    """What lower packages may use of a model. `tn.Graph` is the only implementation, and documents each member."""

    name: str | None
    trainable: bool
    built_for: tuple[Shape, ...] | None
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layers: tuple[Any, ...]
    backend: Backend
    seed: int
    tile_limits: TileLimits
    classes: Any  # A property, which gives a tuple of names or None.
    signature: Signature | None
    training_random_state: RandomState
    inference_random_state: RandomState

    @property
    def label(self) -> str: ...

    @property
    def network(self) -> Network: ...

    @property
    def is_chain(self) -> bool: ...

    @property
    def overrides_forward(self) -> bool: ...

    @property
    def constructors(self) -> Constructors: ...

    def trace(self, shapes: Sequence[Shape]) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]: ...

    def inference(self, shapes: tuple[Shape, ...]) -> Inference: ...

    def samples(self, x: Any, what: str = "x") -> list[Array]: ...

    def predict(self, x: Any, batch_size: int | None = None) -> Any: ...

    def drop_stale_plans(self) -> None: ...

    def forget_inferences(self) -> None: ...


def is_model(value: object) -> TypeGuard[Model]:
    """Return whether a value is a model. Checking the whole protocol would take as long as a small training step."""
    return isinstance(value, Layer) and hasattr(type(value), "overrides_forward")


def as_layer(model: Model) -> Layer:
    """Return the model, typed as the layer that it is. A protocol cannot inherit from `Layer`."""
    return cast(Layer, model)


def network_of(layer: object) -> Network | None:
    """Return the topology of a model, or the layer itself if it is a `Network`, and None for anything else."""
    if isinstance(layer, Network):
        return layer
    return layer.network if is_model(layer) else None
