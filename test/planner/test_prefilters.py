"""Joins and subqueries that only filter act as prefilters, in plain SQL, policies and calls."""

import psycopg
import pytest
from support.plans import explain, nodes, scans
from support.searches import be_thorough
from support.tables import make_items
from support.truth import without_index

POINT = "'{1,0,1,0,1,0,1,0}'::real[]"
ROWS = 3000


def make_documents(conn, rng, partitions=0):
    """An item's price is its document's id.  Each of 100 owners has 10 documents."""
    make_items(conn, rng, rows=ROWS, queries=18, partitions=partitions)
    conn.execute(
        """CREATE INDEX items_price ON items (price);
           CREATE TABLE docs (id int PRIMARY KEY, owner int, live bool, title text);
           CREATE TABLE owners (id int PRIMARY KEY, name text);
           CREATE TABLE tags (doc int, tag int);
           CREATE TABLE split (LIKE docs) PARTITION BY HASH (id);
           CREATE TABLE split_0 PARTITION OF split FOR VALUES WITH (MODULUS 2, REMAINDER 0);
           CREATE TABLE split_1 PARTITION OF split FOR VALUES WITH (MODULUS 2, REMAINDER 1);
           INSERT INTO docs SELECT i, i % 100, i % 3 > 0, 'd' || i FROM generate_series(0, 999) i;
           INSERT INTO owners SELECT i, 'o' || i FROM generate_series(0, 99) i;
           INSERT INTO tags SELECT id, owner FROM docs, generate_series(0, id % 3);
           INSERT INTO split TABLE docs;
           ANALYZE; SET jit = off"""
    )


def search(source, query=POINT, select="i.id", limit="LIMIT 5"):
    return f"SELECT {select} FROM items i {source} ORDER BY i.v <-> {query} {limit}"


def lateral(source, **clauses):
    return f"SELECT q.id, n.* FROM queries q, LATERAL ({search(source, 'q.v', **clauses)}) n"


def joins(plan):
    return [node for node in plan if "Join Type" in node]


def looks_up_keys(plan):
    return any("price = ANY" in node.get("Index Cond", "") for node in plan)


def check_answer(conn, query):
    with conn.transaction(force_rollback=True):
        be_thorough(conn)
        assert conn.execute(query, prepare=False).fetchall() == without_index(conn, query), query


# Each keeps about 1% of the items, by a set of prices.
SELECTIVE = [
    "JOIN docs d ON d.id = i.price WHERE d.owner = {}",
    ", docs d WHERE d.id = i.price AND d.owner = {} AND i.flag",
    "WHERE EXISTS (SELECT FROM docs d WHERE d.id = i.price AND d.owner = {})",
    "WHERE price IN (SELECT id FROM docs WHERE owner = {})",
    "JOIN docs d ON d.id = i.price JOIN owners o ON o.id = d.owner WHERE o.name = 'o' || {}",
    "JOIN tags t ON t.doc = i.price AND t.tag = {}",
    "JOIN split d ON d.id = i.price WHERE d.owner = {}",
    "JOIN docs d ON d.id = i.price AND d.owner = {} LEFT JOIN tags t ON t.doc = i.id",
    "JOIN docs d ON d.id = i.price AND d.owner = {} AND d.id % 6 <> i.tenant",
    "JOIN docs d ON d.id = i.price AND d.owner = {} AND d.live = i.flag",
    "JOIN docs d ON d.id = i.price AND d.owner = {}"
    " WHERE NOT EXISTS (SELECT FROM tags t WHERE t.doc = d.id + 1 AND t.doc < 300)",
    "JOIN (SELECT doc FROM tags WHERE tag = {} GROUP BY 1 HAVING count(*) > 1) t ON doc = price",
    "JOIN (VALUES ({}), (300), (301)) k (price) USING (price)",
    "JOIN unnest(ARRAY[{}, 300, 301]) k ON k = price",
    "JOIN (SELECT id FROM docs WHERE owner = {} UNION ALL SELECT id FROM owners WHERE id < 3) u"
    " ON u.id = i.price",
    "JOIN mine d ON d.id = i.price AND d.owner = {}",
]
MINE = "WITH mine AS MATERIALIZED (SELECT * FROM docs WHERE owner < 9) "


