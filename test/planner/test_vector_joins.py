"""Searches whose query vector comes from another relation of the same FROM."""

import pytest
from support.plans import explain, nodes, scans
from support.searches import be_thorough
from support.tables import make_items
from support.truth import without_index

D = "c.v <-> q.v"
PAIRS = f"q.id AS query, c.id, {D} AS d"


def numbered(function="row_number()", join="queries q, items c", keep="n <= 5", order=D):
    over = f"{function} OVER (PARTITION BY q.id ORDER BY {order})"
    return f"SELECT * FROM (SELECT {PAIRS}, {over} AS n FROM {join}) r WHERE {keep}"


def nearest(source, rest="LIMIT 10"):
    return f"SELECT c.id, {D} FROM {source} ORDER BY {D} {rest}"


LIKE_ONE_ROW = [
    "WITH q AS (SELECT v FROM items WHERE id = 7) " + nearest("items c, q"),
    "WITH q AS MATERIALIZED (SELECT v FROM items WHERE id = 7) " + nearest("q, items c"),
    nearest("items c, items q WHERE q.id = 7 AND c.id <> q.id"),
    nearest("items q JOIN items c ON c.tenant = q.tenant WHERE q.id = 7", "LIMIT 5 OFFSET 8"),
    nearest("items c, (SELECT v FROM queries ORDER BY id LIMIT 1) q WHERE c.flag", ", 1 LIMIT 9"),
    nearest("items c, queries q WHERE q.id = 3"),
    f"SELECT c.id, 1 - ({D}) AS s FROM items c, queries q WHERE q.id = 3 ORDER BY s DESC LIMIT 7",
    f"SELECT * FROM ({nearest('items c, queries q WHERE q.id = 3', '')}) s LIMIT 7",
    nearest("items c LEFT JOIN queries o ON o.id = c.id, queries q WHERE q.id = 3"),
    nearest("items c JOIN queries o ON o.id = c.price % 40, queries q WHERE q.id = 3"),
    nearest("items c, queries q WHERE q.id = 3 AND c.price IN (SELECT id * 7 FROM queries)"),
]

FOR_MANY_ROWS = [
    nearest("items c, queries q", "LIMIT 40"),
    nearest("items c, (VALUES (array_fill(1::real, '{8}')), (array_fill(0::real, '{8}'))) q (v)"),
    f"SELECT {PAIRS} FROM queries q, items c ORDER BY q.tenant, d LIMIT 20",
    f"SELECT c.id, rank() OVER (ORDER BY {D}) FROM items c, queries q ORDER BY {D} LIMIT 20",
    f"SELECT DISTINCT ON (q.id) {PAIRS} FROM queries q, items c ORDER BY q.id, d",
    f"SELECT DISTINCT ON (q.tenant) {PAIRS} FROM queries q, items c ORDER BY q.tenant, d, c.id",
    numbered(),
    numbered(order=f"1 - ({D}) DESC"),
    f"SELECT c.price, min({D}) FROM items c, queries q GROUP BY 1 ORDER BY 2 LIMIT 10",
    numbered(keep="n = 1"),
    numbered("rank()", keep="4 > n"),
    numbered("dense_rank()", keep="n = 1"),
    numbered("dense_rank()", keep="n <= 3"),
    numbered(join="queries q JOIN items c ON c.tenant = q.tenant AND c.id <> q.id"),
    numbered(join="queries q LEFT JOIN items c ON q.id % 2 = 0 AND c.price > q.id"),
]

NEEDING_OTHER_ROWS = [
    nearest("items c, queries q WHERE q.id < 3", "DESC LIMIT 10"),
    nearest("items c JOIN queries q ON c.id = q.id"),
    nearest("items c LEFT JOIN queries o ON o.id = c.price, queries q WHERE o.v IS NULL"),
    f"SELECT c.id, count(*) OVER () FROM items c, queries q WHERE q.id = 1 ORDER BY {D} LIMIT 5",
    f"SELECT {PAIRS} FROM queries q, items c WHERE q.id < 3 ORDER BY c.tenant, d LIMIT 20",
    f"SELECT DISTINCT ON (c.tenant) {PAIRS} FROM queries q, items c ORDER BY c.tenant, d",
    numbered(keep="n > 2995"),
    numbered(order=f"c.tenant, {D}"),
    numbered(join="queries q LEFT JOIN items c ON true WHERE c.flag IS NOT TRUE"),
]


