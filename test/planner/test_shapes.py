"""Statements that need only the nearest rows, however they say so."""

import numpy as np
import pytest
from support.plans import explain, nodes, scans
from support.searches import be_thorough
from support.sql import column
from support.tables import create_table, curved, make_items
from support.truth import without_index

POINT = "'{1,0,1,0,1,0,1,0}'::real[]"
ROWS = 6000


def spell(template, point=POINT):
    return template.replace("<d>", f"(v <=> {point})")


def make_chunks(conn, rng, partitions=0, rows=ROWS):
    """Ten rows to a doc, and a few with no vector or a zero one."""
    make_items(conn, rng, rows=rows, queries=40, partitions=partitions, metric="cosine")
    conn.execute("ALTER TABLE items ADD doc int")
    conn.execute(
        """UPDATE items SET doc = id / 10,
               v = CASE WHEN id IN (7, 907) THEN NULL
                        WHEN id = 1207 THEN '{0,0,0,0,0,0,0,0}' ELSE v END;
           INSERT INTO items SELECT -id, tenant, price, flag, v, -doc FROM items WHERE id % 3 = 2"""
    )
    conn.execute("VACUUM FULL ANALYZE items")


# Each has one right answer, up to the order of rows that it leaves open.
INDEXED = [
    "SELECT id, rank() OVER (ORDER BY <d>) FROM items ORDER BY <d>, id LIMIT 20",
    "SELECT <d>, row_number() OVER (ORDER BY <d>) FROM items LIMIT 20",
    "SELECT <d>, row_number() OVER (ORDER BY <d>) AS n FROM items ORDER BY n LIMIT least(18, 30)",
    "SELECT <d>, dense_rank() OVER w, lag(<d>, 2) OVER w, sum(price) OVER w FROM items"
    " WINDOW w AS (ORDER BY <d>) ORDER BY <d> LIMIT 15",
    "SELECT id, rank() OVER (PARTITION BY tenant ORDER BY <d>) FROM items ORDER BY <d>, id LIMIT 9",
    "SELECT * FROM (SELECT id, rank() OVER (ORDER BY <d>) AS n FROM items) s WHERE n <= 12",
    "SELECT * FROM (SELECT id, dense_rank() OVER (ORDER BY <d>) AS n FROM items) s WHERE 12 > n",
    "SELECT * FROM (SELECT id, row_number() OVER (ORDER BY <d>, id) AS n FROM items WHERE flag) s"
    " JOIN queries q ON q.id = s.n WHERE n BETWEEN 11 AND 20",
    "SELECT DISTINCT id, <d> FROM items ORDER BY 2, 1 LIMIT 10",
    "SELECT DISTINCT <d> FROM items ORDER BY 1 LIMIT 10",
    "SELECT DISTINCT ON (<d>) id FROM items ORDER BY <d>, id DESC LIMIT 10",
    "SELECT price, <d> FROM items GROUP BY 1, 2 ORDER BY 2, 1 LIMIT 10",
    "SELECT * FROM (SELECT price, <d> AS d FROM items ORDER BY d) s LIMIT 10",
    "SELECT * FROM (SELECT id, flag FROM items ORDER BY <d>, id) s WHERE flag LIMIT 10 OFFSET 3",
    "SELECT * FROM (SELECT id, <d> AS d FROM items ORDER BY d) s ORDER BY d, id LIMIT 10",
    "SELECT * FROM (SELECT id, <d> AS d FROM items OFFSET 0) s ORDER BY 1 - d DESC, id LIMIT 10",
    "WITH s AS (SELECT * FROM (SELECT <d> AS d FROM items ORDER BY d) a OFFSET 2) TABLE s LIMIT 4",
    "SELECT id, 1 - <d> AS similarity FROM items ORDER BY similarity DESC, id LIMIT 10",
    "SELECT 1 - <d> FROM items ORDER BY 1 DESC LIMIT 2",
    "SELECT 1 - <d> FROM items ORDER BY 1 DESC NULLS LAST LIMIT 10",
    "SELECT <d> FROM items ORDER BY 1 NULLS FIRST LIMIT 10",
    "SELECT id FROM items WHERE 1 - <d> > 0.8 ORDER BY 1 - <d> DESC, id LIMIT 10",
    "SELECT id FROM items ORDER BY 1 / (1 + <d>) DESC, id LIMIT 10",
    "SELECT id FROM items ORDER BY -1 * <d> DESC, id LIMIT 10",
    "SELECT id FROM items ORDER BY round((<d> * 100)::numeric, 1), price, id LIMIT 10",
    "SELECT id FROM items ORDER BY sqrt(2 * <d>)::real, id LIMIT 10",
    "SELECT id FROM items ORDER BY power(<d>, 2) + (SELECT 1), id LIMIT 10",
    "SELECT doc, min(<d>) FROM items GROUP BY 1 ORDER BY 2, 1 LIMIT 10",
    "SELECT min(<d>) FROM items WHERE flag GROUP BY doc ORDER BY 1 LIMIT 10 OFFSET 5",
    "SELECT doc, min(<d>) FROM items GROUP BY 1 HAVING min(<d>) < 0.2 ORDER BY 2, 1 LIMIT 10",
    "SELECT doc, max(1 - <d>) FROM items GROUP BY 1 ORDER BY 2 DESC NULLS LAST, 1 LIMIT 10",
    "SELECT doc, rank() OVER (ORDER BY min(<d>)) FROM items GROUP BY 1"
    " ORDER BY min(<d>), 1 LIMIT 7",
    "SELECT tenant::text, flag, min(<d>) FROM items GROUP BY 1, 2 ORDER BY 3 LIMIT 20",
    "SELECT * FROM (SELECT DISTINCT ON (doc) id, <d> AS d FROM items ORDER BY doc, d, id) s"
    " ORDER BY d, id LIMIT 10",
    "SELECT id FROM (SELECT id, <d> AS d, row_number() OVER (PARTITION BY doc ORDER BY <d>, id)"
    " AS n FROM items) s WHERE n = 1 ORDER BY d, id LIMIT 10",
]
# A group's NULL row may lead in one partition while its best row is in another.
UNPARTITIONED = [
    "SELECT doc, max(1 - <d>) FROM items GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10",
    "SELECT doc, 1 - min(<d>) FROM items GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 10",
]
NEED_EVERY_ROW = [
    "SELECT id, count(*) OVER () FROM items ORDER BY <d> LIMIT 5",
    "SELECT id, lead(id) OVER (ORDER BY <d>) FROM items ORDER BY <d> LIMIT 5",
    "SELECT id, lag(id, -1) OVER (ORDER BY <d>) FROM items ORDER BY <d> LIMIT 5",
    "SELECT id, percent_rank() OVER (ORDER BY <d>) FROM items ORDER BY <d> LIMIT 5",
    "SELECT id, sum(id) OVER (ORDER BY <d> ROWS BETWEEN 1 PRECEDING AND UNBOUNDED FOLLOWING)"
    " FROM items LIMIT 5",
    "SELECT id, rank() OVER (ORDER BY price) FROM items ORDER BY <d> LIMIT 5",
    "SELECT id, rank() OVER (ORDER BY <d>) FROM items ORDER BY id LIMIT 5",
    "SELECT id, rank() OVER (ORDER BY <d>) FROM items ORDER BY 2 DESC LIMIT 5",
    "SELECT * FROM (SELECT id, rank() OVER (ORDER BY <d>) AS n FROM items) s WHERE n > 9 LIMIT 5",
    "SELECT * FROM (SELECT id, rank() OVER (PARTITION BY doc ORDER BY <d>) AS n FROM items) s"
    " WHERE n <= 2",
    "SELECT * FROM (SELECT id FROM items ORDER BY <d>) s ORDER BY id LIMIT 5",
    "SELECT * FROM (SELECT id FROM items ORDER BY <d> OFFSET 0) s WHERE id < 9 LIMIT 5",
    "SELECT count(*) FROM (SELECT id FROM items ORDER BY <d>) s LIMIT 5",
    "SELECT ARRAY(SELECT id FROM items ORDER BY <d>) FROM (SELECT 1 OFFSET 0) s LIMIT 1",
    "SELECT DISTINCT ON (doc) id FROM items ORDER BY doc, <d> LIMIT 5",
    "SELECT doc, min(<d>), count(*) FROM items GROUP BY 1 ORDER BY 2 LIMIT 5",
    "SELECT doc, max(<d>) FROM items GROUP BY 1 ORDER BY 2 LIMIT 5",
    "SELECT doc, min(<d>) FROM items GROUP BY 1 HAVING min(<d>) > 0.3 ORDER BY 2 LIMIT 5",
    "SELECT min(<d>) FROM items ORDER BY 1 LIMIT 1",
    "SELECT id FROM items ORDER BY 1 - <d> LIMIT 5",
    "SELECT id FROM items ORDER BY abs(<d> - 1) LIMIT 5",
    "SELECT id FROM items ORDER BY <d> + price LIMIT 5",
    "SELECT id FROM items ORDER BY <d> + 0 LIMIT 5",
]


