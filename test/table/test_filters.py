"""The filter comes first: batchivf_search against plain SQL with no index, under each strategy."""

import numpy as np
import psycopg
import pytest
from support.plans import explain, nodes, scans
from support.searches import STRATEGIES, THOROUGH
from support.sql import column
from support.tables import make_items
from support.truth import without_index

from tools.cluster import wait_until
from tools.vectors import clustered, copy_rows

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
ORIGIN = np.zeros(4, np.float32)


def search_sql(table="items", arguments=THOROUGH):
    return f"""SELECT query_index, (item).id, distance
               FROM batchivf_search(NULL::{table}, 'v', %(queries)s, %(k)s, %(filter)s,
                                    metric => 'l2', filter_strategy => %(strategy)s, {arguments})"""


def search(conn, queries, k=10, where=None, strategy="auto", **options):
    params = {"queries": queries, "k": k, "filter": where, "strategy": strategy}
    return conn.execute(search_sql(**options), params).fetchall()


def ids(rows):
    return [row[1] for row in rows]


def truth(conn, k=10, where="true", table="items"):
    query = f"""SELECT q.id + 1, n.* FROM queries q, LATERAL (
                    SELECT id, v <-> q.v AS distance FROM {table} WHERE ({where}) AND v IS NOT NULL
                    ORDER BY distance LIMIT {k}) n
                ORDER BY 1, 3"""
    return without_index(conn, query)


def make_line(conn, count, options=""):
    """Rows 1 to count, each farther from the origin than the one before."""
    conn.execute(f"CREATE TABLE items (id int, flag bool DEFAULT true, v real[]) {options}")
    conn.execute(
        "INSERT INTO items SELECT i, true, array_fill(i, '{4}') FROM generate_series(1, %s::int) i",
        [count],
    )
    conn.execute("CREATE INDEX items_v ON items USING batchivf (v array_l2_ops) WITH (lists = 20)")
    conn.execute("ANALYZE items")


@each_strategy
@pytest.mark.parametrize("indexed", [[], [1, 3], [0, 1, 2, 3]])
def test_the_same_rows_whichever_partitions_are_indexed(conn, strategy, indexed):
    conn.execute("CREATE TABLE items (id int, v real[]) PARTITION BY HASH (id)")
    for n in range(4):
        conn.execute(
            f"CREATE TABLE p{n} PARTITION OF items FOR VALUES WITH (MODULUS 4, REMAINDER {n})"
        )
    conn.execute("INSERT INTO items SELECT i, array_fill(i, '{4}') FROM generate_series(0, 255) i")
    conn.execute("CREATE TABLE whole AS TABLE items")
    for table in [f"p{n}" for n in indexed] + ["whole"] * bool(indexed):
        conn.execute(f"CREATE INDEX ON {table} USING batchivf (v array_l2_ops)")
    for table in ["items", "whole"]:
        assert ids(search(conn, ORIGIN, 5, "id % 2 = 0", strategy, table=table)) == [0, 2, 4, 6, 8]


@each_strategy
def test_matches_that_lie_only_in_the_farthest_list(conn, rng, strategy):
    vectors = clustered(rng, 5000, 4, spread=0.05)
    vectors[:12] = 30 + 0.01 * rng.standard_normal((12, 4))
    conn.execute("CREATE TABLE items (id int, v real[])")
    copy_rows(conn, "items", id=np.arange(5000), v=vectors)
    conn.execute("CREATE INDEX ON items USING batchivf (v array_l2_ops) WITH (lists = 50)")
    nearest = np.argsort(np.linalg.norm(vectors[:12].astype(float), axis=1)).tolist()
    for k in [10, 20]:
        found = search(conn, ORIGIN, k, "id < 12", strategy, arguments="probes => 1")
        assert ids(found) == nearest[:k]


@each_strategy
def test_exists_marks_only_the_farthest_row(conn, strategy):
    make_line(conn, 2000)
    conn.execute("CREATE TABLE marks AS SELECT 2000 AS item")
    where = "EXISTS (SELECT FROM marks WHERE marks.item = items.id)"
    assert ids(search(conn, ORIGIN, 10, where, strategy, arguments="probes => 1")) == [2000]


