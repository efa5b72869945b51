"""Django: a field for real[], the index, and a search that returns a QuerySet."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import django
import numpy as np
from django import forms
from django.contrib.postgres.indexes import PostgresIndex
from django.contrib.postgres.operations import CreateExtension
from django.core.exceptions import EmptyResultSet, ValidationError
from django.db import connections, models
from django.db.models.functions import Cast
from django.db.models.sql.constants import INNER

from batchivf._batch import Batch, as_batch
from batchivf._call import (
    BIT_METRICS,
    OPERATORS,
    TuningArguments,
    bind_arguments,
    may_be_multivector,
    select_keys,
)
from batchivf._containers import numbers
from batchivf._django_each import split_off_each
from batchivf._each import fit
from batchivf._index import IndexOptions, checked_metric, operator_class, storage_parameters
from batchivf._params import orm_filter

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["BatchIvfExtension", "BatchIvfIndex", "Distance", "VectorField", "search"]


class BatchIvfExtension(CreateExtension):
    """The migration operation that creates the extension."""

    def __init__(self) -> None:
        super().__init__("batchivf")


class VectorField(models.Field):
    """A real[] column.  It takes lists and NumPy arrays, and gives lists."""

    description = "Vector"
    empty_strings_allowed = False

    def __init__(self, *args: Any, dimensions: int | None = None, **kwargs: Any) -> None:
        self.dimensions = dimensions
        super().__init__(*args, **kwargs)

    @property
    def non_db_attrs(self) -> tuple[str, ...]:
        return (*super().non_db_attrs, "dimensions")

    def deconstruct(self) -> Any:
        name, path, args, kwargs = super().deconstruct()
        if self.dimensions is not None:
            kwargs["dimensions"] = self.dimensions
        return name, path, args, kwargs

    def db_type(self, connection: Any) -> str:
        return "real[]"

    def get_placeholder(self, value: Any, compiler: Any, connection: Any) -> str:
        """Django before 6.1 calls this."""
        return "%s::real[]"

    def get_placeholder_sql(self, value: Any, compiler: Any, connection: Any) -> tuple[str, Any]:
        sql, values = compiler.compile(value) if hasattr(value, "as_sql") else ("%s", (value,))
        return f"{sql}::real[]", values

    def to_python(self, value: Any) -> list[Any] | None:
        if value is None:
            return None
        try:
            vector = numbers(value).astype(np.float32)
        except (TypeError, ValueError) as error:
            raise ValidationError("Enter a list of numbers.", code="invalid") from error
        if not np.isfinite(vector).all():
            raise ValidationError("A vector's elements must be finite.", code="not_finite")
        if self.dimensions not in (None, vector.shape[-1]):
            message = f"Expected {self.dimensions} dimensions, not {vector.shape[-1]}."
            raise ValidationError(message, code="dimensions")
        return list(vector.tolist())

    def get_prep_value(self, value: Any) -> str | None:
        """Write an array literal, which takes the column's type wherever it stands."""
        vector = self.to_python(value)
        return None if vector is None else json.dumps(vector).replace("[", "{").replace("]", "}")

    def value_to_string(self, obj: Any) -> str:
        return json.dumps(self.to_python(self.value_from_object(obj)))

    def formfield(self, **kwargs: Any) -> Any:
        return super().formfield(**{"form_class": forms.JSONField, **kwargs})


def query_value(query: Any, metric: str) -> Any:
    """The metrics that only pgvector has take text, which gets its type from the column."""
    if metric == "l1":
        return models.Value(json.dumps(VectorField().to_python(query)))
    if metric not in BIT_METRICS:
        return Cast(models.Value(query, VectorField()), VectorField())
    bits = np.unpackbits(numbers(query)) if isinstance(query, bytes) else numbers(query)
    if bits.ndim != 1 or not np.isin(bits, (0, 1)).all():
        raise ValueError(f"a query under {metric} must be a bit string, bytes, or zeros and ones")
    return models.Value("".join("01"[int(bit)] for bit in bits))


class Distance(models.Func):
    """The distance from a column to a vector or an expression, for order_by() and annotate()."""

    template = "(%(expressions)s)"
    output_field = models.FloatField()

    def __init__(self, column: Any, query: Any, *, metric: str) -> None:
        metric = checked_metric(metric)
        if not hasattr(query, "resolve_expression"):
            query = query_value(query, metric)
        super().__init__(column, query, arg_joiner=f" {OPERATORS[metric]} ".replace("%", "%%"))


class BatchIvfIndex(PostgresIndex):
    """A batchivf index whose last field is a VectorField, or pgvector's; any others are keys."""

    suffix = "batchivf"

    def __init__(
        self,
        *,
        fields: Sequence[str],
        name: str,
        metric: str,
        include: Sequence[str] | None = None,
        condition: Any = None,
        db_tablespace: str | None = None,
        **options: "Unpack[IndexOptions]",
    ) -> None:
        super().__init__(
            fields=fields,
            name=name,
            include=include,
            condition=condition,
            db_tablespace=db_tablespace,
        )
        self.metric = checked_metric(metric)
        self.options = options
        self.parameters = storage_parameters(options)

    def deconstruct(self) -> Any:
        path, args, kwargs = super().deconstruct()
        return path, args, {**kwargs, "metric": self.metric, **self.options}

    def get_with_params(self) -> list[str]:
        return [f"{name} = {value}" for name, value in self.parameters.items()]

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        column_type = model._meta.get_field(self.fields[-1]).db_type(schema_editor.connection)
        typed = self.clone()
        typed.opclasses = [""] * (len(self.fields) - 1) + [operator_class(column_type, self.metric)]
        return PostgresIndex.create_sql(typed, model, schema_editor, using, **kwargs)


