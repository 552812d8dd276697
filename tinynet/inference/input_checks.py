"""Checking the user's arrays against a model's shapes, with errors that name the sample at fault."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tinynet._util.arrays import real_array
from tinynet._util.threads import get_threads
from tinynet.ir.tensor import Array, Shape

_CHUNK_ELEMENTS = 2**17  # Checked at a time, so that temporary arrays stay in cache and memory stays bounded.
_TASK_BYTES = 2**23  # Given to a thread at a time. Many small tasks keep Ctrl-C from waiting for the whole array.
_MAX_THREADS = 4  # Starting more takes as long as they save.
_MIN_QUICK_TEST_ELEMENTS = 2**12  # For fewer, the elementwise test costs no more than the quick one.
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def as_array(value: Any, what: str) -> Array:
    """Return the value as a real array that has a first axis to count samples. `what` names it in errors."""
    array = real_array(value, what)
    if not array.ndim:
        raise ValueError(f"{what} must have a first axis that counts samples, but is one number")
    return array


def as_tuple(value: Any, count: int, what: str) -> Sequence[Any]:
    """Return one item for each of a model's `count` inputs or outputs. If there is only one, `value` is that item."""
    if count == 1:
        return (value,)
    if not isinstance(value, list | tuple) or len(value) != count:
        raise ValueError(f"{what} must be a list or tuple of {count} items, one for each of the model's")
    return value


def unlisted(x: Any, shape: Shape) -> Any:
    """Return the array of samples in `[x]`, as a list of inputs has it, unless that is a list of one sample."""
    if not isinstance(x, list | tuple) or len(x) != 1:
        return x
    given = tuple(x[0].shape) if hasattr(x[0], "shape") else as_array(x, "x").shape[1:]
    lacks_channel_axis = len(given) == len(shape) and shape[:1] == (1,) and given[:1] != (1,)
    return x[0] if len(given) > len(shape) or lacks_channel_axis else x


def repeat_scalars(items: Sequence[Any], shapes: Sequence[Shape], what: str) -> Sequence[Any]:
    """Let one number stand for all samples of an input that has a single number for each, such as a sampling rate."""
    is_scalar = [not shape and not np.ndim(item) for item, shape in zip(items, shapes, strict=True)]
    if all(is_scalar) or not any(is_scalar):
        return items
    count = len(as_array(items[is_scalar.index(False)], what))
    return [np.full(count, item) if repeats else item for item, repeats in zip(items, is_scalar, strict=True)]


def as_samples(value: Any, shape: Shape, what: str, *, any_size: bool = False) -> Array:
    """Return a view of shape (N, *shape), or raise an error that suggests the fix.

    A channel axis of size 1 may be missing. With `any_size`, the spatial sizes may differ from those in `shape`.
    """
    array = as_array(value, what)
    given = array.shape[1:]
    if given == shape:
        return array
    looks_channels_last = given[-1:] == shape[:1] and len(given) == len(shape) > 1
    is_channels_last = looks_channels_last and given[:-1] == shape[1:]

    def fits(candidate: Shape) -> bool:
        return candidate == shape or (any_size and len(candidate) == len(shape) and candidate[0] == shape[0])

    if 0 not in given and not is_channels_last:
        if shape and fits(given):
            return array
        if shape[:1] == (1,) and fits((1, *given)):
            return array[:, None]
        if not shape and given == (1,):
            return array[:, 0]
    hint = ""
    if looks_channels_last:
        hint = f"; it looks channels-last, so pass {what}.transpose{(0, len(shape), *range(1, len(shape)))}"
    elif array.shape == shape or (1, *array.shape) == shape:
        hint = f"; for a single sample, pass {what}[None]"
    raise ValueError(f"{what} must have shape ({', '.join(map(str, ('N', *shape)))}), but has {array.shape}{hint}")


