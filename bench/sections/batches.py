"""What a batch gains by its size and by a second core, and what a single query costs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np

from bench.client import Client
from bench.extensions import Batchivf, Hnsw
from bench.report import Row, Target
from bench.run import Run
from bench.sources import Floats
from bench.sweep import K, Sweep, interleave, seconds

SIZES = (1, 10, 100, 1000, 10_000)
SINGLES = 200
CONNECTIONS = 5


def in_batches(search: Callable[[Floats], object], queries: Floats, size: int) -> None:
    for start in range(0, len(queries), size):
        search(queries[start : start + size])


def size_row(run: Run, ours: Batchivf) -> Row:
    search = ours.prepare({})
    queries = {size: ours.data.queries[: max(size, min(1000, SINGLES * size))] for size in SIZES}
    jobs = {size: partial(in_batches, search, queries[size], size) for size in SIZES}
    speeds = {
        size: len(queries[size]) / s for size, s in interleave(jobs, run.short_rounds).items()
    }
    row: dict[str, object] = {f"q/s at {size:,}": speed for size, speed in speeds.items()}
    return {"data": ours.data.name, **row, "1,000 / 1": Target(speeds[1000] / speeds[1], 3)}


def latency_row(run: Run, ours: Batchivf) -> Row:
    """Time ORDER BY ... LIMIT, on a warm connection and as a connection's first statement."""
    data, queries = ours.data, ours.data.queries[:SINGLES]
    contenders = {"batchivf": (ours.client, ours.table, "_float4")}
    if "hnsw" in run.peers:
        hnsw = Hnsw(run.cluster, data)
        for point in Sweep(hnsw).fastest(0.95):
            hnsw.use(point.setting)
            contenders["hnsw"] = (hnsw.client, hnsw.table(point.setting), "vector")

    def singles(name: str, queries: Floats, client: Client | None = None) -> list[object]:
        usual, table, type_name = contenders[name]
        return [(client or usual).nearest(table, data.metric, q, K, type_name) for q in queries]

    def first_search(name: str) -> float:
        client = Client(run.cluster)
        client.set(contenders[name][0].settings)
        return seconds(partial(singles, name, queries[:1], client))

    times = interleave({name: partial(singles, name, queries) for name in contenders}, run.rounds)
    row: dict[str, object] = {"data": data.name}
    for name in contenders:
        row[f"{name}, ms"] = 1000 * times[name] / len(queries)
        row[f"{name} recall"] = data.truth.recall(np.array(singles(name, data.queries[:500])), K)
        row[f"{name} first, ms"] = 1000 * median(first_search(name) for _ in range(CONNECTIONS))
    if "hnsw" in times:
        row["batchivf / hnsw"] = Target(times["batchivf"] / times["hnsw"], at_most=1)
    return row


def cores_row(run: Run, ours: Batchivf) -> Row:
    parallel = run.batchivf(ours.data)
    parallel.client.set({"max_parallel_workers_per_gather": 1})
    queries = ours.data.queries
    jobs = {1: partial(ours.prepare({}), queries), 2: partial(parallel.prepare({}), queries)}
    searches = [ours.prepare({}), run.batchivf(ours.data).prepare({})]

    def in_halves() -> None:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda search, half: search(half), searches, np.array_split(queries, 2)))

    times = interleave({**jobs, 0: in_halves}, run.rounds)
    return {
        "data": ours.data.name,
        "one core, q/s": len(queries) / times[1],
        "two cores, q/s": len(queries) / times[2],
        "gain": Target(times[1] / times[2], 1.6),
        "gain from two connections": f"{times[1] / times[0]:.2f}x",
        "same rows": bool(np.array_equal(jobs[1](), jobs[2]())),
    }


def measure(run: Run) -> None:
    systems = [run.batchivf(data) for data in run.datasets()]
    for title, row in (
        ("Throughput by batch size, with no settings", size_row),
        ("One query in plain SQL, at recall 0.95; first: on a new connection", latency_row),
        (
            "A batch of 10,000 with one parallel worker, or halved between two connections",
            cores_row,
        ),
    ):
        run.report.table(title, [row(run, ours) for ours in systems])
