"""Hamming, Jaccard and L1: the metrics that are scored from the vectors themselves."""

import io
import json

import numpy as np
import psycopg
import pytest
from support.indexes import OPERATORS, check, create_index, index_bytes, info
from support.plans import scans
from support.searches import STRATEGIES, counters, search
from support.sql import scalar
from support.tables import curved, load
from support.truth import recall, without_index

pytestmark = pytest.mark.usefixtures("pgvector")

KINDS = [
    ("hamming", "bit", 200),
    ("hamming", "bit", 13),
    ("jaccard", "bit", 128),
    ("l1", "vector", 24),
    ("l1", "halfvec", 24),
]


def draw(rng, metric, count, dimensions):
    """Under Jaccard the sets are of very different sizes, and a few are empty."""
    vectors = curved(rng, count, dimensions)
    if metric == "l1":
        return np.round(vectors * 16).astype("f4")
    levels = rng.uniform(0, 1.5, (count, 1)) * vectors.std() if metric == "jaccard" else 0
    bits = (vectors > levels).astype("f4")
    bits[5::1000] = 0
    return bits


def true_distances(rows, queries, metric):
    if metric == "l1":
        return np.stack([np.abs(rows - query).sum(1) for query in queries]).astype("f8")
    both = (queries @ rows.T).astype("f8")
    either = queries.sum(1)[:, None] + rows.sum(1) - both
    return either - both if metric == "hamming" else 1 - both / np.maximum(either, 1)


def exact(distances, k):
    """Ties break by row position."""
    return [[(i, row[i]) for i in np.argsort(row, kind="stable")[:k]] for row in distances]


def recall_with_ties(answers, distances, k):
    for answer, row in zip(answers, distances, strict=True):
        assert len(answer) == k
        assert all(row[i] == distance for i, distance in answer)
        assert answer == sorted(answer, key=lambda pair: pair[::-1])
    found = np.array([[distance for _, distance in answer] for answer in answers])
    return (found <= np.sort(distances)[:, [k - 1]]).mean()


def create_table(conn, column, rows):
    conn.execute(f"CREATE TABLE items (id int, tag int, v {column}) WITH (autovacuum_enabled=off)")
    load(conn, rows, tag=np.arange(len(rows)) % 20)


def as_text(vector):
    return "".join(map(str, vector.astype(int)))


@pytest.mark.parametrize(("metric", "column", "dimensions"), KINDS)
def test_promises_hold(conn, rng, metric, column, dimensions):
    data = draw(rng, metric, 8200, dimensions)
    rows, queries = data[:8000], data[8000:]
    create_table(conn, f"{column}({dimensions})", rows[:7000])
    create_index(conn, key=f"v {column}_{metric}_ops")
    load(conn, rows[7000:], 7000, tag=np.arange(1000) % 20)
    distances = true_distances(rows, queries, metric)
    assert (info(conn).quantizer, info(conn).metric) == ("flat", metric)

    for k in (1, 10, 100):
        assert recall_with_ties(search(conn, queries, k=k), distances, k) >= 0.94
    answers = search(conn, queries)
    assert recall_with_ties(search(conn, queries, recall=0.99), distances, 10) >= 0.98
    assert [search(conn, query[None])[0] for query in queries[:20]] == answers[:20]
    assert counters(conn, queries)["Rows Scored"] < 0.5 * distances.size
    for arguments in ({"exact": True}, {"probes": 65536}):
        assert search(conn, queries, k=30, **arguments) == exact(distances, 30)
    own = search(conn, rows[::40], k=1)
    assert [answer[0][1] for answer in own] == list(
        true_distances(rows[::40], rows[::40], metric).diagonal()
    )

    tagged = np.where(np.arange(len(rows)) % 20 == 3, distances, np.inf)
    found = {
        strategy: search(conn, queries, filter="tag = 3", filter_strategy=strategy)
        for strategy in STRATEGIES
    }
    assert found["exact"] == exact(tagged, 10)
    assert found["mask"] == found["recheck"]
    assert recall_with_ties(found["mask"], tagged, 10) >= 0.94

    measured = scalar(conn, "SELECT mean_recall FROM batchivf_recall('items_idx', %s)", [queries])
    assert measured == pytest.approx(recall_with_ties(answers, distances, 10))
    assert scalar(conn, "SELECT mean_recall FROM batchivf_recall('items_idx')") >= 0.93
    check(conn)


