"""A framework's table of documents: its index, and its batches as calls of batchivf_search.

All of it runs on a blocking SQLAlchemy connection, which run_sync() also gives under asyncio.
"""

import pickle
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from batchivf._batch import Batch
from batchivf._call import bind_arguments, from_clause, quote, row_of
from batchivf._each import Each, wrong_length
from batchivf._index import operator_class, storage_parameters
from batchivf._params import Param, dump_params, with_params
from batchivf.sqlalchemy import Writer, as_text, filter_dialect

# A row's distance, and then the store's fields.
Hit = tuple[Any, ...]

DESCRIBE_COLUMN = """
SELECT typname, EXISTS (
    SELECT FROM pg_catalog.pg_index
    JOIN pg_catalog.pg_opclass c ON c.oid = indclass[indnkeyatts - 1]
    JOIN pg_catalog.pg_am am ON am.oid = opcmethod AND amname = 'batchivf'
    WHERE indrelid = attrelid AND indkey[indnkeyatts - 1] = attnum AND indisvalid
          AND pg_catalog.split_part(opcname, '_', 2) = (%s)::pg_catalog.text)
FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
WHERE attrelid = (%s)::pg_catalog.text::pg_catalog.regclass AND attname = (%s)::pg_catalog.name"""


@dataclass(frozen=True)
class Condition:
    """A filter as SQL, with %s for each parameter."""

    sql: str
    params: list[Param]

    @property
    def shape(self) -> tuple[Any, ...]:
        """Conditions of one shape differ only in their values."""
        return (self.sql, *(param.sql_type for param in self.params))


def compile_condition(writer: Writer, clause: Any) -> Condition:
    if clause is None:
        return Condition("", [])
    sql, values = writer.compile(sa.select(sa.literal_column("1")).where(clause))
    return Condition(sql.partition("\nWHERE ")[2], dump_params(values, writer.adapters()))


def filter_arguments(
    arguments: Mapping[str, Any], conditions: Sequence[Condition], writer: Writer
) -> Mapping[str, Any]:
    """Add the queries' conditions, all of one shape.  A value that differs goes as each()."""
    if not conditions[0].sql:
        return arguments
    params = []
    for column in zip(*(condition.params for condition in conditions), strict=True):
        texts = [param.text for param in column]
        if len(set(texts)) == 1:
            params.append(column[0])
        else:
            [listed] = dump_params([Each(texts)], writer.adapters())
            params.append(replace(listed, sql_type=column[0].sql_type))
    marks = tuple(param.mark(n) for n, param in enumerate(params, 1))
    return with_params({**arguments, "filter": conditions[0].sql % marks}, params)


def for_each_query(filters: Any, count: int) -> Sequence[Any]:
    """Read one filter for all the queries, or each() of them."""
    if not isinstance(filters, Each):
        return [filters] * count
    if len(filters.values) != count:
        raise wrong_length("each()", len(filters.values), count)
    return filters.values


@dataclass(frozen=True)
class Store:
    """What a search needs to know of a framework's vector store."""

    table: sa.Table
    column: str
    metric: str
    fields: Sequence[str]
    clause: Callable[[Any], Any]
    """Turns one of the framework's filters into a SQLAlchemy condition, or None."""
    translates_schemas: bool = True
    """Do the framework's own statements follow the engine's schema_translate_map?"""

    def writer(self, conn: sa.Connection) -> Writer:
        schemas = conn.get_execution_options().get("schema_translate_map")
        return Writer(filter_dialect(conn.dialect), schemas if self.translates_schemas else None)

    def conditions(self, writer: Writer, filters: Sequence[Any]) -> list[Condition]:
        """Compile each distinct filter once.  Filters are dicts and models, which have no hash."""
        distinct = {id(one): one for one in filters}
        keys = {address: pickle.dumps(one) for address, one in distinct.items()}
        by_key = {keys[address]: one for address, one in distinct.items()}
        compiled = {key: compile_condition(writer, self.clause(one)) for key, one in by_key.items()}
        return [compiled[keys[id(one)]] for one in filters]

    def search(
        self,
        conn: sa.Connection,
        batch: Batch,
        ks: Sequence[int],
        filters: Sequence[Any],
        arguments: Mapping[str, Any],
        with_vectors: bool = False,
    ) -> list[list[Hit]]:
        """Return each query's hits, with one call for each k and shape of filter among them.

        `with_vectors` adds the row's vector to each hit.
        """
        writer = self.writer(conn)
        conditions = self.conditions(writer, filters)
        groups: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        for number, (k, condition) in enumerate(zip(ks, conditions, strict=True)):
            if k != 0:
                groups[k, condition.shape].append(number)

        fields = [f"(hit.item).{quote(name)}" for name in self.fields]
        fields += [f"(hit.item).{quote(self.column)}::real[]"] if with_vectors else []
        row = row_of(writer.table(self.table))
        found: list[list[Hit]] = [[] for _ in filters]
        for (k, _), members in groups.items():
            bound = bind_arguments({**arguments, "k": k, "metric": self.metric})
            source, values = from_clause(
                row,
                self.column,
                Batch(batch.values[members], batch.missing[members]),
                filter_arguments(bound, [conditions[number] for number in members], writer),
            )
            sql = f"SELECT hit.query_index, hit.distance, {', '.join(fields)} {source}"
            for hit in conn.execute(as_text(sql, values)).all():
                found[members[hit[0] - 1]].append(hit[1:])
        return found

    def describe(self, conn: sa.Connection) -> tuple[str, bool]:
        """Name the vector column's type, and say whether it has an index for the metric."""
        table = self.writer(conn).table(self.table) % ()
        row = conn.execute(as_text(DESCRIBE_COLUMN, [self.metric, table, self.column])).one()
        return row[0], row[1]

    def create_index(
        self,
        conn: sa.Connection,
        options: Mapping[str, Any],
        *,
        name: str | None = None,
        keys: Sequence[str] = (),
        include: Sequence[str] = (),
        where: str | None = None,
        concurrently: bool = False,
    ) -> None:
        """Create the extensions if need be, and the index.  `where` is SQL."""
        parameters = [
            f"{option} = {value}" for option, value in storage_parameters(options).items()
        ]
        if concurrently:
            conn.execution_options(isolation_level="AUTOCOMMIT")
        conn.execute(sa.text("CREATE EXTENSION IF NOT EXISTS batchivf_pgvector CASCADE"))
        vector = f"{quote(self.column)} {operator_class(self.describe(conn)[0], self.metric)}"
        parts = [
            "CREATE INDEX CONCURRENTLY" if concurrently else "CREATE INDEX",
            name and quote(name),
            f"ON {self.writer(conn).table(self.table)}",
            f"USING batchivf ({', '.join([*map(quote, keys), vector])})",
            include and f"INCLUDE ({', '.join(map(quote, include))})",
            parameters and f"WITH ({', '.join(parameters)})",
            where and f"WHERE ({where.replace('%', '%%')})",
        ]
        conn.execute(as_text(" ".join(str(part) for part in parts if part), []))
        conn.commit()

    def ensure_index(self, conn: sa.Connection, options: Mapping[str, Any]) -> None:
        """Create an index unless there is one, even if several processes start together."""
        # Unlike CREATE INDEX IF NOT EXISTS, this needs no ownership and no lock once it is there.
        if not self.describe(conn)[1]:
            conn.rollback()
            conn.execution_options(isolation_level="READ COMMITTED")
            conn.execute(sa.select(sa.func.pg_advisory_xact_lock(sa.func.hashtext("batchivf"))))
            if not self.describe(conn)[1]:
                self.create_index(conn, options)
