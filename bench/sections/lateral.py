"""The kNN join in plain SQL: its speed beside the function's, and its memory on a self-join."""

from functools import partial

import numpy as np

from bench.client import Client, knn_join
from bench.database import MemoryWatch, build_index, load_table, value
from bench.extensions import Batchivf, batchivf_definition, prewarm
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import BATCH, K, interleave, seconds
from tools.vectors import copy_rows


def join_row(run: Run, ours: Batchivf) -> Row:
    """The join is on a copy with vector columns, where the server has pgvector."""
    data, client, queries = ours.data, ours.client, ours.data.queries[:BATCH]
    table, column = ours.table, "real[]"
    if run.cluster.server.has_extension("vector"):
        table, column = f"{data.name}_vectors", f"vector({data.dimensions})"
        client.conn.execute("CREATE EXTENSION IF NOT EXISTS batchivf_pgvector")
        load_table(client.conn, table, data, column)
        definition = batchivf_definition(data.metric, run.index_options)
        build_index(client.conn, table, definition.replace("array_", "vector_"))
        prewarm(client, table)
    client.conn.execute(f"CREATE TEMP TABLE queries (query_index int, embedding {column})")
    copy_rows(client.conn, "queries", query_index=1 + np.arange(len(queries)), embedding=queries)
    client.conn.execute("ANALYZE queries")
    join = partial(client.answer, knn_join("queries q", table, data.metric, K))
    times = interleave({"function": partial(ours.prepare({}), queries), "join": join}, run.rounds)
    return {
        "data": data.name,
        "columns": column,
        "recall": recall_target(data.truth.recall(join().matrix(len(queries), K), K)),
        "function, q/s": len(queries) / times["function"],
        "LATERAL, q/s": len(queries) / times["join"],
        "ratio": Target(times["function"] / times["join"], 0.8),
    }


def count_self_join(client: Client, ours: Batchivf) -> object:
    """Find every row's nearest other rows, and return how many pairs that makes."""
    outer = f"(SELECT id AS query_index, embedding FROM {ours.table}) q"
    join = knn_join(outer, ours.table, ours.data.metric, K, "t.id <> q.query_index")
    return value(client.conn, f"SELECT count(*), avg(distance) FROM ({join}) j")


def self_join_row(run: Run, ours: Batchivf) -> Row:
    data, client, pairs = ours.data, Client(run.cluster), []
    client.search(ours.table, data.queries[:1], {})
    with MemoryWatch(client.conn.info.backend_pid) as memory:
        time = seconds(lambda: pairs.append(count_self_join(client, ours)))
    budget = value(client.conn, "SELECT pg_size_bytes(current_setting('batchivf.batch_memory'))")
    return {
        "data": data.name,
        "k rows each": pairs == [K * len(data.base)],
        "seconds": time,
        "q/s": len(data.base) / time,
        "backend's growth": Target(memory.growth, at_most=int(str(budget)) / 2**20, unit=" MB"),
    }


def measure(run: Run) -> None:
    rows = [join_row(run, run.batchivf(data)) for data in run.datasets()]
    run.report.table(f"A LATERAL join from a table of {BATCH:,} queries", rows)
    rows = [self_join_row(run, run.batchivf(data)) for data in run.datasets("sift")]
    run.report.table("Every row's ten nearest other rows", rows)
