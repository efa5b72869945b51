"""Searching an index that is larger than shared buffers."""

import pytest
from support.indexes import create_index
from support.searches import search
from support.tables import create_table, curved

READS = """SELECT sum(reads), sum(read_bytes) FROM pg_stat_io
           WHERE object = 'relation' AND backend_type = 'client backend'"""


@pytest.mark.parametrize("direct", [False, True])
def test_the_answers_are_those_from_memory(make_cluster, rng, direct):
    cluster = make_cluster({"max_connections": 8})
    if direct and cluster.server.version < 18:
        pytest.skip("reads are counted in bytes from PostgreSQL 18")
    vectors = curved(rng, 20_300, 256)
    with cluster.connect() as conn:
        create_table(conn, vectors[300:])
        create_index(conn)
        expected = search(conn, vectors[:300])

    cluster.restart({"shared_buffers": "12MB"} | ({"debug_io_direct": "data"} if direct else {}))
    with cluster.connect() as conn:
        if direct:
            conn.execute("SELECT pg_stat_reset_shared('io')")
        assert search(conn, vectors[:300]) == expected
        if direct:
            conn.execute("SELECT pg_stat_force_next_flush()")
            reads, read_bytes = conn.execute(READS).fetchone()
            assert read_bytes / reads > 1.5 * 8192
