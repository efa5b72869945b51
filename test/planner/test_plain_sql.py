"""Plain SQL: which shapes use the index, which are batched, and that none changes its answer."""

import itertools
from xml.etree import ElementTree

import numpy as np
import psycopg
import pytest
from support.plans import explain, nodes, scans
from support.searches import STRATEGIES, be_thorough
from support.sql import column
from support.tables import make_items
from support.truth import without_index

from tools.vectors import clustered, copy_rows

POINT = "'{1,0,1,0,1,0,1,0}'::real[]"


def nearest(where="true", query="q.v", limit="LIMIT 5"):
    return f"SELECT id, v <-> {query} AS d FROM items WHERE {where} ORDER BY d {limit}"


def join(outer="queries q", kind="CROSS", **inner):
    condition = "ON true" if kind == "LEFT" else ""
    return f"SELECT q.id, n.* FROM {outer} {kind} JOIN LATERAL ({nearest(**inner)}) n {condition}"


def make_purchases(conn):
    """Each query's user has bought some of the rows nearest to it."""
    conn.execute(
        f"""CREATE TABLE bought AS SELECT buyer, item
            FROM ({join(limit="LIMIT 3 * (q.id % 10)")}) AS found (buyer, item);
            CREATE INDEX ON bought (buyer, item); ANALYZE bought"""
    )


NOT_BOUGHT = "NOT EXISTS (SELECT FROM bought WHERE buyer = q.id AND item = items.id)"
VALUES = ", ".join(f"({i}, array_fill({i} / 50.0, '{{8}}')::real[])" for i in range(100))
BATCHED = {
    "table": join(),
    "left": join(kind="LEFT", where="price < q.id / 40"),
    "values": join(f"(VALUES {VALUES}) q (id, v)"),
    "cte": "WITH c AS MATERIALIZED (TABLE queries) " + join("c q"),
    "unnest": join(
        "unnest(ARRAY(SELECT v::text FROM queries)) WITH ORDINALITY q (v, id)", query="q.v::real[]"
    ),
    "joined outer": join(
        "(queries a JOIN items b USING (id)) CROSS JOIN LATERAL (SELECT id, a.v) q"
    ),
    "nullable outer": "SELECT a.id, n.* FROM queries a LEFT JOIN queries q ON q.id = 2 * a.id,"
    f" LATERAL ({nearest(query='coalesce(q.v, a.v)')}) n",
    "other rows": join("(SELECT * FROM items WHERE id < 200) q", where="id <> q.id"),
    "same tenant": join(where="tenant = q.tenant"),
    "both": join(
        "(SELECT * FROM items WHERE id < 200) q", where="tenant = q.tenant AND id <> q.id"
    ),
    "not exists": join(where=NOT_BOUGHT),
    "joined filter": join(where="id IN (SELECT id FROM items WHERE price > 9)"),
    "filtered": join(where="flag AND price > (SELECT 100)"),
    "gated": join(where="q.id <> 7 AND now() > '2000-01-01'") + " WHERE now() > '2000-01-01'",
    "threshold": join(where="v <-> q.v < 0.6"),
    "k per row": join(limit="LIMIT 1 + q.tenant"),
    "aggregated": f"""SELECT q.id, a.ids FROM queries q,
                      LATERAL (SELECT array_agg(id) AS ids FROM ({nearest()}) n) a""",
    "scalar": f"SELECT id, (SELECT id FROM ({nearest(limit='LIMIT 1')}) n) FROM queries q",
    "two searches": join() + f", LATERAL ({nearest('flag', limit='LIMIT 1')}) m WHERE m.d >= 0",
}


@pytest.mark.parametrize("partitions", [0, 3])
def test_joins_are_batched_from_the_first_statement(conn, connect, rng, partitions):
    make_items(conn, rng, queries=120, partitions=partitions)
    make_purchases(conn)
    for name, query in BATCHED.items():
        with connect() as fresh:
            plan = explain(fresh, query)
        assert nodes(plan, "BatchIvfReadAhead"), name
        assert nodes(plan, "BatchIvfScan"), name
        for scan in nodes(plan, "BatchIvfScan"):
            assert "Not Batched" not in scan, name
            assert 0 < scan["Batches"] <= scan["Queries"] / 10, name


