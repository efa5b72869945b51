"""An index that looks after itself: training, drift, page reuse, and the prepared model."""

import numpy as np
import pytest
from support.indexes import check, create_index, index_bytes, info
from support.searches import call, index_work, search_ids
from support.sql import debug_messages, scalar
from support.tables import create_table, load
from support.truth import assert_exact, default_recall

from tools.cluster import EAGER_AUTOVACUUM, wait_until
from tools.vectors import clustered


def rows_scored(conn, queries):
    return index_work(conn, queries)["Rows Scored"]


def assert_as_good_as_new(conn, queries, vectors, first_id=0):
    check(conn)
    assert default_recall(conn, queries, vectors, first_id) >= 0.93
    maintained = rows_scored(conn, queries)
    conn.execute("REINDEX INDEX items_idx")
    assert maintained <= 2 * rows_scored(conn, queries)


@pytest.mark.stress
@pytest.mark.parametrize("start", ["empty", "200 rows", "truncated"])
def test_autovacuum_makes_an_early_index_fast(make_cluster, rng, scale, start):
    conn = make_cluster(EAGER_AUTOVACUUM).connect()
    queries, vectors = np.split(
        clustered(rng, (10_000 if scale == 1 else 100_000) + 200, 24), [200]
    )
    early = 200 if start == "200 rows" else 0
    create_table(
        conn, -vectors[:2_000] if start == "truncated" else vectors[:early] if early else None
    )
    create_index(conn)
    if start == "truncated":
        conn.execute("TRUNCATE items")
    load(conn, vectors[early:], early)
    assert not info(conn).trained
    assert default_recall(conn, queries, vectors) >= 0.999

    conn.execute("ALTER TABLE items RESET (autovacuum_enabled)")
    wait_until(lambda: info(conn).trained, "autovacuum")
    assert info(conn)[6:9] == (len(vectors), len(vectors), 0)
    assert rows_scored(conn, queries) < 0.2 * len(queries) * len(vectors)
    assert_as_good_as_new(conn, queries, vectors)


def test_autovacuum_trains_a_table_too_small_for_it_to_vacuum(make_cluster, rng):
    conn = make_cluster(EAGER_AUTOVACUUM).connect()
    create_table(conn, options="autovacuum_enabled = on")
    create_index(conn)
    load(conn, clustered(rng, 600, 8))
    conn.execute("SELECT pg_stat_force_next_flush()")
    wait_until(lambda: info(conn).trained, "autovacuum")


@pytest.mark.parametrize("store_vectors", ["on", "off"])
@pytest.mark.parametrize("change", ["grown", "shrunk", "drifted", "uneven"])
def test_retraining(conn, rng, change, store_vectors):
    old = clustered(rng, 12_200, 16)
    create_table(conn, old[:4_000])
    create_index(conn, store_vectors=store_vectors)
    near_one_row = old[np.argsort(((old - old[0]) ** 2).sum(1))[:200]]
    new = {
        "grown": old,
        "shrunk": old[:1_100],
        "drifted": clustered(rng, 4_200, 16) + 1,
        "uneven": np.repeat(near_one_row, 21, 0) + rng.normal(0, 0.02, (4_200, 16)),
    }[change]
    queries, vectors = np.split(rng.permutation(new).astype(np.float32), [200])
    conn.execute("DELETE FROM items")
    load(conn, vectors)

    messages = debug_messages(conn, "VACUUM items")
    assert f"trained on {len(vectors)} entries" in messages
    assert not info(conn).needs_optimize
    assert_as_good_as_new(conn, queries, vectors)


def test_churn_reuses_pages_and_keeps_the_model(conn, rng):
    queries, vectors = np.split(clustered(rng, 18_200, 96), [200])
    create_table(conn, vectors[:6_000])
    create_index(conn)
    fresh = index_bytes(conn)
    sizes, messages = [], ""
    for end in range(7_200, 18_001, 1_200):
        conn.execute("DELETE FROM items WHERE id < %s", [end - 6_000])
        load(conn, vectors[end - 1_200 : end], end - 1_200)
        messages += debug_messages(conn, "VACUUM items")
        sizes.append(index_bytes(conn))

    assert "repacked" in messages and "calibrated" in messages and "trained" not in messages
    assert sizes[-1] < 1.6 * fresh
    assert sizes[-1] <= 1.03 * sizes[3]
    assert check(conn)[2] == 0
    assert_exact(conn, queries[:3])
    assert default_recall(conn, queries, vectors[12_000:], 12_000) >= 0.93


def test_parallel_vacuum_of_one_huge_scattered_list(conn, rng):
    """The list's block numbers fill more than a page, and its dead more than a batch."""
    vectors = clustered(rng, 14_000, 512)
    create_table(conn)
    conn.execute("ALTER TABLE items ALTER v SET STORAGE PLAIN")
    create_index(conn, lists=1, quantizer="flat")
    load(conn, vectors)
    conn.execute("DELETE FROM items WHERE id % 3 = 0")
    conn.execute("SET min_parallel_index_scan_size = 0")
    messages = debug_messages(conn, "VACUUM (PARALLEL 1, VERBOSE) items")
    assert "launched 1 parallel vacuum worker" in messages
    assert info(conn).rows == 9_333

    # The next run starts on the page that repacking this NULL frees, apart from the others.
    conn.execute("INSERT INTO items VALUES (-1, NULL)")
    load(conn, vectors[:3], 14_000)
    conn.execute("SELECT batchivf_optimize('items_idx')")
    check(conn)
    assert_exact(conn, vectors[[1, 13_999]])


