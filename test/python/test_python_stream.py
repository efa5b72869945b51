"""batchivf.open_search: order, bounds, snapshots and lost connections."""

import itertools
import threading

import batchivf
import numpy as np
import psycopg
import pytest

from tools.cluster import wait_until
from tools.examples import nearest
from tools.vectors import clustered, copy_rows

ROWS = 200
BACKENDS = """SELECT pid FROM pg_stat_activity
              WHERE application_name = 'batchivf' AND datname = current_database()
              ORDER BY backend_start"""


def load(conn, rng):
    """Returns queries and their answer."""
    vectors = clustered(rng, ROWS + 300, 6)
    conn.execute("CREATE TABLE items (id int PRIMARY KEY, embedding real[])")
    copy_rows(conn, "items", id=range(ROWS), embedding=vectors[:ROWS])
    conn.execute("CREATE INDEX ON items USING batchivf (embedding array_l2_ops)")
    return vectors[ROWS:], nearest(np.arange(ROWS), vectors[:ROWS], vectors[ROWS:], 3)


def open_search(dsn, **more):
    options = {"k": 3, "exact": True, "batch_size": 16, **more}
    return batchivf.open_search(dsn, "items", "embedding", **options)


def pairs(results):
    return [pair for found in results for pair in zip(found.query_index, found["id"], strict=True)]


def backends(conn):
    """The holder of the snapshot comes first."""
    return [pid for (pid,) in conn.execute(BACKENDS)]


def terminate(conn, pids):
    conn.execute("SELECT pg_terminate_backend(pid, 10000) FROM unnest(%s::int[]) pid", [pids])


def test_any_cut_gives_the_same_rows_in_order(conn, rng):
    queries, expected = load(conn, rng)

    def reused_buffer():
        buffer = np.empty((5, 6), "f4")
        for part in np.split(queries, 60):
            buffer[:] = part
            yield buffer

    with open_search(conn.info.dsn, connections=3) as session:
        uneven = np.split(queries, np.sort(rng.integers(300, size=12)))
        for stream in [queries, iter(queries), uneven, reused_buffer()]:
            results = list(session.map_batches(stream))
            assert pairs(results) == expected
            assert [n for found in results for n in found.queries] == list(range(1, 301))
            assert {len(found.queries) for found in results[:-1]} == {16}
        assert list(session.map_batches([])) == []
        gaps = pairs(session.map_batches([[None] * 20, queries[20], None]))
        assert gaps == expected[60:63]


def test_work_in_flight_is_bounded(conn, rng):
    queries, _ = load(conn, rng)
    taken = itertools.count()
    endless = (queries[:16] for _ in taken)
    with open_search(conn.info.dsn, connections=2) as session:
        assert len(list(itertools.islice(session.map_batches(endless), 20))) == 20
        assert len(backends(conn)) == 3
    assert next(taken) <= 20 + 2 * 2
    wait_until(lambda: not backends(conn), "the connections to close")
    with pytest.raises(ValueError, match="closed"):
        next(session.map_batches(queries))


def test_snapshots(conn, connect, rng):
    queries, expected = load(conn, rng)
    exporter = connect()
    exporter.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    [exported] = exporter.execute("SELECT pg_export_snapshot()").fetchone()
    with open_search(conn.info.dsn, connections=2) as session:
        conn.execute("DELETE FROM items")
        copy_rows(conn, "items", id=range(1000, 1300), embedding=queries)
        conn.execute("VACUUM items")
        assert pairs(session.map_batches(queries)) == expected
        for snapshot in (session.snapshot, exported):
            with open_search(conn.info.dsn, snapshot=snapshot) as other:
                assert pairs(other.map_batches(queries)) == expected
    with open_search(conn.info.dsn, k=1) as later:
        assert pairs(later.map_batches(queries)) == [(n + 1, n + 1000) for n in range(300)]


