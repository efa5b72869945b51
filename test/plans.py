"""Reading EXPLAIN, and the tables that the tests of filters and plain SQL share."""

import numpy as np

from tools.vectors import clustered, copy_rows

STRATEGIES = ["auto", "exact", "mask", "recheck"]
DIMENSIONS = 8

# Every list probed and every candidate reranked: the index is read, and the answer is exact.
THOROUGH = "probes => 10000, refine => 100000"


def explain(conn, query, params=None, analyze=True):
    """The nodes of the query's plan, parents first."""

    def flatten(node):
        yield node
        for child in node.get("Plans", []) + ([node["Plan"]] if "Plan" in node else []):
            yield from flatten(child)

    options = "ANALYZE, FORMAT JSON" if analyze else "FORMAT JSON"
    [[[plan]]] = conn.execute(f"EXPLAIN ({options}) {query}", params).fetchall()
    return list(flatten(plan["Plan"]))


def nodes(plan, provider):
    return [node for node in plan if node.get("Custom Plan Provider") == provider]


def scans(conn, query, params=None):
    return nodes(explain(conn, query, params), "BatchIvfScan")


def column(conn, query, params=None):
    return [row[0] for row in conn.execute(query, params)]


def be_thorough(conn):
    conn.execute("SET batchivf.probes = 10000; SET batchivf.refine = 100000")


def without_index(conn, query, params=None):
    """What PostgreSQL answers by itself."""
    with conn.transaction(force_rollback=True):
        conn.execute("SET LOCAL batchivf.enable_scan = off")
        return conn.execute(query, params, prepare=False).fetchall()


def make_items(conn, rng, rows=3000, queries=60, partitions=0, metric="l2"):
    """items(id, tenant, price, flag, v), indexed, and queries(id, tenant, v) of the same kind."""
    layout = "PARTITION BY LIST (tenant)" if partitions else "WITH (fillfactor = 70)"
    conn.execute(
        f"CREATE TABLE items (id int, tenant int, price int, flag bool, v real[]) {layout}"
    )
    for number in range(partitions):
        tenants = ", ".join(map(str, range(number, 6, partitions)))
        conn.execute(f"CREATE TABLE items_{number} PARTITION OF items FOR VALUES IN ({tenants})")
    conn.execute("CREATE TABLE queries (id int, tenant int, v real[])")

    vectors = clustered(rng, rows + queries, DIMENSIONS, clusters=20)
    copy_rows(
        conn,
        "items",
        id=np.arange(rows),
        tenant=rng.integers(6, size=rows),
        price=rng.integers(1000, size=rows),
        flag=rng.random(rows) < 0.5,
        v=vectors[:rows],
    )
    copy_rows(
        conn, "queries", id=np.arange(queries), tenant=np.arange(queries) % 6, v=vectors[rows:]
    )
    conn.execute("CREATE INDEX items_id ON items (id)")
    conn.execute(f"CREATE INDEX items_v ON items USING batchivf (v array_{metric}_ops)")
    conn.execute("VACUUM ANALYZE items, queries")
    return vectors[rows:]
