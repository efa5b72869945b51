"""Conditions and orders that a scan takes over from the plan, against the plan without it."""

import pytest
from support.plans import explain, scans
from support.searches import be_thorough
from support.sql import column
from support.tables import make_items
from support.truth import without_index

# Two values whose group keys, a NULL flag and a little-endian Datum, have the same hash.
COLLIDING = r"""
    SELECT array_agg(n) FROM generate_series(1, 300000) n, int8send(n) big
    GROUP BY hash_array(ARRAY['\x00' || substr(big, 8, 1) || substr(big, 7, 1) || substr(big, 6, 1)
                              || '\x0000000000'::bytea])
    HAVING count(*) = 2 LIMIT 1"""


def assert_same_as_without_index(conn, query):
    found = conn.execute(query).fetchall()
    assert found
    assert found == without_index(conn, query)
    assert scans(conn, query)


@pytest.mark.parametrize("strategy", ["exact", "mask", "recheck"])
def test_groups_whose_keys_collide_keep_their_own_rows(conn, rng, strategy):
    make_items(conn, rng)
    [(one, other)] = column(conn, COLLIDING)
    for table in ("items", "queries"):
        conn.execute(f"UPDATE {table} SET tenant = {one} WHERE tenant = 0")
        conn.execute(f"UPDATE {table} SET tenant = {other} WHERE tenant = 1")
    be_thorough(conn)
    conn.execute(f"ANALYZE; SET batchivf.filter_strategy = {strategy}")
    assert_same_as_without_index(
        conn,
        """SELECT q.id, n.id FROM queries q, LATERAL (
               SELECT id FROM items WHERE tenant = q.tenant ORDER BY v <-> q.v LIMIT 3) n
           ORDER BY 1, 2""",
    )


def test_not_exists_sees_only_what_row_security_shows(conn, database, rng):
    make_items(conn, rng)
    role = f"{database}_reader"
    conn.execute(
        f"""CREATE TABLE blocked (id int PRIMARY KEY, owner int);
            INSERT INTO blocked SELECT id, id % 2 FROM items; ANALYZE blocked;
            ALTER TABLE blocked ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON blocked USING (owner = 1);
            CREATE ROLE {role}; GRANT SELECT ON items, queries, blocked TO {role};
            SET ROLE {role}"""
    )
    be_thorough(conn)
    assert_same_as_without_index(
        conn,
        """SELECT q.id, n.id FROM queries q, LATERAL (
               SELECT id FROM items WHERE NOT EXISTS (SELECT FROM blocked WHERE id = items.id)
               ORDER BY v <-> q.v LIMIT 3) n
           ORDER BY 1, 2""",
    )


def test_ties_in_a_view_that_is_read_whole_keep_its_order(conn):
    conn.execute(
        """CREATE TABLE items AS
               SELECT id, ARRAY[id % 2]::real[] AS v FROM generate_series(1, 600) id;
           CREATE VIEW shown WITH (security_barrier) AS TABLE items"""
    )
    query = "SELECT (item).id FROM batchivf_search(NULL::shown, 'v', '{0}', 303, metric => 'l2')"
    assert column(conn, query) == [*range(2, 601, 2), 1, 3, 5]


@pytest.mark.parametrize("strategy", ["auto", "exact", "mask", "recheck"])
def test_a_guard_on_the_outer_row_comes_before_a_subquery(conn, rng, strategy):
    make_items(conn, rng, queries=6)
    conn.execute(
        f"""ALTER TABLE items ADD code text;
            UPDATE items SET code = CASE WHEN price > 100 THEN (id % 50)::text ELSE 'none' END;
            CREATE TABLE kinds AS SELECT n, n % 6 AS tenant FROM generate_series(0, 49) n;
            CREATE TABLE twice AS SELECT n FROM generate_series(0, 999) n
                UNION ALL SELECT generate_series(0, 100);
            CREATE INDEX ON twice (n); ANALYZE; SET batchivf.filter_strategy = {strategy}"""
    )
    be_thorough(conn)
    for guarded in [
        "code::int NOT IN (SELECT n FROM kinds WHERE tenant = 1)",
        "code::int NOT IN (SELECT n FROM kinds WHERE tenant = q.tenant)",
        "(SELECT n FROM twice WHERE n = price) > 500",
        "(flag OR EXISTS (SELECT FROM kinds WHERE n = code::int AND tenant = 2))",
        "EXISTS (SELECT FROM twice WHERE n = code::int)",
    ]:
        assert_same_as_without_index(
            conn,
            f"""SELECT q.id, n.id FROM queries q, LATERAL (
                SELECT id FROM items WHERE price > q.id + 100 AND {guarded}
                ORDER BY v <-> q.v LIMIT 5) n""",
        )