@pytest.mark.parametrize("partitions", [0, 3])
def test_a_selective_join_looks_up_its_keys(conn, rng, partitions):
    make_documents(conn, rng, partitions)
    for source in SELECTIVE:
        for query, batches in [
            (search(source.format(7)), 1),
            (lateral(source.format(7)), 1),
            (lateral(source.format("q.tenant")), 6),
        ]:
            plan = explain(conn, MINE + query)
            found = nodes(plan, "BatchIvfScan")
            assert found, query
            assert looks_up_keys(plan), query
            for scan in found:
                assert scan["Actual Rows"] <= 5, query
                assert "Not Batched" not in scan, query
                assert scan["Batches"] <= 3 * batches, query
            check_answer(conn, MINE + query)


OTHERS = [
    "JOIN docs d ON d.id = i.price AND d.live",
    "JOIN docs d ON d.id = i.id % 1000 AND d.owner = 7",
    "LEFT JOIN tags t ON t.doc = i.price",
    "LEFT JOIN docs d ON d.id = i.price AND d.live WHERE d.id IS NULL",
    "WHERE NOT EXISTS (SELECT FROM tags t WHERE t.doc = i.price AND t.tag > 3)",
    "WHERE NOT EXISTS (SELECT FROM docs d JOIN owners o ON o.id = d.owner"
    " WHERE d.id = i.price AND o.name LIKE 'o1%')",
    "JOIN docs d ON d.id = i.price AND d.live JOIN owners o ON o.id = i.tenant AND o.id < 4",
    "JOIN items o ON o.id = i.id + 1 AND o.flag",
    ", owners o WHERE o.id < 2",
    ", owners o WHERE o.id < 0",
]


@pytest.mark.parametrize("partitions", [0, 3])
def test_other_joins_that_filter_stop_at_the_limit(conn, rng, partitions):
    make_documents(conn, rng, partitions)
    for source in OTHERS:
        for query in [search(source), lateral(source)]:
            found = scans(conn, query)
            assert found, query
            assert all(scan["Actual Rows"] <= 5 for scan in found), query
            check_answer(conn, query)


def test_what_cannot_filter_first_is_still_right(conn, rng):
    make_documents(conn, rng)
    for source in [
        "JOIN docs d ON d.id = i.price AND random() < d.live::int",
        "JOIN (SELECT * FROM docs ORDER BY owner, id LIMIT 500) d ON d.id = i.price",
        "LEFT JOIN docs d ON d.id = i.price AND d.live WHERE coalesce(d.owner, 0) < 30",
        "JOIN docs d ON d.id = i.price WHERE d.live OR d.owner IN (SELECT id FROM owners)",
        "JOIN owners o ON i.price BETWEEN o.id AND o.id + 3 AND o.id = 5",
        "FULL JOIN docs d ON d.id = i.id",
        "JOIN LATERAL (SELECT FROM tags WHERE doc = price AND tag < 50 OFFSET 0) t ON true",
    ]:
        assert not any("SubPlan" in s.get("Filter", "") for s in scans(conn, search(source))), (
            source
        )
        check_answer(conn, search(source))


def test_a_join_that_adds_nothing_is_not_run(conn, rng):
    make_documents(conn, rng)
    for source in SELECTIVE[:4]:
        assert not joins(explain(conn, search(source.format(7)))), source
    for query in [
        search(SELECTIVE[0].format(7), select="i.id, d.title"),
        search("JOIN tags t ON t.doc = i.price AND t.tag = 7", limit="LIMIT 20 OFFSET 3"),
    ]:
        assert joins(explain(conn, query)), query
        check_answer(conn, query)


def test_a_join_fixes_an_index_key(conn, rng):
    make_documents(conn, rng)
    conn.execute(
        "DROP INDEX items_v; CREATE INDEX ON items USING batchivf (tenant, v array_l2_ops)"
    )
    source = "JOIN owners o ON o.id = i.tenant AND o.name = 'o' || {}"
    for query in [search(source.format(2)), lateral(source.format("q.tenant"))]:
        [scan] = scans(conn, query)
        assert "SubPlan" in scan["Key Cond"], query
        check_answer(conn, query)


