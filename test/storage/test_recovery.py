"""Nothing is lost or repeated: concurrent maintenance, crashes, and standbys."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import psycopg
import pytest
from support.indexes import check, create_index, info
from support.searches import EVERYTHING, THOROUGH, index_work, search_ids
from support.servers import repeating
from support.sql import scalar
from support.tables import create_table, load
from support.truth import assert_exact, plain_ids

from tools.cluster import wait_until
from tools.vectors import clustered

DIMENSIONS = 40
ROWS = 1_500

OPTIMIZE = "SELECT batchivf_optimize('items_idx')"
RETRAIN = "SELECT batchivf_optimize('items_idx', retrain => true)"
VACUUM = "VACUUM (INDEX_CLEANUP on) items"
SLEEP_AFTER_EACH_WRITE = """SET vacuum_cost_delay = 2; SET vacuum_cost_limit = 1;
                            SET vacuum_cost_page_hit = 0; SET vacuum_cost_page_miss = 0"""
REPACKING = """SELECT count(*) FROM pg_stat_progress_vacuum JOIN pg_stat_activity USING (pid)
               WHERE phase = 'cleaning up indexes' AND wait_event = 'VacuumDelay' """

# Both sides are read under one snapshot.
COMPARISON = f"""
    SELECT ARRAY(SELECT distance FROM batchivf_search(NULL::items, 'v', %(q)s, 400, {THOROUGH},
                                                      filter => '{{0}}')),
           ARRAY(SELECT (v <-> %(q)s) + 0 FROM items WHERE v IS NOT NULL AND {{0}}
                 ORDER BY 1 LIMIT 400)"""

# A large key and several small ones, in the index's buckets as well as in its lists.
KEY = "least(mod(id, 40), 6)"
KEYED = {"key": f"({KEY}), v array_l2_ops) INCLUDE (id"}
LAYOUTS = pytest.mark.parametrize(
    "options",
    [{"store_vectors": "on"}, {"store_vectors": "off"}, KEYED],
    ids=["on", "off", "keyed"],
)


class Workload:
    """Writers that keep the table near ROWS rows, and remember what the server acknowledged."""

    def __init__(self, conn, rng, **options):
        self.vectors = clustered(rng, 4_096, DIMENSIONS)
        self.ids = itertools.count(ROWS, 4)
        self.committed = set(range(ROWS))
        self.deleted_below = 0
        self.chores = itertools.cycle([VACUUM, OPTIMIZE, VACUUM, RETRAIN])
        self.filters = ["true"]
        if "key" in options:
            self.filters += [f"{KEY} = 6", f"{KEY} IN (0, 3) AND id > 99"]
        create_table(conn, self.vectors[:ROWS])
        create_index(conn, **options)

    def insert(self, conn, pause=0):
        time.sleep(pause)
        first = next(self.ids)
        start = first % len(self.vectors)
        load(conn, self.vectors[start : start + 4], first)
        self.committed.update(range(first, first + 4))

    def maintain(self, conn):
        self.deleted_below = max(self.committed.copy()) - ROWS
        conn.execute("DELETE FROM items WHERE id < %s", [self.deleted_below])
        conn.execute(next(self.chores))

    def read(self, conn):
        query = self.vectors[len(self.committed) % len(self.vectors)]
        for where in self.filters:
            found, expected = conn.execute(COMPARISON.format(where), {"q": query}).fetchone()
            assert found == expected

    def writers(self, cluster, inserters, slow_vacuum=False):
        maintainer = cluster.connect()
        if slow_vacuum:
            # It must start level with the inserts and keep up, or it never reaches the index.
            maintainer.execute(VACUUM)
            maintainer.execute(SLEEP_AFTER_EACH_WRITE)
        pause = 0.02 if slow_vacuum else 0
        inserts = [partial(self.insert, cluster.connect(), pause) for _ in range(inserters)]
        return [partial(self.maintain, maintainer), *inserts]

    def verify(self, conn):
        table = sorted(row[0] for row in conn.execute("SELECT id FROM items"))
        assert {i for i in self.committed if i >= self.deleted_below} <= set(table)
        assert sorted(search_ids(conn, self.vectors[:1], k=10**6, **EVERYTHING)[0]) == table
        assert index_work(conn, self.vectors[:1], **EVERYTHING)["Rows Scored"] >= len(table)
        if len(self.filters) > 1:
            every_key = {"filter": f"{KEY} IN (0, 1, 2, 3, 4, 5, 6)", "recall": 1}
            assert sorted(search_ids(conn, self.vectors[:1], k=10**6, **every_key)[0]) == table
        return check(conn)


@pytest.mark.stress
@LAYOUTS
def test_kills_lose_nothing(make_cluster, rng, scale, options):
    """Eight connections insert into four lists while a ninth vacuums, repacks and retrains.

    So few buffers make the server write pages in an order of its own.  Most of the time goes to
    calibrating, so some kills are aimed between the writes of a slowed VACUUM.
    """
    cluster = make_cluster({"shared_buffers": "1MB", "checkpoint_timeout": "30s"})
    with cluster.connect() as conn:
        workload = Workload(conn, rng, lists=4, **options)
    orphans = 0

    def aims():
        """Even an aimed kill may fall between two steps, so go on until one has not."""
        yield from [False, True, False, True, False] * scale
        yield from itertools.takewhile(lambda _: orphans == 0, [True] * 10)

    for aimed in aims():
        repacking = partial(scalar, cluster.connect(), REPACKING)
        writers = workload.writers(cluster, 8, slow_vacuum=aimed)
        with repeating(*writers, ends_with=psycopg.OperationalError) as done:
            steps = 0 if aimed else rng.integers(3)
            wait_until(lambda: done[0] >= steps and sum(done) > 20, "some work")  # noqa: B023
            if aimed:
                wait_until(repacking, "VACUUM to write to the index")
            time.sleep(rng.uniform(0, 0.05 if aimed else 0.3))
            cluster.kill()
        with cluster.start().connect() as conn:
            orphans += workload.verify(conn)[2]
    assert orphans > 0, "no kill interrupted anything"

    with cluster.connect() as conn:
        conn.execute(VACUUM)
        conn.execute(OPTIMIZE)
        total, free, orphaned = workload.verify(conn)
        assert orphaned == 0
        buckets = scalar(conn, "SELECT (batchivf_stats('items_idx') -> 'key_buckets')::int")
        conn.execute("REINDEX INDEX items_idx")
        # The last page of each list and bucket may differ.
        assert total - free <= check(conn)[0] + 4 + buckets


@pytest.mark.stress
@LAYOUTS
def test_readers_are_right_while_pages_are_reused(make_cluster, make_standby, rng, scale, options):
    primary = make_cluster({"wal_consistency_checking": "generic"})
    standby = make_standby(
        primary, {"hot_standby_feedback": "off", "max_standby_streaming_delay": "200ms"}
    )
    conn = primary.connect()
    workload = Workload(conn, rng, lists=12, **options)
    standby.wait_for_replay(primary)
    answered = []

    def on_standby(action):
        """A recovery conflict may end the statement or the connection: that is no wrong answer."""
        errors = psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected
        with suppress(*errors), standby.connect() as reader:
            action(reader)
            answered.append(action)

    readers = [
        partial(workload.read, conn),
        partial(on_standby, workload.read),
        partial(on_standby, lambda reader: reader.execute("SELECT batchivf_check('items_idx')")),
    ]
    with repeating(*workload.writers(primary, 1), *readers) as done:
        wait_until(lambda: min(*done, len(answered)) >= 12 * scale, "work", timeout=200 * scale)

    workload.verify(conn)
    standby.wait_for_replay(primary)
    standby.execute("SELECT pg_promote()")
    with standby.connect() as promoted:
        promoted.execute(RETRAIN)
        assert workload.verify(promoted)[2] == 0
    assert "inconsistent page" not in standby.log()


def wait_for_advisory_lock(conn, task):
    query = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    wait_until(lambda: task.done() or scalar(conn, query), "the other session to pause")
    assert not task.done(), task.result()


@pytest.mark.parametrize(
    ("ending", "keys"),
    [("finish", ""), ("cancel", ""), ("crash", ""), ("finish", KEY), ("crash", KEY)],
)
def test_an_index_in_the_middle_of_retraining(make_cluster, rng, ending, keys):
    """The index's expression pauses the retraining once the new generation takes the inserts."""
    cluster = make_cluster()
    conn, trainer = cluster.connect(), cluster.connect()
    vectors = clustered(rng, 2_600, 8)
    create_table(conn, vectors[:2_000])
    conn.execute("""
        CREATE FUNCTION pausing(id bigint, v real[]) RETURNS real[] IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            IF id = 1000 AND current_setting('test.pause', true) = 'on' THEN
                PERFORM pg_advisory_xact_lock(1) FROM public.batchivf_info('public.items_idx')
                WHERE advice LIKE 'retraining is under way%';
            END IF;
            ASSERT current_setting('test.fail', true) IS DISTINCT FROM 'on';
            RETURN v;
        END $$;
        CREATE VIEW shown AS SELECT id, pausing(id, v) AS v FROM items""")
    create_index(
        conn, key=f"{keys and f'({keys}), '}pausing(id, v) array_l2_ops", store_vectors="off"
    )
    queries = vectors[[0, 1, 2_001, 2_301]]

    def verify():
        index_work(conn, queries, table="shown", **EVERYTHING)
        assert search_ids(conn, queries, k=50, table="shown", **EVERYTHING) == plain_ids(
            conn, queries, k=50
        )
        for where in (f"{KEY} = 6", f"{KEY} = 1"):
            found = search_ids(conn, queries, table="shown", filter=where, **EVERYTHING)
            assert found == plain_ids(conn, queries, where=where)

    conn.execute("SELECT pg_advisory_lock(1)")
    trainer.execute("SET test.pause = on")
    with ThreadPoolExecutor() as pool:
        retraining = pool.submit(trainer.execute, RETRAIN)
        wait_for_advisory_lock(conn, retraining)
        load(conn, vectors[2_000:2_300], 2_000)
        conn.execute("DELETE FROM items WHERE id % 7 = 0")
        verify()
        if ending == "finish":
            conn.execute("SELECT pg_advisory_unlock(1)")
        elif ending == "cancel":
            trainer.cancel()
        else:
            cluster.kill()
            conn = cluster.start().connect()
        assert (retraining.exception() is None) == (ending == "finish")

    # VACUUM must reach both generations, even if it cannot finish the retraining.
    conn.execute("SET test.fail = on")
    conn.execute(VACUUM)
    conn.execute("RESET test.fail")
    load(conn, vectors[2_300:], 2_300)
    assert info(conn).rows == scalar(conn, "SELECT count(*) FROM items")
    assert ("interrupted" in (info(conn).advice or "")) == (ending != "finish")
    check(conn)
    verify()

    conn.execute(OPTIMIZE)
    assert check(conn)[2] == 0
    assert (info(conn).unpacked_rows, info(conn).advice) == (0, None)
    verify()


