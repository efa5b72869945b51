"""One search on a psycopg connection: what the catalog says of the table, and the statement."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import psycopg
from numpy.typing import NDArray
from psycopg import errors
from psycopg.pq import TransactionStatus

from batchivf._batch import Batch, as_batch
from batchivf._call import DEFAULT_K, OUTPUTS, SearchArguments, bind_arguments, from_clause, quote
from batchivf._each import Each, fit
from batchivf._neighbors import NUMPY_TYPES, Neighbors, numpy_column
from batchivf._params import typed_params, untyped_params
from batchivf._steps import Request, Steps, arun, fetch, load_rows, run

if TYPE_CHECKING:
    from typing_extensions import Unpack

Connection = psycopg.Connection[Any]
AnyConnection = Connection | psycopg.AsyncConnection[Any]
Arrays = list[NDArray[Any]]
Table = str | tuple[str, str]
Columns = Sequence[str] | Mapping[str, str] | None

OUTPUT_TYPES = dict(zip(OUTPUTS, ("int4", "int4", "float8"), strict=True))
MAX_PACKED_ROWS = 1_000_000
# What the server raises when a parameter's type does not suit its place in the filter.
TYPE_ERRORS = (
    errors.AmbiguousFunction,
    errors.CannotCoerce,
    errors.DatatypeMismatch,
    errors.InvalidTextRepresentation,
    errors.UndefinedFunction,
)

# Operands have their operators' exact types, so that no schema on the path can offer a closer one.
DESCRIBE_TABLE = """
SELECT n.nspname, c.relname, a.attname, coalesce(base.typname, t.typname),
       EXISTS (SELECT FROM pg_catalog.pg_index
               WHERE indrelid = c.oid AND indisprimary AND a.attnum = ANY (indkey)),
       (SELECT nspname FROM pg_catalog.pg_extension e
        JOIN pg_catalog.pg_namespace s ON s.oid = extnamespace WHERE extname = 'batchivf')
FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
LEFT JOIN pg_catalog.pg_type base ON base.oid = t.typbasetype
WHERE c.oid = %s::pg_catalog.text::pg_catalog.regclass::pg_catalog.oid
ORDER BY a.attnum"""

# The batchivf indexes of a table, of its partitions and of whatever a view reads.
FIND_INDEXES = """
WITH RECURSIVE reached(oid) AS (
    SELECT %s::pg_catalog.text::pg_catalog.regclass::pg_catalog.oid
    UNION
    SELECT next.oid FROM reached r, LATERAL (
        SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent = r.oid
        UNION ALL
        SELECT refobjid FROM pg_catalog.pg_rewrite w JOIN pg_catalog.pg_depend ON objid = w.oid
        WHERE ev_class = r.oid
              AND classid = 'pg_catalog.pg_rewrite'::pg_catalog.regclass::pg_catalog.oid
              AND refclassid = 'pg_catalog.pg_class'::pg_catalog.regclass::pg_catalog.oid
    ) next(oid))
SELECT indexrelid::pg_catalog.regclass::pg_catalog.text,
       pg_catalog.split_part(opcname, '_', 2), attname
FROM pg_catalog.pg_index
JOIN pg_catalog.pg_opclass c ON c.oid = indclass[indnkeyatts - 1]
JOIN pg_catalog.pg_am am ON am.oid = opcmethod AND amname = 'batchivf'
LEFT JOIN pg_catalog.pg_attribute ON attrelid = indrelid AND attnum = indkey[indnkeyatts - 1]
WHERE indisvalid AND indrelid = ANY (ARRAY(SELECT oid FROM reached))
      AND (SELECT relkind FROM pg_catalog.pg_class WHERE oid = indexrelid) = 'i'"""


def unpack(data: bytes | None, type_name: str) -> NDArray[Any] | None:
    """Read a 1-D array in PostgreSQL's binary format; None if it has NULLs."""
    dtype = np.dtype(NUMPY_TYPES[type_name])
    if data is None:
        return np.empty(0, dtype)
    if any(data[4:8]):
        return None
    cells = np.frombuffer(data, [("length", ">i4"), ("value", dtype.newbyteorder(">"))], offset=20)
    return cells["value"].astype(dtype)


