"""The names and element types that a model's inputs and outputs have in exported files."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from tinynet._util.checks import check_choice, check_int
from tinynet.inference.input_checks import check_range
from tinynet.ir.tensor import Array
from tinynet.ops.indexing import MAX_FLOAT_ROWS

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_WIDE_INTEGERS = {"int32", "int64", "uint32", "uint64"}
_DTYPES = {name: name for name in ("float16", "float32", "float64", "bool", *_INTEGERS)}


class Endpoint(NamedTuple):
    """An input or an output of a file. Without a `dtype` it is float32, or int64 if it holds ids."""

    name: str
    dtype: str | None = None
    batch_axis: int | None = 0  # None if the file has no batch axis there


def check_names(names: Any, what: str) -> list[str]:
    """One name or several, as a list."""
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, Sequence) or not listed or not all(isinstance(name, str) and name for name in listed):
        raise ValueError(f"{what} must be a name or a list of names, not {names!r}")
    return list(listed)


def _numbered(role: str, count: int) -> tuple[Endpoint, ...]:
    return tuple(Endpoint(f"{role}_{number}" if count > 1 else role) for number in range(1, count + 1))


def _checked(endpoints: Sequence[Any], count: int, what: str) -> tuple[Endpoint, ...]:
    if len(names := check_names([name for name, *_ in endpoints], what)) != count:
        raise ValueError(f"{what} must be {count} in number, not {names}")
    return tuple(
        Endpoint(name, dtype and check_choice(dtype, _DTYPES, "type"), axis and check_int(axis, "a batch axis"))
        for name, dtype, axis in endpoints
    )


def _renamed(endpoints: tuple[Endpoint, ...], names: str | Sequence[str] | None, what: str) -> tuple[Endpoint, ...]:
    if names is None:
        return endpoints
    named = _checked([Endpoint(name) for name in check_names(names, what)], len(endpoints), what)
    return tuple(old._replace(name=new.name) for new, old in zip(named, endpoints, strict=True))


class Signature(NamedTuple):
    """The inputs and outputs of a file. An imported model remembers them, so that its exports can replace that file."""

    inputs: tuple[Endpoint, ...]
    outputs: tuple[Endpoint, ...]

    @classmethod
    def checked(cls, stored: Any, inputs: int, outputs: int) -> Self:
        """The signature that a model file holds, for so many inputs and outputs. None gives "input" and "output"."""
        if stored is None:
            return cls(_numbered("input", inputs), _numbered("output", outputs))
        return cls(_checked(stored[0], inputs, "the input names"), _checked(stored[1], outputs, "the output names"))

    @property
    def has_wide_integers(self) -> bool:
        """Whether an input has an integer type with values that float32 cannot hold."""
        return any(endpoint.dtype in _WIDE_INTEGERS for endpoint in self.inputs)

    def renamed(self, input_names: str | Sequence[str] | None, output_names: str | Sequence[str] | None) -> "Signature":
        """The same with the names that a user gives. None keeps the present ones."""
        result = Signature(
            _renamed(self.inputs, input_names, "input_names"), _renamed(self.outputs, output_names, "output_names")
        )
        names = [endpoint.name for endpoint in (*result.inputs, *result.outputs)]
        if result != self and len(set(names)) < len(names):
            raise ValueError(f"the names of the inputs and outputs must all differ, but they are {names}")
        return result


def check_integers(arrays: Sequence[Array], signature: Signature, what: str) -> None:
    """Refuse whole numbers that the file computes with exactly, but that float32 would round."""
    for array, endpoint in zip(arrays, signature.inputs, strict=True):
        if endpoint.dtype in _WIDE_INTEGERS and array.size:
            problem = f"the model computes with {endpoint.name!r} in float32, which counts only to {MAX_FLOAT_ROWS:,}"
            check_range(array, what, -MAX_FLOAT_ROWS, MAX_FLOAT_ROWS, problem)
