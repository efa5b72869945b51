"""Pages of one size never overlap, however poor the recall."""

import pytest
from support.plans import explain, nodes, scans
from support.searches import be_thorough
from support.sql import column
from support.tables import create_table, curved, make_items
from support.truth import without_index

D = "(v <-> %(v)s)"
# The first column tells rows apart, and the second is what they are sorted by.
PAGED = [
    f"SELECT id, {D} FROM items ORDER BY 2, id",
    f"SELECT id, {D}, v FROM items WHERE flag ORDER BY 2",
    f"SELECT id, {D} FROM items ORDER BY 1 - {D} DESC, id",
    f"SELECT id, {D}, rank() OVER (ORDER BY {D}) FROM items ORDER BY 2, id",
    f"SELECT price, min({D}) FROM items GROUP BY 1 ORDER BY 2, 1",
    f"SELECT * FROM (SELECT id, {D} AS d FROM items ORDER BY d, id) s",
    "SELECT i.id, i.v <-> %(v)s FROM items i JOIN sizes s ON s.price = i.price"
    " AND s.n <> mod(i.id, 7) ORDER BY 2, 1",
    "SELECT i.id, i.v <-> q.v FROM items i, queries q WHERE q.id = 3 ORDER BY 2, 1",
    f"SELECT * FROM (SELECT DISTINCT ON (price) price, {D} AS d, id FROM items ORDER BY 1, 2) s"
    " ORDER BY d, price",
    f"SELECT price, d, id FROM (SELECT price, id, {D} AS d,"
    f" row_number() OVER (PARTITION BY price ORDER BY {D}) AS n FROM items) s"
    " WHERE n = 1 ORDER BY d, price",
]


@pytest.mark.parametrize("partitions", [0, 3])
def test_pages_do_not_overlap(conn, rng, partitions):
    queries = make_items(conn, rng, rows=12000, queries=4, partitions=partitions)
    conn.execute(
        "CREATE TABLE sizes AS SELECT price, price % 7 AS n FROM generate_series(0, 999) price"
    )
    conn.execute("CREATE UNIQUE INDEX ON sizes (price); ANALYZE sizes")
    for shape in PAGED:
        conn.execute("RESET ALL; SET batchivf.probes = 1; SET batchivf.refine = 1")
        conn.execute("SET plan_cache_mode = force_custom_plan")
        assert scans(conn, f"{shape} LIMIT 10 OFFSET 30", {"v": queries[0]}), shape
        conn.execute(f"EXPLAIN VERBOSE {shape} LIMIT 10 OFFSET 30", {"v": queries[0]})
        for v in queries:
            pages = [
                conn.execute(f"{shape} LIMIT 10 OFFSET {10 * n}", {"v": v}).fetchall()
                for n in range(11)
            ]
            assert len({row[0] for page in pages for row in page}) == 110, shape
            assert all(page == sorted(page, key=lambda row: row[1]) for page in pages), shape
        be_thorough(conn)
        for rest in ["LIMIT 10 OFFSET 50", "LIMIT 10 OFFSET 13", "LIMIT 1 OFFSET 700"]:
            query, values = f"{shape} {rest}", {"v": queries[0]}
            assert conn.execute(query, values).fetchall() == without_index(conn, query, values), (
                query
            )


def test_pages_cover_the_table_exactly_once(conn, rng):
    """With default settings, the deep pages turn to the exact scan."""
    vectors = curved(rng, 3001, 32)
    create_table(conn, vectors[:3000])
    conn.execute("UPDATE items SET v = NULL WHERE id < 5")
    conn.execute(
        "CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (recall = 0.6); ANALYZE"
    )
    page = "SELECT id FROM items ORDER BY v <-> %s LIMIT 70 OFFSET %s"
    found = [i for n in range(44) for i in column(conn, page, [vectors[-1], 70 * n])]
    assert sorted(found) == list(range(3000))


def test_an_exact_scan_runs_once_for_all_steps(conn, rng):
    queries = make_items(conn, rng)
    query = f"SELECT id FROM items WHERE id < 200 ORDER BY {D}, id LIMIT 5 OFFSET 100"
    values = {"v": queries[0]}
    conn.execute("SET batchivf.filter_strategy = exact")
    [scan] = scans(conn, query, values)
    assert (scan["Actual Loops"], scan["Queries"]) == (6, 1)
    assert conn.execute(query, values).fetchall() == without_index(conn, query, values)


def test_pages_under_lateral_are_batched(conn, rng):
    make_items(conn, rng, rows=8000)
    conn.execute("SET batchivf.probes = 1; SET batchivf.refine = 1")
    page = """SELECT q.id, n.id FROM queries q,
              LATERAL (SELECT id FROM items ORDER BY v <-> q.v LIMIT 8 OFFSET {}) n"""
    found = [row for n in range(6) for row in conn.execute(page.format(8 * n))]
    assert len(set(found)) == 60 * 48
    plan = explain(conn, page.format(40))
    assert nodes(plan, "BatchIvfPages")
    assert nodes(plan, "BatchIvfScan")[0]["Batches"] <= 12


@pytest.mark.parametrize("batching", ["on", "off"])
def test_pages_of_a_filtered_join_do_not_overlap(conn, rng, batching):
    """One query's deep steps collect the matches; the next one's first step must not know."""
    make_items(conn, rng, rows=8000, queries=12)
    conn.execute(f"SET batchivf.recall = 0.5; SET batchivf.enable_batching = {batching}")
    for where in ["price < 300", "price < 150", "price < 200 AND id <> q.id", "price < q.id + 200"]:
        page = f"""SELECT q.id, n.id FROM queries q, LATERAL (
                   SELECT id FROM items WHERE {where} ORDER BY v <-> q.v LIMIT 4 OFFSET {{}}) n"""
        found = [
            row for n in (0, 1, 2, 3, 4, 8, 16, 70) for row in conn.execute(page.format(4 * n))
        ]
        assert len(set(found)) == 12 * 32, where
