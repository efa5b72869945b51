"""The queries from batchivf_calibrate, through whatever rebuilds an index."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.indexes import check, create_index, stats
from support.searches import index_work
from support.sql import scalar
from support.tables import create_table, load

from tools.vectors import clustered

DOCS = Path(__file__).parents[2] / "docs" / "operations.md"


def kept(conn, index="items_idx"):
    rows = conn.execute(
        "SELECT queries FROM batchivf_calibration_queries(%s)", [index], binary=True
    )
    return [queries for (queries,) in rows]


@pytest.fixture
def sample(conn, rng):
    """Queries that lie between the clusters, so they change what a search scans."""
    queries = 0.3 * rng.standard_normal((100, 16), np.float32)
    create_table(conn, clustered(rng, 1_500, 16, spread=0.1))
    create_index(conn)
    plain = index_work(conn, queries)
    conn.execute("SELECT batchivf_calibrate('items_idx', %s)", [queries])
    assert index_work(conn, queries) != plain
    return queries


def test_rebuilds_keep_them(conn, rng, sample):
    calibrated = index_work(conn, sample)
    for rebuild in (
        "REINDEX INDEX items_idx",
        "REINDEX TABLE CONCURRENTLY items",
        "VACUUM FULL items",
        "CLUSTER items USING items_pkey",
        "ALTER TABLE items SET UNLOGGED",
        "BEGIN; SAVEPOINT a; REINDEX INDEX items_idx; ROLLBACK TO a; REINDEX TABLE items; COMMIT",
    ):
        conn.execute(rebuild)
        assert kept(conn) == [sample.tolist()], rebuild
        assert index_work(conn, sample) == calibrated, rebuild
        assert check(conn)[2] == 0

    with conn.transaction():
        conn.execute("REINDEX INDEX items_idx")
        conn.execute("SELECT batchivf_calibrate('items_idx', %s)", [sample[:7]])
        conn.execute("TRUNCATE items")
    load(conn, clustered(rng, 600, 16))
    conn.execute("VACUUM items")
    assert stats(conn)["calibration_queries"] == 7


def test_other_indexes_do_not_get_them(conn, sample):
    long = "x" * 63
    conn.execute("CREATE INDEX CONCURRENTLY other ON items USING batchivf (v array_l2_ops)")
    conn.execute(f"ALTER INDEX items_idx RENAME TO {long}")
    conn.execute("REINDEX TABLE CONCURRENTLY items")
    conn.execute("REINDEX TABLE items")
    assert (kept(conn, "other"), kept(conn, long)) == ([], [sample.tolist()])
    conn.execute(f"DROP INDEX {long}; CREATE INDEX {long} ON items USING batchivf (v array_l2_ops)")
    assert kept(conn, long) == []


def test_the_documented_way_through_dump_and_restore(cluster, database, conn, sample):
    [block] = [
        b for b in re.findall(r"(?s)```sql\n(.*?)```", DOCS.read_text()) if "saved_queries" in b
    ]
    before, after = block.split("-- After the restore")
    calibrated = index_work(conn, sample)
    dump = Path(cluster.host) / "calibrated.dump"
    conn.execute(before)
    cluster.run("pg_dump", "--format=custom", f"--file={dump}", database)

    conn.execute("DROP TABLE items, saved_queries; DROP EXTENSION batchivf")
    cluster.run("pg_restore", "--exit-on-error", f"--dbname={database}", dump)
    assert kept(conn) == []
    conn.execute("--" + after)
    assert kept(conn) == [sample.tolist()]
    assert index_work(conn, sample) == calibrated
    assert scalar(conn, "SELECT to_regclass('saved_queries')") is None
