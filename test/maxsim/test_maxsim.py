"""Rows and queries of several vectors each."""

import numpy as np
import pytest
from support.indexes import create_index
from support.searches import EVERYTHING, counters, search
from support.tables import create_tagged_table
from support.truth import plain_sql, recall

from tools.vectors import copy_rows


def texts(rng, count, tokens, dimensions=24):
    """Each text has a topic, and draws its tokens from that topic's words."""
    words = rng.standard_normal((60, 25, dimensions), np.float32)
    topics = rng.integers(60, size=(count, 1))
    vectors = words[topics, rng.integers(25, size=(count, tokens))]
    vectors += np.float32(0.4) * rng.standard_normal(vectors.shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=2, keepdims=True)


def maxsim(rows, queries):
    return np.stack([-(rows @ query.T).max(axis=1).sum(axis=1) for query in queries])


@pytest.mark.parametrize("quantizer", ["pq4", "sq8", "flat"])
def test_promises_hold(conn, rng, quantizer):
    data = texts(rng, 4060, 6)
    rows, queries = data[:4000], data[4000:, :4].copy()
    queries[::2, 3] = 0
    create_tagged_table(conn, rows[:3700])
    create_index(conn, "maxsim", quantizer=quantizer)
    copy_rows(conn, "items", id=np.arange(3700, 4000), v=rows[3700:])
    truth = maxsim(rows, queries)

    batch = search(conn, queries)
    assert recall(batch, truth) >= 0.95
    assert counters(conn, queries)["Rows Reranked"] < len(queries) * len(rows) / 10
    assert [search(conn, query[None])[0] for query in queries[:8]] == batch[:8]
    exact = plain_sql(conn, queries[:8], "maxsim", k=4000)
    assert all(set(got) <= set(everything) for got, everything in zip(batch, exact, strict=False))
    assert search(conn, queries[:8], **EVERYTHING) == [answer[:10] for answer in exact]
    assert search(conn, queries[:8], exact=True) == [answer[:10] for answer in exact]

    for modulus in [3, 40, 350]:
        condition = {"filter": f"id % {modulus} = 0"}
        masked = search(conn, queries, filter_strategy="mask", **condition)
        assert masked == search(conn, queries, filter_strategy="recheck", **condition)
        assert recall(masked, np.where(np.arange(4000) % modulus == 0, truth, np.inf)) >= 0.95, (
            modulus
        )

    bound = float(np.quantile(truth, 0.002))
    in_range = search(conn, queries, k=None, max_distance=bound)
    assert all(distance <= bound for answer in in_range for _, distance in answer)
    assert sum(map(len, in_range)) >= 0.95 * (truth <= bound).sum()


def test_recall_holds_when_single_vectors_say_little(conn, rng):
    data = rng.standard_normal((2040, 12, 32), np.float32)
    rows, queries = data[:2000], data[2000:]
    create_tagged_table(conn, rows)
    create_index(conn, "maxsim")
    assert recall(search(conn, queries), maxsim(rows, queries)) >= 0.95


def unrelated(rng, count, tokens, words, zipf):
    """Each token is a word drawn by itself, evenly or by Zipf's law, with some noise."""
    chances = 1 / np.arange(1, words + 1) ** zipf
    chosen = rng.choice(words, (count, tokens), p=chances / chances.sum())
    vectors = rng.standard_normal((words, 32), np.float32)[chosen]
    vectors += np.float32(0.6) * rng.standard_normal(vectors.shape, np.float32)
    return vectors / np.linalg.norm(vectors, axis=2, keepdims=True)


def test_recall_holds_when_tokens_are_unrelated(conn, rng):
    data = unrelated(rng, 8100, 12, 600, zipf=0)
    rows, queries = data[:8000], data[8000:, :6].copy()
    create_tagged_table(conn, rows)
    create_index(conn, "maxsim")
    truth = maxsim(rows, queries)
    assert counters(conn, queries)["Rows Reranked"] < len(queries) * len(rows) / 20
    assert recall(search(conn, queries), truth) >= 0.95
    assert recall(search(conn, queries, recall=0.99), truth) >= 0.985
    assert recall([search(conn, query[None])[0] for query in queries], truth) >= 0.95
    assert recall(search(conn, queries[:30], k=100), truth[:30], k=100) >= 0.95


def test_a_hard_batch_soon_gives_way_to_the_exact_scan(conn, rng):
    data = unrelated(rng, 3100, 12, 2000, zipf=1)
    rows, queries = data[:3000], data[3000:, :6].copy()
    create_tagged_table(conn, rows)
    create_index(conn, "maxsim")
    assert search(conn, queries) == search(conn, queries, exact=True)
    work, exact = counters(conn, queries), counters(conn, queries, exact=True)
    assert work["Lists Probed"] < 10 * len(queries)
    assert work["Rows Reranked"] < 1.5 * exact["Rows Reranked"]

    # A limit on the probes forbids that.
    work = counters(conn, queries, max_probes=5)
    assert work["Lists Probed"] == 5 * 6 * len(queries)
    assert {len(answer) for answer in search(conn, queries, max_probes=5)} == {10}


def test_an_untrained_index_is_exact(conn, rng):
    data = texts(rng, 45, 3)
    create_tagged_table(conn, data[:40])
    create_index(conn, "maxsim")
    assert search(conn, data[40:]) == plain_sql(conn, data[40:], "maxsim")


def test_the_operands_do_not_commute(conn, rng):
    data = texts(rng, 1001, 4)
    rows, query = data[:1000], data[1000]
    create_tagged_table(conn, rows)
    create_index(conn, "maxsim")
    conn.execute("SET enable_seqscan = off")
    backwards = np.argsort(maxsim(query[None], rows)[:, 0])[:10].tolist()
    assert backwards != np.argsort(maxsim(rows, query[None])[0])[:10].tolist()
    found = conn.execute("SELECT id FROM items ORDER BY %s <@#> v LIMIT 10", [query])
    assert [row[0] for row in found] == backwards


@pytest.mark.parametrize("quantizer", ["flat", "pq4"])
def test_a_query_of_zero_vectors_ties_with_a_keys_rows(conn, quantizer):
    """It has no vector to scan for."""
    conn.execute(
        f"""CREATE TABLE texts AS SELECT i AS id, i % 3 AS tenant,
                ARRAY[[i % 7, i % 11], [i % 13, 1]]::real[] AS v FROM generate_series(1, 1500) i;
            CREATE INDEX ON texts USING batchivf (tenant, v array_maxsim_ops)
                WITH (quantizer = {quantizer}, lists = 16)"""
    )
    found = conn.execute(
        """SELECT distance, (item).tenant FROM batchivf_search(NULL::texts, 'v', '{{0,0},{0,0}}',
           k => 5, filter => 'tenant = 1', probes => 16, refine => 1000)"""
    )
    assert found.fetchall() == [(0, 1)] * 5
