"""Building on five million generated vectors of 768 dimensions, or as many as the disk holds."""

import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np

from bench.database import create_table, progress, relation_size, value, wal_position
from bench.extensions import batchivf_definition
from bench.report import Target, recall_target
from bench.run import Run
from bench.sources import Floats
from bench.sweep import seconds
from tools.cluster import Cluster
from tools.vectors import copy_rows

ROWS = 5_000_000
DIMENSIONS = 768
LATENT = 24
CHUNK = 20_000
MEMORY_MB = 1024
BYTES_ON_DISK = 4 * 4 * DIMENSIONS  # for each row: the table, the index, temporary files, and room
SETTINGS = {
    "maintenance_work_mem": f"{MEMORY_MB}MB",
    "max_parallel_maintenance_workers": 1,
    "max_wal_size": "2GB",
    "shared_buffers": "1GB",
}


def generated(chunk: int, count: int) -> Floats:
    """Draw vectors near one bent surface, as embeddings lie."""
    mixing = np.random.default_rng(0).standard_normal((LATENT, DIMENSIONS), np.float32)
    rng = np.random.default_rng([1, chunk])
    vectors = np.tanh(rng.standard_normal((count, LATENT), np.float32) @ mixing / LATENT**0.5)
    noise = rng.random(vectors.shape, np.float32) - 0.5
    return np.asarray(vectors + 0.15 * noise, np.float32)


def megabytes(pid: int, field: str) -> float:
    """Return a line of a process's status, or 0 if it has ended."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) / 1024
    except (OSError, IndexError):
        return 0


def footprint(cluster: Cluster, pids: list[int]) -> tuple[float, float]:
    """Return the processes' own memory with the segments they share, and the temporary files."""

    def size(paths: list[Path]) -> float:
        total = 0
        for path in paths:
            try:
                total += path.stat().st_size
            except FileNotFoundError:
                continue
        return total / 2**20

    maps = Path(f"/proc/{pids[0]}/maps").read_text().split()
    shared = size([Path(name) for name in set(maps) if name.startswith("/dev/shm/PostgreSQL")])
    files = size(list((cluster.data_dir / "base" / "pgsql_tmp").glob("*/*")))
    return shared + sum(megabytes(pid, "RssAnon") for pid in pids), files


def build_row(run: Run, cluster: Cluster, rows: int) -> dict[str, object]:
    conn, watcher, table = cluster.connect(), cluster.connect(), f"generated_{rows}"
    progress(f"loading {table}")
    create_table(conn, table)
    conn.execute(f"ALTER TABLE {table} ALTER embedding SET STORAGE PLAIN")
    for chunk, first in enumerate(range(0, rows, CHUNK), 1):
        ids = np.arange(first, min(first + CHUNK, rows))
        copy_rows(conn, table, id=ids, embedding=generated(chunk, len(ids)))
    conn.execute(f"VACUUM FREEZE {table}")
    conn.execute("CHECKPOINT")

    progress(f"indexing {table}")
    builder, start = cluster.connect(), wal_position(conn)
    pid, peak = builder.info.backend_pid, np.zeros(2)
    # Only the smaller table would get a graph, which would flatter the larger one's time.
    options = run.index_options or "graph = off"
    build = f"CREATE INDEX big ON {table} USING {batchivf_definition('l2', options)}"
    with ThreadPoolExecutor() as pool:
        task = pool.submit(seconds, lambda: builder.execute(build))
        while wait([task], 0.5).not_done:
            workers = watcher.execute(
                "SELECT pid FROM pg_stat_activity WHERE leader_pid = %s", [pid]
            )
            peak = np.maximum(peak, footprint(cluster, [pid, *(row[0] for row in workers)]))
    row = {
        "rows": rows,
        "lists": value(conn, "SELECT lists FROM batchivf_info('big')"),
        "build, s": task.result(),
        "s for a million": task.result() / rows * 1e6,
        "memory": Target(float(peak[0]), at_most=MEMORY_MB, unit=" MB"),
        "temporary files, MB": float(peak[1]),
        "WAL, MB": (wal_position(conn) - start) / 2**20,
        "index, MB": relation_size(conn, "big") / 2**20,
    }
    recall = "SELECT mean_recall FROM batchivf_recall('big', %s)"
    row["recall"] = recall_target(float(str(value(conn, recall, generated(0, 200)))), 0.94)
    conn.execute(f"DROP TABLE {table}")
    return row


def measure(run: Run) -> None:
    with run.scratch_cluster(SETTINGS) as cluster:
        room = shutil.disk_usage(cluster.data_dir).free // BYTES_ON_DISK
        most = min(run.rows or ROWS, room)
        small, large = (build_row(run, cluster, rows) for rows in (most // 10, most))
    ratio = float(str(large["s for a million"])) / float(str(small["s for a million"]))
    large["time for each row"] = Target(ratio, at_most=1.5)
    run.report.table(f"Two cores, maintenance_work_mem = {MEMORY_MB}MB", [small, large])