def test_recall_holds_for_the_very_rows_among_ties(conn, rng):
    data = draw(rng, "hamming", 8300, 32)
    create_table(conn, "bit(32)", data[:8000])
    create_index(conn, key="v bit_hamming_ops")
    by_position = true_distances(data[:8000], data[8000:], "hamming") + np.arange(8000) / 1e4
    assert recall(search(conn, data[8000:]), by_position) >= 0.94


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_many_copies_are_read_once(conn, rng, metric):
    rows = draw(rng, metric, 4000, 64)
    rows[::2] = rows[0]
    create_table(conn, "bit(64)", rows)
    create_index(conn, key=f"v bit_{metric}_ops")
    assert search(conn, rows[:1]) == exact(true_distances(rows, rows[:1], metric), 10)
    work = counters(conn, rows[:1])
    assert work["Lists Read"] == work["Lists Probed"]
    assert work["Rows Reranked"] < 100


@pytest.mark.parametrize(("metric", "column", "dimensions"), [KINDS[0], KINDS[2], KINDS[3]])
def test_keys_and_upkeep(conn, rng, metric, column, dimensions):
    data = draw(rng, metric, 3030, dimensions)
    rows, queries = data[:3000], data[3000:]
    create_table(conn, f"{column}({dimensions})", rows[:100])
    create_index(conn, key=f"tag, v {column}_{metric}_ops", store_vectors="off")
    load(conn, rows[100:], 100, tag=np.arange(2900) % 20)
    conn.execute("DELETE FROM items WHERE id % 7 = 0")
    ids = np.arange(3000)
    live = np.where(ids % 7 > 0, true_distances(rows, queries, metric), np.inf)
    own = np.where(ids % 20 == np.arange(1, 31)[:, None] % 20, live, np.inf)
    for step, params in (
        ("SELECT", None),
        ("VACUUM items", None),
        ("SELECT batchivf_optimize('items_idx', true)", None),
        ("SELECT batchivf_calibrate('items_idx', %s)", [rows[:200]]),
    ):
        conn.execute(step, params)
        assert search(conn, queries, exact=True) == exact(live, 10)
        assert search(conn, queries, filter="tag = query_index % 20") == exact(own, 10)
        assert recall_with_ties(search(conn, queries), live, 10) >= 0.9
        check(conn)
    assert info(conn).lists > 1


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_plain_sql_on_an_expression(conn, rng, metric):
    create_table(conn, "vector(768)", curved(rng, 2000, 768))
    quantized = "binary_quantize({})::bit(768)".format
    create_index(conn, key=f"({quantized('v')}) bit_{metric}_ops")
    assert index_bytes(conn) < 2000 * 768 // 2
    conn.execute(f"CREATE VIEW coded AS SELECT id, {quantized('v')} AS v FROM items")
    conn.execute("CREATE TABLE queries AS SELECT * FROM coded WHERE id < 8; ANALYZE")
    distance = f"{quantized('items.v')} {OPERATORS[metric]} q.v"
    join = f"""SELECT q.id, n.id, d FROM queries q, LATERAL (
        SELECT id, {distance} AS d FROM items ORDER BY d LIMIT 5) n ORDER BY 1, 3, 2"""
    limit = {"hamming": 200, "jaccard": 0.4}[metric]
    within = (
        f"SELECT q.id, items.id FROM queries q JOIN items ON {distance} <= {limit} ORDER BY 1,2"
    )
    for statement in (join, within):
        assert [scan["Index Name"] for scan in scans(conn, statement, [])] == ["items_idx"]
    assert conn.execute(within, []).fetchall() == without_index(conn, within, [])
    by_function = """SELECT query_index - 1, (item).id, distance FROM batchivf_search(
        NULL::coded, 'v', ARRAY(SELECT v FROM queries ORDER BY id), k => 5)"""
    assert conn.execute(by_function).fetchall() == conn.execute(join, []).fetchall()
    conn.execute("SET batchivf.recall = 1")
    found, expected = conn.execute(join, []).fetchall(), without_index(conn, join, [])
    assert [row[2] for row in found] == [row[2] for row in expected]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def spelt(conn, queries, cast=""):
    statement = f"""SELECT query_index, (item).id, distance
        FROM batchivf_search(NULL::items, 'v', %s{cast}, k => 2, metric => 'hamming')"""
    return conn.execute(statement, [queries]).fetchall()


