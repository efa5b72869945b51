"""Faults that other vector indexes have had, on an index with a key and an included column."""

import numpy as np
import pytest
from support.indexes import check
from support.searches import EVERYTHING, counters, search, search_ids
from support.tables import curved, load
from support.tenants import add_rows, create_keyed_index, create_tenant_table, nearest
from support.truth import plain_ids, plain_sql, without_index

from tools.vectors import clustered


@pytest.fixture(autouse=True)
def table(conn):
    create_tenant_table(conn)


@pytest.mark.parametrize("column", ["tenant", "price"])
def test_the_few_matches_lie_in_the_farthest_list(conn, rng, column):
    vectors = clustered(rng, 3_000, 8)
    vectors[:12] = 50 + rng.random((12, 8))
    load(conn, vectors, **{column: (np.arange(3_000) < 12).astype(int)})
    create_keyed_index(conn)
    for k in (10, 20):
        found = search(conn, vectors[-1:], k=k, filter=f"{column} = 1", probes=1)
        assert found == plain_sql(conn, vectors[-1:], k=k, where=f"{column} = 1")


def test_updates_deletes_and_an_older_snapshot(connect, conn, rng):
    conn.execute("ALTER TABLE items ADD flag bool DEFAULT true, SET (fillfactor = 50)")
    vectors = curved(rng, 2_001, 8)
    load(conn, vectors[1:], tenant=np.arange(2_000) % 2, price=np.zeros(2_000))
    create_keyed_index(conn)
    query, where = vectors[:1], "tenant = 1 AND price = 0 AND flag"
    [ranked] = plain_ids(conn, query, k=600, where=where)

    def found(connection):
        return search_ids(connection, query, filter=where, **EVERYTHING)[0]

    for column, away, back in [("flag", False, True), ("price", 1, 0), ("tenant", 0, 1)]:
        conn.execute(f"UPDATE items SET {column} = %s WHERE id = %s", [away, ranked[0]])
        assert found(conn) == ranked[1:11]
        conn.execute(f"UPDATE items SET {column} = %s WHERE id = %s", [back, ranked[0]])
        assert found(conn) == ranked[:10]
    conn.execute("VACUUM items")
    older = connect()
    older.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert found(older) == ranked[:10]
    conn.execute("DELETE FROM items WHERE id = ANY (%s)", [ranked[:500]])
    conn.execute("SELECT batchivf_optimize('items_idx')")
    assert (found(conn), found(older)) == (ranked[500:510], ranked[:10])


def test_copies_tie_in_the_same_order_in_any_batch(conn, rng):
    vectors = curved(rng, 1_000, 8)
    vectors[:200] = vectors[0]
    load(conn, vectors, tenant=np.arange(1_000) % 2)
    create_keyed_index(conn)
    expected = plain_sql(conn, vectors[:1], where="tenant = 1")[0]
    found = search(conn, vectors[[0, 500, 0]], filter="tenant = 1")
    assert search(conn, vectors[:1], filter="tenant = 1")[0] == found[0] == found[2] == expected
    call = """SELECT DISTINCT query_index FROM batchivf_search(
                  NULL::items, 'v', %s::text, filter => 'tenant = 1') ORDER BY 1"""
    vector = vectors[0].tolist()
    assert conn.execute(call, [f"[{vector}, null, {vector}]"]).fetchall() == [(1,), (3,)]


@pytest.mark.parametrize("dimensions", [1, 7, 769, 4_096])
def test_lengths_and_runs_around_a_block(conn, rng, dimensions):
    """Vectors that span pages, and tenants of 1, 31, 32 and 33 rows, both built and inserted."""
    tenants = np.repeat([1, 31, 32, 33, 0], [1, 31, 32, 33, 423])
    vectors = rng.standard_normal((2 * len(tenants), dimensions), np.float32)
    load(conn, vectors[: len(tenants)], tenant=tenants)
    create_keyed_index(conn, quantizer="sq8")
    load(conn, vectors[len(tenants) : len(tenants) + 97], 1_000, tenant=100 + tenants[:97])
    for first, tenant in [(0, 1), (1, 31), (32, 32), (64, 33), (97, 0), (len(tenants) + 64, 133)]:
        query, where = vectors[first : first + 1], f"tenant = {tenant}"
        assert search(conn, query, filter=where, **EVERYTHING) == plain_sql(
            conn, query, where=where
        )
        assert search(conn, query, k=1, filter=where, refine=2)[0][0][1] == 0
    check(conn)


@pytest.mark.parametrize("rows", ["0", "1", "100", "1000"])
@pytest.mark.parametrize("value", ["NULL::real[]", "'{1,2,3}'::real[]"])
def test_tables_with_next_to_nothing(conn, rows, value):
    conn.execute(f"INSERT INTO items SELECT i, i % 3, i, {value} FROM generate_series(1, {rows}) i")
    create_keyed_index(conn, lists=1000)
    check(conn)
    statement, query = nearest("tenant = 1", k=995), {"q": np.zeros(3)}
    found, expected = (
        conn.execute(statement, query).fetchall(),
        without_index(conn, statement, query),
    )
    assert sorted(found) == sorted(expected)


def test_after_truncate(conn, rng):
    vectors = curved(rng, 1_005, 8)
    add_rows(conn, rng, vectors[:1_000])
    create_keyed_index(conn)
    conn.execute("TRUNCATE items")
    add_rows(conn, rng, vectors[:1_000])
    expected = plain_sql(conn, vectors[1_000:], where="tenant = 0")
    assert search(conn, vectors[1_000:], filter="tenant = 0") == expected


def test_order_and_bounds_within_a_large_tenant(conn, rng):
    vectors = clustered(rng, 20_000, 16)
    load(conn, vectors, tenant=np.arange(20_000) % 3, price=np.arange(20_000) % 11)
    create_keyed_index(conn, lists=30)
    query = {"q": vectors[0]}
    distances = [d for _, d in conn.execute(nearest("tenant = 0 AND price = 4", k=200), query)]
    assert len(distances) == 200 and distances == sorted(distances)

    [[_, (second, reach)]] = plain_sql(conn, vectors[:1], k=2, where="tenant = 0")
    bounded = nearest(f"tenant = 0 AND v <-> %(q)s <= {reach!r}")
    assert [row for row, _ in conn.execute(bounded, query)] == [0, second]
    seen = counters(conn, vectors[:1], filter="tenant = 0", max_distance=reach)
    assert seen["Rows Scored"] < 2_000


def test_a_key_whose_rows_lie_together_is_not_sought_in_every_list(conn, rng):
    vectors = curved(rng, 20_020, 16, intrinsic=4)
    load(conn, vectors[20:], tenant=(vectors[20:, 0] > np.quantile(vectors[:, 0], 0.8)).astype(int))
    create_keyed_index(conn, lists=150)
    assert counters(conn, vectors[:20], filter="tenant = 1")["Lists Probed"] < 20 * 10
