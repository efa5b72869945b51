"""SQLAlchemy 2: the index in a model, and a search that returns its instances."""

from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy import event
from sqlalchemy.orm import InstrumentedAttribute
from sqlalchemy.sql.compiler import SQLCompiler

from batchivf._batch import as_batch
from batchivf._call import OUTPUTS, SearchArguments, TuningArguments, orm_filter, quote, select_keys
from batchivf._index import IndexOptions, checked_metric, operator_class, storage_parameters

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["index", "search"]

# A filter travels as a value, so it is compiled here, whatever the session's own driver.
DIALECT = sa.create_engine("postgresql+psycopg://", paramstyle="format").dialect


def index(
    name: str,
    column: Any,
    *,
    metric: str,
    where: Any = None,
    **options: "Unpack[IndexOptions]",
) -> sa.Index:
    """Return a batchivf index on a column, given by name or itself; `where` makes it partial.

    It is a plain Index, so Alembic's migrations need nothing from this package.
    """
    metric = checked_metric(metric)
    result = sa.Index(
        name,
        column,
        postgresql_using="batchivf",
        postgresql_with=storage_parameters(options),
        postgresql_where=where,
    )

    def name_operator_class(*_: Any) -> None:
        [indexed] = result.columns
        opclass = operator_class(indexed.type.compile(DIALECT), metric)
        result.dialect_options["postgresql"]["ops"] = {indexed.key: opclass}

    # The operator class depends on the column's type, which is known once there is a table.
    if result.table is not None:
        name_operator_class()
    else:
        event.listen(result, "after_parent_attach", name_operator_class)
    return result


class Hits(sa.TextualSelect):
    """The search as a subquery.  Joined eager loading asks what each part of a join reads."""

    inherit_cache = True

    def is_derived_from(self, fromclause: Any) -> bool:
        return False


def compile_select(statement: sa.Select[Any]) -> tuple[str, list[Any]]:
    compiled = statement.compile(dialect=DIALECT)
    assert isinstance(compiled, SQLCompiler)
    state = compiled.construct_expanded_state(escape_names=False)
    processors: dict[str, Any] = {**compiled._bind_processors, **state.processors}
    values = [(state.parameters[name], processors.get(name)) for name in state.positiontup or ()]
    return state.statement, [process(value) if process else value for value, process in values]


def prefilter(entity: Any, table: sa.Table, keys: list[Any], where: Any) -> SearchArguments:
    """Express the entity's rows that pass `where` as a condition on the table alone."""
    mapper = sa.inspect(entity)
    attributes = [getattr(entity, mapper.get_property_by_column(key).key) for key in keys]
    passing = sa.select(*attributes).select_from(entity)
    sql, values = compile_select(passing if where is None else passing.where(where))
    everything, _ = compile_select(sa.select(*keys))
    if sql == everything:
        return {}
    if sql.startswith(prefix := f"{everything} \nWHERE "):
        return orm_filter(sql.removeprefix(prefix), values)
    return orm_filter(f"({', '.join(quote(key.name) for key in keys)}) IN ({sql})", values)


def search(
    column: InstrumentedAttribute[Any],
    queries: Any,
    *,
    where: Any = None,
    **arguments: "Unpack[TuningArguments]",
) -> sa.Select[Any]:
    """Return a SELECT of query_index, rank, distance and the instance, for any kind of session.

    `where` is applied before the nearest rows are chosen.  A .where() on the result is applied
    after.
    """
    entity = column.class_
    [indexed] = column.property.columns
    table = indexed.table
    keys = list(table.primary_key) or list(sa.inspect(entity).primary_key)
    sql, values = select_keys(
        quote(table.schema, table.name) if table.schema else quote(table.name),
        indexed.name,
        [key.name for key in keys],
        as_batch(queries),
        {**arguments, **prefilter(entity, table, keys, where)},
    )

    marks = [f"value{n}" for n in range(len(values))]
    text = sa.text(sql.replace(":", r"\:") % tuple(f":{mark}" for mark in marks))
    binds: list[sa.BindParameter[Any]] = [
        sa.bindparam(mark, value, unique=True) for mark, value in zip(marks, values, strict=True)
    ]
    outputs: list[Any] = [
        sa.column("query_index", sa.Integer),
        sa.column("rank", sa.Integer),
        sa.column("distance", sa.Double),
        *(sa.column(f"key{n}", key.type) for n, key in enumerate(keys)),
    ]
    hits = Hits(text.bindparams(*binds), outputs, positional=True).subquery()
    same_row = sa.and_(*(key == hits.c[f"key{n}"] for n, key in enumerate(keys)))
    return (
        sa.select(*(hits.c[name] for name in OUTPUTS), entity)
        .join_from(hits, entity, same_row)
        .order_by(hits.c.query_index, hits.c.rank)
    )