def assert_same_rows(conn, query, params=None):
    found = conn.execute(query, params).fetchall()
    assert found, query
    assert sorted(found, key=repr) == sorted(without_index(conn, query, params), key=repr), query


@pytest.mark.parametrize("partitions", [0, 3])
def test_nearest_rows_of_a_join(conn, rng, partitions):
    make_items(conn, rng, queries=20, partitions=partitions)
    conn.execute("ALTER TABLE queries ADD PRIMARY KEY (id)")
    be_thorough(conn)
    for query in LIKE_ONE_ROW + FOR_MANY_ROWS:
        assert_same_rows(conn, query)
        found = scans(conn, query)
        assert len(found) == max(partitions, 1), query
        queries, batches = (sum(scan[name] for scan in found) for name in ("Queries", "Batches"))
        assert queries <= len(found) if query in LIKE_ONE_ROW else batches < queries, query


def test_joins_that_need_other_rows_keep_them(conn, rng):
    make_items(conn, rng, queries=5)
    conn.execute("SET batchivf.max_probes = 1")
    for query in NEEDING_OTHER_ROWS:
        assert_same_rows(conn, query)


def test_ranks_keep_their_ties(conn, rng):
    make_items(conn, rng, rows=1000, queries=5)
    conn.execute(
        "INSERT INTO items SELECT id + 1000 * n, 0, 0, true, v FROM items, generate_series(1, 2) n"
    )
    be_thorough(conn)
    for query in [
        numbered("rank()", keep="n <= 4"),
        numbered(order=f"{D}, c.id DESC"),
        numbered("dense_rank()", keep="n <= 3"),
        numbered("dense_rank()", keep="n <= 5", order=f"{D}, c.id % 2"),
    ]:
        assert_same_rows(conn, query)
        assert scans(conn, query)


@pytest.mark.parametrize(
    "setting",
    [
        "plan_cache_mode = force_generic_plan",
        "geqo_threshold = 2",
        "parallel_setup_cost = 0; SET parallel_tuple_cost = 0;"
        " SET min_parallel_table_scan_size = 0",
    ],
)
def test_the_search_is_chosen_whatever_the_costs(conn, rng, setting):
    make_items(conn, rng, rows=1000, queries=5)
    be_thorough(conn)
    conn.execute(f"SET {setting}; PREPARE best (int) AS {numbered(keep='n <= $1')}")
    assert nodes(explain(conn, "EXECUTE best (3)"), "BatchIvfReadAhead")
    expected = without_index(conn, numbered(keep="n <= 3"))
    assert sorted(conn.execute("EXECUTE best (3)")) == sorted(expected)
    assert not conn.execute("EXECUTE best (NULL)").fetchall()


def test_row_security_comes_first(conn, rng):
    make_items(conn, rng, queries=10)
    be_thorough(conn)
    with conn.transaction(force_rollback=True):
        conn.execute(
            """CREATE ROLE joining_reader; GRANT SELECT ON items, queries TO joining_reader;
               ALTER TABLE items ENABLE ROW LEVEL SECURITY;
               CREATE POLICY dear ON items USING (price % 2 = 1); SET LOCAL ROLE joining_reader"""
        )
        query = numbered(join="queries q JOIN items c ON q.id / (c.price % 2) >= 0")
        assert_same_rows(conn, query)
        assert scans(conn, query)


def test_a_subquery_in_an_equality_is_not_run_for_each_row(conn, rng):
    make_items(conn, rng, rows=6000, queries=2)
    key = "(SELECT o.tenant FROM queries o WHERE o.id = q.id)"
    query = f"""SELECT DISTINCT ON (q.id) {PAIRS} FROM queries q, items c
                WHERE c.tenant = {key} ORDER BY q.id, d"""
    assert not scans(conn, query)
    assert scans(conn, query.replace(key, "q.tenant"))
