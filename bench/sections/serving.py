"""A serving load: several clients send small batches under row security, while rows arrive."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bench import datasets
from bench.database import resident_megabytes
from bench.datasets import SHARES, Dataset
from bench.extensions import Batchivf, Hnsw
from bench.report import Row
from bench.run import Run
from bench.sources import Floats, normalized
from bench.sweep import Point, Sweep, seconds
from tools.cluster import Cluster
from tools.vectors import clustered, copy_rows

ROWS = 20_000
DIMENSIONS = 1536
LATENT_DIMENSIONS = 48
BATCH = 20
CLIENTS = 4
TENANTS = 4
WRITES_PER_SECOND = 20
TURN_SECONDS = 3


@dataclass
class Contender:
    """A system's connections, each as a tenant, and the latencies that they have seen."""

    table: str
    systems: Sequence[Batchivf | Hnsw]
    point: Point
    latencies: list[float] = field(default_factory=list)


def generate(rows: int) -> Dataset:
    """Make vectors like a text model's: many dimensions, with the variance in far fewer."""
    rng, count = np.random.default_rng(0), rows + 2000
    latent = clustered(rng, count, LATENT_DIMENSIONS, clusters=200, spread=1)
    vectors = latent @ rng.standard_normal((LATENT_DIMENSIONS, DIMENSIONS), np.float32)
    vectors = normalized(vectors + 2 * rng.standard_normal(vectors.shape, np.float32))
    data = datasets.of_arrays(f"generated_{rows}", "cosine", vectors[:rows], vectors[rows:])
    return data.derive("tenant", ids=np.flatnonzero(data.lots % TENANTS == 0))


def enlist(cluster: Cluster, table: str, systems: Sequence[Batchivf | Hnsw]) -> Contender:
    cluster.execute(
        f"""GRANT SELECT ON {table} TO tenant;
            ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON {table}
                USING (lot % {TENANTS} = current_setting('app.tenant')::int)"""
    )
    for number, system in enumerate(systems):
        system.client.set({"role": "tenant", "app.tenant": number % TENANTS})
    sweep = Sweep(systems[0])
    point = sweep.measure({}) if isinstance(systems[0], Batchivf) else sweep.fastest(0.95)[0]
    return Contender(table, systems, point)


def take_turn(cluster: Cluster, contender: Contender, queries: Floats, seed: int) -> None:
    rng, deadline = np.random.default_rng(seed), time.monotonic() + TURN_SECONDS

    def read(search: Callable[[Floats], object], rng: np.random.Generator) -> None:
        while time.monotonic() < deadline:
            batch = queries[rng.integers(len(queries), size=BATCH)]
            contender.latencies.append(seconds(partial(search, batch)))

    searches = [system.prepare(contender.point.setting) for system in contender.systems]
    with ThreadPoolExecutor(CLIENTS) as pool, cluster.connect() as conn:
        readers = pool.map(read, searches, rng.spawn(CLIENTS))
        while time.monotonic() < deadline:
            vector = queries[rng.integers(len(queries), size=2)].mean(axis=0, keepdims=True)
            lot = rng.integers(SHARES, size=1)
            copy_rows(conn, contender.table, id=np.array([ROWS]), lot=lot, embedding=vector)
            time.sleep(1 / WRITES_PER_SECOND)
        list(readers)


def summary(contender: Contender, turns: int) -> Row:
    p50, p99 = np.percentile(contender.latencies, [50, 99]).tolist()
    backends = [system.client.conn.info.backend_pid for system in contender.systems]
    return {
        "system": contender.systems[0].name,
        "setting": contender.point.label,
        "recall": contender.point.recall,
        "q/s": BATCH * len(contender.latencies) / (turns * TURN_SECONDS),
        "p50, ms": 1000 * p50,
        "p99, ms": 1000 * p99,
        "MB per backend": max(map(resident_megabytes, backends)),
    }


def measure(run: Run) -> None:
    data = generate(min(ROWS, run.rows or ROWS))
    with run.scratch_cluster({"autovacuum": "on"}) as cluster:
        cluster.execute("CREATE ROLE tenant")
        # The first connection builds the index, and would be charged that memory.
        ours = [Batchivf(cluster, data, run.index_options) for _ in range(1 + CLIENTS)][1:]
        contenders = [enlist(cluster, data.name, ours)]
        if "hnsw" in run.peers:
            theirs = [Hnsw(cluster, data, where="true") for _ in range(1 + CLIENTS)]
            for system in theirs:
                system.build({"index": "hnsw"})
            contenders.append(enlist(cluster, theirs[0].table({"index": "hnsw"}), theirs[1:]))
        for turn in range(run.short_rounds):
            for contender in contenders:
                take_turn(cluster, contender, data.queries, turn)
        title = (
            f"{len(data.base):,} generated rows of {DIMENSIONS:,} dimensions; {CLIENTS} clients, "
            f"each seeing 1/{TENANTS} of them; batches of {BATCH}; inserts going on"
        )
        run.report.table(title, [summary(contender, run.short_rounds) for contender in contenders])
