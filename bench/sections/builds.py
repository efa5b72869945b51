"""Build speed on one core and on two, beside pgvector's ivfflat; insert speed beside its hnsw."""

from functools import partial
from statistics import median

import numpy as np

from bench.database import load_table, workers_seconds
from bench.datasets import Dataset
from bench.extensions import Batchivf, Hnsw, batchivf_definition
from bench.report import Row, Target
from bench.run import Run
from bench.sweep import interleave, seconds
from tools.cluster import Cluster
from tools.vectors import Connection, copy_rows

INSERT_BASE = 20_000
INSERTS = 500


def build(conn: Connection, table: str, definition: str, workers: int) -> None:
    with conn.transaction(force_rollback=True):
        conn.execute(f"SET LOCAL max_parallel_maintenance_workers = {workers}")
        conn.execute(f"ALTER TABLE {table} SET (parallel_workers = {workers})")
        conn.execute(f"CREATE INDEX ON {table} USING {definition}")


def scaling_row(run: Run, data: Dataset) -> Row:
    """Time builds on one core and on two; the serial part is the time in which no worker ran."""
    conn = run.cluster.connect()
    load_table(conn, data.name, data)
    conn.execute("SELECT pg_prewarm(%s)", [data.name])
    definition = batchivf_definition(data.metric, run.index_options)
    alone, helped, serial = [], [], []
    for _ in range(run.short_rounds):
        alone.append(seconds(partial(build, conn, data.name, definition, 0)))
        before = workers_seconds(conn)
        helped.append(seconds(partial(build, conn, data.name, definition, 1)))
        serial.append(helped[-1] - (workers_seconds(conn) - before))
    return {
        "data": data.name,
        "one core, s": median(alone),
        "two, s": median(helped),
        "gain": Target(median(alone) / median(helped), 1.6),
        "serial share": Target(100 * median(serial) / median(alone), at_most=10, unit="%"),
    }


def build_row(run: Run, data: Dataset, workers: int) -> Row:
    """batchivf chooses two to four times ivfflat's lists, so it is also built with as many."""
    conn, lists = run.cluster.connect(), data.root_lists
    load_table(conn, data.name, data)
    indexes = {
        "with no graph": (data.name, batchivf_definition(data.metric, "graph = off")),
        "with equal lists": (
            data.name,
            batchivf_definition(data.metric, f"graph = off, lists = {lists}"),
        ),
    }
    if "ivfflat" in run.peers:
        table = f"{data.name}_ivfflat{lists}"
        load_table(conn, table, data, f"vector({data.dimensions})")
        definition = f"ivfflat (embedding vector_{data.metric}_ops) WITH (lists = {lists})"
        indexes["ivfflat"] = (table, definition)
    for table, _ in indexes.values():
        conn.execute("SELECT pg_prewarm(%s)", [table])
    jobs = {name: partial(build, conn, *index, workers) for name, index in indexes.items()}
    times = interleave(jobs, min(run.rounds, 2))

    row: dict[str, object] = {"data": data.name, "cores": workers + 1}
    row |= {f"{name}, s": time for name, time in times.items()}
    if "ivfflat" in times:
        row["its lists"] = lists
        gain = times["ivfflat"] / times["with no graph"]
        row["gain with no graph"] = Target(gain, 2) if workers else f"{gain:.2f}x"
        row["gain with equal lists"] = f"{times['ivfflat'] / times['with equal lists']:.2f}x"
    return row


def insert_row(run: Run, cluster: Cluster, whole: Dataset) -> Row:
    """Insert held-out vectors, new ones each round, into an index of the first rows."""
    data, conn = whole.cut(INSERT_BASE), cluster.connect()
    tables = {"batchivf": Batchivf(cluster, data, run.index_options).table}
    if "hnsw" in run.peers:
        hnsw = Hnsw(cluster, data)
        hnsw.build({"index": "hnsw"})
        tables["hnsw"] = hnsw.table({"index": "hnsw"})
    supply = {name: iter(np.split(data.queries[: 3 * INSERTS], 3)) for name in tables}

    def insert(name: str) -> None:
        copy_rows(conn, tables[name], embedding=next(supply[name]))

    times = interleave({name: partial(insert, name) for name in tables}, 3)
    row: dict[str, object] = {"data": data.name}
    row |= {f"{name}, rows/s": INSERTS / time for name, time in times.items()}
    if "hnsw" in times:
        row["gain"] = Target(times["hnsw"] / times["batchivf"], 5)
    return row


def measure(run: Run) -> None:
    run.report.table("A second core", [scaling_row(run, data) for data in run.datasets()])
    rows = [build_row(run, data, workers) for data in run.datasets() for workers in (0, 1)]
    run.report.table("CREATE INDEX", rows)
    with run.scratch_cluster() as cluster:
        rows = [insert_row(run, cluster, data) for data in run.datasets()]
    run.report.table(f"COPY of {INSERTS} rows into an indexed table", rows)
