"""Telling a raw table's numeric columns from its categorical ones, and reading each kind into an array."""

import datetime
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import _safe_indexing, check_array

from tinynet._util.arrays import REAL_KINDS
from tinynet.ir.tensor import Array

_CATEGORICAL_DTYPES = ("category", "Categorical", "Enum")  # How the names begin, in pandas and in Polars.
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# A number with a currency, a percent sign, a decimal comma or separators between its thousands.
_FORMATTED_NUMBER = re.compile(r"[-+(]?[$€£¥]? ?-?(\d{1,3}([,.' ]\d{3})+|\d+)([.,]\d+)? ?[%$€£¥]?\)?")
_MOSTLY = 0.9  # With this share of numbers among its many distinct values, a column is taken for a spoilt numeric one.
_MANY_VALUES = 20
LARGEST_NUMBER = 1e100  # A column's variance must stay finite.
_MAX_SPARSE_VALUES = 2**28


class Columns(NamedTuple):
    """A table's values, by the kind of their column."""

    numbers: Array  # float64 (rows, numeric columns), with NaN where a value is missing
    categories: Array  # objects (rows, categorical columns): text, or None where a value is missing

    def rows(self, kept: Array) -> "Columns":
        """Return the rows that a mask selects."""
        return Columns(self.numbers[kept], self.categories[kept])


def _is_frame(table: object) -> bool:
    """Return whether a table has a type for each column, as the data frames of pandas and Polars do."""
    return hasattr(table, "columns") and hasattr(table, "dtypes")


def as_table(table: Any) -> Any:
    """Return a frame as it is, and anything else as a dense 2-D array. Refuse an empty one."""
    # On a small table, `check_array` takes a good part of the time of a fit.
    is_ready = _is_frame(table) or (type(table) is np.ndarray and table.ndim == 2 and _is_plain(table))
    if is_ready and all(table.shape):
        return table
    if issparse(table):
        if math.prod(table.shape) > _MAX_SPARSE_VALUES:
            raise ValueError(
                f"X is a sparse matrix of shape {table.shape}, which has over {_MAX_SPARSE_VALUES:,} values when it is "
                "made dense; use fewer columns, as with TruncatedSVD"
            )
        return table.toarray()
    if isinstance(table, np.ma.MaskedArray):
        table = np.where(np.ma.getmaskarray(table), None, table.data)  # type: ignore[call-overload]
    if isinstance(table, list | tuple) and np.asarray(table).dtype.kind not in REAL_KINDS:
        table = np.array(table, object)  # NumPy would otherwise turn a NaN beside text into "nan".
    return check_array(table, dtype=None, ensure_all_finite=False)


def is_missing(value: Any) -> bool:
    """Return whether a value is None, NaN, NaT, NA or blank text."""
    if isinstance(value, str):
        return not value.strip()
    equals_itself = value == value  # False for NaN and NaT, and NA for pandas' NA.
    return value is None or not (equals_itself is True or equals_itself is np.True_)


def _as_number(value: Any) -> float:
    """Return a value as a float. A time is in seconds since 1970, and a duration in seconds."""
    if is_missing(value):
        return np.nan
    if isinstance(value, str) and _ISO_DATE.match(value):
        value = datetime.datetime.fromisoformat(value.rstrip())
    if isinstance(value, str) and "_" in value:  # Python would read the code "2_1" as 21.
        raise ValueError(f"could not convert string to float: {value!r}")
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, datetime.datetime):  # Without a zone it is taken for UTC, as NumPy's times are.
        return value.replace(tzinfo=value.tzinfo or datetime.UTC).timestamp()
    if isinstance(value, datetime.date):
        return _as_number(datetime.datetime.combine(value, datetime.time()))
    return float(value)


def _as_numbers(values: Array) -> Array:
    """Return a column as float64, or raise `ValueError` or `TypeError`."""
    if values.dtype.kind in REAL_KINDS:
        return values.astype(np.float64, copy=False)
    if values.dtype.kind in "Mm":
        durations = values - np.datetime64(0, "s") if values.dtype.kind == "M" else values
        return np.asarray(durations / np.timedelta64(1, "s"))
    return np.fromiter(map(_as_number, values), np.float64, len(values))


