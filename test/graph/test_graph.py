"""Searches that follow links keep every promise, through changes, upkeep and crashes."""

import numpy as np
import psycopg
import pytest
from support.indexes import check, create_index, info, stats
from support.searches import counters, ids_of, search
from support.sql import scalar
from support.tables import create_tagged_table, curved, load
from support.truth import assert_exact, distances, recall

from tools.awkward import KINDS

ROWS = 5000
DIMENSIONS = 32


def make_linked(conn, rng, metric="l2", extra=0, **options):
    """Returns the rows, with `extra` more that are not loaded, and queries."""
    vectors = curved(rng, ROWS + extra + 400, DIMENSIONS)
    create_tagged_table(conn, vectors[:ROWS], tag=np.arange(ROWS) % 100)
    create_index(conn, metric, graph="on", **options)
    return vectors[:-400], vectors[-400:]


def steps(conn, queries, **arguments):
    return counters(conn, queries, **arguments)["Graph Steps"] / len(queries)


def recall_among(conn, queries, rows, alive, k=10, **arguments):
    truth = np.where(alive, distances(rows, queries), np.inf)
    return recall(search(conn, queries, k=k, **arguments), truth, k)


@pytest.mark.parametrize(
    ("metric", "options"),
    [
        ("l2", {}),
        ("cosine", {"quantizer": "rabitq"}),
        ("ip", {"quantizer": "sq8"}),
        ("l2", {"quantizer": "pq8", "store_vectors": "off"}),
    ],
)
def test_links_give_the_recall_from_few_lists(conn, rng, metric, options):
    rows, queries = make_linked(conn, rng, metric, **options)
    truth = distances(rows, queries, metric)
    assert stats(conn)["graph_nodes"] == ROWS
    check(conn)
    for k in (1, 10, 50):
        answers = search(conn, queries, k=k)
        assert recall(answers, truth, k) >= 0.94
        ids, found = np.moveaxis(np.array(answers), 2, 0)
        assert found == pytest.approx(np.take_along_axis(truth, ids.astype(int), 1), abs=1e-4)
        assert (np.diff(found) >= 0).all()
    walked = counters(conn, queries)
    assert walked["Graph Steps"] > len(queries)
    if metric != "ip":
        assert ids_of(search(conn, rows[:500], k=1)) == [[i] for i in range(500)]

    conn.execute("ALTER INDEX items_idx SET (graph = off)")
    conn.execute("SELECT batchivf_optimize('items_idx')")
    assert stats(conn)["graph_pages"] == steps(conn, queries) == 0
    assert walked["Lists Probed"] < counters(conn, queries)["Lists Probed"] / 2


def test_a_batch_equals_its_queries_under_any_strategy(conn, rng):
    rows, queries = make_linked(conn, rng, extra=300)
    load(conn, rows[ROWS:], ROWS, tag=np.ones(300, int))
    conn.execute("DELETE FROM items WHERE id % 25 = 0")
    filtered = {"filter": "tag <> 7", "filter_strategy": "recheck"}  # "auto" may scan so few rows
    for arguments in ({}, filtered, {"probes": 2}, {"max_distance": 2.0}):
        assert steps(conn, queries, **arguments) > 1
        together = search(conn, queries[:60], **arguments)
        assert together == [search(conn, query[None], **arguments)[0] for query in queries[:60]]
    masked, rechecked = (
        search(conn, queries, filter="tag <> 7", filter_strategy=strategy)
        for strategy in ("mask", "recheck")
    )
    assert masked == rechecked


def test_probes_still_counts_lists_and_all_of_them_are_exact(conn, rng):
    rows, queries = make_linked(conn, rng)
    seen = counters(conn, queries, probes=2)
    assert seen["Lists Probed"] == 2 * len(queries)
    assert seen["Lists Read"] <= info(conn).lists
    assert recall(search(conn, queries, probes=2), distances(rows, queries)) > 0.9
    assert steps(conn, queries, probes=info(conn).lists) == steps(conn, queries, recall=1) == 0
    assert_exact(conn, queries[:20])


def test_refine_keeps_to_the_lists_and_reads_each_once(conn, rng):
    _, queries = make_linked(conn, rng)
    seen = counters(conn, queries, probes=2, refine=4)
    assert (seen["Graph Steps"], seen["Lists Probed"]) == (0, 2 * len(queries))
    assert seen["Lists Read"] <= info(conn).lists


def test_filters_come_first(conn, rng):
    rows, queries = make_linked(conn, rng)
    tags = np.arange(ROWS) % 100
    for below in (98, 85, 50, 2):
        arguments = {"filter": f"tag < {below}", "filter_strategy": "recheck"}
        assert recall_among(conn, queries, rows, tags < below, **arguments) >= 0.94
        assert all(tags[ids].max() < below for ids in ids_of(search(conn, queries, **arguments)))
    assert steps(conn, queries, filter="tag < 2", filter_strategy="recheck") == 0

    # Nearly all rows pass, but none near the query.
    far = np.argsort(distances(rows, queries[:1])[0])[100:]
    conn.execute("UPDATE items SET tag = -1 WHERE id <> ALL (%s)", [far])
    [answer] = search(conn, queries[:1], filter="tag >= 0", filter_strategy="recheck")
    assert len({row for row, _ in answer} & set(far[:10])) >= 8


