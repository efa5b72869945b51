"""each() in a QuerySet's filters: its values as a lookup would send them, for the search alone."""

import copy
from collections.abc import Iterable
from typing import Any

from django.db import models
from django.db.models.lookups import In, Lookup
from django.db.models.sql import Query

from batchivf._each import Each


class EachValue(models.Expression):
    """A placeholder whose value is an Each."""

    def __init__(self, each: Each) -> None:
        super().__init__(models.Field())
        self.each = each

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        return "%s", [self.each]

    def get_group_by_cols(self) -> list[Any]:
        return []


class EqualsAny(Lookup):
    """IN, with a list that is one value."""

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, list[Any]]:
        left, left_values = self.process_lhs(compiler, connection)
        right, right_values = compiler.compile(self.rhs)
        return f"{left} = ANY ({right})", [*left_values, *right_values]


def prepare_value(lookup: Any, value: Any, connection: Any) -> Any:
    """Return what the lookup would send if it had been given this value alone."""
    if value is None:
        return None
    if isinstance(lookup, In):
        listed = type(lookup)(lookup.lhs, [item for item in value if item is not None])
        return list(listed.get_db_prep_lookup(listed.rhs, connection)[1])
    alone = type(lookup)(lookup.lhs, value)
    if not alone.rhs_is_direct_value():
        return lookup.lhs.output_field.get_db_prep_value(value, connection)
    [prepared] = alone.get_db_prep_lookup(alone.rhs, connection)[1]
    return prepared


def prepare(node: Any, connection: Any) -> Any:
    """Copy a query or an expression with its each() values prepared; return it if it has none."""
    if isinstance(node, EachValue):
        return node.copy()
    if isinstance(node, Query):
        where = prepare(node.where, connection)
        if where is not node.where:
            node = node.clone()
            node.where = where
        return node
    if isinstance(node, Lookup) and isinstance(node.rhs, EachValue):
        each = node.rhs.each
        values = Each([prepare_value(node, v, connection) for v in each.values], each.column)
        node = EqualsAny(node.lhs, node.rhs) if isinstance(node, In) else copy.copy(node)
        node.rhs = EachValue(values)
        return node

    parts = node.get_source_expressions() if hasattr(node, "get_source_expressions") else []
    prepared = [prepare(part, connection) for part in parts]
    # Some lookups, such as __range, keep a list of expressions that is not among their sources.
    listed = node.rhs if isinstance(node, Lookup) and isinstance(node.rhs, list | tuple) else ()
    if any(new is not old for new, old in zip(prepared, parts, strict=True)):
        node = copy.copy(node)
        node.set_source_expressions(prepared)
    elif any(prepare(item, connection) is not item for item in listed):
        node = copy.copy(node)
    return node


def aliases_read(query: Any, expressions: Iterable[Any]) -> set[str]:
    """Return the joins that lead to the expressions' columns."""
    aliases = set()
    for column in query._gen_cols(expressions, include_external=True):
        join = query.alias_map.get(column.alias)
        while join is not None and join.parent_alias is not None:
            aliases.add(join.table_alias)
            join = query.alias_map[join.parent_alias]
    return aliases


def split_off_each(queryset: Any, connection: Any) -> Any:
    """Return the rows to search, and take the conditions that have each() out of `queryset`.

    Those mean nothing outside the search.  Joins that only they need go too, lest rows repeat.
    """
    query = queryset.query
    searched = queryset.all()
    searched.query.where = prepare(query.where, connection).clone()
    has_each = [(term, prepare(term, connection) is not term) for term in query.where.children]
    dropped = [term for term, found in has_each if found]
    if not dropped:
        return searched
    if query.where.connector == "AND" and not query.where.negated:
        query.where.children = [term for term, found in has_each if not found]
    else:
        dropped = [query.where]
        query.clear_where()
    kept = [query.where, *query.annotations.values(), *query.select]
    for alias in aliases_read(query, dropped) - aliases_read(query, kept):
        query.alias_refcount[alias] = 0
    return searched