def common_length(arrays: Sequence[Array]) -> int:
    """Return the number of samples, which must be the same in all arrays."""
    lengths = [len(array) for array in arrays]
    if len(set(lengths)) > 1:
        raise ValueError(f"inputs and targets must have one row for each sample, but have {lengths} rows")
    return lengths[0]


def sample_chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """Yield a few whole samples at a time, each chunk with the index of its first sample."""
    samples_per_chunk = max(1, _CHUNK_ELEMENTS * len(array) // max(1, array.size))
    for start in range(0, len(array), samples_per_chunk):
        yield start, array[start : start + samples_per_chunk]


def _all_chunks_pass(
    array: Array, test: Callable[[Array], object], quick_test: Callable[[Array], bool] | None = None
) -> bool:
    """Return whether every chunk passes. One core cannot saturate memory, so a large array is shared among a few."""

    def scan(part: Array) -> bool:
        return bool(quick_test and quick_test(part)) or all(test(chunk) for _, chunk in sample_chunks(part))

    parts = np.array_split(array, array.nbytes // _TASK_BYTES) if array.nbytes >= 2 * _TASK_BYTES else [array]
    if len(parts) == 1 or get_threads() == 1:
        return all(map(scan, parts))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(get_threads(), _MAX_THREADS)) as pool:
        return all(pool.map(scan, parts))


def check_values(
    array: Array,
    what: str,
    is_valid: Callable[[Array], Array],
    problem: str,
    quick_test: Callable[[Array], bool] | None = None,
) -> None:
    """Raise an error that names the first sample with a value that fails the elementwise test `is_valid`.

    `quick_test` may vouch for many samples in one pass, with no temporary. Where it returns False, `is_valid` decides.
    """
    if array.size < _MIN_QUICK_TEST_ELEMENTS:
        passed = bool(is_valid(array).all())
    else:
        passed = _all_chunks_pass(array, lambda chunk: is_valid(chunk).all(), quick_test)
    if not passed:
        start, chunk = next((start, chunk) for start, chunk in sample_chunks(array) if not is_valid(chunk).all())
        index = np.unravel_index(np.argmin(is_valid(chunk)), chunk.shape)
        raise ValueError(f"sample {start + index[0]} of {what} holds {chunk[index]}: {problem}")


def are_indices(chunk: Array, count: int) -> bool:
    """Return True only if the values are integers from 0 to `count` − 1. This is a `quick_test`."""
    if chunk.dtype.kind not in "iu" or not chunk.dtype.isnative:
        return False
    # Viewed as unsigned, a negative number exceeds the signed type's maximum, so one pass checks both bounds.
    largest = int(chunk.view(f"u{chunk.itemsize}").max())
    return largest < count and largest <= np.iinfo(chunk.dtype).max


def _sum_is_finite(chunk: Array) -> bool:
    """Return True only if all values are finite float32. A sum needs no temporary, and `einsum` vectorises it."""
    return chunk.dtype == np.float32 and math.isfinite(np.einsum(chunk, range(chunk.ndim), ()))


def check_range(array: Array, what: str, low: float, high: float, problem: str) -> None:
    """Raise an error that names the first sample with a value that is not finite, or else outside `low` to `high`."""
    if not _all_chunks_pass(array, lambda chunk: low <= float(chunk.min()) <= float(chunk.max()) <= high):
        check_finite(array, what)  # NaN fails the comparison too, and has a message of its own.
        check_values(array, what, lambda chunk: (chunk >= np.float64(low)) & (chunk <= np.float64(high)), problem)


def check_finite(array: Array, what: str) -> None:
    """Raise an error that names the first sample with a value that is not finite once converted to float32."""
    if array.dtype.kind == "f":
        is_valid = np.isfinite if array.itemsize <= 4 else lambda chunk: np.abs(chunk) <= _FLOAT32_MAX
        problem = "every value must be finite in float32; remove or replace such samples"
        check_values(array, what, is_valid, problem, _sum_is_finite)