def test_dead_nodes_keep_their_places_and_never_name_a_new_row(conn, rng):
    rows, queries = make_linked(conn, rng, extra=1400)
    alive = np.arange(len(rows)) < ROWS
    alive[:ROWS:8] = False
    conn.execute("DELETE FROM items WHERE id % 8 = 0")
    assert recall_among(conn, queries, rows, alive) >= 0.94
    conn.execute("VACUUM items")

    # These take the dead rows' places in the table.
    conn.cursor().executemany(
        "INSERT INTO items VALUES (%s, 0, %s)", list(enumerate(rows[ROWS : ROWS + 900], ROWS))
    )
    alive[ROWS : ROWS + 900] = True
    truth = distances(rows, queries)
    for _ in ("pending", "repacked"):
        assert recall_among(conn, queries, rows, alive) >= 0.94
        assert steps(conn, queries) > 1
        for query, answer in zip(truth, search(conn, queries), strict=True):
            assert [d for _, d in answer] == pytest.approx([query[i] for i, _ in answer], abs=1e-4)
            assert len({row for row, _ in answer}) == 10
        conn.execute("VACUUM items")
        check(conn)
    assert (stats(conn)["graph_nodes"], info(conn).unpacked_rows) == (ROWS, 0)
    assert ids_of(search(conn, rows[ROWS : ROWS + 900], k=1)) == [[ROWS + i] for i in range(900)]

    conn.execute("DELETE FROM items WHERE id % 8 = 1 AND id < 5000")
    alive[1:ROWS:8] = False
    conn.execute("VACUUM items")
    assert (stats(conn)["graph_nodes"], stats(conn)["dead_entries"]) == (alive.sum(), 0)
    assert recall_among(conn, queries, rows, alive) >= 0.94
    check(conn)


@pytest.mark.parametrize("kind", ["copies", "groups", "one common vector", "drift"])
def test_recall_holds_on_awkward_rows(conn, rng, kind):
    rows, queries = KINDS[kind](rng, ROWS, 400, DIMENSIONS)
    create_tagged_table(conn, rows[:4500])
    create_index(conn, graph="on")
    load(conn, rows[4500:], 4500)
    truth = distances(rows, queries)
    for k in (1, 10):
        found = np.take_along_axis(truth, np.array(ids_of(search(conn, queries, k=k))), 1)
        assert np.mean(found <= np.partition(truth, k - 1, axis=1)[:, k - 1 : k] + 1e-6) >= 0.94


def test_its_own_figure_for_recall_does_without_the_rows_own_links(conn, rng):
    queries, rows = np.split(rng.standard_normal((400 + ROWS, 64), np.float32), [400])
    create_tagged_table(conn, rows)
    create_index(conn, graph="on")
    assert steps(conn, queries, recall=0.6) > 1
    found = recall(search(conn, queries, recall=0.6), distances(rows, queries))
    own = "SELECT mean_recall FROM batchivf_recall('items_idx', recall => 0.6)"
    assert found < 0.9
    assert scalar(conn, own) == pytest.approx(found, abs=0.07)


def test_a_query_that_lies_far_from_the_rows_walks_further(conn, rng):
    rows, queries = make_linked(conn, rng)
    unlike = queries + 0.5 * rows.std() * rng.standard_normal(queries.shape, np.float32)
    assert steps(conn, unlike) > 2 * steps(conn, queries)
    assert recall(search(conn, unlike), distances(rows, unlike)) >= 0.94


def test_a_sample_of_queries_calibrates_the_walk(conn, rng):
    rows, _ = make_linked(conn, rng)
    unlike = rng.standard_normal((900, DIMENSIONS), np.float32)
    conn.execute("SELECT batchivf_calibrate('items_idx', %s)", [unlike[:500]])
    assert recall(search(conn, unlike[500:]), distances(rows, unlike[500:])) >= 0.94


def test_workers_make_the_same_links(conn, rng):
    _, queries = make_linked(conn, rng)
    alone = search(conn, queries), steps(conn, queries)
    conn.execute("ALTER TABLE items SET (parallel_workers = 2)")
    create_index(conn, graph="on")
    assert (search(conn, queries), steps(conn, queries)) == alone


def test_links_survive_a_crash_and_reach_a_standby(make_cluster, make_standby, rng):
    primary = make_cluster()
    standby = make_standby(primary)
    with primary.connect(primary.create_database("linked")) as conn:
        rows, queries = make_linked(conn, rng, extra=200)
        load(conn, rows[ROWS:], ROWS)
        before = search(conn, queries)
    standby.wait_for_replay(primary)
    primary.kill()
    primary.start()
    for cluster in (primary, standby):
        with cluster.connect("linked") as conn:
            assert search(conn, queries) == before
            assert steps(conn, queries) > 1
            conn.execute("SELECT batchivf_check('items_idx')")


def test_what_gets_no_links_says_why(conn, rng):
    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_detail))
    create_tagged_table(conn, curved(rng, 2000, DIMENSIONS))
    create_index(conn)
    assert stats(conn)["graph_nodes"] == 0
    create_index(conn, graph="on", quantizer="flat")
    assert "Links need codes, and the quantizer is flat." in notices
    conn.execute("SET maintenance_work_mem = '8MB'")
    create_index(conn, graph="on")
    assert "Making them takes a maintenance_work_mem of 13MB." in notices
    conn.execute("RESET maintenance_work_mem")
    conn.execute("VACUUM items")
    assert stats(conn)["graph_nodes"] == 2000
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="graph"):
        create_index(conn, graph="maybe")
