"""What the SQL functions report and refuse."""

import numpy as np
import psycopg
import pytest
from support.indexes import create_index
from support.searches import search
from support.tables import create_tagged_table, curved


def test_recall_reports_the_mean_and_the_fifth_percentile(conn, rng):
    rows, queries = np.split(curved(rng, 3_020, 16), [3_000])
    create_tagged_table(conn, rows)
    create_index(conn)
    conn.execute("SET batchivf.filter_strategy = recheck")
    found, exact = search(conn, queries, k=50, probes=2), search(conn, queries, k=50, exact=True)
    recalls = sorted(len(set(a) & set(b)) / 50 for a, b in zip(found, exact, strict=True))
    assert recalls[0] < recalls[1], "the worst of twenty is the fifth percentile"
    reported = (
        "SELECT mean_recall, p05_recall FROM batchivf_recall('items_idx', %s, 50, probes => 2)"
    )
    expected = (np.mean(recalls), recalls[0])
    assert conn.execute(reported, [queries]).fetchone() == pytest.approx(expected)


def test_a_query_of_the_wrong_length_is_named_in_any_micro_batch(conn, rng):
    rows = curved(rng, 1_000, 8)
    create_tagged_table(conn, rows)
    create_index(conn)
    conn.execute("SET batchivf.batch_memory = '64kB'")
    queries = str([*rows[:900].tolist(), [1, 2]])
    with pytest.raises(psycopg.DataError, match=r"(?s)2 dimensions.*query_index is 901\."):
        conn.execute("SELECT count(*) FROM batchivf_search(NULL::items, 'v', %s::text)", [queries])


def test_another_sessions_temporary_index_is_left_alone(conn, connect):
    owner = connect()
    owner.execute("CREATE TEMP TABLE items AS SELECT '{1}'::real[] AS v")
    create_index(owner)
    [(index,)] = owner.execute("SELECT 'items_idx'::regclass::oid")
    assert conn.execute(f"SELECT * FROM batchivf_info({index})").fetchall() == []
    assert conn.execute(f"SELECT batchivf_prewarm({index})").fetchone() == (0,)
    for function in ("batchivf_check", "batchivf_optimize"):
        with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="another session"):
            conn.execute(f"SELECT {function}({index})")