def answer(rows):
    return sorted(map(repr, rows))


@pytest.mark.parametrize("partitions", [0, 3])
def test_shapes_use_the_index_and_keep_their_answers(conn, rng, partitions):
    make_chunks(conn, rng, partitions)
    for query in map(spell, INDEXED + ([] if partitions else UNPARTITIONED)):
        expected = without_index(conn, query)
        conn.execute("RESET ALL")
        assert len(conn.execute(query).fetchall()) == len(expected), query
        be_thorough(conn)
        assert answer(conn.execute(query)) == answer(expected), query
        used = scans(conn, query)
        assert len(used) == (partitions or 1), query
        assert sum(scan["Actual Rows"] for scan in used) < ROWS / 4, query
        conn.execute(f"EXPLAIN VERBOSE {query}")
    for query in map(spell, NEED_EVERY_ROW + (UNPARTITIONED if partitions else [])):
        assert not nodes(explain(conn, query, analyze=False), "BatchIvfScan"), query


def test_shapes_are_batched_under_lateral(conn, rng):
    make_chunks(conn, rng, rows=2000)
    be_thorough(conn)
    for template in INDEXED:
        inner = spell(template.replace("queries q", "queries u").replace("q.id", "u.id"), "q.v")
        query = f"SELECT q.id, n FROM (TABLE queries LIMIT 12) q, LATERAL ({inner}) n"
        assert answer(conn.execute(query)) == answer(without_index(conn, query)), query
        [scan] = scans(conn, query)
        assert "Not Batched" not in scan, query
        assert scan["Batches"] <= scan["Queries"] / 2, query