@each_strategy
def test_a_row_that_was_updated_in_place(conn, strategy):
    make_line(conn, 2000, "WITH (fillfactor = 50)")
    with conn.transaction():
        conn.execute("UPDATE items SET flag = false WHERE id = 1")
        assert ids(search(conn, ORIGIN, 2, "flag", strategy)) == [2, 3]
        conn.execute("UPDATE items SET flag = true WHERE id = 1")
        assert column(conn, "SELECT pg_stat_get_xact_tuples_hot_updated('items'::regclass)") == [2]
    assert ids(search(conn, ORIGIN, 2, "flag", strategy)) == [1, 2]
    conn.execute("VACUUM items")
    assert ids(search(conn, ORIGIN, 2, "flag", strategy)) == [1, 2]


@each_strategy
def test_deleted_rows_and_an_older_snapshot(conn, connect, strategy):
    make_line(conn, 2000)
    older = connect()
    older.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    conn.execute("DELETE FROM items WHERE id <= 500")
    assert ids(search(conn, ORIGIN, strategy=strategy)) == list(range(501, 511))
    assert ids(search(older, ORIGIN, strategy=strategy)) == list(range(1, 11))


@each_strategy
def test_rows_inserted_after_the_build(conn, strategy):
    make_line(conn, 2000)
    conn.execute(
        "INSERT INTO items SELECT i, true, array_fill(i, '{4}') FROM generate_series(3001, 3100) i"
    )
    few = search(conn, ORIGIN, 10, "id IN (3007, 3050, 3099)", strategy, arguments="probes => 1")
    assert ids(few) == [3007, 3050, 3099]
    assert search(conn, ORIGIN, 10, "id + 0 < 0", strategy, arguments="probes => 1") == []
    assert search(conn, ORIGIN, 10, "false", strategy) == []


@each_strategy
def test_partitions_with_equal_row_ids_and_different_columns(conn, strategy):
    conn.execute(
        "CREATE TABLE items (id int, part int, ok bool, v real[]) PARTITION BY LIST (part)"
    )
    layouts = [
        "id int, part int, ok bool, v real[]",
        "v real[], ok bool, part int, id int",
        "gone text, ok bool, id int, v real[], part int",
    ]
    for n, layout in enumerate(layouts):
        conn.execute(f"CREATE TABLE p{n} ({layout}); ALTER TABLE p{n} DROP COLUMN IF EXISTS gone")
        conn.execute(f"ALTER TABLE items ATTACH PARTITION p{n} FOR VALUES IN ({n})")
        conn.execute(
            f"""INSERT INTO items
                SELECT 3 * i + {n}, {n}, i > 0, array_fill(sign(i) * (3 * i + {n}), '{{4}}')
                FROM generate_series(0, 700) i ORDER BY (i + {n}) % 3, i"""
        )
    conn.execute("CREATE INDEX ON items USING batchivf (v array_l2_ops)")
    assert ids(search(conn, ORIGIN, 10, "ok", strategy)) == list(range(3, 13))


@pytest.fixture
def reader(conn, connect, database):
    """A connection of a role that has no rights yet."""
    conn.execute(f"CREATE ROLE {database}_reader LOGIN")
    yield connect(user=f"{database}_reader")
    conn.execute(f"DROP OWNED BY {database}_reader; DROP ROLE {database}_reader")


@each_strategy
def test_row_security_hides_the_near_rows(conn, reader, strategy):
    make_line(conn, 5030)
    conn.execute("ALTER TABLE items ENABLE ROW LEVEL SECURITY")
    conn.execute("CREATE POLICY far ON items USING (id::text::int > 5000)")
    conn.execute(
        """CREATE FUNCTION peek(id int) RETURNS bool COST 0.001 STABLE LANGUAGE plpgsql
           AS $$BEGIN ASSERT id > 5000, 'saw a hidden row'; RETURN true; END$$"""
    )
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        search(reader, ORIGIN, strategy=strategy)

    conn.execute("GRANT SELECT ON items TO PUBLIC")
    own = list(range(5001, 5011))
    assert ids(search(reader, ORIGIN, 10, "peek(id)", strategy)) == own
    reader.execute(f"SET batchivf.filter_strategy = {strategy}")
    plain = "SELECT id FROM items WHERE peek(id) ORDER BY v <-> '{0,0,0,0}' LIMIT 10"
    assert column(reader, plain) == own
    assert scans(reader, plain)


