"""Recall meets its target with no tuning, on queries that the build never saw."""

import numpy as np
import pytest
from support.indexes import METRICS, QUANTIZERS, create_index, info
from support.plans import explain
from support.searches import counters, search
from support.tables import create_tagged_table, curved
from support.truth import distances, recall

from tools.vectors import clustered

ROWS = 12000


def split(data):
    return data[:ROWS], data[ROWS:]


@pytest.mark.parametrize("metric", METRICS)
def test_every_quantizer_meets_the_default(conn, rng, metric):
    rows, queries = split(curved(rng, ROWS + 500, 48))
    create_tagged_table(conn, rows)
    truth = distances(rows, queries, metric)
    for quantizer in QUANTIZERS:
        create_index(conn, metric, quantizer=quantizer)
        assert recall(search(conn, queries), truth) >= 0.95, quantizer
        assert counters(conn, queries)["Rows Scored"] < 500 * ROWS / 2


def test_other_targets_and_values_of_k(conn, rng):
    rows, queries = split(curved(rng, ROWS + 1000, 32))
    create_tagged_table(conn, rows)
    create_index(conn, store_vectors="off")
    truth = distances(rows, queries)
    assert recall(search(conn, queries), truth) >= 0.95
    create_index(conn)
    for k, count in [(1, 1000), (5, 1000), (100, 200), (1000, 40)]:
        assert recall(search(conn, queries[:count], k=k), truth[:count], k) >= 0.95, k
    work = []
    for target in [0.7, 0.9, 0.99]:
        assert recall(search(conn, queries, recall=target), truth) >= target
        work.append(counters(conn, queries, recall=target)["Rows Scored"])
    assert work[0] < work[1] < work[2]


