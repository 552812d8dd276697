"""Validating users' arguments, so that every part of the package refuses a bad one in the same words.

Each check returns the value in its plain Python type, and raises `TypeError` or `ValueError` with `what` as its name.
"""

import math
import sys
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")

MAX_ELEMENTS = 2**31 - 1  # in one sample of a tensor, or in one parameter: kernels index with 32 bits
MAX_RANK = 6  # the most axes of one sample


def check_int(value: object, what: str, least: int = 1) -> int:
    """An integer of at least `least`. Booleans and floats are refused."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{what} must be a whole number, not {value!r}")
    number = int(value)
    if number < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return number


def check_float(value: object, what: str, least: float = -math.inf, below: float = math.inf) -> float:
    """A finite number with least <= value < below."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {value!r}")
    overflows = isinstance(value, int) and value.bit_length() >= sys.float_info.max_exp
    number = math.inf if overflows else float(value)
    if not math.isfinite(number):
        raise ValueError(f"{what} must be finite, not {number}")
    if not least <= number < below:
        bound = f"at least {least:g}" if number < least else f"below {below:g}"
        raise ValueError(f"{what} must be {bound}, not {value}")
    return number


def check_positive(value: object, what: str) -> float:
    """A finite number above 0."""
    number = check_float(value, what)
    if number <= 0:
        raise ValueError(f"{what} must be above 0, not {value}")
    return number


def check_bool(value: object, what: str) -> bool:
    """True or False, and nothing that merely converts to one."""
    if not isinstance(value, bool):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return value


def check_int_tuple(value: object, rank: int, what: str, least: int = 1) -> tuple[int, ...]:
    """An integer for each of `rank` axes. A single integer stands for all of them."""
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{what} takes one number, or one for each of {rank} axes, not {value!r}")
    return tuple(check_int(item, what, least) for item in values)


def check_shape(value: object, what: str, least: int = 1) -> tuple[int, ...]:
    """The shape of one sample. A single integer is the length of a vector."""
    values = value if isinstance(value, Sequence) and not isinstance(value, str) else (value,)
    if any(item is None for item in values):
        raise ValueError(f"{what} is the shape of one sample, without a batch axis or None, not {value!r}")
    return tuple(check_int(item, f"each size in {what}", least) for item in values)


def check_choice(name: object, choices: Mapping[str, T], what: str) -> T:
    """The entry of `choices` that a user names."""
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"unknown {what} {name!r}; choose from {', '.join(map(repr, choices))}")
    return choices[name]
