"""FOR UPDATE over a search: which rows are locked, skipped and rechecked."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.plans import scans
from support.searches import be_thorough
from support.sql import column, scalar
from support.tables import make_items

from tools.cluster import wait_until

D = "v <-> '{1,0,1,0,1,0,1,0}'::real[]"


def nearest(limit, lock="", source="items", where="flag"):
    return f"SELECT id, price, {D} AS d FROM {source} WHERE {where} ORDER BY d LIMIT {limit} {lock}"


@pytest.mark.parametrize("partitions", [0, 3])
def test_skip_locked_takes_the_next_rows_and_locks_no_others(conn, connect, rng, partitions):
    make_items(conn, rng, partitions=partitions)
    expected = conn.execute(nearest("NULL")).fetchall()
    take = nearest(10, "FOR UPDATE SKIP LOCKED")
    assert all(scan["Lists Read"] > 0 for scan in scans(conn, take))
    assert len(scans(conn, take)) == (partitions or 1)
    free = "SELECT count(*) FROM (SELECT FROM items FOR UPDATE SKIP LOCKED) s"
    workers = [connect() for _ in range(5)]
    for number, worker in enumerate(workers):
        be_thorough(worker)
        worker.execute("BEGIN")
        query = take
        if number == 4:
            query = f"SELECT * FROM ({nearest('ALL', 'FOR UPDATE SKIP LOCKED')}) s LIMIT 10"
        assert worker.execute(query).fetchall() == expected[10 * number : 10 * number + 10]
        assert scalar(conn, free) == 3000 - 10 * (number + 1)

    # A deeper search finds rows that are nearer than some already locked.
    conn.execute("SET batchivf.probes = 1; SET batchivf.refine = 1")
    found = [row[2] for row in conn.execute(nearest(40, "FOR UPDATE SKIP LOCKED"))]
    assert len(found) == 40
    assert found == sorted(found)


@pytest.mark.parametrize("partitions", [0, 3])
@pytest.mark.parametrize(
    "source", ["items", "items JOIN (SELECT id AS t FROM queries) q ON t = tenant"]
)
def test_a_row_that_changes_while_it_is_awaited_is_rechecked(
    conn, connect, rng, partitions, source
):
    make_items(conn, rng, partitions=partitions)
    before = conn.execute(nearest("NULL")).fetchall()[:8]
    waiter = connect()
    be_thorough(waiter)
    query = nearest(5, "FOR UPDATE OF items", source, f"flag AND {D} < 100")
    assert scans(waiter, query)
    with ThreadPoolExecutor(1) as pool, conn.transaction():
        conn.execute("UPDATE items SET price = -1 WHERE id = %s", [before[0][0]])
        conn.execute("UPDATE items SET flag = false WHERE id = %s", [before[1][0]])
        conn.execute("UPDATE items SET v[1] = 1000 WHERE id = %s", [before[2][0]])
        conn.execute("DELETE FROM items WHERE id = %s", [before[3][0]])
        found = pool.submit(lambda: waiter.execute(query).fetchall())
        wait_until(
            lambda: scalar(conn, "SELECT count(*) FROM pg_locks WHERE NOT granted"), "a wait"
        )
    assert found.result() == [(before[0][0], -1, before[0][2]), *before[4:]]


def test_current_of_is_the_row_last_fetched(conn, rng):
    make_items(conn, rng)
    with conn.transaction():
        conn.execute(f"DECLARE c CURSOR FOR {nearest(5, 'FOR UPDATE')}")
        for _ in range(3):
            fetched = column(conn, "FETCH c")
            assert column(conn, "DELETE FROM items WHERE CURRENT OF c RETURNING id") == fetched
