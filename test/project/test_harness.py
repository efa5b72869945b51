"""The harness that the other tests trust: binary transfer, crashes and standbys."""

import numpy as np

from tools.vectors import clustered, copy_rows


def test_arrays_arrive_unchanged(conn, rng):
    vectors = clustered(rng, 5, 3)
    ids = np.arange(5)
    conn.execute("CREATE TABLE t (id int, even bool, v real[])")
    copy_rows(conn, "t", id=ids, even=ids % 2 == 0, v=vectors)

    rows = conn.execute("SELECT * FROM t ORDER BY id", binary=True).fetchall()
    assert rows == [(i, i % 2 == 0, vectors[i].tolist()) for i in range(5)]
    echoed = conn.execute("SELECT %s, %s", [vectors, ids], binary=True).fetchone()
    assert echoed == (vectors.tolist(), ids.tolist())


def test_kill_forces_recovery_and_a_standby_follows(make_cluster, make_standby):
    primary = make_cluster()
    standby = make_standby(primary, {"wal_retrieve_retry_interval": "50ms"})
    primary.execute("CREATE TABLE t AS SELECT 1 AS n")
    primary.kill()
    primary.start()
    assert "automatic recovery in progress" in primary.log()

    primary.execute("INSERT INTO t VALUES (2)")
    standby.wait_for_replay(primary)
    assert standby.execute("SELECT sum(n), pg_is_in_recovery() FROM t") == [(3, True)]
