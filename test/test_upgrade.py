"""Indexes made by an earlier revision work with this tree: make test-upgrade REV=..."""

import itertools

import numpy as np
import pytest
from engine_support import METRICS, OPERATORS, QUANTIZERS

from tools.cluster import Cluster
from tools.package import unpacked, write_archive
from tools.vectors import clustered, copy_rows

ROWS, BUILT, DIMENSIONS, K = 6000, 5000, 24, 10
OPTIONS = [f"quantizer = {name}" for name in QUANTIZERS]
INDEXES = list(itertools.product(METRICS, [*OPTIONS, "store_vectors = off"]))

DEFINITIONS = """
    SELECT pg_describe_object(classid, objid, 0),
           CASE classid WHEN 'pg_proc'::regclass THEN pg_get_functiondef(objid) END
    FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
    WHERE extname = 'batchivf' AND deptype = 'e' ORDER BY 1"""


@pytest.fixture
def old_server(request, server, tmp_path):
    revision = request.config.getoption("revision")
    if not revision:
        pytest.skip("make test-upgrade runs this, with a revision to start from")
    write_archive(revision, tmp_path / "old.tar")
    with unpacked(server, tmp_path / "old.tar") as old:
        yield old.install()


def make_indexes(conn, vectors):
    """Leave each index with built rows, rows inserted since, and vacuumed ones."""
    for n, (metric, options) in enumerate(INDEXES):
        conn.execute(f"CREATE TABLE t{n} (id int, v real[])")
        copy_rows(conn, f"t{n}", id=np.arange(BUILT), v=vectors[:BUILT])
        conn.execute(
            f"CREATE INDEX i{n} ON t{n} USING batchivf (v array_{metric}_ops) WITH ({options})"
        )
        conn.execute(f"DELETE FROM t{n} WHERE id % 20 = 0")
        conn.execute(f"VACUUM t{n}")
        copy_rows(conn, f"t{n}", id=np.arange(BUILT, ROWS), v=vectors[BUILT:])


def assert_answers(conn, n, queries):
    """Default settings give the recall, and probing everything gives plain SQL's rows."""
    plain = f"SELECT id FROM t{n} ORDER BY v {OPERATORS[INDEXES[n][0]]} %s, ctid LIMIT {K}"
    expected = [(i, id) for i, q in enumerate(queries, 1) for (id,) in conn.execute(plain, [q])]
    search = f"SELECT query_index, (item).id FROM batchivf_search(NULL::t{n}, 'v', %s, {K}"
    everything = f"{search}, probes => {ROWS}, refine => {ROWS // K})"
    assert conn.execute(everything, [queries]).fetchall() == expected
    assert len(set(conn.execute(f"{search})", [queries])) & set(expected)) >= 0.9 * len(expected)
    plan = conn.execute(f"EXPLAIN {search})", [queries]).fetchall()
    assert any(line.strip() == f"Index Name: i{n}" for (line,) in plan)


def test_old_indexes_work_after_update(old_server, server, rng):
    vectors, queries = np.split(clustered(rng, ROWS + 50, DIMENSIONS), [ROWS])
    with Cluster(old_server, {"autovacuum": "off"}) as cluster:
        with cluster.connect() as conn:
            conn.execute("CREATE EXTENSION batchivf")
            make_indexes(conn, vectors)

        cluster.stop()
        cluster.server = server
        cluster.start()
        cluster.execute("ALTER EXTENSION batchivf UPDATE")
        fresh = cluster.create_database("fresh")
        assert cluster.execute(DEFINITIONS) == cluster.execute(DEFINITIONS, fresh)

        with cluster.connect() as conn:
            conn.execute("SET batchivf.enable_scan = off")
            for n in range(len(INDEXES)):
                assert conn.execute(f"SELECT trained FROM batchivf_info('i{n}')").fetchone()[0]
                conn.execute(f"SELECT batchivf_check('i{n}')")
                assert_answers(conn, n, queries)
                copy_rows(conn, f"t{n}", id=ROWS + np.arange(10), v=queries[:10])
                conn.execute(f"SELECT batchivf_optimize('i{n}', retrain => true)")
                conn.execute(f"SELECT batchivf_check('i{n}')")
                assert_answers(conn, n, queries)