def test_vacuum_rewrites_only_what_changed(make_cluster, rng):
    cluster = make_cluster()
    conn = cluster.connect()
    vectors = clustered(rng, 6_000, 32)
    create_table(conn, vectors)
    create_index(conn)
    path = cluster.data_dir / scalar(conn, "SELECT pg_relation_filepath('items_idx')")

    def pages_changed_by(*statements):
        conn.execute("CHECKPOINT")
        before = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, 8192)
        for statement in (*statements, "CHECKPOINT"):
            conn.execute(statement)
        after = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, 8192)
        return (after[: len(before)] != before).any(1).sum() + len(after) - len(before)

    assert pages_changed_by("VACUUM items", "SELECT batchivf_optimize('items_idx')") == 0
    # The row id, the directory and the metapage's estimate.
    vacuum = "VACUUM (INDEX_CLEANUP on) items"
    assert pages_changed_by("DELETE FROM items WHERE id = 7", vacuum) == 3
    repacked = debug_messages(conn, "SELECT batchivf_optimize('items_idx')")
    assert "repacked 1 lists" in repacked


@pytest.mark.parametrize("store_vectors", ["on", "off"])
def test_a_calibration_sample_outlives_retraining(conn, rng, store_vectors):
    """The queries lie between the clusters, so they change what a search scans."""
    vectors = clustered(rng, 8_000, 32, clusters=20, spread=0.1)
    sample, queries = np.split(0.3 * rng.standard_normal((700, 32), np.float32), [500])
    create_table(conn, vectors)
    create_index(conn, store_vectors=store_vectors)
    uncalibrated = rows_scored(conn, queries)

    conn.execute("SELECT batchivf_calibrate('items_idx', %s)", [sample])
    assert default_recall(conn, queries, vectors) >= 0.94
    calibrated = rows_scored(conn, queries)
    assert calibrated != uncalibrated
    conn.execute("SELECT batchivf_optimize('items_idx', retrain => true)")
    assert rows_scored(conn, queries) == calibrated

    conn.execute("SELECT batchivf_calibrate('items_idx', '{}')")
    assert rows_scored(conn, queries) == uncalibrated
    assert check(conn)[2] == 0


@pytest.mark.parametrize("store_vectors", ["on", "off"])
def test_multivector_rows_keep_every_vector(conn, rng, store_vectors):
    rows = clustered(rng, 2_400, 8).reshape(400, 6, 8)
    rows[::9, 0] = 0
    rows[::5, 1] = rows[::5, 2]
    create_table(conn, rows[:300])
    create_index(conn, "maxsim", store_vectors=store_vectors)
    load(conn, rows[300:], 300)
    assert info(conn)[6:9] == (400, 300, 100)
    check(conn)

    conn.execute("DELETE FROM items WHERE id % 4 = 0")
    conn.execute("VACUUM items")
    check(conn)
    conn.execute("SELECT batchivf_optimize('items_idx', retrain => true)")
    assert info(conn)[6:9] == (300, 300, 0)
    check(conn)
    assert scalar(conn, "SELECT reltuples FROM pg_class WHERE relname = 'items_idx'") == 300


def test_prewarm_search_and_insert_share_one_prepared_model(connect, rng):
    owner, conn = connect(), connect()
    vectors = clustered(rng, 1_001, 16)
    create_table(owner, vectors[:1_000])
    create_index(owner)

    def prepared():
        query = """SELECT name, ident, total_bytes FROM pg_backend_memory_contexts
                   WHERE name IN ('batchivf model', 'batchivf calibration') ORDER BY 1"""
        return conn.execute(query).fetchall()

    def names():
        return [row[:2] for row in prepared()]

    assert prepared() == []
    assert scalar(conn, "SELECT batchivf_prewarm('items_idx')") == index_bytes(owner) // 8192
    warm = prepared()
    one_of_each = [("batchivf calibration", "items_idx"), ("batchivf model", "items_idx")]
    assert names() == one_of_each
    search_ids(conn, vectors[:3])
    load(conn, vectors[1_000:], 1_000)
    assert prepared() == warm

    for replacement in (
        "SELECT batchivf_calibrate('items_idx', array_agg(v)) FROM items",
        "SELECT batchivf_optimize('items_idx', retrain => true)",
        "REINDEX INDEX items_idx",
        "DROP INDEX items_idx; CREATE INDEX items_idx ON items USING batchivf (v array_l2_ops)",
    ):
        owner.execute(replacement)
        assert_exact(conn, vectors[:3])
        assert names() == one_of_each


def test_searches_and_their_reads_are_counted(conn, rng):
    vectors = clustered(rng, 2_000, 16)
    create_table(conn, vectors)
    create_index(conn)

    def counters():
        conn.execute("SELECT pg_stat_force_next_flush()")
        query = """SELECT idx_scan, idx_blks_hit + idx_blks_read, heap_blks_hit + heap_blks_read
                   FROM pg_stat_user_indexes JOIN pg_statio_user_tables USING (relid)
                   WHERE indexrelid = 'items_idx'::regclass"""
        return np.array(conn.execute(query).fetchone())

    search_ids(conn, vectors[:1], probes=2)
    steps = []
    for _ in range(5):
        before = counters()
        search_ids(conn, vectors[:1], probes=2)
        steps.append(tuple(counters() - before))
    # Pages are pinned the ordinary way at first, and as recent buffers once they are warm.
    assert len(set(steps)) == 1
    assert steps[0][0] == 1
    assert steps[0][1] >= 3

    # The server's own count of buffers agrees, to the page.
    statement, values = call(vectors[:1], probes=2)
    [[[plan]]] = conn.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}", values)
    assert steps[0][1] + steps[0][2] == plan["Plan"]["Shared Hit Blocks"]