@each_strategy
@pytest.mark.parametrize(
    ("policy", "condition"),
    [
        ("parity = current_setting('app.parity')::int", "parity = o.parity"),
        ("v <-> '{0,0,0,0}' < 1", "true"),
    ],
)
def test_row_security_precedes_the_callers_conditions(conn, reader, strategy, policy, condition):
    conn.execute(
        f"""CREATE TABLE items AS
                SELECT id, id % 2 AS parity, array_fill(1 - id % 2, '{{4}}')::real[] AS v
                FROM generate_series(1, 20) id;
            CREATE INDEX ON items USING batchivf (v array_l2_ops);
            ANALYZE items; GRANT SELECT ON items TO PUBLIC;
            ALTER TABLE items ENABLE ROW LEVEL SECURITY;
            CREATE POLICY odd ON items USING ({policy});
            CREATE FUNCTION peek(id int) RETURNS bool COST 0.001 STABLE LANGUAGE plpgsql
                AS $$BEGIN ASSERT id % 2 = 1, 'saw a hidden row'; RETURN true; END$$"""
    )
    reader.execute(f"SET app.parity = 1; SET batchivf.filter_strategy = {strategy}")
    query = f"""SELECT id FROM unnest('{{1,0,1}}'::int[]) o (parity), LATERAL (
                    SELECT id FROM items WHERE {condition} AND peek(id) AND o.parity = 1
                    ORDER BY v <-> '{{0,0,0,0}}' LIMIT 15) n"""
    assert sorted(column(reader, query)) == sorted([*range(1, 20, 2)] * 2)
    assert scans(reader, query)


FILTERS = [
    "true",
    "flag",
    "tenant = 3",
    "price < 5",
    "price > 100 AND NOT flag",
    "id BETWEEN 100 AND 160",
    "id = ANY ('{1,5,900,2000}') OR price = 7",
    "tenant IN (SELECT 1 + 2 * i FROM generate_series(0, 1) i)",
    "NOT EXISTS (SELECT FROM generate_series(0, 800) i WHERE i = price)",
    "price > (SELECT avg(price) FROM items)",
    "v[1] > 0.5",
    """jsonb_build_object('t', tenant) @> '{"t": 2}'""",
    "to_tsvector('simple', 'p' || price / 100) @@ 'p3'",
    "ctid < '(9,0)'",
    "items IS NOT NULL AND now() > '2000-01-01'",
    "now() < '2000-01-01'",
]


def change_rows(conn, rng):
    chosen = f"id % {rng.integers(2, 9)} = {rng.integers(2)} AND price < {rng.integers(1000)}"
    chosen += " AND v IS NOT NULL"
    change = rng.choice(
        [
            f"DELETE FROM items WHERE {chosen}",
            f"UPDATE items SET flag = NOT flag, price = 999 - price WHERE {chosen}",
            f"UPDATE items SET v[2] = v[2] + 0.37, tenant = 5 - tenant WHERE {chosen}",
            f"UPDATE items SET v = NULL WHERE {chosen} AND flag",
            f"""INSERT INTO items
                SELECT (SELECT max(id) FROM items) + row_number() OVER (), tenant, price, flag,
                       v[2:] || (v[1] + {rng.random()})::real
                FROM items WHERE {chosen}""",
            "VACUUM items",
        ]
    )
    conn.execute(change)


@pytest.mark.stress
@pytest.mark.parametrize("partitions", [0, 3])
def test_random_changes_and_filters(conn, rng, scale, partitions):
    queries = make_items(conn, rng, queries=8, partitions=partitions)
    for _ in range(scale):
        for where in FILTERS:
            change_rows(conn, rng)
            k = int(rng.choice([1, 10, 70]))
            conn.execute(f"SET batchivf.batch_memory = '{rng.choice(['64kB', '64MB'])}'")
            expected = truth(conn, k, where)
            for strategy in STRATEGIES:
                assert search(conn, queries, k, where, strategy) == expected, (where, strategy)

            masked, rechecked = (
                search(conn, queries, k, where, strategy, arguments="recall => 0.8")
                for strategy in ["mask", "recheck"]
            )
            assert masked == rechecked, where
            assert [row[0] for row in masked] == [row[0] for row in expected], where


