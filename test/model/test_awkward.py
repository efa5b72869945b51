"""Recall holds on awkward data, and batchivf_recall's own figure is honest there."""

import numpy as np
import pytest
from support.indexes import METRICS, create_index
from support.searches import search
from support.sql import scalar
from support.tables import create_tagged_table, load
from support.truth import distances

from tools.awkward import KINDS


def recall_with_ties(conn, queries, truth, k=10, **arguments):
    """Any row that is as near as the k-th counts."""
    kth = np.partition(truth, k - 1, axis=1)[:, k - 1 : k]
    found = np.array([[row for row, _ in got] for got in search(conn, queries, k=k, **arguments)])
    return np.mean(np.take_along_axis(truth, found, 1) <= kth + 1e-9 * np.abs(kth))


def assert_honest(conn, queries, truth, k):
    """The default meets the target, and two probes, which fall far short, are reported so."""
    estimate = "SELECT mean_recall FROM batchivf_recall('items_idx', k => %s, probes => %s)"
    found = recall_with_ties(conn, queries, truth, k)
    assert found >= 0.95
    starved = recall_with_ties(conn, queries, truth, k, probes=2)
    assert starved < 0.6

    reported = scalar(conn, estimate, [k, 2])
    assert reported == pytest.approx(starved, abs=0.12)


@pytest.mark.parametrize(("times", "k"), [(2, 1), (5, 3), (10, 10)])
def test_a_table_loaded_several_times(conn, rng, times, k):
    rows = np.tile(rng.random((10_000 // times, 32), np.float32), (times, 1))
    queries = rng.random((1000, 32), np.float32)
    create_tagged_table(conn, rows)
    create_index(conn)
    assert_honest(conn, queries, distances(rows, queries), k)


def test_groups_with_queries_from_new_groups(conn, rng):
    centres = rng.standard_normal((1600, 24), np.float32)
    rows = np.repeat(centres[:600], 20, axis=0)
    rows += np.float32(0.1) * rng.standard_normal(rows.shape, np.float32)
    create_tagged_table(conn, rows)
    create_index(conn)
    truth = distances(rows, centres[600:])
    for k in (1, 10):
        assert_honest(conn, centres[600:], truth, k)


@pytest.mark.parametrize("step", [0.02, 0.1])
def test_the_rows_added_last_to_a_drifting_stream(conn, rng, step):
    path = np.cumsum(step * rng.standard_normal((13_200, 48)), axis=0)
    path = np.concatenate([path, path[rng.integers(12_000, 13_200, 400)]])
    rows, queries = np.split((path + rng.standard_normal(path.shape)).astype(np.float32), [13_200])
    create_tagged_table(conn, rows[:12_000])
    create_index(conn)
    load(conn, rows[12_000:], first_id=12_000)
    truth = distances(rows, queries)
    assert recall_with_ties(conn, queries, truth) >= 0.95
    conn.execute("VACUUM items")
    assert recall_with_ties(conn, queries, truth) >= 0.95


@pytest.mark.parametrize("kind", KINDS)
def test_generated_data(conn, rng, kind):
    rows, queries = KINDS[kind](rng, 8000, 600, int(rng.integers(16, 64)))
    metric = METRICS[list(KINDS).index(kind) % len(METRICS)]
    create_tagged_table(conn, rows)
    create_index(conn, metric)
    truth = distances(rows, queries, metric)
    for k, count in [(1, 600), (10, 400), (100, 100)]:
        assert recall_with_ties(conn, queries[:count], truth[:count], k) >= 0.94, k
    assert recall_with_ties(conn, queries, truth, recall=0.99) >= 0.985
    passing = np.where(np.arange(len(rows)) % 10 == 0, truth, np.inf)
    assert (
        recall_with_ties(conn, queries, passing, filter="id % 10 = 0", filter_strategy="mask")
        >= 0.94
    )


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "high intrinsic dimension"])
def test_generated_data_that_a_smaller_space_could_hold(conn, rng, kind):
    """The last tenth of the rows come after the build."""
    rows, queries = KINDS[kind](rng, 8000, 400, 256)
    metric = METRICS[list(KINDS).index(kind) % 2]
    built = len(rows) * 9 // 10
    create_tagged_table(conn, rows[:built])
    create_index(conn, metric)
    load(conn, rows[built:], built)
    truth = distances(rows, queries, metric)
    for k, count in [(1, 400), (10, 400), (100, 100)]:
        assert recall_with_ties(conn, queries[:count], truth[:count], k) >= 0.94, k
    assert recall_with_ties(conn, queries, truth, recall=0.99) >= 0.985
    assert max(distance for [(_, distance)] in search(conn, rows[-1600::4], k=1)) < 1e-6


def test_a_few_large_groups_do_not_speak_for_new_ones(conn):
    """Here nearly every held-out row is in a group that is larger than a list."""
    rng = np.random.default_rng(112)
    rows, queries = KINDS["uneven groups"](rng, 20_000, 2000, int(rng.integers(16, 128)))
    create_tagged_table(conn, rows)
    create_index(conn, "cosine")
    truth = distances(rows, queries, "cosine")
    assert recall_with_ties(conn, queries, truth, 1) >= 0.95
    assert recall_with_ties(conn, queries, truth, 1, recall=0.99) >= 0.985


@pytest.mark.parametrize("dimensions", [1, 2, 5, 40])
def test_a_stored_vector_finds_itself_or_its_equal(conn, rng, dimensions):
    rows = rng.standard_normal((4000, dimensions), np.float32)
    create_tagged_table(conn, rows)
    create_index(conn)
    assert {distance for [(_, distance)] in search(conn, rows, k=1)} == {0}
