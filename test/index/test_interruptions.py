"""Work that is cut short: upkeep that fails, cancels, and rows that die while they are read."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest
from support.indexes import check, create_index, index_bytes, info
from support.searches import search_ids
from support.sql import debug_messages, scalar
from support.tables import create_table, load
from support.truth import assert_exact, plain_ids

from tools.cluster import EAGER_AUTOVACUUM, wait_until
from tools.vectors import clustered

FAILED = 'could not finish maintenance of index "items_idx"'
FROZEN = "SELECT relfrozenxid::text::bigint FROM pg_class WHERE relname = 'items'"
MAINTAINERS = """FROM pg_locks WHERE locktype = 'tuple' AND tuple = 1 AND granted
                 AND relation = 'items_idx'::regclass"""


def create_untrained(conn, vectors):
    create_table(conn)
    create_index(conn)
    load(conn, vectors)
    conn.execute("SELECT pg_stat_force_next_flush()")


def allow_workers(conn, workers):
    conn.execute("SET min_parallel_index_scan_size = 0")
    conn.execute(f"SET max_parallel_maintenance_workers = {workers}")


@pytest.mark.parametrize("workers", [0, 1])
def test_vacuum_does_its_job_when_upkeep_fails(conn, rng, workers):
    vectors = clustered(rng, 8_000, 64)
    create_untrained(conn, vectors)
    conn.execute("CREATE INDEX small_idx ON items USING batchivf (v array_l2_ops) WHERE id < 0")
    conn.execute("INSERT INTO items SELECT -1 - id, v FROM items WHERE id < 600")
    conn.execute("SET temp_file_limit = '1MB'")
    allow_workers(conn, workers)

    for remainder in (1, 2):
        conn.execute(f"DELETE FROM items WHERE id % 10 = {remainder}")
        before = scalar(conn, FROZEN)
        messages = debug_messages(conn, "VACUUM (FREEZE, ANALYZE, VERBOSE) items")
        assert f"{FAILED}: temporary file size exceeds" in messages
        assert ("launched 1 parallel vacuum worker" in messages) == bool(workers)
        assert "not closed" not in messages and "leak" not in messages
        assert scalar(conn, FROZEN) > before
        assert info(conn).rows == scalar(conn, "SELECT count(*) FROM items")
        assert scalar(conn, "SELECT count(*) FROM pg_ls_tmpdir()") == 0
        assert scalar(conn, "SELECT count(*) FROM pg_stats WHERE tablename = 'items'") == 2
        assert scalar(conn, "SELECT trained FROM batchivf_info('small_idx')")
        assert_exact(conn, vectors[:2])
    contexts = "SELECT name FROM pg_backend_memory_contexts WHERE name ~ 'batchivf (maint|clean)'"
    assert conn.execute(contexts).fetchall() == []
    with pytest.raises(psycopg.errors.ConfigurationLimitExceeded):
        conn.execute("SELECT batchivf_optimize('items_idx')")

    conn.execute("RESET temp_file_limit")
    conn.execute("DELETE FROM items WHERE id % 10 = 3")
    assert FAILED not in debug_messages(conn, "VACUUM items")
    assert (info(conn).trained, info(conn).advice, check(conn)[2]) == (True, None, 0)
    counts = conn.execute("SELECT relpages, reltuples FROM pg_class WHERE relname = 'items_idx'")
    assert counts.fetchone() == (index_bytes(conn) // 8192, info(conn).rows)


@pytest.mark.parametrize("workers", [0, 1])
def test_vacuum_can_be_cancelled_during_upkeep(connect, rng, workers):
    """The table is frozen, so that the only slow part is the index."""
    conn, watcher = connect(), connect()
    create_untrained(conn, clustered(rng, 4_000, 64))
    conn.execute("VACUUM (FREEZE, INDEX_CLEANUP off) items")
    allow_workers(conn, workers)
    conn.execute("SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 10")
    with ThreadPoolExecutor() as pool:
        vacuum = pool.submit(conn.execute, "VACUUM items")
        wait_until(lambda: scalar(watcher, f"SELECT count(*) {MAINTAINERS}"), "the upkeep")
        conn.cancel()
        with pytest.raises(psycopg.errors.QueryCanceled):
            vacuum.result()
    conn.execute("RESET vacuum_cost_delay")
    assert not info(conn).trained
    conn.execute("VACUUM items")
    assert info(conn).trained
    check(conn)


@pytest.mark.parametrize("ending", ["error", "cancel", "lock"])
def test_autovacuum_keeps_its_statistics_when_upkeep_ends_early(make_cluster, rng, ending):
    limit = "1MB" if ending == "error" else -1
    cluster = make_cluster(
        {**EAGER_AUTOVACUUM, "deadlock_timeout": "50ms", "temp_file_limit": limit}
    )
    conn, inserter = cluster.connect(), cluster.connect()
    create_untrained(conn, clustered(rng, 6_000, 64))
    conn.execute("CREATE INDEX other_idx ON items USING batchivf (v array_l2_ops) WHERE id < 0")
    conn.execute("INSERT INTO items SELECT -1 - id, v FROM items WHERE id < 600")
    conn.execute("""ALTER TABLE items ALTER v SET STATISTICS 0, ALTER id SET STATISTICS 1,
        SET (autovacuum_enabled = on, autovacuum_vacuum_insert_threshold = -1,
             autovacuum_vacuum_cost_delay = 20, autovacuum_vacuum_cost_limit = 20)""")

    if ending == "error":
        wait_until(lambda: f"WARNING:  {FAILED}: temporary file" in cluster.log(), "the warning")
    else:
        wait_until(lambda: scalar(conn, f"SELECT count(*) {MAINTAINERS}"), "the upkeep")
        if ending == "cancel":
            conn.execute(f"SELECT pg_cancel_backend(pid) {MAINTAINERS}")
        inserter.execute("BEGIN; LOCK items IN SHARE MODE; COMMIT")
        assert f"LOG:  {FAILED}: canceling autovacuum task" in cluster.log()
        assert not scalar(conn, "SELECT trained FROM batchivf_info('other_idx')")
    statistics = "SELECT n_distinct FROM pg_stats WHERE tablename = 'items' AND attname = 'id'"
    assert wait_until(lambda: conn.execute(statistics).fetchall(), "statistics", 30) == [(-1,)]
    check(conn)


def assert_times_out(conn, statement):
    """Left alone, the statement would outlast the test's timeout."""
    conn.execute("SET statement_timeout = '300ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        conn.execute(statement)
    conn.execute("RESET statement_timeout")


@pytest.mark.timeout(60)
def test_maxsim_of_long_multivectors_can_be_cancelled(conn):
    create_table(conn)
    create_index(conn, "maxsim")
    conn.execute("INSERT INTO items VALUES (1, array_fill(1, '{200000, 4}'))")
    call = "SELECT distance FROM items q, batchivf_search(NULL::items, 'v', ARRAY[q.v]"
    for statement in (
        "SELECT v <@#> v FROM items",
        "SELECT n.id FROM items q, LATERAL (SELECT id FROM items ORDER BY v <@#> q.v LIMIT 1) n",
        f"{call})",
        f"{call}, exact => true)",
    ):
        assert_times_out(conn, statement)


@pytest.mark.timeout(30)
def test_maxsim_of_long_pgvector_arrays_can_be_cancelled(conn, pgvector):
    conn.execute("CREATE TABLE items AS SELECT array_fill('[1,2]'::vector, '{200000}') AS v")
    assert_times_out(conn, "SELECT v <@#> v FROM items")


@pytest.mark.parametrize("death", ["snapshot ends", "insert aborts", "update aborts", "none"])
def test_retraining_reads_rows_that_lose_their_toast_data(connect, rng, death):
    """The index's expression pauses at row 300, while TOAST data of later rows is removed."""
    conn, trainer, other = connect(), connect(), connect()
    vectors = clustered(rng, 700, 640)
    create_table(conn)
    conn.execute("""
        ALTER TABLE items ALTER v SET STORAGE EXTERNAL;
        CREATE FUNCTION pause(id bigint) RETURNS bool IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            PERFORM pg_advisory_xact_lock_shared(1) WHERE id = 300;
            RETURN true;
        END $$;
        CREATE VIEW shown AS SELECT id, CASE WHEN pause(id) THEN v END AS v FROM items""")
    load(conn, vectors[:650])
    create_index(conn, key="(CASE WHEN pause(id) THEN v END) array_l2_ops", store_vectors="off")
    toast = scalar(
        conn, "SELECT reltoastrelid::regclass::text FROM pg_class WHERE relname = 'items'"
    )

    other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM items")
    if death == "insert aborts":
        load(other, vectors[650:], 650)
    elif death == "update aborts":
        other.execute("UPDATE items SET v = v[2:] || v[1] WHERE id > 600")
    else:
        conn.execute("DELETE FROM items WHERE id % 10 = 1")
    conn.execute("SELECT pg_advisory_lock(1)")
    with ThreadPoolExecutor() as pool:
        retraining = pool.submit(trainer.execute, "SELECT batchivf_optimize('items_idx', true)")
        waiting = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
        wait_until(lambda: scalar(conn, waiting) or retraining.done(), "the pause")
        if death != "none":
            other.execute("ROLLBACK")
        conn.execute(f"VACUUM {toast}")
        conn.execute("SELECT pg_advisory_unlock(1)")
        retraining.result()

    check(conn)
    queries = vectors[[1, 311, 641, 660]]
    assert search_ids(conn, queries, k=5, table="shown", probes=99, refine=1e6) == plain_ids(
        conn, queries, k=5
    )
    if death == "none":
        found = search_ids(other, vectors[1:650:10], k=1, table="shown", probes=1)
        assert np.ravel(found).tolist() == list(range(1, 650, 10))
