"""The SQL of a call of batchivf_search, which every adapter shares.

SQL here is in the "format" style of psycopg and Django: %s is a value and %% a per cent sign.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
from psycopg import postgres
from psycopg.adapt import PyFormat, Transformer
from psycopg.types.json import Jsonb

from batchivf._batch import Batch

OPERATORS = {"l2": "<->", "cosine": "<=>", "ip": "<#>", "maxsim": "<@#>"}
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
    options: Mapping[str, Any] | None


class SearchArguments(TuningArguments, total=False):
    """The arguments of batchivf_search.  `params` are Python values for $1, $2 and so on."""

    filter: str | None
    params: Sequence[Any] | None


SQL_TYPES = {
    "bigint": ("k",),
    "integer": ("probes", "min_probes", "max_probes"),
    "float8": ("recall", "refine", "min_distance", "max_distance"),
    "boolean": ("exact", "skip_unindexed"),
    "text": ("filter", "metric", "filter_strategy"),
    "text[]": ("params",),
    "text::jsonb": ("options",),
}
ARGUMENT_TYPES = {name: sql_type for sql_type, names in SQL_TYPES.items() for name in names}


def quote(*names: str) -> str:
    return ".".join('"' + name.replace('"', '""').replace("%", "%%") + '"' for name in names)


def plain(value: Any) -> Any:
    """Turn what psycopg cannot send into what it can."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, tuple | set | frozenset):
        return list(value)
    return Jsonb(value) if isinstance(value, dict) else value


def as_text(value: Any) -> tuple[str | None, str | None]:
    """Return a value as PostgreSQL writes it, and its type's name if the value implies one."""
    if value is None:
        return None, None
    value = plain(value)
    dumper = Transformer().get_dumper(value, PyFormat.TEXT)
    data = dumper.dump(value)
    text = None if data is None else bytes(data).decode()
    info = postgres.types.get(dumper.oid)
    if info is None:
        return text, None
    # A small integer is an int4, as in SQL, lest arithmetic on it overflow.
    name = "int4" if info.name == "int2" else info.name
    return text, f'"{name}"' + ("[]" if dumper.oid == info.array_oid else "")


def orm_filter(sql: str, values: Sequence[Any]) -> SearchArguments:
    """Turn a condition that an ORM compiled into `filter` and `params`."""
    written = [as_text(value) for value in values]
    marks = [f"${n}::{name}" if name else f"${n}" for n, (_, name) in enumerate(written, 1)]
    return {"filter": sql % tuple(marks), "params": [text for text, _ in written] or None}


def bind_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Check the arguments' names, and give their values types that any driver can send."""
    bound: dict[str, Any] = {}
    for name, value in arguments.items():
        if name not in ARGUMENT_TYPES:
            raise TypeError(f"unknown search argument {name!r}")
        if value is None:
            bound[name] = None
        elif name == "params":
            if isinstance(value, str | bytes | Mapping):
                raise TypeError("params must be a sequence, with a value for each of $1, $2, ...")
            bound[name] = [as_text(param)[0] for param in value]
        else:
            bound[name] = json.dumps(dict(value)) if name == "options" else plain(value)
    return bound


def from_clause(
    table: str, column: str, batch: Batch, bound: Mapping[str, Any], schema: str | None = None
) -> tuple[str, list[Any]]:
    """Return "FROM batchivf_search(...) hit" and its values.  `table` is already quoted."""
    function = quote(schema, "batchivf_search") if schema else "batchivf_search"
    named = "".join(f", {name} => (%s)::{ARGUMENT_TYPES[name]}" for name in bound)
    sql = f"FROM {function}(NULL::{table}, (%s)::name, (%s)::bytea{named}) hit"
    values = [column, batch.npy(), *bound.values()]
    if batch.missing.any():
        sql += " WHERE hit.query_index <> ALL ((%s)::integer[])"
        values.append((np.flatnonzero(batch.missing) + 1).tolist())
    return sql, values


def select_keys(
    table: str, column: str, keys: Sequence[str], batch: Batch, arguments: Mapping[str, Any]
) -> tuple[str, list[Any]]:
    """Return the query that an ORM joins its model to: the outputs, then key0, key1 and so on."""
    source, values = from_clause(table, column, batch, bind_arguments(arguments))
    fields = [f"(hit.item).{quote(key)} AS key{n}" for n, key in enumerate(keys)]
    return f"SELECT {', '.join([*OUTPUTS, *fields])} {source}", values
