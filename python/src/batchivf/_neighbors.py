"""A search's results, column by column."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from batchivf._call import OUTPUTS

if TYPE_CHECKING:
    import pandas
    import pyarrow

# By the name in pg_type.  These become NumPy's own types; the rest stay Python objects.
NUMPY_TYPES = {
    "bool": "bool",
    "int2": "int16",
    "int4": "int32",
    "int8": "int64",
    "float4": "float32",
    "float8": "float64",
}
ARROW_TYPES = NUMPY_TYPES | {
    "bpchar": "string",
    "bytea": "binary",
    "date": "date32",
    "text": "string",
    "timestamp": "timestamp[us]",
    "varchar": "string",
}


@dataclass(frozen=True)
class Neighbors:
    """A row for each neighbour, ordered by query_index and then rank, which both count from 1.

    `found["id"]` is a column, by name.  One of numbers that has NULLs is a masked array.
    """

    columns: dict[str, NDArray[Any]]
    types: dict[str, str]
    queries: range
    """The query_index of each query that was searched, whether or not it has rows."""
    k: int | None = None
    """The most rows that a query may have, if there is such a limit."""

    def __len__(self) -> int:
        return len(self.query_index)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name]

    @property
    def query_index(self) -> NDArray[np.int64]:
        return self.columns["query_index"]

    @property
    def rank(self) -> NDArray[np.int32]:
        return self.columns["rank"]

    @property
    def distance(self) -> NDArray[np.float64]:
        return self.columns["distance"]

    def to_arrow(self) -> "pyarrow.Table":
        """Return an Arrow table, whose types follow the columns' and not their values."""
        import pyarrow

        return pyarrow.table(
            {name: arrow_column(values, self.types[name]) for name, values in self.columns.items()}
        )

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a data frame.  Numbers and booleans with NULLs have pandas' nullable types."""
        import pandas

        def series(values: NDArray[Any]) -> "pandas.Series":
            if not isinstance(values, np.ma.MaskedArray):
                return pandas.Series(values)
            return pandas.Series(pandas.array(values.data)).mask(values.mask)

        return pandas.DataFrame({name: series(values) for name, values in self.columns.items()})

    def to_matrices(self, column: str | None = None) -> tuple[NDArray[np.float32], NDArray[Any]]:
        """Return (distances, ids) with a row of k for each query, as FAISS's search() does.

        The ids are those of `column`, which may be left out if only one was fetched.  Where a
        query has fewer than k rows, the distance is infinity, and the id is -1 if the column has
        integers and no NULLs, else None.
        """
        if column is None:
            fetched = [name for name in self.columns if name not in OUTPUTS]
            if len(fetched) != 1:
                raise ValueError(f"say which of the columns {fetched} has the ids")
            [column] = fetched
        values = self.columns[column]
        shape = len(self.queries), int(self.rank.max(initial=0) if self.k is None else self.k)
        places = self.query_index - self.queries.start, self.rank - 1
        distances = np.full(shape, np.inf, np.float32)
        distances[places] = self.distance
        if values.dtype.kind == "i" and not np.ma.is_masked(values):
            ids = np.full(shape, -1, np.int64)
        else:
            ids, values = np.full(shape, None), np.fromiter(values.tolist(), object, len(values))
        ids[places] = values
        return distances, ids


def numpy_column(values: Sequence[Any], type_name: str) -> NDArray[Any]:
    objects = np.fromiter(values, object, len(values))
    if type_name not in NUMPY_TYPES:
        return objects
    nulls = objects == np.array(None)
    objects[nulls] = 0
    numbers = objects.astype(NUMPY_TYPES[type_name])
    return np.ma.MaskedArray(numbers, nulls) if nulls.any() else numbers


def arrow_type(type_name: str) -> "pyarrow.DataType | None":
    import pyarrow

    if type_name.startswith("_"):
        element = arrow_type(type_name[1:])
        return None if element is None else pyarrow.list_(element)
    if type_name == "timestamptz":
        return pyarrow.timestamp("us", "UTC")
    return pyarrow.type_for_alias(ARROW_TYPES[type_name]) if type_name in ARROW_TYPES else None


def arrow_column(values: NDArray[Any], type_name: str) -> "pyarrow.Array":
    import pyarrow

    known = arrow_type(type_name)
    if known is None:
        as_json = type_name in ("json", "jsonb") or type_name.startswith("_")
        write = (lambda value: json.dumps(value, default=str)) if as_json else str
        return pyarrow.array([None if v is None else write(v) for v in values], pyarrow.string())

    # PostgreSQL's array types do not say how many levels they have.
    inner = next((value[0] for value in values if value), None) if type_name[0] == "_" else None
    while isinstance(inner, list):
        known, inner = pyarrow.list_(known), inner[0]
    return pyarrow.array(values, known)
