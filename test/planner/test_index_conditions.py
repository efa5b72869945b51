"""Which conditions an index applies itself, and that it drops no row which passes them."""

import numpy as np
import psycopg
import pytest
from support.indexes import check
from support.plans import explain, scans
from support.searches import be_thorough, counters, search
from support.sql import scalar
from support.tables import curved
from support.tenants import (
    add_rows,
    assert_selected,
    create_keyed_index,
    create_tenant_table,
    nearest,
)
from support.truth import plain_sql, without_index

from tools.vectors import copy_rows


@pytest.fixture
def queries(conn, rng):
    vectors = curved(rng, 3_040, 8)
    create_tenant_table(conn)
    add_rows(conn, rng, vectors[:3_000], tenants=60)
    conn.execute("UPDATE items SET tenant = NULL, price = NULL WHERE id % 97 = 0")
    conn.execute("CREATE TABLE queries (id int, tenant int, v real[])")
    copy_rows(conn, "queries", id=np.arange(40), tenant=np.arange(40) ** 2 % 61, v=vectors[3_000:])
    conn.execute("CREATE TABLE members AS SELECT i % 4 AS person, i AS tenant "
                 "FROM generate_series(40, 55) i")  # fmt: skip
    create_keyed_index(conn)
    conn.execute("ANALYZE")
    be_thorough(conn)
    return vectors[3_000:]


def matching(conn, where):
    return scalar(conn, f"SELECT count(*) FROM items WHERE {where}", {})


def assert_reads_only_matches(conn, query, where, shown="Key Cond"):
    scan = assert_selected(conn, query, where, shown=shown)
    assert "Filter" not in scan, where
    assert "items" not in [child.get("Relation Name") for child in scan.get("Plans", [])], where
    assert scan["Rows Scored"] == matching(conn, where), where


def test_the_ways_to_fix_a_key(conn, queries):
    conn.execute("SET app.tenant = '9'")
    for where in [
        "tenant = 3",
        "3 = tenant",
        "tenant = 3::bigint",
        "tenant = 3::smallint",
        "tenant = 4294967299",
        "tenant IS NULL",
        "tenant IN (3, 50, 3, NULL)",
        "tenant = ANY ('{{8, 9}, {10, 11}}'::bigint[])",
        "tenant = ANY ((SELECT '{}'::int[])::int[])",
        "tenant = (SELECT NULL::int)",
        "tenant = current_setting('app.tenant')::int",
        "tenant = (SELECT max(tenant) FROM members)",
        "tenant = ANY (ARRAY(SELECT tenant FROM members WHERE person = 1))",
        "tenant IN (SELECT tenant FROM members WHERE person = 1)",
        "EXISTS (SELECT FROM members m WHERE m.tenant = items.tenant AND person = 2)",
        "(tenant = 20 OR tenant IS NULL OR tenant IN (30, 31))",
        "(current_setting('app.tenant') = '' OR tenant = 12)",
        "tenant IN (3, 4, 5) AND tenant IN (5, 6, 3)",
    ]:
        assert_reads_only_matches(conn, queries[0], where)
    assert_selected(conn, queries[0], "(current_setting('app.tenant') = '9' OR tenant = 12)")
    for where in [
        "tenant < 3",
        "tenant <> 3",
        "tenant = id",
        "tenant = 3.0",
        "tenant = ALL ('{}')",
    ]:
        assert "Key Cond" not in assert_selected(conn, queries[0], where, shown="Filter")


def test_the_function_and_a_generic_plan(conn, queries):
    for where in [
        "tenant = 3",
        "tenant IN (SELECT tenant FROM members WHERE person = 2)",
        "EXISTS (SELECT FROM members m WHERE m.tenant = items.tenant AND person = 2)",
    ]:
        assert search(conn, queries, filter=where) == plain_sql(conn, queries, where=where)
        seen = counters(conn, queries, filter=where)
        assert "Key Cond" in seen and seen["Rows Scored"] == 40 * matching(conn, where)

    conn.execute("SET plan_cache_mode = force_generic_plan")
    statement = nearest("tenant = %(t)s AND price < %(p)s")
    for tenant in (0, 59, None, 3):
        values = {"q": queries[0], "t": tenant, "p": 500}
        found = conn.execute(statement, values, prepare=True).fetchall()
        assert found == without_index(conn, statement, values)