def test_windows_and_groups_above_a_join(conn, rng):
    make_documents(conn, rng)
    source = "items i JOIN docs d ON d.id = i.price AND d.live"
    d = f"i.v <-> {POINT}"
    for query in [
        f"SELECT i.id, d.title, rank() OVER (ORDER BY {d}) FROM {source} ORDER BY {d} LIMIT 9",
        f"SELECT i.price, min({d}) FROM {source} GROUP BY 1 ORDER BY 2 LIMIT 9",
        f"SELECT i.id, d.title FROM {source} ORDER BY {d} FETCH FIRST 9 ROWS WITH TIES",
    ]:
        [scan] = scans(conn, query)
        assert "SubPlan" in scan["Filter"], query
        check_answer(conn, query)


def test_a_join_finds_what_the_function_does(conn, rng):
    make_documents(conn, rng)
    conn.execute("SET batchivf.recall = 0.6; SET batchivf.filter_strategy = recheck")
    called = """SELECT q.id, (item).id FROM queries q, batchivf_search(NULL::items, 'v', q.v, 5,
                'price IN (SELECT id FROM docs WHERE live)')"""
    joined = lateral("JOIN docs d ON d.id = i.price AND d.live")
    assert conn.execute(joined).fetchall() == conn.execute(called).fetchall()


@pytest.mark.parametrize(
    "condition",
    [
        "price IN (SELECT id FROM docs WHERE owner = 7)",
        "EXISTS (SELECT FROM docs WHERE docs.id = price AND owner = 7)",
    ],
)
def test_the_function_looks_up_keys(conn, rng, condition):
    make_documents(conn, rng)
    call = f"SELECT (item).id FROM batchivf_search(NULL::items, 'v', {POINT}, 5, '{condition}')"
    assert looks_up_keys(explain(conn, call))
    assert conn.execute(call).fetchall() == without_index(conn, search(f"WHERE {condition}"))


def test_one_query_does_not_read_all_of_a_large_table(conn, rng):
    make_documents(conn, rng)
    conn.execute("INSERT INTO docs SELECT i, 1, true FROM generate_series(1000, 30000) i; ANALYZE")
    condition = "EXISTS (SELECT FROM docs WHERE docs.id = price AND live)"
    for query in [
        search("JOIN docs d ON d.id = i.price AND d.live", select="d.title"),
        search(f"WHERE {condition}"),
        f"SELECT FROM batchivf_search(NULL::items, 'v', {POINT}, 5, '{condition}')",
    ]:
        reads = [node for node in explain(conn, query) if node.get("Relation Name") == "docs"]
        assert 0 < sum(node["Actual Rows"] * node["Actual Loops"] for node in reads) < 200, query


def test_a_few_rows_do_not_hash_a_large_table_for_its_keys(conn, rng):
    make_documents(conn, rng)
    conn.execute("INSERT INTO docs SELECT i, i % 100 FROM generate_series(1000, 99999) i; ANALYZE")
    query = search("JOIN docs d ON d.id = i.tenant AND d.owner + 0 = i.price WHERE i.id < 5")
    check_answer(conn, query)
    reads = [node for node in explain(conn, query) if node.get("Relation Name") == "docs"]
    assert 0 < sum(max(node["Actual Rows"], 1) * node["Actual Loops"] for node in reads) < 200


@pytest.mark.parametrize(
    ("partitions", "owner"), [(6, "7"), (0, "(SELECT max(id) FROM owners WHERE id <= q.id)")]
)
def test_a_few_rows_do_not_build_a_hash_table_again_and_again(conn, rng, partitions, owner):
    make_documents(conn, rng, partitions)
    conn.execute("INSERT INTO docs SELECT i, i % 100 FROM generate_series(1000, 7999) i; ANALYZE")
    absent = f"NOT EXISTS (SELECT FROM docs d WHERE d.id = i.price AND d.owner = {owner})"
    query = lateral(f"WHERE i.id < 12 AND {absent}")
    check_answer(conn, query)
    reads = [node for node in explain(conn, query) if node.get("Relation Name") == "docs"]
    assert {node["Node Type"] for node in reads if node["Actual Loops"]} == {"Index Scan"}


def test_rows_that_were_never_analyzed_are_not_taken_to_be_few(conn, rng):
    make_documents(conn, rng, partitions=6)
    conn.execute(
        """INSERT INTO docs SELECT i, i % 100 FROM generate_series(1000, 7999) i; ANALYZE docs;
           ALTER TABLE items ADD shelf int DEFAULT 1; CREATE INDEX ON items (shelf);
           SET batchivf.filter_strategy = exact"""
    )
    absent = "NOT EXISTS (SELECT FROM docs d WHERE d.id = i.price AND d.owner = 7)"
    query = search(f"WHERE shelf = 1 AND {absent}")
    check_answer(conn, query)
    reads = [node for node in explain(conn, query) if node.get("Relation Name") == "docs"]
    assert 0 < max(node["Actual Loops"] for node in reads) < ROWS / 20


