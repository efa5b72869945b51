"""Recall on generated data sets that are awkward for calibration, and the estimate's honesty."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from bench.database import progress
from bench.report import Row, Target, recall_target
from bench.run import Run
from tools.awkward import KINDS, Floats
from tools.vectors import Connection, copy_rows

SETS = 200
ROWS = 20_000
QUERIES = 2000
METRICS = ("l2", "cosine", "ip")
KS = (1, 10, 100)
SEARCH = """SELECT (item).id FROM batchivf_search(NULL::awkward, 'v', %s,
            k => %s, recall => %s, filter => %s, filter_strategy => 'mask')"""


def ranking_values(rows: Floats, queries: Floats, metric: str) -> NDArray[np.float64]:
    """For each query, values that order the rows as their distances do."""
    wide = rows.astype(np.float64)
    products, squares = queries @ wide.T, (wide**2).sum(1)
    if metric == "l2":
        return np.asarray(squares - 2 * products)
    return np.asarray(-products / np.sqrt(squares) if metric == "cosine" else -products)


def measure_set(conn: Connection, number: int, row_count: int) -> dict[str, float]:
    """The kinds, metrics and values of k take turns, so that every combination comes up."""
    rng = np.random.default_rng(number)
    draw = list(KINDS.values())[number % len(KINDS)]
    metric, k = METRICS[number % 3], KS[number // 30 % 3]
    rows, queries = draw(rng, row_count, QUERIES, int(rng.integers(16, 128)))
    truth = ranking_values(rows, queries, metric)
    conn.execute("DROP TABLE IF EXISTS awkward; CREATE TABLE awkward (id int, v real[])")
    copy_rows(conn, "awkward", id=np.arange(len(rows)), v=rows)
    conn.execute(f"CREATE INDEX awkward_index ON awkward USING batchivf (v array_{metric}_ops)")

    def recall(target: float, step: int = 1) -> float:
        condition = f"id % {step} = 0" if step > 1 else None
        found = conn.execute(SEARCH, [queries, k, target, condition]).fetchall()
        got = np.take_along_axis(truth, np.reshape(found, (-1, k)), 1)
        kth = np.partition(truth[:, ::step], k - 1, axis=1)[:, k - 1 : k]
        return float(np.mean(got <= kth + 1e-12 * np.abs(kth)))

    default = recall(0.95)
    own = conn.execute("SELECT mean_recall FROM batchivf_recall('awkward_index', k => %s)", [k])
    return {
        "default": default,
        "0.99": recall(0.99),
        "filtered": recall(0.95, 20),
        "error": own.fetchall()[0][0] - default,
    }


def summary(kind: str, results: list[dict[str, float]]) -> Row:
    return {
        "kind": kind,
        "sets": len(results),
        "least by default": recall_target(min(one["default"] for one in results), 0.94),
        "least at 0.99": recall_target(min(one["0.99"] for one in results), 0.985),
        "least under a 5% filter": recall_target(min(one["filtered"] for one in results), 0.94),
        "worst error of batchivf_recall": Target(
            max(abs(one["error"]) for one in results), at_most=0.02, unit=""
        ),
    }


def measure(run: Run) -> None:
    results = defaultdict(list)
    with run.scratch_cluster() as cluster, cluster.connect() as conn:
        for number in range(SETS):
            kind = list(KINDS)[number % len(KINDS)]
            results[kind].append(measure_set(conn, number, min(run.rows or ROWS, ROWS)))
            progress(f"{number}, {kind}: {results[kind][-1]}")
    run.report.table("Recall on awkward data", [summary(*item) for item in results.items()])