def scan_of(conn, queries, where, strategy="auto", arguments="exact => false"):
    params = {"queries": queries, "k": 10, "filter": where, "strategy": strategy}
    [scan] = scans(conn, search_sql(arguments=arguments), params)
    return scan


def test_strategies_are_chosen_by_cost_and_corrected(conn, rng):
    queries = make_items(conn, rng, rows=30000, queries=300)

    loose = scan_of(conn, queries[0], "price > 50")
    assert loose["Filter Strategy"] == "recheck"
    assert "Plans" not in loose

    few = scan_of(conn, queries, "id < 40")
    assert few["Filter Strategy"] == "exact"
    assert [(child["Index Name"], child["Actual Loops"]) for child in few["Plans"]] == [
        ("items_id", 1)
    ]

    # The planner takes the first to keep nearly every row, and the second to keep few.
    assert scan_of(conn, queries[:5], "id / 20 <> 0 IS NOT TRUE")["Filter Strategy"] == "exact"
    assert scan_of(conn, queries[:5], "sign(id - 20) <> 1")["Filter Strategy"] == "exact"
    assert scan_of(conn, queries, "sign(id) = 1")["Filter Strategy"] == "mask"


@each_strategy
def test_the_filter_is_evaluated_once_for_the_statement(conn, rng, strategy):
    queries = make_items(conn, rng, queries=200)
    conn.execute("CREATE SEQUENCE calls; SET batchivf.batch_memory = '512kB'")
    scan = scan_of(conn, queries, "nextval('calls') > 0 AND flag", strategy)
    assert scan["Batches"] > 3
    assert column(conn, "SELECT last_value FROM calls")[0] <= 3000


def test_a_mask_that_outgrows_its_memory(conn, rng):
    queries = make_items(conn, rng, rows=30000, queries=3)
    conn.execute("SET batchivf.batch_memory = '64kB'")
    assert scan_of(conn, queries, "flag", "mask")["Filter Strategy"] == "recheck"
    for strategy in STRATEGIES:
        assert search(conn, queries, 10, "flag", strategy) == truth(conn, 10, "flag")


def test_recall_with_most_rows_deleted(conn, rng):
    queries = make_items(conn, rng, rows=30000, queries=100)
    conn.execute("ALTER TABLE items SET (autovacuum_enabled = off)")
    conn.execute("DELETE FROM items WHERE id % 10 <> 0")
    expected = truth(conn)
    for strategy in ["auto", "recheck"]:
        found = search(conn, queries, strategy=strategy, arguments="exact => false")
        assert len(found) == len(expected)
        assert len(set(found) & set(expected)) >= 0.95 * len(expected)


VIEWS = {
    "plain": ("AS SELECT id, price, v FROM items WHERE flag", 1),
    "nested": ("AS SELECT * FROM (SELECT v, id, price FROM items) i WHERE price > 9", 1),
    "invoker": ("WITH (security_invoker) AS SELECT * FROM items WHERE tenant < 4", 1),
    "subquery": ("AS SELECT * FROM items WHERE tenant IN (SELECT min(tenant) FROM queries)", 1),
    "expression": ("AS SELECT id, price, v[1:4] || v[5:8] AS v FROM items", 1),
    "union": ("AS SELECT id, price, v FROM items UNION ALL SELECT -id, price, v FROM other", 2),
    "mixed": (
        "AS SELECT id, price, v FROM items UNION ALL SELECT DISTINCT -id, 1, v FROM other",
        1,
    ),
    "barrier": ("WITH (security_barrier) AS SELECT * FROM items WHERE flag", 0),
    "join": ("AS SELECT i.id, i.price, i.v FROM items i JOIN other o USING (id)", 0),
    "limit": ("AS SELECT * FROM items ORDER BY id LIMIT 500", 0),
}