@pytest.mark.parametrize(
    "where",
    [
        "tenant = q.tenant",
        "tenant = q.tenant AND id <> q.id AND price > q.id",
        "tenant = ANY (ARRAY[q.tenant, 50])",
        "tenant = (SELECT min(tenant) FROM members WHERE person = q.id % 5)",
        "(tenant = 59 OR tenant IN (SELECT tenant FROM members WHERE person = q.id % 5))",
    ],
)
def test_a_key_from_the_outer_row(conn, queries, where):
    join = f"""SELECT q.id, n.id FROM queries q, LATERAL (
                   SELECT id FROM items WHERE {where} ORDER BY v <-> q.v LIMIT 5) n"""
    assert conn.execute(join).fetchall() == without_index(conn, join)
    [scan] = scans(conn, join)
    assert "Key Cond" in scan and scan["Rows Scored"] < 40 * 300
    if where == "tenant = q.tenant":
        conn.execute("UPDATE queries SET tenant = 20 + id % 2")
        assert scans(conn, join)[0]["Batches"] < 10


@pytest.mark.parametrize(
    "policy",
    [
        "tenant = current_setting('app.tenant')::int",
        "tenant IN (SELECT tenant FROM members WHERE person = 1)",
        "EXISTS (SELECT FROM members m WHERE m.tenant = items.tenant AND person = 1)",
    ],
)
def test_row_security(conn, database, queries, policy):
    conn.execute(f"""CREATE ROLE {database}_reader; GRANT SELECT ON items, members TO PUBLIC;
                     ALTER TABLE items ENABLE ROW LEVEL SECURITY;
                     CREATE POLICY own ON items USING ({policy}); SET app.tenant = '41'""")
    expected = plain_sql(conn, queries[:3], where=policy)
    own = matching(conn, policy)
    conn.execute(f"SET ROLE {database}_reader")
    assert search(conn, queries[:3]) == expected
    assert assert_selected(conn, queries[0], "true")["Rows Scored"] == own

    # Only what is leakproof may see a row before the policy does.
    assert_selected(conn, queries[0], "price <> 5", shown="Included Cond")
    assert "Included Cond" not in assert_selected(
        conn, queries[0], "price %% 2 = 0", shown="Filter"
    )


KEY_TYPES = {
    "numeric": ("(id %% 9)::numeric(9, 3)", "k = 4.0"),
    "float8": ("CASE id %% 9 WHEN 0 THEN '-0'::float8 ELSE id %% 9 END", "k = 0::real"),
    "text": ("'t' || id %% 9", "k = 't4'::name"),
    "varchar(9)": ("'t' || id %% 9", "k IN ('t4', 't5')"),
    "char(9)": ("'t' || id %% 9", "k = 't4  '"),
    "uuid": ("md5((id %% 9)::text)::uuid", "k = md5('4')::uuid"),
    "mood": ("(enum_range(NULL::mood))[id %% 3 + 1]", "k = 'glad'"),
    "bool": ("id %% 9 = 0", "k"),
    "small": ("id %% 9", "k = 4"),
    "interval": ("id %% 9 * interval '1 day'", "k = '48 hours'"),
    "int[]": ("ARRAY[id %% 9, 1]", "k = '{4, 1}'"),
    "jsonb": ("jsonb_build_object('a', id %% 9)", """k = '{"a": 4.0}'"""),
    "varbit": ("(id %% 9)::bit(5)", "k = B'00100'"),
    "money": ("id %% 9", "k = 4::money"),
}


