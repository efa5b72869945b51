"""Vectors, and tables that hold them."""

import numpy as np

from tools.vectors import clustered, copy_rows

DIMENSIONS = 8


def curved(rng, count, dimensions, intrinsic=12):
    """Vectors near a bent surface, whose neighbours straddle lists as real embeddings' do."""
    latent = rng.standard_normal((count, intrinsic), np.float32)
    mixing = rng.standard_normal((intrinsic, dimensions), np.float32) / np.float32(intrinsic**0.5)
    noise = rng.standard_normal((count, dimensions), np.float32)
    return np.tanh(latent @ mixing) + np.float32(0.05) * noise


def load(conn, vectors, first_id=0, **columns):
    copy_rows(conn, "items", id=first_id + np.arange(len(vectors)), v=vectors, **columns)


def create_table(conn, vectors=None, options="autovacuum_enabled = off"):
    """items(id, v), with a primary key."""
    conn.execute(f"CREATE TABLE items (id bigint PRIMARY KEY, v real[]) WITH ({options})")
    if vectors is not None:
        load(conn, vectors)


def create_tagged_table(conn, vectors, **columns):
    """items(id, tag, v), with no other index to choose and no compression to wait for."""
    conn.execute("CREATE TABLE items (id int, tag int, v real[]) WITH (autovacuum_enabled = off)")
    conn.execute("ALTER TABLE items ALTER v SET STORAGE EXTERNAL")
    load(conn, vectors, **columns)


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
