"""Searching an index that is ten times shared_buffers, from the operating system's cache."""

from bench.database import SETTINGS
from bench.datasets import Dataset
from bench.extensions import Hnsw, Ivfflat
from bench.run import Run
from bench.sweep import Point, Sweep, System, retime


def timed(run: Run, data: Dataset) -> dict[str, Point]:
    """Time batchivf with no settings, and pgvector at recall 0.95."""
    ours = run.batchivf(data)
    entries: list[tuple[System, Point]] = [(ours, Sweep(ours).measure({}))]
    for name, kind in (("hnsw", Hnsw), ("ivfflat", Ivfflat)):
        if name in run.peers:
            peer = kind(run.cluster, data)
            entries += [(peer, point) for point in Sweep(peer).fastest(0.95)[:1]]
    points = retime(entries, run.short_rounds)
    return {system.name: point for (system, _), point in zip(entries, points, strict=True)}


def measure(run: Run) -> None:
    for data in run.datasets("sift"):
        roomy = timed(run, data)
        kilobytes = run.batchivf(data).cost.size // 10 // 1024
        run.cluster.restart({"shared_buffers": f"{kilobytes}kB"})
        tight = timed(run, data)
        run.cluster.restart({"shared_buffers": SETTINGS["shared_buffers"]})
        rows = [
            {
                "system": name,
                "recall": point.recall,
                "all in shared_buffers, q/s": roomy[name].qps,
                "a tenth, q/s": point.qps,
                "batchivf's lead": f"{tight['batchivf'].qps / point.qps:.1f}x",
            }
            for name, point in tight.items()
        ]
        run.report.table(f"{data.name} with shared_buffers = {kilobytes / 1024:.1f}MB", rows)
