"""Telling apart things of the same name."""

from collections.abc import Container


def unique_name(name: str, taken: Container[str]) -> str:
    """Return `name` or, if that is taken, the first free one of `name#2`, `name#3` and so on."""
    result, number = name, 1
    while result in taken:
        number += 1
        result = f"{name}#{number}"
    return result
