"""Ways to ask for the exact answer, extreme distances, and what a call counts and keeps."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from support.plans import explain, nodes, scans
from support.searches import be_thorough
from support.sql import column
from support.tables import make_items
from support.truth import without_index

from tools.vectors import copy_rows

JOIN = """SELECT q.id, n.id FROM queries q,
          LATERAL (SELECT id FROM items ORDER BY v <-> q.v LIMIT 10) n"""


@pytest.mark.parametrize("quantizer", ["pq4", "rabitq", "sq8"])
def test_the_ways_to_ask_for_the_truth(conn, rng, quantizer):
    for table, count in [("items", 6000), ("queries", 200)]:
        conn.execute(f"CREATE TABLE {table} (id int, v real[])")
        copy_rows(conn, table, id=np.arange(count), v=rng.random((count, 32), np.float32))
    conn.execute(
        "CREATE INDEX ON items USING batchivf (v array_l2_ops) "
        f"WITH (lists = 20, quantizer = {quantizer})"
    )
    truth = without_index(conn, JOIN)
    conn.execute(f"PREPARE cached AS {JOIN}")
    assert conn.execute("EXECUTE cached").fetchall() != truth
    for setting in ["enable_indexscan = off", "batchivf.probes = 20", "batchivf.probes = 21"]:
        for strategy in ["auto", "recheck"]:
            conn.execute(f"RESET ALL; SET {setting}; SET batchivf.filter_strategy = {strategy}")
            assert conn.execute("EXECUTE cached").fetchall() == truth, setting
    conn.execute("RESET ALL; SET enable_indexscan = off")
    assert not scans(conn, JOIN)
    conn.execute("RESET ALL")
    called = """SELECT query_index - 1, (item).id
                FROM batchivf_search(NULL::items, 'v', ARRAY(SELECT v FROM queries),
                                     probes => 20)"""
    assert conn.execute(called).fetchall() == truth


@pytest.mark.parametrize("rows", [0, 900])
@pytest.mark.parametrize("kind", ["array", "vector"])
def test_extreme_distances_and_bounds(conn, request, rng, kind, rows):
    if kind == "vector":
        request.getfixturevalue("pgvector")
    sql_type = "real[]" if kind == "array" else "vector"
    extreme = [[3e38, 0], [-3e38, 0], [2e19, 1], [-2e19, 3e19], [1e-30, 0], [0, 0], [1, 2]]
    vectors = np.array(extreme + rng.standard_normal((rows, 2)).tolist(), np.float32)
    conn.execute("CREATE TABLE items (id int, v real[])")
    copy_rows(conn, "items", id=np.arange(len(vectors)), v=vectors)
    conn.execute(f"INSERT INTO items VALUES (-1, NULL); ALTER TABLE items ALTER v TYPE {sql_type}")
    conn.execute("CREATE TABLE queries AS SELECT * FROM items WHERE id BETWEEN 0 AND 6")
    bounds = itertools.product(["<", "<=", ">", ">="], ["Infinity", "-Infinity", "NaN"])
    bounds = [f"{comparison} '{bound}'" for comparison, bound in bounds]
    for metric, operator in [("l2", "<->"), ("cosine", "<=>"), ("ip", "<#>")]:
        conn.execute(f"CREATE INDEX ON items USING batchivf (v {kind}_{metric}_ops)")
        conditions = ["true"] + [f"v {operator} q.v {bound}" for bound in bounds]
        for where, limit in itertools.product(conditions, [3, 1000]):
            query = f"""SELECT q.id, n.d::text FROM queries q, LATERAL (
                            SELECT v {operator} q.v AS d FROM items WHERE {where}
                            ORDER BY d LIMIT {limit}) n"""
            expected = without_index(conn, query)
            conn.execute("RESET ALL")
            if "<" not in where.removeprefix(f"v {operator}") or "-" not in where[-11:]:
                assert len(conn.execute(query).fetchall()) == len(expected), query
            conn.execute("SET batchivf.recall = 1")
            assert conn.execute(query).fetchall() == expected, query
            be_thorough(conn)
            assert conn.execute(query).fetchall() == expected, query
        assert scans(conn, query)


@pytest.mark.parametrize("source", ["index", "exact", "partitions", "view"])
def test_a_wide_range_stays_within_batch_memory(conn, connect, rng, source):
    queries = make_items(conn, rng, rows=30000, partitions=3 * (source == "partitions"))
    conn.execute("CREATE VIEW fenced WITH (security_barrier) AS TABLE items")
    queries[:20] += 1000  # These find nothing, and the rest every row.
    session = connect()
    session.execute("SET batchivf.batch_memory = '8MB'; SET max_parallel_workers_per_gather = 0")
    called = f"""SELECT count(*), count(DISTINCT query_index) FROM batchivf_search(
                     NULL::{"fenced" if source == "view" else "items"}, 'v', %s, NULL,
                     metric => 'l2', max_distance => 100, exact => {source == "exact"})"""

    def peak():
        status = Path(f"/proc/{session.info.backend_pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) << 10

    session.execute(called, [np.repeat(queries[:1], 8, axis=0)])
    session.execute(called, [queries[-1:]])
    before = peak()
    assert session.execute(called, [queries]).fetchone() == (40 * 30000, 40)
    assert peak() - before < 20 << 20


def test_a_wide_range_with_workers(conn, rng):
    queries = make_items(conn, rng, rows=5000)
    conn.execute("SET batchivf.batch_memory = '2MB'; SET parallel_setup_cost = 0")
    called = """SELECT count(*)
                FROM batchivf_search(NULL::items, 'v', %s, NULL, max_distance => 100)
                GROUP BY query_index"""
    assert column(conn, called, [queries]) == [5000] * len(queries)


@pytest.mark.parametrize("partitions", [0, 3])
def test_explain_adds_up_the_calls_under_lateral(conn, rng, partitions):
    make_items(conn, rng, partitions=partitions)
    conn.execute("SET batchivf.filter_strategy = exact")
    plan = explain(
        conn,
        """SELECT (item).id FROM queries q, batchivf_search(
               NULL::items, 'v', q.v, 5, 'tenant = $1', ARRAY[q.tenant::text])""",
    )
    found = nodes(plan, "BatchIvfScan")
    [pairs] = column(conn, "SELECT count(*) FROM queries JOIN items USING (tenant)")
    assert len(found) == max(partitions, 1)
    assert sum(scan["Queries"] for scan in found) == 60
    assert sum(scan["Actual Loops"] for scan in found) == 60
    assert sum(scan["Rows Scored"] for scan in found) == pairs