@dataclass(frozen=True, eq=False)
class Hits:
    """The search as a subquery.  Its names are the model's, and its condition is compiled."""

    table: str
    column: str
    keys: list[str]
    batch: Batch
    arguments: dict[str, Any]
    condition: tuple[str, Sequence[Any]] | None

    def filtered(self, connection: Any) -> dict[str, Any]:
        """Return the arguments, with the condition's values bound as in any query."""
        if self.condition is None:
            return self.arguments

        def literal(value: Any) -> str:
            return str(connection.ops.compose_sql("%s", [value]))

        sql, values = self.condition
        values = fit(values, self.batch, may_be_multivector(self.arguments))
        connection.ensure_connection()
        on_client = None if connection.features.uses_server_side_binding else literal
        return orm_filter(self.arguments, sql, values, connection.connection, on_client)

    def as_sql(self, connection: Any) -> tuple[str, list[Any]]:
        quote = connection.ops.quote_name
        return select_keys(
            quote(self.table),
            quote(self.column)[1:-1].replace('""', '"').replace("%%", "%"),
            [quote(key) for key in self.keys],
            self.batch,
            self.filtered(connection),
        )


def quote_alias(compiler: Any, alias: str) -> str:
    """Write an alias as the rest of the statement does: Django quotes them all from 6.1 on."""
    quote = compiler.quote_name if django.VERSION >= (6, 1) else compiler.quote_name_unless_alias
    return str(quote(alias))


@dataclass(frozen=True, eq=False)
class HitsJoin:
    """The join from a model's table to the search, with what a Query needs of its joins."""

    hits: Hits
    keys: list[str]
    parent_alias: str
    table_alias: str
    table_name = "batchivf_hits"
    join_type = INNER
    join_field = None
    filtered_relation = None
    nullable = False

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        own, parent = (quote_alias(compiler, a) for a in (self.table_alias, self.parent_alias))
        quote = connection.ops.quote_name
        sql, values = self.hits.as_sql(connection)
        equal = [f"{parent}.{quote(key)} = {own}.key{n}" for n, key in enumerate(self.keys)]
        return f"{INNER} ({sql}) {own} ON ({' AND '.join(equal)})", values

    def relabeled_clone(self, change_map: dict[str, str]) -> "HitsJoin":
        return replace(
            self,
            parent_alias=change_map.get(self.parent_alias, self.parent_alias),
            table_alias=change_map.get(self.table_alias, self.table_alias),
        )


class HitsColumn(models.Expression):
    """A column of a HitsJoin."""

    def __init__(self, alias: str, name: str, output_field: Any) -> None:
        super().__init__(output_field)
        self.alias = alias
        self.name = name

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return f"{quote_alias(compiler, self.alias)}.{self.name}", []

    def relabeled_clone(self, change_map: dict[str, str]) -> "HitsColumn":
        return HitsColumn(change_map.get(self.alias, self.alias), self.name, self.output_field)

    def get_group_by_cols(self) -> list["HitsColumn"]:
        return [self]


def key_fields(model: Any) -> list[Any]:
    return list(getattr(model._meta, "pk_fields", [model._meta.pk]))


def prefilter(queryset: Any, owner: Any) -> tuple[str, Sequence[Any]] | None:
    """Express the queryset's rows as a condition on the table of `owner`, which has the column."""

    def compile_keys(rows: Any) -> tuple[str, Sequence[Any]]:
        keys = rows.order_by().values_list(*(key.attname for key in key_fields(owner)))
        sql, values = keys.query.get_compiler(queryset.db).as_sql()
        return sql, values

    try:
        sql, values = compile_keys(queryset)
    except EmptyResultSet:
        return "false", ()
    everything, _ = compile_keys(models.QuerySet(owner))
    if sql == everything:
        return None
    if sql.startswith(prefix := f"{everything} WHERE ") and queryset.query.group_by is None:
        return sql.removeprefix(prefix), values
    quote = connections[queryset.db].ops.quote_name
    keys = ", ".join(quote(key.column) for key in key_fields(owner))
    return f"({keys}) IN ({sql})", values


def search(
    rows: Any, field: str, queries: Any, *, prefix: str = "", **arguments: "Unpack[TuningArguments]"
) -> Any:
    """Search a model, manager or QuerySet, whose filters apply before the nearest rows are chosen.

    Returns a QuerySet with an instance for each neighbour, annotated with query_index, rank and
    distance; `prefix` goes before those names.  A filter() on it is applied after the search.
    """
    queryset = (rows._default_manager if hasattr(rows, "_default_manager") else rows).all()
    indexed = queryset.model._meta.get_field(field)
    owner = indexed.model._meta.concrete_model
    hits = Hits(
        owner._meta.db_table,
        indexed.column,
        [key.column for key in key_fields(owner)],
        as_batch(queries),
        bind_arguments(arguments, lambda name: owner._meta.get_field(name).column),
        prefilter(split_off_each(queryset, connections[queryset.db]), owner),
    )

    query = queryset.query
    parent = query.get_initial_alias()
    alias, _ = query.table_alias(HitsJoin.table_name, create=True)
    keys = [key.column for key in key_fields(queryset.model)]
    query.alias_map[alias] = HitsJoin(hits, keys, parent, alias)
    outputs = {
        "query_index": models.IntegerField(),
        "rank": models.IntegerField(),
        "distance": models.FloatField(),
    }
    annotations = {prefix + name: HitsColumn(alias, name, kind) for name, kind in outputs.items()}
    return queryset.annotate(**annotations).order_by(f"{prefix}query_index", f"{prefix}rank")
