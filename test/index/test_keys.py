"""Keyed indexes through their lives: builds, inserts, VACUUM and retraining."""

import numpy as np
import psycopg
import pytest
from support.indexes import QUANTIZERS, check, index_bytes, info, stats
from support.searches import EVERYTHING, be_thorough, counters, index_work, search
from support.sql import scalar
from support.tables import curved, load
from support.tenants import add_rows, assert_selected, create_keyed_index, create_tenant_table
from support.truth import distances, plain_sql

FILTERS = ["tenant = 0", "tenant = 190", "tenant = -1", "tenant IN (7, 50, 199)"]


def assert_right(conn, queries, metric="l2"):
    """Each size of tenant, an included column, both, and open keys."""
    check(conn)
    for where in [*FILTERS, "price < 30", "tenant = 0 AND price >= 900", "true"]:
        expected = plain_sql(conn, queries, metric, where=where)
        for settings in (EVERYTHING, {"recall": 1}):
            assert search(conn, queries, filter=where, **settings) == expected, where


@pytest.mark.parametrize(
    ("metric", "options"),
    [("l2", {"quantizer": quantizer}) for quantizer in QUANTIZERS]
    + [("cosine", {"store_vectors": "off"}), ("ip", {})],
)
def test_an_index_s_life(conn, rng, metric, options):
    vectors = curved(rng, 6_003, 12)
    queries = vectors[-2:]
    create_tenant_table(conn)
    add_rows(conn, rng, vectors[:4_000])
    create_keyed_index(conn, metric, **options)
    assert_right(conn, queries, metric)

    add_rows(conn, rng, vectors[4_000:5_000], 4_000, tenants=300)
    conn.execute("DELETE FROM items WHERE id % 3 = 0 OR tenant = 50")
    assert_right(conn, queries, metric)
    conn.execute("VACUUM items")
    assert info(conn).unpacked_rows == 0
    conn.execute("UPDATE items SET tenant = 190, price = 5 WHERE id % 100 = 1")
    add_rows(conn, rng, vectors[5_000:6_000], 5_000)
    assert_right(conn, queries, metric)
    conn.execute("SELECT batchivf_optimize('items_idx', retrain => true)")
    assert_right(conn, queries, metric)


def test_maxsim(conn, rng):
    vectors = curved(rng, 4 * 2_003, 8).reshape(-1, 4, 8)
    create_tenant_table(conn)
    add_rows(conn, rng, vectors[:1_500])
    create_keyed_index(conn, "maxsim")
    add_rows(conn, rng, vectors[1_500:2_000], 1_500)
    conn.execute("DELETE FROM items WHERE id % 7 = 0")
    conn.execute("VACUUM items")
    check(conn)
    for where in [*FILTERS, "price < 30"]:
        expected = plain_sql(conn, vectors[-3:], "maxsim", where=where)
        assert search(conn, vectors[-3:], filter=where, recall=1) == expected
        found = search(conn, vectors[-3:], filter=where)
        assert [len(answer) for answer in found] == [len(answer) for answer in expected]
        missed = sum(len(set(a) - set(b)) for a, b in zip(expected, found, strict=True))
        assert missed <= 2


def test_from_empty_buckets_split_and_merge(conn, rng):
    vectors = curved(rng, 12_002, 8)
    create_tenant_table(conn)
    create_keyed_index(conn, lists=8)
    add_rows(conn, rng, vectors[:300])
    assert_right(conn, vectors[-2:])
    add_rows(conn, rng, vectors[300:7_000], 300)
    conn.execute("VACUUM items")
    before = stats(conn)
    assert before["trained"] and before["key_buckets"] == 7

    load(conn, vectors[7_000:12_000], 7_000, tenant=np.full(5_000, 190))
    assert_right(conn, vectors[-2:])
    conn.execute("VACUUM items")
    assert stats(conn)["trained_at"] == before["trained_at"]
    assert stats(conn)["key_buckets"] == 12
    assert_right(conn, vectors[-2:])

    conn.execute("DELETE FROM items WHERE id >= 7000")
    conn.execute("VACUUM items")
    assert stats(conn)["key_buckets"] <= 8
    assert_right(conn, vectors[-2:])


def test_every_size_of_tenant_meets_the_recall_and_reads_only_its_rows(conn, rng):
    vectors = curved(rng, 60_200, 16, intrinsic=5)
    rows, queries = vectors[:-200], vectors[-200:]
    create_tenant_table(conn)
    owners = add_rows(conn, rng, rows[:57_000], tenants=300)
    create_keyed_index(conn, lists=100)
    owners = np.concatenate([owners, add_rows(conn, rng, rows[57_000:], 57_000, tenants=300)])

    for tenant in (0, 1, 5, 40, 299):
        own = np.flatnonzero(owners == tenant)
        truth = own[np.argsort(distances(rows[own], queries))[:, :10]]
        where = f"tenant = {tenant}"
        found = search(conn, queries, filter=where)
        hits = sum(len({i for i, _ in a} & set(b)) for a, b in zip(found, truth, strict=True))
        assert hits >= 0.95 * truth.size, tenant
        assert [search(conn, query[None], filter=where)[0] for query in queries[:10]] == found[:10]
        scored = index_work(conn, queries, filter=where)["Rows Scored"] / len(queries)
        assert scored <= len(own) * (0.5 if tenant == 0 else 1.1), tenant


