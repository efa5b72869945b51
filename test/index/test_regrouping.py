"""Lists that split and merge, so that a table which grows, shrinks or drifts keeps its model."""

import re

import numpy as np
import pytest
from support.indexes import check, create_index, index_wal, info, stats
from support.searches import index_work, search_ids
from support.sql import debug_messages
from support.tables import create_table, load
from support.truth import assert_exact, default_recall

from tools.vectors import clustered

ROWS = 20_500  # An index of fewer than 20,000 is trained anew.
KEYED = {"key": "(mod(id, 3)), v array_l2_ops) INCLUDE (id"}


def regroup(conn):
    """VACUUM, and return the lists that were split and merged, and the index's WAL."""
    said, wal = index_wal(conn, "VACUUM (VERBOSE, INDEX_CLEANUP on) items")
    assert "trained" not in said
    split, merged = map(int, re.search(r"split (\d+) lists and merged (\d+)", said).groups())
    assert check(conn)[2] == 0
    assert info(conn).advice is None
    return split, merged, wal


def assert_like_new(conn, queries, vectors, first_id=0):
    assert default_recall(conn, queries, vectors, first_id) >= 0.94
    assert_exact(conn, queries[:2])
    last = first_id + len(vectors) - 50
    assert np.ravel(search_ids(conn, vectors[-50:], k=1)).tolist() == list(range(last, last + 50))
    regrouped, lists = index_work(conn, queries)["Rows Scored"], info(conn).lists
    conn.execute("REINDEX INDEX items_idx")
    assert lists == info(conn).lists
    assert regrouped <= 1.3 * index_work(conn, queries)["Rows Scored"]


def test_growing_and_shrinking(conn, rng):
    queries, vectors = np.split(clustered(rng, 42_200, 128, spread=1), [200])
    create_table(conn, vectors[:ROWS])
    create_index(conn)
    before = stats(conn)
    load(conn, vectors[ROWS:], ROWS)
    split, _, wal = regroup(conn)
    after = stats(conn)
    assert split > 50 and after["lists"] > 1.9 * before["lists"]
    assert (after["trained_at"], after["regroupings"]) == (before["trained_at"], 1)
    assert wal < 0.3 * vectors.nbytes
    assert_like_new(conn, queries, vectors)

    conn.execute("DELETE FROM items WHERE id >= %s", [ROWS])
    assert regroup(conn)[1] > 100
    assert_like_new(conn, queries, vectors[:ROWS])


@pytest.mark.parametrize(
    "options", [{}, {"store_vectors": "off"}, KEYED], ids=["on", "off", "keyed"]
)
def test_a_change_in_one_place_leaves_the_other_lists_alone(conn, rng, options):
    """One cluster of forty is deleted, and a new one comes with three times its rows."""
    centres = rng.standard_normal((41, 64), np.float32)
    centres[40] = centres[1] + 0.3 * rng.standard_normal(64)
    which = np.concatenate([np.sort(rng.integers(40, size=ROWS)), np.full(1_500, 40)])
    noise = rng.standard_normal((len(which), 64), np.float32)
    vectors = centres[which] + np.where(which < 40, 0.3, 0.1).astype(np.float32)[:, None] * noise
    queries = vectors[600::110] + 0.2 * rng.standard_normal((195, 64), np.float32)
    first = int(np.searchsorted(which, 1))
    create_table(conn, vectors[:ROWS])
    create_index(conn, **options)
    conn.execute("DELETE FROM items WHERE id < %s", [first])
    load(conn, vectors[ROWS:], ROWS)

    split, merged, wal = regroup(conn)
    assert 1 <= split <= 20 and 1 <= merged <= 20
    assert wal < 0.5 * stats(conn)["pages_in_use"] * 8192
    assert search_ids(conn, vectors[-3:], k=1, filter="mod(id, 3) = 0")[2] == [21_999]
    assert_like_new(conn, queries, vectors[first:], first)


@pytest.mark.stress
def test_regrouping_across_two_levels(conn, rng):
    """Beyond 4,096 lists, centroids must be sorted into regions anew."""
    queries, vectors = np.split(clustered(rng, 75_200, 8, spread=1), [200])
    create_table(conn, vectors[:ROWS])
    create_index(conn, lists=9_000)
    for start, end in ((ROWS, 36_000), (36_000, 56_000)):
        load(conn, vectors[start:end], start)
        assert "split" in debug_messages(conn, "VACUUM items")
        assert info(conn).lists == end // 8 // 32 * 32
        check(conn)
    assert_like_new(conn, queries, vectors[:56_000])
