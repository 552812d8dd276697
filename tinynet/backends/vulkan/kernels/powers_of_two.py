"""Rounding sizes to powers of two, as workgroups, vector accesses and batches need them."""

import math


def next_power_of_two(size: int) -> int:
    """The smallest that is at least `size`."""
    return 1 << (size - 1).bit_length()


def power_of_two_within(size: int) -> int:
    """The largest that is at most `size`, or else 1."""
    return 1 << (max(size, 1).bit_length() - 1)


def power_of_two_dividing(size: int, most: int) -> int:
    """The largest that divides `size` and is at most `most`, or else 1."""
    return math.gcd(size, power_of_two_within(most))
