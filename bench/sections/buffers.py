"""Searching an index ten times shared_buffers: from the system's cache, and from the disk."""

from collections.abc import Mapping
from statistics import median

import numpy as np

from bench.database import SETTINGS
from bench.datasets import Dataset
from bench.extensions import Batchivf, Hnsw, Ivfflat, Pgvector
from bench.report import Row, Target
from bench.run import Run
from bench.sweep import BATCH, K, Point, Sweep, interleave
from tools.cluster import Cluster, Settings
from tools.released import released_server

LEVEL = 0.95
RELEASED = "release 0.1.0"
UNLINKED = "batchivf, graph = off"
PEER_QUERIES = 50  # pgvector shares no work, and each query takes long
READS = """SELECT sum(reads), sum(read_bytes) FROM pg_stat_io
           WHERE object = 'relation' AND backend_type = 'client backend'"""


def open_system(name: str, run: Run, old: Cluster, data: Dataset) -> Batchivf | Pgvector:
    if name == RELEASED:
        return Batchivf(old, data)
    if name == UNLINKED:
        return Batchivf(run.cluster, data, "graph = off", f"{data.name}_unlinked")
    if name == "batchivf":
        return run.batchivf(data)
    return {"hnsw": Hnsw, "ivfflat": Ivfflat}[name](run.cluster, data)


def reads(system: Batchivf | Pgvector) -> np.typing.NDArray[np.float64]:
    """Return the server's requests to read, and their bytes, so far."""
    system.client.conn.execute("SELECT pg_stat_force_next_flush()")
    return np.array(system.client.conn.execute(READS).fetchone(), float)


def timed(
    run: Run, old: Cluster, data: Dataset, points: Mapping[str, Point], settings: Settings
) -> list[Row]:
    """Restart both servers with the settings, and time each system at its point."""
    for cluster in (run.cluster, old):
        cluster.restart(settings)
    counts = {name: PEER_QUERIES if name in run.peers else BATCH for name in points}
    systems = {name: open_system(name, run, old, data) for name in points}
    searches = {name: systems[name].prepare(point.setting) for name, point in points.items()}
    jobs = {name: lambda name=name: searches[name](data.queries[: counts[name]]) for name in points}
    found, traffic = {}, {}
    for name, system in systems.items():
        jobs[name]()
        before = reads(system)
        found[name] = jobs[name]()
        traffic[name] = (reads(system) - before) / len(found[name])
    times = interleave(jobs, run.short_rounds, median)
    speeds = {name: len(found[name]) / time for name, time in times.items()}

    def lead(name: str) -> Target | str:
        ratio = speeds["batchivf"] / speeds[name]
        if name == "batchivf" or not settings["debug_io_direct"]:
            return f"{ratio:.1f}x"
        return Target(ratio, {RELEASED: 3, UNLINKED: 1}.get(name, 10))

    return [
        {
            "system": name,
            "recall": data.truth.recall(found[name], K),
            "q/s": speeds[name],
            "reads a query": float(traffic[name][0]),
            "kB a query": float(traffic[name][1]) / 1000,
            "batchivf's lead": lead(name),
        }
        for name in points
    ]


def measure(run: Run) -> None:
    names = [
        UNLINKED,
        RELEASED,
        *(name for name in ("hnsw", "ivfflat") if name in run.peers),
    ]
    for data in run.datasets("sift"):
        with run.scratch_cluster(server=released_server(run.cluster.server)) as old:
            points = {
                name: point
                for name in names
                for point in Sweep(open_system(name, run, old, data)).fastest(LEVEL)[:1]
            }
            # The sweep has room for a graph, and the runs have not: they will take the lists.
            points = {"batchivf": points[UNLINKED], **points}
            kilobytes = run.batchivf(data).cost.size // 10 // 1024
            try:
                for source, direct in (("the system's cache", ""), ("the disk", "data")):
                    settings = {"shared_buffers": f"{kilobytes}kB", "debug_io_direct": direct}
                    title = f"{data.name} from {source}, shared_buffers = {kilobytes / 1024:.1f}MB"
                    run.report.table(title, timed(run, old, data, points, settings))
            finally:
                roomy = {"shared_buffers": SETTINGS["shared_buffers"], "debug_io_direct": ""}
                run.cluster.restart(roomy)
