"""Conditions and orders that a scan takes over from the plan, against the plan without it."""

import pytest
from support.plans import scans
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