@pytest.mark.parametrize("options", [{}, KEYED], ids=["plain", "keyed"])
@pytest.mark.parametrize("chore", [OPTIMIZE, RETRAIN])
def test_a_paused_search_survives_the_reuse_of_its_pages(connect, rng, chore, options):
    conn, reader = connect(), connect()
    vectors = clustered(rng, 6_000, 16)
    create_table(conn, vectors[:3_000])
    create_index(conn, **options)
    load(conn, vectors[3_000:4_000], 3_000)
    conn.execute("""CREATE FUNCTION pause() RETURNS bool VOLATILE LANGUAGE plpgsql
                    AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN true; END'""")
    expected = plain_ids(conn, vectors[:4], k=30, where=f"{KEY} = 6 AND mod(id, 97) = 0")
    condition = f"{KEY} = 6 AND CASE WHEN id >= 0 AND pause() THEN mod(id, 97) = 0 END"
    arguments = {"k": 30, "filter": condition, "filter_strategy": "recheck", **EVERYTHING}

    conn.execute("SELECT pg_advisory_lock(1)")
    with ThreadPoolExecutor() as pool:
        found = pool.submit(search_ids, reader, vectors[:4], **arguments)
        wait_for_advisory_lock(conn, found)
        for first in (4_000, 5_000):
            load(conn, vectors[first : first + 1_000], first)
            conn.execute(chore)
        conn.execute("SELECT pg_advisory_unlock(1)")
        assert found.result() == expected


