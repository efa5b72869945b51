"""batchivf.explain_misses: why a statement gets no index or no batch."""

import pytest
from support.tables import make_items

D = "(v <-> '{1,0,1,0,1,0,1,0}'::real[])"
NEAREST = "SELECT id FROM items ORDER BY v <-> q.v LIMIT 3"
MISSES = {
    f"SELECT id FROM items ORDER BY {D}": "No LIMIT",
    f"SELECT id FROM items ORDER BY {D} DESC LIMIT 3": "nearest rows first",
    f"SELECT id FROM items ORDER BY price, {D} LIMIT 3": "nearest rows first",
    f"SELECT id, count(*) OVER () FROM items ORDER BY {D} LIMIT 3": "window function",
    f"SELECT price, avg({D}) FROM items GROUP BY 1 ORDER BY 2 LIMIT 3": "aggregate",
    f"SELECT DISTINCT ON (price) id FROM items ORDER BY price, {D} LIMIT 3": "DISTINCT",
    f"SELECT unnest(v) FROM items ORDER BY {D} LIMIT 3": "set-returning",
    f"SELECT * FROM (SELECT id FROM items ORDER BY {D} OFFSET 0) s WHERE id > 5 LIMIT 3": "between",
    f"SELECT id FROM items ORDER BY {D.replace('<->', '<=>')} LIMIT 3": 'metric "l2"',
    "SELECT id FROM items ORDER BY v <-> v[:8] LIMIT 3": "changes from row to row",
    f"(SELECT id FROM items ORDER BY {D}) UNION ALL (SELECT 1 FROM items ORDER BY {D})": "No LIMIT",
    f"SELECT n.* FROM (TABLE queries FOR SHARE) q, LATERAL ({NEAREST}) n": "row locks",
}
SERVED = [
    f"SELECT id FROM items ORDER BY {D} LIMIT 3",
    f"SELECT * FROM (SELECT id FROM items ORDER BY {D}) s LIMIT 3",
    f"SELECT n.* FROM queries q, LATERAL ({NEAREST}) n",
    f"SELECT id FROM queries ORDER BY {D}",
    f"SELECT {D} FROM items WHERE id = 4",
    "SELECT * FROM batchivf_search(NULL::items, 'v', '{1,0,1,0,1,0,1,0}')",
]


def notices(conn, statement):
    heard = []

    def note(notice):
        heard.append((notice.message_detail, notice.message_hint))

    conn.add_notice_handler(note)
    conn.execute(statement, prepare=False)
    conn.remove_notice_handler(note)
    return heard


@pytest.mark.parametrize("partitions", [0, 3])
def test_each_miss_is_told_once_with_its_reason(conn, connect, rng, partitions):
    make_items(conn, rng, rows=1000, queries=3, partitions=partitions)
    for query, reason in MISSES.items():
        conn.execute("RESET batchivf.explain_misses")
        assert not notices(conn, query), query
        conn.execute("SET batchivf.explain_misses = on")
        [(detail, hint)] = notices(conn, query)
        assert reason in detail, query
        assert hint, query
        with connect() as fresh:
            assert notices(fresh, f"EXPLAIN {query}") == [(detail, hint)], query
    for query in SERVED:
        assert not notices(conn, query), query
    conn.execute("SET batchivf.enable_scan = off")
    assert "enable_scan" in notices(conn, SERVED[0])[0][0]


def test_a_partial_index_and_a_function(conn, pgvector):
    conn.execute(
        """CREATE TABLE items (live bool, v vector(2));
           CREATE INDEX ON items USING batchivf (v vector_l2_ops) WHERE live"""
    )
    for rest, reason in [
        ("ORDER BY v <-> '[1,2]'", "do not imply"),
        ("WHERE live ORDER BY inner_product(v, '[1,2]') DESC", "function"),
        ("WHERE live ORDER BY v <-> '[1,2]'::halfvec", "casts"),
    ]:
        [(detail, _)] = notices(conn, f"EXPLAIN SELECT * FROM items {rest} LIMIT 1")
        assert reason in detail