def test_open_keys_do_the_work_of_an_index_without_keys(conn, rng):
    vectors = curved(rng, 5_050, 16)
    create_tenant_table(conn)
    add_rows(conn, rng, vectors[:5_000])
    seen = []
    for keys in ("", "tenant"):
        create_keyed_index(conn, keys=keys, included="", quantizer="sq8")
        seen.append((search(conn, vectors[5_000:]), index_work(conn, vectors[5_000:])))
    assert seen[0] == seen[1]


def test_small_tenants_share_pages_and_are_found_in_a_few_reads(conn, rng):
    vectors = curved(rng, 20_001, 128)
    create_tenant_table(conn)
    load(conn, vectors[1:], tenant=np.arange(20_000) // 5)
    create_keyed_index(conn, included="", lists=32, subvectors=64)
    assert index_bytes(conn) < 1.3 * vectors.nbytes

    statement = "SELECT id FROM items WHERE tenant = 1234 ORDER BY v <-> %s LIMIT 3"
    conn.execute(statement, [vectors[0]])
    [[[plan]]] = conn.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {statement}", [vectors[0]])
    assert plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] < 40


def test_rows_without_a_distance_belong_to_their_tenant(conn, rng):
    create_tenant_table(conn)
    add_rows(conn, rng, curved(rng, 1_000, 4))
    insert = "INSERT INTO items SELECT %s + i, i %% 200, i, %s FROM generate_series(0, 399) i"
    conn.execute(insert, [2_000, None])
    create_keyed_index(conn, "cosine")
    conn.execute(insert, [3_000, np.zeros(4, np.float32)])
    be_thorough(conn)
    for _ in range(2):
        check(conn)
        for tenant in (0, 150, 199):
            assert_selected(conn, np.ones(4), f"tenant = {tenant}", k=300, metric="cosine")
        assert_selected(conn, np.ones(4), "price = 3", shown="Included Cond", metric="cosine")
        conn.execute("VACUUM items")


def test_a_parallel_build_in_little_memory_gives_the_same_answers(conn, rng):
    vectors = curved(rng, 12_020, 32)
    create_tenant_table(conn)
    add_rows(conn, rng, vectors[:12_000])
    conn.execute("SET maintenance_work_mem = '1MB'; SET client_min_messages = warning")
    seen = []
    for workers in (0, 2):
        conn.execute(f"ALTER TABLE items SET (parallel_workers = {workers})")
        create_keyed_index(conn)
        check(conn)
        seen.append([search(conn, vectors[12_000:], filter=where) for where in FILTERS])
    assert seen[0] == seen[1]


def test_bad_definitions_and_keys(conn):
    conn.execute("CREATE TABLE items (id int, name text, place point, doc json, v real[])")
    for columns, message in [
        ("place, v array_l2_ops", '"place" has type point, which has no equality'),
        ("doc, v array_l2_ops", '"doc" has type json, which has no equality'),
        ("id, v", '"v" is the index\'s last, but names no metric'),
        ("v array_l2_ops, id", '"id" is the index\'s last, but names no metric'),
        ("v array_ip_ops, v array_l2_ops", '"v" names a metric, but is not'),
    ]:
        with pytest.raises(psycopg.Error, match=message):
            conn.execute(f"CREATE INDEX ON items USING batchivf ({columns})")

    insert = "INSERT INTO items (name, v) VALUES (repeat('x', %s), '{1}')"
    create_keyed_index(conn, keys="name", included="place, doc")
    conn.execute(insert, [2700])
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="key of 2701 bytes is too long"):
        conn.execute(insert, [2701])
    assert counters(conn, np.ones((1, 1)), filter="name = repeat('x', 9999)")["Rows Scored"] == 0
    conn.execute("DROP INDEX items_idx")
    conn.execute(insert, [2701])
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="too long"):
        create_keyed_index(conn, keys="name", included="")


def test_check_finds_a_row_under_another_key(conn, rng):
    define = """CREATE OR REPLACE FUNCTION shift(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
                AS 'BEGIN RETURN n + {}; END'"""
    create_tenant_table(conn)
    add_rows(conn, rng, curved(rng, 100, 4))
    conn.execute(define.format(0))
    create_keyed_index(conn, keys="shift(tenant)")
    check(conn)
    conn.execute(define.format(1))
    with pytest.raises(psycopg.errors.IndexCorrupted, match="another value"):
        check(conn)


def test_stats(conn, rng):
    vectors = curved(rng, 1_500, 8)
    create_tenant_table(conn)
    create_keyed_index(conn, keys="tenant, (id % 2)")
    empty = stats(conn)
    assert (empty["keys"], empty["included"]) == (["tenant", "(id % 2)"], ["price"])
    assert (empty["trained_at"], empty["calibrated_on"], empty["rows"]) == (None, None, 0)

    add_rows(conn, rng, vectors)
    conn.execute("VACUUM items")
    assert stats(conn)["calibrated_on"] == "rows"
    conn.execute("SELECT batchivf_calibrate('items_idx', %s)", [vectors[:20]])
    add_rows(conn, rng, vectors[:100], 2_000)
    now = stats(conn)
    pages, free, orphaned = check(conn)
    assert (now["pages"], now["pages_free"]) == (pages, free + orphaned)
    assert (now["calibrated_on"], now["calibration_queries"]) == ("rows and queries", 20)
    assert (now["rows"], now["unpacked_rows"], now["format_version"]) == (1_600, 100, 2)
    age = "SELECT now() - %s::timestamptz BETWEEN '0' AND '1 hour'"
    assert scalar(conn, age, [now["trained_at"]]) and now["calibrated_at"] > now["trained_at"]
