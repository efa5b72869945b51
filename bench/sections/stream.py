"""A million queries through the Python package's map_batches, on one connection."""

import os
import time
from functools import partial
from itertools import cycle, islice

import numpy as np
from batchivf import open_search

from bench.database import MemoryWatch
from bench.report import Target
from bench.run import Run
from bench.sweep import BATCH, K, seconds

QUERIES = 1_000_000
# Flat means within what one micro-batch may use: the default batchivf.batch_memory.
FLAT_MEGABYTES = 64


def measure(run: Run) -> None:
    for data in run.datasets("fashion"):
        ours, count = run.batchivf(data), 10 * run.rows if run.rows else QUERIES
        batches = np.array_split(data.queries, max(1, len(data.queries) // BATCH))
        direct = ours.prepare({})
        with open_search(
            run.cluster.dsn(), ours.table, "embedding", columns=["id"], k=K
        ) as session:
            list(session.map_batches(batches))
            [(backend,)] = run.cluster.execute(
                """SELECT pid FROM pg_stat_activity WHERE application_name = 'batchivf'
                   ORDER BY backend_start DESC LIMIT 1"""
            )
            direct(batches[0])

            # The function is timed just before the stream and just after it.
            direct_times = [seconds(partial(direct, batch)) for batch in batches]
            stream = list(islice(cycle(batches), count // BATCH))
            with MemoryWatch(os.getpid()) as client, MemoryWatch(backend) as server:
                start = time.perf_counter()
                rows = sum(len(found) for found in session.map_batches(iter(stream)))
                elapsed = time.perf_counter() - start
            direct_times += [seconds(partial(direct, batch)) for batch in batches]

        sent, function = sum(map(len, stream)), 2 * len(data.queries) / sum(direct_times)
        row = {
            "k rows each": rows == K * sent,
            "stream, q/s": sent / elapsed,
            "function, q/s": function,
            "ratio": Target(sent / elapsed / function, 0.85),
            "client's growth": Target(client.growth, at_most=FLAT_MEGABYTES, unit=" MB"),
            "backend's growth": Target(server.growth, at_most=FLAT_MEGABYTES, unit=" MB"),
        }
        run.report.table(f"{sent:,} queries streamed against {data.name}", [row])
