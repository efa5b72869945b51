"""Each quantizer's size and speed at the default recall, and what preparing its model saves."""

from functools import partial
from statistics import median

from bench.client import Client
from bench.extensions import Batchivf
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import BATCH, K, interleave, seconds
from tools.cluster import Cluster

QUANTIZERS = ("flat", "sq8", "pq8", "pq4", "rabitq")
SMALL = "store_vectors = off"
CONNECTIONS = 5


def first_and_later(cluster: Cluster, ours: Batchivf) -> tuple[float, float]:
    """Time a query that has to prepare the model, and the same query again.

    An exact search of nothing comes first, so that the library and catalogs are loaded.
    """
    client, query = Client(cluster), ours.data.queries[:1]
    client.search(ours.table, query, {"exact": True, "filter": "false"})
    search = partial(client.search, ours.table, query, {})
    return seconds(search), min(seconds(search) for _ in range(5))


def measure(run: Run) -> None:
    for data in run.datasets("fashion", "wordnet"):
        variants = [f"quantizer = {name}" for name in QUANTIZERS] + [SMALL]
        systems = {
            options: Batchivf(run.cluster, data, options, f"{data.name}_{options.split()[-1]}")
            for options in variants
        }
        queries = data.queries[:BATCH]
        jobs = {options: partial(ours.prepare({}), queries) for options, ours in systems.items()}
        rows: list[Row] = []
        for options, time in interleave(jobs, run.short_rounds).items():
            ours = systems[options]
            size = ours.cost.size / data.base.nbytes
            singles = [first_and_later(run.cluster, ours) for _ in range(CONNECTIONS)]
            first, later = (1000 * median(times) for times in zip(*singles, strict=True))
            rows.append(
                {
                    "index": f"{ours.info('quantizer')}, {SMALL}" if options == SMALL else options,
                    "q/s": len(queries) / time,
                    "recall": recall_target(data.truth.recall(jobs[options](), K)),
                    "size / vectors": Target(size, at_most=0.4)
                    if options == SMALL
                    else f"{size:.2f}x",
                    "build, CPU s": ours.cost.seconds,
                    "one query, preparing, ms": first,
                    "prepared, ms": later,
                }
            )
        run.report.table(f"Quantizers on {data.name}, with no settings", rows)
