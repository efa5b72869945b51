"""Reading a kNN join's outer rows ahead must not show: not in the rows, and not as an error."""

import psycopg
import pytest
from support.plans import scans
from support.searches import STRATEGIES, be_thorough
from support.tables import make_items
from support.truth import without_index


def join(where="true", query="q.v", limit="3", outer="queries q"):
    return f"""SELECT q.id, n.id FROM {outer}, LATERAL (
               SELECT id FROM items WHERE {where} ORDER BY v <-> {query} LIMIT {limit}) n"""


@pytest.mark.parametrize("partitions", [0, 3])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_subquery_on_the_outer_row_sees_its_own_row(conn, rng, strategy, partitions):
    make_items(conn, rng, rows=6000, queries=12, partitions=partitions)
    conn.execute("CREATE TABLE users AS SELECT id, tenant FROM queries")
    be_thorough(conn)
    conn.execute(f"SET batchivf.filter_strategy = {strategy}")
    tenant = "(SELECT tenant FROM users WHERE users.id = q.id)"
    for first in range(4):
        outer = f"(SELECT * FROM queries WHERE id >= {first}) q"
        for query in [
            join(f"flag AND id <> q.id AND tenant = {tenant}", outer=outer),
            join(f"id <> q.id AND price % 6 = (SELECT {tenant})", outer=outer),
            join(f"id <> q.id AND (id < 50 OR price % 6 = {tenant})", outer=outer),
            join(f"id <> q.id AND price = ANY (ARRAY(SELECT {tenant} + 7))", outer=outer),
            join(f"id <> q.id + {tenant}", limit=f"1 + {tenant}", outer=outer),
        ]:
            assert scans(conn, query), query
            assert conn.execute(query).fetchall() == without_index(conn, query), query


@pytest.fixture
def pending(conn, rng):
    """Outer rows of which every third has no vector yet, and a divisor of 0."""
    make_items(conn, rng, rows=2000, queries=60)
    conn.execute(
        """CREATE TABLE inbox AS SELECT id, id % 3 <> 1 AS ok, v, abs(id % 3 - 1) AS divisor,
               CASE WHEN id % 3 = 1 THEN 'pending' ELSE v::text END AS txt FROM queries;
           ANALYZE inbox"""
    )
    be_thorough(conn)


GUARDS = [
    "q.ok",
    "q.id IN (SELECT id FROM inbox WHERE ok)",
    "EXISTS (SELECT FROM inbox i WHERE i.id = q.id AND i.ok)",
    "(SELECT ok FROM inbox i WHERE i.id = q.id)",
]


@pytest.mark.usefixtures("pending")
@pytest.mark.parametrize("guard", GUARDS)
def test_a_row_that_a_guard_excludes_raises_no_error(conn, guard):
    cast = join(guard, query="q.txt::real[]", outer="inbox q")
    division = join(f"{guard} AND price / q.divisor <> id", outer="inbox q")
    for query in [cast, division]:
        assert conn.execute(query).fetchall() == without_index(conn, query), query
        [scan] = scans(conn, query)
        assert scan["Batches"] <= scan["Queries"] / 5, query


@pytest.mark.usefixtures("pending")
def test_a_branch_that_is_never_reached_raises_no_error(conn):
    for second in [
        "ORDER BY v <-> q.txt::real[]",
        "WHERE price / q.divisor <> id ORDER BY v <-> q.v",
    ]:
        query = f"""SELECT q.id, n.id FROM inbox q, LATERAL (
                        SELECT -1 AS id WHERE NOT q.ok
                        UNION ALL (SELECT id FROM items {second} LIMIT 1) LIMIT 1) n"""
        assert scans(conn, query)
        assert conn.execute(query).fetchall() == without_index(conn, query), second


@pytest.mark.usefixtures("pending")
def test_an_error_waits_for_its_row(conn):
    query = join(query="q.txt::real[]", outer="inbox q")
    assert conn.execute(f"{query} LIMIT 3").fetchall() == without_index(conn, f"{query} LIMIT 3")
    with pytest.raises(psycopg.errors.InvalidTextRepresentation, match="pending"):
        conn.execute(f"{query} LIMIT 4")


@pytest.mark.usefixtures("pending")
@pytest.mark.parametrize(
    ("tables", "guard"),
    [
        ("generate_series(0, 2) n", "(q.id + 3 * n) % 3 <> 1"),
        ("generate_series(0, 2) n", "q.id + 3 * n IN (SELECT id FROM inbox WHERE ok)"),
        ("approvals a", "a.id = q.id"),
    ],
)
def test_a_threshold_waits_for_a_guard_that_needs_another_table(conn, tables, guard):
    conn.execute(
        """CREATE TABLE approvals AS SELECT id FROM inbox, generate_series(1, 3) WHERE ok;
           ANALYZE approvals"""
    )
    query = f"""SELECT q.id, t.id FROM inbox q, {tables}, items t
                WHERE {guard} AND t.v <-> q.txt::real[] < 1.5 ORDER BY 1, 2"""
    found = conn.execute(query).fetchall()
    assert found and found == without_index(conn, query.replace("q.txt::real[]", "q.v"))
    assert scans(conn, query)


