"""The models that users build: `Graph`, and its chain case `Sequential`."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

from tinynet.backends import get_backend
from tinynet.backends.base import Backend
from tinynet.layers.base import Input, Layer
from tinynet.layers.network import name_layers
from tinynet.runner import Runner
from tinynet.storage import ModelFile, save_model
from tinynet.storage.atomic import PathLike
from tinynet.storage.rules import MODELS
from tinynet.training.fit import fit
from tinynet.training.losses import Loss
from tinynet.training.optimizers import Optimizer


class Graph(Runner):
    """A model made of whatever lies between some `Input`s and some outputs. It is itself a layer."""

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        loss: str | Loss,
        optimizer: Optimizer,
        epochs: int = 1,
        batch_size: int = 32,
        shuffle: bool = True,
        progress: bool = True,
    ) -> dict[str, list[float]]:
        return fit(self, x, y, loss, optimizer, epochs, batch_size, shuffle)

    def to(self, backend: str | Backend) -> Self:
        """Use another back end from now on. Weights and optimizer state come along."""
        self.backend = get_backend(backend)
        return self

    def save(self, path: PathLike) -> None:
        """Write the graph and the weights to one safetensors file. If that fails, an earlier file stays whole."""
        save_model(self, path)

    def load_weights(self, path: PathLike) -> None:
        """Take the weights and running statistics of a saved model that has the same structure."""
        ModelFile(path).load_into(self, random_state=False)


class Sequential(Graph):
    """A model whose layers each feed the next. Shapes are inferred and checked here."""

    def __init__(
        self,
        layers: Iterable[Layer],
        input_shape: int | Sequence[int],
        *,
        backend: str | Backend = "auto",
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        chain = tuple(layers)
        if not chain:
            raise ValueError("a Sequential model needs at least one layer")
        for position, layer in enumerate(chain):
            if not isinstance(layer, Layer):
                raise TypeError(f"layers[{position}] must be a layer, such as tn.Flatten(), not {layer!r}")
        name_layers(chain)
        x = y = Input(input_shape)
        for layer in chain:
            y = layer(y)
        super().__init__(x, y, backend=backend, seed=seed, name=name)
        self.layers = chain


MODELS.update(Graph=Graph, Sequential=Sequential)


def load(path: PathLike, backend: str | Backend = "auto") -> Graph:
    """The model in a file that `save` or a checkpoint wrote. Loading runs no code from the file."""
    return cast(Graph, ModelFile(path).build(backend))