def test_a_view_and_a_join_under_an_outer_limit(conn, rng):
    make_chunks(conn, rng, rows=20000)
    conn.execute(spell("CREATE VIEW ranked AS SELECT <d> AS d, flag FROM items ORDER BY d"))
    conn.execute("CREATE TABLE docs AS SELECT DISTINCT doc, doc % 4 AS kind FROM items")
    conn.execute("CREATE UNIQUE INDEX ON docs (doc); ANALYZE docs")
    be_thorough(conn)
    joined = "FROM items JOIN docs USING (doc) WHERE kind + price > 200"
    filtered = "FROM items JOIN docs USING (doc) WHERE kind = 1"
    for query in [
        "SELECT d FROM ranked WHERE flag LIMIT 10",
        f"SELECT * FROM (SELECT <d> {joined} ORDER BY 1) s LIMIT 10",
        f"SELECT <d>, rank() OVER (ORDER BY <d>) {joined} ORDER BY <d> LIMIT 10",
        f"SELECT 1 - <d> {joined} ORDER BY 1 DESC LIMIT 10",
        f"SELECT DISTINCT id, <d> {filtered} ORDER BY 2, 1 LIMIT 10",
        f"SELECT doc, min(<d>) {filtered} GROUP BY 1 ORDER BY 2, 1 LIMIT 10",
    ]:
        assert scans(conn, spell(query))[0]["Actual Rows"] < 100, query
        found = conn.execute(spell(query)).fetchall()
        assert repr(found) == repr(without_index(conn, spell(query))), query


