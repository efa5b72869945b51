"""Streams of queries, over long-lived connections that share a snapshot."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

import psycopg
from psycopg import errors, sql
from psycopg.conninfo import make_conninfo
from psycopg.pq import TransactionStatus

from batchivf._batch import Batch, as_batch, micro_batches
from batchivf._call import SearchArguments, quote
from batchivf._containers import column_names
from batchivf._each import StreamParams
from batchivf._neighbors import Neighbors
from batchivf._search import Columns, Connection, Search, Table
from batchivf._steps import fetch, run

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")

# While a connection searches one micro-batch, the next is ready for it.
IN_FLIGHT_PER_CONNECTION = 2
FIRST_RETRY_SECONDS = 0.1
CANCEL_SECONDS = 0.1


class ConnectionLost(psycopg.OperationalError):
    """A connection was lost, or could not be made, and no new one could join the snapshot."""


@dataclass(frozen=True)
class Server:
    dsn: str = field(repr=False)
    name: str
    snapshot: str


@dataclass(frozen=True)
class Ticket:
    """What another process needs to search on a session's snapshots.  It can be pickled."""

    search: Search
    multivector: bool
    servers: tuple[Server, ...]
    batch_size: int
    retries: int

    def join(self, number: int) -> "SearchSession":
        """Open one connection; consecutive numbers take the servers in turn."""
        server = self.servers[number % len(self.servers)]
        return SearchSession(replace(self, servers=(server,)), connections=1)


def connect(dsn: str, snapshot: str | None) -> Connection:
    """Open a connection in a read-only transaction, on a snapshot of its own or the given one."""
    conn = psycopg.connect(
        dsn, autocommit=True, prepare_threshold=None, fallback_application_name="batchivf"
    )
    try:
        conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if snapshot is not None:
            conn.execute(sql.SQL("SET TRANSACTION SNAPSHOT {}").format(snapshot))
        conn.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
    except BaseException:
        conn.close()
        raise
    return conn


def hold_snapshot(conn: Connection, dsn: str) -> Server:
    """Export the connection's snapshot, and pin a DSN that may name several hosts to its own."""
    [(snapshot,)] = run(conn, fetch(conn, "SELECT pg_catalog.pg_export_snapshot()"))
    info = conn.info
    pinned = make_conninfo(dsn, host=info.host, hostaddr=info.hostaddr or None, port=info.port)
    return Server(pinned, f"{info.host}:{info.port}", snapshot)


class Worker:
    """A connection on a server's snapshot, which one thread uses at a time."""

    def __init__(self, server: Server, retries: int) -> None:
        self.server = server
        self.retries = retries
        self.conn: Connection | None = None
        self.stopped = False

    def ready(self) -> Connection:
        """Return the connection, or a new one if it was lost or its transaction failed."""
        if self.conn is None or self.conn.info.transaction_status != TransactionStatus.INTRANS:
            self.close()
            try:
                self.conn = connect(self.server.dsn, self.server.snapshot)
            except (
                errors.InvalidParameterValue,
                errors.ObjectNotInPrerequisiteState,
                errors.UndefinedObject,
            ) as error:
                raise ConnectionLost(
                    f"snapshot {self.server.snapshot} on {self.server.name} is gone: "
                    "the session that held it was closed, or lost its connection"
                ) from error
        return self.conn

    def run(self, statement: Callable[[Connection], T]) -> T:
        """A statement's rows arrive whole or not at all, so a retry repeats and skips none."""
        attempt = 0
        while True:
            try:
                return statement(self.ready())
            except ConnectionLost:
                raise
            except psycopg.Error as error:
                if self.conn is not None and not self.conn.closed:
                    raise
                if attempt == self.retries or self.stopped:
                    raise ConnectionLost(
                        f"lost the connection to {self.server.name}: {error}"
                    ) from error
            time.sleep(FIRST_RETRY_SECONDS * 2**attempt)
            attempt += 1

    def prewarm(self, search: Search) -> None:
        conn = self.ready()
        function = quote(search.extension_schema, "batchivf_prewarm")
        for index in run(conn, search.indexes(conn)):
            with suppress(errors.InsufficientPrivilege), conn.transaction():
                run(conn, fetch(conn, f"SELECT {function}(%s::pg_catalog.regclass)", [index]))

    def interrupt(self) -> None:
        self.stopped = True
        conn = self.conn
        if conn is not None and conn.info.transaction_status == TransactionStatus.ACTIVE:
            with suppress(psycopg.Error):
                conn.cancel_safe()

    def close(self) -> None:
        if self.conn is not None:
            self.conn.close()
            self.conn = None


def locate_error(error: psycopg.Error, queries: range) -> None:
    """The server counts queries from the start of the micro-batch; say which one of the stream."""
    told = f"{error.diag.message_detail}\n{error.diag.context}"
    if named := re.search(r"query_index is (\d+)", told):
        place = f"In the whole stream, its query_index is {queries[int(named[1]) - 1]}."
        error.args = (f"{error}\n{place}",)