SHAPES = {
    "separate clusters": lambda rng, n: clustered(rng, n, 64),
    "a cluster for each list": lambda rng, n: clustered(rng, n, 64, clusters=90),
    "tight clusters": lambda rng, n: clustered(rng, n, 64, clusters=20, spread=0.003),
    "no structure": lambda rng, n: rng.standard_normal((n, 64), np.float32),
    "a plane": lambda rng, n: rng.random((n, 2), np.float32),
    "far from the origin": lambda rng, n: curved(rng, n, 24) + np.float32(1000),
    "padded with zeros": lambda rng, n: np.pad(curved(rng, n, 384), ((0, 0), (0, 1152))),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_of_data_with_and_without_filters(conn, rng, shape):
    rows, queries = split(SHAPES[shape](rng, ROWS + 400))
    tags = np.argsort(np.argsort(rows[:, 0]))
    create_tagged_table(conn, rows, tag=tags)
    create_index(conn)
    truth = distances(rows, queries)
    ids = np.arange(ROWS)
    for condition, passes in [
        ("true", ids >= 0),
        ("id % 10 = 0", ids % 10 == 0),
        ("id % 200 = 0", ids % 200 == 0),
        (f"tag < {ROWS // 2}", tags < ROWS // 2),
        (f"tag < {ROWS // 20}", tags < ROWS // 20),
    ]:
        answers = search(conn, queries, filter=condition, filter_strategy="mask")
        assert recall(answers, np.where(passes, truth, np.inf)) >= 0.95, condition


def probes_and_recall(conn, queries, truth, k=10, **arguments):
    seen = counters(conn, queries, k=k, **arguments)
    found = recall(search(conn, queries, k=k, **arguments), truth, k)
    return seen["Lists Probed"] / len(queries), found


def fewest_probes(conn, queries, truth, target, **arguments):
    """The least fixed number of probes that reaches the target, found with the answers in hand."""
    low, high = 1, info(conn).lists
    while low < high:
        middle = (low + high) // 2
        if recall(search(conn, queries, probes=middle, **arguments), truth) >= target:
            high = middle
        else:
            low = middle + 1
    return low


@pytest.mark.parametrize(("metric", "intrinsic"), [("l2", 6), ("cosine", 40), ("ip", 16)])
def test_a_filter_spends_only_what_the_target_needs(conn, rng, metric, intrinsic):
    rows, queries = split(curved(rng, ROWS + 500, 48, intrinsic))
    create_tagged_table(conn, rows)
    create_index(conn, metric)
    truth = distances(rows, queries, metric)
    unfiltered, _ = probes_and_recall(conn, queries, truth)
    for percent, most in [(100, 1.15), (90, 1.2), (50, 1.45), (10, None)]:
        arguments = {"filter": f"id % 100 < {percent}", "filter_strategy": "mask"}
        passing = np.where(np.arange(ROWS) % 100 < percent, truth, np.inf)
        probes, found = probes_and_recall(conn, queries, passing, **arguments)
        assert 0.95 <= found <= 0.985, percent
        if most:
            assert probes <= most * unfiltered, percent
        else:
            assert probes <= 1.5 * fewest_probes(conn, queries, passing, 0.96, **arguments)


@pytest.mark.parametrize("metric", METRICS)
def test_a_filter_by_class_with_queries_from_other_classes(conn, rng, metric):
    data = curved(rng, ROWS + 1200, 32)
    labels = distances(data[:8], data, "cosine").argmin(1)
    (rows, queries), (tags, query_tags) = split(data), split(labels)
    create_tagged_table(conn, rows, tag=tags)
    create_index(conn, metric)
    queries = queries[query_tags != 0]
    truth = np.where(tags == 0, distances(rows, queries, metric), np.inf)
    for k, count, target in [(1, 1000, 0.95), (10, 400, 0.95), (100, 100, 0.95), (10, 200, 0.8)]:
        answers = search(
            conn, queries[:count], k=k, recall=target, filter="tag = 0", filter_strategy="mask"
        )
        assert recall(answers, truth[:count], k) >= target, k


def test_leaving_out_the_query_itself_costs_what_no_filter_does(conn, rng):
    rows = curved(rng, ROWS, 48, intrinsic=24)
    create_tagged_table(conn, rows)
    create_index(conn)
    join = """SELECT q.id, n.id FROM items q, LATERAL (
                  SELECT id FROM items WHERE {} ORDER BY v <-> q.v LIMIT 10) n WHERE q.id < 400"""
    probes = [
        sum(node.get("Lists Probed", 0) for node in explain(conn, join.format(condition)))
        for condition in ("true", "id <> q.id")
    ]
    assert 0 < probes[1] <= 1.15 * probes[0]
    answers = [[] for _ in range(400)]
    for query, row in conn.execute(join.format("id <> q.id")):
        answers[query].append((row, None))
    truth = distances(rows, rows[:400])
    np.fill_diagonal(truth, np.inf)
    assert recall(answers, truth) >= 0.95


def test_inner_product_with_norms_that_vary_a_thousandfold(conn, rng):
    data = curved(rng, ROWS + 500, 48)
    rows, queries = split(data * 10 ** rng.uniform(0, 3, (len(data), 1)).astype(np.float32))
    create_tagged_table(conn, rows)
    create_index(conn, "ip")
    assert recall(search(conn, queries), distances(rows, queries, "ip")) >= 0.95


def test_most_rows_deleted_and_not_vacuumed(conn, rng):
    rows, queries = split(curved(rng, ROWS + 400, 32))
    create_tagged_table(conn, rows)
    create_index(conn)
    truth = distances(rows, queries)
    whole, _ = probes_and_recall(conn, queries, truth)
    for tenths, most in [(9, 1.2), (5, 1.5), (1, 2.5)]:
        conn.execute(f"DELETE FROM items WHERE id % 10 >= {tenths}")
        live = np.where(np.arange(ROWS) % 10 < tenths, truth, np.inf)
        probes, found = probes_and_recall(conn, queries, live, filter_strategy="recheck")
        assert found >= 0.95, tenths
        assert probes <= most * whole, tenths


@pytest.mark.parametrize(("metric", "length"), [("l2", 0.25), ("ip", 1)])
def test_queries_unlike_the_rows(conn, rng, metric, length):
    rows = curved(rng, ROWS, 64)
    sample, queries = np.split(length * rng.standard_normal((2000, 64), np.float32), 2)
    create_tagged_table(conn, rows)
    create_index(conn, metric)
    truth = distances(rows, queries, metric)
    assert recall(search(conn, queries), truth) >= 0.93, "each must notice that it is harder"
    before = counters(conn, queries)["Lists Read"]
    conn.execute("SELECT batchivf_calibrate('items_idx', %s)", [sample])
    assert recall(search(conn, queries), truth) >= 0.95
    after = counters(conn, queries)["Lists Read"]
    assert after < 0.7 * before, "the sample must spare most queries their later rounds"


def test_k_beyond_the_largest_that_is_calibrated(conn, rng):
    rows, queries = np.split(curved(rng, 80_020, 32, intrinsic=24), [80_000])
    create_tagged_table(conn, rows)
    create_index(conn)
    answers = search(conn, queries, k=3000, filter_strategy="recheck")
    assert recall(answers, distances(rows, queries), 3000) >= 0.95


@pytest.mark.parametrize("metric", METRICS)
def test_ranges(conn, rng, metric):
    rows, queries = split(curved(rng, ROWS + 300, 32))
    create_tagged_table(conn, rows)
    create_index(conn, metric)
    truth = distances(rows, queries, metric)
    for low_rank, high_rank in [(0, 1), (0, 30), (200, 600)]:
        low, high = (float(np.quantile(truth, rank / ROWS)) for rank in (low_rank, high_rank))
        answers = search(conn, queries, k=None, min_distance=low, max_distance=high)
        assert all(low <= distance <= high for answer in answers for _, distance in answer)
        assert all(len(set(answer)) == len(answer) for answer in answers)
        assert sum(map(len, answers)) >= 0.95 * ((truth >= low) & (truth <= high)).sum()
    assert (
        recall(search(conn, queries, min_distance=low), np.where(truth >= low, truth, np.inf))
        >= 0.95
    )
