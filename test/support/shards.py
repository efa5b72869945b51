"""The shape of the sharded table in test/shard/conftest.py, and what its shards are asked."""

from support.plans import explain, nodes

ROWS, QUERIES, DIMENSIONS = 6000, 80, 16
COLUMNS = "id int, part int, price int, note text, v real[]"
SEARCHING = """SELECT count(*) FROM pg_stat_activity
               WHERE application_name = 'postgres_fdw' AND state = 'active'"""


def remote_calls(conn, query, params=None, counter="Batches"):
    """For plain SQL: how often each server that has a BatchIvfShardScan was called."""
    scans = nodes(explain(conn, query, params), "BatchIvfShardScan")
    return {scan["Shard Server"]: scan[counter] for scan in scans}
