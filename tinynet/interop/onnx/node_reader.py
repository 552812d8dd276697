"""The view of one ONNX node that an import rule gets, and the registry of those rules.

A value is either `Computed` by the model, or a `KnownArray`, which is folded while loading. Shapes and axes are ONNX's,
which include the batch, unless they belong to a `Tensor`, which describes one sample.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tinynet.backends.reference import evaluate
from tinynet.interop.common.imported_graph import call_layer
from tinynet.interop.onnx.layouts import Layouts
from tinynet.interop.onnx.parser import OnnxFile
from tinynet.interop.onnx.symbolic import Dims, leaves_of
from tinynet.interop.onnx.values import (
    MAX_LIST,
    Computed,
    Entry,
    KnownArray,
    Layout,
    Unavailable,
    Value,
    make_constant,
    make_symbolic,
)
from tinynet.ir.tensor import Array, Shape, Tensor, topological
from tinynet.layers.embedding import Embedding
from tinynet.ops.modes import random
from tinynet.ops.sizes import with_sizes
from tinynet.passes.lower import lower

# A rule gives its node's output, or a tuple of them. A tensor stands for a value with the node's `layout` and `dtype`.
Result: TypeAlias = Entry | Tensor
NodeRule: TypeAlias = Callable[["NodeReader"], Result | tuple[Result, ...]]
RULES: dict[str, NodeRule] = {}

_ARRAY_ATTRIBUTES = ("Constant", "ai.onnx.ml.")  # the operators whose attributes are data, and so may be long


def rule(*kinds: str) -> Callable[[NodeRule], NodeRule]:
    """Register a function as the import rule of these operators."""

    def register(function: NodeRule) -> NodeRule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def kind_of(proto: Any) -> str:
    """A node's operator, with its domain unless that is the standard one."""
    return str(proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain!s}.{proto.op_type!s}")


@dataclass
class ImportContext:
    """The state of one import that all its rules share."""

    file: OnnxFile
    layouts: Layouts
    # For each Pad that tinynet wrote for a "same" mode: its input, the mode, its widths and its fill value.
    same_padded: dict[Tensor, tuple[Tensor, str, Any, float]] = field(default_factory=dict)
    embeddings: dict[int, tuple[Array, Embedding]] = field(default_factory=dict)  # each table and its layer, by its id


class Scope(NamedTuple):
    """Where a node lies: in the model's graph, in a branch, or in the body of a function."""

    values: MutableMapping[str, Entry]
    opset: int
    arguments: Mapping[str, Any] = {}  # the attributes of the function's call, as AttributeProto
    caller: str = ""  # the name of that call, for nodes that have none
    depth: int = 0


