"""Vectors as people hold them (NumPy, pandas, Arrow, pgvector, text) as lists and arrays.

pandas and Arrow are optional, so their objects are known by their attributes.
"""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# float32, or uint8 for bits and bytes, which would otherwise be four times as much to send.
Numbers = NDArray[Any]

Packed = bytes | bytearray

AS_JSON = str.maketrans("{}NUL", "[]nul", "\N{BYTE ORDER MARK}")


def column_names(table: Any) -> list[str] | None:
    """Name the columns of a mapping, a data frame or an Arrow table; None for anything else."""
    if isinstance(table, Mapping):
        return list(table)
    names = getattr(table, "column_names", None)
    names = getattr(table, "columns", None) if names is None else names
    return None if names is None else list(names)


def is_gap(value: Any) -> bool:
    """Is it what stands in a column where a vector is missing?"""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ == "NAType"


def from_text(text: str) -> Any:
    """Read a vector or a batch as pgvector, PostgreSQL or JSON writes it, or a bit string."""
    if text and not text.strip("01"):
        return np.frombuffer(text.encode(), np.uint8) == ord("1")
    try:
        value = json.loads(text.translate(AS_JSON))
    except ValueError:
        value = text
    if not isinstance(value, list | None):
        raise ValueError(
            f"{reprlib.repr(text)} is not a vector: write finite numbers in brackets, "
            "with commas between them, as in '[1,2.5,3]'"
        )
    return value


def from_masked(array: Any) -> Any:
    """A query that is masked as a whole is missing."""
    if not np.ma.is_masked(array):
        return np.ma.getdata(array)
    if array.mask.all():
        return [None] * len(array) if array.ndim > 1 else None
    if array.ndim == 1 and array.dtype != object:
        raise ValueError("a query must not have masked elements")
    return list(array)


def from_arrow(array: Any) -> Any:
    """NumPy has no NULL: converted directly, one would become NaN or whatever lies under it."""
    if hasattr(array, "chunks"):
        array = array.combine_chunks()
    if array.null_count:
        present = iter(from_arrow(array.drop_null()))
        return [next(present) if valid else None for valid in array.is_valid().to_pylist()]
    elements = getattr(array, "storage", array)
    while hasattr(elements, "value_lengths"):
        elements = elements.flatten()
        if elements.null_count:
            return array.to_pylist()
    if hasattr(array, "to_numpy_ndarray") and len(array):
        return array.to_numpy_ndarray()
    return array.to_numpy(zero_copy_only=False)


def from_table(table: Any, names: list[str]) -> Any:
    """Read a table with a column for each dimension, or whose only column holds the vectors."""
    if len(names) == 1 and is_nested(column := unwrap(table[names[0]])):
        return column
    values = np.asarray(table)
    if hasattr(table, "isna"):
        gaps = np.asarray(table.isna())
    elif hasattr(table, "column_names"):
        gaps = np.transpose([column.is_null() for column in table.columns])
    else:
        return values
    return np.where(gaps, np.array(None), values).tolist() if gaps.any() else values


def unwrap(value: Any) -> Any:
    """Take off one container, leaving a list or a NumPy array, with None for what is missing."""
    if isinstance(value, np.ma.MaskedArray):
        return from_masked(value)
    if isinstance(value, np.ndarray | list | tuple | Mapping):
        return value
    if is_gap(value):
        return None
    if isinstance(value, str):
        return from_text(value)
    if isinstance(value, Packed):
        return np.frombuffer(value, np.uint8)
    if hasattr(value, "as_py"):
        return unwrap(value.as_py())
    if (names := column_names(value)) is not None:
        return from_table(value, names)
    if hasattr(value, "null_count") and hasattr(value, "to_pylist"):
        return from_arrow(value)
    if hasattr(value, "isna") and (gaps := value.isna()).any():
        return [None if gap else item for item, gap in zip(value, gaps, strict=True)]
    return value.to_numpy() if hasattr(value, "to_numpy") else value


def is_nested(value: Any) -> bool:
    """Is it a container of vectors that NumPy has not laid out as one block?"""
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "OUT" or value.ndim == 0:
            return False
    elif not isinstance(value, list | tuple):
        return False
    for item in value:
        if not is_gap(item):
            return isinstance(item, str | Packed) or not np.isscalar(item)
    # Nothing but NaNs is a bad vector, and not a column of missing ones.
    return not len(value) or not all(isinstance(item, float) for item in value)


def is_null(query: Any) -> bool:
    """As in SQL, a query is also NULL if all its elements are."""
    if isinstance(query, list | tuple | np.ndarray) and np.iterable(query):
        return len(query) > 0 and all(map(is_null, query))
    return is_gap(query) and not isinstance(query, float)


def numbers(value: Any) -> Numbers:
    """Read numbers, at any depth, that have no gaps."""
    value = unwrap(value)
    array = np.asarray([unwrap(item) for item in value] if is_nested(value) else value)
    if array.dtype == object and any(map(is_null, array.flat)):
        raise ValueError("a query must not contain None")
    if array.dtype.kind not in "bfiuO" or array.ndim == 0:
        raise TypeError(f"queries must be arrays of numbers, not {type(value).__name__}")
    small = array.dtype in (np.bool_, np.uint8)
    with np.errstate(over="ignore"):
        return array.astype(np.uint8 if small else np.float32, copy=False)