@dataclass(frozen=True)
class Search:
    """All of a search but its queries and its connection.  After start(), it can be pickled."""

    extension_schema: str
    table: tuple[str, str]
    column: str
    arguments: dict[str, Any]
    expressions: dict[str, str]
    types: dict[str, str]

    @staticmethod
    def describe(
        conn: AnyConnection,
        table: Table,
        column: str,
        columns: Columns,
        arguments: Mapping[str, Any],
    ) -> Steps["Search"]:
        bound = bind_arguments(arguments)
        name = table if isinstance(table, str) else quote(*table) % ()
        rows = yield from fetch(conn, DESCRIBE_TABLE, [name])
        types = {row[2]: row[3] for row in rows}
        if columns is None:
            columns = [row[2] for row in rows if row[4]] or [c for c in types if c != column]
        elif isinstance(columns, str):
            columns = [columns]
        chosen = dict(columns) if isinstance(columns, Mapping) else {c: c for c in columns}

        for wanted in (column, *chosen.values()):
            if wanted not in types:
                raise ValueError(f"{name} has no column {wanted!r}")
        if clash := next((c for c in chosen if c in OUTPUTS), None):
            raise ValueError(
                f"column {clash!r} has the name of an output: pass columns={{'name': {clash!r}}}"
            )
        if rows[0][5] is None:
            raise ValueError("this database lacks the extension: run CREATE EXTENSION batchivf")

        expressions = {output: f"hit.{output}" for output in OUTPUTS}
        output_types = dict(OUTPUT_TYPES)
        for output, source in chosen.items():
            is_vector = types[source] in ("vector", "halfvec")
            expressions[output] = f"(hit.item).{quote(source)}" + ("::real[]" if is_vector else "")
            output_types[output] = "_float4" if is_vector else types[source]
        return Search(rows[0][5], rows[0][:2], column, bound, expressions, output_types)

    @property
    def params(self) -> list[Any]:
        return self.arguments.get("params") or []

    @property
    def each(self) -> list[Each]:
        return [param for param in self.params if isinstance(param, Each)]

    def given(self, params: Sequence[Any], batch: Batch, multivector: bool = False) -> "Search":
        """Return the search with these parameters, whose each() must fit the batch."""
        return replace(self, arguments=self.arguments | {"params": fit(params, batch, multivector)})

    def start(self, conn: AnyConnection, batch: Batch) -> Steps[tuple["Search", Arrays]]:
        """Search a first batch; return the search with `params` as text, and the batch's columns.

        Parameters have the driver's types.  A filter that the driver's own query could not run
        with those, such as `name = $1` with a number, gives them its own.
        """
        typed = replace(self, arguments=typed_params(self.arguments, conn))
        values = chain(*(p.values if isinstance(p, Each) else [p] for p in self.params))
        if all(isinstance(value, str | None) for value in values):
            return typed, (yield from typed.statement(batch).execute(conn))
        # Inside a transaction, only a savepoint lets a second statement follow an error.
        idle = conn.info.transaction_status == TransactionStatus.IDLE
        with suppress(*TYPE_ERRORS):
            return typed, (yield from typed.statement(batch).execute(conn, savepoint=not idle))
        untyped = replace(self, arguments=untyped_params(self.arguments, conn))
        return untyped, (yield from untyped.statement(batch).execute(conn))

    def indexes(self, conn: AnyConnection) -> Steps[dict[str, str]]:
        """Map the indexes that may serve the search to their metrics."""
        rows = yield from fetch(conn, FIND_INDEXES, [quote(*self.table) % ()])
        # A view may rename the column, or compute it.
        rows = [row for row in rows if row[2] == self.column] or rows
        metric = self.arguments.get("metric")
        return {row[0]: row[1] for row in rows if metric is None or row[1] == metric.lower()}

    def is_multivector(self, conn: AnyConnection) -> Steps[bool]:
        """Is a 2-D array one query?"""
        if metric := self.arguments.get("metric"):
            return bool(metric.lower() == "maxsim")
        metrics = set((yield from self.indexes(conn)).values())
        if "maxsim" in metrics and len(metrics) > 1:
            raise ValueError(f"name the metric: there are indexes for {', '.join(sorted(metrics))}")
        return "maxsim" in metrics

    def statement(self, batch: Batch) -> "Statement":
        """Columns of numbers come back as one array each, which costs no Python object a row."""
        k = self.arguments.get("k", DEFAULT_K)
        packed = (
            isinstance(k, int)
            and k * len(batch) <= MAX_PACKED_ROWS
            and all(name in NUMPY_TYPES for name in self.types.values())
        )
        form = "pg_catalog.array_agg({}::pg_catalog.{})" if packed else "{}"
        fields = [form.format(sql, self.types[name]) for name, sql in self.expressions.items()]
        source, values = from_clause(
            f"NULL::{quote(*self.table)}", self.column, batch, self.arguments, self.extension_schema
        )
        return Statement(f"SELECT {', '.join(fields)} {source}", values, packed, self.types)

    def neighbors(self, columns: Sequence[NDArray[Any]], queries: range) -> Neighbors:
        named = dict(zip(self.types, columns, strict=True))
        named["query_index"] = named["query_index"].astype(np.int64) + (queries.start - 1)
        k = self.arguments.get("k", DEFAULT_K)
        return Neighbors(named, self.types | {"query_index": "int8"}, queries, k)

    def no_neighbors(self) -> Neighbors:
        return self.neighbors([numpy_column([], name) for name in self.types.values()], range(1, 1))


