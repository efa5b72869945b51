"""Parallel search: the same rows as one process finds, and no workers where they would be wrong."""

import threading

import numpy as np
import psycopg
import pytest
from support.plans import explain, nodes, scans
from support.searches import STRATEGIES
from support.tables import make_items
from support.truth import without_index

from tools.cluster import wait_until
from tools.vectors import clustered, copy_rows

QUERIES = 700
WORKERS = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'parallel worker'"


def call(arguments="k => 5", table="items", columns="(item).id"):
    return f"""SELECT query_index, rank, distance, {columns}
               FROM batchivf_search(NULL::{table}, 'v', ARRAY(SELECT v FROM queries ORDER BY id),
                                    {arguments})"""


def join(condition="true"):
    return f"""SELECT q.id, n.* FROM queries q CROSS JOIN LATERAL (
                   SELECT id, v <-> q.v AS distance FROM items
                   WHERE {condition} ORDER BY distance LIMIT 5) n"""


def use_workers(conn, workers=2, leader=False):
    """Without the leader, every row is sure to come from a worker."""
    conn.execute(
        f"""SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = '1TB';
            SET min_parallel_index_scan_size = '1TB';
            SET max_parallel_workers_per_gather = {workers};
            SET parallel_leader_participation = {leader}"""
    )


def alone(conn, query, params=None):
    use_workers(conn, 0)
    return conn.execute(query, params, prepare=False).fetchall()


def assert_same_with_workers(conn, query, params=None):
    expected = alone(conn, query, params)
    assert expected
    for leader in (False, True):
        use_workers(conn, leader=leader)
        assert conn.execute(query, params, prepare=False).fetchall() == expected
    assert all(scan["Workers Launched"] > 0 for scan in scans(conn, query, params))
    return expected


@pytest.fixture(autouse=True)
def fixed_strategy(conn):
    """On tables this small, "auto" chooses the exact scan for some batches and not for others."""
    conn.execute("SET batchivf.filter_strategy = recheck")


@pytest.fixture
def items(conn, rng):
    return make_items(conn, rng, queries=QUERIES)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_filters_give_the_same_rows(conn, items, strategy):
    conn.execute(f"SET batchivf.filter_strategy = {strategy}")
    for arguments in (
        "k => 5",
        "filter => 'price < $1 AND flag', params => '{300}'",
        "filter => 'id BETWEEN 100 AND 400'",
        "filter => 'price < (SELECT avg(price) FROM items)'",
        "filter => 'price NOT IN (SELECT id FROM queries)'",
    ):
        assert_same_with_workers(conn, call(arguments))
    for condition in ("true", "id <> q.id", "tenant = q.tenant AND price > q.id"):
        assert_same_with_workers(conn, join(condition))


def test_arguments_reach_the_workers(conn, items):
    for arguments in (
        "exact => true",
        "probes => 1, max_probes => 1, refine => 1",
        "k => 300, recall => 0.5",
        "k => NULL, min_distance => 0.7, max_distance => 0.9",
    ):
        assert_same_with_workers(conn, call(arguments))


def test_exact_search_without_an_index_is_right(conn, items):
    conn.execute("DROP INDEX items_v")
    found = assert_same_with_workers(conn, call("k => 5, metric => 'l2'"))
    truth = without_index(conn, join() + " ORDER BY 1, 3")
    assert [(index - 1, id_, distance) for index, _, distance, id_ in found] == truth


def test_partitions(conn, rng):
    make_items(conn, rng, queries=QUERIES, partitions=3)
    assert_same_with_workers(conn, call())
    assert_same_with_workers(conn, join("id <> q.id"))


def test_columns_of_every_kind_arrive(conn, items):
    conn.execute(
        """ALTER TABLE items ADD note text, ADD tag uuid;
           UPDATE items SET tag = md5(id::text)::uuid, note = CASE id % 3
               WHEN 0 THEN 'short' || id
               WHEN 1 THEN (SELECT string_agg(md5(id || '.' || n), '')
                            FROM generate_series(1, 99) n)
           END"""
    )
    assert_same_with_workers(conn, call("k => 2", columns="item::text"))
    assert_same_with_workers(conn, call("k => 2", columns="1"))


