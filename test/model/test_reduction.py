"""The reduced space: where training chooses one, and that the promises hold in it."""

import numpy as np
import pytest
from support.indexes import check, create_index, info, stats
from support.searches import counters, index_work, search, search_ids
from support.tables import create_table, load
from support.truth import assert_exact, distances, recall

DIMENSIONS = 320
ROWS = 9_000


class Source:
    """Vectors that vary along 48 oblique directions, with a little noise along all."""

    def __init__(self, rng):
        self.rng = rng
        self.axes = np.linalg.qr(rng.standard_normal((DIMENSIONS, DIMENSIONS)))[0]

    def draw(self, count, first_axis=0):
        latent = self.rng.standard_normal((count, 48)) / np.arange(4, 52) ** 0.5
        noise = 0.003 * self.rng.standard_normal((count, DIMENSIONS))
        return (latent @ self.axes[first_axis : first_axis + 48] + noise).astype(np.float32)


@pytest.fixture
def source(rng):
    return Source(rng)


def reduced(conn):
    return stats(conn)["reduced_dimensions"]


def assert_found(conn, queries, rows, metric="l2", k=10):
    """`rows` are the table's, and the last of them must find themselves."""
    assert recall(search(conn, queries, k=k), distances(rows, queries, metric), k) >= 0.94
    assert np.ravel(search_ids(conn, rows[-100:], k=1)).tolist() == [*range(len(rows))][-100:]


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("l2", {}),
        ("cosine", {}),
        ("l2", {"graph": "on"}),
        ("l2", {"store_vectors": "off", "quantizer": "pq4"}),
    ],
)
def test_searching_a_reduced_space(conn, source, metric, options):
    rows, queries = source.draw(ROWS), source.draw(300)
    create_table(conn, rows[:-500])
    create_index(conn, metric, **options)
    load(conn, rows[-500:], ROWS - 500)
    assert 48 <= reduced(conn) < DIMENSIONS
    check(conn)
    for k in (1, 10, 100):
        assert_found(conn, queries, rows, metric, k)
    assert search(conn, queries)[:20] == [search(conn, query[None])[0] for query in queries[:20]]
    assert bool(counters(conn, queries).get("Graph Steps")) == ("graph" in options)


def test_filters_and_keys(conn, source):
    rows, queries = source.draw(ROWS), source.draw(300)
    create_table(conn, rows)
    create_index(conn, key="(mod(id, 8)), v array_l2_ops")
    assert reduced(conn)
    assert_exact(conn, queries[:2])
    for condition, passes in (
        ("mod(id, 8) = 3", np.arange(ROWS) % 8 == 3),
        ("mod(id, 5) = 1", np.arange(ROWS) % 5 == 1),
    ):
        truth = np.where(passes, distances(rows, queries), np.inf)
        assert recall(search(conn, queries, filter=condition), truth) >= 0.94


def test_it_reranks_fewer_rows_for_codes_of_one_size(conn, source):
    queries = source.draw(200)
    create_table(conn, source.draw(ROWS))
    create_index(conn)
    chosen, subvectors = index_work(conn, queries), 2 * (stats(conn)["code_bytes"] - 8)
    create_index(conn, subvectors=subvectors)
    assert reduced(conn) is None
    assert chosen["Rows Reranked"] < 0.9 * index_work(conn, queries)["Rows Reranked"]


@pytest.mark.parametrize("centres", [0, 30])
def test_none_where_neighbours_differ_in_every_dimension(conn, rng, centres):
    """With clusters, a few axes hold nearly all the variance, and nothing that a search needs."""
    rows = rng.standard_normal((ROWS, DIMENSIONS), np.float32)
    if centres:
        means = 5 * rng.standard_normal((centres, DIMENSIONS), np.float32)
        rows += means[rng.integers(centres, size=ROWS)]
    create_table(conn, rows)
    create_index(conn)
    assert reduced(conn) is None


def test_new_rows_outside_the_space_are_found(conn, source):
    rows = np.concatenate([source.draw(ROWS), source.draw(600, first_axis=200)])
    create_table(conn, rows[:ROWS])
    create_index(conn)
    load(conn, rows[ROWS:], ROWS)
    assert reduced(conn)
    assert_found(conn, source.draw(200, first_axis=200), rows)
    assert_found(conn, source.draw(200), rows)


@pytest.mark.parametrize("first_axis", [0, 200], ids=["alike", "drifted"])
def test_splitting_lists_keeps_the_space_or_finds_a_better_one(conn, source, first_axis):
    rows = np.concatenate([source.draw(20_500), source.draw(21_000, first_axis)])
    queries = source.draw(200, first_axis)
    create_table(conn, rows[:20_500])
    create_index(conn, graph="off")
    load(conn, rows[20_500:], 20_500)
    conn.execute("VACUUM (INDEX_CLEANUP on) items")
    assert stats(conn)["regroupings"] == 1 and info(conn).advice is None
    assert reduced(conn)
    check(conn)
    assert_found(conn, queries, rows)
    regrouped = index_work(conn, queries)["Rows Reranked"]
    conn.execute("REINDEX INDEX items_idx")
    assert regrouped < 1.5 * index_work(conn, queries)["Rows Reranked"]
