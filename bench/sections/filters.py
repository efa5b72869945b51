"""Filters that keep from 90% to 0.01% of Fashion-MNIST, deleted rows, and the exact scan."""

import math
from functools import partial

import numpy as np

from bench.datasets import SHARES, Dataset
from bench.extensions import Batchivf, BtreeAndSort, Hnsw, Ivfflat
from bench.libraries import Faiss
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import BATCH, K, Point, Sweep, System, interleave, retime

KEPT = (9000, 5000, 1000, 100, 10, 1)
STRATEGIES = ("exact", "mask", "recheck")


def filtered(data: Dataset, column: str, kept: int) -> tuple[Dataset, int]:
    """Return the answers under `column < kept`, and how many rows pass.

    A filter on spot keeps some classes, and its queries come from the others.
    """
    ids = np.flatnonzero((data.spots if column == "spot" else data.lots) < kept)
    queries = data.queries
    if column == "spot":
        assert data.labels is not None and data.query_labels is not None
        queries = queries[data.query_labels > np.percentile(data.labels[ids], 95)]
    return data.derive(f"{column}{kept}", queries=queries[:BATCH], ids=ids), len(ids)


def pgvector_finalists(
    run: Run, data: Dataset, table: str, where: str, recall: float
) -> list[tuple[System, Point]]:
    """Find what pgvector does best at this recall, by iterative scans or without its index."""
    kinds = [BtreeAndSort, Hnsw] * ("hnsw" in run.peers) + [Ivfflat] * ("ivfflat" in run.peers)
    entries: list[tuple[System, Point]] = []
    for kind in kinds:
        system = kind(run.cluster, data, where, table)
        to_beat = max((point.qps for _, point in entries), default=0)
        level = math.floor(recall * 100) / 100
        entries += [(system, point) for point in Sweep(system).fastest(level, to_beat)]
    best = max((point.qps for _, point in entries), default=0)
    return [(system, point) for system, point in entries if point.qps > best / 4]


def filter_row(run: Run, whole: Dataset, column: str, kept: int) -> Row:
    data, matches = filtered(whole, column, kept)
    where = f"{column} < {kept}"
    ours = Batchivf(run.cluster, data, run.index_options, whole.name)
    sweep = Sweep(ours)
    auto = sweep.measure({"filter": where})
    forced = {
        name: sweep.measure({"filter": where, "filter_strategy": name}) for name in STRATEGIES
    }
    # A strategy that is far behind needs no closer timing.
    close = [name for name in STRATEGIES if forced[name].qps > auto.qps / 3]
    peers = pgvector_finalists(run, data, whole.name, where, auto.recall)
    entries: list[tuple[System, Point]] = [(ours, forced[name]) for name in close]
    auto, *timed = retime([(ours, auto), *entries, *peers], run.rounds)
    forced.update(zip(close, timed, strict=False))

    counts = (ours.prepare(auto.setting)(data.queries) >= 0).sum(axis=1)
    row: dict[str, object] = {
        "kept": f"{100 * kept / SHARES:g}%",
        "min(k, matches) rows": bool((counts == min(K, matches)).all()),
        "recall": recall_target(auto.recall),
        "auto, q/s": auto.qps,
        **{name: point.qps for name, point in forced.items()},
        "best forced / auto": Target(max(p.qps for p in forced.values()) / auto.qps, at_most=1.5),
    }
    if peers:
        names = [system.name for system, _ in peers]
        name, peer = max(zip(names, timed[len(close) :], strict=True), key=lambda e: e[1].qps)
        row["pgvector, q/s"] = peer.qps
        row["by"] = f"{name.removeprefix('pgvector ')} ({peer.recall:.3f})"
        row["auto / pgvector"] = Target(auto.qps / peer.qps, 10)
    return row


def deleted_row(run: Run, whole: Dataset) -> Row:
    data, _ = filtered(whole, "lot", SHARES // 10)
    with run.scratch_cluster() as cluster:
        ours = Batchivf(cluster, data, run.index_options)
        cluster.execute(f"DELETE FROM {ours.table} WHERE lot >= {SHARES // 10}")
        [point] = retime([(ours, Sweep(ours).measure({}))], run.short_rounds)
    return {"recall": recall_target(point.recall), "q/s": point.qps}


def exact_row(run: Run, data: Dataset) -> Row:
    queries = data.queries[:BATCH]
    search = partial(run.batchivf(data).prepare({"exact": True}), queries)
    jobs = {"batchivf": search, "FAISS": partial(Faiss(data).flat.search, queries, K)}
    times = interleave(jobs, run.short_rounds)
    return {
        "recall": recall_target(data.truth.recall(search(), K), 1),
        "exact, q/s": len(queries) / times["batchivf"],
        "FAISS IndexFlat, q/s": len(queries) / times["FAISS"],
        "ratio": Target(times["FAISS"] / times["batchivf"], 0.7),
    }


def measure(run: Run) -> None:
    data = run.load("fashion")
    run.batchivf(data)
    for column, title in (("lot", "at random"), ("spot", "by class, queried from other classes")):
        rows = [filter_row(run, data, column, kept) for kept in KEPT]
        run.report.table(f"Filters on {data.name} that keep rows {title}", rows)
    run.report.table("90% of the rows deleted and not yet vacuumed", [deleted_row(run, data)])
    run.report.table(f"The exact scan, {BATCH:,} queries", [exact_row(run, data)])
