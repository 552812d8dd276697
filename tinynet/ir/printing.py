"""Graphs as text, with one line for each op in static single assignment form.

    %0 = input : f32[N,3,8,8]
    %1 = conv(%0, $weight, stride=2) : f32[N,4,3,3]
    %2 = maximum(%1, 0) : f32[N,4,3,3]

`N` is the batch axis. Variables and scalar constants are written where they are used, and attributes that have their
default value are left out. The text depends only on the graph's structure, never on addresses or on the values of
variables, so tests can keep it as a snapshot.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.rewrite import hashable_attr
from tinynet.ir.tensor import Spec, Tensor, constant, input_, scalar, topological
from tinynet.ir.variable import Variable

_SHORT_DTYPES = {"float32": "f32", "int8": "i8", "int32": "i32"}


def format_type(x: Tensor | Spec) -> str:
    """The element type and shape, such as `f32[N,3,8,8]`."""
    sizes = ["N"] * x.batched + [str(size) for size in x.shape]
    return f"{_SHORT_DTYPES.get(x.dtype, x.dtype)}[{','.join(sizes)}]"


def format_geometry(geometry: Geometry) -> str:
    """The wide and the narrow shape, and whatever differs from a dense layer: `{3x8x8 to 4x3x3, kernel 3x3}`."""

    def by(sizes: Iterable[int]) -> str:
        return "x".join(map(str, sizes))

    parts = [f"{by(geometry.wide_shape)} to {by(geometry.narrow_shape)}"]
    for field, default in Axis._field_defaults.items():
        values = [getattr(axis, field) for axis in geometry.axes]
        if any(value != default for value in values):
            parts.append(f"{field} {by(values)}")
    if geometry.groups > 1:
        parts.append(f"groups {geometry.groups}")
    if geometry.table:
        parts.append(f"table of {sum(row.count('1') for row in geometry.table)}")
    return "{" + ", ".join(parts) + "}"


def format_attr(value: object) -> str:
    """An attribute in short form. A range is written as a slice, and a named tuple without its default fields."""
    if isinstance(value, Geometry):
        return format_geometry(value)
    if isinstance(value, range):
        return f"{value.start}:{value.stop}" + (f":{value.step}" if value.step != 1 else "")
    if isinstance(value, float | np.floating):
        return f"{value:g}"
    if isinstance(value, np.ndarray):
        return f"array{format_attr(value.shape)}"
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        fields = _changed(value._asdict(), getattr(value, "_field_defaults", {}))
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, tuple | list):
        return f"({','.join(map(format_attr, value))})"
    return repr(value) if isinstance(value, str) else str(value)


def _changed(values: dict[str, object], defaults: dict[str, object]) -> list[str]:
    """`name=value` for each value that is not the default."""
    return [
        f"{name}={format_attr(value)}"
        for name, value in values.items()
        if name not in defaults or hashable_attr(value) != hashable_attr(defaults[name])
    ]


class Names:
    """A name for each tensor, given when it is first asked for. Texts that share one `Names` agree with each other."""

    def __init__(self, nodes: Iterable[Tensor] = ()) -> None:
        """`nodes` are named at once, in their order."""
        self._names: dict[Tensor, str] = {}
        self._value_count = 0
        self._variable_counts: Counter[str] = Counter()
        for node in nodes:
            self[node]

    def __getitem__(self, x: Tensor) -> str:
        if x not in self._names:
            self._names[x] = self._new_name(x)
        return self._names[x]

    def _new_name(self, x: Tensor) -> str:
        if isinstance(x, Variable):
            earlier = self._variable_counts[x.name]
            self._variable_counts[x.name] += 1
            return f"${x.name}#{earlier}" if earlier else f"${x.name}"
        if _is_literal(x):
            return format_attr(scalar(x))
        self._value_count += 1
        return f"%{self._value_count - 1}"


def _is_literal(x: Tensor) -> bool:
    return x.op is constant and not x.shape


def format_node(node: Tensor, names: Names) -> str:
    """The line that defines one tensor."""
    call = node.op.name
    if node.op is not input_ and node.op is not constant:
        # The type at the end of the line already gives the shape.
        attrs = {name: value for name, value in node.attrs.items() if name not in ("shape", "batched")}
        arguments = [names[x] for x in node.inputs] + _changed(attrs, node.op.rule.__kwdefaults__ or {})
        call += f"({', '.join(arguments)})"
    return f"{names[node]} = {call} : {format_type(node)}"


def format_graph(outputs: Iterable[Tensor], names: Names | None = None) -> str:
    """A line for each tensor that `outputs` need, inputs first."""
    nodes = topological(outputs)
    names = names or Names(nodes)
    return "\n".join(format_node(x, names) for x in nodes if not isinstance(x, Variable) and not _is_literal(x))
