"""Kills and a standby, while VACUUM splits, merges, repacks and compacts lists beside inserts."""

import itertools
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import psycopg
import pytest
from support.indexes import check, create_index
from support.searches import EVERYTHING, THOROUGH, search_ids
from support.servers import repeating
from support.sql import scalar
from support.tables import create_table, load

from tools.cluster import wait_until
from tools.vectors import clustered

pytestmark = pytest.mark.stress

ROWS = 21_000
STEP = 2_000
PHASES = [
    ["encoding and calibrating"],
    ["writing lists"],
    ["repacking lists", "compacting vectors", "writing and calibrating links"],
    ["reclaiming pages"],
    None,
]
LAYOUTS = pytest.mark.parametrize(
    "options",
    [
        {},
        {"store_vectors": "off"},
        {"key": "(mod(id, 3)), v array_l2_ops) INCLUDE (id"},
        {"graph": "on"},
    ],
    ids=["on", "off", "keyed", "linked"],
)
COMPARISON = f"""
    SELECT ARRAY(SELECT distance FROM batchivf_search(NULL::items, 'v', %(q)s, 400, {THOROUGH},
                                                      filter => '{{0}}')),
           ARRAY(SELECT (v <-> %(q)s) + 0 FROM items WHERE {{0}} ORDER BY 1 LIMIT 400)"""

AT_WORK = "SELECT min(pid) FROM batchivf_progress WHERE phase = ANY (%s) AND done >= sign(total)"
APPROXIMATE = """
    SELECT array_agg((item).id), array_agg(distance), array_agg((item).v <-> %(q)s)
    FROM batchivf_search(NULL::items, 'v', %(q)s, 10)"""


class HotSpots:
    """Each round deletes the last round's crowd of rows, and adds one in another place."""

    def __init__(self, conn, rng, **options):
        self.vectors = clustered(rng, ROWS, 128)
        self.noise = 0.2 * rng.standard_normal((STEP, 128), "float32")
        self.crowds = itertools.count(10**6, STEP)
        self.singles = itertools.count(ROWS)
        self.committed = set(range(ROWS))
        self.said = Counter()
        create_table(conn, self.vectors)
        create_index(conn, lists=60, **options)

    def maintain(self, conn):
        first = next(self.crowds)
        with conn.transaction():
            conn.execute("DELETE FROM items WHERE id >= 1000000")
            load(conn, self.vectors[first // STEP * 7919 % ROWS] + self.noise, first)
        conn.execute("VACUUM (VERBOSE, INDEX_CLEANUP on) items")

    def insert(self, conn):
        number = next(self.singles)
        load(conn, self.vectors[number % ROWS][None] + self.noise[number % STEP], number)
        self.committed.add(number)
        time.sleep(0.01)

    def read(self, conn):
        query = self.vectors[len(self.committed) % ROWS]
        for where in ("true", "mod(id, 3) = 1"):
            found, expected = conn.execute(COMPARISON.format(where), {"q": query}).fetchone()
            assert found == expected
        ids, found, true = conn.execute(APPROXIMATE, {"q": query}).fetchone()
        assert len(set(ids)) == 10
        assert found == true

    def writers(self, cluster):
        maintainer = cluster.connect()
        maintainer.add_notice_handler(lambda n: self.said.update(n.message_primary.split()[2:3]))
        inserters = [partial(self.insert, cluster.connect()) for _ in range(2)]
        return [partial(self.maintain, maintainer), *inserters]

    def verify(self, conn):
        table = scalar(conn, "SELECT array_agg(id ORDER BY id) FROM items")
        assert self.committed <= set(table)
        assert sorted(search_ids(conn, self.vectors[:1], k=10**6, **EVERYTHING)[0]) == table
        return check(conn)


@LAYOUTS
def test_kills_lose_and_double_nothing(make_cluster, rng, scale, options):
    """Most kills are aimed at a phase of upkeep.  SCALE=50 makes a thousand in all."""
    cluster = make_cluster({"shared_buffers": "4MB"})
    with cluster.connect() as conn:
        workload = HotSpots(conn, rng, **options)
    orphans = 0
    for kills, phase in enumerate(PHASES * (scale + 2)):
        if kills >= len(PHASES) * scale and orphans > 0:
            break
        watcher = cluster.connect()
        with repeating(*workload.writers(cluster), ends_with=psycopg.OperationalError) as done:
            while phase and done[0] < 1 and not (pid := scalar(watcher, AT_WORK, [phase])):
                time.sleep(0.001)
            # A phase can be shorter than a kill takes, so its backend is held where it is.
            if phase and pid:
                os.kill(pid, signal.SIGSTOP)
            time.sleep(0.03 if phase else rng.uniform(0, 1))
            cluster.kill()
        with cluster.start().connect() as conn:
            orphans += workload.verify(conn)[2]
    assert orphans > 0, "no kill interrupted anything"

    with repeating(*workload.writers(cluster)) as done:
        wait_until(lambda: done[0] >= 2, "two rounds")
    assert workload.said["split"] > 0
    assert workload.verify(cluster.connect())[2] == 0


@LAYOUTS
def test_readers_are_right_throughout(make_cluster, make_standby, rng, scale, options):
    primary = make_cluster({"wal_consistency_checking": "generic"})
    standby = make_standby(primary, {"max_standby_streaming_delay": "200ms"})
    conn = primary.connect()
    workload = HotSpots(conn, rng, **options)
    standby.wait_for_replay(primary)
    answered = []

    def read_on_standby():
        """A recovery conflict may end the statement or the connection: that is no wrong answer."""
        errors = psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected
        with suppress(*errors), standby.connect() as reader:
            workload.read(reader)
            answered.append(True)

    with repeating(
        *workload.writers(primary), partial(workload.read, conn), read_on_standby
    ) as done:
        wait_until(lambda: min(*done, len(answered)) >= 3 * scale, "work", timeout=200 * scale)
        wait_until(lambda: workload.said["split"] >= scale, "splits", timeout=200 * scale)
    standby.wait_for_replay(primary)
    standby.execute("SELECT pg_promote()")
    workload.verify(standby.connect())
    assert "inconsistent page" not in standby.log()
