"""Parameters that have one value for each query."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchivf._batch import Batch, as_batch, is_single
from batchivf._containers import column_names


@dataclass(frozen=True, eq=False)
class Each:
    """What each() returns: the values, or the name of the column that will bring them."""

    values: Sequence[Any] = field(default=(), repr=False)
    column: str | None = None

    def resolve_expression(self, *_: Any, **__: Any) -> Any:
        """Django takes whatever has this method for an expression."""
        from batchivf._django_each import EachValue

        return EachValue(self)


def each(values: Any) -> Each:
    """Mark a filter's parameter as having one value for each query, in the queries' order.

    `values` is a list, a NumPy array, or a pandas or Arrow column.  In a stream, Ray or Spark it
    may be the name of a column that stands beside the vectors.
    """
    return Each(column=values) if isinstance(values, str) else Each(as_list(values))


def from_numpy(value: Any) -> Any:
    """Turn NumPy's arrays and scalars into Python's, and leave other values as they are."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    # Times finer than Python's would become integers.
    if value.dtype.name.endswith("64[ns]"):
        value = value.astype(f"{value.dtype.kind}8[us]")
    return value.tolist()


def as_list(column: Any) -> list[Any]:
    """Copy a column as Python's values, with None for those that it marks as missing."""
    column = from_numpy(column)
    if isinstance(column, str | bytes | Mapping | Set) or not isinstance(column, Iterable):
        raise TypeError(f"each() needs a sequence of values, not {type(column).__name__}")
    if hasattr(column, "columns"):
        raise TypeError("each() needs one column, not a table")
    if hasattr(column, "to_pylist"):
        return list(column.to_pylist())
    if hasattr(column, "isna"):
        column = [None if gap else value for value, gap in zip(column, column.isna(), strict=True)]
    return [from_numpy(value) for value in column]


def wrong_length(name: str, values: int, queries: int | str) -> ValueError:
    return ValueError(f"{name} needs one value for each query: it has {values}, for {queries}")


def fit(params: Sequence[Any], batch: Batch, multivector: bool) -> list[Any]:
    """Check each() against one call's batch, which is one query if it may be a multivector."""
    counts = (len(batch), 1) if multivector and batch.values.ndim == 2 else (len(batch),)
    for param in params:
        if isinstance(param, Each) and param.column is not None:
            raise TypeError(
                f"each({param.column!r}) names a column, which only a stream has: pass its values"
            )
        if isinstance(param, Each) and len(param.values) not in counts:
            raise wrong_length("each()", len(param.values), len(batch))
    # A batch of nothing but NULL queries is sent as an empty one.
    return [Each() if isinstance(param, Each) and not batch.given else param for param in params]


class StreamParams:
    """Holds each query's values from when a stream brings it until its micro-batch is sent."""

    def __init__(self, params: Sequence[Any]) -> None:
        self.params = params
        self.waiting = {param: deque(param.values) for param in params if isinstance(param, Each)}
        self.columns = {param: param.column for param in self.waiting if param.column is not None}

    def read(self, items: Iterable[Any], vector: str | None, multivector: bool) -> Iterator[Batch]:
        """Yield each item's queries, and keep its values."""
        count = 0
        for item in items:
            queries = self.vectors(item, vector)
            batch = as_batch(queries, multivector, count + 1)
            count += len(batch)
            for param, name in self.columns.items():
                values = as_list([item[name]] if is_single(queries, batch) else item[name])
                if len(values) != len(batch):
                    raise wrong_length(f"column {name!r}", len(values), len(batch))
                self.waiting[param].extend(values)
            for param in self.waiting.keys() - self.columns:
                if len(param.values) < count:
                    raise wrong_length("each()", len(param.values), f"at least {count}")
            yield batch
        for param in self.waiting.keys() - self.columns:
            if len(param.values) > count:
                raise wrong_length("each()", len(param.values), count)

    def vectors(self, item: Any, vector: str | None) -> Any:
        """Return the item's queries: itself, or the column of a table that holds them."""
        wanted = [*self.columns.values(), *([] if vector is None else [vector])]
        if not wanted:
            return item
        names = column_names(item)
        if names is None:
            raise TypeError(
                f"to have a column {wanted[0]!r}, the stream's items must be dicts, data frames "
                f"or Arrow tables, not {type(item).__name__}"
            )
        for name in wanted:
            if name not in names:
                raise ValueError(f"an item of the stream has no column {name!r}")
        others = [name for name in names if name not in wanted] if vector is None else [vector]
        if len(others) != 1:
            raise ValueError(f"say which of the columns {names} has the queries, with vector=")
        return item[others[0]]

    def take(self, count: int) -> list[Any]:
        """Return the parameters of the next `count` queries."""
        taken = {
            param: Each([values.popleft() for _ in range(count)])
            for param, values in self.waiting.items()
        }
        return [taken[param] if isinstance(param, Each) else param for param in self.params]