def test_null_queries_and_little_memory(conn, items):
    items[::7] = 0
    batch = [None if not query.any() else query.tolist() for query in items]
    query = """SELECT query_index, distance, item::text
               FROM batchivf_search(NULL::items, 'v', %s::jsonb)"""
    conn.execute("SET batchivf.batch_memory = '512kB'")
    found = assert_same_with_workers(conn, query, [psycopg.types.json.Jsonb(batch)])
    assert {row[0] - 1 for row in found} == {n for n in range(QUERIES) if n % 7}


def test_multivectors(conn, rng):
    vectors = clustered(rng, 4 * 900, 8).reshape(-1, 4, 8)
    conn.execute("CREATE TABLE items (id int, v real[])")
    copy_rows(conn, "items", id=np.arange(800), v=vectors[:800])
    conn.execute("CREATE INDEX ON items USING batchivf (v array_maxsim_ops)")
    queries = vectors[800:]
    queries[::2, 2:] = 0
    query = "SELECT query_index, distance, (item).id FROM batchivf_search(NULL::items, 'v', %s)"
    assert_same_with_workers(conn, query, [queries])


def test_parameters_of_a_generic_plan(conn, items):
    conn.execute("SET plan_cache_mode = force_generic_plan")
    conn.execute(f"PREPARE nearest(text, int) AS {join('price < $2')} WHERE $1 <> ''")
    assert_same_with_workers(conn, "EXECUTE nearest('unread', 800)")


def test_row_security(conn, database, items):
    role = f"{database}_reader"
    conn.execute(
        f"""CREATE ROLE {role}; GRANT SELECT ON items, queries TO {role};
            ALTER TABLE items ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON items USING (
                tenant = current_setting('app.tenant')::int AND current_user = '{role}');
            SET ROLE {role}; SET app.tenant = 4"""
    )
    found = assert_same_with_workers(conn, call(columns="(item).tenant"))
    assert len(found) == 5 * QUERIES
    assert {row[3] for row in found} == {4}


def test_own_writes_and_a_writing_statement(conn, items):
    conn.execute("BEGIN; DELETE FROM items WHERE id % 2 = 0")
    conn.execute("INSERT INTO items (id, v) SELECT -1 - id, v FROM queries")
    found = assert_same_with_workers(conn, call("k => 1"))
    assert [row[3] for row in found] == [-1 - n for n in range(QUERIES)]

    # Later micro-batches must not find the rows that earlier ones have inserted.
    conn.execute("SET batchivf.batch_memory = '64kB'")
    use_workers(conn)
    [scan] = scans(
        conn,
        f"""INSERT INTO items (id, price, v) SELECT 9999, id, v
            FROM ({call("k => 2", columns="(item).id, (item).v")}) found""",
    )
    assert scan["Workers Launched"] > 0
    assert scan["Actual Loops"] > 1
    copied = "SELECT count(*), count(*) FILTER (WHERE price = 9999) FROM items WHERE id = 9999"
    assert conn.execute(copied).fetchone() == (2 * QUERIES, 0)


def test_a_cursor_keeps_its_snapshot(conn, connect, items):
    expected = alone(conn, call())
    use_workers(conn)
    conn.execute(f"BEGIN; DECLARE found CURSOR FOR {call()}")
    connect().execute("DELETE FROM items WHERE id % 2 = 0")
    conn.execute("DELETE FROM items")
    assert conn.execute("FETCH ALL found").fetchall() == expected


def test_serializable_sees_the_workers_reads(connect, items):
    first, second = connect(), connect()
    for conn in (first, second):
        use_workers(conn)
        conn.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
        assert scans(conn, call())[0]["Workers Launched"] > 0
    for conn in (first, second):
        conn.execute("INSERT INTO items (id, v) VALUES (-1, %s)", [items[0]])
    first.execute("COMMIT")
    with pytest.raises(psycopg.errors.SerializationFailure):
        second.execute("COMMIT")


def test_explain_sums_the_counters(conn, items):
    use_workers(conn, 0)
    [one] = scans(conn, call("probes => 3"))
    use_workers(conn)
    [team] = scans(conn, call("probes => 3"))
    assert "Workers Planned" not in one
    assert (team["Workers Planned"], team["Workers Launched"]) == (2, 2)
    assert team["Queries"] == QUERIES
    assert team["Batches"] > 1
    for counter in ("Lists Probed", "Filter Strategy"):
        assert team[counter] == one[counter]
    assert team["Rows Scored"] >= one["Rows Scored"] / 2 > 0


