"""Multivector search over MiniLM's token embeddings, against its own exact scan."""

from functools import partial

import numpy as np

from bench import datasets
from bench.client import Client
from bench.database import build_index, create_table, value
from bench.extensions import batchivf_definition
from bench.report import Target, recall_target
from bench.run import Run
from bench.sources import Floats
from bench.sweep import K, interleave
from bench.truth import nearest_by_maxsim
from tools.vectors import Connection, copy_rows

QUERIES = 100


def load(conn: Connection, table: str, rows: list[Floats]) -> None:
    with conn.transaction():
        create_table(conn, table)
        lengths = np.array([len(row) for row in rows])
        for length in np.unique(lengths):
            ids = np.flatnonzero(lengths == length)
            copy_rows(conn, table, id=ids, embedding=np.stack([rows[i] for i in ids]))
    conn.execute(f"VACUUM (FREEZE, ANALYZE) {table}")


def padded(queries: list[Floats]) -> Floats:
    longest = max(map(len, queries))
    return np.stack([np.pad(query, ((0, longest - len(query)), (0, 0))) for query in queries])


def measure(run: Run) -> None:
    rows, queries = datasets.token_sets()
    rows, queries = rows[: run.rows and run.rows // 10], queries[:QUERIES]
    table, client = f"tokens_{len(rows)}", Client(run.cluster)
    truth = datasets.cached_truth(table, lambda: nearest_by_maxsim(rows, queries, 2 * K))
    if not value(client.conn, "SELECT to_regclass(%s)", table):
        load(client.conn, table, rows)
    build = build_index(client.conn, table, batchivf_definition("maxsim", run.index_options))

    search = partial(client.search, table, padded(queries))
    recall = truth.recall(search({"k": K}).matrix(len(queries), K), K)
    jobs = {exact: partial(search, {"k": K, "exact": exact}) for exact in (False, True)}
    times = interleave(jobs, min(run.rounds, 2))
    row = {
        "rows": len(rows),
        "vectors": sum(map(len, rows)),
        "recall": recall_target(recall),
        "q/s": len(queries) / times[False],
        "exact, q/s": len(queries) / times[True],
        "gain": Target(times[True] / times[False], 10),
        "build, CPU s": build.seconds,
    }
    run.report.table(f"maxsim, a batch of {len(queries)} glosses", [row])
