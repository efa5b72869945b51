"""A threshold with no LIMIT: exact, in shared scans, and never far behind the plain plan."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.indexes import OPERATORS
from support.plans import explain, nodes, scans
from support.sql import scalar
from support.tables import make_items
from support.truth import without_index

from tools.cluster import wait_until
from tools.vectors import clustered, copy_rows

D = "c.v <-> q.v"
PAIRS = f"SELECT q.id, c.id, {D} FROM"

JOINS = [
    f"{PAIRS} queries q JOIN items c ON {D} < $r",
    f"{PAIRS} queries q JOIN items c ON 1 - ({D}) > 1 - $r",
    f"{PAIRS} items c, queries q WHERE $r >= (q.v <-> c.v) AND {D} > $r / 2 AND c.flag",
    f"{PAIRS} queries q LEFT JOIN items c ON {D} < $r AND q.id % 3 > 0 AND c.id <> q.id",
    f"{PAIRS} queries q LEFT JOIN items c ON {D} < $r WHERE c.flag IS NOT TRUE",
    f"{PAIRS} queries q JOIN items c ON {D} < $r AND c.tenant = q.tenant",
    f"{PAIRS} items q JOIN items c ON {D} < $r AND q.id < c.id WHERE q.id < 60",
    f"SELECT id FROM queries q WHERE EXISTS (SELECT FROM items c WHERE {D} < $r / 2)",
    f"SELECT id FROM queries q WHERE NOT EXISTS (SELECT FROM items c WHERE {D} < $r / 2 AND flag)",
    f"""SELECT id FROM items q
        WHERE id BETWEEN 900 AND 960
          AND EXISTS (SELECT FROM items c WHERE {D} < $r AND c.id < q.id)""",
    f"""SELECT q.id, n.* FROM queries q
        LEFT JOIN LATERAL (SELECT id, {D} FROM items c WHERE {D} < $r) n ON true""",
    f"SELECT id, n FROM queries q, LATERAL (SELECT count(*) AS n FROM items c WHERE {D} < $r) s",
    f"SELECT id, (SELECT count(*) FROM items c WHERE {D} < $r) FROM queries q",
]


def radius(conn, share, distance=D):
    """The distance within which this share of the pairs lie; some pair lies exactly on it."""
    value = scalar(
        conn,
        f"""SELECT percentile_disc({share}) WITHIN GROUP (ORDER BY {distance})::text
            FROM queries q, items c WHERE q.id < 8""",
    )
    return f"'{value}'::float8"


def total(found, counter):
    return sum(scan.get(counter, 0) for scan in found)


def checked_scans(conn, query):
    found = conn.execute(query, binary=True).fetchall()
    assert found, query
    assert sorted(found, key=repr) == sorted(without_index(conn, query), key=repr), query
    return scans(conn, query)


@pytest.mark.parametrize("partitions", [0, 3])
def test_joins_are_exact_and_batched(conn, rng, partitions):
    make_items(conn, rng, rows=2400, queries=40, partitions=partitions)
    conn.execute("SET batchivf.max_probes = 1; SET batchivf.refine = 1")
    r = radius(conn, 0.004)
    for query in JOINS:
        found = checked_scans(conn, query.replace("$r", r))
        assert 0 < 3 * total(found, "Batches") < total(found, "Queries"), query
        assert 3 * total(found, "Queries Filtered Alone") < total(found, "Queries"), query


def test_loose_thresholds_read_the_table(conn, rng):
    make_items(conn, rng, rows=1500, queries=8)
    r = radius(conn, 0.7)
    for memory, bound, streamed in (
        ("64MB", f"< {r}", 0),
        ("64MB", f"< {r} AND c.price > q.id", 0),
        ("64MB", "<= 'NaN'", 8),
        ("64kB", f"< {r}", 8),
        ("64kB", f"< {r} AND c.id > q.id", 8),
        ("64kB", "<= 'Infinity' AND c.price < 200", 8),
    ):
        conn.execute(f"SET batchivf.batch_memory = '{memory}'")
        found = checked_scans(conn, f"{PAIRS} queries q JOIN items c ON {D} {bound}")
        assert total(found, "Queries Filtered Alone") == streamed, bound
        assert total(found, "Lists Read") == 0


def test_exists_stops_among_the_first_rows(conn, rng):
    make_items(conn, rng)
    loose = f"SELECT FROM items c WHERE {D} < {radius(conn, 0.8)}"
    [scan] = checked_scans(conn, f"SELECT id FROM queries q WHERE EXISTS ({loose})")
    assert scan["Lists Read"] == 0
    assert scan["Rows Scored"] < 60 * 16


def test_a_selective_equality_keeps_its_join(conn, rng):
    make_items(conn, rng)
    r = radius(conn, 0.5)
    for equality in "c.id = q.id", "c.price = q.id":
        query = f"{PAIRS} queries q JOIN items c ON {equality} AND {D} < {r}"
        assert not checked_scans(conn, query)


def test_a_narrow_range_of_ids_is_found_by_its_btree(conn, rng):
    make_items(conn, rng, rows=3000)
    near = f"c.id BETWEEN q.id AND q.id + 20 AND {D} < {radius(conn, 0.05)}"
    found = checked_scans(conn, f"{PAIRS} queries q JOIN items c ON {near}")
    assert (total(found, "Queries Filtered Alone"), total(found, "Rows Scored")) == (60, 0)


@pytest.mark.parametrize("condition", ["true", "c.tenant = q.tenant"])
def test_answers_stay_within_their_memory(conn, rng, condition):
    make_items(conn, rng)
    query = f"{PAIRS} queries q JOIN items c ON {D} < {radius(conn, 0.05)} AND {condition}"
    [roomy] = checked_scans(conn, query)
    for memory in "512kB", "64kB":
        conn.execute(f"SET batchivf.batch_memory = '{memory}'")
        [tight] = checked_scans(conn, query)
        assert tight["Batches"] > roomy["Batches"]


def test_with_workers(conn, rng):
    make_items(conn, rng)
    conn.execute("SET parallel_setup_cost = 0; SET batchivf.probes = 1")
    query = f"{PAIRS} queries q JOIN items c ON {D} < {radius(conn, 0.01)} AND c.id <> q.id"
    [scan] = checked_scans(conn, query)
    assert scan["Workers Planned"] > 0


def test_one_query_reads_the_index_where_that_is_cheaper(conn, rng):
    make_items(conn, rng)
    conn.execute("SET batchivf.max_probes = 1")
    d = f"v <-> '{scalar(conn, 'SELECT v::text FROM items WHERE id = 5')}'"
    r = scalar(conn, f"SELECT {d} AS d FROM items ORDER BY ({d}) + id * 0 OFFSET 30 LIMIT 1")
    for query in (
        f"SELECT id, {d} FROM items WHERE {d} <= {r}",
        f"SELECT id FROM items WHERE {d} < {r} AND price > 100 ORDER BY {d}",
        f"SELECT count(*) FROM items WHERE {d} < {r}",
    ):
        [scan] = checked_scans(conn, query)
        assert scan["Lists Read"] > 0
    [scan] = checked_scans(conn, f"SELECT id FROM items WHERE {d} < 1e9")
    assert scan["Lists Read"] == 0
    for rest in "AND id < 10", "LIMIT 1":
        plan = explain(conn, f"SELECT id FROM items WHERE {d} <= {r} {rest}")
        assert not nodes(plan, "BatchIvfScan")


CHANGES = [
    f"DELETE FROM items c USING items q WHERE q.id < 60 AND c.id > q.id AND {D} < $r",
    f"""DELETE FROM items q
        WHERE id < 60 AND EXISTS (SELECT FROM items c WHERE c.id > q.id AND {D} < $r)""",
    f"UPDATE items c SET price = price + 1 FROM queries q WHERE {D} < $r AND c.tenant = q.tenant",
    "DELETE FROM items WHERE v <-> (SELECT v FROM queries WHERE id = 1) < 1.5 * $r",
]


@pytest.mark.parametrize("partitions", [0, 3])
def test_changes_test_a_concurrently_updated_row_again(conn, connect, rng, partitions):
    """While the statement waits, half of its rows move out of range, and the rest get a price."""
    make_items(conn, rng, rows=2400, queries=40, partitions=partitions)
    other, pid, r = connect(), conn.info.backend_pid, radius(conn, 0.01)

    def attempt(statement, enabled="off"):
        with conn.transaction(force_rollback=True):
            conn.execute(f"SET LOCAL batchivf.enable_scan = {enabled}")
            return sorted(conn.execute(statement, prepare=False))

    for change in CHANGES:
        target = change.split()[3 if change.startswith("DELETE") else 2].replace("WHERE", "items")
        statement = f"{change.replace('$r', r)} RETURNING {target}.id, {target}.price"
        assert nodes(explain(conn, statement, analyze=False), "BatchIvfScan"), statement
        before = attempt(statement)
        assert before == attempt(statement, "on"), statement

        ids = [row[0] for row in before]
        with ThreadPoolExecutor() as pool:
            with other.transaction():
                other.execute(
                    """UPDATE items SET price = -7, v[1] = v[1] + 1000 * (id %% 2) * id
                       WHERE id = ANY (%s)""",
                    [ids],
                )
                waiting = pool.submit(attempt, statement, "on")
                wait_until(lambda: scalar(other, f"SELECT pg_blocking_pids({pid})"), "a wait")
            after = waiting.result()
        assert [row[0] for row in after] == [i for i in ids if i % 2 == 0], statement
        assert {row[1] for row in after} == {-7 + change.startswith("UPDATE")}
        assert 0 < len(after) < len(before)


def load_pairs(conn, vectors, kind, metric):
    conn.execute("CREATE TABLE items (id int, v real[]); CREATE TABLE queries (id int, v real[])")
    copy_rows(conn, "items", id=np.arange(len(vectors) - 40), v=vectors[40:])
    copy_rows(conn, "queries", id=np.arange(40), v=vectors[:40])
    for table in ("items", "queries") if kind != "array" else ():
        conn.execute(f"ALTER TABLE {table} ALTER v TYPE {kind}({vectors.shape[1]})")
    conn.execute(f"CREATE INDEX ON items USING batchivf (v {kind}_{metric}_ops) WITH (lists = 40)")
    conn.execute("ANALYZE items, queries")


def assert_pruning_is_lossless(conn, metric):
    d = f"c.v {OPERATORS[metric]} q.v"
    query = (
        f"SELECT q.id, c.id, {d} FROM queries q JOIN items c ON {d} <= {radius(conn, 0.0005, d)}"
    )
    [scan] = checked_scans(conn, query)
    assert scan["Lists Read"] > 0
    return scan["Rows Scored"] / (40 * scalar(conn, "SELECT count(*) FROM items"))


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
@pytest.mark.parametrize("kind", ["array", "vector", "halfvec"])
def test_pruning_skips_most_pairs(conn, rng, request, kind, metric):
    if kind != "array":
        request.getfixturevalue("pgvector")
    load_pairs(conn, clustered(rng, 3040, 16, clusters=20), kind, metric)
    assert assert_pruning_is_lossless(conn, metric) < 0.5


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 1e3), (1e-22, 0), (1e17, 0)])
def test_pruning_allows_for_rounding(conn, rng, metric, scale, shift):
    """Each list is copies of one point, so a ball's bound is as tight as it can be."""
    points = rng.standard_normal((40, 5)) * scale + shift
    queries = rng.standard_normal((40, 5)) * scale + shift
    load_pairs(conn, np.vstack([queries, *[points] * 20]).astype(np.float32), "array", metric)
    d = f"c.v {OPERATORS[metric]} q.v"
    pairs = "SELECT q.id, c.id FROM queries q, items c"
    for share in 0.001, 0.004:
        assert checked_scans(conn, f"{pairs} WHERE {d} <= {radius(conn, share, d)}")


@pytest.mark.parametrize("kind", ["array", "vector"])
def test_a_similarity_threshold_admits_nan(conn, rng, request, kind):
    """NaN is above any number.  Zero vectors give it, and so do sums that overflow in pgvector."""
    if kind != "array":
        request.getfixturevalue("pgvector")
    vectors = clustered(rng, 1540, 8, clusters=20)
    vectors[[3, 50, 900]] = 0
    vectors[[5, 70]] *= np.float32(1e37)
    vectors[[6, 80]] *= np.float32(1e-30)
    load_pairs(conn, vectors, kind, "cosine")
    conn.execute("INSERT INTO items VALUES (-1, NULL); INSERT INTO queries VALUES (-1, NULL)")
    similar = "1 - (c.v <=> q.v) > 0.9999"
    for query in (
        f"SELECT q.id, c.id FROM queries q JOIN items c ON {similar}",
        f"SELECT id FROM queries q WHERE EXISTS (SELECT FROM items c WHERE {similar} AND id > 500)",
    ):
        [scan] = checked_scans(conn, query)
        assert scan.get("Queries Filtered Alone", 0) <= 3