@pytest.mark.parametrize("partitions", [0, 3])
def test_a_batched_join_equals_the_unbatched_and_the_unindexed(conn, rng, partitions):
    make_items(conn, rng, queries=40, partitions=partitions)
    make_purchases(conn)
    for name, query in BATCHED.items():
        expected = sorted(without_index(conn, query), key=repr)
        for strategy in ["exact", "mask", "recheck"]:
            conn.execute(f"RESET ALL; SET batchivf.filter_strategy = {strategy}")
            conn.execute("SET batchivf.recall = 0.7")
            batched = conn.execute(query, prepare=False).fetchall()
            conn.execute("SET batchivf.batch_memory = '128kB'")
            assert conn.execute(query, prepare=False).fetchall() == batched, (name, strategy)
            conn.execute("SET batchivf.enable_batching = off")
            assert conn.execute(query, prepare=False).fetchall() == batched, (name, strategy)
        conn.execute("RESET ALL")
        be_thorough(conn)
        assert sorted(conn.execute(query, prepare=False), key=repr) == expected, name


@pytest.mark.parametrize("partitions", [0, 3])
@pytest.mark.parametrize("strategy", ["mask", "recheck"])
def test_a_join_returns_what_the_function_does(conn, rng, partitions, strategy):
    make_items(conn, rng, partitions=partitions)
    make_purchases(conn)
    conn.execute(f"SET batchivf.filter_strategy = {strategy}; SET batchivf.recall = 0.7")
    for where in ["flag", "id <> q.id", "tenant = q.tenant", NOT_BOUGHT]:
        text = where.replace("q.id", "$1::int").replace("q.tenant", "$1::int")
        params = "ARRAY[q.tenant::text]" if "q.tenant" in where else "ARRAY[q.id::text]"
        params = params if "$" in text else "NULL"
        called = f"""SELECT q.id, (item).id, distance
                     FROM queries q, batchivf_search(NULL::items, 'v', q.v, 5, %s, {params})"""
        found = conn.execute(join(where=where)).fetchall()
        assert found == conn.execute(called, [text]).fetchall(), where


@pytest.mark.parametrize("partitions", [0, 3])
def test_statements_that_write(conn, rng, partitions):
    make_items(conn, rng, partitions=partitions)
    be_thorough(conn)
    expected = without_index(conn, join(limit="LIMIT 1") + " ORDER BY 1")
    conn.execute("SET batchivf.batch_memory = '1GB'")
    conn.execute("CREATE TABLE found (query int, id int, d float8)")
    conn.execute("ALTER TABLE queries ADD best int")
    lookup = f"FROM queries q, LATERAL ({nearest(limit='LIMIT 1')}) n WHERE q.id = t.id"
    for statement in [
        "INSERT INTO found " + join(limit="LIMIT 1"),
        f"UPDATE queries t SET best = n.id {lookup}",
        f"""INSERT INTO items SELECT -1, 0, 0, true, q.v
            FROM queries q, LATERAL ({nearest("id < 0 OR flag", limit="LIMIT 1")}) n
            WHERE n.id >= 0""",
    ]:
        assert {scan["Batches"] for scan in scans(conn, statement)} == {1}, statement
    assert conn.execute("TABLE found ORDER BY 1").fetchall() == expected
    assert column(conn, "SELECT best FROM queries ORDER BY id") == [row[1] for row in expected]
    assert column(conn, "SELECT count(*) FROM items WHERE id = -1") == [60]


def test_cursors_read_ahead_little_by_little(conn, rng):
    make_items(conn, rng, queries=600)
    expected = conn.execute(join()).fetchall()
    [ahead] = nodes(explain(conn, join() + " LIMIT 3"), "BatchIvfReadAhead")
    assert ahead["Queries"] <= 8
    with conn.transaction():
        conn.execute(f"DECLARE pairs SCROLL CURSOR FOR {join()}")
        assert conn.execute("FETCH 7 FROM pairs").fetchall() == expected[:7]
        conn.execute("DELETE FROM items WHERE flag")
        assert conn.execute("FETCH ALL FROM pairs").fetchall() == expected[7:]
        assert conn.execute("FETCH BACKWARD 2 FROM pairs").fetchall() == expected[:-3:-1]

        conn.execute(f"DECLARE rows NO SCROLL CURSOR FOR {nearest(query=POINT)}")
        second = conn.execute("FETCH 2 FROM rows").fetchall()[1][0]
        assert column(conn, "DELETE FROM items WHERE CURRENT OF rows RETURNING id") == [second]