def test_a_bound_on_the_distance_guards_too(conn, rng):
    make_items(conn, rng, queries=1)
    conn.execute(
        """ALTER TABLE items ADD code text DEFAULT 'none'; INSERT INTO queries TABLE queries;
           UPDATE items SET code = '7' WHERE id IN (
               SELECT i.id FROM items i, queries q ORDER BY i.v <-> q.v, i.id LIMIT 60);
           ANALYZE"""
    )
    [[v, near]] = without_index(
        conn, "SELECT q.v::text, i.v <-> q.v FROM items i, queries q ORDER BY 2 LIMIT 1 OFFSET 20"
    )
    conn.execute(
        """CREATE FUNCTION number(text) RETURNS int STABLE LANGUAGE plpgsql
           AS 'BEGIN RETURN $1::int; END'"""
    )
    be_thorough(conn)
    rows = "SELECT id FROM items WHERE v <-> {0} < {1} AND number(code) > 1 ORDER BY v <-> {0}"
    assert_same_as_without_index(conn, rows.format(f"'{v}'", near) + " LIMIT 5")
    for rest in "LIMIT 5", "":
        inner = f"{rows.format('q.v', near)} {rest}"
        assert_same_as_without_index(conn, f"SELECT n.id FROM queries q, LATERAL ({inner}) n")


def test_a_bound_on_the_distance_comes_before_a_dear_subquery(conn, rng):
    make_items(conn, rng, queries=2)
    conn.execute("CREATE TABLE kinds AS SELECT generate_series(0, 499) n; ANALYZE")
    [[near]] = without_index(
        conn, "SELECT i.v <-> q.v FROM items i, queries q ORDER BY 1 LIMIT 1 OFFSET 20"
    )
    be_thorough(conn)
    rows = f"""SELECT id FROM items WHERE v <-> q.v < {near}
               AND price > (SELECT count(*) FROM kinds WHERE n > price + q.id) - 1000"""
    for rest in "ORDER BY v <-> q.v LIMIT 5", "":
        query = f"SELECT n.id FROM queries q, LATERAL ({rows} {rest}) n ORDER BY 1"
        assert_same_as_without_index(conn, query)
        plan = explain(conn, query)
        assert sum(n["Actual Loops"] for n in plan if n.get("Relation Name") == "kinds") < 100
    rows = f"""SELECT id FROM items WHERE v <-> q.v < {near} AND (id < 0 OR price IN (
                   SELECT n FROM kinds WHERE n % 6 = (SELECT min(n) FROM kinds WHERE n > q.id)))"""
    plan = explain(conn, f"SELECT n.id FROM queries q, LATERAL ({rows}) n")
    assert sum(n["Actual Loops"] for n in plan if n.get("Relation Name") == "kinds") < 200


def test_a_distance_may_be_written_as_its_function(conn, pgvector, rng):
    make_items(conn, rng, queries=6)
    conn.execute(
        """DROP INDEX items_v; ALTER TABLE items ALTER v TYPE vector;
           ALTER TABLE queries ALTER v TYPE vector;
           CREATE INDEX ON items USING batchivf (v vector_l2_ops);
           CREATE INDEX ON items USING batchivf (v vector_cosine_ops)"""
    )
    be_thorough(conn)
    one = "(SELECT v FROM queries WHERE id = 1)"
    for query in [
        f"SELECT id FROM items ORDER BY l2_distance(v, {one}) LIMIT 5",
        f"SELECT id, 1 - cosine_distance({one}, v) s FROM items ORDER BY s DESC LIMIT 5",
        "SELECT ARRAY(SELECT id FROM items ORDER BY l2_distance(v, q.v) LIMIT 5) FROM queries q",
        "SELECT count(*) FROM queries q JOIN items i ON cosine_distance(i.v, q.v) < 0.1",
    ]:
        assert_same_as_without_index(conn, query)
