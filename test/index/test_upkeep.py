"""Upkeep in proportion to the change: what VACUUM writes, the room it takes, and what it says."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.indexes import check, create_index, index_bytes, index_wal, info, stats
from support.searches import search, search_ids
from support.sql import debug_messages, scalar
from support.tables import create_table, load
from support.truth import assert_exact, default_recall

from tools.cluster import wait_until
from tools.vectors import clustered

VACUUM = "VACUUM (VERBOSE, INDEX_CLEANUP on) items"
KEYED = "(mod(id, 3)), v array_l2_ops) INCLUDE (id"


def create_plain_table(conn, vectors, storage="PLAIN"):
    create_table(conn)
    conn.execute(f"ALTER TABLE items ALTER v SET STORAGE {storage}")
    load(conn, vectors)


def test_vacuum_leaves_vectors_where_they_are(conn, rng):
    queries, vectors = np.split(clustered(rng, 6_440, 256), [20])
    create_plain_table(conn, vectors[:6_000])
    create_index(conn, lists=20)
    load(conn, vectors[6_000:], 6_000)
    before = search(conn, queries)

    said, wal = index_wal(conn, VACUUM)
    assert "repacked" in said
    assert 0 < wal <= 3 * vectors[6_000:].nbytes
    assert stats(conn)["scattered_lists"] >= 10
    assert search(conn, queries) == before
    total, free, orphaned = check(conn)
    assert (stats(conn)["pages_in_use"], orphaned) == (total - free, 0)
    assert index_wal(conn, VACUUM) == ("", 0)

    conn.execute("SELECT batchivf_optimize('items_idx')")
    assert (stats(conn)["scattered_lists"], stats(conn)["pages_unfilled"]) == (0, 0)
    assert search(conn, queries) == before


@pytest.mark.parametrize(("dimensions", "key"), [(64, None), (64, KEYED), (2_100, None)])
def test_holes_between_vectors_are_bounded(conn, rng, dimensions, key):
    """Rows die at random, so no page of vectors empties by itself.  The longest span three."""
    rows = 2_000 if dimensions < 100 else 520
    vectors = clustered(rng, 3 * rows, dimensions)
    create_plain_table(conn, vectors[:rows], "EXTERNAL")
    create_index(conn, key=key, lists=4)
    fresh, said = index_bytes(conn), ""
    for first in range(rows, 3 * rows, rows // 4):
        doomed = "SELECT id FROM items ORDER BY hashint8(id + %s) LIMIT %s"
        conn.execute(f"DELETE FROM items WHERE id IN ({doomed})", [first, rows // 4])
        load(conn, vectors[first : first + rows // 4], first)
        said += debug_messages(conn, VACUUM)
        assert check(conn)[2] == 0
        assert stats(conn)["pages_unfilled"] * 8192 <= 0.41 * vectors[:rows].nbytes
    assert "compacted" in said or dimensions > 100
    assert index_bytes(conn) <= 2.4 * fresh
    assert_exact(conn, vectors[-2:])
    assert search_ids(conn, vectors[-3:], k=1, filter="mod(id, 3) = 2")[2] == [3 * rows - 1]


def test_vacuum_retrains_from_toasted_rows_as_their_owner(conn, rng):
    """A parallel VACUUM has given up the owner's identity by the time it looks after the index."""
    queries, vectors = np.split(clustered(rng, 1_450, 600), [50])
    create_plain_table(conn, vectors[:600], "EXTERNAL")
    conn.execute("""
        CREATE FUNCTION owned(v real[]) RETURNS real[] IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            ASSERT current_setting('test.strict', true) IS DISTINCT FROM 'on'
                OR current_user = 'pg_monitor';
            RETURN v;
        END $$;
        ALTER TABLE items OWNER TO pg_monitor;
        CREATE INDEX owned_idx ON items USING batchivf (owned(v) array_l2_ops)
            WITH (store_vectors = off)""")
    create_index(conn, store_vectors="off")
    load(conn, vectors[600:], 600)
    conn.execute("SET min_parallel_index_scan_size = 0; SET test.strict = on")
    messages = debug_messages(conn, "VACUUM (PARALLEL 1) items")
    assert messages.count("trained on 1400 entries") == 2
    assert info(conn).advice is None
    check(conn)
    assert default_recall(conn, queries, vectors) >= 0.93


@pytest.mark.parametrize("command", [VACUUM, "SELECT batchivf_optimize('items_idx')"])
def test_upkeep_shows_its_progress(connect, rng, command):
    """The index's expression pauses at one row, until the view has been read."""
    conn, worker = connect(), connect()
    vectors = clustered(rng, 2_000, 8)
    create_table(conn, vectors[:600])
    conn.execute("""
        CREATE FUNCTION pausing(id bigint, v real[]) RETURNS real[] IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM pg_stat_clear_snapshot();
            PERFORM pg_advisory_xact_lock_shared(1) FROM public.batchivf_progress
            WHERE id = 1500 AND phase = 'encoding and calibrating';
            RETURN v;
        END $$""")
    create_index(conn, key="pausing(id, v) array_l2_ops", store_vectors="off")
    load(conn, vectors[600:], 600)
    view = """SELECT pid, relid::regclass::text, index_relid::regclass::text, total, done
              FROM batchivf_progress WHERE phase = 'encoding and calibrating' AND done > 0"""

    conn.execute("SELECT pg_advisory_lock(1)")
    with ThreadPoolExecutor() as pool:
        upkeep = pool.submit(worker.execute, command)
        try:
            [seen] = wait_until(lambda: conn.execute(view).fetchall(), "progress", 20)
        finally:
            conn.execute("SELECT pg_advisory_unlock(1)")
        upkeep.result()
    assert seen[:4] == (worker.info.backend_pid, "items", "items_idx", 2_000)
    assert seen[4] <= 1_500
    assert scalar(conn, "SELECT count(*) FROM batchivf_progress WHERE pid = %s", [seen[0]]) == 0
