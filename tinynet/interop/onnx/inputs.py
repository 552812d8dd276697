"""The inputs of an ONNX file: which axis of each holds the batch, and the shape of one sample."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeAlias

from tinynet._util.checks import MAX_RANK, check_int
from tinynet.interop.common.untrusted import SamplesMixed
from tinynet.interop.onnx.operators import GATE_ORDERS
from tinynet.interop.onnx.parser import text

# True finds each input's batch axis, False says that there is none, and a number or a list names it.
BatchAxes: TypeAlias = bool | int | Sequence[int | None]
_STATE_RANK, _STATE_BATCH_AXIS = 3, 1  # Recurrent states are (layers, batch, units).
_STATE_INPUTS = slice(5, 7)  # of RNN, GRU and LSTM


class DeclaredInput(NamedTuple):
    """An input as the file declares it."""

    name: str
    sizes: list[int | None] | None  # with None for each open size, or None if the file gives no shape
    labels: list[str]  # the file's names for its sizes

    @classmethod
    def of(cls, info: Any) -> "DeclaredInput":
        described = info.type.tensor_type
        sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in described.shape.dim]
        labels = [text(dim.dim_param) for dim in described.shape.dim]
        return cls(text(info.name), sizes if described.HasField("shape") else None, labels)

    def size(self, axis: int) -> int | None:
        return None if self.sizes is None else self.sizes[axis]

    def sample(self, batch_axis: int | None) -> list[int | None] | None:
        """The sizes without that of the batch."""
        return self.sizes and [size for axis, size in enumerate(self.sizes) if axis != batch_axis]


def initial_states(protos: Sequence[Any]) -> set[str]:
    """The names of the values that recurrent nodes start from, whole or in parts. `protos` are in topological order."""
    names: set[str] = set()
    for proto in reversed(protos):
        if proto.op_type in GATE_ORDERS:
            names.update(proto.input[_STATE_INPUTS])
        elif proto.op_type in ("Identity", "Slice", "Split") and not names.isdisjoint(proto.output):
            names.update(proto.input[:1])
    return names


def _find_batch_axis(x: DeclaredInput, batch_label: str, batch_size: int | None, is_state: bool) -> int | None:
    """An input's batch axis, given the name and the size of the batch in the first input. A scalar has none."""
    if not x.sizes:
        return 0 if x.sizes is None else None
    named = [axis for axis, label in enumerate(x.labels) if label.isidentifier() and label == batch_label]
    named += [axis for axis, label in enumerate(x.labels) if "batch" in label.lower()]
    if named:
        return named[0]
    if len(x.sizes) == _STATE_RANK and is_state:
        return _STATE_BATCH_AXIS
    if len(x.sizes) == _STATE_RANK and x.sizes[0] not in (None, batch_size):
        return _STATE_BATCH_AXIS if x.sizes[_STATE_BATCH_AXIS] in (batch_size, 1) else 0
    return 0


def find_batch_axes(inputs: Sequence[DeclaredInput], given: BatchAxes, states: Container[str]) -> list[int | None]:
    """The batch axis of each input, or None for one that has none."""
    if given is False:
        return [None] * len(inputs)
    if given is True:
        first = next((x for x in inputs if x.sizes), None)
        if first is None:
            return [0 if x.sizes is None else None for x in inputs]
        axis = next((axis for axis, label in enumerate(first.labels) if "batch" in label.lower()), 0)
        label, size = first.labels[axis], first.size(axis)
        return [axis if x is first else _find_batch_axis(x, label, size, x.name in states) for x in inputs]
    axes = list(given) if isinstance(given, Sequence) else [None if x.sizes == [] else given for x in inputs]
    if len(axes) != len(inputs):
        raise ValueError(f"it has {len(inputs)} inputs, so batch_axis must be a list of {len(inputs)} axes")
    for x, number in zip(inputs, axes, strict=True):
        if number is not None and check_int(number, "batch_axis", 0) >= (
            len(x.sizes) if x.sizes is not None else MAX_RANK
        ):
            raise ValueError(f"its input {x.name!r} has no axis {number}")
    return axes


def fixed_batch_size(inputs: Sequence[DeclaredInput], axes: Sequence[int | None]) -> int | None:
    """The batch size if any input fixes it, and otherwise None."""
    sizes = {x.size(axis) for x, axis in zip(inputs, axes, strict=True) if axis is not None}
    if len(sizes - {None}) > 1 or not sizes or (None in sizes and not sizes <= {None, 1}):
        raise SamplesMixed("its inputs do not share a batch axis")
    return next(iter(sizes - {None}), None)
