"""Multivector search of MiniLM's and of generated tokens, beside its exact scan and 0.1.0."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np

from bench import datasets
from bench.client import Client
from bench.database import build_index, create_table, value
from bench.extensions import batchivf_definition
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sources import Floats, normalized
from bench.sweep import K, interleave
from bench.truth import nearest_by_maxsim
from tools.released import released_server
from tools.vectors import Connection, copy_rows

QUERIES = 100
GENERATED_ROWS = 10_000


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


def generated(zipf: float) -> tuple[list[Floats], list[Floats]]:
    """Draw each token by itself from 2,000 words, evenly or by Zipf's law, with some noise."""
    rng, chances = np.random.default_rng(0), 1 / np.arange(1, 2001) ** zipf
    chosen = rng.choice(len(chances), (GENERATED_ROWS + QUERIES) * 16, p=chances / chances.sum())
    tokens = rng.standard_normal((len(chances), 128), np.float32)[chosen]
    tokens = normalized(tokens + np.float32(0.5) * rng.standard_normal(tokens.shape, np.float32))
    texts = np.split(tokens, GENERATED_ROWS + QUERIES)
    return texts[QUERIES:], [text[:8] for text in texts[:QUERIES]]


def token_sets(run: Run) -> Iterator[tuple[str, list[Floats], list[Floats]]]:
    for name in run.data_names or ("wordnet", "unrelated", "zipf"):
        if name in ("wordnet", "unrelated", "zipf"):
            rows, queries = (
                datasets.token_sets() if name == "wordnet" else generated(name == "zipf")
            )
            yield name, rows[: run.rows and run.rows // 10], queries[:QUERIES]


def compare(run: Run, name: str, rows: list[Floats], queries: list[Floats]) -> Row:
    table = f"{name}_tokens_{len(rows)}"
    truth = datasets.cached_truth(table, lambda: nearest_by_maxsim(rows, queries, 2 * K))
    with run.scratch_cluster(server=released_server(run.cluster.server)) as cluster:
        ours, released = Client(run.cluster), Client(cluster)
        builds = []
        for client, options in ((ours, run.index_options), (released, "")):
            if not value(client.conn, "SELECT to_regclass(%s)", table):
                load(client.conn, table, rows)
            builds.append(build_index(client.conn, table, batchivf_definition("maxsim", options)))
        batch = padded(queries)
        jobs = {
            "ours": partial(ours.search, table, batch, {"k": K}),
            "released": partial(released.search, table, batch, {"k": K}),
            "exact": partial(ours.search, table, batch, {"k": K, "exact": True}),
        }
        recalls = {
            side: truth.recall(jobs[side]().matrix(len(queries), K), K)
            for side in ("ours", "released")
        }
        times = interleave(jobs, run.short_rounds, median)
    real, gain = name == "wordnet", times["released"] / times["ours"]
    return {
        "tokens": name,
        "rows": len(rows),
        "vectors": sum(map(len, rows)),
        "recall": recall_target(recalls["ours"]),
        "q/s": len(queries) / times["ours"],
        "gain over the exact scan": Target(times["exact"] / times["ours"], 10 if real else 1),
        "0.1.0's recall": recalls["released"],
        "gain over 0.1.0": Target(gain, 4) if real else f"{gain:.2f}x",
        "build, CPU s": builds[0].seconds,
    }


def measure(run: Run) -> None:
    rows = [compare(run, *tokens) for tokens in token_sets(run)]
    run.report.table(f"maxsim, a batch of {QUERIES}: medians of {run.short_rounds} rounds", rows)