class SearchSession:
    """Connections that search one table as of one moment.  open_search makes one."""

    def __init__(self, ticket: Ticket, connections: int) -> None:
        self.ticket = ticket
        self._workers = [
            Worker(server, ticket.retries) for _ in range(connections) for server in ticket.servers
        ]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._pool = ThreadPoolExecutor(len(self._workers), "batchivf")
        self._unfinished: set[Future[Any]] = set()
        self._closed = False

    @property
    def snapshots(self) -> list[str]:
        """Each server's snapshot, for another session's `snapshot=` while this one is open."""
        return [server.snapshot for server in self.ticket.servers]

    @property
    def snapshot(self) -> str:
        """The snapshot of the first server."""
        return self.snapshots[0]

    def map_batches(
        self,
        batches: Iterable[Any],
        *,
        vector: str | None = None,
        progress: bool = False,
        total: int | None = None,
    ) -> Iterator[Neighbors]:
        """Search a stream whose items are batches of any size, or single queries.

        Yields the results of each micro-batch, in order; query_index runs on from 1 through the
        whole stream.  `progress` shows a bar, out of `total` queries if that is given.

        If each() names a column, or `vector` does, the items are dicts, data frames or Arrow
        tables.  `vector` has the queries; by default it is their only other column.
        """
        if hasattr(batches, "shape") or column_names(batches) is not None:
            batches = [batches]
        with ExitStack() as stack:
            bar = None
            if progress:
                from tqdm.auto import tqdm

                bar = stack.enter_context(tqdm(total=total, unit="queries", unit_scale=True))
            pending: deque[Future[Neighbors]] = deque()
            stack.callback(lambda: [future.cancel() for future in pending])
            for found in self._pipeline(batches, vector, pending):
                if bar is not None:
                    bar.update(len(found.queries))
                yield found

    def close(self) -> None:
        """Cancel what is running and close the connections."""
        self._closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        # A cancel request that comes just before its statement is lost, so repeat it.
        while running := [future for future in list(self._unfinished) if not future.done()]:
            for worker in self._workers:
                worker.interrupt()
            wait(running, CANCEL_SECONDS)
        self._pool.shutdown()
        for worker in self._workers:
            worker.close()

    def _start(self, prewarm: bool) -> None:
        def start(worker: Worker) -> None:
            worker.ready()
            if prewarm:
                worker.prewarm(self.ticket.search)

        for future in [self._submit(start, worker) for worker in self._workers]:
            future.result()

    def _submit(self, job: Callable[..., T], *arguments: Any) -> Future[T]:
        future = self._pool.submit(job, *arguments)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def _pipeline(
        self, items: Iterable[Any], vector: str | None, pending: deque[Future[Neighbors]]
    ) -> Iterator[Neighbors]:
        ticket = self.ticket
        queries = range(1, 1)
        params = StreamParams(ticket.search.params)
        batches = params.read(items, vector, ticket.multivector)
        for batch in micro_batches(batches, ticket.batch_size):
            self._check_open()
            queries = range(queries.stop, queries.stop + len(batch))
            pending.append(self._submit(self._run, self._statement(batch, params), queries))
            while pending and (
                len(pending) >= IN_FLIGHT_PER_CONNECTION * len(self._workers) or pending[0].done()
            ):
                yield pending.popleft().result()
                self._check_open()
        while pending:
            self._check_open()
            yield pending.popleft().result()

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("the session is closed: read its results inside the `with` block")

    def _statement(self, batch: Batch, params: StreamParams) -> Callable[[Connection], list[Any]]:
        """Return what searches a micro-batch later, even if the producer reuses its buffer."""
        search = self.ticket.search
        if not search.each:
            statement = search.statement(batch)
            return lambda conn: run(conn, statement.execute(conn))
        # The values' types are known only now, and a connection's adapters write them.
        own = search.given(params.take(len(batch)), batch)
        kept = Batch(batch.values.copy(), batch.missing)
        return lambda conn: run(conn, own.start(conn, kept))[1]

    def _run(self, statement: Callable[[Connection], list[Any]], queries: range) -> Neighbors:
        worker = self._idle.get()
        try:
            return self.ticket.search.neighbors(worker.run(statement), queries)
        except psycopg.Error as error:
            locate_error(error, queries)
            raise
        finally:
            self._idle.put(worker)


@contextmanager
def open_search(
    dsn: str | Sequence[str],
    table: Table,
    column: str,
    *,
    columns: Columns = None,
    connections: int = 1,
    batch_size: int = 1000,
    snapshot: str | Sequence[str] | None = None,
    prewarm: bool = True,
    retries: int = 3,
    **arguments: "Unpack[SearchArguments]",
) -> Iterator[SearchSession]:
    """Open a session for streams of queries, on one server or on a list of replicas.

    Each server gets `connections` that search and one that holds its snapshot, which is taken
    now unless `snapshot` names an exported one for each server.  A lost connection is replaced,
    on the same snapshot, up to `retries` times for a micro-batch of `batch_size` queries.  The
    other arguments are those of search().
    """
    dsns = [dsn] if isinstance(dsn, str) else list(dsn)
    given = [snapshot] if isinstance(snapshot, str) else snapshot
    snapshots: Sequence[str | None] = [None] * len(dsns) if given is None else given
    if not dsns or len(snapshots) != len(dsns):
        raise ValueError("give at least one server, and no snapshot or one for each server")
    if connections < 1 or batch_size < 1 or retries < 0:
        raise ValueError("connections and batch_size must be at least 1, and retries at least 0")

    with ExitStack() as stack:
        holders = []
        for one, exported in zip(dsns, snapshots, strict=True):
            holders.append(connect(one, exported))
            stack.callback(holders[-1].close)
        servers = tuple(map(hold_snapshot, holders, dsns))
        conn = holders[0]
        search = run(conn, Search.describe(conn, table, column, columns, arguments))
        if search.params and not search.each:
            search, _ = run(conn, search.start(conn, as_batch([])))
        ticket = Ticket(
            search, run(conn, search.is_multivector(conn)), servers, batch_size, retries
        )
        session = SearchSession(ticket, connections)
        stack.callback(session.close)
        session._start(prewarm)
        yield session