def test_keys_of_many_types(conn, rng):
    create_tenant_table(conn)
    add_rows(conn, rng, curved(rng, 200, 4))
    conn.execute("CREATE TYPE mood AS ENUM ('sad', 'glad', 'mad'); CREATE DOMAIN small AS int2")
    types = dict(KEY_TYPES)
    if scalar(conn, "SELECT count(*) FROM pg_available_extensions WHERE name = 'citext'"):
        conn.execute("CREATE EXTENSION citext")
        types["citext"] = ("(ARRAY['Ab', 'aB', 'c'])[id %% 3 + 1]", "k = 'AB'")
    if scalar(conn, "SELECT count(*) FROM pg_collation WHERE collname = 'und-x-icu'"):
        conn.execute("""CREATE COLLATION loose
                        (provider = icu, locale = 'und-u-ks-level2', deterministic = false)""")
        types["text COLLATE loose"] = ("(ARRAY['Ab', 'aB', 'c'])[id %% 3 + 1]", "k = 'AB'")
        types['text COLLATE "C"'] = ("(ARRAY['Ab', 'aB', 'c'])[id %% 3 + 1]", "k = 'Ab'")

    for name, (value, where) in types.items():
        conn.execute("ALTER TABLE items DROP IF EXISTS k")
        conn.execute(f"ALTER TABLE items ADD k {name}")
        conn.execute(f"UPDATE items SET k = {value} WHERE id < 100", {})
        create_keyed_index(conn, keys="k", included="")
        conn.execute(f"UPDATE items SET k = {value} WHERE id >= 100", {})
        conn.execute("VACUUM items")
        check(conn)
        assert matching(conn, where) > 10
        assert_reads_only_matches(conn, np.ones(4), where)
        if name == 'text COLLATE "C"':
            assert_selected(conn, np.ones(4), "k = 'AB' COLLATE loose", shown="Filter")


def test_keys_that_share_a_hash_are_told_apart(conn, queries):
    """hashint8 gives 0 and 2^32 + 1 one hash, and tsvector has no hash function."""
    create_keyed_index(conn, keys="(ARRAY[id % 2 * 4294967297])", included="")
    scan = assert_selected(conn, queries[0], "ARRAY[id %% 2 * 4294967297] = '{0}'")
    assert scan["Rows Scored"] == 3_000

    notices = []
    conn.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    conn.execute(
        "ALTER TABLE items ADD words tsvector; UPDATE items SET words = tenant::text::tsvector"
    )
    create_keyed_index(conn, keys="words", included="")
    assert notices == ['key column "words" will not make searches faster']
    assert_selected(conn, queries[0], "words = '3'", shown="Filter")


def test_several_keys(conn, queries):
    create_keyed_index(conn, keys="tenant, (id % 3), (price < 500)", included="")
    for where in [
        "tenant = 1 AND id %% 3 = 2 AND price < 500",
        "tenant IN (1, 2, 40) AND id %% 3 IN (0, 2) AND (price < 500) IS NULL",
        "tenant IN (0, 33)",
    ]:
        assert_reads_only_matches(conn, queries[0], where)
    assert "Filter" in assert_selected(conn, queries[0], "tenant = 1 AND id %% 3 = 2")
    assert "Key Cond" not in assert_selected(conn, queries[0], "id %% 3 = 2", shown="Filter")


def test_conditions_on_included_columns(conn, queries):
    conn.execute("""ALTER TABLE items ADD made timestamptz, ADD score real, ADD kind text,
                        ADD live bool, ADD token uuid, ADD tags int[], ADD cost numeric""")
    conn.execute("""UPDATE items SET made = '2020-01-01'::timestamptz + id * interval '1 hour',
                        score = (ARRAY['NaN', '-0', '0', '-1.5', '0.1', 'Infinity'])[id % 7]::real,
                        kind = (ARRAY['a', 'b', '', repeat('long', 30) || id % 2])[id % 5],
                        live = id % 50 = 0, token = md5((id % 40)::text)::uuid,
                        tags = ARRAY[id % 10], cost = id % 100 / 4.0""")
    create_keyed_index(conn, included="price, made, score, kind, live, token, tags, cost")
    check(conn)
    for where in [
        "price < 20",
        "20::bigint >= price",
        "price BETWEEN 100 AND 120",
        "price > 9223372036854775807",
        "price IN (1, 2, 3, 5, 8, 13, 21, 34, 55)",
        "price < ANY ('{3, 30, NULL}')",
        "price IS NULL",
        "price IS NOT NULL AND tenant = 4",
        "made > now() - interval '1000 years' AND made < '2020-01-03'",
        "score = 0",
        "score > 0.1::float8",
        "score < 0",
        "score >= 'NaN'",
        "kind = 'a'",
        "kind IN ('', repeat('long', 30) || 1)",
        "live",
        "NOT live AND price = 7",
        "token = md5('3')::uuid",
    ]:
        assert_reads_only_matches(conn, queries[0], where, "Included Cond")
    for where in [
        "price %% 50 = 0",
        "(price < 9 OR live)",
        "made < '2020-01-03'::date",
        "tags @> '{3}' AND cost > 20",
        "kind LIKE '%%g1'",
        "cost < (SELECT 2)",
    ]:
        scan = assert_selected(conn, queries[0], where, shown="Included Cond")
        assert "Filter" not in scan, where
        assert "kind" in where or scan["Rows Reranked"] == matching(conn, where), where


