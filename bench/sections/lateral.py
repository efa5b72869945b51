"""The kNN join in plain SQL: its speed beside the function's, and its memory on a self-join."""

from functools import partial

import numpy as np

from bench.client import Client, knn_join
from bench.database import MemoryWatch, value
from bench.extensions import Batchivf
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import BATCH, K, interleave, seconds
from tools.vectors import copy_rows


def join_row(run: Run, ours: Batchivf) -> Row:
    data, client, queries = ours.data, ours.client, ours.data.queries[:BATCH]
    client.conn.execute("CREATE TEMP TABLE queries (query_index int, embedding real[])")
    copy_rows(client.conn, "queries", query_index=1 + np.arange(len(queries)), embedding=queries)
    client.conn.execute("ANALYZE queries")
    join = partial(client.answer, knn_join("queries q", ours.table, data.metric, K))
    times = interleave({"function": partial(ours.prepare({}), queries), "join": join}, run.rounds)
    return {
        "data": data.name,
        "recall": recall_target(data.truth.recall(join().matrix(len(queries), K), K)),
        "function, q/s": len(queries) / times["function"],
        "LATERAL, q/s": len(queries) / times["join"],
        "ratio": Target(times["function"] / times["join"], 0.8),
    }


def self_join_row(run: Run, ours: Batchivf) -> Row:
    data, client = ours.data, Client(run.cluster)
    client.search(ours.table, data.queries[:1], {})
    outer = f"(SELECT id AS query_index, embedding FROM {ours.table}) q"
    join = knn_join(outer, ours.table, data.metric, K, "t.id <> q.query_index")
    cursor = client.conn.cursor()
    with MemoryWatch(client.conn.info.backend_pid) as memory:
        time = seconds(lambda: cursor.execute(f"SELECT count(*), avg(distance) FROM ({join}) j"))
    budget = value(client.conn, "SELECT pg_size_bytes(current_setting('batchivf.batch_memory'))")
    return {
        "data": data.name,
        "k rows each": cursor.fetchall()[0][0] == K * len(data.base),
        "seconds": time,
        "q/s": len(data.base) / time,
        "backend's growth": Target(memory.growth, at_most=int(str(budget)) / 2**20, unit=" MB"),
    }


def measure(run: Run) -> None:
    rows = [join_row(run, run.batchivf(data)) for data in run.datasets()]
    run.report.table(f"A LATERAL join from a table of {BATCH:,} queries", rows)
    rows = [self_join_row(run, run.batchivf(data)) for data in run.datasets("sift")]
    run.report.table("Every row's ten nearest other rows", rows)