def test_runs_alone_when_it_must(conn, items):
    conn.execute(
        """CREATE TEMP TABLE mine AS TABLE items;
           CREATE FUNCTION unsafe(int) RETURNS bool STABLE LANGUAGE plpgsql
               AS 'BEGIN RETURN $1 > 9; END';
           CREATE TEMP TABLE chosen AS SELECT 7 AS id"""
    )
    for query, reason in (
        (call("metric => 'l2'", table="mine"), "temporary"),
        (call("filter => 'unsafe(id)'"), "not parallel safe"),
        (call("filter => 'id NOT IN (TABLE chosen)'"), "not parallel safe"),
        (join("unsafe(id + q.id)"), "not parallel safe"),
    ):
        expected = alone(conn, query)
        use_workers(conn)
        assert conn.execute(query).fetchall() == expected
        [scan] = scans(conn, query)
        assert reason in scan["Not Parallel"]
        assert "Workers Planned" not in scan


def test_runs_alone_in_parallel_mode(conn, items):
    use_workers(conn, leader=True)
    conn.execute("SET min_parallel_table_scan_size = 0; SET parallel_tuple_cost = 0")
    plan = explain(conn, f"{join()} UNION ALL SELECT count(*), 0, 0 FROM items")
    assert any(node["Node Type"] == "Gather" for node in plan)
    assert "already in parallel mode" in nodes(plan, "BatchIvfScan")[0]["Not Parallel"]


def test_the_settings_limit_the_workers(conn, items):
    assert "Workers Planned" not in scans(conn, call())[0], "too small a batch for the defaults"
    expected = alone(conn, call())
    use_workers(conn, 3)
    conn.execute("ALTER TABLE items SET (parallel_workers = 1)")
    assert scans(conn, call())[0]["Workers Planned"] == 1

    conn.execute("SET max_parallel_workers = 0; SET batchivf.batch_memory = '1MB'")
    assert scans(conn, call())[0]["Workers Launched"] == 0
    assert conn.execute(call()).fetchall() == expected


def test_an_error_in_a_worker_is_the_statements(conn, items):
    use_workers(conn)
    with pytest.raises(psycopg.errors.DivisionByZero) as error:
        conn.execute(call("filter => '1 / (price - price) > 0'"))
    assert "parallel worker" in error.value.diag.context
    conn.execute("BEGIN; SAVEPOINT before")
    with pytest.raises(psycopg.errors.DivisionByZero):
        conn.execute(join("1 / (q.id - 600 + id - id) < 2"))
    conn.execute("ROLLBACK TO before; DELETE FROM items WHERE id = 0")
    assert_same_with_workers(conn, call())


@pytest.mark.parametrize("victim", ["leader", "worker"])
def test_cancelling(conn, connect, items, victim):
    use_workers(conn, leader=True)
    conn.execute("SET statement_timeout = '60s'")
    other = connect()
    sleepers = f"{WORKERS} AND wait_event = 'PgSleep'"

    def interrupt():
        [pid] = wait_until(lambda: other.execute(sleepers).fetchone(), "a worker")
        if victim == "leader":
            other.execute("SELECT pg_cancel_backend(%s)", [conn.info.backend_pid])
        else:
            other.execute("SELECT pg_terminate_backend(%s)", [pid])

    thread = threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises((psycopg.errors.QueryCanceled, psycopg.errors.AdminShutdown)) as error:
        conn.execute(call("filter => 'pg_sleep(1 + id)::text = $1', params => '{x}'"))
    thread.join()
    assert "timeout" not in str(error.value)
    assert other.execute(WORKERS).fetchall() == []
    assert_same_with_workers(conn, call())


def test_null_parameters_reach_the_workers_as_nulls(conn, items):
    conn.execute("UPDATE queries SET tenant = NULL WHERE id % 2 = 0")
    for condition in ("price >= q.tenant", "price >= coalesce((SELECT max(NULL::int)), 500)"):
        found = assert_same_with_workers(conn, join(condition))
        assert len(found) == len(without_index(conn, join(condition)))