def test_a_standby_snapshot_keeps_rows_that_are_dead_on_the_primary(
    make_cluster, make_standby, rng
):
    """Retraining from the table cannot read them, and no pruning has raised a conflict."""
    primary = make_cluster()
    standby = make_standby(primary)
    conn = primary.connect()
    vectors = clustered(rng, 1_000, 8)
    create_table(conn)
    conn.execute(
        "ALTER TABLE items ADD padding char(900) DEFAULT '', ALTER padding SET STORAGE PLAIN"
    )
    load(conn, vectors)
    create_index(conn, store_vectors="off")
    standby.wait_for_replay(primary)

    # The table's last page is too empty to be pruned on the way.
    conn.execute("INSERT INTO items VALUES (1000, %s), (1001, %s)", list(vectors[:2] + 9))
    standby.wait_for_replay(primary)
    with standby.connect() as reader, reader.transaction():
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        assert search_ids(reader, vectors[1:2] + 9, k=1, **EVERYTHING) == [[1001]]
        conn.execute("DELETE FROM items WHERE id = 1001")
        conn.execute(RETRAIN)
        assert info(conn).rows == 1_002
        standby.wait_for_replay(primary)
        assert search_ids(reader, vectors[1:2] + 9, k=1, **EVERYTHING) == [[1001]]


def test_a_crash_empties_an_unlogged_index(make_cluster, rng):
    cluster = make_cluster()
    vectors = clustered(rng, 1_000, 8)
    with cluster.connect() as conn:
        create_table(conn, vectors)
        conn.execute("ALTER TABLE items SET UNLOGGED")
        create_index(conn, lists=7)
        conn.execute("CREATE TABLE flushed ()")
    cluster.kill()
    with cluster.start().connect() as conn:
        assert (info(conn).rows, info(conn).trained) == (0, False)
        load(conn, np.tile(vectors, 2))
        conn.execute(VACUUM)
        assert (info(conn).dimensions, info(conn).lists) == (16, 7)
        check(conn)
        assert_exact(conn, np.tile(vectors[:2], 2))


def test_concurrent_builds_miss_no_insert(make_cluster, rng):
    cluster = make_cluster()
    conn = cluster.connect()
    workload = Workload(conn, rng, lists=4)
    conn.execute("DROP INDEX items_idx")
    with repeating(*workload.writers(cluster, 2)[1:]):
        conn.execute("CREATE INDEX CONCURRENTLY items_idx ON items USING batchivf (v array_l2_ops)")
        check(conn)
        conn.execute("REINDEX INDEX CONCURRENTLY items_idx")
    workload.verify(conn)
