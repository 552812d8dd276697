"""Symbolic indices: quasi-affine expressions with known ranges.

An `Index` is a constant plus a weighted sum of atoms. An atom is a variable of the shader (a thread's number, a loop's
counter), or the quotient or remainder of an index and a constant. Interval analysis on this form removes divisions and
bounds checks that cannot matter, and the coefficients show when neighbouring accesses can share one vector load.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tinynet.backends.vulkan.spirv.opcodes import Glsl, Op
from tinynet.backends.vulkan.spirv.values import BOOL, FALSE, TRUE, U32, WORD_MASK, Value, glsl, u32

_serial_numbers = itertools.count()


class Atom:
    """An integer from `low` to `high` that the shader computes as `value`."""

    __slots__ = ("divisions", "high", "low", "newest", "quotient_of", "rank", "remainder_of", "value")

    def __init__(self, value: Value, low: int, high: int, newest: Atom | None = None) -> None:
        self.value, self.low, self.high = value, low, high
        self.newest: Atom = newest or self  # the latest variable that it depends on
        serial = next(_serial_numbers)
        # Sums are written oldest variable first, so that the part which a loop does not change can be hoisted.
        self.rank: tuple[int, int] = (newest.rank[0] if newest else serial, serial)
        self.quotient_of: tuple[Index, int] | None = None
        self.remainder_of: tuple[Index, int] | None = None
        # The divisions in which this is the latest variable, so that equal ones give the same atoms.
        self.divisions: dict[tuple[Terms, int, int], tuple[Index, Index]] = {}


Terms: TypeAlias = tuple[tuple[Atom, int], ...]


class Index:
    __slots__ = ("offset", "terms")

    def __init__(self, terms: Terms = (), offset: int = 0) -> None:
        self.terms, self.offset = terms, offset

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((self.terms, self.offset))

    @property
    def bounds(self) -> tuple[int, int]:
        """The smallest and the largest value that it can take."""
        low, high, _ = _analyse(self.terms)
        return low + self.offset, high + self.offset

    @property
    def step(self) -> int:
        """The largest number that divides the difference of any two of its values; 0 for a constant."""
        return _analyse(self.terms)[2]

    @property
    def value(self) -> Value:
        if not self.terms:
            return u32(self.offset)
        return _sum_value(self.terms) + self.offset if self.offset else _sum_value(self.terms)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        if not (self.terms and other.terms):
            return Index(self.terms or other.terms, self.offset + other.offset)
        return Index(_weighted_terms((self.terms, other.terms), (1, 1)), self.offset + other.offset)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index(_weighted_terms((self.terms,), (factor,)) if self.terms else (), self.offset * factor)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """Floor division, as in Python."""
        whole, rest = divmod(self.offset, divisor)
        if not self.terms:
            return Index((), whole), Index((), rest)
        known, key = self.terms[-1][0].newest.divisions, (self.terms, rest, divisor)
        if key not in known:
            known[key] = _divide(self.terms, rest, divisor)
        quotient, remainder = known[key]
        return quotient + whole, remainder

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]


ZERO = Index()
Coordinates: TypeAlias = tuple[Index, ...]


def constant(number: int) -> Index:
    return Index((), number)


def variable(value: Value, size: int) -> Index:
    """An index for a value that is known to lie in range(size) wherever its results are used."""
    return Index(((Atom(value, 0, size - 1), 1),)) if size > 1 else ZERO


def assume_below(index: Index, size: int) -> Index:
    """The same number with a tighter range, for code that only runs when `within(index, size)` holds."""
    return variable(index.value, size) if within(index, size) else index


def clamp_below(index: Index, size: int) -> Index:
    """The number itself if it lies in range(size), else size − 1."""
    return variable(glsl(Glsl.U_MIN, index.value, size - 1), size) if within(index, size) else index


@functools.lru_cache(4096)
def _analyse(terms: Terms) -> tuple[int, int, int]:
    """The smallest and the largest value of a sum, and the greatest common divisor of its weights."""
    low = sum(factor * (atom.low if factor > 0 else atom.high) for atom, factor in terms)
    high = sum(factor * (atom.high if factor > 0 else atom.low) for atom, factor in terms)
    return low, high, math.gcd(*(factor for _, factor in terms))


@functools.lru_cache(4096)
def _sum_value(terms: Terms) -> Value:
    atom, factor = terms[-1]
    last = atom.value if factor == 1 else atom.value * factor
    return _sum_value(terms[:-1]) + last if len(terms) > 1 else last


@functools.lru_cache(4096)
def _weighted_terms(parts: tuple[Terms, ...], weights: tuple[int, ...]) -> Terms:
    factors: dict[Atom, int] = {}
    for terms, weight in zip(parts, weights, strict=True):
        for atom, factor in terms:
            factors[atom] = factors.get(atom, 0) + factor * weight
    return tuple(sorted((term for term in factors.items() if term[1]), key=lambda term: term[0].rank))


def _split(terms: Terms, divisor: int) -> tuple[Terms, Terms]:
    """The terms that `divisor` divides, divided by it, and the other terms."""
    multiples = tuple((atom, factor // divisor) for atom, factor in terms if factor % divisor == 0)
    return multiples, tuple((atom, factor) for atom, factor in terms if factor % divisor)


def _divide(terms: Terms, offset: int, divisor: int) -> tuple[Index, Index]:
    """The quotient and remainder of an index whose offset lies in range(divisor)."""
    multiples, others = _split(terms, divisor)
    if multiples:
        quotient, remainder = divmod(Index(others, offset), divisor)
        return quotient + Index(multiples), remainder
    dividend = Index(terms, offset)
    low, high = dividend.bounds
    if low // divisor == high // divisor:
        return constant(low // divisor), dividend - low // divisor * divisor

    # With 0 <= fine < unit, the fine part of unit·coarse + fine never carries into a multiple of the unit.
    for unit in sorted({math.gcd(factor, divisor) for _, factor in terms} - {1}, reverse=True):
        coarse, fine_terms = _split(terms, unit)
        fine = Index(fine_terms, offset % unit)
        if not within(fine, unit):
            quotient, remainder = divmod(Index(coarse, offset // unit), divisor // unit)
            return quotient, remainder * unit + fine

    atom, factor = terms[0]
    alone = len(terms) == 1 and factor == 1 and not offset
    if alone and atom.remainder_of and atom.remainder_of[1] % divisor == 0:
        inner, modulus = atom.remainder_of
        return inner // divisor % (modulus // divisor), inner % divisor

    borrowed = min(low // divisor, 0)  # the shader divides without a sign
    dividend -= borrowed * divisor
    low, high = dividend.bounds
    if high > WORD_MASK:
        raise ValueError("a stride and a dilation this large overflow the 32-bit indices of the Vulkan back end")
    newest = terms[-1][0].newest
    rest = Atom(Value(U32, Op.U_MOD, dividend.value, u32(divisor)), 0, divisor - 1, newest)
    rest.remainder_of = dividend, divisor
    if alone and atom.quotient_of:
        inner, earlier = atom.quotient_of
        return inner // (earlier * divisor), Index(((rest, 1),))
    whole = Atom(Value(U32, Op.U_DIV, dividend.value, u32(divisor)), low // divisor, high // divisor, newest)
    whole.quotient_of = dividend, divisor
    return Index(((whole, 1),), borrowed), Index(((rest, 1),))


@functools.lru_cache(4096)
def _recombined(terms: Terms) -> Index:
    """The same sum with each n·(x // n) + x % n replaced by x."""
    factors = dict(terms)
    for atom, factor in terms:
        if atom.remainder_of:
            dividend, divisor = atom.remainder_of
            quotient = dividend // divisor
            if all(factors.get(part) == weight * factor * divisor for part, weight in quotient.terms):
                shorter = Index(terms) + (dividend - quotient * divisor - Index(((atom, 1),))) * factor
                return _recombined(shorter.terms) + shorter.offset
    return Index(terms)


def dot(coordinates: Sequence[Index], strides: Sequence[int]) -> Index:
    """The position of an element: the sum of its coordinates times the strides."""
    terms = _weighted_terms(tuple([index.terms for index in coordinates]), tuple(strides))
    return _recombined(terms) + sum([index.offset * stride for index, stride in zip(coordinates, strides, strict=True)])


@functools.lru_cache(1024)
def row_major_strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def flatten(coordinates: Sequence[Index], sizes: Sequence[int]) -> Index:
    return dot(coordinates, row_major_strides(tuple(sizes)))


def unflatten(index: Index, sizes: Sequence[int]) -> Coordinates:
    """The inverse of `flatten`. An index out of range shows in the first coordinate, which does not wrap."""
    coordinates = []
    for size in reversed(sizes[1:]):
        index, coordinate = divmod(index, size)
        coordinates.append(coordinate)
    return (index, *reversed(coordinates))[: len(sizes)]


class Bound(NamedTuple):
    """The condition 0 <= position < size."""

    position: Index
    size: int


Mask: TypeAlias = tuple[Bound, ...]  # holds where all its bounds do, so masks combine with +
NEVER = Bound(ZERO, 0)


def within(index: Index, size: int) -> Mask:
    """The condition 0 <= index < size, in a form that the elements of one aligned vector share."""
    low, high, step = _analyse(index.terms)
    offset = index.offset
    if low + offset >= 0 and high + offset < size:
        return ()
    if high + offset < 0 or low + offset >= size:
        return (NEVER,)
    if step == 1:
        return (Bound(index, size),)
    whole, rest = divmod(offset, step)
    return (Bound(Index(_split(index.terms, step)[0], whole), len(range(rest, size, step))),)


def inside(coordinates: Iterable[Index], sizes: Iterable[int]) -> Mask:
    mask: Mask = ()
    for coordinate, size in zip(coordinates, sizes, strict=True):
        mask += within(coordinate, size)
    return mask


def condition(mask: Mask) -> Value:
    if NEVER in mask:
        return FALSE
    holds = TRUE
    for position, size in dict.fromkeys(mask):
        holds &= Value(BOOL, Op.U_LESS_THAN, position.value, u32(size))  # a negative position wraps to a large one
    return holds
