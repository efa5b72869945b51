"""A table of Zipf-sized tenants, and searches of it beside PostgreSQL's own answers."""

import numpy as np

from support.indexes import OPERATORS, create_index
from support.plans import scans
from support.tables import load
from support.truth import without_index


def zipf(rng, count, tenants):
    """Tenant 0 is the largest."""
    weights = 1 / np.arange(1, tenants + 1)
    return rng.choice(tenants, count, p=weights / weights.sum())


def add_rows(conn, rng, vectors, first_id=0, tenants=200):
    """Returns each row's tenant."""
    owners = zipf(rng, len(vectors), tenants)
    load(conn, vectors, first_id, tenant=owners, price=rng.integers(1000, size=len(vectors)))
    return owners


def create_tenant_table(conn):
    conn.execute("""CREATE TABLE items (id int, tenant int, price int, v real[])
                    WITH (autovacuum_enabled = off)""")
    conn.execute("ALTER TABLE items ALTER v SET STORAGE EXTERNAL")


def create_keyed_index(conn, metric="l2", keys="tenant", included="price", **options):
    columns = f"{keys and keys + ', '}v array_{metric}_ops"
    create_index(conn, key=f"{columns}) INCLUDE ({included}" if included else columns, **options)


def nearest(where, k=10, metric="l2"):
    """A statement whose one parameter is the query vector."""
    distance = f"v {OPERATORS[metric]} %(q)s"
    return f"SELECT id, {distance} FROM items WHERE {where} ORDER BY {distance} LIMIT {k}"


def assert_selected(conn, query, where, *, shown="Key Cond", k=10, metric="l2"):
    """With thorough settings: the index applies the condition, and the answer is PostgreSQL's.

    Returns the scan's node of EXPLAIN ANALYZE.
    """
    statement = nearest(where, k, metric)
    found = conn.execute(statement, {"q": query}, prepare=False).fetchall()
    expected = without_index(conn, statement, {"q": query})
    assert [str(d) for _, d in found] == [str(d) for _, d in expected], where
    passing = {row for (row,) in conn.execute(f"SELECT id FROM items WHERE {where}", {})}
    assert len({row for row, _ in found} & passing) == len(found), where
    [scan] = scans(conn, statement, {"q": query})
    assert shown in scan, (where, scan)
    return scan