def _is_number(value: Any) -> bool:
    try:
        _as_number(value)
    except (ValueError, TypeError):
        return False
    return True


def _as_category(value: Any) -> str | None:
    """Return a category's name. 1 and 1.0 are the same, since one missing value turns integers into floats."""
    if is_missing(value):
        return None
    is_whole_float = isinstance(value, float | np.floating) and value.is_integer()
    return str(int(value) if is_whole_float else value)


def _column(table: Any, position: int) -> Array:
    column = _safe_indexing(table, position, axis=1)
    has_zone = getattr(getattr(column, "dtype", None), "tz", None)  # Such times would become an object each.
    values = np.asarray(column, "datetime64[us]" if has_zone else None)
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported, but {_label(table, position)} holds some")
    return values


def _label(table: Any, position: int) -> str:
    return f"column {table.columns[position] if _is_frame(table) else position!r} of X"


def _is_plain(table: Any) -> bool:
    """Return whether a table is all of NumPy's real types, so that it can be converted in one piece."""
    dtypes = table.dtypes if _is_frame(table) else [table.dtype]
    return all(isinstance(dtype, np.dtype) and dtype.kind in REAL_KINDS for dtype in dtypes)


def _holds_categories(table: Any, position: int) -> bool:
    """Return whether a column is categorical. Refuse one that looks like numbers spoilt by text or formatting."""
    if _is_frame(table) and str(_safe_indexing(table, position, axis=1).dtype).startswith(_CATEGORICAL_DTYPES):
        return True
    values = _column(table, position)
    if values.dtype.kind in REAL_KINDS + "Mm" or all(map(_is_number, values)):
        return False
    distinct = set(map(str, values))
    others = sorted(value for value in distinct if not _is_number(value))
    if len(distinct) > _MANY_VALUES and len(others) <= (1 - _MOSTLY) * len(distinct):
        raise ValueError(
            f"{_label(table, position)} holds numbers, but also {others[:3]}; replace those with NaN if they mark "
            'missing values, or give the column the dtype "category"'
        )
    formatted = [value for value in others if _FORMATTED_NUMBER.fullmatch(value.strip())]
    if len(distinct) > _MANY_VALUES and len(others) - len(formatted) <= (1 - _MOSTLY) * len(distinct):
        raise ValueError(
            f"{_label(table, position)} holds numbers that are formatted as text, such as {formatted[:3]}; convert "
            'them, as with the thousands= and decimal= of read_csv, or give the column the dtype "category"'
        )
    return True


def find_categorical(table: Any) -> list[int]:
    """Return the positions of the columns that have a categorical dtype, or hold something other than numbers."""
    return [] if _is_plain(table) else [p for p in range(table.shape[1]) if _holds_categories(table, p)]


def read_columns(table: Any, categorical: Sequence[int]) -> Columns:
    """Read a frame or a 2-D array, whose columns at the positions `categorical` are categorical."""
    rows, width = table.shape
    numeric = sorted(set(range(width)).difference(categorical))
    if not categorical and _is_plain(table):
        numbers = np.asarray(table, np.float64)
    else:
        numbers = np.empty((rows, len(numeric)))
        for index, position in enumerate(numeric):
            values = _column(table, position)
            try:
                numbers[:, index] = _as_numbers(values)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{_label(table, position)} held numbers in fit, but not now: {error}") from None
    if (too_large := np.abs(numbers) > LARGEST_NUMBER).any():
        row, index = np.argwhere(too_large)[0]
        raise ValueError(
            f"row {row} of {_label(table, numeric[index])} holds {numbers[row, index]}, which is beyond "
            f"±{LARGEST_NUMBER}; replace it with a smaller number, or with NaN if it is missing"
        )
    categories = np.empty((rows, len(categorical)), object)
    for index, position in enumerate(categorical):
        categories[:, index] = list(map(_as_category, _column(table, position)))
    return Columns(numbers, categories)
