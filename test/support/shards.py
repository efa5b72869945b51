"""The shape of the sharded table in test/shard/conftest.py, and what its shards are asked."""

import threading

import psycopg
import pytest

from support.plans import explain, nodes
from support.sql import column
from tools.cluster import wait_until

ROWS, QUERIES, DIMENSIONS = 6000, 80, 16
COLUMNS = "id int, part int, price int, note text, v real[]"
SEARCHING = """SELECT count(*) FROM pg_stat_activity
               WHERE application_name = 'postgres_fdw' AND state = 'active'"""


def remote_calls(conn, query, params=None, counter="Batches"):
    """For plain SQL: how often each server that has a BatchIvfShardScan was called."""
    scans = nodes(explain(conn, query, params), "BatchIvfShardScan")
    return {scan["Shard Server"]: scan[counter] for scan in scans}


def assert_cancel_stops_every_shard(conn, connect, shards, search):
    """Make all three shards slow, and cancel the search once they are busy together."""
    for shard in shards:
        shard.execute(
            """CREATE VIEW slow AS SELECT * FROM items WHERE (SELECT pg_sleep(60)::text) = ''"""
        )
    conn.execute("BEGIN; SET LOCAL statement_timeout = '50s'")
    for part in range(3):
        conn.execute(f"ALTER FOREIGN TABLE items_{part} OPTIONS (SET table_name 'slow')")

    def busy():
        return [column(shard, f"{SEARCHING} AND wait_event = 'PgSleep'") for shard in shards]

    def cancel():
        wait_until(lambda: busy() == [[1]] * 3, "all three shards", timeout=45)
        connect().execute("SELECT pg_cancel_backend(%s)", [conn.info.backend_pid])

    thread = threading.Thread(target=cancel)
    thread.start()
    with pytest.raises(psycopg.errors.QueryCanceled, match="user request"):
        search()
    thread.join()
    conn.execute("ROLLBACK")
    assert busy() == [[0]] * 3
