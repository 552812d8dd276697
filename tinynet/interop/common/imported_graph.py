"""The intermediate result of an import: a graph of ops, within a budget that the file's size sets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tinynet._util.checks import check_shape
from tinynet.inference.signature import Endpoint
from tinynet.ir.tensor import Array, Shape, Spec, Tensor, as_tensor, private_op, topological
from tinynet.layers.base import Layer
from tinynet.serialization.limits import MAX_CONSTANTS

MAX_EDGES = 50_000  # the inputs of all the ops that a file's nodes become
GUESSED_SIZE = 64  # stands in for a spatial size that a file leaves open
VALUES_PER_BYTE = 4  # Each byte of a file lets its import compute this many values beyond MAX_CONSTANTS.


class Int8Weights(NamedTuple):
    """Integer weights, and the scales that go with a linear op on them."""

    quantized: Array
    weight_scale: Array
    input_scale: float
    input_zero_point: int | None = None  # as `quantize` takes it


def fingerprint(weights: Array) -> tuple[int, float, float]:
    """A key for an array that stays the same however it is reshaped or transposed."""
    return weights.size, float(weights.min()), float(weights.max())


@private_op
def call_layer(*inputs: Tensor, layer: Layer, position: int | None) -> Spec:
    """A call of a layer that has its weights already, or the result at `position` of a call that gives several."""
    result = layer(*inputs)
    return result.spec if position is None else result[position].spec  # type: ignore[no-any-return]


@dataclass
class ImportedGraph:
    """A file's graph as ops whose weights are constants, and what the ops alone do not record.

    `names` maps each op to the name of its node in the file. The other tables are keyed by weight tensor.
    """

    value_budget: int  # how many more array elements the import may allocate or compute
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    # The names and types that the inputs and the outputs have in the file.
    input_endpoints: list[Endpoint] = field(default_factory=list)
    output_endpoints: list[Endpoint] = field(default_factory=list)
    names: dict[Tensor, str] = field(default_factory=dict)
    int8_weights: dict[Tensor, Int8Weights] = field(default_factory=dict)
    # The scales of each array that was dequantized from bytes, by the `fingerprint` of the result.
    weight_scales: dict[tuple[int, float, float], list[Array]] = field(default_factory=dict)
    momenta: dict[Tensor, float] = field(default_factory=dict)
    weight_names: dict[Tensor, str] = field(default_factory=dict)  # the file's name for weights, which nodes may share
    fixed_weights: set[Tensor] = field(default_factory=set)  # weights that must not train, such as a resize filter
    fixed_size: bool = False  # Something was derived from the spatial sizes, so the model must refuse other sizes.
    keeps_int8: bool = True  # Otherwise quantized layers compute in float32, and so can train.
    mixes_samples: bool = False  # It has a sum over the batch.
    guessed_size: int = GUESSED_SIZE
    open_shapes: list[Sequence[int | None]] = field(default_factory=list)  # of the inputs, with None for each guess
    checked_inputs: dict[Tensor, Tensor] = field(default_factory=dict)  # inputs behind the ops that check their sizes
    edges: int = 0  # charged so far

    @property
    def sizes_guessed(self) -> bool:
        return any(None in shape for shape in self.open_shapes)

    @property
    def is_over_budget(self) -> bool:
        return self.value_budget < 0 or self.edges > MAX_EDGES

    @classmethod
    def for_file_size(cls, count: int) -> "ImportedGraph":
        """Start an empty graph with the budget for a file of `count` bytes."""
        return cls(MAX_CONSTANTS + VALUES_PER_BYTE * count)

    def charge(self, values: int = 0, edges: int = 0) -> None:
        """Count array elements and graph edges against the limits.

        Call this before doing the work, since a few bytes of a file can ask for gigabytes.
        """
        self.value_budget -= max(values, 0)
        self.edges += edges
        if self.value_budget < 0:
            raise ValueError(
                f"its constants come to more than the limit of {MAX_CONSTANTS:,} values "
                f"and {VALUES_PER_BYTE} for each byte"
            )
        if self.edges > MAX_EDGES:
            raise ValueError(f"its graph has more than the limit of {MAX_EDGES:,} steps")

    def constant(self, array: Array) -> Tensor:
        """Charge for an array and return it as a constant tensor."""
        self.charge(array.size)
        return as_tensor(array)

    def name_nodes(self, y: Tensor, name: str) -> None:
        """Give a node's name to `y` and to the ops before it that have no name yet."""
        for made in topological([y], self.names):
            self.names[made] = name
            self.charge(edges=len(made.inputs))

    def sample_shape(self, declared: Sequence[int | None] | None, given: Any, name: str) -> Shape:
        """Choose an input's shape from the one in the file, with None for open sizes, and the caller's."""
        if given is not None:
            shape = check_shape(given, "input_shape")
            if declared is not None and (
                len(shape) != len(declared)
                or any(size not in (None, n) for size, n in zip(declared, shape, strict=True))
            ):
                raise ValueError(f"input_shape is {shape}, but a sample of {name!r} has {tuple(declared)}")
            self.open_shapes.append(shape)
            return shape
        if declared is None:
            raise ValueError(f"it does not say what shape {name!r} has; pass input_shape=")
        self.open_shapes.append(declared)
        return tuple(self.guessed_size if size is None else size for size in declared)


def shape_per_input(input_shape: Any, count: int) -> Sequence[Any]:
    """The caller's `input_shape` as one item for each input."""
    if input_shape is None:
        return [None] * count
    nested = isinstance(input_shape, Sequence) and any(isinstance(item, Sequence) for item in input_shape)
    shapes: Sequence[Any] = input_shape if nested else [input_shape]
    if len(shapes) != count:
        raise ValueError(f"it has {count} inputs, so input_shape must be a list of {count} shapes")
    return shapes