def test_values_of_rows_that_do_not_count_raise_no_error(conn, queries):
    conn.execute("UPDATE items SET price = 0 WHERE id % 2 = 0")
    with pytest.raises(psycopg.errors.DivisionByZero):
        conn.execute(nearest("100 / price > 3"), {"q": queries[0]})
    conn.execute("UPDATE items SET price = 1 WHERE price = 0 AND tenant = 3")
    conn.execute("SET enable_seqscan = off")
    found = search(conn, queries, filter="tenant = 3 AND 100 / price > 3")
    assert found == plain_sql(conn, queries, where="tenant = 3 AND price BETWEEN 1 AND 25")
    conn.execute("DELETE FROM items WHERE price = 0")
    assert_selected(conn, queries[0], "100 / price > 3", shown="Included Cond")

    conn.execute("""CREATE FUNCTION cheap(int) RETURNS bool IMMUTABLE LANGUAGE plpgsql
                    AS 'BEGIN RETURN 100 / $1 > 3; END'""")
    assert "Included Cond" not in assert_selected(conn, queries[0], "cheap(price)", shown="Filter")

    # Only PostgreSQL's own functions are known to leave nothing behind when they fail.
    conn.execute("""CREATE FUNCTION share(int, int) RETURNS int IMMUTABLE STRICT LANGUAGE internal
                    AS 'int4div'""")
    scan = assert_selected(conn, queries[0], "share(100, price) > 3", shown="Filter")
    assert "Included Cond" not in scan


def test_the_best_of_several_indexes(conn, queries):
    conn.execute("CREATE INDEX plain ON items USING batchivf (v array_l2_ops)")
    conn.execute("CREATE INDEX by_id ON items USING batchivf (v array_l2_ops) INCLUDE (id)")
    for where, index in [
        ("true", "plain"),
        ("id < 5", "by_id"),
        ("price < 5", "items_idx"),
        ("tenant = 1 AND id < 5", "items_idx"),
    ]:
        assert scans(conn, nearest(where), {"q": queries[0]})[0]["Index Name"] == index


def test_partitions_and_workers(conn, queries):
    conn.execute("""ALTER TABLE items RENAME TO source; DROP INDEX items_idx;
                    CREATE TABLE items (LIKE source) PARTITION BY HASH (id);
                    CREATE TABLE odd (v real[], price int, tenant int, id int);
                    ALTER TABLE items ATTACH PARTITION odd FOR VALUES WITH (MODULUS 2, REMAINDER 1);
                    CREATE TABLE even PARTITION OF items FOR VALUES WITH (MODULUS 2, REMAINDER 0);
                    INSERT INTO items TABLE source""")
    create_keyed_index(conn)
    conn.execute("SET parallel_setup_cost = 0; SET max_parallel_workers_per_gather = 1")
    where = "tenant = 2 AND price %% 2 = 0 AND price > 100"
    assert search(conn, queries, filter=where % ()) == plain_sql(conn, queries, where=where)
    seen = counters(conn, queries, filter=where % ())
    assert seen["Workers Launched"] == 1 and "Key Cond" in seen and "Included Cond" in seen
    assert scalar(conn, "SELECT count(*) FROM batchivf_stats('items_idx')") == 2


def test_a_tenant_with_too_few_rows_needs_no_scan_of_the_table(conn, pgvector, queries):
    conn.execute("DROP INDEX items_idx; ALTER TABLE items ALTER v TYPE vector(8)")
    conn.execute("CREATE INDEX ON items USING batchivf (tenant, v vector_cosine_ops)")
    statement = """SELECT id FROM items WHERE tenant = 59
                   ORDER BY v <=> %s::real[]::vector LIMIT 100"""
    found = conn.execute(statement, [queries[0]]).fetchall()
    assert found == without_index(conn, statement, [queries[0]]) and 0 < len(found) < 100
    assert "Seq Scan" not in [node["Node Type"] for node in explain(conn, statement, [queries[0]])]
