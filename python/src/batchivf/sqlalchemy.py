"""SQLAlchemy 2: the index in a model, and a search that returns its instances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from psycopg.adapt import AdaptersMap
from psycopg.types.json import set_json_dumps
from sqlalchemy import event
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import InstrumentedAttribute
from sqlalchemy.sql import operators, visitors
from sqlalchemy.sql.compiler import SQLCompiler

from batchivf._batch import Batch, as_batch
from batchivf._call import OUTPUTS, TuningArguments, bind_arguments, may_be_multivector, select_keys
from batchivf._each import Each, fit
from batchivf._index import IndexOptions, checked_metric, operator_class, storage_parameters
from batchivf._params import offline_adapters, orm_filter

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["index", "search"]

# What a dialect has from its engine or its server that changes how a condition is written.
DIALECT_SETTINGS = (
    "_backslash_escapes",
    "_json_serializer",
    "_supports_jsonb_subscripting",
    "default_schema_name",
)


@lru_cache(maxsize=32)
def filter_dialect(engine_dialect: sa.Dialect | None = None) -> sa.Dialect:
    """A filter's values travel as text, so psycopg writes them, whatever the engine's driver."""
    dialect = sa.create_engine("postgresql+psycopg://", paramstyle="format").dialect
    for name in DIALECT_SETTINGS:
        if hasattr(engine_dialect, name):
            setattr(dialect, name, getattr(engine_dialect, name))
    return dialect


def index(
    name: str,
    column: Any,
    *,
    metric: str,
    keys: Sequence[Any] = (),
    include: Sequence[Any] = (),
    where: Any = None,
    **options: "Unpack[IndexOptions]",
) -> sa.Index:
    """Return a batchivf index on a column, given by name or itself; `where` makes it partial.

    `keys` are the columns before the vector, and `include` those of INCLUDE.
    It is a plain Index, so Alembic's migrations need nothing from this package.
    """
    metric = checked_metric(metric)
    if isinstance(keys, str) or isinstance(include, str):
        raise TypeError("keys and include must be lists of columns")
    result = sa.Index(
        name,
        *keys,
        column,
        postgresql_using="batchivf",
        postgresql_with=storage_parameters(options),
        postgresql_where=where,
        postgresql_include=[getattr(included, "name", included) for included in include],
    )

    def name_operator_class(*_: Any) -> None:
        *_keys, indexed = result.columns
        opclass = operator_class(indexed.type.compile(filter_dialect()), metric)
        result.dialect_options["postgresql"]["ops"] = {indexed.key: opclass}

    # The operator class depends on the column's type, which is known once there is a table.
    if result.table is not None:
        name_operator_class()
    else:
        event.listen(result, "after_parent_attach", name_operator_class)
    return result


def processed(value: Any, process: Any) -> Any:
    if process is None:
        return value
    if isinstance(value, Each):
        return Each([process(one) for one in value.values], value.column)
    return process(value)


def type_each(where: Any) -> Any:
    """Type each() as its values would be: `integer_column > 1.5` must not round them."""

    def has_each(element: Any) -> bool:
        return isinstance(element, sa.BindParameter) and isinstance(element.value, Each)

    def retype(bind: sa.BindParameter[Any]) -> None:
        if isinstance(bind.value, Each):
            given = [value for value in bind.value.values if value is not None]
            # One fraction among integers decides.
            sample = min(given, key=lambda value: isinstance(value, int), default=None)
            bind.type = bind.type.coerce_compared_value(operators.eq, sample)

    if not isinstance(where, sa.ClauseElement) or not any(map(has_each, visitors.iterate(where))):
        return where
    return visitors.cloned_traverse(where, {}, {"bindparam": retype})


def as_text(sql: str, values: Sequence[Any]) -> sa.TextClause:
    """Turn SQL in the "format" style, and its values, into a statement for any driver."""
    named = {f"value{n}": value for n, value in enumerate(values)}
    text = sa.text(sql.replace(":", r"\:") % tuple(f":{name}" for name in named))
    return text.bindparams(*(sa.bindparam(*pair, unique=True) for pair in named.items()))


@dataclass(frozen=True)
class Writer:
    """Writes SQL in the "format" style, with the names that one execution gives to schemas."""

    dialect: sa.Dialect
    schemas: Mapping[str | None, str | None] | None

    def compile(self, statement: sa.Select[Any]) -> tuple[str, list[Any]]:
        compiled = statement.compile(
            dialect=self.dialect,
            schema_translate_map=dict(self.schemas) if self.schemas else None,
            render_schema_translate=bool(self.schemas),
        )
        assert isinstance(compiled, SQLCompiler)
        state = compiled.construct_expanded_state(escape_names=False)
        processors: dict[str, Any] = {**compiled._bind_processors, **state.processors}
        values = [(state.parameters[key], processors.get(key)) for key in state.positiontup or ()]
        return state.statement, [processed(*pair) for pair in values]

    def table(self, table: sa.Table) -> str:
        sql, _ = self.compile(sa.select(sa.literal_column("1")).select_from(table))
        return sql.partition("FROM ")[2]

    def column(self, column: Any) -> str:
        return self.dialect.identifier_preparer.quote(column.name)

    def catalog_name(self, column: Any) -> str:
        name = str(column.name)
        return name if self.column(column).startswith('"') else name.lower()

    def adapters(self) -> AdaptersMap:
        adapters = offline_adapters()
        if serializer := getattr(self.dialect, "_json_serializer", None):
            set_json_dumps(serializer, adapters)
        return adapters


@dataclass(frozen=True, eq=False)
class Call:
    """What search() was asked for."""

    entity: Any
    column: Any
    keys: list[Any]
    where: Any
    batch: Batch
    arguments: dict[str, Any]

    def filtered(self, writer: Writer) -> dict[str, Any]:
        """Return the arguments, with the entity and `where` as a condition on the table alone."""
        mapper = sa.inspect(self.entity)
        names = [mapper.get_property_by_column(key).key for key in self.keys]
        rows = sa.select(*(getattr(self.entity, name) for name in names)).select_from(self.entity)
        sql, values = writer.compile(rows if self.where is None else rows.where(self.where))
        everything, _ = writer.compile(sa.select(*self.keys))
        if sql == everything:
            return self.arguments
        if sql.startswith(prefix := f"{everything} \nWHERE "):
            sql = sql.removeprefix(prefix)
        else:
            sql = f"({', '.join(map(writer.column, self.keys))}) IN ({sql})"
        values = fit(values, self.batch, may_be_multivector(self.arguments))
        return orm_filter(self.arguments, sql, values, writer.adapters())

    def text(self, writer: Writer) -> sa.TextClause:
        sql, values = select_keys(
            writer.table(self.column.table),
            writer.catalog_name(self.column),
            [writer.column(key) for key in self.keys],
            self.batch,
            self.filtered(writer),
        )
        return as_text(sql, values)


class Hits(sa.TextualSelect):
    """The search as a subquery, whose text is written when the statement is executed.

    Only then is the schema_translate_map known.  SQLAlchemy applies it to a cached statement's
    text but not to its values, and the filter is a value, so the statement must not be cached.
    """

    inherit_cache = False

    def __init__(self, call: Call) -> None:
        outputs: list[Any] = [
            sa.column("query_index", sa.Integer),
            sa.column("rank", sa.Integer),
            sa.column("distance", sa.Double),
            *(sa.column(f"key{n}", key.type) for n, key in enumerate(call.keys)),
        ]
        super().__init__(sa.text(""), outputs, positional=True)
        self.call = call

    def is_derived_from(self, fromclause: Any) -> bool:
        """Joined eager loading asks what each part of a join reads."""
        return False


@compiles(Hits)
def compile_hits(hits: Hits, compiler: SQLCompiler, **options: Any) -> str:
    writer = Writer(filter_dialect(compiler.dialect), compiler.schema_translate_map)
    return compiler.process(hits.call.text(writer), **options)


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
    keys = list(indexed.table.primary_key) or list(sa.inspect(entity).primary_key)

    def column_name(attribute: Any) -> str:
        mapped = getattr(entity, attribute) if isinstance(attribute, str) else attribute
        return str(mapped.expression.name)

    bound = bind_arguments(arguments, column_name)
    call = Call(entity, indexed, keys, type_each(where), as_batch(queries), bound)
    hits = Hits(call).subquery()
    same_row = sa.and_(*(key == hits.c[f"key{n}"] for n, key in enumerate(keys)))
    return (
        sa.select(*(hits.c[name] for name in OUTPUTS), entity)
        .join_from(hits, entity, same_row)
        .order_by(hits.c.query_index, hits.c.rank)
    )
