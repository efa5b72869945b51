"""The SQL of a call of batchivf_search, which every adapter shares.

SQL here is in the "format" style of psycopg and Django: %s is a value and %% a per cent sign.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from batchivf._batch import Batch
from batchivf._params import plain

OPERATORS = {
    "l2": "<->",
    "cosine": "<=>",
    "ip": "<#>",
    "maxsim": "<@#>",
    "l1": "<+>",
    "hamming": "<~>",
    "jaccard": "<%>",
}
BIT_METRICS = ("hamming", "jaccard")
OUTPUTS = ("query_index", "rank", "distance")
DEFAULT_K = 10


class TuningArguments(TypedDict, total=False):
    """The arguments of batchivf_search other than its filter.  None is SQL's NULL."""

    k: int | None
    metric: str | None
    recall: float | None
    probes: int | None
    min_probes: int | None
    max_probes: int | None
    refine: float | None
    min_distance: float | None
    max_distance: float | None
    exact: bool | None
    skip_unindexed: bool | None
    filter_strategy: str | None
    distinct_on: Any
    options: Mapping[str, Any] | None


class SearchArguments(TuningArguments, total=False):
    """The arguments of batchivf_search.  `params` are Python values for $1, $2 and so on."""

    filter: str | None
    params: Sequence[Any] | None


# Built-in types are named with their schema, since a temporary table of the same name hides them.
SQL_TYPES = {
    "bigint": ("k",),
    "integer": ("probes", "min_probes", "max_probes"),
    "pg_catalog.float8": ("recall", "refine", "min_distance", "max_distance"),
    "boolean": ("exact", "skip_unindexed"),
    "pg_catalog.text": ("filter", "metric", "filter_strategy"),
    "pg_catalog.text[]": ("params",),
    "pg_catalog.text::pg_catalog.jsonb": ("options",),
}
ARGUMENT_TYPES = {name: sql_type for sql_type, names in SQL_TYPES.items() for name in names}


def quote(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""').replace("%", "%%") + '"' for name in names)


def row_of(table: str) -> str:
    """Return a NULL of the row type of the table that `FROM table` would read.

    A cast would look the name up among types, and find the built-in `line` before a table of that
    name.  The planner drops the subquery, so it costs nothing and needs no privilege.
    """
    return f"CASE WHEN false THEN (SELECT COALESCE(t.*) FROM {table} t) END"


def may_be_multivector(bound: Mapping[str, Any]) -> bool:
    """Without the catalog, only a metric that is named rules it out."""
    return str(bound.get("metric") or "maxsim").lower() == "maxsim"


def move_distinct_on(arguments: Mapping[str, Any], name_of: Callable[[Any], str]) -> dict[str, Any]:
    """The server takes `distinct_on` as a key of `options`."""
    rest = dict(arguments)
    columns = rest.pop("distinct_on", None)
    if columns is not None:
        listed = columns if isinstance(columns, list | tuple) else [columns]
        rest["options"] = {**(rest.get("options") or {}), "distinct_on": [*map(name_of, listed)]}
    return rest


def bind_arguments(
    arguments: Mapping[str, Any], name_of: Callable[[Any], str] = str
) -> dict[str, Any]:
    """Check the arguments' names, and give all but `params` types that any driver can send.

    `name_of` gives the catalog's name for a column of `distinct_on`.
    """
    bound: dict[str, Any] = {}
    for name, value in move_distinct_on(arguments, name_of).items():
        if name not in ARGUMENT_TYPES:
            raise TypeError(f"unknown search argument {name!r}")
        if value is None:
            bound[name] = None
        elif name == "params":
            if isinstance(value, str | bytes | Mapping):
                raise TypeError("params must be a sequence, with a value for each of $1, $2, ...")
            bound[name] = list(value)
        else:
            bound[name] = json.dumps(dict(value)) if name == "options" else plain(value)
    return bound


def from_clause(
    row: str, column: str, batch: Batch, bound: Mapping[str, Any], schema: str | None = None
) -> tuple[str, list[Any]]:
    """Return "FROM batchivf_search(...) hit" and its values.  `row` has the table's type."""
    function = quote(schema, "batchivf_search") if schema else "batchivf_search"
    named = "".join(f", {name} => (%s)::{ARGUMENT_TYPES[name]}" for name in bound)
    sql = f"FROM {function}({row}, (%s)::pg_catalog.name, (%s)::pg_catalog.bytea{named}) hit"
    values = [column, batch.npy(), *bound.values()]
    if batch.missing.any():
        sql += " WHERE hit.query_index <> ALL ((%s)::integer[])"
        values.append((np.flatnonzero(batch.missing) + 1).tolist())
    return sql, values


def select_keys(
    table: str, column: str, keys: Sequence[str], batch: Batch, bound: Mapping[str, Any]
) -> tuple[str, list[Any]]:
    """Return the query that an ORM joins its model to: the outputs, then key0, key1 and so on.

    `table` and `keys` are SQL as the ORM writes it; `column` is the name in the catalog.
    """
    source, values = from_clause(row_of(table), column, batch, bound)
    fields = [f"(hit.item).{key} AS key{n}" for n, key in enumerate(keys)]
    return f"SELECT {', '.join([*OUTPUTS, *fields])} {source}", values
