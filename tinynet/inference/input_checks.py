"""Users' arrays as samples for a model: what is accepted, and what is said when they do not fit."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tinynet._util.arrays import real_array
from tinynet._util.threads import get_threads
from tinynet.ir.tensor import Array, Shape

_SCAN_VALUES = 2**17  # checked at a time: stays in cache, and memory stays bounded
_THREAD_BYTES = 2**23
_SCAN_THREADS = 4  # more would only queue for the GIL
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_array(value: Any, what: str) -> Array:
    """`real_array`, with a first axis that counts samples."""
    array = real_array(value, what)
    if not array.ndim:
        raise ValueError(f"{what} must have a first axis that counts samples, but is one number")
    return array


def as_tuple(value: Any, count: int, what: str) -> Sequence[Any]:
    """One item for each of a model's `count` inputs or outputs."""
    if count == 1:
        return (value,)
    if not isinstance(value, list | tuple) or len(value) != count:
        raise ValueError(f"{what} must be a list or tuple of {count} items, one for each of the model's")
    return value


def as_samples(value: Any, shape: Shape, what: str, *, any_size: bool = False) -> Array:
    """A view of (samples, *shape). A lone channel axis may be missing; with `any_size`, spatial sizes may differ."""
    array = as_array(value, what)
    given = array.shape[1:]
    if given == shape:
        return array
    last = given[-1:] == shape[:1] and len(given) == len(shape) > 1
    moved = last and given[:-1] == shape[1:]

    def fits(candidate: Shape) -> bool:
        return candidate == shape or (any_size and len(candidate) == len(shape) and candidate[0] == shape[0])

    if 0 not in given and not moved:
        if shape and fits(given):
            return array
        if shape[:1] == (1,) and fits((1, *given)):
            return array[:, None]
        if not shape and given == (1,):
            return array[:, 0]
    hint = ""
    if last:
        hint = f"; it looks channels-last, so pass {what}.transpose{(0, len(shape), *range(1, len(shape)))}"
    elif array.shape == shape or (1, *array.shape) == shape:
        hint = f"; for a single sample, pass {what}[None]"
    raise ValueError(f"{what} must have shape ({', '.join(map(str, ('N', *shape)))}), but has {array.shape}{hint}")


def common_length(arrays: Sequence[Array]) -> int:
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) > 1:
        raise ValueError(f"inputs and targets must have one row for each sample, but have {lengths} rows")
    return lengths[0]


def sample_chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """A few whole samples at a time, each piece with the number of its first."""
    step = max(1, _SCAN_VALUES * len(array) // max(1, array.size))
    for start in range(0, len(array), step):
        yield start, array[start : start + step]


def _holds(array: Array, test: Callable[[Array], object]) -> bool:
    """Whether every piece passes. One core cannot read memory at full speed, so a large array takes a few."""

    def scan(part: Array) -> bool:
        return all(test(piece) for _, piece in sample_chunks(part))

    if array.nbytes < 2 * _THREAD_BYTES or get_threads() == 1:
        return scan(array)
    from concurrent.futures import ThreadPoolExecutor

    parts = np.array_split(array, array.nbytes // _THREAD_BYTES)  # many, so that Ctrl-C need not wait for all
    with ThreadPoolExecutor(min(get_threads(), _SCAN_THREADS)) as pool:
        return all(pool.map(scan, parts))


def check_values(array: Array, what: str, good: Callable[[Array], Array], problem: str) -> None:
    """Name the first sample that has a value which is not `good`."""
    if not _holds(array, lambda part: good(part).all()):
        start, part = next((start, part) for start, part in sample_chunks(array) if not good(part).all())
        position = np.unravel_index(np.argmin(good(part)), part.shape)
        raise ValueError(f"sample {start + position[0]} of {what} holds {part[position]}: {problem}")


def check_range(array: Array, what: str, low: float, high: float, problem: str) -> None:
    if not _holds(array, lambda part: low <= float(part.min()) <= float(part.max()) <= high):  # NaN fails too
        check_finite(array, what)
        check_values(array, what, lambda part: (part >= np.float64(low)) & (part <= np.float64(high)), problem)


def check_finite(array: Array, what: str) -> None:
    if array.dtype.kind == "f":
        good = np.isfinite if array.itemsize <= 4 else lambda part: np.abs(part) <= _FLOAT32_MAX
        check_values(array, what, good, "every value must be finite in float32; remove or replace such samples")
