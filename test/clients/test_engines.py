"""The Ray and Spark examples, on real local engines that can reach nothing but loopback."""

import os
import sys
import tempfile

import pytest

from tools.examples import Shop, blocks

# The server is reached through its socket file.  Whatever the engine starts ends with the script.
ISOLATED = [
    *("unshare", "--net", "--pid", "--kill-child", "--mount-proc"),
    *([] if os.geteuid() == 0 else ["--map-root-user"]),
    *("sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && "$@"', "sh"),
]
ONLY_LOOPBACK = "import socket; assert [name for _, name in socket.if_nameindex()] == ['lo']"

# After each example: many micro-batches on several workers, NULL queries, two keys, a column of
# text, a filter for each query, and a table that is emptied once the session is open.
HARDER = """
keyed = [(n, f"q{{n}}", None if n % 9 == 0 else v, n % 3)
         for n, v in enumerate(queries.tolist())]
with psycopg.connect(dsn, autocommit=True) as conn:
    conn.execute("CREATE TABLE copy AS SELECT *, id::text AS name, now() AS at FROM items")
    options = dict(k=5, metric="l2", batch_size=7, columns=["name", "at"],
                   filter="tenant = $1 AND id > $2", params=[*map(batchivf.each, ["t", "id"])])
    with batchivf.open_search(dsn, "copy", "embedding", **options) as session:
        conn.execute("DELETE FROM copy")
        more = {search}
assert all(row["query_label"] == f"q{{row['query_id']}}" and row["at"].year > 2000 for row in more)

def pairs(rows, name):
    rows = sorted(rows, key=lambda row: (row["query_id"], row["rank"]))
    return [[row["query_id"] + 1, int(row[name])] for row in rows]
"""


@pytest.fixture
def check(cluster, tmp_path):
    def run(start, heading, search, environment):
        shop = Shop(cluster, tmp_path)
        example, harder = shop.run(
            *(ONLY_LOOPBACK, start, *blocks(heading), HARDER.format(search=search)),
            result="[pairs(rows, 'id'), pairs(more, 'name')]",
            launcher=ISOLATED,
            environment={"HOME": str(tmp_path), **environment},
        )
        assert example == shop.expected()
        own = {n: f"items WHERE tenant = {n % 3} AND id > {n}" for n in range(100) if n % 9}
        assert harder == [
            p for n, rows in own.items() for p in shop.expected(rows) if p[0] == n + 1
        ]

    return run


def test_ray(check, tmp_path):
    # Without this file Ray asks the clouds' metadata services where it is, even with usage
    # statistics off; without cluster mode it does not look for its outward address.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    start = """
import pyarrow, ray
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=200 << 20)
"""
    search = """batchivf.ray.search(
            session, ray.data.from_arrow(
                pyarrow.table(list(zip(*keyed)), ["id", "label", "v", "t"])).repartition(3),
            key=["id", "label"], vector="v", actors=2, batch_size=30).take_all()"""
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        check(start, "Ray Data", search, environment | {"RAY_TMPDIR": folder})


def test_spark(check):
    environment = {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "localhost",
        "PYSPARK_PYTHON": sys.executable,
    }
    start = """
from pyspark.sql import SparkSession
options = {"spark.ui.enabled": "false", "spark.sql.execution.arrow.maxRecordsPerBatch": "10"}
SparkSession.builder.master("local[2]").config(map=options).getOrCreate()
"""
    search = """batchivf.spark.search(
            session, spark.createDataFrame(keyed, "id long, label string, v array<double>, t int"),
            key=["id", "label"], vector="v").collect()"""
    check(start, "PySpark", search, environment)
