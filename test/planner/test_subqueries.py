"""A correlated subquery that holds a search is batched like a kNN join, wherever it stands."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.plans import explain, nodes, scans
from support.searches import be_thorough
from support.tables import make_items
from support.truth import without_index

from tools.cluster import wait_until

QUERIES = 120


def nearest(select="id", where="true", query="q.v", limit=1):
    return f"(SELECT {select} FROM items WHERE {where} ORDER BY v <-> {query} LIMIT {limit})"


BEST, PRICE, FIVE = nearest(), nearest("price"), nearest(limit=5)
EVERY = "FROM queries q"

# Each statement, and the number of searches that it needs.
STATEMENTS = {
    "scalar": (f"SELECT id, {BEST} {EVERY}", QUERIES),
    "array": (f"SELECT id, ARRAY{FIVE} {EVERY}", QUERIES),
    "two": (f"SELECT id, {BEST}, ARRAY{nearest(where='flag', limit=3)} {EVERY}", QUERIES),
    "conditions": (
        f"SELECT id, ARRAY{nearest(where='tenant = q.tenant AND id <> q.id', limit=3)} {EVERY}",
        QUERIES,
    ),
    "json": (
        f"SELECT id, COALESCE((SELECT json_agg(n)::text FROM {FIVE} n), '[]') {EVERY}",
        QUERIES,
    ),
    "nested": (f"SELECT id, (SELECT 1 + {BEST}) {EVERY}", QUERIES),
    "cte": (f"SELECT id, (WITH n AS MATERIALIZED {FIVE} SELECT max(id) FROM n) {EVERY}", QUERIES),
    "where": (f"SELECT id {EVERY} WHERE tenant < 3 AND {PRICE} < 500", QUERIES / 2),
    "where, gated": (f"SELECT id {EVERY} WHERE now() > '2000-01-01' AND {PRICE} < 500", QUERIES),
    "exists": (
        f"SELECT id {EVERY} WHERE EXISTS (SELECT FROM {nearest('price', limit=2)} n"
        " WHERE price < 300)",
        QUERIES,
    ),
    "in": (f"SELECT id {EVERY} WHERE tenant IN {nearest('tenant', limit=3)}", QUERIES),
    "not in": (f"SELECT id {EVERY} WHERE tenant NOT IN {nearest('tenant', limit=3)}", QUERIES),
    "or": (f"SELECT id {EVERY} WHERE id % 4 > 0 OR {PRICE} < 500", QUERIES / 4),
    "case": (f"SELECT id, CASE WHEN id % 5 = 2 THEN {BEST} END {EVERY}", QUERIES / 5),
    "coalesce": (f"SELECT id, COALESCE(nullif(id % 3, 0), {BEST}) {EVERY}", QUERIES / 3),
    "sorted by it": (f"SELECT id {EVERY} ORDER BY {PRICE}, id LIMIT 5", QUERIES),
    "limit": (f"SELECT id, {BEST} {EVERY} LIMIT 21 OFFSET 2", 23),
    "sort and limit": (f"SELECT id, {BEST} {EVERY} ORDER BY q.id DESC LIMIT 30", 30),
    "aggregated": (f"SELECT tenant, sum({PRICE}) {EVERY} GROUP BY 1", QUERIES),
    "filtered aggregate": (f"SELECT sum({PRICE}) FILTER (WHERE id < 50) {EVERY}", 50),
    "grouped by it": (f"SELECT {nearest('tenant')}, count(*) {EVERY} GROUP BY 1", QUERIES),
    "of a group": (
        f"SELECT id / 2, {nearest(query='max(q.v)')} {EVERY} GROUP BY 1 HAVING min(id) < 60",
        30,
    ),
    "having": (
        f"SELECT id / 2 {EVERY} GROUP BY 1 HAVING {nearest('price', query='max(q.v)')} < 500",
        QUERIES / 2,
    ),
    "unnest": (f"SELECT id, unnest(ARRAY{FIVE}) {EVERY}", QUERIES),
    "over a join": (
        f"SELECT q.id, {nearest(where='flag = o.flag')} {EVERY} JOIN items o USING (id)",
        QUERIES,
    ),
    "on both sides": (
        f"SELECT q.id {EVERY} JOIN items o USING (id)"
        f" WHERE {nearest('price', where='flag = o.flag')} < 500",
        QUERIES,
    ),
    "under an outer join": (
        f"SELECT i, s.best FROM generate_series(0, 200) i"
        f" LEFT JOIN (SELECT id, COALESCE({BEST}, 0) AS best {EVERY}) s ON s.id = i",
        QUERIES,
    ),
    "beside a volatile column": (f"SELECT id, random() < 2, {BEST} {EVERY}", QUERIES),
    "locked": (f"SELECT id, {BEST} {EVERY} FOR UPDATE", QUERIES),
    "update": (f"UPDATE queries q SET best = {BEST} RETURNING id, best", QUERIES),
    "update two": (
        f"UPDATE queries q SET (best, cost) = {nearest('id, price')} WHERE id < 90"
        " RETURNING id, best, cost",
        90,
    ),
    "update where": (
        f"UPDATE queries q SET best = 1 WHERE {PRICE} < 500 RETURNING id, best",
        QUERIES,
    ),
    "delete": (f"DELETE FROM queries q WHERE {PRICE} < 500 RETURNING id", QUERIES),
    "insert": (f"INSERT INTO queries (id) SELECT {BEST} {EVERY} RETURNING id", QUERIES),
}


def make_tables(conn, rng, partitions=0):
    make_items(conn, rng, rows=1000, queries=QUERIES)
    conn.execute("ALTER TABLE queries ADD best int, ADD cost int; SET jit = off")
    if partitions:
        conn.execute(
            """ALTER TABLE queries RENAME TO plain;
               CREATE TABLE queries (LIKE plain) PARTITION BY RANGE (id);
               CREATE TABLE low PARTITION OF queries FOR VALUES FROM (0) TO (60);
               CREATE TABLE high PARTITION OF queries DEFAULT;
               INSERT INTO queries TABLE plain; ANALYZE queries"""
        )
    be_thorough(conn)
    conn.execute("SET batchivf.batch_memory = '1GB'")


def check_answer(conn, statement):
    expected = without_index(conn, statement)
    with conn.transaction(force_rollback=True):
        found = conn.execute(statement, prepare=False).fetchall()
    assert sorted(found, key=repr) == sorted(expected, key=repr), statement


@pytest.mark.parametrize("partitions", [0, 2])
def test_subqueries_are_batched_and_search_for_no_other_rows(conn, rng, partitions):
    make_tables(conn, rng, partitions)
    misses = []
    for name, (statement, searches) in STATEMENTS.items():
        check_answer(conn, statement)
        with conn.transaction(force_rollback=True):
            conn.execute(f"EXPLAIN VERBOSE {statement}")
            found = scans(conn, statement)
        assert found, name
        misses += [
            (name, scan["Queries"], scan["Batches"], scan.get("Not Batched"))
            for scan in found
            if scan["Queries"] != searches or scan["Batches"] > searches / 10
        ]
    assert not misses, str(misses)


def test_the_first_statement_is_batched(conn, connect, rng):
    make_tables(conn, rng)
    with connect() as fresh:
        [scan] = scans(fresh, STATEMENTS["array"][0])
    assert (scan["Queries"], scan["Batches"]) == (QUERIES, 1)


@pytest.mark.parametrize("method", ["nestloop", "hashjoin", "mergejoin"])
def test_a_subquery_as_a_join_key(conn, rng, method):
    make_tables(conn, rng)
    for other in {"nestloop", "hashjoin", "mergejoin"} - {method}:
        conn.execute(f"SET enable_{other} = off")
    statement = f"SELECT q.id, o.price {EVERY} JOIN items o ON o.id = {BEST}"
    check_answer(conn, statement)
    scan = scans(conn, statement)[0]
    assert scan["Queries"] - scan["Batches"] > QUERIES * 0.9

    conn.execute("CREATE INDEX ON queries (tenant); SET enable_sort = off")
    check_answer(
        conn, f"SELECT a.id, q.id FROM queries a JOIN queries q USING (tenant) WHERE {PRICE} < 99"
    )


def test_a_limit_still_bounds_the_sort(conn, rng):
    make_tables(conn, rng)
    conn.execute("SET plan_cache_mode = force_generic_plan")
    statement = f"SELECT id, {BEST} {EVERY} ORDER BY q.id % 7, q.id LIMIT {{}}"
    conn.execute(f"PREPARE first AS {statement.format('$1')}")
    plan = explain(conn, "EXECUTE first(11)")
    assert [node["Sort Method"] for node in plan if "Sort Method" in node] == ["top-N heapsort"]
    assert nodes(plan, "BatchIvfScan")[0]["Queries"] == 11
    assert conn.execute("EXECUTE first(NULL)").fetchall() == without_index(
        conn, statement.format("ALL")
    )
    check_answer(
        conn, f"SELECT * FROM generate_series(1, 9, 4) k, LATERAL ({statement.format('k')}) s"
    )


def test_a_subquery_that_is_rarely_needed_is_not_searched_for_every_row(conn, rng):
    make_tables(conn, rng)
    statement = f"SELECT id, CASE id % 20 WHEN 0 THEN {BEST} END {EVERY}"
    check_answer(conn, statement)
    assert scans(conn, statement)[0]["Queries"] <= QUERIES / 20 + 32


def test_rows_that_do_not_reach_the_subquery_raise_no_error(conn, rng):
    make_tables(conn, rng)
    conn.execute(
        """CREATE TABLE inbox AS SELECT id, id % 3 <> 1 AS ok, v, abs(id % 3 - 1) AS divisor,
               CASE WHEN id % 3 = 1 THEN 'pending' ELSE v::text END AS txt FROM queries"""
    )
    guards = ["q.ok", "(SELECT ok FROM inbox i WHERE i.id = q.id)", "random() < q.ok::int"]
    for search in [nearest(query="q.txt::real[]"), nearest(where="price / q.divisor <> id")]:
        for guard in guards:
            check_answer(conn, f"SELECT CASE WHEN {guard} THEN {search} END FROM inbox q")
        check_answer(conn, f"SELECT id, 1 / divisor FROM inbox q WHERE ok AND {search} > 700")
        check_answer(conn, f"SELECT {search}, 1 / divisor FROM inbox q LIMIT 1")
        check_answer(
            conn, f"SELECT * FROM (SELECT {search}, 1 / divisor FROM inbox q OFFSET 0) s LIMIT 1"
        )
    check_answer(conn, f"SELECT 1 / divisor FROM inbox q WHERE {nearest(where='q.ok')} >= 0")


def test_what_is_not_read_ahead_says_why(conn, rng):
    make_tables(conn, rng)
    for statement, reason in [
        (f"SELECT id, {BEST} {EVERY} WHERE random() < 2", "volatile functions"),
        (f"SELECT id, {nearest(where='random() < 2 + id')} {EVERY}", "filter is volatile"),
        (f"SELECT rank() OVER (ORDER BY id), {BEST} {EVERY}", "at this place"),
    ]:
        [scan] = scans(conn, statement)
        assert reason in scan["Not Batched"], statement
        check_answer(conn, statement)


@pytest.mark.parametrize("partitions", [0, 2])
def test_a_cursor_stands_on_the_row_that_it_returned(conn, rng, partitions):
    make_tables(conn, rng, partitions)
    with conn.transaction():
        conn.execute(f"DECLARE rows CURSOR FOR SELECT id, {BEST} {EVERY}")
        for step in [3, 70]:
            last = conn.execute(f"FETCH {step} FROM rows").fetchall()[-1][0]
            changed = conn.execute("UPDATE queries SET best = 1 WHERE CURRENT OF rows RETURNING id")
            assert changed.fetchall() == [(last,)]


@pytest.mark.parametrize("name", ["update", "update two", "update where"])
def test_an_update_searches_again_for_rows_that_changed_meanwhile(conn, connect, rng, name):
    make_tables(conn, rng)
    statement = STATEMENTS[name][0]
    waits = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    before = without_index(conn, statement)
    with connect() as other, ThreadPoolExecutor(1) as pool:
        with other.transaction():
            other.execute(
                "UPDATE queries q SET v = i.v FROM items i WHERE i.id = q.id AND q.id % 4 = 0"
            )
            expected = without_index(other, statement)
            running = pool.submit(lambda: conn.execute(statement).fetchall())
            wait_until(lambda: other.execute(waits).fetchone()[0] > 0, "the update to wait")
        found = running.result()
    seen = {row[0] for row in before}
    assert sorted(found) == sorted(row for row in expected if row[0] in seen) != sorted(before)