@pytest.mark.usefixtures("pending")
@pytest.mark.parametrize("guard", GUARDS[:2])
def test_guards_hold_in_parallel_mode(conn, guard):
    conn.execute("SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0")
    conn.execute("SET min_parallel_table_scan_size = 0")
    query = join(guard, query="q.txt::real[]", outer="inbox q")
    query = f"{query} UNION ALL SELECT 0, count(*) FROM items ORDER BY 1, 2"
    assert "Gather" in str(conn.execute(f"EXPLAIN {query}").fetchall())
    assert conn.execute(query).fetchall() == without_index(conn, query)


@pytest.mark.usefixtures("pending")
def test_a_subquery_that_is_not_needed_is_not_run(conn):
    failing = "(SELECT v FROM queries)"
    for query in [
        join(query=f"coalesce(q.v, {failing})"),
        join(f"id <> q.id OR price >= 0 OR v = {failing}"),
    ]:
        assert conn.execute(query).fetchall() == without_index(conn, query), query


@pytest.mark.usefixtures("pending")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_condition_on_the_outer_row_guards_a_later_one(conn, strategy):
    conn.execute(f"SET batchivf.filter_strategy = {strategy}")
    for where in [
        "tenant > q.divisor AND 10 / tenant > 2",
        "10 / (tenant - q.divisor) > 2 AND tenant <> q.divisor",
        "tenant <> q.divisor * 0 AND 10 / (tenant + 0) > 2",
        "CASE WHEN q.ok THEN price <> (SELECT cardinality(q.txt::real[])) ELSE true END",
    ]:
        query = join(where, outer="inbox q")
        assert conn.execute(query).fetchall() == without_index(conn, query), where


@pytest.mark.usefixtures("pending")
def test_a_gate_above_a_scan_whose_join_was_removed(conn):
    conn.execute("CREATE TABLE prices (price int PRIMARY KEY)")
    query = """SELECT n.* FROM inbox q, LATERAL (SELECT id FROM items LEFT JOIN prices USING (price)
               WHERE q.ok ORDER BY v <-> q.v LIMIT 1) n"""
    assert scans(conn, query)
    assert conn.execute(query).fetchall() == without_index(conn, query)


@pytest.mark.usefixtures("pending")
def test_little_is_searched_for_rows_that_a_guard_stops(conn):
    conn.execute(
        "CREATE TABLE many AS SELECT row_number() OVER () AS id, v FROM items; ANALYZE many"
    )
    [scan] = scans(conn, join("q.id IN (SELECT id FROM many WHERE id % 100 = 0)", outer="many q"))
    assert 20 <= scan["Queries"] <= 80


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_partitions_that_share_a_hashed_subquery_each_see_the_outer_row(conn, rng, strategy):
    """Only some rows reach the subquery, and the partitions are read in turns."""
    make_items(conn, rng, rows=3000, queries=12, partitions=3)
    conn.execute("CREATE TABLE prices AS SELECT price FROM generate_series(0, 999) price; ANALYZE")
    be_thorough(conn)
    conn.execute(f"SET batchivf.filter_strategy = {strategy}")
    hashed = "price IN (SELECT p.price FROM prices p WHERE p.price % 6 = q.tenant OFFSET 0)"
    exists = "EXISTS (SELECT FROM prices p WHERE p.price = items.price AND p.price % 6 = q.tenant)"
    for subquery in [exists, hashed]:
        query = join(f"CASE WHEN id % 40 = 0 THEN {subquery} ELSE id % 50 = 1 END", limit="30")
        plain = join(
            "CASE WHEN id % 40 = 0 THEN price % 6 = q.tenant ELSE id % 50 = 1 END", limit="30"
        )
        assert scans(conn, query)
        assert conn.execute(query).fetchall() == without_index(conn, plain)


def test_a_guard_on_the_partition_key_comes_first(conn, rng):
    make_items(conn, rng, queries=6)
    conn.execute(
        """ALTER TABLE items RENAME TO source;
           CREATE TABLE items (LIKE source) PARTITION BY HASH (tenant);
           CREATE TABLE even PARTITION OF items FOR VALUES WITH (MODULUS 2, REMAINDER 0);
           CREATE TABLE odd PARTITION OF items FOR VALUES WITH (MODULUS 2, REMAINDER 1);
           INSERT INTO items TABLE source;
           CREATE INDEX ON items USING batchivf (v array_l2_ops); ANALYZE items"""
    )
    be_thorough(conn)
    query = join("tenant <> q.tenant AND 10 / (tenant - q.tenant) > 2")
    assert scans(conn, query)
    assert conn.execute(query).fetchall() == without_index(conn, query)
