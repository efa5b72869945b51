"""Two shards on two cores, against the same two partitions searched by one backend."""

from contextlib import ExitStack
from functools import partial

import numpy as np

from bench.client import Client
from bench.database import COLUMNS, build_index, create_table
from bench.datasets import Dataset
from bench.extensions import batchivf_definition
from bench.report import Row, Target, recall_target
from bench.run import Run
from bench.sweep import BATCH, K, interleave, one_by_one
from tools.cluster import Cluster
from tools.vectors import copy_rows

SHARDS = 2
SINGLES = 100


def load_part(run: Run, cluster: Cluster, table: str, data: Dataset, number: int) -> None:
    ids = np.arange(number, len(data.base), SHARDS)
    with cluster.connect() as conn:
        create_table(conn, table)
        copy_rows(conn, table, id=ids, lot=ids % SHARDS, embedding=data.base[ids])
        conn.execute(f"VACUUM (FREEZE, ANALYZE) {table}")
        build_index(conn, table, batchivf_definition(data.metric, run.index_options))


def set_up(run: Run, coordinator: Cluster, shards: list[Cluster], data: Dataset) -> None:
    coordinator.execute("CREATE EXTENSION postgres_fdw")
    for table in ("partitioned", "sharded"):
        coordinator.execute(f"CREATE TABLE {table} ({COLUMNS} real[]) PARTITION BY LIST (lot)")
    for n, shard in enumerate(shards):
        load_part(run, shard, "items", data, n)
        load_part(run, coordinator, f"part{n}", data, n)
        coordinator.execute(
            f"""ALTER TABLE partitioned ATTACH PARTITION part{n} FOR VALUES IN ({n});
                CREATE SERVER shard{n} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
                    host '{shard.host}', port '{shard.port}', dbname 'postgres',
                    async_capable 'true', fetch_size '10000');
                CREATE USER MAPPING FOR CURRENT_USER SERVER shard{n} OPTIONS (user 'postgres');
                CREATE FOREIGN TABLE remote{n} PARTITION OF sharded FOR VALUES IN ({n})
                    SERVER shard{n} OPTIONS (table_name 'items')"""
        )


def compare(run: Run, client: Client, data: Dataset) -> list[Row]:
    arguments = {"k": K, "metric": data.metric}
    tables = ("partitioned", "sharded")
    searches = {table: partial(client.search, table, arguments=arguments) for table in tables}
    batch, singles = data.queries[:BATCH], data.queries[:SINGLES]
    times = interleave({t: partial(searches[t], batch) for t in tables}, run.rounds)
    latencies = interleave({t: partial(one_by_one, searches[t], singles) for t in tables}, 3)
    rows: list[dict[str, object]] = [
        {
            "table": table,
            "recall": recall_target(data.truth.recall(search(batch).matrix(len(batch), K), K)),
            "q/s": len(batch) / times[table],
            "single query, ms": 1000 * latencies[table] / len(singles),
        }
        for table, search in searches.items()
    ]
    rows[1]["gain"] = Target(times["partitioned"] / times["sharded"], 1.4)
    return list(rows)


def measure(run: Run) -> None:
    for data in run.datasets("sift"):
        with ExitStack() as stack:
            coordinator, *shards = (
                stack.enter_context(run.scratch_cluster()) for _ in range(1 + SHARDS)
            )
            set_up(run, coordinator, shards, data)
            rows = compare(run, Client(coordinator), data)
        run.report.table(f"{data.name} in {SHARDS} parts, batches of {BATCH:,}", rows)
