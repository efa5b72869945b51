"""Python values as a filter's parameters, which batchivf_search takes as text."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import psycopg
from psycopg.abc import AdaptContext
from psycopg.adapt import AdaptersMap, Dumper, PyFormat, Transformer
from psycopg.types.json import Jsonb

# PostgreSQL's FirstNormalObjectId: types below it are built in.
FIRST_USER_OID = 16384


class HexDumper(Dumper):
    """Without a connection, psycopg escapes bytes for an SQL literal, which a value is not."""

    oid = psycopg.postgres.types["bytea"].oid

    def dump(self, obj: Any) -> bytes:
        data = obj.obj if isinstance(obj, psycopg.Binary) else obj
        return rb"\x" + bytes(data).hex().encode()


def offline_adapters() -> AdaptersMap:
    """Return psycopg's global adapters, made fit for use without a connection."""
    adapters = AdaptersMap(psycopg.adapters)
    for kind in (bytes, bytearray, memoryview, psycopg.Binary):
        adapters.register_dumper(kind, HexDumper)
    return adapters


def plain(value: Any) -> Any:
    """Turn NumPy's values into Python's, other collections into lists, and a dict into jsonb."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, tuple | set | frozenset):
        return list(value)
    return Jsonb(value) if isinstance(value, dict) else value


@dataclass(frozen=True)
class Param:
    """A value as PostgreSQL reads it, and the type that the driver would declare, if any."""

    text: str | None
    sql_type: str | None

    def mark(self, number: int) -> str:
        return f"${number}::{self.sql_type}" if self.sql_type else f"${number}"


def type_name(adapters: AdaptersMap, oid: int) -> str | None:
    info = adapters.types.get(oid)
    if info is None:
        return None
    # A small integer is an int4, as in SQL, lest arithmetic on it overflow.
    name = "int4" if info.name == "int2" else info.name.strip('"')
    element = f'pg_catalog."{name}"' if oid < FIRST_USER_OID else info.regtype
    return element + ("[]" if oid == info.array_oid else "")


def dump_params(values: Sequence[Any], context: AdaptContext) -> list[Param]:
    """Write values with the adapters of `context`; plain() converts those that it has none for."""
    transformer = Transformer(context)

    def dump(value: Any) -> Param:
        try:
            dumper = transformer.get_dumper(value, PyFormat.TEXT)
        except psycopg.ProgrammingError:
            value = plain(value)
            dumper = transformer.get_dumper(value, PyFormat.TEXT)
        data = None if value is None else dumper.dump(value)
        text = None if data is None else bytes(data).decode(transformer.encoding)
        return Param(text, type_name(transformer.adapters, dumper.oid))

    return [Param(None, None) if value is None else dump(value) for value in values]


def orm_filter(sql: str, values: Sequence[Any], context: AdaptContext) -> dict[str, Any]:
    """Turn a condition that an ORM compiled, with %s for each value, into `filter` and `params`."""
    params = dump_params(values, context)
    marks = tuple(param.mark(n) for n, param in enumerate(params, 1))
    return {"filter": sql % marks, "params": [param.text for param in params] or None}


def typed_params(arguments: Mapping[str, Any], context: AdaptContext) -> dict[str, Any]:
    """Give `params` the text and the types that they would have in the driver's own query.

    A parameter takes its type from its first use, so the filter gets a first use of each, in a
    term that the planner folds to true.  "true AND" changes the meaning of no expression that
    follows it, so the filter needs no parentheses, which its text could close.
    """
    if arguments.get("params") is None:
        return dict(arguments)
    params = dump_params(arguments["params"], context)
    condition = arguments.get("filter")
    # The server goes on refusing parameters that the filter does not use.
    used = set(re.findall(r"\$(\d+)", condition or ""))
    uses = [
        f"{param.mark(n)} IS NULL OR "
        for n, param in enumerate(params, 1)
        if param.sql_type and str(n) in used
    ]
    if uses:
        condition = f"({''.join(uses)}true) AND\n{condition}"
    return {**arguments, "filter": condition, "params": [param.text for param in params]}


def untyped_params(arguments: Mapping[str, Any], context: AdaptContext) -> dict[str, Any]:
    """Leave each parameter's type to its place in the filter.  A tuple is then an array."""
    if arguments.get("params") is None:
        return dict(arguments)
    params = dump_params([plain(value) for value in arguments["params"]], context)
    return {**arguments, "params": [param.text for param in params]}
