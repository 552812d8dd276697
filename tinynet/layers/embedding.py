"""Layers that give tokens and their positions learned vectors."""

from dataclasses import KW_ONLY

from tinynet._util.checks import check_int
from tinynet.initializers import Initializer, get_initializer
from tinynet.ir.tensor import Shape, Tensor
from tinynet.layers.augmentation import Mixup
from tinynet.layers.base import Layer
from tinynet.layers.builtin import Spatial, Weights, built_in
from tinynet.layers.tracing import layer_output
from tinynet.ops.indexing import take
from tinynet.ops.movement import transpose


@built_in
class Embedding(Layer):
    """A table of learned vectors, looked up by id: y[:, t] = weight[x[t]].

    Shapes, without the batch axis:
        input (T,), output (size, T), `weight` (count, size)

    Ids of any other shape work alike, with the features first. They are whole numbers from 0 to `count` − 1, and any
    other value is an error that names its sample. By default `weight` starts standard normal, as in PyTorch.

    Args:
        count: The number of ids.
        size: The number of features for each.
        weight_init: The initializer of `weight`: a name such as "he", an object from `tn.initializers`, or a function
            `(rng, shape, fans)`.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    count: int
    size: int
    _: KW_ONLY
    weight_init: str | Initializer = "normal"

    weight = Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.count, self.size = check_int(self.count, "count"), check_int(self.size, "size")
        get_initializer(self.weight_init)

    def check_inputs(self, ids: Tensor, *others: Tensor) -> None:
        if ids.op is layer_output and isinstance(ids.attrs["call"].layer, Mixup):
            raise ValueError("a blend of two ids is no id; put Mixup after the Embedding")

    def build(self, shape: Shape) -> None:
        self.add_parameter("weight", (self.count, self.size), self.weight_init)

    def forward(self, ids: Tensor) -> Tensor:
        rank = len(ids.shape)
        return transpose(take(self.variables["weight"], ids), axes=(rank, *range(rank)))


@built_in
class PositionEmbedding(Spatial):
    """A learned vector for each position, added to a sequence: y[:, t] = x[:, t] + weight[t].

    Shapes, without the batch axis:
        input and output (features, T), `weight` (length, features)

    `length` is the T of the first call. A shorter sequence uses the first rows, and a longer one is refused. By default
    `weight` starts standard normal, like that of an `Embedding`.

    Args:
        weight_init: The initializer of `weight`, given as for `Embedding`.
        name: The layer's name in summaries, errors and files. By default a model names it by kind and position.
    """

    _: KW_ONLY
    weight_init: str | Initializer = "normal"

    rank = 1
    weight = Weights()

    def __post_init__(self) -> None:
        super().__post_init__()
        get_initializer(self.weight_init)

    def build(self, shape: Shape) -> None:
        self.add_parameter("weight", shape[::-1], self.weight_init)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.variables["weight"]
        length, features = weight.shape
        if x.shape[0] != features or x.shape[1] > length:
            raise ValueError(f"it has {features} features for up to {length} steps; build it for the longest sequence")
        return x + transpose(weight[: x.shape[1]], axes=(1, 0))