def test_views(conn, rng):
    queries = make_items(conn, rng, queries=20)
    conn.execute("CREATE INDEX ON items USING batchivf ((v[1:4] || v[5:8]) array_l2_ops)")
    conn.execute("CREATE TABLE other AS SELECT id, price, v[2:] || v[1] AS v FROM items WHERE flag")
    conn.execute("CREATE INDEX ON other USING batchivf (v array_l2_ops)")
    for name, (definition, indexes) in VIEWS.items():
        view = f"{name}_view"
        conn.execute(f"CREATE VIEW {view} {definition}")
        for memory in ["64kB", "64MB"]:
            conn.execute(f"SET batchivf.batch_memory = '{memory}'")
            found = search(conn, queries, 10, "price < 700", "mask", table=view)
            assert found == truth(conn, 10, "price < 700", view), name

        # The metric is found through the view too.
        conn.execute("SET batchivf.filter_strategy = mask")
        plan = explain(conn, f"SELECT rank FROM batchivf_search(NULL::{view}, 'v', %s)", [queries])
        read = [scan["Lists Read"] > 0 for scan in nodes(plan, "BatchIvfScan")]
        assert read == [True] * indexes, name
        assert ("Index Not Used" in plan[0]) == (indexes == 0 or name == "mixed"), name


def test_inheritance_and_materialized_views(conn, rng):
    queries = make_items(conn, rng, queries=10)
    conn.execute("CREATE TABLE child (extra text) INHERITS (items)")
    conn.execute("INSERT INTO child SELECT -1 - id, 0, 0, true, v FROM queries")
    conn.execute("CREATE MATERIALIZED VIEW frozen AS TABLE items")
    conn.execute("CREATE INDEX ON frozen USING batchivf (v array_l2_ops)")
    expected = truth(conn, 5, "flag")
    assert ids(expected)[::5] == list(range(-1, -11, -1))
    for table in ["items", "frozen"]:
        assert search(conn, queries, 5, "flag", table=table) == expected


def test_partitions_are_pruned_and_each_is_scanned_once(conn, rng):
    queries = make_items(conn, rng, partitions=3)
    query = """SELECT rank FROM batchivf_search(NULL::items, 'v', %s, probes => 2,
                                                filter => %s, params => %s)"""
    for where, params, tables in [
        (None, None, ["items_0", "items_1", "items_2"]),
        ("tenant IN ($1, $2)", ["0", "5"], ["items_0", "items_2"]),
        ("tenant = current_setting('max_index_keys')::int / 8", None, ["items_1"]),
    ]:
        found = scans(conn, query, [queries, where, params])
        assert [(s["Relation Name"], s["Queries"], s["Batches"]) for s in found] == [
            (table, 60, 1) for table in tables
        ]


def test_the_tables_vectors_are_read_only_if_they_are_named(conn, connect, rng):
    vectors = clustered(rng, 1000, 600)
    conn.execute("CREATE TABLE items (id int, v real[])")
    copy_rows(conn, "items", id=np.arange(1000), v=vectors)
    conn.execute("CREATE INDEX ON items USING batchivf (v array_l2_ops)")
    toast_reads = """SELECT pg_stat_get_xact_blocks_fetched(reltoastrelid)
                     FROM pg_class WHERE relname = 'items'"""
    call = "batchivf_search(NULL::items, 'v', %s) ORDER BY 1"
    for query, node, reads in [
        (f"SELECT (item).id FROM {call}", "BatchIvfSearch", False),
        ("SELECT id, v <-> %s AS d FROM items ORDER BY d LIMIT 9", "BatchIvfScan", False),
        (f"SELECT item FROM {call}", "BatchIvfSearch", True),
    ]:
        # As a connection's first statement, too.
        with connect() as fresh, fresh.transaction():
            assert nodes(explain(fresh, query, [vectors[0]]), node), query
            assert (column(fresh, toast_reads)[0] > 0) == reads, query


def test_searches_count_in_the_index_statistics(conn, rng):
    queries = make_items(conn, rng)
    search(conn, queries, strategy="recheck")
    conn.execute("SELECT pg_stat_force_next_flush()")
    counts = "SELECT idx_scan, idx_tup_fetch FROM pg_stat_user_indexes WHERE indexrelname='items_v'"
    wait_until(lambda: conn.execute(counts).fetchone() == (60, 600), "the statistics", 10)
