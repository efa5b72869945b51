"""Python values as a filter's parameters, which batchivf_search takes as text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.abc import AdaptContext
from psycopg.adapt import AdaptersMap, Dumper, PyFormat, Transformer
from psycopg.types.json import Jsonb

from batchivf._each import Each, from_numpy

# PostgreSQL's FirstNormalObjectId: types below it are built in.
FIRST_USER_OID = 16384
# Numbers of several types take the last of them, as in SQL's ARRAY[...].
NUMBERS = [f'pg_catalog."{name}"' for name in ("int4", "int8", "numeric", "float4", "float8")]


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
    if isinstance(value, Each):
        return Each([plain(one) for one in value.values])
    value = from_numpy(value)
    if isinstance(value, tuple | set | frozenset):
        return list(value)
    return Jsonb(value) if isinstance(value, dict) else value


@dataclass(frozen=True)
class Param:
    """A value as PostgreSQL reads it, and the type that the driver would declare, if any.

    If `each`, the text is an array of the queries' texts, and the type is that of one of them.
    """

    text: str | None
    sql_type: str | None
    each: bool = False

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


def common_type(params: Sequence[Param]) -> str | None:
    types = {param.sql_type for param in params if param.sql_type}
    for ladder in (NUMBERS, [f"{name}[]" for name in NUMBERS]):
        if types.issubset(ladder):
            return max(types, key=ladder.index, default=None)
    if len(types) > 1:
        names = ", ".join(sorted(types)).replace("pg_catalog.", "")
        raise TypeError(f"the values of each() must have one type, but they have {names}")
    return types.pop()


def dump_params(values: Sequence[Any], context: AdaptContext) -> list[Param]:
    """Write values with the adapters of `context`; plain() converts those that it has none for."""
    transformer = Transformer(context)

    def dump(value: Any) -> Param:
        if value is None:
            return Param(None, None)
        if isinstance(value, Each):
            params = [dump(one) for one in value.values]
            return Param(dump([param.text for param in params]).text, common_type(params), True)
        try:
            dumper = transformer.get_dumper(value, PyFormat.TEXT)
        except psycopg.ProgrammingError:
            value = plain(value)
            dumper = transformer.get_dumper(value, PyFormat.TEXT)
        data = None if value is None else dumper.dump(value)
        text = None if data is None else bytes(data).decode(transformer.encoding)
        return Param(text, type_name(transformer.adapters, dumper.oid))

    return [dump(value) for value in values]


def with_params(arguments: Mapping[str, Any], params: Sequence[Param]) -> dict[str, Any]:
    """Set `params`, and tell the server through `options` which have a value for each query."""
    result = {**arguments, "params": [param.text for param in params] or None}
    if numbers := [n for n, param in enumerate(params, 1) if param.each]:
        options = json.loads(arguments.get("options") or "{}")
        result["options"] = json.dumps(options | {"each": [*options.get("each", ()), *numbers]})
    return result


def orm_filter(
    arguments: Mapping[str, Any],
    sql: str,
    values: Sequence[Any],
    context: AdaptContext,
    literal: Callable[[Any], str] | None = None,
) -> dict[str, Any]:
    """Add a condition that an ORM compiled, with %s for each value, as `filter` and `params`.

    An ORM that binds values on the client gives its way to write them, for all but each().
    """
    params: list[Param] = []
    marks = []
    for value in values:
        if literal is None or isinstance(value, Each):
            params += dump_params([value], context)
            marks.append(params[-1].mark(len(params)))
        else:
            marks.append(literal(value))
    return with_params({**arguments, "filter": sql % tuple(marks)}, params)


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
    return with_params({**arguments, "filter": condition}, params)


def untyped_params(arguments: Mapping[str, Any], context: AdaptContext) -> dict[str, Any]:
    """Leave each parameter's type to its place in the filter.  A tuple is then an array."""
    if arguments.get("params") is None:
        return dict(arguments)
    params = dump_params([plain(value) for value in arguments["params"]], context)
    return with_params(arguments, params)
