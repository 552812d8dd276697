"""Converting users' data, in any of the usual containers, to a plain NumPy array."""

import math
import sys
from numbers import Complex, Number, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

REAL_KINDS = "fiub"  # NumPy's codes for floats, signed and unsigned integers, and booleans
MAX_DENSIFIED = 2**30  # the most elements of a sparse matrix, whose dense form can be vastly larger than it is
_MAX_EXACT_INTEGER = 2**53  # in float64
_QUOTED_CHARACTERS = 40  # of a text in an error


def real_array(value: Any, what: str) -> NDArray[Any]:
    """`value` as an array of floats, integers or booleans, without a copy where it already is one.

    This takes nested lists, pandas frames and Series, SciPy's sparse matrices, PyTorch's tensors and anything with
    `__array__`. Missing values (None and `pd.NA`) become NaN. Masked values are refused, because NumPy would expose
    what they hide. `what` names the value in errors.
    """
    if type(value) is np.ndarray and value.dtype.kind in REAL_KINDS:
        return value
    # These libraries are no dependencies, and a value can only be theirs if the user has imported them.
    pandas, sparse, torch = map(sys.modules.get, ("pandas", "scipy.sparse", "torch"))
    if torch and isinstance(value, torch.Tensor):  # NumPy refuses parameters, bfloat16 and other devices.
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if pandas and isinstance(value, pandas.DataFrame):
        return _from_frame(value, what)
    if sparse and sparse.issparse(value):
        return _from_sparse(value, what)
    if isinstance(value, list | tuple):
        value = _with_plain_items(value, what)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{what} must be rows or samples of one shape, so pad any sequences: {error}") from None
    if array.dtype.kind not in REAL_KINDS + "O":
        raise TypeError(f"{what} must be an array of real numbers, not {type(value).__name__} of {array.dtype}")
    _refuse_masked(array, what)
    array = np.asarray(array)
    return _from_objects(array, what) if array.dtype.kind == "O" else array


def is_series(value: object) -> bool:
    """Whether `value` is a pandas Series, for callers that must go by its index and not by its order."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series)


def _from_frame(frame: Any, what: str) -> NDArray[Any]:
    types = set(frame.dtypes)
    if len(types) <= 1 and all(isinstance(dtype, np.dtype) and dtype.kind in REAL_KINDS for dtype in types):
        return np.asarray(frame)
    # As a whole, a frame of mixed types would become one Python object for each value.
    columns = [real_array(column, f"column {name!r} of {what}") for name, column in frame.items()]
    if len({column.shape for column in columns}) > 1:
        raise ValueError(f"the cells of {what} must all have one shape; pass a column that holds arrays on its own")
    return np.stack(columns, axis=1)


def _from_sparse(matrix: Any, what: str) -> NDArray[Any]:
    if math.prod(matrix.shape) > MAX_DENSIFIED:
        raise ValueError(
            f"{what} is a sparse matrix of shape {matrix.shape}, and at most {MAX_DENSIFIED:,} values are made dense "
            "at once; pass a slice of its rows at a time, or a stream of such batches"
        )
    return real_array(matrix.toarray(), what)


def _is_number(kind: type) -> bool:
    """Whether a type holds a real number. `Decimal` does, although it is registered only as a `Number`."""
    return issubclass(kind, Real | np.bool_) or (issubclass(kind, Number) and not issubclass(kind, Complex))


def _is_nested(kind: type) -> bool:
    """Whether a type is a container of numbers."""
    is_array = hasattr(kind, "__array__") or (kind.__module__.startswith("scipy.sparse.") and hasattr(kind, "toarray"))
    return issubclass(kind, list | tuple) or (is_array and not issubclass(kind, np.generic))


def _with_plain_items(items: list[Any] | tuple[Any, ...], what: str) -> Any:
    """Convert the arrays inside a list one by one, because NumPy would drop their masks."""
    if not any(_is_nested(kind) for kind in set(map(type, items)) - {np.ndarray}):
        return items
    return [
        _with_plain_items(item, f"{what}[{position}]")
        if isinstance(item, list | tuple)
        else real_array(item, f"{what}[{position}]")
        for position, item in enumerate(items)
    ]


def _refuse_masked(array: NDArray[Any], what: str) -> None:
    mask = getattr(array, "mask", None)
    if mask is not None and mask.any():
        position = ", ".join(map(str, np.unravel_index(np.argmax(mask), mask.shape)))
        raise ValueError(
            f"{what} is masked{position and f' at [{position}]'}, so it has no value there; remove such samples, or "
            "say what stands for them with .filled(value), which for labels can be the loss's ignore_label"
        )


def _from_objects(array: NDArray[Any], what: str) -> NDArray[Any]:
    """Convert an array of Python objects, as in a row of a frame of mixed types or a column of arrays."""
    if array.shape == () and array.item() is None:
        raise TypeError(f"{what} must be an array of real numbers, not None")
    kinds = set(map(type, array.flat))
    if array.ndim and any(map(_is_nested, kinds)):
        return real_array(array.tolist(), what)
    missing = {type(None), type(getattr(sys.modules.get("pandas"), "NA", None))}
    if wrong := {kind for kind in kinds - missing if not _is_number(kind)}:
        item = next(item for item in array.flat if type(item) in wrong)
        found = f"a {type(item).__name__}"
        if isinstance(item, str):
            advice = "encode categories as numbers, as pd.get_dummies and pd.factorize do"
            found = f"the text {item[:_QUOTED_CHARACTERS]!r}; {advice}"
        raise TypeError(f"{what} must be an array of real numbers, but {'holds' if array.ndim else 'is'} {found}")
    if kinds & missing:
        array = np.array([math.nan if type(item) in missing else item for item in array.flat]).reshape(array.shape)
    all_integers = bool(kinds) and all(issubclass(kind, int | np.integer) for kind in kinds)
    floats = array.astype(np.float64)
    return floats.astype(np.int64) if all_integers and np.abs(floats).max() < _MAX_EXACT_INTEGER else floats
