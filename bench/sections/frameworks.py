"""A batch through LangChain and LlamaIndex, beside each framework's own loop over hnsw."""

from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from bench.database import progress
from bench.framework_stores import STORES, TENANTS, AnyStore, Call, Site
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sources import Ints
from bench.sweep import BATCH, K, interleave
from bench.truth import Truth, nearest

# Three hnsw indexes are built in every run.
ROWS = 20_000
RECALL = 0.95
# hnsw's settings, from the cheapest.  The first that has the recall on TRIAL queries is timed.
EF_SEARCH = (10, 15, 20, 30, 40, 60, 80, 120, 160, 240, 400, 1000)
TRIAL = range(100)
SPEEDUP = 5


def row_ids(store: AnyStore, results: list[list[Any]]) -> Ints:
    ids = np.full((len(results), K), -1)
    for row, found in zip(ids, results, strict=True):
        row[: len(found)] = [store.row_id(one) for one in found]
    return ids


def tune_hnsw(site: Site, store: AnyStore, call: Call, truth: Truth, filtered: bool) -> int:
    """Leave the database with the lowest ef_search that has the recall, and return it."""
    change = f"ALTER DATABASE {site.database} SET hnsw."
    site.cluster.execute(f"{change}iterative_scan = {'relaxed_order' if filtered else 'off'}")
    for ef_search in EF_SEARCH:
        site.cluster.execute(f"{change}ef_search = {ef_search}")
        store.reconnect()
        if truth.recall(row_ids(store, call(TRIAL)), K) >= RECALL:
            break
    return ef_search


def compare(run: Run, site: Site, theirs: AnyStore, ours: AnyStore, tenant: int | None) -> Row:
    data, numbers = site.data, range(len(site.data.queries))
    ids = None if tenant is None else np.arange(tenant, len(data.base), TENANTS)
    truth = nearest(data.base, data.queries, "cosine", 2 * K, ids)
    loops, [batch] = theirs.calls(tenant), ours.calls(tenant).values()
    ef_search = tune_hnsw(site, theirs, [*loops.values()][-1], truth, tenant is not None)
    trials = interleave({name: partial(call, TRIAL) for name, call in loops.items()}, len(loops))
    fastest = min(trials, key=trials.__getitem__)
    found = {}

    def job(name: str, call: Call) -> None:
        found[name] = row_ids(ours, call(numbers))

    batch(TRIAL)
    jobs = {
        name: partial(job, name, call)
        for name, call in [("loop", loops[fastest]), ("batch", batch)]
    }
    times = interleave(jobs, run.short_rounds, median)
    return {
        "store": ours.name,
        "filter keeps": "all" if tenant is None else f"1/{TENANTS}",
        "loop": f"{fastest}, ef_search {ef_search}",
        "its recall": truth.recall(found["loop"], K),
        "its q/s": len(numbers) / times["loop"],
        "batch's recall": recall_target(truth.recall(found["batch"], K)),
        "batch's q/s": len(numbers) / times["batch"],
        "ratio": Target(times["loop"] / times["batch"], SPEEDUP),
    }


def measure(run: Run) -> None:
    if "hnsw" not in run.peers:
        print("This section needs hnsw among the peers.\n")
        return
    # LangChain's PGVector keeps the first vector length that a process gives it: one data set.
    data = next(run.datasets("wordnet"))
    data = replace(data, base=data.base[: run.rows or ROWS], queries=data.queries[:BATCH])
    rows = []
    with run.scratch_cluster() as cluster:
        for number, kind in enumerate(STORES):
            progress(f"loading and indexing for {kind.name}")
            sites = [
                Site(cluster, cluster.create_database(f"{name}{number}"), data, name == "ours")
                for name in ("theirs", "ours")
            ]
            theirs, ours = kind(sites[0]), kind(sites[1])
            for site in sites:
                cluster.execute("VACUUM (FREEZE, ANALYZE)", site.database)
            rows += [compare(run, sites[0], theirs, ours, tenant) for tenant in (None, 7)]
    title = f"{len(data.queries):,} queries under cosine, on {len(data.base):,} rows of {data.name}"
    run.report.table(title, rows)
