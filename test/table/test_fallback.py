"""A search turns to the plan that PostgreSQL would run, whatever the planner estimated."""

import pytest
from support.plans import scans
from support.sql import scalar
from support.tables import make_items
from support.truth import without_index

ROWS = 30000


def join(where, k=10):
    return f"""SELECT q.id, n.id FROM queries q, LATERAL (
               SELECT id FROM items WHERE {where} ORDER BY v <-> q.v LIMIT {k}) n"""


def exact_scan(conn, query):
    """The one scan, of a statement that must have given the rows of the plan without the index."""
    assert conn.execute(query).fetchall() == without_index(conn, query)
    [scan] = scans(conn, query)
    return scan


@pytest.mark.parametrize("workers", [0, 1])
def test_a_narrow_range_of_a_btree_never_reads_the_lists(conn, rng, workers):
    make_items(conn, rng, rows=ROWS, queries=200)
    conn.execute(f"SET max_parallel_workers_per_gather = {workers}; SET parallel_setup_cost = 0")
    for width, k in [(20, 10), (2, 10)]:
        scan = exact_scan(conn, join(f"id BETWEEN q.id AND q.id + {width}", k))
        assert scan["Queries Filtered Alone"] == 200
        assert (scan["Lists Read"], scan["Rows Scored"]) == (0, 200 * (width + 1))


def test_wide_conditions_stay_in_one_shared_scan(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=200)
    for where in ["id <> q.id", "id > q.id", "price > q.id AND flag"]:
        [scan] = scans(conn, join(where))
        assert "Queries Filtered Alone" not in scan, where
        assert scan["Batches"] == 1
        assert 0 < scan["Rows Reranked"] < 200 * ROWS / 50


def test_each_query_takes_the_way_that_suits_it(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=200)
    conn.execute("SET batchivf.recall = 0.9999")
    scan = exact_scan(conn, join("id + 0 < CASE WHEN q.id % 20 = 0 THEN 12 ELSE 99999 END"))
    assert scan["Queries Filtered Alone"] == 10


def test_a_hopeless_query_gives_up_early(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=20)
    scan = exact_scan(conn, join("id + 0 = q.id + 1"))
    assert scan["Queries Filtered Alone"] == 20
    assert 0 < scan["Rows Reranked"] < 20 * ROWS / 20


def test_queries_with_equal_values_share_their_rows_plan(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=120)
    scan = exact_scan(conn, join("price BETWEEN q.tenant AND q.tenant + 1"))
    assert scan["Queries Filtered Alone"] == 120
    assert [child["Actual Loops"] for child in scan["Plans"]] == [6]


def test_stale_statistics_do_not_hide_a_small_group(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=120)
    conn.execute(
        """ALTER TABLE items SET (autovacuum_enabled = off); CREATE INDEX ON items (price);
           ALTER TABLE items ALTER price SET (n_distinct = 3); ANALYZE items;
           SET enable_seqscan = off"""
    )
    scan = exact_scan(conn, join("price = q.id"))
    assert scan["Rows Scored"] < 120 * ROWS / 200


@pytest.mark.parametrize("where", ["tenant = q.tenant", "tenant BETWEEN q.tenant AND q.tenant"])
def test_each_partition_searches_its_own_queries(conn, rng, where):
    make_items(conn, rng, rows=12000, queries=120, partitions=6)
    found = scans(conn, join(f"{where} AND id <> q.id"))
    assert [(scan["Queries"], scan["Batches"]) for scan in found] == [(20, 1)] * 6


@pytest.mark.parametrize("where", ["id BETWEEN q.id AND q.id + 20", "price = 7"])
def test_rows_without_a_vector_are_found_through_the_filter(conn, rng, where):
    make_items(conn, rng, rows=ROWS, queries=20)
    conn.execute("UPDATE items SET v = NULL WHERE id % 10 > 0")
    conn.execute("VACUUM ANALYZE items")
    query = join(where, k=15).replace("SELECT id", "SELECT v <-> q.v AS id")
    assert conn.execute(query).fetchall() == without_index(conn, query)
    [[[plan]]] = conn.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}")
    [[pages]] = conn.execute("SELECT relpages FROM pg_class WHERE relname = 'items'")
    assert plan["Plan"]["Shared Hit Blocks"] < 2 * pages + 20 * 100


def rows_read(scan):
    """By the scan's rows plans."""
    plans = [plan for plan in scan.get("Plans", []) if plan.get("Relation Name") == "items"]
    return sum(
        (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
        for plan in plans
    )


def test_no_statement_reads_the_table_twice_for_a_query(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=1)
    conn.execute("UPDATE items SET v = NULL WHERE id % 10 = 0; ANALYZE items")
    for where in ["id + 0 < 50 AND id + 0 > q.id + 20", "id + 0 BETWEEN q.id AND q.id + 20"]:
        query = join(where, k=40).replace("SELECT id", "SELECT v <-> q.v AS id")
        assert rows_read(exact_scan(conn, query)) == ROWS, where


def test_a_deeper_search_keeps_the_matches_of_a_correlated_subquery(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=3)
    conn.execute("UPDATE items SET v = (SELECT v FROM queries WHERE id = 0) WHERE id < 30")
    low = "(SELECT min(id) FROM queries o WHERE o.id >= q.id)"
    query = join(f"id >= {low} AND id < q.id + 20", k=1).replace("q.v LIMIT", "q.v, id LIMIT")
    assert rows_read(exact_scan(conn, query)) == 3 * 20


def test_a_dear_test_that_a_btree_settles_is_seldom_made(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=1)
    distance = "v <-> (SELECT v FROM queries)"
    conn.execute(
        f"""UPDATE items SET tenant = 9
            WHERE id IN (SELECT id FROM items ORDER BY {distance} DESC LIMIT 3000);
            CREATE INDEX ON items (tenant); ANALYZE items;
            CREATE FUNCTION nine() RETURNS int STABLE COST 3000
            LANGUAGE plpgsql AS 'BEGIN RETURN 9; END'; SET track_functions = pl"""
    )
    with conn.transaction():
        scans(conn, f"SELECT id FROM items WHERE tenant = nine() ORDER BY {distance} LIMIT 10")
        assert 0 < scalar(conn, "SELECT pg_stat_get_xact_function_calls('nine'::regproc)") < 50


def test_an_empty_subquery_ends_the_scan(conn, rng):
    make_items(conn, rng, rows=ROWS, queries=1)
    scan = exact_scan(conn, join("price IN (SELECT id FROM queries WHERE tenant = 9)"))
    assert rows_read(scan) <= 1
