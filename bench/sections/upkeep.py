"""An index that nobody looks after but autovacuum: through growth, drift and churn."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bench.database import create_table, progress, relation_size, value, wal_position
from bench.datasets import SHARES, Dataset
from bench.extensions import Batchivf
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import Sweep, System, retime, seconds
from tools.cluster import EAGER_AUTOVACUUM, Cluster, wait_until
from tools.vectors import copy_rows

# Autovacuum keeps its defaults, except that it looks for work every second.
AUTOVACUUM = {**EAGER_AUTOVACUUM, "autovacuum_work_mem": "64MB"}
DRIFT_ROWS = 400_000
CHURN_ROWS = 200_000
CHURN_ROUNDS = 10
GROWTH_STEPS = 9
NEW_SHARE = 0.07


def insert(ours: Batchivf, data: Dataset, ids: np.typing.NDArray[np.int64]) -> None:
    copy_rows(ours.client.conn, ours.table, id=ids, lot=data.lots[ids], embedding=data.base[ids])


def wait_for_autovacuum(ours: Batchivf) -> None:
    """Wait until no vacuum of the table is running or due, by autovacuum's default thresholds."""
    conn = ours.client.conn
    conn.execute("SELECT pg_stat_force_next_flush()")
    idle = """
        SELECT n_dead_tup <= 50 + 0.2 * reltuples AND n_ins_since_vacuum <= 1000 + 0.2 * reltuples
               AND NOT EXISTS (SELECT FROM pg_stat_progress_vacuum p WHERE p.relid = c.oid)
        FROM pg_stat_user_tables JOIN pg_class c ON c.oid = relid WHERE c.oid = %s::regclass"""
    wait_until(lambda: value(conn, idle, ours.table), "autovacuum", timeout=1800)


def compare(
    run: Run, cluster: Cluster, history: str, aged: Batchivf, change: Callable[[], None]
) -> Row:
    """Change a table, leave it to autovacuum, and compare it with a fresh build of its rows."""
    progress(f"{aged.table}: {history}")
    changing, waiting = seconds(change), seconds(lambda: wait_for_autovacuum(aged))
    fresh = Batchivf(cluster, aged.data, run.index_options)
    fresh.name = "fresh"
    systems: list[System] = [aged, fresh]
    old, new = retime([(system, Sweep(system).measure({})) for system in systems], run.rounds)
    return {
        "history": history,
        "rows": len(aged.data.base),
        "writing, s": changing,
        "then autovacuum, s": waiting,
        "recall": recall_target(old.recall),
        "q/s": old.qps,
        "fresh build's recall": new.recall,
        "of its speed": Target(old.qps / new.qps, 0.85),
    }


def growth_row(run: Run, cluster: Cluster, data: Dataset) -> Row:
    create_table(cluster.connect(), "grown")
    aged = Batchivf(cluster, data, run.index_options, "grown")
    ids = np.arange(len(data.base))
    return compare(
        run, cluster, "created empty, then filled", aged, lambda: insert(aged, data, ids)
    )


def stepwise_row(run: Run, cluster: Cluster, data: Dataset) -> Row:
    """Grow tenfold in equal steps.  The index's WAL is all that a table without one lacks."""
    conn, steps = cluster.connect(), np.array_split(np.arange(len(data.base)), GROWTH_STEPS + 1)
    create_table(conn, "unindexed")
    conn.execute("ALTER TABLE unindexed SET (autovacuum_enabled = off)")
    start = wal_position(conn)
    copy_rows(conn, "unindexed", id=np.concatenate(steps), lot=data.lots, embedding=data.base)
    without_index = wal_position(conn) - start
    conn.execute("DROP TABLE unindexed")

    start, written = wal_position(conn), []
    first = replace(data, base=data.base[steps[0]], labels=None)
    aged = Batchivf(cluster, first, run.index_options, "stepwise")
    aged.data = data

    def change() -> None:
        for ids in steps[1:]:
            insert(aged, data, ids)
            wait_for_autovacuum(aged)
        written.append(wal_position(conn) - start - without_index)

    row = compare(run, cluster, "grown tenfold in steps", aged, change)
    size = relation_size(conn, "stepwise_index")
    return {**row, "index's WAL / its size": Target(written[0] / size, at_most=4)}


def new_rows_row(run: Run, cluster: Cluster, data: Dataset) -> Row:
    old = int(len(data.base) / (1 + NEW_SHARE))
    first = replace(data, base=data.base[:old], labels=None)
    ours = Batchivf(cluster, first, run.index_options, "topped_up")
    conn = ours.client.conn
    insert(ours, data, np.arange(old, len(data.base)))
    start = wal_position(conn)
    took = seconds(lambda: conn.execute("VACUUM topped_up"))
    written = wal_position(conn) - start
    return {
        "data": data.name,
        "VACUUM, s": took,
        "its WAL, MB": written / 1e6,
        "of the new vectors' bytes": Target(written / data.base[old:].nbytes, at_most=3),
    }


def drift_row(run: Run, cluster: Cluster, data: Dataset) -> Row:
    """Cut the space in two across its widest direction, and replace one half by the other."""
    sample = data.base[:5000]
    direction = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][0]
    direction *= np.sign(direction.sum())
    middle = np.median(data.base @ direction)
    beyond = data.base @ direction > middle
    before = replace(data, base=data.base[~beyond], labels=None)
    queries = data.queries[data.queries @ direction > middle]
    after = data.derive("drifted", base=data.base[beyond], queries=queries[:1000])
    aged = Batchivf(cluster, before, run.index_options, "drifting")
    aged.data = after

    def change() -> None:
        with aged.client.conn.transaction():
            aged.client.conn.execute("DELETE FROM drifting")
            insert(aged, after, np.arange(len(after.base)))

    return compare(run, cluster, "all rows replaced from another region", aged, change)


def churn_row(run: Run, cluster: Cluster, data: Dataset) -> Row:
    ours, sizes = Batchivf(cluster, data, run.index_options, "churned"), []
    conn, rng = ours.client.conn, np.random.default_rng(0)
    for _ in range(CHURN_ROUNDS):
        lots = rng.choice(SHARES, SHARES // 5, replace=False)
        conn.execute("DELETE FROM churned WHERE lot IN (SELECT unnest(%s))", [lots])
        insert(ours, data, np.flatnonzero(np.isin(data.lots, lots)))
        conn.execute("VACUUM churned")
        sizes.append(relation_size(conn, "churned_index") / ours.cost.size)
    return {
        "data": data.name,
        "size by round": " ".join(f"{size:.2f}" for size in sizes),
        "last / fresh": Target(sizes[-1], at_most=2.2),
        "growth in the last three": Target(sizes[-1] / sizes[-4], at_most=1.02),
        "recall": recall_target(Sweep(ours).measure({}).recall),
    }


def measure(run: Run) -> None:
    for data in run.datasets("sift"):
        with run.scratch_cluster(AUTOVACUUM) as cluster:
            rows = [
                growth_row(run, cluster, data),
                stepwise_row(run, cluster, data),
                drift_row(run, cluster, data.cut(DRIFT_ROWS)),
            ]
        run.report.table(f"{data.name}, left to autovacuum", rows)
        with run.scratch_cluster() as cluster:
            topped_up = new_rows_row(run, cluster, data)
            row = churn_row(run, cluster, data.cut(CHURN_ROWS))
        run.report.table(f"{data.name}, VACUUM after {NEW_SHARE:.0%} of new rows", [topped_up])
        run.report.table(f"{data.name}, ten rounds of replacing 20% of the rows and VACUUM", [row])
