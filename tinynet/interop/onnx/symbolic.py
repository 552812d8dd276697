"""Symbolic sizes: numbers that follow from the sizes of the model's inputs or from the batch size.

Each has the value that it takes at the sizes that the model is loaded for, and the formula that gives it at others.
Formulas are simplified just enough for the usual shape arithmetic to cancel, as in (H·W·C) // (H·W).
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from tinynet.ops.sizes import INPUT_SIZE, SIZE_FUNCTIONS

BATCH_SIZE = "batch"
UNKNOWN = "unknown"  # depends on its arguments in a way that has no formula
_MAX_TERMS = 200  # of a formula; a longer one becomes UNKNOWN, since sharing could make it exponentially long
_MAX_MAGNITUDE = 2**64  # of a value, so that repeated squaring cannot exhaust memory


@dataclass(frozen=True)
class Size:
    """A function of `SIZE_FUNCTIONS` on numbers and other sizes, or a leaf: an input's size or the batch size."""

    function: str
    arguments: tuple[Any, ...]
    value: Any = field(compare=False)
    is_extent: bool = field(default=False, compare=False)  # It is the size of an axis, and so never negative.

    @cached_property
    def leaves(self) -> frozenset["Size"]:
        if self.function in (INPUT_SIZE, BATCH_SIZE):
            return frozenset([self])
        return leaves_of(self.arguments)

    @cached_property
    def terms(self) -> int:
        return 1 + sum(argument.terms for argument in self.arguments if isinstance(argument, Size))

    def __add__(self, other: "Dim") -> Any:
        return apply("add", self, other)

    def __sub__(self, other: "Dim") -> Any:
        return apply("subtract", self, other) if isinstance(other, Size) else self + -other

    def __rsub__(self, other: "Dim") -> Any:
        return apply("subtract", other, self)

    def __mul__(self, other: "Dim") -> Any:
        return apply("multiply", self, other)

    def __floordiv__(self, other: "Dim") -> Any:
        return apply("floor_divide", self, other)

    def __rfloordiv__(self, other: "Dim") -> Any:
        return apply("floor_divide", other, self)

    __radd__, __rmul__ = __add__, __mul__


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[Dim, ...]


def value_of(number: Any) -> Any:
    """A number or a `Size` at the sizes that the model is loaded for."""
    return number.value if isinstance(number, Size) else number


def leaves_of(numbers: Iterable[Any]) -> frozenset[Size]:
    return frozenset().union(*(number.leaves for number in numbers if isinstance(number, Size)))


def unknown(value: Any, sources: Iterable[Any]) -> Any:
    """A number that depends on `sources` by no known formula. Using it fixes the sizes that they depend on."""
    leaves = tuple(sorted(leaves_of(sources), key=lambda leaf: leaf.arguments))
    return Size(UNKNOWN, leaves, value) if leaves else value


def _factors(number: Any) -> list[Any]:
    if isinstance(number, Size) and number.function == "multiply":
        return [factor for argument in number.arguments for factor in _factors(argument)]
    return [number]


def _exact_quotient(numerator: Dim, denominator: Dim) -> Any:
    """The quotient if each factor of the denominator cancels, and otherwise None."""
    above, below = _factors(numerator), _factors(denominator)
    for factor in below:
        if isinstance(factor, Size):
            if factor not in above:
                return None
            above.remove(factor)
    top, bottom = (math.prod(n for n in factors if not isinstance(n, Size)) for factors in (above, below))
    return None if top % bottom else math.prod((n for n in above if isinstance(n, Size)), start=top // bottom)


def _whole_operand(number: Any, function: str) -> tuple[Any, int] | None:
    """The arguments of `function`(size, whole number), if `number` has that form."""
    matches = isinstance(number, Size) and number.function == function and type(number.arguments[1]) is int
    return number.arguments if matches else None


def _simplified(function: str, a: Any, b: Any) -> Any:
    """A simpler form of a function of two whole numbers, of which one or both are symbolic, or None."""
    if function in ("add", "multiply", "equal") and not isinstance(a, Size):
        return apply(function, b, a)
    if function == "floor_divide" and (quotient := _exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Size):
        return {"subtract": 0, "equal": 1, "greater": 0, "maximum": a, "minimum": a}.get(function) if a == b else None
    if (function, b) in (("add", 0), ("multiply", 1)):
        return a
    if (function, b) in (("multiply", 0), ("remainder", 1)) or (function == "equal" and b < 0 and a.is_extent):
        return 0
    if function in ("add", "multiply") and (inner := _whole_operand(a, function)):
        return apply(function, inner[0], SIZE_FUNCTIONS[function](inner[1], b))
    if function == "floor_divide" and b > 0:  # (n // c + k) // b is (n + k·c) // (c·b), as after two strided windows
        first, offset = _whole_operand(a, "add") or (a, 0)
        if (inner := _whole_operand(first, "floor_divide")) and inner[1] > 0:
            return (inner[0] + offset * inner[1]) // (inner[1] * b)
    return None


def apply(function: str, *arguments: Any) -> Any:
    """Apply one of `SIZE_FUNCTIONS`. The result is a plain number unless it depends on a `Size`."""
    values = list(map(value_of, arguments))
    value = SIZE_FUNCTIONS[function](*values)
    if not leaves_of(arguments):
        return value
    if not abs(value) < _MAX_MAGNITUDE:
        raise ValueError(f"its arithmetic on sizes gives {value}")
    if function == "choose" and not isinstance(arguments[0], Size):
        return arguments[1:][arguments[0]]
    if function == "truncate" and type(values[0]) is int:
        return arguments[0]
    if list(map(type, values)) == [int, int] and (simpler := _simplified(function, *arguments)) is not None:
        return simpler
    size = Size(function, arguments, value)
    return size if size.terms <= _MAX_TERMS else unknown(value, arguments)


def substitute(number: Any, replacements: Mapping[Size, int]) -> Any:
    """Put numbers in the place of some leaves. Within an UNKNOWN size, they must be the leaves' present values."""
    if not isinstance(number, Size) or number.leaves.isdisjoint(replacements):
        return number
    if number in replacements:
        return replacements[number]
    arguments = [substitute(argument, replacements) for argument in number.arguments]
    return unknown(number.value, arguments) if number.function == UNKNOWN else apply(number.function, *arguments)


def unknown_leaves(number: Any) -> frozenset[Size]:
    """The leaves on which a number depends by no known formula."""
    if not isinstance(number, Size):
        return frozenset()
    return number.leaves if number.function == UNKNOWN else frozenset().union(*map(unknown_leaves, number.arguments))


def map_nested(function: Callable[[Any], Any], setting: Any) -> Any:
    """Apply a function to each number in a setting, at any depth of tuples and lists, which all become tuples."""
    if isinstance(setting, tuple | list):
        return tuple(map_nested(function, item) for item in setting)
    return function(setting)


def formula_of(number: Any) -> Any:
    """A number or a `Size` in the form that `ops.sizes` evaluates."""
    return (number.function, *map(formula_of, number.arguments)) if isinstance(number, Size) else number