def test_generic_plans(conn, rng):
    make_items(conn, rng)
    be_thorough(conn)
    conn.execute("SET plan_cache_mode = force_generic_plan")
    conn.execute(f"PREPARE pairs AS {join(where='price < $3', limit='LIMIT $1 OFFSET $2')}")
    for limit, offset in [(3, 0), (7, 2), (0, 0), ("NULL", 1), (2**63 - 1, 5), (2, "NULL")]:
        expected = without_index(
            conn, join(where="price < 9", limit=f"LIMIT {limit} OFFSET {offset}")
        )
        assert conn.execute(f"EXECUTE pairs({limit}, {offset}, 9)").fetchall() == expected
    conn.execute("RESET batchivf.refine")
    [scan] = scans(conn, "EXECUTE pairs(4, 0, 900)")
    assert (scan["Queries"], scan["Batches"]) == (60, 1)
    with pytest.raises(psycopg.errors.InvalidRowCountInLimitClause):
        conn.execute("EXECUTE pairs(-1, 0, 9)")


def test_a_join_that_is_not_batched_says_why(conn, rng):
    make_items(conn, rng)
    be_thorough(conn)
    indirect = "(SELECT v FROM queries WHERE id = q.id)"
    for query, reason in [
        (join("(SELECT *, random() FROM queries WHERE random() < 2) q"), "volatile functions"),
        (join("(SELECT * FROM queries FOR UPDATE) q"), "row locks"),
        (join(where="random() < 2 + id"), "filter is volatile"),
        (join(query=indirect), "through a subquery"),
        (join(where="tenant = (SELECT q.tenant + 0 LIMIT 1)"), "through a subquery"),
    ]:
        [scan] = scans(conn, query)
        assert reason in scan["Not Batched"], query
        assert conn.execute(query).fetchall() == without_index(conn, query), query
    conn.execute("SET batchivf.enable_batching = off")
    assert "enable_batching" in scans(conn, join())[0]["Not Batched"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_subqueries_that_depend_on_the_outer_row(conn, rng, strategy):
    make_items(conn, rng, partitions=2)
    be_thorough(conn)
    conn.execute(f"SET batchivf.filter_strategy = {strategy}")
    conn.execute("UPDATE items SET v = NULL WHERE id < 40")
    for where in [
        "price NOT IN (SELECT i FROM generate_series(q.tenant * 100, 990) i)",
        "id < 0 OR id IN (SELECT 9 * q.tenant + i FROM generate_series(0, 3) i)",
    ]:
        query = f"SELECT q.id, n.d FROM queries q, LATERAL ({nearest(where)}) n"
        assert conn.execute(query).fetchall() == without_index(conn, query), where


def test_skipped_and_repeated_outer_rows(conn, rng):
    make_items(conn, rng)
    be_thorough(conn)
    conn.execute("CREATE TABLE many AS SELECT q.* FROM queries q, generate_series(1, 30); ANALYZE")
    query = join("many q")
    assert any(node["Node Type"] == "Memoize" for node in explain(conn, query))
    assert conn.execute(query).fetchall() == without_index(conn, query)

    # The scan is never started for the rows whose vectors would be errors.
    conn.execute("UPDATE queries SET v = '{1,2}' WHERE id % 7 = 3")
    conn.execute("UPDATE queries SET v[2] = NULL WHERE id % 7 = 4")
    query = join(where="q.id % 7 NOT IN (3, 4)", kind="LEFT")
    assert conn.execute(query).fetchall() == without_index(conn, query)
    with pytest.raises(psycopg.DataError):
        conn.execute(join())


def generated_queries(rng, count):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    for _ in range(count):
        vector = pick(POINT, "(SELECT v FROM queries WHERE id = 3)", "'{0,0,0,0,0,0,0,1}'::int[]")
        distance = pick(f"i.v <=> {vector}", f"{vector}::real[] <=> i.v")
        source, key = pick(
            ("items i", ""),
            ("items i", ", i.id DESC"),
            ("items i JOIN queries q ON q.id = i.price % 70", ""),
            ("items i LEFT JOIN queries q ON q.id = i.price", ", i.id"),
        )
        where = pick(
            "true",
            "i.flag",
            "i.tenant = 2 AND i.price < 300",
            "i.id < 25",
            f"{distance} < 0.4",
            f"0.3 <= ({distance})",
            f"({distance}) BETWEEN 0.1 AND 0.5 AND NOT i.flag",
            "EXISTS (SELECT FROM queries x WHERE x.id + 30 > i.price)",
        )
        limit = pick("LIMIT 1", "LIMIT 12", "LIMIT 200", "LIMIT 9 OFFSET 14", "LIMIT 2990")
        shown = f"{distance}, i.id" if key else distance
        yield f"SELECT {shown} FROM {source} WHERE {where} ORDER BY {distance}{key} {limit}"


@pytest.mark.stress
@pytest.mark.parametrize("partitions", [0, 3])
def test_generated_queries_with_and_without_the_index(conn, rng, scale, partitions):
    make_items(conn, rng, partitions=partitions, metric="cosine")
    conn.execute("UPDATE items SET v = NULL WHERE id % 97 = 0")
    conn.execute("UPDATE items SET v = '{0,0,0,0,0,0,0,0}' WHERE id % 89 = 1")
    conn.execute("INSERT INTO items SELECT id + 5000, tenant, price, flag, v FROM items WHERE flag")
    conn.execute("DELETE FROM items WHERE id % 3 = 2; ANALYZE items")
    be_thorough(conn)
    index_reads = 0
    for query in generated_queries(rng, 120 * scale):
        conn.execute(f"SET batchivf.filter_strategy = {rng.choice(['mask', 'recheck'])}")
        conn.execute(f"SET batchivf.batch_memory = '{rng.choice(['64kB', '64MB'])}'")
        found = conn.execute(query).fetchall()
        assert repr(found) == repr(without_index(conn, query)), query
        used = scans(conn, query)
        assert used or "JOIN" in query or "EXISTS" in query, query
        index_reads += any(scan["Lists Read"] > 0 for scan in used)
    assert index_reads > 70 * scale


def test_shapes_that_use_the_index(conn, rng):
    make_items(conn, rng, rows=20000)
    conn.execute("INSERT INTO items SELECT id + 20000, tenant, price, flag, v FROM items")
    conn.execute(
        "CREATE TABLE tenants AS SELECT i AS id, i < 3 AS paid FROM generate_series(0, 5) i"
    )
    conn.execute("ANALYZE")
    be_thorough(conn)
    order = f"ORDER BY v <-> {POINT}"
    for query in [
        f"SELECT v <-> {POINT} FROM items {order} LIMIT 5 OFFSET 6",
        f"SELECT id FROM items {order}, id DESC LIMIT 5",
        f"SELECT id FROM (SELECT id FROM items {order} FETCH FIRST 5 ROWS WITH TIES) s ORDER BY id",
        f"SELECT price FROM items {order} LIMIT 5 FOR UPDATE",
        f"SELECT v <-> {POINT} FROM items {order} NULLS FIRST LIMIT 5",
        f"SELECT DISTINCT v <-> {POINT} FROM items ORDER BY 1 LIMIT 5",
        "SELECT price FROM items ORDER BY v <-> (SELECT v FROM queries WHERE id = 2) LIMIT 5",
        f"SELECT price FROM items JOIN tenants t ON t.id = tenant WHERE paid {order} LIMIT 5",
        f"""SELECT price FROM items WHERE tenant IN (SELECT id FROM tenants WHERE paid)
            {order} LIMIT 5""",
        "SELECT (SELECT price FROM items ORDER BY v <-> q.v LIMIT 1) FROM queries q WHERE id < 4",
    ]:
        [scan] = scans(conn, query)
        assert scan["Lists Read"] > 0, query
        assert conn.execute(query).fetchall() == without_index(conn, query), query

    for query in [
        f"SELECT id FROM items {order}",
        f"SELECT min(v <-> {POINT}) FROM items",
        f"SELECT id FROM items {order} DESC LIMIT 5",
        f"SELECT id, count(*) OVER () FROM items {order} LIMIT 5",
        f"SELECT id FROM items ORDER BY v <=> {POINT} LIMIT 5",
    ]:
        assert not scans(conn, query), query


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_rows_without_a_distance_come_last(conn, rng, strategy):
    make_items(conn, rng, rows=1000, metric="cosine")
    conn.execute("UPDATE items SET v = NULL WHERE id < 10")
    conn.execute(f"SET enable_seqscan = off; SET batchivf.filter_strategy = {strategy}")

    def distances(vector, limit):
        return column(conn, f"SELECT v <=> {vector} FROM items ORDER BY 1 {limit}")

    assert column(conn, "SELECT count(*) FROM items") == [1000]
    assert len(distances(POINT, "")) == 1000
    assert [d is None for d in distances(POINT, "LIMIT 995")] == [False] * 990 + [True] * 5
    assert distances("(SELECT NULL::real[])", "LIMIT 3") == [None] * 3
    assert repr(distances("'{0,0,0,0,0,0,0,0}'", "LIMIT 3")) == "[nan, nan, nan]"
    conn.execute("UPDATE items SET v = '{0,0,0,0,0,0,0,0}' WHERE id IN (500, 600)")
    assert repr(distances(POINT, "LIMIT 991")[-3:]) == "[nan, nan, None]"


@pytest.mark.parametrize("partitions", [0, 3])
def test_distances_never_decrease(conn, rng, partitions):
    make_items(conn, rng, rows=20000, queries=10, partitions=partitions)
    conn.execute("CREATE TABLE wanted AS SELECT id FROM items WHERE price < 300; ANALYZE wanted")
    conn.execute("CREATE UNIQUE INDEX ON wanted (id)")
    conn.execute("SET batchivf.probes = 1; SET batchivf.filter_strategy = recheck")
    for where in ["price < 30", "id IN (SELECT id FROM wanted)"]:
        query = join(where=where, limit="LIMIT 200")
        assert scans(conn, query)
        for _, rows in itertools.groupby(conn.execute(query), lambda row: row[0]):
            found = [(row[2], row[1]) for row in rows]
            assert len(set(found)) == 200
            assert found == sorted(found)


def test_a_threshold_stops_the_search_early(conn, rng):
    make_items(conn, rng, rows=20000, metric="cosine")
    conn.execute("DELETE FROM items WHERE v <=> %s < 0.25", [np.ones(8)])
    conn.execute(
        "INSERT INTO items (id, v) VALUES (-1, %s), (-2, %s)", [np.ones(8), np.ones(8) * 2]
    )
    query = "SELECT id FROM items WHERE v <=> %(v)s < 0.2 ORDER BY v <=> %(v)s LIMIT 10"
    assert sorted(column(conn, query, {"v": np.ones(8)})) == [-2, -1]
    [scan] = scans(conn, query, {"v": np.ones(8)})
    assert 0 < scan["Rows Scored"] < 20000 / 2
    assert "Plans" not in scan


PLANNER_SETTINGS = [
    "enable_partitionwise_join = on; SET enable_partitionwise_aggregate = on",
    "enable_nestloop = off; SET enable_incremental_sort = off",
    "enable_hashjoin = off; SET enable_material = off; SET enable_seqscan = off",
    "enable_sort = off; SET enable_indexscan = off",
    "geqo_threshold = 2",
    "min_parallel_table_scan_size = 0; SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0",
]
ODD_SHAPES = [
    f"SELECT i, tableoid > 0, ctid IS NULL FROM items i ORDER BY v <-> {POINT} LIMIT 3",
    f"SELECT generate_series(1, 2), n.* FROM queries q, LATERAL ({nearest()}) n",
    f"SELECT q.id, n.id FROM queries q, LATERAL ({nearest()}) n JOIN items i ON i.id = n.id + 1",
    f"SELECT id FROM queries q WHERE EXISTS (SELECT FROM ({nearest()}) n WHERE d < 0.6)",
    f"SELECT a.id, j.* FROM queries a LEFT JOIN ({join()}) j (query) ON j.query = a.id + 5",
    f"""SELECT a.id, j.* FROM queries a, LATERAL (
            {join("(SELECT * FROM queries WHERE id < a.id) q", where="price > a.id * 70")}) j""",
    f"""SELECT q.id, m.* FROM queries q,
        LATERAL (SELECT id, v FROM items ORDER BY v <-> q.v LIMIT 2) n,
        LATERAL ({nearest("id <> n.id", query="n.v")}) m""",
    f"SELECT * FROM queries q, LATERAL (({nearest()}) UNION ALL ({nearest(query=POINT)})) n",
    f"""SELECT a.id FROM items a JOIN items b ON a.id = b.id AND a.tenant = b.tenant
        WHERE b.flag ORDER BY a.v <-> {POINT} LIMIT 4""",
    f"""SELECT i.id FROM queries q LEFT JOIN items i ON i.id = q.id * 300
        ORDER BY i.v <-> {POINT} LIMIT 4""",
    """WITH RECURSIVE walk AS (
            SELECT 0 AS step, id, v FROM queries WHERE id < 2 UNION ALL
            SELECT step + 1, n.* FROM walk q,
            LATERAL (SELECT id, v FROM items WHERE id > q.id ORDER BY v <-> q.v LIMIT 2) n
            WHERE step < 3)
        SELECT step, id FROM walk""",
    join(where="NOT EXISTS (SELECT FROM items o WHERE o.id = items.id + q.id AND o.flag)"),
    join(where="NOT EXISTS (SELECT FROM queries o WHERE o.tenant = items.tenant AND o.id > q.id)"),
    join(where="price < 20", limit="FETCH FIRST 2 ROWS WITH TIES") + " FOR UPDATE OF q",
]


@pytest.mark.parametrize("partitions", [0, 2])
def test_odd_shapes_under_other_planner_settings(conn, rng, partitions):
    make_items(conn, rng, rows=1500, queries=12, partitions=partitions)
    expected = [sorted(without_index(conn, query), key=repr) for query in ODD_SHAPES]
    for setting in PLANNER_SETTINGS:
        conn.execute(f"RESET ALL; SET jit = off; SET {setting}")
        be_thorough(conn)
        for query, rows in zip(ODD_SHAPES, expected, strict=True):
            assert sorted(conn.execute(query, prepare=False), key=repr) == rows, (setting, query)
            conn.execute(f"EXPLAIN VERBOSE {query}")


@pytest.mark.parametrize(
    ("operator", "index"),
    [("<#>", "array_ip_ops) WITH (store_vectors = off"), ("<@#>", "array_maxsim_ops")],
)
def test_joins_that_rerank_from_the_table(conn, rng, operator, index):
    make_items(conn, rng, rows=1000, queries=20)
    if operator == "<@#>":
        conn.execute("DROP INDEX items_v; UPDATE items SET v = ARRAY[v[:4], v[5:]]")
        conn.execute("UPDATE queries SET v = ARRAY[v[:4], v[5:]]")
    conn.execute(f"CREATE INDEX ON items USING batchivf (v {index})")
    be_thorough(conn)
    query = join(where="flag AND id <> q.id").replace("<->", operator)
    for strategy in STRATEGIES:
        conn.execute(f"SET batchivf.filter_strategy = {strategy}")
        assert conn.execute(query).fetchall() == without_index(conn, query), strategy
        assert scans(conn, query)[0]["Batches"] <= 2


def test_compiled_expressions(conn, rng):
    queries = make_items(conn, rng, queries=10)
    be_thorough(conn)
    query = join(where="flag AND id <> q.id AND tenant = q.tenant")
    called = "SELECT (item).id FROM batchivf_search(NULL::items, 'v', %s) WHERE (item).price > 9"
    expected = without_index(conn, query), column(conn, called, [queries])
    conn.execute("SET jit = on; SET jit_above_cost = 0")
    assert (conn.execute(query).fetchall(), column(conn, called, [queries])) == expected


def test_explain_in_every_format(conn, rng):
    make_items(conn, rng, partitions=2)
    called = f"SELECT (item).id FROM batchivf_search(NULL::items, 'v', {POINT}, filter => 'flag')"
    for query, form in itertools.product([called, join(where="flag")], ["text", "xml", "yaml"]):
        plan = "\n".join(column(conn, f"EXPLAIN (ANALYZE, VERBOSE, FORMAT {form}) {query}"))
        if form == "xml":
            ElementTree.fromstring(plan)
        for label in ["Index Name", "Quantizer", "Recall", "Filter Strategy", "Rows Reranked"]:
            assert plan.count(f"<{label.replace(' ', '-')}>" if form == "xml" else f"{label}:") >= 2


def test_ties_break_by_table_then_by_position(conn):
    conn.execute("CREATE TABLE items (id int, v real[]) PARTITION BY RANGE (id)")
    for n in range(5):
        conn.execute(f"CREATE TABLE p{n} PARTITION OF items FOR VALUES FROM ({n}0) TO ({n + 1}0)")
    conn.execute("INSERT INTO items SELECT i, ARRAY[i % 2] FROM generate_series(0, 49) i")
    conn.execute("CREATE INDEX ON items USING batchivf (v array_l2_ops)")
    expected = [*range(0, 50, 2), 1, 3, 5]
    called = "SELECT (item).id FROM batchivf_search(NULL::items, 'v', '{0}', 28)"
    assert column(conn, called) == expected
    assert column(conn, "SELECT id FROM items ORDER BY v <-> '{0}' LIMIT 28") == expected


def test_memory_stays_flat(conn, rng):
    vectors = clustered(rng, 2000, 1024)
    conn.execute("CREATE TABLE items (id int, v real[])")
    copy_rows(conn, "items", id=np.arange(2000), v=vectors)
    conn.execute("CREATE INDEX ON items USING batchivf (v array_cosine_ops)")
    conn.execute("DELETE FROM items WHERE id % 2 = 0; SET batchivf.batch_memory = '8MB'")
    conn.execute("CREATE VIEW queries AS SELECT v FROM generate_series(1, 50), items")
    used = "SELECT sum(total_bytes) FROM pg_backend_memory_contexts"
    for query in [
        "SELECT n.id FROM queries q, LATERAL (SELECT id FROM items ORDER BY v <=> q.v LIMIT 1) n",
        "SELECT (item).id FROM batchivf_search(NULL::items, 'v', ARRAY(TABLE queries), 1)",
    ]:
        with conn.transaction():
            conn.execute(f"DECLARE found NO SCROLL CURSOR FOR {query}")
            sizes = []
            for _ in range(10):
                assert conn.execute("MOVE 5000 IN found").statusmessage == "MOVE 5000"
                sizes += column(conn, used)
            assert max(sizes) - sizes[0] < 4 << 20, query


def test_beside_pgvectors_indexes(conn, pgvector, rng):
    make_items(conn, rng)
    conn.execute("DROP INDEX items_v")
    for table in ["items", "queries"]:
        conn.execute(f"ALTER TABLE {table} ALTER v TYPE vector(8)")
    conn.execute("CREATE INDEX graph ON items USING hnsw (v vector_l2_ops); ANALYZE")
    single = nearest(query=f"{POINT}::vector")
    assert "graph" in [node.get("Index Name") for node in explain(conn, single)]

    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    called = f"""SELECT (item).id, distance
                 FROM batchivf_search(NULL::items, 'v', {POINT}, 5, metric => 'l2')"""
    exact = conn.execute(single.replace("ORDER BY d", "ORDER BY 0 + (v <-> " + POINT + ")"))
    assert exact.fetchall() == conn.execute(called).fetchall()
    assert notices == ['index "graph" is not used, so every row is compared']

    conn.execute("CREATE INDEX items_v ON items USING batchivf (v vector_l2_ops)")
    for query in [join(), nearest("flag", f"{POINT}::vector")]:
        assert [scan["Index Name"] for scan in scans(conn, query)] == ["items_v"]
