"""Work on a connection, written once for psycopg's blocking and asyncio connections.

The work is a generator.  It yields each statement and is sent the result, or has the server's
error thrown into it; run() and arun() do the waiting.
"""

from collections.abc import Generator, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import psycopg
from psycopg.abc import AdaptContext
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult
from psycopg.rows import tuple_row

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """A statement.  Under a savepoint, its error leaves the transaction usable."""

    sql: str
    values: Sequence[Any] = ()
    binary: bool = False
    savepoint: bool = False


Steps = Generator[Request, PGresult, T]


def load_rows(context: AdaptContext, result: PGresult) -> list[tuple[Any, ...]]:
    transformer = Transformer(context)
    transformer.set_pgresult(result)
    return transformer.load_rows(0, result.ntuples, tuple)


def fetch(
    context: AdaptContext, sql: str, values: Sequence[Any] = ()
) -> Steps[list[tuple[Any, ...]]]:
    return load_rows(context, (yield Request(sql, values)))


def resume(steps: Steps[T], outcome: Any) -> Request:
    return steps.throw(outcome) if isinstance(outcome, Exception) else steps.send(outcome)


def run(conn: psycopg.Connection[Any], steps: Steps[T]) -> T:
    """Do the work whatever the connection's factories, and leave no prepared statement behind."""
    outcome: PGresult | psycopg.Error | None = None
    while True:
        try:
            request = resume(steps, outcome)
        except StopIteration as end:
            value: T = end.value
            return value
        try:
            with ExitStack() as stack:
                if request.savepoint:
                    stack.enter_context(conn.transaction())
                cursor = stack.enter_context(psycopg.Cursor(conn, row_factory=tuple_row))
                cursor.execute(request.sql, request.values, prepare=False, binary=request.binary)
                outcome = cursor.pgresult
                if outcome is None:  # In pipeline mode, only a fetch waits for the result.
                    cursor.fetchmany(1)
                    outcome = cursor.pgresult
        except psycopg.Error as error:
            outcome = error


async def arun(conn: psycopg.AsyncConnection[Any], steps: Steps[T]) -> T:
    """Do what run() does, under asyncio."""
    outcome: PGresult | psycopg.Error | None = None
    while True:
        try:
            request = resume(steps, outcome)
        except StopIteration as end:
            value: T = end.value
            return value
        try:
            async with AsyncExitStack() as stack:
                if request.savepoint:
                    await stack.enter_async_context(conn.transaction())
                cursor = await stack.enter_async_context(
                    psycopg.AsyncCursor(conn, row_factory=tuple_row)
                )
                await cursor.execute(
                    request.sql, request.values, prepare=False, binary=request.binary
                )
                outcome = cursor.pgresult
                if outcome is None:
                    await cursor.fetchmany(1)
                    outcome = cursor.pgresult
        except psycopg.Error as error:
            outcome = error
