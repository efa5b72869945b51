"""The engine's exact promises: a batch equals its queries, and distances are true."""

from pathlib import Path

import numpy as np
import pytest
from support.indexes import METRICS, QUANTIZERS, create_index
from support.searches import EVERYTHING, counters, search
from support.sql import debug_messages
from support.tables import create_tagged_table, curved, load
from support.truth import plain_sql

from tools.vectors import clustered, copy_rows

WAYS = [
    {},
    {"k": 70},
    {"probes": 2},
    {"probes": 3, "refine": 2},
    {"refine": 1.5, "min_probes": 4},
    {"recall": 0.99, "max_probes": 5},
    {"exact": True},
]


@pytest.mark.parametrize("store_vectors", ["on", "off"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_a_batch_equals_its_queries_and_full_recall_equals_sql(
    conn, rng, quantizer, metric, store_vectors
):
    data = curved(rng, 2440, 21)
    rows, queries = data[:2400], data[2400:]
    rows[100:400:3] = queries[0]
    create_tagged_table(conn, rows[:2000])
    create_index(conn, metric, quantizer=quantizer, store_vectors=store_vectors, lists=20)
    copy_rows(conn, "items", id=np.arange(2000, 2400), v=rows[2000:])
    conn.execute("DELETE FROM items WHERE id % 7 = 0")

    # Under "auto" a batch may get the exact scan where a single query does not.
    conn.execute("SET batchivf.filter_strategy = recheck")
    order = rng.permutation(len(queries))
    for way in WAYS:
        conn.execute("RESET batchivf.batch_memory")
        batch = search(conn, queries, **way)
        assert [search(conn, query[None], **way)[0] for query in queries[:6]] == batch[:6], way
        conn.execute("SET batchivf.batch_memory = '64kB'")
        assert search(conn, queries[order], **way) == [batch[i] for i in order], way
    assert counters(conn, queries)["Batches"] > 1

    expected = plain_sql(conn, queries[:12], metric)
    assert counters(conn, queries[:12], **EVERYTHING)["Lists Read"] >= 20
    assert search(conn, queries[:12], **EVERYTHING) == expected
    assert search(conn, queries[:12], exact=True) == expected


@pytest.mark.parametrize("quantizer", ["pq4", "rabitq", "flat"])
def test_a_mask_changes_no_answer(conn, rng, quantizer):
    data = curved(rng, 8060, 16)
    rows, queries = data[:8000], data[8000:]
    create_tagged_table(conn, rows, tag=rng.integers(1000, size=8000))
    create_index(conn, quantizer=quantizer)
    conn.execute("DELETE FROM items WHERE id % 3 = 0")
    ranges = [{"min_distance": 1.0}, {"max_distance": 1.3}, {"max_distance": 1.2, "k": None}]
    for condition in ["tag < 900", "tag < 100", "tag < 4", "v[1] > 0.8"]:
        for way in WAYS[:-1] + ranges:
            masked = search(conn, queries, filter=condition, filter_strategy="mask", **way)
            rechecked = search(conn, queries, filter=condition, filter_strategy="recheck", **way)
            assert masked == rechecked, (condition, way)
            assert any(masked) or condition == "tag < 4"


@pytest.mark.parametrize("spread", [0.3, 0.001])
def test_fixed_probes_read_each_list_once(conn, rng, spread):
    data = clustered(rng, 6500, 32, spread=spread)
    create_tagged_table(conn, data[:6000])
    create_index(conn, lists=30)
    conn.execute("VACUUM items")
    for way in [{}, {"refine": 4}]:
        seen = counters(conn, data[6000:], probes=5, **way)
        assert (seen["Batches"], seen["Lists Probed"]) == (1, 500 * 5)
        assert seen["Lists Read"] <= 30
    assert seen["Rows Reranked"] == 500 * 40


def test_adaptive_probes_share_rounds_and_keep_their_bounds(conn, rng):
    data = curved(rng, 10500, 32)
    create_tagged_table(conn, data[:10000], tag=rng.integers(500, size=10000))
    create_index(conn, lists=100)
    queries = data[10000:]
    strict = {"filter": "tag = 1", "filter_strategy": "mask"}
    loose, widened = counters(conn, queries), counters(conn, queries, **strict)
    assert loose["Lists Probed"] * 2 < widened["Lists Probed"]
    assert widened["Lists Read"] <= 5 * 100
    assert counters(conn, queries, min_probes=60)["Lists Probed"] >= 500 * 60
    assert counters(conn, queries, max_probes=3, **strict)["Lists Probed"] == 500 * 3
    assert min(map(len, search(conn, queries, max_probes=3, **strict))) < 10
    assert {len(answer) for answer in search(conn, queries, probes=1, **strict)} == {10}


@pytest.mark.parametrize("dimensions", [1, 3, 7, 9, 100, 769])
def test_odd_dimensions_and_lists_around_a_block(conn, rng, dimensions):
    sizes = [1, 31, 32, 33] * 8
    centres = np.repeat(np.arange(len(sizes), dtype=np.float32) * 100, sizes)
    rows = centres[:, None] + rng.standard_normal((len(centres), dimensions), np.float32)
    queries = rows[::97] + np.float32(0.25)
    create_tagged_table(conn, rows)
    expected = plain_sql(conn, queries, k=40)
    for quantizer in QUANTIZERS:
        create_index(conn, quantizer=quantizer, lists=32, subvectors=min(5, dimensions))
        assert search(conn, queries, k=40, **EVERYTHING) == expected, quantizer
        assert counters(conn, queries, **EVERYTHING)["Quantizer"] == quantizer


def test_the_most_dimensions(conn, rng):
    rows = curved(rng, 520, 16000)
    create_tagged_table(conn, rows)
    create_index(conn)
    assert search(conn, rows[:3], **EVERYTHING) == plain_sql(conn, rows[:3])
    assert [answer[0] for answer in search(conn, rows[:20])] == [(i, 0) for i in range(20)]


@pytest.mark.parametrize("dimensions", [1024, 1536, 3072, 4096])
def test_wide_rows_find_themselves_on_every_instruction_set(
    make_cluster, monkeypatch, rng, dimensions
):
    rows = clustered(rng, 600, dimensions, clusters=5)
    server = make_cluster()
    quantizers = ["pq4", "rabitq", "sq8", "pq8"] if dimensions < 3000 else ["pq4", "rabitq"]
    way = {"k": 3, "refine": 2}
    flags = set(Path("/proc/cpuinfo").read_text().split())
    available = ["scalar", "avx2"] if {"avx2", "fma", "f16c"} <= flags else ["scalar"]
    with server.connect() as conn:
        create_tagged_table(conn, rows)
    for quantizer in quantizers:
        answers = []
        for instructions in ["best", "avx2", "scalar"]:
            monkeypatch.setenv("BATCHIVF_ISA", instructions)
            server.restart()
            with server.connect() as conn:
                loaded = debug_messages(conn, "LOAD 'batchivf'")
                if instructions in available:
                    assert f"batchivf uses its {instructions} kernels" in loaded
                if instructions == "best":
                    create_index(conn, quantizer=quantizer)
                seen = counters(conn, rows[:25], **way)
                assert (seen["Quantizer"], seen["Rows Reranked"]) == (quantizer, 25 * 6)
                answers.append(search(conn, rows[:25], **way))
        assert answers[0] == answers[1] == answers[2]
        assert [answer[0] for answer in answers[0]] == [(i, 0) for i in range(25)]


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("factor", "shift"), [(1e30, 0), (1e-30, 0), (1, 1e4)])
def test_extreme_scales_and_outliers(conn, rng, metric, factor, shift):
    data = curved(rng, 1510, 12) * np.float32(factor) + np.float32(shift)
    rows, queries = data[:1500], data[1500:]
    rows[5], rows[6], rows[7] = 3e38, -3e38, 1e-44
    queries[0], queries[1], queries[2] = 3e38, 1e-44, 0
    create_tagged_table(conn, rows)
    expected = plain_sql(conn, queries, metric)
    assert search(conn, queries, metric=metric) == expected
    for quantizer in ["pq4", "sq8", "flat"]:
        create_index(conn, metric, quantizer=quantizer)
        assert search(conn, queries, **EVERYTHING) == expected
        assert search(conn, queries, exact=True) == expected
        assert list(map(len, search(conn, queries))) == list(map(len, expected))


def test_two_level_coarse_quantizer(conn, rng):
    data = curved(rng, 50200, 8, intrinsic=5)
    rows, queries = data[:50000], data[50000:]
    create_tagged_table(conn, rows)
    create_index(conn, lists=6000)
    assert conn.execute("SELECT lists FROM batchivf_info('items_idx')").fetchone() == (5984,)
    batch, exact = search(conn, queries), search(conn, queries, exact=True)
    assert [search(conn, query[None])[0] for query in queries[:10]] == batch[:10]
    assert sum(len(set(a) & set(b)) for a, b in zip(batch, exact, strict=True)) >= 0.95 * 2000
    far = {"filter": "mod(id, 5000) = 0", "filter_strategy": "mask"}
    assert search(conn, queries[:3], **far) == plain_sql(conn, queries[:3], where=far["filter"])


def test_more_lists_than_16_bits_can_number(conn, rng):
    queries, rows = np.split(rng.random((600_200, 3), np.float32), [200])
    create_tagged_table(conn, rows)
    conn.execute("SET maintenance_work_mem = '200MB'")
    create_index(conn, lists=1_048_576, quantizer="sq8")
    assert conn.execute("SELECT lists FROM batchivf_info('items_idx')").fetchone() == (74_976,)
    load(conn, queries[:100], len(rows))
    batch, exact = search(conn, queries), search(conn, queries, exact=True)
    assert [answer[0][0] for answer in batch[:100]] == list(range(len(rows), len(rows) + 100))
    assert sum(len(set(a) & set(b)) for a, b in zip(batch, exact, strict=True)) >= 0.94 * 2000
    far = {"filter": "mod(id, 70000) = 0", "filter_strategy": "mask"}
    assert search(conn, queries[:2], **far) == plain_sql(conn, queries[:2], where=far["filter"])
    conn.execute("SELECT batchivf_check('items_idx')")


def test_ties_cost_an_exact_search_no_more_than_one_further_scan(conn, rng):
    rows = curved(rng, 8000, 16)
    rows[::2] = rows[0]
    create_tagged_table(conn, rows)
    create_index(conn)
    conn.execute("SET batchivf.batch_memory = '1MB'")
    queries = np.repeat(rows[:1], 200, axis=0)
    found = search(conn, queries, recall=1, filter_strategy="recheck")
    assert found[0] == found[-1] == [(row, 0) for row in range(0, 20, 2)]
    work = counters(conn, queries, recall=1, filter_strategy="recheck")
    assert work["Rows Scored"] <= 2 * len(rows) * len(queries)
    assert work["Rows Reranked"] < len(rows) / 10 * len(queries)


def test_the_backend_keeps_one_thread(conn, rng):
    rows = curved(rng, 2000, 64)
    create_tagged_table(conn, rows)
    create_index(conn)
    search(conn, rows[:500], exact=True)
    process = Path(f"/proc/{conn.info.backend_pid}")
    assert (
        "openblas"
        in conn.execute("SELECT pg_read_file('/proc/self/maps', 0, 1e7::int)").fetchone()[0]
    )
    assert len(list((process / "task").iterdir())) == 1


def test_an_infinite_inner_product_comes_first(conn, pgvector):
    conn.execute("CREATE TABLE items (id int, v vector(2))")
    conn.execute("INSERT INTO items VALUES (1, '[1,1]'), (2, '[3e38,3e38]'), (3, '[1,0]')")
    conn.execute("CREATE INDEX ON items USING batchivf (v vector_ip_ops)")
    query = np.float32([[2, 2]])
    assert search(conn, query, k=1, filter_strategy="recheck") == [[(2, -np.inf)]]


def test_a_huge_k_costs_only_what_the_rows_need(conn, rng):
    rows = curved(rng, 1000, 8)
    create_tagged_table(conn, rows)
    create_index(conn)
    answers = search(conn, rows[:50], k=2**40, filter_strategy="recheck")
    assert answers[:3] == plain_sql(conn, rows[:3], k=1000)


def test_the_exact_scan_reranks_little_more_than_k(conn, rng):
    rows, queries = np.split(curved(rng, 500, 32), [400])
    create_tagged_table(conn, rows)
    assert search(conn, queries, metric="l2") == plain_sql(conn, queries)
    assert counters(conn, queries, metric="l2")["Rows Reranked"] < 100 * 12


def test_auto_masks_at_once_where_a_loose_filter_fails_near_the_queries(conn, rng):
    far, near, rows = np.split(curved(rng, 30_900, 16), [450, 900])
    near += 2
    rows[:3_000] += 2
    create_tagged_table(conn, rows, tag=(np.arange(len(rows)) < 3_000).astype(np.int64))
    conn.execute("ANALYZE items (tag)")
    create_index(conn)

    def work(queries, strategy):
        found = counters(conn, queries, filter="tag = 0", filter_strategy=strategy, max_probes=60)
        return found["Filter Strategy"], found["Rows Scored"], found["Rows Reranked"]

    assert work(near, "auto") == work(near, "mask") != work(near, "recheck")
    assert work(far, "auto") == work(far, "recheck")
