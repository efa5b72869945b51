"""One copy of a large model's centroids serves every backend."""

import re
from pathlib import Path

from support.indexes import check, create_index
from support.searches import search
from support.sql import scalar
from support.tables import create_table, load

from tools.cluster import wait_until
from tools.vectors import clustered

CENTROID_BYTES = 200 * 301 * 2


def private_bytes(conn):
    query = "SELECT sum(used_bytes) FROM pg_backend_memory_contexts WHERE name = 'batchivf model'"
    return scalar(conn, query)


def segments(conn):
    maps = Path(f"/proc/{conn.info.backend_pid}/maps").read_text()
    return set(re.findall(r"/dev/shm/PostgreSQL\.\d+", maps))


def test_backends_map_one_copy_while_any_needs_it(connect, rng):
    owner, first, second = connect(), connect(), connect()
    vectors = clustered(rng, 1_700, 301)
    create_table(owner, vectors[:1_650])
    create_index(owner, lists=200)
    expected = search(owner, vectors[-20:])
    always = segments(first) | segments(owner)
    for conn in (first, second):
        conn.execute("SET batchivf.shared_model_size = '64kB'")
        assert search(conn, vectors[-20:]) == expected
        assert private_bytes(conn) <= private_bytes(owner) - CENTROID_BYTES
    [copy] = segments(first) - always
    assert segments(second) - always == {copy}

    first.close()
    load(second, vectors[1_650:], 1_650)
    assert search(second, vectors[-20:]) == search(owner, vectors[-20:])
    owner.execute("SELECT batchivf_optimize('items_idx', retrain => true)")
    assert search(second, vectors[-20:]) == search(owner, vectors[-20:])
    check(second)
    [replacement] = segments(second) - always
    second.close()
    wait_until(lambda: not any(Path(name).exists() for name in (copy, replacement)), "no copies")
