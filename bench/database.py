"""The benchmark's cluster, kept in the cache with its tables and indexes between runs."""

import hashlib
import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from psycopg import sql

from bench.datasets import Dataset
from tools.cache import cache_dir, locked
from tools.cluster import Cluster, Settings
from tools.server import Server
from tools.vectors import Connection, copy_rows

# One core unless a section asks for more, and room for every index in memory.
SETTINGS: Settings = {
    "checkpoint_timeout": "1h",
    "maintenance_work_mem": "2GB",
    "max_parallel_maintenance_workers": 0,
    "max_parallel_workers_per_gather": 0,
    "max_wal_size": "16GB",
    "random_page_cost": 1.1,
    "shared_buffers": "8GB",
    "work_mem": "64MB",
}
COLUMNS = "id int, lot int, spot int, embedding"


@dataclass(frozen=True)
class Build:
    """What an index cost to make: processor time on one core, and its size."""

    seconds: float
    size: int


def progress(message: str) -> None:
    print(f"  {message}", file=sys.stderr, flush=True)


def value(conn: Connection, query: str, *parameters: object) -> object:
    """Return the first column of a query's first row, or None."""
    row = conn.execute(query, parameters or None).fetchone()
    return row[0] if row else None


def processor_seconds(conn: Connection) -> float:
    """Return how long a connection's backend has run."""
    fields = Path(f"/proc/{conn.info.backend_pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def workers_seconds(conn: Connection) -> float:
    """Return how long the server's processes that have ended, such as parallel workers, ran."""

    def fields(pid: int | str) -> list[str]:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

    postmaster = fields(fields(conn.info.backend_pid)[1])
    return (int(postmaster[13]) + int(postmaster[14])) / os.sysconf("SC_CLK_TCK")


def wal_position(conn: Connection) -> int:
    return int(str(value(conn, "SELECT pg_current_wal_insert_lsn() - '0/0'")))


def resident_megabytes(pid: int) -> float:
    """Return the memory that a process holds for itself, leaving out what it shares."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


class MemoryWatch:
    """Samples a process during a `with` block; `growth` is its peak over its start, in MB."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.growth = 0.0
        self._start = resident_megabytes(pid)
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def _sample(self) -> None:
        while not self._finished.wait(0.02):
            self.growth = max(self.growth, resident_megabytes(self.pid) - self._start)

    def __enter__(self) -> "MemoryWatch":
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._finished.set()
        self._thread.join()


def relation_size(conn: Connection, name: str) -> int:
    return int(conn.execute("SELECT pg_relation_size(%s::regclass)", [name]).fetchall()[0][0])


def create_table(conn: Connection, table: str, column_type: str = "real[]") -> None:
    """Make an empty table.  pgvector's values stay out of TOAST, as it advises for speed."""
    conn.execute(f"CREATE TABLE {table} ({COLUMNS} {column_type})")
    if column_type.startswith("vector"):
        conn.execute(f"ALTER TABLE {table} ALTER embedding SET STORAGE PLAIN")
    else:
        # ANALYZE would spend minutes counting the array's most common elements.
        conn.execute(f"ALTER TABLE {table} ALTER embedding SET STATISTICS 0")


def load_table(conn: Connection, table: str, data: Dataset, column_type: str = "real[]") -> None:
    """Make a table of a data set, unless it is there; a labelled set gets filter indexes."""
    if value(conn, "SELECT to_regclass(%s)", table):
        return
    progress(f"loading {table}")
    with conn.transaction():
        create_table(conn, table, column_type)
        ids = np.arange(len(data.base))
        copy_rows(conn, table, id=ids, lot=data.lots, spot=data.spots, embedding=data.base)
        for column in ("lot", "spot") if data.labels is not None else ():
            conn.execute(f"CREATE INDEX ON {table} ({column})")
    conn.execute(f"VACUUM (FREEZE, ANALYZE) {table}")


def build_index(conn: Connection, table: str, definition: str, *, reuse: bool = True) -> Build:
    """Give a table the index TABLE_index, unless that already has this definition."""
    index = f"{table}_index"
    note = value(conn, "SELECT obj_description(to_regclass(%s), 'pg_class')", index)
    if reuse and note and (saved := json.loads(str(note))).pop("definition") == definition:
        return Build(**saved)
    progress(f"indexing {table} with {definition}")
    with conn.transaction():
        conn.execute(f"DROP INDEX IF EXISTS {index}")
        start = processor_seconds(conn)
        conn.execute(f"CREATE INDEX {index} ON {table} USING {definition}")
        build = Build(processor_seconds(conn) - start, relation_size(conn, index))
        note = json.dumps({"definition": definition, **asdict(build)})
        conn.execute(sql.SQL("COMMENT ON INDEX {} IS {}").format(sql.Identifier(index), note))
    return build


def refresh_extension(cluster: Cluster, keep_indexes: bool) -> None:
    """Create batchivf anew, dropping its indexes, if it was made by another build."""
    conn = cluster.connect()
    files = sorted(cluster.server.build_dir.glob("batchivf*.s[oq]*"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    query = "SELECT obj_description(oid) FROM pg_extension WHERE extname = 'batchivf'"
    made_by = value(conn, query)
    if made_by != digest and not (made_by and keep_indexes):
        conn.execute("DROP EXTENSION IF EXISTS batchivf CASCADE")
        conn.execute("CREATE EXTENSION batchivf")
        conn.execute(f"COMMENT ON EXTENSION batchivf IS '{digest}'")


def add_extensions(cluster: Cluster) -> None:
    for name in filter(cluster.server.has_extension, ("pg_prewarm", "vector")):
        cluster.execute(f"CREATE EXTENSION IF NOT EXISTS {name}")


@contextmanager
def persistent_cluster(server: Server) -> Iterator[Cluster]:
    """Start the cached cluster for this server's version, once no other run is using it."""
    name = f"bench-cluster-{server.version}"
    with locked(name), Cluster(server, SETTINGS, cache_dir(name)) as cluster:
        add_extensions(cluster)
        yield cluster