@dataclass(frozen=True)
class Statement:
    sql: str
    values: list[Any]
    packed: bool
    types: dict[str, str]

    def execute(self, conn: AnyConnection, savepoint: bool = False) -> Steps[Arrays]:
        result = yield Request(self.sql, self.values, self.packed, savepoint)
        types = list(self.types.values())
        if not self.packed:
            rows = load_rows(conn, result)
            return [numpy_column([row[n] for row in rows], t) for n, t in enumerate(types)]

        columns = []
        loaded = None
        for n, type_name in enumerate(types):
            column = unpack(result.get_value(0, n), type_name)
            if column is None:
                loaded = loaded or load_rows(conn, result)[0]
                column = numpy_column(loaded[n], type_name)
            columns.append(column)
        return columns


def search_steps(
    conn: AnyConnection,
    table: Table,
    column: str,
    queries: Any,
    columns: Columns,
    arguments: Mapping[str, Any],
) -> Steps[Neighbors]:
    plan = yield from Search.describe(conn, table, column, columns, arguments)
    batch = as_batch(queries)
    if plan.each:
        one_value = len(batch) > 1 and len(plan.each[0].values) == 1
        plan = plan.given(plan.params, batch, one_value and (yield from plan.is_multivector(conn)))
    plan, found = yield from plan.start(conn, batch)
    count = len(batch)
    # Rows for a second query prove, without asking the catalog, that a 2-D array was a batch.
    if batch.values.ndim == 2 and count > 1 and not np.any(found[0] > 1):
        count = len(as_batch(queries, (yield from plan.is_multivector(conn))))
    return plan.neighbors(found, range(1, count + 1))


def search(
    conn: Connection,
    table: Table,
    column: str,
    queries: Any,
    *,
    columns: Columns = None,
    **arguments: "Unpack[SearchArguments]",
) -> Neighbors:
    """Find the nearest rows of each query, in one statement of the connection's transaction.

    `table` is written as in SQL, or is a (schema, name) pair.  `queries` is a 2-D array, a
    sequence of vectors and Nones, or one vector; under maxsim each has one more level.  A vector
    may also be text, and for a bit column a bit string or packed bytes.
    `columns` are those to return, by default the primary key; a mapping renames them.
    """
    if isinstance(conn, psycopg.AsyncConnection):
        raise TypeError("on an AsyncConnection, use `await batchivf.asearch(...)`")
    return run(conn, search_steps(conn, table, column, queries, columns, arguments))


async def asearch(
    conn: psycopg.AsyncConnection[Any],
    table: Table,
    column: str,
    queries: Any,
    *,
    columns: Columns = None,
    **arguments: "Unpack[SearchArguments]",
) -> Neighbors:
    """Do what search() does, on an asyncio connection.  Cancelling the task cancels the search."""
    if not isinstance(conn, psycopg.AsyncConnection):
        raise TypeError(f"asearch() needs psycopg's AsyncConnection, not {type(conn).__name__}")
    return await arun(conn, search_steps(conn, table, column, queries, columns, arguments))
