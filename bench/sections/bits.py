"""Hamming search of embeddings quantized to a bit for each dimension, beside hnsw and FAISS."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import faiss
import numpy as np
import psycopg

from bench.client import Client
from bench.database import Build, build_index, load_table
from bench.datasets import Dataset
from bench.extensions import RECALLS, prewarm
from bench.libraries import Library
from bench.report import Target, recall_target
from bench.run import Run
from bench.sources import Floats, Ints
from bench.sweep import BATCH, K, Setting, Sweep, System, interleave, rungs
from tools.cluster import Cluster
from tools.vectors import array_header, fill_rows

RECALL = 0.95


def quantized(data: Dataset) -> Dataset:
    """Make rows of 0 and 1, whose order by L2 is that by Hamming, and packed queries."""
    levels = 0 if data.metric == "cosine" else np.median(data.base, axis=0)
    base, queries = (
        (vectors > levels)[:, : data.dimensions // 8 * 8].astype(np.float32)
        for vectors in (data.base, data.queries[:BATCH])
    )
    bits = data.derive("bits", base=base, queries=queries, metric="l2", depth=1000)
    return replace(bits, queries=packed(queries))


def packed(bits: Floats) -> Any:
    return np.packbits(bits > 0, axis=1)


class InPostgres(System):
    """An index on its own table of bit(n)."""

    method: str

    def __init__(self, cluster: Cluster, data: Dataset, options: str = "") -> None:
        self.client, self.data, self.table = Client(cluster), data, f"{data.name}_{self.method}"
        conn = self.client.conn
        conn.execute("CREATE EXTENSION IF NOT EXISTS batchivf_pgvector")
        load_table(conn, self.table, data, f"bit({data.dimensions})")
        definition = f"{self.method} (embedding bit_hamming_ops)"
        self.cost = build_index(conn, self.table, definition + (options and f" WITH ({options})"))
        prewarm(self.client, self.table)

    def build(self, setting: Setting) -> Build:
        return self.cost

    def join(self, queries: Floats) -> Ints:
        """Search in plain SQL, with the queries as a binary varbit[]."""
        lengths = struct.pack(">ii", 4 + queries.shape[1], self.data.dimensions)
        header = array_header((len(queries),), psycopg.postgres.types["varbit"].oid)
        rows = f"""SELECT query_index, id, distance
            FROM unnest($1::varbit[]) WITH ORDINALITY q(bits, query_index), LATERAL (
                SELECT id, embedding <~> bits AS distance FROM {self.table}
                ORDER BY distance LIMIT {K}) n"""
        cells = fill_rows(len(queries), lengths, (queries, "u1"))
        return self.client.answer(rows, header + cells.tobytes()).matrix(len(queries), K)


class Ours(InPostgres):
    name = method = "batchivf"
    finalists = 2

    def ladders(self) -> Iterator[list[Setting]]:
        yield [{"recall": recall} for recall in RECALLS]
        yield [{"probes": probes} for probes in rungs(1, 16 * self.data.root_lists)]

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        def search(queries: Floats) -> Ints:
            answer = self.client.search(self.table, queries, {"k": K, **setting})
            return answer.matrix(len(queries), K)

        return search


class Hnsw(InPostgres):
    name, method = "pgvector hnsw", "hnsw"

    def ladders(self) -> Iterator[list[Setting]]:
        yield [{"ef_search": ef} for ef in rungs(K, 1000, 1.15)]

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        def search(queries: Floats) -> Ints:
            self.client.set({"enable_seqscan": "off", "hnsw.ef_search": setting["ef_search"]})
            return self.join(queries)

        return search


class BinaryIvf(Library):
    """FAISS's binary IVF, with the best rows kept by counting or in a heap."""

    name = "FAISS binary IVF"
    package = "faiss-cpu"
    finalists = 3

    def ladders(self) -> Iterator[list[Setting]]:
        for lists in (self.data.root_lists * factor for factor in (4, 2, 1, 8)):
            for way in ("counting", "heap"):
                yield [{"index": f"BIVF{lists}", "way": way, "probes": n} for n in rungs(1, lists)]

    def write(self, index: str, folder: Path) -> None:
        built, rows = faiss.index_binary_factory(self.data.dimensions, index), packed(self.rows)
        built.train(rows)
        built.add(rows)
        faiss.write_index_binary(built, str(folder / "index"))

    def read(self, folder: Path) -> Any:
        return faiss.read_index_binary(str(folder / "index"))

    def prepare(self, setting: Setting) -> Callable[[Floats], Ints]:
        index = self.open(setting)

        def search(queries: Floats) -> Ints:
            index.nprobe, index.use_heap = setting["probes"], setting["way"] == "heap"
            return np.asarray(index.search(queries, K)[1])

        return search


def measure(run: Run) -> None:
    if not run.cluster.server.has_extension("vector"):
        raise SystemExit("bit vectors need pgvector")
    for data in map(quantized, run.datasets("wordnet")):
        ours = Ours(run.cluster, data, run.index_options)
        peers: dict[System, float] = {}
        if "hnsw" in run.peers:
            peers[Hnsw(run.cluster, data)] = 5
        if "faiss" in run.peers:
            peers[BinaryIvf(data)] = 1
        compare(run, ours, peers)


def compare(run: Run, ours: Ours, peers: dict[System, float]) -> None:
    """Time each system's finalists in turn; `peers` has the gain that is wanted over each."""
    data = ours.data
    entries = [
        (system, point.label, system.build(point.setting), system.prepare(point.setting))
        for system in (ours, *peers)
        for point in Sweep(system).fastest(RECALL)
    ]
    finalists = len(entries)
    entries += [
        (ours, "defaults", ours.cost, ours.prepare({})),
        (ours, "join", ours.cost, ours.join),
    ]
    jobs = {n: partial(entry[3], data.queries) for n, entry in enumerate(entries)}
    recalls = [data.truth.recall(job(), K) for job in jobs.values()]
    times = interleave(jobs, run.rounds, median)
    best = {entries[n][0]: n for n in sorted(range(finalists), key=lambda n: -times[n])}

    rows = []
    for n in sorted([*best.values(), *range(finalists, len(entries))]):
        system, label, build, _ = entries[n]
        gain = Target(times[n] / times[best[ours]], peers[system]) if system in peers else None
        rows.append(
            {
                "system": system.name,
                "setting": label,
                "recall": recall_target(recalls[n]),
                "q/s": len(data.queries) / times[n],
                "batchivf's gain": gain,
                "build, CPU s": build.seconds,
                "MB": build.size / 1e6,
            }
        )
    rows += [{"system": p.name, "setting": "none has the recall"} for p in peers if p not in best]
    run.report.table(f"{data.name}: {len(data.base):,} rows of {data.dimensions} bits", rows)