def test_workers_test_rows_one_at_a_time(conn, rng):
    make_documents(conn, rng)
    conn.execute("INSERT INTO docs SELECT i, 1, true FROM generate_series(1000, 30000) i; ANALYZE")
    conn.execute("INSERT INTO queries SELECT id + 100, tenant, v FROM items WHERE id < 1000")
    query = lateral("JOIN docs d ON d.id = i.price AND d.live")
    for strategy in ["recheck", "mask"]:
        conn.execute(f"SET batchivf.filter_strategy = {strategy}")
        conn.execute("SET max_parallel_workers_per_gather = 0")
        alone = conn.execute(query, prepare=False).fetchall()
        conn.execute("SET max_parallel_workers_per_gather = 2; SET parallel_setup_cost = 0")
        [scan] = scans(conn, query)
        assert "hashed" not in scan["Filter"]
        assert scan["Workers Launched"] > 0
        assert conn.execute(query, prepare=False).fetchall() == alone


@pytest.fixture
def reader(conn, rng):
    make_documents(conn, rng)
    role = f"reader_{conn.info.dbname}"
    conn.execute(
        f"""CREATE ROLE {role}; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role};
            CREATE FUNCTION spy(hidden bool) RETURNS int STABLE COST 0.001 LANGUAGE plpgsql
            AS $$ BEGIN ASSERT NOT hidden; RETURN 0; END $$"""
    )
    yield role
    conn.execute(f"RESET ROLE; DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize(
    "policy",
    [
        "price IN (SELECT id FROM docs WHERE title = current_setting('app.title'))",
        "EXISTS (SELECT FROM docs WHERE docs.id = price AND title = current_setting('app.title'))",
    ],
)
def test_a_policy_with_a_subquery_looks_up_its_keys(conn, reader, policy):
    conn.execute(
        f"""ALTER TABLE items ENABLE ROW LEVEL SECURITY;
            CREATE POLICY own ON items USING ({policy});
            SET ROLE {reader}; SET app.title = 'd7'"""
    )
    for query in [search(""), lateral(""), search("WHERE spy(price <> 7) = 0")]:
        plan = explain(conn, query)
        assert looks_up_keys(plan), query
        assert nodes(plan, "BatchIvfScan")[0]["Lists Read"] == 0, query
        check_answer(conn, query)


@pytest.mark.parametrize("strategy", ["exact", "recheck"])
def test_row_security_comes_before_a_join(conn, reader, strategy):
    conn.execute(
        f"""ALTER TABLE items ENABLE ROW LEVEL SECURITY; ALTER TABLE docs ENABLE ROW LEVEL SECURITY;
            CREATE POLICY flagged ON items USING (flag);
            CREATE POLICY owned ON docs USING (owner IN (SELECT id FROM owners WHERE id < 9));
            SET ROLE {reader}; SET batchivf.filter_strategy = {strategy}"""
    )
    for on in [
        "d.id = i.price",
        "d.id = i.price AND spy(d.owner >= 9) = 0",
        "d.id = i.price + spy(NOT i.flag)",
        "d.id = i.price AND spy(d.owner >= 9 OR NOT i.flag) = 0",
    ]:
        for select in ["i.id", "i.id, d.title"]:
            query = search(f"JOIN docs d ON {on}", select=select)
            assert "SubPlan" in scans(conn, query)[0]["Filter"], query
            check_answer(conn, query)


def test_a_join_needs_its_privileges(conn, reader):
    conn.execute(
        f"""CREATE VIEW shown AS TABLE docs; GRANT SELECT ON shown TO {reader};
            REVOKE SELECT ON docs FROM {reader}; GRANT SELECT (id) ON docs TO {reader};
            SET ROLE {reader}"""
    )
    check_answer(conn, search("JOIN docs d ON d.id = i.price"))
    check_answer(conn, search("JOIN shown d ON d.id = i.price AND d.owner = 7"))
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        conn.execute(search("JOIN docs d ON d.id = i.price AND d.owner = 7"))