def test_lost_connections_rejoin_the_snapshot(conn, rng):
    queries, expected = load(conn, rng)
    with open_search(conn.info.dsn, connections=2) as session:
        conn.execute("DELETE FROM items")
        results = []
        for found in session.map_batches(queries):
            results.append(found)
            if len(results) % 8 == 1:
                terminate(conn, backends(conn)[1:])
    assert pairs(results) == expected


@pytest.mark.parametrize(
    ("retries", "first", "message"), [(3, 0, "snapshot .* is gone"), (0, 1, "lost the connection")]
)
def test_loss_that_cannot_be_mended(conn, rng, retries, first, message):
    queries, expected = load(conn, rng)
    with open_search(conn.info.dsn, retries=retries) as session:
        stream = session.map_batches(queries)
        results = [next(stream)]
        terminate(conn, backends(conn)[first:])
        with pytest.raises(batchivf.ConnectionLost, match=message):
            results.extend(stream)
    assert pairs(results) == expected[: 3 * 16 * len(results)]


def test_bad_query_is_named_and_the_session_goes_on(conn, rng):
    queries, expected = load(conn, rng)
    bad = queries.copy()
    bad[99, 0] = np.inf
    with open_search(conn.info.dsn) as session:
        conn.execute("DELETE FROM items")
        with pytest.raises(psycopg.DataError, match="whole stream, its query_index is 100"):
            list(session.map_batches(bad))
        with pytest.raises(ValueError, match="query 21 has shape"):
            list(session.map_batches([queries[:20], queries[0, :5]]))
        assert pairs(session.map_batches(queries)) == expected


def test_closing_cancels_a_running_search(conn, connect, rng):
    queries, _ = load(conn, rng)
    conn.execute("SELECT pg_advisory_lock(1)")
    blocked = "(SELECT pg_advisory_xact_lock_shared(1)::text) = ''"
    waiting = "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"

    def interrupted():
        yield queries[:16]
        wait_until(lambda: conn.execute(waiting).fetchall(), "the search to block")
        raise KeyError

    with pytest.raises(KeyError), open_search(conn.info.dsn, filter=blocked) as session:
        list(session.map_batches(interrupted()))
    assert conn.execute(waiting).fetchall() == []
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("batchivf")]


def test_role_that_may_only_read(cluster, database, conn, rng):
    queries, expected = load(conn, rng)
    role = f"{database}_reader"
    conn.execute(f"""
        CREATE ROLE {role} LOGIN; GRANT SELECT ON items TO {role};
        REVOKE EXECUTE ON FUNCTION batchivf_prewarm FROM PUBLIC""")
    with open_search(cluster.dsn(database, role)) as session:
        assert pairs(session.map_batches(queries)) == expected


def test_replicas_share_the_work(make_cluster, make_standby, rng):
    primary = make_cluster({"log_statement": "all"})
    with primary.connect() as conn:
        queries, expected = load(conn, rng)
    standby = make_standby(primary, {"hot_standby_feedback": "on"})
    standby.wait_for_replay(primary)
    with open_search([primary.dsn(), standby.dsn()]) as session:
        primary.execute("DELETE FROM items")
        standby.wait_for_replay(primary)
        assert pairs(session.map_batches(queries)) == expected
        assert len(session.snapshots) == 2
    for server in (primary, standby):
        assert "batchivf_search" in server.log()
        assert "batchivf_prewarm" in server.log()


def test_a_dsn_with_several_hosts_stays_on_the_snapshots_host(make_cluster, make_standby, rng):
    primary = make_cluster()
    with primary.connect() as conn:
        queries, expected = load(conn, rng)
    standby = make_standby(primary)
    standby.wait_for_replay(primary)
    either = psycopg.conninfo.make_conninfo(
        primary.dsn(), host=f"{primary.host},{standby.host}", port=f"{primary.port},{standby.port}"
    )
    primary.stop()
    with open_search(either) as session, standby.connect() as conn:
        primary.start()
        terminate(conn, backends(conn)[1:])
        assert pairs(session.map_batches(queries)) == expected