BOUNDS = [
    "1 - <d> > 1 - {r}",
    "1 - <d> >= 1 - {r}",
    "<d> * 100 <= {r} * 100",
    "-{r} < -<d>",
    "1 / (1 + <d>) >= 1 / (1 + {r})",
    "<d>::real <= {r}::real",
    "round(<d>::numeric, 8) <= round({r}::numeric, 8)",
    "(100 - 100 * <d>)::numeric(9, 3) >= (100 - 100 * {r})::numeric(9, 3)",
    "sqrt(<d>) < sqrt({r})",
    "exp(-(<d> ^ 2)) >= exp(-({r} ^ 2))",
]


def test_a_threshold_on_a_formula_is_a_distance_bound(conn, rng):
    make_chunks(conn, rng, rows=20000)
    radius = column(conn, spell("SELECT <d> FROM items ORDER BY 1 LIMIT 1 OFFSET 3"))[0]

    def within(bound):
        condition = bound.format(r=f"('{radius!r}'::float8)")
        return spell(f"SELECT <d> FROM items WHERE {condition} ORDER BY <d> LIMIT 10")

    [plain] = scans(conn, within("<d> <= {r}"))
    for bound in BOUNDS:
        [scan] = scans(conn, within(bound))
        assert "Distance Cond" in scan, bound
        assert not {"Filter", "Plans"} & scan.keys(), bound
        assert scan["Rows Scored"] <= 2 * plain["Rows Scored"] < 20000, bound
    be_thorough(conn)
    for bound in [*BOUNDS, "1 - <d> < 1 - {r}", "ceil(<d> * 10) > 3", "abs(<d> - 0.5) < 0.001"]:
        found = conn.execute(within(bound)).fetchall()
        assert repr(found) == repr(without_index(conn, within(bound))), bound


def test_a_parameter_decides_the_direction_when_the_scan_runs(conn, rng):
    make_chunks(conn, rng)
    be_thorough(conn)
    query = spell("SELECT id FROM items WHERE <d> * $1 < 0.5 ORDER BY <d> * $2 DESC, id LIMIT 8")
    conn.execute(f"SET plan_cache_mode = force_generic_plan; PREPARE s(float8, float8) AS {query}")
    for a, b in [(1, -1), (-2, -3), (1, 1), (0, 0), (1, "NULL"), ("NULL", -1), (1, "'-Infinity'")]:
        spelled = query.replace("$1", f"({a})::float8").replace("$2", f"({b})::float8")
        assert conn.execute(f"EXECUTE s({a}, {b})").fetchall() == without_index(conn, spelled), (
            a,
            b,
        )
    assert scans(conn, "EXECUTE s(1, -1)")[0]["Lists Read"] > 0


def test_a_search_for_groups_deepens_and_then_scans_once(conn, rng):
    make_chunks(conn, rng, rows=30000)
    groups = spell("SELECT <key>, min(<d>) FROM items GROUP BY 1 ORDER BY 2 LIMIT 10")
    [scan] = scans(conn, groups.replace("<key>", "doc"))
    assert (scan["Nearest Groups"], scan["Actual Rows"]) == ("doc", 10)
    assert scan["Rows Reranked"] < 1000

    # There are only six tenants, so no search is ever deep enough.
    [scan] = scans(conn, groups.replace("<key>", "tenant"))
    assert "exact" in scan["Filter Strategy"]
    assert 40000 - 10 < scan["Rows Reranked"] < 40000 * 1.5
    found = conn.execute(groups.replace("<key>", "tenant")).fetchall()
    assert found == without_index(conn, groups.replace("<key>", "tenant"))