@pytest.mark.parametrize("dimensions", [2, 8, 20])
def test_spellings_of_queries(conn, rng, dimensions):
    rows = rng.integers(2, size=(50, dimensions), dtype="u1")
    create_table(conn, f"bit({dimensions})", rows)
    queries = rng.integers(2, size=(3, dimensions), dtype="u1")
    best = exact(true_distances(rows.astype(int), queries.astype(int), "hamming"), 2)
    expected = [(q + 1, *pair) for q, answer in enumerate(best) for pair in answer]
    strings, packed = list(map(as_text, queries)), np.packbits(queries, axis=1)
    batches = [
        *[(strings, cast) for cast in (f"::bit({dimensions})[]", "::varbit[]", "::text[]", "")],
        *[(json.dumps(x), "::jsonb") for x in (strings, queries.tolist(), packed.tolist())],
        *[(npy(x), "") for x in (queries, queries.astype(bool), queries.astype("f4"), packed)],
        (queries.tolist(), "::int[]"),
        (queries.astype(bool).tolist(), ""),
        (list(map(bytes, packed)), ""),
    ]
    for batch in batches:
        assert spelt(conn, *batch) == expected, batch
    for one in ((strings[0], "::varbit"), (strings[0], ""), (str(queries[0].tolist()), "")):
        assert spelt(conn, *one) == expected[:2], one
    for cast in ("::varbit[]", "::text[]"):
        assert spelt(conn, [None, *strings[1:]], cast) == expected[2:]
        assert spelt(conn, [], cast) == []


def test_what_is_refused(conn):
    create_table(conn, "bit(12)", np.eye(12))
    for message, *queries in (
        (r"(?s)1 bit.*Cast to bit\(12\)\[\]", ["0" * 12], "::bit[]"),
        ("4 dimensions", ["0101"], "::varbit[]"),
        ("4 dimensions", "{0101}"),
        ("at least 1", [""], "::varbit[]"),
        ("more than 16000", "1" * 16001),
        ("at most a 2-D", [["0" * 12]], "::varbit[]"),
        ("(?s)only 0 and 1.*query_index is 2", json.dumps([[0] * 12, [0.5] * 12])),
        ("bytes from 0 to 255", npy(np.array([[-128, 0]], "i1"))),
        ("beyond the column's 12", [b"\x00\x08"]),
        ("(?s)malformed.*in a list", f"{'0' * 12}\n{'1' * 12}"),
    ):
        with pytest.raises(psycopg.Error, match=message):
            spelt(conn, *queries)
    with pytest.raises(psycopg.DataError, match='"sq8" does not apply to metric "hamming"'):
        create_index(conn, key="v bit_hamming_ops", quantizer="sq8")
    with pytest.raises(psycopg.Error, match="more than 16000 dimensions"):
        create_index(conn, key="(v::bit(16001)) bit_hamming_ops")
    with pytest.raises(psycopg.Error, match='"l2" does not apply to type bit'):
        search(conn, np.eye(12), metric="l2")


def test_varbit_takes_its_length_from_the_rows(conn, rng):
    rows = draw(rng, "hamming", 600, 70)
    create_table(conn, "varbit(100)", rows)
    create_index(conn, key="v bit_hamming_ops")
    assert search(conn, rows[:9], recall=1) == exact(true_distances(rows, rows[:9], "hamming"), 10)
    statement = f"SELECT id FROM items ORDER BY v <~> '{as_text(rows[0])}' LIMIT 1"
    assert conn.execute(statement).fetchall() == [(0,)]
    assert scans(conn, statement)[0]["Index Name"] == "items_idx"
    with pytest.raises(psycopg.DataError, match="has 2 dimensions"):
        conn.execute("INSERT INTO items (v) VALUES ('01')")