class NodeReader:
    """Gives a rule the inputs and attributes of one node.

    `layout` and `dtype` describe the result if the rule returns a tensor. They start as those of the first input.
    """

    def __init__(self, context: ImportContext, scope: Scope, proto: Any, inputs: Sequence[Entry]) -> None:
        self.context, self.scope, self.proto, self.inputs = context, scope, proto, list(inputs)
        self.kind, self.opset = kind_of(proto), scope.opset
        self.graph, self.layouts, self.sizes = context.file.graph, context.layouts, context.layouts.sizes
        given = {a.name: scope.arguments.get(a.ref_attr_name) if a.ref_attr_name else a for a in proto.attribute}
        self.attribute_protos = {name: attribute for name, attribute in given.items() if attribute is not None}
        decode = context.file.onnx.helper.get_attribute_value
        self.attributes = {name: decode(attribute) for name, attribute in self.attribute_protos.items()}
        for name, value in self.attributes.items():
            if isinstance(value, list) and len(value) > MAX_LIST and not self.kind.startswith(_ARRAY_ATTRIBUTES):
                raise ValueError(f"its attribute {name!r} has more than the limit of {MAX_LIST:,} values")
        self.all_constant = all(isinstance(value, KnownArray | None) for value in inputs)
        first = inputs[0] if inputs else None
        self.layout = first.layout if isinstance(first, Computed) else Layout()
        self.dtype = first.dtype if isinstance(first, Computed | KnownArray) else np.dtype(np.float32)

    # Attributes

    def attribute(self, name: str, default: Any = None) -> Any:
        """Read and remove an attribute. Any that no rule reads is refused, as it might change the result."""
        value = self.attributes.pop(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        """Accept attributes that do not affect inference."""
        for name in names:
            self.attribute(name)

    def axis(self, axis: int, rank: int | None = None) -> int:
        """Check an axis of the first input, or of a value of `rank` axes, and make it non-negative."""
        rank = len(self.shape()) if rank is None else rank
        if not -rank <= axis < rank:
            raise ValueError(f"a value of {rank} axes has no axis {axis}")
        return axis % rank

    # Inputs of any kind

    def has(self, position: int) -> bool:
        """Tell whether an optional input is present."""
        return position < len(self.inputs) and self.inputs[position] is not None

    def value(self, position: int = 0) -> Value:
        value = self.inputs[position] if self.has(position) else Unavailable("it is missing")
        if not isinstance(value, Computed | KnownArray):
            reason = value.reason if isinstance(value, Unavailable) else "it is a sequence"
            raise ValueError(f"it cannot read its input {position}: {reason}")
        return value

    def is_known(self, position: int) -> bool:
        return isinstance(self.value(position), KnownArray)

    def shape(self, position: int = 0) -> Shape:
        """An input's shape at the sizes that the model is loaded for."""
        x = self.value(position)
        return x.value.shape if isinstance(x, KnownArray) else self.layouts.shape(x)

    def dims(self, position: int = 0) -> Dims:
        """An input's shape as symbolic sizes."""
        x = self.value(position)
        return x.value.shape if isinstance(x, KnownArray) else self.layouts.dims(x)

    # Inputs that must be known while loading

    def fold(self, x: Computed, *, fix_sizes: bool) -> KnownArray | None:
        """Evaluate a value, unless it depends on the inputs' values or, without `fix_sizes`, on their sizes."""
        if x.tensor.batched:
            return None
        nodes = self.sizes.sources(tensor := self.layouts.whole(x))
        if any(node.batched or node.op in (call_layer, random) for node in nodes):
            return None
        if any(node.op is with_sizes for node in nodes):
            if not fix_sizes:
                return None
            self.graph.fixed_size = True
        self.graph.charge(8 * sum(node.size for node in nodes))
        lowered = lower([tensor])
        self.graph.charge(sum(node.size for node in topological(lowered)), 8)
        (value,) = evaluate(lowered, dtype=np.float32 if x.dtype.kind == "f" else np.float64)
        return make_constant(value.reshape(tensor.shape).astype(x.dtype))

    def known(self, position: int) -> KnownArray:
        x = self.value(position)
        if (known := x if isinstance(x, KnownArray) else self.fold(x, fix_sizes=True)) is None:
            raise ValueError(f"its input {position} must be a constant, but depends on the model's inputs")
        return known

    def array(self, position: int, default: Any = None) -> Array:
        """Read a constant input, or return `default` if it is absent. Sizes that it was computed from become fixed."""
        if default is not None and not self.has(position):
            return np.asarray(default)
        known = self.known(position)
        self.graph.charge(known.value.size)
        for number in () if known.symbols is None else known.symbols.flat:
            self.sizes.concrete(number)
        return known.value

    def symbols(self, position: int, name: str = "", default: Any = None) -> Any:
        """Read a short list, which may hold symbolic sizes, from an input or, as in older opsets, an attribute."""
        if not self.has(position):
            return self.attribute(name, default)
        if (known := self.known(position)).value.size > MAX_LIST:
            raise ValueError(f"its input {position} has more than the limit of {MAX_LIST:,} values")
        return known.objects.ravel().tolist()

    def numbers(self, position: int, name: str = "", default: Any = None) -> Any:
        """Do as `symbols`, but give plain numbers."""
        found = self.symbols(position, name, default)
        return list(map(self.sizes.concrete, found)) if self.has(position) else found

    def rearrange(self, function: Callable[..., Array], *parts: KnownArray) -> KnownArray:
        """Apply a function that only moves elements to constants, by default to the first input."""
        parts = parts or (self.known(0),)
        self.graph.charge(sum(part.value.size for part in parts))
        moved = make_constant(function(*(part.value for part in parts)))
        symbols = [number for part in parts if part.symbols is not None for number in part.symbols.flat]
        if symbols and max(moved.value.size, *(part.value.size for part in parts)) <= MAX_LIST:
            return make_symbolic(function(*(part.objects for part in parts)), moved.dtype)
        for leaf in leaves_of(symbols):
            self.sizes.concrete(leaf)
        return moved

    # Inputs as tensors

    def as_computed(self, x: Value) -> Computed:
        return x if isinstance(x, Computed) else self.layouts.from_known(x)

    def computed(self, position: int = 0) -> Computed:
        return self.as_computed(self.value(position))

    def tensor(self) -> Tensor:
        """One sample of the first input, in the node's `layout`."""
        return self.computed().tensor

    def along(self, *axes: int) -> tuple[Tensor, list[int]]:
        """One sample of the first input and its own numbers for some axes, for an op that works along those."""
        checked = [self.axis(axis) for axis in axes]
        self.inputs[0] = x = self.layouts.freeing(self.computed(), checked)
        self.layout = x.layout
        return x.tensor, [x.layout.sample_axis(axis) for axis in checked]

    # Applying rules

    def _finished(self, result: Result) -> Entry:
        """One of a rule's results as a value, which is folded if all the inputs were known."""
        entry = Computed(result, self.layout, self.dtype) if isinstance(result, Tensor) else result
        folded = self.fold(entry, fix_sizes=False) if self.all_constant and isinstance(entry, Computed) else None
        return entry if folded is None else folded

    def results(self) -> list[Entry]:
        """Apply the node's rule."""
        results: Any = RULES[self.kind](self)
        if self.attributes:
            raise ValueError(f"its attributes {sorted(self.attributes)} are not supported")
        several = type(results) is tuple
        return list(map(self._finished, results[: len(self.proto.output)] if several else [results]))

    def call(self, kind: str, *inputs: Entry, **attributes: Any) -> Value:
        """Apply another operator's rule, to define this operator in terms of it."""
        self.graph.charge(edges=len(inputs))
        proto = self.context.file.onnx.helper.make_node(kind, [""] * len(inputs), [""], **attributes)
        (result,) = NodeReader(self.context, self.scope, proto, inputs).results()
        assert isinstance(result, Computed | KnownArray)
        return result