def test_similarity_on_pgvectors_type_reads_no_table(conn, pgvector, rng):
    make_chunks(conn, rng)
    conn.execute("DROP INDEX items_v; ALTER TABLE items ALTER v TYPE vector(8)")
    conn.execute("CREATE INDEX ON items USING batchivf (v vector_cosine_ops); ANALYZE items")
    for rest in ["ORDER BY 1 DESC LIMIT 10", "WHERE 1 - <d> > 0.999 ORDER BY <d> LIMIT 10"]:
        query = spell(f"SELECT 1 - <d> FROM items {rest}", f"{POINT}::vector")
        assert "Plans" not in scans(conn, query)[0]
        found = column(conn, query)
        assert sum(value is not None and np.isnan(value) for value in found) == 1


def test_a_bound_costs_what_its_rows_do(conn, rng):
    queries = make_items(conn, rng, rows=30000, queries=30, metric="cosine")
    search = "SELECT id FROM items WHERE {} ORDER BY v <=> %(v)s LIMIT {}"
    for v in queries:
        [plain] = scans(conn, search.format("true", 10), {"v": v})
        [loose] = scans(conn, search.format("v <=> %(v)s < 1.5", 10), {"v": v})
        assert loose["Lists Probed"] <= plain["Lists Probed"]
        assert loose["Rows Scored"] <= plain["Rows Scored"]

    values = {"v": queries[0]}
    distances = column(conn, "SELECT v <=> %(v)s FROM items ORDER BY 1", values)
    for in_range in [5, 300]:
        query = search.format(f"v <=> %(v)s < {distances[in_range]!r}", 1000000)
        [scan] = scans(conn, query, values)
        assert 0.9 * in_range <= scan["Actual Rows"] <= in_range
        assert 0 < scan["Rows Scored"] < 30000 / 2
        assert "Plans" not in scan
    query = search.format("v <=> %(v)s < 3", 1000000)
    assert len(column(conn, query, values)) == 30000


# As pgvector's examples, Supabase, LangChain, LlamaIndex and the ORMs spell their searches.
LIBRARIES = [
    """WITH semantic AS (SELECT id, RANK() OVER (ORDER BY v <=> $1) AS rank FROM items
                         ORDER BY v <=> $1 LIMIT 20),
            keyword AS (SELECT id, RANK() OVER (ORDER BY price, id) AS rank FROM items LIMIT 20)
       SELECT coalesce(s.id, k.id),
              coalesce(1.0 / (60 + s.rank), 0) + coalesce(1.0 / (60 + k.rank), 0)
       FROM semantic s FULL JOIN keyword k ON s.id = k.id ORDER BY 2 DESC, 1 LIMIT $2""",
    """WITH n AS MATERIALIZED (SELECT id, v <=> $1 AS d FROM items ORDER BY d LIMIT $2)
       SELECT id FROM n WHERE d < 5 ORDER BY d + 0""",
    "SELECT id, 1 - (v <=> $1) FROM items WHERE 1 - (v <=> $1) > $3 ORDER BY v <=> $1 LIMIT $2",
    "SELECT id FROM items WHERE v <=> $1 < 1 - $3 ORDER BY v <=> $1 ASC LIMIT least($2, 200)",
    "SELECT id FROM items WHERE (v <#> $1) * -1 > $3 AND price > 9 ORDER BY v <#> $1 LIMIT $2",
    "SELECT id, row_number() OVER (ORDER BY v <#> $1) AS n FROM items ORDER BY n LIMIT $2 * 2",
    """SELECT i.id, i.v <=> $1 AS distance FROM items i JOIN queries c ON i.tenant = c.id
       ORDER BY distance ASC LIMIT 4""",
    "SELECT id, cosine_distance(v, $1) FROM items WHERE flag ORDER BY v <=> $1 LIMIT $2",
    """SELECT id, 1 - (v <=> $1) FROM items WHERE 1 - (v <=> $1) > $3
       ORDER BY 1 - (v <=> $1) DESC LIMIT $2""",
    """WITH t AS (SELECT (2 - (v <=> $1)) / 2 AS score, id FROM items)
       SELECT * FROM t WHERE score >= $3 ORDER BY score DESC LIMIT $2""",
    "SELECT id, (v <#> $1) * -1 FROM items WHERE v IS NOT NULL ORDER BY v <#> $1 LIMIT $2",
    "SELECT DISTINCT id, price, v, v <=> $1 AS distance FROM items ORDER BY 4 ASC LIMIT $2",
]


@pytest.mark.parametrize("plan", ["custom", "generic"])
def test_what_libraries_send(conn, pgvector, rng, plan):
    make_items(conn, rng)
    conn.execute("DROP INDEX items_v; ALTER TABLE items ALTER v TYPE vector(8)")
    for metric in ["cosine", "ip"]:
        conn.execute(f"CREATE INDEX ON items USING batchivf (v vector_{metric}_ops)")
    conn.execute(f"ANALYZE items; SET plan_cache_mode = force_{plan}_plan")
    be_thorough(conn)
    values = [f"({POINT}::vector)", "7", "0.5"]
    for number, query in enumerate(LIBRARIES):
        conn.execute(f"PREPARE s{number}(vector, int, float8) AS {query}")
        call = f"EXECUTE s{number}({', '.join(values)})"
        spelled = query.replace("$1", values[0]).replace("$2", "7").replace("$3", "0.5")
        assert conn.execute(call).fetchall() == without_index(conn, spelled), query
        assert scans(conn, call)[0]["Lists Read"] > 0, query


def test_shapes_within_a_key(conn, rng):
    make_chunks(conn, rng)
    conn.execute("UPDATE items SET tenant = id % 2 WHERE id IN (7, 907, 1207) OR id = 8")
    conn.execute("UPDATE items SET v = NULL WHERE id = 8; DROP INDEX items_v")
    conn.execute(
        "CREATE INDEX ON items USING batchivf (tenant, v array_cosine_ops) INCLUDE (price)"
    )
    conn.execute("CREATE VIEW own AS SELECT * FROM items WHERE tenant = 1 AND price > 20; ANALYZE")
    be_thorough(conn)
    for template in INDEXED + UNPARTITIONED:
        query = spell(template).replace("FROM items", "FROM own")
        assert answer(conn.execute(query)) == answer(without_index(conn, query)), query
        assert "Key Cond" in scans(conn, query)[0], query


def test_a_bound_that_few_rows_meet_keeps_its_recall(conn, rng):
    vectors = curved(rng, 20200, 32)
    create_table(conn, vectors[:20000])
    conn.execute("CREATE INDEX ON items USING batchivf (v array_l2_ops); ANALYZE items")
    search = "SELECT id FROM items WHERE v <-> %(v)s < %(r)s ORDER BY v <-> %(v)s LIMIT 10"
    for in_range in [1, 4, 10, 40]:
        found = 0
        for v in vectors[20000:]:
            distances = np.linalg.norm(vectors[:20000] - v, axis=1)
            order = np.argsort(distances)
            radius = float(distances[order[in_range - 1 : in_range + 1]].mean())
            nearest = order[: min(in_range, 10)].tolist()
            found += len(set(column(conn, search, {"v": v, "r": radius})) & set(nearest))
        assert found >= 0.95 * 200 * min(in_range, 10), in_range
